"""The pipeline's incremental steps with the default model, without ROS."""

from dataclasses import replace
from unittest.mock import create_autospec

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_forest_core.compute import spill_store
from deep_forest_core.compute.threads import limit_threads
from deep_forest_core.frames import LOCAL_FRAME, WorldFrame
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_infer import infer
from deep_forest_infer.model import tiling
from deep_forest_infer.model.prediction import predict_volume
from deep_forest_infer.model.unet import incremental, tile_cache
from deep_forest_infer.model.unet.accumulation import accumulate_evidence
from deep_forest_infer.model.unet.evidence import CHANNELS
from deep_forest_infer.pipeline import MappingPipeline
from deep_forest_infer.reconstruction.plane_sweep.coarse_to_fine import CoarseToFineMatcher
from deep_forest_infer.reconstruction.plane_sweep.neighbors import LOOKAHEAD_VIEW_COUNT
from deep_forest_sim.config.scene import SceneConfig
from deep_forest_sim.dataset.simulation import simulate_scene
from support import bags
from support.volumes import compute_iou

pytestmark = pytest.mark.xdist_group("incremental_mapping")


def stream_views(views, get_georeference=lambda view_count: LOCAL_FRAME):
    """Return a pipeline that has run every available step after each view."""
    pipeline = MappingPipeline(views_preselected=True)
    for view_count in range(1, len(views) + 1):
        pipeline.set_views(views[:view_count], get_georeference(view_count))
        assert pipeline.integrate_step()
        if view_count % 3 == 0:
            pipeline.update_preview()
        while pipeline.precompute_step():
            pass
    assert pipeline.speculation_error is None
    return pipeline


def spy_on(monkeypatch, owner, name):
    original = getattr(owner, name)
    spy = create_autospec(original, side_effect=original)
    monkeypatch.setattr(owner, name, spy)
    return spy


def predict_provisional_volume(pipeline):
    return predict_volume(pipeline.model, pipeline.build_provisional_input(), 0.25).to_volume()


@pytest.fixture(scope="module")
def streamed_pipeline(flight):
    """A pipeline that was fed as in the documented example."""
    pipeline = MappingPipeline()
    for view in flight:
        pipeline.add_views([view], frame=flight.frame)
        pipeline.integrate_step()
    return pipeline


@pytest.fixture(scope="module")
def unet_input(streamed_pipeline):
    return streamed_pipeline.build_model_input()


def test_streamed_views_give_volume_of_infer(streamed_pipeline, volume):
    actual = streamed_pipeline.build_volume().to_volume()
    assert actual.attributes == volume.attributes
    for name, expected in volume.arrays.items():
        np.testing.assert_array_equal(actual.arrays[name], expected, name)


def test_precomputation_leaves_little_work_and_preserves_volume(flight, volume, monkeypatch):
    pipeline = stream_views(flight.views)
    estimate_depth = spy_on(monkeypatch, CoarseToFineMatcher, "estimate_depth")
    recount_rays = spy_on(monkeypatch, incremental, "accumulate_evidence")
    actual = predict_provisional_volume(pipeline)
    assert actual.grid == volume.grid
    assert compute_iou(actual.occupancy > 0.5, volume.occupancy > 0.5) > 0.998
    assert recount_rays.call_count == 0
    assert estimate_depth.call_count <= LOOKAHEAD_VIEW_COUNT

    # A new frame object forces another reconstruction, which must reuse every depth map.
    estimate_depth.reset_mock()
    pipeline.set_views(flight.views, WorldFrame())
    assert pipeline.build_provisional_input() is not None
    assert estimate_depth.call_count == 0


def test_late_georeference_gives_offline_volume(flight):
    georeference = WorldFrame("EPSG:32633", bags.compute_home_to_utm())
    pipeline = stream_views(flight.views, lambda count: georeference if count > 16 else LOCAL_FRAME)
    expected = infer(flight.convert_to_frame(georeference))
    actual = predict_provisional_volume(pipeline).resample_to_grid(expected.grid)
    assert actual.attributes["crs"] == georeference.crs
    assert compute_iou(actual.occupancy > 0.5, expected.occupancy > 0.5) > 0.98


