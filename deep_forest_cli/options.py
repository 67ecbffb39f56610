"""Arguments that several subcommands share, and the functions that interpret them."""

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deep_forest_core.dataset.splits import VALIDATION_SEEDS, parse_seeds
from deep_forest_core.errors import InputError, OptionError
from deep_forest_core.io.atomic import check_output_path, protect_inputs
from deep_forest_infer.options import FitQuality, MappingOptions
from deep_forest_infer.sources.cli_options import add_read_options, get_read_options
from deep_forest_infer.sources.options import ReadOptions

if TYPE_CHECKING:
    from deep_forest_core.flight import Flight
    from deep_forest_infer.sources.base import ReadResult

BOUNDS_METAVAR = ("X0", "Y0", "Z0", "X1", "Y1", "Z1")
VOLUME_FILE_NAME = "volume.nc"
REPORT_FILE_NAME = "report.html"


def add_flight_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the positional `input` and the reading options."""
    parser.add_argument("input", type=Path, help="a bag, or a directory of photos or posed images")
    add_read_options(parser)


def read_flight_input(
    path: Path, arguments: argparse.Namespace, *, for_mapping: bool = False
) -> "ReadResult":
    """Read a flight with the reading options in `arguments`.

    Args:
        path: A bag or a directory.
        arguments: Parsed arguments that include those of `add_read_options`.
        for_mapping: Whether to downscale the images to the largest size that matching uses.

    Raises:
        OptionError: A reading option is invalid.
        InputError: `path` cannot be read as a flight.
    """
    from deep_forest_infer.loader import read_input
    from deep_forest_infer.reconstruction.pyramid import MAX_IMAGE_SIZE_PX

    max_image_size = MAX_IMAGE_SIZE_PX if for_mapping else None
    options = ReadOptions(max_image_size=max_image_size, **get_read_options(arguments))
    return read_input(path, options)


def load_flight(
    path: Path, arguments: argparse.Namespace, *, for_mapping: bool = False
) -> "Flight":
    """Read a flight as `read_flight_input` does, and log the reader's warnings."""
    from deep_forest_infer.loader import log_read_result

    return log_read_result(read_flight_input(path, arguments, for_mapping=for_mapping))


def is_volume_path(path: Path) -> bool:
    """Return whether `path` names a NetCDF file, or a directory that contains a volume."""
    return path.suffix.lower() == ".nc" or (path / VOLUME_FILE_NAME).is_file()


def find_volume_file(path: Path) -> Path:
    """Return the volume file that `path` names or contains, or raise InputError."""
    if not is_volume_path(path):
        raise InputError(f"{path} is not a volume file, or a directory with a volume")
    return path / VOLUME_FILE_NAME if path.is_dir() else path


def add_output_directory_option(
    parser: argparse.ArgumentParser, *, default: Path | None = None
) -> None:
    """Add `-o/--output`, which is required unless it has a `default`."""
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        default=default,
        required=default is None,
        help="output directory" + (" (default: %(default)s)" if default else ""),
    )


def check_output_directory(path: Path) -> None:
    """Raise OptionError if `path` exists and is not a directory."""
    if path.exists() and not path.is_dir():
        raise OptionError(f"--output must be a directory, but {path} is a file")


def check_output_files(file_types: Mapping[Path, str | None], inputs: Iterable[Path] = ()) -> None:
    """Refuse outputs before the long stages of a command, as their writes would afterwards.

    Args:
        file_types: The type of each output as `detect_file_type` names it, or None if unknown.
        inputs: The files and directories that the command reads.

    Raises:
        OutputError: An output would replace an input, or a file of another type.
    """
    with protect_inputs(inputs):
        for path, file_type in file_types.items():
            check_output_path(path, file_type)


def add_model_option(parser: argparse.ArgumentParser) -> None:
    """Add `--model`."""
    _add_mapping_option(parser, "model", metavar="NAME|FILE")


