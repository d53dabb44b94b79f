"""The structure of YOLO11's blocks, written once for reference modules, fused modules and swapped ones.

Each function takes a module with Ultralytics' child names, and returns `module(x) + residual`, in `slot` if it can.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from yolo11_fast.wiring.slots import Concatenation, Slot, run


def attention(
    block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None, *, op: Callable[..., Tensor]
) -> Tensor:
    return run(block.proj, op(block, run(block.qkv, x)), residual, slot)


def psa_block(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    x = run(block.attn, x, x if block.add else None)
    return _with_shortcut(block.ffn, x, x if block.add else None, residual, slot)


def c2psa(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    bypass, attended = run(block.cv1, x).split((block.c, block.c), 1)
    parts = Concatenation(block.cv2)
    parts.add(bypass)
    parts.add(run(block.m, attended, slot=parts.slot))
    return run(block.cv2, parts.join(), residual, slot)


def bottleneck(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    return _with_shortcut(block.cv2, run(block.cv1, x), x if block.add else None, residual, slot)


def c2f(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    parts = Concatenation(block.cv2)
    latest = parts.add_and_split(run(block.cv1, x, slot=parts.slot))
    for remaining, layer in zip(range(len(block.m), 0, -1), block.m, strict=True):
        # A convolution copies a channel slice in each direction, so a part that feeds another layer stays dense.
        latest = parts.add(run(layer, latest, slot=parts.slot if remaining == 1 else None))
    return run(block.cv2, parts.join(), residual, slot)


def c3(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    parts = Concatenation(block.cv3)
    parts.add(run(block.m, run(block.cv1, x), slot=parts.slot))
    parts.add(run(block.cv2, x, slot=parts.slot))
    return run(block.cv3, parts.join(), residual, slot)


def sppf(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None, *, op: Callable[..., Tensor]) -> Tensor:
    pooled = op(run(block.cv1, x), block.m.kernel_size, getattr(block, "n", 3))
    return _with_shortcut(block.cv2, pooled, x if getattr(block, "add", False) else None, residual, slot)


def _with_shortcut(
    layer: Any, x: Tensor, shortcut: Tensor | None, residual: Tensor | None, slot: Slot | None
) -> Tensor:
    if shortcut is not None and residual is not None:
        return residual + run(layer, x, shortcut)
    return run(layer, x, residual if shortcut is None else shortcut, slot)
