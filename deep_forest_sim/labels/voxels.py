"""The plant area in each voxel, computed by clipping every triangle at the voxel boundaries."""

import numpy as np

from deep_forest_core.compute.jit import jit_inline, jit_kernel
from deep_forest_core.grid import MetricGrid
from deep_forest_sim.forest.stand import Stand

# The minimum contribution of a fragment, so that every voxel that a face touches is occupied.
_MIN_FRAGMENT_AREA_M2 = np.float32(1e-12)
# Six planes clip a triangle to at most nine vertices, but rounding can add more.
_MAX_POLYGON_VERTICES = 32
# Indices into the polygon buffer. Splitting a polygon writes the fragment to the next index.
_FACE_POLYGON = 0
_LAYER_POLYGON = 1
_ROW_POLYGON = 2
_VOXEL_POLYGON = 3
_TEMPORARY_POLYGON = 4

# A grid coordinate as a function of the barycentric u and v: its offset and its two slopes.
type _AffineFunction = tuple[float, float, float]


def compute_voxel_plant_area(stand: Stand, grid: MetricGrid, ground_z: np.ndarray) -> np.ndarray:
    """Compute the plant area in each voxel.

    Args:
        stand: The trees.
        grid: The voxels.
        ground_z: (y, x) ground height in metres. Voxels entirely below it are set to 0.

    Returns:
        (z, y, x) float32 plant area, in m².
    """
    plant_area = np.zeros(grid.shape, np.float32)
    world_to_grid = np.diag([1 / grid.voxel] * 3 + [1.0])[:3]
    world_to_grid[:, 3] = -np.divide(grid.origin, grid.voxel)
    xy_voxel_counts = grid.shape[2], grid.shape[1]
    for tree, mesh_to_grid in zip(stand.trees, world_to_grid @ stand.transforms, strict=True):
        mesh = stand.meshes[tree.mesh_index]
        radius = np.hypot(*np.abs(mesh.bounding_box[:, :2]).max(axis=0)) * tree.scale / grid.voxel
        base_xy = mesh_to_grid[:2, 3]
        if (base_xy > -radius).all() and (base_xy - radius < xy_voxel_counts).all():
            _accumulate_faces(
                mesh.vertices, mesh.faces, mesh.plant_area, mesh_to_grid, tree.scale**2, plant_area
            )
    for layer, top_z in zip(plant_area, grid.heights + grid.voxel / 2, strict=True):
        layer[ground_z >= top_z] = 0
    return plant_area


@jit_kernel
def _accumulate_faces(
    vertices: np.ndarray,
    faces: np.ndarray,
    face_areas: np.ndarray,
    mesh_to_grid: np.ndarray,
    area_scale: float,
    plant_area: np.ndarray,
) -> None:
    """Split each face into layers, rows and voxels, and add the fragments to `plant_area`.

    Faces are clipped in barycentric coordinates, where the area of a fragment is proportional to
    its fraction of the face.
    """
    points = np.empty((len(vertices), 3))
    for index in range(len(vertices)):
        x, y, z = vertices[index, 0], vertices[index, 1], vertices[index, 2]
        for axis in range(3):
            points[index, axis] = (
                mesh_to_grid[axis, 0] * x
                + mesh_to_grid[axis, 1] * y
                + mesh_to_grid[axis, 2] * z
                + mesh_to_grid[axis, 3]
            )
    polygons = np.empty((_TEMPORARY_POLYGON + 1, _MAX_POLYGON_VERTICES, 2))
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        x_function = _create_affine_function(points, a, b, c, 0)
        y_function = _create_affine_function(points, a, b, c, 1)
        z_function = _create_affine_function(points, a, b, c, 2)
        _set_vertex(polygons, _FACE_POLYGON, 0, 0.0, 0.0)
        _set_vertex(polygons, _FACE_POLYGON, 1, 1.0, 0.0)
        _set_vertex(polygons, _FACE_POLYGON, 2, 0.0, 1.0)
        face_vertex_count = 3
        face_area = face_areas[face] * area_scale
        first_z, last_z = _find_cell_range(polygons, _FACE_POLYGON, face_vertex_count, z_function)
        for iz in range(first_z, last_z + 1):
            face_vertex_count, layer_vertex_count = _split_polygon(
                polygons, _FACE_POLYGON, face_vertex_count, z_function, iz + 1, iz == last_z
            )
            if not 0 <= iz < plant_area.shape[0]:
                continue
            first_y, last_y = _find_cell_range(
                polygons, _LAYER_POLYGON, layer_vertex_count, y_function
            )
            for iy in range(first_y, last_y + 1):
                layer_vertex_count, row_vertex_count = _split_polygon(
                    polygons, _LAYER_POLYGON, layer_vertex_count, y_function, iy + 1, iy == last_y
                )
                if not 0 <= iy < plant_area.shape[1]:
                    continue
                first_x, last_x = _find_cell_range(
                    polygons, _ROW_POLYGON, row_vertex_count, x_function
                )
                for ix in range(first_x, last_x + 1):
                    row_vertex_count, voxel_vertex_count = _split_polygon(
                        polygons, _ROW_POLYGON, row_vertex_count, x_function, ix + 1, ix == last_x
                    )
                    if 0 <= ix < plant_area.shape[2]:
                        fraction = _compute_face_fraction(polygons, voxel_vertex_count)
                        plant_area[iz, iy, ix] += max(face_area * fraction, _MIN_FRAGMENT_AREA_M2)


