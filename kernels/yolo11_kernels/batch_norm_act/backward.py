"""The backward kernels and their launcher.

With `centred` = x − mean, and `slope` the gradient that reaches BatchNorm's output:

    bias gradient = Σ slope        weight gradient = Σ slope · centred / deviation
    x gradient = scale · (slope − (bias gradient + centred / deviation · weight gradient) / positions)

Under running statistics, only scale · slope is left of the last line.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.batch_norm_act.partials import SUMS, merge_partials, mergeable, new_partials, store_partials
from yolo11_kernels.batch_norm_act.tiling import (
    SIZES,
    across_tile,
    locate,
    own_columns,
    own_tile,
    own_tile_count,
    sum_slabs,
    tiling_of,
)
from yolo11_kernels.exponentials import fast_sigmoid
from yolo11_kernels.launch import on_device_of


@triton.jit
def _load_saved(saved: tl.tensor, channels: tl.tensor, channel: tl.tensor) -> tl.tuple:
    row = saved + channel
    return tl.load(row), tl.load(row + channels), tl.load(row + 2 * channels), tl.load(row + 3 * channels)


@triton.jit
def _recompute(
    x: tl.tensor, gradient: tl.tensor, exists: tl.tensor, scale: tl.tensor, offset: tl.tensor, silu: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """x and `slope` in fp32, from tiles of pointers."""
    values = tl.load(x, exists, other=0.0).to(tl.float32)
    slope = tl.load(gradient, exists, other=0.0).to(tl.float32)
    if silu:
        normalized = values * scale + offset
        gate = fast_sigmoid(normalized)
        slope *= gate * (1 + normalized * (1 - gate))
    return values, slope


@triton.jit(do_not_specialize=("silu", *SIZES))
def batch_norm_gradient_sums(
    x: tl.tensor,
    gradient: tl.tensor,
    strides: tl.tuple,
    saved: tl.tensor,
    partials: tl.tensor,
    silu: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    folds: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sizes = positions, channels, folds, pixels, width
    channel, fold = own_columns(channels, PLANAR, VECTOR, COLUMNS)
    scale, offset, mean, _ = _load_saved(saved, channels, channel)
    scale, offset, mean = across_tile(scale), across_tile(offset), across_tile(mean)
    slopes = tl.zeros((LANES, COLUMNS), tl.float32)
    products = tl.zeros((LANES, COLUMNS), tl.float32)
    tiles = own_tile_count(sizes, UNROLL, LANES)
    for step in range(tiles):
        # Backwards, for L2's sake, like the moments.
        position, exists = own_tile(tiles - 1 - step, fold, sizes, PLANAR, VECTOR, UNROLL, LANES, UNROLL)
        x_tile = locate(x, strides[0], position, channel, sizes, VECTOR)
        gradient_tile = locate(gradient, strides[1], position, channel, sizes, VECTOR)
        values, slope = _recompute(x_tile, gradient_tile, exists, scale, offset, silu)
        slopes += sum_slabs(slope, UNROLL)
        products += sum_slabs(slope * (values - mean), UNROLL)
    sums = tl.sum(slopes, 0), tl.sum(products, 0)
    store_partials(partials, sums, tl.num_programs(1) * folds, channels, tl.program_id(1) * folds + fold, channel)


@triton.jit(do_not_specialize=("parts", "silu", *SIZES))
def batch_norm_input_gradient(
    x: tl.tensor,
    gradient: tl.tensor,
    x_gradient: tl.tensor,
    strides: tl.tuple,
    saved: tl.tensor,
    partials: tl.tensor,
    parts: tl.tensor,
    weight_gradient: tl.tensor,
    bias_gradient: tl.tensor,
    share: tl.tensor,
    silu: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    folds: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    MERGED: tl.constexpr,
) -> None:
    """`share` is one position's weight in the statistics."""
    sizes = positions, channels, folds, pixels, width
    channel, fold = own_columns(channels, PLANAR, VECTOR, COLUMNS)
    scale, offset, mean, inverse_deviation = _load_saved(saved, channels, channel)
    slopes, products = merge_partials(partials, parts, channels, tl.arange(0, MERGED), channel, 2)
    products *= inverse_deviation
    owned = fold + tl.program_id(1) == 0
    tl.store(bias_gradient + channel, slopes, owned)
    tl.store(weight_gradient + channel, products, owned)
    # What flows through the statistics is a straight line in x. Its two coefficients fit in registers.
    incline = share * scale * products * inverse_deviation
    intercept = share * scale * slopes - incline * mean
    scale, offset = across_tile(scale), across_tile(offset)
    incline, intercept = across_tile(incline), across_tile(intercept)

    for index in range(own_tile_count(sizes, UNROLL, LANES)):
        position, exists = own_tile(index, fold, sizes, PLANAR, VECTOR, UNROLL, LANES, UNROLL)
        x_tile = locate(x, strides[0], position, channel, sizes, VECTOR)
        gradient_tile = locate(gradient, strides[1], position, channel, sizes, VECTOR)
        values, slope = _recompute(x_tile, gradient_tile, exists, scale, offset, silu)
        result = scale * slope - (incline * values + intercept)
        tl.store(locate(x_gradient, strides[2], position, channel, sizes, VECTOR), result, exists)


def backward(
    x: Tensor, saved: Tensor, gradient: Tensor, batch_statistics: bool, affine_gradients: bool, silu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, weight and bias. The last two are fp32, and meaningless without `affine_gradients`."""
    reduces = batch_statistics or affine_gradients
    x_gradient = torch.empty_like(x)
    weight_gradient, bias_gradient = saved.new_empty(x.shape[1]), saved.new_empty(x.shape[1])
    tiling = tiling_of(x, gradient, x_gradient, reduces=reduces)
    with on_device_of(x):
        partials, parts = saved, 0  # Nothing is read of zero parts.
        if reduces:
            partials = new_partials(x, SUMS, tiling.parts)
            batch_norm_gradient_sums[tiling.reduction_grid](
                x,
                gradient,
                tiling.strides[:2],
                saved,
                partials,
                int(silu),
                *tiling.sizes,
                **tiling.constants,
            )
            partials = mergeable(partials, tiling)
            parts = partials.shape[1]
        batch_norm_input_gradient[tiling.elementwise_grid](
            x,
            gradient,
            x_gradient,
            tiling.strides,
            saved,
            partials,
            parts,
            weight_gradient,
            bias_gradient,
            x.shape[1] / x.numel() if batch_statistics else 0.0,
            int(silu),
            *tiling.sizes,
            **tiling.constants,
            MERGED=tiling.merged,
        )
    return x_gradient, weight_gradient, bias_gradient
