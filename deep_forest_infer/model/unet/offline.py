"""The default model's input for a complete flight, whose tiles are pure tasks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import override

import numpy as np

from deep_forest_core.compute.spill_store import release_heap
from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_infer.model.tiling import Tile
from deep_forest_infer.model.unet.accumulation import accumulate_evidence
from deep_forest_infer.model.unet.input import EvidencePredictor, UNetInput, fill_empty_layers
from deep_forest_infer.reconstruction.base import ViewDepth
from deep_forest_infer.reconstruction.frustum_index import FrustumIndex
from deep_forest_infer.tasks.runner import Task, TaskRunner


@dataclass(frozen=True, eq=False, kw_only=True)
class OfflineUNetInput(UNetInput):
    """A `UNetInput` that gives each tile only its ground and the depth maps that reach it.

    Attributes:
        runner: Runs the tiles. Its scope identifies the flight, the options and the model.
    """

    runner: TaskRunner

    @override
    def predict_tiles(self, predict: EvidencePredictor, grid: MetricGrid) -> Iterator[Volume]:
        return self.map_tiles(lambda _: predict, grid)

    def map_tiles(
        self, create_predictor: Callable[[MetricGrid], EvidencePredictor], grid: MetricGrid
    ) -> Iterator[Volume]:
        """Do `predict_tiles` with a picklable predictor for each tile's context grid."""
        frustum_index = FrustumIndex(self.view_depths)

        def create_task(tile: Tile) -> Task[Volume]:
            bounds = tile.grid.bounds.union_with(tile.context_grid.bounds)
            ground = self.sample_ground(tile.context_grid)
            view_depths = frustum_index.select_views(bounds)
            predict = create_predictor(tile.context_grid)
            # The ground is part of the key, because the file of a terrain model can change.
            return Task(partial(_predict_tile, predict, view_depths, tile, ground), (tile, ground))

        return self.runner.map_tasks(map(create_task, self.split_grid(grid)))


def _predict_tile(
    predict: EvidencePredictor, view_depths: Sequence[ViewDepth], tile: Tile, ground: np.ndarray
) -> Volume:
    release_heap()
    prediction = predict(accumulate_evidence(view_depths, tile.context_grid, ground), tile.grid)
    return fill_empty_layers(tile.grid, prediction, view_depths)
