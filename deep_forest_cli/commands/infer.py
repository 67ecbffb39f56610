"""Map a flight to an occupancy volume, and write a report on it."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deep_forest_cli.options import (
    REPORT_FILE_NAME,
    VOLUME_FILE_NAME,
    add_area_options,
    add_bounds_option,
    add_flight_arguments,
    add_model_option,
    add_nir_options,
    add_output_directory_option,
    add_quality_option,
    add_refine_option,
    add_terrain_option,
    add_voxel_option,
    add_worker_options,
    check_output_directory,
    check_output_files,
    load_flight,
)
from deep_forest_core.errors import DeepForestError, OutputError, WorkerError
from deep_forest_core.io.atomic import write_output_set
from deep_forest_core.io.file_types import PAGE_TYPE, detect_file_type
from deep_forest_infer.options import MappingOptions, WorkerOptions
from deep_forest_infer.sources.cli_options import get_read_options

if TYPE_CHECKING:
    from deep_forest_core.io.checkpoints import CheckpointStore
    from deep_forest_infer.tasks.runner import TaskRunner

CHECKPOINT_DIRECTORY_NAME = ".deep-forest-checkpoints"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `deep-forest infer`."""
    add_flight_arguments(parser)
    add_output_directory_option(parser)
    add_model_option(parser)
    add_quality_option(parser)
    add_voxel_option(parser)
    add_bounds_option(parser)
    add_area_options(parser)
    add_terrain_option(parser)
    add_refine_option(parser)
    add_worker_options(
        parser,
        verb="map",
        jobs_help="number of processes that share this machine's cores (default: 1)",
    )
    parser.add_argument(
        "--no-report", dest="report", action="store_false", help="do not write report.html"
    )
    add_nir_options(parser)


def execute_command(arguments: argparse.Namespace) -> None:
    """Write volume.nc and report.html, and print the forest structure summary."""
    # Options are validated before the flight is read, which can take minutes.
    options = _create_mapping_options(arguments)
    output_paths = _select_output_paths(arguments)
    worker_options = WorkerOptions(jobs=arguments.jobs, scheduler=arguments.scheduler)

    from deep_forest_infer.tasks.runner import TaskRunner

    with _keep_checkpoints(arguments.output / CHECKPOINT_DIRECTORY_NAME) as checkpoints:
        runner = TaskRunner(worker_options, checkpoints)
        with runner.keep_workers():
            _map_flight(arguments, options, runner, output_paths)


@contextmanager
def _keep_checkpoints(directory: Path) -> Iterator["CheckpointStore"]:
    """Yield a store that outlives the block only if the same command could finish the work."""
    from deep_forest_core.io.checkpoints import CheckpointStore

    checkpoints = CheckpointStore(directory)
    try:
        yield checkpoints
    except WorkerError as error:
        if directory.exists():
            raise WorkerError(f"{error}. Run the command again to resume") from error
        raise
    except DeepForestError as error:
        if not isinstance(error, OutputError):
            checkpoints.remove_saved()
        raise
    checkpoints.remove_all()


def _map_flight(
    arguments: argparse.Namespace,
    options: MappingOptions,
    runner: "TaskRunner",
    output_paths: list[Path],
) -> None:
    flight = load_flight(arguments.input, arguments, for_mapping=True)

    from deep_forest_core.volume.tiled import TiledVolume
    from deep_forest_infer.analysis.structure import ForestStructure
    from deep_forest_infer.pipeline import MappingPipeline
    from deep_forest_infer.report.plot import write_report

    pipeline = MappingPipeline(options, runner=runner)
    pipeline.add_views(flight)
    volume = pipeline.build_volume()
    volume.attributes.update(_get_input_attributes(arguments))
    with write_output_set(output_paths) as temporary_paths:
        volume_summary = volume.save(temporary_paths[0])
        if arguments.report:
            volume_path, report_path = temporary_paths
            scene_directory = _find_scene_directory(arguments)
            structure = write_report(volume_path, report_path, volume.flight, scene_directory)
        else:
            saved_tiles = TiledVolume.load(temporary_paths[0]).tiles
            structure = ForestStructure.from_tiles(volume.grid, saved_tiles)
    view_count = len(volume.flight or flight)
    print(f"Wrote {output_paths[0]} from {view_count} views: {volume_summary}.")
    print(structure.format_summary(volume.attributes))
    if arguments.report:
        print(f"Open {output_paths[1]} to view the report.")


def _select_output_paths(arguments: argparse.Namespace) -> list[Path]:
    """Return the checked paths of the volume, and of a report to write or to delete as stale."""
    from deep_forest_core.io.volume_file import VOLUME_FORMAT

    check_output_directory(arguments.output)
    file_types = {arguments.output / VOLUME_FILE_NAME: VOLUME_FORMAT}
    report_path = arguments.output / REPORT_FILE_NAME
    if arguments.report or (report_path.is_file() and detect_file_type(report_path) == PAGE_TYPE):
        file_types[report_path] = PAGE_TYPE
    check_output_files(file_types, [arguments.input])
    return list(file_types)


def _create_mapping_options(arguments: argparse.Namespace) -> MappingOptions:
    from deep_forest_core.grid import MetricGrid
    from deep_forest_core.io.polygons import check_polygon_path

    values = {name: getattr(arguments, name) for name in MappingOptions.model_fields}
    options = MappingOptions(**{name: value for name, value in values.items() if value is not None})
    if options.bounds:
        MetricGrid.from_bounds(options.bounds, options.voxel)  # Checks the grid's size limit.
    for path in filter(None, [options.area, options.exclude]):
        check_polygon_path(path)
    return options


def _get_input_attributes(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the reading options and the input's name, as types that NetCDF can store."""
    attributes = {
        name: value if isinstance(value, float | list) else str(value)
        for name, value in get_read_options(arguments).items()
    }
    return attributes | {"input": arguments.input.resolve().name}


def _find_scene_directory(arguments: argparse.Namespace) -> Path | None:
    """Return the input if it is a simulated scene whose labels are in the volume's frame."""
    is_scene = all((arguments.input / name).is_file() for name in ("scene.yaml", "labels.nc"))
    is_rescaled = arguments.altitude or arguments.scale not in (None, 1)
    return arguments.input if is_scene and not is_rescaled else None
