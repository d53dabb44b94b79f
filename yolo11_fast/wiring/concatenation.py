"""Concatenations and splits along the channels that move no memory."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.versions import is_compiling
from yolo11_fast.wiring.attachments import attachment
from yolo11_fast.wiring.inbox import Inbox, halved, hand_back, inbox_of, with_inbox
from yolo11_fast.wiring.slots import Place, Result, fill_copy, writes


class Concatenation:
    """Gathered part by part. A part that was written to one of its slots is not copied."""

    def __init__(self, width: int) -> None:
        """It has slots only as far as the expected `width` allows, and is right whatever that is."""
        self._width = 0 if is_compiling() else width
        self._parts: list[tuple[Tensor, int]] = []  # Each with its scale.
        self._whole: tuple[Tensor, int] | None = None  # A part that was split, and the index of its first half.
        self._filled = 0
        self._buffer: Tensor | None = None
        self._reserved: list[range] = []

    @staticmethod
    def read_by(reader: Any) -> "Concatenation":
        """It has no slots if other code than ours could write to it, since its parts may be saved for backward."""
        while writes(reader) and reader.runs_only_our_code() and reader._modules:
            reader = reader._modules.get("conv") or next(iter(reader._modules.values()))
            if type(reader) is nn.Conv2d and not attachment(reader):
                return Concatenation(reader.in_channels)
        return Concatenation(0)

    def slot(self, result: Result) -> Place:
        """For the next part."""
        return Place(out=self.reserve(result))

    def copy_slot(self, result: Result) -> Place:
        """For a next part that a convolution reads too. cuDNN would copy a slice in each direction."""
        return Place(copy=self.reserve(result))

    def reserve(self, result: Result, *, at_end: bool = False, scale: int = 1) -> Tensor | None:
        """The memory of the next part or of the last one, which is `result` enlarged `scale` times."""
        batch, channels, height, width = result.shape
        shape = batch, self._width, scale * height, scale * width
        start = self._width - channels if at_end else self._filled
        if start < 0 or start + channels > self._width:
            return None
        if self._buffer is None:
            self._buffer = torch.empty(
                shape, dtype=result.dtype, device=result.device, memory_format=result.memory_format
            )
        overlaps = any(taken.start < start + channels and start < taken.stop for taken in self._reserved)
        if overlaps or (self._buffer.shape, self._buffer.dtype, self._buffer.device) != (shape, *result[1:3]):
            return None
        self._reserved.append(range(start, start + channels))
        return self._buffer[:, start : start + channels]

    def add(self, part: Tensor, scale: int = 1) -> Tensor:
        """Add `part`, enlarged `scale` times by repeating its pixels."""
        self._parts.append((part, scale))
        self._filled += part.shape[1]
        return part

    def add_and_split(self, part: Tensor) -> Tensor:
        """Add `part`, and return its second half."""
        first, second = part.chunk(2, 1) if inbox_of(part) is None else halves(part)
        self._whole = part, len(self._parts)
        self.add(first)
        return self.add(second)

    def join(self) -> Tensor:
        if self._buffer is None or self._filled != self._width or not all(map(self._fits, self._parts)):
            return torch.cat([part if scale == 1 else enlarged(part, scale) for part, scale in self._parts], 1)
        parts = [part for part, _ in self._parts]
        if self._whole is not None:
            whole, index = self._whole
            if inbox_of(parts[index + 1]):  # No hook can be waiting for the half's share of the gradient.
                parts[index : index + 2] = [whole]
        return _Join.apply(self._buffer, self._reserved, *parts)

    def _fits(self, entry: tuple[Tensor, int]) -> bool:
        (part, scale), buffer = entry, self._buffer
        assert buffer is not None
        same_size = (len(part), *(scale * side for side in part.shape[2:])) == (len(buffer), *buffer.shape[2:])
        return same_size and (part.dtype, part.device) == (buffer.dtype, buffer.device)


def enlarged(image: Tensor, scale: int) -> Tensor:
    with torch.autocast(image.device.type, enabled=False):  # It would widen values that are only copied.
        return nn.functional.interpolate(image, scale_factor=scale)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, reserved: list[range], *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shapes, ctx.inboxes = [part.shape for part in parts], [inbox_of(part) for part in parts]
        for part, inbox, span in zip(parts, ctx.inboxes, _spans(ctx.shapes), strict=True):
            place = buffer[:, span.start : span.stop]
            is_there = place.data_ptr() == part.data_ptr() and place.stride() == part.stride()
            if not is_there and not (inbox and span in reserved):
                fill_copy(place, part)
        return buffer.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for index, (shape, inbox, span) in enumerate(zip(ctx.shapes, ctx.inboxes, _spans(ctx.shapes), strict=True), 2):
            if gradient is not None and ctx.needs_input_grad[index]:
                kept = hand_back(inbox, gradient[:, span.start : span.stop])
                gradients[index] = None if kept is None else halved(kept, shape)
        return tuple(gradients)


def _spans(shapes: Sequence[torch.Size]) -> list[range]:
    ends = accumulate(shape[1] for shape in shapes)
    return [range(end - shape[1], end) for end, shape in zip(ends, shapes, strict=True)]


def halves(whole: Tensor) -> Sequence[Tensor]:
    return split(whole, ((whole.shape[1] + 1) // 2, whole.shape[1] // 2))


def split(whole: Tensor, widths: tuple[int, int]) -> Sequence[Tensor]:
    """Two runs of its channels. Their gradients are never put together, if `whole` has an inbox."""
    if (inbox := inbox_of(whole)) is None:
        return whole.split(widths, 1)
    inboxes = Inbox(), Inbox()
    return list(map(with_inbox, _Split.apply(whole, widths, inbox, inboxes), inboxes))


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, widths: tuple[int, int], inbox: Inbox, inboxes: Sequence[Inbox]) -> Any:
        ctx.set_materialize_grads(False)
        ctx.starts, ctx.inbox, ctx.inboxes = (0, widths[0]), inbox, inboxes
        return tuple(part.detach() for part in whole.split(widths, 1))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        for start, inbox, gradient in zip(ctx.starts, ctx.inboxes, gradients, strict=True):
            ctx.inbox.pieces.extend((piece, start + at) for piece, at in inbox.drain(gradient))
        return None, None, None, None
