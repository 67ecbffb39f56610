"""The volumetric model's inputs: a matched flight with its views, or a point cloud."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, override

import numpy as np
import torch

from deep_forest_core.flight import Flight
from deep_forest_core.frames import WorldFrame
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_infer.model.unet.evidence import Evidence
from deep_forest_infer.model.unet.input import POINT_FIELD_NAMES, DenseUNetInput, EvidencePredictor
from deep_forest_infer.model.unet.network import UNet, run_unet
from deep_forest_infer.model.unet.offline import OfflineUNetInput
from deep_forest_infer.model.unet.terrain import TerrainEstimate
from deep_forest_infer.model.volumetric.fit_evidence import FIT_CHANNELS, FitEvidence, FlightFitter
from deep_forest_infer.reconstruction.frustum_index import FrustumIndex

VOLUMETRIC_FIELD_NAMES = (*POINT_FIELD_NAMES, *FIT_CHANNELS)

# Takes the evidence, the (z, y, x, 3) outputs of the voxel network on it, and the fit.
type FitPredictor = Callable[[Evidence, torch.Tensor, FitEvidence], Volume]


@dataclass(frozen=True, eq=False)
class VolumetricInput:
    """A matched flight, which is fitted tile by tile.

    Attributes:
        matches: The default model's input.
        fitter: The views.
        network: The voxel network, whose prediction each fit starts from.
    """

    matches: OfflineUNetInput
    fitter: FlightFitter
    network: UNet

    @property
    def frame(self) -> WorldFrame:
        """As in `ModelInput`."""
        return self.matches.frame

    @property
    def bounds(self) -> Bounds:
        """As in `ModelInput`."""
        return self.matches.bounds

    @property
    def terrain(self) -> TerrainEstimate:
        """As in `ModelInput`."""
        return self.matches.terrain

    @property
    def attributes(self) -> dict[str, Any]:
        """The default model's attributes, the quality, and the bands of the reflectance."""
        bands = ", ".join(self.fitter.views[0].bands)
        return self.matches.attributes | {"quality": self.fitter.quality.value, "bands": bands}

    def encode_points(self, origin: np.ndarray) -> np.ndarray:
        """Serialize the evidence without the reflectance; see `ModelInput.encode_points`."""
        evidence = self.matches.build_evidence(
            self.matches.grid.check_memory_limit()
        ).move_to_host()
        _, fit = fit_evidence(self.network, self.fitter, evidence, self.bounds)
        points = DenseUNetInput(evidence, self.frame).encode_points(origin)
        point_bytes = points.view(np.uint8).reshape(*points.shape, -1)
        point_bytes = np.dstack([point_bytes, fit.channels.reshape(*points.shape, -1)])
        dtype = np.dtype([*points.dtype.descr, *((name, "u1") for name in FIT_CHANNELS)])
        return point_bytes.view(dtype)[..., 0]

    def predict_tiles(self, predict: FitPredictor, grid: MetricGrid) -> Iterator[Volume]:
        """Yield the tiles of `grid` that contain covered columns."""
        frustum_index = FrustumIndex(self.fitter.views)

        def create_predictor(context_grid: MetricGrid) -> EvidencePredictor:
            # A fit needs one view at least, for the number of bands.
            views = frustum_index.select_views(context_grid.bounds) or self.fitter.views[:1]
            return partial(_predict_tile, predict, self.network, self.fitter.restrict_views(views))

        return self.matches.map_tiles(create_predictor, grid)


def fit_evidence(
    network: UNet, fitter: FlightFitter, evidence: Evidence, region: Bounds
) -> tuple[torch.Tensor, FitEvidence]:
    """Return the voxel network's outputs on `evidence`, and the fit within `region`."""
    outputs = run_unet(network, evidence).cpu()
    return outputs, fitter.fit_region(evidence, outputs, region)


def _predict_tile(
    predict: FitPredictor, network: UNet, fitter: FlightFitter, evidence: Evidence, tile: MetricGrid
) -> Volume:
    evidence = evidence.move_to_host()
    region = tile.bounds.with_z_range(*evidence.grid.bounds.z_range)
    return predict(evidence, *fit_evidence(network, fitter, evidence, region))


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseVolumetricInput(DenseUNetInput):
    """The evidence and the fit of a whole flight, as the `evidence` point cloud carries them."""

    fit: FitEvidence

    @classmethod
    @override
    def from_points(cls, points: np.ndarray, georeference: WorldFrame) -> Self:
        point_bytes = points.view(np.uint8).reshape(*points.shape, -1)
        unet_bytes, fit_bytes = np.split(point_bytes, [-len(FIT_CHANNELS)], axis=2)
        dtype = np.dtype(points.dtype.descr[: -len(FIT_CHANNELS)])
        matches = DenseUNetInput.from_points(unet_bytes.copy().view(dtype)[..., 0], georeference)
        fit = FitEvidence(fit_bytes.reshape(*matches.evidence.grid.shape, -1))
        return cls(matches.evidence, matches.frame, fit=fit)


@dataclass(eq=False)
class VolumetricInputBuilder:
    """The volumetric model's `InputBuilder`, which only collects the views.

    Attributes:
        reconstruct_flight: Returns the input for a complete flight.
    """

    reconstruct_flight: Callable[[Flight], VolumetricInput]
    _flights: list[Flight] = field(default_factory=list, init=False)

    def add_views(self, flight: Flight) -> None:
        """Add the next views, in flight order and with z up."""
        self._flights.append(flight)

    def build_input(self) -> VolumetricInput:
        """Match all views and estimate the terrain."""
        views = [view for flight in self._flights for view in flight]
        return self.reconstruct_flight(replace(self._flights[0], views=views))
