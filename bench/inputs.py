"""Measures pose refinement against exact poses, and the memory growth with a bag's length."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from flights import add_gps_errors
from measures import Targets, measure_best_time, measure_in_new_process, time_call

from deep_forest_core.camera import Camera
from deep_forest_core.flight import Flight
from deep_forest_infer import infer, read_flight
from deep_forest_infer.evaluation.ground_truth import GroundTruth
from deep_forest_infer.readiness import prepare_flight
from deep_forest_infer.sources.bag.writer import write_bag
from deep_forest_sim.config.scene import SceneConfig
from deep_forest_sim.dataset.writer import generate_dataset

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support.flights import align_flight

MAX_IOU_LOSS = 0.05
MAX_REFINEMENT_TO_MAPPING_RATIO = 10
MAX_MEMORY_GROWTH = 1.5


def check_refinement(targets, scene_directory):
    """Add GPS-grade pose errors to a scene, and check the IoU and the time of refining them."""
    flight = read_flight(scene_directory, scale=1)
    truth = GroundTruth.from_scene(scene_directory)
    noisy = add_gps_errors(flight, seed=int(scene_directory.name[-4:]))
    refinement_s, refined = time_call(prepare_flight, noisy)
    bounds = truth.bounds.to_tuple()
    mapping_s, exact_volume = time_call(infer, flight, bounds=bounds)
    exact_iou = truth.score_prediction(exact_volume).iou
    aligned_iou = truth.score_prediction(infer(align_flight(refined, flight), bounds=bounds)).iou
    unaligned_iou = truth.score_prediction(infer(refined, bounds=bounds)).iou
    print(
        f"{scene_directory.name}: IoU {exact_iou:.3f} exact, {aligned_iou:.3f} refined and "
        f"aligned, {unaligned_iou:.3f} not aligned; refinement takes {refinement_s:.0f} s"
    )
    targets.check_at_most("IoU loss", exact_iou - aligned_iou, MAX_IOU_LOSS)
    targets.check_at_most(
        "Refinement time / mapping time", refinement_s / mapping_s, MAX_REFINEMENT_TO_MAPPING_RATIO
    )


def write_video_bag(first_view, frame_count, path):
    """Write distinct full HD frames of 6 MB, at 30 Hz and 5 m/s."""
    strip = np.random.default_rng(0).integers(0, 256, (1080 + frame_count, 1920, 3), np.uint8)
    camera = Camera.from_fov(1920, 1080, 70)
    views = [
        replace(
            first_view,
            image=strip[index : index + 1080],
            camera=camera,
            pose=first_view.pose + index / 6 * np.eye(4, k=3),
            stamp=1 + index / 30,
        )
        for index in range(frame_count)
    ]
    write_bag(Flight(views), path)


def check_bag_memory(targets, scene_directory, path):
    """Check that reading a four times longer bag takes little more memory."""
    first_view = read_flight(scene_directory, scale=1).views[0]
    peaks_gb = []
    for frame_count in (400, 1700):
        write_video_bag(first_view, frame_count, path)
        duration_s, peak_gb = measure_in_new_process(measure_best_time, read_flight, path)
        print(f"Bag of {path.stat().st_size / 1e9:.1f} GB: {duration_s:.0f} s, {peak_gb:.2f} GB")
        peaks_gb.append(peak_gb)
    targets.check_at_most("Memory growth", peaks_gb[1] / peaks_gb[0], MAX_MEMORY_GROWTH)


def main():
    """Run the benchmark, and return the exit code."""
    parser = argparse.ArgumentParser()
    parser.add_argument("scenes", nargs="*", type=Path, help="default: generate scene 303")
    scene_directories = parser.parse_args().scenes
    targets = Targets()
    with tempfile.TemporaryDirectory() as directory:
        if not scene_directories:
            scene_directories = generate_dataset([SceneConfig(seed=303)], Path(directory))
        for scene_directory in scene_directories:
            check_refinement(targets, scene_directory)
        check_bag_memory(targets, scene_directories[0], Path(directory, "video.mcap"))
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
