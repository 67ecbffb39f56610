# Common ash: a grey trunk, steep limbs that curve upwards, and a sparse crown of long leaves.
height: [14.0, 16.2]
trunk: {radius: 0.26, top: 0.80, wobble: 0.04}
crown: {base: 0.16, radius: 5.6, widest: 0.55, fullness: 0.60}
limbs: {count: 26, start: 0.22, angle: [84, 10], wobble: 0.09, lift: 0.17, thickness: 0.42}
branches: {count: 8, start: 0.28, angle: [62, 35], wobble: 0.12, lift: 0.22, thickness: 0.50, length: 1.70}
twigs: {count: 4, start: 0.30, angle: [60, 35], wobble: 0.10, lift: 0.35, thickness: 0.7, length: 0.80}
leaves: {count: 8, length: 0.46, width: 0.16, tilt: 0.45, spread: 0.06, colour: [92, 136, 64], autumn: [158, 160, 70], nir: 0.48}
bark: {colour: [150, 146, 130], marks: [100, 97, 86], mark_size: [1.2, 7], mark_cover: 0.30, twig: [112, 112, 98], nir: 0.40}
