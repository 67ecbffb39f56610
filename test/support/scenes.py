"""Builders of scene configurations and synthetic stands."""

import numpy as np

from deep_forest_sim.config.scene import LightConfig, SceneConfig
from deep_forest_sim.forest.mesh import Mesh, triangulate_grids
from deep_forest_sim.forest.stand import Stand, Tree

MARKER_POSITION = np.array([4.3, -2.7, 6.0])


def create_scene_config(seed, trees=None, renderer="embedded", **survey):
    """Return a configuration of the `thesis` preset, with `survey` overriding its flight plan."""
    return SceneConfig(seed=seed, trees=trees, renderer=renderer, survey=survey)


def get_world_triangles(stand):
    """Return the triangles of all trees in world coordinates, shaped (triangle, vertex, 3)."""
    triangles = []
    for tree, transform in zip(stand.trees, stand.transforms, strict=True):
        mesh = stand.meshes[tree.mesh_index]
        triangles.append((mesh.vertices @ transform[:3, :3].T + transform[:3, 3])[mesh.faces])
    return np.concatenate(triangles)


def create_square_mesh(half_width_m, height_m, grey_level):
    """Return a horizontal square of uniform colour."""
    uv = np.stack(np.meshgrid([0.0, 1.0], [0.0, 1.0]), axis=-1)
    points = np.dstack([(2 * uv - 1) * half_width_m, np.full((2, 2), height_m)])
    texture = np.full((4, 4, 4), grey_level, np.uint8)
    return Mesh.from_surfaces([triangulate_grids(points[None], uv)], texture)


def create_marker_stand():
    """Return a stand with a white square centred on MARKER_POSITION, above black ground."""
    x, y, z = MARKER_POSITION
    marker = Tree("marker", 0, x, y, 0.0, yaw=0.4, scale=1.0)
    ground = create_square_mesh(45, 0, 0)
    return Stand((marker,), (create_square_mesh(0.4, z, 255),), ground, LightConfig(elevation=90))


def measure_marker_error(image, camera, pose):
    """Return the distance in pixels between the marker's centroid and its projected position."""
    intensity = image.mean(axis=2) ** 2.2
    intensity[intensity < 0.02 * intensity.max()] = 0
    centroid = (np.indices(intensity.shape)[::-1] * intensity).sum(axis=(1, 2)) / intensity.sum()
    x, y, depth = camera.compute_projection(pose) @ [*MARKER_POSITION, 1]
    return np.linalg.norm(centroid - (x / depth, y / depth))
