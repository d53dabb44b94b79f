"""The weight's gradient, and with it a 1×1 convolution's input gradient, in one pass over the positions.

    weight gradient[output, term] = Σ gradient[position, output] · window[position, term]

A program owns a (OUTPUTS, TERMS) block of the weight and every n-th tile of ROWS positions. It leaves its share of the
sum in fp32, and `conv_weight_gradient` adds the shares in order. Given the BatchNorm, the program forms the gradient
that it multiplies from the one that reached the activation. If its block has all outputs, that tile times its weights
is a finished tile of the input's gradient.
"""

import triton
import triton.language as tl

from yolo11_kernels.batch_norm_act.backward import gradient_coefficients, gradient_of_x
from yolo11_kernels.batch_norm_act.partials import MERGED
from yolo11_kernels.conv_bn_act.operands import load_windows, tile_of, window_columns, window_rows
from yolo11_kernels.conv_bn_act.product import SIZES

MERGED_PARTS = tl.constexpr(MERGED)


@triton.jit(do_not_specialize=(*SIZES, "parts"))
def conv_gradients(
    source: tl.tuple,
    weight: tl.tensor,
    gradient: tl.tuple,
    positions: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    stride: tl.tensor,
    source_vectors: tl.tensor,
    out_vectors: tl.tensor,
    shares: tl.tensor,
    source_gradient: tl.tuple,
    added: tl.tuple,
    raw: tl.tuple,
    norm: tl.tuple,
    parts: tl.tensor,
    activation: tl.tuple,
    KIND: tl.constexpr,
    BIAS: tl.constexpr,
    TAPS: tl.constexpr,
    SOURCE_VECTOR: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TERMS: tl.constexpr,
    STAGES: tl.constexpr,
    SIDEWAYS: tl.constexpr,
) -> None:
    """A split's row of `shares` is laid out like the weight, followed by the bias if there is one."""
    sizes = positions, height, width, source_height, source_width, stride
    dtype: tl.constexpr = weight.dtype.element_ty
    terms, outputs = TAPS * TAPS * source_vectors * SOURCE_VECTOR, out_vectors * OUT_VECTOR
    term_block = tl.program_id(0) % tl.cdiv(terms, TERMS)
    term = term_block * TERMS + tl.arange(0, TERMS)
    output = tl.program_id(0) // tl.cdiv(terms, TERMS) * OUTPUTS + tl.arange(0, OUTPUTS)
    has_output = output < outputs
    in_weight, is_weight = (output * terms)[:, None] + term[None, :], has_output[:, None] & (term < terms)[None, :]
    columns = window_columns(source, term, source_vectors, sizes, TAPS, SOURCE_VECTOR)
    if source_gradient is not None:
        weights = tl.load(weight + in_weight, is_weight, other=0.0)
    if norm is not None:
        owned = tl.where(term_block + tl.program_id(1) == 0, has_output, False)
        coefficients = gradient_coefficients(norm, parts, outputs, output, owned, MERGED_PARTS)
    total = tl.zeros((TERMS, OUTPUTS) if SIDEWAYS else (OUTPUTS, TERMS), tl.float32)
    bias_total = tl.zeros((OUTPUTS,), tl.float32)

    for first in tl.range(tl.program_id(1) * ROWS, positions, tl.num_programs(1) * ROWS, num_stages=STAGES):
        position = first + tl.arange(0, ROWS)
        exists = (position < positions)[:, None] & has_output[None, :]
        incoming = tl.load(tile_of(gradient, position, output, OUT_VECTOR), exists, other=0.0)
        windows = load_windows(source, window_rows(source, position, sizes, TAPS, SOURCE_VECTOR), columns).to(dtype)
        if norm is not None:  # Rows past the end are not zero after this, but their windows are.
            values = tl.load(tile_of(raw, position, output, OUT_VECTOR), exists, other=0.0)
            incoming = gradient_of_x(values, incoming, coefficients, activation, KIND).to(dtype)
        total = tl.dot(windows.T, incoming, total) if SIDEWAYS else tl.dot(incoming.T, windows, total)
        if BIAS:
            bias_total += tl.sum(incoming.to(tl.float32), 0)
        if source_gradient is not None:
            result = tl.dot(incoming, weights).to(dtype)
            is_input = (position < positions)[:, None] & (term < terms)[None, :]
            if added is not None:
                result += tl.load(tile_of(added, position, term, SOURCE_VECTOR), is_input, other=0.0)
            tl.store(tile_of(source_gradient, position, term, SOURCE_VECTOR), result, is_input)

    shares += tl.program_id(1) * outputs * (terms + BIAS)
    tl.store(shares + in_weight, total.T if SIDEWAYS else total, is_weight)
    if BIAS:
        tl.store(shares + outputs * terms + output, bias_total, tl.where(term_block == 0, has_output, False))


@triton.jit(do_not_specialize=("splits",))
def conv_weight_gradient(
    shares: tl.tensor,
    total: tl.tensor,
    splits: tl.tensor,
    elements: tl.tensor,
    SPLITS: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    element = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    sums = tl.zeros((SPLITS, ELEMENTS), tl.float32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        sums += tl.load(
            shares + split * elements + element[None, :], (split < splits) & (element < elements), other=0.0
        )
    tl.store(total + element, tl.sum(sums, 0), element < elements)
