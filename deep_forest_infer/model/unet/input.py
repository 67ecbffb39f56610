"""The default model's inputs: depth maps with their terrain, or evidence from a point cloud."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from deep_forest_core.compute.spill_store import release_heap
from deep_forest_core.constants import VOXEL_SIZE_M
from deep_forest_core.frames import WorldFrame
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_core.io.volume_schema import CHUNK_SHAPE
from deep_forest_core.volume.dense import MIN_VIEWS, Volume
from deep_forest_infer.model.point_encoding import (
    compose_decoded_frame,
    get_point_position,
    pack_points,
    unpack_points,
)
from deep_forest_infer.model.tiling import Tile, split_into_tiles
from deep_forest_infer.model.unet.accumulation import EvidenceSource, accumulate_evidence
from deep_forest_infer.model.unet.evidence import CHANNELS, Evidence
from deep_forest_infer.model.unet.network import CONTEXT_RADIUS
from deep_forest_infer.model.unet.ray_count_grid import count_covering_views
from deep_forest_infer.model.unet.terrain import TerrainEstimate
from deep_forest_infer.reconstruction.base import ViewDepth

_POINT_FIELDS = [*((name, "u1") for name in CHANNELS), ("first_layer_above_ground", "<f4")]
POINT_FIELD_NAMES = tuple(name for name, _ in _POINT_FIELDS)
_HEIGHT_TOLERANCE_M = 1e-6
_GROUND_STEP_M = 2**-10  # The float32 of a point cloud then holds the ground exactly.

# Takes the evidence and the tile that is needed, and returns a volume on the evidence's grid.
type EvidencePredictor = Callable[[Evidence, MetricGrid], Volume]


class TilePrediction(NamedTuple):
    """A tile of the output grid, and the network's voxels in and around it."""

    tile: MetricGrid
    volume: Volume


@dataclass(frozen=True, eq=False)
class UNetInput:
    """A matched flight, whose evidence is accumulated tile by tile.

    Attributes:
        view_depths: The depth maps, in the volume's frame.
        terrain: The ground and the canopy top.
        frame: The transform from the frame of the input poses to that of the volume.
        evidence_source: Computes the evidence on a grid.
    """

    view_depths: Sequence[ViewDepth]
    terrain: TerrainEstimate
    frame: WorldFrame
    evidence_source: EvidenceSource = accumulate_evidence

    @cached_property
    def grid(self) -> MetricGrid:
        """The network's voxels from the ground to the canopy top, where enough views overlap."""
        bounds = self.terrain.compute_bounds()
        assert bounds is not None, "predict_terrain rejects a terrain without covered columns"
        return MetricGrid.from_snapped_bounds(bounds)

    @property
    def bounds(self) -> Bounds:
        """The outer edges of `grid`."""
        return self.grid.bounds

    @property
    def attributes(self) -> dict[str, Any]:
        """The source of the ground, as the volume records it."""
        if self.terrain.dtm:
            return self.terrain.dtm.attributes
        return {"ground_found": int(self.terrain.ground_detected)}

    def build_evidence(self, grid: MetricGrid) -> Evidence:
        """Return the evidence on `grid`, including the height channels."""
        return self.evidence_source(self.view_depths, grid, self.sample_ground(grid))

    def sample_ground(self, grid: MetricGrid) -> np.ndarray:
        """Return the (y, x) z of the ground under `grid` in metres, as the evidence holds it."""
        return np.round(self.terrain.sample_ground(grid) / _GROUND_STEP_M) * _GROUND_STEP_M

    def encode_points(self, origin: np.ndarray) -> np.ndarray:
        """Serialize the evidence on the whole of `grid`; see `ModelInput.encode_points`."""
        evidence = self.build_evidence(self.grid.check_memory_limit()).move_to_host()
        return DenseUNetInput(evidence, self.frame).encode_points(origin)

    def predict_tiles(self, predict: EvidencePredictor, grid: MetricGrid) -> Iterator[Volume]:
        """Yield the tiles of `grid` that contain covered columns."""
        for tile, volume in self.iterate_predictions(predict, grid):
            yield fill_empty_layers(tile, volume, self.view_depths)
            del volume  # Frees the context before the next tile is predicted.

    def iterate_predictions(
        self, predict: EvidencePredictor, grid: MetricGrid
    ) -> Iterator[TilePrediction]:
        """Run the network on the context of each tile of `grid` that has covered columns."""
        for tile, context_grid in self.split_grid(grid):
            release_heap()
            yield TilePrediction(tile, predict(self.build_evidence(context_grid), tile))

    def split_grid(self, grid: MetricGrid) -> Iterator[Tile]:
        """Yield the tiles of `grid` that have covered columns, with their context."""
        return split_into_tiles(grid, self._get_context_grid, CHUNK_SHAPE[-1])

    def _get_context_grid(self, tile: MetricGrid) -> MetricGrid | None:
        """Return the layers in which the tile can hold plants, with a margin of columns."""
        z_range = self.terrain.compute_z_range(tile)
        if z_range is None:
            return None
        bounds = tile.bounds.pad_by(CONTEXT_RADIUS * VOXEL_SIZE_M)
        return self.grid.crop_to_bounds(bounds.with_z_range(*z_range))


