"""The U-Nets' input: one byte for each voxel and channel, encoded from the ray counts."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from deep_forest_core.grid import MetricGrid
from deep_forest_infer.model.unet.ray_counts import F32, MAX_COUNTED_VIEWS
from deep_forest_infer.nn.arrays import (
    Array,
    cast_array,
    download_tree,
    get_namespace,
    is_on_host,
    move_like,
)

# These names are also the fields of the `evidence` point cloud.
CHANNELS = (
    "coverage",  # The logarithm of the number of views whose frustum contains the voxel.
    # Rays that end in the voxel, at full resolution and three confidence thresholds.
    "full_hits",
    "full_likely_hits",
    "full_sure_hits",
    # The same at lower resolutions, which tolerate more noise and pose error.
    "half_hits",
    "half_sure_hits",
    "quarter_hits",
    "quarter_sure_hits",
    "eighth_hits",
    # Rays that cross the voxel and end beyond it.
    "full_passes",
    "half_passes",
    "quarter_passes",
    "eighth_passes",
    # The light field: the mean of the views' relative colours, and their standard deviation.
    "brightness",
    "redness",
    "blueness",
    "spread",
    # The wide-window surfaces that touch the voxel, lie behind it, or lie in front of it.
    "surface_hits",
    "surface_sure_hits",
    "surface_passes",
    "surface_shadow",
    # How alike the textures of all covering views are, in the voxel and within about a metre.
    "coherence",
    "wide_coherence",
    "shelter",  # The fraction of rays that end above the voxel in its column.
    "near_ground",  # The height above the ground, from -1 to 3 m.
    "above_ground",  # The same, from -2 to 14 m.
)
NEUTRAL_COLOR_CODE = 127  # A colour equal to that of its surroundings.

HIT_GAIN = 3  # Compensates for the hits on one surface being spread over several layers.
COLOR_GAIN = 8
# A coherence is the sum of all pairs' correlations, divided by the view count. It is 0 by chance.
COHERENCE_GAIN = 48
WIDE_COHERENCE_SIGMA_VOXELS = 3.0
WIDE_COHERENCE_GAIN = 4  # The contrast of `wide_coherence` relative to `coherence`.
SHELTER_HIT_INDEX = CHANNELS.index("half_hits") - CHANNELS.index("full_hits")
COVERAGE_CODES = (48 * np.log1p(np.arange(MAX_COUNTED_VIEWS + 1))).clip(0, 255).astype(np.uint8)
# For `near_ground` and `above_ground`: the code on the ground, and the codes for each metre. Both
# saturate, so that the network cannot learn the heights of the training trees.
HEIGHT_CODE_RAMPS = ((64, 64), (32, 16))

_CODES = np.arange(256, dtype=F32)


def encode_coherence(coherence: Array) -> Array:
    """Return uint8 codes, which are logarithmic because a match scales with the view count."""
    codes = COHERENCE_GAIN * get_namespace(coherence).log2((coherence + 2).clip(min=1))
    return cast_array(codes.round().clip(max=255), "uint8")


@dataclass(frozen=True, eq=False)
class Evidence:
    """The encoded channels on a grid. They and the view counts may be on a device.

    Attributes:
        grid: The voxels.
        channels: (z, y, x, channel) uint8, in the order of `CHANNELS`.
        view_counts: (z, y, x) uint16, the number of views whose frustum contains each voxel. On a
            device it is int16.
        ground: (y, x) z of the ground in metres; NaN if it is not known.
    """

    grid: MetricGrid
    channels: Array
    view_counts: Array
    ground: np.ndarray

    def move_to_host(self) -> Self:
        """Return the evidence on the host."""
        evidence = download_tree(self)
        return replace(evidence, view_counts=evidence.view_counts.view(np.uint16))

    def decode_fraction(self, channel: str) -> Array:
        """Return a hit or pass channel as (z, y, x) float32 fractions of the covering views."""
        if channel.startswith("surface"):
            return self._decode_channel(channel, (_CODES / 255) ** 2)
        gain = HIT_GAIN if "hits" in channel else 1
        return self._decode_channel(channel, (_CODES / 255) ** 4 / gain)

    def decode_wide_coherence(self) -> Array:
        """Return `wide_coherence` as (z, y, x) float32, which is 0 by chance."""
        exponents = _CODES / COHERENCE_GAIN
        return self._decode_channel("wide_coherence", (2**exponents - 2) / WIDE_COHERENCE_GAIN)

    def count_matched_views(self) -> Array:
        """Return the volume's `seen`: the matched rays that reach each voxel, in units of views."""
        fraction = self.decode_fraction("full_passes") + self.decode_fraction("full_likely_hits")
        surface_fraction = self.decode_fraction("surface_passes")
        surface_fraction += self.decode_fraction("surface_hits")
        fraction = get_namespace(fraction).maximum(fraction, surface_fraction)
        return fraction * (cast_array(self.view_counts, "float32") + 1)

    def _decode_channel(self, channel: str, value_by_code: np.ndarray) -> Array:
        if not is_on_host(self.channels):
            indices = self.channels[..., CHANNELS.index(channel)].int()
            return move_like(value_by_code, indices)[indices]
        codes = cv2.extractChannel(
            self.channels.reshape(-1, *self.channels.shape[2:]), CHANNELS.index(channel)
        )
        return np.asarray(cv2.LUT(codes, value_by_code).reshape(self.grid.shape))
