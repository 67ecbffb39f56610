"""What matching keeps of each view."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from deep_forest_core.camera import Camera
from deep_forest_infer.nn.arrays import Array, move_to_device
from deep_forest_infer.reconstruction.plane_sweep.sweep import move_features
from deep_forest_infer.reconstruction.texture import TextureMap
from deep_forest_infer.reconstruction.thumbnails import Thumbnail


class FeatureMap(NamedTuple):
    """One pyramid level: its nadir camera, and its padded (3, row, column) uint8 features."""

    camera: Camera
    features: Array


@dataclass(frozen=True, eq=False)
class ViewFeatures:
    """All that matching needs of a view.

    Attributes:
        pose: The (4, 4) camera-to-world matrix of its nadir camera.
        levels: Its feature pyramid, finest first.
        thumbnail: The spectrum of its coarsest level.
        fine_texture: Its texture for `ViewDepth.texture`.
        coarse_texture: Its texture for wide-window matching.
    """

    pose: np.ndarray
    levels: list[FeatureMap]
    thumbnail: Thumbnail
    fine_texture: TextureMap
    coarse_texture: TextureMap

    def move_to(self, device: str | None) -> Self:
        """Return the features with those that are matched on `device`, or on the host."""
        levels = [FeatureMap(camera, move_features(codes, device)) for camera, codes in self.levels]
        camera, texture = self.coarse_texture
        coarse_texture = TextureMap(camera, move_to_device(texture, device))
        return replace(self, levels=levels, coarse_texture=coarse_texture)
