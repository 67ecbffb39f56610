"""Maps one flight in this process, and on a Dask cluster on loopback with one and two workers.

The serial share is the CPU time of the client and the scheduler, as a fraction of that of all
processes. Exits with status 1 if a target is missed.
"""

import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from measures import Targets, time_call
from photo_survey import count_differing_values, create_flight

from deep_forest_core.camera import Camera
from deep_forest_core.volume.tiled import TiledVolume
from deep_forest_infer import infer, infer_tiles

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support.cluster import open_local_cluster

VIEW_COUNT = 96
WARM_UP_VIEW_COUNT = 6
CAMERA = Camera.from_fov(768, 512, 55)
SPACING_M = (12.0, 8.0)
ALTITUDE_M = 60.0
MIN_SPEEDUP = 1.7
KILL_TIME_FRACTION = 0.4
DERIVED_AREA_HA = 1000
DERIVED_WORKER_COUNTS = (2, 16, 64)


def warm_up():
    """Load the model and the kernels in this process."""
    infer(
        create_flight(WARM_UP_VIEW_COUNT, CAMERA, SPACING_M, ALTITUDE_M), bounds=(0, 0, 0, 8, 8, 20)
    )


def scale_cluster(client, worker_count):
    """Wait for `worker_count` warm workers."""
    warm_addresses = set(client.nthreads())
    client.cluster.scale(worker_count)
    client.wait_for_workers(worker_count)
    for address in client.nthreads().keys() - warm_addresses:
        client.submit(warm_up, workers=[address], pure=False).result()


def measure_cpu_times_s(client):
    """Return the CPU time of this process, which runs the scheduler too, and of all workers."""
    return np.array([time.process_time(), sum(client.run(time.process_time).values())])


def measure_known_area_ha(path):
    """Return the area of the columns that have a canopy height."""
    volume = TiledVolume.load(path)
    column_count = sum(np.isfinite(tile.canopy_height).sum() for tile in volume.tiles)
    return column_count * volume.grid.voxel**2 / 1e4


def main():
    """Run the benchmark, and return the exit code."""
    flight = create_flight(VIEW_COUNT, CAMERA, SPACING_M, ALTITUDE_M)
    with tempfile.TemporaryDirectory() as directory:

        def time_mapping(name, **options):
            path = Path(directory, name)
            duration_s, _ = time_call(lambda: infer_tiles(flight, **options).save(path))
            print(f"{name}: {duration_s:.1f} s", flush=True)
            return duration_s

        warm_up()
        time_mapping("One process")
        with open_local_cluster(0, memory_limit="6GB") as client:
            scheduler = client.cluster.scheduler_address
            scale_cluster(client, 1)
            start_times_s = measure_cpu_times_s(client)
            one_worker_s = time_mapping("One worker", scheduler=scheduler)
            serial_s, parallel_s = measure_cpu_times_s(client) - start_times_s
            scale_cluster(client, 2)
            two_workers_s = time_mapping("Two workers", scheduler=scheduler)
            pid = min(client.run(os.getpid).values())
            kill_time_s = KILL_TIME_FRACTION * two_workers_s
            timer = threading.Timer(kill_time_s, os.kill, (pid, signal.SIGKILL))
            timer.start()
            killed_s = time_mapping("Two workers, one killed", scheduler=scheduler)
            timer.join()
        expected_path = Path(directory, "One process")
        difference_counts = {
            path.name: count_differing_values(path, expected_path)
            for path in sorted(Path(directory).glob("*worker*"))
        }
        area_ha = measure_known_area_ha(expected_path)

    print(f"{VIEW_COUNT} views map {area_ha:.2f} ha")
    print(f"CPU time: {serial_s:.1f} s serial, {parallel_s:.1f} s parallel")
    print(f"Serial share: {serial_s / (serial_s + parallel_s):.1%}")
    # The flown area excludes the border, so the cost of a larger survey is overestimated.
    flown_area_ha = VIEW_COUNT * np.prod(SPACING_M) / 1e4
    serial_h, parallel_h = np.array([serial_s, parallel_s]) * DERIVED_AREA_HA / flown_area_ha / 3600
    print(
        f"Derived for {DERIVED_AREA_HA:,} ha of such views: {serial_h + parallel_h:.1f} core-hours"
    )
    for worker_count in DERIVED_WORKER_COUNTS:
        print(f"  With {worker_count} workers: {serial_h + parallel_h / worker_count:.1f} h")
    targets = Targets()
    for name, count in difference_counts.items():
        targets.check_at_most(f"{name}, values unlike one process's", count, 0)
    targets.check_at_most("Time of the kill, as a fraction of its run", kill_time_s / killed_s, 0.9)
    targets.check_at_least("Speed-up of two workers", one_worker_s / two_workers_s, MIN_SPEEDUP)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
