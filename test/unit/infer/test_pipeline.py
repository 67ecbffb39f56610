import logging
from dataclasses import replace

import numpy as np
import pytest

from deep_forest_core.camera import create_pose
from deep_forest_core.diagnostics import Diagnostics
from deep_forest_core.errors import (
    InputError,
    InsufficientCoverageError,
    OptionError,
    PoseValidationError,
)
from deep_forest_core.flight import Flight
from deep_forest_core.frames import WorldFrame
from deep_forest_core.io.volume_file import open_volume
from deep_forest_infer import pipeline as pipeline_module
from deep_forest_infer.mapping import infer_tiles
from deep_forest_infer.model.speculation import MAX_VIEWS_PER_STEP
from deep_forest_infer.options import MappingOptions
from deep_forest_infer.pipeline import MappingPipeline
from deep_forest_infer.sources.drop_reasons import DropCause
from support.stub_model import STUB_OCCUPANCY, StubModel, create_stub_views, patch_pose_validation

UTM_CRS = "EPSG:32633"
GEOREFERENCE = WorldFrame(UTM_CRS, create_pose(np.eye(3), (500_000, 5_000_000, 400)))


@pytest.fixture(autouse=True)
def validated_flights(monkeypatch):
    return patch_pose_validation(monkeypatch)


@pytest.fixture
def model():
    return StubModel()


def create_offline_pipeline(model, views, **options):
    pipeline = MappingPipeline(MappingOptions(**options), model=model)
    pipeline.add_views(views)
    return pipeline


def create_live_pipeline(model, views, *georeference):
    pipeline = MappingPipeline(model=model, views_preselected=True)
    pipeline.set_views(views, *georeference)
    while pipeline.integrate_step():
        pass
    return pipeline


def test_build_volume_records_model_frame_and_poses(model):
    volume = create_offline_pipeline(model, create_stub_views(5)).build_volume()
    attributes = dict(volume.attributes)
    assert len(attributes.pop("model_sha256")) == 64
    assert attributes == {"model": "stub", "frame": "input", "poses": "as given"}
    assert len(volume.flight) == 5


def test_saved_volume_has_diagnostics_of_reading_and_of_view_selection(model, tmp_path):
    views = create_stub_views(5)
    flight = Flight([*views, views[-1]]).add_diagnostics({"unreadable": 2}, ["\udce9.bag is cut"])
    pipeline = create_offline_pipeline(model, flight)
    pipeline.build_volume()  # A second result must not count the images again.
    pipeline.build_volume().save(tmp_path / "volume.nc")
    with open_volume(tmp_path / "volume.nc") as dataset:
        diagnostics = Diagnostics.from_attributes(dataset.attrs)
    assert diagnostics.drop_counts == {"unreadable": 2, DropCause.HOVERING.value: 1}
    assert diagnostics.warnings == ("?.bag is cut",)


def test_live_volume_has_latest_drop_counts(model):
    views = create_stub_views(5)
    pipeline = create_live_pipeline(model, views)
    pipeline.validate_poses()
    pipeline.set_views(views, drop_counts={"blank": 3})
    assert pipeline.build_volume().attributes["dropped_images"] == '{"blank": 3}'


def test_build_volume_keeps_crs_of_flight(model):
    flight = Flight(create_stub_views(5), WorldFrame(UTM_CRS))
    assert create_offline_pipeline(model, flight).build_volume().attributes["crs"] == UTM_CRS


def test_build_volume_keeps_crs_when_views_are_streamed(model):
    pipeline = MappingPipeline(model=model)
    for view in create_stub_views(5):
        pipeline.add_views([view], frame=WorldFrame(UTM_CRS))
        assert pipeline.integrate_step()
    assert pipeline.build_volume().attributes["crs"] == UTM_CRS
    assert len(model.builders) == 1


def test_build_volume_uses_requested_grid(model):
    bounds = (-1, -1, 0, 1, 1, 1)
    volume = create_offline_pipeline(model, create_stub_views(5), bounds=bounds, voxel=0.5)
    occupancy = volume.build_volume().to_volume().occupancy
    np.testing.assert_array_equal(occupancy, np.full((2, 4, 4), STUB_OCCUPANCY))


