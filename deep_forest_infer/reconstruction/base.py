"""The interface between depth estimators and the models that use their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from deep_forest_core.camera import Camera
from deep_forest_core.flight import View
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_infer.imaging.stacks import ImageStack
from deep_forest_infer.nn.arrays import Array, download_tree, move_to_device
from deep_forest_infer.reconstruction.pyramid import BandWhitening
from deep_forest_infer.tasks.runner import TaskRunner

DEPTH_MAP_COUNT = 4  # Resolutions for each view; each has half the width of the one before.
DEPTH_STEP_COUNT = 65_000  # Quantization steps from the camera to `ViewDepth.far_depth`.
_MATCHED_DEPTH_QUANTILE = 0.99

# A model can keep image data with each view's depth, since the images themselves are discarded. An
# encoder maps the result of `build_pyramids` to each view's `ViewDepth.appearance`. The factory
# is called once for a flight, with its whitening, its band names and the pyramids of a few views.
type AppearanceEncoder = Callable[[Sequence[ImageStack]], Array]
type AppearanceEncoderFactory = Callable[
    [BandWhitening, tuple[str, ...], Sequence[Sequence[View]]], AppearanceEncoder
]


class DepthMap(NamedTuple):
    """A view's depth at one resolution, rectified to look straight down.

    Attributes:
        pixel_to_ray: (3, 3), from (column, row, 1) to the ray's world-frame step for 1 m of depth.
        depth: (row, column) uint16 distance below the camera, in units of `ViewDepth.depth_unit`.
        confidence: (row, column) uint8, which is 0 where the depth is unknown.
    """

    pixel_to_ray: np.ndarray
    depth: Array
    confidence: Array


class RayTexture(NamedTuple):
    """A view's texture, rectified to look straight down.

    Attributes:
        pixel_to_ray: As in `DepthMap`.
        texture: (row, column, 4) int8; see `TextureMap`.
    """

    pixel_to_ray: np.ndarray
    texture: Array


@dataclass(frozen=True, eq=False)
class ViewDepth:
    """The first surface along each ray of a view, which is all that is kept after matching.

    Its images are on the device that matched it, or on the host. Its matrices are on the host.

    Attributes:
        camera: The view's camera, as it was passed to the estimator.
        pose: Its (4, 4) camera-to-world matrix, as it was passed to the estimator.
        depth_maps: `DEPTH_MAP_COUNT` maps of one field of view, finest first.
        surface: A coarse, continuous surface, which also spans crowns whose leaves do not match.
        texture: The pattern of light and shade, which any two views of a voxel can compare.
        appearance: The `AppearanceEncoder`'s result, or an empty array if there is no encoder.
        near_depth: Start of the depth range that was searched, in metres below the camera.
        far_depth: End of that range.
    """

    camera: Camera
    pose: np.ndarray
    depth_maps: list[DepthMap]
    surface: DepthMap
    texture: RayTexture
    appearance: Array
    near_depth: float
    far_depth: float

    @property
    def depth_unit(self) -> float:
        """The metres for each step of `DepthMap.depth`."""
        return self.far_depth / DEPTH_STEP_COUNT

    @cached_property
    def matched_bounds(self) -> Bounds:
        """The frustum's bounding box, down to the depth of nearly all confident matches."""
        _, depth, confidence = download_tree(self.depth_maps[-1])
        confident_depths = depth[confidence >= np.median(confidence)]
        max_steps = float(np.quantile(confident_depths, _MATCHED_DEPTH_QUANTILE))
        return self.compute_frustum_bounds(max_steps * self.depth_unit)

    def apply_transform(self, transform: np.ndarray) -> Self:
        """Return a copy moved by a (4, 4) `transform`: a translation and a rotation about z."""

        def rotate_rays[Image: (DepthMap, RayTexture)](image: Image) -> Image:
            return image._replace(pixel_to_ray=transform[:3, :3] @ image.pixel_to_ray)

        return replace(
            self,
            pose=transform @ self.pose,
            depth_maps=[rotate_rays(depth_map) for depth_map in self.depth_maps],
            surface=rotate_rays(self.surface),
            texture=rotate_rays(self.texture),
        )

    def move_to(self, device: str | None) -> Self:
        """Return a copy whose images are on `device`, or on the host if that is None."""

        def move_images[Image: (DepthMap, RayTexture)](image: Image) -> Image:
            pixel_to_ray, *arrays = image
            return type(image)(pixel_to_ray, *(move_to_device(array, device) for array in arrays))

        return replace(
            self,
            depth_maps=[move_images(depth_map) for depth_map in self.depth_maps],
            surface=move_images(self.surface),
            texture=move_images(self.texture),
            appearance=move_to_device(self.appearance, device),
        )

    def compute_frustum_bounds(self, max_depth: float) -> Bounds:
        """Return the bounding box of the frustum, down to `max_depth` metres below the camera."""
        return compute_frustum_bounds(self.camera, self.pose, max_depth)

    def intersects_grid(self, grid: MetricGrid) -> bool:
        """Return whether the frustum's bounding box, down to the grid's floor, overlaps `grid`."""
        grid_bounds = grid.bounds
        max_depth = max(self.pose[2, 3] - grid_bounds.minimum.z, 0)
        return self.compute_frustum_bounds(max_depth).intersects(grid_bounds)


