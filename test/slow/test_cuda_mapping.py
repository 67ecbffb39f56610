"""Each stage of mapping on a device against the host. Without a GPU, the device is simulated."""

from dataclasses import replace
from itertools import cycle
from unittest.mock import patch

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_forest_core.camera import NADIR_ROTATION
from deep_forest_core.grid import MetricGrid
from deep_forest_infer import infer
from deep_forest_infer.model.registry import load_model
from deep_forest_infer.model.unet.accumulation import encode_evidence
from deep_forest_infer.model.unet.evidence import CHANNELS
from deep_forest_infer.model.unet.ray_count_grid import RayCountGrid
from deep_forest_infer.nn import cuda
from deep_forest_infer.nn.arrays import move_to_device
from deep_forest_infer.reconstruction.plane_sweep import alignment, sweep
from deep_forest_infer.reconstruction.plane_sweep.config import MatchingConfig
from deep_forest_infer.reconstruction.plane_sweep.constants import MAX_FEATURE_CODE, MAX_PIXEL_COST
from deep_forest_infer.reconstruction.plane_sweep.geometry import NeighborGeometry
from deep_forest_infer.reconstruction.plane_sweep.surface import match_surfaces
from deep_forest_infer.reconstruction.pyramid import BandWhitening, PyramidSource, build_pyramids
from deep_forest_infer.reconstruction.texture import create_texture_maps
from support.flights import add_pose_noise
from support.simulated_device import run_on_host_and_device
from support.synthetic_flights import (
    BAND_COUNTS,
    PIXEL_DTYPES,
    SEEDS,
    create_plane_flight,
    create_random_flight,
)

pytest.importorskip("triton")
pytestmark = pytest.mark.xdist_group("cuda_mapping")


def create_smooth_noise(rng, shape, sigma_px=1.5):
    """Return (row, column, 3) noise with a standard deviation of 1."""
    noise = cv2.GaussianBlur(rng.normal(size=(*shape, 3)), (0, 0), sigma_px)
    return noise / noise.std()


def move_features(features, device):
    return [sweep.move_features(sweep.pad_features(codes), device) for codes in features]


@given(SEEDS, BAND_COUNTS, PIXEL_DTYPES, st.booleans())
@settings(max_examples=8)
def test_pyramids_and_textures_match(seed, band_count, dtype, has_mask):
    view = create_random_flight(seed, band_count, dtype, tilt_sigma_deg=3, blur_sigma_px=2).views[0]
    if has_mask:
        view = replace(view, mask=np.tri(*view.image.shape[:2], k=20, dtype=bool))
    views = [view, replace(view, image=view.image[::-1].copy())]
    whitening = BandWhitening.from_views(views)
    sources = [PyramidSource.from_view(view, NADIR_ROTATION, view.camera.fx) for view in views]

    def encode_views(device):
        pyramid = build_pyramids(sources, whitening, NADIR_ROTATION, 3, device)
        return pyramid, create_texture_maps(pyramid, 0.4)

    (expected_levels, expected_textures), (levels, textures) = run_on_host_and_device(encode_views)
    for actual, expected in zip(levels, expected_levels, strict=True):
        assert actual.cameras == expected.cameras
        assert (actual.masks == expected.masks).mean() > 0.995
        assert np.abs(actual.images - expected.images).mean() < 0.005 * expected.images.std()
    for actual, expected in zip(textures, expected_textures, strict=True):
        assert np.abs(actual.texture.astype(int) - expected.texture).mean() < 0.2


@pytest.mark.parametrize("low_code", [MAX_PIXEL_COST, MAX_FEATURE_CODE - 7])
def test_sweep_finds_same_planes_for_views_with_different_counts(low_code):
    from deep_forest_infer.reconstruction.plane_sweep import kernel_triton

    rng = np.random.default_rng(low_code)

    def create_features(shape):
        return rng.integers(low_code, low_code + 8, (3, *shape), np.uint8)

    references = [create_features((45, 70)) for _ in range(2)]
    references[0][:, :36] = 0
    neighbors = [[create_features(rng.integers(30, 80, 2)) for _ in range(n)] for n in (5, 2)]
    warps = [
        rng.normal(np.eye(2, 3), (0.01, 0.01, 25), (plane_count, len(maps), 2, 3))
        for plane_count, maps in zip((9, 12), neighbors, strict=True)
    ]

    def sweep_views(device):
        moved = [move_features(maps, device) for maps in neighbors]
        with patch.object(kernel_triton, "BLOCK_SIZE", min(kernel_triton.BLOCK_SIZE, 2**13)):
            return sweep.sweep_planes(move_features(references, device), moved, warps)

    with patch.object(kernel_triton, "_MAX_VOTE_BYTES", 150_000):  # Five of the eight tiles.
        expected, actual = run_on_host_and_device(sweep_views)
    assert (expected[1] > 0).mean() > 0.1
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_undistorted_features_match():
    codes = np.uint8(128 + 20 * create_smooth_noise(np.random.default_rng(0), (50, 70)))
    linear_part = np.array([[1.1, 0.05], [-0.04, 1.08]])
    (expected, _), (actual, _) = run_on_host_and_device(
        lambda device: sweep.undistort_features(
            *move_features([codes.transpose(2, 0, 1)], device), linear_part
        )
    )
    assert np.abs(actual.astype(int) - expected).mean() < 0.05


