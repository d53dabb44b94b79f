"""A depthwise 3×3 convolution of stride 1, and its gradients.

A lane is one column of pixels in one strip of an image's rows. A program owns CHANNELS channels and every n-th tile of
LANES lanes, and walks down their strips. Each row is loaded once, at three shifts that L1 serves, and adds to the three
rows of the result that it touches. A strip also reads the row above it and the row below.
"""

import triton
import triton.language as tl

from yolo11_kernels.activations import activate
from yolo11_kernels.batch_norm_act.backward import gradient_coefficients, gradient_of_x
from yolo11_kernels.batch_norm_act.partials import leave_partials
from yolo11_kernels.conv_bn_act.backward import MERGED_PARTS
from yolo11_kernels.conv_bn_act.operands import row_stride, tile_of
from yolo11_kernels.conv_bn_act.product import scale_and_offset
from yolo11_kernels.moments import count_batch, join_moments, merge_moments

SIZES = ("lanes", "height", "width", "strip", "vectors")


@triton.jit
def _own_lanes(first: tl.tensor, sizes: tl.tuple, has_channel: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """Each lane's first position, its strip's first row, and whether it has a pixel to its left, its own, and right."""
    lanes, height, width, strip = sizes
    lane = first + tl.arange(0, LANES)
    column, strips = lane % width, tl.cdiv(height, strip)
    top = lane // width % strips * strip
    exists = (lane < lanes)[:, None] & has_channel[None, :]
    has_pixel = exists & (column > 0)[:, None], exists, exists & (column + 1 < width)[:, None]
    return (lane // width // strips * height + top) * width + column, top[:, None], has_pixel


@triton.jit
def _at(own: tl.tuple, sizes: tl.tuple, down: tl.tensor, RIGHT: tl.constexpr) -> tl.tuple:
    """A place so far from each lane's first position, and whether the image has it."""
    start, top, has_pixel = own
    _, height, width, _ = sizes
    return start, down * width + RIGHT, has_pixel[RIGHT + 1] & ((top + down).to(tl.uint32) < height.to(tl.uint32))


@triton.jit
def _pointers(operand: tl.tuple, place: tl.tuple, channel: tl.tensor) -> tl.tensor:
    return tile_of(operand, place[0], channel, 8) + place[1] * row_stride(operand, 8)


@triton.jit
def _load(operand: tl.tuple, place: tl.tuple, channel: tl.tensor) -> tl.tensor:
    return tl.load(_pointers(operand, place, channel), place[2], other=0.0).to(tl.float32)


@triton.jit
def _only_if(condition: tl.tensor, place: tl.tuple) -> tl.tuple:
    return place[0], place[1], tl.where(condition, place[2], False)


@triton.jit
def _load_taps(weight: tl.tensor, channel: tl.tensor, has_channel: tl.tensor) -> tl.tuple:
    first, taps = weight + channel * 9, ()
    for tap in tl.static_range(9):  # Triton 3.4 has no comprehensions.
        values = tl.load(first + tap, has_channel, other=0.0).to(tl.float32)
        taps = taps + (values[None, :],)  # type: ignore[assignment]  # noqa: RUF005
    return taps


@triton.jit(do_not_specialize=(*SIZES, "grouped"))
def conv_depthwise(
    source: tl.tuple,
    weight: tl.tensor,
    out: tl.tuple,
    lanes: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    strip: tl.tensor,
    vectors: tl.tensor,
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
    LANES: tl.constexpr,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Given `partials`, leave the moments. Given `activation`, apply the BatchNorm and that. Then add `added`."""
    sizes = lanes, height, width, strip
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    has_channel = channel < vectors * 8
    taps = _load_taps(weight, channel, has_channel)
    if activation is not None:
        scale, offset = scale_and_offset(gain, shift, running_mean, running_var, eps, channel, has_channel)
    count_batch(batches_tracked)
    count, mean, m2 = (
        tl.zeros((CHANNELS,), tl.float32),
        tl.zeros((CHANNELS,), tl.float32),
        tl.zeros((CHANNELS,), tl.float32),
    )
    zeros = tl.zeros((LANES, CHANNELS), tl.float32)

    for first in range(tl.program_id(1) * LANES, lanes, tl.num_programs(1) * LANES):
        own = _own_lanes(first, sizes, has_channel, LANES)
        above, level, pivots, sums, squares = zeros, zeros, zeros, zeros, zeros
        for row in tl.range(-1, strip + 1, num_stages=STAGES):
            below = zeros
            for right in tl.static_range(3):
                values = _load(source, _at(own, sizes, row, right - 1), channel)
                above += values * taps[6 + right]
                level += values * taps[3 + right]
                below += values * taps[right]
            result, above, level = above, level, below
            place = _only_if(row > 0, _at(own, sizes, row - 1, 0))
            if activation is not None:
                result = activate(result * scale + offset, activation, KIND)
            if added is not None:
                result += _load(added, place, channel)
            result = result.to(weight.dtype.element_ty)
            tl.store(_pointers(out, place, channel), result, place[2])
            if partials is not None:  # Distances from each lane's first value, so that a large mean cancels.
                pivots = tl.where(row == 1, result.to(tl.float32), pivots)
                distances = tl.where(place[2], result.to(tl.float32) - pivots, 0.0)
                sums += distances
                squares += distances * distances
        if partials is not None:
            counts = (
                tl.where(first + tl.arange(0, LANES)[:, None] < lanes, tl.minimum(height - own[1], strip), 0) + zeros
            )
            shifts = sums / tl.maximum(counts, 1.0)
            more, other_mean, other_m2 = merge_moments(counts, pivots + shifts, squares - sums * shifts)
            count, mean, m2 = join_moments(count, mean, m2, more, other_mean, other_m2)

    if partials is not None:
        leave_partials(partials, grouped, (count, mean, m2), vectors * 8, channel, 1, tl.zeros_like(channel))


@triton.jit(do_not_specialize=(*SIZES, "parts"))
def conv_depthwise_gradients(
    source: tl.tuple,
    weight: tl.tensor,
    gradient: tl.tuple,
    lanes: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    strip: tl.tensor,
    vectors: tl.tensor,
    shares: tl.tensor,
    source_gradient: tl.tuple,
    added: tl.tuple,
    raw: tl.tuple,
    norm: tl.tuple,
    parts: tl.tensor,
    activation: tl.tuple,
    KIND: tl.constexpr,
    LANES: tl.constexpr,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Like `conv_gradients`. A pixel of the source meets the same nine gradients in its own and in the weight's."""
    sizes = lanes, height, width, strip
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    has_channel = channel < vectors * 8
    taps = _load_taps(weight, channel, has_channel)
    if norm is not None:
        owned = tl.where(tl.program_id(1) == 0, has_channel, False)
        coefficients = gradient_coefficients(norm, parts, vectors * 8, channel, owned, MERGED_PARTS)
    zeros = tl.zeros((LANES, CHANNELS), tl.float32)
    totals = (zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros)

    for first in range(tl.program_id(1) * LANES, lanes, tl.num_programs(1) * LANES):
        own = _own_lanes(first, sizes, has_channel, LANES)
        above, level, source_above, source_level = zeros, zeros, zeros, zeros
        for row in tl.range(-1, strip + 1, num_stages=STAGES):
            source_below = _load(source, _only_if(row + 1 < strip, _at(own, sizes, row + 1, 0)), channel)
            below, new_totals = zeros, ()
            for left in tl.static_range(3):
                place = _at(own, sizes, row, 1 - left)
                incoming = _load(gradient, place, channel)
                if norm is not None:
                    incoming = gradient_of_x(_load(raw, place, channel), incoming, coefficients, activation, KIND)
                    incoming = tl.where(place[2], incoming, 0.0)
                above += incoming * taps[left]
                level += incoming * taps[3 + left]
                below += incoming * taps[6 + left]
                new_totals = new_totals + (  # type: ignore[assignment]  # noqa: RUF005
                    totals[3 * left] + incoming * source_above,
                    totals[3 * left + 1] + incoming * source_level,
                    totals[3 * left + 2] + incoming * source_below,
                )
            place = _only_if(row > 0, _at(own, sizes, row - 1, 0))
            if added is not None:
                above += _load(added, place, channel)
            tl.store(_pointers(source_gradient, place, channel), above, place[2])
            # Handed on untouched, one variable of the loop to another is dropped or stops the pipelining.
            above, level, source_above, source_level = level, below, source_level + 0.0, source_below
            totals = new_totals  # type: ignore[assignment]

    shares += (tl.program_id(1) * vectors * 8 + channel) * 9
    for index in tl.static_range(9):  # The totals go column by column, and the weight row by row.
        tl.store(shares + index % 3 * 3 + index // 3, tl.sum(totals[index], 0), has_channel)
