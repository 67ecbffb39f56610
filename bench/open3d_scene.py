"""The peer of bench/generate.py: a thesis scene rendered by Open3D ray casting.

It does less work than the embedded renderer: one ray for each pixel instead of four samples, and
no voxel labels. It uses the same stand generator and scene writer.
"""

import sys
from pathlib import Path

import numpy as np
import open3d

from deep_forest_core.dataset.labels import Labels
from deep_forest_core.dataset.scene import get_scene_directory, write_scene
from deep_forest_core.slabs import SLAB_THICKNESS_M
from deep_forest_sim.config.scene import SceneConfig
from deep_forest_sim.dataset.simulation import assemble_scene
from deep_forest_sim.forest.generator import generate_stand
from deep_forest_sim.forest.layout import SceneLayout
from deep_forest_sim.forest.srgb import SRGB_TO_LINEAR, encode_srgb
from deep_forest_sim.labels.slabs import dilate_slabs
from deep_forest_sim.render.embedded import SKY_INTENSITY, SUN_INTENSITY

SHADOW_RAY_OFFSET_M = 0.12


class RayCaster:
    """Renders a stand. Each tree is one Open3D geometry, and the ground is the last one."""

    def __init__(self, stand):
        self.scene = open3d.t.geometry.RaycastingScene()
        self.sun_direction = stand.sun_direction.astype(np.float32)
        meshes = [*stand.meshes, stand.ground]
        mesh_indices = [*(tree.mesh_index for tree in stand.trees), -1]
        for index, transform in zip(mesh_indices, [*stand.transforms, np.eye(4)], strict=True):
            vertices = meshes[index].vertices @ transform[:3, :3].T.astype("f4") + transform[:3, 3]
            self.scene.add_triangles(vertices.astype("f4"), meshes[index].faces.astype("u4"))
        face_counts = np.array([len(mesh.faces) for mesh in meshes])
        texture_sizes = np.array([len(mesh.texture) for mesh in meshes])
        texel_counts = texture_sizes**2
        self.face_offsets = (face_counts.cumsum() - face_counts)[mesh_indices]
        self.texture_sizes = texture_sizes[mesh_indices]
        self.texel_offsets = (texel_counts.cumsum() - texel_counts)[mesh_indices]
        self.face_uvs = np.concatenate([mesh.uv[mesh.faces] for mesh in meshes])
        srgb_texels = np.concatenate([mesh.texture[..., :3].reshape(-1, 3) for mesh in meshes])
        self.texels = SRGB_TO_LINEAR[srgb_texels]

    def create_rays(self, camera, pose):
        """Return the origin and direction of each pixel's ray, shaped (pixel, 6)."""
        matrix = camera.matrix + np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])
        rays = self.scene.create_rays_pinhole(
            matrix, np.linalg.inv(pose), camera.width, camera.height
        )
        return rays.numpy().reshape(-1, 6)

    def render_image(self, camera, pose):
        """Return an sRGB image with sun shadows, shaped (row, column, 3)."""
        rays = self.create_rays(camera, pose)
        hits = {name: values.numpy() for name, values in self.scene.cast_rays(rays).items()}
        geometry_ids = hits["geometry_ids"]
        normals = hits["primitive_normals"]
        corners = self.face_uvs.take(self.face_offsets[geometry_ids] + hits["primitive_ids"], 0)
        u, v = hits["primitive_uvs"].T[..., None]
        uv = corners[:, 0] * (1 - u - v) + corners[:, 1] * u + corners[:, 2] * v
        sizes = self.texture_sizes[geometry_ids]
        column, row = (uv.T * sizes).astype(int)
        albedo = self.texels.take(self.texel_offsets[geometry_ids] + row * sizes + column, 0)

        normal_signs = -np.sign(np.einsum("ij,ij->i", normals, rays[:, 3:]))
        direct = np.maximum(normal_signs * (normals @ self.sun_direction), 0)
        shadow_offset = SHADOW_RAY_OFFSET_M * self.sun_direction
        rays[:, :3] += rays[:, 3:] * hits["t_hit"][:, None] + shadow_offset
        rays[:, 3:] = self.sun_direction
        direct[direct > 0] *= ~self.scene.test_occlusions(rays[direct > 0]).numpy()
        radiance = albedo * (SKY_INTENSITY + SUN_INTENSITY * direct[:, None])
        return encode_srgb(radiance).reshape(camera.height, camera.width, 3)

    def compute_slabs(self, frustum):
        """Return the binary slab labels, shaped (slab, row, column)."""
        hits = self.scene.list_intersections(self.create_rays(frustum.camera, frustum.pose))
        is_plant = hits["geometry_ids"].numpy() < len(self.texture_sizes) - 1
        heights = frustum.pose[2, 3] - hits["t_hit"].numpy()[is_plant]
        order = np.argsort(heights)
        edges = frustum.heights + np.array([[-0.5], [0.5]]) * SLAB_THICKNESS_M
        pixel_indices = hits["ray_ids"].numpy()[is_plant][order]
        slabs = np.zeros(frustum.shape, np.uint8)
        for slab, start, stop in zip(slabs, *np.searchsorted(heights[order], edges), strict=True):
            slab.ravel()[pixel_indices[start:stop]] = 1
        return dilate_slabs(slabs)


def main(seed, tree_count, output_directory):
    """Render the scene, and write it below `output_directory`."""
    scene_config = SceneConfig(seed=int(seed), trees=int(tree_count))
    layout = SceneLayout.from_config(scene_config)
    caster = RayCaster(generate_stand(scene_config))
    images = [caster.render_image(scene_config.survey.camera, pose) for pose in layout.poses]
    empty = np.zeros(layout.grid.shape, np.float32)
    slabs = caster.compute_slabs(layout.frustum)
    labels = Labels(layout.grid, empty, empty, empty[0], layout.poses, layout.frustum, slabs)
    files = assemble_scene(scene_config, images, labels).encode_files()
    write_scene(files, get_scene_directory(Path(output_directory), scene_config.seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
