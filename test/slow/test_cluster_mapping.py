"""Workers on loopback give exactly one process's volume, even if one of them is killed."""

import logging
import os
import signal
import socket
from functools import partial

import numpy as np
import pytest

from deep_forest_core.errors import OptionError, WorkerError
from deep_forest_core.volume.dense import Volume
from deep_forest_infer import infer, infer_tiles
from deep_forest_infer.model import tiling
from deep_forest_infer.options import WorkerOptions
from deep_forest_infer.tasks.pools import DaskPool
from deep_forest_infer.tasks.runner import Task, TaskRunner
from support.cli import run_cli
from support.cluster import open_local_cluster
from support.synthetic_flights import create_plane_flight

pytestmark = pytest.mark.xdist_group("cluster_mapping")


@pytest.fixture(scope="module")
def client():
    with open_local_cluster(2) as client:
        yield client


@pytest.fixture(scope="module")
def plane_flight():
    return create_plane_flight(30, grid_size=5)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "MAX_TILE_VOXELS", 100_000)


def assert_volumes_equal(actual, expected):
    assert (actual.grid, actual.attributes) == (expected.grid, expected.attributes)
    assert np.isfinite(expected.occupancy).any()
    np.testing.assert_equal(actual.arrays, expected.arrays)


@pytest.mark.usefixtures("small_tiles")
def test_cluster_gives_volume_of_one_process_when_worker_is_killed(
    plane_flight, client, monkeypatch, caplog
):
    expected = infer_tiles(plane_flight)
    tiles = list(expected.tiles)
    assert len(tiles) >= 4
    submit_function = DaskPool.submit_function
    killed_pids = []

    def submit_and_kill_worker(pool, function):
        is_tile = function.func.__module__.endswith("unet.offline")
        pids = client.run(os.getpid) if is_tile and not killed_pids else {}
        wait_for_result = submit_function(pool, function)
        if pids:
            *_, address = pool._worker_addresses.values()
            killed_pids.append(pids[address])
            os.kill(pids[address], signal.SIGKILL)
        return wait_for_result

    monkeypatch.setattr(DaskPool, "submit_function", submit_and_kill_worker)
    with caplog.at_level(logging.INFO, "deep_forest_infer"):
        actual = list(infer_tiles(plane_flight, scheduler=client.scheduler.address).tiles)
    assert "A task was lost" in caplog.text
    for actual_tile, expected_tile in zip(actual, tiles, strict=True):
        assert actual_tile.grid == expected_tile.grid
        np.testing.assert_equal(actual_tile.arrays, expected_tile.arrays)


def test_cluster_gives_volumetric_result_of_one_process(plane_flight, client):
    options = {"model": "volumetric", "quality": "fast", "bounds": (3, 3, -1, 6, 6, 2)}
    actual = infer(plane_flight, scheduler=client.scheduler.address, **options)
    assert np.isfinite(actual.voxel_reflectance).any()
    assert_volumes_equal(actual, infer(plane_flight, **options))


def test_command_with_jobs_writes_volume_of_one_process(scene_directory, volume, tmp_path):
    result = run_cli("infer", scene_directory, "-o", tmp_path, "--jobs", 2, "--no-report")
    assert result.returncode == 0, result.stderr
    np.testing.assert_equal(Volume.load(tmp_path / "volume.nc").arrays, volume.arrays)


def test_killed_process_raises_worker_error():
    with pytest.raises(WorkerError, match="reduce --jobs"):
        list(TaskRunner(WorkerOptions(jobs=2)).map_tasks([Task(partial(os._exit, 1))]))


def test_failed_task_on_cluster_raises_worker_error(client):
    runner = TaskRunner(WorkerOptions(scheduler=client.scheduler.address))
    with pytest.raises(WorkerError, match="invalid literal"):
        list(runner.map_tasks([Task(partial(int, "text"))]))


def test_thesis_model_rejects_workers(plane_flight):
    with pytest.raises(OptionError, match="'v1' does not support the jobs and scheduler options"):
        infer(plane_flight, model="v1", jobs=2)


def test_command_reports_unreachable_scheduler_before_reading(tmp_path, monkeypatch):
    monkeypatch.setattr("deep_forest_core.compute.workers._SCHEDULER_TIMEOUT_S", 0.2)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        result = run_cli("infer", tmp_path / "absent", "-o", tmp_path, "--scheduler", address)
    assert result.returncode == 1
    assert result.stderr.startswith(f"deep-forest: cannot connect to a Dask scheduler at {address}")
    assert len(result.stderr.splitlines()) == 1
