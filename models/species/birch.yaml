# Silver birch: a white trunk over the full height, a narrow crown, and pendulous twigs.
# See docs/presets.md for the keys.
height: [13.5, 16.0]
trunk: {radius: 0.15, top: 0.98, wobble: 0.03}
crown: {base: 0.15, radius: 4.2, widest: 0.36, fullness: 0.85}
limbs: {count: 44, start: 0.16, angle: [62, 22], wobble: 0.08, lift: -0.10, thickness: 0.25}
branches: {count: 6, start: 0.20, angle: [55, 35], wobble: 0.15, lift: -0.35, thickness: 0.45, length: 1.15}
twigs: {count: 4, start: 0.15, angle: [55, 35], wobble: 0.10, lift: -1.60, thickness: 0.6, length: 1.10}
leaves: {count: 6, length: 0.26, width: 0.19, tilt: 0.65, spread: 0.10, colour: [118, 152, 58], autumn: [206, 172, 56], nir: 0.47}
bark: {colour: [226, 223, 212], marks: [38, 34, 32], mark_size: [9, 1.5], mark_cover: 0.17, twig: [78, 52, 42], nir: 0.55}
