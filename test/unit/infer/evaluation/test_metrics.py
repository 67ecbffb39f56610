import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_forest_infer.evaluation.metrics import Score
from support.volumes import compute_iou


@pytest.fixture
def score():
    """3 true positives, 1 false positive, 2 false negatives and 4 true negatives."""
    probabilities = np.array([0.9, 0.8, 0.51, 0.5, np.nan, 0.7, 0.2, 0.1, 0, 0])
    return Score.from_probabilities(probabilities, np.arange(10) < 5, np.zeros(10))


def test_confusion_metrics_match_known_counts(score):
    assert score.compute_confusion().compute_metrics() == pytest.approx(
        {
            "IoU": 3 / 6,
            "precision": 3 / 4,
            "recall": 3 / 5,
            "Dice": 6 / 9,
            "specificity": 4 / 5,
            "accuracy": 7 / 10,
            "balanced accuracy": 7 / 10,
        }
    )


def test_occupied_fraction_and_volume_error_match_known_counts(score):
    assert (score.occupied_fraction, score.volume_error) == pytest.approx((0.5, 3.71 / 5 - 1))


def test_best_threshold_is_lowest_maximizer_of_iou(score):
    assert (score.best_iou, score.best_threshold) == pytest.approx((4 / 6, 0.2))


def test_iou_is_undefined_when_prediction_and_truth_are_empty():
    score = Score.from_probabilities(np.zeros(4), np.zeros(4, bool), np.zeros(4))
    assert np.isnan([score.iou, score.best_iou]).all()


def test_best_iou_is_zero_when_only_truth_is_empty():
    assert Score.from_probabilities(np.full(4, 0.3), np.zeros(4, bool), np.zeros(4)).best_iou == 0


@given(st.integers(0, 10**6), st.integers(1, 95), st.integers(0, 8))
def test_pooled_score_equals_iou_of_concatenated_samples(seed, threshold_percent, depth_m):
    rng = np.random.default_rng(seed)
    threshold = threshold_percent / 100
    probabilities = rng.random(600, np.float32)
    depths = rng.uniform(-3, 12, 600)
    occupied = rng.random(600) < probabilities

    score = Score.from_scores(
        Score.from_probabilities(probabilities[chunk], occupied[chunk], depths[chunk])
        for chunk in (slice(100), slice(100, None))
    )

    expected = compute_iou(probabilities > threshold, occupied)
    assert score.compute_confusion(threshold).iou == expected
    assert score.sweep_thresholds().iou[10 * threshold_percent] == expected
    predicted = probabilities > 0.5
    is_deep = depths >= depth_m
    expected = compute_iou(predicted[is_deep], occupied[is_deep])
    assert score.compute_confusion(min_depth_m=depth_m).iou == expected
    is_in_bin = np.floor(depths) == depth_m
    expected = compute_iou(predicted[is_in_bin], occupied[is_in_bin])
    assert score.compute_confusion_by_depth().iou[depth_m] == expected


@pytest.mark.parametrize("bias", [0, 0.2])
@given(seed=st.integers(0, 10**6))
@settings(max_examples=5)
def test_calibration_error_equals_probability_bias(seed, bias):
    rng = np.random.default_rng(seed)
    probabilities = rng.uniform(0.2, 1, 10**5)
    occupied = rng.random(10**5) < probabilities - bias
    score = Score.from_probabilities(probabilities, occupied, np.zeros(10**5))
    assert score.calibration_error == pytest.approx(bias, abs=0.01)
