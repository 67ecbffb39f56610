"""The Lucas-Kanade alignment of one view's neighbours, on the CPU."""

from typing import Any

import numpy as np

from deep_forest_core.compute.jit import jit_inline, jit_kernel
from deep_forest_infer.reconstruction.plane_sweep.geometry import NeighborGeometry, project_ray

F32: Any = np.float32
MAX_ITERATIONS = 3
CONVERGED_STEP_PX = 0.1
OCCLUSION_RESIDUAL = 14.0  # A larger feature difference is more likely an occlusion.
DAMPING = 20.0


@jit_kernel
def estimate_misalignments(
    reference_features: np.ndarray,
    neighbor_features: tuple[np.ndarray, ...],
    samples: np.ndarray,
    depth: np.ndarray,
    geometry: NeighborGeometry,
) -> np.ndarray:
    """Register each neighbour to the reference view by the Lucas-Kanade method.

    Args:
        reference_features: (3, row, column) uint8, unpadded.
        neighbor_features: The same for the neighbours in `geometry`. Further ones are ignored.
        samples: (sample, 2) rows and columns, none of them on the border.
        depth: (row, column) depth of the reference view, in metres.
        geometry: The geometry with the current corrections.

    Returns:
        The (neighbor, 2, 3) increments of the corrections, in pixels.
    """
    rays, matches = np.zeros((len(samples), 2)), np.zeros((len(samples), 2))
    increments = np.zeros((len(geometry.baselines), 2, 3))
    pixel_to_ray = geometry.pixel_to_ray
    for neighbor in range(len(increments)):
        for index in range(len(samples)):
            row, column = samples[index, 0], samples[index, 1]
            u = pixel_to_ray[0, 0] * column + pixel_to_ray[0, 2]
            v = pixel_to_ray[1, 1] * row + pixel_to_ray[1, 2]
            x, y = project_ray(geometry, neighbor, (u, v, 1.0), 1 / depth[row, column])
            rays[index, 0], rays[index, 1], matches[index, 0], matches[index, 1] = u, v, x, y
        increment = increments[neighbor]
        for _ in range(MAX_ITERATIONS):
            normal_matrix, gradient = _build_normal_equations(
                reference_features, neighbor_features[neighbor], samples, rays, matches, increment
            )
            _solve_in_place(normal_matrix, gradient)
            max_step = 0.0
            for index in range(len(gradient)):
                increment[index // 3, index % 3] += gradient[index]
                max_step = max(max_step, abs(gradient[index]))
            if max_step < CONVERGED_STEP_PX:
                break
    return increments


@jit_inline
def _solve_in_place(matrix: np.ndarray, vector: np.ndarray) -> None:
    """Solve a positive definite system into `vector`. `np.linalg.solve` compiles slowly."""
    for pivot in range(len(vector)):
        for row in range(len(vector)):
            if row != pivot:
                factor = matrix[row, pivot] / matrix[pivot, pivot]
                vector[row] -= factor * vector[pivot]
                for column in range(pivot, len(vector)):
                    matrix[row, column] -= factor * matrix[pivot, column]
    for row in range(len(vector)):
        vector[row] /= matrix[row, row]


@jit_kernel
def _build_normal_equations(
    reference: np.ndarray,
    neighbor: np.ndarray,
    samples: np.ndarray,
    rays: np.ndarray,
    matches: np.ndarray,
    increment: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the damped Gauss-Newton system, with robust weights that suppress occluded samples."""
    normal_matrix, gradient = np.zeros((6, 6)), np.zeros(6)
    for index in range(6):
        normal_matrix[index, index] = DAMPING
    channel_count, height, width = neighbor.shape
    for index in range(len(samples)):
        row, column = samples[index, 0], samples[index, 1]
        u, v = rays[index, 0], rays[index, 1]
        x = matches[index, 0] + increment[0, 0] * u + increment[0, 1] * v + increment[0, 2]
        y = matches[index, 1] + increment[1, 0] * u + increment[1, 1] * v + increment[1, 2]
        if not (0 <= x < width - 1 and 0 <= y < height - 1):
            continue
        left, top = int(x), int(y)
        x_fraction, y_fraction = F32(x - left), F32(y - top)
        sum_xx = sum_xy = sum_yy = sum_x_residual = sum_y_residual = squared_residual = F32(0)
        for channel in range(channel_count):
            upper = (1 - x_fraction) * F32(neighbor[channel, top, left])
            upper += x_fraction * F32(neighbor[channel, top, left + 1])
            lower = (1 - x_fraction) * F32(neighbor[channel, top + 1, left])
            lower += x_fraction * F32(neighbor[channel, top + 1, left + 1])
            value = F32(reference[channel, row, column])
            residual = value - (1 - y_fraction) * upper - y_fraction * lower
            next_column_value = F32(reference[channel, row, column + 1])
            x_derivative = (next_column_value - F32(reference[channel, row, column - 1])) / 2
            next_row_value = F32(reference[channel, row + 1, column])
            y_derivative = (next_row_value - F32(reference[channel, row - 1, column])) / 2
            sum_xx += x_derivative * x_derivative
            sum_xy += x_derivative * y_derivative
            sum_yy += y_derivative * y_derivative
            sum_x_residual += x_derivative * residual
            sum_y_residual += y_derivative * residual
            squared_residual += residual**2
        weight = 1 / (1 + squared_residual / OCCLUSION_RESIDUAL**2) ** 2
        ray = (u, v, 1.0)
        for i in range(3):
            gradient[i] += weight * ray[i] * sum_x_residual
            gradient[3 + i] += weight * ray[i] * sum_y_residual
            for j in range(3):
                ray_product = weight * ray[i] * ray[j]
                normal_matrix[i, j] += ray_product * sum_xx
                normal_matrix[i, 3 + j] += ray_product * sum_xy
                normal_matrix[3 + i, j] += ray_product * sum_xy
                normal_matrix[3 + i, 3 + j] += ray_product * sum_yy
    return normal_matrix, gradient
