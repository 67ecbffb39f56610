"""Levenberg-Marquardt for bundle adjustment: the cost, its derivatives and the iteration."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from deep_forest_core.progress import track_progress
from deep_forest_infer.poses.refinement.camera_model import (
    FOCAL_INDEX,
    LENS_PARAMETER_COUNT,
    SHUTTER_PARAMETER_COUNT,
    project_directions,
)
from deep_forest_infer.poses.refinement.normal_equations import (
    NormalEquations,
    SparsityPattern,
)
from deep_forest_infer.poses.refinement.small_matrices import multiply_indexed
from deep_forest_infer.poses.refinement.tracks import Observations

# A view's block of parameters. The lens is one more block, padded to the same size.
_ROTATION = slice(0, 3)
_POSITION = slice(3, 6)
_SHUTTER = slice(6, 12)
_BLOCK_SIZE = 12

LOOSE_ATTITUDE_SIGMA_RAD = 0.3  # Only fixes the rotation that collinear positions leave free.
_POSITION_OUTLIER_SIGMAS = 3.0
# The scale of the Cauchy loss is over twice the keypoints' noise, whose weight this restores.
_KEYPOINT_WEIGHT = 5.0
_DERIVATIVE_STEP = 1e-6
_MAX_ITERATION_COUNT = 40
_MIN_RELATIVE_GAIN = 1e-3
_INITIAL_DAMPING = 1e-6
_MAX_DAMPING = 1e3
_DAMPING_FACTOR = 10


class BundleState(NamedTuple):
    """The unknowns.

    Attributes:
        rotations: (view, 3, 3) camera-to-world rotations.
        positions: (view, 3), in metres.
        shutters: (view, 6); see `camera_model`.
        lens: The lens parameters.
        points: (point, 3), in metres.
    """

    rotations: np.ndarray
    positions: np.ndarray
    shutters: np.ndarray
    lens: np.ndarray
    points: np.ndarray


@dataclass(frozen=True, eq=False)
class BundleProblem:
    """The measurements and priors. A parameter whose standard deviation is 0 is not changed.

    Attributes:
        observations: The keypoints.
        row_timing: (2, view); see `camera_model.compute_row_timing`.
        measured_poses: (view, 4, 4) camera-to-world matrices.
        position_sigmas: (view, 3) standard deviations of the measured positions, in metres.
        shutter_sigmas: (6,) standard deviations of a shutter's parameters.
        lens_sigmas: The standard deviations of the lens parameters.
        keypoint_sigma: The scale of the Cauchy loss, in normalized image coordinates.
        attitude_sigma_rad: The standard deviation of the measured attitudes, about each axis.
    """

    observations: Observations
    row_timing: np.ndarray
    measured_poses: np.ndarray
    position_sigmas: np.ndarray
    shutter_sigmas: np.ndarray
    lens_sigmas: np.ndarray
    keypoint_sigma: float
    attitude_sigma_rad: float = LOOSE_ATTITUDE_SIGMA_RAD

    def compute_errors(self, state: BundleState) -> np.ndarray:
        """Return the (observation,) reprojection errors, in normalized image coordinates."""
        points = self._project_directions(self._compute_directions(state), state)
        return np.asarray(np.hypot(*(points - self.observations.coordinates)))

    def compute_keypoint_cost(self, state: BundleState) -> float:
        """Return the summed Cauchy loss of the reprojection errors."""
        return float(np.log1p((self.compute_errors(state) / self.keypoint_sigma) ** 2).sum())

    def minimize_cost(self, state: BundleState) -> BundleState:
        """Return the state of least cost near `state`."""
        cost = self._compute_cost(state)
        damping = _INITIAL_DAMPING
        for _ in track_progress(range(_MAX_ITERATION_COUNT), "Refining poses"):
            equations = self._build_normal_equations(state)
            while True:
                with suppress(np.linalg.LinAlgError):  # More damping makes the matrix definite.
                    candidate = _apply_step(state, equations, damping)
                    if (gain := cost - self._compute_cost(candidate)) > 0:
                        break
                damping *= _DAMPING_FACTOR
                if damping > _MAX_DAMPING:
                    return state
            state, cost, damping = candidate, cost - gain, damping / _DAMPING_FACTOR
            if gain < _MIN_RELATIVE_GAIN * cost:
                break
        return state

    def estimate_focal_sigma(self, state: BundleState, prior_sigma: float) -> float:
        """Return the focal length's relative standard deviation, if it were free."""
        lens_sigmas = self.lens_sigmas.copy()
        lens_sigmas[FOCAL_INDEX] = prior_sigma
        equations = replace(self, lens_sigmas=lens_sigmas)._build_normal_equations(state)
        try:
            return math.sqrt(abs(equations.compute_lens_covariance()[FOCAL_INDEX, FOCAL_INDEX]))
        except np.linalg.LinAlgError:
            return math.inf

    @cached_property
    def _pattern(self) -> SparsityPattern:
        return SparsityPattern.from_observations(self.observations, len(self.measured_poses))

    def _compute_directions(self, state: BundleState) -> np.ndarray:
        views, points, _ = self.observations
        offsets = state.points[points] - state.positions[views]
        return np.asarray(np.einsum("nji,nj->in", state.rotations[views], offsets, order="C"))

    def _project_directions(self, directions: np.ndarray, state: BundleState) -> np.ndarray:
        views = self.observations.view_indices
        shutters = state.shutters.T.take(views, axis=1)
        return project_directions(directions, state.lens, shutters, self.row_timing[:, views])

    def _compute_prior_terms(self, state: BundleState) -> tuple[np.ndarray, np.ndarray]:
        """Return each parameter's deviation from its prior, and its inverse variance."""
        deviations, sigmas = np.zeros((2, len(state.positions) + 1, _BLOCK_SIZE))
        rotations = self.measured_poses[:, :3, :3].swapaxes(1, 2) @ state.rotations
        deviations[:-1, _ROTATION] = Rotation.from_matrix(rotations).as_rotvec()
        deviations[:-1, _POSITION] = state.positions - self.measured_poses[:, :3, 3]
        deviations[:-1, _SHUTTER] = state.shutters
        deviations[-1, :LENS_PARAMETER_COUNT] = state.lens
        sigmas[:-1, _ROTATION] = self.attitude_sigma_rad
        sigmas[:-1, _POSITION] = self.position_sigmas
        sigmas[:-1, _SHUTTER] = self.shutter_sigmas
        sigmas[-1, :LENS_PARAMETER_COUNT] = self.lens_sigmas
        return deviations * (sigmas > 0), np.where(sigmas > 0, sigmas, 1) ** -2.0

    def _compute_cost(self, state: BundleState) -> float:
        deviations, weights = self._compute_prior_terms(state)
        squares = deviations**2 * weights
        limit = _POSITION_OUTLIER_SIGMAS**2
        squares[:-1, _POSITION] = limit * np.log1p(squares[:-1, _POSITION] / limit)
        return float(squares.sum() + _KEYPOINT_WEIGHT * self.compute_keypoint_cost(state))

    def _compute_jacobians(self, state: BundleState) -> tuple[np.ndarray, ...]:
        """Return the (n, 2) residuals, and their (n, 2, k) derivatives by view, lens and point.

        A view has no shutter parameters if all of them are fixed.
        """
        directions = self._compute_directions(state)
        points = self._project_directions(directions, state)

        def compute_derivative(direction_step: Any = 0, **state_steps: np.ndarray) -> np.ndarray:
            values = {
                name: getattr(state, name) + _DERIVATIVE_STEP * step
                for name, step in state_steps.items()
            }
            moved_points = self._project_directions(
                directions + _DERIVATIVE_STEP * direction_step, state._replace(**values)
            )
            return np.asarray((moved_points - points).T / _DERIVATIVE_STEP)

        by_direction = np.stack([compute_derivative(axis[:, None]) for axis in np.eye(3)], axis=2)
        views = self.observations.view_indices
        by_point = multiply_indexed(by_direction, state.rotations.swapaxes(1, 2), views)
        view_parameter_count = _BLOCK_SIZE if self.shutter_sigmas.any() else _SHUTTER.start
        by_view = np.zeros((len(by_point), 2, view_parameter_count))
        by_view[..., _ROTATION] = np.cross(by_direction, directions.T[:, None])
        by_view[..., _POSITION] = -by_point
        for index in np.flatnonzero(self.shutter_sigmas):
            step = np.eye(SHUTTER_PARAMETER_COUNT)[index]
            by_view[..., _SHUTTER.start + index] = compute_derivative(shutters=step)
        by_lens = np.zeros((len(by_point), 2, LENS_PARAMETER_COUNT))
        for index in np.flatnonzero(self.lens_sigmas):
            by_lens[..., index] = compute_derivative(lens=np.eye(LENS_PARAMETER_COUNT)[index])
        return (points - self.observations.coordinates).T, by_view, by_lens, by_point

    def _build_normal_equations(self, state: BundleState) -> NormalEquations:
        residuals, by_view, by_lens, by_point = self._compute_jacobians(state)
        scales = np.sqrt(_KEYPOINT_WEIGHT / (self.keypoint_sigma**2 + (residuals**2).sum(axis=1)))
        for jacobian in (by_view, by_lens, by_point):
            jacobian *= scales[:, None, None]
        deviations, weights = self._compute_prior_terms(state)
        z_scores = deviations[:-1, _POSITION] / self.position_sigmas
        weights[:-1, _POSITION] /= 1 + (z_scores / _POSITION_OUTLIER_SIGMAS) ** 2
        priors = np.stack([weights, weights * deviations])
        return NormalEquations(
            self._pattern,
            residuals * scales[:, None],
            by_view,
            by_lens,
            by_point,
            view_priors=priors[:, :-1, : by_view.shape[2]],
            lens_priors=priors[:, -1, :LENS_PARAMETER_COUNT],
        )


def _apply_step(state: BundleState, equations: NormalEquations, damping: float) -> BundleState:
    view_steps, lens_step, point_steps = equations.solve_step(damping)
    view_steps = np.pad(view_steps, ((0, 0), (0, _BLOCK_SIZE - view_steps.shape[1])))
    return BundleState(
        state.rotations @ Rotation.from_rotvec(view_steps[:, _ROTATION]).as_matrix(),
        state.positions + view_steps[:, _POSITION],
        state.shutters + view_steps[:, _SHUTTER],
        state.lens + lens_step,
        state.points + point_steps,
    )