@given(SEEDS)
@settings(max_examples=4)
def test_alignment_finds_same_increments(seed):
    rng = np.random.default_rng(seed)
    codes = np.uint8(128 + 12 * create_smooth_noise(rng, (110, 130), 3)).transpose(2, 0, 1)
    matrix = np.array([[100, 0, 64.0], [0, 100, 55], [0, 0, 1]])
    # A baseline of 1 m shifts the plane at 20 m by 5 px. The images are off by one more.
    neighbors = [np.roll(codes, -6, 2)[:, :100], np.roll(codes, 6, 1)[..., :120]]
    baselines = np.array([(1, 0, 0.05), (0, -1, 0)])
    geometries = [
        NeighborGeometry(
            np.linalg.inv(matrix),
            baselines[:n],
            rng.normal(0, 1e-3, (n, 2, 3)),
            np.array([matrix] * n),
        )
        for n in (2, 1)
    ]
    images = np.float32([np.full((2, 110, 130), 20), rng.random((2, 110, 130))])

    def align_views(device):
        moved = move_features(neighbors, device)
        references = move_features([codes] * 2, device)
        depths, confidences = map(list, move_to_device(images, device))
        return alignment.estimate_misalignments(
            references, [moved, moved[:1]], depths, confidences, geometries
        )

    [expected], [actual] = run_on_host_and_device(align_views)
    np.testing.assert_allclose(actual[0, :, :, 2], [(-1, 0), (0, 1)], atol=0.5)
    np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_surfaces_match_for_views_with_different_counts():
    rng = np.random.default_rng(0)

    def create_texture(values):
        return np.dstack([18 * values, np.ones(values.shape[:2])]).astype(np.int8)

    pattern = create_smooth_noise(rng, (20, 36), 0.7)
    noisy = 0.7 * (np.roll(pattern, 4, 1) + create_smooth_noise(rng, (20, 36), 0.7))
    textures = [create_texture(values) for values in (pattern, noisy, noisy[:15, :30])]
    warps = rng.normal(np.eye(2, 3), 0.003, (11, 2, 2, 3))
    warps[..., 0, 2] += np.arange(11)[:, None]

    def match_views(device):
        reference, *neighbors = (move_to_device(texture, device) for texture in textures)
        weights = [np.array([1, 0.6]), np.ones(1)]
        return match_surfaces(
            [reference] * 2, [neighbors, neighbors[1:]], weights, [warps, warps[:8, 1:]]
        )

    expected, actual = run_on_host_and_device(match_views)
    assert np.median(actual[0]) == pytest.approx(4, abs=0.2)
    assert np.quantile(np.abs(np.subtract(actual, expected)), 0.99) < 0.01


@pytest.fixture(scope="module")
def view_depths(flight):
    """The depths of four tilted views, on the host."""
    estimator = load_model().create_depth_estimator()
    estimator.add_views(add_pose_noise(flight, 0.02, 0.2).views[5:19])
    return [view_depth.move_to(None) for view_depth in estimator.get_view_depths()[::4]]


@pytest.mark.parametrize(
    ("bounds", "voxel"), [((-17, -4, -1, 3, 2, 22), 0.25), ((-30, -30, -5, 30, 30, 40), 1.0)]
)
def test_evidence_matches_after_counts_have_grown(view_depths, bounds, voxel):
    grid = MetricGrid.from_bounds(bounds, voxel)
    ground = np.random.default_rng(0).integers(-50, 50, grid.shape[1:]) / 64

    def build_evidence(_device):
        counts = RayCountGrid(grid)
        counts.add_view_depths(view_depths[:3])
        counts = counts.expand_to_grid(MetricGrid.from_bounds(np.add(bounds, np.eye(6)[3]), voxel))
        counts.add_view_depths(view_depths[3:])
        return encode_evidence(counts, grid, ground).move_to_host()

    expected, actual = run_on_host_and_device(build_evidence)
    np.testing.assert_array_equal(actual.view_counts, expected.view_counts, strict=True)
    differences = np.abs(actual.channels.astype(int) - expected.channels)
    for index, name in enumerate(CHANNELS):
        assert expected.channels[..., index].any(), name
        assert differences[..., index].sum() < 0.005 * expected.channels[..., index].sum(), name


def test_volume_matches_and_survives_full_device(monkeypatch):
    # The host rounds the sizes too, so that both sample the same pixels.
    create_source = MatchingConfig.create_pyramid_source
    monkeypatch.setattr(
        MatchingConfig, "create_pyramid_source", lambda *args: create_source(*args).round_size_up()
    )
    flight = add_pose_noise(create_plane_flight(12, grid_size=2, spacing_m=1.2), 0.02, 0.1)
    # The features go to the host and back, and the depth maps stay on the device.
    with patch.object(cuda, "is_memory_reserved", side_effect=cycle([True, False])):
        expected, actual = run_on_host_and_device(lambda _: infer(flight, refine=False))
    actual = actual.resample_to_grid(expected.grid)
    assert np.isfinite(expected.ground).mean() > 0.3
    for name, values in expected.arrays.items():
        assert actual.arrays[name].dtype == values.dtype
        is_close = np.isclose(actual.arrays[name], values, atol=0.25, equal_nan=True)
        assert is_close.mean() > 0.97, name


def test_only_networks_use_device_without_triton():
    flight = create_plane_flight(12, grid_size=2, spacing_m=1.2)

    def map_flight(_device):
        with patch.object(cuda, "is_triton_available", lambda: False):
            assert cuda.find_mapping_device() is None
            return infer(flight, refine=False)

    expected, actual = run_on_host_and_device(map_flight)
    actual = actual.resample_to_grid(expected.grid)
    assert np.isclose(actual.occupancy, expected.occupancy, atol=0.1, equal_nan=True).mean() > 0.97
