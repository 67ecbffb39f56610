"""The two pure steps of the plane sweep: encoding views, and matching them with neighbours."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from deep_forest_core.camera import Camera, create_pose
from deep_forest_core.compute.threads import get_thread_limit, parallel_map
from deep_forest_core.flight import View
from deep_forest_infer.imaging.stacks import ImageStack
from deep_forest_infer.nn import cuda
from deep_forest_infer.nn.arrays import Array, download_tree, group_indices
from deep_forest_infer.reconstruction.base import AppearanceEncoder, ViewDepth
from deep_forest_infer.reconstruction.plane_sweep.batching import Steps, run_in_lockstep
from deep_forest_infer.reconstruction.plane_sweep.coarse_to_fine import CoarseToFineMatcher
from deep_forest_infer.reconstruction.plane_sweep.config import MatchingConfig
from deep_forest_infer.reconstruction.plane_sweep.features import FeatureNetwork
from deep_forest_infer.reconstruction.plane_sweep.view_features import FeatureMap, ViewFeatures
from deep_forest_infer.reconstruction.pyramid import PyramidSource, build_pyramids
from deep_forest_infer.reconstruction.texture import TextureMap, create_texture_maps
from deep_forest_infer.reconstruction.thumbnails import Thumbnail

BATCH_SIZE = 16
"""The largest number of views to encode or to match in one call."""

# The pixel sizes of a view's two textures, at the scene depth.
_FINE_TEXTURE_PIXEL_M = 0.3
_COARSE_TEXTURE_PIXEL_M = 0.45
_MAX_STACK_PIXELS = cuda.MAX_BATCH_ELEMENTS // 2  # A pixel takes 200 bytes in the network.


class EncodedView(NamedTuple):
    """All that is kept of a view until it and its neighbours are matched."""

    camera: Camera
    pose: np.ndarray
    features: ViewFeatures
    appearance: Array


class _EncodedStack(NamedTuple):
    pyramid: list[ImageStack]
    fine_textures: list[TextureMap]
    coarse_textures: list[TextureMap]
    appearances: Array


@dataclass(frozen=True, eq=False)
class ViewMatcher:
    """Encodes and matches the views of one flight.

    On the CPU, no result depends on the rest of its batch. On a device, its rounding can.

    Attributes:
        network: The trained feature network.
        config: The parameters of the pyramids.
        local_contrasts: The flight's mean local contrast at each pyramid level.
        appearance_encoder: Computes `ViewDepth.appearance`.
        correlation_size: The FFT size of the thumbnails.
        history_view_count: See `NeighborSchedule`.
        poses_refined: Whether the poses are refined, which saves the coarse alignment.
    """

    network: FeatureNetwork
    config: MatchingConfig
    local_contrasts: list[torch.Tensor]
    appearance_encoder: AppearanceEncoder | None
    correlation_size: int
    history_view_count: int
    poses_refined: bool

    def encode_views(self, views: Sequence[View]) -> list[EncodedView]:
        """Return the features of views that `prepare_view` has returned."""
        device, config = cuda.find_mapping_device(), self.config
        sources = parallel_map(config.create_pyramid_source, views)
        if device:
            sources = [source.round_size_up() for source in sources]
        groups = group_indices(
            [source.stack_key for source in sources],
            [source.nadir_camera.width * source.nadir_camera.height for source in sources],
            _MAX_STACK_PIXELS if device else 0,
        )

        def start_encoding(indices: list[int]) -> _EncodedStack:
            return self._encode_textures([sources[index] for index in indices], device)

        stacks, levels = [], []
        # A pyramid can take 100 MB, so only one stack exists for each thread.
        for batch in itertools.batched(groups, 1 if device else get_thread_limit()):
            for stack in parallel_map(start_encoding, batch):
                levels += self._encode_levels(stack.pyramid)  # Torch has its own threads.
                stacks.append(stack._replace(pyramid=stack.pyramid[-1:]))
        coarsest_levels = download_tree([stack.pyramid[-1] for stack in stacks])
        thumbnails = parallel_map(
            lambda arguments: Thumbnail(*arguments, correlation_size=self.correlation_size),
            [arguments for level in coarsest_levels for arguments in zip(*level, strict=True)],
        )
        textures = [parts for stack in stacks for parts in zip(*stack[1:], strict=True)]
        encoded_views = {}
        for index, view_levels, thumbnail, (fine, coarse, appearance) in zip(
            itertools.chain(*groups), levels, thumbnails, textures, strict=True
        ):
            view = views[index]
            pose = create_pose(config.rotation, view.position)
            features = ViewFeatures(pose, view_levels, thumbnail, fine, coarse)
            encoded_views[index] = EncodedView(view.camera, view.pose, features, appearance)
        return [encoded_views[index] for index in range(len(views))]

    def match_views(
        self, encoded_views: Mapping[int, EncodedView], neighbors: Mapping[int, Sequence[int]]
    ) -> list[ViewDepth]:
        """Return the depth of each key of `neighbors`, whose values also index `encoded_views`."""
        device = cuda.find_mapping_device()
        features = {
            index: encoded_views[index].features.move_to(device)
            for index in set(neighbors).union(*neighbors.values())
        }

        def match_view(index: int) -> Steps[ViewDepth]:
            view = encoded_views[index]
            result = yield from CoarseToFineMatcher(
                features[index],
                [features[neighbor_index] for neighbor_index in neighbors[index]],
                self.config.scene_depth,
                poses_refined=self.poses_refined,
            ).estimate_depth()
            return ViewDepth(
                view.camera,
                view.pose,
                result.depth_maps,
                result.surface,
                result.texture,
                view.appearance,
                *result.depth_range,
            )

        if device:
            return run_in_lockstep([*map(match_view, neighbors)])
        return parallel_map(lambda index: run_in_lockstep([match_view(index)])[0], neighbors)

    def _encode_textures(self, sources: list[PyramidSource], device: str | None) -> _EncodedStack:
        config = self.config
        pyramid = build_pyramids(
            sources, config.whitening, config.rotation, config.level_count, device
        )
        fine_textures, coarse_textures = (
            create_texture_maps(pyramid, config.scene_depth / config.focal_length_px / pixel_size_m)
            for pixel_size_m in (_FINE_TEXTURE_PIXEL_M, _COARSE_TEXTURE_PIXEL_M)
        )
        encoder = self.appearance_encoder
        appearances = encoder(pyramid) if encoder else np.empty((len(sources), 0))
        return _EncodedStack(pyramid, fine_textures, coarse_textures, appearances)

    def _encode_levels(self, pyramid: Sequence[ImageStack]) -> list[list[FeatureMap]]:
        """Return each view's feature maps, finest first."""
        levels = [
            map(FeatureMap, stack.cameras, self.network.encode_stack(stack, local_contrast))
            for stack, local_contrast in zip(pyramid, self.local_contrasts, strict=True)
        ]
        return [*map(list, zip(*levels, strict=True))]
