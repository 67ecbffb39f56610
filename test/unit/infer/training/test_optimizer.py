import pytest
import torch

from deep_forest_infer.training.optimizer import WEIGHT_DECAY, Muon, ScheduledOptimizer


def test_muon_updates_batched_matrices_like_separate_ones():
    torch.manual_seed(0)
    gradients = [torch.randn(shape) for shape in [(8, 4, 3, 3), (8, 12), (20, 8), (3, 5)]]
    batched, separate = ([torch.zeros_like(gradient) for gradient in gradients] for _ in range(2))
    for parameter, gradient in zip(batched + separate, gradients * 2, strict=True):
        parameter.grad = gradient
    for parameters in (batched, *([parameter] for parameter in separate)):
        Muon(parameters, {"lr": 1.0}).step()
    for actual, expected in zip(batched, separate, strict=True):
        assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(("progress", "expected"), [(0.1, 1), (0.8, 1), (0.9, 0.5), (1, 0)])
def test_learning_rate_decays_only_after_decay_start(progress, expected):
    network = torch.nn.Linear(2, 2)
    optimizer = ScheduledOptimizer(network, 0.01, decay_start_progress=0.8)
    optimizer.update_parameters(network(torch.ones(2)).sum(), progress)
    _, muon_state = optimizer.state_dict()
    assert muon_state["param_groups"][0]["lr"] == pytest.approx(0.01 * expected)


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (40, 6)])
def test_muon_matches_torch_muon(shape):
    torch.manual_seed(0)
    actual = torch.randn(shape) / 100
    initial = actual.flatten(1).clone()
    expected = initial.clone()
    optimizers = [
        Muon([actual], {"lr": 0.1}),
        torch.optim.Muon([expected], 0.1, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        actual.grad = torch.randn(shape)
        expected.grad = actual.grad.flatten(1)
        for optimizer in optimizers:
            optimizer.step()
    assert (actual.flatten(1) - expected).norm() < 0.05 * (expected - initial).norm()
