# `mapping` flights with GPS-grade poses, and a rolling shutter as strong as that of the Garfield
# flight. Bundle adjustment of its photos gives an RMS of 1.4° for the linear term on each axis.
extends: mapping
survey: {slabs: 1}
faults: {position_error: 1, angle_error: 2, rolling_shutter: 1.4}
