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

from yolo11_kernels.launch import INTERPRETING, Gpu, cdiv, gpu_of

MAX_POSITIONS = 2**30  # Positions are 32-bit, with room to round up to a tile. Offsets are 64-bit.

WARPS = 8
# All programs are resident at once, and keep 32 KiB or more in flight on each SM.
PROGRAMS_PER_SM = 2
REGISTERS = 65536 // (PROGRAMS_PER_SM * WARPS * 32)
# The most partial results per channel that a program merges for itself. On large tensors there are more, and a
# launch in between condenses each CONDENSED of them into one.
MERGED_WHEN_SMALL, MERGED_WHEN_LARGE, CONDENSED = 64, 16, 256
# Up to this many tiles for each program of a reduction, a second launch costs more than the idle SMs do.
TILES_WHEN_SMALL = 4

# Run-time sizes that all kernels take, in this order.
SIZES = ("positions", "channels", "folds", "pixels", "width")


class Tiling(NamedTuple):
    strides: tuple[tuple[int, ...], ...]  # For each tensor, as `locate` takes them.
    sizes: tuple[int, ...]
    reduction_grid: tuple[int, int]
    elementwise_grid: tuple[int, int]
    parts: int  # Partial results per channel that a reduction leaves.
    merged: int
    constants: dict[str, int]  # Keyword arguments of every launch.


def tiling_of(x: torch.Tensor, *others: torch.Tensor, reduces: bool = True) -> Tiling:
    """For tensors of one shape and dtype, walked in x's order. `reduces` may be off where there is no reduction."""
    strides = (x.stride(), *[other.stride() for other in others])
    return _tiling(x.shape, strides, x.element_size(), gpu_of(x), reduces)


@lru_cache(maxsize=4096)
def _tiling(shape: torch.Size, strides: tuple[tuple[int, ...], ...], itemsize: int, gpu: Gpu, reduces: bool) -> Tiling:
    batch, channels, height, width = shape
    positions = batch * height * width
    planar = strides[0][1] != 1 or channels == 1
    strides = tuple(_simplified(shape, own, planar) for own in strides)
    run = height * width if planar else channels
    vectorised = run % 8 == 0 and all(len(own) < 4 and gcd(8, *own) == 8 for own in strides)
    if vectorised:
        # Triton learns from an argument only whether it divides by 16, and a slice's stride may divide by just 8.
        strides = tuple(tuple(2 * stride for stride in own) for own in strides)
    vector = 8 if vectorised else 1
    # Four slabs of 16-bit values spill on sm_120, which also has less bandwidth per SM to cover.
    unroll = 8 if not vectorised else 4 if itemsize == 2 and gpu.capability < 120 else 2
    slab = 32 * WARPS * (8 if INTERPRETING else vector)

    def with_columns(columns: int, merged: int, most_parts: int) -> Tiling:
        if INTERPRETING:  # Its time follows the number of programs.
            columns = max(columns, gcd(channels, 128))
        folds = columns // gcd(columns, channels)
        blocks = folds * channels // columns
        lanes = slab // columns
        tiles = cdiv(positions, unroll * lanes * folds)
        splits = min(tiles, max(1, PROGRAMS_PER_SM * gpu.multiprocessors // blocks))
        reduction_splits = min(splits, most_parts // folds)
        tile = {"PLANAR": planar, "VECTOR": vector, "UNROLL": unroll, "LANES": lanes, "COLUMNS": columns}
        return Tiling(
            strides,
            sizes=(positions, channels, folds, height * width, width),
            reduction_grid=(blocks, reduction_splits),
            elementwise_grid=(blocks, splits),
            parts=reduction_splits * folds,
            merged=merged,
            constants=tile | {"num_warps": WARPS, "maxnreg": REGISTERS},
        )

    # Narrow blocks give more programs for as many partial results. That suits tensors that sit in L2.
    small = with_columns(1 if planar else 32, MERGED_WHEN_SMALL, MERGED_WHEN_SMALL)
    busy = min(small.reduction_grid[0] * small.reduction_grid[1], gpu.multiprocessors)
    if planar or (reduces and positions * channels <= busy * TILES_WHEN_SMALL * unroll * slab):
        return small
    return with_columns(64, MERGED_WHEN_LARGE, MERGED_WHEN_LARGE * CONDENSED)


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
def _stride(argument: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return argument if VECTOR == 1 else argument // (2 * VECTOR) * VECTOR
