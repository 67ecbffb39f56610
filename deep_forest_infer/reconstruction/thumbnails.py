"""Cross-correlation of whole thumbnails, which finds image shifts even if the poses are poor."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from scipy import fft

from deep_forest_core.camera import Camera
from deep_forest_core.flight import View

MIN_THUMBNAIL_SIZE_PX = 40  # Of the shorter side.
_MIN_OVERLAP_FRACTION = 0.25
_HIGH_PASS_SIGMA_PX = 3
_CONTRAST_SIGMA_PX = 4


def compute_correlation_size(view: View) -> int:
    """Return an FFT size for thumbnails like `view`: nearly twice its size, and fast."""
    return 2 * int(fft.next_fast_len(max(view.image.shape[:2]) * 7 // 8 + 1, real=True))


class Thumbnail:
    """The spectrum of a small nadir image, for correlation with others of the same focal length.

    Args:
        camera: The camera of a coarse level of a pyramid.
        image: That level's (row, column, 3) image.
        mask: Its (row, column) mask.
        correlation_size: The result of `compute_correlation_size`, the same for all thumbnails.
    """

    def __init__(self, camera: Camera, image: np.ndarray, mask: Any, correlation_size: int) -> None:
        brightness = image[..., 0]
        detail = brightness - cv2.GaussianBlur(brightness, (0, 0), _HIGH_PASS_SIGMA_PX)
        detail *= mask
        power = cv2.GaussianBlur(detail**2, (0, 0), _CONTRAST_SIGMA_PX)
        detail /= np.sqrt(power + 0.1 * power.mean() + 1e-30)
        self._spectra = fft.rfft2(
            np.array([detail, mask], np.float32), (correlation_size, correlation_size)
        )
        self._principal_point = np.array([camera.cx, camera.cy])
        self._area_px = int(mask.sum())
        self._correlation_size = correlation_size

    def correlate_with(self, other: "Thumbnail") -> tuple[np.ndarray, np.ndarray]:
        """Correlate this thumbnail with `other` at every shift.

        Returns:
            The (row, column) correlation, in standard deviations of that of unrelated images, and
            the column and row at which the shift is zero.
        """
        products, overlap = fft.fftshift(fft.irfft2(self._spectra.conj() * other._spectra), (1, 2))
        has_overlap = overlap > _MIN_OVERLAP_FRACTION * self._area_px
        scores = has_overlap * products / np.sqrt(np.maximum(overlap, 1))
        return scores, self._correlation_size // 2 + other._principal_point - self._principal_point


class PairCorrelations:
    """The correlations of pairs of thumbnails, compared with the shifts that their poses predict.

    Args:
        pairs: The thumbnails to correlate.
        parallax: (pair, 2) baseline times focal length, which is the shift in pixels at depth 1.
    """

    def __init__(self, pairs: Sequence[tuple[Thumbnail, Thumbnail]], parallax: np.ndarray) -> None:
        scores, origins = zip(
            *(first.correlate_with(second) for first, second in pairs), strict=True
        )
        self._scores = np.array(scores)
        self._origins = np.array(origins)
        self._parallax = parallax

    def score_depths(self, depths: np.ndarray, tolerance_px: int) -> np.ndarray:
        """Return the (depth, pair) best correlation within `tolerance_px` of the prediction."""
        window = np.ones((2 * tolerance_px + 1,) * 2, np.uint8)
        local_maxima = np.array([cv2.dilate(scores, window) for scores in self._scores])
        positions = self._predict_peaks(depths).round().clip(0, local_maxima.shape[1] - 1)
        columns, rows = np.moveaxis(positions.astype(int), -1, 0)
        return np.asarray(local_maxima[np.arange(len(local_maxima)), rows, columns])

    def measure_shift_errors(self, depth: float, tolerance_px: int) -> np.ndarray:
        """Return the (pair, 2) offsets, in pixels, of the peaks from their predicted positions.

        A Gaussian prior that scales with `tolerance_px` favours peaks near the prediction.
        """
        predicted = self._predict_peaks(np.array([depth]))[0]
        indices = np.arange(self._scores.shape[1])
        squared_x, squared_y = np.moveaxis((indices[:, None] - predicted[:, None]) ** 2, -1, 0)
        squared_distances = squared_x[:, None] + squared_y[:, :, None]
        prior = np.exp(squared_distances / (-4 * tolerance_px**2), dtype=np.float32)
        flat_peaks = (self._scores * prior).reshape(len(prior), -1).argmax(axis=1)
        rows, columns = np.divmod(flat_peaks, len(indices))
        return np.asarray(np.stack([columns, rows], axis=1) - predicted)

    def _predict_peaks(self, depths: np.ndarray) -> np.ndarray:
        return np.asarray(self._origins - self._parallax / depths[:, None, None])
