"""Fits a volume from the default model's prediction, and encodes the result as bytes."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import ndimage

from deep_forest_core.compute.spill_store import release_heap
from deep_forest_core.compute.threads import get_thread_limit
from deep_forest_core.flight import View
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_infer.imaging.rectification import crop_to_nadir_cone
from deep_forest_infer.model.unet.evidence import Evidence
from deep_forest_infer.options import FitQuality
from deep_forest_infer.reconstruction.pyramid import BandWhitening
from deep_forest_infer.reconstruction.volume_fit.fit import (
    FitLevel,
    OpacityPrior,
    estimate_memory,
    fit_volume,
)
from deep_forest_infer.reconstruction.volume_fit.statistics import (
    RAY_COUNT_NAMES,
    STATISTIC_NAMES,
    FitStatistics,
    compute_reflectance,
    compute_statistics,
)

# These names are also fields of the `evidence` point cloud.
FIT_CHANNELS = (*(f"fit_{name}" for name in STATISTIC_NAMES), "fit_cell_size", "fit_trust")

MIN_FITTED_VIEWS = 10
"""A voxel that no more views cover keeps the default model's prediction."""

FIT_MARGIN_M = 5.0
"""The border of a fit, whose cells absorb the plants outside it, and are discarded."""


class _Schedule(NamedTuple):
    levels: tuple[FitLevel, ...]
    planned_cell_count: int  # It sets the size of each fitted square. A cell takes 32 bytes.
    # A region is not split if it needs at most this. Oblique rays cross several squares, so one fit
    # with somewhat larger cells is several times faster.
    max_whole_bytes: float


_SCHEDULES = {
    FitQuality.FAST: _Schedule((FitLevel(0.08, 0.25, 6, 2.4e9),), 45_000_000, 4.8e9),
    FitQuality.HIGH: _Schedule(
        (FitLevel(0.08, 0.25, 4, 2.4e9), FitLevel(0.044, 0.125, 4, 6.5e9)), 130_000_000, 6.5e9
    ),
}
_MIN_CORE_SIZE_M = 12.0
_MIN_CAMERA_CLEARANCE_M = 4.0
_WHITENING_VIEW_COUNT = 8

_LEAF_PROJECTION = 0.5  # The mean shadow of randomly oriented leaves, per unit of their area.
_MIN_EXTINCTION_PER_M = 0.03
_GROUND_EXTINCTION_PER_M = 12.0
# The air is known to be empty where both of these probabilities are lower, above this height.
_MAX_AIR_OCCUPANCY = 0.03
_MAX_AIR_BELOW_TOP = 0.05
_MIN_AIR_HEIGHT_M = 1.5
_FITTED_SOIL_DEPTH_M = 0.75

_CELL_SIZE_CODES_PER_M = 1000
_TRUST_STEP_COUNT = 254  # The code 0 means that the trust is not measured.
_REFLECTANCE_STEP_COUNT = 2048


@dataclass(frozen=True, eq=False)
class FitEvidence:
    """The result of the fit on the grid of an `Evidence`.

    Attributes:
        channels: (z, y, x, channel) uint8 in the order of `FIT_CHANNELS`; 0 without a fit.
        reflectance: The (band, z, y, x) `Volume.voxel_reflectance`, if it is available.
    """

    channels: np.ndarray
    reflectance: np.ndarray | None = None

    @classmethod
    def create_empty(cls, grid: MetricGrid, band_count: int) -> Self:
        """Return the evidence of no fit."""
        channels = np.zeros((*grid.shape, len(FIT_CHANNELS)), np.uint8)
        return cls(channels, np.full((band_count, *grid.shape), np.nan, np.float32))

    def decode_trust(self) -> np.ndarray:
        """Return the (y, x) trust from 0 to 1, or NaN."""
        codes = self.channels[..., -1].max(axis=0).astype(np.float32)
        return np.where(codes > 0, (codes - 1) / _TRUST_STEP_COUNT, np.float32(np.nan))


