"""The default model: learnt matching features, and U-Nets for the terrain and the voxels."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deep_forest_core.errors import ModelError
from deep_forest_core.flight import Flight
from deep_forest_core.frames import WorldFrame
from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_infer.model.base import HeightRangeEstimator, ModelInput, ModelSpec, OnnxPart
from deep_forest_infer.model.onnx_examples import create_example_tensor
from deep_forest_infer.model.point_encoding import create_field_mismatch_error, get_payload_fields
from deep_forest_infer.model.unet.builder import (
    UNetInputBuilder,
    build_offline_input,
    create_estimator,
)
from deep_forest_infer.model.unet.evidence import Evidence
from deep_forest_infer.model.unet.input import POINT_FIELD_NAMES, DenseUNetInput, UNetInput
from deep_forest_infer.model.unet.migration import migrate_tensors
from deep_forest_infer.model.unet.network import INPUT_SCALE, UNet, UNetNetworks, run_unet
from deep_forest_infer.model.unet.offline import OfflineUNetInput
from deep_forest_infer.model.unet.postprocessing import create_volume
from deep_forest_infer.model.unet.spec import UNET_SPEC, WEIGHTS_FORMAT
from deep_forest_infer.nn.devices import select_device
from deep_forest_infer.nn.weights_io import load_network, save_network
from deep_forest_infer.options import MappingOptions
from deep_forest_infer.reconstruction.base import DepthEstimator
from deep_forest_infer.reconstruction.plane_sweep.features import (
    FeatureNetwork,
    compute_local_contrast,
)
from deep_forest_infer.tasks.runner import TaskRunner


@dataclass(frozen=True, eq=False)
class UNetModel:
    """The default `OccupancyModel`; that protocol documents the attributes and methods."""

    name: str
    network: UNetNetworks
    card: dict[str, Any]

    @property
    def spec(self) -> ModelSpec:
        """What the model reads and predicts."""
        return UNET_SPEC

    def create_depth_estimator(self, *, poses_refined: bool = False) -> DepthEstimator:
        """Return an empty depth estimator with this model's matching features."""
        return create_estimator(self.network.features, poses_refined=poses_refined)

    def create_input_builder(
        self, options: MappingOptions, *, estimate_height_range: HeightRangeEstimator
    ) -> UNetInputBuilder:
        """Return a builder for one flight. The model finds the height range itself."""
        return UNetInputBuilder(self.network, self.predict_evidence, options)

    def build_input(
        self, flight: Flight, options: MappingOptions, runner: TaskRunner
    ) -> OfflineUNetInput:
        """Reconstruct a complete flight; see `DistributableModel`."""
        return build_offline_input(self.network, flight, options, runner)

    def predict_tiles(self, model_input: ModelInput, grid: MetricGrid) -> Iterator[Volume]:
        """Yield the network's 25 cm voxels, resampled onto the tiles of `grid`."""
        if not (isinstance(model_input, UNetInput) or type(model_input) is DenseUNetInput):
            raise ModelError(
                f"model {self.name!r} requires voxel evidence, "
                f"but received a {type(model_input).__name__}"
            )
        return model_input.predict_tiles(self.predict_evidence, grid)

    def predict_evidence(self, evidence: Evidence, _tile: MetricGrid | None = None) -> Volume:
        """Run the voxel network once, and return the volume on the grid of `evidence`."""
        return create_volume(run_unet(self.network.voxels, evidence), evidence)

    def decode_input(self, points: np.ndarray, georeference: WorldFrame) -> DenseUNetInput:
        """Return the evidence that a point cloud carries."""
        if get_payload_fields(points) != POINT_FIELD_NAMES:
            raise create_field_mismatch_error(self.name, "voxel evidence", points)
        return DenseUNetInput.from_points(points, georeference)

    def get_onnx_parts(self) -> list[OnnxPart]:
        """Return the voxel network, the terrain network and the matching features."""
        return [
            create_unet_part("", self.network.voxels),
            create_unet_part("_terrain", self.network.terrain),
            _create_feature_part(self.network.features),
        ]

    def save(self, path: Path) -> None:
        """Write the weights and the card to a safetensors file."""
        widths = self.network.voxels.widths
        save_network(self.network, path, WEIGHTS_FORMAT, widths=widths, card=self.card)


def load_weights(path: Path, metadata: dict[str, Any]) -> UNetModel:
    """Load the model from a weights file with this metadata, onto the best device."""
    network, card = load_network(
        path, WEIGHTS_FORMAT, lambda _: UNetNetworks(metadata["widths"]), migrate_tensors
    )
    return UNetModel(path.stem, network.eval().to(select_device()), card)


def create_unet_part(file_suffix: str, network: UNet) -> OnnxPart:
    """Return a U-Net's ONNX part, which takes a batch of uint8 channels."""

    def forward(evidence: torch.Tensor) -> torch.Tensor:
        return network.forward_scaled(evidence.float() * INPUT_SCALE)

    def create_example_input(size: int) -> torch.Tensor:
        # The three sides differ, so that the exporter does not assume that they are equal.
        shape = [network.stride * (size + axis) for axis in range(3)]
        return (128 * create_example_tensor(1, *shape, network.own.in_features)).byte()

    return OnnxPart(file_suffix, network, forward, create_example_input, dynamic_axes=(1, 2, 3))


def _create_feature_part(network: FeatureNetwork) -> OnnxPart:
    def forward(images: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(network(images, compute_local_contrast(images)))

    def create_example_input(size: int) -> torch.Tensor:
        return create_example_tensor(1, 32 * size, 48 * size, 3)

    return OnnxPart("_features", network, forward, create_example_input, dynamic_axes=(1, 2))
