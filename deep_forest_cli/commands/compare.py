"""Compare flights of one plot on a common grid, and report the vegetation gained and lost."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from deep_forest_cli.options import (
    VOLUME_FILE_NAME,
    add_model_option,
    add_output_directory_option,
    check_output_directory,
    is_volume_path,
    load_flight,
)
from deep_forest_core.errors import InputError, OptionError
from deep_forest_infer.sources.cli_options import add_read_options

if TYPE_CHECKING:
    from deep_forest_core.volume.dense import Volume


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `deep-forest compare`."""
    parser.add_argument(
        "inputs",
        type=Path,
        nargs="+",
        metavar="INPUT",
        help="two or more volumes, their directories, or flights, in chronological order",
    )
    add_output_directory_option(parser, default=Path("comparison"))
    parser.add_argument(
        "--no-align",
        dest="align",
        action="store_false",
        help="do not translate the volumes onto the first",
    )
    parser.add_argument(
        "--keep-noise",
        action="store_true",
        help="count every voxel that differs as gained or lost, even within the noise",
    )
    add_model_option(parser)
    add_read_options(parser)


def execute_command(arguments: argparse.Namespace) -> None:
    """Compare the inputs, write the comparison files, and print the shifts and the changes."""
    input_paths = arguments.inputs
    if len(input_paths) < 2:
        raise OptionError(f"compare needs two or more volumes or flights, got {len(input_paths)}")
    check_output_directory(arguments.output)
    for path in input_paths:
        if not path.exists():
            raise InputError(f"{path} is not a file or a directory")

    from deep_forest_infer.analysis.change_detection import VolumeTimeSeries, format_shift
    from deep_forest_infer.report.comparison import write_comparison

    volumes_by_name = {
        name: _load_or_infer_volume(path, arguments)
        for name, path in zip(derive_input_names(input_paths), input_paths, strict=True)
    }
    series = VolumeTimeSeries.from_volumes(
        volumes_by_name, align=arguments.align, filter_noise=not arguments.keep_noise
    )
    del volumes_by_name  # The series holds resampled copies.
    for name, shift in zip(series.names, series.shifts, strict=True):
        if shift.any():
            print(f"Shifted {name} by {format_shift(shift)}.")
    for warning in series.warnings:
        print(warning)
    print(series.format_compared_area())
    for change in series.changes:
        print(f"From {change.before_name} to {change.after_name}: {change.format_summary()}.")
    print(f"Wrote {', '.join(map(str, write_comparison(series, arguments.output)))}.")


def derive_input_names(paths: Sequence[Path]) -> list[str]:
    """Return each path without the common parent directory. Duplicates get their input number."""
    resolved_paths = [path.resolve() for path in paths]
    resolved_paths = [
        path.parent if path.name == VOLUME_FILE_NAME else path for path in resolved_paths
    ]
    common_parent = os.path.commonpath([path.parent for path in resolved_paths])
    # NetCDF cannot store the surrogates that represent invalid UTF-8 in a file name.
    names = [
        os.fsencode(path.relative_to(common_parent)).decode(errors="replace")
        for path in resolved_paths
    ]
    return [
        f"{name} ({number})" if names.count(name) > 1 else name
        for number, name in enumerate(names, 1)
    ]


def _load_or_infer_volume(path: Path, arguments: argparse.Namespace) -> "Volume":
    if is_volume_path(path):
        from deep_forest_core.volume.tiled import TiledVolume

        return TiledVolume.load(path).to_volume()

    from deep_forest_infer.mapping import infer

    return infer(load_flight(path, arguments, for_mapping=True), model=arguments.model)
