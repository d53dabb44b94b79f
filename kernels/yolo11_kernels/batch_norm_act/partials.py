"""Partial results of a reduction: fp32, (quantities, parts, channels). Three quantities are moments; two are sums."""

import torch
import triton
import triton.language as tl

from yolo11_kernels.batch_norm_act.tiling import CONDENSED, WARPS, Tiling
from yolo11_kernels.launch import cdiv
from yolo11_kernels.moments import merge_moments

MOMENTS, SUMS = 3, 2
CONDENSED_CHANNELS = 8  # One 32-byte sector of each part.


@triton.jit
def store_partials(
    partials: tl.tensor, values: tl.tuple, parts: tl.tensor, channels: tl.tensor, part: tl.tensor, channel: tl.tensor
) -> None:
    for quantity in tl.static_range(len(values)):
        tl.store(partials + (quantity * parts + part) * channels + channel, values[quantity], channel < channels)


@triton.jit
def merge_partials(
    partials: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    part: tl.tensor,
    channel: tl.tensor,
    QUANTITIES: tl.constexpr,
) -> tl.tuple:
    """Merge the parts in the block `part`, for each of `channel`."""
    pointers = partials + part[:, None] * channels + channel[None, :]
    exists = (part < parts)[:, None] & (channel < channels)[None, :]
    first = tl.load(pointers, exists, other=0.0)
    second = tl.load(pointers + parts * channels, exists, other=0.0)
    if QUANTITIES == 3:
        merged = merge_moments(first, second, tl.load(pointers + 2 * parts * channels, exists, other=0.0))
    else:
        merged = tl.sum(first, 0), tl.sum(second, 0)
    return merged


@triton.jit(do_not_specialize=("parts", "channels"))
def batch_norm_condense(
    partials: tl.tensor,
    condensed: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    QUANTITIES: tl.constexpr,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    part = tl.program_id(1) * PARTS + tl.arange(0, PARTS)
    merged = merge_partials(partials, parts, channels, part, channel, QUANTITIES)
    store_partials(condensed, merged, tl.num_programs(1), channels, tl.program_id(1), channel)


def new_partials(x: torch.Tensor, quantities: int, parts: int) -> torch.Tensor:
    return x.new_empty((quantities, parts, x.shape[1]), dtype=torch.float32)


def mergeable(partials: torch.Tensor, tiling: Tiling) -> torch.Tensor:
    """The same totals, in few enough parts for each program of the next pass to merge."""
    quantities, parts, channels = partials.shape
    if parts <= tiling.merged:
        return partials
    groups = cdiv(parts, CONDENSED)
    condensed = partials.new_empty((quantities, groups, channels))
    batch_norm_condense[cdiv(channels, CONDENSED_CHANNELS), groups](
        partials,
        condensed,
        parts,
        channels,
        QUANTITIES=quantities,
        PARTS=CONDENSED,
        CHANNELS=CONDENSED_CHANNELS,
        num_warps=WARPS,
    )
    return condensed
