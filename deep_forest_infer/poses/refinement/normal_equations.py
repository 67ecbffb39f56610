"""The linear system of one bundle adjustment step.

The points are eliminated first, by the Schur complement. Only nearby views share points, so the
views' matrix is then banded. The lens, on which all views depend, is solved last.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph

from deep_forest_core.compute.jit import jit_kernel
from deep_forest_infer.poses.refinement.small_matrices import multiply_indexed, sum_products
from deep_forest_infer.poses.refinement.tracks import Observations

# A minimum of damping keeps a point without parallax from moving to infinity.
_MIN_POINT_DAMPING = 1e-9
_MIN_POINT_WEIGHT = 1e-9


class SparsityPattern(NamedTuple):
    """Which observations depend on which views and points.

    Attributes:
        observations: The keypoints. A point has at most one in each view.
        view_incidence: The (view, observation) CSR matrix of ones.
        point_incidence: The (point, observation) CSR matrix of ones.
        view_ranks: Each view's index in the banded matrix.
        bandwidth: One more than the largest difference in rank of two views that share a point.
    """

    observations: Observations
    view_incidence: Any
    point_incidence: Any
    view_ranks: np.ndarray
    bandwidth: int

    @classmethod
    def from_observations(cls, observations: Observations, view_count: int) -> Self:
        """Rank the views in flight order or by reverse Cuthill-McKee, for the narrower band."""
        views, points, _ = observations
        ones, indices = np.ones(len(views)), np.arange(len(views))
        view_incidence, point_incidence = (
            sparse.csr_matrix((ones, (rows, indices)), (row_count, len(views)))
            for rows, row_count in ((views, view_count), (points, points.max(initial=-1) + 1))
        )
        visibility = view_incidence @ point_incidence.T
        adjacency = visibility @ visibility.T
        first_views, second_views = adjacency.nonzero()

        def compute_bandwidth(ranks: np.ndarray) -> int:
            return int((ranks[first_views] - ranks[second_views]).max(initial=0)) + 1

        order = csgraph.reverse_cuthill_mckee(adjacency, symmetric_mode=True)
        ranks = min(np.arange(view_count), np.argsort(order), key=compute_bandwidth)
        return cls(observations, view_incidence, point_incidence, ranks, compute_bandwidth(ranks))


class _ReducedSystem(NamedTuple):
    """The system without the points and the views. The last column of each array is the gradient's.

    Attributes:
        lens_system: The (lens parameter, lens parameter + 1) matrix and gradient.
        view_solutions: (view, parameter, lens parameter + 1); times (lens step, 1) it is the
            negative step of the views.
        point_factors: (point, 3, 3) matrices F, such that F Fᵀ inverts a point's block.
    """

    lens_system: np.ndarray
    view_solutions: np.ndarray
    point_factors: np.ndarray


@dataclass(frozen=True, eq=False)
class NormalEquations:
    """A weighted, linearized problem. A singular one raises `np.linalg.LinAlgError`.

    Attributes:
        pattern: The structure of the Jacobian.
        residuals: (observation, 2).
        by_view: Their (observation, 2, view parameter) derivatives.
        by_lens: Their (observation, 2, lens parameter) derivatives.
        by_point: Their (observation, 2, 3) derivatives.
        view_priors: The (2, view, view parameter) inverse variances and gradients of the priors.
        lens_priors: The same for the lens, of shape (2, lens parameter).
    """

    pattern: SparsityPattern
    residuals: np.ndarray
    by_view: np.ndarray
    by_lens: np.ndarray
    by_point: np.ndarray
    view_priors: np.ndarray
    lens_priors: np.ndarray

    def solve_step(self, damping: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the steps of the views, the lens and the points.

        Args:
            damping: The fraction by which the diagonal is increased. A point's diagonal is
                increased by that fraction of its trace.
        """
        lens_system, view_solutions, point_factors = self._reduce_system(damping)
        lens_step = -np.linalg.solve(lens_system[:, :-1], lens_system[:, -1])
        view_steps = -view_solutions @ np.append(lens_step, 1)
        steps = view_steps[self.pattern.observations.view_indices]
        residuals = self.residuals + np.einsum("nij,nj->ni", self.by_view, steps)
        residuals += np.einsum("nij,j->ni", self.by_lens, lens_step)
        gradients = sum_products(self.pattern.point_incidence, self.by_point, residuals[..., None])
        coefficients = np.einsum("nji,nj->ni", point_factors, gradients[..., 0])
        return view_steps, lens_step, -np.einsum("nij,nj->ni", point_factors, coefficients)

    def compute_lens_covariance(self) -> np.ndarray:
        """Return the covariance matrix of the lens parameters."""
        return np.linalg.inv(self._reduce_system(0).lens_system[:, :-1])

    @cached_property
    def _point_blocks(self) -> np.ndarray:
        return sum_products(self.pattern.point_incidence, self.by_point, self.by_point)

    @cached_property
    def _view_diagonal(self) -> np.ndarray:
        squares = np.einsum("nij,nij->nj", self.by_view, self.by_view)
        return np.asarray(self.pattern.view_incidence @ squares + self.view_priors[0])

    def _reduce_system(self, damping: float) -> _ReducedSystem:
        pattern = self.pattern
        point_indices = pattern.observations.point_indices
        point_factors = _factor_point_blocks(self._point_blocks, damping)
        # Eliminating a point projects its observations onto the complement of its basis.
        bases = multiply_indexed(self.by_point, point_factors, point_indices)
        border = np.concatenate([self.by_lens, self.residuals[..., None]], axis=2)
        coefficients = sum_products(pattern.point_incidence, bases, border)
        border -= multiply_indexed(bases, coefficients, point_indices)

        view_border = sum_products(pattern.view_incidence, self.by_view, border)
        view_border[..., -1] += self.view_priors[1]
        view_solutions = self._solve_views(bases, view_border, damping)

        lens_weights, lens_gradient = self.lens_priors
        lens_diagonal = np.einsum("nij,nij->j", self.by_lens, self.by_lens) + lens_weights
        lens_system = np.column_stack(
            [np.diag(lens_weights + damping * lens_diagonal), lens_gradient]
        )
        lens_system += np.tensordot(self.by_lens, border, ((0, 1), (0, 1)))
        lens_system -= np.tensordot(view_border[..., :-1], view_solutions, ((0, 1), (0, 1)))
        return _ReducedSystem(lens_system, view_solutions, point_factors)

    def _solve_views(self, bases: np.ndarray, targets: np.ndarray, damping: float) -> np.ndarray:
        """Apply the inverse of the views' matrix to the (view, parameter, column) `targets`."""
        observations, _, point_incidence, ranks, bandwidth = self.pattern
        view_count, parameter_count, column_count = targets.shape
        band = np.zeros((view_count, parameter_count, bandwidth * parameter_count))
        band[ranks, :, 0] = self.view_priors[0] + damping * self._view_diagonal
        _accumulate_band(
            point_incidence.indptr,
            point_incidence.indices,
            ranks[observations.view_indices],
            self.by_view,
            bases,
            band,
        )
        solutions = linalg.solveh_banded(
            band.reshape(view_count * parameter_count, -1).T,
            targets[np.argsort(ranks)].reshape(-1, column_count),
            overwrite_ab=True,
            lower=True,
            check_finite=False,
        )
        return np.asarray(solutions.reshape(targets.shape)[ranks])


