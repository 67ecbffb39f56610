"""The interface between the pipeline and an occupancy model.

A model owns its depth estimator, evidence channels, caches, point cloud fields and ONNX parts.
Code outside the model's package uses only the protocols here. This module does not import torch.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from deep_forest_core.constants import NIR_BAND
from deep_forest_core.errors import OptionError
from deep_forest_core.flight import Flight
from deep_forest_core.frames import WorldFrame
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_core.volume.resampling import ScalarField
from deep_forest_infer.options import MappingOptions

if TYPE_CHECKING:
    import torch

    from deep_forest_infer.tasks.runner import TaskRunner

# The difference in index between the slabs that a slab model predicts by default.
DEFAULT_SLAB_STEP = 5

# Returns the z of the ground under a flight's central view and of its highest plant, in metres.
type HeightRangeEstimator = Callable[[Flight], tuple[float, float]]


@dataclass(frozen=True)
class ModelSpec:
    """What a model reads and predicts. It is available without loading the model.

    Attributes:
        required_bands: The bands of the model's input; empty if it accepts any.
        output_variables: The names of the volume's arrays.
        supports_terrain: Whether it accepts the `terrain` option.
        supports_quality: Whether it accepts the `quality` option.
        is_incremental: Whether its builder is an `IncrementalInputBuilder`.
        predicts_slabs: Whether it is also a `SlabModel`.
        layers: The only slab indices that it can predict; empty if it is not restricted.
    """

    required_bands: tuple[str, ...] = ()
    output_variables: tuple[str, ...] = ("occupancy", "views")
    supports_terrain: bool = False
    supports_quality: bool = False
    is_incremental: bool = False
    predicts_slabs: bool = False
    layers: tuple[int, ...] = ()

    @property
    def needs_nir(self) -> bool:
        """Whether a flight without a NIR band needs a predicted one."""
        return NIR_BAND in self.required_bands

    def check_terrain_support(self, model_name: str) -> None:
        """Raise `OptionError` unless the model accepts the `terrain` option."""
        if not self.supports_terrain:
            raise OptionError(
                f"model {model_name!r} does not support the terrain option; "
                "omit it, or use the default model"
            )

    def check_quality_support(self, model_name: str) -> None:
        """Raise `OptionError` unless the model accepts the `quality` option."""
        if not self.supports_quality:
            raise OptionError(
                f"model {model_name!r} does not support the quality option; "
                "omit it, or use the model 'volumetric'"
            )


class TerrainMap(Protocol):
    """A coarse estimate of the ground and the canopy, in the volume's frame."""

    @property
    def ground_detected(self) -> bool:
        """Whether any ground is visible. If not, all ground heights are extrapolated."""

    @property
    def canopy_top_z(self) -> np.ndarray:
        """The (y, x) z of the highest plant in metres; NaN where too few views cover a column."""

    @property
    def covered_area_m2(self) -> float:
        """The area that enough views cover."""

    def interpolate_ground(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the z of the ground at coordinates of equal shape, all in metres."""

    def compute_bounds(self) -> Bounds | None:
        """Return the extent of the covered vegetation, or None if nothing is covered."""

    def create_preview_volume(self) -> Volume:
        """Return the coarse occupancy between the ground and the canopy top."""


class Preview(NamedTuple):
    """A coarse volume of a survey in progress, the extent of its vegetation, and its frame."""

    volume: Volume
    bounds: Bounds
    frame: WorldFrame


class ModelInput(Protocol):
    """A reconstructed flight, from which the model that built it predicts a volume."""

    @property
    def frame(self) -> WorldFrame:
        """The transform from the frame of the input poses to that of the volume."""

    @property
    def bounds(self) -> Bounds:
        """The extent of the volume if no bounds are requested."""

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that the volume records about this input."""

    @property
    def terrain(self) -> TerrainMap | None:
        """The terrain, if the model estimates one."""

    def encode_points(self, origin: np.ndarray) -> np.ndarray:
        """Serialize the input for the `evidence` point cloud.

        Args:
            origin: The (3,) point to subtract, because float32 cannot hold UTM coordinates.

        Returns:
            A structured (plane, sample) array, lowest plane first, with the fields `x`, `y`,
            `z` and `views`, followed by the model's own.

        Raises:
            LimitExceededError: The input is too large to be held in memory.
        """


class InputBuilder(Protocol):
    """Reconstructs one flight into a model's input."""

    def add_views(self, flight: Flight) -> None:
        """Add the next views, in flight order and with z up."""

    def build_input(self) -> ModelInput:
        """Return the input for all views so far. More may be added afterwards."""


class IncrementalInputBuilder(InputBuilder, Protocol):
    """An `InputBuilder` that can do most of its work in bounded steps during the flight."""

    @property
    def terrain(self) -> TerrainMap | None:
        """The result of the last successful `update_terrain`."""

    def set_georeference(self, georeference: WorldFrame) -> None:
        """Set the transform from the views' frame to the volume's. It may change at any time."""

    def update_terrain(self) -> None:
        """Estimate the terrain so far. Raises `DeepForestError` if that is not yet possible."""

    def build_partial_input(self, *, include_newest: bool) -> ModelInput | None:
        """Return an input for the flight so far, or None if there is no terrain estimate yet.

        Unlike `build_input`, this keeps all precomputed work.

        Args:
            include_newest: Match all views and estimate the terrain first. Otherwise the input
                has the views of the last `update_terrain`, and costs nothing to build.
        """

    def precompute_step(self, *, finishing: bool, predict_tiles: bool) -> bool:
        """Do one step of the remaining work, and return whether there was any.

        Args:
            finishing: No more views are expected.
            predict_tiles: Also predict the tiles that later views are unlikely to change.
        """


@dataclass(frozen=True)
class OnnxPart:
    """A network that is exported as one ONNX file.

    Attributes:
        file_suffix: The text appended to the stem of the file name.
        network: The module that holds the parameters.
        forward: The function to export, from one tensor to one tensor.
        create_example_input: Returns an input whose dynamic axes grow with its argument.
        dynamic_axes: The input axes whose size may vary.
    """

    file_suffix: str
    network: "torch.nn.Module"
    forward: "Callable[[torch.Tensor], torch.Tensor]"
    create_example_input: "Callable[[int], torch.Tensor]"
    dynamic_axes: tuple[int, ...] = ()


class OccupancyModel(Protocol):
    """A trained model that predicts a volume from a flight."""

    @property
    def name(self) -> str:
        """The stem of the weights file."""

    @property
    def spec(self) -> ModelSpec:
        """What the model reads and predicts."""

    @property
    def card(self) -> dict[str, Any]:
        """The training record: seeds, presets, steps, validation and mean height profile."""

    @property
    def network(self) -> "torch.nn.Module":
        """The module that holds all parameters."""

    def create_input_builder(
        self, options: MappingOptions, *, estimate_height_range: HeightRangeEstimator
    ) -> InputBuilder:
        """Return a builder for one flight.

        Args:
            options: The mapping options.
            estimate_height_range: For a model that cannot find the vegetation's heights itself.
        """

    def predict_tiles(self, model_input: ModelInput, grid: MetricGrid) -> Iterator[Volume]:
        """Yield disjoint parts of `grid` with its full height. Omitted columns are unknown.

        Raises:
            ModelError: `model_input` was built for another model.
        """

    def decode_input(self, points: np.ndarray, georeference: WorldFrame) -> ModelInput:
        """Invert `ModelInput.encode_points(georeference.origin)`.

        Raises:
            ModelError: The fields are those of another model or release.
        """

    def get_onnx_parts(self) -> Sequence[OnnxPart]:
        """Return the networks to export."""

    def save(self, path: Path) -> None:
        """Write the weights and the card to a safetensors file."""


@runtime_checkable
class DistributableModel(Protocol):
    """A model that maps a complete flight as pure tasks, for workers and checkpoints."""

    def build_input(
        self, flight: Flight, options: MappingOptions, runner: "TaskRunner"
    ) -> ModelInput:
        """Return the input that the model's builder would, whose tiles are tasks too.

        Args:
            flight: All views, in flight order and with z up.
            options: The mapping options.
            runner: Runs the tasks. Its scope identifies the other arguments and the model.
        """


class SlabModel(Protocol):
    """A model whose own output grid is the slabs of the central view's frustum."""

    def predict_slabs(
        self, flight: Flight, requested_grid: MetricGrid, slabs: np.ndarray | None = None
    ) -> ScalarField:
        """Return the probabilities in `slabs`, or by default at the heights of `requested_grid`."""


class UnshippedModel(NamedTuple):
    """An architecture that can be trained, but for which no weights are shipped."""

    name: str
    spec: ModelSpec
    parameter_count: int


def create_requested_grid(options: MappingOptions) -> MetricGrid | None:
    """Return the grid of `options.bounds` and `options.voxel`, or None without bounds."""
    return None if options.bounds is None else MetricGrid.from_bounds(options.bounds, options.voxel)


def compute_card_digest(model: OccupancyModel) -> str:
    """Return the hexadecimal SHA-256 of the model's card, which any further training changes."""
    return hashlib.sha256(json.dumps(model.card, sort_keys=True).encode()).hexdigest()


def get_training_scenes(model: OccupancyModel) -> list[tuple[int, str]]:
    """Return the seed and the preset of each scene that `model` was trained on."""
    # A card without presets was written when `thesis` was the only one.
    presets = model.card.get("presets", itertools.repeat("thesis"))
    return list(zip(model.card["seeds"], presets, strict=False))


def was_trained_on(model: OccupancyModel, description: Mapping[str, Any]) -> bool:
    """Return whether `model` was trained on the scene with this `scene.yaml` content."""
    return (description["seed"], description["preset"]) in get_training_scenes(model)
