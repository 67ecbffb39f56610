# Norway spruce: a straight trunk and a dense cone of drooping limbs. One leaf is a needle cluster.
height: [14.0, 16.0]
trunk: {radius: 0.22, top: 1.0, wobble: 0.008}
crown: {base: 0.06, radius: 3.3, widest: 0.10, fullness: 0.90, cone: 1.0, lowest: 0.5}
limbs: {count: 90, start: 0.10, angle: [108, 66], wobble: 0.04, lift: 0.06, thickness: 0.16, length: 0.15}
branches: {count: 7, start: 0.22, angle: [62, 45], wobble: 0.08, lift: -0.30, thickness: 0.45, length: 0.50}
twigs: {count: 3, start: 0.15, angle: [50, 35], wobble: 0.10, lift: -0.35, thickness: 0.5, length: 0.30}
leaves: {count: 4, length: 0.32, width: 0.12, tilt: 0.55, spread: 0.03, aligned: 2.0, colour: [64, 90, 50], nir: 0.34}
bark: {colour: [104, 82, 68], marks: [70, 56, 48], mark_size: [2, 3], mark_cover: 0.35, twig: [92, 70, 50], nir: 0.32}
