# Norway maple, grown in the open: a short trunk and a dense, rounded crown of foliage clumps.
height: [13.0, 15.5]
trunk: {radius: 0.42, top: 0.55, wobble: 0.05}
crown: {base: 0.14, radius: 6.8, widest: 0.34, fullness: 0.46}
limbs: {count: 40, start: 0.30, angle: [92, 4], wobble: 0.16, lift: 0.06, thickness: 0.40}
branches: {count: 6, start: 0.62, angle: [62, 36], wobble: 0.25, lift: 0.10, thickness: 0.50, length: 1.5}
twigs: {count: 6, start: 0.55, angle: [75, 40], wobble: 0.25, lift: 0.05, thickness: 0.6, length: 0.55}
leaves: {count: 15, length: 0.29, width: 0.24, tilt: 0.50, spread: 0.20, colour: [88, 128, 56], autumn: [214, 140, 48], nir: 0.48}
bark: {colour: [112, 104, 94], marks: [70, 64, 58], mark_size: [1.2, 10], mark_cover: 0.30, twig: [98, 82, 70], nir: 0.33}
