"""Deferred shading of the rasteriser's buffers: texture, sunlight, shadows and skylight."""

from typing import Any, NamedTuple

import numpy as np

from deep_forest_core.compute.jit import jit_inline, jit_kernel
from deep_forest_core.compute.simd_f32 import (
    LANE_COUNT,
    compute_offsets,
    floor,
    gather,
    gather_rows,
    lane_indices,
    load,
    prefetch,
    splat,
    sqrt,
    store,
    where,
)
from deep_forest_sim.forest.mesh import FACES_PER_LEAF, Mesh, normalize_vectors
from deep_forest_sim.forest.srgb import LINEAR_TO_SRGB, MAX_LINEAR_INDEX
from deep_forest_sim.render.raster import BLOCK_SIZE, LEAF_OFFSET_COUNT

# Samples per pixel along each axis. `_resolve_pixels` relies on this value.
SUPERSAMPLING = 2
# The face IDs of each instance start at a multiple of 2 ** ID_BLOCK_BITS.
ID_BLOCK_BITS = 8
# The linear red, green, blue and NIR of samples that no face covers.
_BACKGROUND_COLOR = (0.45, 0.62, 0.90, 0.25)
_TEXEL_BAND_COUNT = 4
_NIR_BAND_INDEX = 3
# The first columns of the entries of a face table; the normal is in columns 0 to 2.
_U_COLUMN = 3
_V_COLUMN = 7
_LEAF_OFFSET_COLUMN = 11

type _Lanes = Any
type _LanePoints = tuple[_Lanes, _Lanes, _Lanes]


class SurfaceTables(NamedTuple):
    """The lookup tables from a face ID to its geometry and texture.

    Attributes:
        id_block_instances: (ID block,) index of the instance that each block of IDs belongs to.
        face_row_offsets: (instance,) offset from a face ID to its row of `face_table`.
        face_table: The concatenated results of `build_face_table`.
        texels: (texel, 4) linear values of all textures.
    """

    id_block_instances: np.ndarray
    face_row_offsets: np.ndarray
    face_table: np.ndarray
    texels: np.ndarray


class Lighting(NamedTuple):
    """The illumination of a stand. All arrays are float32.

    Attributes:
        sun_intensity: (4,) direct light in each band.
        sky_intensity: (4,) diffuse light in each band.
        sun_direction: (3,) unit vector towards the sun.
        world_to_shadow_map: (3, 4) projection of the shadow map.
        shadow_map: The z-buffer of the stand as seen from the sun.
        shadow_bias: The depth offset that stops a face from shadowing itself, in metres.
        world_to_sky_grid: (4, 4) transform to the indices of `sky_visibility`.
        sky_visibility: (z, y, x) fraction of the skylight; a single cell means no attenuation.
        world_to_cloud_grid: (4, 4) transform to the indices of `cloud_transmittance`.
        cloud_transmittance: (2, y, x) fraction of the sunlight; a single cell means all of it.
    """

    sun_intensity: np.ndarray
    sky_intensity: np.ndarray
    sun_direction: np.ndarray
    world_to_shadow_map: np.ndarray
    shadow_map: np.ndarray
    shadow_bias: float
    world_to_sky_grid: np.ndarray
    sky_visibility: np.ndarray
    world_to_cloud_grid: np.ndarray
    cloud_transmittance: np.ndarray


