# Scots pine: a long, branchless, orange trunk and a high, open crown. One leaf is a needle cluster.
height: [14.0, 16.0]
trunk: {radius: 0.24, top: 0.95, wobble: 0.025}
crown: {base: 0.48, radius: 3.2, widest: 0.35, fullness: 0.60, cone: 0.3}
limbs: {count: 30, start: 0.54, angle: [96, 38], wobble: 0.18, lift: 0.08, thickness: 0.40, length: 0.4}
branches: {count: 6, start: 0.45, angle: [62, 38], wobble: 0.20, lift: 0.22, thickness: 0.50, length: 0.85}
twigs: {count: 4, start: 0.45, angle: [55, 35], wobble: 0.15, lift: 0.60, thickness: 0.6, length: 0.34}
leaves: {count: 8, length: 0.26, width: 0.12, tilt: 1.10, spread: 0.05, aligned: 0.7, colour: [90, 114, 68], nir: 0.38}
bark: {colour: [146, 104, 76], marks: [96, 72, 58], mark_size: [2, 6], mark_cover: 0.35, twig: [120, 90, 62], nir: 0.42}
