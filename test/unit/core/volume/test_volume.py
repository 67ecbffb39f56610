from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

from deep_forest_core.errors import FormatVersionError
from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_core.volume.resampling import ScalarField
from deep_forest_core.volume.tiled import TiledVolume

UTM_ORIGIN = (576_000.25, 5_188_000.5, 160.0)


def create_random_volume(origin=(0.0, 0.0, 0.0)):
    grid = MetricGrid(origin, (4, 6, 8))
    occupancy = np.random.default_rng(0).random(grid.shape, np.float32)
    occupancy[0, 0, 0] = np.nan
    return Volume(grid, occupancy, np.full(grid.shape, 300, np.uint16), {"model": "é <b>"})


@pytest.fixture(scope="module")
def utm_volume_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("volume") / "volume.nc"
    create_random_volume(UTM_ORIGIN).save(path)
    return path


def test_saved_volume_opens_in_xarray_with_utm_coordinates(utm_volume_path):
    with xr.open_dataset(utm_volume_path) as dataset:
        assert dataset.occupancy.dims == dataset.views.dims == ("z", "y", "x")
        assert dataset.y.values[:2].tolist() == [5_188_000.625, 5_188_000.875]
        assert (dataset.attrs["format_version"], dataset.attrs["model"]) == (1, "é <b>")


def test_load_restores_saved_volume(utm_volume_path):
    expected = create_random_volume(UTM_ORIGIN)
    actual = Volume.load(utm_volume_path)
    assert actual.grid == expected.grid
    np.testing.assert_array_equal(actual.occupancy, expected.occupancy)
    np.testing.assert_array_equal(actual.views, expected.views)


def test_load_rejects_later_format_version(tmp_path):
    dataset = create_random_volume().to_dataset()
    dataset.attrs.update(format="Deep Forest volume", format_version=2)
    dataset.to_netcdf(tmp_path / "volume.nc", engine="h5netcdf")
    with pytest.raises(FormatVersionError, match="format version 2"):
        Volume.load(tmp_path / "volume.nc")


def test_tiled_volume_can_be_iterated_again_after_saving(utm_volume_path, tmp_path):
    expected = create_random_volume(UTM_ORIGIN)
    tiled_volume = TiledVolume.load(utm_volume_path.parent)
    assert tiled_volume.save(tmp_path / "copy.nc") == expected.format_summary()
    np.testing.assert_array_equal(tiled_volume.to_volume().occupancy, expected.occupancy)


def test_tiled_volume_is_unknown_outside_its_tiles():
    tile = create_random_volume()
    volume = TiledVolume(MetricGrid((0, 0, 0), (4, 6, 10)), {}, lambda: [tile]).to_volume()
    np.testing.assert_array_equal(volume.occupancy[..., :8], tile.occupancy)
    assert np.isnan(volume.occupancy[..., 8:]).all()
    assert not volume.views[..., 8:].any()


def test_downsampling_takes_maximum_occupancy():
    volume = create_random_volume()
    coarse = volume.resample_to_grid(MetricGrid.from_bounds(volume.grid.bounds, 0.5))
    blocks = volume.occupancy.reshape(2, 2, 3, 2, 4, 2)
    np.testing.assert_array_equal(coarse.occupancy, np.nanmax(blocks, axis=(1, 3, 5)))


def test_downsampling_averages_ground_height():
    ground = np.arange(48, dtype=np.float32).reshape(6, 8)
    volume = replace(create_random_volume(), ground=ground)
    coarse = volume.resample_to_grid(MetricGrid.from_bounds(volume.grid.bounds, 0.5))
    np.testing.assert_array_equal(coarse.ground, ground.reshape(3, 2, 4, 2).mean(axis=(1, 3)))


def test_upsampling_repeats_voxels():
    volume = create_random_volume()
    fine = volume.resample_to_grid(MetricGrid.from_bounds(volume.grid.bounds, 0.125))
    np.testing.assert_array_equal(fine.occupancy[1::2, ::2, 1::2], volume.occupancy)


def test_resampling_marks_voxels_outside_source_unknown():
    volume = create_random_volume()
    extended = volume.resample_to_grid(MetricGrid((-0.25, 0, 0), (4, 6, 9)))
    assert np.isnan(extended.occupancy[..., 0]).all()
    assert not extended.views[..., 0].any()
    np.testing.assert_array_equal(extended.occupancy[..., 1:], volume.occupancy)


def test_scalar_field_interpolates_linear_function_exactly():
    def evaluate_function(grid):
        return grid.heights[:, None, None] + 2 * grid.y[:, None] + 3 * grid.x

    source = MetricGrid((0, 0, 0), (4, 6, 8))
    target = MetricGrid((0.125, 0.125, 0.125), (3, 5, 7))
    actual = ScalarField(source, evaluate_function(source)).interpolate_to_grid(target)
    np.testing.assert_allclose(actual, evaluate_function(target), atol=1e-5)
