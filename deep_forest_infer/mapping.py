"""The functions that map a complete flight in one call."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from deep_forest_core.constants import VOXEL_SIZE_M
from deep_forest_core.flight import Flight
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_core.volume.resampling import ScalarField
from deep_forest_core.volume.tiled import TiledVolume
from deep_forest_infer.model.base import OccupancyModel, SlabModel
from deep_forest_infer.options import DEFAULT_MODEL, FitQuality, MappingOptions, WorkerOptions
from deep_forest_infer.pipeline import MappingPipeline
from deep_forest_infer.tasks.runner import TaskRunner


def infer(
    flight: Flight,
    *,
    model: OccupancyModel | str | Path = DEFAULT_MODEL,
    quality: FitQuality | str | None = None,
    voxel: float = VOXEL_SIZE_M,
    bounds: Bounds | Sequence[float] | None = None,
    area: str | Path | None = None,
    exclude: str | Path | None = None,
    terrain: str | Path | None = None,
    terrain_offset: float | None = None,
    refine: bool = True,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Volume:
    """Map the vegetation under a flight, in memory.

    Args:
        flight: The posed views, in flight order and in metres.
        model: The name of a shipped model, a weights file, or a loaded model.
        quality: `fast` or `high`, for the volumetric model. By default it is `high` on a GPU.
        voxel: The voxel size, in metres.
        bounds: The outer edges X0 Y0 Z0 X1 Y1 Z1, in metres and in the volume's frame. By
            default they are estimated from the images.
        area: A file of polygons, outside which nothing is mapped.
        exclude: A file of polygons, inside which nothing is mapped.
        terrain: A GeoTIFF of ground heights, which replaces the estimated ground.
        terrain_offset: The height to add to `terrain`, in metres. By default it is measured.
        refine: Whether to refine poses that disagree with the images.
        jobs: The number of processes that share this machine's cores; by default only this one.
        scheduler: The address of a Dask scheduler, whose workers then map the flight.

    Returns:
        The volume, with arrays of shape (z, y, x).

    Raises:
        OptionError: An option is invalid.
        InputError: A file or the scale of the poses does not fit the flight.
        InsufficientCoverageError: The views are too few, or lack overlap or parallax.
        PoseValidationError: The pose error exceeds the limit.
        LimitExceededError: The volume is too large for memory; use `infer_tiles`.
        ModelError: The model cannot be loaded.
        WorkerError: The scheduler is unreachable, or the workers have failed.
    """
    if bounds is not None:
        MetricGrid.from_bounds(bounds, voxel).check_memory_limit()
    return infer_tiles(
        flight,
        model=model,
        quality=quality,
        voxel=voxel,
        bounds=bounds,
        area=area,
        exclude=exclude,
        terrain=terrain,
        terrain_offset=terrain_offset,
        refine=refine,
        jobs=jobs,
        scheduler=scheduler,
    ).to_volume()


def infer_tiles(
    flight: Flight,
    *,
    model: OccupancyModel | str | Path = DEFAULT_MODEL,
    quality: FitQuality | str | None = None,
    voxel: float = VOXEL_SIZE_M,
    bounds: Bounds | Sequence[float] | None = None,
    area: str | Path | None = None,
    exclude: str | Path | None = None,
    terrain: str | Path | None = None,
    terrain_offset: float | None = None,
    refine: bool = True,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> TiledVolume:
    """Map an area of any size, with the arguments and errors of `infer`.

    `.save(path)` on the result writes each tile as it is predicted.
    """
    loaded_model = None if isinstance(model, str | Path) else model
    options = MappingOptions.model_validate(
        {
            "model": DEFAULT_MODEL if loaded_model else model,
            "quality": quality,
            "voxel": voxel,
            "bounds": None if bounds is None else Bounds.from_sequence(bounds).to_tuple(),
            "area": area,
            "exclude": exclude,
            "terrain": terrain,
            "terrain_offset": terrain_offset,
            "refine": refine,
        }
    )
    runner = TaskRunner(WorkerOptions(jobs=jobs, scheduler=scheduler))
    pipeline = MappingPipeline(options, model=loaded_model, runner=runner)
    pipeline.add_views(flight)
    with runner.keep_workers():
        pipeline.validate_poses()  # On the caller's bands, before a NIR band is predicted.
        return pipeline.build_volume()


def infer_native_grid(
    flight: Flight,
    *,
    model: OccupancyModel,
    bounds: Bounds | Sequence[float],
    slabs: np.ndarray | None = None,
) -> Volume | ScalarField:
    """Predict on the model's own grid, so that an evaluation resamples the result only once.

    Args:
        flight: The posed views. A slab model uses all of them, with the poses as given.
        model: The loaded model.
        bounds: The region to predict, in metres.
        slabs: (slab,) indices for a slab model; by default every fifth within `bounds`.

    Returns:
        Probabilities in the central view's frustum from a slab model, and otherwise a volume.
    """
    if model.spec.predicts_slabs:
        return cast(SlabModel, model).predict_slabs(flight, MetricGrid.from_bounds(bounds), slabs)
    return infer(flight, model=model, bounds=bounds)
