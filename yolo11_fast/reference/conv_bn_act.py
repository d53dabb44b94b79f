"""A whole `Conv` block: convolution, BatchNorm, activation and residual."""

from torch import Tensor
from torch.nn import functional

from yolo11_fast.reference.batch_norm_act import Activation, finish
from yolo11_fast.reference.norm import BatchNormState, batch_norm


def conv_bn_act(
    x: Tensor,
    weight: Tensor,
    norm: BatchNormState | None = None,
    *,
    bias: Tensor | None = None,
    stride: int = 1,
    groups: int = 1,
    activation: Activation = "silu",
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    raw = functional.conv2d(x, weight, bias, stride, weight.shape[2] // 2, 1, groups)
    return finish(raw if norm is None else batch_norm(raw, norm), activation, negative_slope, residual, out)
