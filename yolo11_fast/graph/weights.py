"""The trainable parameters of a module, and the leaves that stand in for them in warm-up, checks and captures.

Autograd ties each parameter to the stream on which it was first used, and DistributedDataParallel or a loss that is
still held keeps that tie alive. A backward pass that reached a real parameter would draw that stream into the
capture and break it. New leaves over the same memory have no such tie, and no hooks for a check to set off.
"""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yolo11_fast.graph.tensors import copy_all
from yolo11_fast.graph.warm_up import refusal


class Weights:
    """With `channels_last`, the leaves of convolutions have that format, whatever the parameters have.

    Converting the parameters themselves would break code that takes views of them, as Ultralytics 8.3 does.
    """

    def __init__(self, module: nn.Module, *, channels_last: bool = False) -> None:
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        indices = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self._slots = [
            (part._parameters, name, indices[id(parameter)])
            for part in module.modules()
            for name, parameter in part._parameters.items()
            if id(parameter) in indices
        ]
        # Weights that differ only in their number of filters are stacked, and change format in one launch.
        stacks = defaultdict(list)
        for index, weight in enumerate(self.parameters):
            if channels_last and weight.ndim == 4 and not weight.is_contiguous(memory_format=torch.channels_last):
                stacks[weight.shape[1:], weight.dtype].append(index)
        self._stacks = list(stacks.values())

    @property
    def changes_format(self) -> bool:
        return bool(self._stacks)

    def _new_stack(self, indices: list[int], dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        first, filters = self.parameters[indices[0]], sum(len(self.parameters[index]) for index in indices)
        return torch.empty(filters, *first.shape[1:], device=first.device, dtype=dtype or first.dtype, **options)

    def _parts(self, stack: Tensor, indices: list[int]) -> dict[int, Tensor]:
        return dict(zip(indices, stack.split([len(self.parameters[index]) for index in indices]), strict=True))

    @cached_property
    def _stacked_gradients(self) -> list[Tensor]:
        return list(map(self._new_stack, self._stacks))

    @cached_property
    def gradients(self) -> list[Tensor]:
        """Where every graph leaves its gradients."""
        parts = ChainMap(*map(self._parts, self._stacked_gradients, self._stacks))
        return [
            parts[index] if index in parts else torch.empty_like(parameter, requires_grad=False)
            for index, parameter in enumerate(self.parameters)
        ]

    def store(self, indices: Sequence[int], gradients: Sequence[Tensor]) -> None:
        """Copy the gradients of these leaves into `gradients`."""
        stacks = [self._new_stack(stack, memory_format=torch.channels_last) for stack in self._stacks]
        parts = ChainMap(*map(self._parts, stacks, self._stacks))
        if untrained := [parts[index] for index in parts.keys() - {*indices}]:
            torch._foreach_zero_(untrained)
        copy_all([parts.get(index, self.gradients[index]) for index in indices], gradients)
        for target, stack in zip(self._stacked_gradients, stacks, strict=True):
            target.copy_(stack)

    def values(self, casts: Mapping[int, torch.dtype]) -> list[Tensor]:
        """The parameters' values. Those in `casts` are converted together, in place of one launch each."""
        values = [parameter.detach() for parameter in self.parameters]
        stacks = [
            (self._new_stack(members, dtype), members)
            for stack in self._stacks
            for dtype in dict.fromkeys(map(casts.get, stack))
            for members in [[index for index in stack if casts.get(index) == dtype]]
        ]
        converted = dict(ChainMap(*starmap(self._parts, stacks)))
        for index in sorted(casts.keys() - converted):
            converted[index] = torch.empty_like(values[index], dtype=casts[index])
        copy_all(list(converted.values()), [values[index] for index in converted])
        for stack, members in stacks:
            converted |= self._parts(stack.contiguous(memory_format=torch.channels_last), members)
        return [converted.get(index, value) for index, value in enumerate(values)]

    @contextmanager
    def replaced_by(self, values: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Values that need no gradient yet become leaves."""
        leaves = [value if value.requires_grad else nn.Parameter(value) for value in values]
        try:
            self._install(leaves)
            yield leaves
        finally:
            self._install(self.parameters)

    def _install(self, parameters: Sequence[Any]) -> None:
        for holder, name, index in self._slots:
            holder[name] = parameters[index]


class Usage(NamedTuple):
    reached: list[set[int]]  # For each output, the leaves that it depends on.
    casts: dict[int, torch.dtype]  # The leaves that are used only after a cast to the autocast dtype.


def find_usage(outputs: Sequence[Tensor], leaves: Sequence[Tensor], autocast: torch.dtype | None) -> Usage:
    """Read from the autograd graph how `outputs` use `leaves`."""
    indices = {id(leaf): index for index, leaf in enumerate(leaves)}
    reached: list[set[int]] = []
    used_as: dict[int, set[torch.dtype | None]] = defaultdict(set)
    for output in outputs:
        reached.append(set())
        root: Any = output.view_as(output).grad_fn
        pending, seen = [root], {root}
        while pending:
            node = pending.pop()
            if node.name() == "CheckpointFunctionBackward":
                raise refusal("a layer uses reentrant checkpointing", "With use_reentrant=False it can be captured.")
            for source, _ in node.next_functions:
                if hasattr(source, "variable"):
                    if (index := indices.get(id(source.variable))) is None:
                        raise refusal("it trains a tensor that it does not take from the module")
                    reached[-1].add(index)
                    used_as[index].add(node._input_metadata[0].dtype if node.name() == "ToCopyBackward0" else None)
                elif source is not None and source not in seen:
                    seen.add(source)
                    pending.append(source)
    return Usage(reached, {index: autocast for index in sorted(used_as) if autocast and used_as[index] == {autocast}})
