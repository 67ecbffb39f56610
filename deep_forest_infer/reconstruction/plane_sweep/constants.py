"""The parameters and the memory layout that the CPU and CUDA plane sweep kernels share.

Numba compiles these values into `kernel_cpu`, and its cache checks only that file. Delete
`__pycache__` after changing one.
"""

from deep_forest_core.compute.simd_u8 import LANE_COUNT

MAX_NEIGHBOR_COUNT = 24
FEATURE_COUNT = 3

# A pixel's cost is the L1 distance between its features and a neighbour's, up to MAX_PIXEL_COST. A
# patch votes with the amount by which its mean cost is below VOTE_THRESHOLD.
VOTE_THRESHOLD = 11
MAX_PIXEL_COST = 18
# The CPU measures distances modulo 256. Up to this code, that changes no truncated cost.
MAX_FEATURE_CODE = 256 - MAX_PIXEL_COST
PEAK_RADIUS = 3  # Planes on each side of the best one that belong to the same match.
# The confidence is the best score's lead, in standard deviations of the runner-up's score taken as
# a Poisson count, divided by FULL_CONFIDENCE_LEAD.
MIN_SCORE_VARIANCE = 4
FULL_CONFIDENCE_LEAD = 12
CHANCE_CONFIDENCE = 0.12  # Unrelated images seldom exceed this confidence.

TILE_HALO = 2  # Pixels around a tile that its patches read.
TILE_ROWS = 32
TILE_COLUMNS = LANE_COUNT - 2 * TILE_HALO
# Zeros around a feature map, so that a tile that overlaps it can be loaded without bounds checks.
PADDING_ROWS = TILE_ROWS + 2 * TILE_HALO
PADDING_COLUMNS = LANE_COUNT

# The channels of a ranking: the best plane's index, its score, the scores of the planes before and
# after it, and the highest score outside its peak.
BEST_PLANE, BEST_SCORE, PREVIOUS_SCORE, NEXT_SCORE, RUNNER_UP_SCORE = range(5)
RANKING_CHANNEL_COUNT = 5
