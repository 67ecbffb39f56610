"""SDF documents for a stand and its cameras, rendered from the templates in `models/`."""

import logging
import math
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import jinja2
import numpy as np

from deep_forest_core.camera import Camera, get_quaternion
from deep_forest_core.errors import SimulatorError
from deep_forest_core.slabs import SLAB_THICKNESS_M
from deep_forest_sim.config.assets import MODELS_DIRECTORY
from deep_forest_sim.forest.stand import Tree
from deep_forest_sim.gazebo.bindings import create_gz_environment, find_gz_command

logger = logging.getLogger(__name__)


def validate_sdf(document: str, description: str) -> None:
    """Check `document` with sdformat's validator, `gz sdf -k`.

    Args:
        document: The SDF text.
        description: What the document defines, for the error message.

    Raises:
        SimulatorError: The document is invalid.
        MissingDependencyError: There is no `gz` command.
    """
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".sdf") as file:
        file.write(document)
        file.flush()
        result = subprocess.run(
            [find_gz_command(), "sdf", "-k", file.name],
            env=create_gz_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    # The exit status is 0 even for an invalid document.
    if "Valid." in result.stdout:
        return
    message = " ".join(result.stderr.split())
    if "Error" in message:
        raise SimulatorError(f"{description} is not valid SDF: {message}")
    # Some distributions package `gz sdf` separately. The server still rejects invalid SDF.
    logger.debug("`gz sdf -k` did not validate %s: %s", description, message or result.stdout)


def render_light_sdf(
    name: str, direction_to_light: np.ndarray, intensity: float, *, cast_shadows: bool = True
) -> str:
    """Return the SDF of a directional light that lies along the vector `direction_to_light`."""
    return _render_template(
        "sun",
        name=name,
        direction=(-direction_to_light).tolist(),
        intensity=intensity,
        cast_shadows=cast_shadows,
    )


def render_ground_sdf(mesh_path: Path) -> str:
    """Return the SDF of the ground, whose mesh is at `mesh_path`."""
    return _render_template("ground", mesh_path=mesh_path)


def render_stand_sdf(trees: Sequence[Tree], mesh_paths: Mapping[int, Path]) -> str:
    """Return the SDF of all `trees` as one model. `mesh_paths` is keyed by `Tree.mesh_index`."""
    return _render_template("stand", trees=trees, mesh_paths=mesh_paths)


def render_drone_sdf(name: str, camera: Camera, topic: str, min_range_m: float) -> str:
    """Return the SDF of an RGB camera whose far clip plane is at least `min_range_m` away."""
    return _render_template(
        "drone",
        name=name,
        topic=topic,
        camera=camera,
        fov_rad=math.radians(camera.fov),
        min_range_m=min_range_m,
    )


def render_slab_camera_sdf(
    name: str, camera: Camera, pose: np.ndarray, heights_by_topic: Mapping[str, float]
) -> str:
    """Return the SDF of a model with one segmentation camera for each slab.

    Args:
        name: The model's name.
        camera: The intrinsics of every sensor.
        pose: The 4 × 4 camera-to-world matrix, which must look straight down.
        heights_by_topic: The centre height of each slab in metres, keyed by its sensor's topic.
    """
    slabs = [
        {
            "topic": topic,
            "near_m": pose[2, 3] - height - SLAB_THICKNESS_M / 2,
            "far_m": pose[2, 3] - height + SLAB_THICKNESS_M / 2,
        }
        for topic, height in heights_by_topic.items()
    ]
    return _render_template(
        "slab_camera",
        name=name,
        camera=camera,
        fov_rad=math.radians(camera.fov),
        pose=[*pose[:3, 3], *get_quaternion(pose)],
        slabs=slabs,
    )


@cache
def _create_template_environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(MODELS_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _render_template(model_name: str, /, **variables: object) -> str:
    template_name = f"{model_name}/model.sdf"
    try:
        return _create_template_environment().get_template(template_name).render(variables)
    except jinja2.TemplateError as error:
        raise SimulatorError(f"cannot render models/{template_name}: {error}") from error
