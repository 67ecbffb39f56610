"""Derives every occupancy metric from one histogram of sample counts.

A sample is a voxel, or a pixel of a slab in the frustum.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from deep_forest_core.volume.dense import OCCUPANCY_THRESHOLD

_THRESHOLD_STEP_COUNT = 1000
THRESHOLDS = np.arange(_THRESHOLD_STEP_COUNT + 1) / _THRESHOLD_STEP_COUNT
MAX_DILATION_STEPS = _THRESHOLD_STEP_COUNT - 1

# Number of 1 m bins below the canopy surface. The last bin includes all deeper samples.
_DEPTH_BIN_COUNT = 60
_CALIBRATION_BIN_COUNT = 10
# Samples counted at a time, which bounds the size of temporary arrays.
_CHUNK_SIZE = 2**20

# The CSV column of each field of StructureErrors.
STRUCTURE_ERROR_NAMES = ("plant area index error", "canopy height error", "ground error")


class StructureErrors(NamedTuple):
    """Errors of a volume's forest structure. Each is NaN if the volume lacks the variable.

    Attributes:
        plant_area_index: The signed relative error of the summed plant area.
        canopy_height: The median absolute error over columns, in metres.
        ground: The median absolute error over columns, in metres.
    """

    plant_area_index: float = np.nan
    canopy_height: float = np.nan
    ground: float = np.nan


_UNKNOWN_STRUCTURE_ERRORS = StructureErrors()


@dataclass(frozen=True)
class ConfusionMatrix:
    """Sample counts, as scalars or as arrays of one shape.

    A ratio with a zero denominator is NaN. That includes the IoU and Dice of two empty sets.
    """

    true_positives: np.ndarray
    false_positives: np.ndarray
    false_negatives: np.ndarray
    true_negatives: np.ndarray

    @property
    def iou(self) -> np.ndarray:
        """The intersection over union of the predicted and the true occupied samples."""
        error_count = self.false_positives + self.false_negatives
        return _compute_fraction(self.true_positives, error_count)

    def compute_metrics(self) -> dict[str, np.ndarray]:
        """Return the classification metrics, keyed by their CSV column names."""
        error_count = self.false_positives + self.false_negatives
        recall = _compute_fraction(self.true_positives, self.false_negatives)
        specificity = _compute_fraction(self.true_negatives, self.false_positives)
        return {
            "IoU": self.iou,
            "precision": _compute_fraction(self.true_positives, self.false_positives),
            "recall": recall,
            "Dice": _compute_fraction(2 * self.true_positives, error_count),
            "specificity": specificity,
            "accuracy": _compute_fraction(self.true_positives + self.true_negatives, error_count),
            "balanced accuracy": (recall + specificity) / 2,
        }


@dataclass(frozen=True)
class Score:
    """The histogram of one method's predictions. Histograms of several scenes can be pooled.

    Attributes:
        counts: Sample counts of shape (2, depth bin, threshold bin). The first index is 1 for
            occupied samples. Depth bin 0 is the air above the canopy, and bin 1 is the first metre
            below the canopy surface. The threshold bin is the number of THRESHOLDS that the
            probability exceeds.
        probability_sum: The sum of all predicted probabilities.
        is_dilated: Whether the thresholds encode dilation steps, from MAX_DILATION_STEPS down to
            0. The metrics are then taken at the step count with the best IoU.
        structure_errors: In a pooled score, the median of the scenes' absolute errors.
    """

    counts: np.ndarray
    probability_sum: float
    is_dilated: bool = False
    structure_errors: StructureErrors = _UNKNOWN_STRUCTURE_ERRORS

    @classmethod
    def from_probabilities(
        cls, probabilities: np.ndarray, occupied: np.ndarray, canopy_depth: np.ndarray
    ) -> Self:
        """Count predictions against the ground truth.

        Args:
            probabilities: Predicted occupancy of shape (sample,). NaN counts as 0.
            occupied: True occupancy of shape (sample,), boolean.
            canopy_depth: Metres below the canopy surface, of shape (sample,). Negative above it.
        """
        counts = np.zeros((2, _DEPTH_BIN_COUNT + 1, _THRESHOLD_STEP_COUNT + 1), int)
        probability_sum = 0.0
        for start in range(0, len(occupied), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            chunk_probabilities = np.nan_to_num(probabilities[chunk].astype(float)).clip(0, 1)
            depth_bins = np.floor(canopy_depth[chunk].clip(-1, _DEPTH_BIN_COUNT - 1)) + 1
            threshold_bins = np.ceil(chunk_probabilities * _THRESHOLD_STEP_COUNT)
            row_indices = occupied[chunk] * (_DEPTH_BIN_COUNT + 1.0) + depth_bins
            flat_indices = (row_indices * (_THRESHOLD_STEP_COUNT + 1) + threshold_bins).astype(int)
            counts += np.bincount(flat_indices, minlength=counts.size).reshape(counts.shape)
            probability_sum += chunk_probabilities.sum()
        return cls(counts, float(probability_sum))

    @classmethod
    def from_dilation_steps(
        cls, dilation_steps: np.ndarray, occupied: np.ndarray, canopy_depth: np.ndarray
    ) -> Self:
        """Count a dilation sweep against the ground truth.

        Args:
            dilation_steps: The number of steps that reaches each sample, of shape (sample,).
            occupied: As in `from_probabilities`.
            canopy_depth: As in `from_probabilities`.
        """
        remaining_steps = MAX_DILATION_STEPS + 0.5 - dilation_steps.astype(np.float32)
        probabilities = remaining_steps / _THRESHOLD_STEP_COUNT
        score = cls.from_probabilities(probabilities, occupied, canopy_depth)
        return replace(score, is_dilated=True)

    @classmethod
    def from_scores(cls, scores: Iterable["Score"]) -> Self:
        """Pool one or more scores of the same method by adding their counts."""
        first, *others = scores
        counts = sum((score.counts for score in others), first.counts)
        probability_sum = sum((score.probability_sum for score in others), first.probability_sum)
        errors = np.ma.masked_invalid([score.structure_errors for score in (first, *others)])
        median_errors = np.ma.median(np.abs(errors), axis=0).filled(np.nan)
        structure_errors = StructureErrors(*median_errors.tolist())
        return cls(counts, probability_sum, first.is_dilated, structure_errors)

    def compute_confusion(
        self, threshold: float | None = None, *, min_depth_m: int | None = None
    ) -> ConfusionMatrix:
        """Return the confusion matrix at one threshold.

        Args:
            threshold: A probability, rounded to 0.001. The default is `self.threshold`.
            min_depth_m: If set, count only samples at least this far below the canopy surface.
        """
        threshold_index = _get_threshold_index(self.threshold if threshold is None else threshold)
        first_bin = 0 if min_depth_m is None else min_depth_m + 1
        return _split_counts(self.counts[:, first_bin:].sum(axis=1), threshold_index)

    def compute_confusion_by_depth(self) -> ConfusionMatrix:
        """Return one confusion matrix for each metre below the canopy surface."""
        return _split_counts(self.counts[:, 1:], _get_threshold_index(self.threshold))

    def sweep_thresholds(self) -> ConfusionMatrix:
        """Return one confusion matrix for each of THRESHOLDS."""
        return _split_counts(self.counts.sum(axis=1), slice(None))

    def sweep_dilation_ious(self) -> np.ndarray:
        """Return the IoU of a dilated score after 0 to MAX_DILATION_STEPS steps."""
        return self.sweep_thresholds().iou[MAX_DILATION_STEPS::-1]

    def has_samples_below(self, min_depth_m: int) -> bool:
        """Return whether any sample lies at least `min_depth_m` below the canopy surface."""
        return bool(self.counts[:, min_depth_m + 1 :].any())

    @property
    def threshold(self) -> float:
        """The threshold at which the metrics are reported."""
        if self.is_dilated:
            return float(THRESHOLDS[MAX_DILATION_STEPS - self.best_dilation_steps])
        return OCCUPANCY_THRESHOLD

    @property
    def iou(self) -> float:
        """The IoU at `threshold`."""
        return float(self.compute_confusion().iou)

    @property
    def best_iou(self) -> float:
        """The maximum IoU over THRESHOLDS, ignoring those at which it is undefined."""
        return float(np.fmax.reduce(self.sweep_thresholds().iou))

    @property
    def best_threshold(self) -> float:
        """The lowest threshold that attains `best_iou`."""
        return float(THRESHOLDS[np.nan_to_num(self.sweep_thresholds().iou).argmax()])

    @property
    def best_dilation_steps(self) -> int:
        """The number of dilation steps that maximizes the IoU of a dilated score."""
        return int(np.nan_to_num(self.sweep_dilation_ious()).argmax())

    @property
    def occupied_fraction(self) -> float:
        """The fraction of occupied samples, which equals the IoU of predicting all as occupied."""
        return float(_compute_fraction(self.counts[1].sum(), self.counts[0].sum(), default=0))

    @property
    def calibration_error(self) -> float:
        """The expected calibration error over ten probability bins, or NaN if dilated."""
        if self.is_dilated:
            return np.nan
        empty_counts, occupied_counts = self.counts.sum(axis=1)
        bin_probabilities = (THRESHOLDS - 0.5 / _THRESHOLD_STEP_COUNT).clip(0)
        expected_counts = (empty_counts + occupied_counts) * bin_probabilities
        lower_edges = np.maximum(np.arange(_THRESHOLD_STEP_COUNT + 1) - 1, 0)
        calibration_bins = lower_edges * _CALIBRATION_BIN_COUNT // _THRESHOLD_STEP_COUNT
        bin_errors = np.bincount(calibration_bins, expected_counts - occupied_counts)
        return float(np.abs(bin_errors).sum() / max(self.counts.sum(), 1))

    @property
    def air_occupied_fraction(self) -> float:
        """The false positive rate of the samples above their column's highest plant."""
        confusion = _split_counts(self.counts[:, 0], _get_threshold_index(self.threshold))
        return float(_compute_fraction(confusion.false_positives, confusion.true_negatives))

    @property
    def volume_error(self) -> float:
        """The signed relative error of the summed probability against the occupied count."""
        occupied_count = self.counts[1].sum()
        if not occupied_count:
            return np.nan
        if self.is_dilated:
            confusion = self.compute_confusion()
            predicted_count = confusion.true_positives + confusion.false_positives
            return float(predicted_count / occupied_count - 1)
        return float(self.probability_sum / occupied_count - 1)


def _get_threshold_index(threshold: float) -> int:
    return round(threshold * _THRESHOLD_STEP_COUNT)


def _split_counts(counts: np.ndarray, threshold_index: int | slice) -> ConfusionMatrix:
    """Split `counts`, of shape (2, ..., threshold bin), into negative and positive predictions."""
    negative_counts = counts.cumsum(axis=-1)
    positive_counts = negative_counts[..., -1:] - negative_counts
    true_negatives, false_negatives = negative_counts[..., threshold_index]
    false_positives, true_positives = positive_counts[..., threshold_index]
    return ConfusionMatrix(true_positives, false_positives, false_negatives, true_negatives)


def _compute_fraction(
    count: np.ndarray, other_count: np.ndarray, *, default: float = np.nan
) -> np.ndarray:
    """Return count / (count + other_count), or `default` where that sum is 0."""
    total_count = count + other_count
    return np.where(total_count > 0, count / np.maximum(total_count, 1), default)
