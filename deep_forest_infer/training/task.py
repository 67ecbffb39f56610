"""The interface between an occupancy network and the code that trains it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from deep_forest_core.errors import ModelError
from deep_forest_infer.model.base import OccupancyModel
from deep_forest_infer.training.optimizer import DEFAULT_LEARNING_RATE
from deep_forest_infer.training.trainer import Batch

# The label of an element that too few views cover. The other labels are 0 (empty) and 1 (occupied).
UNOBSERVED_LABEL = 2

# For each scene, one sample file for each of the task's variants.
type SamplePaths = Sequence[Sequence[Path]]


class IncompatibleWeightsError(ModelError):
    """The initial weights do not fit the network that is being trained."""

    @classmethod
    def from_model(cls, initial_model: OccupancyModel) -> Self:
        """Return the error that names `initial_model`."""
        return cls(
            f"the initial weights {initial_model.name!r} have a different architecture than the "
            "network to train"
        )


class ForwardResult(NamedTuple):
    """The outputs of one forward pass.

    Attributes:
        logits: The occupancy logits.
        labels: 0, 1 or UNOBSERVED_LABEL, in the shape of `logits`.
        auxiliary_losses: Weighted scalar losses that are added to the occupancy loss, by log name.
    """

    logits: torch.Tensor
    labels: torch.Tensor
    auxiliary_losses: dict[str, torch.Tensor]


class TrainingTask(ABC):
    """The samples, batches and outputs of one occupancy network.

    Attributes:
        variants: The names of the samples built from each training scene. They are part of the
            cache key.
        validation_variants: The same for each validation scene.
        learning_rate: The peak learning rate.
        samples_on_device: Whether batches are drawn on the device, and so in the main process.
    """

    variants: ClassVar[tuple[str, ...]] = ("clean",)
    validation_variants: ClassVar[tuple[str, ...]] = variants
    samples_on_device: ClassVar[bool] = False
    learning_rate: float = DEFAULT_LEARNING_RATE

    @property
    def checkpoint_settings(self) -> dict[str, Any]:
        """Plain data that must equal the checkpoint's for a run to resume."""
        return {}

    @property
    @abstractmethod
    def cache_key(self) -> object:
        """A value whose `repr` identifies everything but the scene on which samples depend."""

    @abstractmethod
    def create_network(self) -> torch.nn.Module:
        """Return a randomly initialized network."""

    @abstractmethod
    def build_sample(self, scene_directory: Path, seed: int, variant: str) -> np.ndarray:
        """Return one variant of the sample of a scene with this seed, to be cached on disk."""

    @abstractmethod
    def sample_batch(self, sample_paths: SamplePaths, rng: np.random.Generator) -> Batch:
        """Return a random batch, augmented by the eight symmetries about the vertical axis."""

    def sample_validation_batch(self, sample_paths: SamplePaths, rng: np.random.Generator) -> Batch:
        """Return a random validation batch. By default it is drawn like a training batch."""
        return self.sample_batch(sample_paths, rng)

    @abstractmethod
    def compute_outputs(self, network: torch.nn.Module, batch: Any) -> ForwardResult:
        """Run `network` on a batch whose arrays have been converted to tensors."""

    @abstractmethod
    def create_model(self, network: Any, card: dict[str, Any]) -> OccupancyModel:
        """Wrap the trained network and its training metadata in a model that can be saved."""


def compute_masked_bce(
    logits: torch.Tensor, targets: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """Return the mean binary cross-entropy, to which elements outside `mask` contribute 0."""
    return binary_cross_entropy_with_logits(logits, targets.float(), mask.float())