def test_long_flight_predicts_regions_early_and_spills_them(monkeypatch):
    survey = {"pattern": "line", "views": 44, "spacing": 2, "resolution": 160, "fov": 35}
    scene_config = SceneConfig(
        seed=902, woodland={"height": 10, "gaps": 0.2}, survey=survey | {"slabs": 1}
    )
    flight = simulate_scene(scene_config).flight
    expected = infer(flight, refine=False)
    monkeypatch.setattr(tiling, "MAX_TILE_VOXELS", 10**6)
    monkeypatch.setattr(tile_cache, "MIN_VIEWS_SINCE_OVERLAP", 2)
    monkeypatch.setattr(spill_store, "MEMORY_BUDGET_BYTES", 0)
    pipeline = stream_views(flight.views)
    model_input = pipeline.build_provisional_input()

    regions = model_input.cached_regions.values()
    cached_volumes = [volume for region in regions for _, volume in region.predictions]
    assert cached_volumes
    assert not any(volume.occupancy.flags.owndata for volume in cached_volumes)

    predict_evidence = spy_on(monkeypatch, type(pipeline.model), "predict_evidence")
    tiled = predict_volume(pipeline.model, model_input, 0.25)
    tiles = list(tiled.tiles)
    assert 0 < predict_evidence.call_count < len(tiles)
    actual = replace(tiled, tile_factory=lambda: tiles).to_volume().resample_to_grid(expected.grid)
    assert compute_iou(actual.occupancy > 0.5, expected.occupancy > 0.5) > 0.97


@given(st.lists(st.integers(1, 25), min_size=1, max_size=4), st.integers(0, 10))
@settings(max_examples=6)
def test_incremental_ray_counts_equal_batch_counts(unet_input, view_counts, bottom_steps):
    view_depths = unet_input.view_depths
    counts = incremental.IncrementalRayCounts()
    for view_count in sorted(view_counts):
        corners = [
            depth.compute_frustum_bounds(50).to_array() for depth in view_depths[:view_count]
        ]
        bounds = Bounds.from_points(np.array(corners)).with_z_range(-2, 18)
        grid = MetricGrid.from_snapped_bounds(bounds, 1)
        counts.add_pending_depths(view_depths[:view_count], grid, view_count)
    grid = grid.crop_to_bounds(Bounds.from_sequence((-9, -9, -bottom_steps / 5, 9, 9, 18)))
    actual = counts.build_evidence(view_depths, grid)
    expected = accumulate_evidence(view_depths, grid)
    np.testing.assert_array_equal(actual.view_counts, expected.view_counts)
    assert (np.abs(actual.channels.astype(int) - expected.channels)[1:-1] > 1).mean() < 1e-3


def test_evidence_does_not_depend_on_thread_count(unet_input):
    grid = unet_input.grid.crop_to_bounds(Bounds.from_sequence((-6, -15, -2, 6, 15, 18)))
    results = []
    for thread_count in (1, 3):
        with limit_threads(thread_count):
            results.append(accumulate_evidence(unet_input.view_depths, grid).channels)
    np.testing.assert_array_equal(*results)


def test_evidence_of_tile_equals_that_part_of_larger_grid(unet_input):
    grid = unet_input.grid.crop_to_bounds(Bounds.from_sequence((-12, -12, -2, 12, 12, 18)))
    tile = grid.crop_to_bounds(Bounds.from_sequence((2, -9, -2, 7, -3, 18)))
    expected = accumulate_evidence(unet_input.view_depths, grid).channels[grid.get_slices(tile)]
    actual = accumulate_evidence(unet_input.view_depths, tile).channels
    differences = np.abs(actual.astype(int) - expected)
    local_channels = [name != "wide_coherence" for name in CHANNELS]
    assert (differences[..., local_channels] > 1).mean() < 1e-3
