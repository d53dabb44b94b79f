"""Replays the network of a predictor or validator from CUDA graphs.

The swap sits in the `AutoBackend` that calls the network, below all that a predictor's subclass may have changed. No
code is replaced here: the graph holds what that code launched, and watches whatever it can read.
"""

import threading
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from yolo11_fast.graph import ReplayedFunction
from yolo11_fast.guard.compare import REPLAY
from yolo11_fast.guard.verdict import AGREES, NOT_RUN, Verdict, differs, unless, unsupported
from yolo11_fast.integration import compat
from yolo11_fast.integration.modules.head import HeadSwap
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.swap import StockClass, Swap, obstacle_on, runs_as_stock, stock_class, swap_in, swap_out
from yolo11_fast.ops import dispatch

PART = "inference graph"
GRID = ("shape", "anchors", "strides")  # What a head keeps of its latest call. A replay runs no Python to set them.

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


class _ReplayedBackend(Swap, StockClass):
    _fast_local_owner: "weakref.ref[Any] | None" = None

    def forward(self, im: Any, *args: Any, **kwargs: Any) -> Any:
        owner = self._fast_local_owner and self._fast_local_owner()
        replay = getattr(owner, "_fast_local_replay", None)
        if replay is None or replay.backend is not self or runs_as_stock():
            return super().forward(im, *args, **kwargs)
        with _capture_lock:
            if verdict := replay.verdict_on(im, args, kwargs):
                result, verdict = replay(im, kwargs)
                note(owner, PART, verdict)
                return result
        note(owner, PART, verdict)
        return super().forward(im, *args, **kwargs)


class _Replay:
    def __init__(self, backend: Any, patience: int, may_lay_out: bool) -> None:
        self.backend, self._network, self._failure = backend, _network_of(backend), AGREES
        self._heads: list[Any] = [module for module in self._network.modules() if isinstance(module, HeadSwap)]
        self._grids: dict[Hashable, list[tuple[Any, ...]]] = {}  # By input: each head's, as its capture left them.
        self._checked: set[bool] = set()
        run = partial(_run, backend, self._heads, self._grids)
        self.function = ReplayedFunction(run, module=self._network, patience=patience)
        # Stock leaves the network NCHW on CUDA, where cuDNN then transposes around each convolution on tensor cores.
        # Releases without the option share the network with the user, whose weights must keep their layout.
        device = torch.device(backend.device)
        major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
        self.wants_channels_last = may_lay_out and major >= (7 if backend.fp16 else 8)

    def verdict_on(self, im: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Verdict:
        if (
            args
            or not isinstance(im, Tensor)
            or any(not (value is None or value is False) for value in options.values())
        ):
            return unsupported("augment, embed or another option of the network is in use")
        if torch.is_grad_enabled():
            return unsupported("gradients are being recorded")
        if _network_of(self.backend) is not self._network:
            return unsupported("the network was replaced")
        if _has_company():
            return unsupported("several threads predict or validate")
        return self._failure and unless(obstacle_on(im.device))

    def __call__(self, im: Tensor, options: dict[str, Any]) -> tuple[Any, Verdict]:
        grids = self._grids.get(_key(im), ())
        same_size = [head.shape == grid[0] for head, grid in zip(self._heads, grids, strict=False)]
        if any(
            same and _has_other_grid(head, grid)
            for head, grid, same in zip(self._heads, grids, same_size, strict=False)
        ):
            self._grids.clear()
            self._checked.clear()
            self.function.release()
        result = (
            self._first_call_in_channels_last(im, options) if self.wants_channels_last else self.function(im, **options)
        )
        if self.function.reason is not None:
            return result, unsupported(self.function.reason)
        # Another size makes a head compute its grid anew, so the first replay after one is compared too.
        if (is_same_size := all(same_size)) not in self._checked:
            self._checked.add(is_same_size)
            with dispatch.graphed():
                expected = stock_class(self.backend).forward(self.backend, im, **options)  # type: ignore[attr-defined]
            if not _close(result, expected):
                self._failure = differs("its first replay disagreed with the network")
                self.function.release()
                return expected, self._failure
        for head, grid in zip(self._heads, self._grids[_key(im)], strict=True):
            vars(head).update(zip(GRID, grid, strict=True))
        return result, AGREES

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


def _key(im: Tensor) -> Hashable:
    return im.shape, im.dtype


def _run(backend: Any, heads: list[HeadSwap], grids: dict[Hashable, Any], im: Tensor, **options: Any) -> Any:
    result = stock_class(backend).forward(backend, im, **options)  # type: ignore[attr-defined]
    if dispatch.is_capturing(im.device):
        grids[_key(im)] = [tuple(getattr(head, name) for name in GRID) for head in heads]
    return result


def _has_other_grid(head: Any, grid: tuple[Any, ...]) -> bool:
    """As after an edit, which stock's code would follow for as long as the size stays."""
    pairs = zip((head.anchors, head.strides), grid[1:], strict=True)
    return not all(now is then or (now.device == then.device and torch.equal(now, then)) for now, then in pairs)


def _close(result: Any, expected: Any) -> bool:
    return all(
        torch.allclose(ours, theirs, REPLAY, REPLAY, equal_nan=True)
        for ours, theirs in zip(tree_leaves(result), tree_leaves(expected), strict=True)
        if isinstance(ours, Tensor)
    )
