"""Ground truth on both grids, the split-half check and the evaluate command."""

import csv
import re
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.dataset.scene import read_slabs
from deep_forest_core.errors import InsufficientCoverageError, OptionError
from deep_forest_core.flight import Flight
from deep_forest_core.grid import FrustumGrid, MetricGrid
from deep_forest_core.volume.resampling import ScalarField
from deep_forest_infer.evaluation.ground_truth import (
    GroundTruth,
    TrivialBaseline,
    compute_height_profile,
)
from deep_forest_infer.evaluation.split_half import check_split_half_consistency
from deep_forest_infer.model.registry import load_model
from support.cli import run_cli

pytestmark = pytest.mark.xdist_group("evaluation")


@pytest.fixture(scope="module")
def voxel_truth(scene_directory):
    return GroundTruth.from_scene(scene_directory)


@pytest.fixture(scope="module")
def frustum_truth(voxel_truth, scene_directory):
    return voxel_truth.read_frustum_truth(scene_directory, np.arange(550))


@pytest.fixture(scope="module")
def baseline_scores(voxel_truth, scene_directory):
    return voxel_truth.score_trivial_baselines(compute_height_profile([scene_directory]))


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def compute_linear_field(grid, gradient):
    rows, columns = np.indices(grid.shape[1:])
    pixels = [columns, rows, np.ones_like(rows)]
    points = np.einsum("pij,jrc->prci", grid.compute_plane_transforms(), pixels)
    return points[..., :3] @ gradient / points[..., 3]


def test_voxel_labels_score_iou_one(voxel_truth):
    assert voxel_truth.score_prediction(voxel_truth.volume).iou == 1


def test_all_occupied_baseline_scores_occupied_fraction(voxel_truth, baseline_scores):
    expected = voxel_truth.occupied.mean()
    assert baseline_scores[TrivialBaseline.ALL_OCCUPIED].iou == pytest.approx(expected)


def test_under_canopy_baseline_beats_all_occupied_without_false_negatives(baseline_scores):
    score = baseline_scores[TrivialBaseline.ALL_UNDER_CANOPY]
    assert score.compute_confusion().false_negatives == 0
    assert score.iou > baseline_scores[TrivialBaseline.ALL_OCCUPIED].iou


def test_height_profile_baseline_has_no_volume_error_on_its_own_scene(baseline_scores):
    score = baseline_scores[TrivialBaseline.HEIGHT_PROFILE]
    assert score.volume_error == pytest.approx(0, abs=1e-6)


def test_slab_labels_score_iou_one_in_cropped_frustum(frustum_truth, scene_directory):
    assert frustum_truth.grid.shape == (8, 220, 220)
    labels = ScalarField(*read_slabs(scene_directory, frustum_truth.grid.heights))
    assert frustum_truth.score_prediction(labels).iou == 1


def test_frustum_truth_agrees_with_voxel_truth(frustum_truth, voxel_truth):
    label_score = frustum_truth.score_prediction(voxel_truth.volume)
    assert label_score.compute_confusion().compute_metrics()["precision"] > 0.9
    canopy_score = frustum_truth.score_trivial_baselines([1])[TrivialBaseline.ALL_UNDER_CANOPY]
    assert canopy_score.compute_confusion().compute_metrics()["recall"] > 0.85


@given(st.integers(0, 10**6))
@settings(max_examples=10)
def test_interpolation_preserves_linear_field_between_frustum_and_voxels(seed):
    rng = np.random.default_rng(seed)
    rotation = Rotation.from_rotvec(rng.normal(0, 0.1, 3)).as_matrix()
    pose = create_pose(rotation @ NADIR_ROTATION, (*rng.normal(0, 1, 2), 30))
    frustum = FrustumGrid(Camera.from_fov(96, 64, 30), pose, np.arange(2, 6, 0.15))
    voxel_grid = MetricGrid.from_bounds((-6, -6, 1, 6, 6, 5))
    gradient = rng.normal(0, 1, 3)
    for source, target in ((frustum, voxel_grid), (voxel_grid, frustum)):
        field = ScalarField(source, compute_linear_field(source, gradient))
        errors = np.abs(field.interpolate_to_grid(target) - compute_linear_field(target, gradient))
        assert 0.05 < np.isnan(errors).mean() < 0.95
        assert np.nanmedian(errors) < 0.01
        # The maximum occurs at the edges of the source grid.
        assert np.nanmax(errors) < 0.3 * np.abs(gradient).sum()


