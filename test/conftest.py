"""Isolates each test process, registers the requirement markers and defines shared fixtures.

The fixtures import the product lazily, so that the thread limits are set before Numba or torch
loads.
"""

import fcntl
import importlib.util
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from support.paths import SHARED_DIRECTORY

# Domain IDs above 101 can collide with Linux's ephemeral ports.
MAX_ROS_DOMAIN_ID = 101


class Requirement(NamedTuple):
    is_installed: Callable[[], object]
    is_required_in_ci: bool


REQUIREMENTS = {
    "ros": Requirement(lambda: importlib.util.find_spec("rclpy"), True),
    "gazebo": Requirement(lambda: importlib.util.find_spec("gz"), True),
    "chromium": Requirement(lambda: shutil.which("chromium"), True),
    "ros2_launch": Requirement(lambda: shutil.which("ros2"), False),
}


def pytest_addoption(parser):
    parser.addoption(
        "--require-ros",
        action="store_true",
        help="fail tests that would be skipped because rclpy, Gazebo or Chromium is missing",
    )
    parser.addoption("--cuda", action="store_true", help="let the tests use a GPU")


def pytest_configure(config):
    os.environ.update(
        ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST",
        ROS_DOMAIN_ID=str(1 + os.getpid() % MAX_ROS_DOMAIN_ID),
        GZ_IP="127.0.0.1",
    )
    if not config.getoption("--cuda"):  # Most tests rely on the exact results of the CPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if hasattr(config, "workerinput"):  # an xdist worker, of which there is one for each core
        os.environ.update(NUMBA_NUM_THREADS="1", OMP_NUM_THREADS="1")
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=40, database=None
    )
    settings.load_profile("seeded")
    # Hypothesis also draws literals from the product modules that are imported at the time, which
    # vary with the xdist schedule. It has no setting for this.
    providers.is_local_module_file = lambda path: False
    config.addinivalue_line("markers", "exclusive: runs while the other xdist workers wait")
    for name in REQUIREMENTS:
        config.addinivalue_line("markers", f"{name}: skipped when {name} is not installed")


def get_requirements(item):
    return {name: value for name, value in REQUIREMENTS.items() if item.get_closest_marker(name)}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hold a readers-writer lock across the workers, so that an exclusive test has every core."""
    if not hasattr(item.config, "workerinput"):
        return (yield)
    run_directory = Path(item.config.getoption("basetemp")).parent
    mode = fcntl.LOCK_EX if item.get_closest_marker("exclusive") else fcntl.LOCK_SH
    with (run_directory / "cores.lock").open("a") as core_lock:
        # The queue lock keeps new shared holders from starving an exclusive test.
        with (run_directory / "queue.lock").open("a") as queue_lock:
            fcntl.flock(queue_lock, fcntl.LOCK_EX)
            fcntl.flock(core_lock, mode)
        try:
            return (yield)
        finally:
            fcntl.flock(core_lock, fcntl.LOCK_UN)  # A forked child may still have the file open.


def pytest_runtest_setup(item):
    for name, requirement in get_requirements(item).items():
        if not requirement.is_installed():
            pytest.skip(f"{name} is not installed")
    if item.get_closest_marker("ros"):
        from deep_forest_core.nodes.runner import configure_fastdds_profile

        # Fast DDS reads its profile only once, when the process creates its first node.
        configure_fastdds_profile()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    requirements = get_requirements(item).values()
    is_required = requirements and all(value.is_required_in_ci for value in requirements)
    if report.skipped and is_required and item.config.getoption("--require-ros"):
        report.outcome = "failed"
        report.longrepr = f"--require-ros: {report.longrepr[2]}"
    return report


def require_shared_directory(name):
    if not (SHARED_DIRECTORY / name).is_dir():
        pytest.skip(f"the test files in ../shared/{name} are absent")
    return SHARED_DIRECTORY / name


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public real-world test files."""
    return require_shared_directory("data")


@pytest.fixture(scope="session")
def stored_directory():
    """The directory of files that released versions wrote."""
    return require_shared_directory("stored")


@pytest.fixture(scope="session")
def scene_directory(tmp_path_factory):
    """A small scene that no model is trained on."""
    from deep_forest_sim.dataset.writer import generate_dataset
    from support.scenes import create_scene_config

    scene_config = create_scene_config(900, 120, grid=5, resolution=256, slabs=8)
    return generate_dataset([scene_config], tmp_path_factory.mktemp("scenes"))[0]


@pytest.fixture(scope="session")
def flight(scene_directory):
    from deep_forest_infer import read_flight

    return read_flight(scene_directory)


@pytest.fixture(scope="session")
def volume(flight):
    from deep_forest_infer import infer

    return infer(flight)


@pytest.fixture(scope="session")
def volume_file(volume, tmp_path_factory):
    path = tmp_path_factory.mktemp("out") / "volume.nc"
    volume.save(path)
    return path


@pytest.fixture
def ros_graph(tmp_path):
    from support.ros_graph import RosGraph

    graph = RosGraph(tmp_path)
    yield graph
    graph.close()
