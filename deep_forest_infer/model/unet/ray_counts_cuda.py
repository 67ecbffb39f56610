"""Adds a batch of views to ray counts on a device, as the `*_counts` modules do on the CPU."""

from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np
import torch

from deep_forest_core.grid import MetricGrid
from deep_forest_infer.imaging.filters import resize_images
from deep_forest_infer.model.unet import hit_counts, kernel_triton, pass_counts, surface_counts
from deep_forest_infer.model.unet.ray_counts import MAX_COLOR_NORM, SQUARED_COLOR_UNIT
from deep_forest_infer.nn.arrays import map_stacks, move_like
from deep_forest_infer.reconstruction.base import DepthMap, ViewDepth
from deep_forest_infer.reconstruction.texture import OVERSAMPLING_MAP, oversample_textures


def accumulate_hits(view_depths: Sequence[ViewDepth], grid: MetricGrid, hits: torch.Tensor) -> None:
    """Add to int32 `hits`, whose sums do not depend on the order of the rays as floats would."""
    for level, weights in enumerate(hit_counts.HIT_WEIGHTS):
        depth_maps = [view_depth.depth_maps[level] for view_depth in view_depths]
        rays = [hit_counts.compute_ray_steps(view_depth, level, grid) for view_depth in view_depths]
        maps = _describe_maps(depth_maps)
        tables = maps, np.array([np.vstack(ray) for ray in rays]), weights
        max_pixel_count = int(maps[:, 2:].prod(axis=1).max())
        kernel_triton.launch_hit_kernel(hits, max_pixel_count, *_upload_tables(tables, hits))


def accumulate_passes(
    view_depths: Sequence[ViewDepth], grid: MetricGrid, passes: torch.Tensor
) -> None:
    """Add the views' passes and colours to the packed counts."""
    layouts = [pass_counts.locate_blocks(view_depth, grid) for view_depth in view_depths]
    colors: dict[int, torch.Tensor] = {}
    for size in {layout.color_size for layout in layouts}:
        indices = [index for index, layout in enumerate(layouts) if layout.color_size == size]
        appearances = [view_depths[index].appearance for index in indices]
        colors.update(
            zip(indices, map_stacks(partial(_pool_colors, size), appearances), strict=True)
        )
    tables = (
        _stack_affine_maps([layout.homographies for layout in layouts], grid),
        np.array([(layout.level, *layout.shape) for layout in layouts]),
        np.array([(layout.top_layer, layout.layers_per_depth_unit) for layout in layouts]),
        np.array([_describe_maps(view_depth.depth_maps) for view_depth in view_depths]),
        np.array([_describe_image(colors[index]) for index in range(len(layouts))]),
        pass_counts.RAY_WEIGHTS.astype(np.int32),
    )
    first_layer = round(grid.origin[2] / grid.voxel)
    kernel_triton.launch_pass_kernel(passes, first_layer, *_upload_tables(tables, passes))


def accumulate_surfaces(
    view_depths: Sequence[ViewDepth], grid: MetricGrid, counts: torch.Tensor
) -> None:
    """Add the views' wide-window surfaces and their textures to the packed counts."""
    textures = map_stacks(
        _pack_textures, [view_depth.texture.texture for view_depth in view_depths]
    )
    layouts = [
        surface_counts.locate_surface(view_depth, grid, OVERSAMPLING_MAP)
        for view_depth in view_depths
    ]
    tables = (
        _stack_affine_maps([layout.homographies for layout in layouts], grid),
        np.array([cv2.invertAffineTransform(layout.surface_to_texture) for layout in layouts]),
        np.array([layout.layer_depths for layout in layouts]),
        np.array([1 / layout.half_thickness for layout in layouts], np.float32),
        _describe_maps([view_depth.surface for view_depth in view_depths]),
        np.array([*map(_describe_image, textures)]),
        np.array([surface_counts.LIKELY_WEIGHTS, surface_counts.SURE_WEIGHTS]),
    )
    kernel_triton.launch_surface_kernel(counts, *_upload_tables(tables, counts))


def _describe_image(image: torch.Tensor) -> tuple[int, ...]:
    """Return the address, the height and the width, by which a kernel reads `image`."""
    assert image.is_contiguous()
    return image.data_ptr(), *image.shape


def _describe_maps(depth_maps: Sequence[DepthMap]) -> np.ndarray:
    """Return a row for each map: the address of its depth, and the layout of its confidence."""
    return np.array(
        [(_describe_image(depth)[0], *_describe_image(codes)) for _, depth, codes in depth_maps]
    )


def _stack_affine_maps(homographies: Sequence[np.ndarray], grid: MetricGrid) -> np.ndarray:
    """Return (view, layer, 2, 3) maps, which are NaN for the layers that a view lacks."""
    maps = np.full((len(homographies), grid.shape[0], 2, 3), np.nan)
    for view_maps, matrices in zip(maps, homographies, strict=True):
        view_maps[: len(matrices)] = matrices[:, :2] / matrices[:, 2:, 2:]
    return maps


def _upload_tables(tables: Sequence[np.ndarray], counts: torch.Tensor) -> list[torch.Tensor]:
    return [move_like(table, counts) for table in tables]


def _pool_colors(size: tuple[int, int], appearances: torch.Tensor) -> torch.Tensor:
    return _pack_colors(resize_images(appearances.float(), size, cv2.INTER_AREA))


def _pack_textures(textures: torch.Tensor) -> torch.Tensor:
    return _pack_colors(oversample_textures(textures)[..., :3] * surface_counts.TEXTURE_SCALE)


def _pack_colors(colors: torch.Tensor) -> torch.Tensor:
    """Compute `ray_counts.pack_colors` for (..., 3) `colors`."""
    colors = colors * (MAX_COLOR_NORM / colors.norm(dim=-1, keepdim=True).clip(min=MAX_COLOR_NORM))
    squared_norms = colors.square().sum(dim=-1, keepdim=True) / SQUARED_COLOR_UNIT
    fields = torch.cat([colors, squared_norms], dim=-1).round().long()
    return (fields << torch.arange(0, 64, 16, device=colors.device)).sum(dim=-1).contiguous()
