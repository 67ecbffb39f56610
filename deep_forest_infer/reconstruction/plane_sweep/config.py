"""The matching parameters that a flight's first views determine for all of its views."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from deep_forest_core.flight import View
from deep_forest_infer.imaging.rectification import compute_nadir_rotation, downscale_view
from deep_forest_infer.reconstruction.base import DEPTH_MAP_COUNT
from deep_forest_infer.reconstruction.pyramid import BandWhitening, PyramidSource, build_pyramid
from deep_forest_infer.reconstruction.scene_depth import select_spread_views
from deep_forest_infer.reconstruction.thumbnails import MIN_THUMBNAIL_SIZE_PX

MIN_GROUND_SAMPLE_DISTANCE_M = 0.035  # Finer images are downscaled to this many metres a pixel.


@dataclass(frozen=True, eq=False)
class MatchingConfig:
    """The scale, orientation and band whitening that all pyramids of a flight share.

    Attributes:
        scene_depth: Typical distance below the cameras, in metres.
        rotation: The (3, 3) camera-to-world rotation of every nadir camera.
        focal_length_px: The focal length of the finest level.
        level_count: Number of pyramid levels.
        whitening: The map from the flight's bands to three channels.
    """

    scene_depth: float
    rotation: np.ndarray
    focal_length_px: float
    level_count: int
    whitening: BandWhitening

    @classmethod
    def from_views(cls, views: Sequence[View], scene_depth: float) -> Self:
        """Derive the parameters from prepared `views` that are `scene_depth` metres high."""
        camera = views[0].camera
        focal_length_px = min(camera.fx, scene_depth / MIN_GROUND_SAMPLE_DISTANCE_M)
        short_side_px = min(camera.width, camera.height) * focal_length_px / camera.fx
        halving_count = int(math.log2(max(short_side_px / MIN_THUMBNAIL_SIZE_PX, 1)))
        level_count = max(1 + halving_count, DEPTH_MAP_COUNT)
        sample_views = [
            downscale_view(view, focal_length_px / view.camera.fx)
            for view in select_spread_views(views)
        ]
        whitening = BandWhitening.from_views(sample_views)
        rotation = compute_nadir_rotation(views[0].pose)
        return cls(scene_depth, rotation, focal_length_px, level_count, whitening)

    def create_pyramid_source(self, view: View) -> PyramidSource:
        """Return a prepared `view` at the scale of the finest level."""
        return PyramidSource.from_view(view, self.rotation, self.focal_length_px)

    def build_pyramid(self, view: View) -> list[View]:
        """Return the nadir pyramid of a prepared `view`, finest first."""
        return build_pyramid(
            view, self.whitening, self.rotation, self.focal_length_px, self.level_count
        )