def fill_empty_layers(
    tile: MetricGrid, prediction: Volume, view_depths: Sequence[ViewDepth]
) -> Volume:
    """Resample onto `tile`, and extend its known columns with empty layers."""
    volume = prediction.resample_to_grid(tile)
    bottom, top = prediction.grid.bounds.z_range
    below_count = np.count_nonzero(tile.heights + tile.voxel / 2 < bottom + _HEIGHT_TOLERANCE_M)
    above_count = np.count_nonzero(tile.heights - tile.voxel / 2 > top - _HEIGHT_TOLERANCE_M)
    if not (below_count or above_count):
        return volume
    visible = [depth for depth in view_depths if depth.intersects_grid(tile)]
    view_counts = count_covering_views(visible, tile)
    arrays = volume.arrays
    has_height = np.isfinite(arrays["canopy_height"])
    for layer in (*range(below_count), *range(tile.shape[0] - above_count, tile.shape[0])):
        is_known = (view_counts[layer] >= MIN_VIEWS) & has_height
        zero_if_known = np.where(is_known, np.float32(0), np.float32(np.nan))
        arrays["views"][layer] = view_counts[layer]
        arrays["occupancy"][layer] = arrays["plant_area_density"][layer] = zero_if_known
        # Every covering view sees the air, and none sees the soil.
        arrays["seen"][layer] = zero_if_known + view_counts[layer] * (layer >= below_count)
    return volume


@dataclass(frozen=True, eq=False)
class DenseUNetInput:
    """The evidence of a whole flight on one grid, as the `evidence` point cloud carries it."""

    evidence: Evidence
    frame: WorldFrame
    terrain: None = None

    @classmethod
    def from_points(cls, points: np.ndarray, georeference: WorldFrame) -> Self:
        """Invert `encode_points(georeference.origin)`."""
        points = unpack_points(points)
        # Layers ascend in the volume's frame, so a descending z shows that it was flipped.
        is_z_flipped = bool(points[-1, -1]["z"] < points[0, 0]["z"])
        first_center = get_point_position(points[0, 0], is_z_flipped=is_z_flipped)
        last_center = get_point_position(points[-1, -1], is_z_flipped=is_z_flipped)
        grid = MetricGrid.from_bounds(
            Bounds.from_corners(first_center, last_center).pad_by(VOXEL_SIZE_M / 2)
        )
        points = points.reshape(grid.shape)
        channels, height_bytes = np.split(points["payload"], [len(CHANNELS)], axis=3)
        first_layer_height = height_bytes[0].copy().view("<f4")[..., 0].astype(float)
        evidence = Evidence(
            _translate_grid(grid, georeference.origin),
            channels,
            view_counts=points["views"].copy(),
            ground=grid.heights[0] - first_layer_height,
        )
        return cls(evidence, compose_decoded_frame(georeference, is_z_flipped=is_z_flipped))

    @property
    def bounds(self) -> Bounds:
        """The outer edges of the evidence."""
        return self.evidence.grid.bounds

    @property
    def attributes(self) -> dict[str, Any]:
        """No attributes, because the cloud does not say where its ground came from."""
        return {}

    def encode_points(self, origin: np.ndarray) -> np.ndarray:
        """Serialize the evidence; see `ModelInput.encode_points`."""
        evidence = self.evidence
        grid = _translate_grid(evidence.grid, -origin)
        first_layer_height = (evidence.grid.heights[0] - evidence.ground).astype("<f4")
        height_bytes = np.broadcast_to(first_layer_height[..., None].view("u1"), (*grid.shape, 4))
        payload = np.concatenate([evidence.channels, height_bytes], axis=3)
        return pack_points(
            grid, evidence.view_counts, payload, _POINT_FIELDS, is_z_flipped=self.frame.is_z_flipped
        )

    def predict_tiles(self, predict: EvidencePredictor, grid: MetricGrid) -> Iterator[Volume]:
        """Yield the whole of `grid` as one tile."""
        grid.check_memory_limit()
        yield predict(self.evidence, grid).resample_to_grid(grid)


def _translate_grid(grid: MetricGrid, offset: np.ndarray) -> MetricGrid:
    x, y, z = (grid.origin + offset).tolist()
    return replace(grid, origin=(x, y, z))
