"""Copies of many tensors in few launches."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def layout(tensor: Tensor) -> tuple[int, ...]:
    """The strides that matter: a dimension of size 1 may have any."""
    if 1 not in tensor.shape:
        return tensor.stride()
    return tuple([stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1])


def same_layout(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one shape are laid out alike, as the multi-tensor kernels need."""
    return first.stride() == second.stride() or layout(first) == layout(second)


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """One odd dtype or layout makes a multi-tensor copy take a launch for every tensor, so like goes with like."""
    groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        group = groups[target.dtype, source.dtype, same_layout(target, source)]
        group[0].append(target)
        group[1].append(source)
    for group_targets, group_sources in groups.values():
        if len(group_targets) == 1:
            group_targets[0].copy_(group_sources[0])
        else:
            torch._foreach_copy_(group_targets, group_sources)


def copies(leaves: Sequence[Any], memory_format: torch.memory_format = torch.preserve_format) -> list[Any]:
    """New tensors with the same values and no history. Other leaves pass through."""
    fresh = [
        torch.empty_like(leaf, memory_format=memory_format) if isinstance(leaf, Tensor) else leaf for leaf in leaves
    ]
    copy_all(tensors_in(fresh), tensors_in(leaves))
    return fresh


def tensors_in(leaves: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def images_in(memory_format: torch.memory_format, leaves: Sequence[Any]) -> list[Any]:
    """The leaves, with each batch of images or feature maps in that format."""
    return [
        leaf.contiguous(memory_format=memory_format) if isinstance(leaf, Tensor) and leaf.ndim == 4 else leaf
        for leaf in leaves
    ]
