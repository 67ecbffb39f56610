"""The ground truth of a simulated scene, on the voxel grid or in the frustum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Self

import numpy as np

from deep_forest_core.dataset.labels import LABEL_RULE, SLAB_RULE, read_ground, read_slab_heights
from deep_forest_core.dataset.scene import read_description, read_slabs
from deep_forest_core.errors import OptionError
from deep_forest_core.grid import Bounds, Grid, MetricGrid
from deep_forest_core.slabs import (
    SCORED_FRACTION,
    get_slab_height,
    get_slab_index,
    select_slab_heights,
)
from deep_forest_core.volume.dense import OCCUPANCY_THRESHOLD, Volume
from deep_forest_core.volume.resampling import ScalarField
from deep_forest_infer.evaluation.metrics import Score, StructureErrors

# Number of voxel layers above the ground. The last layer includes all higher voxels.
_LAYER_COUNT = 256


class TrivialBaseline(StrEnum):
    """The predictions that use no image. Values are the method names in score tables."""

    HEIGHT_PROFILE = "height profile"
    ALL_OCCUPIED = "all occupied"
    ALL_UNDER_CANOPY = "all under the canopy"


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The labels of one scene, and the samples on which predictions are scored.

    Attributes:
        volume: The labels on the scene's 25 cm grid.
        ground: The ground height under `volume` in metres, of shape (y, x).
        slab_range: The indices of the scene's first and last slab.
        grid: The scored grid: `volume.grid` or a frustum.
        scored_mask: The scored samples, of shape `grid.shape`.
        occupied: Whether each scored sample is occupied, of shape (sample,).
        layer_indices: Each scored sample's height above the ground, in voxels.
        canopy_depth: Each scored sample's distance below its column's highest occupied voxel, in
            metres. It is negative above that voxel and in empty columns.
    """

    volume: Volume
    ground: np.ndarray
    slab_range: np.ndarray
    grid: Grid
    scored_mask: np.ndarray
    occupied: np.ndarray
    layer_indices: np.ndarray
    canopy_depth: np.ndarray

    @classmethod
    def from_scene(
        cls, scene_directory: Path, variable_names: Sequence[str] = ("plant_area_density",)
    ) -> Self:
        """Read the ground truth on the 25 cm grid, within the frustum that the thesis scores.

        Args:
            scene_directory: A generated scene.
            variable_names: The optional volume variables to read besides the occupancy.

        Raises:
            InputError: The scene's files are invalid.
        """
        volume = Volume.load(scene_directory / "labels.nc", variable_names)
        ground = read_ground(scene_directory)
        grid = volume.grid
        ground_layers = np.floor((ground - grid.origin[2]) / grid.voxel).astype(int)
        scored_mask = _compute_frustum_mask(scene_directory, grid) & (volume.views > 0)
        scored_mask &= np.arange(grid.shape[0])[:, None, None] >= ground_layers
        z, y, x = np.nonzero(scored_mask)
        return cls(
            volume=volume,
            ground=ground,
            slab_range=get_slab_index(read_slab_heights(scene_directory)[[0, -1]]),
            grid=grid,
            scored_mask=scored_mask,
            occupied=(volume.occupancy > OCCUPANCY_THRESHOLD)[scored_mask],
            layer_indices=np.minimum(z - ground_layers[y, x], _LAYER_COUNT - 1),
            canopy_depth=np.nan_to_num(
                volume.compute_top_heights()[y, x] - grid.heights[z], nan=-1
            ),
        )

    def read_frustum_truth(self, scene_directory: Path, slab_indices: np.ndarray) -> Self:
        """Read the ground truth in the central 440 of 512 pixels of the scene's slabs.

        Args:
            scene_directory: The scene from which this instance was read.
            slab_indices: The requested slabs. The nearest stored slabs are used.

        Raises:
            OptionError: All of those slabs lie below the ground.
        """
        grid, labels = read_slabs(scene_directory, get_slab_height(slab_indices))
        row_margin, column_margin = (
            round(size * (1 - SCORED_FRACTION) / 2) for size in grid.shape[1:]
        )
        grid = replace(grid, camera=grid.camera.crop_margins(column_margin, row_margin))
        labels = labels[:, row_margin:-row_margin, column_margin:-column_margin]

        pixels = np.stack([*np.indices(grid.shape[1:])[::-1], np.ones(grid.shape[1:])], axis=2)
        height_above_ground = np.empty(grid.shape, np.float32)
        canopy_depth = np.empty(grid.shape, np.float32)
        top_heights = self.volume.compute_top_heights()
        for plane_index, pixel_to_world in enumerate(grid.compute_plane_transforms()):
            points = pixels @ pixel_to_world.T
            columns = self._find_nearest_columns(points[..., :2] / points[..., 3:])
            plane_height = grid.heights[plane_index]
            height_above_ground[plane_index] = plane_height - self.ground[columns]
            canopy_depth[plane_index] = np.nan_to_num(top_heights[columns] - plane_height, nan=-1)

        scored_mask = height_above_ground >= 0
        if not scored_mask.any():
            raise OptionError(f"the requested slabs of {scene_directory} lie below the ground")
        layers = height_above_ground[scored_mask] / self.volume.grid.voxel
        return replace(
            self,
            grid=grid,
            scored_mask=scored_mask,
            occupied=labels[scored_mask] > 0,
            layer_indices=np.minimum(layers, _LAYER_COUNT - 1).astype(np.uint8),
            canopy_depth=canopy_depth[scored_mask],
        )

    @property
    def label_rule(self) -> str:
        """The definition of an occupied sample on this grid."""
        return LABEL_RULE if isinstance(self.grid, MetricGrid) else SLAB_RULE

    @property
    def bounds(self) -> Bounds:
        """The outer edges of the scored voxels. It is defined only on the voxel grid."""
        grid = self.grid
        assert isinstance(grid, MetricGrid)
        z, y, x = np.nonzero(self.scored_mask)
        start_index = np.array([x.min(), y.min(), z.min()])
        stop_index = np.array([x.max(), y.max(), z.max()]) + 1
        return Bounds.from_corners(
            grid.origin + start_index * grid.voxel, grid.origin + stop_index * grid.voxel
        )

    def get_ground_heights(self, points: np.ndarray) -> np.ndarray:
        """Return the ground height in metres under world `points` of shape (..., 2 or 3)."""
        return np.asarray(self.ground[self._find_nearest_columns(points)])

    def resample_prediction(self, prediction: Volume | ScalarField) -> np.ndarray:
        """Return the predicted occupancy on the scored grid, with NaN where it is unknown."""
        if isinstance(prediction, Volume):
            # Its voxels can be smaller than the 25 cm for which the label rule is defined.
            occupancy = prediction.resample_to_grid(self.volume.grid).occupancy
            prediction = ScalarField(self.volume.grid, occupancy)
        return prediction.interpolate_to_grid(self.grid)

    def score_prediction(self, prediction: Volume | ScalarField) -> Score:
        """Score a prediction on any grid. A volume scored on voxels also gets structure errors."""
        score = self._score_probabilities(self.resample_prediction(prediction)[self.scored_mask])
        if isinstance(prediction, Volume) and self.grid is self.volume.grid:
            resampled = prediction.resample_to_grid(self.volume.grid)
            return replace(score, structure_errors=self._compute_structure_errors(resampled))
        return score

    def score_trivial_baselines(self, height_profile: Sequence[float]) -> dict[str, Score]:
        """Score each TrivialBaseline.

        Args:
            height_profile: The occupied fraction of each layer above the ground in the training
                scenes, from `compute_height_profile`.
        """
        padded_profile = np.pad(height_profile, (0, _LAYER_COUNT - len(height_profile)))
        predictions = {
            TrivialBaseline.HEIGHT_PROFILE: padded_profile[self.layer_indices],
            TrivialBaseline.ALL_OCCUPIED: np.ones(len(self.occupied), bool),
            TrivialBaseline.ALL_UNDER_CANOPY: self.canopy_depth >= 0,
        }
        return {name: self._score_probabilities(values) for name, values in predictions.items()}

    def _score_probabilities(self, probabilities: np.ndarray) -> Score:
        return Score.from_probabilities(probabilities, self.occupied, self.canopy_depth)

    def _compute_structure_errors(self, prediction: Volume) -> StructureErrors:
        """Compare `prediction`, which must be on `self.volume.grid`, with the true structure."""
        grid = self.volume.grid
        # Heights are compared in the columns whose top, a plant or the ground, is scored.
        surface_z = np.fmax(self.volume.compute_top_heights(), self.ground)
        surface_layers = ((surface_z - grid.origin[2]) / grid.voxel).astype(int)
        surface_layers = surface_layers.clip(0, grid.shape[0] - 1)
        column_mask = np.take_along_axis(self.scored_mask, surface_layers[None], 0)[0]
        return StructureErrors(
            plant_area_index=self._compute_plant_area_error(prediction.plant_area_density),
            canopy_height=_compute_median_error(
                prediction.canopy_height, surface_z - self.ground, column_mask
            ),
            ground=_compute_median_error(prediction.ground, self.ground, column_mask),
        )

    def _compute_plant_area_error(self, predicted_density: np.ndarray | None) -> float:
        true_density = self.volume.plant_area_density
        if true_density is None or predicted_density is None or not self.occupied.any():
            return np.nan
        predicted_sum = np.nansum(predicted_density[self.scored_mask], dtype=float)
        return float(predicted_sum / true_density[self.scored_mask].sum(dtype=float) - 1)

    def _find_nearest_columns(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the y and x indices of the volume column nearest to each point."""
        grid = self.volume.grid
        y = ((points[..., 1] - grid.origin[1]) / grid.voxel).clip(0, grid.shape[1] - 1)
        x = ((points[..., 0] - grid.origin[0]) / grid.voxel).clip(0, grid.shape[2] - 1)
        return y.astype(np.int32), x.astype(np.int32)


def compute_height_profile(scene_directories: Sequence[Path]) -> np.ndarray:
    """Return the occupied fraction of each voxel layer above the ground, pooled over scenes."""
    occupied_counts = np.zeros(_LAYER_COUNT)
    scored_counts = np.zeros(_LAYER_COUNT)
    for scene_directory in scene_directories:
        truth = GroundTruth.from_scene(scene_directory, ())
        occupied_counts += np.bincount(truth.layer_indices, truth.occupied, _LAYER_COUNT)
        scored_counts += np.bincount(truth.layer_indices, minlength=_LAYER_COUNT)
    return np.asarray(np.trim_zeros(occupied_counts / np.maximum(scored_counts, 1), "b"))


def _compute_median_error(
    estimate: np.ndarray | None, reference: np.ndarray, mask: np.ndarray
) -> float:
    """Return the median absolute error within `mask`, ignoring NaN estimates."""
    if estimate is None:
        return np.nan
    errors = np.abs(estimate - reference)[mask & ~np.isnan(estimate)]
    return float(np.median(errors)) if errors.size else np.nan


def _compute_frustum_mask(scene_directory: Path, grid: MetricGrid) -> np.ndarray:
    """Return the voxels that the thesis scores: up to the top slab, in 440 of 512 pixels."""
    survey = read_description(scene_directory)["survey"]
    half_width_per_depth = np.tan(np.radians(survey["fov"]) / 2) * SCORED_FRACTION
    heights = grid.heights[:, None, None]
    axis_distance = np.maximum(np.abs(grid.x), np.abs(grid.y)[:, None] * survey.get("aspect", 1))
    top_z = max(read_slab_heights(scene_directory)[-1], select_slab_heights()[-1])
    is_in_view = axis_distance <= half_width_per_depth * (survey["altitude"] - heights)
    return np.asarray(is_in_view & (heights <= top_z))
