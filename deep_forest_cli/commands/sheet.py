"""Write contact sheets with the views and cross-sections of scenes, to review a dataset."""

import argparse
from pathlib import Path

from deep_forest_cli.options import parse_positive_int

DEFAULT_ROWS_PER_PAGE = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `deep-forest sheet`."""
    parser.add_argument("scenes", type=Path, nargs="+", help="scenes, or directories of scenes")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="a .png or .jpg file; further pages get the suffixes _2, _3 and so on",
    )
    parser.add_argument(
        "--rows",
        type=parse_positive_int,
        default=DEFAULT_ROWS_PER_PAGE,
        help="number of scenes per page (default: %(default)s)",
    )


def execute_command(arguments: argparse.Namespace) -> None:
    """Write the contact sheets, and print one path per line."""
    from deep_forest_core.dataset.scene import find_scenes
    from deep_forest_sim.dataset.contact_sheet import write_contact_sheets

    scene_directories = find_scenes(arguments.scenes)
    for page_path in write_contact_sheets(scene_directories, arguments.output, arguments.rows):
        print(page_path)
