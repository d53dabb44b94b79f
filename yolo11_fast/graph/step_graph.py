"""A forward and a backward graph behind one autograd node."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from yolo11_fast.graph.arguments import Call, StaticArguments, autocast_dtype
from yolo11_fast.graph.pool import CudaPool
from yolo11_fast.graph.rehearsal import NotCapturableError, rehearse
from yolo11_fast.graph.replayer import NotNowError
from yolo11_fast.graph.tensors import copies, copy_all, tensors_in
from yolo11_fast.graph.trial import Trial, differentiable, differentiate, probing_gradient
from yolo11_fast.graph.weights import Usage, Weights, find_usage
from yolo11_fast.guard.verdict import Kind
from yolo11_fast.ops.side_stream import gradients_of

DISAGREED = "the replayed graph disagreed with the uncaptured step"


class Turn:
    """Lives from a replay of a forward graph until its backward pass has run, or no longer can."""


class StepGraph:
    """Warms up and captures on what `arguments` hold, and is checked on `call`, which has other values."""

    def __init__(
        self,
        function: Callable[..., Any],
        module: nn.Module,
        weights: Weights,
        arguments: StaticArguments,
        call: Call,
        pool: CudaPool,
    ) -> None:
        self._weights, self._arguments = weights, arguments
        self._usage = Usage([], {})
        run = partial(call.run, function, arguments.leaves)
        self.rehearsal = rehearse(partial(self._rehearse, run, call.device), module, arguments, call.device)
        self._trained = sorted(set().union(*self._usage.reached))
        self._parameters = [weights.parameters[index] for index in self._trained]
        self._gradients = [weights.gradients[index] for index in self._trained]
        trial = Trial(module, call, self.rehearsal.draws)
        expected, scale = trial.observe_finite(trial.uncaptured(function))  # Before the pool takes the memory for it.
        self._capture(run, pool)
        replayed = trial.observe(partial(self._probe, call), scale)
        verdict = trial.compare(replayed, expected, None, DISAGREED)
        if verdict.kind is Kind.DIFFERS and not replayed.has_same_forward(expected):
            # cuDNN may round differently each time, which an untrained network's gradients amplify a hundredfold.
            jittered = trial.observe(trial.uncaptured(function, jittered=True), scale)
            verdict = trial.compare(replayed, expected, jittered, DISAGREED)
        if not verdict:
            raise (NotNowError if verdict.kind is Kind.UNCHECKED else NotCapturableError)(verdict.cause)

    def _rehearse(self, run: Callable[[], Any], device: torch.device) -> list[Any]:
        with self._weights.replaced_by(self._weights.values(self._usage.casts)) as leaves:
            result = tree_leaves(run())
            if not (outputs := differentiable(result)):
                raise NotCapturableError("nothing that it returns needs a gradient")
            if not self._usage.reached:
                self._usage = find_usage(outputs, leaves, autocast_dtype(device))
            differentiate(outputs, leaves, [torch.zeros_like(output) for output in outputs])
        return result

    def _capture(self, run: Callable[[], Any], pool: CudaPool) -> None:
        with ExitStack() as stack:

            def forward() -> tuple[list[nn.Parameter], Any]:
                return stack.enter_context(self._weights.replaced_by(self._weights.values(self._usage.casts))), run()

            def backward() -> None:
                trained = [leaves[index] for index in self._trained]
                with torch.autocast("cuda", enabled=False):
                    copy_all(self._gradients, gradients_of(outputs, trained, self._incoming, pool.side_stream))

            self._replay_forward, (leaves, result) = pool.capture(forward)
            result, self._structure = tree_flatten(result)
            outputs = differentiable(result)
            self._incoming = [torch.zeros_like(output) for output in outputs]
            self._replay_backward, _ = pool.capture(backward)
        self._is_differentiable = [isinstance(leaf, Tensor) and leaf.requires_grad for leaf in result]
        self._result = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in result]

    def _probe(self, call: Call, scale: float) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        outputs = tensors_in(self._forward(call))
        copy_all(self._incoming, [probing_gradient(buffer, scale) for buffer in self._incoming])
        torch._foreach_zero_(self._weights.gradients)  # For those that this graph does not train.
        self._replay_backward()
        return outputs, self._weights.gradients

    def _forward(self, call: Call) -> list[Any]:
        self._arguments.load(call)
        self._replay_forward()
        return copies(self._result)

    def __call__(self, call: Call, turns: WeakSet[Turn]) -> Any:
        result = self._forward(call)
        turns.add(turn := Turn())
        outputs = [leaf for leaf, wanted in zip(result, self._is_differentiable, strict=True) if wanted]
        joined = iter(_JoinAutograd.apply(self, turn, outputs, *self._parameters))
        leaves = [
            next(joined) if wanted else leaf for leaf, wanted in zip(result, self._is_differentiable, strict=True)
        ]
        return tree_unflatten(leaves, self._structure)

    def backward(self, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Replay, and return what autograd should get for each parameter."""
        reached: set[int] = set()
        for buffer, gradient, leaves in zip(self._incoming, incoming, self._usage.reached, strict=True):
            if gradient is None:
                buffer.zero_()
            else:
                buffer.copy_(gradient)
                reached |= leaves
        self._replay_backward()
        wanted = [place for place, index in enumerate(self._trained) if index in reached]
        parameters = [self._parameters[place] for place in wanted]
        gradients = [self._gradients[place] for place in wanted]
        if _nobody_listens(parameters):
            _accumulate(parameters, gradients)
            return [None] * len(self._trained)
        # Autograd keeps what it is given as `grad`, so it must not get the buffers that the next replay fills.
        fresh = dict(zip(wanted, _duplicates(gradients), strict=True))
        return [fresh.get(place) for place in range(len(self._trained))]


class _JoinAutograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: StepGraph, turn: Turn, outputs: list[Tensor], *parameters: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.graph, ctx.turn = graph, turn
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        if ctx.graph is None or torch.is_grad_enabled():
            raise RuntimeError(
                "a captured step has one backward pass, which overwrites its activations: "
                "run the step uncaptured to use retain_graph or create_graph"
            )
        graph, ctx.graph, ctx.turn = ctx.graph, None, None  # A loss that is kept must not keep the graph's memory.
        return None, None, None, *graph.backward(incoming)


def _nobody_listens(parameters: Sequence[Tensor]) -> bool:
    """Whether all that autograd would do with these parameters' gradients is to add them to `grad`."""
    return (
        torch.autograd._is_checkpoint_valid()  # False under `autograd.grad` and `backward(inputs=...)`.
        and not (torch.distributed.is_available() and torch.distributed.is_initialized())  # Its hooks cannot be seen.
        and not any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in parameters)
    )


def _accumulate(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """Autograd would take a launch for each parameter, in three steps out of four at the usual batch size."""
    held = [parameter.grad for parameter in parameters]
    if later := [place for place, gradient in enumerate(held) if gradient is not None]:
        torch._foreach_add_(tensors_in(held), [gradients[place] for place in later])
    first = [place for place, gradient in enumerate(held) if gradient is None]
    for place, duplicate in zip(first, _duplicates([gradients[place] for place in first]), strict=True):
        parameters[place].grad = duplicate


def _duplicates(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_mul(tensors, 1.0) if tensors else ()  # Allocates and copies in one call.
