"""Activations and their derivatives, on fp32 blocks.

A kernel takes `activation`, a pair of numbers, and `KIND`, a constant. No activation at all is SiLU switched off at run
time, so that the few such layers of a network need no compilation of their own.
"""

from typing import Any

import triton
import triton.language as tl

from yolo11_kernels.exponentials import fast_exp, fast_sigmoid


def activation_arguments(name: str | None, negative_slope: float) -> dict[str, Any]:
    """As keywords of a launch. Triton compiles nothing anew for the value of a float."""
    return {"activation": (float(name is not None), float(negative_slope)), "KIND": name or "silu"}


@triton.jit
def _tanh_of_softplus(values: tl.tensor) -> tl.tensor:
    grown = fast_exp(tl.minimum(values, 20.0))  # The result is 1 from here on, and the square stays finite.
    product = grown * (grown + 2)
    return product / (product + 2)


@triton.jit
def _gate(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """What a smooth activation multiplies its input by."""
    if KIND == "silu":
        gate = fast_sigmoid(values)
    elif KIND == "mish":
        gate = _tanh_of_softplus(values)
    elif KIND == "gelu":
        gate = 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    else:
        tl.static_assert(KIND == "gelu_tanh")
        gate = fast_sigmoid(values * (1.5957691216057308 + 0.07135481627260025 * values * values))
    return gate


@triton.jit
def activate(values: tl.tensor, activation: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    """NaN stays NaN, so that an overflow reaches the gradient scaler."""
    if KIND == "relu":
        result = tl.where(values < 0, 0.0, values)
    elif KIND == "relu6":
        result = tl.where(values < 0, 0.0, tl.where(values > 6, 6.0, values))
    elif KIND == "leaky_relu":
        result = tl.where(values < 0, values * activation[1], values)
    elif KIND == "hardswish":
        result = values * tl.minimum(tl.maximum(values * (1 / 6) + 0.5, 0.0), 1.0)
    else:
        result = tl.where(activation[0] != 0, values * _gate(values, KIND), values)
    return result


@triton.jit
def through_activation(gradient: tl.tensor, values: tl.tensor, activation: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    """The gradient of `values`, given that of `activate(values)`."""
    if KIND == "relu":
        result = tl.where(values <= 0, 0.0, gradient)
    elif KIND == "relu6":
        result = tl.where((values <= 0) | (values >= 6), 0.0, gradient)
    elif KIND == "leaky_relu":
        result = tl.where(values > 0, gradient, gradient * activation[1])
    elif KIND == "hardswish":
        result = tl.where(values <= -3, 0.0, tl.where(values < 3, gradient * (values * (1 / 3) + 0.5), gradient))
    else:
        gate = _gate(values, KIND)
        if KIND == "silu":
            rise = gate - gate * gate
        elif KIND == "mish":
            rise = (1 - gate * gate) * fast_sigmoid(values)
        elif KIND == "gelu":
            rise = 0.3989422804014327 * fast_exp(-0.5 * values * values)
        else:
            rise = (gate - gate * gate) * (1.5957691216057308 + 0.21406444881780073 * values * values)
        result = tl.where(activation[0] != 0, gradient * (gate + values * rise), gradient)
    return result
