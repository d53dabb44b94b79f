"""Replay of a training step's forward and backward passes."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from yolo11_fast.graph.arguments import Call, StaticArguments
from yolo11_fast.graph.pool import CudaPool
from yolo11_fast.graph.replayer import NotNowError, Replayer
from yolo11_fast.graph.step_graph import StepGraph, Turn
from yolo11_fast.graph.weights import Weights

LEAST_CAPACITY = 64
MOST_STAGED = 4
# Gradients, optimizer state and its temporaries, and a checkpoint's copy, as a multiple of the parameters' size.
# Uncaptured, they would take memory that the activations have just freed.
OPTIMIZER_MEMORY = 8


class CapturedStep(Replayer[StepGraph]):
    """Calls `function`, which runs `module` and usually a loss, from CUDA graphs once a shape has repeated.

    The results take `backward` as usual, once, and the gradients reach `module`'s parameters and their hooks.
    `padded` names the keywords or dictionary entries whose number of rows varies, each with the value of a row that
    `function` ignores.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        module: nn.Module,
        *,
        padded: Mapping[str, float] | None = None,
        max_graphs: int = 32,
    ) -> None:
        super().__init__(module, max_graphs, patience=1)
        self._function, self._padded = function, dict(padded or {})
        self._capacity = LEAST_CAPACITY
        self._staged: dict[Hashable, StaticArguments] = {}
        self._weights: Weights | None = None
        self._turns: WeakSet[Turn] = WeakSet()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs, self._padded)
        graph = self._step_graph_for(call)
        return self._function(*args, **kwargs) if graph is None else graph(call, self._turns)

    def _step_graph_for(self, call: Call) -> StepGraph | None:
        if self.failed:
            return None
        if not torch.is_grad_enabled():
            self.reason = "gradients are off"
            return None
        if self._turns:  # Any replay would overwrite the activations that are waiting.
            self.reason = "the backward pass of the last call has not run yet"
            return None
        if call.rows > self._capacity:
            self._capacity = 1 << (2 * call.rows - 1).bit_length()
            self._drop_graphs()
        return self._graph_for(call)

    def _capture(self, call: Call, pool: CudaPool) -> StepGraph | None:
        arguments = self._staged.pop(call.signature(), None)
        if arguments is None:  # Keep this batch to capture on, so that the check has another.
            if len(self._staged) >= MOST_STAGED:
                del self._staged[next(iter(self._staged))]
            self._staged[call.signature()] = StaticArguments(call, self._capacity)
            return None
        weights = self._weights = self._weights or Weights(self._module)
        graph = StepGraph(self._function, self._module, weights, arguments, call, pool)
        if pool.spare_bytes() < OPTIMIZER_MEMORY * sum(parameter.nbytes for parameter in weights.parameters):
            raise NotNowError("a graph would leave too little memory for the optimizer")
        return graph

    def _drop_graphs(self) -> None:
        super()._drop_graphs()
        self._staged, self._weights = {}, None
