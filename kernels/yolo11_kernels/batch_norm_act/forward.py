"""The forward kernels and their launchers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.batch_norm_act.partials import MOMENTS, merge_partials, mergeable, new_partials, store_partials
from yolo11_kernels.batch_norm_act.tiling import (
    SIZES,
    Tiling,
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
from yolo11_kernels.moments import count_batch, merge_moments, move_running_statistics

SAVED_ROWS = 4  # Scale, bias − mean · scale, mean and 1 / deviation, for each channel.


@triton.jit(do_not_specialize=SIZES)
def batch_norm_moments(
    x: tl.tensor,
    x_strides: tl.tuple,
    partials: tl.tensor,
    batches_tracked: tl.tensor,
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
    # Each lane sums distances from the first of its own values, so a large mean cancels before anything is squared.
    first, has_first = own_tile(0, fold, sizes, PLANAR, VECTOR, UNROLL, LANES, 1)
    pivots = tl.load(locate(x, x_strides, first, channel, sizes, VECTOR), has_first, other=0.0)
    tile_pivots = tl.reshape(tl.broadcast_to(pivots[None, :, :], UNROLL, LANES, COLUMNS), UNROLL * LANES, COLUMNS)
    sums = tl.zeros((LANES, COLUMNS), tl.float32)
    squares = tl.zeros((LANES, COLUMNS), tl.float32)
    tiles = own_tile_count(sizes, UNROLL, LANES)
    for step in range(tiles):
        # Backwards: L2 holds the end of x, which was written last, and is left holding what the next pass reads first.
        position, exists = own_tile(tiles - 1 - step, fold, sizes, PLANAR, VECTOR, UNROLL, LANES, UNROLL)
        values = tl.load(locate(x, x_strides, position, channel, sizes, VECTOR), exists, other=tile_pivots)
        distances = values.to(tl.float32) - tile_pivots.to(tl.float32)
        sums += sum_slabs(distances, UNROLL)
        squares += sum_slabs(distances * distances, UNROLL)
    _, in_last_tile = own_tile(tiles - 1, fold, sizes, PLANAR, VECTOR, UNROLL, LANES, UNROLL)
    counts = (tiles - 1) * UNROLL + sum_slabs(in_last_tile.to(tl.float32), UNROLL)
    shifts = sums / tl.maximum(counts, 1.0)
    moments = merge_moments(counts, pivots.to(tl.float32) + shifts, squares - sums * shifts)
    store_partials(partials, moments, tl.num_programs(1) * folds, channels, tl.program_id(1) * folds + fold, channel)
    count_batch(batches_tracked)


# Whether there is an activation or a residual is a run-time flag: it costs a uniform branch, and saves compilations.
@triton.jit(do_not_specialize=("parts", "silu", "has_residual", *SIZES))
def batch_norm_normalize(
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches_tracked: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    partials: tl.tensor,
    parts: tl.tensor,
    saved: tl.tensor,
    silu: tl.tensor,
    has_residual: tl.tensor,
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
    """Normalise by the batch's `partials`, or else by the running statistics, or else not at all."""
    sizes = positions, channels, folds, pixels, width
    channel, fold = own_columns(channels, PLANAR, VECTOR, COLUMNS)
    owned = fold + tl.program_id(1) == 0
    gain = tl.load(weight + channel).to(tl.float32) if weight is not None else tl.full((COLUMNS,), 1, tl.float32)
    shift = tl.load(bias + channel).to(tl.float32) if bias is not None else tl.zeros((COLUMNS,), tl.float32)
    if partials is not None:
        count, mean, m2 = merge_partials(partials, parts, channels, tl.arange(0, MERGED), channel, 3)
        inverse_deviation = tl.rsqrt(m2 / count + eps)
    elif running_mean is not None:
        mean = tl.load(running_mean + channel).to(tl.float32)
        inverse_deviation = tl.rsqrt(tl.load(running_var + channel).to(tl.float32) + eps)
    else:
        mean = tl.zeros((COLUMNS,), tl.float32)
        inverse_deviation = tl.full((COLUMNS,), 1, tl.float32)
    scale = gain * inverse_deviation
    if saved is not None:
        tl.store(saved + channel, scale, owned)
        tl.store(saved + channels + channel, shift - mean * scale, owned)
        tl.store(saved + 2 * channels + channel, mean, owned)
        tl.store(saved + 3 * channels + channel, inverse_deviation, owned)

    centre, scale, shift = across_tile(mean), across_tile(scale), across_tile(shift)
    for index in range(own_tile_count(sizes, UNROLL, LANES)):
        position, exists = own_tile(index, fold, sizes, PLANAR, VECTOR, UNROLL, LANES, UNROLL)
        values = tl.load(locate(x, strides[0], position, channel, sizes, VECTOR), exists, other=0.0)
        added = locate(residual, strides[1], position, channel, sizes, VECTOR)
        added = tl.load(added, tl.where(has_residual != 0, exists, False), other=0.0)
        result = (values.to(tl.float32) - centre) * scale + shift
        if silu:
            result *= fast_sigmoid(result)
        tl.store(locate(out, strides[2], position, channel, sizes, VECTOR), result + added.to(tl.float32), exists)

    if partials is not None and running_mean is not None:
        move_running_statistics(running_mean, running_var, batches_tracked, momentum, channel, owned, count, mean, m2)


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches_tracked: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    *,
    batch_statistics: bool,
    momentum: float | None,
    eps: float,
    silu: bool,
) -> Tensor:
    """Fill `out`, and return what `backward` needs besides x. With batch statistics, move the running tensors given."""
    tiling = tiling_of(x, x if residual is None else residual, out, reduces=batch_statistics)
    saved = x.new_empty((SAVED_ROWS, x.shape[1]), dtype=torch.float32)
    with on_device_of(x):
        partials = None
        if batch_statistics:
            partials = new_partials(x, MOMENTS, tiling.parts)
            batch_norm_moments[tiling.reduction_grid](
                x, tiling.strides[0], partials, batches_tracked, *tiling.sizes, **tiling.constants
            )
            partials = mergeable(partials, tiling)
        norm = weight, bias, running_mean, running_var, batches_tracked, momentum, eps
        _normalize(x, residual, out, tiling, norm, partials, saved, silu)
    return saved


def add_bias(x: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor, *, silu: bool) -> None:
    """Fill `out` for a BatchNorm that was folded into its convolution."""
    tiling = tiling_of(x, x if residual is None else residual, out, reduces=False)
    with on_device_of(x):
        _normalize(x, residual, out, tiling, (None, bias, None, None, None, None, None), None, None, silu)


def _normalize(
    x: Tensor,
    residual: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    norm: tuple[Tensor | float | None, ...],
    partials: Tensor | None,
    saved: Tensor | None,
    silu: bool,
) -> None:
    batch_norm_normalize[tiling.elementwise_grid](
        x,
        x if residual is None else residual,
        out,
        tiling.strides,
        *norm,
        partials,
        0 if partials is None else partials.shape[1],
        saved,
        int(silu),
        int(residual is not None),
        *tiling.sizes,
        **tiling.constants,
        MERGED=tiling.merged,
    )
