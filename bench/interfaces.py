"""Times every command, function and node chain on three flight sizes.

The optional argument is a directory that caches the flights. Exits with status 1 if a target is
missed.
"""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from flights import write_tenfold_bag
from measures import Targets, measure_best_time, measure_command
from tabulate import tabulate

from deep_forest_infer import focal_stack, infer_tiles, read_flight, with_nir
from deep_forest_infer.report.plot import write_report
from deep_forest_sim.config.scene import SceneConfig
from deep_forest_sim.dataset.writer import generate_dataset

EXPORT_SUFFIXES = "tif", "laz", "ply", "vti", "bt", "vox", "csv"
NODE_CHAINS = ["onboard"], ["light_field", "occupancy"]


def list_commands(source, output_directory):
    """Return the arguments of each timed command, by label."""
    volume_path = output_directory / "volume.nc"
    stack_path = output_directory / "stack.nc"
    return {
        "inspect": ("inspect", source),
        "refocus, 3 planes": ("refocus", source, "-o", stack_path, "--heights", 0, 10, 3),
        "infer": ("infer", source, "-o", output_directory),
        "export to .mcap": ("export", source, output_directory / "export.mcap"),
        **{
            f"export to .{suffix}": ("export", volume_path, output_directory / f"export.{suffix}")
            for suffix in EXPORT_SUFFIXES
        },
        "compare": ("compare", volume_path, volume_path, "-o", output_directory),
    }


def list_functions(source, output_directory):
    """Return each timed Python call, by label."""
    flight = read_flight(source)
    volume_path = output_directory / "volume.nc"
    report_path = output_directory / "report.html"
    scene_directory = source if source.is_dir() else None
    return {
        "read_flight": lambda: read_flight(source),
        "focal_stack, 550 planes": lambda: focal_stack(flight),
        "with_nir": lambda: with_nir(flight),
        "infer_tiles(...).save": lambda: infer_tiles(flight).save(volume_path),
        "write_report": lambda: write_report(volume_path, report_path, flight, scene_directory),
    }


def replay_flight(source, output_directory, node_names):
    """Run the nodes from start to exit, as `replay.launch.py` does."""

    def start_node(name, **parameters):
        command = [sys.executable, "-m", f"deep_forest_infer.nodes.{name}", "--ros-args"]
        command += ["-r", f"__ns:=/bench_{os.getpid()}", "--log-level", "error"]
        for key, value in parameters.items():
            command += ["-p", f"{key}:={value}"]
        return subprocess.Popen(command)

    processes = [
        start_node(
            name, output=output_directory, journal=output_directory, exit_when_done=True, spacing=0
        )
        for name in node_names
    ]
    processes.append(start_node("flight_player", bag=source, required_subscribers=node_names[0]))
    assert not any(process.wait(600) for process in processes)


def main(temporary_directory, cache_directory):
    """Run the benchmark, and return the exit code."""
    scene_configs = [
        SceneConfig(seed=305, survey={"grid": 5, "resolution": 256}),
        SceneConfig(seed=304, trees=200),
    ]
    small, standard = generate_dataset(scene_configs, cache_directory)
    durations_s = defaultdict(list)
    for source in (small, standard, write_tenfold_bag(cache_directory)):
        output_directory = temporary_directory / f"{source.stem}_output"
        output_directory.mkdir()
        for label, arguments in list_commands(source, output_directory).items():
            durations_s[f"deep-forest {label}"].append(measure_command(*arguments).duration_s)
        repeat_count = 2 if source.is_dir() else 1
        for label, function in list_functions(source, output_directory).items():
            durations_s[label].append(measure_best_time(function, repeat_count=repeat_count))
        for node_names in NODE_CHAINS if find_spec("rclpy") else ():
            duration_s = measure_best_time(replay_flight, source, output_directory, node_names)
            durations_s[f"{' and '.join(node_names)}, from flight_player"].append(duration_s)
    headers = ["Seconds", "25 views of 256 px", "81 of 512 px", "810 of 512 px"]
    rows = [[label, *values] for label, values in durations_s.items()]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".1f"))

    help_s = min(measure_command("--help").duration_s for _ in range(3))
    inspect_s = min(measure_command("inspect", standard).duration_s for _ in range(3))
    report_path = temporary_directory / f"{standard.stem}_output/report.html"
    targets = Targets()
    targets.check_at_most("--help, s", help_s, 0.3)
    targets.check_at_most("inspect on the standard scene, s", inspect_s, 2)
    targets.check_at_most("Report of the standard scene, s", durations_s["write_report"][1], 2)
    targets.check_at_most("Report size, MB", report_path.stat().st_size / 1e6, 15)
    return targets.exit_code


if __name__ == "__main__":
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(main(Path(directory), Path(sys.argv[1] if sys.argv[1:] else directory)))