def test_build_volume_tiles_can_be_iterated_twice(model):
    volume = create_offline_pipeline(model, create_stub_views(5)).build_volume()
    assert model.predict_count == 0
    np.testing.assert_array_equal(volume.to_volume().occupancy, volume.to_volume().occupancy)


def test_build_volume_raises_when_bounds_are_not_covered(model):
    pipeline = create_offline_pipeline(model, create_stub_views(5), bounds=(50, 50, 0, 51, 51, 1))
    with pytest.raises(InsufficientCoverageError, match="too few views cover"):
        pipeline.build_volume().to_volume()


@pytest.mark.parametrize("view_count", [0, 1])
def test_build_volume_raises_with_too_few_views(model, view_count):
    with pytest.raises(InsufficientCoverageError, match="2 or more views"):
        create_offline_pipeline(model, create_stub_views(view_count)).build_volume()


def test_add_views_rejects_another_crs(model):
    pipeline = create_offline_pipeline(model, Flight(create_stub_views(2), WorldFrame(UTM_CRS)))
    with pytest.raises(InputError, match=UTM_CRS):
        pipeline.add_views(Flight(create_stub_views(2, start=2), WorldFrame("EPSG:32615")))


def test_pipeline_rejects_terrain_when_model_does_not_support_it(model):
    with pytest.raises(OptionError, match="'stub' does not support the terrain option"):
        MappingPipeline(MappingOptions(terrain="dtm.tif"), model=model)


def test_validate_poses_runs_again_only_after_views_change(model, validated_flights):
    pipeline = create_offline_pipeline(model, create_stub_views(5))
    pipeline.validate_poses()
    pipeline.build_volume()
    pipeline.add_views(create_stub_views(1, start=5))
    pipeline.build_volume()
    assert [len(flight) for flight in validated_flights] == [5, 6]


@pytest.fixture
def nir_model(monkeypatch):
    def add_nir_band(flight, **_options):
        bands = ("red", "green", "blue", "nir_synthetic")
        views = [replace(view, image=view.image[..., [0, 1, 2, 0]], bands=bands) for view in flight]
        return replace(flight, views=views)

    monkeypatch.setattr(pipeline_module, "with_nir", add_nir_band)
    return StubModel(is_incremental=False, required_bands=("red", "nir"))


def test_build_volume_adds_nir_before_validating_poses(nir_model, validated_flights):
    create_offline_pipeline(nir_model, create_stub_views(5)).build_volume()
    assert validated_flights[0].views[0].bands[-1] == "nir_synthetic"
    assert nir_model.builders[0].views[0].bands[-1] == "nir_synthetic"


def test_infer_tiles_validates_poses_on_original_bands(nir_model, validated_flights):
    infer_tiles(Flight(create_stub_views(5)), model=nir_model)
    assert [len(flight.views[0].bands) for flight in validated_flights] == [3]
    assert nir_model.builders[0].views[0].bands[-1] == "nir_synthetic"


def test_build_model_input_restarts_when_selection_drops_integrated_view(model):
    views = create_stub_views(5)
    pipeline = create_offline_pipeline(model, [*views, replace(views[-1], name="repeated")])
    pipeline.integrate_step()
    pipeline.build_model_input()
    assert [len(builder.views) for builder in model.builders] == [6, 5]


def test_integrate_step_consumes_one_batch(model):
    pipeline = MappingPipeline(model=model, views_preselected=True)
    pipeline.set_views(create_stub_views(MAX_VIEWS_PER_STEP + 1))
    progress = [(pipeline.integrate_step(), pipeline.integrated_view_count) for _ in range(3)]
    total = MAX_VIEWS_PER_STEP + 1
    assert progress == [(True, MAX_VIEWS_PER_STEP), (True, total), (False, total)]


def test_integrate_step_restarts_when_view_is_withdrawn(model):
    views = create_stub_views(6)
    pipeline = create_live_pipeline(model, views[:5])
    pipeline.set_views(views[1:])
    assert pipeline.integrate_step()
    assert [builder.views for builder in model.builders] == [views[:5], views[1:]]


def test_integrate_step_keeps_views_when_georeference_changes(model):
    views = create_stub_views(5)
    pipeline = create_live_pipeline(model, views)
    pipeline.set_views(views, GEOREFERENCE)
    assert not pipeline.integrate_step()
    [builder] = model.builders
    assert (builder.views, builder.georeference) == (views, GEOREFERENCE)


