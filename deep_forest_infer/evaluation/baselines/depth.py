"""The depth baseline: a point cloud from one depth map for each view."""

from collections.abc import Callable, Sequence

import numpy as np

from deep_forest_core.errors import MissingDependencyError, ModelError
from deep_forest_core.flight import Flight
from deep_forest_core.io.images import convert_to_rgb8
from deep_forest_infer.nn.devices import select_device

# Returns one depth map for each view, in metres along the optical axis, at any resolution.
type DepthPredictor = Callable[[Flight], Sequence[np.ndarray]]


def unproject_depth_maps(flight: Flight, depth_maps: Sequence[np.ndarray]) -> np.ndarray:
    """Convert depth maps to one point cloud.

    Args:
        flight: The views.
        depth_maps: One (row, column) array for each view, in metres along the optical axis, at any
            resolution. Pixels that are not finite and positive are skipped.

    Returns:
        World coordinates of shape (point, 3), as float32.
    """
    point_clouds = []
    for view, depth_map in zip(flight, depth_maps, strict=True):
        rows, columns = np.nonzero(np.isfinite(depth_map) & (depth_map > 0))
        camera = view.camera.resize_to(*depth_map.shape[::-1])
        pixel_to_ray = view.pose[:3, :3] @ np.linalg.inv(camera.matrix)
        rays = np.stack([columns, rows, np.ones_like(rows)], axis=1) @ pixel_to_ray.T
        points = view.position + rays * depth_map[rows, columns, None]
        point_clouds.append(points.astype(np.float32))
    return np.concatenate(point_clouds)


def load_depth_anything(model_name: str) -> DepthPredictor:
    """Load a DepthAnything3 model.

    Args:
        model_name: A Hugging Face repository name or a directory. The model must accept camera
            poses, which determine the metric scale.

    Raises:
        MissingDependencyError: The `depth_anything_3` package is not installed.
        ModelError: The model cannot be loaded, or does not accept poses.
    """
    try:
        from depth_anything_3.api import DepthAnything3
    except ImportError as error:
        raise MissingDependencyError(
            f"{error}; install github.com/ByteDance-Seed/Depth-Anything-3 for this baseline"
        ) from error
    try:
        network = DepthAnything3.from_pretrained(model_name).to(select_device())
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"{model_name} cannot be loaded: {cause}") from error
    if not any("cam_enc" in module_name for module_name, _ in network.named_modules()):
        raise ModelError(
            f"{model_name} does not accept poses; use a model such as depth-anything/DA3-BASE"
        )

    def predict_depths(flight: Flight) -> Sequence[np.ndarray]:
        images = [convert_to_rgb8(view.image) for view in flight]
        world_to_cameras = np.linalg.inv([view.pose for view in flight])
        camera_matrices = np.array([view.camera.matrix for view in flight])
        return list(network.inference(images, world_to_cameras, camera_matrices).depth)

    return predict_depths
