"""Replays the network of a predictor or validator from CUDA graphs.

The swap sits in the backend that calls the network, below everything that a predictor's subclass may have changed.
"""

import copy
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from ultralytics.nn.autobackend import AutoBackend

from yolo11_fast.graph import ReplayedFunction
from yolo11_fast.guard.compare import REPLAY
from yolo11_fast.guard.verdict import unless, unsupported
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.swap import Swap, obstacle_on, runs_as_stock, swap_in, swap_out
from yolo11_fast.ops import dispatch

PART = "inference graph"
NOT_ASKED_FOR = unsupported("it was not asked for")

# Ultralytics' timers wait for the whole device, which CUDA forbids while any thread captures.
_inferring_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_capture_lock = threading.RLock()


def announce_thread() -> None:
    """Call before this thread's first work on the device. Waits for a capture that is under way."""
    with _capture_lock:
        _inferring_threads.add(threading.current_thread())


def _has_company() -> bool:
    return any(thread.is_alive() and thread is not threading.current_thread() for thread in _inferring_threads)


@dataclass
class _Replay:
    owner: weakref.ref[Any]  # Weak, so that the graphs' memory is freed as soon as the owner is.
    network: nn.Module
    function: ReplayedFunction
    wants_channels_last: bool
    checked: bool = False
    failure: str | None = None


def replay_network(owner: Any, model: Any, *, wanted: bool, patience: int) -> None:
    """`model` is what the predictor or validator `owner` calls. Its network is the owner's own copy."""
    backend = vars(model).get("backend") if isinstance(model, nn.Module) else None
    swap_out(backend)
    if not wanted:
        note(owner, PART, NOT_ASKED_FOR)
    elif owner.args.compile:
        note(owner, PART, unsupported("the network is compiled"))
    elif not isinstance(model, AutoBackend) or model.format != "pt":
        note(owner, PART, unsupported("the network is not a PyTorch one behind Ultralytics' backend"))
    else:
        network, device = model.model, torch.device(model.device)
        function = ReplayedFunction(copy.copy(model.backend).forward, module=network, patience=patience)
        # Stock leaves the network NCHW on CUDA, where cuDNN then transposes around each convolution on tensor cores.
        tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= (7 if model.fp16 else 8)
        replay = _Replay(weakref.ref(owner), network, function, tensor_cores and owner.args.channels_last is None)
        vars(swap_in(backend, _ReplayedBackend)).update(_fast_local_replay=replay)
        note(owner, PART, unless(obstacle_on(device) or function.reason))


class _ReplayedBackend(Swap):
    model: nn.Module
    _fast_local_replay: _Replay | None = None

    def forward(self, im: Tensor, augment: bool = False, embed: Any = None, **kwargs: Any) -> Any:
        eager = super().forward  # type: ignore[misc]
        replay = self._fast_local_replay
        if replay is None or runs_as_stock() or not isinstance(owner := replay.owner(), Swap):
            return eager(im, augment, embed, **kwargs)
        reason: str | None
        if augment or embed or kwargs:
            reason = "augment, embed or another option of the network is in use"
        elif torch.is_grad_enabled():
            reason = "gradients are being recorded"
        elif self.model is not replay.network:
            reason = "the network was replaced"
        else:
            reason = replay.failure or obstacle_on(im.device)
        with _capture_lock:
            reason = reason or ("several threads predict or validate" if _has_company() else None)
            if not reason:
                result = _first_call_in_channels_last(replay, im) if replay.wants_channels_last else replay.function(im)
        if reason:
            note(owner, PART, unsupported(reason))
            return eager(im, augment, embed, **kwargs)

        if replay.function.reason is None and not replay.checked:
            replay.checked = True
            with dispatch.graphed():
                expected = eager(im)
            if not _close(result, expected):
                replay.failure, result = "its first replay disagreed with the network", expected
                replay.function.release()
        note(owner, PART, unless(replay.failure or replay.function.reason), loud=bool(replay.failure))
        return result


def _first_call_in_channels_last(replay: _Replay, im: Tensor) -> Any:
    def lay_out(memory_format: torch.memory_format) -> None:
        with torch.inference_mode(False), torch.no_grad():
            replay.network.to(memory_format=memory_format)

    replay.wants_channels_last = False
    try:
        lay_out(torch.channels_last)
        return replay.function(im)
    except RuntimeError:  # An edited block may take a view that only NCHW allows. Any other error comes again.
        lay_out(torch.contiguous_format)
    return replay.function(im)


def _close(result: Any, expected: Any) -> bool:
    return all(
        torch.allclose(ours, theirs, REPLAY, REPLAY, equal_nan=True)
        for ours, theirs in zip(tree_leaves(result), tree_leaves(expected), strict=True)
        if isinstance(ours, Tensor)
    )
