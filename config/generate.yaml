# Parameters for generate.launch.py and simulate.launch.py. A value of 0 keeps the preset's value.
# The values of the thesis preset are in parentheses.
/**/survey_drone:
  ros__parameters:
    grid: 0          # views along each side of the grid (9)
    spacing: 0.0     # distance between views, in metres (3)
    altitude: 0.0    # height above the ground, in metres (35)
    resolution: 0    # image width, in pixels (512)
    fov: 0.0         # horizontal field of view, in degrees (50)
    slabs: 0         # number of slabs, selected evenly from all 550 (550)
