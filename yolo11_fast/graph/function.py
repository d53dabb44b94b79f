"""Replay of a function that needs no gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from yolo11_fast.graph.arguments import Call, StaticArguments
from yolo11_fast.graph.capture import GraphMemory
from yolo11_fast.graph.replayer import Replayer
from yolo11_fast.graph.tensors import copies
from yolo11_fast.graph.warm_up import warm_up


class Caches:
    """What swaps keep of their latest call outside any watch, such as a head's anchors. A replay leaves the same."""

    def __init__(self, module: nn.Module) -> None:
        self._entries = [
            (vars(part), name, vars(part).get(name), _version(vars(part).get(name)))
            for part in module.modules()
            for name in getattr(type(part), "_fast_unwatched", ())
        ]

    def put_back(self) -> None:
        for entries, name, value, _ in self._entries:
            entries.pop(name, None) if value is None else entries.update({name: value})

    def are_intact(self) -> bool:
        return all(
            entries.get(name) is value and _version(value) == version for entries, name, value, version in self._entries
        )


def _version(value: object) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


class _FunctionGraph:
    def __init__(self, function: Callable[..., Any], module: nn.Module, call: Call, shared: GraphMemory) -> None:
        arguments = self._arguments = StaticArguments(call)
        self.warm_up = warm_up(
            lambda: tree_leaves(call.run(function, arguments.leaves)), module, arguments, call.device
        )
        self._replay, result = shared.capture(lambda: call.run(function, arguments.leaves))
        self._outputs, self._structure = tree_flatten(result)
        self.caches = Caches(module)

    def __call__(self, call: Call) -> Any:
        self._arguments.load(call)
        self._replay()
        self.caches.put_back()
        return tree_unflatten(copies(self._outputs), self._structure)


class ReplayedFunction(Replayer[_FunctionGraph]):
    """Calls `function` without gradients: eagerly at first, then from a CUDA graph for each shape that repeats.

    Arguments and results are tensors and constants, in any nesting of tuples, lists and dictionaries. Results are
    copies, so they stay valid. Give the `module` that `function` runs, if any: a change to it drops the graphs, and
    while it has hooks there are none. A shape is captured when it has come `patience` times before.
    """

    def __init__(
        self, function: Callable[..., Any], *, module: nn.Module | None = None, max_graphs: int = 8, patience: int = 1
    ) -> None:
        super().__init__(module, max_graphs, patience)
        self._function = function
        self._left: Caches | None = None  # By the latest call.

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs, padded={})
        if self._graphs and self._left is not None and not self._left.are_intact():
            self.release()
        if (graph := self._graph_for(call)) is not None:
            self._left = graph.caches
            return graph(call)
        with self._giving_way():
            result = self._function(*args, **kwargs)
        self._left = Caches(self._module) if self._graphs else None
        return result

    def _capture(self, call: Call, shared: GraphMemory) -> _FunctionGraph:
        return _FunctionGraph(self._function, self._module, call, shared)
