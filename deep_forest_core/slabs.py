"""The thesis's slabs: overlapping horizontal layers, 27 cm thick and 3 cm apart."""

import numpy as np

SLAB_COUNT = 550
SLAB_BOTTOM_M = -0.05
SLAB_SPACING_M = 0.03
SLAB_THICKNESS_M = 0.27

SCORED_FRACTION = 440 / 512
"""The central fraction of the image's width and height that the thesis scores."""


def select_slab_heights(
    count: int = SLAB_COUNT, first: int = 0, last: int = SLAB_COUNT - 1
) -> np.ndarray:
    """Return the centre heights, in metres, of `count` evenly spaced slabs.

    Args:
        count: The number of slabs to select.
        first: The index of the lowest slab.
        last: The index of the highest slab.
    """
    return get_slab_height(np.linspace(first, last, count).round())


def get_slab_height(index: np.ndarray) -> np.ndarray:
    """Return the centre height, in metres, of the slab at each `index`."""
    return SLAB_BOTTOM_M + SLAB_THICKNESS_M / 2 + SLAB_SPACING_M * index


def get_slab_index(height: np.ndarray) -> np.ndarray:
    """Return the index of the slab centred nearest to each `height`, without clipping to 0-549."""
    return np.asarray(np.round((height - get_slab_height(np.zeros(1))) / SLAB_SPACING_M), int)