class DepthEstimator(Protocol):
    """Incremental estimation of a `ViewDepth` for each view of one flight.

    The result must not depend on how the views are split between calls of `add_views`, or on calls
    of `match_speculatively`. Views that cannot be matched, such as blank ones, are omitted.
    """

    @property
    def finalized_view_depths(self) -> list[ViewDepth]:
        """The results that no later view can change. The list only grows."""

    @property
    def deferred_view_depths(self) -> list[ViewDepth]:
        """The speculative results of older views that still await better neighbours."""

    def match_flight(self, views: Sequence[View], runner: TaskRunner) -> list[ViewDepth]:
        """Return what `add_views(views)` and `get_view_depths()` give on an empty estimator.

        The work runs as tasks of `runner`, whose scope must identify the views and the estimator.
        The errors are those of the two methods, and this estimator's views stay as they are.
        """

    def add_views(self, views: Sequence[View]) -> None:
        """Add the next views, in flight order and in a frame with z up.

        Raises:
            InputError: The scene's depth shows that the poses are not in metres.
        """

    def match_speculatively(self, *, skip_newest: int, max_count: int) -> bool:
        """Do work in advance for `get_view_depths`; later views may invalidate it.

        Args:
            skip_newest: Number of newest views to leave unmatched.
            max_count: Maximum number of views to match in this call.

        Returns:
            Whether any view was matched.
        """

    def get_view_depths(self) -> list[ViewDepth]:
        """Return the results for all views so far, starting with `finalized_view_depths`.

        More views may be added afterwards.

        Raises:
            InsufficientCoverageError: There are too few usable views, or too little parallax.
            InputError: The scene's depth shows that the poses are not in metres.
        """


class DepthEstimatorFactory(Protocol):
    """The constructor of a `DepthEstimator`."""

    def __call__(
        self,
        network: Any,
        *,
        poses_refined: bool = False,
        appearance_encoder_factory: AppearanceEncoderFactory | None = None,
    ) -> DepthEstimator:
        """Create an estimator; `registry.create_depth_estimator` documents the arguments."""


def compute_frustum_bounds(camera: Camera, pose: np.ndarray, max_depth: float) -> Bounds:
    """Return the bounding box of a downward view's frustum.

    Args:
        camera: The view's camera.
        pose: Its (4, 4) camera-to-world matrix.
        max_depth: Metres below the camera at which the frustum ends.
    """
    rays = camera.compute_corner_rays(pose[:3, :3])
    vertices = np.vstack([rays / -rays[:, 2:] * max_depth, np.zeros(3)]) + pose[:3, 3]
    return Bounds.from_points(vertices)
