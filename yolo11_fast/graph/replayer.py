"""When to capture, how many graphs to keep, and when to drop them."""

import gc
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, Protocol, TypeVar

import torch
from torch import nn

from yolo11_fast.graph.arguments import Call
from yolo11_fast.graph.capture import GraphMemory
from yolo11_fast.graph.warm_up import WarmUp, module_obstacle
from yolo11_fast.guard import memory
from yolo11_fast.guard.verdict import (
    AGREES,
    NOT_RUN,
    Declined,
    Kind,
    Verdict,
    is_out_of_memory,
    unchecked,
    unless,
    unsupported,
)
from yolo11_fast.guard.watch import Watch


class WarmedUp(Protocol):
    warm_up: WarmUp


Graph = TypeVar("Graph", bound=WarmedUp)
# A capture runs the function about four times, twice under a screen written in Python, and then builds the graph.
REPLAYS_TO_PAY_OFF = 32
MOST_PATIENCE = 4096
# Shapes beside the first, such as an epoch's short last batch, must come this much more often.
LATER_SHAPES = 3
MOST_SIGHTINGS = 1024
WAIT_FOR_LARGEST = 128  # Calls. `multi_scale` draws from about twenty sizes.
SLACK_BYTES = 256 << 20
WAITING = unchecked("the input's shape has not yet repeated enough")
NO_ROOM = unchecked("there is too little memory for a graph", "A smaller batch would leave it room.")


