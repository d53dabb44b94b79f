"""Notices any change to a module tree that would make a graph of it stale, cheaply enough for every step."""

from argparse import Namespace
from dataclasses import is_dataclass
from itertools import chain
from operator import attrgetter, is_
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

# What a graph can hold as a constant, and what compares by value.
PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_requires_grad = attrgetter("requires_grad")


class ModuleWatch:
    """A snapshot of every module's attributes, and of the dictionaries, lists and namespaces among them.

    That covers children, parameters, buffers, hooks, training flags and options. Tensors are watched for their
    address and their need of a gradient; their values are free to change.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules = dict(root.named_modules())
        self._snapshots: list[tuple[str, Any, Any]] = []  # Where it is, the container, and a copy of it.
        for name, module in self._modules.items():
            self._add(name, vars(module))
            for attribute, value in vars(module).items():
                if isinstance(value, dict | list):
                    self._add(f"{name}.{attribute}", value)
                elif isinstance(value, SimpleNamespace | Namespace) or is_dataclass(value):
                    self._add(f"{name}.{attribute}", getattr(value, "__dict__", {}))
        for hooks in HOOKS:
            self._add("the global hooks", getattr(nn.modules.module, f"_global{hooks}"))
        self._empty = [container for _, container, saved in self._snapshots if not saved]
        # Live views of the values, which iterate without a call from Python.
        self._views = [_values(container) for _, container, saved in self._snapshots if saved]
        self._contents = list(chain.from_iterable(self._views))
        tensors = {id(value): value for value in self._contents if isinstance(value, Tensor)}
        self._tensors = [tensor for tensor in tensors.values() if tensor.layout == torch.strided]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]  # So that no address is used again.
        self._trainable = list(map(_requires_grad, self._tensors))
        self._classes = list({module.__class__ for module in self._modules.values()})
        self._code = self._current_code()

    def _current_code(self) -> list[Any]:
        return [*map(type, self._modules.values()), *(kind.forward for kind in self._classes)]

    def _add(self, name: str, container: Any) -> None:
        self._snapshots.append((name.lstrip("."), container, container.copy()))

    def change(self) -> str | None:
        """What has changed since the snapshot, or None."""
        contents = list(chain.from_iterable(self._views))
        if any(self._empty) or len(contents) != len(self._contents) or not all(map(is_, contents, self._contents)):
            for name, container, saved in self._snapshots:
                if len(container) != len(saved) or not all(map(_is_equal, _values(container), _values(saved))):
                    return f"'{name}'" if name else "an attribute of the model"
            self._contents = contents  # Only constants were set anew, to the values that they had.
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            return "the memory of a parameter or buffer"
        if list(map(_requires_grad, self._tensors)) != self._trainable:
            return "the set of frozen parameters"
        return None if self._current_code() == self._code else "a module's class"

    def accept(self, owner: object, name: str) -> None:
        """Take the present value of `owner`'s attribute `name` into the snapshot."""
        for _, container, saved in self._snapshots:
            if container is vars(owner):
                saved[name] = container[name]

    def put_back(self) -> None:
        """Return every attribute to the snapshot."""
        for _, container, saved in self._snapshots:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(saved)

    def statistics(self, device: torch.device) -> list[Tensor]:
        """The tensors that a forward pass may update in place."""
        writable = [tensor for tensor in self._tensors if tensor.device == device and 0 not in tensor.stride()]
        return [tensor for tensor in writable if not (isinstance(tensor, nn.Parameter) or tensor.requires_grad)]

    def obstacle(self) -> str | None:
        """What a graph of these modules would skip, or None."""
        if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in HOOKS):
            return "a global module hook is registered"
        for name, module in self._modules.items():
            label = f"'{name}'" if name else "the model"
            if any(getattr(module, hooks) for hooks in HOOKS):
                return f"{label} has a hook"
            if module._compiled_call_impl or getattr(module.forward, "__self__", None) is not module:
                return f"{label} is wrapped or compiled"
            if isinstance(module, nn.SyncBatchNorm) and module.training and torch.distributed.is_initialized():
                return f"{label} is a SyncBatchNorm, and ranks do not capture at the same step"
        return None


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _is_equal(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, PLAIN) and first == second)
