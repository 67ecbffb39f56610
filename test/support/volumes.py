"""Scores and assertions for volumes."""

import numpy as np

from deep_forest_infer.evaluation.ground_truth import GroundTruth


def compute_iou(first, second):
    """Return the intersection over union of two boolean arrays."""
    intersection_count = np.count_nonzero(np.logical_and(first, second))
    return intersection_count / np.count_nonzero(np.logical_or(first, second))


def score_volume(volume, scene_directory):
    """Return the score of `volume` against the labels of a scene."""
    return GroundTruth.from_scene(scene_directory).score_prediction(volume)


def assert_same_unknown_voxels(actual, expected):
    """Assert equal coverage. Support is a threshold on the evidence, so rounding can flip it."""
    np.testing.assert_array_equal(actual.views, expected.views)
    assert (np.isnan(actual.occupancy) != np.isnan(expected.occupancy)).mean() < 2e-3


def assert_matches_offline(live, offline):
    """Assert that a live volume equals the offline volume up to rounding.

    A live survey counts rays from another origin, so a few voxels round differently.
    """
    assert compute_iou(live.occupancy > 0.5, offline.occupancy > 0.5) > 0.998
    assert_same_unknown_voxels(live, offline)