@jit_inline
def _create_affine_function(
    points: np.ndarray, a: int, b: int, c: int, axis: int
) -> _AffineFunction:
    return points[a, axis], points[b, axis] - points[a, axis], points[c, axis] - points[a, axis]


@jit_inline
def _set_vertex(polygons: np.ndarray, polygon: int, index: int, u: float, v: float) -> None:
    polygons[polygon, index, 0] = u
    polygons[polygon, index, 1] = v


@jit_inline
def _get_vertex(polygons: np.ndarray, polygon: int, index: int) -> tuple[float, float]:
    return polygons[polygon, index, 0], polygons[polygon, index, 1]


@jit_inline
def _find_cell_range(
    polygons: np.ndarray, polygon: int, vertex_count: int, function: _AffineFunction
) -> tuple[int, int]:
    """Return the first and last cell index that a polygon covers along one axis."""
    if vertex_count == 0:
        return 0, -1
    minimum, maximum = np.inf, -np.inf
    for index in range(vertex_count):
        u, v = _get_vertex(polygons, polygon, index)
        coordinate = function[0] + function[1] * u + function[2] * v
        minimum, maximum = min(minimum, coordinate), max(maximum, coordinate)
    return int(np.floor(minimum)), int(np.floor(maximum))


@jit_inline
def _split_polygon(
    polygons: np.ndarray,
    polygon: int,
    vertex_count: int,
    function: _AffineFunction,
    boundary: int,
    is_last_cell: bool,
) -> tuple[int, int]:
    """Move the part of a polygon where `function` is below `boundary` to index `polygon + 1`.

    Returns:
        The vertex counts of the remainder and of the moved fragment.
    """
    fragment = polygon + 1
    copy_target = fragment if is_last_cell else _TEMPORARY_POLYGON
    for index in range(vertex_count):
        u, v = _get_vertex(polygons, polygon, index)
        _set_vertex(polygons, copy_target, index, u, v)
    if is_last_cell or vertex_count == 0:
        return 0, vertex_count
    remainder_count = fragment_count = 0
    u, v = _get_vertex(polygons, _TEMPORARY_POLYGON, vertex_count - 1)
    distance = function[0] - boundary + function[1] * u + function[2] * v
    for index in range(vertex_count):
        previous_u, previous_v, previous_distance = u, v, distance
        u, v = _get_vertex(polygons, _TEMPORARY_POLYGON, index)
        distance = function[0] - boundary + function[1] * u + function[2] * v
        # Vertices are always written and conditionally counted, since a branch would be
        # mispredicted half of the time.
        edge_fraction = previous_distance / (previous_distance - distance)
        crosses_boundary = (previous_distance < 0) != (distance < 0)
        crossing_u = previous_u + edge_fraction * (u - previous_u)
        crossing_v = previous_v + edge_fraction * (v - previous_v)
        _set_vertex(polygons, polygon, remainder_count, crossing_u, crossing_v)
        _set_vertex(polygons, fragment, fragment_count, crossing_u, crossing_v)
        remainder_count += crosses_boundary
        fragment_count += crosses_boundary
        _set_vertex(polygons, polygon, remainder_count, u, v)
        _set_vertex(polygons, fragment, fragment_count, u, v)
        remainder_count += distance >= 0
        fragment_count += distance < 0
    return remainder_count, fragment_count


@jit_inline
def _compute_face_fraction(polygons: np.ndarray, vertex_count: int) -> float:
    """Return the voxel fragment's fraction of its face, which is the shoelace sum in (u, v)."""
    total = 0.0
    previous_u, previous_v = _get_vertex(polygons, _VOXEL_POLYGON, vertex_count - 1)
    for index in range(vertex_count):
        u, v = _get_vertex(polygons, _VOXEL_POLYGON, index)
        total += previous_u * v - previous_v * u
        previous_u, previous_v = u, v
    return total
