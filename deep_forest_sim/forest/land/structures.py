"""The meshes of buildings and cars, in world coordinates."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from deep_forest_sim.config.enums import RoofShape
from deep_forest_sim.forest.land.paving import create_rotation
from deep_forest_sim.forest.land.roofs import (
    ROOF_V_LIMIT,
    generate_building_texture,
    sample_paint_color,
)
from deep_forest_sim.forest.mesh import Mesh, Surface, triangulate_grids

# A closed loop around the unit square.
_LOOP = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)], float)
_MIN_EAVES_HEIGHT_M = 2.0
_PITCH_RANGE_DEG = (12, 48)
_TEXTURE_SIZE_RANGE = (48, 512)
_PAVILION_MAX_WIDTH_M = 12
_PAVILION_PROBABILITY = 0.3
_POST_HALF_SIZE_M = 0.12
_CAR_HALF_SIZE_M = np.array([0.88, 2.15])
_CAR_PALETTE_SIZE = 16
_CAR_GLASS_COLOR = (34, 40, 48, 40)


@dataclass(frozen=True, eq=False)
class Footprint:
    """A rotated rectangle on the ground.

    Attributes:
        center: (2,) world x and y, in metres.
        half_size: (2,) half of the sides along its own axes, in metres.
        yaw: The rotation about the vertical, in radians.
    """

    center: np.ndarray
    half_size: np.ndarray
    yaw: float

    def convert_to_world(self, points: np.ndarray) -> np.ndarray:
        """Convert (..., 2) offsets along its own axes to world x and y."""
        return np.asarray(points @ create_rotation(self.yaw).T + self.center)

    def compute_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the distance of (..., 2) world `points` from the rectangle, or 0 inside it."""
        offsets = np.abs((points - self.center) @ create_rotation(self.yaw)) - self.half_size
        return np.asarray(np.linalg.norm(offsets.clip(0, None), axis=-1))

    def list_sample_points(self) -> np.ndarray:
        """Return a (point, 2) lattice of world positions that includes the corners."""
        steps = np.linspace(-1, 1, 9)
        return self.convert_to_world(np.array(list(product(steps, steps))) * self.half_size)


def build_building(
    footprint: Footprint,
    z_levels: tuple[float, float, float],
    roof: RoofShape,
    texel_size: float,
    rng: np.random.Generator,
) -> Mesh:
    """Build a house or an open pavilion, whose ridge follows the first axis of `footprint`.

    Args:
        footprint: The outline of the roof. Its first side is the longer one.
        z_levels: The lowest ground, the highest ground and the top of the building, in metres.
        roof: The shape of the roof.
        texel_size: The preferred side of a texel, in metres.
        rng: The source of the proportions and of the texture.
    """
    bottom_z, floor_z, top_z = z_levels
    half_size = footprint.half_size
    max_rise = top_z - floor_z - _MIN_EAVES_HEIGHT_M
    if roof is RoofShape.FLAT:
        rise, ridge_half_size = min(rng.uniform(0, 2), max_rise), half_size
    else:
        rise = min(half_size[1] * np.tan(np.radians(rng.uniform(*_PITCH_RANGE_DEG))), max_rise)
        ridge_half_size = np.array([half_size[0] - half_size[1] * (roof is RoofShape.HIPPED), 0])
    eaves_z = top_z - rise
    ridge_z = eaves_z if roof is RoofShape.FLAT else top_z

    # Each part is a sequence of rectangular rings: their centre, half size and z.
    origin = np.zeros(2)
    roof_parts = [[(origin, half_size, eaves_z), (origin, ridge_half_size, ridge_z)]]
    if roof is RoofShape.FLAT:
        roof_parts = [[(origin, half_size, eaves_z), (origin, origin, eaves_z)]]
        for _ in range(rng.integers(0, 5)):  # Ventilation units and stair heads.
            center, unit_size = rng.uniform((-0.7, 0.03), (0.7, 0.2), (2, 2)).T * half_size
            unit_z = rng.uniform(eaves_z, top_z)
            rings = (unit_size, eaves_z), (unit_size, unit_z), (origin, unit_z)
            roof_parts.append([(center, *ring) for ring in rings])
    wall_size = half_size - rng.uniform(0, 0.5)
    wall_outlines = [(origin, wall_size)]
    if 2 * half_size[0] < _PAVILION_MAX_WIDTH_M and rng.random() < _PAVILION_PROBABILITY:
        post_size = np.full(2, _POST_HALF_SIZE_M)
        wall_outlines = [(corner * (wall_size - post_size), post_size) for corner in _LOOP[:4]]

    surfaces = []
    for part in roof_parts:
        points = _create_rings(part)
        uv = (points[..., :2] / half_size + 1) / 2 * (1, ROOF_V_LIMIT - 0.02)
        surfaces.append(_triangulate_part(footprint, points, uv))
    wall_uv = np.dstack(np.meshgrid([0, 1, 0, 1, 0], [ROOF_V_LIMIT + 0.03, 1]))
    for outline in wall_outlines:
        points = _create_rings([(*outline, bottom_z), (*outline, eaves_z)])
        surfaces.append(_triangulate_part(footprint, points, wall_uv))
    texture_size = int(np.clip(2 * np.sqrt(half_size.prod()) / texel_size, *_TEXTURE_SIZE_RANGE))
    return Mesh.from_surfaces(surfaces, generate_building_texture(2 * half_size, texture_size, rng))


