"""The compiled CPU refocusing kernel, against a plain NumPy implementation and real images."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import ndimage

from deep_forest_core.flight import Flight
from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.visibility import count_views
from deep_forest_infer import focal_stack, read_flight
from deep_forest_infer.lightfield.kernel_cpu import reduce_planes
from deep_forest_infer.lightfield.sampling_shifted import MAX_SCALE_DEVIATION
from deep_forest_infer.lightfield.view_buffer import pack_views
from support.synthetic_flights import BAND_COUNTS, PIXEL_DTYPES, SEEDS, create_random_flight

# One worker compiles the kernel for each pixel type.
pytestmark = pytest.mark.xdist_group("refocus")

PLANE_COUNT_OF_TWO_TASKS = 66


def compute_world_points(grid):
    """Return the position of each sample, and whether it lies in front of the grid's camera."""
    if isinstance(grid, MetricGrid):
        z, y, x = np.meshgrid(grid.heights, grid.y, grid.x, indexing="ij")
        return np.stack([x, y, z], axis=-1), True
    camera = grid.camera
    rows, columns = np.indices(grid.shape[1:])
    x, y = (columns - camera.cx) / camera.fx, (rows - camera.cy) / camera.fy
    rays = np.dstack([x, y, np.ones_like(x)]) @ grid.pose[:3, :3].T
    distances = (grid.heights[:, None, None] - grid.pose[2, 3]) / rays[..., 2]
    return grid.pose[:3, 3] + distances[..., None] * rays, distances > 0


def render_reference_stack(flight, grid):
    """Return the mean, the variance and the view counts, by projecting every sample."""
    points, is_valid = compute_world_points(grid)
    samples = []
    for view in flight:
        camera = view.camera
        camera_points = (points - view.position) @ view.pose[:3, :3]
        x = camera_points[..., 0] / camera_points[..., 2] * camera.fx + camera.cx
        y = camera_points[..., 1] / camera_points[..., 2] * camera.fy + camera.cy
        visible = is_valid & (camera_points[..., 2] > 0) & (np.minimum(x, y) > -0.5)
        visible &= (x < camera.width - 0.5) & (y < camera.height - 0.5)
        bands = np.moveaxis(view.image / np.float64(view.white_level), 2, 0)
        values = [ndimage.map_coordinates(band, [y, x], order=1, mode="nearest") for band in bands]
        mask = np.stack([~visible] * len(bands), -1)
        samples.append(np.ma.array(np.stack(values, -1), mask=mask))
    samples = np.ma.stack(samples)
    return samples.mean(0).filled(0), samples.var(0).filled(0), samples.count(0)[..., 0]


def assert_matches_reference(flight, stack):
    mean, variance, view_counts = render_reference_stack(flight, stack.grid)
    has_equal_count = stack.views == view_counts  # A few samples at image corners differ.
    assert has_equal_count.mean() > 0.99
    np.testing.assert_allclose(stack.mean[has_equal_count], mean[has_equal_count], atol=3e-4)
    np.testing.assert_allclose(
        stack.variance[has_equal_count], variance[has_equal_count], atol=3e-4
    )


def compute_psnr_db(actual, expected):
    return -10 * np.log10(np.mean((actual - expected) ** 2))


@given(SEEDS, BAND_COUNTS, PIXEL_DTYPES, st.sampled_from([0, 0.1, 0.8]))
def test_focal_stack_matches_reference_for_nadir_views(seed, band_count, dtype, altitude_sigma_m):
    flight = create_random_flight(seed, band_count, dtype, altitude_sigma_m=altitude_sigma_m)
    heights = [-3, 0, 7.5, 14]
    stack = focal_stack(flight, heights, variance=True)
    assert_matches_reference(flight, stack)
    np.testing.assert_allclose(focal_stack(flight, heights), stack.mean, atol=2e-6)


@given(SEEDS, BAND_COUNTS, st.sampled_from([5, 50]))
def test_focal_stack_matches_reference_for_tilted_views_on_both_grids(
    seed, band_count, tilt_sigma_deg
):
    flight = create_random_flight(
        seed, band_count, tilt_sigma_deg=tilt_sigma_deg, altitude_sigma_m=2, vary_cameras=True
    ).convert_to_z_up()
    grid = MetricGrid.from_bounds((-20, -15, 0, 20, 15, 40), 0.9)
    metric_stack = focal_stack(flight, grid=grid, variance=True)
    assert_matches_reference(flight, metric_stack)
    expected_counts = count_views([(view.camera, view.pose) for view in flight], grid)
    np.testing.assert_array_equal(metric_stack.views, expected_counts)
    if flight.positions[:, 2].min() > 9:
        assert_matches_reference(flight, focal_stack(flight, [0, 9], variance=True))


