import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from deep_forest_infer.lightfield.plane_warp import create_warp_table, warp_planes
from deep_forest_infer.lightfield.stack_buffers import StackBuffers
from support.synthetic_flights import BAND_COUNTS, SEEDS

PLANE_COUNT = 10
TARGET_SHAPE = (11, 14)
TARGET_TO_SOURCE = np.array([[1.03, 0.1, -1.27], [-0.07, 0.98, 0.61], [1e-3, -2e-3, 1]])


def warp_images(mean, view_counts):
    shape = (PLANE_COUNT, *TARGET_SHAPE, mean.shape[3])
    target = StackBuffers(*np.full((2, *shape), np.nan, np.float32), np.ones(shape[:3], np.uint16))
    table = create_warp_table(TARGET_TO_SOURCE, mean.shape[1:3], TARGET_SHAPE)
    warp_planes(StackBuffers(mean, mean / 2, view_counts), table, target)
    return target


def resample_with_scipy(images, order):
    rows, columns = np.indices(TARGET_SHAPE)
    x, y, depth = np.tensordot(TARGET_TO_SOURCE, [columns, rows, np.ones(TARGET_SHAPE)], 1)
    coordinates = y / depth, x / depth
    return [
        ndimage.map_coordinates(image, coordinates, order=order, mode="nearest") for image in images
    ]


@given(SEEDS, BAND_COUNTS, st.integers(1, 16), st.integers(1, 16))
def test_warp_planes_matches_scipy(seed, band_count, height, width):
    rng = np.random.default_rng(seed)
    mean = rng.random((PLANE_COUNT, height, width, band_count), np.float32)
    view_counts = rng.integers(1, 99, mean.shape[:3], np.uint16)
    target = warp_images(mean, view_counts)
    expected = np.stack([resample_with_scipy(band, 1) for band in np.moveaxis(mean, 3, 0)], axis=3)
    np.testing.assert_allclose(target.mean, expected, atol=1e-6)
    np.testing.assert_allclose(target.variance, expected / 2, atol=1e-6)
    np.testing.assert_array_equal(target.view_counts, resample_with_scipy(view_counts, 0))


def test_warp_planes_excludes_samples_without_views():
    view_counts = np.random.default_rng(0).integers(0, 3, (PLANE_COUNT, 12, 15), np.uint16)
    target = warp_images(np.float32(0.4) * (view_counts[..., None] > 0), view_counts)
    assert 0 < (target.view_counts == 0).mean() < 1
    np.testing.assert_allclose(target.mean[..., 0], 0.4 * (target.view_counts > 0), atol=1e-6)
