"""The thesis's slab labels, from all intersections of the central camera's rays with plants."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from deep_forest_core.compute.jit import jit_kernel
from deep_forest_core.grid import FrustumGrid
from deep_forest_core.slabs import SLAB_BOTTOM_M, SLAB_SPACING_M, SLAB_THICKNESS_M
from deep_forest_sim.forest.mesh import Mesh
from deep_forest_sim.forest.srgb import SRGB_TO_LINEAR
from deep_forest_sim.forest.stand import Stand
from deep_forest_sim.render.raster import (
    NO_LEAF_OFFSETS,
    compute_box_corners,
    find_visible_boxes,
    project_vertices,
)

_DILATION_WINDOW_PX = 5
# Slabs overlap, so intersections are sorted into bins whose thickness is the slab spacing.
_BINS_PER_SLAB = round(SLAB_THICKNESS_M / SLAB_SPACING_M)


@dataclass(frozen=True, eq=False)
class RayIntersections:
    """All intersections of pixel rays with trees, including occluded ones, sorted by height bin.

    Attributes:
        frustum: The camera and the slab heights.
        height_bins: (intersection,) bin index, counted from SLAB_BOTTOM_M.
        pixel_indices: (intersection,) flat index of the pixel.
        face_indices: (intersection,) index into the concatenated faces of the stand's meshes.
    """

    frustum: FrustumGrid
    height_bins: np.ndarray
    pixel_indices: np.ndarray
    face_indices: np.ndarray

    @classmethod
    def from_stand(cls, stand: Stand, frustum: FrustumGrid) -> Self:
        """Intersect the ray through every pixel centre of `frustum` with the trees of `stand`."""
        width, height = frustum.camera.width, frustum.camera.height
        face_offsets = np.cumsum([0] + [len(mesh.faces) for mesh in stand.meshes])
        projections = frustum.camera.compute_projection(frustum.pose) @ stand.transforms
        mesh_indices = [tree.mesh_index for tree in stand.trees]
        box_corners = compute_box_corners(stand.meshes)[mesh_indices]
        tables = [np.empty((0, 3), np.int32)]
        for index in find_visible_boxes(projections @ box_corners, width, height):
            mesh = stand.meshes[mesh_indices[index]]
            scale, base_z = stand.transforms[index, 2, 2:]
            vertex_bins = (mesh.vertices[:, 2] * scale + (base_z - SLAB_BOTTOM_M)) / SLAB_SPACING_M
            screen_vertices = project_vertices(
                mesh.vertices, projections[index], 0, NO_LEAF_OFFSETS
            )
            table = _intersect_faces(screen_vertices, vertex_bins, mesh.faces, width, height)
            table[:, 2] += face_offsets[mesh_indices[index]]
            tables.append(table)
        height_bins, pixel_indices, face_indices = np.concatenate(tables).T
        order = np.argsort(height_bins.astype(np.int16), kind="stable")
        return cls(
            frustum, height_bins[order], pixel_indices[order].astype(np.intp), face_indices[order]
        )

    def compute_slabs(self) -> np.ndarray:
        """Return (slab, row, column) uint8 masks, as a camera with clip planes would render them.

        A value is 1 where the pixel's ray intersects plant surface inside the slab.
        """
        slabs = np.zeros(self.frustum.shape, np.uint8)
        for slab, selection in zip(slabs, self._iterate_slab_slices(), strict=True):
            slab.ravel()[self.pixel_indices[selection]] = 1
        return slabs

    def compute_reflectance(self, stand: Stand) -> np.ndarray:
        """Return the reflectance of the highest surface of `stand` in each slab, or 0 for none.

        Returns:
            (slab, row, column, 4) uint8 linear red, green, blue and NIR, in units of 1 / 255.
        """
        face_reflectance = np.concatenate(
            [np.empty((0, 4), np.uint8), *map(_compute_face_reflectance, stand.meshes)]
        )
        packed_values = face_reflectance.view(np.uint32)[self.face_indices, 0]
        slabs = np.zeros((*self.frustum.shape, 1), np.uint32)
        for slab, selection in zip(slabs, self._iterate_slab_slices(), strict=True):
            # Values are written in ascending height, so the highest one remains.
            slab.put(self.pixel_indices[selection], packed_values[selection])
        return slabs.view(np.uint8)

    def _iterate_slab_slices(self) -> Iterator[slice]:
        bottoms = self.frustum.heights - SLAB_THICKNESS_M / 2
        first_bins = np.round((bottoms - SLAB_BOTTOM_M) / SLAB_SPACING_M)
        starts, stops = np.searchsorted(self.height_bins, [first_bins, first_bins + _BINS_PER_SLAB])
        return map(slice, starts, stops)


def dilate_slabs(slabs: np.ndarray) -> np.ndarray:
    """Apply the slab label rule to (slab, row, column) uint8 masks in place, and return them.

    A sample is occupied if plant surface lies in the 5 × 5 pixels around it.
    """
    window = np.ones((_DILATION_WINDOW_PX, _DILATION_WINDOW_PX), np.uint8)
    for slab in slabs:
        slab[:] = cv2.dilate(slab, window)
    return slabs


def _compute_face_reflectance(mesh: Mesh) -> np.ndarray:
    """Return the (face, 4) uint8 mean of the texels at each face's vertices, and at least 1."""
    texture_size = len(mesh.texture)
    columns, rows = (mesh.uv * texture_size).astype(int).clip(0, texture_size - 1).T
    reflectance = SRGB_TO_LINEAR[mesh.texture[rows, columns]][mesh.faces.T].mean(axis=0)
    return np.asarray((255 * reflectance).round().clip(1, 255).astype(np.uint8))


