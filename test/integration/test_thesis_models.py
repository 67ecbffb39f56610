"""The thesis networks and their focal stacks, on a simulated flight."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from deep_forest_core.camera import create_pose
from deep_forest_core.errors import InputError, ModelError, OptionError
from deep_forest_core.flight import Flight
from deep_forest_core.frames import LOCAL_FRAME, Z_FLIP
from deep_forest_core.grid import MetricGrid
from deep_forest_infer import focal_stack, infer
from deep_forest_infer.evaluation.ground_truth import GroundTruth
from deep_forest_infer.model.prediction import predict_volume
from deep_forest_infer.model.registry import load_model
from deep_forest_infer.model.thesis.builder import FocalStackInput
from deep_forest_infer.model.thesis.input import CODE_MEAN, build_stack_for_slabs
from deep_forest_infer.model.thesis.spec import ThesisModelSpec

pytestmark = pytest.mark.xdist_group("thesis_models")

SHIPPED_NAMES = ["v1", "v2", "v3", "v3b"]
CROWN_BOUNDS = (-8, -8, 11, 8, 8, 11.25)
CROWN_SLABS = np.array([350])


@pytest.fixture(scope="module")
def infer_crowns(flight):
    return cache(lambda name: infer(flight, model=name, bounds=CROWN_BOUNDS))


@pytest.fixture(scope="module")
def grey_flight(flight):
    return Flight([replace(view, image=view.image[..., 1], bands=()) for view in flight])


@pytest.fixture(scope="module")
def crown_stack(flight):
    return build_stack_for_slabs(flight, ThesisModelSpec("v1"), CROWN_SLABS)


def test_normalized_stack_correlates_with_focal_stack(flight, crown_stack):
    expected = focal_stack(flight, grid=crown_stack.get_frustum(CROWN_SLABS)).mean
    assert np.corrcoef(expected[..., 1].ravel(), crown_stack.values[..., 1].ravel())[0, 1] > 0.995


def test_normalized_stack_is_exposure_invariant(flight, crown_stack):
    views = [replace(view, image=view.image.astype(np.uint16) * 9 + 2000) for view in flight]
    actual = build_stack_for_slabs(Flight(views), ThesisModelSpec("v1"), CROWN_SLABS)
    assert np.abs(actual.values.astype(int) - crown_stack.values).max() <= 1


def test_stack_marks_predicted_nir_as_synthetic(flight):
    stack = build_stack_for_slabs(Flight(flight.views[:4]), ThesisModelSpec("v3"), CROWN_SLABS)
    assert stack.bands == ("red", "nir_synthetic", "ndvi_synthetic")


def test_stack_uses_measured_nir(flight):
    bands = ("red", "green", "blue", "nir")
    views = [
        replace(view, image=view.image[..., [0, 1, 2, 0]], bands=bands) for view in flight.views[:4]
    ]
    stack = build_stack_for_slabs(Flight(views), ThesisModelSpec("v3"), CROWN_SLABS)
    assert stack.bands == ("red", "nir", "ndvi")
    assert (stack.values[..., 2] == CODE_MEAN).all()  # NIR equals red, so NDVI is constant.


@pytest.mark.parametrize("name", SHIPPED_NAMES)
def test_shipped_network_finds_crowns(scene_directory, infer_crowns, name):
    volume = infer_crowns(name)
    assert volume.grid == MetricGrid.from_bounds(CROWN_BOUNDS)
    assert volume.views.min() >= 9
    labels = GroundTruth.from_scene(scene_directory).volume.resample_to_grid(volume.grid)
    assert np.corrcoef(volume.occupancy.ravel(), labels.occupancy.ravel() > 0.5)[0, 1] > 0.3
    assert ("synthetic" in volume.attributes["bands"]) == (name in ("v2", "v3"))


@pytest.mark.parametrize("name", SHIPPED_NAMES)
def test_shipped_network_was_trained_on_as_many_plantations_as_default_model(name):
    presets = load_model().card["presets"]
    plantation_count = sum(preset in ("thesis", "plantation") for preset in presets)
    assert len(load_model(name).card["seeds"]) >= plantation_count


def test_thesis_volume_is_invariant_to_translation_and_z_flip(flight, infer_crowns):
    translation = (500, -300, -45)  # A whole number of voxels, and of steps of five slabs.
    moved_flight = flight.apply_transform(Z_FLIP @ create_pose(np.eye(3), translation))
    actual = infer(moved_flight, model="v2", bounds=np.add(CROWN_BOUNDS, np.tile(translation, 2)))
    assert "turned" in actual.attributes["frame"]
    np.testing.assert_allclose(actual.occupancy, infer_crowns("v2").occupancy, atol=0.05)


def test_nir_model_rejects_grey_flight(grey_flight):
    with pytest.raises(InputError, match="NIR prediction requires red, green and blue"):
        infer(grey_flight, model="v3", bounds=CROWN_BOUNDS)


@pytest.mark.parametrize("bounds", [(0, 0, 40, 1, 1, 41), (15, 0, 0, 20, 1, 9)])
def test_thesis_model_rejects_bounds_outside_frustum(flight, bounds):
    with pytest.raises(OptionError, match="the bounds lie outside it"):
        infer(flight, model="v1", bounds=bounds)


def test_thesis_model_rejects_stack_with_other_bands(grey_flight):
    architecture = ThesisModelSpec("v3b")
    stack = build_stack_for_slabs(grey_flight, architecture, np.array([0]))
    model_input = FocalStackInput(stack, architecture, LOCAL_FRAME)
    with pytest.raises(ModelError, match="'v3' requires a focal stack of red, nir, ndvi"):
        predict_volume(load_model("v3"), model_input, 0.25).to_volume()
