"""Chunks that bypass HDF5's filters are interchangeable with those that do not."""

import io

import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_forest_core.errors import InputError
from deep_forest_core.io.hdf5_chunks import create_lazy_array, write_region
from deep_forest_core.volume.dense import Volume
from support.plots import create_plot_volume

SHAPE = (7, 11)
CHUNK_SHAPE = (3, 4)
FILL_VALUES = {np.float32: np.nan, np.uint16: 0}

dtypes = st.sampled_from(list(FILL_VALUES))
corners = st.tuples(*(st.integers(0, size - 1) for size in SHAPE))


def create_dataset(dtype):
    return h5py.File(io.BytesIO(), "w").create_dataset(
        "values",
        SHAPE,
        dtype,
        chunks=CHUNK_SHAPE,
        compression="gzip",
        shuffle=True,
        fillvalue=FILL_VALUES[dtype],
    )


def create_values(dtype):
    values = np.random.default_rng(0).uniform(1, 60_000, SHAPE).astype(dtype)
    values[:4, :9] = FILL_VALUES[dtype]
    return values


@given(dtypes, corners)
@settings(max_examples=20)
def test_hdf5_reads_regions_that_meet_anywhere(dtype, corner):
    dataset, expected = create_dataset(dtype), create_values(dtype)
    for top, bottom in ((0, corner[0]), (corner[0], SHAPE[0])):
        for left, right in ((0, corner[1]), (corner[1], SHAPE[1])):
            write_region(dataset, (top, left), expected[top:bottom, left:right])
    np.testing.assert_array_equal(dataset[...], expected)
    assert dataset.id.get_num_chunks() == 9 - 2  # Two chunks hold only the fill value.


@given(dtypes, corners, corners, st.sampled_from([1, -1, 2]))
@settings(max_examples=20)
def test_lazy_array_reads_what_hdf5_wrote(dtype, start, stop, step):
    dataset, values = create_dataset(dtype), create_values(dtype)
    dataset[3:], dataset[:3, 8:] = values[3:], values[:3, 8:]
    region = tuple(slice(min(ends), max(ends) + 1) for ends in zip(start, stop, strict=True))
    variable = xr.Variable(("y", "x"), create_lazy_array(dataset))
    np.testing.assert_array_equal(variable[:, ::step][region].values, values[:, ::step][region])


def test_lazy_array_rejects_damaged_chunk():
    dataset = create_dataset(np.float32)
    dataset.id.write_direct_chunk((3, 4), b"not a deflate stream")
    with pytest.raises(InputError, match=r"is damaged: the chunk of values at \(3, 4\)"):
        xr.Variable(("y", "x"), create_lazy_array(dataset)).load()


@pytest.mark.parametrize(
    "encoding",
    [{"scale_factor": np.float32(0.5)}, {"_FillValue": -9999.0}, {"fletcher32": True}],
    ids=str,
)
def test_volume_decodes_encoding_that_xarray_added(encoding, tmp_path):
    expected = create_plot_volume()
    expected.occupancy[0] = np.nan
    expected.save(tmp_path / "volume.nc")
    dataset = xr.load_dataset(tmp_path / "volume.nc")
    dataset["occupancy"].encoding |= encoding
    dataset.to_netcdf(tmp_path / "edited.nc", engine="h5netcdf")
    np.testing.assert_array_equal(Volume.load(tmp_path / "edited.nc").occupancy, expected.occupancy)
