"""Textured triangle meshes. Every face is opaque and double-sided."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

VERTICES_PER_LEAF = 4
FACES_PER_LEAF = 2


class Surface(NamedTuple):
    """A part of a mesh, without its texture. The arrays are shaped as in `Mesh`."""

    vertices: np.ndarray
    faces: np.ndarray
    uv: np.ndarray


@dataclass(frozen=True, eq=False)
class Mesh:
    """A triangle mesh with one square texture.

    Attributes:
        vertices: (vertex, 3) float32 positions, in metres.
        faces: (face, 3) int32 vertex indices.
        uv: (vertex, 2) float32 texture column and row, from 0 to 1.
        texture: (row, column, 4) uint8 red, green, blue and NIR, all sRGB-encoded.
        tube_face_count: The number of leading faces that form closed tubes.
        leaf_count: The number of leaves, which occupy the trailing vertices and faces.
    """

    vertices: np.ndarray
    faces: np.ndarray
    uv: np.ndarray
    texture: np.ndarray
    tube_face_count: int = 0
    leaf_count: int = 0

    @classmethod
    def from_surfaces(
        cls,
        surfaces: Sequence[Surface],
        texture: np.ndarray,
        *,
        tube_face_count: int = 0,
        leaf_count: int = 0,
    ) -> Self:
        """Concatenate `surfaces` in order into one mesh."""
        offsets = np.cumsum([0] + [len(surface.vertices) for surface in surfaces[:-1]])
        faces = [surface.faces + offset for surface, offset in zip(surfaces, offsets, strict=True)]
        return cls(
            np.concatenate([surface.vertices for surface in surfaces], dtype=np.float32),
            np.concatenate(faces, dtype=np.int32),
            np.concatenate([surface.uv for surface in surfaces], dtype=np.float32),
            texture,
            tube_face_count,
            leaf_count,
        )

    @cached_property
    def _edge_cross_products(self) -> np.ndarray:
        a, b, c = self.vertices[self.faces.T]
        return np.cross(b - a, c - a)

    @property
    def face_normals(self) -> np.ndarray:
        """The (face, 3) unit normals."""
        return normalize_vectors(self._edge_cross_products)

    @cached_property
    def plant_area(self) -> np.ndarray:
        """The (face,) area in m²: by convention, one side of a leaf and half of a wood surface."""
        area = np.linalg.norm(self._edge_cross_products, axis=1) / 2
        area[: self.tube_face_count] /= 2
        return np.asarray(area)

    @cached_property
    def bounding_box(self) -> np.ndarray:
        """The (2, 3) minimum and maximum corners, in metres."""
        columns = self.vertices.T
        return np.array(
            [[column.min() for column in columns], [column.max() for column in columns]]
        )

    def subsample_leaves(self, keep_probability: float, rng: np.random.Generator) -> Self:
        """Return a copy that retains each leaf with `keep_probability`."""
        wood_vertex_count = len(self.vertices) - VERTICES_PER_LEAF * self.leaf_count
        leaf_mask = rng.random(self.leaf_count) < keep_probability
        vertex_mask = np.concatenate(
            [np.ones(wood_vertex_count, bool), np.repeat(leaf_mask, VERTICES_PER_LEAF)]
        )
        leaf_count = int(np.count_nonzero(leaf_mask))
        # All leaves have the same topology, so truncating the faces reindexes the remaining ones.
        face_count = len(self.faces) - FACES_PER_LEAF * (self.leaf_count - leaf_count)
        return replace(
            self,
            vertices=self.vertices[vertex_mask],
            faces=self.faces[:face_count],
            uv=self.uv[vertex_mask],
            leaf_count=leaf_count,
        )


def triangulate_grids(points: np.ndarray, uv: np.ndarray) -> Surface:
    """Split every cell of some regular grids into two triangles.

    Args:
        points: (grid, row, column, 3) positions, in metres.
        uv: Texture coordinates that broadcast to (grid, row, column, 2).
    """
    indices = np.arange(points[..., 0].size).reshape(points.shape[:3])
    a, b, c, d = indices[:, :-1, :-1], indices[:, :-1, 1:], indices[:, 1:, 1:], indices[:, 1:, :-1]
    faces = np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)
    vertex_uv = np.broadcast_to(uv, (*indices.shape, 2)).reshape(-1, 2)
    return Surface(points.reshape(-1, 3), faces, vertex_uv)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale vectors along the last axis to unit length. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
