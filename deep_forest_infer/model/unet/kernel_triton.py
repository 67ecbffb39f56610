"""The Triton kernels that count rays. `ray_counts_cuda` builds their tables.

Passes and surfaces are gathered: each voxel reads all views, and is written once.
"""

import math

import torch
import triton
import triton.language as tl

from deep_forest_infer.model.unet.pass_counts import PASS_FRACTION_BITS
from deep_forest_infer.model.unet.ray_counts import (
    DEVICE_HIT_SCALE,
    HIT_CHANNEL_COUNT,
    PASS_CHANNEL_COUNT,
)

BLOCK_SIZE = 256
"""The number of voxels or pixels that one program processes."""

_HIT_SCALE, _HIT_CHANNEL_COUNT = map(tl.constexpr, (DEVICE_HIT_SCALE, HIT_CHANNEL_COUNT))
_MAP_COUNT, _FRACTION_BITS = map(tl.constexpr, (PASS_CHANNEL_COUNT, PASS_FRACTION_BITS))
_SHAPE_NAMES = ["layer_count", "row_count", "column_count"]


def launch_hit_kernel(hits: torch.Tensor, max_pixel_count: int, *tables: torch.Tensor) -> None:
    """Run `hit_kernel` on depth maps of up to `max_pixel_count` pixels."""
    row_count, column_count, layer_count, _ = hits.shape
    hit_kernel[triton.cdiv(max_pixel_count, BLOCK_SIZE), len(tables[0])](
        hits, *tables, layer_count, row_count, column_count, BLOCK_SIZE
    )


def launch_pass_kernel(counts: torch.Tensor, first_layer: int, *tables: torch.Tensor) -> None:
    """Run `pass_kernel` on a grid that starts `first_layer` layers above z = 0."""
    shape = counts.shape[:3]
    pass_kernel[triton.cdiv(math.prod(shape), BLOCK_SIZE),](
        counts.view(torch.int64), *tables, first_layer, len(tables[0]), *shape, BLOCK_SIZE
    )


def launch_surface_kernel(counts: torch.Tensor, *tables: torch.Tensor) -> None:
    """Run `surface_kernel`."""
    shape = counts.shape[:3]
    surface_kernel[triton.cdiv(math.prod(shape), BLOCK_SIZE),](
        counts.view(torch.int64), *tables, len(tables[0]), *shape, BLOCK_SIZE
    )


