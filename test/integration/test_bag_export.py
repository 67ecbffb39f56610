"""Exporting of flights as bags."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from rosbags.highlevel import AnyReader

from deep_forest_core.flight import Flight
from deep_forest_core.frames import WorldFrame
from deep_forest_infer import read_flight
from deep_forest_infer.sources.bag.writer import write_bag
from support import bags
from support.cli import run_cli
from support.flights import assert_flights_equal

pytestmark = pytest.mark.xdist_group("bag_export")


@pytest.fixture(scope="module")
def exported_bag(scene_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "a.mcap"
    assert run_cli("export", scene_directory, path).returncode == 0
    return path


def test_write_bag_round_trips_masks_bands_and_crs(flight, tmp_path):
    mask = np.indices((256, 256)).sum(axis=0) > 40
    bands = ("green", "nir")
    views = [
        replace(
            view,
            image=view.image[..., :2] / np.float32(255) * mask[..., None],
            bands=bands,
            mask=mask,
        )
        for view in flight
    ]
    expected = Flight(views, WorldFrame(bags.HOME_CRS)).apply_transform(bags.compute_home_to_utm())
    write_bag(expected, tmp_path / "a.mcap")
    actual = read_flight(tmp_path / "a.mcap")
    assert_flights_equal(actual, expected, 1e-6)
    assert actual.frame.crs == bags.HOME_CRS
    assert actual.views[3].bands == bands
    np.testing.assert_array_equal(actual.views[3].mask, mask)


def test_exported_bag_opens_in_rosbags(exported_bag):
    with AnyReader([exported_bag]) as reader:
        message_counts = {name: topic.msgcount for name, topic in reader.topics.items()}
    assert message_counts == {"/camera_info": 25, "/image": 25, "/pose": 25}


def test_export_refuses_to_overwrite_its_input(exported_bag):
    assert "part of the input" in run_cli("export", exported_bag, exported_bag).stderr


def test_exported_bag_gives_same_volume(exported_bag, volume, tmp_path):
    assert run_cli("infer", exported_bag, "-o", tmp_path).returncode == 0
    occupancy = xr.load_dataset(tmp_path / "volume.nc").occupancy
    np.testing.assert_allclose(occupancy, volume.occupancy, atol=1e-4)
