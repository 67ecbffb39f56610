"""Simulate a flight over a stand that no model was trained on, map it, and score the volume."""

import argparse
import random
from pathlib import Path

from deep_forest_cli.options import REPORT_FILE_NAME, VOLUME_FILE_NAME, add_output_directory_option
from deep_forest_core.io.atomic import write_output_set

MIN_RANDOM_SEED = 1_000_000  # Far above the seeds that the shipped models were trained on.
DEFAULT_TREE_COUNT = 175


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `deep-forest demo`."""
    add_output_directory_option(parser, default=Path("demo"))
    parser.add_argument("--seed", type=int, help="seed of the stand (default: random)")
    parser.add_argument(
        "--trees",
        type=int,
        default=DEFAULT_TREE_COUNT,
        metavar="N",
        help="number of trees (default: %(default)s)",
    )


def execute_command(arguments: argparse.Namespace) -> None:
    """Generate a scene, and write its volume, a comparison figure and a report."""
    seed = arguments.seed
    if seed is None:
        seed = random.randrange(MIN_RANDOM_SEED, 2 * MIN_RANDOM_SEED)
    # Each step is announced before its imports, which take several seconds.
    print(f"[1/3] Generating and rendering stand {seed}, with {arguments.trees} trees", flush=True)

    from deep_forest_sim.config.scene import SceneConfig
    from deep_forest_sim.dataset.writer import generate_dataset

    scene_config = SceneConfig.from_dict({"seed": seed, "trees": arguments.trees})
    [scene_directory] = generate_dataset([scene_config], arguments.output)
    print("[2/3] Matching the views and inferring the volume", flush=True)

    from deep_forest_infer.evaluation.figures import save_comparison_figure
    from deep_forest_infer.evaluation.ground_truth import GroundTruth
    from deep_forest_infer.evaluation.tables import format_score_table
    from deep_forest_infer.loader import read_flight
    from deep_forest_infer.mapping import infer
    from deep_forest_infer.model.registry import load_model
    from deep_forest_infer.report.plot import write_report

    flight = read_flight(scene_directory, scale=1)
    model = load_model()
    volume = infer(flight, model=model)
    volume.attributes["input"] = scene_directory.name
    print("[3/3] Scoring the volume against the ground truth", flush=True)

    truth = GroundTruth.from_scene(scene_directory)
    scores = {
        model.name: truth.score_prediction(volume),
        **truth.score_trivial_baselines(model.card["height_profile"]),
    }
    print(format_score_table({scene_directory.name: scores}))
    names = (VOLUME_FILE_NAME, REPORT_FILE_NAME, "truth_and_prediction.png")
    volume_path, report_path, figure_path = paths = [arguments.output / name for name in names]
    with write_output_set(paths) as (new_volume_path, new_report_path, new_figure_path):
        volume.save(new_volume_path)
        structure = write_report(new_volume_path, new_report_path, flight, scene_directory)
        save_comparison_figure(flight, volume, truth, scene_directory.name, new_figure_path)
    print(structure.format_summary(volume.attributes))
    print(f"Wrote {scene_directory}, {volume_path} and {figure_path}.")
    print(f"Open {report_path.absolute().as_uri()} to view the report.")
