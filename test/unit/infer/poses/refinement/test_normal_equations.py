"""The banded solution of the normal equations, against a dense one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_forest_infer.poses.refinement.normal_equations import NormalEquations, SparsityPattern
from deep_forest_infer.poses.refinement.tracks import Observations

VIEW_COUNT = 12
POINT_COUNT = 40
TRACK_LENGTH = 3
LENS_PARAMETER_COUNT = 7


def create_equations(seed, parameter_count):
    """Return random equations of a chain of views, in shuffled order."""
    rng = np.random.default_rng(seed)
    first_views = np.arange(POINT_COUNT) % (VIEW_COUNT - TRACK_LENGTH + 1)
    views = rng.permutation(VIEW_COUNT)[first_views[:, None] + np.arange(TRACK_LENGTH)].ravel()
    order = rng.permutation(len(views))
    observations = Observations(views[order], order // TRACK_LENGTH, np.zeros((2, len(views))))
    return NormalEquations(
        SparsityPattern.from_observations(observations, VIEW_COUNT),
        rng.normal(size=(len(views), 2)),
        *(rng.normal(size=(len(views), 2, k)) for k in (parameter_count, LENS_PARAMETER_COUNT, 3)),
        view_priors=rng.uniform(0.5, 2, (2, VIEW_COUNT, parameter_count)),
        lens_priors=rng.uniform(0.5, 2, (2, LENS_PARAMETER_COUNT)),
    )


def build_dense_system(equations, damping):
    """Return the matrix and the gradient, in the order views, lens, points."""
    views, points, _ = equations.pattern.observations
    jacobian = np.hstack(
        [
            np.einsum("nv,nij->nivj", np.eye(count)[indices], values).reshape(2 * len(views), -1)
            for count, indices, values in (
                (VIEW_COUNT, views, equations.by_view),
                (1, 0 * views, equations.by_lens),
                (POINT_COUNT, points, equations.by_point),
            )
        ]
    )
    weights, prior_gradient = np.hstack(
        [equations.view_priors.reshape(2, -1), equations.lens_priors, [[0] * 3 * POINT_COUNT] * 2]
    )
    matrix = jacobian.T @ jacobian + np.diag(weights)
    camera_diagonal, point_diagonal = np.split(matrix.diagonal(), [-3 * POINT_COUNT])
    traces = point_diagonal.reshape(-1, 3).sum(axis=1).repeat(3)
    matrix += damping * np.diag(np.concatenate([camera_diagonal, traces]))
    return matrix, jacobian.T @ equations.residuals.ravel() + prior_gradient


@given(st.integers(0, 10**6), st.sampled_from([6, 12]), st.sampled_from([1e-6, 0.3]))
@settings(max_examples=10)
def test_solve_step_equals_dense_solution(seed, parameter_count, damping):
    equations = create_equations(seed, parameter_count)
    actual = np.concatenate([step.ravel() for step in equations.solve_step(damping)])
    expected = -np.linalg.solve(*build_dense_system(equations, damping))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_lens_covariance_equals_block_of_dense_inverse():
    equations = create_equations(0, 6)
    lens = slice(6 * VIEW_COUNT, 6 * VIEW_COUNT + LENS_PARAMETER_COUNT)
    expected = np.linalg.inv(build_dense_system(equations, 0)[0])[lens, lens]
    assert equations.compute_lens_covariance() == pytest.approx(expected, abs=1e-6)


def test_sparsity_pattern_has_narrow_band_for_shuffled_views():
    assert create_equations(0, 6).pattern.bandwidth <= TRACK_LENGTH + 1