@given(SEEDS, BAND_COUNTS, PIXEL_DTYPES)
@example(404, 1, np.uint8)  # The reference view is four times as coarse as the others.
def test_focal_stack_approximates_reference_when_views_are_rectified(seed, band_count, dtype):
    flight = create_random_flight(
        seed,
        band_count,
        dtype,
        tilt_sigma_deg=4,
        altitude_sigma_m=1,
        vary_cameras=True,
        blur_sigma_px=3,
    )
    stack = focal_stack(flight, np.linspace(0, 14, 9), variance=True)
    mean, variance, view_counts = render_reference_stack(flight, stack.grid)
    has_equal_count = stack.views == view_counts
    assert has_equal_count.mean() > 0.93
    # The last interpolation is between the reference's pixels, so its error grows with their size.
    pixel_ratio = max(max(view.camera.fx, view.camera.fy) for view in flight) / stack.grid.camera.fx
    assert np.quantile(np.abs(stack.mean - mean)[has_equal_count], 0.9) < 0.005 * pixel_ratio
    assert np.quantile(np.abs(stack.variance - variance), 0.9) < 0.0016 * pixel_ratio
    assert 0 <= stack.mean.min() <= stack.mean.max() <= 1 + 1e-6


@given(SEEDS, st.sampled_from([0, 4]), st.sampled_from([2, 70]))
def test_focal_stack_excludes_masked_pixels(seed, tilt_sigma_deg, plane_count):
    views = []
    for view in create_random_flight(seed, 3, tilt_sigma_deg=tilt_sigma_deg):
        mask = np.ones(view.image.shape[:2], bool)
        mask[5:14, 3:17] = False
        views.append(replace(view, image=np.where(mask, 51, 255).astype("u1"), mask=mask, bands=()))
    heights = np.linspace(0, 10, plane_count)
    stack = focal_stack(Flight(views), heights)
    np.testing.assert_allclose(stack.mean[stack.views > 0], 0.2, atol=1e-5)
    unmasked_stack = focal_stack(Flight([replace(view, mask=None) for view in views]), heights)
    assert (stack.views[:, 7:12, 5:15] < unmasked_stack.views[:, 7:12, 5:15]).all()


@given(SEEDS, BAND_COUNTS, PIXEL_DTYPES)
def test_reduce_planes_matches_scipy_for_all_offsets_and_scales_of_the_fast_path(
    seed, band_count, dtype
):
    rng = np.random.default_rng(seed)
    view = create_random_flight(seed, band_count, dtype).views[0]
    size = np.array([view.camera.width, view.camera.height])
    shape = (PLANE_COUNT_OF_TWO_TASKS, 70, 37)
    scales = 1 + 0.999 * MAX_SCALE_DEVIATION * rng.uniform(-2, 2, (shape[0], 2)).clip(-1, 1)
    origins = np.linspace(*rng.uniform((-45, -80), size + 5, (2, 2)), shape[0])
    homographies = np.tile(np.eye(3), (shape[0], 1, 1, 1))
    homographies[:, 0, [0, 1], [0, 1]] = scales
    homographies[:, 0, :2, 2] = origins
    mean = np.full((*shape, band_count), np.nan, np.float32)
    view_counts = np.full(shape, 9, np.uint16)

    reduce_planes(pack_views([view]), homographies, mean, mean[:0], view_counts)

    pixels = np.moveaxis(np.indices(shape[1:])[::-1], 0, -1)
    points = pixels * scales[:, None, None] + origins[:, None, None]
    edge_distances = np.minimum(points + 0.5, size - 0.5 - points).min(axis=3)
    is_unambiguous = abs(edge_distances) > 1e-4
    np.testing.assert_array_equal(view_counts[is_unambiguous], edge_distances[is_unambiguous] > 0)
    band = view.image[..., -1] / np.float64(view.white_level)
    expected = ndimage.map_coordinates(band, points[..., ::-1].T, order=1, mode="nearest").T
    np.testing.assert_allclose(mean[..., -1], expected * view_counts, atol=1e-4)


def test_focal_stack_variance_is_precise_for_low_contrast_16_bit_images():
    flight = Flight(
        [
            replace(view, image=view.image // 16 + np.uint16(30_000))
            for view in create_random_flight(1, 1)
        ]
    )
    stack = focal_stack(flight, [0], variance=True)
    _, variance, view_counts = render_reference_stack(flight, stack.grid)
    has_equal_count = stack.views == view_counts
    np.testing.assert_allclose(
        stack.variance[has_equal_count], variance[has_equal_count], atol=0.1 / 65535**2
    )


@pytest.mark.parametrize("extra_plane_count", [0, 20])
def test_focal_stack_matches_aos_renderer_on_real_flight(shared_data, extra_plane_count):
    flight = read_flight(shared_data / "aos_f0", fov=50.815, scale=1)
    compared_heights = [0, 6, 14]
    heights = [*compared_heights, *np.linspace(0, 14, extra_plane_count)]
    stack = np.asarray(focal_stack(flight, heights, reference="20191004_092323"))
    for index, height in enumerate(compared_heights):
        path = shared_data / "aos_f0_planes" / f"height_{height:02d}m.png"
        expected = cv2.imread(str(path), cv2.IMREAD_UNCHANGED) / 65535
        assert compute_psnr_db(stack[index, ..., 0], expected) >= 55