@dataclass(frozen=True, eq=False)
class FlightFitter:
    """Fits any region of one flight.

    Attributes:
        views: The views, in the volume's frame.
        quality: The resolution.
        computes_reflectance: If false, the reflectance is NaN, which saves time.
        whitening: The flight's band whitening; by default that of `views`.
    """

    views: Sequence[View]
    quality: FitQuality
    computes_reflectance: bool = True
    whitening: BandWhitening | None = None

    def restrict_views(self, views: Sequence[View]) -> Self:
        """Return a fitter that holds only these of the views, with the whitening of all."""
        return replace(self, views=views, whitening=self._whitening)

    def fit_region(self, evidence: Evidence, outputs: torch.Tensor, region: Bounds) -> FitEvidence:
        """Fit those columns within `region` that enough views cover.

        Args:
            evidence: The default model's evidence. It should extend `FIT_MARGIN_M` beyond `region`.
            outputs: The (z, y, x, 3) CPU outputs of its voxel network.
            region: The box to fit.
        """
        grid = evidence.grid
        result = FitEvidence.create_empty(grid, len(self.views[0].bands))
        assert result.reflectance is not None
        heights_m = grid.heights[:, None, None] - evidence.ground
        extinction = _compute_extinction(outputs, heights_m)
        is_fitted = (extinction > 0) & (heights_m > -_FITTED_SOIL_DEPTH_M)
        is_fitted &= evidence.view_counts > 0
        is_dense = is_fitted & (evidence.view_counts > MIN_FITTED_VIEWS)
        dense_bounds = _compute_bounds(grid, is_dense)
        core = grid.crop_to_bounds(dense_bounds.intersect_with(region)) if dense_bounds else None
        levels, _, max_whole_bytes = _SCHEDULES[self.quality]

        def create_prior(part: MetricGrid) -> OpacityPrior | None:
            box = self._get_fitted_box(grid, part, is_fitted)
            return None if box is None else OpacityPrior(box, extinction[grid.get_slices(box)])

        if core is None or (prior := create_prior(core)) is None:
            return result
        is_whole = estimate_memory(self._nadir_views, prior, levels[-1]) <= max_whole_bytes
        for part in [core] if is_whole else self._split_core(core):
            if (prior := create_prior(part)) is None:
                continue
            release_heap()
            with ThreadPoolExecutor(get_thread_limit()) as pool:
                fit = fit_volume(self._nadir_views, self._whitening, prior, levels, pool)
                if fit is None:
                    continue
                target = prior.grid.crop_to_footprint(part) or prior.grid
                slices = grid.get_slices(target)
                statistics = compute_statistics(fit, target)
                result.channels[slices] = _encode_statistics(
                    statistics, evidence.view_counts[slices], fit.cell_size_m
                )
                if self.computes_reflectance:
                    steps = np.rint(compute_reflectance(fit, target) * _REFLECTANCE_STEP_COUNT)
                    result.reflectance[:, *slices] = steps / _REFLECTANCE_STEP_COUNT
            del fit
        return result

    @cached_property
    def _nadir_views(self) -> list[View]:
        return list(filter(None, map(crop_to_nadir_cone, self.views)))

    @cached_property
    def _whitening(self) -> BandWhitening:
        step = 1 + len(self.views) // _WHITENING_VIEW_COUNT
        return self.whitening or BandWhitening.from_views(self.views[::step])

    def _split_core(self, core: MetricGrid) -> Iterator[MetricGrid]:
        """Yield nearly equal squares of `core`, each with about the planned number of cells."""
        schedule = _SCHEDULES[self.quality]
        cell_size_m, thickness_m, *_ = schedule.levels[-1]
        *sides_m, height_m = core.bounds.size
        max_side_m = cell_size_m * math.sqrt(schedule.planned_cell_count * thickness_m / height_m)
        max_core_m = max(max_side_m - 2 * FIT_MARGIN_M, _MIN_CORE_SIZE_M)
        size_m = max(side_m / math.ceil(side_m / max_core_m) for side_m in sides_m)
        for _, part in core.iterate_tiles(
            math.ceil(size_m / core.voxel) * core.voxel, core.origin[:2]
        ):
            yield part

    def _get_fitted_box(
        self, grid: MetricGrid, part: MetricGrid, is_fitted: np.ndarray
    ) -> MetricGrid | None:
        """Return `part` with its margin, from the soil to the top of the plants."""
        columns = grid.crop_to_footprint(part.pad_voxels(round(FIT_MARGIN_M / grid.voxel))) or grid
        bounds = _compute_bounds(columns, is_fitted[grid.get_slices(columns)])
        if bounds is None:
            return None
        positions = np.array([view.position for view in self.views])
        distances = np.linalg.norm(positions[:, :2] - bounds.to_array().mean(axis=0)[:2], axis=1)
        camera_z = np.median(positions[np.argsort(distances)[: 2 * MIN_FITTED_VIEWS], 2])
        top_z = min(bounds.maximum.z, float(camera_z) - _MIN_CAMERA_CLEARANCE_M)
        return grid.crop_to_bounds(bounds.with_z_range(bounds.minimum.z, top_z))


