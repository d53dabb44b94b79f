"""Attention's backward pass. With P the softmax, g the output's gradient and c the convolved values:

dS = P · (g vᵀ − Σ_channels g·attended)         dq = scale · dS k         dk = scale · dSᵀ q
dc = gain·g + slope·c + offset                  BatchNorm's gradient; slope and offset come from batch statistics
dv = Pᵀ g + depthwise3x3ᵀ(dc)                   dstencil[tap] = Σ_positions v · dc shifted by that tap
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.exponentials import LOG2_E
from yolo11_kernels.launch import cdiv, on_device_of
from yolo11_kernels.positions import position_strides
from yolo11_kernels.psa_attention.config import MERGE, configs_for, tile_count
from yolo11_kernels.psa_attention.tiles import (
    channels_of,
    load_tile,
    locate_tile,
    neighbour,
    padded,
    per_channel,
    product,
    split_head,
    start_of_head,
    store_tile,
    tap_strides,
    tap_weights,
)


@triton.jit
def _softmax_again(scores: tl.tensor, log2_scale: tl.tensor, log_sum: tl.tensor) -> tl.tensor:
    # The cap keeps keys past the end finite, so they need no mask. It also absorbs the rounding of huge scores.
    return tl.exp2(tl.minimum(scores * log2_scale - log_sum, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit(do_not_specialize=["heads", "width"])
def attention_query_gradient(
    qkv: tl.tensor,
    qkv_strides: tl.tuple,
    grad_output: tl.tensor,
    grad_output_strides: tl.tuple,
    convolved: tl.tensor,
    attended: tl.tensor,
    strides: tl.tuple,  # Of the last two.
    log_sums: tl.tensor,
    mean: tl.tensor,
    grad_qkv: tl.tensor,
    grad_qkv_strides: tl.tuple,
    baselines: tl.tensor,  # (B, heads, N): Σ_channels g·attended.
    norm_sums: tl.tensor,  # (tiles, C, 2): each tile's Σ g and Σ g·(c − mean).
    scale: tl.tensor,
    heads: tl.tensor,
    positions: tl.tensor,
    width: tl.tensor,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    image, head, position, tile_index = locate_tile(heads, positions, TILE)
    inside = position < positions
    queries, keys, values = split_head(qkv, qkv_strides, image, head, KEY_DIM, HEAD_DIM)
    grad_output = start_of_head(grad_output, grad_output_strides, image, head, HEAD_DIM)
    start = start_of_head(0, strides, image, head, HEAD_DIM)
    row = (image * heads + head) * positions + position
    channel, real = channels_of(head, HEAD_DIM)

    query = load_tile(queries, qkv_strides, position, inside, width, KEY_DIM)
    grad = load_tile(grad_output, grad_output_strides, position, inside, width, HEAD_DIM)
    mixed = load_tile(attended + start, strides, position, inside, width, HEAD_DIM)
    log_sum = tl.load(log_sums + row, inside, other=0.0)
    if mean is None:
        centred = 0.0
    else:
        centred = load_tile(convolved + start, strides, position, inside, width, HEAD_DIM).to(tl.float32)
        centred -= per_channel(mean, channel, real, 0.0)[None, :]
    sums = tl.join(tl.sum(grad.to(tl.float32), 0), tl.sum(grad.to(tl.float32) * centred, 0))
    tl.store(norm_sums + (tile_index * heads * HEAD_DIM + channel)[:, None] * 2 + tl.arange(0, 2), sums, real[:, None])
    baseline = tl.sum(grad.to(tl.float32) * mixed.to(tl.float32), 1)
    tl.store(baselines + row, baseline, inside)

    grad_query = tl.zeros((TILE, padded(KEY_DIM)), tl.float32)
    for first in range(0, positions, STEP):
        key_position = first + tl.arange(0, STEP)
        present = key_position < positions
        key = load_tile(keys, qkv_strides, key_position, present, width, KEY_DIM)
        value = load_tile(values, qkv_strides, key_position, present, width, HEAD_DIM)
        shares = _softmax_again(product(query, tl.trans(key)), scale * LOG2_E, log_sum[:, None])
        grad_scores = shares * (product(grad, tl.trans(value)) - baseline[:, None])
        grad_query = product(grad_scores, key, grad_query)
    grad_queries, _, _ = split_head(grad_qkv, grad_qkv_strides, image, head, KEY_DIM, HEAD_DIM)
    store_tile(grad_queries, grad_qkv_strides, position, inside, width, grad_query * scale, KEY_DIM)


@triton.jit
def _sum_over_tiles(
    columns: tl.tensor, real: tl.tensor, tiles: tl.tensor, row_length: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """Sum the `columns` of a matrix that has one row per tile."""
    totals = tl.zeros((LANES, columns.shape[0]), tl.float32)
    for first in range(0, tiles, LANES):
        tile_index = (first + tl.arange(0, LANES))[:, None]
        present = (tile_index < tiles) & real[None, :]
        totals += tl.load(columns[None, :] + tile_index.to(tl.int64) * row_length, present, other=0.0)
    return tl.sum(totals, 0)


@triton.jit(do_not_specialize=["tiles"])
def attention_norm_gradient(
    norm_sums: tl.tensor,
    weight: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_stencil_bias: tl.tensor,
    coefficients: tl.tensor,  # (3, C): gain, slope and offset.
    eps: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    channels: tl.tensor,
    BATCH_STATISTICS: tl.constexpr,
    LANES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    real = channel < channels
    inverse_deviation = tl.rsqrt(per_channel(variance, channel, real, 1.0) + eps)
    gain = per_channel(weight, channel, real, 1.0) * inverse_deviation
    centre = per_channel(mean, channel, real, 0.0)
    column = tl.program_id(0) * 2 * CHANNELS + tl.arange(0, 2 * CHANNELS)
    sums = _sum_over_tiles(norm_sums + column, column < 2 * channels, tiles, 2 * channels, LANES)
    grad_sum, centred_sum = tl.split(tl.reshape(sums, (CHANNELS, 2)))
    normalised_sum = centred_sum * inverse_deviation
    if grad_weight is not None:
        tl.store(grad_weight + channel, normalised_sum, real)
    if grad_bias is not None:
        tl.store(grad_bias + channel, grad_sum, real)
    tl.store(coefficients + channel, gain, real)
    if BATCH_STATISTICS:
        slope = -gain * inverse_deviation * normalised_sum / count
        offset = -gain * grad_sum / count - slope * centre
        tl.store(coefficients + channels + channel, slope, real)
        tl.store(coefficients + 2 * channels + channel, offset, real)
    if grad_stencil_bias is not None:
        # The batch's mean takes any bias away again.
        tl.store(grad_stencil_bias + channel, 0.0 if BATCH_STATISTICS else gain * grad_sum, real)


@triton.jit(do_not_specialize=["heads", "width"])
def attention_key_value_gradient(
    qkv: tl.tensor,
    qkv_strides: tl.tuple,
    grad_output: tl.tensor,
    grad_output_strides: tl.tuple,
    convolved: tl.tensor,  # None without batch statistics.
    strides: tl.tuple,
    log_sums: tl.tensor,
    baselines: tl.tensor,
    coefficients: tl.tensor,
    stencil: tl.tensor,
    grad_qkv: tl.tensor,
    grad_qkv_strides: tl.tuple,
    stencil_sums: tl.tensor,  # (tiles, 9, C), or None if the stencil is frozen.
    scale: tl.tensor,
    heads: tl.tensor,
    positions: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    image, head, position, tile_index = locate_tile(heads, positions, TILE)
    inside = position < positions
    queries, keys, values = split_head(qkv, qkv_strides, image, head, KEY_DIM, HEAD_DIM)
    grad_output = start_of_head(grad_output, grad_output_strides, image, head, HEAD_DIM)
    key = load_tile(keys, qkv_strides, position, inside, width, KEY_DIM)
    value = load_tile(values, qkv_strides, position, inside, width, HEAD_DIM)

    # The positional branch comes first, while the registers are free.
    channel, real = channels_of(head, HEAD_DIM)
    channels = heads * HEAD_DIM
    gain = per_channel(coefficients, channel, real, 0.0)[None, :]
    if convolved is not None:
        convolved = start_of_head(convolved, strides, image, head, HEAD_DIM)
        slope = per_channel(coefficients + channels, channel, real, 0.0)[None, :]
        offset = per_channel(coefficients + 2 * channels, channel, real, 0.0)[None, :]
    grad_value = tl.zeros((TILE, padded(HEAD_DIM)), tl.float32)
    for tap in range(9):
        reader, reads = neighbour(position, 1 - tap // 3, 1 - tap % 3, positions, width)
        grad_tap = gain * load_tile(grad_output, grad_output_strides, reader, reads, width, HEAD_DIM).to(tl.float32)
        if convolved is not None:
            from_statistics = slope * load_tile(convolved, strides, reader, reads, width, HEAD_DIM).to(tl.float32)
            grad_tap = tl.where(reads[:, None], grad_tap + (from_statistics + offset), 0.0)
        grad_value += tap_weights(stencil, head, tap, TAPS, HEAD_DIM) * grad_tap
        if stencil_sums is not None:
            tap_sum = tl.sum(grad_tap * value.to(tl.float32), 0)
            tl.store(stencil_sums + (tile_index * 9 + tap) * channels + channel, tap_sum, real)

    # Scores are transposed here: (key, query). A query past the end has a gradient of zero, so it adds nothing.
    first_row = (image * heads + head) * positions
    grad_key = tl.zeros((TILE, padded(KEY_DIM)), tl.float32)
    for first in range(0, positions, STEP):
        query_position = first + tl.arange(0, STEP)
        present = query_position < positions
        query = load_tile(queries, qkv_strides, query_position, present, width, KEY_DIM)
        grad = load_tile(grad_output, grad_output_strides, query_position, present, width, HEAD_DIM)
        log_sum = tl.load(log_sums + first_row + query_position, present, other=0.0)
        baseline = tl.load(baselines + first_row + query_position, present, other=0.0)
        shares = _softmax_again(product(key, tl.trans(query)), scale * LOG2_E, log_sum[None, :])
        grad_value = product(shares, grad, grad_value)
        grad_scores = shares * (product(value, tl.trans(grad)) - baseline[None, :])
        grad_key = product(grad_scores, query, grad_key)
    _, grad_keys, grad_values = split_head(grad_qkv, grad_qkv_strides, image, head, KEY_DIM, HEAD_DIM)
    store_tile(grad_keys, grad_qkv_strides, position, inside, width, grad_key * scale, KEY_DIM)
    store_tile(grad_values, grad_qkv_strides, position, inside, width, grad_value, HEAD_DIM)


@triton.jit(do_not_specialize=["tiles"])
def attention_stencil_gradient(
    stencil_sums: tl.tensor,
    grad_stencil: tl.tensor,
    tiles: tl.tensor,
    channels: tl.tensor,
    TAPS: tl.constexpr,
    LANES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    real = column < 9 * channels
    total = _sum_over_tiles(stencil_sums + column, real, tiles, 9 * channels, LANES)
    tap = column // channels
    tl.store(grad_stencil + column % channels * TAPS[0] + tap // 3 * TAPS[1] + tap % 3 * TAPS[2], total, real)


def backward(
    grad_output: Tensor,
    qkv: Tensor,
    stencil: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    convolved: Tensor | None,
    attended: Tensor,
    log_sums: Tensor,
    grad_qkv: Tensor,
    grad_stencil: Tensor | None,
    grad_stencil_bias: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    scale: float,
    eps: float,
    heads: int,
    key_dim: int,
    uses_batch_statistics: bool,
) -> None:
    """Fill in `grad_qkv`, and whichever of the next four are given."""
    batch, channels, height, width = attended.shape
    _, _, by_query, by_key = configs_for(qkv, heads, key_dim)
    query_tiles, key_tiles = tile_count(qkv, by_query), tile_count(qkv, by_key)
    baselines = torch.empty_like(log_sums)
    norm_sums = log_sums.new_empty(query_tiles, channels, 2)
    coefficients = log_sums.new_empty(3, channels)
    stencil_sums = None if grad_stencil is None else log_sums.new_empty(key_tiles, 9, channels)
    sources = (qkv, position_strides(qkv), grad_output, position_strides(grad_output))
    target = (grad_qkv, position_strides(grad_qkv))
    strides, sizes = position_strides(attended), (heads, height * width, width)
    with on_device_of(qkv):
        attention_query_gradient[(query_tiles * heads,)](
            *sources, convolved, attended, strides, log_sums, mean,
            *target, baselines, norm_sums, scale, *sizes, **by_query,
        )  # fmt: skip
        attention_norm_gradient[(cdiv(channels, MERGE["CHANNELS"]),)](
            norm_sums, weight, mean, variance, grad_weight, grad_bias, grad_stencil_bias, coefficients,
            eps, float(batch * height * width), query_tiles, channels, BATCH_STATISTICS=uses_batch_statistics, **MERGE,
        )  # fmt: skip
        attention_key_value_gradient[(key_tiles * heads,)](
            *sources, convolved if uses_batch_statistics else None, strides, log_sums, baselines, coefficients,
            stencil, *target, stencil_sums, scale, *sizes, TAPS=tap_strides(stencil), **by_key,
        )  # fmt: skip
        if grad_stencil is not None:
            attention_stencil_gradient[(cdiv(9 * channels, MERGE["CHANNELS"]),)](
                stencil_sums, grad_stencil, key_tiles, channels, TAPS=tap_strides(grad_stencil), **MERGE
            )
