"""The backward kernels and their launchers.

With `centred` = x − mean, and `slope` the gradient that reaches BatchNorm's output:

    bias gradient = Σ slope        weight gradient = Σ slope · centred / deviation
    x gradient = scale · (slope − (bias gradient + centred / deviation · weight gradient) / positions)

Under running statistics, only scale · slope is left of the last line.

The incoming gradient may come in pieces, one from each reader of the result. The first launch adds them up.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.activations import through_activation
from yolo11_kernels.batch_norm_act.partials import SUMS, leave_partials, merge_partials, new_reduction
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

MOST_PIECES = 3
# A gradient of some of the channels, and the first of those. The first piece of a list may be of twice the size.
# Several pieces are all channels-last, in whole vectors of 8.
Piece = tuple[Tensor, int]


class NormGradient(NamedTuple):
    """What a kernel needs to turn the incoming gradient into x's. It also fills the two gradients here, in fp32."""

    saved: Tensor
    sums: Tensor  # Partial ones.
    share: float  # One position's weight in the statistics.
    of_weight: Tensor
    of_bias: Tensor


@triton.jit
def _load_saved(saved: tl.tensor, channels: tl.tensor, channel: tl.tensor) -> tl.tuple:
    row, exists = saved + channel, channel < channels
    scale, offset = tl.load(row, exists, other=0.0), tl.load(row + channels, exists, other=0.0)
    return scale, offset, tl.load(row + 2 * channels, exists, other=0.0), tl.load(row + 3 * channels, exists, other=0.0)


@triton.jit
def _coefficients(
    norm: tl.tuple, sums: tl.tuple, channels: tl.tensor, channel: tl.tensor, owned: tl.tensor
) -> tl.tuple:
    scale, offset, mean, inverse_deviation = _load_saved(norm.saved, channels, channel)
    slopes, products = sums[0], sums[1] * inverse_deviation
    tl.store(norm.of_bias + channel, slopes, owned)
    tl.store(norm.of_weight + channel, products, owned)
    # What flows through the statistics is a straight line in x. Its two coefficients fit in registers.
    incline = norm.share * scale * products * inverse_deviation
    intercept = norm.share * scale * slopes - incline * mean
    return across_tile(scale), across_tile(offset), across_tile(incline), across_tile(intercept)


@triton.jit
def gradient_coefficients(
    norm: tl.tuple, parts: tl.tensor, channels: tl.tensor, channel: tl.tensor, owned: tl.tensor, MERGED: tl.constexpr
) -> tl.tuple:
    """What `gradient_of_x` takes. The weight's and the bias's gradients are stored where `owned` is set."""
    return _coefficients(norm, merge_partials(norm.sums, parts, channels, channel, 2, MERGED), channels, channel, owned)


@triton.jit
def gradient_of_x(
    x: tl.tensor, gradient: tl.tensor, coefficients: tl.tuple, activation: tl.tuple, KIND: tl.constexpr
) -> tl.tensor:
    """In fp32, for a (positions, channels) tile."""
    scale, offset, incline, intercept = coefficients
    values = x.to(tl.float32)
    slope = through_activation(gradient.to(tl.float32), values * scale + offset, activation, KIND)
    return scale * slope - (incline * values + intercept)


