"""Outputs that others are made from, as a head's logits are from the features that it returns with them.

A graph gives all its outputs at once. But a hook on such an inner one, `retain_grad` and `autograd.grad` must see the
gradient that comes through the later ones. So outputs join autograd in stages, each of which reads the earlier ones.
Unless someone looks, a later stage only notes its gradients, for the first stage's one replay.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Gradients = Sequence[Tensor | None]


def stages_of(outputs: Sequence[Tensor]) -> list[list[int]]:
    """The places of `outputs`: each inner one alone, in the order in which they were made, and then all the others."""
    nodes: list[Any] = [output.grad_fn for output in outputs]
    pending, edges = list(seen := set(filter(None, nodes))), set()
    while pending:
        for source, number in pending.pop().next_functions:
            if source is not None:
                edges.add((source, number))
                pending += [] if source in seen else [source]
                seen.add(source)
    inner = [place for place, output in enumerate(outputs) if (nodes[place], output.output_nr) in edges]
    inner.sort(key=lambda place: nodes[place]._sequence_nr())
    return [*([place] for place in inner), [place for place in range(len(outputs)) if place not in inner]]


class Flow:
    """What the stages of one call share. `recompute` is as a `Turn`'s, and None once no backward pass can follow."""

    def __init__(self, count: int, recompute: Callable[..., Gradients]) -> None:
        self.recompute: Callable[..., Gradients] | None = recompute
        self.was_recomputed = False
        self.incoming: list[Tensor | None] = [None] * count  # What enters each output from outside the graph.
        self._handed_on: dict[int, Tensor] = {}  # What later stages gave each, which a whole backward pass finds again.
        self._backward_pass = -1

    def receive(self, places: Sequence[int], gradients: Gradients) -> None:
        if self._backward_pass != (current := torch._C._current_graph_task_id()):  # The last may have stopped short.
            self._backward_pass = current
            self.drain()
        for place, gradient in zip(places, gradients, strict=True):
            handed_on = self._handed_on.get(place)
            self.incoming[place] = gradient if gradient is None or handed_on is None else gradient - handed_on

    def hand_on(self, places: Sequence[int], earlier: Sequence[int]) -> Gradients:
        """The gradients that reach the `earlier` outputs from those at `places`."""
        own = [gradient if place in places else None for place, gradient in enumerate(self.incoming)]
        if self.recompute is None or all(gradient is None for gradient in own):
            return [None] * len(earlier)
        self.was_recomputed, gradients = True, self.recompute((), own, earlier)
        for place, gradient in zip(earlier, gradients, strict=True):
            assert gradient is not None
            self._handed_on[place] = gradient + self._handed_on.get(place, 0)
        return gradients

    def drain(self) -> Gradients:
        incoming, self.incoming, self._handed_on = self.incoming, [None] * len(self.incoming), {}
        return incoming


class LaterStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flow: Flow, own: dict[int, Tensor], earlier_places: list[int], *earlier: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.flow, ctx.places, ctx.earlier_places, ctx.earlier = flow, list(own), earlier_places, earlier
        return tuple(own.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        ctx.flow.receive(ctx.places, gradients)
        is_watched = any(output._backward_hooks or output.retains_grad for output in ctx.earlier)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.earlier = ()
        if is_watched or not torch.autograd._is_checkpoint_valid():  # The second is false under `autograd.grad`.
            return None, None, None, *ctx.flow.hand_on(ctx.places, ctx.earlier_places)
        return (None,) * len(ctx.needs_input_grad)
