"""Replay of a function that needs no gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from yolo11_fast.graph.arguments import Call, StaticArguments
from yolo11_fast.graph.pool import CudaPool
from yolo11_fast.graph.rehearsal import rehearse
from yolo11_fast.graph.replayer import Replayer
from yolo11_fast.graph.tensors import copies


class _FunctionGraph:
    def __init__(self, function: Callable[..., Any], module: nn.Module, call: Call, pool: CudaPool) -> None:
        arguments = self._arguments = StaticArguments(call)
        self.rehearsal = rehearse(
            lambda: tree_leaves(call.run(function, arguments.leaves)), module, arguments, call.device
        )
        self._replay, result = pool.capture(lambda: call.run(function, arguments.leaves))
        self._outputs, self._structure = tree_flatten(result)

    def __call__(self, call: Call) -> Any:
        self._arguments.load(call)
        self._replay()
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

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs, padded={})
        graph = self._graph_for(call)
        return self._function(*args, **kwargs) if graph is None else graph(call)

    def _capture(self, call: Call, pool: CudaPool) -> _FunctionGraph:
        return _FunctionGraph(self._function, self._module, call, pool)
