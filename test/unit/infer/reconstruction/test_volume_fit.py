"""The fit of a layered volume: its gradient, and what it recovers from a known scene."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.flight import View
from deep_forest_core.grid import MetricGrid
from deep_forest_infer.nn import cuda
from deep_forest_infer.reconstruction.pyramid import BandWhitening
from deep_forest_infer.reconstruction.volume_fit import tracer_cpu
from deep_forest_infer.reconstruction.volume_fit.constants import (
    CELL_CHANNEL_COUNT,
    EMPTY_LOGIT,
    LOGIT,
    RESIDUAL,
)
from deep_forest_infer.reconstruction.volume_fit.fit import FitLevel, OpacityPrior, fit_volume
from deep_forest_infer.reconstruction.volume_fit.kernel_cpu import TraceMode
from deep_forest_infer.reconstruction.volume_fit.layers import LayeredVolume, create_geometries
from deep_forest_infer.reconstruction.volume_fit.optimizer_torch import TorchOptimizer
from deep_forest_infer.reconstruction.volume_fit.rays import RayBuffer, RayImage
from deep_forest_infer.reconstruction.volume_fit.statistics import (
    STATISTIC_NAMES,
    compute_reflectance,
    compute_statistics,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRID = MetricGrid.from_bounds((-6, -6, -0.5, 6, 6, 4))
CENTER = MetricGrid.from_bounds((-2, -2, -0.5, 2, 2, 4))
CAMERA = Camera.from_fov(128, 128, 60)
CAMERA_Z = 12.0
LEVELS = (FitLevel(0.1, 0.25, 6),)
GROUND_Z, LEAF_Z = -0.125, 2.625
GROUND_INDEX, LEAF_INDEX = 1, 12
GROUND_LEVEL, LEAF_LEVEL = 0.15, 0.6
TEXEL_SIZE_M = 0.05


@pytest.fixture(scope="module")
def pool():
    with ThreadPoolExecutor(3) as pool:
        yield pool


def render_views(band_count=3, texture_seed=0):
    """Render 25 views of dark ground under a bright layer of leaves that covers half of it."""
    rng = np.random.default_rng(texture_seed)

    def create_noise(size):
        return cv2.resize(rng.random((size, size), np.float32), (512, 512))

    def create_texture(level):
        return level * (0.5 + np.dstack([create_noise(90) for _ in range(band_count)]))

    ground, leaves = create_texture(GROUND_LEVEL), create_texture(LEAF_LEVEL)
    is_leaf = create_noise(40) > 0.5
    slopes = (np.arange(128) - CAMERA.cx) / CAMERA.fx

    def find_texels(x, y, z):
        offsets = slopes * (CAMERA_Z - z)
        return np.ix_(*(np.array([y - offsets, x + offsets]) / TEXEL_SIZE_M + 256).astype(int))

    views = []
    for x, y in np.mgrid[-4:5:2, -4:5:2].reshape(2, -1).T:
        texels = find_texels(x, y, LEAF_Z)
        image = np.where(
            is_leaf[texels][..., None], leaves[texels], ground[find_texels(x, y, GROUND_Z)]
        )
        views.append(View(f"{x} {y}", image, CAMERA, create_pose(NADIR_ROTATION, (x, y, CAMERA_Z))))
    return views


def fit_views(views, pool, levels=LEVELS):
    """Fit from uniform fog above opaque soil."""
    extinction = np.where(GRID.heights < 0, 12, 0.2)[:, None, None] * np.ones(GRID.shape)
    prior = OpacityPrior(GRID, extinction.astype(np.float32))
    return fit_volume(views, BandWhitening.from_views(views), prior, levels, pool)


def create_random_problem(seed):
    """Return a translucent volume, and the rays of views at different heights and rotations."""
    rng = np.random.default_rng(seed)
    grid = MetricGrid.from_bounds((-2, -2, 0, 2, 2, 1.25))
    volume = LayeredVolume(create_geometries(grid, 0.25, CAMERA_Z, 0.01), 0.25)
    for layer in volume.layers:
        layer[:] = rng.normal(size=layer.shape)
        layer[:, LOGIT] = rng.uniform(-3, -0.5, layer[:, LOGIT].shape)
        layer[:8, LOGIT] = EMPTY_LOGIT
    views = []
    for view in render_views()[11:14]:
        rotation, _ = cv2.Rodrigues(rng.normal(0, (0.05, 0.05, 1)))
        position = np.add(view.position, (0, 0, rng.uniform(-2, 2)))
        views.append(replace(view, pose=create_pose(rotation @ NADIR_ROTATION, position)))
    images = [RayImage.from_bounds(view, grid.bounds, 9 * view.position[2]) for view in views]
    return volume, RayBuffer(images, BandWhitening.from_views(views))


@pytest.mark.parametrize("seed", range(3))
def test_cpu_gradient_equals_autograd(seed, pool):
    volume, rays = create_random_problem(seed)
    views = np.arange(3)
    expected = TorchOptimizer(volume, rays, DEVICE).compute_gradient(views).cpu().numpy()
    expected_residuals = rays.read_image(0, RESIDUAL, 3)
    tracer = tracer_cpu.CpuTracer(volume, rays, pool)
    tracer.render_views(views)
    np.testing.assert_allclose(rays.read_image(0, RESIDUAL, 3), expected_residuals, atol=3e-3)
    tracer.prepare_gradient(views)
    layers = [sums.swapaxes(1, 2) for _, sums in tracer.iterate_sums(views, TraceMode.GRADIENT)]
    actual = np.concatenate([layer.reshape(-1, CELL_CHANNEL_COUNT) for layer in layers])
    assert (np.abs(expected).max(axis=0) > 0.2).all()
    np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_torch_step_equals_cpu_step(pool):
    results = []
    for create_optimizer in (
        lambda *problem: tracer_cpu.CpuTracer(*problem, pool),
        lambda *problem: TorchOptimizer(*problem, DEVICE),
    ):
        volume, rays = create_random_problem(0)
        initial_values = volume.values.copy()
        optimizer = create_optimizer(volume, rays)
        optimizer.optimize_views(np.arange(3), (0.1, 0.2))
        optimizer.store_volume()
        assert (volume.values[initial_values == EMPTY_LOGIT] == EMPTY_LOGIT).all()
        results.append(volume.values - initial_values)
    assert np.corrcoef(results)[0, 1] > 0.99


def test_fit_does_not_depend_on_thread_count(pool, monkeypatch):
    monkeypatch.setattr(cuda, "find_cuda_device", lambda: None)
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr(tracer_cpu, "get_thread_limit", lambda count=thread_count: count)
        results.append(
            fit_views(render_views(), pool, [FitLevel(0.2, 0.5, 2)]).tracer.volume.values
        )
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("band_count", [1, 5])
def test_fit_finds_leaves_and_ground_with_their_own_reflectance(band_count, pool):
    fit = fit_views(render_views(band_count), pool)
    statistics = compute_statistics(fit, CENTER)
    hits = statistics.values[..., STATISTIC_NAMES.index("matched_hits")]
    assert 2 + hits.sum(axis=(1, 2))[2:].argmax() == LEAF_INDEX
    assert np.median(statistics.trust) > 0.6
    reflectance = compute_reflectance(fit, CENTER)
    assert reflectance.shape == (band_count, *CENTER.shape)
    # The plain mean of the views would be halfway between the two levels in both layers.
    for index, level in ((GROUND_INDEX, GROUND_LEVEL), (LEAF_INDEX, LEAF_LEVEL)):
        is_hit = hits[index] > np.median(hits[index])
        assert np.median(reflectance[:, index, is_hit]) == pytest.approx(level, rel=0.25)


def test_trust_is_low_when_views_show_different_scenes(pool):
    views = [render_views(texture_seed=index % 8)[index] for index in range(25)]
    assert np.median(compute_statistics(fit_views(views, pool), CENTER).trust) < 0.15


def test_fit_recovers_pose_error_despite_exposure(pool):
    views = render_views()
    rotation, _ = cv2.Rodrigues(np.array([0, 0.8 / CAMERA.fx, 0]))
    pose = create_pose(rotation @ NADIR_ROTATION, views[12].position)
    views[12] = replace(views[12], pose=pose, image=0.7 * views[12].image)
    shifts_px = fit_views(views, pool, [FitLevel(0.1, 0.25, 10)]).tracer.rays.shifts * CAMERA.fx
    np.testing.assert_allclose(shifts_px[12], (0.8, 0), atol=0.3)


def test_layers_near_cameras_cover_only_their_rays(pool):
    views = render_views()[6:9] + render_views()[11:14] + render_views()[16:19]
    grid = MetricGrid.from_bounds((-12, -12, -0.5, 12, 12, CAMERA_Z - 1))
    prior = OpacityPrior(grid, np.full(grid.shape, 0.05, np.float32))
    levels = [FitLevel(0.2, 0.5, 1)]
    fit = fit_volume(views, BandWhitening.from_views(views), prior, levels, pool)
    for geometry in fit.tracer.volume.geometries:
        reach_m = min(2 + (CAMERA_Z - geometry.z) * CAMERA.cx / CAMERA.fx, 11.9)
        end_m = np.add(geometry.origin, np.multiply(geometry.shape[::-1], geometry.cell_size))
        assert max(geometry.origin) <= -reach_m
        assert min(end_m) >= reach_m
    top = fit.tracer.volume.geometries[0]
    assert top.shape[0] * top.cell_size < grid.bounds.size[1] / 2


def test_cells_are_enlarged_to_meet_memory_limit(pool):
    max_bytes = 6e6
    fit = fit_views(render_views(), pool, [FitLevel(0.1, 0.25, 1, max_bytes)])
    assert fit.cell_size_m > 0.15
    assert 2 * fit.tracer.volume.values.nbytes + fit.tracer.rays.values.nbytes < 1.3 * max_bytes


def test_fit_is_omitted_for_few_views(pool):
    assert fit_views(render_views()[:5], pool) is None
