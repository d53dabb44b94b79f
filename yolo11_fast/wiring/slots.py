"""How blocks hand results on: a residual joins the last layer, and parts are written where they concatenate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.versions import is_compiling
from yolo11_fast.wiring.attachments import attachment
from yolo11_fast.wiring.layout import memory_format_of

# Given a tensor like the result, the memory to write that result to, if there is any.
Slot = Callable[[Tensor], Tensor | None]


class Writer:
    """A module whose last layer can add a residual and write to a slot."""

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        raise NotImplementedError


def plus(result: Tensor, residual: Tensor | None) -> Tensor:
    return result if residual is None else residual + result


def run(module: nn.Module, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
    """`module(x) + residual`. The result lies in `slot` if the module can write there."""
    if isinstance(module, Writer):
        if not attachment(module):
            return module.write(x, residual, slot)
    elif type(module) is nn.Sequential and len(module) and not attachment(module):
        *first, last = module
        for layer in first:
            x = run(layer, x)
        return run(last, x, residual, slot)
    return plus(module(x), residual)


class Concatenation:
    """The input of a Conv block, gathered part by part along the channels. Parts written to `slot` are not copied."""

    def __init__(self, consumer: Any) -> None:
        conv = getattr(consumer, "conv", None)
        # Only then is the gradient of the whole a fresh tensor that no one else sees, which `add_and_split` adds to.
        private = isinstance(consumer, Writer) and type(conv) is nn.Conv2d
        private = private and not attachment(consumer) and not attachment(consumer.conv)
        self.width: int = consumer.conv.in_channels if private and not is_compiling() else 0
        self.filled = 0
        self.parts: list[Tensor] = []
        self.buffer: Tensor | None = None

    def slot(self, like: Tensor) -> Tensor | None:
        batch, channels, *size = like.shape
        if self.filled + channels > self.width:
            return None
        if self.buffer is None:
            shape = (batch, self.width, *size)
            self.buffer = torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format_of(like))
        return self.buffer[:, self.filled : self.filled + channels] if self._fits(like) else None

    def _fits(self, part: Tensor) -> bool:
        return self.buffer is not None and part.dtype == self.buffer.dtype and part.shape[2:] == self.buffer.shape[2:]

    def add(self, part: Tensor) -> Tensor:
        self.parts.append(part)
        self.filled += part.shape[1]
        return part

    def add_and_split(self, part: Tensor) -> Tensor:
        """Add `part`, and return its second half."""
        if self.buffer is None:
            first, second = part.chunk(2, 1)
            self.add(first)
            return self.add(second)
        whole, second = _WholeAndSecondHalf.apply(part)
        self.add(whole)
        return second

    def join(self) -> Tensor:
        if self.filled == self.width and all(self._fits(part) for part in self.parts):
            return _Join.apply(self, *self.parts)
        return torch.cat(self.parts, 1)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, concatenation: Concatenation, *parts: Tensor) -> Tensor:
        assert concatenation.buffer is not None
        ctx.widths = [part.shape[1] for part in parts]
        for place, part in zip(concatenation.buffer.split(ctx.widths, 1), parts, strict=True):
            if part.data_ptr() != place.data_ptr():
                place.copy_(part)
        return concatenation.buffer.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split(ctx.widths, 1)


class _WholeAndSecondHalf(torch.autograd.Function):
    """Autograd would add the halves' gradients and then concatenate them: seven passes over a half, for three here."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor) -> tuple[Tensor, Tensor]:
        return whole.detach(), whole.chunk(2, 1)[1].detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_whole: Tensor, of_half: Tensor) -> Tensor:
        of_whole[:, -of_half.shape[1] :] += of_half
        return of_whole
