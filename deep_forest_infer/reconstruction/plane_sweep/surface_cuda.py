"""The steps of `surface_kernels` for a batch of views on a device."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from deep_forest_infer.nn import cuda
from deep_forest_infer.nn.arrays import map_stacks, move_like, stack_with_padding
from deep_forest_infer.reconstruction.plane_sweep.pixel_pool import PixelPool
from deep_forest_infer.reconstruction.plane_sweep.surface_kernels import WINDOW_SIZE
from deep_forest_infer.reconstruction.texture import TEXTURE_UNIT, oversample_textures

BLOCK_SIZE = 1024
"""The number of elements that one program processes."""


def sum_correlations(
    references: torch.Tensor,
    neighbors: Sequence[Sequence[torch.Tensor]],
    weights: Sequence[np.ndarray],
    warps: Sequence[np.ndarray],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (view, plane, row, column) sums of `add_correlations` over all neighbours.

    `references` is (view, row, column, 4). `warps` map to the neighbours' oversampled pixels.
    """
    textures = {id(texture): texture for row in neighbors for texture in row}
    oversampled = map_stacks(
        lambda stack: oversample_textures(stack).movedim(3, 1), [*textures.values()]
    )
    images = dict(zip(textures, oversampled, strict=True))
    pool = PixelPool([[images[id(texture)] for texture in row] for row in neighbors])
    weight_table, warp_table = (
        move_like(stack_with_padding(arrays).astype(np.float32), references)
        for arrays in (weights, warps)
    )
    view_count, height, width, _ = references.shape
    channels = references.movedim(3, 0)[:, :, None].short()
    sums = weight_table.new_zeros((2, *warp_table.shape[:2], height, width))
    batch_size = max(cuda.MAX_BATCH_ELEMENTS // (view_count * height * width), 1)
    for batch_warps, (score_sums, weight_sums) in zip(
        warp_table.split(batch_size, dim=1), sums.split(batch_size, dim=2), strict=True
    ):
        for slot, weight in enumerate(weight_table.T[..., None, None, None]):
            samples = _sample_neighbors(pool, slot, batch_warps[:, :, slot], height, width)
            products = samples * channels
            correlations = _average_windows(products[:3].sum(dim=0, dtype=torch.float32))
            score_sums.addcmul_(weight, (correlations / TEXTURE_UNIT**2).clip(0, 1).square())
            weight_sums.addcmul_(weight, _average_windows(products[3].float()))
    return sums[0], sums[1]


def aggregate_scores(
    scores: torch.Tensor, plane_counts: torch.Tensor, step_penalty: float, jump_penalty: float
) -> torch.Tensor:
    """Sum the best paths' scores from four sides. Planes beyond a view's count receive 0.

    `scores` and the result are (view, plane, row, column).
    """
    scores = scores.movedim(1, 3).contiguous()
    view_count, height, width, plane_count = scores.shape
    paths = scores.new_empty((2, 2, *scores.shape))
    block_planes = triton.next_power_of_2(plane_count)
    block_lines = max(BLOCK_SIZE // block_planes, 1)
    axes = (height, width * plane_count), (width, plane_count)
    for axis_paths, (length, step), (line_count, line_step) in zip(
        paths, axes, axes[::-1], strict=True
    ):
        aggregate_kernel[triton.cdiv(view_count * line_count, block_lines), 2](
            scores, plane_counts, axis_paths, step_penalty, jump_penalty,
            view_count, plane_count, length, step, line_count, line_step, block_lines, block_planes,
        )  # fmt: skip
    return paths.sum(dim=1).sum(dim=0).movedim(3, 1)


def _sample_neighbors(
    pool: PixelPool, slot: int, warps: torch.Tensor, height: int, width: int
) -> torch.Tensor:
    """Return the (4, view, plane, row, column) nearest pixels of each view's neighbour `slot`.

    `warps` is (view, plane, 2, 3). The images' borders are 0, so clamping marks the outside.
    """
    rows, columns = (torch.arange(count, device=warps.device) for count in (height, width))
    starts, heights, widths = (
        table[:, slot, None, None, None] for table in (pool.starts, pool.heights, pool.widths)
    )

    def find_pixels(axis: int, counts: torch.Tensor) -> torch.Tensor:
        column_step, row_step, origin = warps[:, :, axis, :, None, None].unbind(2)
        positions = column_step * columns + (row_step * rows[:, None] + origin + 0.5)
        return positions.minimum(counts - 1).clip(0).long()

    return pool.pixels[:, starts + find_pixels(1, heights) * widths + find_pixels(0, widths)]


def _average_windows(values: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.avg_pool2d(values, WINDOW_SIZE, 1, WINDOW_SIZE // 2)


@triton.jit(
    do_not_specialize=["view_count", "plane_count", "length", "step", "line_count", "line_step"]
)
def aggregate_kernel(
    scores: tl.tensor, plane_counts: tl.tensor, paths: tl.tensor,
    step_penalty: tl.tensor, jump_penalty: tl.tensor, view_count: tl.tensor, plane_count: tl.tensor,
    length: tl.tensor, step: tl.tensor, line_count: tl.tensor, line_step: tl.tensor,
    block_lines: tl.constexpr, block_planes: tl.constexpr,
) -> None:  # fmt: skip
    """Follow a few image lines of `length` pixels. The second grid axis is the direction."""
    line = tl.program_id(0) * block_lines + tl.arange(0, block_lines)[:, None]
    plane = tl.arange(0, block_planes)[None, :]
    is_backward = tl.program_id(1)
    view, view_size = line // line_count, length * line_count * plane_count
    is_stored = (view < view_count) & (plane < plane_count)
    own_plane_count = tl.load(plane_counts + view, view < view_count, 0)
    is_valid = plane < own_plane_count
    offset = view * view_size + line % line_count * line_step + plane
    offset += is_backward * (length - 1) * step
    paths += is_backward * view_count * view_size
    path = tl.full((block_lines, block_planes), 0, tl.float32)
    adjacent = path
    for _ in range(length):
        best = tl.max(path, 1)[:, None]
        gain = tl.maximum(tl.maximum(path, adjacent - step_penalty) - best + jump_penalty, 0.0)
        path = tl.where(is_valid, tl.load(scores + offset, is_valid, 0.0) + gain, 0.0)
        tl.store(paths + offset, path, is_stored)
        tl.debug_barrier()  # Other threads of this program have stored the adjacent planes.
        below = tl.load(paths + offset - 1, is_valid & (plane > 0), 0.0)
        adjacent = tl.maximum(below, tl.load(paths + offset + 1, plane + 1 < own_plane_count, 0.0))
        offset += (1 - 2 * is_backward) * step
