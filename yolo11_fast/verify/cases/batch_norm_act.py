"""Rows for `batch_norm_act` and `bias_act`."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor

from yolo11_fast.ops.batch_norm_act import batch_norm_act, bias_act
from yolo11_fast.reference import batch_norm_act as reference
from yolo11_fast.reference.batch_norm_act import Activation
from yolo11_fast.reference.norm import BatchNormState
from yolo11_fast.verify.case import Case, Inputs

Shape = tuple[int, int, int, int]
Layout = Callable[[Tensor], Tensor]


def channels_last(values: Tensor) -> Tensor:
    return values.contiguous(memory_format=torch.channels_last)


def nchw(values: Tensor) -> Tensor:
    return values.contiguous()


def channel_slice(values: Tensor) -> Tensor:
    """Part of a channels-last concatenation, starting at channel 8."""
    return channels_last(torch.nn.functional.pad(values, (0, 0, 0, 0, 8, 16)))[:, 8:-16]


def cropped(values: Tensor) -> Tensor:
    return channels_last(torch.nn.functional.pad(values, (1, 2, 2, 1)))[:, :, 2:-1, 1:-2]


@dataclass(frozen=True)
class Layer:
    """Makes the inputs of one call."""

    shape: Shape
    layout: Layout = channels_last
    activation: Activation = "silu"
    residual: Layout | None = None
    out: Layout | None = None
    mean: float = 0.5  # In deviations.
    gain: float = 1  # Large enough, it reaches the bends of an activation.
    folded: bool = False
    training: bool = True
    trainable: bool = True
    affine: bool = True
    tracked: bool = True
    momentum: float | None = 0.03

    def __call__(self, dtype: torch.dtype, device: torch.device) -> Inputs:
        def activations(layout: Layout, mean: float = 0.0) -> Tensor:
            return layout(torch.randn(self.shape, device=device).add_(mean).to(dtype))

        def per_channel(exists: bool, trainable: bool = False, gain: float = 1) -> Tensor | None:
            return (
                (gain * (0.5 + torch.rand(self.shape[1], device=device))).requires_grad_(trainable) if exists else None
            )

        inputs: Inputs = {"x": activations(self.layout, self.mean).requires_grad_(not self.folded)}
        if self.folded:
            inputs["bias"] = torch.randn(self.shape[1], device=device).to(dtype)
        else:
            inputs["norm"] = BatchNormState(
                weight=per_channel(self.affine, self.trainable, self.gain),
                bias=per_channel(self.affine, self.trainable),
                running_mean=per_channel(self.tracked),
                running_var=per_channel(self.tracked),
                batches_tracked=torch.full((), 2, device=device) if self.tracked else None,
                training=self.training,
                momentum=self.momentum,
                eps=1e-3,
            )
        if self.residual:
            inputs["residual"] = activations(self.residual).requires_grad_(not self.folded)
        if self.out:
            inputs["out"] = activations(self.out)
        return inputs | {"activation": self.activation}

    def least_bytes(self, itemsize: int) -> tuple[int, int]:
        reduces = self.training and not self.folded
        forward, backward = 2 + reduces + bool(self.residual), 0 if self.folded else 3 + 2 * reduces
        return forward * prod(self.shape) * itemsize, backward * prod(self.shape) * itemsize


def _row(tag: Literal["tiny", "edge", "model"], name: str, layer: Layer, **options: Any) -> Case:
    fused: Callable[..., Tensor] = bias_act if layer.folded else batch_norm_act
    twin = getattr(reference, fused.__name__)
    options = {"launches": (1, 0) if layer.folded else (2, 2), "least_bytes": layer.least_bytes, **options}
    return Case(fused.__name__, name, tag, layer, fused, twin, **options)


FP32, FP16 = {"dtypes": (torch.float32,)}, {"dtypes": (torch.float16,)}
STREAMING = ("batch_norm_moments", "batch_norm_normalize", "batch_norm_gradient_sums", "batch_norm_input_gradient")
SMALL = (2, 24, 5, 7)

CASES = [
    _row("tiny", "training", Layer((2, 16, 19, 17), residual=channel_slice)),
    _row("tiny", "running-statistics", Layer(SMALL, training=False), launches=(1, 2), **FP32),
    _row("tiny", "folded", Layer(SMALL, folded=True, residual=channel_slice)),
    _row("edge", "into-a-slice", Layer(SMALL, residual=channel_slice, out=channel_slice), **FP16),
    _row("edge", "folded-into-a-slice", Layer(SMALL, folded=True, activation=None, out=channel_slice), **FP16),
    _row("edge", "no-activation", Layer((2, 80, 5, 7), activation=None), **FP32),
    _row("edge", "37-channels", Layer((3, 37, 6, 5)), **FP32),
    _row("edge", "one-channel", Layer((2, 1, 3, 5)), **FP32),
    _row("edge", "two-values", Layer((2, 8, 1, 1)), **FP32),
    _row("edge", "nchw", Layer((3, 16, 12, 14), nchw, residual=nchw, out=nchw)),
    _row("edge", "nchw-odd", Layer((3, 6, 19, 11), nchw), **FP32),
    _row("edge", "mixed-layouts", Layer(SMALL, residual=nchw, out=cropped), **FP32),
    _row("edge", "mean-1000-deviations", Layer((4, 16, 20, 20), mean=1000), **FP32),
    _row("edge", "frozen", Layer(SMALL, training=False, trainable=False), **FP16),
    _row("edge", "cumulative-average", Layer(SMALL, momentum=None), **FP32),
    _row("edge", "no-affine", Layer(SMALL, affine=False), **FP32),
    _row("edge", "untracked-in-eval", Layer(SMALL, training=False, tracked=False), **FP32),
    *(
        _row("edge", name, Layer(SMALL, activation=name, gain=3), **FP32)
        for name in reference.ACTIVATIONS
        if name != "silu"
    ),
    _row("edge", "two-launches", Layer((2, 24, 37, 35), residual=channel_slice), **FP16),
    # Too many partial results for the second launch to merge.
    _row("edge", "grouped", Layer((2, 8, 401, 333)), **FP32),
    _row("model", "n-b16-stem", Layer((16, 16, 320, 320))),
    _row("model", "n-b64-stem", Layer((64, 16, 320, 320))),
    _row("model", "n-b16-bottleneck", Layer((16, 16, 160, 160), residual=channel_slice, out=channel_slice)),
    _row("model", "n-b16-class-branch", Layer((16, 80, 80, 80))),
    _row("model", "n-b16-p5", Layer((16, 256, 20, 20))),
    _row("model", "s-b16-p3", Layer((16, 128, 80, 80))),
    _row("model", "x-b16-p2", Layer((16, 192, 160, 160))),
    _row("model", "n-b16-nchw", Layer((16, 64, 160, 160), nchw)),
    _row("model", "n-b128-320px", Layer((128, 32, 80, 80))),
    _row("model", "n-b3-608x352", Layer((3, 256, 11, 19))),
    _row("model", "n-b3-608x352-nchw", Layer((3, 256, 11, 19), nchw)),
    _row("model", "pruned-b16", Layer((16, 37, 80, 80))),
    _row(
        "model",
        "n-b1-1280px",
        Layer((1, 8, 320, 320), residual=channel_slice, out=channel_slice),
        compiled=True,
        wide_loads=STREAMING,
    ),
    _row("model", "n-b32-p3", Layer((32, 64, 80, 80), folded=True)),
    _row("model", "n-b1-p3", Layer((1, 64, 80, 80), folded=True)),
]
