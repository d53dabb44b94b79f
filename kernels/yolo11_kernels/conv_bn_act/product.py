"""A convolution, or its input's gradient, as the product of a matrix of windows and the weights.

A program owns COLUMNS output channels and every n-th tile of ROWS positions. It reads its windows once for each tap,
from L2 after the first.

The input's gradient is the same product over the output's gradient, with the weights turned round. At stride 2 it is a
2×2 convolution whose columns are the four pixels that one position stands for.
"""

import triton
import triton.language as tl

from yolo11_kernels.activations import activate
from yolo11_kernels.batch_norm_act.forward import load_affine, load_running_statistics
from yolo11_kernels.batch_norm_act.partials import leave_partials
from yolo11_kernels.conv_bn_act.operands import (
    load_windows,
    row_stride,
    split_columns,
    window_columns,
    window_rows,
)
from yolo11_kernels.moments import count_batch, join_moments

SIZES = ("positions", "height", "width", "source_height", "source_width", "stride", "source_vectors", "out_vectors")


@triton.jit
def scale_and_offset(
    gain: tl.tensor,
    shift: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    eps: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Of a BatchNorm under its running statistics, ready to broadcast over a tile."""
    gain, shift = load_affine(gain, shift, channel, exists)
    mean, inverse_deviation = load_running_statistics(running_mean, running_var, eps, channel, exists)
    return (gain * inverse_deviation)[None, :], (shift - mean * gain * inverse_deviation)[None, :]


@triton.jit
def _load_weights(
    weight: tl.tensor,
    term: tl.tensor,
    column: tl.tensor,
    source_vectors: tl.tensor,
    out_vectors: tl.tensor,
    TURNED: tl.constexpr,
    TAPS: tl.constexpr,
    SOURCE_VECTOR: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
) -> tl.tensor:
    """A tile as it lies in memory: (column, term), or turned for the input's gradient, (term, column)."""
    if TURNED and TAPS == 1:
        inputs = out_vectors * OUT_VECTOR
        place = (term * inputs)[:, None] + column[None, :]
        exists = (term < source_vectors * SOURCE_VECTOR)[:, None] & (column < inputs)[None, :]
    elif TURNED:
        place, exists = _turned(term, column, source_vectors, out_vectors, TAPS, SOURCE_VECTOR, OUT_VECTOR)
    else:
        terms = TAPS * TAPS * source_vectors * SOURCE_VECTOR
        place = (column * terms)[:, None] + term[None, :]
        exists = (column < out_vectors * OUT_VECTOR)[:, None] & (term < terms)[None, :]
    return tl.load(weight + place, exists, other=0.0)


@triton.jit
def _turned(
    term: tl.tensor,
    column: tl.tensor,
    source_vectors: tl.tensor,
    out_vectors: tl.tensor,
    TAPS: tl.constexpr,
    SOURCE_VECTOR: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    tap, output = split_columns(term, source_vectors, SOURCE_VECTOR)
    corner, channel = split_columns(column, out_vectors, OUT_VECTOR)
    inputs = out_vectors * OUT_VECTOR
    exists = (tap < TAPS * TAPS)[:, None] & (corner < (4 if TAPS == 2 else 1))[None, :]
    if TAPS == 2:
        # Along each axis, an even pixel is the centre of one window, and an odd one lies between two.
        exists &= (tap[:, None] | corner[None, :]) == corner[None, :]
        row = output * 9 + 4 - 2 * (tap // 2 * 3 + tap % 2)
        channel += (corner // 2 * 3 + corner % 2) * inputs
    else:
        row = (output + 1) * TAPS * TAPS - 1 - tap
    return (row * inputs)[:, None] + channel[None, :], exists


@triton.jit
def _multiply(windows: tl.tensor, weights: tl.tensor, total: tl.tensor, TURNED: tl.constexpr) -> tl.tensor:
    """Forward, `total` has a row for each channel. A thread then holds few channels and many positions of each, so
    their moments and coefficients take few registers and almost no shuffles."""
    windows = windows.to(weights.dtype)
    return tl.dot(windows, weights, total) if TURNED else tl.dot(weights, windows.T, total)


@triton.jit(do_not_specialize=(*SIZES, "grouped"))
def conv_product(
    source: tl.tuple,
    weight: tl.tensor,
    out: tl.tuple,
    positions: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    stride: tl.tensor,
    source_vectors: tl.tensor,
    out_vectors: tl.tensor,
    added: tl.tuple,
    gain: tl.tensor,
    shift: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    eps: tl.tensor,
    activation: tl.tuple,
    batches_tracked: tl.tensor,
    partials: tl.tuple,
    grouped: tl.tensor,
    KIND: tl.constexpr,
    TURNED: tl.constexpr,
    TAPS: tl.constexpr,
    SOURCE_VECTOR: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Given `partials`, leave the moments. Given `activation`, apply the BatchNorm and that. Then add `added`."""
    sizes = positions, height, width, source_height, source_width, stride
    dtype: tl.constexpr = weight.dtype.element_ty
    terms, channels = TAPS * TAPS * source_vectors * SOURCE_VECTOR, out_vectors * OUT_VECTOR
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    has_column = column < (4 if TAPS == 2 else 1) * channels
    if activation is not None:
        scale, offset = scale_and_offset(gain, shift, running_mean, running_var, eps, column, has_column)
    count_batch(batches_tracked)
    count, mean, m2 = 0.0, tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    term = tl.arange(0, DEPTH)
    if WHOLE:  # DEPTH covers all terms. The weights stay in shared memory, and loads run ahead into the next tiles.
        columns = window_columns(source, term, source_vectors, sizes, TAPS, SOURCE_VECTOR)
        weights = _load_weights(
            weight, term, column, source_vectors, out_vectors, TURNED, TAPS, SOURCE_VECTOR, OUT_VECTOR
        )

    for first in tl.range(
        tl.program_id(1) * ROWS, positions, tl.num_programs(1) * ROWS, num_stages=STAGES if WHOLE else 1
    ):
        position = first + tl.arange(0, ROWS)
        rows = window_rows(source, position, sizes, TAPS, SOURCE_VECTOR)
        total = tl.zeros((ROWS, COLUMNS) if TURNED else (COLUMNS, ROWS), tl.float32)
        if WHOLE:
            total = _multiply(load_windows(source, rows, columns), weights, total, TURNED)
        else:
            for step in range(tl.cdiv(terms, DEPTH)):
                own = step * DEPTH + term
                windows = load_windows(
                    source, rows, window_columns(source, own, source_vectors, sizes, TAPS, SOURCE_VECTOR)
                )
                part = _load_weights(
                    weight, own, column, source_vectors, out_vectors, TURNED, TAPS, SOURCE_VECTOR, OUT_VECTOR
                )
                total = _multiply(windows, part, total, TURNED)
        result = total if TURNED else total.T

        place, corner, channel = position, tl.zeros_like(column), column
        if TAPS == 2:
            corner, channel = split_columns(column, out_vectors, OUT_VECTOR)
            place, corner = 4 * position - 2 * (position % width), corner // 2 * 2 * width + corner % 2
        place = place[:, None] + corner[None, :]
        exists = (position < positions)[:, None] & has_column[None, :]
        if activation is not None:
            result = activate(result * scale + offset, activation, KIND)
        result = result.to(dtype)
        if partials is not None:  # Of the rounded values, which are what is normalised. Rows past the end are zero.
            values, own_count = result.to(tl.float32), tl.minimum(positions - first, ROWS).to(tl.float32)
            own_mean = tl.sum(values, 0) / own_count
            distances = tl.where((position < positions)[:, None], values - own_mean[None, :], 0.0)
            count, mean, m2 = join_moments(count, mean, m2, own_count, own_mean, tl.sum(distances * distances, 0))
        if added is not None:
            result += tl.load(added[0] + (place * row_stride(added, OUT_VECTOR) + channel[None, :]), exists, other=0.0)
        tl.store(out[0] + (place * row_stride(out, OUT_VECTOR) + channel[None, :]), result, exists)

    if partials is not None:
        moments = count + tl.zeros_like(mean), mean, m2
        leave_partials(partials, grouped, moments, channels, column, 1, tl.zeros_like(column))