@triton.jit
def _load_map(row: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the pointers to a depth map's depth and confidence, its height and its width."""
    depth = tl.load(row).to(tl.pointer_type(tl.uint16))
    confidence = tl.load(row + 1).to(tl.pointer_type(tl.uint8))
    return depth, confidence, tl.load(row + 2).to(tl.int32), tl.load(row + 3).to(tl.int32)


@triton.jit
def _find_pixel(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Apply a (2, 3) map, and return whether the result is in an image, and its nearest pixel."""
    x = tl.load(matrix) * column + tl.load(matrix + 1) * row + tl.load(matrix + 2)
    y = tl.load(matrix + 3) * column + tl.load(matrix + 4) * row + tl.load(matrix + 5)
    is_inside = (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)
    # Adding just over 0.5 makes the truncation round to the same pixel in every tile.
    pixel_x = tl.minimum(tl.where(is_inside, x + 0.500001, 0).to(tl.int32), width - 1)
    pixel_y = tl.minimum(tl.where(is_inside, y + 0.500001, 0).to(tl.int32), height - 1)
    return is_inside, pixel_y, pixel_x


@triton.jit
def _locate_voxels(
    layer_count: tl.tensor, row_count: tl.tensor, column_count: tl.tensor, block_size: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return this program's flat indices, and their layers, rows and columns."""
    index = tl.program_id(0) * block_size + tl.arange(0, block_size)
    layer = tl.minimum(index // (row_count * column_count), layer_count - 1)
    return index, layer, index // column_count % row_count, index % column_count


@triton.jit
def _add_words(
    counts: tl.tensor, index: tl.tensor, voxel_count: tl.tensor, first: tl.tensor, second: tl.tensor
) -> None:
    words, is_valid = counts + 2 * index, index < voxel_count
    tl.store(words, tl.load(words, is_valid) + first, is_valid)
    tl.store(words + 1, tl.load(words + 1, is_valid) + second, is_valid)


@triton.jit(do_not_specialize=_SHAPE_NAMES)
def hit_kernel(
    hits: tl.tensor, maps: tl.tensor, rays: tl.tensor, weights: tl.tensor,
    layer_count: tl.tensor, row_count: tl.tensor, column_count: tl.tensor, block_size: tl.constexpr,
) -> None:  # fmt: skip
    """Split the hit of each pixel between the two nearest layers. The second grid axis is the view.

    `rays` holds each view's two results of `compute_ray_steps`, and `weights` is one `HIT_WEIGHTS`.
    """
    view = tl.program_id(1)
    depth, confidence, height, width = _load_map(maps + 4 * view)
    pixel = tl.program_id(0) * block_size + tl.arange(0, block_size)
    is_pixel = pixel < height * width
    row, column = (pixel // width).to(tl.float32), (pixel % width).to(tl.float32)
    distance = tl.load(depth + pixel, is_pixel, 0).to(tl.float32)
    code = tl.load(confidence + pixel, is_pixel, 0).to(tl.int32)
    ray = rays + 12 * view
    x_step = tl.load(ray + 1) * row + tl.load(ray + 2) + tl.load(ray) * column
    y_step = tl.load(ray + 4) * row + tl.load(ray + 5) + tl.load(ray + 3) * column
    x, y = tl.load(ray + 9) + distance * x_step, tl.load(ray + 10) + distance * y_step
    z = tl.load(ray + 11) - 0.5 + distance * tl.load(ray + 8)
    is_inside = is_pixel & (x >= 0) & (x < column_count) & (y >= 0) & (y < row_count)
    is_inside &= (z >= 0) & (z < layer_count - 1)
    voxel = (y.to(tl.int64) * column_count + x.to(tl.int64)) * layer_count + z.to(tl.int64)
    pixel_area = tl.abs(tl.load(ray) * tl.load(ray + 4) - tl.load(ray + 1) * tl.load(ray + 3))
    area, upper_fraction = pixel_area * distance * distance * _HIT_SCALE, z - tl.floor(z)
    lane = tl.arange(0, 2 * _HIT_CHANNEL_COUNT)[None, :]
    fraction = tl.where(
        lane >= _HIT_CHANNEL_COUNT, upper_fraction[:, None], 1 - upper_fraction[:, None]
    )
    weight = tl.load(weights + code[:, None] * 2 * _HIT_CHANNEL_COUNT + lane)
    value = (area[:, None] * fraction * weight + 0.5).to(tl.int32)
    targets = hits + voxel[:, None] * _HIT_CHANNEL_COUNT + lane
    tl.atomic_add(targets, value, is_inside[:, None] & (value > 0), sem="relaxed")


@triton.jit(do_not_specialize=["first_layer", "view_count", *_SHAPE_NAMES])
def pass_kernel(
    counts: tl.tensor, matrices: tl.tensor, blocks: tl.tensor, layer_maps: tl.tensor,
    maps: tl.tensor, colors: tl.tensor, weights: tl.tensor,
    first_layer: tl.tensor, view_count: tl.tensor,
    layer_count: tl.tensor, row_count: tl.tensor, column_count: tl.tensor, block_size: tl.constexpr,
) -> None:  # fmt: skip
    """Count the rays of each voxel's pixel block that end beyond it, and add the block's colour."""
    index, layer, row, column = _locate_voxels(layer_count, row_count, column_count, block_size)
    passes, color_sums = tl.full((block_size,), 0, tl.int64), tl.full((block_size,), 0, tl.int64)
    for view in range(view_count):
        block, color = blocks + 3 * view, colors + 3 * view
        block_level = tl.load(block).to(tl.int32)
        matrix = matrices + 6 * (view * layer_count + layer)
        is_visible, block_y, block_x = _find_pixel(
            matrix, row, column, tl.load(block + 1).to(tl.int32), tl.load(block + 2).to(tl.int32)
        )
        color_width = tl.load(color + 2)
        has_color = is_visible & (block_y < tl.load(color + 1)) & (block_x < color_width)
        packed_colors = tl.load(color).to(tl.pointer_type(tl.int64))
        color_sums += tl.load(packed_colors + block_y * color_width + block_x, has_color, 0)
        # A ray passes the voxel if its depth exceeds this many steps.
        clearance = tl.load(layer_maps + 2 * view) - (first_layer + layer + 1)
        limit = tl.floor(clearance / tl.load(layer_maps + 2 * view + 1))
        limit = tl.minimum(tl.maximum(limit, -1), 65536).to(tl.int32)
        if tl.max(is_visible.to(tl.int32), 0) > 0:
            for map_level in range(_MAP_COUNT):
                depth, confidence, height, width = _load_map(
                    maps + 4 * (_MAP_COUNT * view + map_level)
                )
                map_weights = weights + 256 * (block_level * _MAP_COUNT + map_level)
                # A pixel that is larger than a block is counted in each block that it covers.
                side_bits = tl.maximum(block_level - map_level, 0)
                shift = tl.maximum(map_level - block_level, 0)
                total = tl.full((block_size,), 0, tl.int32)
                for offset in range(1 << 2 * side_bits):
                    y = (block_y << side_bits) + (offset >> side_bits) >> shift
                    x = (block_x << side_bits) + (offset & (1 << side_bits) - 1) >> shift
                    is_ray = is_visible & (y < height) & (x < width)
                    is_ray &= tl.load(depth + (y * width + x), is_ray, 0).to(tl.int32) > limit
                    code = tl.load(confidence + (y * width + x), is_ray, 0).to(tl.int32)
                    total += tl.load(map_weights + code, is_ray, 0)
                passes += (total >> _FRACTION_BITS).to(tl.int64) << 16 * map_level
    _add_words(counts, index, layer_count * row_count * column_count, passes, color_sums)


@triton.jit(do_not_specialize=["view_count", *_SHAPE_NAMES])
def surface_kernel(
    counts: tl.tensor, matrices: tl.tensor, texture_to_surface: tl.tensor, layer_depths: tl.tensor,
    inverse_thicknesses: tl.tensor, maps: tl.tensor, textures: tl.tensor, weights: tl.tensor,
    view_count: tl.tensor,
    layer_count: tl.tensor, row_count: tl.tensor, column_count: tl.tensor, block_size: tl.constexpr,
) -> None:  # fmt: skip
    """Count the surfaces on, behind and in front of each voxel, and sum the textures."""
    index, layer, row, column = _locate_voxels(layer_count, row_count, column_count, block_size)
    surfaces, sums = tl.full((block_size,), 0, tl.int64), tl.full((block_size,), 0, tl.int64)
    for view in range(view_count):
        texture, view_layer = textures + 3 * view, view * layer_count + layer
        texture_height = tl.load(texture + 1).to(tl.int32)
        texture_width = tl.load(texture + 2).to(tl.int32)
        is_visible, texture_y, texture_x = _find_pixel(
            matrices + 6 * view_layer, row, column, texture_height, texture_width
        )
        packed_texture = tl.load(texture).to(tl.pointer_type(tl.int64))
        sums += tl.load(packed_texture + (texture_y * texture_width + texture_x), is_visible, 0)
        depth, confidence, height, width = _load_map(maps + 4 * view)
        is_inside, y, x = _find_pixel(
            texture_to_surface + 6 * view, texture_y, texture_x, height, width
        )
        is_inside &= is_visible
        code = tl.load(confidence + (y * width + x), is_inside, 0).to(tl.int32)
        clearance = tl.load(depth + (y * width + x), is_inside, 0).to(tl.float32)
        clearance -= tl.load(layer_depths + view_layer)
        nearness = 1 - tl.abs(clearance * tl.load(inverse_thicknesses + view))
        likely_weight, sure_weight = tl.load(weights + code), tl.load(weights + 256 + code)
        hit = (nearness * likely_weight).to(tl.int64) + (
            (nearness * sure_weight).to(tl.int64) << 16
        )
        miss = likely_weight.to(tl.int64) << tl.where(clearance > 0, 32, 48).to(tl.int64)
        surfaces += tl.where(nearness > 0, hit, miss)
    _add_words(counts, index, layer_count * row_count * column_count, surfaces, sums)