class Replayer(ABC, Generic[Graph]):
    """Holds one graph for each recurring signature, all in the same memory.

    `verdict` agrees after a replay, and else says why the last call ran uncaptured. `failed` says that all will.
    """

    def __init__(self, module: nn.Module | None, max_graphs: int, patience: int) -> None:
        if module is not None and not isinstance(module, nn.Module):
            raise TypeError(f"module: expected a torch.nn.Module, got {type(module).__name__}")
        for name, value in (("max_graphs", max_graphs), ("patience", patience)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name}: expected a positive integer, got {value!r}")
        self.verdict = NOT_RUN
        self.failed = False
        self._module = nn.Module() if module is None else module
        self._max_graphs = max_graphs
        self._patience = self._least_patience = patience
        self._waiting = WAITING
        self._sightings: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, Graph] = {}
        self._shared: GraphMemory | None = None
        self._device: torch.device | None = None
        self._watch: Watch | None = None
        self._module_verdict = AGREES
        self._first_elements = self._first_bytes = 0  # Of the first graph, which is the largest.
        self._replays = self._misses_in_a_row = self._largest_recurring = 0

    @property
    def reason(self) -> str | None:
        return None if self.verdict else self.verdict.cause

    @abstractmethod
    def _capture(self, call: Call, shared: GraphMemory) -> Graph | None:
        """Leave no trace. Return None to wait for one more call like this one."""

    def release(self) -> None:
        """Free the graphs and their memory. Shapes that come again are captured again."""
        if self._watch:  # Waiting ever longer keeps the time lost to captures logarithmic.
            paid_off = self._replays >= REPLAYS_TO_PAY_OFF * max(len(self._graphs), 1)
            self._patience = self._least_patience if paid_off else min(4 * self._patience, MOST_PATIENCE)
        self._sightings.clear()
        self._largest_recurring = 0
        self._drop_graphs()

    def give_back(self) -> None:
        self.release()
        self._waiting = memory.GAVE_WAY

    def make_room(self) -> None:
        """Release the graphs unless as much memory again is free beside them."""
        if self._device is not None and memory.spare_bytes(self._device) < self._first_bytes:
            self.give_back()

    def _drop_graphs(self) -> None:
        memory.let_go(self)
        self._graphs, self._module_verdict = {}, AGREES
        self._shared = self._watch = self._device = None
        self._replays = self._misses_in_a_row = 0

    def _giving_way(self) -> AbstractContextManager[object]:
        """For an uncaptured call, which cannot use the graphs' memory."""
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        return memory.GivingWay() if self._graphs and not is_traced else nullcontext()

    def _graph_for(self, call: Call) -> Graph | None:
        """The graph to replay, captured now if it is due, or None to run uncaptured."""
        if self.failed:
            return None
        self._release_if_changed(self._watch)
        if not (verdict := unless(call.obstacle()) and self._module_verdict):
            self.verdict = verdict
            return None
        signature = call.signature()
        if known := self._graphs.get(signature):
            self._release_if_changed(known.warm_up.watch)
        graph = self._graphs.get(signature) or self._capture_if_due(call, signature)
        if graph is not None:
            self.verdict, self._waiting = AGREES, WAITING
            self._replays, self._misses_in_a_row = self._replays + 1, 0
        return graph

    def _release_if_changed(self, watch: Watch | None) -> None:
        if watch and (change := watch.change()):
            self.release()
            self._waiting = unchecked(f"{change} has changed")

    def _capture_if_due(self, call: Call, signature: Hashable) -> Graph | None:
        if len(self._sightings) >= MOST_SIGHTINGS:
            self._sightings.clear()
        self._sightings[signature] += 1
        self._misses_in_a_row += 1
        if self._sightings[signature] > 1:
            self._largest_recurring = max(self._largest_recurring, call.elements)
        self.verdict = self._waiting
        if self._sightings[signature] <= self._patience * (LATER_SHAPES if self._graphs else 1):
            return None
        if self._shared is not None and (self._is_full(self._shared) or call.device != self._device):
            self.verdict = unchecked(f"there are already graphs for {len(self._graphs)} other shapes")
            if self._misses_in_a_row >= REPLAYS_TO_PAY_OFF * len(self._graphs):
                self.release()
            return None
        # Smaller graphs fit into a larger one's blocks, but not the other way round. So the largest goes first.
        if self._graphs and call.elements > self._first_elements:
            self._drop_graphs()
        if not self._graphs:
            if call.elements < self._largest_recurring and self._misses_in_a_row < WAIT_FOR_LARGEST:
                return None
            self._first_elements = self._largest_recurring = call.elements
        if self._watch is None:
            self._watch = Watch(self._module)
            self._module_verdict = unless(module_obstacle(self._module))
        if not self._module_verdict:
            self.verdict = self._module_verdict
            return None
        return self._try_capture(call, signature)

    def _is_full(self, shared: GraphMemory) -> bool:
        return len(self._graphs) >= self._max_graphs or shared.reserved_bytes > 1.5 * self._first_bytes + SLACK_BYTES

    def _try_capture(self, call: Call, signature: Hashable) -> Graph | None:
        try:
            return self._add_graph(call, signature)
        except Exception as error:  # One that has nothing to do with graphs comes again in the uncaptured call.
            self.verdict = _verdict_on(error)
        self.failed = self.verdict.kind is not Kind.UNCHECKED
        if self.failed or self._shared is None or self._shared.is_broken:
            self._replays, self._waiting = 0, self.verdict
            self.release()
        else:  # The other shapes keep their graphs.
            self._sightings[signature] = -REPLAYS_TO_PAY_OFF
        gc.collect()  # The error's frames may hold memory that the uncaptured call needs.
        return None

    def _add_graph(self, call: Call, signature: Hashable) -> Graph | None:
        shared = self._shared or GraphMemory(call.device)
        graph = self._capture(call, shared)
        if graph is not None:
            if self._shared is None:
                self._shared, self._device, self._first_bytes = shared, call.device, shared.reserved_bytes
            self._graphs[signature] = graph
            self._watch = Watch(self._module)  # Warm-up may have filled caches.
            memory.hold(self, memory.Use.GRAPHS, shared.reserved_bytes, call.device)
            torch.cuda.empty_cache()  # The checks may have left as much cached as the graph holds.
        return graph


def _verdict_on(error: Exception) -> Verdict:
    if isinstance(error, Declined):
        return error.verdict
    first_line = str(error).partition("\n")[0]
    return NO_ROOM if is_out_of_memory(error) else unsupported(f"capture failed ({type(error).__name__}: {first_line})")
