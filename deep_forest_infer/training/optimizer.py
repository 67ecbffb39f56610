"""Muon for convolution kernels and AdamW for other parameters.

On these networks the combination converges faster than AdamW alone.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, override

import torch
from torch.nn.utils.rnn import pad_sequence

from deep_forest_infer.nn.devices import select_dtype
from deep_forest_infer.training.options import DEFAULT_UNET_LEARNING_RATE

DEFAULT_LEARNING_RATE = DEFAULT_UNET_LEARNING_RATE
WEIGHT_DECAY = 0.03

_ADAMW_LEARNING_RATE_FACTOR = 0.6
_MAX_GRADIENT_NORM = 0.5
# The learning rate starts at this fraction of its peak, and rises by the peak value over
# _WARMUP_PROGRESS of the run.
_INITIAL_WARMUP_FACTOR = 0.05
_WARMUP_PROGRESS = 0.02

_MOMENTUM = 0.95
# Scales Muon's updates to the root mean square of AdamW's at the same learning rate.
_ADAMW_UPDATE_RMS = 0.2
# From Jordan et al., "Muon", 2024.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATION_COUNT = 5
_MIN_MATRIX_NORM = 1e-7


class ScheduledOptimizer:
    """Muon and AdamW with gradient clipping, linear warm-up and cosine decay.

    Args:
        network: The network whose trainable parameters are optimized.
        learning_rate: Muon's peak learning rate.
        decay_start_progress: The fraction of the run after which the learning rate decays.
    """

    def __init__(
        self,
        network: torch.nn.Module,
        learning_rate: float = DEFAULT_LEARNING_RATE,
        decay_start_progress: float = 0.0,
    ) -> None:
        self._decay_start_progress = decay_start_progress
        self._network = network
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        matrices = [parameter for parameter in parameters if _is_matrix(parameter)]
        vectors = [parameter for parameter in parameters if not _is_matrix(parameter)]
        # Checkpoints store the optimizer states in this order.
        self._peak_learning_rates: dict[torch.optim.Optimizer, float] = {
            torch.optim.AdamW(vectors, weight_decay=0): _ADAMW_LEARNING_RATE_FACTOR * learning_rate,
            Muon(matrices, {"lr": learning_rate}): learning_rate,
        }

    def update_parameters(self, loss: torch.Tensor, progress: float) -> None:
        """Backpropagate `loss` and take one step. `progress` is the run's completed fraction."""
        self._network.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(self._network.parameters(), _MAX_GRADIENT_NORM)
        warmup_factor = min(_INITIAL_WARMUP_FACTOR + progress / _WARMUP_PROGRESS, 1)
        decay_start = self._decay_start_progress
        decay_progress = max(progress - decay_start, 0) / (1 - decay_start)
        schedule_factor = warmup_factor * (1 + math.cos(math.pi * decay_progress)) / 2
        for optimizer, peak_learning_rate in self._peak_learning_rates.items():
            optimizer.param_groups[0]["lr"] = peak_learning_rate * schedule_factor
            optimizer.step()

    def state_dict(self) -> list[dict[str, Any]]:
        """Return the states of AdamW and Muon."""
        return [optimizer.state_dict() for optimizer in self._peak_learning_rates]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """Restore the result of `state_dict`."""
        for optimizer, state in zip(self._peak_learning_rates, states, strict=True):
            optimizer.load_state_dict(state)


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum, for one parameter group.

    `torch.optim.Muon` always multiplies in bfloat16, which many CPUs emulate more than ten times
    slower than float32. It also launches GPU kernels for each matrix, where this class batches.
    """

    @override
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        parameters = group["params"]
        gradients = [parameter.grad.flatten(1) for parameter in parameters]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if not self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(gradient)
        momenta = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        updates = _orthogonalize_matrices(torch._foreach_lerp(gradients, momenta, _MOMENTUM))
        torch._foreach_mul_(parameters, 1 - group["lr"] * WEIGHT_DECAY)
        for parameter, update in zip(parameters, updates, strict=True):
            step_size = group["lr"] * _ADAMW_UPDATE_RMS * max(update.shape) ** 0.5
            parameter.sub_(update.reshape_as(parameter), alpha=step_size)


def _is_matrix(parameter: torch.Tensor) -> bool:
    return parameter.ndim > 1 and len(parameter) > 1


def _orthogonalize_matrices(matrices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Orthogonalize each matrix, in one batch for each length of the shorter side.

    The longer sides are padded with zeros, which does not change the singular values.
    """
    is_wide = [len(matrix) < matrix.shape[1] for matrix in matrices]
    results = [matrix.T if wide else matrix for matrix, wide in zip(matrices, is_wide, strict=True)]
    indices_by_width = defaultdict(list)
    for index, matrix in enumerate(results):
        indices_by_width[matrix.shape[1]].append(index)
    for indices in indices_by_width.values():
        batch = pad_sequence([results[index] for index in indices], batch_first=True)
        for index, matrix in zip(indices, _orthogonalize_batch(batch), strict=True):
            results[index] = matrix[: len(results[index])]
    return [matrix.T if wide else matrix for matrix, wide in zip(results, is_wide, strict=True)]


def _orthogonalize_batch(matrices: torch.Tensor) -> torch.Tensor:
    """Bring the singular values of (batch, long, short) close to 1 by Newton-Schulz iteration."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    matrices = (matrices / norms.clamp(min=_MIN_MATRIX_NORM)).to(select_dtype())
    for _ in range(_NEWTON_SCHULZ_ITERATION_COUNT):
        gram = matrices.mT @ matrices
        polynomial = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        matrices = matrices.baddbmm(matrices, polynomial, beta=linear)
    return matrices.float()