@jit_kernel
def _intersect_faces(
    screen_vertices: np.ndarray, vertex_bins: np.ndarray, faces: np.ndarray, width: int, height: int
) -> np.ndarray:
    """Return (intersection, 3) int32 rows of height bin, flat pixel index and face index."""
    intersections = []
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        # The third coordinate, w, is the inverse depth.
        ax, ay, aw = screen_vertices[a, 0], screen_vertices[a, 1], screen_vertices[a, 2]
        bx, by, bw = screen_vertices[b, 0], screen_vertices[b, 1], screen_vertices[b, 2]
        cx, cy, cw = screen_vertices[c, 0], screen_vertices[c, 1], screen_vertices[c, 2]
        determinant = (bx - ax) * (cy - ay) - (cx - ax) * (by - ay)
        if determinant == 0 or min(aw, bw, cw) == 0:
            continue
        columns = _get_pixel_range(min(ax, bx, cx), max(ax, bx, cx), width)
        for row in _get_pixel_range(min(ay, by, cy), max(ay, by, cy), height):
            for column in columns:
                weight_b = ((column - ax) * (cy - ay) - (row - ay) * (cx - ax)) / determinant
                weight_c = ((row - ay) * (bx - ax) - (column - ax) * (by - ay)) / determinant
                weight_a = 1 - weight_b - weight_c
                if min(weight_b, weight_c, weight_a) < 0:
                    continue
                # Weighting by the inverse depths makes the interpolation perspective-correct.
                wa, wb, wc = weight_a * aw, weight_b * bw, weight_c * cw
                weighted_sum = wa * vertex_bins[a] + wb * vertex_bins[b] + wc * vertex_bins[c]
                height_bin = int(np.floor(weighted_sum / (wa + wb + wc)))
                intersections.append((height_bin, row * width + column, face))
    table = np.empty((len(intersections), 3), np.int32)
    for index, intersection in enumerate(intersections):
        table[index, 0], table[index, 1], table[index, 2] = intersection
    return table


@jit_kernel
def _get_pixel_range(minimum: float, maximum: float, size: int) -> range:
    return range(max(int(np.ceil(minimum)), 0), min(int(np.floor(maximum)) + 1, size))
