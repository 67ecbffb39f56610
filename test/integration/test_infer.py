"""`infer` and `infer_tiles` with the default model."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import xarray as xr

from deep_forest_core.camera import create_pose
from deep_forest_core.dataset.splits import TEST_SEEDS, VALIDATION_SEEDS
from deep_forest_core.errors import InputError, InsufficientCoverageError, LimitExceededError
from deep_forest_core.flight import Flight
from deep_forest_core.frames import Z_FLIP
from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_infer import infer, infer_tiles
from deep_forest_infer.evaluation.ground_truth import GroundTruth, TrivialBaseline
from deep_forest_infer.model import tiling
from deep_forest_infer.model.registry import load_model
from deep_forest_infer.nn.weights_metadata import SHIPPED_WEIGHTS_DIRECTORY
from deep_forest_sim.dataset.simulation import simulate_scene
from support.scenes import create_scene_config
from support.volumes import assert_same_unknown_voxels, compute_iou, score_volume

pytestmark = pytest.mark.xdist_group("infer")

HUGE_BOUNDS = (-400, -400, -8, 400, 400, 24)
# The baseline has its best threshold. The IoU of a calibrated probability peaks near this one.
BEST_THRESHOLD = 0.4


def transform_images(flight, transform):
    return Flight([replace(view, image=transform(view.image), bands=()) for view in flight])


def compute_volume_iou(reference, other):
    resampled = other.resample_to_grid(reference.grid)
    return compute_iou(reference.occupancy > 0.5, resampled.occupancy > 0.5)


@pytest.fixture(scope="module")
def height_profile_iou(scene_directory):
    truth = GroundTruth.from_scene(scene_directory)
    scores = truth.score_trivial_baselines(load_model().card["height_profile"])
    return scores[TrivialBaseline.HEIGHT_PROFILE].best_iou


def test_default_model_beats_height_profile_on_unseen_stand(
    scene_directory, volume, height_profile_iou
):
    assert not {900, *TEST_SEEDS, *VALIDATION_SEEDS} & set(load_model().card["seeds"])
    iou = score_volume(volume, scene_directory).compute_confusion(BEST_THRESHOLD).iou
    assert iou > height_profile_iou + 0.1


def test_shipped_weights_total_at_most_40_mb():
    assert sum(path.stat().st_size for path in SHIPPED_WEIGHTS_DIRECTORY.rglob("*")) <= 40e6


def test_infer_marks_voxels_with_too_few_views_as_unknown(volume):
    assert np.isnan(volume.occupancy[volume.views < 2]).all()
    is_in_known_column = (volume.views >= 2) & np.isfinite(volume.canopy_height)
    assert np.isfinite(volume.occupancy[is_in_known_column]).all()
    assert np.isfinite(volume.occupancy[volume.views >= 10]).mean() > 0.95
    assert volume.views.max() == 25
    assert 0 <= np.nanmin(volume.occupancy) < np.nanmax(volume.occupancy) <= 1


@pytest.fixture(scope="module", params=[[1], [0, 1, 2, 1, 0]], ids=["one_band", "five_bands"])
def band_indices(request):
    return request.param


@pytest.fixture(scope="module")
def low_contrast_volume(flight, band_indices):
    offset = np.uint16(30_000)
    return infer(transform_images(flight, lambda image: image[..., band_indices] + offset))


def test_infer_accepts_arbitrary_bands(scene_directory, low_contrast_volume, height_profile_iou):
    iou = score_volume(low_contrast_volume, scene_directory).compute_confusion(BEST_THRESHOLD).iou
    assert iou > height_profile_iou


def test_infer_is_contrast_invariant(flight, band_indices, low_contrast_volume):
    expected = infer(transform_images(flight, lambda image: image[..., band_indices]))
    actual = low_contrast_volume.resample_to_grid(expected.grid)
    assert np.nanmean(np.abs(actual.occupancy - expected.occupancy)) < 0.03


def test_infer_is_invariant_to_translation_and_z_flip(flight, volume):
    translation = (576_000.0, 5_188_000.0, 412.0)
    translated = infer(flight.apply_transform(Z_FLIP @ create_pose(np.eye(3), translation)))
    assert "turned" in translated.attributes["frame"]
    origin = tuple(np.subtract(translated.grid.origin, translation))
    restored = replace(translated, grid=replace(translated.grid, origin=origin))
    assert compute_volume_iou(volume, restored) > 0.98


def test_infer_bounds_crop_volume_without_changing_voxels(flight, volume):
    bounds = (-5, -3.5, 2, 4, 6, 15)
    cropped = infer(flight, bounds=bounds)
    assert cropped.grid.bounds.to_tuple() == bounds
    assert compute_volume_iou(cropped, volume) > 0.99


def test_infer_voxel_sets_grid_shape(flight):
    assert infer(flight, bounds=(-5, -3.5, 2, 4, 6, 15), voxel=0.5).occupancy.shape == (26, 19, 18)


def test_infer_tiles_has_no_seams_in_memory_or_on_disk(flight, volume, monkeypatch, tmp_path):
    monkeypatch.setattr(tiling, "MAX_TILE_VOXELS", 1_000_000)
    tiled = infer_tiles(flight)
    tiles = list(tiled.tiles)
    assert len(tiles) >= 4
    tiled = replace(tiled, tile_factory=lambda: tiles)
    tiled.save(tmp_path / "volume.nc")
    for actual in (Volume.load(tmp_path / "volume.nc"), tiled.to_volume()):
        assert actual.grid == volume.grid
        assert set(actual.arrays) == set(volume.arrays)
        assert_same_unknown_voxels(actual, volume)
        for name, expected in volume.arrays.items():
            assert np.nanmean(np.abs(actual.arrays[name] - expected)) < 1e-3, name


def test_infer_rejects_bounds_too_large_for_memory(flight):
    with pytest.raises(LimitExceededError, match="in memory"):
        infer(flight, bounds=HUGE_BOUNDS)


def test_infer_tiles_saves_bounds_too_large_for_memory(flight, volume, tmp_path):
    infer_tiles(flight, bounds=HUGE_BOUNDS).save(tmp_path / "volume.nc")
    with xr.open_dataset(tmp_path / "volume.nc") as dataset:
        columns = dataset.occupancy.sel(x=volume.grid.x, y=volume.grid.y)
        actual = columns.sel(z=volume.grid.heights).values
        assert compute_iou(actual > 0.5, volume.occupancy > 0.5) > 0.99
        assert columns.sel(z=slice(-8, -5)).max() == columns.sel(z=slice(22, 24)).max() == 0
        assert dataset.occupancy[100, :50, :50].isnull().all()


def test_seen_voxels_have_lower_error_rate(scene_directory, volume):
    truth = GroundTruth.from_scene(scene_directory)
    actual = volume.resample_to_grid(truth.grid)
    is_in_canopy = truth.canopy_depth >= 0
    is_wrong = ((actual.occupancy[truth.scored_mask] > 0.5) != truth.occupied)[is_in_canopy]
    seen = actual.seen[truth.scored_mask][is_in_canopy]
    assert is_wrong[seen >= 2].mean() < 0.7 * is_wrong[seen == 0].mean()
    assert np.nanmedian(volume.seen[-1] / np.maximum(volume.views[-1], 1)) > 0.3


def test_larger_voxels_preserve_plant_area_and_canopy_height(volume):
    bounds = (-6, -6, 0, 6, 6, 12)
    fine = volume.resample_to_grid(MetricGrid.from_bounds(bounds, 0.25))
    coarse = volume.resample_to_grid(MetricGrid.from_bounds(bounds, 1))
    assert coarse.plant_area_density.mean() == pytest.approx(fine.plant_area_density.mean(), 1e-4)
    assert coarse.canopy_height.max() == fine.canopy_height.max()


def test_infer_ignores_repeated_frames(flight, volume):
    assert compute_volume_iou(volume, infer(Flight([*flight, *flight]))) == 1


def test_infer_predicts_empty_volume_over_bare_ground():
    scene = simulate_scene(create_scene_config(901, 0, grid=4, resolution=256, slabs=1))
    occupancy = infer(scene.flight).occupancy
    assert (occupancy > 0.5).sum() < 0.001 * np.isfinite(occupancy).sum()


def test_canopy_height_is_that_of_highest_occupied_voxel(volume):
    top_heights = volume.compute_top_heights() - volume.ground
    is_vegetated = (volume.occupancy > 0.5).any(axis=0)
    has_height = is_vegetated & np.isfinite(volume.canopy_height)
    assert has_height.sum() > 0.9 * is_vegetated.sum()
    expected = top_heights[has_height].clip(0)
    np.testing.assert_allclose(volume.canopy_height[has_height], expected, atol=0.01)
    assert not (volume.canopy_height[~is_vegetated] > 0).any()


@pytest.mark.parametrize("view_indices", [(12, 13), (6, 8, 17)], ids=["two", "three"])
def test_infer_finds_canopy_surface_from_few_views(scene_directory, flight, view_indices):
    volume = infer(Flight([flight.views[index] for index in view_indices]))
    labels = Volume.load(scene_directory / "labels.nc").resample_to_grid(volume.grid)
    errors = np.abs(volume.compute_top_heights() - labels.compute_top_heights())
    assert np.isfinite(errors).sum() * volume.grid.voxel**2 > 200
    assert np.nanmedian(errors) < 1


@pytest.mark.parametrize("ripple_contrast", [0, 20], ids=["calm", "rippled"])
def test_infer_marks_water_as_unknown(ripple_contrast):
    scene = simulate_scene(create_scene_config(901, 0, grid=4, resolution=256, slabs=1))
    rng = np.random.default_rng(0)
    views = []
    for view in scene.flight:
        shore_column = view.camera.compute_projection(view.pose) @ (0, 0, 0, 1)
        is_water = np.arange(256)[:, None] < shore_column[0] / shore_column[2]
        ripples = cv2.GaussianBlur(rng.normal(size=(256, 256)), (0, 0), 1.5)
        water = (70, 90, 110) + ripple_contrast * ripples[..., None] / ripples.std()
        views.append(replace(view, image=np.where(is_water, water, view.image).astype(np.uint8)))
    volume = infer(Flight(views), bounds=(-15, -8, -2, 12, 8, 20), refine=False)
    assert np.isnan(volume.canopy_height[:, volume.grid.x < -11]).mean() > 0.9
    assert np.isfinite(volume.canopy_height[:, volume.grid.x > 2]).mean() > 0.95
    assert (volume.canopy_height[:, np.abs(volume.grid.x) > 3] > 2).mean() < 0.01


def test_infer_rejects_one_view(flight):
    with pytest.raises(InsufficientCoverageError, match="2 or more views"):
        infer(Flight(flight.views[:1]))


def test_infer_rejects_blank_images(flight):
    with pytest.raises(InsufficientCoverageError, match="blank"):
        infer(transform_images(flight, np.zeros_like))


def test_infer_rejects_stationary_camera(flight):
    with pytest.raises(InsufficientCoverageError, match="parallax"):
        infer(Flight([flight.views[0]] * 8))


def test_infer_rejects_implausible_scale(flight):
    with pytest.raises(InputError, match=r"check .*scale"):
        infer(flight.scale_positions(1000))


def test_infer_rejects_bounds_outside_flight(flight):
    with pytest.raises(InsufficientCoverageError, match="too few views cover"):
        infer(flight, bounds=(100, 100, 0, 105, 105, 5))
