"""The trainable parameters of a module, and the leaves that stand in for them while a step is tried or captured.

Autograd ties each parameter to the stream on which it was first used, and DistributedDataParallel or a loss that is
still held keeps that tie alive. A backward pass that reached a real parameter would draw that stream into the
capture and break it. New leaves over the same memory have no such tie, and no hooks for a trial to set off.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yolo11_fast.graph.rehearsal import NotCapturableError
from yolo11_fast.graph.tensors import copy_all


class Weights:
    def __init__(self, module: nn.Module) -> None:
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        indices = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self._slots = [
            (part._parameters, name, indices[id(parameter)])
            for part in module.modules()
            for name, parameter in part._parameters.items()
            if id(parameter) in indices
        ]

    @cached_property
    def gradients(self) -> list[Tensor]:
        """Where every graph leaves its gradients."""
        return [torch.empty_like(parameter, requires_grad=False) for parameter in self.parameters]

    def values(self, casts: Mapping[int, torch.dtype]) -> list[Tensor]:
        """The parameters' values. Those in `casts` are converted together, in place of one launch each."""
        values = [parameter.detach() for parameter in self.parameters]
        converted = {index: torch.empty_like(values[index], dtype=dtype) for index, dtype in casts.items()}
        copy_all(list(converted.values()), [values[index] for index in converted])
        return [converted.get(index, value) for index, value in enumerate(values)]

    @contextmanager
    def replaced_by(self, values: Sequence[Tensor]) -> Iterator[list[nn.Parameter]]:
        leaves = [nn.Parameter(value) for value in values]
        try:
            self._install(leaves)
            yield leaves
        finally:
            self._install(self.parameters)

    def _install(self, parameters: Sequence[nn.Parameter]) -> None:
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
            for source, _ in node.next_functions:
                if hasattr(source, "variable"):
                    if (index := indices.get(id(source.variable))) is None:
                        raise NotCapturableError("it trains a tensor that it does not take from the module")
                    reached[-1].add(index)
                    used_as[index].add(node._input_metadata[0].dtype if node.name() == "ToCopyBackward0" else None)
                elif source is not None and source not in seen:
                    seen.add(source)
                    pending.append(source)
    return Usage(reached, {index: autocast for index in sorted(used_as) if autocast and used_as[index] == {autocast}})
