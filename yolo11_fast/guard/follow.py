"""Finds what unknown code reads, by looking at each function as it is called, and shows all of that to a watch.

A branch that did not run can run later only if something that the running code reads has changed. So it is enough to
watch the globals, closure cells, defaults and attributes that the functions which did run can reach.
"""

import gc
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from logging import Logger
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from yolo11_fast.guard.reads import Start, is_library, reads_of
from yolo11_fast.guard.source import nested_code
from yolo11_fast.guard.watch import MISSING, PLAIN, Watch

MOST_MEMBERS = 20_000  # In all containers together, since each step looks at each.
# Any other part of the standard library may give another answer each time, as `time`, `random` and `os` do.
_STEADY = {
    *("abc", "argparse", "builtins", "bisect", "collections", "contextlib", "copy", "dataclasses", "enum", "fractions"),
    *("functools", "inspect", "itertools", "logging", "math", "numbers", "operator", "pathlib", "re", "string"),
    *("keyword", "types", "typing", "warnings"),
}
_UNSTEADY_BUILTINS = (open, input, eval, exec, globals)
# Kernel launches, imports, operators and a simulated device call back into Python for their own ends.
_OPAQUE = ("triton", "yolo11_kernels", "importlib", "torch.cuda", "virtual_gpu")


@contextmanager
def following(watch: Watch) -> Iterator[Watch]:
    """Whatever this thread's code can read joins `watch`, as it was before that code ran, or sets its `obstacle`.

    So does each watch that is consulted meanwhile: that covers the known code which a swap stands in for.
    """
    follower, collecting = _Follower(watch), gc.isenabled()
    gc.disable()  # A finaliser would pass for a part of the step.
    try:
        # Backward passes run on this thread too, where they are seen.
        with torch.autograd.set_multithreading_enabled(False), profiled_by(follower.on_event):
            yield watch
    finally:
        follower.undo_writes()
        if collecting:
            gc.enable()


@contextmanager
def profiled_by(hook: Any) -> Iterator[None]:
    before: Any = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        before.enable() if hasattr(before, "enable") else sys.setprofile(before)  # cProfile's is no plain function.


