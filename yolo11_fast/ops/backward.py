"""What the ops' backward passes need when autograd is used in a less usual way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.versions import is_compiling

Tensors = Sequence[Tensor | None]


def save_with_layouts(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.layouts = None if is_compiling() else [None if tensor is None else tensor.stride() for tensor in tensors]


def saved_in_their_layouts(ctx: Any) -> Sequence[Any]:
    """Hooks on saved tensors, as in `save_on_cpu`, may return them with other strides than a kernel needs."""
    if ctx.layouts is None:
        return ctx.saved_tensors
    return [
        tensor
        if tensor is None or tensor.stride() == strides or 0 in strides
        else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        for tensor, strides in zip(ctx.saved_tensors, ctx.layouts, strict=True)
    ]


def needs_history() -> bool:
    """In a backward pass: whether `create_graph` was asked for. A kernel's gradients could not be differentiated."""
    return not is_compiling() and torch.is_grad_enabled()


def gradients_by_twin(twin: Callable[..., Tensor], inputs: Tensors, gradient: Tensor) -> list[Tensor | None]:
    """The gradients of `inputs`, with their history, from a forward pass that is run again in plain PyTorch."""
    # One input may have been made from another. Autograd stops at these views, so that it counts no path twice.
    views = [tensor.view_as(tensor) if tensor is not None and tensor.requires_grad else tensor for tensor in inputs]
    wanted = {index: view for index, view in enumerate(views) if view is not None and view.requires_grad}
    if not wanted:
        return [None] * len(inputs)
    with torch.autocast(gradient.device.type, enabled=False):
        found = torch.autograd.grad(twin(*views), [*wanted.values()], gradient, create_graph=True, allow_unused=True)
    by_index = dict(zip(wanted, found, strict=True))
    return [by_index.get(index) for index in range(len(inputs))]