def build_face_table(mesh: Mesh) -> np.ndarray:
    """Return a (face, LANE_COUNT) float32 table of the attributes of each face.

    A row holds the unit normal, the affine maps from a point on the face to the texture
    coordinates u and v, and the index of its wind offset, which is -1 for wood.
    """
    a, b, c = mesh.vertices[mesh.faces.T].astype(float)
    uv_a, uv_b, uv_c = mesh.uv[mesh.faces.T][..., None]
    normals = np.cross(b - a, c - a)
    dual_normals = normals / np.maximum((normals**2).sum(axis=1, keepdims=True), 1e-20)
    b_gradients = np.cross(c - a, dual_normals)[:, None]
    c_gradients = np.cross(dual_normals, b - a)[:, None]
    uv_gradients = (uv_b - uv_a) * b_gradients + (uv_c - uv_a) * c_gradients
    uv_maps = np.concatenate([uv_gradients, uv_a - uv_gradients @ a[..., None]], axis=2)

    face_count = len(normals)
    leaf_faces = np.arange(face_count) - (face_count - FACES_PER_LEAF * mesh.leaf_count)
    offset_indices = leaf_faces // FACES_PER_LEAF % LEAF_OFFSET_COUNT
    table = np.zeros((face_count, LANE_COUNT), np.float32)
    table[:, :_U_COLUMN] = normalize_vectors(normals)
    table[:, _U_COLUMN:_LEAF_OFFSET_COLUMN] = uv_maps.reshape(-1, 8)
    table[:, _LEAF_OFFSET_COLUMN] = np.where(leaf_faces >= 0, offset_indices, -1)
    return table


def build_instance_table(
    mesh_to_world: np.ndarray, texture_offsets: np.ndarray, texture_sizes: np.ndarray
) -> np.ndarray:
    """Return an (instance, LANE_COUNT) float32 table of the attributes of each mesh instance.

    A row holds the base position, the cosine and sine of the yaw, the inverse scale, the wind
    shear along x and y, the texture offset and the texture size.

    Args:
        mesh_to_world: (instance, 4, 4) transforms, including the wind shear.
        texture_offsets: (instance,) index of the first texel in `SurfaceTables.texels`.
        texture_sizes: (instance,) side of the texture, in texels.
    """
    inverse_scales = 1 / mesh_to_world[:, 2, 2:3]
    rotations = mesh_to_world[:, :2, 0] * inverse_scales
    shears = mesh_to_world[:, :2, 2] * inverse_scales
    columns = np.column_stack(
        [mesh_to_world[:, :3, 3], rotations, inverse_scales, shears, texture_offsets, texture_sizes]
    )
    table = np.zeros((len(mesh_to_world), LANE_COUNT), np.float32)
    table[:, : columns.shape[1]] = columns
    return table


