"""The training task of the volumetric model's refiner."""

import copy
import hashlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, override

import numpy as np
import torch

from deep_forest_core.errors import prefix_errors
from deep_forest_core.flight import Flight
from deep_forest_core.grid import Bounds
from deep_forest_core.volume.dense import Volume
from deep_forest_infer.loader import read_flight
from deep_forest_infer.model.base import OccupancyModel, get_training_scenes
from deep_forest_infer.model.unet.input import UNetInput
from deep_forest_infer.model.unet.model import UNetModel
from deep_forest_infer.model.volumetric.fit_evidence import (
    FIT_CHANNELS,
    FIT_MARGIN_M,
    FlightFitter,
)
from deep_forest_infer.model.volumetric.input import fit_evidence
from deep_forest_infer.model.volumetric.model import VolumetricModel
from deep_forest_infer.model.volumetric.network import (
    INPUT_CHANNEL_COUNT,
    VolumetricNetworks,
    encode_inputs,
    get_correction_weights,
)
from deep_forest_infer.options import FitQuality
from deep_forest_infer.pipeline import MappingPipeline
from deep_forest_infer.training.augmentation import apply_random_symmetry, degrade_images
from deep_forest_infer.training.task import (
    UNOBSERVED_LABEL,
    ForwardResult,
    IncompatibleWeightsError,
    SamplePaths,
    TrainingTask,
)
from deep_forest_infer.training.tasks.unet import compute_voxel_result
from deep_forest_infer.training.tasks.unet_samples import TARGET_COUNT, encode_targets

CROP_SHAPE = (48, 48, 48)

# A fine fit costs five times as much, so only some scenes get one, and it is narrower.
_SAMPLE_WIDTHS_M = {FitQuality.FAST: 28.0, FitQuality.HIGH: 13.0}
_HIGH_QUALITY_SEED_INTERVAL = 4
_DEGRADED_SEED_INTERVAL = 5
_HIGH_QUALITY_PROBABILITY = 0.45
_MAX_CROP_ATTEMPTS = 8
_MIN_MEAN_WEIGHT = 30