class _Follower:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._members = watch, 0
        self._opaque: FrameType | None = None
        self._seen: dict[Any, Any] = {}  # It holds the values, so that no id is used again.
        self._inner_code: set[CodeType] = set()
        # Code that holds an object in a variable may take any attribute from it that the code names at all.
        self._held: list[tuple[Any, str]] = []
        self._loose: set[str] = set()
        self._outside: list[tuple[str, Tensor, int, Tensor]] = []  # Tensors of no watched module: version and copy.

    def undo_writes(self) -> None:
        for label, tensor, version, saved in self._outside:
            if tensor._version != version:
                self._watch.obstacle = f"it writes to {label}, which belongs to no layer"
                with _disable_current_modes():
                    tensor.data.copy_(saved)

    def on_event(self, frame: FrameType, event: str, _: Any) -> None:
        if self._opaque is not None:
            if frame is self._opaque and event == "return":
                self._opaque = None
        elif event == "call":
            code, module = frame.f_code, frame.f_globals.get("__name__")
            if code is Watch.change.__code__:
                self._watch.included[id(frame.f_locals["self"])] = frame.f_locals["self"]
            elif code.co_name == "__torch_dispatch__" or str(module).startswith(_OPAQUE):
                self._opaque = frame
            elif not is_library(module):
                self._enter(frame)

    def _is_new(self, value: Any, *key: Any) -> bool:
        key = (id(value), *key)
        is_new, self._seen[key] = key not in self._seen, value
        return is_new

    def _enter(self, frame: FrameType) -> None:
        code, variables = frame.f_code, frame.f_locals
        first = code.co_varnames[0] if code.co_argcount else None
        owner = variables.get(first) if first in ("self", "cls") else None
        if code.co_name in ("__init__", "__post_init__"):
            self._is_new(owner, "temporary")
        enclosed = [variables.get(name) for name in code.co_freevars]  # One piece of code may be many closures.
        if code in self._inner_code or not self._is_new(owner, code, *map(id, enclosed)):
            return
        self._inner_code.update(list(nested_code(code))[1:])
        if owner is not None:  # So that a method which is reached through `super()` or an operator is covered too.
            for base in (owner if isinstance(owner, type) else owner.__class__).__mro__:
                if not is_library(base.__module__):
                    self._hold(self._watch.lookup(base, code.co_name), f"{base.__name__}.{code.co_name}")
        reads, cells = reads_of(code), self._cells(code, variables)
        for start, names in reads.paths:
            if start is Start.GLOBAL:
                value = self._watch.attribute(frame.f_globals, names[0])
                self._walk(frame.f_builtins.get(names[0]) if value is MISSING else value, names)
            elif start is Start.CLOSURE:
                if names[0] in cells:
                    self._watch.attribute(cells[names[0]], "cell_contents")
                self._walk(variables.get(names[0]), names)
            elif owner is not None and (id(owner), "temporary") not in self._seen:
                self._walk(owner, names)
            else:
                self._loosen(set(names[1:]))
        named: list[Any] = [*code.co_consts, *map(frame.f_globals.get, {"__name__"} & {*code.co_names})]
        in_sys_modules = {*filter(sys.modules.get, named)} if (Start.GLOBAL, ("sys", "modules")) in reads.paths else ()
        for name in {*reads.imports, *in_sys_modules}:
            for module in [module for full, module in sys.modules.items() if f".{full}".endswith(f".{name}")]:
                self._hold(module, name)
        self._loosen(set(reads.loose))

    def _cells(self, code: CodeType, variables: dict[str, Any]) -> dict[str, CellType]:
        """A frame shows the values in its closure, but only the function has the cells."""
        if not set(code.co_freevars) - {"__class__"}:
            return {}
        for holders in (self._seen.values, partial(gc.get_referrers, code)):
            for function in (one for one in holders() if isinstance(one, FunctionType) and one.__code__ is code):
                cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
                cells = {name: cell for name, cell in cells.items() if name in variables}
                if all(cell.cell_contents is variables[name] for name, cell in cells.items()):
                    return cells
        self._watch.obstacle = f"the variables that {code.co_name} encloses cannot be watched"
        return {}

    def _walk(self, value: Any, names: tuple[str, ...]) -> None:
        for place, name in enumerate(names[1:], 1):
            label = ".".join(names[:place])
            if value is sys and name in ("modules", "version_info", "platform", "maxsize"):  # Libraries consult these.
                return None
            if _is_unsteady(value) or not _has_attributes(value):
                return self._hold(value, label)
            found = self._watch.lookup(value, name)
            if hasattr(type(found), "__get__"):  # A method or a property. An unknown one is followed when it runs.
                if is_library(_home(found)) and not isinstance(value, type | ModuleType):
                    self._hold(value, label)
                    self._take(value, label, set() if isinstance(value, nn.Module) else {"*"})
                self._loosen(set(names[place + 1 :]))
                return self._hold(found, f"{label}.{name}")
            value = found
        return self._hold(value, ".".join(names))

    def _hold(self, value: Any, label: str) -> None:
        """The code has `value` in hand, and may read anything in it."""
        if value is MISSING or isinstance(value, PLAIN) or not self._is_new(value):
            return
        inner: Any = ()
        if _is_unsteady(value):
            drawn = "random" in _home(value)
            self._watch.obstacle = (
                f"it draws random numbers on the host ({label})"
                if drawn
                else f"it uses {label}, which cannot be watched"
            )
        elif isinstance(value, Tensor):
            if self._watch.tensor(value) and not (value.requires_grad or value.is_inference()):
                with _disable_current_modes():
                    self._outside.append((label, value, value._version, value.clone()))
        elif isinstance(value, dict | list | set | deque | tuple | frozenset | np.ndarray):
            self._members += value.size if isinstance(value, np.ndarray) else len(value)
            if self._members > MOST_MEMBERS:
                self._watch.obstacle = f"it uses {label}, which is too large to watch"
                return
            if not isinstance(value, tuple | frozenset):
                self._watch.container(value, f"'{label}'", keys=True)
            inner = () if isinstance(value, np.ndarray) else value.values() if isinstance(value, dict) else value
        elif isinstance(value, MethodType | BuiltinFunctionType):
            inner = [] if isinstance(value.__self__, ModuleType) else [value.__self__, getattr(value, "__func__", None)]
        elif isinstance(value, partial):
            inner = [value.func, value.args, value.keywords]
        elif isinstance(value, staticmethod | classmethod | property):
            inner = [value.fget if isinstance(value, property) else value.__func__]
        elif isinstance(value, FunctionType) and not is_library(_home(value)):
            self._watch.function(value)
            inner = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        if isinstance(value, nn.Module):
            self._watch.tree(value, label)
            inner = value.children()
        is_librarys_code = isinstance(value, ModuleType | type | FunctionType) and is_library(_home(value))
        if _has_attributes(value) and not is_librarys_code:
            self._held.append((value, label))
            self._take(value, label, self._loose)
        for member in list(inner):
            self._hold(member, label)

    def _loosen(self, names: set[str]) -> None:
        if names := names - self._loose:
            self._loose |= names
            for value, label in list(self._held):
                self._take(value, label, names)

    def _take(self, value: Any, label: str, names: set[str]) -> None:
        bases = [*getattr(value, "__mro__", ()), *value.__class__.__mro__]
        present = {name for holder in (value, *bases) if holder is value or not is_library(holder.__module__)
                   for name in getattr(holder, "__dict__", ())}  # fmt: skip
        for name in present if "*" in names else present & names:
            if not name.startswith(("__", "_fast_")):
                self._hold(self._watch.lookup(value, name), f"{label}.{name}")


def _home(value: Any) -> str:
    """The name of the module that defines `value`, or else its class."""
    if isinstance(value, property):
        value = value.fget
    if isinstance(value, ModuleType | FunctionType):
        return str((vars(value) if isinstance(value, ModuleType) else value.__globals__).get("__name__"))
    if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType):
        return value.__self__.__name__
    return str((value if isinstance(value, type) else value.__class__).__module__)


def _is_unsteady(value: Any) -> bool:
    home = _home(value)
    package = home.partition(".")[0]
    if isinstance(value, Iterator | bytearray) or any(value is builtin for builtin in _UNSTEADY_BUILTINS):
        return True
    return home.startswith("numpy.random") or (
        package in sys.stdlib_module_names and package.lstrip("_") not in _STEADY
    )


def _has_attributes(value: Any) -> bool:
    """Whether it keeps its state in attributes that are worth a look."""
    is_stored = hasattr(value, "__dict__") or bool(getattr(type(value), "__slots__", ()))
    return is_stored and not isinstance(value, Tensor | Logger)
