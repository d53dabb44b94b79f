"""Replays the network of a predictor or validator from CUDA graphs.

The swap sits in the `AutoBackend` that calls the network, below all that a predictor's subclass may have changed. No
code is replaced here: the graph holds what that code launched, and watches whatever it can read.
"""

import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from yolo11_fast.graph import ReplayedFunction
from yolo11_fast.guard import memory
from yolo11_fast.guard.compare import REPLAY
from yolo11_fast.guard.verdict import AGREES, NOT_RUN, Verdict, differs, unless, unsupported
from yolo11_fast.integration import compat
from yolo11_fast.integration.modules.head import HeadSwap
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import StockClass, Swap, obstacle_on, runs_as_stock, swap_in, swap_out
from yolo11_fast.ops import dispatch

PART = "inference graph"
REPLAY_DISAGREED = differs("its first replay disagreed with the network")
# Free memory is ample if it is this many times what we hold, and enough for 300 masks of a 4K image as bytes.
AMPLE_SHARE, AMPLE_BYTES = 4, 4 << 30

# Ultralytics' timers wait for the whole device, which CUDA forbids while any thread captures.
_inferring_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_capture_lock = threading.RLock()


def announce_thread() -> None:
    """Call before this thread's first work on the device. Waits for a capture that is under way."""
    with _capture_lock:
        _inferring_threads.add(threading.current_thread())


def _has_company() -> bool:
    return any(thread.is_alive() and thread is not threading.current_thread() for thread in _inferring_threads)


def graph_verdict(wanted: bool) -> Verdict:
    return compat.INFERENCE_GRAPH.verdict() if wanted else unsupported("it was not asked for")


def _network_of(backend: Any) -> Any:
    """Newer releases keep the network one object further down."""
    return getattr(vars(backend).get("backend", backend), "model", None)


def replay_network(owner: Any, backend: Any, verdict: Verdict, *, patience: int) -> None:
    """`backend` is what the predictor or validator `owner` calls. The graphs live as long as `owner` holds them."""
    owner._fast_local_replay = None
    if isinstance(backend, _ReplayedBackend):
        swap_out(backend)
    if verdict and getattr(owner.args, "compile", False):
        verdict = unsupported("the network is compiled")
    if verdict:
        network = _network_of(backend) if isinstance(backend, compat.INFERENCE_GRAPH.get("AutoBackend")) else None
        if not isinstance(network, nn.Module) or isinstance(network, torch.jit.ScriptModule):
            verdict = unsupported("the network is not a PyTorch one behind Ultralytics' backend")
    if verdict := verdict and unless(obstacle_on(torch.device(backend.device))):
        owner._fast_local_replay = _Replay(backend, patience, getattr(owner.args, "channels_last", False) is None)
        vars(swap_in(backend, _ReplayedBackend)).update(_fast_local_owner=weakref.ref(owner))
    note(owner, PART, verdict and NOT_RUN)


class ReplayOwner(Swap, StockClass):
    """A predictor or validator. Its steps cannot use the graphs' memory, so the graphs make way if they need it."""

    _fast_plan: Plan
    _fast_graph: Verdict
    _fast_local_replay: "_Replay | None" = None

    def _fast_giving_way(self) -> AbstractContextManager[object]:
        replay = self._fast_local_replay
        return memory.GivingWay() if replay is not None and replay.is_short_of_memory else nullcontext()

    def preprocess(self, *args: Any, **kwargs: Any) -> Any:
        if self._fast_local_replay is not None:
            self._fast_local_replay.look_at_memory()
        with self._fast_giving_way():
            return super().preprocess(*args, **kwargs)

    def postprocess(self, *args: Any, **kwargs: Any) -> Any:
        with self._fast_giving_way():
            return super().postprocess(*args, **kwargs)


