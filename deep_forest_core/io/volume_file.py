"""The NetCDF file of a volume, in terms of grids and named arrays."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import xarray as xr

from deep_forest_core.errors import prefix_errors
from deep_forest_core.grid import MetricGrid
from deep_forest_core.io.hdf5_chunks import (
    COMPRESSION_LEVEL,
    create_lazy_array,
    has_supported_filters,
    write_region,
)
from deep_forest_core.io.netcdf import (
    create_plane_encoding,
    encode_netcdf,
    open_hdf5_output,
    open_netcdf,
)
from deep_forest_core.io.volume_layout import normalize_layout
from deep_forest_core.io.volume_schema import CHUNK_SHAPE, LAYER_DIMENSION, VOLUME_VARIABLES

VOLUME_FORMAT = "Deep Forest volume"
VOLUME_FORMAT_VERSION = 1

_VALUE_ENCODINGS = ("scale_factor", "add_offset", "missing_value")

type VolumeArrays = Mapping[str, np.ndarray]
"""Arrays keyed by their names in `VOLUME_VARIABLES`."""


def open_volume(path: Path) -> xr.Dataset:
    """Open `volume.nc` or `labels.nc` lazily, with ascending axes, or raise `InputError`."""
    stored_dataset = open_netcdf(path, VOLUME_FORMAT, VOLUME_FORMAT_VERSION)
    with ExitStack() as stack, prefix_errors(path):
        stack.enter_context(stored_dataset)
        file = stack.enter_context(h5py.File(path))
        dataset = normalize_layout(_attach_chunk_readers(stored_dataset, file))
        dataset.set_close(stack.pop_all().close)
    return dataset


def read_grid(dataset: xr.Dataset) -> MetricGrid:
    """Return the grid of an open volume."""
    voxel = float(dataset.attrs["voxel"])
    x, y, z = (float(dataset[axis][0]) - voxel / 2 for axis in "xyz")
    sizes = dataset.sizes
    return MetricGrid((x, y, z), (sizes["z"], sizes["y"], sizes["x"]), voxel)


def read_attributes(dataset: xr.Dataset) -> dict[str, Any]:
    """Return the attributes of an open volume, except `voxel`, which belongs to the grid."""
    return {name: value for name, value in dataset.attrs.items() if name != "voxel"}


def read_arrays(dataset: xr.Dataset, subgrid: MetricGrid, names: Iterable[str]) -> VolumeArrays:
    """Read the region `subgrid` of those variables in `names` that the open volume has."""
    slices = read_grid(dataset).get_slices(subgrid)
    region = dataset.isel(dict(zip("zyx", slices, strict=True)))
    return {name: _read_array(region[name]) for name in names if name in dataset.data_vars}


def create_coordinates(grid: MetricGrid) -> dict[str, Any]:
    """Return the xarray coordinates `x`, `y` and `z` of the voxel centres, with CF attributes."""
    coordinates = {
        "x": (grid.x, {"standard_name": "projection_x_coordinate", "axis": "X"}),
        "y": (grid.y, {"standard_name": "projection_y_coordinate", "axis": "Y"}),
        "z": (
            grid.heights,
            {"long_name": "height in the poses' frame", "axis": "Z", "positive": "up"},
        ),
    }
    return {
        name: (name, values, {**attributes, "units": "m"})
        for name, (values, attributes) in coordinates.items()
    }


def create_coordinate_dataset(grid: MetricGrid, attributes: Mapping[str, Any]) -> xr.Dataset:
    """Return a dataset of coordinates and `attributes`, with a CF grid mapping for any `crs`."""
    dataset = xr.Dataset({}, create_coordinates(grid), {**attributes, "voxel": grid.voxel})
    if crs := attributes.get("crs"):
        import pyproj

        dataset["crs"] = (), np.int32(0), pyproj.CRS(crs).to_cf()
    return dataset


def create_dataset(
    grid: MetricGrid, attributes: Mapping[str, Any], arrays: VolumeArrays
) -> xr.Dataset:
    """Return an in-memory dataset of `arrays` on `grid`, compressed plane by plane."""
    variables: dict[str, Any] = {}
    for name, values in arrays.items():
        spec = VOLUME_VARIABLES[name]
        variables[name] = (
            spec.dimensions,
            values.astype(spec.dtype, copy=False),
            spec.attributes,
            create_plane_encoding(values.shape),
        )
    return xr.Dataset(variables, create_coordinates(grid), {**attributes, "voxel": grid.voxel})


def write_volume(
    grid: MetricGrid,
    attributes: Mapping[str, Any],
    tiles: Iterable[tuple[MetricGrid, VolumeArrays]],
    path: Path,
) -> None:
    """Write a volume atomically, holding one tile in memory at a time.

    Args:
        grid: The grid of the whole volume.
        attributes: The file's attributes.
        tiles: Disjoint subgrids of `grid` with their arrays. Voxels outside all tiles are unknown.
        path: The output file.

    Raises:
        OSError: The file cannot be written.
    """
    header = create_coordinate_dataset(grid, attributes)
    with open_hdf5_output(path) as output:
        output.write(encode_netcdf(header, VOLUME_FORMAT, VOLUME_FORMAT_VERSION))
        with h5netcdf.File(output, "r+") as file:
            for tile_grid, arrays in tiles:
                output.raise_deferred_error()
                for name, values in arrays.items():
                    spec = VOLUME_VARIABLES[name]
                    if name not in file.variables:
                        shape = spec.get_shape(grid.shape, values)
                        _create_variable(file, name, shape, has_crs="crs" in header)
                    if LAYER_DIMENSION in spec.dimensions and len(values) > len(file[name]):
                        file.resize_dimension(LAYER_DIMENSION, len(values))
                    slices = spec.select_slices(grid.get_slices(tile_grid), values)
                    # h5netcdf has no public accessor for the HDF5 dataset.
                    write_region(file[name]._h5ds, [span.start or 0 for span in slices], values)


def _attach_chunk_readers(dataset: xr.Dataset, file: h5py.File) -> xr.Dataset:
    """Replace xarray's reader by the faster one, for the variables that need no CF decoding."""
    variables = {}
    for name in VOLUME_VARIABLES.keys() & dataset.data_vars.keys():
        variable, stored = dataset.variables[name], file[name]
        if (
            has_supported_filters(stored)
            and (stored.dtype, stored.shape) == (variable.dtype, variable.shape)
            and variable.encoding.keys().isdisjoint(_VALUE_ENCODINGS)
            and np.isnan(variable.encoding.get("_FillValue", np.nan))
        ):
            data = create_lazy_array(stored)
            variables[name] = xr.Variable(variable.dims, data, variable.attrs, variable.encoding)
    return dataset.assign(variables)


