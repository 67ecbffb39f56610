"""A z-buffer rasteriser for many small triangles.

Buffers are shaped (block row, block column, 16), and one SIMD vector covers a block of 4 × 4
samples. They store inverse depth, so 0 means that no face covers a sample.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from deep_forest_core.compute.jit import jit_kernel
from deep_forest_core.compute.simd_f32 import LANE_COUNT, floor, lane_indices, load, store, where
from deep_forest_sim.forest.mesh import VERTICES_PER_LEAF, Mesh

# The side of a block, in samples. The kernels rely on BLOCK_SIZE ** 2 == LANE_COUNT.
BLOCK_SIZE = 4
# A face with a vertex that is closer to the camera is skipped.
NEAR_CLIP_M = 0.2
# The number of random wind offsets, which the leaves of a mesh use cyclically.
LEAF_OFFSET_COUNT = 256
NO_LEAF_OFFSETS = np.zeros((0, 3), np.float32)
# This tolerance closes the cracks that rounding would open between adjacent faces.
_MIN_BARYCENTRIC_WEIGHT = -1e-5


def compute_box_corners(meshes: Sequence[Mesh], margin: float = 0.0) -> np.ndarray:
    """Return (mesh, 4, 8) homogeneous bounding box corners, padded by `margin` metres."""
    boxes = (np.add(mesh.bounding_box, [[-margin], [margin]]) for mesh in meshes)
    corners = [list(itertools.product(*box.T, [1])) for box in boxes]
    return np.reshape(corners, (-1, 8, 4)).transpose(0, 2, 1)


def find_visible_boxes(projected_corners: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return the indices of the boxes that are not entirely outside one frustum plane.

    Args:
        projected_corners: (box, 3, 8) column × depth, row × depth and depth of each corner.
        width: The image width, in samples.
        height: The image height, in samples.
    """
    x, y, depth = projected_corners.transpose(1, 0, 2)
    is_outside = [
        x < -depth,
        y < -depth,
        x > width * depth,
        y > height * depth,
        depth < NEAR_CLIP_M,
    ]
    return np.flatnonzero(~np.all(is_outside, axis=2).any(axis=0))


@jit_kernel
def project_vertices(
    vertices: np.ndarray, projection: np.ndarray, moving_leaf_count: int, leaf_offsets: np.ndarray
) -> np.ndarray:
    """Project vertices to the image, after displacing the leaves.

    Args:
        vertices: (vertex, 3) float32 mesh coordinates, in metres.
        projection: (3, 4) matrix from mesh coordinates to column × depth, row × depth and depth.
        moving_leaf_count: The number of trailing leaves to displace.
        leaf_offsets: (LEAF_OFFSET_COUNT, 3) displacements in metres; unused without moving leaves.

    Returns:
        (vertex, 3) float32 column, row and inverse depth. All are 0 within NEAR_CLIP_M.
    """
    if moving_leaf_count:
        vertices = vertices.copy()
        first_leaf_vertex = len(vertices) - VERTICES_PER_LEAF * moving_leaf_count
        for index in range(VERTICES_PER_LEAF * moving_leaf_count):
            offset_index = (index // VERTICES_PER_LEAF) % LEAF_OFFSET_COUNT
            for axis in range(3):
                vertices[first_leaf_vertex + index, axis] += leaf_offsets[offset_index, axis]
    screen_vertices = np.empty((len(vertices), 3), np.float32)
    m00, m01, m02, m03 = projection[0]
    m10, m11, m12, m13 = projection[1]
    m20, m21, m22, m23 = projection[2]
    # LLVM vectorises the loop only with flat arrays.
    source, target = vertices.ravel(), screen_vertices.ravel()
    for index in range(len(vertices)):
        x, y, z = source[3 * index], source[3 * index + 1], source[3 * index + 2]
        depth = m20 * x + m21 * y + m22 * z + m23
        inverse_depth = 1 / depth if depth > NEAR_CLIP_M else 0.0
        target[3 * index] = (m00 * x + m01 * y + m02 * z + m03) * inverse_depth
        target[3 * index + 1] = (m10 * x + m11 * y + m12 * z + m13) * inverse_depth
        target[3 * index + 2] = inverse_depth
    return screen_vertices


@jit_kernel
def rasterize_faces(
    screen_vertices: np.ndarray,
    faces: np.ndarray,
    first_face_id: int,
    inverse_depths: np.ndarray,
    face_ids: np.ndarray,
) -> None:
    """Update both buffers in place wherever a face is nearer than their content.

    Args:
        screen_vertices: The result of `project_vertices`.
        faces: (face, 3) vertex indices.
        first_face_id: The ID of the first face; the others are numbered consecutively.
        inverse_depths: The float32 z-buffer, in 1 / metres.
        face_ids: The ID buffer. It is float32, but holds the bit patterns of 32-bit integers,
            which are only copied.
    """
    block_column_count = inverse_depths.shape[1]
    max_column = np.float32(block_column_count * BLOCK_SIZE - 1)
    max_row = np.float32(inverse_depths.shape[0] * BLOCK_SIZE - 1)
    lane_rows = floor(lane_indices() * (1 / BLOCK_SIZE))
    lane_columns = lane_indices() - lane_rows * BLOCK_SIZE
    for face in range(len(faces)):
        a, b, c = np.uint32(faces[face, 0]), np.uint32(faces[face, 1]), np.uint32(faces[face, 2])
        # The third coordinate, w, is the inverse depth.
        ax, ay, aw = screen_vertices[a, 0], screen_vertices[a, 1], screen_vertices[a, 2]
        bx, by, bw = screen_vertices[b, 0], screen_vertices[b, 1], screen_vertices[b, 2]
        cx, cy, cw = screen_vertices[c, 0], screen_vertices[c, 1], screen_vertices[c, 2]
        left = max(np.ceil(min(ax, bx, cx)), np.float32(0))
        right = min(max(ax, bx, cx), max_column)
        top = max(np.ceil(min(ay, by, cy)), np.float32(0))
        bottom = min(max(ay, by, cy), max_row)
        determinant = (bx - ax) * (cy - ay) - (cx - ax) * (by - ay)
        if (left > right) | (top > bottom) | (min(aw, bw, cw) == 0) | (determinant == 0):
            continue
        face_id_bits = np.int32(first_face_id + face).view(np.float32)
        scale = np.float32(1) / determinant
        b_gradient_x, b_gradient_y = (cy - ay) * scale, (ax - cx) * scale
        c_gradient_x, c_gradient_y = (ay - by) * scale, (bx - ax) * scale
        # A shift by 2 divides by BLOCK_SIZE.
        for block_row in range(int(top) >> 2, (int(bottom) >> 2) + 1):
            y = lane_rows + (np.float32(BLOCK_SIZE * block_row) - ay)
            for block_column in range(int(left) >> 2, (int(right) >> 2) + 1):
                x = lane_columns + (np.float32(BLOCK_SIZE * block_column) - ax)
                weight_b = x * b_gradient_x + y * b_gradient_y
                weight_c = x * c_gradient_x + y * c_gradient_y
                face_w = weight_b * (bw - aw) + (weight_c * (cw - aw) + aw)
                offset = (block_row * block_column_count + block_column) * LANE_COUNT
                stored_w = load(inverse_depths, offset)
                min_weight = min(min(weight_b, weight_c), 1 - weight_b - weight_c)
                is_visible = (min_weight > _MIN_BARYCENTRIC_WEIGHT) & (face_w > stored_w)
                store(inverse_depths, offset, where(is_visible, face_w, stored_w))
                store(face_ids, offset, where(is_visible, face_id_bits, load(face_ids, offset)))
