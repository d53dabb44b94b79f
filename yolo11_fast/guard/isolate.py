"""Runs a check so that the model, the random generators and other threads notice nothing."""

import copy
import pickle
import random
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from yolo11_fast.guard.follow import profiled_by
from yolo11_fast.ops import dispatch
from yolo11_fast.wiring.attachments import attachment

CPU = torch.device("cpu")


def replicate(module: nn.Module, *, device: Any = None, dtype: torch.dtype | None = None) -> Any:
    """A copy without hooks, and with BatchNorm in place of SyncBatchNorm."""
    memo: dict[int, Any] = {}
    for part in module.modules():
        for name, value in [*vars(part).items(), *part._parameters.items(), *part._buffers.items()]:
            if isinstance(value, Tensor):
                clone = value.detach().to(device, dtype if value.is_floating_point() else None, copy=True)
                memo[id(value)] = nn.Parameter(clone, value.requires_grad) if name in part._parameters else clone
            elif name.endswith("_hooks") and isinstance(value, OrderedDict):
                memo[id(value)] = OrderedDict()
            elif name == "process_group":
                memo[id(value)] = None
    replica = copy.deepcopy(module, memo)
    for part in replica.modules():
        if attachment(part) == "a replaced forward":  # It would call the original.
            del part.forward
        if type(part) is nn.SyncBatchNorm:
            part.__class__ = nn.BatchNorm2d  # type: ignore[assignment]
    return replica


def noise_like(tensor: Tensor, seed: int = 0) -> Tensor:
    """The same values for any dtype and layout, drawn from no global generator."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    values = torch.randn(tensor.shape, generator=generator, device=tensor.device, dtype=torch.float32)
    return torch.empty_like(tensor).copy_(values.bfloat16())


@contextmanager
def without_trace(device: torch.device) -> Iterator[None]:
    """Gradients are on and autocast is off, whatever the caller had, and no other check starts.

    Activation checkpointing, dispatch modes and the preparation of a graph see nothing of what runs here.
    """
    with (
        profiled_by(None),
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        dispatch.switched(dispatch.Mode.CHECKING),
    ):
        yield


@contextmanager
def on_cpu_twins() -> Iterator[None]:
    """The setting of a probe: no trace, seeded draws, new tensors on the CPU, and fused forms that run their twins."""
    with without_trace(CPU), private_draws(), CPU, dispatch.twins(), dispatch.switched(dispatch.Mode.STOCK, False):
        yield


class Draws(TorchDispatchMode):
    """Generators that stand in for the global ones, on one thread."""

    def __init__(self, python_seed: int, numpy_seed: int) -> None:
        super().__init__()
        self.python, self.numpy = Random(python_seed), RandomState(numpy_seed)
        self.devices: set[torch.device] = set()  # Where PyTorch has drawn.
        self._first_host_state = self._host_state()
        self._generators: dict[torch.device, torch.Generator] = {}

    @property
    def on_host(self) -> bool:
        """Whether anything was drawn from Python's or NumPy's generator."""
        return self._host_state() != self._first_host_state

    def _host_state(self) -> bytes:
        return pickle.dumps((self.python.getstate(), self.numpy.get_state()))

    def __bool__(self) -> bool:
        return bool(self.devices) or self.on_host

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags or kwargs.get("generator") is not None:
            return op(*args, **kwargs)
        like = next((argument.device for argument in args if isinstance(argument, Tensor)), CPU)
        device = torch.empty(0, device=kwargs.get("device") or like).device
        if device.type not in ("cpu", "cuda"):
            return op(*args, **kwargs)
        own = self._generators.setdefault(device, torch.Generator(device).manual_seed(0))
        packet, before = op.overloadpacket, own.get_state()
        if any("Generator" in str(getattr(packet, overload)._schema) for overload in packet.overloads()):
            result = packet(*args, **kwargs | {"generator": own})
        else:  # Dropout on a GPU takes no generator, so the global one has our state for the length of that launch.
            shared = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            theirs = shared.get_state()
            shared.set_state(before)
            try:
                result = op(*args, **kwargs)
                own.set_state(shared.get_state())
            finally:
                shared.set_state(theirs)
        if not torch.equal(own.get_state(), before):
            self.devices.add(device)
        return result


_private: dict[int, Draws] = {}  # By thread.
_private_lock = threading.Lock()


class _Redirected(ModuleType):
    """The class of `random` and `numpy.random` while any thread has private draws. Others see them unchanged."""

    def __getattribute__(self, name: str) -> Any:
        shared = super().__getattribute__(name)
        kind = Random if self is random else RandomState
        if threading.get_ident() not in _private or name.startswith("_") or not hasattr(kind, name):
            return shared

        def draw(*args: Any, **kwargs: Any) -> Any:  # It decides at each call, since an import may keep it.
            draws = _private.get(threading.get_ident())
            own = shared if draws is None else getattr(draws.python if self is random else draws.numpy, name)
            return own(*args, **kwargs)

        return draw


@contextmanager
def private_draws(python_seed: int = 0, numpy_seed: int = 0) -> Iterator[Draws]:
    """This thread draws from seeded generators of its own. What is yielded is true once it has drawn from any.

    Saving and restoring the global generators would take another thread's draws for ours, and make it repeat them.
    A function that was bound earlier, as by `from random import uniform`, still draws from the global one.
    """
    draws, thread = Draws(python_seed, numpy_seed), threading.get_ident()
    with _private_lock:
        outer, _private[thread] = _private.get(thread), draws
        random.__class__ = np.random.__class__ = _Redirected
    try:
        with draws:
            yield draws
    finally:
        with _private_lock:
            _private.pop(thread) if outer is None else _private.update({thread: outer})
            if not _private:
                random.__class__ = np.random.__class__ = ModuleType
