"""Mapping of real drone photos with no options, checked against their published point cloud."""

import numpy as np
import pytest
import xarray as xr

from support.cli import run_cli

pytestmark = pytest.mark.xdist_group("real_photos")


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("brighton_beach")


@pytest.fixture(scope="module")
def infer_result(shared_data, output_directory):
    result = run_cli("infer", shared_data / "brighton_beach/images", "-o", output_directory)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def dataset(infer_result, output_directory):
    with xr.open_dataset(output_directory / "volume.nc") as dataset:
        yield dataset


@pytest.fixture(scope="module")
def cloud_points(shared_data):
    import laspy

    return laspy.read(shared_data / "brighton_beach/model.laz").xyz[::20]


def interpolate_at_points(raster, points):
    return raster.interp(x=xr.DataArray(points[:, 0]), y=xr.DataArray(points[:, 1]))


def test_infer_corrects_yaw_of_reversed_strip(infer_result):
    names = ", ".join(f"DJI_00{number}.JPG" for number in range(24, 30))
    assert f"yaw of 6 ({names})" in infer_result.stderr


def test_infer_georeferences_volume_in_utm_zone(dataset):
    assert dataset.crs.attrs["projected_crs_name"] == "WGS 84 / UTM zone 15N"


def test_ground_matches_point_cloud(dataset, cloud_points):
    errors_m = interpolate_at_points(dataset.ground, cloud_points).values - cloud_points[:, 2]
    assert np.isfinite(errors_m).mean() > 0.3
    assert np.nanmedian(np.abs(errors_m - np.nanmedian(errors_m))) < 0.3


def test_canopy_is_low_on_lawns_and_high_elsewhere(dataset, cloud_points):
    # The cloud has points on the lawns, and holes where the trees are.
    heights_m = dataset.canopy_height.load()
    assert np.nanmean(interpolate_at_points(heights_m, cloud_points).dropna("dim_0") > 2) < 0.15
    assert (heights_m > 4).sum() > 0.05 * heights_m.count()
