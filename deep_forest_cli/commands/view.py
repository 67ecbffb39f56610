"""Show a volume in an Open3D window."""

import argparse
from pathlib import Path

DEFAULT_THRESHOLD = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `deep-forest view`."""
    parser.add_argument(
        "volume", type=Path, help="a volume.nc, its directory, or a scene's labels.nc"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        default=DEFAULT_THRESHOLD,
        help="show voxels with an occupancy above this (default: %(default)s)",
    )


def execute_command(arguments: argparse.Namespace) -> None:
    """Print how much was observed, and show the volume until the window is closed."""
    from deep_forest_core.volume.tiled import TiledVolume
    from deep_forest_infer.export.source import ExportSource
    from deep_forest_infer.export.viewer import build_point_cloud, show_point_cloud

    source = ExportSource(TiledVolume.load(arguments.volume))
    point_cloud = build_point_cloud(source, arguments.threshold)
    print(f"Unknown columns are grey: {source.structure.observation.format_summary()}.", flush=True)
    show_point_cloud(point_cloud)