def _factor_point_blocks(blocks: np.ndarray, damping: float) -> np.ndarray:
    """Return the inverse transposed Cholesky factors of the damped (point, 3, 3) `blocks`.

    The closed form is an order of magnitude faster than a LAPACK call for each block.
    """
    (xx, xy, xz), (_, yy, yz), (_, _, zz) = blocks.transpose(1, 2, 0)
    increment = (xx + yy + zz) * max(damping, _MIN_POINT_DAMPING) + _MIN_POINT_WEIGHT
    x_scale = 1 / np.sqrt(xx + increment)
    xy, xz = xy * x_scale, xz * x_scale
    y_scale = 1 / np.sqrt(yy + increment - xy * xy)
    yz = (yz - xy * xz) * y_scale
    z_scale = 1 / np.sqrt(zz + increment - xz * xz - yz * yz)
    factors = np.zeros_like(blocks)
    factors[:, 0, 0], factors[:, 1, 1], factors[:, 2, 2] = x_scale, y_scale, z_scale
    factors[:, 0, 1] = -xy * x_scale * y_scale
    factors[:, 1, 2] = -yz * y_scale * z_scale
    factors[:, 0, 2] = (xy * yz * y_scale - xz) * x_scale * z_scale
    return factors


@jit_kernel
def _accumulate_band(
    starts: np.ndarray,
    members: np.ndarray,
    ranks: np.ndarray,
    by_view: np.ndarray,
    bases: np.ndarray,
    band: np.ndarray,
) -> None:
    """Add Jᵀ (I - Q Qᵀ) J for each point, with J from `by_view` and Q from `bases`.

    Args:
        starts: (point + 1,) offsets into `members`.
        members: The indices of the observations, sorted by point.
        ranks: The (observation,) ranks of their views.
        by_view: (observation, 2, parameter).
        bases: (observation, 2, 3).
        band: (rank, parameter, offset) rows of the matrix, each from its diagonal element.
    """
    parameter_count = by_view.shape[2]
    for point in range(len(starts) - 1):
        track = members[starts[point] : starts[point + 1]]
        for first in track:
            for second in track:
                if ranks[second] < ranks[first]:
                    continue
                xx = yy = 1.0 if first == second else 0.0
                xy = yx = 0.0
                for axis in range(3):
                    xx -= bases[first, 0, axis] * bases[second, 0, axis]
                    xy -= bases[first, 0, axis] * bases[second, 1, axis]
                    yx -= bases[first, 1, axis] * bases[second, 0, axis]
                    yy -= bases[first, 1, axis] * bases[second, 1, axis]
                offset = (ranks[second] - ranks[first]) * parameter_count
                for row in range(parameter_count):
                    x_factor = by_view[first, 0, row] * xx + by_view[first, 1, row] * yx
                    y_factor = by_view[first, 0, row] * xy + by_view[first, 1, row] * yy
                    for column in range(max(row - offset, 0), parameter_count):
                        band[ranks[first], row, offset + column - row] += (
                            x_factor * by_view[second, 0, column]
                            + y_factor * by_view[second, 1, column]
                        )