@triton.jit
def _add_pieces(
    pieces: tl.tuple,
    strides: tl.tuple,
    spans: tl.tuple,
    position: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    sizes: tl.tuple,
    DOUBLED: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(exists.shape, tl.float32)
    for index in tl.static_range(len(pieces)):
        # As multiples of VECTOR, so that the compiler sees that a vector is held whole or not at all.
        first, end = spans[index][0].to(tl.int32) * VECTOR, spans[index][1].to(tl.int32) * VECTOR
        is_held = exists & ((channel >= first) & (channel < end))[None, :]
        for corner in tl.static_range(4 if DOUBLED and index == 0 else 1):
            place = doubled_position(position, sizes, corner) if DOUBLED and index == 0 else position
            pointers = locate(pieces[index], strides[index + 2], place, channel - first, sizes, VECTOR)
            total += tl.load(pointers, is_held, other=0.0).to(tl.float32)
    return total


@triton.jit
def _own_sums(
    x: tl.tensor,
    gradient: tl.tensor,
    pieces: tl.tuple,
    strides: tl.tuple,
    spans: tl.tuple,
    saved: tl.tensor,
    sizes: tl.tuple,
    activation: tl.tuple,
    KIND: tl.constexpr,
    DOUBLED: tl.constexpr,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    channel, fold = own_columns(sizes[1], PLANAR, VECTOR, COLUMNS)
    scale, offset, mean, _ = _load_saved(saved, sizes[1], channel)
    scale, offset, mean = across_tile(scale), across_tile(offset), across_tile(mean)
    slopes = tl.zeros((LANES, COLUMNS), tl.float32)
    products = tl.zeros((LANES, COLUMNS), tl.float32)
    tiles = own_tile_count(sizes, UNROLL, LANES)
    for step in range(tiles):
        # Backwards, for L2's sake, like the moments.
        position, exists = own_tile(tiles - 1 - step, fold, sizes, PLANAR, VECTOR, UNROLL, LANES, UNROLL)
        values = tl.load(locate(x, strides[0], position, channel, sizes, VECTOR), exists, other=0.0).to(tl.float32)
        gradient_tile = locate(gradient, strides[1], position, channel, sizes, VECTOR)
        if pieces is None:
            incoming = tl.load(gradient_tile, exists, other=0.0)
        else:
            total = _add_pieces(pieces, strides, spans, position, channel, exists, sizes, DOUBLED, VECTOR)
            incoming = total.to(gradient.dtype.element_ty)
            tl.store(gradient_tile, incoming, exists & (channel >= spans[len(pieces)].to(tl.int32) * VECTOR)[None, :])
        slope = through_activation(incoming.to(tl.float32), values * scale + offset, activation, KIND)
        slopes += sum_slabs(slope, UNROLL)
        products += sum_slabs(slope * (values - mean), UNROLL)
    return tl.sum(slopes, 0), tl.sum(products, 0)


@triton.jit(do_not_specialize=("grouped", *SIZES))
def batch_norm_gradient_sums(
    x: tl.tensor,
    gradient: tl.tensor,
    pieces: tl.tuple,
    strides: tl.tuple,
    spans: tl.tuple,
    saved: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    folds: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    partials: tl.tuple,
    grouped: tl.tensor,
    activation: tl.tuple,
    KIND: tl.constexpr,
    DOUBLED: tl.constexpr,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Given `pieces`, it stores their sum in `gradient`. `spans` has their channels, then the first one to store."""
    sizes = positions, channels, folds, pixels, width
    channel, fold = own_columns(channels, PLANAR, VECTOR, COLUMNS)
    sums = _own_sums(
        x, gradient, pieces, strides, spans, saved, sizes, activation,
        KIND, DOUBLED, PLANAR, VECTOR, UNROLL, LANES, COLUMNS,
    )  # fmt: skip
    leave_partials(partials, grouped, sums, channels, channel, folds, fold)


@triton.jit(do_not_specialize=("parts", *SIZES))
def batch_norm_input_gradient(
    x: tl.tensor,
    gradient: tl.tensor,
    x_gradient: tl.tensor,
    strides: tl.tuple,
    norm: tl.tuple,
    parts: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    folds: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    activation: tl.tuple,
    KIND: tl.constexpr,
    ALONE: tl.constexpr,
    MERGED: tl.constexpr,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sizes = positions, channels, folds, pixels, width
    channel, fold = own_columns(channels, PLANAR, VECTOR, COLUMNS)
    owned = fold + tl.program_id(1) == 0
    if ALONE:
        sums = _own_sums(
            x, gradient, None, strides, None, norm.saved, sizes, activation,
            KIND, False, PLANAR, VECTOR, UNROLL, LANES, COLUMNS,
        )  # fmt: skip
        coefficients = _coefficients(norm, sums, channels, channel, owned)
    else:
        coefficients = gradient_coefficients(norm, parts, channels, channel, owned, MERGED)
    for index in range(own_tile_count(sizes, UNROLL, LANES)):
        position, exists = own_tile(index, fold, sizes, PLANAR, VECTOR, UNROLL, LANES, UNROLL)
        values = tl.load(locate(x, strides[0], position, channel, sizes, VECTOR), exists, other=0.0)
        incoming = tl.load(locate(gradient, strides[1], position, channel, sizes, VECTOR), exists, other=0.0)
        result = gradient_of_x(values, incoming, coefficients, activation, KIND)
        tl.store(locate(x_gradient, strides[2], position, channel, sizes, VECTOR), result, exists)


def is_whole(pieces: Sequence[Piece], x: Tensor) -> bool:
    return len(pieces) == 1 and pieces[0][0].shape == x.shape


def gradient_sums(
    x: Tensor, saved: Tensor, pieces: Sequence[Piece], activation: dict[str, Any], batch_statistics: bool, purpose: str
) -> tuple[Tensor, NormGradient]:
    """The first launch. Returns the whole incoming gradient, and what a second launch needs."""
    gradient = pieces[0][0]
    tensors: tuple[Tensor, ...] = ()
    spans: tuple[Any, ...] = ()
    if not is_whole(pieces, x):
        # Only a split leaves pieces of some channels. A whole one beside them is a concatenation's, and ours alone.
        is_own = gradient.shape == x.shape and all(piece.shape[1] < x.shape[1] for piece, _ in pieces[1:])
        gradient, stored_from = (
            (gradient, min(first for _, first in pieces[1:])) if is_own else (torch.empty_like(x), 0)
        )
        # Always as many pieces, and floats for their channels, so that there is one compilation.
        spare = MOST_PIECES - len(pieces)
        tensors = *(piece for piece, _ in pieces), *[gradient] * spare
        spans = (
            *((first / 8, (first + piece.shape[1]) / 8) for piece, first in pieces),
            *[(0.0, 0.0)] * spare,
            stored_from / 8,
        )
    tiling = tiling_of(purpose, x, gradient, *tensors)
    grid = tiling.reduction_grid
    with on_device_of(x):
        arguments, sums = new_reduction(x, SUMS, x.shape[1], grid, tiling.folds, tiling.merged)
        batch_norm_gradient_sums[grid](
            x,
            gradient,
            tensors or None,
            tiling.strides,
            spans or None,
            saved,
            *tiling.sizes,
            **arguments,
            **activation,
            DOUBLED=pieces[0][0].shape[2] != x.shape[2],
            **tiling.constants,
        )
    return gradient, _norm_gradient(x, saved, sums, batch_statistics)


def _norm_gradient(x: Tensor, saved: Tensor, sums: Tensor, batch_statistics: bool) -> NormGradient:
    channels = x.shape[1]
    share = channels / x.numel() if batch_statistics else 0.0
    return NormGradient(saved, sums, share, saved.new_empty(channels), saved.new_empty(channels))


def backward(
    x: Tensor,
    saved: Tensor,
    pieces: Sequence[Piece],
    activation: dict[str, Any],
    batch_statistics: bool,
    affine_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, weight, bias and residual. The middle two are meaningless without `affine_gradients`."""
    x_gradient, gradient = torch.empty_like(x), pieces[0][0]
    norm, parts, alone = _norm_gradient(x, saved, saved, batch_statistics), 0, False  # Nothing is read of zero parts.
    reduces = batch_statistics or affine_gradients or not is_whole(pieces, x)
    if is_whole(pieces, x):
        tiling = tiling_of("backward" if reduces else "normalize", x, gradient, x_gradient, may_be_alone=reduces)
        alone = tiling.alone
    if reduces and not alone:
        gradient, norm = gradient_sums(x, saved, pieces, activation, batch_statistics, "backward")
        tiling, parts = tiling_of("normalize", x, gradient, x_gradient, parts=len(norm.sums)), len(norm.sums)
    with on_device_of(x):
        batch_norm_input_gradient[tiling.elementwise_grid](
            x,
            gradient,
            x_gradient,
            tiling.strides,
            norm,
            parts,
            *tiling.sizes,
            **activation,
            ALONE=alone,
            MERGED=tiling.merged,
            **tiling.constants,
        )
    return x_gradient, norm.of_weight, norm.of_bias, gradient
