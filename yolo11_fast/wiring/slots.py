"""How blocks hand results on: a residual joins the last layer, which writes where the result will be read."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolo11_fast.wiring.attachments import attachment
from yolo11_fast.wiring.inbox import exposed


class Result(NamedTuple):
    """What a layer is about to write."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    memory_format: torch.memory_format


class Place(NamedTuple):
    out: Tensor | None = None  # The memory of the result itself.
    # More memory for the result or its first channels, at its size or twice it. Only a layer that gives its result
    # an inbox has filled this.
    copy: Tensor | None = None


Slot = Callable[[Result], Place]


class Writer:
    """A module whose last layer can add a residual and write to a slot. Only our code may see what `write` returns."""

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        raise NotImplementedError

    def runs_only_our_code(self) -> bool:
        """Its children aside."""
        return True

    def writes_alone(self, x: Tensor) -> bool:
        """Whether `write` may be called on `x` from outside any block."""
        return True


def writes(module: nn.Module) -> bool:
    return isinstance(module, Writer) and not attachment(module)


def is_plain_sequence(module: nn.Module) -> bool:
    return type(module) is nn.Sequential and len(module) > 0 and not attachment(module)


def plus(result: Tensor, residual: Tensor | None) -> Tensor:
    return result if residual is None else residual + result


def run(module: nn.Module, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
    """`module(x) + residual`. The result lies in `slot` if the module can write there."""
    if writes(module):
        return module.write(x, residual, slot)  # type: ignore[operator]
    if is_plain_sequence(module):
        *first, last = module._modules.values()
        for layer in first:
            x = run(layer, x)  # type: ignore[arg-type]
        return run(last, x, residual, slot)  # type: ignore[arg-type]
    return plus(module(exposed(x)), residual)


def fill_copy(copy: Tensor, result: Tensor) -> None:
    """What a kernel does for `Place.copy`, in plain PyTorch."""
    source = result.detach()[:, : copy.shape[1]]
    if copy.shape[2] == source.shape[2]:
        copy.data.copy_(source)
    else:
        copy.data.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).copy_(source[:, :, :, None, :, None])
