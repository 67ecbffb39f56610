"""The correlation of two maps with unknown cells, at every shift within a radius."""

import numpy as np
from scipy import fft

MIN_OVERLAP_FRACTION = 0.5
"""A shift has a correlation only if the maps share this fraction of their largest overlap."""

_MIN_VARIANCE = 1e-6


def correlate_maps(reference: np.ndarray, moving: np.ndarray, radius: int) -> np.ndarray:
    """Return Pearson's correlation of the cells that two maps both know, for each shift.

    Args:
        reference: A (y, x) map, with NaN where it is unknown.
        moving: Another map on the same grid.
        radius: The largest shift along each axis, in cells.

    Returns:
        A (2 × radius + 1)² array, whose centre is no shift. Higher indices move `moving` to higher
        indices. It is 0 where the overlap is small, or either map is constant.
    """
    padded = np.pad(reference, radius, constant_values=np.nan)
    shape = [fft.next_fast_len(size, real=True) for size in padded.shape]
    reference_spectra, moving_spectra = (
        [
            fft.rfft2(np.isfinite(values) * np.nan_to_num(values).astype(float) ** power, shape)
            for power in range(3)
        ]
        for values in (padded, moving)
    )

    def sum_products(reference_power: int, moving_power: int) -> np.ndarray:
        spectrum = reference_spectra[reference_power] * moving_spectra[moving_power].conj()
        return np.asarray(fft.irfft2(spectrum, shape)[: 2 * radius + 1, : 2 * radius + 1])

    counts = sum_products(0, 0).clip(1)
    reference_means, moving_means = sum_products(1, 0) / counts, sum_products(0, 1) / counts
    covariances = sum_products(1, 1) / counts - reference_means * moving_means
    variances = np.array(
        [
            sum_products(2, 0) / counts - reference_means**2,
            sum_products(0, 2) / counts - moving_means**2,
        ]
    )
    is_defined = (counts >= MIN_OVERLAP_FRACTION * counts.max()) & (variances > _MIN_VARIANCE).all(
        0
    )
    return np.where(is_defined, covariances / np.sqrt(variances.clip(_MIN_VARIANCE).prod(0)), 0.0)


def locate_peaks(values: np.ndarray) -> np.ndarray:
    """Return the offsets, within half a cell, of the parabolas through (3, ...) values."""
    before, peak, after = values.astype(float)
    offsets = (after - before) / np.maximum(2 * (2 * peak - before - after), 1e-9)
    return np.asarray(offsets.clip(-0.499, 0.499))
