# The range of forests, flights and sensor errors in real surveys. See docs/presets.md for the keys.
trees: {one_of: [null, 0], weights: [14, 1]}  # 0 is open ground
season: {one_of: [leaf-on, autumn, leaf-off], weights: [6, 2, 2]}

species:
  one_of:
    - {birch: [0.1, 1], oak: [0.1, 1], ash: [0.1, 1]}
    - {spruce: [0.1, 1], pine: [0.1, 1], birch: [0, 0.2]}
    - {birch: [0, 1], oak: [0, 1], ash: [0, 1], spruce: [0.1, 1], pine: [0.1, 1]}
    - one_of: [{birch: 1}, {oak: 1}, {ash: 1}, {spruce: 1}, {pine: 1}]
  weights: [3, 2, 3, 2]

woodland:
  height: [5, 40]
  plant_area_index: [1, 10]
  ages: [0, 1]
  understorey: {one_of: [0, [0.03, 0.2]], weights: [1, 4]}
  gaps: {one_of: [0, [0.05, 0.35]]}
  edge: {one_of: [null, [0, 20]], weights: [4, 1]}
  dead: [0, 0.06]
  crown_lift: [0, 0.45]
  leaf_size: [0.7, 1.1]
  slope: {one_of: [[0, 5], [5, 25]]}
  roughness: {log: [0.05, 1]}
  ground: {one_of: [litter, grass, soil, gravel], weights: [5, 3, 1, 1]}

light:
  elevation: [15, 80]
  azimuth: [0, 360]
  cloud: {one_of: [0, [0, 1], 1], weights: [5, 3, 2]}

survey:
  one_of:
    - {pattern: grid, views: {log: [16, 400]}}
    - {pattern: strips, views: {log: [20, 400]}, strips: [2, 6]}
    - {pattern: line, views: {log: [10, 80]}}
  weights: [2, 2, 1]
  overlap: [0.8, 0.94]
  clearance: [10, 40]
  follow_slope: {one_of: [true, false]}
  heading: [0, 360]
  yaw: {one_of: [0, -90, [-180, 180]]}
  tilt: {one_of: [0, [0, 20]]}
  wobble: {one_of: [[0, 0.5], [0.5, 3]]}
  drift: [0, 0.4]
  resolution: {one_of: [512, 640]}
  aspect: {one_of: [1, 1.3333, 1.5, 1.7778]}
  fov: [40, 80]

faults:
  one_of:
    - {}                                                        # exact poses
    - {position_error: [0.01, 0.05], angle_error: [0.02, 0.2]}  # RTK, or structure from motion
    - {position_error: [0.05, 0.3], angle_error: [0.2, 0.7]}
    - {position_error: [0.3, 1.5], angle_error: [0.7, 2.5]}     # GPS and a compass
  weights: [4, 3, 1, 2]
  wind: {one_of: [0, {log: [0.01, 0.15]}]}
  brightness: [0.1, 0.22]
  exposure: {one_of: [0, [0.03, 0.35]]}
  warmth: [-0.2, 0.15]
  haze: {one_of: [0, {log: [0.002, 0.03]}]}
  vignetting: [0, 0.45]
  contrast: {one_of: [0, [0.3, 1.2]], weights: [1, 4]}  # 0 is a radiometric camera
  blur: {one_of: [0, [0.3, 1.1]]}
  noise: {log: [0.002, 0.025]}
  jpeg: {one_of: [null, [55, 95]]}
