"""Keeps the neck in half precision.

CUDA's autocast upsamples in fp32. That widens the concatenation that follows too, only for the next convolution to
narrow it again. Nearest-neighbour upsampling copies values, so it loses nothing in their own dtype.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.guard.verdict import Verdict
from yolo11_fast.integration.modules.base import ModuleSwap


class UpsampleSwap(ModuleSwap):
    """Runs the layer's own code and no kernel, so it has no role and no line in `report`."""

    part = "norm"

    @staticmethod
    def found_in(model: Any) -> Iterator[nn.Module]:
        for layer, following in pairwise(model.model):
            if layer.__class__ is nn.Upsample and type(following).__name__ == "Concat":
                yield layer

    def code_verdict(self, *, probing: bool = True) -> Verdict:
        return self._fast_plan.kernels

    def forward(self, x: Tensor) -> Tensor:
        if self.mode != "nearest" or not self.takes(x):
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x)
