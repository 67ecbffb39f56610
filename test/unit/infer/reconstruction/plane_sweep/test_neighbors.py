import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_infer.reconstruction.plane_sweep.constants import MAX_NEIGHBOR_COUNT
from deep_forest_infer.reconstruction.plane_sweep.neighbors import (
    LOOKAHEAD_VIEW_COUNT,
    NeighborSchedule,
    select_neighbors,
)


@given(st.integers(0, 10**6), st.integers(2, 200), st.floats(0.05, 2))
def test_select_neighbors_returns_distinct_other_views(seed, view_count, extent):
    camera_xy = np.random.default_rng(seed).uniform(0, extent, (view_count, 2))
    indices = select_neighbors(camera_xy, 0).tolist()
    assert len(indices) == len(set(indices) - {0}) <= MAX_NEIGHBOR_COUNT
    assert indices or np.linalg.norm(camera_xy[1:] - camera_xy[0], axis=1).min() >= 1.5


CAMERA = Camera.from_fov(400, 300, 70)
SCENE_DEPTH_M = 50


def schedule_poses(poses, history_view_count=60):
    """Return the schedule after all views, and the neighbours of the views that it finalized."""
    schedule = NeighborSchedule(SCENE_DEPTH_M, history_view_count)
    final_neighbors = {}
    for pose in poses:
        final_neighbors |= schedule.add_view(CAMERA, pose)
    return schedule, final_neighbors


def create_strip_poses(strip_count, view_count, strip_spacing_m, view_spacing_m):
    return [
        create_pose(NADIR_ROTATION, (strip * strip_spacing_m, view * view_spacing_m, 50))
        for strip in range(strip_count)
        for view in range(view_count)
    ]


def test_schedule_selects_neighbors_from_both_adjacent_strips_beyond_its_history():
    schedule, final_neighbors = schedule_poses(create_strip_poses(4, 40, 20, 12), 5)
    neighbors = (final_neighbors | schedule.open_neighbors)[60]
    assert {20, 59, 61, 100} <= set(neighbors)


def test_schedule_finalizes_dense_flight_and_forgets_old_views():
    schedule, final_neighbors = schedule_poses(create_strip_poses(1, 200, 0, 2), 30)
    assert list(final_neighbors) == list(range(200 - LOOKAHEAD_VIEW_COUNT))
    assert len(schedule.retained_indices) == 30 + LOOKAHEAD_VIEW_COUNT


def test_schedule_omits_close_view_that_looks_the_other_way():
    tilts = Rotation.from_euler("x", [[35], [-35], [35]], degrees=True).as_matrix()
    poses = [create_pose(tilt @ NADIR_ROTATION, (5 * x, 0, 50)) for x, tilt in enumerate(tilts)]
    schedule, _ = schedule_poses(poses)
    assert schedule.open_neighbors == {0: [2], 1: [], 2: [0]}


@given(st.integers(0, 10**6))
@settings(max_examples=10)
def test_schedule_retains_every_view_that_an_open_view_needs(seed):
    steps = np.random.default_rng(seed).normal(0, 9, (60, 2))
    poses = [create_pose(NADIR_ROTATION, (*xy, 50)) for xy in steps.cumsum(axis=0)]
    schedule, final_neighbors = schedule_poses(poses, 3)
    assert sorted([*final_neighbors, *schedule.open_neighbors]) == list(range(60))
    for index, neighbors in schedule.open_neighbors.items():
        assert index not in neighbors
        assert {index, *neighbors} <= set(schedule.retained_indices)
