"""The fused Triton refocusing kernel, which keeps its sums in registers across all views."""

import torch
import triton
import triton.language as tl

TILE_SHAPE = 16, 32  # Rows and columns of one program.


def launch_refocus_kernel(
    pixels: torch.Tensor,
    layout: torch.Tensor,
    white_level: float,
    variance_offset: float,
    homographies: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    view_counts: torch.Tensor,
) -> None:
    """Render focal planes on the device.

    Args:
        pixels: `DeviceViews.pixels`.
        layout: `DeviceViews.layout`.
        white_level: `DeviceViews.white_level`.
        variance_offset: `DeviceViews.variance_offset`.
        homographies: (plane, view, 3, 3) contiguous float32.
        mean: (plane, row, column, band) output.
        variance: Output of the same shape, or a one-dimensional placeholder to skip it.
        view_counts: (plane, row, column) int16 output.
    """
    plane_count, row_count, column_count, band_count = mean.shape
    is_packed = pixels.dtype == torch.uint8 and band_count == 3
    with_variance = variance.ndim > 1
    tile_count = triton.cdiv(row_count, TILE_SHAPE[0]) * triton.cdiv(column_count, TILE_SHAPE[1])
    refocus_kernel[plane_count * tile_count,](
        pixels.view(torch.int32) if is_packed else pixels, layout, homographies,
        mean, variance, view_counts, white_level, variance_offset,
        len(layout), plane_count, row_count, column_count,
        band_count, triton.next_power_of_2(band_count), is_packed, with_variance, *TILE_SHAPE,
    )  # fmt: skip


@triton.jit
def _weigh_pixels(
    pixels: tl.tensor,
    index: tl.tensor,
    weight: tl.tensor,
    band: tl.tensor,
    band_count: tl.constexpr,
    is_packed: tl.constexpr,
) -> tl.tensor:
    """Return the pixels at `index` times `weight`, as (band, row, column) float32."""
    if is_packed:
        # Read as a float, a word below 2 ** 24 is its value times 2 ** -149. That saves a shift and
        # a conversion for each band. The caller's weights and scales compensate for the factor.
        words = tl.load(pixels + index)[None] & (255 << 8 * band & 0xFFFFFF)
        values = words.to(tl.float32, bitcast=True)
    else:
        values = tl.load(pixels + index[None] * (band_count + 1) + band, band < band_count, 0)
    return weight[None] * values.to(tl.float32)


@triton.jit
def _transform_pixels(matrix_row: tl.tensor, column: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Return the dot product of (column, row, 1) and the three values at `matrix_row`."""
    return tl.load(matrix_row) * column + (tl.load(matrix_row + 1) * row + tl.load(matrix_row + 2))


@triton.jit
def refocus_kernel(
    pixels: tl.tensor, layout: tl.tensor, homographies: tl.tensor,
    mean: tl.tensor, variance: tl.tensor, view_counts: tl.tensor,
    white_level: tl.tensor, variance_offset: tl.tensor,
    view_count: tl.tensor, plane_count: tl.tensor, row_count: tl.tensor, column_count: tl.tensor,
    band_count: tl.constexpr, padded_band_count: tl.constexpr,
    is_packed: tl.constexpr, with_variance: tl.constexpr,
    tile_rows: tl.constexpr, tile_columns: tl.constexpr,
) -> None:  # fmt: skip
    """Render one tile of one plane. If `is_packed`, each pixel is one 32-bit word."""
    # The plane varies fastest, so that concurrent programs read the same pixels.
    plane = tl.program_id(0) % plane_count
    tile = tl.program_id(0) // plane_count
    tiles_per_row = tl.cdiv(column_count, tile_columns)
    row = tile // tiles_per_row * tile_rows + tl.arange(0, tile_rows)[:, None]
    column = tile % tiles_per_row * tile_columns + tl.arange(0, tile_columns)[None, :]
    band = tl.arange(0, padded_band_count)[:, None, None]
    weight_unit: tl.constexpr = 2.0**100 if is_packed else 1.0
    band_scale = 2.0**49 / (1 << 8 * band).to(tl.float32) if is_packed else 1.0
    weight_sums = tl.zeros((tile_rows, tile_columns), tl.float32)
    sums = tl.zeros((padded_band_count, tile_rows, tile_columns), tl.float32)
    squares = tl.zeros((padded_band_count, tile_rows, tile_columns), tl.float32)
    for view in range(view_count):
        homography = homographies + (plane * view_count + view) * 9
        width = tl.load(layout + 3 * view + 1).to(tl.int32)
        height = tl.load(layout + 3 * view + 2).to(tl.int32)
        depth = _transform_pixels(homography + 6, column, row)
        inverse_depth = 1 / depth
        x = _transform_pixels(homography, column, row) * inverse_depth
        y = _transform_pixels(homography + 3, column, row) * inverse_depth
        visible = (depth > 0) & (x >= -0.5) & (y >= -0.5) & (x <= width - 0.5) & (y <= height - 0.5)
        if tl.max(visible.to(tl.int32)) > 0:
            x = tl.where(visible, tl.minimum(tl.maximum(x, 0.0), width - 1.0), 0.0)
            y = tl.where(visible, tl.minimum(tl.maximum(y, 0.0), height - 1.0), 0.0)
            x_floor, y_floor = x.to(tl.int32), y.to(tl.int32)
            x_fraction, y_fraction = x - x_floor, y - y_floor
            index = y_floor * width + x_floor
            right = (x_fraction > 0).to(tl.int32)
            down = tl.where(y_fraction > 0, width, 0)
            image = pixels + tl.load(layout + 3 * view) * (1 if is_packed else band_count + 1)
            lower = weight_unit * y_fraction
            upper = weight_unit - lower
            upper_right, lower_right = upper * x_fraction, lower * x_fraction
            value = _weigh_pixels(image, index, upper - upper_right, band, band_count, is_packed)
            value += _weigh_pixels(image, index + right, upper_right, band, band_count, is_packed)
            below = index + down
            value += _weigh_pixels(image, below, lower - lower_right, band, band_count, is_packed)
            value += _weigh_pixels(image, below + right, lower_right, band, band_count, is_packed)
            nearest = (
                index + tl.where(x_fraction >= 0.5, 1, 0) + tl.where(y_fraction >= 0.5, width, 0)
            )
            if is_packed:
                validity = tl.load(image + nearest) >> 24
            else:
                validity = tl.load(image + nearest * (band_count + 1) + band_count)
            is_valid = visible & (validity > 0)
            value = tl.where(is_valid[None], value * band_scale - variance_offset, 0.0)
            weight_sums += is_valid.to(tl.float32)
            sums += value
            if with_variance:
                squares += value * value
    inside = (row < row_count) & (column < column_count)
    covered = weight_sums > 0
    sample_index = (plane.to(tl.int64) * row_count + row) * column_count + column
    inverse_counts = tl.where(covered, 1 / tl.maximum(weight_sums, 1.0), 0.0)[None]
    value_index = sample_index[None] * band_count + band
    store_mask = inside[None] & (band < band_count)
    tl.store(view_counts + sample_index, weight_sums.to(tl.int16), inside)
    raw_mean = tl.where(covered[None], sums * inverse_counts + variance_offset, 0.0)
    tl.store(mean + value_index, raw_mean / white_level, store_mask)
    if with_variance:
        raw_variance = squares * inverse_counts - sums * inverse_counts * sums * inverse_counts
        normalized_variance = tl.maximum(raw_variance, 0.0) / (white_level * white_level)
        tl.store(variance + value_index, normalized_variance, store_mask)
