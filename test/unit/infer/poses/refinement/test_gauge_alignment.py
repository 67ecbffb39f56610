import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import NADIR_ROTATION, create_pose
from deep_forest_infer.poses.refinement.gauge_alignment import fit_gauge_alignment


def test_fit_gauge_alignment_recovers_frame_and_mount_offset():
    stamps = np.arange(24.0)
    positions = np.column_stack([stamps % 6 * 3, stamps // 6 * 3, np.full(24, 30)])
    true_poses = np.array([create_pose(NADIR_ROTATION, position) for position in positions])
    mount = Rotation.from_euler("x", 5, degrees=True).as_matrix()
    gauge = create_pose(Rotation.from_rotvec((0.3, -0.2, 1)).as_matrix(), (50, -20, 7))
    adjusted_poses = gauge @ true_poses
    adjusted_poses[:, :3, 3] *= 0.1

    alignment = fit_gauge_alignment(adjusted_poses, true_poses @ create_pose(mount, 0), stamps)

    np.testing.assert_allclose(alignment.poses, true_poses, atol=0.01)
    assert alignment.mount_offset_deg == pytest.approx(5, abs=0.05)
    assert alignment.time_offset_s == pytest.approx(0, abs=0.005)
