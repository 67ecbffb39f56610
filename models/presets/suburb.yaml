# Mapping flights over parks, shores and settlements, where much of the ground is not vegetation.
# The pose and shutter errors are the residuals after calibration.
extends: mapping

one_of:  # Only low flights resolve small leaves, which cost more to render.
  - {survey: {clearance: [18, 32], fov: [60, 84]}, woodland: {leaf_size: [0.5, 1]}}
  - {survey: {clearance: [32, 55], fov: [52, 74]}, woodland: {leaf_size: [0.7, 1.1]}}
  - {survey: {clearance: [55, 95], fov: [42, 62]}, woodland: {leaf_size: [0.9, 1.3]}}
weights: [4, 3, 3]

season: {one_of: [leaf-on, autumn, leaf-off], weights: [60, 15, 25]}
trees: {one_of: [null, [20, 90]], weights: [3, 1]}
species:
  one_of:
    - {maple: [0.3, 1], oak: [0, 1], ash: [0, 0.5]}
    - {birch: [0.1, 1], oak: [0.1, 1], ash: [0.1, 1]}
    - {maple: [0.1, 1], birch: [0.1, 1], spruce: [0.05, 0.5]}
    - {oak: [0.1, 1], ash: [0.1, 1], pine: [0.05, 0.5]}
    - {spruce: [0.1, 1], pine: [0.1, 1], birch: [0, 0.3]}
  weights: [3, 2, 2, 2, 1]

woodland:
  height: [8, 30]
  plant_area_index: [2, 7]
  ages: [0, 0.9]
  understorey: {one_of: [0, [0.02, 0.1]]}
  gaps: {one_of: [0, [0.05, 0.4]]}
  edge: null
  crown_lift: [0, 0.35]
  twigs: [0.1, 0.5]
  pale_bark: {one_of: [0, [0, 1]], weights: [1, 2]}
  slope: {one_of: [[0, 4], [4, 15]], weights: [3, 1]}
  roughness: {log: [0.03, 0.6]}
  ground: {one_of: [litter, grass, soil, gravel], weights: [5, 3, 1, 1]}

land:
  one_of:
    - {lawn: [0.3, 0.75], asphalt: [0.02, 0.3], buildings: [0, 3]}                    # park
    - {lawn: [0.1, 0.5], asphalt: {one_of: [0, 0.05]}}                                # forest edge
    - {water: [0.2, 0.6], lawn: [0, 0.6], sand: [0, 0.2], asphalt: {one_of: [0, 0.1]},
       buildings: [0, 3]}                                                             # shore
    - {lawn: [0.3, 0.8], asphalt: [0.05, 0.25], buildings: [3, 10], lawn_trees: [0.1, 0.6]}
    - {water: {one_of: [[0.75, 0.95], 1], weights: [2, 1]}}                           # lake
    - {lawn: 1, asphalt: {one_of: [0, 0.05]}, lawn_trees: [0, 0.08]}                  # field
    - {lawn: [0.7, 1], asphalt: [0.1, 0.6], buildings: [15, 45]}                      # town
    - {lawn: [0.3, 0.8], asphalt: [0.4, 0.9], buildings: [0, 3]}                      # car park
    - {sand: [0.5, 1], lawn: [0, 0.5], water: {one_of: [0, [0.1, 0.4]]}}              # beach
  weights: [24, 14, 18, 16, 7, 5, 7, 5, 4]
  snow: {one_of: [0, [0.3, 0.9], 1], weights: [30, 1, 1]}
  ripples: {one_of: [0, {log: [0.03, 1]}, [0.4, 1]], weights: [3, 4, 3]}
  cars: {one_of: [[0, 0.15], [0.15, 0.8]]}
  traffic: [0, 0.5]
  building_height: {one_of: [[4, 10], [10, 20]], weights: [2, 1]}
  building_width: [8, 40]

light:
  cloud_change: {one_of: [0, [-0.8, 0.8]], weights: [2, 1]}
  cloud_jump: {one_of: [0, [0.1, 0.5]], weights: [2, 1]}
  cloud_shadows: {one_of: [0, [0.15, 0.7]], weights: [2, 1]}
  sun_change: {one_of: [0, [-6, 6], [-30, 30]], weights: [6, 3, 1]}

survey:
  strips: [2, 5]
  views: [12, 30]
  overlap: [0.6, 0.85]
  follow_slope: {one_of: [true, false], weights: [2, 1]}
  tilt: {one_of: [0, [0, 15], [15, 40]], weights: [14, 3, 3]}
  wobble: {one_of: [[0, 0.7], [0.7, 5]]}
  drift: [0, 1]
  aspect: {one_of: [1.3333, 1.5, 1.7778], weights: [3, 2, 1]}
  label_size: 140

faults:
  position_error: {log: [0.005, 0.08]}
  angle_error: {log: [0.005, 0.1]}
  rolling_shutter: {one_of: [0, {log: [0.01, 0.1]}]}
  distortion: {one_of: [0, [-0.003, 0.003]]}
  brightness: [0.1, 0.28]
  auto_exposure: {one_of: [[0.4, 1], 1]}
  haze: {one_of: [0, {log: [0.003, 0.06]}], weights: [1, 2]}
