"""Times one 200-tree thesis scene, written to disk by the embedded renderer, Open3D and Gazebo.

Each method runs in new processes, with start-up included and compiled kernels cached. A peer that
is not installed is reported and skipped. Exits with status 1 if a target is missed.
"""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import psutil
from measures import Targets
from tabulate import tabulate

SEED = 1_000_000
TREE_COUNT = 200
REPEAT_COUNT = 3
NODE_NAMES = ("forest_spawner", "survey_drone", "slab_camera", "scene_recorder")
POLL_INTERVAL_S = 0.1
BUSY_CORE_FRACTION = 0.5  # a paused Gazebo that neither loads nor renders uses less


@dataclass
class Cost:
    """The resources that one scene took, and its central image."""

    cpu_s: float
    wall_s: float
    memory_gb: float  # the peak of the largest process
    disk_mb: float
    image: np.ndarray


def inspect_output(directory):
    """Return the size of the scene in MB, and its central image."""
    byte_count = sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())
    return byte_count / 1e6, cv2.imread(str(next(Path(directory).glob("*/images/view_040.png"))))


def measure_process(*arguments):
    """Return the `Cost` of Python run with `arguments`, followed by an output directory."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *map(str, arguments), directory]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(status, command)
        wall_s = time.perf_counter() - start
        cpu_s = usage.ru_utime + usage.ru_stime
        return Cost(cpu_s, wall_s, usage.ru_maxrss * 1024 / 1e9, *inspect_output(directory))


def measure_best_process(*arguments):
    """Return the `Cost` with the least CPU time of REPEAT_COUNT runs."""
    costs = (measure_process(*arguments) for _ in range(REPEAT_COUNT))
    return min(costs, key=lambda cost: cost.cpu_s)


def measure_gazebo():
    """Return the `Cost` of Gazebo, and the CPU and wall seconds that the nodes add."""
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}
        options = ["--ros-args", "--log-level", "warn", "-r", f"__ns:=/bench_{uuid.uuid4().hex}"]
        for parameter in (f"seed:={SEED}", f"trees:={TREE_COUNT}", f"output:={directory}"):
            options += ["-p", parameter]
        start = last_poll = time.perf_counter()
        modules = [f"deep_forest_sim.nodes.{name}" for name in NODE_NAMES]
        nodes = [
            psutil.Popen([sys.executable, "-m", module, *options], env=environment)
            for module in modules
        ]
        node_pids = {node.pid for node in nodes}
        cpu_s_by_pid = {}
        gazebo_cpu_s = busy_s = peak_bytes = 0
        while any(node.poll() is None for node in nodes):
            time.sleep(POLL_INTERVAL_S)
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):  # it exited after it was listed
                    cpu_s_by_pid[process.pid] = sum(process.cpu_times()[:2])
                    peak_bytes = max(peak_bytes, process.memory_info().rss)
            previous_cpu_s = gazebo_cpu_s
            gazebo_cpu_s = sum(cpu_s for pid, cpu_s in cpu_s_by_pid.items() if pid not in node_pids)
            elapsed_s = time.perf_counter() - last_poll
            last_poll += elapsed_s
            if gazebo_cpu_s - previous_cpu_s > BUSY_CORE_FRACTION * elapsed_s:
                busy_s += elapsed_s
        cost = Cost(gazebo_cpu_s, busy_s, peak_bytes / 1e9, *inspect_output(directory))
        return cost, sum(cpu_s_by_pid.values()) - gazebo_cpu_s, last_poll - start - busy_s


def main():
    """Run the benchmark, and return the exit code."""
    embedded = measure_best_process(
        "-m", "deep_forest_cli", "generate", "--seeds", SEED, "--trees", TREE_COUNT, "-o"
    )
    costs = {"embedded": embedded}
    targets = Targets()
    targets.check_at_most("CPU time, s", embedded.cpu_s, 10)
    targets.check_at_most("Memory, GB", embedded.memory_gb, 2)
    targets.check_at_most("Disk, MB", embedded.disk_mb, 70)
    if find_spec("open3d"):
        script = Path(__file__).with_name("open3d_scene.py")
        costs["Open3D"] = measure_best_process(script, SEED, TREE_COUNT)
        targets.check_at_least("CPU ratio of Open3D", costs["Open3D"].cpu_s / embedded.cpu_s, 2)
    else:
        print("Open3D is not installed, so it is not measured.")
    if find_spec("gz") and find_spec("rclpy"):
        gazebo, node_cpu_s, node_wall_s = measure_gazebo()
        costs["Gazebo alone"] = gazebo
        targets.check_at_least("CPU ratio of Gazebo", gazebo.cpu_s / embedded.cpu_s, 20)
        targets.check_at_most("CPU overhead of the nodes", node_cpu_s / gazebo.cpu_s, 0.1)
        targets.check_at_most("Wall overhead of the nodes", node_wall_s / gazebo.wall_s, 0.1)
    else:
        print("Gazebo or rclpy is not installed, so Gazebo is not measured.")

    rows = []
    for name, cost in costs.items():
        correlation = np.corrcoef(cost.image.ravel(), embedded.image.ravel())[0, 1]
        rows.append([name, cost.cpu_s, cost.wall_s, cost.memory_gb, cost.disk_mb, correlation])
    headers = ["", "CPU s", "wall s", "GB", "MB", "correlation with embedded"]
    print(tabulate(rows, headers, floatfmt=".2f"))
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
