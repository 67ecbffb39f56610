"""A view's brightness and hue relative to their surroundings, which the light field averages."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deep_forest_core.constants import RGB_BANDS
from deep_forest_core.flight import View
from deep_forest_infer.imaging.filters import transform_channels
from deep_forest_infer.imaging.stacks import ImageStack
from deep_forest_infer.nn.arrays import Array, cast_array
from deep_forest_infer.reconstruction.pyramid import BandWhitening

_PYRAMID_LEVEL = 1  # Colours are kept at half resolution.
_CODES_PER_STD = 10  # Codes for one standard deviation over the flight.
_MAX_CODE = 127
_OPPONENT_HUES = np.array([[1, -1, 0], [-0.5, -0.5, 1]])  # Red against green; blue against both.
# The smallest standard deviation that a hue is normalized by, as a fraction of the brightness's.
_MIN_HUE_CONTRAST = 0.1
_PIXEL_SAMPLE_STRIDE = 7


@dataclass(frozen=True, eq=False)
class RelativeColorEncoder:
    """Encodes a view as brightness, redness and blueness.

    Unlike the whitened bands, these axes mean the same in every flight. Without red, green and
    blue bands, both hues are 0.

    Attributes:
        matrix: The (3, 3) transform from whitened bands to codes.
    """

    matrix: np.ndarray

    def __call__(self, pyramid: Sequence[ImageStack]) -> Array:
        """Return the (view, row, column, 3) int8 codes of a whitened pyramid."""
        codes = transform_channels(pyramid[_PYRAMID_LEVEL].images, self.matrix)
        return cast_array(codes.round().clip(-_MAX_CODE, _MAX_CODE), "int8")


def create_color_encoder(
    whitening: BandWhitening, bands: tuple[str, ...], sample_pyramids: Sequence[Sequence[View]]
) -> RelativeColorEncoder:
    """Fit the encoder's scale to a flight.

    Args:
        whitening: The transform that produced the pyramids.
        bands: The flight's band names.
        sample_pyramids: The whitened pyramids of a few views, each finest first.
    """
    opponent_axes = np.zeros((3, len(bands)))
    opponent_axes[0] = 1 / len(bands)
    if set(RGB_BANDS) <= set(bands):
        opponent_axes[1:, [bands.index(band) for band in RGB_BANDS]] = _OPPONENT_HUES
    matrix = opponent_axes @ np.linalg.pinv(whitening.matrix)
    views = [pyramid[_PYRAMID_LEVEL] for pyramid in sample_pyramids]
    pixels = np.concatenate([view.image[view.mask][::_PIXEL_SAMPLE_STRIDE] for view in views])
    std = (pixels @ matrix.T).std(0)
    scale = np.maximum(std, _MIN_HUE_CONTRAST * std[0] + 1e-9)
    return RelativeColorEncoder(_CODES_PER_STD * matrix / scale[:, None])
