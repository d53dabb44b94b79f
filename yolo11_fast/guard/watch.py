"""Notices any change to what a swap or a graph depends on, cheaply enough for every step."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import is_dataclass
from inspect import getattr_static
from itertools import chain, repeat
from operator import attrgetter, is_
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# What a graph can hold as a constant, and what compares by value.
PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_BY_VALUE = (*PLAIN, MethodType, BuiltinMethodType)  # A method is bound anew each time that it is read.
MISSING: Any = object()
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_IDLE_IN_A_CALL = {name for name in vars(nn.Module()) if "state_dict" in name or "_hooks_" in name}
_requires_grad = attrgetter("requires_grad")


class _Entries:
    """Shows a dictionary's entries as attributes, so that one `getattr` reads whatever is watched."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.__dict__ = entries


class Watch:
    """Remembers what it is shown, by identity, and constants by value. `change` says what is no longer so.

    Tensors are watched for their address and their need of a gradient; their values are free to change. A swap
    lists in `_fast_unwatched` the attributes that it answers for itself. What `within` watches is not watched again.
    """

    def __init__(self, root: nn.Module | None = None, *, within: "Watch | None" = None) -> None:
        self.obstacle: str | None = None  # Something that it should watch and cannot.
        self.modules: dict[str, nn.Module] = {}
        self.included: dict[int, Watch] = {}
        self._seen: set[Any] = set(within._seen) if within else set()
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._snapshots: list[tuple[str, Any, Any, Iterable[str]]] = []  # Label, container, its copy, what to ignore.
        self._empty: list[Any] = []
        self._views: list[Any] = []  # Live views of the containers, which iterate without a call from Python.
        self._contents: list[Any] = []
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._tensors: list[Tensor] = []
        self._storages: list[torch.UntypedStorage] = []  # Held, so that no address is used again.
        self._tensor_states: tuple[list[int], list[bool]] = ([], [])
        self._classes: list[type] = []
        if root is not None:
            self.tree(root)
            for hooks in HOOKS:
                self.container(getattr(nn.modules.module, f"_global{hooks}"), "the global hooks")

    def attribute(self, owner: Any, name: str) -> Any:
        """Watch `getattr(owner, name)`, or an entry if `owner` is a dictionary, and return it or MISSING."""
        holder = _Entries(owner) if isinstance(owner, dict) else owner
        value = getattr(holder, name, MISSING)
        if id(owner) not in self._seen and self._is_new((id(owner), name)):
            self._owners.append(holder)
            self._names.append(name)
            self._values.append(value)
        return value

    def lookup(self, owner: Any, name: str) -> Any:
        """Watch `owner.name`, and return it or MISSING. No code runs: methods and properties come as stored."""
        if isinstance(owner, ModuleType):
            getattr(owner, name, None)  # It may be imported lazily.
            return self.attribute(vars(owner), name)
        kind = owner if isinstance(owner, type) else owner.__class__
        stored = MISSING if self.attribute(kind, name) is MISSING else getattr_static(kind, name, MISSING)
        if owner is kind or isinstance(stored, property) or name in getattr(type(owner), "_fast_unwatched", ()):
            return stored
        if isinstance(stored, MemberDescriptorType) or name == "__class__":  # A slot.
            return self.attribute(owner, name)
        held = [vars(owner)] if hasattr(owner, "__dict__") else []
        held += [owner._parameters, owner._buffers, owner._modules] if isinstance(owner, nn.Module) else []
        return next((value for entries in held if (value := self.attribute(entries, name)) is not MISSING), stored)

    def function(self, function: FunctionType) -> None:
        """Notebooks reload code by changing a function in place."""
        for name in ("__code__", "__defaults__")[: 1 + bool(function.__defaults__)]:
            self.attribute(function, name)
        if function.__kwdefaults__:
            self.container(self.attribute(function, "__kwdefaults__"), f"a default of {function.__qualname__}")

    def container(self, container: Any, label: str, *, keys: bool = False, ignored: Iterable[str] = ()) -> None:
        """Watch the members of a list, set, deque or NumPy array, or a dictionary's values and perhaps its `keys`."""
        if not self._is_new(id(container)):
            return
        if isinstance(container, np.ndarray):
            self._arrays.append((label, container, container.copy()))
            return
        self._snapshots.append((label, container, container.copy(), ignored))
        if not container:
            self._empty.append(container)
            return
        for view in (container.values(), container.keys())[: 1 + keys] if isinstance(container, dict) else [container]:
            self._views.append(view)
            self._contents += view
            for value in view:
                if isinstance(value, Tensor) and not any(value is container.get(name) for name in ignored):
                    self.tensor(value)

    def tensor(self, tensor: Tensor) -> bool:
        """Returns whether it is new to this watch."""
        if is_new := tensor.layout == torch.strided and self._is_new(id(tensor)):
            self._tensors.append(tensor)
            self._storages.append(tensor.untyped_storage())
            self._tensor_states[0].append(tensor.data_ptr())
            self._tensor_states[1].append(tensor.requires_grad)
        return is_new

    def tree(self, root: nn.Module, prefix: str = "") -> None:
        """Watch each module's class, attributes, children, parameters, buffers and hooks, and the options it holds."""
        for name, module in root.named_modules(prefix=prefix):
            if id(vars(module)) in self._seen:
                continue
            self.modules[name if name not in self.modules else f"{name} {len(self.modules)}"] = module
            self._classes.append(type(module))
            self.attribute(module.__class__, "forward")
            cached = getattr(type(module), "_fast_unwatched", ())
            self.container(vars(module), f"'{name}'" if name else "an attribute of the model", ignored=cached)
            for attribute, value in vars(module).items():
                if isinstance(value, SimpleNamespace | Namespace) or (is_dataclass(value) and type(value) is not type):
                    value = getattr(value, "__dict__", None)
                is_relevant = attribute not in cached and attribute not in _IDLE_IN_A_CALL
                if isinstance(value, dict | list) and is_relevant:
                    self.container(value, f"'{name}.{attribute}'" if name else f"'{attribute}'")

    def _is_new(self, key: Any) -> bool:
        count = len(self._seen)
        self._seen.add(key)
        return len(self._seen) > count

    def change(self) -> str | None:
        """What has changed since it was first watched, or None."""
        if not all(map(is_, map(getattr, self._owners, self._names, repeat(MISSING)), self._values)):
            for owner, name, value in zip(self._owners, self._names, self._values, strict=True):
                if not _is_equal(getattr(owner, name, MISSING), value):
                    return f"'{owner.__name__}.{name}'" if hasattr(owner, "__qualname__") else f"'{name}'"
        if self._snapshots and (change := self._changed_container()):
            return change
        for label, array, saved in self._arrays:
            if array.tobytes() != saved.tobytes():
                return label
        if self._tensors:
            if list(map(Tensor.data_ptr, self._tensors)) != self._tensor_states[0]:
                return "the memory of a parameter or buffer"
            if list(map(_requires_grad, self._tensors)) != self._tensor_states[1]:
                return "the set of frozen parameters"
        if self.modules and list(map(type, self.modules.values())) != self._classes:
            return "a module's class"
        return next(filter(None, map(Watch.change, self.included.values())), None) if self.included else None

    def _changed_container(self) -> str | None:
        contents = list(chain.from_iterable(self._views))
        if any(self._empty) or len(contents) != len(self._contents) or not all(map(is_, contents, self._contents)):
            for label, container, saved, ignored in self._snapshots:
                now, then = _members(container, ignored), _members(saved, ignored)
                if len(now) != len(then) or not all(map(_is_equal, now, then)):
                    return label
            self._contents = contents  # Only caches have changed, or constants were set to the values that they had.
        return None

    def functions(self) -> list[tuple[Any, str, Any]]:
        """Owner, name and value of each watched function."""
        watched = zip(self._owners, self._names, self._values, strict=True)
        return [(owner, name, value) for owner, name, value in watched if isinstance(value, FunctionType)]

    def put_back(self) -> None:
        """Return every attribute and container to what it was."""
        for owner, name, value in zip(self._owners, self._names, self._values, strict=True):
            if not _is_equal(getattr(owner, name, MISSING), value):
                delattr(owner, name) if value is MISSING else setattr(owner, name, value)
        for _, container, saved, _ in self._snapshots:
            if len(container) != len(saved) or not all(map(is_, _members(container), _members(saved))):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(saved)
        for _, array, saved in self._arrays:
            if array.flags.writeable:
                array[...] = saved

    def statistics(self, device: torch.device) -> list[Tensor]:
        """The tensors that a forward pass may update in place."""
        writable = [tensor for tensor in self._tensors if tensor.device == device and 0 not in tensor.stride()]
        return [tensor for tensor in writable if not (isinstance(tensor, nn.Parameter) or tensor.requires_grad)]


def _members(container: Any, ignored: Iterable[str] = ()) -> list[Any]:
    if isinstance(container, dict):
        return [part for entry in container.items() if entry[0] not in ignored for part in entry]
    return sorted(container, key=id) if isinstance(container, set) else list(container)


def _is_equal(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, _BY_VALUE) and first == second)
