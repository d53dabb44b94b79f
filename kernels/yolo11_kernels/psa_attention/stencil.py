"""The depthwise convolution of the values, and its two gradients.

A strip is a column of ROWS positions. Strips are numbered across the whole batch, so any width fills a program, and a
thread keeps one strip of a few channels in registers, as a tuple of ROWS blocks. For each column of the stencil it
loads a window of ROWS + SIZE − 1 values, which serves ROWS · SIZE taps. So a 7×7 stencil on strips of 10 loads 11
values for each output in place of 49.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from yolo11_kernels.moments import count_batch
from yolo11_kernels.psa_attention.tiles import per_channel


class Place(NamedTuple):
    """A program's strips, as (STRIPS, 1) blocks, and its channels."""

    image: tl.tensor
    top: tl.tensor
    column: tl.tensor
    height: tl.tensor  # Zero for a strip past the end of the batch.
    width: tl.tensor
    channel: tl.tensor  # Of the output.
    value_channel: tl.tensor  # The same channels in `qkv`.
    real: tl.tensor  # Which of them are not padding.
    group: tl.tensor  # The program's index among those that share these channels.


@triton.jit
def _locate_strips(
    batch: tl.tensor,
    heads: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STRIPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> Place:
    BLOCKS: tl.constexpr = (HEAD_DIM + CHANNELS - 1) // CHANNELS
    program, bands = tl.program_id(0), tl.cdiv(height, ROWS)
    within = program % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)
    head, group = program // BLOCKS % heads, program // BLOCKS // heads
    strip = (group * STRIPS + tl.arange(0, STRIPS))[:, None]
    image = strip // width // bands
    real = tl.full((CHANNELS,), True, tl.int1) if HEAD_DIM % CHANNELS == 0 else within < HEAD_DIM
    return Place(
        image.to(tl.int64),
        strip // width % bands * ROWS,
        strip % width,
        tl.where(image < batch, height, 0),
        width,
        head * HEAD_DIM + within,
        head * (2 * KEY_DIM + HEAD_DIM) + 2 * KEY_DIM + within,
        real,
        group.to(tl.int64),
    )


@triton.jit
def _tops(image: tl.tensor, strides: tl.tuple, place: Place, channel: tl.tensor) -> tl.tensor:
    """Pointers to the first position of each strip."""
    within = place.top * strides[2] + place.column * strides[3] + channel[None, :] * strides[1]
    return image + place.image * strides[0] + within


