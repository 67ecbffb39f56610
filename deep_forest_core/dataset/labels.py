"""The ground truth of a simulated scene, and `labels.nc`, a volume file with more variables."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr

from deep_forest_core.constants import NIR_BAND, RGB_BANDS
from deep_forest_core.grid import FrustumGrid, MetricGrid
from deep_forest_core.io.netcdf import create_plane_encoding, encode_netcdf
from deep_forest_core.io.volume_file import VOLUME_FORMAT, VOLUME_FORMAT_VERSION, open_volume
from deep_forest_core.io.volume_schema import VOLUME_VARIABLES
from deep_forest_core.slabs import SLAB_THICKNESS_M
from deep_forest_core.volume.dense import Volume

LABEL_RULE = "a 25 cm voxel is occupied when plant surface lies in it; the ground is not vegetation"
SLAB_RULE = "plant surface lies in the 27 cm slab within the 5 x 5 pixels around the sample"
_DENSITY_SCALE_FACTOR = np.float32(0.01)  # m²/m³ per stored unit
_MAX_PACKED_DENSITY = 65_000
_SLAB_DIMENSIONS = ("slab", "row", "column")


@dataclass(frozen=True, eq=False)
class Labels:
    """The ground truth of a scene.

    Attributes:
        grid: The voxel grid.
        plant_area: The (z, y, x) plant area in each voxel, in m².
        views: The (z, y, x) number of views that cover each voxel.
        ground: The (y, x) height of the ground, in metres.
        poses: The true (view, 4, 4) camera-to-world matrices.
        frustum: The grid of the slabs.
        slabs: A (slab, row, column) array of 0 and 1, according to `SLAB_RULE`.
        reflectance: An optional (slab, row, column, band) uint8 array, in which 255 represents 1.
    """

    grid: MetricGrid
    plant_area: np.ndarray
    views: np.ndarray
    ground: np.ndarray
    poses: np.ndarray
    frustum: FrustumGrid
    slabs: np.ndarray
    reflectance: np.ndarray | None = None

    @property
    def volume(self) -> Volume:
        """The boolean occupancy according to `LABEL_RULE`."""
        return Volume(self.grid, self.plant_area > 0, self.views, {"label_rule": LABEL_RULE})

    def encode_netcdf(self, view_names: Sequence[str]) -> bytes:
        """Return the contents of `labels.nc`. `view_names` has one name for each pose."""
        dataset = self.volume.to_dataset()
        dataset["plant_area_density"] = (
            ("z", "y", "x"),
            self._pack_density(),
            {
                **VOLUME_VARIABLES["plant_area_density"].attributes,
                "scale_factor": _DENSITY_SCALE_FACTOR,
            },
            {**create_plane_encoding(self.grid.shape), "shuffle": True},
        )
        dataset["ground"] = (
            ("y", "x"),
            self.ground.astype(np.float32),
            VOLUME_VARIABLES["ground"].attributes,
            {"zlib": True},
        )
        self._add_slab_variables(dataset)
        dataset["pose"] = ("view", "i", "j"), self.poses, {"long_name": "true camera to world"}
        dataset["slab_pose"] = ("i", "j"), self.frustum.pose, {"long_name": "slab camera to world"}
        dataset.coords["view"] = list(view_names)
        return encode_netcdf(dataset, VOLUME_FORMAT, VOLUME_FORMAT_VERSION)

    def _add_slab_variables(self, dataset: xr.Dataset) -> None:
        dataset["slabs"] = (
            _SLAB_DIMENSIONS,
            self.slabs,
            {"long_name": SLAB_RULE, "thickness": SLAB_THICKNESS_M},
            create_plane_encoding(self.slabs.shape),
        )
        dataset.coords["slab"] = "slab", self.frustum.heights, {"long_name": "height", "units": "m"}
        if self.reflectance is not None:
            dataset["reflectance"] = (
                (*_SLAB_DIMENSIONS, "band"),
                self.reflectance,
                {
                    "long_name": "reflectance of the highest plant surface in the slab",
                    "units": "1",
                    "scale_factor": np.float32(1 / 255),
                },
                create_plane_encoding(self.reflectance.shape),
            )
            dataset.coords["band"] = [*RGB_BANDS, NIR_BAND]

    def _pack_density(self) -> np.ndarray:
        """Return the density as uint16, which is at least 1 wherever there is plant area."""
        packed = np.empty(self.grid.shape, np.uint16)
        for packed_plane, plant_area in zip(packed, self.plant_area, strict=True):
            scaled = plant_area * (1 / self.grid.voxel**3 / _DENSITY_SCALE_FACTOR)
            packed_plane[:] = np.maximum(
                np.minimum(scaled + 0.5, _MAX_PACKED_DENSITY), plant_area > 0
            )
        return packed


def open_labels(scene_directory: Path) -> xr.Dataset:
    """Open a scene's `labels.nc` lazily, or raise `InputError`."""
    return open_volume(scene_directory / "labels.nc")


def read_ground(scene_directory: Path) -> np.ndarray:
    """Return a scene's (y, x) ground height in metres. In version 1 scenes it is 0 everywhere."""
    with open_labels(scene_directory) as labels:
        if "ground" not in labels:
            return np.zeros(labels.occupancy.shape[1:], np.float32)
        return np.asarray(labels.ground.values)


def read_slab_heights(scene_directory: Path) -> np.ndarray:
    """Return the centre heights of a scene's slabs, in metres."""
    with open_labels(scene_directory) as labels:
        return np.asarray(labels.slab.values)
