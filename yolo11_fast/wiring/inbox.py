"""Lets the readers of a layer's result hand their gradients straight to that layer.

Autograd would add them up first, in three memory passes and a launch for each reader. The layer's kernel adds them as
it loads them, or one reader's kernel adds the others' to its own.

A hook on the tensor would miss such gradients. So a result has an inbox only while no code but ours has seen it: call
`exposed` on whatever goes to other code, at any time before the backward pass.
"""

from typing import TypeVar

import torch
from torch import Tensor

Anything = TypeVar("Anything")
# A gradient and the first of the channels that it is for. It has the result's height and width, or twice them.
Piece = tuple[Tensor, int]
_ATTRIBUTE = "_gradient_inbox"


class Inbox:
    def __init__(self) -> None:
        self.is_open = True
        self.written: torch.cuda.Event | None = None  # See `forks`.
        self._pieces: list[Piece] = []
        self._backward_pass = -1

    @property
    def pieces(self) -> list[Piece]:
        """Those of this backward pass. An earlier one may have stopped short of the layer."""
        if self._backward_pass != (current := torch._C._current_graph_task_id()):
            self._pieces, self._backward_pass = [], current
        return self._pieces

    def drain(self, from_autograd: Tensor | None) -> list[Piece]:
        pieces, self._pieces = self.pieces, []
        return pieces if from_autograd is None else [(from_autograd, 0), *pieces]


def with_inbox(result: Tensor, inbox: Inbox) -> Tensor:
    setattr(result, _ATTRIBUTE, inbox)
    return result


def inbox_of(tensor: object) -> Inbox | None:
    return getattr(tensor, _ATTRIBUTE, None)


def exposed(value: Anything) -> Anything:
    """`value`, a tensor or a list of them, made fit for code that is not ours."""
    for tensor in value if isinstance(value, list) else (value,):
        if (inbox := inbox_of(tensor)) is not None:
            inbox.is_open = False
            delattr(tensor, _ATTRIBUTE)
    return value


def hand_back(inbox: Inbox | None, gradient: Tensor) -> Tensor | None:
    """What a reader's backward pass returns to autograd, in place of `gradient`."""
    if inbox is None or not inbox.is_open:
        return gradient
    inbox.pieces.append((gradient, 0))
    return None


def total_of(pieces: list[Piece], shape: torch.Size) -> Tensor:
    """Their sum in plain PyTorch."""
    pad = torch.nn.functional.pad
    first, *others = (
        halved(piece, shape)
        if piece.shape[1] == shape[1]
        else pad(piece, (0, 0, 0, 0, at, shape[1] - at - piece.shape[1]))
        for piece, at in pieces
    )
    return sum(others, first)


def halved(gradient: Tensor, shape: torch.Size) -> Tensor:
    """The gradient of a map of `shape`, from that of its copy at the same size or at twice it."""
    return gradient if gradient.shape == shape else torch.nn.functional.avg_pool2d(gradient, 2, divisor_override=1)
