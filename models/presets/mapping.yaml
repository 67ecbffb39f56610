# A typical mapping flight over parkland: few, widely spaced views of weakly textured ground.
extends: varied
trees: null
season: {one_of: [leaf-on, autumn, leaf-off], weights: [8, 1, 1]}

woodland:
  height: [8, 24]
  understorey: {one_of: [0, [0.02, 0.06]], weights: [3, 1]}
  gaps: [0.2, 0.75]
  edge: {one_of: [null, [0, 12]]}
  slope: [0, 6]
  ground: {one_of: [park, grass], weights: [5, 1]}

survey:
  pattern: strips
  strips: [3, 4]
  views: [18, 30]
  overlap: [0.45, 0.8]
  clearance: [15, 30]
  tilt: 0
  resolution: 768
  aspect: {one_of: [1.3333, 1.5, 1.7778]}
  fov: [65, 84]

faults:
  position_error: [0, 0.03]  # the residual after pose refinement
  angle_error: [0, 0.05]
  wind: {log: [0.02, 0.3]}
