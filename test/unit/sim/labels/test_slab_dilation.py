"""The slab label rule."""

import numpy as np

from deep_forest_sim.labels.slabs import dilate_slabs


def test_dilate_slabs_expands_by_two_pixels_within_one_slab():
    slabs = np.zeros((2, 9, 9), np.uint8)
    slabs[0, 4, 4] = 1
    dilated = dilate_slabs(slabs)
    assert dilated.sum() == dilated[0, 2:7, 2:7].sum() == 25
