"""The mapping options shared by the Python API, the command and the nodes.

This module does not import NumPy, so that `--help` and the launch files start quickly.
"""

import os
from enum import StrEnum
from pathlib import Path
from typing import Self

from pydantic import Field, field_validator, model_validator

from deep_forest_core.constants import MAX_VOXEL_SIZE_M, VOXEL_SIZE_M
from deep_forest_core.options import OptionsModel

DEFAULT_MODEL = "unet"
DEFAULT_NIR_MODEL = "nir"
MIN_VOXEL_SIZE_M = 0.1  # The models resolve 0.25 m, so smaller voxels only multiply the work.
# The limits on requested bounds. They count the model's voxels if the output's are larger.
MAX_BOUNDS_COLUMNS = 16_000_000
MAX_BOUNDS_LAYERS = 2_000
MAX_BOUNDS_VOXELS = 4_000_000_000


class FitQuality(StrEnum):
    """The resolution at which the volumetric model fits the images."""

    FAST = "fast"
    HIGH = "high"


class WorkerOptions(OptionsModel):
    """Where an offline flight is mapped. They change no result, and are not node parameters."""

    jobs: int | None = Field(
        default=None, ge=1, description="The number of processes that share this machine's cores"
    )
    scheduler: str | None = Field(
        default=None, min_length=1, description="The address of the scheduler of a Dask cluster"
    )

    @property
    def has_workers(self) -> bool:
        """Whether tasks run outside this process."""
        return self.scheduler is not None or self.jobs not in (None, 1)

    @model_validator(mode="after")
    def _check_single_option(self) -> Self:
        if self.jobs is not None and self.scheduler is not None:
            raise ValueError("jobs and scheduler are mutually exclusive; pass only one")
        return self


class MappingOptions(OptionsModel):
    """How a flight is turned into a volume."""

    model: str = Field(
        default=DEFAULT_MODEL, description="The name of a shipped model, or a weights file"
    )
    quality: FitQuality | None = Field(
        default=None,
        description=(
            "The resolution of the volumetric model: fast or high; "
            "by default high on a GPU, and otherwise fast"
        ),
    )
    voxel: float = Field(
        default=VOXEL_SIZE_M,
        ge=MIN_VOXEL_SIZE_M,
        le=MAX_VOXEL_SIZE_M,
        description="The voxel size of the volume, in metres",
        json_schema_extra={"unit": "m"},
    )
    bounds: tuple[float, float, float, float, float, float] | None = Field(
        default=None,
        description="The outer edges of the volume, in metres; estimated from the images if unset",
    )
    area: Path | None = Field(
        default=None,
        description="A file of polygons to map: GeoJSON, KML, GeoPackage or shapefile, in any CRS",
    )
    exclude: Path | None = Field(
        default=None, description="A file of polygons to leave out, such as buildings"
    )
    terrain: Path | None = Field(
        default=None,
        description="A GeoTIFF of ground heights, in any CRS; estimated if unset",
    )
    terrain_offset: float | None = Field(
        default=None,
        description=(
            "The height to add to the terrain model, in metres; "
            "measured against the visible ground if unset"
        ),
    )
    refine: bool = Field(default=True, description="Refine poses that disagree with the images")
    nir_model: str = Field(
        default=DEFAULT_NIR_MODEL,
        description=(
            "The model that predicts a missing NIR band: nir, weights from `train`, "
            "or NIR-GAN's .ckpt file or hf://OWNER/NAME on Hugging Face"
        ),
    )
    nir_sample: Path | None = Field(
        default=None,
        description="A measured NIR image whose mean and variance the predicted band is scaled to",
    )

    @field_validator("model", "nir_model", mode="before")
    @classmethod
    def _convert_path_to_string(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("area", "exclude", "terrain", "nir_sample", mode="before")
    @classmethod
    def _convert_empty_string_to_none(cls, value: object) -> object:
        return None if value == "" else value

    @model_validator(mode="after")
    def _check_terrain_offset(self) -> Self:
        if self.terrain_offset is not None and self.terrain is None:
            raise ValueError(f"terrain_offset is {self.terrain_offset:g} m, but terrain is not set")
        return self

    @model_validator(mode="after")
    def _check_bounds_size(self) -> Self:
        if self.bounds is None:
            return self
        voxel = min(self.voxel, VOXEL_SIZE_M)
        x0, y0, z0, x1, y1, z1 = self.bounds
        size_x, size_y, size_z = x1 - x0, y1 - y0, z1 - z0
        sizes_and_limits = {
            "m² of area": (size_x * size_y, MAX_BOUNDS_COLUMNS * voxel**2),
            "m of height": (size_z, MAX_BOUNDS_LAYERS * voxel),
            "m³": (size_x * size_y * size_z, MAX_BOUNDS_VOXELS * voxel**3),
        }
        for unit, (size, limit) in sizes_and_limits.items():
            if size > limit:
                raise ValueError(
                    f"bounds of {size_x:g} × {size_y:g} × {size_z:g} m are over the limit of "
                    f"{limit:,.0f} {unit} for a voxel of {self.voxel:g} m; pass smaller bounds, "
                    "or none to map the whole flight"
                )
        return self
