"""Rows for `sppf_pool`."""

from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import torch

from yolo11_fast.ops.sppf_pool import sppf_pool
from yolo11_fast.reference import sppf_pool as reference
from yolo11_fast.verify.case import Case, Inputs
from yolo11_fast.verify.cases.batch_norm_act import Layout, Shape, channel_slice, channels_last, cropped, nchw


@dataclass(frozen=True)
class Pools:
    """Makes the inputs of one call."""

    shape: Shape
    layout: Layout = channels_last
    kernel_size: int = 5
    repeats: int = 3
    trains: bool = True

    def __call__(self, dtype: torch.dtype, device: torch.device) -> Inputs:
        # Steps of a half leave ties in many windows.
        x = torch.randn(self.shape, device=device).mul_(2).round_().div_(2).to(dtype)
        x = self.layout(x).requires_grad_(self.trains)
        return {"x": x, "kernel_size": self.kernel_size, "repeats": self.repeats}

    def least_bytes(self, itemsize: int) -> tuple[int, int]:
        each_way = (self.repeats + 2) * prod(self.shape) * itemsize
        return each_way, each_way * self.trains


def _row(tag: Literal["tiny", "edge", "model"], name: str, pools: Pools, **options: Any) -> Case:
    options |= {"launches": (1, int(pools.trains)), "least_bytes": pools.least_bytes}
    return Case("sppf_pool", name, tag, pools, sppf_pool, reference.sppf_pool, **options)


FP32 = {"dtypes": (torch.float32,)}

CASES = [
    _row("tiny", "training", Pools((1, 16, 9, 14))),
    _row("edge", "inference", Pools((2, 8, 5, 4), trains=False), **FP32),
    _row("edge", "several-blocks", Pools((2, 19, 17, 18), repeats=1), **FP32),
    _row("edge", "one-position", Pools((1, 1, 1, 1)), **FP32),
    _row("edge", "nchw", Pools((2, 3, 7, 6), nchw, kernel_size=3, repeats=2), **FP32),
    _row("edge", "channel-slice", Pools((1, 8, 6, 7), channel_slice, kernel_size=7, repeats=1), **FP32),
    _row("edge", "cropped", Pools((1, 8, 6, 7), cropped, repeats=1), **FP32),
    _row("model", "n-b16-640px", Pools((16, 128, 20, 20)), compiled=True, wide_loads=("sppf_forward", "sppf_gradient")),
    _row("model", "n-b64-640px", Pools((64, 128, 20, 20))),
    _row("model", "s-b16-640px", Pools((16, 256, 20, 20))),
    _row("model", "x-b16-640px", Pools((16, 384, 20, 20))),
    _row("model", "x-b16-1280px", Pools((16, 384, 40, 40))),
    _row("model", "n-b1-640px", Pools((1, 128, 20, 20))),
    _row("model", "n-b3-608x352", Pools((3, 128, 11, 19))),
    _row("model", "n-b128-320px", Pools((128, 128, 10, 10))),
    _row("model", "n-b16-nchw", Pools((16, 128, 20, 20), nchw)),
    _row("model", "n-b32-inference", Pools((32, 128, 20, 20), trains=False)),
]
