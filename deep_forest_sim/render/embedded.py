"""The software renderer, which needs neither Gazebo nor OpenGL.

It models sunlight, skylight, shadows, wind and water, with anti-aliasing.
"""

from dataclasses import dataclass
from threading import Lock
from typing import NamedTuple, Self

import cv2
import numpy as np

from deep_forest_core.camera import Camera, create_pose
from deep_forest_sim.config.scene import LightConfig
from deep_forest_sim.forest.mesh import normalize_vectors
from deep_forest_sim.forest.srgb import SRGB_TO_LINEAR
from deep_forest_sim.forest.stand import Stand
from deep_forest_sim.render.raster import (
    BLOCK_SIZE,
    LEAF_OFFSET_COUNT,
    NO_LEAF_OFFSETS,
    compute_box_corners,
    find_visible_boxes,
    project_vertices,
    rasterize_faces,
)
from deep_forest_sim.render.shading import (
    ID_BLOCK_BITS,
    SUPERSAMPLING,
    Lighting,
    SurfaceTables,
    build_face_table,
    build_instance_table,
    shade_image,
)
from deep_forest_sim.render.skylight import SkyVisibilityGrid
from deep_forest_sim.render.water import WaterState, add_reflections, compute_water_mask
from deep_forest_sim.render.weather import CloudShadows, ViewConditions

