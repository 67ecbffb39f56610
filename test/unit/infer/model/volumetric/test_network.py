"""Which of the default model's outputs the refiner may change."""

import numpy as np
import pytest
import torch

from deep_forest_core.grid import MetricGrid
from deep_forest_infer.model.unet.evidence import CHANNELS, Evidence
from deep_forest_infer.model.volumetric.fit_evidence import FIT_CHANNELS, FitEvidence
from deep_forest_infer.model.volumetric.network import VolumetricNetworks

GRID = MetricGrid.from_bounds((0, 0, 0, 2, 2, 4))
CORRECTION = 16.0
CERTAIN_LOGIT = 8.0


def refine_uniform_outputs(values):
    """Return the change of each output, by a refiner that adds `CORRECTION` to all of them."""
    networks = VolumetricNetworks().eval()
    torch.nn.init.constant_(networks.refiner.exit.bias, CORRECTION)
    channels = np.zeros((*GRID.shape, len(CHANNELS)), np.uint8)
    view_counts = np.full(GRID.shape, 40, np.uint16)
    evidence = Evidence(GRID, channels, view_counts, np.zeros(GRID.shape[1:]))
    fit = FitEvidence(np.full((*GRID.shape, len(FIT_CHANNELS)), 255, np.uint8))
    outputs = torch.tensor(values).expand(*GRID.shape, -1)
    return (networks.refine_outputs(evidence, outputs, fit) - outputs).numpy()


def test_refine_outputs_keeps_air():
    np.testing.assert_array_equal(refine_uniform_outputs([-CERTAIN_LOGIT, 0, -CERTAIN_LOGIT]), 0)


@pytest.mark.parametrize(
    "values",
    [[-CERTAIN_LOGIT, 0, CERTAIN_LOGIT], [-1.0, 0, -CERTAIN_LOGIT]],
    ids=["gap_in_crown", "possible_twig"],
)
def test_refine_outputs_corrects_occupancy_and_density_but_not_top(values):
    changes = refine_uniform_outputs(values)
    np.testing.assert_allclose(changes[..., :2], CORRECTION)
    np.testing.assert_array_equal(changes[..., 2], 0)
