"""What follows a convolution in a `Conv` block: BatchNorm or a folded bias, the activation, and a residual."""

from typing import Literal

from torch import Tensor
from torch.nn import functional

from yolo11_fast.reference.norm import BatchNormState, batch_norm

Activation = Literal["silu"] | None


def batch_norm_act(
    x: Tensor,
    norm: BatchNormState,
    *,
    activation: Activation = "silu",
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    return _finish(batch_norm(x, norm), activation, residual, out)


def bias_act(
    x: Tensor,
    bias: Tensor | None,
    *,
    activation: Activation = "silu",
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    return _finish(x.clone() if bias is None else x + bias.to(x.dtype)[:, None, None], activation, residual, out)


def _finish(result: Tensor, activation: Activation, residual: Tensor | None, out: Tensor | None) -> Tensor:
    if activation == "silu":
        result = functional.silu(result)
    if residual is not None:
        result = result + residual
    # `.data` shares memory with `out`, but neither its version counter nor its place in autograd.
    return result if out is None else out.data.copy_(result)