def test_no_truth_command_reports_agreement_above_chance(scene_directory):
    result = run_cli("evaluate", scene_directory, "--no-truth")
    assert result.returncode == 0, result.stderr
    values = map(float, re.findall(r"\d\.\d{3}", result.stdout))
    iou, shifted_iou, correlation, planar_correlation = values
    assert iou > shifted_iou + 0.15
    assert correlation > planar_correlation + 0.05


def test_split_half_check_rejects_flight_with_shuffled_images(flight):
    permutation = np.random.default_rng(0).permutation(len(flight))
    views = [
        replace(view, image=flight.views[index].image)
        for view, index in zip(flight, permutation, strict=True)
    ]
    with pytest.raises(InsufficientCoverageError, match="overlap too little"):
        check_split_half_consistency(Flight(views), load_model())


def test_split_half_check_requires_four_views(flight):
    with pytest.raises(InsufficientCoverageError, match="at least 4 views, got 3"):
        check_split_half_consistency(Flight(flight.views[:3]), load_model())


def test_split_half_check_requires_plant_area_density(flight):
    with pytest.raises(OptionError, match="requires plant area density"):
        check_split_half_consistency(flight, load_model("v1"))


def test_evaluate_command_writes_scores_and_figures(
    scene_directory, voxel_truth, volume, tmp_path, monkeypatch
):
    # A spreadsheet would parse this name as a formula, and Matplotlib as invalid mathtext.
    scene_name = "=plot $^$"
    shutil.copytree(scene_directory, tmp_path / scene_name)
    volume.save(tmp_path / "volume.nc")
    monkeypatch.chdir(tmp_path)

    result = run_cli("evaluate", scene_name, "--volume", "volume.nc", "-o", "out")

    assert result.returncode == 0, result.stderr
    rows = read_csv_rows(tmp_path / "out" / "scores.csv")
    assert [row["method"] for row in rows] == ["volume.nc", *TrivialBaseline]
    assert rows[0]["scene"] == f"'{scene_name}"
    expected_iou = voxel_truth.score_prediction(volume).iou
    assert float(rows[0]["IoU"]) == pytest.approx(expected_iou, abs=1e-4)
    figures = [cv2.imread(str(path)) for path in (tmp_path / "out").glob("*.png")]
    assert [figure.std() > 15 for figure in figures] == [True, True]


def test_evaluate_command_scores_several_models_in_selected_layers(scene_directory, tmp_path):
    model_options = ["--model", "v2", "--model", "v1"]
    result = run_cli(
        "evaluate", scene_directory, *model_options, "-o", tmp_path, "--layers", "314,392"
    )
    assert result.returncode == 0, result.stderr
    v2_row, v1_row, baseline_row, *_ = read_csv_rows(tmp_path / "scores_layer_392.csv")
    methods = [row["method"] for row in (v2_row, v1_row, baseline_row)]
    assert methods == ["v2", "v1", TrivialBaseline.HEIGHT_PROFILE]
    assert float(v1_row["best IoU"]) > float(v1_row["occupied share"])
    # No sample of this layer lies 5 m below the canopy surface.
    assert v1_row["IoU below 5 m"] == ""
    assert "5 x 5 pixels" in v2_row["label rule"]


def test_evaluate_command_rejects_layer_that_scene_lacks(scene_directory):
    result = run_cli("evaluate", scene_directory, "--model", "v1", "--layers", "200")
    assert "has no slab 200" in result.stderr


def test_evaluate_command_rejects_baseline_with_no_truth(scene_directory):
    result = run_cli("evaluate", scene_directory, "--no-truth", "--colmap")
    assert "--colmap is not for --no-truth" in result.stderr
