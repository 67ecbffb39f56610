"""The branching skeleton of a tree. All shoots of one order are generated as one array."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deep_forest_sim.config.species import CrownConfig, ShootConfig, SpeciesConfig
from deep_forest_sim.forest.mesh import normalize_vectors

UP = np.array([0.0, 0.0, 1.0])
_GOLDEN_ANGLE_RAD = np.pi * (3 - np.sqrt(5))
_AZIMUTH_SIGMA_RAD = 0.35
_BRANCHING_ANGLE_SIGMA_DEG = 6
_TRUNK_SEGMENT_COUNT = 12
_LIMB_SEGMENT_COUNT = 5
_BRANCH_SEGMENT_COUNT = 2
_TWIG_SEGMENT_COUNT = 1
_TRUNK_LIFT = 0.25
_ROOT_FLARE_FACTOR = 1.35
_TIP_RADIUS_FRACTION = 0.18
_MIN_SHOOT_RADIUS_M = 0.008
_ENVELOPE_SAMPLE_COUNT = 160
# The number of children of a shoot is proportional to its length to this power.
_CHILD_COUNT_EXPONENT = 1.2


class ShootPoints(NamedTuple):
    """Points on shoots: (point, 3) positions and unit directions, and (point,) radii in metres."""

    positions: np.ndarray
    directions: np.ndarray
    radii: np.ndarray


@dataclass(frozen=True)
class Centerlines:
    """The polylines of all shoots of one branching order.

    Attributes:
        points: (shoot, joint, 3) positions, in metres.
        radii: (shoot, joint) radii, in metres.
    """

    points: np.ndarray
    radii: np.ndarray

    def interpolate_points(self, shoot_indices: np.ndarray, fractions: np.ndarray) -> ShootPoints:
        """Evaluate each of the (point,) shoots at the matching fraction of its length."""
        segment_count = self.radii.shape[1] - 1
        segments, remainders = np.divmod(fractions.clip(0, 0.999) * segment_count, 1)
        index = shoot_indices, segments.astype(int)
        steps = np.diff(self.points, axis=1)[index]
        return ShootPoints(
            self.points[index] + remainders[:, None] * steps,
            normalize_vectors(steps),
            self.radii[index] + remainders * np.diff(self.radii, axis=1)[index],
        )

    def sample_attachments(
        self, mean_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample stratified attachment points, with more of them on longer shoots.

        Args:
            mean_count: The mean number of points per shoot.
            rng: The source of the offset within each stratum.

        Returns:
            The (point,) shoot indices, and the (point,) fractions of the shoots' lengths.
        """
        lengths = np.linalg.norm(self.points[:, -1] - self.points[:, 0], axis=1)
        cumulative_weights = np.cumsum([0, *lengths**_CHILD_COUNT_EXPONENT])
        count = mean_count * len(lengths)
        samples = (np.arange(count) + rng.random(count)) / count * cumulative_weights[-1]
        coordinates = np.interp(samples, cumulative_weights, np.arange(len(cumulative_weights)))
        shoot_indices, fractions = np.divmod(coordinates, 1)
        return shoot_indices.astype(int), fractions


class TreeSkeleton(NamedTuple):
    """The centre lines of the four branching orders."""

    trunk: Centerlines
    limbs: Centerlines
    branches: Centerlines
    twigs: Centerlines


def generate_skeleton(
    species: SpeciesConfig, height: float, rng: np.random.Generator
) -> TreeSkeleton:
    """Generate a skeleton with its base at the origin, for a tree of `height` metres."""
    min_z = species.crown.lowest
    trunk = _generate_trunk(species, height, rng)
    limbs = _generate_limbs(trunk, species, height, rng)
    branches = _generate_shoots(limbs, species.branches, _BRANCH_SEGMENT_COUNT, min_z, rng)
    twigs = _generate_shoots(branches, species.twigs, _TWIG_SEGMENT_COUNT, min_z, rng)
    return TreeSkeleton(trunk, limbs, branches, twigs)


