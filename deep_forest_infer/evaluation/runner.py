"""Runs several methods on the same scenes. Each predicts once and is scored on every grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deep_forest_core.errors import OptionError
from deep_forest_core.flight import Flight
from deep_forest_core.grid import Bounds
from deep_forest_core.slabs import get_slab_index
from deep_forest_core.volume.dense import Volume
from deep_forest_core.volume.resampling import ScalarField
from deep_forest_infer.evaluation.baselines.dilation import score_dilated_points
from deep_forest_infer.evaluation.figures import save_curves_figure, save_volumes_figure
from deep_forest_infer.evaluation.ground_truth import GroundTruth
from deep_forest_infer.evaluation.metrics import Score
from deep_forest_infer.evaluation.tables import (
    ScoresByMethod,
    ScoresByScene,
    format_score_table,
    pool_scenes,
    write_scores_csv,
)
from deep_forest_infer.loader import read_flight
from deep_forest_infer.model.base import DEFAULT_SLAB_STEP

_VOXEL_GRID_NAME = "voxels"
_FRUSTUM_GRID_NAME = "frustum"


@dataclass(frozen=True, eq=False)
class EvaluationCase:
    """The input of a method for one scene.

    Attributes:
        scene_directory: The generated scene.
        flight: The scene's views, in metres.
        bounds: The region to predict.
        slabs: The indices of the slabs to predict, or None for the model's default slabs.
    """

    scene_directory: Path
    flight: Flight
    bounds: Bounds
    slabs: np.ndarray | None


# An array is a point cloud of shape (point, 3), in world coordinates.
type Prediction = Volume | ScalarField | np.ndarray
type EvaluationMethod = Callable[[EvaluationCase], Prediction]


class EvaluationRunner:
    """Accumulates the scores of several methods over scenes.

    Args:
        methods: The methods, keyed by their names in tables and figures.
        height_profile: The input of the height profile baseline.
        slab_step: If set, also score every slab with this spacing in the frustum.
        layers: If not empty, score each of these slabs separately, and no other grid.
    """

    def __init__(
        self,
        methods: dict[str, EvaluationMethod],
        height_profile: Sequence[float],
        *,
        slab_step: int | None = None,
        layers: Sequence[int] = (),
    ) -> None:
        self._methods = methods
        self._height_profile = height_profile
        self._slab_step = slab_step
        self._layers = layers
        self._scores_by_grid: dict[str, ScoresByScene] = {}
        self._label_rules: dict[str, str] = {}

    def score_scene(
        self, scene_directory: Path, scene_name: str, *, figure_path: Path | None = None
    ) -> None:
        """Score every method on one more scene.

        Args:
            scene_directory: The generated scene.
            scene_name: Its name in the tables.
            figure_path: If set, and the voxel grid is scored, render the predicted volumes there.

        Raises:
            OptionError: The scene lacks one of `layers`, or that slab lies below the ground.
        """
        voxel_truth = GroundTruth.from_scene(scene_directory)
        truths, slabs = self._read_truths(scene_directory, voxel_truth)
        flight = read_flight(scene_directory, scale=1)
        case = EvaluationCase(scene_directory, flight, voxel_truth.bounds, slabs)
        scores: dict[str, ScoresByMethod] = {grid_name: {} for grid_name in truths}
        occupancies = {}
        for method_name, method in self._methods.items():
            prediction = method(case)
            for grid_name, truth in truths.items():
                scores[grid_name][method_name] = _score_prediction(prediction, truth)
            if figure_path and not self._layers and not isinstance(prediction, np.ndarray):
                occupancies[method_name] = voxel_truth.resample_prediction(prediction)

        for grid_name, truth in truths.items():
            scene_scores = self._scores_by_grid.setdefault(grid_name, {})
            baseline_scores = truth.score_trivial_baselines(self._height_profile)
            scene_scores[scene_name] = scores[grid_name] | baseline_scores
            self._label_rules[grid_name] = truth.label_rule
        if figure_path and occupancies:
            title = scene_directory.resolve().name
            save_volumes_figure(occupancies, voxel_truth, title, figure_path)

    def format_summary(self) -> str:
        """Return one score table for each grid."""
        tables = {
            grid_name: format_score_table(scene_scores, self._label_rules[grid_name])
            for grid_name, scene_scores in self._scores_by_grid.items()
        }
        if list(tables) == [_VOXEL_GRID_NAME]:
            return tables[_VOXEL_GRID_NAME]
        return "\n\n".join(f"{name.capitalize()}:\n{table}" for name, table in tables.items())

    def write_results(self, output_directory: Path) -> None:
        """Write `scores*.csv` and `curves*.png` for each grid."""
        for grid_name, scene_scores in self._scores_by_grid.items():
            suffix = "" if grid_name == _VOXEL_GRID_NAME else f"_{grid_name.replace(' ', '_')}"
            label_rule = self._label_rules[grid_name]
            write_scores_csv(scene_scores, label_rule, output_directory / f"scores{suffix}.csv")
            save_curves_figure(pool_scenes(scene_scores), output_directory / f"curves{suffix}.png")

    def _read_truths(
        self, scene_directory: Path, voxel_truth: GroundTruth
    ) -> tuple[dict[str, GroundTruth], np.ndarray | None]:
        """Return the ground truth on each scored grid, and the value of `EvaluationCase.slabs`."""
        if self._layers:
            truths = {}
            for layer in self._layers:
                truth = voxel_truth.read_frustum_truth(scene_directory, np.array([layer]))
                if get_slab_index(truth.grid.heights)[0] != layer:
                    raise OptionError(f"{scene_directory} has no slab {layer}")
                truths[f"layer {layer}"] = truth
            return truths, np.array(self._layers)

        truths = {_VOXEL_GRID_NAME: voxel_truth}
        if not self._slab_step:
            return truths, None
        first_slab, last_slab = voxel_truth.slab_range
        slabs = np.arange(first_slab - first_slab % self._slab_step, last_slab + 1, self._slab_step)
        truths[_FRUSTUM_GRID_NAME] = voxel_truth.read_frustum_truth(scene_directory, slabs)
        return truths, None if self._slab_step == DEFAULT_SLAB_STEP else slabs


def _score_prediction(prediction: Prediction, truth: GroundTruth) -> Score:
    if isinstance(prediction, np.ndarray):
        return score_dilated_points(prediction, truth)
    return truth.score_prediction(prediction)
