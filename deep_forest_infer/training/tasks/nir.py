"""Trains a NIR generator with the Pix2Pix objective: a least-squares GAN loss and an L1 loss."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deep_forest_core.dataset.scene import read_description
from deep_forest_core.dataset.splits import check_training_seeds
from deep_forest_core.errors import OptionError
from deep_forest_infer.nir.networks import GENERATOR_CLASSES, GeneratorArchitecture, PatchGAN
from deep_forest_infer.nir.predictor import NirPredictor
from deep_forest_infer.nn.devices import enable_mixed_precision, select_device
from deep_forest_infer.training import distributed
from deep_forest_infer.training.optimizer import ScheduledOptimizer
from deep_forest_infer.training.tasks.nir_pairs import (
    ImagePair,
    cache_pair_sample,
    compute_nir_errors,
    find_image_pairs,
    fit_linear_baseline,
    sample_crops,
)
from deep_forest_infer.training.trainer import WEIGHTS_FILE_NAME, TrainingLoop

logger = logging.getLogger(__name__)

_IMAGES_PER_BATCH = 6
_CROPS_PER_IMAGE = 2
# Pix2Pix uses 100 for values from -1 to 1, which is 200 for values from 0 to 1.
_L1_WEIGHT = 200
# The discriminator costs more than the generator, so it sees only this many crops of a batch.
_DISCRIMINATOR_CROP_COUNT = 2
_DISCRIMINATOR_LEARNING_RATE = 2e-4
_DISCRIMINATOR_BETAS = (0.5, 0.999)

type PairsByPrefix = dict[str, list[ImagePair]]


def train_nir_generator(
    directories: Sequence[Path],
    output_directory: Path,
    step_count: int,
    *,
    held_out_prefixes: Sequence[str] = (),
    architecture: GeneratorArchitecture = GeneratorArchitecture.COMPACT,
) -> Path:
    """Train a NIR generator, or resume the run in `output_directory`.

    Args:
        directories: Directories of four-band TIFF files, or of scenes generated with NIR.
        output_directory: Receives the checkpoint, samples, logs and weights.
        step_count: The total number of steps.
        held_out_prefixes: Images whose names have one of these prefixes are not trained on. Their
            errors are logged and stored in the card.
        architecture: The generator to train.

    Returns:
        The path of the weights file, which rank 0 writes.

    Raises:
        InputError: A directory contains no valid training images.
        OptionError: The prefixes or scenes are invalid, or the checkpoint has other settings.
    """
    training_pairs, held_out_pairs = _split_pairs(find_image_pairs(directories), held_out_prefixes)
    trainer = _GanTrainer(architecture, training_pairs, output_directory, step_count)
    with distributed.run_rank_zero_first():
        sample_paths = [cache_pair_sample(pair, output_directory) for pair in training_pairs]
    trainer.loop.run_steps(partial(_sample_batch, sample_paths), trainer.train_step)

    weights_path = output_directory / WEIGHTS_FILE_NAME
    if not distributed.is_rank_zero():
        return weights_path
    card: dict[str, Any] = {"pictures": len(training_pairs), "steps": step_count}
    predictor = NirPredictor("weights", trainer.generator.eval(), card)
    # Saved before scoring as well, so that an invalid held-out image does not lose the weights.
    predictor.save(weights_path)
    if held_out_pairs:
        card["held_out"] = _score_held_out_pairs(predictor, training_pairs, held_out_pairs)
        predictor.save(weights_path)
    return weights_path


class _GanTrainer:
    """The generator, the discriminator and their optimizers, restored from the checkpoint."""

    def __init__(
        self,
        architecture: GeneratorArchitecture,
        training_pairs: Sequence[ImagePair],
        output_directory: Path,
        step_count: int,
    ) -> None:
        device = select_device()
        torch.manual_seed(0)
        self.generator = GENERATOR_CLASSES[architecture]().to(device)
        discriminator = PatchGAN().to(device)
        self._generator_optimizer = ScheduledOptimizer(self.generator)
        self._discriminator_optimizer = torch.optim.Adam(
            discriminator.parameters(), _DISCRIMINATOR_LEARNING_RATE, _DISCRIMINATOR_BETAS
        )
        # The keys of the settings and of the components are stored in checkpoints.
        image_names = [pair.rgb_path.name for pair in training_pairs]
        self.loop = TrainingLoop(
            output_directory,
            {"generator": architecture.value, "pictures": image_names},
            step_count,
            {
                "network": self.generator,
                "optimiser": self._generator_optimizer,
                "judge": discriminator,
                "judging": self._discriminator_optimizer,
            },
        )
        self._parallel_generator = distributed.wrap_data_parallel(self.generator)
        self._parallel_discriminator = distributed.wrap_data_parallel(discriminator)

    def train_step(self, crops: torch.Tensor, progress: float) -> float:
        """Update both networks on (crop, row, column, 4) images, and return the L1 loss."""
        real_images = crops.permute(0, 3, 1, 2)
        rgb_images = real_images[:, :3].contiguous(memory_format=torch.channels_last)
        with enable_mixed_precision():
            predicted_nir = self._parallel_generator(rgb_images).float()
        l1_loss = (predicted_nir - real_images[:, 3:]).abs().mean()
        subset = slice(None, None, len(crops) // _DISCRIMINATOR_CROP_COUNT)
        fake_images = torch.cat([real_images[subset, :3], predicted_nir[subset]], dim=1)
        adversarial_loss = self._compute_gan_loss(fake_images, target=1.0)
        generator_loss = l1_loss + adversarial_loss / _L1_WEIGHT
        self._generator_optimizer.update_parameters(generator_loss, progress)

        self._discriminator_optimizer.zero_grad()
        real_loss = self._compute_gan_loss(real_images[subset], target=1.0)
        fake_loss = self._compute_gan_loss(fake_images.detach(), target=0.0)
        torch.autograd.backward((real_loss + fake_loss) / 2)
        self._discriminator_optimizer.step()
        return float(l1_loss.item())

    def _compute_gan_loss(self, images: torch.Tensor, *, target: float) -> torch.Tensor:
        with enable_mixed_precision():
            patch_scores: torch.Tensor = self._parallel_discriminator(2 * images - 1)
        return (patch_scores.float() - target).square().mean()


def _sample_batch(sample_paths: Sequence[Path], rng: np.random.Generator) -> np.ndarray:
    crops = []
    for index in rng.integers(len(sample_paths), size=_IMAGES_PER_BATCH):
        crops += sample_crops(sample_paths[index], _CROPS_PER_IMAGE, rng)
    return np.array(crops)


def _split_pairs(
    pairs: Sequence[ImagePair], held_out_prefixes: Sequence[str]
) -> tuple[list[ImagePair], PairsByPrefix]:
    """Return the training pairs, and the held-out pairs of each prefix."""
    held_out_pairs = {}
    for prefix in held_out_prefixes:
        held_out_pairs[prefix] = [pair for pair in pairs if pair.rgb_path.name.startswith(prefix)]
        if not held_out_pairs[prefix]:
            raise OptionError(f"no image name starts with the --hold-out prefix {prefix!r}")
    training_pairs = [
        pair for pair in pairs if not pair.rgb_path.name.startswith(tuple(held_out_prefixes))
    ]
    if not training_pairs:
        raise OptionError("the --hold-out prefixes match every image")
    flight_directories = {pair.nir_path.parents[1] for pair in training_pairs if pair.nir_path}
    check_training_seeds(
        read_description(directory)["seed"]
        for directory in flight_directories
        if (directory / "scene.yaml").exists()
    )
    return training_pairs, held_out_pairs


def _score_held_out_pairs(
    predictor: NirPredictor, training_pairs: Sequence[ImagePair], held_out_pairs: PairsByPrefix
) -> dict[str, Any]:
    """Log and return the errors of the generator and the linear baseline for each prefix."""
    # The baseline is fitted only to the held-out type of image, TIFF tile or scene view, because
    # simulated views would bias a fit that is scored on real tiles.
    held_out_types = {pair.nir_path is None for pairs in held_out_pairs.values() for pair in pairs}
    similar_pairs = [pair for pair in training_pairs if (pair.nir_path is None) in held_out_types]
    linear_baseline = fit_linear_baseline(similar_pairs or training_pairs)
    scores = {}
    for prefix, pairs in held_out_pairs.items():
        network_errors = compute_nir_errors(predictor.predict_nir, pairs)
        baseline_errors = compute_nir_errors(linear_baseline, pairs)
        scores[prefix] = {
            "pictures": len(pairs),
            "network": network_errors,
            "linear fit": baseline_errors,
        }
        for metric_name, network_error in network_errors.items():
            logger.info(
                "%s, %d images: %s error %.4f, against %.4f for a linear fit",
                prefix,
                len(pairs),
                metric_name,
                network_error,
                baseline_errors[metric_name],
            )
    return scores
