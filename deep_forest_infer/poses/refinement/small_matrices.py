"""Products of many small float64 matrices, for which NumPy would make one BLAS call each."""

from typing import Any

import numpy as np

from deep_forest_core.compute.jit import jit_kernel


def multiply_indexed(left: np.ndarray, right: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `left @ right[indices]`, for `left` of shape (n, 2, 3) and `right` of (m, 3, k)."""
    products = np.empty((len(left), 2, right.shape[2]))
    _multiply_indexed(np.ascontiguousarray(left), np.ascontiguousarray(right), indices, products)
    return products


def sum_products(incidence: Any, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Sum the products leftᵀ right of (n, 2, k) arrays over each row of a CSR `incidence`."""
    sums = np.zeros((incidence.shape[0], left.shape[2], right.shape[2]))
    left, right = np.ascontiguousarray(left), np.ascontiguousarray(right)
    _accumulate_products(incidence.indptr, incidence.indices, left, right, sums)
    return sums


@jit_kernel
def _multiply_indexed(
    left: np.ndarray, right: np.ndarray, indices: np.ndarray, products: np.ndarray
) -> None:
    for item in range(len(left)):
        for row in range(2):
            for column in range(right.shape[2]):
                total = 0.0
                for axis in range(3):
                    total += left[item, row, axis] * right[indices[item], axis, column]
                products[item, row, column] = total


@jit_kernel
def _accumulate_products(
    starts: np.ndarray, members: np.ndarray, left: np.ndarray, right: np.ndarray, sums: np.ndarray
) -> None:
    for group in range(len(sums)):
        for member in members[starts[group] : starts[group + 1]]:
            for row in range(sums.shape[1]):
                x_factor, y_factor = left[member, 0, row], left[member, 1, row]
                for column in range(sums.shape[2]):
                    sums[group, row, column] += (
                        x_factor * right[member, 0, column] + y_factor * right[member, 1, column]
                    )
