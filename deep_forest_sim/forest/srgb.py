"""The sRGB transfer function. Images and textures are stored with it, including their NIR band."""

import numpy as np

# The largest index of LINEAR_TO_SRGB, which corresponds to a linear intensity of 1.
MAX_LINEAR_INDEX = 4095

_ENCODED_LEVELS = np.arange(256) / 255
_LINEAR_LEVELS = np.where(
    _ENCODED_LEVELS < 0.04045, _ENCODED_LEVELS / 12.92, ((_ENCODED_LEVELS + 0.055) / 1.055) ** 2.4
)
SRGB_TO_LINEAR = _LINEAR_LEVELS.astype(np.float32)
LINEAR_TO_SRGB = (
    np.interp(np.arange(MAX_LINEAR_INDEX + 1) / MAX_LINEAR_INDEX, _LINEAR_LEVELS, np.arange(256))
    .round()
    .astype(np.uint8)
)


def encode_srgb(linear: np.ndarray) -> np.ndarray:
    """Convert linear intensities, clipped to the range from 0 to 1, to uint8 sRGB values."""
    indices = (linear * MAX_LINEAR_INDEX + 0.5).astype(np.int32)
    return np.asarray(LINEAR_TO_SRGB.take(indices, mode="clip"))