class VolumetricTask(TrainingTask):
    """Trains the refiner on crops of each scene's fit.

    Args:
        base_model: The `unet` model that is refined. Its networks stay frozen.
        batch_size: The number of crops in a batch.
        learning_rate: The peak learning rate.

    Raises:
        IncompatibleWeightsError: `base_model` is another model.
    """

    variants = tuple(FitQuality)
    validation_variants = (FitQuality.FAST,)
    samples_on_device = True

    def __init__(self, base_model: OccupancyModel, batch_size: int, learning_rate: float) -> None:
        if not isinstance(base_model, UNetModel):
            raise IncompatibleWeightsError.from_model(base_model)
        self._base_model = base_model
        self._batch_size = batch_size
        self.learning_rate = learning_rate

    @property
    @override
    def checkpoint_settings(self) -> dict[str, Any]:
        return {"batch": self._batch_size, "rate": self.learning_rate}

    @property
    @override
    def cache_key(self) -> object:
        weights = torch.cat([weight.ravel() for weight in self._base_model.network.parameters()])
        return FIT_CHANNELS, hashlib.sha256(weights.detach().cpu().numpy().tobytes()).hexdigest()

    @override
    def create_network(self) -> VolumetricNetworks:
        networks = VolumetricNetworks()
        networks.load_state_dict(self._base_model.network.state_dict(), strict=False)
        return networks

    @override
    def build_sample(self, scene_directory: Path, seed: int, variant: str) -> np.ndarray:
        """Return the (z, y, x, channel) inputs and targets. It is empty if nothing is refined."""
        quality = FitQuality(variant)
        empty_sample = np.zeros((0, 0, 0, INPUT_CHANNEL_COUNT + TARGET_COUNT), np.uint8)
        if quality is FitQuality.HIGH and seed % _HIGH_QUALITY_SEED_INTERVAL:
            return empty_sample
        with prefix_errors(scene_directory):
            flight, matches = _match_scene(self._base_model, scene_directory, seed)
        center = flight.positions.mean(axis=0)
        region = Bounds.from_corners(center, center).pad_by(_SAMPLE_WIDTHS_M[quality] / 2)
        region = region.with_z_range(*matches.bounds.z_range)
        context = matches.grid.crop_to_bounds(region.pad_by(FIT_MARGIN_M))
        grid = matches.grid.crop_to_bounds(region)
        if context is None or grid is None:
            return empty_sample
        evidence = matches.build_evidence(context).move_to_host()
        fitter = FlightFitter(flight.views, quality, computes_reflectance=False)
        network = self._base_model.network.voxels
        inputs = encode_inputs(evidence, *fit_evidence(network, fitter, evidence, region))
        labels = Volume.load(scene_directory / "labels.nc").resample_to_grid(context)
        sample = np.concatenate([inputs, encode_targets(evidence, labels)], axis=3)
        sample = sample[context.get_slices(grid)]
        return sample if get_correction_weights(sample).any() else empty_sample

    @override
    def sample_batch(self, sample_paths: SamplePaths, rng: np.random.Generator) -> tuple[Any, ...]:
        """Return (crop, z, y, x, channel) crops."""
        crops = np.zeros((self._batch_size, *CROP_SHAPE, INPUT_CHANNEL_COUNT + TARGET_COUNT), "u1")
        crops[..., -TARGET_COUNT] = UNOBSERVED_LABEL
        for target in crops:
            for _ in range(_MAX_CROP_ATTEMPTS):
                crop = _sample_crop(sample_paths[int(rng.integers(len(sample_paths)))], rng)
                if crop.size and get_correction_weights(crop).mean() > _MIN_MEAN_WEIGHT:
                    break
            target[tuple(map(slice, crop.shape))] = crop
        return (crops,)

    @override
    def compute_outputs(self, network: torch.nn.Module, batch: list[torch.Tensor]) -> ForwardResult:
        [crops] = batch
        outputs = network(crops[..., :INPUT_CHANNEL_COUNT])
        return compute_voxel_result(outputs, crops[..., INPUT_CHANNEL_COUNT:])

    @override
    def create_model(self, network: Any, card: dict[str, Any]) -> VolumetricModel:
        model = VolumetricModel("weights", network, copy.deepcopy(card))
        scene_ids = dict.fromkeys(
            get_training_scenes(model) + get_training_scenes(self._base_model)
        )
        model.card.update(
            seeds=[seed for seed, _ in scene_ids],
            presets=[preset for _, preset in scene_ids],
            height_profile=self._base_model.card["height_profile"],
            batch=self._batch_size,
        )
        return model


@lru_cache(maxsize=1)  # The samples of a scene are built consecutively.
def _match_scene(model: UNetModel, scene_directory: Path, seed: int) -> tuple[Flight, UNetInput]:
    flight = read_flight(scene_directory, scale=1)
    if seed % _DEGRADED_SEED_INTERVAL == 0:
        flight = Flight(degrade_images(flight.views, np.random.default_rng(seed)))
    pipeline = MappingPipeline(model=model)
    pipeline.add_views(flight)
    matches = pipeline.build_model_input()
    assert isinstance(matches, UNetInput)
    return pipeline.validate_poses(), matches


def _sample_crop(variant_paths: Sequence[Path], rng: np.random.Generator) -> np.ndarray:
    """Return a random crop of one scene, which is smaller than `CROP_SHAPE` if its sample is."""
    fast, *others = (np.load(path, mmap_mode="r") for path in variant_paths)
    uses_high = others and others[0].size and rng.random() < _HIGH_QUALITY_PROBABILITY
    sample = others[0] if uses_high else fast
    starts = rng.integers(np.maximum(np.subtract(sample.shape[:3], CROP_SHAPE), 0) + 1)
    crop = sample[tuple(map(slice, starts, starts + CROP_SHAPE))]
    return apply_random_symmetry(crop, (1, 2), rng)
