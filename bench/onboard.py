"""Measures the `onboard` node at five views a second, and compares it with OpenCV and the command.

It needs rclpy. The sender and the subscriber have default DDS settings. Exits with status 1 if a
target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psutil
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from flights import write_standard_bag, write_tenfold_bag
from geometry_msgs.msg import PoseStamped
from measures import (
    Targets,
    measure_command,
    measure_unit_s,
    read_peak_memory_gb,
)
from rclpy.executors import SingleThreadedExecutor
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from std_srvs.srv import Trigger

from deep_forest_core.nodes.base import LATCHED_QOS, LOSSLESS_QOS
from deep_forest_core.nodes.conversions import ROS_ENCODER
from deep_forest_core.volume.dense import Volume
from deep_forest_infer import read_flight
from deep_forest_infer.sources.messages.serialization import serialize_flight

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support.volumes import compute_iou

VIEW_RATE_HZ = 5
TIMEOUT_S = 600
PARTS = ("latency", "burst", "first", "command")
MESSAGE_TYPES = {"image": Image, "camera_info": CameraInfo, "pose": PoseStamped}


class SurveyMeasurement(NamedTuple):
    """The resources of one survey through the node."""

    cloud_latency_s: float  # from the last frame to the last cloud
    total_s: float  # from the first frame to the written volume
    cpu_s: float
    peak_gb: float  # of the process, since it started
    view_count: int
    max_queued_view_count: int


class OnboardProcess:
    """A new `onboard` node, and a drone that is connected to it. Use it with `closing`.

    Args:
        output_directory: The node's `output`.
        rate_hz: The rate of the views; None sends them in one burst.
        environment: Further environment variables of the node.
    """

    def __init__(self, output_directory, rate_hz=VIEW_RATE_HZ, environment=None):
        namespace = f"/bench_{uuid.uuid4().hex}"
        self._rate_hz = rate_hz
        self._drone = drone = rclpy.create_node("drone", namespace=namespace)
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(drone)
        self._publishers = {
            topic: drone.create_publisher(message_type, topic, LOSSLESS_QOS)
            for topic, message_type in MESSAGE_TYPES.items()
        }
        self._cloud_times = []
        self._queue_lengths = [0]
        drone.create_subscription(PointCloud2, "occupancy/points", self._on_cloud, LATCHED_QOS)
        drone.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 10)
        self._finish_client = drone.create_client(Trigger, "onboard/finish")
        command = [sys.executable, "-m", "deep_forest_infer.nodes.onboard", "--ros-args"]
        command += ["-r", f"__ns:={namespace}", "-p", f"output:={output_directory}"]
        command += [] if rate_hz else ["-p", "spacing:=0"]
        self._start_time = time.monotonic()
        self._process = subprocess.Popen(command, env=os.environ | (environment or {}))

    def wait_until_ready(self):
        """Wait until the node has subscribed, and return the seconds since it was started."""
        publishers = self._publishers.values()
        ready_time = self._spin_until(lambda: all(p.get_subscription_count() for p in publishers))
        return ready_time - self._start_time

    def measure_survey(self, flight):
        """Publish a flight, call `~/finish`, and return the `SurveyMeasurement`."""
        self.wait_until_ready()
        self._cloud_times.clear()
        self._queue_lengths = [0]
        start_time = time.monotonic()
        start_cpu_s = self._read_cpu_time_s()
        for index, (_, messages) in enumerate(serialize_flight(flight, ROS_ENCODER)):
            due_time = start_time + (index / self._rate_hz if self._rate_hz else 0)
            last_frame_time = self._spin_until(lambda due=due_time: time.monotonic() >= due)
            for topic, message in messages.items():
                self._publishers[topic].publish(message)
        if not self._rate_hz:
            self._publishers["image"].wait_for_all_acked()
        reply = self._finish_client.call_async(Trigger.Request())
        end_time = self._spin_until(reply.done)
        assert reply.result().success, reply.result().message
        self._spin_until(lambda: self._cloud_times)
        return SurveyMeasurement(
            cloud_latency_s=self._cloud_times[-1] - last_frame_time,
            total_s=end_time - start_time,
            cpu_s=self._read_cpu_time_s() - start_cpu_s,
            peak_gb=read_peak_memory_gb(self._process.pid),
            view_count=int(reply.result().message.split()[0]),
            max_queued_view_count=max(self._queue_lengths),
        )

    def close(self):
        """Stop the node."""
        self._process.terminate()
        self._process.wait(30)
        self._drone.destroy_node()

    def _on_cloud(self, _):
        self._cloud_times.append(time.monotonic())

    def _on_diagnostics(self, diagnostics):
        entries = (entry for status in diagnostics.status for entry in status.values)
        self._queue_lengths += (int(item.value) for item in entries if item.key == "views queued")

    def _read_cpu_time_s(self):
        cpu_times = psutil.Process(self._process.pid).cpu_times()
        return cpu_times.user + cpu_times.system

    def _spin_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline, f"timed out after {TIMEOUT_S} s"
            assert self._process.poll() is None, "the node exited"
            self._executor.spin_once(timeout_sec=0.01)
        return time.monotonic()


def measure_new_node(label, flight, directory, rate_hz):
    """Measure the first survey of a new node, which writes to `directory / label`."""
    with closing(OnboardProcess(directory / label, rate_hz)) as node:
        startup_s = node.wait_until_ready()
        measurement = node.measure_survey(flight)
    print(f"{label}: ready after {startup_s:.1f} s; {measurement}; load {os.getloadavg()[0]:.1f}")
    return measurement


def check_latency(targets, flights, directory):
    """Check the time to the final cloud and the memory, at `VIEW_RATE_HZ`."""
    opencv_s = measure_unit_s()
    print(f"OpenCV: {opencv_s:.1f} s")
    standard, long = (
        measure_new_node(f"live_{len(flight)}", flight, directory, VIEW_RATE_HZ)
        for flight in flights
    )
    targets.check_at_least("Mapped views", standard.view_count + long.view_count, 81 + 810)
    targets.check_at_most("Cloud latency / OpenCV", standard.cloud_latency_s / opencv_s, 0.15)
    targets.check_at_most("The same for 810 views", long.cloud_latency_s / opencv_s, 0.3)
    targets.check_at_most("Memory, GB", standard.peak_gb, 2)
    targets.check_at_most("Memory ratio", long.peak_gb / standard.peak_gb, 1.5)
    targets.check_at_most("CPU time ratio", long.cpu_s / standard.cpu_s, 12)


def check_bursts(targets, flights, directory):
    """Check the time and the memory when all views are sent at once."""
    standard, long = (
        measure_new_node(f"burst_{len(flight)}", flight, directory, None) for flight in flights
    )
    targets.check_at_least("Mapped views", standard.view_count + long.view_count, 81 + 810)
    targets.check_at_most("Burst time ratio", long.total_s / standard.total_s, 12)
    targets.check_at_most("Burst memory ratio", long.peak_gb / standard.peak_gb, 1.5)


def check_first_survey(targets, flight, directory):
    """Check that a new installation maps its first survey as fast as its second."""
    environment = {"NUMBA_CACHE_DIR": str(directory / "empty_cache")}
    with closing(OnboardProcess(directory / "first", environment=environment)) as node:
        startup_s = node.wait_until_ready()
        first, second = (node.measure_survey(flight) for _ in range(2))
    print(f"Without cached kernels: ready after {startup_s:.1f} s; {first}; then {second}")
    targets.check_at_most("First survey / second, time", first.total_s / second.total_s, 1.1)


def compare_with_command(targets, bag_paths, directory):
    """Check how the command scales, and that it agrees with the volumes of `check_latency`."""
    usages = []
    for bag_path, view_count in zip(bag_paths, (81, 810), strict=True):
        output_directory = directory / f"command_{view_count}"
        usages.append(measure_command("infer", bag_path, "-o", output_directory))
        offline_volume = Volume.load(output_directory / "volume.nc", ())
        live_volume = Volume.load(directory / f"live_{view_count}/volume.nc", ())
        live_occupancy = live_volume.resample_to_grid(offline_volume.grid).occupancy
        iou = compute_iou(offline_volume.occupancy > 0.5, live_occupancy > 0.5)
        targets.check_at_least(f"IoU of live and offline, {view_count} views", iou, 0.98)
    standard, long = usages
    print(f"Command: {standard}, {long}")
    targets.check_at_most("Command time ratio", long.duration_s / standard.duration_s, 12)
    targets.check_at_most("Command memory ratio", long.peak_gb / standard.peak_gb, 1.5)


def main(directory):
    """Run the benchmark, and return the exit code."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", nargs="?", type=Path, default=directory, help="keeps the flights")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to run")
    arguments = parser.parse_args()
    if "command" in arguments.parts and "latency" not in arguments.parts:
        parser.error("the part command needs the volumes of the part latency")
    bag_paths = write_standard_bag(arguments.cache), write_tenfold_bag(arguments.cache)
    flights = [read_flight(path) for path in bag_paths]
    targets = Targets()
    if "latency" in arguments.parts:
        check_latency(targets, flights, directory)
    if "burst" in arguments.parts:
        check_bursts(targets, flights, directory)
    if "first" in arguments.parts:
        check_first_survey(targets, flights[0], directory)
    if "command" in arguments.parts:
        compare_with_command(targets, bag_paths, directory)
    return targets.exit_code


if __name__ == "__main__":
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    rclpy.init()
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(main(Path(directory)))
