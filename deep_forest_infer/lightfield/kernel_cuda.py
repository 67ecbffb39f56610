"""Refocusing on CUDA, by the Triton kernel if it is available and by torch operations otherwise.

Unlike on the CPU, views are not rectified first: each is sampled once, through its homography.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import grid_sample

from deep_forest_core.flight import View
from deep_forest_infer.lightfield.view_buffer import estimate_variance_offset
from deep_forest_infer.nn import cuda
from deep_forest_infer.nn.arrays import move_like, move_to_device


class DeviceViews(NamedTuple):
    """The images of a flight on the device.

    Attributes:
        pixels: (pixel, band + 1) for all views. The last channel is 1 at valid pixels.
        layout: (view, 3) int64: the index of the first pixel, the width and the height.
        white_level: The value in `pixels` that represents 1.
        variance_offset: See `estimate_variance_offset`.
    """

    pixels: torch.Tensor
    layout: torch.Tensor
    white_level: float
    variance_offset: float


class FocalStackTensors(NamedTuple):
    """Focal planes on the device.

    Attributes:
        mean: (plane, row, column, band) float32.
        variance: The same shape, or a one-element placeholder if it was not requested.
        view_counts: (plane, row, column) int16.
    """

    mean: torch.Tensor
    variance: torch.Tensor
    view_counts: torch.Tensor


def upload_views(views: Sequence[View], device: str) -> DeviceViews:
    """Copy `views` to `device`. 8-bit images stay 8-bit, so an RGB pixel is one 32-bit word."""
    is_8_bit = all(view.image.dtype == np.uint8 for view in views)
    band_count = len(views[0].bands)
    sizes = np.array([(view.camera.width, view.camera.height) for view in views])
    pixel_counts = sizes.prod(axis=1)
    end_indices = pixel_counts.cumsum()
    dtype = torch.uint8 if is_8_bit else torch.float32
    pixels = torch.ones((int(end_indices[-1]), band_count + 1), dtype=dtype, device=device)
    pixels_by_view = pixels.tensor_split(end_indices[:-1].tolist())
    for view, view_pixels in zip(views, pixels_by_view, strict=True):
        image = view.image if is_8_bit else view.image / np.float32(view.white_level)
        view_pixels[:, :band_count] = move_to_device(image.reshape(-1, band_count), device)
        if view.mask is not None:
            view_pixels[:, band_count] = move_to_device(view.mask.ravel(), device)
    layout = move_to_device(np.column_stack([end_indices - pixel_counts, sizes]), device)
    white_level = 255.0 if is_8_bit else 1.0
    return DeviceViews(pixels, layout, white_level, estimate_variance_offset(views[0], white_level))


def render_planes(
    device_views: DeviceViews,
    homographies: np.ndarray | torch.Tensor,
    plane_shape: Sequence[int],
    *,
    with_variance: bool,
) -> FocalStackTensors:
    """Render focal planes, and leave them on the device.

    Args:
        device_views: The views to average.
        homographies: (plane, view, 3, 3), from each plane's pixels to each view's.
        plane_shape: The row count and the column count of a plane.
        with_variance: Whether to compute the variance between the views.
    """
    device = device_views.pixels.device
    shape = (len(homographies), *plane_shape, device_views.pixels.shape[1] - 1)
    planes = FocalStackTensors(
        torch.empty(shape, device=device),
        torch.empty(shape if with_variance else 1, device=device),
        torch.empty(shape[:3], dtype=torch.int16, device=device),
    )
    matrices = torch.as_tensor(homographies, dtype=torch.float32, device=device).contiguous()
    if cuda.is_triton_available():
        from deep_forest_infer.lightfield.kernel_triton import launch_refocus_kernel

        launch_refocus_kernel(*device_views, matrices, *planes)
        return planes
    batch_size = max(cuda.MAX_BATCH_ELEMENTS // (plane_shape[0] * plane_shape[1]), 1)
    for start in range(0, len(homographies), batch_size):
        batch = slice(start, start + batch_size)
        mean, variance, view_counts = _render_unfused(
            device_views, matrices[batch], plane_shape, with_variance=with_variance
        )
        planes.view_counts[batch] = view_counts
        planes.mean[batch] = mean.movedim(0, -1)
        if with_variance:
            planes.variance[batch] = variance.movedim(0, -1)
    return planes


def reduce_planes(
    device_views: DeviceViews,
    homographies: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    view_counts: np.ndarray,
) -> None:
    """Render focal planes into host arrays; see `kernel_cpu.reduce_planes` for their shapes.

    The device renders one batch while the host's threads move the previous one into the arrays.
    A direct copy into them would take their page faults on one thread.
    """
    batch_size = max(cuda.MAX_BATCH_ELEMENTS // view_counts[0].size, 1)
    outputs = mean, variance, view_counts.view(np.int16)
    matrices = move_like(homographies.astype(np.float32), device_views.pixels)
    pending_copies: list[tuple[np.ndarray, torch.Tensor]] = []

    def finish_copies() -> None:
        while pending_copies:
            output, pinned_values = pending_copies.pop()
            torch.from_numpy(output).copy_(pinned_values)

    for start in range(0, len(homographies), batch_size):
        batch = slice(start, start + batch_size)
        planes = render_planes(
            device_views, matrices[batch], view_counts.shape[1:], with_variance=bool(variance.size)
        )
        copies = [
            (output[batch], tensor.to("cpu", non_blocking=True))
            for output, tensor in zip(outputs, planes, strict=True)
            if output.size
        ]
        finish_copies()
        cuda.synchronize_device(matrices.device.type)
        pending_copies += copies
    finish_copies()


def _render_unfused(
    device_views: DeviceViews,
    homographies: torch.Tensor,
    plane_shape: Sequence[int],
    *,
    with_variance: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the mean and the variance as (band, plane, row, column), and the view counts."""
    pixels, layout, white_level, variance_offset = device_views
    device = homographies.device
    band_count = pixels.shape[1] - 1
    rows, columns = (torch.arange(size, device=device) for size in plane_shape)
    counts = torch.zeros((len(homographies), *plane_shape), device=device)
    sums, squares = torch.zeros((2, band_count, *counts.shape), device=device)
    matrices_by_view = homographies[..., None, None].unbind(1)
    for (start, width, height), matrices in zip(layout.tolist(), matrices_by_view, strict=True):
        image = pixels[start : start + width * height].T.reshape(1, -1, height, width)
        row_terms = matrices[:, :, 1] * rows[:, None] + matrices[:, :, 2]
        x, y, depth = (matrices[:, :, 0] * columns + row_terms).unbind(1)
        grid = torch.stack([(2 * x / depth + 1) / width, (2 * y / depth + 1) / height], -1) - 1
        grid = grid.nan_to_num().flatten(0, 1)[None]
        bands, mask = image[:, :band_count].float(), image[:, band_count:].float()
        values = grid_sample(bands, grid, "bilinear", "border", align_corners=False)
        validity = grid_sample(mask, grid, "nearest", "zeros", align_corners=False)
        weight = validity.view(counts.shape) * (depth > 0)
        values = (values.view(sums.shape) - variance_offset) * weight
        counts += weight
        sums += values
        if with_variance:
            squares.addcmul_(values, values)
    inverse_counts = (counts > 0) / counts.clamp(min=1)
    raw_variance = (squares * inverse_counts - (sums * inverse_counts) ** 2).clamp(min=0)
    mean = (sums * inverse_counts + variance_offset * (counts > 0)) / white_level
    return mean, raw_variance / white_level**2, counts