@jit_kernel
def shade_image(
    image: np.ndarray,
    inverse_depths: np.ndarray,
    face_ids: np.ndarray,
    screen_to_world: np.ndarray,
    instance_table: np.ndarray,
    leaf_offsets: np.ndarray,
    surfaces: SurfaceTables,
    lighting: Lighting,
) -> None:
    """Shade every sample, and write the mean of each pixel's samples to `image`.

    Args:
        image: (row, column, band) uint8 sRGB output with 3 or 4 bands.
        inverse_depths: The z-buffer of `rasterize_faces`, at SUPERSAMPLING times the resolution.
        face_ids: The matching ID buffer, viewed as uint32.
        screen_to_world: (4, 4) inverse of the projection.
        instance_table: The result of `build_instance_table`.
        leaf_offsets: (LEAF_OFFSET_COUNT, 3) wind offsets in metres, or empty without wind.
        surfaces: The geometry and textures of the faces.
        lighting: The illumination.
    """
    id_block_instances, face_row_offsets, face_table, texels = surfaces
    (
        sun_intensity,
        sky_intensity,
        sun_direction,
        world_to_shadow_map,
        shadow_map,
        shadow_bias,
        world_to_sky_grid,
        sky_visibility,
        world_to_cloud_grid,
        cloud_transmittance,
    ) = lighting
    sample_count = inverse_depths.shape[1] * LANE_COUNT  # In one row of blocks.
    lane_rows = floor(lane_indices() * (1 / BLOCK_SIZE))
    instance_indices = np.empty(sample_count, np.int64)
    face_rows = np.empty(sample_count, np.int64)
    radiance = np.empty((image.shape[2], sample_count), np.float32)
    for block_row in range(len(inverse_depths)):
        row_face_ids = face_ids[block_row].ravel()
        for index in range(sample_count):
            instance_indices[index] = id_block_instances[row_face_ids[index] >> ID_BLOCK_BITS]
            face_rows[index] = row_face_ids[index] + face_row_offsets[instance_indices[index]]
            prefetch(face_table, face_rows[index] * LANE_COUNT)
        for offset in range(0, sample_count, LANE_COUNT):
            inverse_depth = load(inverse_depths, block_row * sample_count + offset)
            depth = splat(1) / max(inverse_depth, 1e-6)
            column = lane_indices() - lane_rows * BLOCK_SIZE + offset // BLOCK_SIZE
            row = lane_rows + BLOCK_SIZE * block_row
            x, y, z = _transform_points(screen_to_world, (column * depth, row * depth, depth))
            instance = gather_rows(instance_table, instance_indices, offset)
            base_x, base_y, base_z, cos_yaw, sin_yaw, inverse_scale = instance[:6]
            shear_x, shear_y, texture_offset, texture_size = instance[6:10]
            face = gather_rows(face_table, face_rows, offset)

            # Faces are double-sided, so the normal is flipped towards the camera.
            nx = cos_yaw * face[0] - sin_yaw * face[1]
            ny = sin_yaw * face[0] + cos_yaw * face[1]
            nz = face[2]
            view_dot = nx * (screen_to_world[0, 3] - x) + ny * (screen_to_world[1, 3] - y)
            view_dot = view_dot + nz * (screen_to_world[2, 3] - z)
            sun_dot = nx * sun_direction[0] + ny * sun_direction[1] + nz * sun_direction[2]
            direct = max(where(view_dot < 0, sun_dot * -1, sun_dot), 0)

            # The shadow map and the sky visibility describe the stand without wind.
            rest_point = x - shear_x * (z - base_z), y - shear_y * (z - base_z), z
            shadow_point = _transform_points(world_to_shadow_map, rest_point)
            direct = direct * _compute_sun_visibility(shadow_map, shadow_point, shadow_bias)
            if cloud_transmittance.size > 1:
                cloud_point = _transform_points(world_to_cloud_grid, rest_point)
                direct = direct * _interpolate_trilinear(cloud_transmittance, cloud_point)
            diffuse = splat(1)
            if sky_visibility.size > 1:
                sky_point = _transform_points(world_to_sky_grid, rest_point)
                diffuse = _interpolate_trilinear(sky_visibility, sky_point)

            x = (rest_point[0] - base_x) * inverse_scale
            y = (rest_point[1] - base_y) * inverse_scale
            z = (z - base_z) * inverse_scale
            mesh_point = cos_yaw * x + sin_yaw * y, cos_yaw * y - sin_yaw * x, z
            texel_offsets = _compute_texel_offsets(
                face, mesh_point, leaf_offsets, texture_offset, texture_size
            )
            for band in range(len(radiance)):
                # Leaves scatter much of the near infrared, so it penetrates further.
                band_diffuse = sqrt(diffuse) if band == _NIR_BAND_INDEX else diffuse
                irradiance = band_diffuse * sky_intensity[band] + direct * sun_intensity[band]
                reflected = irradiance * gather(texels, band, texel_offsets)
                value = where(inverse_depth > 0, reflected, _BACKGROUND_COLOR[band])
                store(radiance, band * sample_count + offset, value)
        _resolve_pixels(image, block_row, radiance)


@jit_inline
def _compute_texel_offsets(
    face: Any,
    mesh_point: _LanePoints,
    leaf_offsets: np.ndarray,
    texture_offset: _Lanes,
    texture_size: _Lanes,
) -> Any:
    """Return flat offsets into the texel table, after undoing the wind offset of each leaf."""
    x, y, z = mesh_point
    if len(leaf_offsets):
        leaf_rows = compute_offsets(max(face[_LEAF_OFFSET_COLUMN], 0), 3, 0)
        leaf_weight = where(face[_LEAF_OFFSET_COLUMN] < 0, 0, 1)
        x = x - leaf_weight * gather(leaf_offsets, 0, leaf_rows)
        y = y - leaf_weight * gather(leaf_offsets, 1, leaf_rows)
        z = z - leaf_weight * gather(leaf_offsets, 2, leaf_rows)
    u_x, u_y, u_z, u_offset = face[_U_COLUMN:_V_COLUMN]
    v_x, v_y, v_z, v_offset = face[_V_COLUMN:_LEAF_OFFSET_COLUMN]
    u = (u_x * x + u_y * y + u_z * z + u_offset) * texture_size
    v = (v_x * x + v_y * y + v_z * z + v_offset) * texture_size
    return compute_offsets(
        _clamp_index(v, texture_size),
        texture_size * _TEXEL_BAND_COUNT,
        (_clamp_index(u, texture_size) + texture_offset) * _TEXEL_BAND_COUNT,
    )


