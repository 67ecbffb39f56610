"""Score models, baselines or a volume on simulated scenes, or check a flight without labels."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from deep_forest_cli.options import (
    add_bounds_option,
    add_refine_option,
    load_flight,
    parse_int_ranges,
)
from deep_forest_core.errors import InputError, OptionError
from deep_forest_infer.evaluation.options import EvaluationOptions
from deep_forest_infer.options import DEFAULT_MODEL
from deep_forest_infer.sources.cli_options import add_read_options, get_read_options

if TYPE_CHECKING:
    import numpy as np

_GROUND_TRUTH_OPTIONS = ("output", "volume", "colmap", "depth", "frustum", "all_slabs", "layers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    get_help = EvaluationOptions.get_description
    parser.add_argument(
        "scenes", type=Path, nargs="+", help="scenes, their parent directories, or one flight"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="also write all metrics and figures"
    )
    methods = parser.add_argument_group(f"methods (default: {DEFAULT_MODEL})")
    methods.add_argument(
        "--model", action="append", default=[], metavar="NAME|FILE", help=get_help("model")
    )
    methods.add_argument("--volume", type=Path, help=get_help("volume"))
    methods.add_argument("--colmap", action="store_true", help=get_help("colmap"))
    methods.add_argument(
        "--depth", action="append", default=[], metavar="NAME|DIR|true", help=get_help("depth")
    )
    grids = parser.add_argument_group("grids (default: 25 cm voxels)")
    exclusive_grids = grids.add_mutually_exclusive_group()
    exclusive_grids.add_argument("--frustum", action="store_true", help=get_help("frustum"))
    exclusive_grids.add_argument("--all-slabs", action="store_true", help=get_help("all_slabs"))
    exclusive_grids.add_argument(
        "--layers", type=parse_int_ranges, default=[], help=get_help("layers")
    )
    parser.add_argument(
        "--no-truth", action="store_true", help="compare the two halves of one flight"
    )
    add_bounds_option(parser)
    add_refine_option(parser)
    add_read_options(parser)


def execute_command(arguments: argparse.Namespace) -> None:
    """Print the score tables, or the result of the split-half check."""
    if arguments.no_truth:
        scene_values = {name: getattr(arguments, name) for name in _GROUND_TRUTH_OPTIONS}
        _reject_options(scene_values, "is not for --no-truth")
        _print_split_half_result(arguments)
    else:
        flight_values = get_read_options(arguments) | {
            "bounds": arguments.bounds,
            "refine": arguments.refine is not None,
        }
        _reject_options(flight_values, "is only for --no-truth")
        _print_scene_scores(arguments)


def _reject_options(option_values: dict[str, object], reason: str) -> None:
    for name, value in option_values.items():
        if value:
            raise OptionError(f"--{name.replace('_', '-')} {reason}")


def _print_split_half_result(arguments: argparse.Namespace) -> None:
    if len(arguments.scenes) > 1 or len(arguments.model) > 1:
        raise OptionError("--no-truth takes one flight and at most one --model")
    flight = load_flight(arguments.scenes[0], arguments, for_mapping=True)

    from deep_forest_infer.evaluation.split_half import check_split_half_consistency
    from deep_forest_infer.model.registry import load_model

    result = check_split_half_consistency(
        flight,
        load_model(*arguments.model),
        bounds=arguments.bounds,
        refine=arguments.refine is not False,
    )
    print(result.format_summary())


def _print_scene_scores(arguments: argparse.Namespace) -> None:
    from deep_forest_core.dataset.scene import find_scenes

    try:
        scene_directories = find_scenes(arguments.scenes)
    except InputError as error:
        raise InputError(f"{error}. For a real flight, add --no-truth") from error

    from deep_forest_infer.evaluation.workflow import evaluate_scenes

    options = EvaluationOptions.model_validate(
        {name: getattr(arguments, name) for name in EvaluationOptions.model_fields}
    )
    summary = evaluate_scenes(
        scene_directories,
        options,
        render_true_depths=_render_true_depths,
        output_directory=arguments.output,
    )
    print(summary)


def _render_true_depths(scene_directory: Path) -> "list[np.ndarray]":
    # Imported here because only `--depth true` needs the simulator.
    from deep_forest_cli.simulator_adapter import SimulatorAdapter

    return SimulatorAdapter().render_true_depths(scene_directory)