def compute_perpendicular_basis(axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two unit vectors that complete each (..., 3) unit axis to an orthonormal basis."""
    reference = np.where(np.abs(axes[..., 2:]) < 0.9, UP, (1.0, 0.0, 0.0))
    normals = normalize_vectors(np.cross(axes, reference))
    return normals, np.cross(axes, normals)


def _generate_trunk(species: SpeciesConfig, height: float, rng: np.random.Generator) -> Centerlines:
    points = _sample_random_walks(
        np.zeros((1, 3)),
        UP[None],
        np.array([height * species.trunk.top]),
        segment_count=_TRUNK_SEGMENT_COUNT,
        wobble=species.trunk.wobble,
        lift=_TRUNK_LIFT,
        rng=rng,
    )
    radii = _taper_radii(np.array([species.trunk.radius]), _TRUNK_SEGMENT_COUNT)
    radii[:, 0] *= _ROOT_FLARE_FACTOR
    return Centerlines(points, radii)


def _generate_limbs(
    trunk: Centerlines, species: SpeciesConfig, height: float, rng: np.random.Generator
) -> Centerlines:
    """Generate limbs of unit length, and scale each so that its branches reach the envelope."""
    config = species.limbs
    buds, _ = _sample_buds(trunk, config, rng)
    limb_count = len(buds.positions)
    unit_limbs = _sample_random_walks(
        np.zeros_like(buds.positions),
        buds.directions,
        np.ones(limb_count),
        segment_count=_LIMB_SEGMENT_COUNT,
        wobble=config.wobble,
        lift=config.lift,
        rng=rng,
    )
    distances = _compute_envelope_distance(buds.positions, unit_limbs[:, -1], species.crown, height)
    lengths = np.maximum(distances - 0.5 * species.branches.length, config.length)
    lengths *= rng.uniform(0.75, 1.08, limb_count)
    points = buds.positions[:, None] + unit_limbs * lengths[:, None, None]
    return Centerlines(points, _taper_radii(buds.radii, _LIMB_SEGMENT_COUNT))


def _compute_envelope_distance(
    origins: np.ndarray, directions: np.ndarray, crown: CrownConfig, height: float
) -> np.ndarray:
    """Return the distance along each ray at which it last leaves the crown envelope."""
    distances = np.linspace(0, height, _ENVELOPE_SAMPLE_COUNT)
    points = origins[:, None] + distances[:, None] * directions[:, None]
    # The profile coordinate is -1 at the crown base, 0 at the widest point and 1 at the top.
    profile_z = (points[..., 2] / height - crown.base) / (1 - crown.base) - crown.widest
    profile_z /= np.where(profile_z < 0, crown.widest, 1 - crown.widest)
    profile = np.maximum(1 - np.abs(profile_z) ** (2 - crown.cone), 0) ** crown.fullness
    is_inside = np.hypot(points[..., 0], points[..., 1]) < crown.radius * profile
    return (distances * is_inside).max(axis=1)


def _generate_shoots(
    parents: Centerlines,
    config: ShootConfig,
    segment_count: int,
    min_z: float,
    rng: np.random.Generator,
) -> Centerlines:
    """Generate branches or twigs, which are shorter towards the tip of their parent."""
    buds, fractions = _sample_buds(parents, config, rng)
    lengths = config.length * (1.25 - 0.5 * fractions) * rng.uniform(0.7, 1.3, len(fractions))
    points = _sample_random_walks(
        buds.positions,
        buds.directions,
        lengths,
        segment_count=segment_count,
        wobble=config.wobble,
        lift=config.lift,
        rng=rng,
    )
    points[..., 2] = np.maximum(points[..., 2], min_z)
    radii = _taper_radii(np.maximum(buds.radii, _MIN_SHOOT_RADIUS_M), segment_count)
    return Centerlines(points, radii)


def _sample_buds(
    parents: Centerlines, config: ShootConfig, rng: np.random.Generator
) -> tuple[ShootPoints, np.ndarray]:
    """Return the bases of child shoots in a spiral, and their fractions along the parents."""
    parent_indices, fractions = parents.sample_attachments(config.count, rng)
    parent_fractions = config.start + (1 - config.start) * fractions
    attachments = parents.interpolate_points(parent_indices, parent_fractions)
    mean_azimuths = _GOLDEN_ANGLE_RAD * np.arange(len(parent_indices))
    azimuths = rng.normal(mean_azimuths, _AZIMUTH_SIGMA_RAD)[:, None]
    mean_angles_deg = np.interp(fractions, (0, 1), config.angle)
    angles = np.radians(rng.normal(mean_angles_deg, _BRANCHING_ANGLE_SIGMA_DEG))[:, None]
    normals, binormals = compute_perpendicular_basis(attachments.directions)
    radial_directions = np.cos(azimuths) * normals + np.sin(azimuths) * binormals
    directions = np.cos(angles) * attachments.directions + np.sin(angles) * radial_directions
    buds = ShootPoints(attachments.positions, directions, attachments.radii * config.thickness)
    return buds, fractions


def _sample_random_walks(
    origins: np.ndarray,
    directions: np.ndarray,
    lengths: np.ndarray,
    *,
    segment_count: int,
    wobble: float,
    lift: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (shoot, joint, 3) polylines whose direction is perturbed at every joint."""
    points = [origins]
    for _ in range(segment_count):
        noise = rng.normal(0, wobble, origins.shape)
        directions = normalize_vectors(directions + noise + lift * UP)
        points.append(points[-1] + directions * lengths[:, None] / segment_count)
    return np.stack(points, axis=1)


def _taper_radii(base_radii: np.ndarray, segment_count: int) -> np.ndarray:
    return base_radii[:, None] * np.linspace(1, _TIP_RADIUS_FRACTION, segment_count + 1)