@triton.jit
def _exist(place: Place, right: tl.tensor, UP: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """Masks of COUNT positions, from UP rows above each strip and `right` columns beside it."""
    column = place.column + right
    height = tl.where((column >= 0) & (column < place.width), place.height, 0).to(tl.uint32)
    masks: tl.tuple = ()
    for row in tl.static_range(-UP, COUNT - UP):
        # As an unsigned number, a row above the image is far below it.
        masks += (((place.top + row).to(tl.uint32) < height) & place.real[None, :],)
    return masks


@triton.jit
def _load(tops: tl.tensor, strides: tl.tuple, right: tl.tensor, UP: tl.constexpr, masks: tl.tuple) -> tl.tuple:
    pointers = tops + (right * strides[3] - UP * strides[2])
    rows: tl.tuple = ()
    for row in tl.static_range(len(masks)):
        rows += (tl.load(pointers + row * strides[2], masks[row], other=0.0).to(tl.float32),)
    return rows


def tap_strides(stencil: torch.Tensor) -> tuple[int, int, int]:
    """Strides of channel, row and column. Both memory formats give the same, so kernels take them as constants."""
    channel, _, row, column = stencil.stride()
    return channel, row, column


@triton.jit
def _weights_of_column(
    stencil: tl.tensor, place: Place, column: tl.tensor, TAPS: tl.constexpr, SIZE: tl.constexpr, FLIPPED: tl.constexpr
) -> tl.tuple:
    """A block of weights for each row of the stencil, and zeros up to eight.

    The weights of neighbouring channels lie SIZE² apart, so a load of one tap would touch a cache line for each. They
    are loaded once for the whole program instead, and dealt out to its threads through shared memory.
    """
    tap = tl.arange(0, 8)[None, :]
    row = SIZE - 1 - tap if FLIPPED else tap
    pointers = stencil + place.channel[:, None].to(tl.int64) * TAPS[0] + row * TAPS[1] + column * TAPS[2]
    weights = tl.load(pointers, place.real[:, None] & (tap < SIZE), other=0.0).to(tl.float32)
    STRIPS: tl.constexpr = place.top.shape[0]
    CHANNELS: tl.constexpr = place.channel.shape[0]
    weights = tl.broadcast_to(tl.reshape(weights, (1, CHANNELS, 2, 2, 2)), (STRIPS, CHANNELS, 2, 2, 2))
    even, odd = tl.split(weights)
    rows_0_4, rows_2_6 = tl.split(even)
    rows_1_5, rows_3_7 = tl.split(odd)
    row_0, row_4 = tl.split(rows_0_4)
    row_1, row_5 = tl.split(rows_1_5)
    row_2, row_6 = tl.split(rows_2_6)
    row_3, row_7 = tl.split(rows_3_7)
    return row_0, row_1, row_2, row_3, row_4, row_5, row_6, row_7


@triton.jit
def _slide(totals: tl.tuple, weights: tl.tuple, window: tl.tuple) -> tl.tuple:
    """`totals[i] + Σ_j weights[j] · window[i + j]`, for as many j as the window allows."""
    updated: tl.tuple = ()
    for index in tl.static_range(len(totals)):
        total = totals[index]
        for offset in tl.static_range(len(window) - len(totals) + 1):
            total += weights[offset] * window[index + offset]
        updated += (total,)
    return updated


@triton.jit(do_not_specialize=["batch", "heads", "height", "width"])
def attention_stencil(
    qkv: tl.tensor,
    qkv_strides: tl.tuple,
    stencil: tl.tensor,
    stencil_bias: tl.tensor,
    convolved: tl.tensor,
    strides: tl.tuple,
    moments: tl.tensor,  # (groups, 3, C): each program's count, mean and m2. None without batch statistics.
    batches_tracked: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    STRIPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    RADIUS: tl.constexpr = SIZE // 2
    place = _locate_strips(batch, heads, height, width, KEY_DIM, HEAD_DIM, ROWS, STRIPS, CHANNELS)
    values = _tops(qkv, qkv_strides, place, place.value_channel)
    zeros = tl.zeros((STRIPS, CHANNELS), tl.float32)
    totals = (zeros,) * ROWS
    for column in range(SIZE):
        right = column - RADIUS
        window = _load(values, qkv_strides, right, RADIUS, _exist(place, right, RADIUS, ROWS + SIZE - 1))
        totals = _slide(totals, _weights_of_column(stencil, place, column, TAPS, SIZE, False), window)

    bias = per_channel(stencil_bias, place.channel, place.real, 0.0)[None, :]
    target, owned = _tops(convolved, strides, place, place.channel), _exist(place, 0, 0, ROWS)
    results: tl.tuple = ()
    total = zeros
    for row in tl.static_range(ROWS):
        result = (totals[row] + bias).to(convolved.dtype.element_ty)
        tl.store(target + row * strides[2], result, owned[row])
        # The statistics are those of the rounded values, which are the ones that get normalised.
        results += (result.to(tl.float32),)
        total += tl.where(owned[row], results[row], 0.0)
    if moments is not None:
        count = tl.sum(tl.maximum(tl.minimum(place.height - place.top, ROWS), 0)).to(tl.float32)
        mean, squares = tl.sum(total, 0) / count, zeros
        for row in tl.static_range(ROWS):
            distance = tl.where(owned[row], results[row] - mean[None, :], 0.0)
            squares += distance * distance
        channels = heads * HEAD_DIM
        moments += place.group * 3 * channels + place.channel
        tl.store(moments, count, place.real)
        tl.store(moments + channels, mean, place.real)
        tl.store(moments + 2 * channels, tl.sum(squares, 0), place.real)
        count_batch(batches_tracked)


@triton.jit
def _sum_over_strips(rows: tl.tuple) -> tl.tensor:
    """Up to eight (STRIPS, CHANNELS) blocks to one of (CHANNELS, 8).

    Splitting off neighbouring strips makes the compiler deal the terms out once, so that each thread adds up its own.
    `tl.sum` alone would exchange every term between threads four times.
    """
    STRIPS: tl.constexpr = rows[0].shape[0]
    CHANNELS: tl.constexpr = rows[0].shape[1]
    rows += (tl.zeros_like(rows[0]),) * (8 - len(rows))
    even = tl.join(tl.join(rows[0], rows[4]), tl.join(rows[2], rows[6]))
    odd = tl.join(tl.join(rows[1], rows[5]), tl.join(rows[3], rows[7]))
    terms = tl.permute(tl.reshape(tl.join(even, odd), (STRIPS, CHANNELS, 8)), (1, 2, 0))
    for halvings in tl.static_range(1, 5):
        if STRIPS >> halvings:
            first, second = tl.split(tl.reshape(terms, (CHANNELS, 8, STRIPS >> halvings, 2)))
            terms = first + second
    return tl.sum(terms, 2)


@triton.jit(do_not_specialize=["batch", "heads", "height", "width"])
def attention_stencil_gradient(
    qkv: tl.tensor,
    qkv_strides: tl.tuple,
    grad_output: tl.tensor,
    grad_output_strides: tl.tuple,
    convolved: tl.tensor,  # None without batch statistics.
    strides: tl.tuple,
    coefficients: tl.tensor,  # (3, C): gain, slope and offset.
    stencil: tl.tensor,
    grad_qkv: tl.tensor,
    grad_qkv_strides: tl.tuple,
    stencil_sums: tl.tensor,  # (groups, SIZE columns, C, SIZE rows), or None if the stencil is frozen.
    batch: tl.tensor,
    heads: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    STRIPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The strips are those of v. Their windows hold dc / gain, and meet the stencil flipped."""
    RADIUS: tl.constexpr = SIZE // 2
    place = _locate_strips(batch, heads, height, width, KEY_DIM, HEAD_DIM, ROWS, STRIPS, CHANNELS)
    channels, owned = heads * HEAD_DIM, _exist(place, 0, 0, ROWS)
    gain = per_channel(coefficients, place.channel, place.real, 0.0)
    grads = _tops(grad_output, grad_output_strides, place, place.channel)
    if convolved is not None:
        results = _tops(convolved, strides, place, place.channel)
        slope = per_channel(coefficients + channels, place.channel, place.real, 0.0)[None, :]
        offset = per_channel(coefficients + 2 * channels, place.channel, place.real, 0.0)[None, :]
    if stencil_sums is not None:
        values = _load(_tops(qkv, qkv_strides, place, place.value_channel), qkv_strides, 0, 0, owned)

    zeros = tl.zeros((STRIPS, CHANNELS), tl.float32)
    totals = (zeros,) * ROWS
    for column in range(SIZE):
        right = RADIUS - column
        masks = _exist(place, right, RADIUS, ROWS + SIZE - 1)
        window = _load(grads, grad_output_strides, right, RADIUS, masks)
        if convolved is not None:
            window = _through_statistics(window, _load(results, strides, right, RADIUS, masks), slope, offset, masks)
        totals = _slide(totals, _weights_of_column(stencil, place, column, TAPS, SIZE, True), window)
        if stencil_sums is not None:
            sums = _sum_over_strips(_slide((zeros,) * SIZE, values, window)) * gain[:, None]
            row = SIZE - 1 - tl.arange(0, 8)[None, :]
            pointers = stencil_sums + ((place.group * SIZE + column) * channels + place.channel[:, None]) * SIZE + row
            tl.store(pointers, sums, place.real[:, None] & (row >= 0))

    target = _tops(grad_qkv, grad_qkv_strides, place, place.value_channel)
    for index in tl.static_range(ROWS):
        grad_value = (totals[index] * gain[None, :]).to(grad_qkv.dtype.element_ty)
        tl.store(target + index * grad_qkv_strides[2], grad_value, owned[index])


@triton.jit
def _through_statistics(
    grads: tl.tuple, results: tl.tuple, slope: tl.tensor, offset: tl.tensor, masks: tl.tuple
) -> tl.tuple:
    window: tl.tuple = ()
    for row in tl.static_range(len(grads)):
        window += (tl.where(masks[row], grads[row] + (slope * results[row] + offset), 0.0),)
    return window
