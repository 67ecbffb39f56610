"""The COLMAP baseline: SIFT features, matched in every pair of views and triangulated."""

import signal
import tempfile
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from deep_forest_core.errors import require_extra
from deep_forest_core.flight import Flight
from deep_forest_core.io.colmap import encode_model
from deep_forest_core.io.images import convert_to_rgb8, encode_png


@cache
def import_pycolmap() -> Any:
    """Import and return pycolmap, with its logging silenced.

    The import installs a SIGTERM handler that would end the process without clean-up, so the
    previous handler is restored.
    """
    previous_handler = signal.getsignal(signal.SIGTERM)
    import pycolmap

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    return pycolmap


def list_image_names(flight: Flight) -> list[str]:
    """Return the file name of each view in a COLMAP workspace."""
    return [f"{index:06d}.png" for index in range(len(flight))]


def create_colmap_workspace(flight: Flight, workspace: Path) -> tuple[Path, Any]:
    """Write the images of `flight`, and a database of their calibrated cameras, to `workspace`.

    Returns:
        The path of the database, and a `pycolmap.Reconstruction` of the poses without points.
    """
    pycolmap = import_pycolmap()
    names = list_image_names(flight)
    views = [replace(view, name=name) for view, name in zip(flight, names, strict=True)]
    for file_name, content in encode_model(views).items():
        (workspace / file_name).write_bytes(content)
    reconstruction = pycolmap.Reconstruction(workspace)
    database_path = workspace / "features.db"
    with pycolmap.Database.open(database_path) as database:
        _register_reconstruction(database, reconstruction)
    for view in views:
        (workspace / view.name).write_bytes(encode_png(convert_to_rgb8(view.image)))
    return database_path, reconstruction


def triangulate_colmap_points(flight: Flight) -> np.ndarray:
    """Triangulate a sparse point cloud with the flight's poses fixed, so it needs no alignment.

    Returns:
        World coordinates of shape (point, 3).

    Raises:
        MissingDependencyError: pycolmap is not installed.
    """
    with require_extra("baselines"):
        pycolmap = import_pycolmap()
    pycolmap.set_random_seed(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace = Path(temporary_directory)
        database_path, reconstruction = create_colmap_workspace(flight, workspace)
        pycolmap.extract_features(database_path, workspace, list_image_names(flight))
        pycolmap.match_exhaustive(database_path)
        options = pycolmap.IncrementalPipelineOptions()
        # A leaf is often visible in only two views.
        options.triangulation.ignore_two_view_tracks = False
        reconstruction = pycolmap.triangulate_points(
            reconstruction, database_path, workspace, workspace, options=options
        )
    return np.reshape([point.xyz for point in reconstruction.points3D.values()], (-1, 3))


def _register_reconstruction(database: Any, reconstruction: Any) -> None:
    """Insert the cameras and images, so that feature extraction reuses their identifiers."""
    for camera in reconstruction.cameras.values():
        camera.has_prior_focal_length = True
        database.write_camera(camera, use_camera_id=True)
    for rig in reconstruction.rigs.values():
        database.write_rig(rig, use_rig_id=True)
    for image in reconstruction.images.values():
        database.write_frame(image.frame, use_frame_id=True)
        database.write_image(image, use_image_id=True)
