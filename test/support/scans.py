"""Builders of synthetic lidar scans."""

import numpy as np

CROWN_RADIUS_M = 1.5
STEM_RADIUS_M = 0.12


def sample_tree_points(height=10.0, base=(0, 0, 0), seed=0, point_count=6000):
    """Return the (point, 3) scan of a vertical stem below a spherical crown."""
    rng = np.random.default_rng(seed)
    directions = rng.normal(size=(point_count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    crown = directions * CROWN_RADIUS_M * rng.random((point_count, 1)) ** (1 / 3)
    crown[:, 2] += height - CROWN_RADIUS_M
    angles = rng.uniform(0, 2 * np.pi, point_count // 4)
    stem_z = np.linspace(0, height - 2 * CROWN_RADIUS_M, len(angles))
    stem = np.column_stack([STEM_RADIUS_M * np.cos(angles), STEM_RADIUS_M * np.sin(angles), stem_z])
    return np.concatenate([crown, stem]) + base


def write_scan(path, points, classes=0, *, scale=0.001, records=()):
    """Write (point, 3) `points` to a LAS or LAZ file with variable-length `records`."""
    import laspy

    header = laspy.LasHeader(point_format=0, version="1.2")
    header.scales = np.broadcast_to(scale, 3).astype(float)
    header.offsets = points.min(axis=0) if len(points) else np.zeros(3)
    header.vlrs.extend(records)
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = points.T
    cloud.classification = np.broadcast_to(classes, len(points)).astype(np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    cloud.write(path, laz_backend=laspy.LazBackend.Lazrs)
    return path
