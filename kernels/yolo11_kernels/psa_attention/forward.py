"""Attention's forward pass."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.exponentials import LOG2_E
from yolo11_kernels.launch import cdiv, on_device_of
from yolo11_kernels.moments import merge_moments, move_running_statistics
from yolo11_kernels.positions import position_strides
from yolo11_kernels.psa_attention.config import MERGE, Plan
from yolo11_kernels.psa_attention.stencil import attention_stencil, tap_strides
from yolo11_kernels.psa_attention.tiles import (
    Tile,
    channels_of,
    load_tile,
    locate_tile,
    padded,
    per_channel,
    product,
    split_head,
    start_of_head,
    step_from,
    store_tile,
)

# Past this exponent, fp32 rounds by more than a quarter. Only a network that has diverged gets here.
HUGE = tl.constexpr(2.0**22)


@triton.jit(do_not_specialize=["groups"])
def attention_statistics(
    moments: tl.tensor,
    batch_mean: tl.tensor,
    batch_variance: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches_tracked: tl.tensor,
    momentum: tl.tensor,
    groups: tl.tensor,
    channels: tl.tensor,
    LANES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    real = channel < channels
    # Each lane merges every LANES-th group on its own, so that the loop needs no exchange between threads.
    counts = tl.zeros((LANES, CHANNELS), tl.float32)
    means, m2s = counts, counts
    for first in range(0, groups, LANES):
        group = (first + tl.arange(0, LANES))[:, None]
        present = (group < groups) & real[None, :]
        pointers = moments + group.to(tl.int64) * 3 * channels + channel[None, :]
        added = tl.load(pointers, present, other=0.0)
        distances = tl.load(pointers + channels, present, other=0.0) - means
        share = added / tl.maximum(counts + added, 1.0)
        means += share * distances
        m2s += tl.load(pointers + 2 * channels, present, other=0.0) + counts * share * distances * distances
        counts += added
    count, mean, m2 = merge_moments(counts, means, m2s)
    count = tl.where(real, count, 2.0)  # Padding divides by it too.
    tl.store(batch_mean + channel, mean, real)
    tl.store(batch_variance + channel, m2 / count, real)
    if running_mean is not None:
        move_running_statistics(running_mean, running_var, batches_tracked, momentum, channel, real, count, mean, m2)


@triton.jit
def _attend_to(
    state: tl.tuple,
    query: tl.tensor,
    source: tl.tuple,
    scales: tl.tuple,
    first: tl.tensor,
    tile: Tile,
    COUNT: tl.constexpr,
    MASKED: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    """One step of the online softmax. `state` is the largest score, its exponent, Σ shares and Σ shares · v."""
    peak, exponent, total, mixed = state
    keys, values, strides, width = source
    position, present = step_from(first, tile, COUNT, MASKED)
    key = load_tile(keys, strides, position, present, width, KEY_DIM)
    value = load_tile(values, strides, position, present, width, HEAD_DIM)
    scores = product(query, tl.trans(key))
    if MASKED:
        scores = tl.where(present[None, :], scores, float("-inf"))
    peak = tl.maximum(peak, tl.max(scores, 1))
    # Scaling and subtracting in one instruction leaves the rounding of the peak's exponent in every share. That cancels
    # in the end, unless it overflows first. So a huge peak is scaled by a power of two, which does not round.
    scale = tl.where(tl.abs(peak * scales[0]) < HUGE, scales[0], scales[1])
    new_exponent = peak * scale
    shares = tl.exp2(scores * scale[:, None] - new_exponent[:, None])
    decay = tl.exp2(exponent - new_exponent)
    return peak, new_exponent, total * decay + tl.sum(shares, 1), product(shares, value, mixed * decay[:, None])


@triton.jit
def _convolve_tile(
    values: tl.tensor,
    strides: tl.tuple,
    stencil: tl.tensor,
    tile: Tile,
    positions: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """One tile of the depthwise convolution, in fp32. The taps overlap, so L1 serves most of their loads."""
    channel, real = channels_of(tile.head, HEAD_DIM)
    total = tl.zeros((tile.position.shape[0], padded(HEAD_DIM)), tl.float32)
    for tap in range(SIZE * SIZE):
        down, right = tap // SIZE - SIZE // 2, tap % SIZE - SIZE // 2
        other, column = tile.position + down * width + right, tile.position % width + right
        exists = tile.inside & (other >= 0) & (other < positions) & (column >= 0) & (column < width)
        weights = stencil + tap // SIZE * TAPS[1] + tap % SIZE * TAPS[2]
        weights = per_channel(weights, channel.to(tl.int64) * TAPS[0], real, 0.0)
        total += weights[None, :] * load_tile(values, strides, other, exists, width, HEAD_DIM).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["heads", "areas", "width"])
def attention_forward(
    qkv: tl.tensor,
    qkv_strides: tl.tuple,
    stencil: tl.tensor,  # None if `convolved` is already filled in.
    stencil_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    output: tl.tensor,
    convolved: tl.tensor,
    attended: tl.tensor,
    strides: tl.tuple,  # Of the last three.
    log_sums: tl.tensor,  # (B, heads, N): log₂ of the softmax's denominator.
    scales: tl.tuple,  # scale · log₂ e, and the next power of two.
    eps: tl.tensor,
    heads: tl.tensor,
    areas: tl.tensor,
    span: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    tile = locate_tile(tl.program_id(0), heads, areas, span, TILE, STEP, TAIL)
    position, inside = tile.position, tile.inside
    queries, keys, values = split_head(qkv, qkv_strides, tile, KEY_DIM, HEAD_DIM)
    query, source = (
        load_tile(queries, qkv_strides, position, inside, width, KEY_DIM),
        (keys, values, qkv_strides, width),
    )

    lowest = tl.full((TILE,), float("-inf"), tl.float32)
    state = (lowest, lowest, tl.zeros((TILE,), tl.float32), tl.zeros((TILE, padded(HEAD_DIM)), tl.float32))
    # The tail comes first, so that its loads are in flight together with the query's.
    if TAIL:
        state = _attend_to(state, query, source, scales, tile.tail, tile, TAIL, True, KEY_DIM, HEAD_DIM)
    for first in range(tile.start, tile.tail, STEP):
        state = _attend_to(state, query, source, scales, first, tile, STEP, TAIL == 0, KEY_DIM, HEAD_DIM)
    _, exponent, total, mixed = state
    mixed *= (1.0 / total)[:, None]

    start = start_of_head(0, strides, tile, HEAD_DIM)
    if attended is not None:
        store_tile(attended + start, strides, position, inside, width, mixed, HEAD_DIM)
        # The backward pass cannot find a huge row's shares again. It takes them as zero, where they might overflow.
        log_sum = tl.where(tl.abs(exponent) >= HUGE, float("inf"), exponent) + tl.log2(total)
        tl.store(log_sums + tile.first_row + position, log_sum, inside)

    channel, real = channels_of(tile.head, HEAD_DIM)
    if stencil is None:
        positional = load_tile(convolved + start, strides, position, inside, width, HEAD_DIM).to(tl.float32)
    else:
        positional = _convolve_tile(values, qkv_strides, stencil, tile, areas * span, width, TAPS, SIZE, HEAD_DIM)
        positional += per_channel(stencil_bias, channel, real, 0.0)[None, :]
        if convolved is not None:
            store_tile(convolved + start, strides, position, inside, width, positional, HEAD_DIM)
    if mean is not None:
        gain = per_channel(weight, channel, real, 1.0) * tl.rsqrt(per_channel(variance, channel, real, 1.0) + eps)
        positional -= per_channel(mean, channel, real, 0.0)[None, :]
        positional = positional * gain[None, :] + per_channel(bias, channel, real, 0.0)[None, :]
    store_tile(output + start, strides, position, inside, width, mixed + positional, HEAD_DIM)


def forward(
    qkv: Tensor,
    stencil: Tensor,
    stencil_bias: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    batch_mean: Tensor | None,
    batch_variance: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches_tracked: Tensor | None,
    output: Tensor,
    convolved: Tensor | None,
    attended: Tensor | None,
    log_sums: Tensor | None,
    momentum: float | None,
    scale: float,
    eps: float,
    heads: int,
    key_dim: int,
    areas: int,
) -> None:
    """Fill in `output`, and whichever of the next three are given: the backward pass needs them.

    If `batch_mean` and `batch_variance` are given, they are filled in and normalise, and the running tensors move.
    Otherwise the running tensors normalise, if there are any. `output`, `convolved` and `attended` have equal strides.
    """
    batch, channels, height, width = output.shape
    plan, taps = Plan(qkv, heads, key_dim, areas, stencil.shape[2]), tap_strides(stencil)
    in_attention = batch_mean is None and plan.convolves_in_attention()
    scales = (scale * LOG2_E.value, 2.0 ** math.ceil(math.log2(scale * LOG2_E.value)))
    with on_device_of(qkv):
        if not in_attention:
            programs, groups, config = plan.stencil("stencil")
            convolved = torch.empty_like(output) if convolved is None else convolved
            moments = None if batch_mean is None else batch_mean.new_empty(groups, 3, channels)
            attention_stencil[(programs,)](
                qkv, qkv.stride(), stencil, stencil_bias, convolved, convolved.stride(), moments, batches_tracked,
                batch, heads, height, width, TAPS=taps, **config,
            )  # fmt: skip
        if batch_mean is not None:
            attention_statistics[(cdiv(channels, MERGE["CHANNELS"]),)](
                moments, batch_mean, batch_variance, running_mean, running_var, batches_tracked, momentum,
                groups, channels, **MERGE,
            )  # fmt: skip
        statistics = (running_mean, running_var) if batch_mean is None else (batch_mean, batch_variance)
        programs, _, config = plan.attention("forward")
        config = config | ({"TAPS": taps, "SIZE": stencil.shape[2]} if in_attention else {"TAPS": None, "SIZE": None})
        attention_forward[(programs,)](
            qkv, position_strides(qkv), *((stencil, stencil_bias) if in_attention else (None, None)),
            weight, bias, *statistics, output, convolved, attended, position_strides(output), log_sums,
            scales, eps, heads, areas, plan.problem.span, width, **config,
        )  # fmt: skip
