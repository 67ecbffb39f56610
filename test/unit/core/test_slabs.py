import numpy as np
import pytest

from deep_forest_core.slabs import get_slab_height, get_slab_index, select_slab_heights


def test_slab_bottoms_match_thesis():
    assert select_slab_heights()[[0, 1, -1]] - 0.135 == pytest.approx([-0.05, -0.02, 16.42])


def test_slab_index_inverts_slab_height_beyond_standard_range():
    indices = np.arange(-100, 700)
    np.testing.assert_array_equal(get_slab_index(get_slab_height(indices)), indices)
