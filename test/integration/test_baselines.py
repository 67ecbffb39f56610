"""The point cloud baselines: voxelization, dilation, depth maps and COLMAP."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from deep_forest_cli.simulator_adapter import SimulatorAdapter
from deep_forest_core.grid import MetricGrid
from deep_forest_infer import read_flight
from deep_forest_infer.evaluation.baselines.depth import unproject_depth_maps
from deep_forest_infer.evaluation.baselines.dilation import score_dilated_points, voxelize_points
from deep_forest_infer.evaluation.baselines.photogrammetry import triangulate_colmap_points
from deep_forest_infer.evaluation.ground_truth import GroundTruth
from deep_forest_sim.dataset.writer import generate_dataset
from support.cli import run_cli
from support.scenes import create_scene_config
from support.volumes import compute_iou

pytest.importorskip("open3d")
pytestmark = pytest.mark.xdist_group("evaluation")

# In a dilated score, these thresholds select zero and one dilation steps.
UNDILATED_THRESHOLD = 0.999
ONE_STEP_THRESHOLD = 0.998


@pytest.fixture(scope="module")
def truth(scene_directory):
    return GroundTruth.from_scene(scene_directory)


@given(st.integers(0, 10**6))
@settings(max_examples=10)
def test_voxelize_points_matches_histogram(seed):
    grid = MetricGrid.from_bounds((-1, 0, 2, 1, 3, 3))
    points = np.random.default_rng(seed).uniform(-2, 4, (2000, 3))
    expected = np.histogramdd(points[:, ::-1], grid.shape, [(2, 3), (0, 3), (-1, 1)])[0] > 0
    np.testing.assert_array_equal(voxelize_points(points, grid), expected)


def test_dilation_sweep_matches_iterated_binary_dilation(truth):
    points = np.random.default_rng(0).uniform((-9, -9, 5), (9, 9, 12), (300, 3))
    score = score_dilated_points(points, truth)
    occupied = voxelize_points(points, truth.grid)
    ious = score.sweep_dilation_ious()
    for step_count in (1, 4, score.best_dilation_steps):
        dilated = ndimage.binary_dilation(occupied, iterations=step_count)[truth.scored_mask]
        assert ious[step_count] == pytest.approx(compute_iou(dilated, truth.occupied))
    assert score.iou == ious.max()


def test_dilated_score_is_zero_without_points(truth):
    assert score_dilated_points(np.empty((0, 3)), truth).iou == 0


def test_true_depth_points_lie_on_vegetation_on_both_grids(scene_directory, flight, truth):
    points = unproject_depth_maps(flight, SimulatorAdapter().render_true_depths(scene_directory))
    frustum_truth = truth.read_frustum_truth(scene_directory, np.array([314, 392]))
    for grid_truth in (truth, frustum_truth):
        score = score_dilated_points(points, grid_truth)
        metrics = score.compute_confusion(UNDILATED_THRESHOLD).compute_metrics()
        assert metrics["precision"] > 0.97
        assert metrics["recall"] > 0.02


def test_colmap_points_lie_on_vegetation(tmp_path):
    pytest.importorskip("pycolmap")
    scene_config = create_scene_config(900, 120, grid=2, spacing=2, resolution=320, slabs=1)
    [scene_directory] = generate_dataset([scene_config], tmp_path)
    points = triangulate_colmap_points(read_flight(scene_directory))
    assert len(points) > 100
    score = score_dilated_points(points, GroundTruth.from_scene(scene_directory))
    assert score.compute_confusion(ONE_STEP_THRESHOLD).compute_metrics()["precision"] > 0.5


def test_evaluate_command_names_missing_depth_package(scene_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "depth_anything_3.api", None)
    result = run_cli("evaluate", scene_directory, "--depth", "no/such-model")
    assert result.returncode == 1
    assert "Depth-Anything-3" in result.stderr
    assert "Traceback" not in result.stderr
