"""Checks and times every candidate of the choices that one call of an op makes."""

import inspect
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from yolo11_fast import ops
from yolo11_fast.guard.compare import WORST_ERROR_RATIO, error_ratio
from yolo11_fast.ops import dispatch
from yolo11_fast.ops.conv_bn_act import write_conv_block
from yolo11_fast.verify.case import differentiable, output_gradient
from yolo11_fast.versions import autocast_dtype
from yolo11_kernels.choices import Question, answered_by
from yolo11_kernels.counters import zeroing_together

REPEATS, REPLAYS = 5, 2
# A candidate must win by more than the noise, so that a second calibration gives much the same table.
LEAST_GAIN = 0.02
Answers = dict[Question, Any]


@dataclass
class OpCall:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    autocast: torch.dtype | None

    def signature(self) -> str:
        def describe(leaf: Any) -> Any:
            return (leaf.shape, leaf.stride(), leaf.requires_grad) if isinstance(leaf, Tensor) else leaf

        shaping = {name: value for name, value in self.arguments.items() if name not in ("residual", "activation")}
        return f"{self.function.__name__} {tree_map(describe, shaping)}"

    def __call__(self) -> list[Tensor]:
        with torch.autocast("cuda", self.autocast, self.autocast is not None, cache_enabled=False):
            return [leaf for leaf in tree_leaves(self.function(**self.arguments)) if isinstance(leaf, Tensor)]

    def in_fp32(self) -> "OpCall":
        def widen(tensor: Tensor) -> Tensor:
            return (
                tensor.detach().float().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor
            )

        return OpCall(self.function, tree_map_only(Tensor, widen, self.arguments), None)

    def both_ways(self) -> list[Tensor]:
        results = self()
        return [*results, *self.backward_of(results)()]

    def backward_of(self, results: list[Tensor]) -> Callable[[], Sequence[Tensor]]:
        outputs, leaves = differentiable(results), differentiable(self.arguments)
        incoming = [output_gradient(output) / 64 for output in outputs]  # Their sums must fit in fp16.
        if not outputs:
            return list
        return lambda: [
            each
            for each in torch.autograd.grad(outputs, leaves, incoming, retain_graph=True, allow_unused=True)
            if each is not None
        ]


@contextmanager
def seeing_op_calls(see: Callable[[OpCall], None]) -> Iterator[None]:
    """Show `see` each op that this thread calls, before it runs, with leaves in place of its tensors."""
    functions = [write_conv_block, *(getattr(ops, name) for name in ops.__all__ if name != "batch_norm_act_pays")]
    by_code = {function.__code__: function for function in functions if hasattr(function, "__code__")}

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event != "call" or (function := by_code.get(frame.f_code)) is None or dispatch.is_on(dispatch.Mode.CHECKING):
            return
        arguments: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            value = None if name == "slot" else frame.f_locals[name]  # A slot gives its memory only once.
            arguments |= frame.f_locals[name] if parameter.kind is parameter.VAR_KEYWORD else {name: value}
        leaves = tree_map_only(Tensor, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), arguments)
        autocast = autocast_dtype(torch.device("cuda"))
        with torch.autocast("cuda", enabled=False), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            see(OpCall(function, leaves, autocast))

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


@dataclass
class Examiner:
    """What has been found so far. A question is settled by the first call that asks it."""

    rejected: dict[tuple[Question, Any], str] = field(default_factory=dict)
    checked: set[tuple[Question, Any]] = field(default_factory=set)
    winners: Answers = field(default_factory=dict)
    microseconds: dict[Question, dict[Any, float]] = field(default_factory=dict)

    @contextmanager
    def _answering(self, answers: Answers) -> Iterator[dict[Question, Sequence[Any]]]:
        """Yield the questions that are asked in the block, in order, with their candidates."""
        asked: dict[Question, Sequence[Any]] = {}

        def answer(question: Question, candidates: Sequence[Any]) -> Any:
            asked[question] = candidates
            given = answers.get(question, self.winners.get(question))
            return given if given in candidates else candidates[0]

        with answered_by(answer):
            yield asked

    def check(self, call: OpCall, deadline: float) -> None:
        """Compare each candidate's results and gradients with the twin's. This also compiles it."""
        with dispatch.twins():
            peer, exact = call.both_ways(), call.in_fp32().both_ways()
        pending: list[tuple[Answers, tuple[Question, Any] | None]] = [({}, None)]
        queued: set[tuple[Question, Any]] = set()
        while pending and time.time() < deadline:
            answers, tried = pending.pop(0)
            with self._answering(answers) as asked:
                fault = self._fault(call, peer, exact)
            if fault and tried is None:
                raise AssertionError(f"{call.signature()}: {fault}")
            if fault and tried is not None:
                self.rejected[tried] = fault
                continue
            self.checked |= {(question, answers.get(question, each[0])) for question, each in asked.items()}
            for question, candidates in asked.items():
                for pair in ((question, candidate) for candidate in candidates):
                    if not (pair in self.checked or pair in self.rejected or pair in queued):
                        queued.add(pair)
                        pending.append((answers | dict([pair]), pair))

    @staticmethod
    def _fault(call: OpCall, peer: list[Tensor], exact: list[Tensor]) -> str | None:
        from triton import OutOfResources

        try:
            ours = call.both_ways()
        except OutOfResources:
            return "it needs more of a multiprocessor than this GPU has"
        ratios = [error_ratio(*each) for each in zip(ours, peer, exact, strict=True) if each[0].is_floating_point()]
        worst = max(ratios, default=0.0)
        return f"its error is {worst:.3g} times what is allowed" if worst > WORST_ERROR_RATIO else None

    def measure(self, call: OpCall, stopwatch: "Stopwatch") -> None:
        self._settle(call, {}, stopwatch)
        with self._answering({}):
            backward = call.backward_of(call())
        self._settle(backward, {}, stopwatch)

    def _settle(self, work: Callable[[], Any], answers: Answers, stopwatch: "Stopwatch") -> None:
        """Give each open question a winner. One candidate may raise further questions, which are settled first."""
        while True:
            with self._answering(answers) as asked:
                work()
            question = next((each for each in asked if each not in answers and each not in self.winners), None)
            if question is None:
                return
            default, times = asked[question][0], self.microseconds.setdefault(question, {})
            for candidate in asked[question]:
                if (question, candidate) in self.checked and (question, candidate) not in self.rejected:
                    self._settle(work, answers | {question: candidate}, stopwatch)
                    with self._answering(answers | {question: candidate}):
                        times[candidate] = stopwatch.microseconds(work)
            fastest = min(times, key=times.__getitem__, default=default)
            is_clear = times and times[fastest] < (1 - LEAST_GAIN) * times.get(default, torch.inf)
            self.winners[question] = fastest if is_clear else default


class Stopwatch:
    """Times work on the current stream as a training step runs it: from a CUDA graph, so without the host."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._last: torch.cuda.CUDAGraph | None = None  # The pool lives as long as one of its graphs.

    def microseconds(self, work: Callable[[], Any]) -> float:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        with zeroing_together([torch.cuda.current_stream()]):
            for _ in range(REPEATS):
                work()
        graph.capture_end()
        self._last, marks = graph, [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        for mark in marks:  # The first replay is not timed.
            graph.replay()
            mark.record()
        marks[-1].synchronize()
        return 1000 * min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / REPEATS
