"""Rows for `conv_bn_act`."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from yolo11_fast.ops.conv_bn_act import conv_bn_act
from yolo11_fast.reference import conv_bn_act as reference
from yolo11_fast.verify.case import Case, Inputs
from yolo11_fast.verify.cases.batch_norm_act import Layer, Layout, Shape, channel_slice, channels_last, nchw


@dataclass(frozen=True)
class Block:
    """Makes the inputs of one call. `ending` holds the options of a `Layer`."""

    shape: Shape
    outputs: int
    size: int = 1
    stride: int = 1
    depthwise: bool = False
    layout: Layout = channels_last
    ending: tuple[tuple[str, Any], ...] = ()
    trains_bias: bool = False

    @property
    def result(self) -> Shape:
        batch, _, height, width = self.shape
        return batch, self.outputs, (height - 1) // self.stride + 1, (width - 1) // self.stride + 1

    @property
    def layer(self) -> Layer:
        return Layer(self.result, **dict(self.ending))

    def __call__(self, dtype: torch.dtype, device: torch.device) -> Inputs:
        inputs, channels = self.layer(dtype, device), self.shape[1]
        trains = self.trains_bias or (not self.layer.folded and self.layer.trainable)
        weight = torch.randn(self.outputs, 1 if self.depthwise else channels, self.size, self.size, device=device)
        weight = (nchw if self.layout is nchw and channels > 7 else channels_last)(weight / weight[0].numel() ** 0.5)
        x = self.layout(torch.randn(self.shape, device=device).add_(0.5).to(dtype))
        if self.trains_bias:
            inputs["bias"].requires_grad_()
        return inputs | {
            "x": x.requires_grad_(trains and channels > 7),  # Nothing needs an image's gradient.
            "weight": weight.to(dtype).requires_grad_(trains),
            "stride": self.stride,
            "groups": channels if self.depthwise else 1,
        }

    def least_bytes(self, itemsize: int) -> tuple[int, int]:
        x, result = (itemsize * torch.Size(shape).numel() for shape in (self.shape, self.result))
        if self.layer.folded:
            return x + result, self.trains_bias * (2 * x + result)
        return x + 3 * result, (1 + (self.shape[1] > 7)) * x + 4 * result


def _row(tag: Literal["tiny", "edge", "model"], name: str, *geometry: Any, **options: Any) -> Case:
    def taken(kind: Any) -> dict[str, Any]:
        return {name: options.pop(name) for name in list(options) if name in kind.__dataclass_fields__}

    block = replace(Block(*geometry, **taken(Block)), ending=tuple(taken(Layer).items()))
    options = {"launches": (2, 5), "least_bytes": block.least_bytes, "dtypes": (torch.float16,), **options}
    return Case("conv_bn_act", name, tag, block, conv_bn_act, reference.conv_bn_act, **options)


HALVES = {"dtypes": (torch.float16, torch.bfloat16)}
HEAD = {"folded": True, "activation": None, "trains_bias": True}
PRODUCTS = ("conv_product", "conv_gradients")
SLIDING = ("conv_depthwise",)

CASES = [
    _row("tiny", "pointwise", (2, 48, 13, 11), 64, residual=channel_slice, launches=(2, 3), **HALVES),
    _row("tiny", "depthwise", (2, 24, 11, 9), 24, 3, depthwise=True, launches=(2, 3)),
    _row("tiny", "first-layer", (2, 3, 22, 26), 16, 3, 2, layout=nchw, launches=(2, 3)),
    _row("tiny", "3x3", (2, 16, 13, 11), 8, 3, layout=channel_slice),
    _row("tiny", "3x3-stride-2", (2, 16, 14, 10), 32, 3, 2),
    _row("tiny", "folded", (2, 48, 13, 11), 64, folded=True, residual=channel_slice, launches=(1, 0)),
    _row("tiny", "head", (2, 64, 7, 9), 80, launches=(1, 2), **HEAD),
    _row("edge", "slices", (3, 40, 5, 7), 56, layout=channel_slice, residual=channel_slice, out=channel_slice),
    _row("edge", "several-blocks", (1, 200, 9, 9), 136),
    _row("edge", "grouped-moments", (5, 16, 45, 41), 16),
    _row("edge", "odd-size-at-stride-2", (2, 16, 9, 7), 32, 3, 2),
    _row("edge", "one-pixel", (3, 16, 1, 1), 8, 3),
    _row("edge", "three-classes", (2, 64, 7, 9), 3, **HEAD),
    _row("edge", "six-channel-image", (2, 6, 15, 13), 16, 3, 2),
    _row("edge", "frozen", (2, 48, 5, 7), 64, training=False, trainable=False),
    _row("edge", "running-statistics", (2, 48, 5, 7), 64, training=False),
    _row("edge", "depthwise-slices", (3, 16, 9, 1), 16, 3, depthwise=True, layout=channel_slice, out=channel_slice),
    _row("edge", "depthwise-folded", (2, 24, 6, 7), 24, 3, depthwise=True, folded=True, residual=channel_slice),
    _row("edge", "leaky-relu", (2, 48, 5, 7), 64, activation="leaky_relu"),
    _row("edge", "5x5-by-cudnn", (2, 8, 7, 9), 16, 5, dtypes=(torch.float16, torch.float32)),
    _row("edge", "nchw-by-cudnn", (2, 16, 7, 8), 16, 3, layout=nchw, dtypes=(torch.float32,)),
    _row("model", "n-b16-first-layer", (16, 3, 640, 640), 16, 3, 2),
    _row("model", "n-b16-p2-3x3-stride-2", (16, 16, 320, 320), 32, 3, 2),
    _row("model", "n-b16-p2-3x3", (16, 16, 160, 160), 8, 3, layout=channel_slice),
    _row("model", "n-b16-p2", (16, 48, 160, 160), 64),
    _row("model", "n-b16-p3-depthwise", (16, 80, 80, 80), 80, 3, depthwise=True),
    _row("model", "n-b16-p3-head", (16, 80, 80, 80), 80, **HEAD),
    _row("model", "n-b16-p5", (16, 256, 20, 20), 128),
    _row("model", "m-b16-p2", (16, 128, 160, 160), 128),
    _row("model", "m-b16-p3-depthwise", (16, 256, 80, 80), 256, 3, depthwise=True),
    _row("model", "n-b3-608x352", (3, 192, 22, 38), 128),
    _row("model", "n-b32-folded", (32, 96, 80, 80), 128, folded=True),
    _row("model", "n-b4-p3", (4, 96, 80, 80), 128, compiled=True, tensor_cores=PRODUCTS, wide_loads=PRODUCTS),
    _row("model", "n-b4-p3-depthwise", (4, 64, 80, 80), 64, 3, depthwise=True, compiled=True, wide_loads=SLIDING),
]