@jit_inline
def _compute_sun_visibility(shadow_map: np.ndarray, point: _LanePoints, bias: float) -> _Lanes:
    """Return 1 where the projected `point` is lit, and 0 where it is in shadow."""
    x, y, distance = point
    size = BLOCK_SIZE * len(shadow_map)
    column = _clamp_index(x / distance + 0.5, size)
    row = _clamp_index(y / distance + 0.5, size)
    block_column, block_row = floor(column * (1 / BLOCK_SIZE)), floor(row * (1 / BLOCK_SIZE))
    column_offset = block_column * (LANE_COUNT - BLOCK_SIZE) + column
    row_offset = (row - block_row * BLOCK_SIZE) * BLOCK_SIZE
    offsets = compute_offsets(block_row, BLOCK_SIZE * size, column_offset + row_offset)
    return where(gather(shadow_map, 0, offsets) * (distance - bias) < 1, 1, 0)


@jit_inline
def _interpolate_trilinear(grid: np.ndarray, point: _LanePoints) -> _Lanes:
    layer_count, row_count, column_count = grid.shape
    x, y, z = point
    column = _clamp_index(x, column_count - 1)
    row = _clamp_index(y, row_count - 1)
    layer = _clamp_index(z, layer_count - 1)
    offsets = compute_offsets(layer * row_count + row, column_count, column)
    total = splat(0)
    for layer_step, layer_weight in ((0, layer + 1 - z), (row_count, z - layer)):
        for row_step, row_weight in ((layer_step, row + 1 - y), (layer_step + 1, y - row)):
            left = gather(grid, row_step * column_count, offsets)
            right = gather(grid, row_step * column_count + 1, offsets)
            total = total + (left + (x - column) * (right - left)) * row_weight * layer_weight
    return total


@jit_inline
def _resolve_pixels(image: np.ndarray, block_row: int, radiance: np.ndarray) -> None:
    """Average and sRGB-encode the two pixel rows that one row of blocks covers."""
    for row in range(2 * block_row, min(2 * block_row + 2, image.shape[0])):
        for band in range(image.shape[2]):
            for column in range(np.uint32(image.shape[1])):
                lane = (row & 1) * 2 * BLOCK_SIZE + (column & 1) * 2
                upper = np.uint32((column >> 1) * LANE_COUNT + lane)
                lower = upper + BLOCK_SIZE
                total = radiance[band, upper] + radiance[band, upper + 1] + radiance[band, lower]
                total = total + radiance[band, lower + 1]
                index = total * np.float32(MAX_LINEAR_INDEX / SUPERSAMPLING**2) + np.float32(0.5)
                index = min(index, np.float32(MAX_LINEAR_INDEX))
                image[row, column, band] = LINEAR_TO_SRGB[np.uint32(index)]


@jit_inline
def _transform_points(matrix: np.ndarray, point: _LanePoints) -> _LanePoints:
    return (
        _apply_matrix_row(matrix, 0, point),
        _apply_matrix_row(matrix, 1, point),
        _apply_matrix_row(matrix, 2, point),
    )


@jit_inline
def _apply_matrix_row(matrix: np.ndarray, row: int, point: _LanePoints) -> _Lanes:
    x, y, z = point
    return x * matrix[row, 0] + y * matrix[row, 1] + z * matrix[row, 2] + matrix[row, 3]


@jit_inline
def _clamp_index(coordinate: _Lanes, size: Any) -> _Lanes:
    return min(max(floor(coordinate), 0), size - 1)
