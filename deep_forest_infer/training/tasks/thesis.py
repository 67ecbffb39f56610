"""Training tasks for the thesis's networks: U-Nets on crops of focal planes, and v4 on cones."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self, override

import numpy as np
import torch
from scipy.special import logit

from deep_forest_core.dataset.labels import read_slab_heights
from deep_forest_core.dataset.scene import read_slabs
from deep_forest_core.slabs import get_slab_index
from deep_forest_core.volume.dense import OCCUPANCY_THRESHOLD
from deep_forest_core.volume.resampling import ScalarField
from deep_forest_infer.loader import read_flight
from deep_forest_infer.model.thesis.cones import extract_cones
from deep_forest_infer.model.thesis.input import (
    STACK_CAMERA,
    NormalizedFocalStack,
    build_stack_for_slabs,
)
from deep_forest_infer.model.thesis.model import ThesisModel, preprocess_windows
from deep_forest_infer.model.thesis.networks import build_network
from deep_forest_infer.model.thesis.spec import (
    CONE_SLICE_COUNT,
    MIN_STACK_VIEWS,
    SLAB_STEP,
    WINDOW_OFFSETS,
    ThesisModelSpec,
)
from deep_forest_infer.training.augmentation import apply_random_symmetry
from deep_forest_infer.training.options import (
    DEFAULT_THESIS_BATCH_SIZE,
    DEFAULT_THESIS_LEARNING_RATE,
    TrainableModel,
    TrainingOptions,
)
from deep_forest_infer.training.task import (
    UNOBSERVED_LABEL,
    ForwardResult,
    SamplePaths,
    TrainingTask,
)

# Number of crops that replace one whole plane of the thesis's batch. Many small crops converge
# much faster than a few large ones, because planes differ greatly with height.
CROPS_PER_BATCH_ELEMENT = 3
CROP_SIZE_PX = 64
VALIDATION_CROP_SIZE_PX = 224
# v2 downscales its crops to 48 px.
_V2_CROP_SIZE_PX = 84
_WINDOW_BAND_COUNT = 3

# A batch of v4 has this many cones for each layer from each of _SCENES_PER_CONE_BATCH scenes.
CONES_PER_SCENE = 16
_SCENES_PER_CONE_BATCH = 8
# The spacing of the pixels that v4 trains on. A label covers 5 × 5 pixels.
_CONE_STRIDE_PX = 3
_CONE_SHAPE = (CONE_SLICE_COUNT, 2, 2)
_CONE_CHANNELS = slice(None, -2)
_REFLECTANCE_CHANNEL = -2
_LABEL_CHANNEL = -1

_BIAS_THRESHOLD_RANGE = (0.1, 0.9)


@dataclass(frozen=True)
class _ThesisTask(TrainingTask):
    architecture: ThesisModelSpec
    learning_rate: float = DEFAULT_THESIS_LEARNING_RATE

    @property
    @override
    def checkpoint_settings(self) -> dict[str, Any]:
        return {"design": asdict(self.architecture), "rate": self.learning_rate}

    @property
    @override
    def cache_key(self) -> object:
        return self.architecture.bands, self.architecture.layers

    @override
    def create_network(self) -> torch.nn.Module:
        return build_network(self.architecture)

    @override
    def create_model(self, network: torch.nn.Module, card: dict[str, Any]) -> ThesisModel:
        """Store, as `lean`, the logit bias that moves the best validation threshold to 0.5."""
        history = card["validation"]
        best_threshold = history[-1]["best threshold"] if history else OCCUPANCY_THRESHOLD
        logit_bias = -float(logit(np.clip(best_threshold, *_BIAS_THRESHOLD_RANGE)))
        return ThesisModel("weights", network, card | {"lean": logit_bias}, self.architecture)


@dataclass(frozen=True)
class WindowTask(_ThesisTask):
    """Trains v1 to v3b on crops of windows of four focal planes.

    A sample is a uint8 array of shape (plane, row, column, 4): three bands and the label. It holds
    every fifth plane, because slabs overlap so much that the others would add little information.

    Attributes:
        batch_size: The batch size, in units of CROPS_PER_BATCH_ELEMENT crops.
    """

    batch_size: int = DEFAULT_THESIS_BATCH_SIZE

    @classmethod
    def from_name(
        cls,
        model_name: str,
        *,
        learning_rate: float = DEFAULT_THESIS_LEARNING_RATE,
        batch_size: int = DEFAULT_THESIS_BATCH_SIZE,
        **architecture_options: Any,
    ) -> Self:
        """Return the task of a model. `architecture_options` are fields of ThesisModelSpec."""
        architecture = ThesisModelSpec(str(model_name), **architecture_options)
        return cls(architecture, learning_rate, batch_size)

    @property
    @override
    def checkpoint_settings(self) -> dict[str, Any]:
        return super().checkpoint_settings | {"batch": self.batch_size}

    @override
    def build_sample(self, scene_directory: Path, seed: int, variant: str) -> np.ndarray:
        first_slab, last_slab = get_slab_index(read_slab_heights(scene_directory)[[0, -1]])
        stop_slab = max(last_slab + 1, first_slab + SLAB_STEP)
        slabs = np.arange(first_slab + seed % SLAB_STEP, stop_slab, SLAB_STEP)
        architecture = self.architecture
        if architecture.name == TrainableModel.V1:
            # v1 reads one plane, but gets whole windows so that all models share the cropping.
            architecture = replace(architecture, name=TrainableModel.V3B.value)
        stack = build_stack_for_slabs(read_flight(scene_directory, scale=1), architecture, slabs)
        labels = np.full(stack.view_counts.shape, UNOBSERVED_LABEL, np.uint8)
        labels[stack.get_plane_indices(slabs)] = _read_labels(scene_directory, stack, slabs)
        return np.concatenate([stack.values, labels[..., None]], axis=3)

    @override
    def sample_batch(self, sample_paths: SamplePaths, rng: np.random.Generator) -> np.ndarray:
        size_px = _V2_CROP_SIZE_PX if self.architecture.name == TrainableModel.V2 else CROP_SIZE_PX
        crop_count = self.batch_size * CROPS_PER_BATCH_ELEMENT
        return np.array([_sample_window(sample_paths, size_px, rng) for _ in range(crop_count)])

    @override
    def sample_validation_batch(
        self, sample_paths: SamplePaths, rng: np.random.Generator
    ) -> np.ndarray:
        return np.array([_sample_window(sample_paths, VALIDATION_CROP_SIZE_PX, rng)])

    @override
    def compute_outputs(self, network: torch.nn.Module, batch: torch.Tensor) -> ForwardResult:
        target_plane = WINDOW_OFFSETS.tolist().index(0)
        windows = batch
        if self.architecture.name == TrainableModel.V1:
            windows = batch[:, target_plane : target_plane + 1]
        logits = network(preprocess_windows(windows[..., :_WINDOW_BAND_COUNT]))
        return ForwardResult(logits, batch[:, target_plane, ..., _LABEL_CHANNEL], {})


@dataclass(frozen=True)
class ConeTask(_ThesisTask):
    """Trains v4, which predicts occupancy and reflectance from the cone above each voxel.

    A sample is a float16 array of shape (layer, voxel, channel). The channels are the flattened
    cone, the grey reflectance and the label.
    """

    @override
    def build_sample(self, scene_directory: Path, seed: int, variant: str) -> np.ndarray:
        layers = np.array(self.architecture.layers)
        flight = read_flight(scene_directory, scale=1)
        stack = build_stack_for_slabs(flight, self.architecture, layers)
        frustum = stack.get_frustum(layers)
        slab_grid, reflectance = read_slabs(scene_directory, frustum.heights, "reflectance")
        grey_field = ScalarField(slab_grid, reflectance[..., :3].mean(axis=3))
        grey_reflectance = np.nan_to_num(grey_field.interpolate_to_grid(frustum))
        labels = _read_labels(scene_directory, stack, layers)

        layer_samples = []
        for index, input_planes in enumerate(self.architecture.get_input_planes(layers)):
            cones = extract_cones(stack, input_planes)
            cones = cones.reshape(STACK_CAMERA.height, STACK_CAMERA.width, -1)
            channels = np.dstack([cones, grey_reflectance[index], labels[index]])
            layer_samples.append(channels[::_CONE_STRIDE_PX, ::_CONE_STRIDE_PX])
        sample = np.array(layer_samples, np.float16)
        return sample.reshape(len(layers), -1, sample.shape[-1])

    @override
    def sample_batch(self, sample_paths: SamplePaths, rng: np.random.Generator) -> np.ndarray:
        scene_batches = []
        for scene_index in rng.integers(len(sample_paths), size=_SCENES_PER_CONE_BATCH):
            sample = np.load(sample_paths[scene_index][0], mmap_mode="r")
            layer_count, voxel_count = sample.shape[:2]
            voxels = sample[:, rng.integers(voxel_count, size=CONES_PER_SCENE)].astype(np.float32)
            cones = voxels[..., _CONE_CHANNELS].reshape(layer_count, CONES_PER_SCENE, *_CONE_SHAPE)
            cones = apply_random_symmetry(cones, (3, 4), rng)
            voxels[..., _CONE_CHANNELS] = cones.reshape(layer_count, CONES_PER_SCENE, -1)
            scene_batches.append(voxels)
        return np.concatenate(scene_batches, axis=1)

    @override
    def compute_outputs(self, network: torch.nn.Module, batch: torch.Tensor) -> ForwardResult:
        cones = batch[..., _CONE_CHANNELS].unflatten(2, _CONE_SHAPE)
        labels = batch[..., _LABEL_CHANNEL]
        logits, reflectance = network(cones).unbind(dim=2)
        squared_errors = (reflectance - batch[..., _REFLECTANCE_CHANNEL]).square()
        reflectance_loss = (squared_errors * (labels != UNOBSERVED_LABEL)).mean()
        return ForwardResult(logits, labels, {"squared reflectance error": reflectance_loss})


def create_thesis_task(options: TrainingOptions) -> TrainingTask:
    """Return the task for `options.model`, which must be one of the thesis's networks.

    Raises:
        OptionError: `options.layers` is missing for v4, or out of range.
    """
    architecture = ThesisModelSpec(
        options.model.value, options.features, options.depth, options.layers
    )
    learning_rate = options.learning_rate or DEFAULT_THESIS_LEARNING_RATE
    if architecture.layers:
        return ConeTask(architecture, learning_rate)
    return WindowTask(architecture, learning_rate, options.batch or DEFAULT_THESIS_BATCH_SIZE)


def _sample_window(sample_paths: SamplePaths, size_px: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random crop of shape (window plane, size_px, size_px, 4) from a random scene."""
    [sample_path] = sample_paths[int(rng.integers(len(sample_paths)))]
    sample = np.load(sample_path, mmap_mode="r")
    plane_count = len(WINDOW_OFFSETS)
    max_origin = np.subtract(sample.shape[:3], (plane_count, size_px, size_px))
    plane, row, column = rng.integers(max_origin + 1)
    crop = sample[plane : plane + plane_count, row : row + size_px, column : column + size_px]
    return apply_random_symmetry(crop, (1, 2), rng)


def _read_labels(
    scene_directory: Path, stack: NormalizedFocalStack, slabs: np.ndarray
) -> np.ndarray:
    """Return the (slab, row, column) labels in the frustum of `stack`."""
    frustum = stack.get_frustum(slabs)
    slab_field = ScalarField(*read_slabs(scene_directory, frustum.heights))
    occupancy = slab_field.interpolate_to_grid(frustum)
    view_counts = stack.view_counts[stack.get_plane_indices(slabs)]
    is_unobserved = np.isnan(occupancy) | (view_counts < MIN_STACK_VIEWS)
    return np.where(is_unobserved, np.uint8(UNOBSERVED_LABEL), occupancy > OCCUPANCY_THRESHOLD)
