"""Partial results of a reduction: fp32, (parts, quantities, channels). Three quantities are moments; two are sums.

A reduction's grid is (blocks of columns, splits of the positions). Every program of the next launch merges the parts of
its own channels. Where they are too many for that, the splits form groups, and whichever program of a group finishes
last merges the group's parts into one. No program waits, and the order of the sums is fixed.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.counters import zeroed_counters
from yolo11_kernels.launch import cdiv
from yolo11_kernels.moments import merge_moments

MOMENTS, SUMS = 3, 2
GROUP = 32  # Splits.
MERGED = 32  # Parts that any next launch can merge.
_GROUP = tl.constexpr(GROUP)


class Reduction(NamedTuple):
    arguments: dict[str, Any]  # Keywords of the launch that reduces.
    partials: Tensor  # What the next launch merges.


def new_reduction(
    like: Tensor, quantities: int, channels: int, grid: tuple[int, int], folds: int = 1, most_parts: int = MERGED
) -> Reduction:
    blocks, splits = grid
    partials = like.new_empty((splits * folds, quantities, channels), dtype=torch.float32)
    if len(partials) <= most_parts:  # The second and third are not touched, but their types spare a compilation.
        return Reduction({"partials": (partials, partials, partials.view(torch.int32)), "grouped": 0}, partials)
    groups = cdiv(splits, GROUP)
    merged = partials.new_empty((groups * folds, quantities, channels))
    return Reduction({"partials": (partials, merged, zeroed_counters(like, blocks * groups)), "grouped": 1}, merged)


@triton.jit
def _store(target: tl.tensor, values: tl.tuple, part: tl.tensor, channels: tl.tensor, channel: tl.tensor) -> None:
    for quantity in tl.static_range(len(values)):
        tl.store(target + (part * len(values) + quantity) * channels + channel, values[quantity], channel < channels)


@triton.jit
def _merge(
    source: tl.tensor,
    part: tl.tensor,
    exists: tl.tensor,
    channels: tl.tensor,
    channel: tl.tensor,
    QUANTITIES: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tuple:
    pointers = source + part * QUANTITIES * channels + channel[None, :]
    exists &= (channel < channels)[None, :]
    first = tl.load(pointers, exists, other=0.0, cache_modifier=CACHE)
    second = tl.load(pointers + channels, exists, other=0.0, cache_modifier=CACHE)
    if QUANTITIES == 3:
        merged = merge_moments(first, second, tl.load(pointers + 2 * channels, exists, other=0.0, cache_modifier=CACHE))
    else:
        merged = tl.sum(first, 0), tl.sum(second, 0)
    return merged


@triton.jit
def leave_partials(
    partials: tl.tuple,
    grouped: tl.tensor,
    values: tl.tuple,
    channels: tl.tensor,
    channel: tl.tensor,
    folds: tl.tensor,
    fold: tl.tensor,
) -> None:
    """Store this program's result, which has an entry for each column. A column is one fold of one channel."""
    own, merged, counters = partials
    split, splits = tl.program_id(1), tl.num_programs(1)
    _store(own, values, split * folds + fold, channels, channel)
    if grouped:
        group = split // _GROUP
        tl.debug_barrier()  # The one thread that counts publishes the stores of all.
        finished = tl.atomic_add(counters + group * tl.num_programs(0) + tl.program_id(0), 1, sem="acq_rel") + 1
        if finished == tl.minimum(_GROUP, splits - group * _GROUP):
            member = group * _GROUP + tl.arange(0, _GROUP)[:, None]
            part = member * folds + fold[None, :]
            total = _merge(own, part, part < splits * folds, channels, channel, len(values), ".cg")
            _store(merged, total, group * folds + fold, channels, channel)


@triton.jit
def merge_partials(
    partials: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    channel: tl.tensor,
    QUANTITIES: tl.constexpr,
    MERGED: tl.constexpr,
) -> tl.tuple:
    """The totals for each of `channel`, from at most MERGED parts."""
    part = tl.arange(0, MERGED)[:, None] + tl.zeros_like(channel)[None, :]
    return _merge(partials, part, part < parts, channels, channel, QUANTITIES, "")
