"""Keeps the neck in half precision.

CUDA's autocast upsamples in fp32. That widens the concatenation that follows too, only for the next convolution to
narrow it again. Nearest-neighbour upsampling copies values, so it loses nothing in their own dtype.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.integration.modules.base import ModuleSwap


class UpsampleSwap(ModuleSwap):
    """Runs the layer's own code, so it needs no probe."""

    part, replaces = "norm", ()

    @staticmethod
    def found_in(model: Any) -> Iterator[nn.Module]:
        for layer, following in pairwise(model.model):
            if layer.__class__ is nn.Upsample and type(following).__name__ == "Concat":
                yield layer

    def child_obstacle(self) -> str | None:
        return None if self.mode == "nearest" else f"its mode is {self.mode}"

    def forward(self, x: Tensor) -> Tensor:
        if self.child_obstacle() or not self.takes(x):
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x)
