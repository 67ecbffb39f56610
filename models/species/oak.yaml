# Pedunculate oak: a thick trunk that divides into crooked limbs, and a broad, clumped crown.
height: [13.0, 15.8]
trunk: {radius: 0.40, top: 0.66, wobble: 0.07}
crown: {base: 0.12, radius: 6.5, widest: 0.36, fullness: 0.50}
limbs: {count: 32, start: 0.22, angle: [98, 8], wobble: 0.26, lift: 0.04, thickness: 0.45}
branches: {count: 8, start: 0.28, angle: [68, 42], wobble: 0.30, lift: 0.05, thickness: 0.50, length: 1.85}
twigs: {count: 5, start: 0.30, angle: [70, 40], wobble: 0.25, lift: 0.05, thickness: 0.6, length: 0.75}
leaves: {count: 8, length: 0.31, width: 0.22, tilt: 0.45, spread: 0.15, colour: [70, 106, 44], autumn: [156, 102, 44], nir: 0.45}
bark: {colour: [98, 83, 66], marks: [48, 40, 32], mark_size: [1.2, 14], mark_cover: 0.40, twig: [72, 60, 46], nir: 0.32}
