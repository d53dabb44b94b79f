"""Replay of a training step's forward and backward passes."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from yolo11_fast.graph.arguments import Call, StaticArguments
from yolo11_fast.graph.capture import GraphMemory
from yolo11_fast.graph.check import differentiable, drawing_from
from yolo11_fast.graph.inner_outputs import Gradients
from yolo11_fast.graph.replayer import NO_ROOM, Replayer
from yolo11_fast.graph.step_graph import Homes, StepGraph, Turn
from yolo11_fast.graph.tensors import tensors_in
from yolo11_fast.graph.warm_up import restoring
from yolo11_fast.graph.weights import Weights
from yolo11_fast.guard import memory
from yolo11_fast.guard.verdict import Declined, is_out_of_memory, unchecked, unsupported
from yolo11_fast.guard.watch import Watch
from yolo11_fast.versions import autocast_dtype

LEAST_CAPACITY = 64
MOST_STAGED = 4
# Gradients, optimizer state and its temporaries, and a checkpoint's copy, as a multiple of the parameters' size.
# Uncaptured, they would take memory that the activations have just freed.
OPTIMIZER_MEMORY = 8
# What an uncaptured backward pass may need besides, as a share of what its forward pass has saved.
BACKWARD_MEMORY = 0.5
# A replay is issued in far less time than it runs, and each step that waits its turn holds its batch's pinned memory.
MOST_STEPS_AHEAD = 3


class CapturedStep(Replayer[StepGraph]):
    """Calls `function`, which runs `module` and usually a loss, from CUDA graphs once a shape has repeated.

    The results take `backward` as usual, once, and the gradients reach `module`'s parameters and their hooks.
    `padded` names the keywords or dictionary entries whose number of rows varies, each with the value of a row that
    `function` ignores. With `channels_last`, the graphs convolve in that format, whatever the module's own.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        module: nn.Module,
        *,
        padded: Mapping[str, float] | None = None,
        max_graphs: int = 32,
        channels_last: bool = False,
    ) -> None:
        super().__init__(module, max_graphs, patience=1)
        self._function, self._padded = function, dict(padded or {})
        self._capacity = LEAST_CAPACITY
        self._staged: dict[Hashable, StaticArguments] = {}
        self._weights: Weights | None = None
        self._turns: WeakSet[Turn] = WeakSet()
        self._channels_last = channels_last
        self._queued: deque[torch.cuda.Event] = deque()
        # For each parameter, a tensor that is to be its `grad` if it has none, such as a part of DDP's bucket.
        self.gradient_homes: Homes = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs, self._padded)
        graph = self._step_graph_for(call)
        return self._uncaptured(self._function, *args, **kwargs) if graph is None else self._replay(graph, call)

    def _uncaptured(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (device := self._device) is None:
            return function(*args, **kwargs)
        before = torch.cuda.memory_allocated(device)
        with self._giving_way():
            result = function(*args, **kwargs)
        needed = BACKWARD_MEMORY * (torch.cuda.memory_allocated(device) - before)
        while memory.spare_bytes(device) < needed and memory.give_back():
            pass
        return result

    def _replay(self, graph: StepGraph, call: Call) -> Any:
        if len(self._queued) >= MOST_STEPS_AHEAD and not (oldest := self._queued.popleft()).query():
            oldest.synchronize()
        self._queued.append(torch.cuda.current_stream(call.device).record_event())
        random_state = torch.cuda.get_rng_state(call.device) if graph.warm_up.draws else None
        turn = Turn(self.gradient_homes, partial(self._recompute, call, autocast_dtype(call.device), random_state))
        self._turns.add(turn)
        return graph(call, turn)

    def _recompute(
        self,
        call: Call,
        dtype: torch.dtype | None,
        random_state: Tensor | None,
        parameters: Sequence[Tensor],
        incoming: Gradients,
        of_outputs: Sequence[int] = (),
    ) -> Gradients:
        """A backward pass that no graph can give, from a forward pass that is run again and leaves no trace.

        It gives the gradients of `parameters`, or else of the outputs at the places `of_outputs`.
        """
        self.release()
        cause = "its backward pass runs twice, or with create_graph"
        if of_outputs:
            cause = "the gradient of a result that others are made from is hooked or asked for"
        self.failed, self.verdict = True, self.verdict if self.failed else unsupported(cause)
        weights, create_graph = Weights(self._module), torch.is_grad_enabled()
        with (
            torch.enable_grad(),
            restoring(Watch(self._module).statistics(call.device)),
            drawing_from(call.device, random_state),
            weights.replaced_by([weight.view_as(weight) for weight in weights.parameters]) as views,  # Without hooks.
        ):
            with torch.autocast(call.device.type, dtype, dtype is not None):
                outputs = differentiable(tree_leaves(call.run(self._function)))
            view_of: dict[Tensor, Tensor] = dict(zip(weights.parameters, views, strict=True))
            used = [place for place, gradient in enumerate(incoming) if gradient is not None]
            return torch.autograd.grad(
                [outputs[place] for place in used],
                [outputs[place] for place in of_outputs] or [view_of[parameter] for parameter in parameters],
                tensors_in(incoming),
                create_graph=create_graph,
                allow_unused=True,
                materialize_grads=bool(of_outputs),
            )

    def _step_graph_for(self, call: Call) -> StepGraph | None:
        if self.failed:
            return None
        if not torch.is_grad_enabled():
            self.verdict = unchecked("gradients are off")
            return None
        if self._turns:  # Any replay would overwrite the activations that are waiting.
            self.verdict = unchecked("the backward pass of the last call has not run yet")
            return None
        if call.rows > self._capacity:
            self._capacity = 1 << (2 * call.rows - 1).bit_length()
            self._drop_graphs()
        return self._graph_for(call)

    def _capture(self, call: Call, shared: GraphMemory) -> StepGraph | None:
        arguments = self._staged.pop(call.signature(), None)
        if arguments is None:  # Keep this batch to capture on, so that the check has another.
            if len(self._staged) >= MOST_STAGED:
                del self._staged[next(iter(self._staged))]
            self._staged[call.signature()] = StaticArguments(call, self._capacity)
            return None
        weights = self._weights = self._weights or Weights(self._module, channels_last=self._channels_last)
        if weights.changes_format:
            arguments.lay_out(torch.channels_last)
        try:
            graph = StepGraph(self._function, self._module, weights, arguments, call, shared)
        except RuntimeError as error:
            if not weights.changes_format or shared.is_broken or is_out_of_memory(error):
                raise
            self._channels_last = False  # A layer takes a view that only the module's own format allows.
            self._drop_graphs()
            return None
        memory.hold(self, memory.Use.GRAPHS, shared.reserved_bytes, call.device)
        if memory.spare_bytes(call.device) < OPTIMIZER_MEMORY * sum(weight.nbytes for weight in weights.parameters):
            shared.is_broken = True  # It has grown, and cannot shrink.
            raise Declined(NO_ROOM)
        return graph

    def _drop_graphs(self) -> None:
        super()._drop_graphs()
        self._staged, self._weights = {}, None