SUN_INTENSITY = 0.95
SKY_INTENSITY = 0.40
_OVERCAST_INTENSITY = 1.0
# The red, green, blue and NIR of a clear sky, as fractions of SKY_INTENSITY.
_CLEAR_SKY_TINT = np.array([0.5, 0.62, 0.9, 0.5])
_SHADOW_MAP_SIZE = 3072
_MIN_SHADOW_MAP_EXTENT_M = 117.0
# The bias at the minimum extent. It increases in proportion to the shadow map's texel size.
_SHADOW_BIAS_M = 0.12
_SUN_DISTANCE_M = 1000.0
# The displacement of a leaf as a fraction of the sway at the tree top.
_LEAF_MOTION_FRACTION = 0.35
# Bounding boxes are padded by this margin, so that they contain displaced leaves.
_LEAF_MOTION_MARGIN_M = 0.5
_WATER_MIRROR = np.diag([1.0, 1.0, -1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Gust:
    """The wind displacement of a stand in one image. Shadows are not displaced.

    Attributes:
        sway: (tree, 2) displacement of the tree tops along x and y, in metres.
        leaf_offsets: (LEAF_OFFSET_COUNT, 3) float32 displacements of the leaves, in metres.
    """

    sway: np.ndarray
    leaf_offsets: np.ndarray

    @classmethod
    def from_rng(cls, stand: Stand, sway_sigma_m: float, rng: np.random.Generator) -> Self:
        """Sample a gust in which half of the sway's variance is common to all trees."""
        common_sway = rng.standard_normal(2)
        leaf_offsets = rng.standard_normal((LEAF_OFFSET_COUNT, 3), np.float32)
        individual_sway = rng.standard_normal((len(stand.trees), 2))
        return cls(
            (common_sway + individual_sway) * sway_sigma_m / np.sqrt(2),
            leaf_offsets * np.float32(sway_sigma_m * _LEAF_MOTION_FRACTION),
        )


class _RasterBuffers(NamedTuple):
    inverse_depths: np.ndarray
    face_ids: np.ndarray


class _ShadowMap(NamedTuple):
    projection: np.ndarray
    inverse_depths: np.ndarray
    bias: float


class EmbeddedRenderer:
    """Renders one stand from any pose. The render methods are thread-safe.

    Its instances are the trees of the stand, followed by its structures and the ground.
    """

    def __init__(self, stand: Stand) -> None:
        used_indices, mesh_indices = np.unique(
            [tree.mesh_index for tree in stand.trees], return_inverse=True
        )
        static_meshes = [*(structure.mesh for structure in stand.structures), stand.ground]
        meshes = [*(stand.meshes[index] for index in used_indices), *static_meshes]
        mesh_indices = np.append(mesh_indices, range(len(used_indices), len(meshes))).astype(int)
        self._stand = stand
        self._instance_meshes = [meshes[index] for index in mesh_indices]
        self._rest_transforms = np.concatenate([stand.transforms, [np.eye(4)] * len(static_meshes)])
        self._box_corners = compute_box_corners(meshes, _LEAF_MOTION_MARGIN_M)[mesh_indices]
        world_corners = (self._rest_transforms @ self._box_corners)[:, :3]
        tree_heights = np.ptp(world_corners[: len(stand.trees), 2], axis=1)
        self._max_tree_height = max(tree_heights, default=1.0)
        self._intervals = np.tile([0.0, 1.0], (len(mesh_indices), 1))
        for index, structure in enumerate(stand.structures, len(stand.trees)):
            self._intervals[index] = structure.interval

        face_counts = np.array([len(mesh.faces) for mesh in meshes])
        texture_sizes = np.array([len(mesh.texture) for mesh in meshes])
        id_block_counts = (face_counts[mesh_indices] >> ID_BLOCK_BITS) + 1
        self._first_face_ids = _compute_start_offsets(id_block_counts) << ID_BLOCK_BITS
        self._texture_offsets = _compute_start_offsets(texture_sizes**2)[mesh_indices]
        self._texture_sizes = texture_sizes[mesh_indices]
        self._surfaces = SurfaceTables(
            np.repeat(np.arange(len(mesh_indices), dtype=np.uint32), id_block_counts),
            _compute_start_offsets(face_counts)[mesh_indices] - self._first_face_ids,
            np.concatenate([build_face_table(mesh) for mesh in meshes]),
            SRGB_TO_LINEAR[np.concatenate([mesh.texture.reshape(-1, 4) for mesh in meshes])],
        )
        self._stem_endpoints = world_corners[:-1].reshape(-1, 3, 4, 2).mean(axis=2)
        self._shadow_maps: dict[tuple[float, ...], _ShadowMap] = {}
        self._shadow_map_lock = Lock()
        self._sky_grid = SkyVisibilityGrid.create_uniform()
        if stand.natural_light:
            self._sky_grid = SkyVisibilityGrid.from_stand(
                stand, world_corners.min(axis=(0, 2)), world_corners.max(axis=(0, 2))
            )

    def render_image(
        self,
        camera: Camera,
        pose: np.ndarray,
        *,
        gust: Gust | None = None,
        nir: bool = False,
        conditions: ViewConditions | None = None,
        water_state: WaterState | None = None,
    ) -> np.ndarray:
        """Render one view.

        Args:
            camera: The intrinsics.
            pose: (4, 4) camera-to-world matrix.
            gust: The wind displacement, or None for the stand at rest.
            nir: Whether to append the near-infrared band.
            conditions: The light and the time, or None for the start of the flight.
            water_state: The ripples and the sky, or None for water without reflections.

        Returns:
            (row, column, band) uint8 sRGB: red, green, blue and optionally NIR.
        """
        conditions = conditions or ViewConditions(self._stand.light, CloudShadows.create_clear())
        lighting = self._build_lighting(conditions)
        start_times, end_times = self._intervals.T
        is_present = (start_times <= conditions.progress) & (conditions.progress <= end_times)
        image, buffers = self._render_instances(camera, pose, is_present, lighting, gust, nir=nir)
        if not (water_state and self._stand.water):
            return image

        is_ground = (buffers.face_ids >= self._first_face_ids[-1]) & (buffers.inverse_depths > 0)
        is_ground = _convert_blocks_to_rows(is_ground)[::SUPERSAMPLING, ::SUPERSAMPLING]
        water_mask = compute_water_mask(self._stand.water, camera, pose)
        water_mask &= is_ground[: camera.height, : camera.width]
        if water_mask.any():
            is_present[-1] = False  # The mirrored camera is below the ground.
            mirror_image = self._render_mirror(camera, pose, is_present, lighting, nir=nir)
            add_reflections(
                image, water_mask, mirror_image, camera, pose, water_state, conditions.light
            )
        return image

    def render_depth(self, camera: Camera, pose: np.ndarray) -> np.ndarray:
        """Render the depth of the stand at rest, for a (4, 4) camera-to-world `pose`.

        Returns:
            (row, column) float32 distance along the optical axis at each pixel centre, in metres.
            It is infinite where no face covers the pixel.
        """
        projections = camera.compute_projection(pose) @ self._rest_transforms
        blocks = self._rasterize_instances(projections, camera.width, camera.height).inverse_depths
        inverse_depths = _convert_blocks_to_rows(blocks)[: camera.height, : camera.width]
        depths = np.full_like(inverse_depths, np.inf)
        return np.divide(1, inverse_depths, out=depths, where=inverse_depths > 0)

    def _render_instances(
        self,
        camera: Camera,
        pose: np.ndarray,
        is_present: np.ndarray,
        lighting: Lighting,
        gust: Gust | None,
        *,
        nir: bool,
    ) -> tuple[np.ndarray, _RasterBuffers]:
        """Return the image and the buffers of the instances in the mask `is_present`."""
        sample_camera = camera.resize_to(
            camera.width * SUPERSAMPLING, camera.height * SUPERSAMPLING
        )
        transforms = self._rest_transforms.copy()
        if gust:  # The sway is a shear of each tree, proportional to the height above its base.
            trees = transforms[: len(gust.sway)]
            trees[:, :2, 2] = gust.sway * trees[:, 2, 2:3] / self._max_tree_height
        projection = sample_camera.compute_projection(pose)
        buffers = self._rasterize_instances(
            projection @ transforms, sample_camera.width, sample_camera.height, gust, is_present
        )
        image = np.empty((camera.height, camera.width, 4 if nir else 3), np.uint8)
        shade_image(
            image,
            buffers.inverse_depths,
            buffers.face_ids,
            np.linalg.inv(np.vstack([projection, (0, 0, 0, 1)])).astype(np.float32),
            build_instance_table(transforms, self._texture_offsets, self._texture_sizes),
            gust.leaf_offsets if gust else NO_LEAF_OFFSETS,
            self._surfaces,
            lighting,
        )
        return image, buffers

    def _render_mirror(
        self,
        camera: Camera,
        pose: np.ndarray,
        is_present: np.ndarray,
        lighting: Lighting,
        *,
        nir: bool,
    ) -> np.ndarray:
        """Return the linear bands and the opacity of the reflection in the plane z = 0."""
        coarse_camera = camera.resize_to(
            camera.width // SUPERSAMPLING, camera.height // SUPERSAMPLING
        )
        image, buffers = self._render_instances(
            coarse_camera, _WATER_MIRROR @ pose, is_present, lighting, None, nir=nir
        )
        is_covered = _convert_blocks_to_rows(buffers.inverse_depths > 0).astype(np.float32)
        is_covered = is_covered[: SUPERSAMPLING * len(image), : SUPERSAMPLING * image.shape[1]]
        size = camera.width, camera.height
        return np.dstack([cv2.resize(SRGB_TO_LINEAR[image], size), cv2.resize(is_covered, size)])

    def _build_lighting(self, conditions: ViewConditions) -> Lighting:
        light = conditions.light
        key = (*light.sun_direction, light.cloud < 1)
        with self._shadow_map_lock:
            if key not in self._shadow_maps:
                self._shadow_maps[key] = self._render_shadow_map(light)
        shadow_map = self._shadow_maps[key]
        sky_tint = _CLEAR_SKY_TINT if self._stand.natural_light else np.ones(4)
        cloud = light.cloud
        sky_intensity = SKY_INTENSITY * sky_tint * (1 - cloud) + _OVERCAST_INTENSITY * cloud
        return Lighting(
            sun_intensity=np.full(4, SUN_INTENSITY * (1 - cloud), np.float32),
            sky_intensity=sky_intensity.astype(np.float32),
            sun_direction=light.sun_direction.astype(np.float32),
            world_to_shadow_map=shadow_map.projection.astype(np.float32),
            shadow_map=shadow_map.inverse_depths,
            shadow_bias=shadow_map.bias,
            world_to_sky_grid=self._sky_grid.world_to_grid.astype(np.float32),
            sky_visibility=self._sky_grid.visibility,
            world_to_cloud_grid=conditions.cloud_shadows.world_to_grid,
            cloud_transmittance=conditions.cloud_shadows.transmittance,
        )

    def _render_shadow_map(self, light: LightConfig) -> _ShadowMap:
        projection, extent = _compute_sun_projection(light.sun_direction, self._stem_endpoints)
        is_caster = (np.ptp(self._intervals, axis=1) == 1) & (light.cloud < 1)
        # As in Gazebo, the ground casts no shadow, so a low sun cannot cause self-shadowing.
        is_caster[-1] = False
        inverse_depths = self._rasterize_instances(
            projection @ self._rest_transforms, _SHADOW_MAP_SIZE, _SHADOW_MAP_SIZE, None, is_caster
        ).inverse_depths
        # Lookups are clamped to the border, so clearing it lights every point outside the map.
        inverse_depths[[0, -1]] = inverse_depths[:, [0, -1]] = 0
        bias = _SHADOW_BIAS_M * extent / _MIN_SHADOW_MAP_EXTENT_M
        # The copy releases the ID buffer, which shares the allocation.
        return _ShadowMap(projection, inverse_depths.copy(), bias)

    def _rasterize_instances(
        self,
        projections: np.ndarray,
        width: int,
        height: int,
        gust: Gust | None = None,
        is_present: np.ndarray | None = None,
    ) -> _RasterBuffers:
        """Rasterise with (instance, 3, 4) `projections`; the mask `is_present` defaults to all."""
        block_counts = [(size + BLOCK_SIZE - 1) // BLOCK_SIZE for size in (height, width)]
        inverse_depths, face_ids = np.zeros((2, *block_counts, BLOCK_SIZE**2), np.float32)
        leaf_offsets = gust.leaf_offsets if gust else NO_LEAF_OFFSETS
        projected_corners = projections @ self._box_corners
        indices = find_visible_boxes(projected_corners, width, height)
        for index in indices if is_present is None else indices[is_present[indices]]:
            mesh = self._instance_meshes[index]
            screen_vertices = project_vertices(
                mesh.vertices, projections[index], mesh.leaf_count if gust else 0, leaf_offsets
            )
            first_face_id = self._first_face_ids[index]
            rasterize_faces(screen_vertices, mesh.faces, first_face_id, inverse_depths, face_ids)
        return _RasterBuffers(inverse_depths, face_ids.view(np.uint32))


def _convert_blocks_to_rows(blocks: np.ndarray) -> np.ndarray:
    """Reorder a buffer of the rasteriser to (row, column), including its padding."""
    rows = blocks.reshape(len(blocks), -1, BLOCK_SIZE, BLOCK_SIZE).swapaxes(1, 2)
    return rows.reshape(BLOCK_SIZE * len(blocks), -1)


def _compute_start_offsets(counts: np.ndarray) -> np.ndarray:
    return np.asarray(np.cumsum(counts) - counts)


def _compute_sun_projection(
    sun_direction: np.ndarray, stem_endpoints: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return a distant camera's (3, 4) projection, and the extent that it covers in metres.

    The camera looks along the sunlight, and covers the (tree, 3, 2) bases and tops of the stems.
    """
    right = normalize_vectors(np.cross(-sun_direction, (0.0, 1.0, 0.0)))
    rotation = np.stack([right, np.cross(-sun_direction, right), -sun_direction], axis=1)
    max_offset = np.abs(rotation.T[:2] @ stem_endpoints).max(initial=0)
    extent = max(2.1 * max_offset, _MIN_SHADOW_MAP_EXTENT_M)
    fov_deg = np.degrees(extent / _SUN_DISTANCE_M)
    camera = Camera.from_fov(_SHADOW_MAP_SIZE, _SHADOW_MAP_SIZE, fov_deg)
    pose = create_pose(rotation, sun_direction * _SUN_DISTANCE_M)
    return camera.compute_projection(pose), float(extent)