class _ReplayedBackend(Swap, StockClass):
    _fast_local_owner: "weakref.ref[Any] | None" = None

    def forward(self, im: Any, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self._fast_local_owner and self._fast_local_owner()
        replay = getattr(owner, "_fast_local_replay", None)
        if replay is None or replay.backend is not self or runs_as_stock():
            return super().forward(im, *args, **kwargs)
        with _capture_lock:
            if verdict := replay.verdict_on(im, args, kwargs):
                result, verdict = replay(im, kwargs)
                note(owner, PART, verdict)
                return result
        note(owner, PART, verdict)
        with owner._fast_giving_way():
            return super().forward(im, *args, **kwargs)


class _Replay:
    def __init__(self, backend: Any, patience: int, may_lay_out: bool) -> None:
        self.backend, self._network, self._device = backend, _network_of(backend), torch.device(backend.device)
        self._heads: list[Any] = [module for module in self._network.modules() if isinstance(module, HeadSwap)]
        self._first_replay: Verdict | None = None
        self._eager = partial(_stock_forward, backend)
        self.function = ReplayedFunction(self._eager, module=self._network, patience=patience)
        self.is_short_of_memory = False
        # Stock leaves the network NCHW on CUDA, where cuDNN then transposes around each convolution on tensor cores.
        # Releases without the option share the network with the user, whose weights must keep their layout.
        major = torch.cuda.get_device_capability(self._device)[0] if self._device.type == "cuda" else 0
        self.wants_channels_last = may_lay_out and major >= (7 if backend.fp16 else 8)

    def look_at_memory(self) -> None:
        """Giving way slows each operator, so it is left out where there is ample room."""
        held = memory.held_bytes() if self._device.type == "cuda" else 0
        self.is_short_of_memory = bool(held) and memory.free_bytes(self._device) < max(AMPLE_SHARE * held, AMPLE_BYTES)

    def verdict_on(self, im: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Verdict:
        if args or not isinstance(im, Tensor) or any(one is not None and one is not False for one in options.values()):
            return unsupported("augment, embed or another option of the network is in use")
        if torch.is_grad_enabled():
            return unsupported("gradients are being recorded")
        if _network_of(self.backend) is not self._network:
            return unsupported("the network was replaced")
        if any(head.has_edited_grid for head in self._heads):  # Stock drops such an edit when the size changes.
            return unsupported("the head's anchors or strides have been edited")
        if _has_company():
            return unsupported("several threads predict or validate")
        return (AGREES if self._first_replay is None else self._first_replay) and unless(obstacle_on(im.device))

    def __call__(self, im: Tensor, options: dict[str, Any]) -> tuple[Any, Verdict]:
        if self.wants_channels_last:
            result = self._first_call_in_channels_last(im, options)
        else:  # The copies of a replay's results need memory too.
            result = memory.retried(self.function, im, **options)
        if self.function.verdict and self._first_replay is None:
            expected = memory.retried(self._as_captured, im, options)
            self._first_replay = AGREES if memory.retried(_close, result, expected) else REPLAY_DISAGREED
            self.look_at_memory()
            if not self._first_replay:
                self.function.release()
                return expected, self._first_replay
        return result, self.function.verdict

    def _as_captured(self, im: Tensor, options: dict[str, Any]) -> Any:
        with dispatch.graphed():
            return self._eager(im, **options)

    def _first_call_in_channels_last(self, im: Tensor, options: dict[str, Any]) -> Any:
        def lay_out(memory_format: torch.memory_format) -> None:
            with torch.inference_mode(False), torch.no_grad():
                self._network.to(memory_format=memory_format)

        self.wants_channels_last = False
        try:
            lay_out(torch.channels_last)
            return self.function(im, **options)
        except RuntimeError:  # An edited block may take a view that only NCHW allows. Any other error comes again.
            lay_out(torch.contiguous_format)
        return self.function(im, **options)


def _stock_forward(backend: Any, im: Tensor, **options: Any) -> Any:
    return backend.__class__.forward(backend, im, **options)


def _close(result: Any, expected: Any) -> bool:
    return all(
        torch.allclose(ours, theirs, REPLAY, REPLAY, equal_nan=True)
        for ours, theirs in zip(tree_leaves(result), tree_leaves(expected), strict=True)
        if isinstance(ours, Tensor)
    )
