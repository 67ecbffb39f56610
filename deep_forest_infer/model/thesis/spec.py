"""The thesis architectures and the focal planes that each reads. This does not import torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from deep_forest_core.constants import NIR_BAND, RGB_BANDS
from deep_forest_core.errors import OptionError
from deep_forest_core.slabs import SLAB_COUNT
from deep_forest_infer.model.base import DEFAULT_SLAB_STEP, ModelSpec
from deep_forest_infer.nn.weights_metadata import WeightsFormat

WEIGHTS_FORMAT = WeightsFormat("Deep Forest thesis weights", 1)

VEGETATION_BANDS = ("red", NIR_BAND, "ndvi")
GREY_BANDS = ("grey",)
BANDS_BY_MODEL = {
    "v1": RGB_BANDS,
    "v2": VEGETATION_BANDS,
    "v3": VEGETATION_BANDS,
    "v3b": RGB_BANDS,
    "v4": GREY_BANDS,
}
SLAB_STEP = DEFAULT_SLAB_STEP  # The planes of a window are as far apart as the predicted slabs.
# Four of 16 planes: the slab's lower face, its middle, its upper face, and one plane above it,
# where the blur comes from.
WINDOW_OFFSETS = SLAB_STEP * np.array([-1, 0, 1, 2])
CONE_SLICE_COUNT = 21
MIN_STACK_VIEWS = 4  # A focal plane of fewer views blurs too little, so its samples are unknown.


@dataclass(frozen=True)
class ThesisModelSpec:
    """One architecture. Its fields are stored in the weights file, under `design`.

    Attributes:
        name: v1, v2, v3, v3b or v4.
        features: The width of the first level of v3 and v3b.
        depth: The number of pooling steps of v3 and v3b.
        layers: The slab indices for which v4 has a network.

    Raises:
        OptionError: The name is unknown, or `layers` does not suit it.
    """

    name: str
    features: int = 16
    depth: int = 4
    layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(sorted(set(self.layers))))
        if self.name not in BANDS_BY_MODEL:
            raise OptionError(
                f"model must be one of {', '.join(BANDS_BY_MODEL)}, got {self.name!r}"
            )
        if self.name == "v4" and not self.layers:
            raise OptionError("v4 needs --layers, such as 200")
        if self.name != "v4" and self.layers:
            raise OptionError(f"--layers applies only to v4, not to {self.name}")
        if not all(0 <= layer < SLAB_COUNT for layer in self.layers):
            raise OptionError(f"layers must be from 0 to {SLAB_COUNT - 1}, got {list(self.layers)}")

    @property
    def bands(self) -> tuple[str, ...]:
        """The bands of the network's input."""
        return BANDS_BY_MODEL[self.name]

    @property
    def model_spec(self) -> ModelSpec:
        """The architecture as the pipeline sees it."""
        return ModelSpec(required_bands=self.bands, predicts_slabs=True, layers=self.layers)

    def accepts_bands(self, bands: tuple[str, ...]) -> bool:
        """Return whether a stack with these bands, measured or synthetic, is a valid input."""
        return tuple(band.removesuffix("_synthetic") for band in bands) == self.bands

    def get_input_planes(self, slabs: np.ndarray) -> np.ndarray:
        """Return the (slab, plane) indices of the focal planes that each slab is predicted from."""
        if self.layers:
            return np.linspace(slabs, SLAB_COUNT - 1, CONE_SLICE_COUNT, axis=1).round().astype(int)
        return slabs[:, None] + (0 if self.name == "v1" else WINDOW_OFFSETS)

    def find_predictable_slabs(self, planes: np.ndarray) -> np.ndarray:
        """Return the indices of the slabs whose input planes are all among `planes`."""
        candidates = np.array(self.layers) if self.layers else planes
        is_complete = np.isin(self.get_input_planes(candidates), planes).all(axis=1)
        return np.asarray(candidates[is_complete])


def read_architecture(metadata: dict[str, Any]) -> ThesisModelSpec:
    """Return the architecture stored in a weights file's metadata."""
    return ThesisModelSpec(**metadata["design"])


def read_spec(metadata: dict[str, Any]) -> ModelSpec:
    """Return the spec of the architecture stored in a weights file's metadata."""
    return read_architecture(metadata).model_spec
