"""How programs share out a tensor, on the host and on the device.

A tile is UNROLL slabs of (LANES, COLUMNS), one below the other. A thread holds one 16-byte vector of each slab, so
its loads are all in flight together, and adding up slabs needs no shuffles.

Channels-last: `folds` neighbouring positions are laid side by side, so that a row of folds · channels columns divides
into whole blocks. No lane is idle and reads are whole cache lines, for 8 channels or 80, with one compilation.
Planar (NCHW): a column is a channel, and vectors run along the lanes.
"""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from yolo11_kernels.batch_norm_act.partials import GROUP, MERGED
from yolo11_kernels.choices import choose
from yolo11_kernels.launch import Gpu, cdiv, gpu_of

MAX_POSITIONS = 2**30  # Positions are 32-bit, with room to round up to a tile. Offsets are 64-bit.

WARPS = 8
# All programs are resident at once, and keep 32 KiB or more in flight on each SM.
PROGRAMS_PER_SM = 2
REGISTERS = 65536 // (PROGRAMS_PER_SM * WARPS * 32)
# Up to this many tiles for each program of a reduction, merging groups costs more than the idle SMs do.
TILES_WHEN_SMALL = 4
# Positions up to which one program for each few channels is taken to beat two launches, and up to which it may.
LIKELY_ALONE, POSSIBLY_ALONE = 2048, 8192

# Run-time sizes that all kernels take, in this order.
SIZES = ("positions", "channels", "folds", "pixels", "width")


class Shares(NamedTuple):
    columns: int
    grouped: bool = False  # Whether a reduction may fill the GPU, at the price of merging its groups.
    alone: bool = False  # Whether a program owns its channels whole, so that one launch reduces and applies.
    programs_per_sm: int = PROGRAMS_PER_SM


NARROW, NARROW_GROUPED, WIDE = Shares(32), Shares(32, grouped=True), Shares(64, grouped=True)


class Tiling(NamedTuple):
    strides: tuple[tuple[int, ...], ...]  # For each tensor, as `locate` takes them.
    sizes: tuple[int, ...]
    reduction_grid: tuple[int, int]
    elementwise_grid: tuple[int, int]
    folds: int
    merged: int  # The most partial results for each channel that the second launch merges.
    alone: bool
    constants: dict[str, int]  # Keyword arguments of every launch.


def tiling_of(
    purpose: str, x: torch.Tensor, *others: torch.Tensor, parts: int = 0, may_be_alone: bool = False
) -> Tiling:
    """For tensors walked in x's order. `purpose` names the passes; `parts` counts partial results that exist already.

    "normalize" has no reduction. "sums" leaves its partial results to a convolution's kernel.
    """
    strides = tuple([(other.shape, other.stride()) for other in (x, *others)])
    key, candidates = _candidates(purpose, x.shape, x.stride(1), x.element_size(), gpu_of(x), parts, may_be_alone)
    shares = choose(f"batch_norm_{purpose}", x.device.index, key, candidates) if candidates[1:] else candidates[0]
    return _tiling(strides, x.element_size(), gpu_of(x), shares, purpose == "sums")


