"""What follows a convolution in a `Conv` block: BatchNorm or a folded bias, the activation, and a residual."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from yolo11_fast.reference.norm import BatchNormState, batch_norm

Activation = str | None  # A key of ACTIVATIONS.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "leaky_relu": functional.leaky_relu,
    "hardswish": functional.hardswish,
    "mish": functional.mish,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def batch_norm_act(
    x: Tensor,
    norm: BatchNormState,
    *,
    activation: Activation = "silu",
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    return finish(batch_norm(x, norm), activation, negative_slope, residual, out)


def bias_act(
    x: Tensor,
    bias: Tensor | None,
    *,
    activation: Activation = "silu",
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    biased = x.clone() if bias is None else x + bias.to(x.dtype)[:, None, None]
    return finish(biased, activation, negative_slope, residual, out)


def finish(
    result: Tensor, activation: Activation, negative_slope: float, residual: Tensor | None, out: Tensor | None
) -> Tensor:
    if activation is not None:
        result = ACTIVATIONS[activation](result, *([negative_slope] if activation == "leaky_relu" else []))
    if residual is not None:
        result = result + residual
    # `.data` shares memory with `out`, but neither its version counter nor its place in autograd.
    return result if out is None else out.data.copy_(result)