def _read_array(variable: xr.DataArray) -> np.ndarray:
    """Load a variable in the axis order of the schema. Counts that an edit masked become 0."""
    spec = VOLUME_VARIABLES[str(variable.name)]
    values = variable.compute().transpose(*spec.dimensions).values
    if values.dtype.kind == "f" and spec.fill_value == 0:
        values = np.nan_to_num(values).round().astype(spec.dtype)
    return np.ascontiguousarray(values)


def _create_variable(
    file: h5netcdf.File, name: str, shape: tuple[int, ...], *, has_crs: bool
) -> None:
    spec = VOLUME_VARIABLES[name]
    for dimension, size in zip(spec.dimensions, shape, strict=True):
        if dimension not in file.dimensions:
            file.dimensions[dimension] = None if dimension == LAYER_DIMENSION else size
    # Readers would convert counts to floats if they had a fill value.
    fill_value = None if spec.fill_value == 0 else spec.dtype(spec.fill_value)
    variable = file.create_variable(
        name,
        spec.dimensions,
        spec.dtype,
        fillvalue=fill_value,
        chunks=tuple(map(min, (1, *CHUNK_SHAPE)[-len(shape) :], shape)),
        compression="gzip",
        compression_opts=COMPRESSION_LEVEL,
        shuffle=True,
    )
    variable.attrs.update(spec.attributes)
    if has_crs:
        variable.attrs["grid_mapping"] = "crs"