def build_cars(positions: np.ndarray, yaw: float, rng: np.random.Generator) -> Mesh:
    """Build one mesh of cars at (car, 3) ground `positions`, across the direction `yaw`."""
    palette = np.array([sample_paint_color(rng) for _ in range(_CAR_PALETTE_SIZE)], np.uint8)
    palette[0] = _CAR_GLASS_COLOR
    origin = np.zeros(2)
    surfaces = []
    for x, y, z in positions:
        body_size = _CAR_HALF_SIZE_M * rng.uniform(0.88, 1.1)
        footprint = Footprint(np.array([x, y]), body_size, yaw + rng.normal(0, 0.04))
        cabin_center = np.array([0, rng.uniform(-0.4, 0.4)])
        cabin_size, roof_size = body_size * (0.95, 0.62), body_size * (0.78, 0.36)
        waist_z, roof_z = z + 0.9, z + rng.uniform(1.35, 1.9)
        paint_index = rng.integers(1, _CAR_PALETTE_SIZE)
        body = [(origin, body_size, z), (origin, body_size, waist_z), (origin, origin, waist_z)]
        windows = [(cabin_center, cabin_size, waist_z), (cabin_center, roof_size, roof_z)]
        roof = [windows[1], (cabin_center, origin, roof_z)]
        for part, color_index in ((body, paint_index), (windows, 0), (roof, paint_index)):
            uv = np.full(2, (color_index + 0.5) / _CAR_PALETTE_SIZE)
            surfaces.append(_triangulate_part(footprint, _create_rings(part), uv))
    return Mesh.from_surfaces(surfaces, np.tile(palette, (_CAR_PALETTE_SIZE, 1, 1)))


def _create_rings(rings: list[tuple[np.ndarray, np.ndarray, float]]) -> np.ndarray:
    """Return (ring, 5, 3) closed rectangles, each from its centre, half size and z."""
    return np.array(
        [
            np.column_stack([center + _LOOP * half_size, np.full(len(_LOOP), z)])
            for center, half_size, z in rings
        ]
    )


def _triangulate_part(footprint: Footprint, points: np.ndarray, uv: np.ndarray) -> Surface:
    """Connect the rings of `_create_rings`, without the faces that a ridge or an apex collapses."""
    world_points = np.dstack([footprint.convert_to_world(points[..., :2]), points[..., 2]])
    surface = triangulate_grids(world_points[None], uv)
    a, b, c = surface.vertices[surface.faces.T]
    return surface._replace(faces=surface.faces[np.cross(b - a, c - a).any(axis=1)])
