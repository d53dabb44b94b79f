"""Attention's forward pass."""

import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.exponentials import LOG2_E
from yolo11_kernels.launch import cdiv, on_device_of
from yolo11_kernels.moments import count_batch, merge_moments, move_running_statistics
from yolo11_kernels.positions import position_strides
from yolo11_kernels.psa_attention.config import MERGE, configs_for, tile_count
from yolo11_kernels.psa_attention.tiles import (
    channels_of,
    convolve,
    load_tile,
    locate_tile,
    padded,
    per_channel,
    product,
    split_head,
    start_of_head,
    store_tile,
    tap_strides,
)


@triton.jit(do_not_specialize=["heads", "width"])
def attention_stencil(
    qkv: tl.tensor,
    qkv_strides: tl.tuple,
    stencil: tl.tensor,
    stencil_bias: tl.tensor,
    convolved: tl.tensor,
    strides: tl.tuple,
    moments: tl.tensor,  # (tiles, 2, C): each tile's mean and m2.
    batches_tracked: tl.tensor,
    heads: tl.tensor,
    positions: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    image, head, position, tile_index = locate_tile(heads, positions, TILE)
    inside = position < positions
    _, _, values = split_head(qkv, qkv_strides, image, head, KEY_DIM, HEAD_DIM)
    tile = convolve(values, qkv_strides, stencil, stencil_bias, head, position, positions, width, TAPS, HEAD_DIM)
    tile = tile.to(convolved.dtype.element_ty)
    target = start_of_head(convolved, strides, image, head, HEAD_DIM)
    store_tile(target, strides, position, inside, width, tile, HEAD_DIM)

    # The statistics are those of the rounded values, which are the ones that get normalised.
    tile = tl.where(inside[:, None], tile.to(tl.float32), 0.0)
    mean = tl.sum(tile, 0) / _tile_size(tl.program_id(0), positions, TILE)
    distances = tl.where(inside[:, None], tile - mean[None, :], 0.0)
    channel, real = channels_of(head, HEAD_DIM)
    channels = heads * HEAD_DIM
    moments += tile_index * 2 * channels + channel
    tl.store(moments, mean, real)
    tl.store(moments + channels, tl.sum(distances * distances, 0), real)
    count_batch(batches_tracked)


@triton.jit
def _tile_size(tile_index: tl.tensor, positions: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.minimum(positions - tile_index % tl.cdiv(positions, TILE) * TILE, TILE).to(tl.float32)


@triton.jit(do_not_specialize=["tiles", "positions"])
def attention_statistics(
    moments: tl.tensor,
    batch_mean: tl.tensor,
    batch_variance: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches_tracked: tl.tensor,
    momentum: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    real = channel < channels
    # Each lane merges every LANES-th tile on its own, so that the loop needs no exchange between threads.
    counts = tl.zeros((LANES, 1), tl.float32)
    means, m2s = tl.zeros((LANES, CHANNELS), tl.float32), tl.zeros((LANES, CHANNELS), tl.float32)
    for first in range(0, tiles, LANES):
        tile_index = (first + tl.arange(0, LANES))[:, None]
        present = (tile_index < tiles) & real[None, :]
        pointers = moments + tile_index.to(tl.int64) * 2 * channels + channel[None, :]
        added = tl.where(tile_index < tiles, _tile_size(tile_index, positions, TILE), 0.0)
        distances = tl.load(pointers, present, other=0.0) - means
        share = added / tl.maximum(counts + added, 1.0)
        means += share * distances
        m2s += tl.load(pointers + channels, present, other=0.0) + counts * share * distances * distances
        counts += added
    count, mean, m2 = merge_moments(tl.broadcast_to(counts, means.shape), means, m2s)
    tl.store(batch_mean + channel, mean, real)
    tl.store(batch_variance + channel, m2 / count, real)
    if running_mean is not None:
        move_running_statistics(running_mean, running_var, batches_tracked, momentum, channel, real, count, mean, m2)


@triton.jit(do_not_specialize=["heads", "width"])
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
    scale: tl.tensor,
    eps: tl.tensor,
    heads: tl.tensor,
    positions: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    image, head, position, _ = locate_tile(heads, positions, TILE)
    inside = position < positions
    queries, keys, values = split_head(qkv, qkv_strides, image, head, KEY_DIM, HEAD_DIM)
    query = load_tile(queries, qkv_strides, position, inside, width, KEY_DIM)

    log2_scale = scale * LOG2_E
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    mixed = tl.zeros((TILE, padded(HEAD_DIM)), tl.float32)
    for first in range(0, positions, STEP):
        key_position = first + tl.arange(0, STEP)
        present = key_position < positions
        key = load_tile(keys, qkv_strides, key_position, present, width, KEY_DIM)
        value = load_tile(values, qkv_strides, key_position, present, width, HEAD_DIM)
        scores = product(query, tl.trans(key))
        if first + STEP > positions:
            scores = tl.where(present[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        # Subtracting before scaling keeps the exponent at or below zero, however large the scores.
        shares = tl.exp2((scores - new_peak[:, None]) * log2_scale)
        decay = tl.exp2((peak - new_peak) * log2_scale)
        total = total * decay + tl.sum(shares, 1)
        mixed = product(shares, value, mixed * decay[:, None])
        peak = new_peak
    mixed *= (1.0 / total)[:, None]

    start = start_of_head(0, strides, image, head, HEAD_DIM)
    if attended is not None:
        store_tile(attended + start, strides, position, inside, width, mixed, HEAD_DIM)
        tl.store(log_sums + (image * heads + head) * positions + position, peak * log2_scale + tl.log2(total), inside)

    if stencil is None:
        positional = load_tile(convolved + start, strides, position, inside, width, HEAD_DIM).to(tl.float32)
    else:
        positional = convolve(
            values, qkv_strides, stencil, stencil_bias, head, position, positions, width, TAPS, HEAD_DIM
        )
        if convolved is not None:
            store_tile(convolved + start, strides, position, inside, width, positional, HEAD_DIM)
    if mean is not None:
        channel, real = channels_of(head, HEAD_DIM)
        gain = per_channel(weight, channel, real, 1.0) * tl.rsqrt(per_channel(variance, channel, real, 1.0) + eps)
        positional -= per_channel(mean, channel, real, 0.0)[None, :]
        positional = positional * gain[None, :] + per_channel(bias, channel, real, 0.0)[None, :]
    store_tile(output + start, strides, position, inside, width, mixed + positional, HEAD_DIM)


def batch_statistics(
    qkv: Tensor,
    stencil: Tensor,
    stencil_bias: Tensor | None,
    convolved: Tensor,
    mean: Tensor,
    variance: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches_tracked: Tensor | None,
    momentum: float | None,
    heads: int,
    key_dim: int,
) -> None:
    """Fill in `convolved` and its `mean` and `variance`, and move the running tensors that are given."""
    _, channels, height, width = convolved.shape
    config = configs_for(qkv, heads, key_dim).stencil
    tiles = tile_count(qkv, config)
    moments = mean.new_empty(tiles, 2, channels)
    with on_device_of(qkv):
        attention_stencil[(tiles * heads,)](
            qkv, position_strides(qkv), stencil, stencil_bias,
            convolved, position_strides(convolved), moments, batches_tracked,
            heads, height * width, width, TAPS=tap_strides(stencil), **config,
        )  # fmt: skip
        attention_statistics[(cdiv(channels, MERGE["CHANNELS"]),)](
            moments, mean, variance, running_mean, running_var, batches_tracked, momentum,
            tiles, height * width, channels, TILE=config["TILE"], **MERGE,
        )  # fmt: skip


def attend(
    qkv: Tensor,
    stencil: Tensor | None,
    stencil_bias: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    output: Tensor,
    convolved: Tensor | None,
    attended: Tensor | None,
    log_sums: Tensor | None,
    scale: float,
    eps: float,
    heads: int,
    key_dim: int,
) -> None:
    """Fill in `output`, and whichever of the next three are given: the backward pass needs them.

    Without a `stencil`, `convolved` is read instead. Without a `mean`, nothing is normalised. `output`, `convolved` and
    `attended` have the same strides.
    """
    height, width = qkv.shape[2:]
    config = configs_for(qkv, heads, key_dim).forward
    with on_device_of(qkv):
        attention_forward[(tile_count(qkv, config) * heads,)](
            qkv, position_strides(qkv), stencil, stencil_bias,
            weight, bias, mean, variance,
            output, convolved, attended, position_strides(output), log_sums,
            scale, eps, heads, height * width, width, TAPS=None if stencil is None else tap_strides(stencil), **config,
        )  # fmt: skip