@lru_cache(maxsize=4096)
def _candidates(
    purpose: str, shape: torch.Size, channel_stride: int, itemsize: int, gpu: Gpu, parts: int, may_be_alone: bool
) -> tuple[tuple[int, ...], tuple[Shares, ...]]:
    batch, channels, height, width = shape
    positions = batch * height * width
    key = positions.bit_length(), channels, itemsize
    if channel_stride != 1 or channels == 1:
        return key, (Shares(1),)
    if channels % 8:  # A wide block would have more folds than the second launch merges.
        return key, (NARROW,)
    if purpose == "normalize":
        widths = (32,) if parts > MERGED else (64, 32)
        return (*key, len(widths)), tuple(
            Shares(columns, programs_per_sm=count) for count in (2, 1) for columns in widths
        )
    # Narrow blocks give more programs for as many partial results. That suits tensors that sit in L2.
    blocks, folds = _blocks_and_folds(channels, NARROW.columns)
    busy = min(blocks * (_merged(NARROW, purpose == "sums") // folds), gpu.multiprocessors)
    is_small = positions * channels * itemsize <= busy * TILES_WHEN_SMALL * 64 * 32 * WARPS
    wide = (WIDE, NARROW_GROUPED) if channels > 8 else (NARROW_GROUPED, WIDE)
    candidates: tuple[Shares, ...] = (NARROW, *wide) if is_small else (*wide, NARROW)
    candidates += (WIDE._replace(programs_per_sm=1),)
    if may_be_alone and positions <= POSSIBLY_ALONE:
        alone = Shares(8, alone=True)
        candidates = (alone, *candidates) if positions <= LIKELY_ALONE else (*candidates, alone)
    return key, candidates


def _blocks_and_folds(channels: int, columns: int) -> tuple[int, int]:
    folds = columns // gcd(columns, channels)
    return folds * channels // columns, folds


def _merged(shares: Shares, for_convolution: bool) -> int:
    return MERGED if for_convolution or shares.columns > 32 else 2 * MERGED


@lru_cache(maxsize=4096)
def _tiling(
    layouts: tuple[tuple[torch.Size, tuple[int, ...]], ...],
    itemsize: int,
    gpu: Gpu,
    shares: Shares,
    for_convolution: bool,
) -> Tiling:
    batch, channels, height, width = layouts[0][0]
    positions = batch * height * width
    planar = shares.columns == 1
    strides = tuple(_simplified(shape, own, planar) for shape, own in layouts)
    run = height * width if planar else channels
    vectorised = run % 8 == 0 and all(len(own) < 4 and gcd(8, *own) == 8 for own in strides)
    if vectorised:
        # Triton learns from an argument only whether it divides by 16, and a slice's stride may divide by just 8.
        strides = tuple(tuple(2 * stride for stride in own) for own in strides)
    vector = 8 if vectorised else 1
    # Four slabs of 16-bit values spill on sm_120, which also has less bandwidth per SM to cover, or with more tensors.
    unroll = 8 if not vectorised else 4 if itemsize == 2 and gpu.capability < 120 and len(layouts) <= 4 else 2
    blocks, folds = _blocks_and_folds(channels, shares.columns)
    lanes = 32 * WARPS * vector // shares.columns
    tiles = cdiv(positions, unroll * lanes * folds)
    splits = 1 if shares.alone else min(tiles, max(1, shares.programs_per_sm * gpu.multiprocessors // blocks))
    merged = _merged(shares, for_convolution)
    tile = {"PLANAR": planar, "VECTOR": vector, "UNROLL": unroll, "LANES": lanes, "COLUMNS": shares.columns}
    return Tiling(
        strides,
        sizes=(positions, channels, folds, height * width, width),
        reduction_grid=(blocks, min(splits, merged // folds * (GROUP if shares.grouped else 1))),
        elementwise_grid=(blocks, splits),
        folds=folds,
        merged=merged,
        alone=shares.alone,
        constants=tile | {"num_warps": WARPS, "maxnreg": REGISTERS},
    )


def _simplified(shape: torch.Size, strides: tuple[int, ...], planar: bool) -> tuple[int, ...]:
    """(position,) if channels are dense, (image, channel) if planes are, or else all four strides."""
    batch, channels, height, width = shape
    image, channel, row, column = strides
    if planar and _one_stride((height, row), (width, column)) == 1:
        return image * (batch > 1), channel * (channels > 1)
    if not planar and channel == 1 and (position := _one_stride((batch, image), (height, row), (width, column))):
        return (position,)
    return strides


def _one_stride(*dimensions: tuple[int, int]) -> int | None:
    """The one stride that walks all of these (size, stride) pairs in order, if there is one."""
    steps, inner = set(), 1
    for size, stride in reversed(dimensions):
        if size > 1:
            steps.add(stride / inner)
        inner *= size
    return None if len(steps) > 1 else int(steps.pop() if steps else 1)


@triton.jit
def own_columns(
    channels: tl.tensor, PLANAR: tl.constexpr, VECTOR: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The channel and the fold of each of this program's columns."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if PLANAR:
        fold = tl.zeros_like(column)
        channel = column
    else:
        # Divided in vectors, so that the compiler sees that a vector stays whole.
        vectors = channels // VECTOR
        fold = (tl.program_id(0) * (COLUMNS // VECTOR) + tl.arange(0, COLUMNS) // VECTOR) // vectors
        channel = column - fold * vectors * VECTOR
    return channel, fold


@triton.jit
def across_tile(per_column: tl.tensor) -> tl.tensor:
    """Ready to broadcast over a tile. A lone value becomes a scalar, or its copies would go through shared memory."""
    return tl.sum(per_column, 0) if per_column.shape[0] == 1 else per_column[None, :]


@triton.jit
def sum_slabs(tile: tl.tensor, UNROLL: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(tile, (UNROLL, tile.shape[0] // UNROLL, tile.shape[1])), 0)


@triton.jit
def own_tile_count(sizes: tl.tuple, UNROLL: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    positions, _, folds, _, _ = sizes
    return tl.cdiv(tl.cdiv(positions, UNROLL * LANES * folds) - tl.program_id(1), tl.num_programs(1))


@triton.jit
def own_tile(
    index: tl.tensor,
    fold: tl.tensor,
    sizes: tl.tuple,
    PLANAR: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr,
    SLABS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The positions in the first SLABS slabs of this program's tile `index`, and which of them exist."""
    positions, _, folds, _, _ = sizes
    first = (index * tl.num_programs(1) + tl.program_id(1)) * (UNROLL * LANES)
    row = first + tl.arange(0, SLABS * LANES)[:, None]
    if PLANAR:
        position = row + tl.zeros_like(fold)[None, :]
        exists = position // VECTOR < positions // VECTOR
    else:
        position = row * folds + fold[None, :]
        exists = position < positions
    return position, exists


@triton.jit
def locate(
    tensor: tl.tensor, strides: tl.tuple, position: tl.tensor, channel: tl.tensor, sizes: tl.tuple, VECTOR: tl.constexpr
) -> tl.tensor:
    """Pointers to a tile of `tensor`."""
    _, _, _, pixels, width = sizes
    channel = channel[None, :]
    if len(strides) == 1:
        pointers = tensor + channel + position.to(tl.int64) * _stride(strides[0], VECTOR)
        if VECTOR == 1:
            # Keeps a warp's threads along the columns. Loads stay scalar, since no channel is known to be aligned.
            pointers = tl.max_contiguous(pointers, [1, 2])
    elif len(strides) == 2:
        image = position // VECTOR // (pixels // VECTOR)
        offset = position + image.to(tl.int64) * (_stride(strides[0], VECTOR) - pixels // VECTOR * VECTOR)
        pointers = tensor + channel.to(tl.int64) * _stride(strides[1], VECTOR) + offset
    else:
        pixel = position % pixels
        pointers = tensor + (position // pixels).to(tl.int64) * strides[0] + channel.to(tl.int64) * strides[1]
        pointers += (pixel // width).to(tl.int64) * strides[2] + (pixel % width).to(tl.int64) * strides[3]
    return pointers


@triton.jit
def doubled_position(position: tl.tensor, sizes: tl.tuple, CORNER: tl.constexpr) -> tl.tensor:
    """One of the four positions that `position` becomes in a map of twice the height and width."""
    width = sizes[4]
    return 4 * position - 2 * (position % width) + CORNER // 2 * 2 * width + CORNER % 2


@triton.jit
def _stride(argument: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return argument if VECTOR == 1 else argument // (2 * VECTOR) * VECTOR
