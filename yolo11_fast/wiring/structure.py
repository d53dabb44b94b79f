"""The structure of YOLO's blocks, written once for reference modules, fused modules and swapped ones.

Each function takes a module with Ultralytics' child names, and returns `module(x) + residual`, in `slot` if it can.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from yolo11_fast.wiring.concatenation import Concatenation, halves, split
from yolo11_fast.wiring.slots import Place, Result, Slot, plus, run


def attention(
    block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None, *, op: Callable[..., Tensor]
) -> Tensor:
    return run(block.proj, op(block, run(block.qkv, x)), residual, slot)


def psa_block(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    x = run(block.attn, x, x if block.add else None)
    return _with_shortcut(block.ffn, x, x if block.add else None, residual, slot)


def c2psa(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    return _around_second_half(block, partial(run, block.m), x, residual, slot)


def psa(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    """YOLOv10's."""
    return _around_second_half(block, partial(_two_shortcuts, block.attn, block.ffn), x, residual, slot)


def _around_second_half(
    block: Any, inner: Callable[..., Tensor], x: Tensor, residual: Tensor | None, slot: Slot | None
) -> Tensor:
    parts = Concatenation.read_by(block.cv2)

    def first_half(result: Result) -> Place:
        return parts.copy_slot(result._replace(shape=(result.shape[0], block.c, *result.shape[2:])))

    whole = run(block.cv1, x, slot=first_half)
    bypass, attended = split(whole, (block.c, block.c))
    parts.add(bypass)
    parts.add(inner(attended, None, parts.slot))
    return run(block.cv2, parts.join(), residual, slot)


def area_block(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    return _two_shortcuts(block.attn, block.mlp, x, residual, slot)


def _two_shortcuts(first: Any, second: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    x = run(first, x, x)
    return _with_shortcut(second, x, x, residual, slot)


def bottleneck(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    return _with_shortcut(block.cv2, run(block.cv1, x), x if block.add else None, residual, slot)


def cib(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    return _with_shortcut(block.cv1, x, x if block.add else None, residual, slot)


def c2f(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    return _gather_chain(block.cv1, block.m, block.cv2, x, residual, slot, splits=True)


def elan(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    """YOLOv9's RepNCSPELAN4 and ELAN1."""
    return _gather_chain(block.cv1, (block.cv2, block.cv3), block.cv4, x, residual, slot, splits=True)


def a2c2f(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    if block.gamma is None:
        return _gather_chain(block.cv1, block.m, block.cv2, x, residual, slot, splits=False)
    gathered = _gather_chain(block.cv1, block.m, block.cv2, x, None, None, splits=False)
    return plus(x + block.gamma[None, :, None, None] * gathered, residual)


def _gather_chain(
    first: Any, chain: Sequence[Any], last: Any, x: Tensor, residual: Tensor | None, slot: Slot | None, *, splits: bool
) -> Tensor:
    """`last` reads the results of `first` and of each layer in `chain`. That starts from all or half of the first."""
    parts = Concatenation.read_by(last)
    if splits:
        latest = parts.add_and_split(run(first, x, slot=parts.slot))
    else:
        latest = parts.add(run(first, x, slot=parts.copy_slot))
    for remaining, layer in zip(range(len(chain), 0, -1), chain, strict=True):
        latest = parts.add(run(layer, latest, slot=parts.slot if remaining == 1 else parts.copy_slot))
    return run(last, parts.join(), residual, slot)


def c2(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    parts, whole = Concatenation.read_by(block.cv2), run(block.cv1, x)
    through, bypass = halves(whole)
    parts.add(run(block.m, through, slot=parts.slot))
    parts.add(bypass)
    return run(block.cv2, parts.join(), residual, slot)


def adown(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    """YOLOv9's. The concatenation is its result."""
    strided, pooled = functional.avg_pool2d(x, 2, 1).chunk(2, 1)
    parts = Concatenation(
        sum(getattr(getattr(layer, "conv", None), "out_channels", 0) for layer in (block.cv1, block.cv2))
    )
    parts.add(run(block.cv1, strided, slot=parts.slot))
    parts.add(run(block.cv2, functional.max_pool2d(pooled, 3, 2, 1), slot=parts.slot))
    return plus(parts.join(), residual)


def c3(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    parts = Concatenation.read_by(block.cv3)
    parts.add(run(block.m, run(block.cv1, x), slot=parts.slot))
    parts.add(run(block.cv2, x, slot=parts.slot))
    return run(block.cv3, parts.join(), residual, slot)


def sppf(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None, *, op: Callable[..., Tensor]) -> Tensor:
    pooled = op(run(block.cv1, x), block.m.kernel_size, getattr(block, "n", 3))
    return _with_shortcut(block.cv2, pooled, x if getattr(block, "add", False) else None, residual, slot)


def spp_elan(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None, *, op: Callable[..., Tensor]) -> Tensor:
    """YOLOv9's, whose three pools are alike."""
    return run(block.cv5, op(run(block.cv1, x), block.cv2.kernel_size, 3), residual, slot)


def _with_shortcut(
    layer: Any, x: Tensor, shortcut: Tensor | None, residual: Tensor | None, slot: Slot | None
) -> Tensor:
    if shortcut is not None and residual is not None:
        return residual + run(layer, x, shortcut)
    return run(layer, x, residual if shortcut is None else shortcut, slot)