def test_incremental_steps_do_nothing_when_model_is_not_incremental():
    model = StubModel(is_incremental=False)
    pipeline = create_live_pipeline(model, create_stub_views(5))
    pipeline.update_preview()
    assert not pipeline.precompute_step()
    assert pipeline.get_preview() is None
    assert pipeline.build_provisional_input() is None
    assert not model.builders


def test_integrate_step_logs_and_records_error(caplog):
    error = InputError("implausible scale")
    pipeline = create_live_pipeline(StubModel(add_error=error), create_stub_views(5))
    assert pipeline.speculation_error is error
    assert not pipeline.precompute_step()
    [record] = caplog.records
    assert record.levelno == logging.WARNING
    assert "implausible scale" in record.getMessage()


def test_build_model_input_raises_speculation_error_that_recurs():
    model = StubModel(add_error=InputError("implausible scale"))
    with pytest.raises(InputError, match="implausible scale"):
        create_live_pipeline(model, create_stub_views(5)).build_model_input()


def test_build_model_input_recovers_from_transient_speculation_error():
    model = StubModel(add_error=OSError("no space left on device"))
    pipeline = create_live_pipeline(model, create_stub_views(5))
    model.add_error = None
    pipeline.build_model_input()
    assert len(model.builders[-1].views) == 5
    assert pipeline.speculation_error is None


def test_update_preview_provides_volume_area_and_frame(model):
    pipeline = create_live_pipeline(model, create_stub_views(5, z_down=True), GEOREFERENCE)
    assert (pipeline.get_preview(), pipeline.covered_area_m2) == (None, 0)
    pipeline.update_preview()
    preview = pipeline.get_preview()
    assert pipeline.covered_area_m2 == 16
    assert (preview.frame.crs, preview.frame.is_z_flipped) == (UTM_CRS, True)
    assert preview.bounds.minimum == (499_998, 4_999_998, 400)


def test_update_preview_does_not_suspend_steps_when_coverage_is_insufficient():
    model = StubModel(build_error=InsufficientCoverageError("too early"))
    pipeline = create_live_pipeline(model, create_stub_views(5))
    pipeline.update_preview()
    assert pipeline.speculation_error is None
    assert pipeline.precompute_step()


def test_build_model_input_returns_provisional_input_when_poses_are_unchanged(model):
    views = create_stub_views(5)
    pipeline = create_live_pipeline(model, views)
    provisional_input = pipeline.build_provisional_input()
    pipeline.set_views(list(views))
    assert pipeline.build_model_input() is provisional_input
    assert model.builders[0].build_count == 1


def test_build_model_input_restarts_when_poses_are_refined(model, monkeypatch):
    patch_pose_validation(monkeypatch, refine=True)
    pipeline = create_live_pipeline(model, create_stub_views(5, z_down=True), GEOREFERENCE)
    provisional_input = pipeline.build_provisional_input()
    final_input = pipeline.build_model_input()
    assert len(model.builders) == 2
    assert final_input is not provisional_input
    assert final_input.bounds == provisional_input.bounds
    assert final_input.frame.crs == UTM_CRS
    np.testing.assert_array_equal(
        final_input.frame.input_to_world, provisional_input.frame.input_to_world
    )


def test_build_provisional_input_precedes_pose_validation(model, monkeypatch):
    patch_pose_validation(monkeypatch, error=PoseValidationError("the pose error is 20°"))
    pipeline = create_live_pipeline(model, create_stub_views(5))
    assert pipeline.build_provisional_input() is not None
    with pytest.raises(PoseValidationError):
        pipeline.build_model_input()


def test_build_provisional_input_returns_none_when_reconstruction_fails():
    model = StubModel(build_error=InsufficientCoverageError("no parallax"))
    pipeline = create_live_pipeline(model, create_stub_views(5))
    assert pipeline.build_provisional_input() is None
    assert pipeline.speculation_error is model.build_error


def test_reset_discards_views_and_work(model):
    pipeline = create_live_pipeline(model, create_stub_views(5))
    pipeline.update_preview()
    pipeline.validate_poses()
    pipeline.reset()
    assert not pipeline.integrate_step()
    assert pipeline.integrated_view_count == pipeline.covered_area_m2 == 0
    assert pipeline.flight is None
