"""Generate forests, render flights over them, and write the scenes with their labels."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import Any

from deep_forest_cli.options import (
    add_output_directory_option,
    add_worker_options,
    parse_int_ranges,
)
from deep_forest_core.errors import OptionError, require_extra
from deep_forest_sim.config.enums import Renderer, SlabSource

# The options that override the preset's keys of the same names.
OVERRIDE_NAMES = ("trees", "renderer", "slabs_from", "nir", "reflectance")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `deep-forest generate`."""
    add_output_directory_option(parser)
    parser.add_argument(
        "--seeds", type=parse_int_ranges, required=True, help="one scene each, such as 1-20,301"
    )
    parser.add_argument(
        "--preset",
        default="thesis",
        metavar="NAME|FILE.yaml",
        help="thesis, varied, mapping, suburb or a preset file (default: %(default)s)",
    )
    parser.add_argument(
        "--trees",
        type=int,
        metavar="N",
        help="number of trees on 70 × 70 m (default: set by the preset and the seed)",
    )
    parser.add_argument(
        "--renderer",
        choices=[renderer.value for renderer in Renderer],
        default=Renderer.EMBEDDED.value,
        help="renderer of the views (default: %(default)s)",
    )
    parser.add_argument(
        "--slabs-from",
        choices=[source.value for source in SlabSource],
        help="source of the slab labels with --renderer gazebo (default: Gazebo's clip planes)",
    )
    parser.add_argument("--nir", action="store_true", help="also render the near-infrared band")
    parser.add_argument(
        "--reflectance", action="store_true", help="also store the reflectance of each slab"
    )
    plan_group = parser.add_argument_group("to fly the missions of `plan` over a woodland")
    plan_group.add_argument(
        "--plan", type=Path, nargs="+", metavar="FILE", help="the plan's .plan, .kmz or .csv files"
    )
    plan_group.add_argument("--camera", metavar="NAME|FILE", help="the plan's camera")
    plan_group.add_argument(
        "--terrain", type=Path, metavar="GEOTIFF", help="the plan's terrain model, if it has one"
    )
    add_worker_options(
        parser,
        verb="generate",
        jobs_help="number of scenes to generate in parallel (default: limited by cores and memory)",
    )


def execute_command(arguments: argparse.Namespace) -> None:
    """Generate the scenes, and print one scene directory per line."""
    from deep_forest_core.progress import track_progress
    from deep_forest_sim.config.presets import Preset
    from deep_forest_sim.dataset.writer import generate_dataset

    overrides = {
        name: value for name in OVERRIDE_NAMES if (value := getattr(arguments, name)) is not None
    }
    overrides |= _read_plan_overrides(arguments)
    preset = Preset.load(arguments.preset)
    seeds = track_progress(arguments.seeds, "Sampling scenes")
    scene_directories = generate_dataset(
        [preset.sample_config(seed, **overrides) for seed in seeds],
        arguments.output,
        job_count=arguments.jobs,
        scheduler_address=arguments.scheduler,
    )
    for scene_directory in scene_directories:
        print(scene_directory)
    sheet_command = shlex.join(["deep-forest", "sheet", str(arguments.output), "-o", "sheet.png"])
    print(f"To review the scenes, run: {sheet_command}", file=sys.stderr)


def _read_plan_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the scene keys that fly `--plan`, or none without that option."""
    if not arguments.plan:
        if arguments.camera or arguments.terrain:
            raise OptionError("--camera and --terrain require --plan")
        return {}
    if not arguments.camera:
        raise OptionError("--plan requires --camera, because a mission does not store the lens")
    with require_extra("geo"):
        from deep_forest_infer.planning.cameras import load_camera
        from deep_forest_infer.planning.formats.registry import read_mission
        from deep_forest_infer.planning.simulation import create_survey_values

    missions = [read_mission(path) for path in arguments.plan]
    survey = create_survey_values(missions, load_camera(arguments.camera), arguments.terrain)
    # The plantation has a fixed size, whereas a woodland extends under any flight.
    return {"survey": survey, "woodland": {}}
