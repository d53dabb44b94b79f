"""The forward kernels and their launchers."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.activations import activate
from yolo11_kernels.batch_norm_act.partials import MOMENTS, leave_partials, merge_partials, new_reduction
from yolo11_kernels.batch_norm_act.tiling import (
    SIZES,
    across_tile,
    doubled_position,
    locate,
    own_columns,
    own_tile,
    own_tile_count,
    sum_slabs,
    tiling_of,
)
from yolo11_kernels.launch import on_device_of
from yolo11_kernels.moments import count_batch, merge_moments, move_running_statistics

SAVED_ROWS = 4  # Scale, bias − mean · scale, mean and 1 / deviation, for each channel.


class Norm(NamedTuple):
    """A BatchNorm as kernels take it. With nothing but `bias`, it is one that was folded into its convolution."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches_tracked: Tensor | None = None
    momentum: float | None = None
    eps: float = 0.0


@triton.jit
def load_affine(
    weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, exists: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    gain, shift = tl.full(channel.shape, 1, tl.float32), tl.zeros(channel.shape, tl.float32)
    if weight is not None:
        gain = tl.load(weight + channel, exists, other=0.0).to(tl.float32)
    if bias is not None:
        shift = tl.load(bias + channel, exists, other=0.0).to(tl.float32)
    return gain, shift


@triton.jit
def load_running_statistics(
    running_mean: tl.tensor, running_var: tl.tensor, eps: tl.tensor, channel: tl.tensor, exists: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The mean and 1 / deviation."""
    mean, inverse_deviation = tl.zeros(channel.shape, tl.float32), tl.full(channel.shape, 1, tl.float32)
    if running_mean is not None:
        mean = tl.load(running_mean + channel, exists, other=0.0).to(tl.float32)
        inverse_deviation = tl.rsqrt(tl.load(running_var + channel, exists, other=1.0).to(tl.float32) + eps)
    return mean, inverse_deviation


@triton.jit
def _own_moments(
    x: tl.tensor,
    x_strides: tl.tuple,
    sizes: tl.tuple,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    channel, fold = own_columns(sizes[1], PLANAR, VECTOR, COLUMNS)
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
    return merge_moments(counts, pivots.to(tl.float32) + shifts, squares - sums * shifts)


@triton.jit(do_not_specialize=("grouped", *SIZES))
def batch_norm_moments(
    x: tl.tensor,
    x_strides: tl.tuple,
    batches_tracked: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    folds: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    partials: tl.tuple,
    grouped: tl.tensor,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sizes = positions, channels, folds, pixels, width
    channel, fold = own_columns(channels, PLANAR, VECTOR, COLUMNS)
    count_batch(batches_tracked)
    moments = _own_moments(x, x_strides, sizes, PLANAR, VECTOR, UNROLL, LANES, COLUMNS)
    leave_partials(partials, grouped, moments, channels, channel, folds, fold)


# Whether there is a residual or a copy is decided at run time: that costs a predicate, and saves compilations.
@triton.jit(do_not_specialize=("parts", "has_residual", "copied_vectors", *SIZES))
def batch_norm_normalize(
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    copy: tl.tensor,
    strides: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches_tracked: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    partials: tl.tensor,
    saved: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    folds: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    has_residual: tl.tensor,
    copied_vectors: tl.tensor,
    activation: tl.tuple,
    KIND: tl.constexpr,
    DOUBLED: tl.constexpr,
    ALONE: tl.constexpr,
    MERGED: tl.constexpr,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Normalise by the batch's moments, or else by the running statistics, or else not at all."""
    sizes = positions, channels, folds, pixels, width
    channel, fold = own_columns(channels, PLANAR, VECTOR, COLUMNS)
    owned = fold + tl.program_id(1) == 0
    gain, shift = load_affine(weight, bias, channel, channel < channels)
    if ALONE:
        count_batch(batches_tracked)
        count, mean, m2 = _own_moments(x, strides[0], sizes, PLANAR, VECTOR, UNROLL, LANES, COLUMNS)
    elif partials is not None:
        count, mean, m2 = merge_partials(partials, parts, channels, channel, 3, MERGED)
    if ALONE or partials is not None:
        inverse_deviation = tl.rsqrt(m2 / count + eps)
    else:
        mean, inverse_deviation = load_running_statistics(running_mean, running_var, eps, channel, channel < channels)
    scale = gain * inverse_deviation
    if saved is not None:
        tl.store(saved + channel, scale, owned)
        tl.store(saved + channels + channel, shift - mean * scale, owned)
        tl.store(saved + 2 * channels + channel, mean, owned)
        tl.store(saved + 3 * channels + channel, inverse_deviation, owned)

    centre, scale, shift = across_tile(mean), across_tile(scale), across_tile(shift)
    # Compared with a multiple of VECTOR, so that the compiler sees that a vector is copied whole or not at all.
    is_copied = (channel < copied_vectors * (1 if PLANAR else VECTOR))[None, :]
    for index in range(own_tile_count(sizes, UNROLL, LANES)):
        position, exists = own_tile(index, fold, sizes, PLANAR, VECTOR, UNROLL, LANES, UNROLL)
        values = tl.load(locate(x, strides[0], position, channel, sizes, VECTOR), exists, other=0.0)
        added = locate(residual, strides[1], position, channel, sizes, VECTOR)
        added = tl.load(added, tl.where(has_residual != 0, exists, False), other=0.0)
        result = activate((values.to(tl.float32) - centre) * scale + shift, activation, KIND)
        result = (result + added.to(tl.float32)).to(out.dtype.element_ty)
        tl.store(locate(out, strides[2], position, channel, sizes, VECTOR), result, exists)
        for corner in tl.static_range(4 if DOUBLED else 1):
            place = doubled_position(position, sizes, corner) if DOUBLED else position
            tl.store(locate(copy, strides[3], place, channel, sizes, VECTOR), result, exists & is_copied)

    if (ALONE or partials is not None) and running_mean is not None:
        move_running_statistics(running_mean, running_var, batches_tracked, momentum, channel, owned, count, mean, m2)


def forward(
    x: Tensor,
    norm: Norm,
    residual: Tensor | None,
    out: Tensor,
    activation: dict[str, Any],
    *,
    batch_statistics: bool,
    moments: Tensor | None = None,
    copy: Tensor | None = None,
    saves: bool = True,
) -> Tensor | None:
    """Fill `out`, and return what the backward pass needs besides x, if it `saves`.

    With batch statistics, the running tensors given are moved. `moments` are partial ones that a convolution has left.
    `copy` gets the result too, or its first channels, at the same size or twice it.
    It and x must be channels-last, in whole vectors.
    """
    tensors = x, x if residual is None else residual, out, out if copy is None else copy
    reduces = batch_statistics and moments is None
    # A cumulative average reads the count of batches, which must then come from an earlier launch.
    may_be_alone = reduces and norm.momentum is not None
    parts = 0 if moments is None else len(moments)
    tiling = tiling_of("forward" if reduces else "normalize", *tensors, parts=parts, may_be_alone=may_be_alone)
    saved = x.new_empty((SAVED_ROWS, x.shape[1]), dtype=torch.float32) if saves else None
    with on_device_of(x):
        if reduces and not tiling.alone:
            grid = tiling.reduction_grid
            arguments, moments = new_reduction(x, MOMENTS, x.shape[1], grid, tiling.folds, tiling.merged)
            batch_norm_moments[grid](
                x, tiling.strides[0], norm.batches_tracked, *tiling.sizes, **arguments, **tiling.constants
            )
        per_vector = 1 if tiling.constants["PLANAR"] else tiling.constants["VECTOR"]
        batch_norm_normalize[tiling.elementwise_grid](
            *tensors,
            tiling.strides,
            *norm,
            moments,
            saved,
            *tiling.sizes,
            parts=0 if moments is None else len(moments),
            has_residual=int(residual is not None),
            copied_vectors=0 if copy is None else copy.shape[1] // per_vector,
            **activation,
            DOUBLED=copy is not None and copy.shape[2] != x.shape[2],
            ALONE=tiling.alone,
            MERGED=tiling.merged,
            **tiling.constants,
        )
    return saved
