"""Export of meshes as GLB files, which Gazebo reads with z up."""

import hashlib
from pathlib import Path

import numpy as np
import PIL.Image

from deep_forest_core.errors import require_extra
from deep_forest_sim.forest.mesh import Mesh, normalize_vectors

_FILE_NAME_LENGTH = 16


def write_glb(mesh: Mesh, directory: Path) -> Path:
    """Write `mesh` into `directory`, and return the file's path.

    The file is named by a hash of its contents, because Gazebo caches meshes by path.

    Raises:
        MissingDependencyError: trimesh is not installed.
    """
    with require_extra("gazebo"):
        import trimesh

    vertex_normals = np.zeros_like(mesh.vertices)
    np.add.at(vertex_normals, mesh.faces, mesh.face_normals[:, None])
    material = trimesh.visual.material.PBRMaterial(
        baseColorTexture=PIL.Image.fromarray(mesh.texture[..., :3]),
        metallicFactor=0,
        roughnessFactor=1,
    )
    uv = mesh.uv * (1, -1) + (0, 1)  # trimesh counts texture rows from the bottom.
    # Each face is duplicated with the opposite winding, because segmentation cameras replace the
    # material with a one-sided one.
    two_sided_mesh = trimesh.Trimesh(
        np.tile(mesh.vertices, (2, 1)),
        np.vstack([mesh.faces, mesh.faces[:, ::-1] + len(mesh.vertices)]),
        vertex_normals=normalize_vectors(np.vstack([vertex_normals, -vertex_normals])),
        visual=trimesh.visual.TextureVisuals(np.tile(uv, (2, 1)), material),
        process=False,
    )
    contents = trimesh.exchange.gltf.export_glb(trimesh.Scene(two_sided_mesh), include_normals=True)
    path = directory / f"{hashlib.sha256(contents).hexdigest()[:_FILE_NAME_LENGTH]}.glb"
    path.write_bytes(contents)
    return path