def add_quality_option(parser: argparse.ArgumentParser) -> None:
    """Add `--quality`."""
    _add_mapping_option(parser, "quality", choices=[quality.value for quality in FitQuality])


def add_voxel_option(parser: argparse.ArgumentParser) -> None:
    """Add `--voxel`."""
    _add_mapping_option(parser, "voxel", type=float, metavar="METRES")


def add_bounds_option(parser: argparse.ArgumentParser) -> None:
    """Add `--bounds`, whose value is six floats or None."""
    _add_mapping_option(parser, "bounds", type=float, nargs=6, metavar=BOUNDS_METAVAR)


def add_area_options(parser: argparse.ArgumentParser) -> None:
    """Add `--area` and `--exclude`."""
    _add_mapping_option(parser, "area", type=Path, metavar="FILE")
    _add_mapping_option(parser, "exclude", type=Path, metavar="FILE")


def add_terrain_option(parser: argparse.ArgumentParser) -> None:
    """Add `--terrain` and `--terrain-offset`."""
    _add_mapping_option(parser, "terrain", type=Path, metavar="GEOTIFF")
    _add_mapping_option(parser, "terrain_offset", type=float, metavar="METRES")


def add_refine_option(parser: argparse.ArgumentParser, *, default_description: str = "yes") -> None:
    """Add `--refine` and `--no-refine`. The value is None if neither is passed."""
    parser.add_argument(
        "--refine",
        action=argparse.BooleanOptionalAction,
        help=f"{_format_mapping_help('refine')} (default: {default_description})",
    )


def add_nir_options(parser: argparse.ArgumentParser) -> None:
    """Add `--nir-model` and `--nir-sample`."""
    group = parser.add_argument_group("for a flight without measured NIR")
    _add_mapping_option(group, "nir_model", metavar="NAME|FILE")
    _add_mapping_option(group, "nir_sample", type=Path, metavar="IMAGE")


def add_worker_options(parser: argparse.ArgumentParser, *, verb: str, jobs_help: str) -> None:
    """Add `--jobs` and `--scheduler`, which exclude each other."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--jobs",
        type=parse_positive_int,
        metavar="N",
        help=jobs_help,
    )
    group.add_argument(
        "--scheduler", metavar="ADDRESS", help=f"{verb} on the Dask cluster with this scheduler"
    )


def add_training_scene_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the positional `scenes`, `--output`, `--seeds` and `--validate`."""
    parser.add_argument(
        "scenes",
        type=Path,
        nargs="*",
        help="scenes, directories of scenes or, for NIR, directories of TIFF images",
    )
    add_output_directory_option(parser)
    parser.add_argument(
        "--seeds",
        type=parse_int_ranges,
        default=[],
        help="also generate the scenes with these seeds, in DIR",
    )
    parser.add_argument(
        "--validate",
        type=Path,
        nargs="*",
        metavar="SCENE",
        help="score these scenes during training; without a value, generate and score the "
        f"thesis's scenes {', '.join(map(str, VALIDATION_SEEDS))}",
    )


def parse_int_ranges(text: str) -> list[int]:
    """Parse comma-separated integers and ranges, such as "1-20,301", as an argparse type."""
    try:
        return parse_seeds(text)
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_positive_int(text: str) -> int:
    """Parse an integer of at least 1, as an argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer >= 1, got {text!r}")
    return int(text)


def _add_mapping_option(
    parser: argparse._ActionsContainer, field_name: str, **argument_options: Any
) -> None:
    """Add the option for a field of MappingOptions, with the field's default and description."""
    default = MappingOptions.get_default(field_name)
    default_help = "" if default is None else " (default: %(default)s)"
    parser.add_argument(
        f"--{field_name.replace('_', '-')}",
        default=default,
        help=_format_mapping_help(field_name) + default_help,
        **argument_options,
    )


def _format_mapping_help(field_name: str) -> str:
    """Convert a field's description to argparse's style, and escape its percent signs."""
    description = MappingOptions.get_description(field_name).removesuffix(".")
    return (description[0].lower() + description[1:]).replace("%", "%%")