def find_possible_plants(outputs: torch.Tensor) -> torch.Tensor:
    """Return the (z, y, x) mask of the voxels that are not certainly air in these `outputs`."""
    occupancy_logits, _, below_top_logits = outputs.unbind(-1)
    may_be_below_top = below_top_logits.sigmoid() > _MAX_AIR_BELOW_TOP
    return may_be_below_top | (occupancy_logits.sigmoid() > _MAX_AIR_OCCUPANCY)


def _compute_extinction(outputs: torch.Tensor, heights_m: np.ndarray) -> np.ndarray:
    """Return the optical depth per metre that the (z, y, x, 3) `outputs` predict; 0 in the air."""
    occupancy_logits, log_density, _ = outputs.unbind(-1)
    occupancy = occupancy_logits.sigmoid().numpy()
    may_be_plant = find_possible_plants(outputs).numpy()
    is_uncertain = ndimage.maximum_filter(may_be_plant, 3) | (heights_m < _MIN_AIR_HEIGHT_M)
    extinction = _LEAF_PROJECTION * occupancy * log_density.exp().numpy() + _MIN_EXTINCTION_PER_M
    extinction *= is_uncertain
    extinction[heights_m < 0] = _GROUND_EXTINCTION_PER_M
    return np.asarray(extinction)


def _compute_bounds(grid: MetricGrid, mask: np.ndarray) -> Bounds | None:
    """Return the box around the true voxels of the (z, y, x) `mask`, or None without any."""
    boxes = ndimage.find_objects(mask.view(np.uint8))
    if not boxes:
        return None
    indices = np.array([(axis.start, axis.stop) for axis in reversed(boxes[0])]).T
    return Bounds.from_corners(*(grid.origin + indices * grid.voxel))


def _encode_statistics(
    statistics: FitStatistics, view_counts: np.ndarray, cell_size_m: float
) -> np.ndarray:
    """Return the (z, y, x, channel) codes, as cube roots because a few rays are informative."""
    channels = np.empty((*view_counts.shape, len(FIT_CHANNELS)), np.uint8)
    for index, name in enumerate(STATISTIC_NAMES):
        values = statistics.values[..., index]
        fractions = values / (view_counts + np.float32(1)) if name in RAY_COUNT_NAMES else values
        channels[..., index] = 255 * np.cbrt(fractions.clip(0, 1))
    channels[..., -2] = min(round(_CELL_SIZE_CODES_PER_M * cell_size_m), 255)
    channels[..., -1] = np.nan_to_num(1.5 + _TRUST_STEP_COUNT * statistics.trust)
    return channels
