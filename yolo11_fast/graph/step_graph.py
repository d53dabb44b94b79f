"""A forward and a backward graph behind one autograd node."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, is_, not_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from yolo11_fast.graph.arguments import Call, StaticArguments
from yolo11_fast.graph.capture import GraphMemory
from yolo11_fast.graph.check import PassCheck, differentiable, differentiate, incoming_gradient
from yolo11_fast.graph.inner_outputs import Flow, Gradients, LaterStage, stages_of
from yolo11_fast.graph.tensors import copies, copy_all, tensors_in
from yolo11_fast.graph.warm_up import refusal, warm_up
from yolo11_fast.graph.weights import Usage, Weights, find_usage
from yolo11_fast.ops.side_stream import gradients_of
from yolo11_fast.versions import autocast_dtype

DISAGREED = "the replayed graph disagreed with the uncaptured step"

_grad, _hooks, _later_hooks = map(attrgetter, ("grad", "_backward_hooks", "_post_accumulate_grad_hooks"))

Homes = Mapping[Tensor, Tensor]


class Turn:
    """Lives from a replay of a forward graph until its backward pass has run, or no longer can."""

    def __init__(self, homes: Homes, recompute: Callable[..., Gradients]) -> None:
        self.homes, self.recompute = homes, recompute


class StepGraph:
    """Warms up and captures on what `arguments` hold, and is checked on `call`, which has other values."""

    def __init__(
        self,
        function: Callable[..., Any],
        module: nn.Module,
        weights: Weights,
        arguments: StaticArguments,
        call: Call,
        shared: GraphMemory,
    ) -> None:
        self._weights, self._arguments = weights, arguments
        self._usage = Usage([], {})
        run = partial(call.run, function, arguments.leaves)
        self.warm_up = warm_up(partial(self._warm_up_pass, run, call.device), module, arguments, call.device)
        self._trained = sorted(set().union(*self._usage.reached))
        self.parameters = [weights.parameters[index] for index in self._trained]
        self._gradients = [weights.gradients[index] for index in self._trained]
        check = PassCheck(function, module, weights, call, self.warm_up.draws)
        check.usable_scales()  # This runs the uncaptured pass, before the graphs take the memory for it.
        self._capture(run, shared)
        check.verdict(partial(self._replayed_pass, call), DISAGREED).require()

    def _warm_up_pass(self, run: Callable[[], Any], device: torch.device) -> list[Any]:
        with self._weights.replaced_by(self._weights.values(self._usage.casts)) as leaves:
            result = tree_leaves(run())
            if not (outputs := differentiable(result)):
                raise refusal("nothing that it returns needs a gradient")
            if not self._usage.reached:
                self._usage = find_usage(outputs, leaves, autocast_dtype(device))
            differentiate(outputs, leaves, [torch.zeros_like(output) for output in outputs])
        return result

    def _capture(self, run: Callable[[], Any], shared: GraphMemory) -> None:
        with ExitStack() as stack:

            def forward() -> tuple[list[Tensor], Any]:
                return stack.enter_context(self._weights.replaced_by(self._weights.values(self._usage.casts))), run()

            def backward() -> None:
                trained = [leaves[index] for index in self._trained]
                with torch.autocast("cuda", enabled=False):
                    self._weights.store(
                        self._trained, gradients_of(outputs, trained, self._incoming, shared.side_stream)
                    )

            self._replay_forward, (leaves, result) = shared.capture(forward)
            result, self._structure = tree_flatten(result)
            outputs = differentiable(result)
            self._stages = stages_of(outputs)
            self._incoming = [torch.zeros_like(output) for output in outputs]
            self._replay_backward, _ = shared.capture(backward)
        self._is_differentiable = [isinstance(leaf, Tensor) and leaf.requires_grad for leaf in result]
        self._result = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in result]

    def _replayed_pass(self, call: Call, scale: float) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        outputs = tensors_in(self._forward(call))
        copy_all(self._incoming, [incoming_gradient(buffer, scale) for buffer in self._incoming])
        torch._foreach_zero_(self._weights.gradients)  # For those that this graph does not train.
        self._replay_backward()
        return outputs, self._weights.gradients

    def _forward(self, call: Call) -> list[Any]:
        self._arguments.load(call)
        self._replay_forward()
        return copies(self._result, torch.contiguous_format if self._weights.changes_format else torch.preserve_format)

    def __call__(self, call: Call, turn: Turn) -> Any:
        result = self._forward(call)
        outputs = [leaf for leaf, wanted in zip(result, self._is_differentiable, strict=True) if wanted]
        (first, *later), flow = self._stages, Flow(len(outputs), turn.recompute)
        own = {place: outputs[place] for place in first}
        by_place = dict(zip(first, _JoinAutograd.apply(self, turn, flow, own, *self.parameters), strict=True))
        for places in later:
            own = {place: outputs[place] for place in places}
            by_place.update(zip(places, LaterStage.apply(flow, own, [*by_place], *by_place.values()), strict=True))
        joined = (by_place[place] for place in range(len(outputs)))
        leaves = [
            next(joined) if wanted else leaf for leaf, wanted in zip(result, self._is_differentiable, strict=True)
        ]
        return tree_unflatten(leaves, self._structure)

    def backward(self, incoming: Sequence[Tensor | None], homes: Homes) -> list[Tensor | None]:
        """Replay, and return what autograd should get for each parameter."""
        for buffer, gradient in zip(self._incoming, incoming, strict=True):
            buffer.zero_() if gradient is None else buffer.copy_(gradient)
        self._replay_backward()
        wanted: Sequence[int] = range(len(self._trained))
        parameters, gradients = self.parameters, self._gradients
        if any(gradient is None for gradient in incoming):  # What only an unused output depends on gets no gradient.
            used = [
                leaves for leaves, gradient in zip(self._usage.reached, incoming, strict=True) if gradient is not None
            ]
            reached = set().union(*used)
            wanted = [place for place, index in enumerate(self._trained) if index in reached]
            parameters, gradients = [parameters[place] for place in wanted], [gradients[place] for place in wanted]
        if _nobody_listens(parameters):
            _accumulate(parameters, gradients, homes)
            return [None] * len(self._trained)
        # Autograd keeps what it is given as `grad`, so it must not get the buffers that the next replay fills.
        fresh = dict(zip(wanted, _duplicates(gradients), strict=True))
        return [fresh.get(place) for place in range(len(self._trained))]


class _JoinAutograd(torch.autograd.Function):
    """The first stage of the outputs, and usually the only one."""

    @staticmethod
    def forward(ctx: Any, graph: StepGraph, turn: Turn, flow: Flow, own: dict[int, Tensor], *parameters: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.graph, ctx.turn, ctx.flow, ctx.places, ctx.parameters = graph, turn, flow, list(own), graph.parameters
        return tuple(own.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        # A loss that is kept must not keep the graph's memory, nor its batch.
        graph, turn, flow, recompute, ctx.graph, ctx.turn = (
            ctx.graph,
            ctx.turn,
            ctx.flow,
            ctx.flow.recompute,
            None,
            None,
        )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            flow.recompute = None
        if recompute is None:
            raise RuntimeError("a second backward pass needs retain_graph=True in the first")
        flow.receive(ctx.places, gradients)
        incoming = flow.drain()
        # A replay overwrites its activations, and gives gradients that have no history.
        if graph is not None and not (torch.is_grad_enabled() or flow.was_recomputed):
            return None, None, None, None, *graph.backward(incoming, turn.homes)
        return None, None, None, None, *recompute(ctx.parameters, incoming)


def _nobody_listens(parameters: Sequence[Tensor]) -> bool:
    """Whether autograd would only add these parameters' gradients to `grad`, where DDP's reducer looks for them."""
    is_plain_backward = torch.autograd._is_checkpoint_valid()  # Not `autograd.grad` or `backward(inputs=...)`.
    return is_plain_backward and not (any(map(_hooks, parameters)) or any(map(_later_hooks, parameters)))


def _accumulate(parameters: Sequence[Tensor], gradients: Sequence[Tensor], homes: Homes) -> None:
    """Autograd would take a launch for each parameter, in three steps out of four at the usual batch size."""
    held = list(map(_grad, parameters))
    is_first = list(map(is_, held, repeat(None)))
    if not all(is_first):
        is_later = list(map(not_, is_first))
        torch._foreach_add_(list(compress(held, is_later)), list(compress(gradients, is_later)))
    if any(is_first):
        first, sources = list(compress(parameters, is_first)), list(compress(gradients, is_first))
        if homes and len(targets := tensors_in(list(map(homes.get, first)))) == len(first):
            copy_all(targets, sources)
        else:
            targets = list(_duplicates(sources))
        for parameter, target in zip(first, targets, strict=True):
            parameter.grad = target


def _duplicates(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_mul(tensors, 1.0) if tensors else ()  # Allocates and copies in one call.
