"""Attention's backward pass. With P the softmax, g the output's gradient and c the convolved values:

dS = P · (g vᵀ − Σ_channels g·attended)         dq = scale · dS k         dk = scale · dSᵀ q
dc = gain · (g + slope·c + offset)              BatchNorm's gradient; slope and offset come from batch statistics
dv = Pᵀ g + depthwiseᵀ(dc)                      dstencil[tap] = Σ_positions v · dc shifted by that tap
"""

import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.exponentials import LOG2_E
from yolo11_kernels.launch import cdiv, on_device_of
from yolo11_kernels.positions import position_strides
from yolo11_kernels.psa_attention.config import MERGE, Plan
from yolo11_kernels.psa_attention.stencil import attention_stencil_gradient, tap_strides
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

# A program that merges the stencil's gradient takes 128 bytes from each of 64 rows at a time.
MERGED_WEIGHTS, MERGED_ROWS = tl.constexpr(32), tl.constexpr(64)


@triton.jit
def _pairs_at(pairs: tl.tensor, index: tl.tensor) -> tl.tensor:
    return pairs + index[:, None] * 2 + tl.arange(0, 2)[None, :]


@triton.jit
def _add_keys(
    grad_query: tl.tensor,
    own: tl.tuple,
    source: tl.tuple,
    log2_scale: tl.tensor,
    first: tl.tensor,
    tile: Tile,
    COUNT: tl.constexpr,
    MASKED: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    query, grad, log_sum, baseline = own
    keys, values, strides, width = source
    position, present = step_from(first, tile, COUNT, MASKED)
    key = load_tile(keys, strides, position, present, width, KEY_DIM)
    value = load_tile(values, strides, position, present, width, HEAD_DIM)
    exponents = product(query, tl.trans(key)) * log2_scale - log_sum[:, None]
    if MASKED:
        exponents = tl.where(present[None, :], exponents, float("-inf"))
    grad_scores = tl.exp2(exponents) * (product(grad, tl.trans(value)) - baseline[:, None])
    return product(grad_scores, key, grad_query)


@triton.jit(do_not_specialize=["heads", "areas", "width"])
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
    row_terms: tl.tensor,  # (B, heads, N, 2): the log sum, and Σ_channels g·attended.
    norm_sums: tl.tensor,  # (tiles, C, 2): each tile's Σ g and Σ g·(c − mean).
    scale: tl.tensor,
    heads: tl.tensor,
    areas: tl.tensor,
    span: tl.tensor,
    width: tl.tensor,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    tile = locate_tile(tl.program_id(0), heads, areas, span, TILE, STEP, TAIL)
    position, inside = tile.position, tile.inside
    queries, keys, values = split_head(qkv, qkv_strides, tile, KEY_DIM, HEAD_DIM)
    grad_output = start_of_head(grad_output, grad_output_strides, tile, HEAD_DIM)
    start = start_of_head(0, strides, tile, HEAD_DIM)
    channel, real = channels_of(tile.head, HEAD_DIM)

    query = load_tile(queries, qkv_strides, position, inside, width, KEY_DIM)
    grad = load_tile(grad_output, grad_output_strides, position, inside, width, HEAD_DIM)
    mixed = load_tile(attended + start, strides, position, inside, width, HEAD_DIM)
    log_sum = tl.load(log_sums + tile.first_row + position, inside, other=0.0)
    if mean is None:
        centred = 0.0
    else:
        centred = load_tile(convolved + start, strides, position, inside, width, HEAD_DIM).to(tl.float32)
        centred -= per_channel(mean, channel, real, 0.0)[None, :]
    sums = tl.join(tl.sum(grad.to(tl.float32), 0), tl.sum(grad.to(tl.float32) * centred, 0))
    tl.store(_pairs_at(norm_sums, tile.number * heads * HEAD_DIM + channel), sums, real[:, None])
    baseline = tl.sum(grad.to(tl.float32) * mixed.to(tl.float32), 1)
    tl.store(_pairs_at(row_terms, tile.first_row + position), tl.join(log_sum, baseline), inside[:, None])

    own, source = (query, grad, log_sum, baseline), (keys, values, qkv_strides, width)
    grad_query = tl.zeros((TILE, padded(KEY_DIM)), tl.float32)
    if TAIL:
        grad_query = _add_keys(grad_query, own, source, scale * LOG2_E, tile.tail, tile, TAIL, True, KEY_DIM, HEAD_DIM)
    for first in range(tile.start, tile.tail, STEP):
        grad_query = _add_keys(grad_query, own, source, scale * LOG2_E, first, tile, STEP, TAIL == 0, KEY_DIM, HEAD_DIM)
    grad_queries, _, _ = split_head(grad_qkv, grad_qkv_strides, tile, KEY_DIM, HEAD_DIM)
    store_tile(grad_queries, grad_qkv_strides, position, inside, width, grad_query * scale, KEY_DIM)


@triton.jit
def _sum_rows(
    columns: tl.tensor, real: tl.tensor, rows: tl.tensor, row_length: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """Sum the `columns` of a matrix of partial sums."""
    totals = tl.zeros((LANES, columns.shape[0]), tl.float32)
    for first in range(0, rows, LANES):
        row = (first + tl.arange(0, LANES))[:, None]
        totals += tl.load(columns[None, :] + row.to(tl.int64) * row_length, (row < rows) & real[None, :], other=0.0)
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
    sums = _sum_rows(norm_sums + column, column < 2 * channels, tiles, 2 * channels, LANES)
    grad_sum, centred_sum = tl.split(tl.reshape(sums, (CHANNELS, 2)))
    normalised_sum = centred_sum * inverse_deviation
    if grad_weight is not None:
        tl.store(grad_weight + channel, normalised_sum, real)
    if grad_bias is not None:
        tl.store(grad_bias + channel, grad_sum, real)
    tl.store(coefficients + channel, gain, real)
    if BATCH_STATISTICS:
        slope = -inverse_deviation * normalised_sum / count
        tl.store(coefficients + channels + channel, slope, real)
        tl.store(coefficients + 2 * channels + channel, -grad_sum / count - slope * centre, real)
    if grad_stencil_bias is not None:
        # The batch's mean takes any bias away again.
        tl.store(grad_stencil_bias + channel, 0.0 if BATCH_STATISTICS else gain * grad_sum, real)


@triton.jit
def _merge_stencil_gradient(
    stencil_sums: tl.tensor,
    grad_stencil: tl.tensor,
    groups: tl.tensor,
    channels: tl.tensor,
    TAPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    weight, weights = tl.program_id(0) * MERGED_WEIGHTS + tl.arange(0, MERGED_WEIGHTS), channels * SIZE * SIZE
    total = _sum_rows(stencil_sums + weight, weight < weights, groups, weights, MERGED_ROWS)
    column, channel, row = weight // SIZE // channels, weight // SIZE % channels, weight % SIZE
    tl.store(grad_stencil + channel * TAPS[0] + row * TAPS[1] + column * TAPS[2], total, weight < weights)


@triton.jit
def _add_queries(
    grads: tl.tuple,
    own: tl.tuple,
    source: tl.tuple,
    log2_scale: tl.tensor,
    first: tl.tensor,
    tile: Tile,
    COUNT: tl.constexpr,
    MASKED: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    """Scores are transposed here: (key, query). A query past the end has a gradient of zero, so it adds nothing."""
    grad_key, grad_value = grads
    key, value = own
    queries, strides, grad_output, grad_output_strides, row_terms, width = source
    position, present = step_from(first, tile, COUNT, MASKED)
    query = load_tile(queries, strides, position, present, width, KEY_DIM)
    grad = load_tile(grad_output, grad_output_strides, position, present, width, HEAD_DIM)
    # As two vectors, Triton 3.6 would copy these to shared memory once for every thread that uses them.
    log_sum, baseline = tl.split(tl.load(_pairs_at(row_terms, position), present[:, None], other=0.0))
    shares = tl.exp2(product(key, tl.trans(query)) * log2_scale - log_sum[None, :])
    grad_value = product(shares, grad, grad_value)
    grad_scores = shares * (product(value, tl.trans(grad)) - baseline[None, :])
    return product(grad_scores, query, grad_key), grad_value


@triton.jit(do_not_specialize=["mergers", "groups", "heads", "areas", "width"])
def attention_key_value_gradient(
    qkv: tl.tensor,
    qkv_strides: tl.tuple,
    grad_output: tl.tensor,
    grad_output_strides: tl.tuple,
    row_terms: tl.tensor,
    grad_qkv: tl.tensor,  # Holds the convolution's part of dv already.
    grad_qkv_strides: tl.tuple,
    stencil_sums: tl.tensor,  # None if the stencil is frozen.
    grad_stencil: tl.tensor,
    mergers: tl.tensor,
    groups: tl.tensor,
    scale: tl.tensor,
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
    """The first `mergers` programs sum the stencil's gradient instead, which takes no time beside the others."""
    if tl.program_id(0) < mergers:
        if stencil_sums is not None:
            _merge_stencil_gradient(stencil_sums, grad_stencil, groups, heads * HEAD_DIM, TAPS, SIZE)
    else:
        tile = locate_tile(tl.program_id(0) - mergers, heads, areas, span, TILE, STEP, TAIL)
        position, inside = tile.position, tile.inside
        queries, keys, values = split_head(qkv, qkv_strides, tile, KEY_DIM, HEAD_DIM)
        _, grad_keys, grad_values = split_head(grad_qkv, grad_qkv_strides, tile, KEY_DIM, HEAD_DIM)
        own = (
            load_tile(keys, qkv_strides, position, inside, width, KEY_DIM),
            load_tile(values, qkv_strides, position, inside, width, HEAD_DIM),
        )
        grads = (
            tl.zeros((TILE, padded(KEY_DIM)), tl.float32),
            load_tile(grad_values, grad_qkv_strides, position, inside, width, HEAD_DIM).to(tl.float32),
        )
        grad_head = start_of_head(grad_output, grad_output_strides, tile, HEAD_DIM)
        source = (queries, qkv_strides, grad_head, grad_output_strides, row_terms + 2 * tile.first_row, width)
        if TAIL:
            grads = _add_queries(grads, own, source, scale * LOG2_E, tile.tail, tile, TAIL, True, KEY_DIM, HEAD_DIM)
        for first in range(tile.start, tile.tail, STEP):
            grads = _add_queries(grads, own, source, scale * LOG2_E, first, tile, STEP, TAIL == 0, KEY_DIM, HEAD_DIM)
        store_tile(grad_keys, grad_qkv_strides, position, inside, width, grads[0] * scale, KEY_DIM)
        store_tile(grad_values, grad_qkv_strides, position, inside, width, grads[1], HEAD_DIM)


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
    areas: int,
    uses_batch_statistics: bool,
) -> None:
    """Fill in `grad_qkv`, and whichever of the next four are given."""
    batch, channels, height, width = attended.shape
    plan = Plan(qkv, heads, key_dim, areas, stencil.shape[2])
    by_query, by_key = plan.attention("query_gradient"), plan.attention("key_value_gradient")
    by_strip = plan.stencil("stencil_gradient")
    row_terms = log_sums.new_empty(*log_sums.shape, 2)
    norm_sums = log_sums.new_empty(by_query.partial_rows, channels, 2)
    coefficients = log_sums.new_empty(3, channels)
    stencil_sums, mergers, merged_taps = None, 0, None
    if grad_stencil is not None:
        stencil_sums = log_sums.new_empty(by_strip.partial_rows, stencil.numel())
        mergers, merged_taps = cdiv(stencil.numel(), MERGED_WEIGHTS.value), tap_strides(grad_stencil)
    sources = (qkv, position_strides(qkv), grad_output, position_strides(grad_output))
    target = (grad_qkv, position_strides(grad_qkv))
    sizes = (heads, areas, plan.problem.span, width)
    with on_device_of(qkv):
        attention_query_gradient[(by_query.programs,)](
            *sources, convolved, attended, position_strides(attended), log_sums, mean,
            *target, row_terms, norm_sums, scale, *sizes, **by_query.config,
        )  # fmt: skip
        attention_norm_gradient[(cdiv(channels, MERGE["CHANNELS"]),)](
            norm_sums, weight, mean, variance, grad_weight, grad_bias, grad_stencil_bias, coefficients, eps,
            float(batch * height * width), by_query.partial_rows, channels,
            BATCH_STATISTICS=uses_batch_statistics, **MERGE,
        )  # fmt: skip
        attention_stencil_gradient[(by_strip.programs,)](
            qkv, qkv.stride(), grad_output, grad_output.stride(),
            convolved if uses_batch_statistics else None, attended.stride(), coefficients, stencil,
            grad_qkv, grad_qkv.stride(), stencil_sums, batch, heads, height, width,
            TAPS=tap_strides(stencil), **by_strip.config,
        )  # fmt: skip
        attention_key_value_gradient[(mergers + by_key.programs,)](
            *sources, row_terms, *target, stencil_sums, grad_stencil, mergers, by_strip.partial_rows,
            scale, *sizes, TAPS=merged_taps, SIZE=stencil.shape[2], **by_key.config,
        )  # fmt: skip
