"""Is this code known? A swap replaces only code that is, since agreement on a sample proves nothing."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from inspect import getattr_static
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from yolo11_fast.guard.isolate import on_cpu_twins
from yolo11_fast.guard.reads import Start, is_library, reads_of
from yolo11_fast.guard.source import Source, source_of
from yolo11_fast.guard.table import known_code, user_table_path
from yolo11_fast.guard.verdict import Checks, Kind, Verdict, agrees, attempt, unchecked, unsupported
from yolo11_fast.guard.watch import MISSING, PLAIN, Watch

ROLES: dict[str, "Role"] = {}
NOT_PROBED = unchecked("it will be compared with the fused form when it first runs")


@dataclass(frozen=True, eq=False)
class Role:
    """A job that a fused form can take over, such as "the forward pass of an attention block"."""

    name: str  # Its key in the tables.
    part: str | None  # The name by which a user may vouch for it, if any.
    table: Path
    # The methods that the fused form stands in for. Their helpers, and the methods that they call on `self`, are found.
    methods: tuple[str, ...]
    # Compares a copy of the object with the fused form, under `on_cpu_twins`. It may return `agrees(**facts)`.
    probe: Callable[[Any], Verdict]
    # Objects whose code goes into a table: from the installed package, and from networks that the user has named.
    examples: Callable[[Sequence[nn.Module]], Iterable[Any]]
    # Globals, imports and methods that may be anything: the fused form uses them afresh, or they do not matter to it.
    honours: tuple[str, ...] = ()
    # Methods of a library that it stands in for too, such as (nn.SiLU, "forward"). They must be the library's own.
    library: tuple[tuple[Any, str], ...] = ()

    def __post_init__(self) -> None:
        ROLES[self.name] = self

    def test(self, owner: Any) -> Verdict:
        with on_cpu_twins():
            verdict = attempt(lambda: self.probe(owner))
        return replace(verdict, facts=json.loads(json.dumps(verdict.facts)))  # As a table would give them.


class Function(NamedTuple):
    label: str  # As "Detect._inference" or "dist2bbox".
    source: Source
    bindings: dict[str, Any]  # Its defaults, and what its globals and closure hold.


class Reading:
    """The live code with which a class, or a Python module, fills a role."""

    def __init__(self, role: Role, holder: type | ModuleType) -> None:
        self.watch, self.checks = Watch(), Checks()
        self.verdict: Verdict | None = None
        self.functions: dict[str, Function] = {}  # By fingerprint.
        self.opaque: list[str] = []  # What has no fingerprint, each as a clause.
        self.methods = set(role.methods)  # An attribute of the instance would hide these.
        self.attributes: set[str] = set()  # All that the code names on `self`.
        self._role, self._holder = role, holder
        self._seen: set[tuple[str, int]] = set()
        try:
            for name in role.methods:
                self._describe(self.watch.lookup(holder, name), name, is_method=True)
        except Exception:  # Unknown code can hold anything, such as a list that contains itself.
            self.opaque.append("its code cannot be read")
        for owner, name in role.library:
            self._untouched(owner, name)
        self.fingerprint = _digest(sorted(self.functions))
        self.guards = self.watch.functions()

    @staticmethod
    def holder_of(owner: Any) -> type | ModuleType:
        """A swapped object names its own class in `stock_class`."""
        return owner if isinstance(owner, (ModuleType, type)) else getattr(type(owner), "stock_class", type(owner))

    def _untouched(self, owner: Any, name: str) -> None:
        function = self.watch.lookup(owner, name)
        if not _is_librarys(function):
            self.opaque.append(f"{owner.__name__}.{name} has been replaced")
        elif isinstance(function, FunctionType) and isinstance(owner, type):
            for start, names in reads_of(function.__code__).paths:
                module = function.__globals__.get(names[0])
                if start is Start.GLOBAL and len(names) == 2 and isinstance(module, ModuleType):
                    self._untouched(module, names[1])

    def _describe(self, value: Any, name: str, *, is_method: bool = False, wrappers: tuple[str, ...] = ()) -> Any:
        """What `value` adds to the fingerprint of the function that reads it. A helper gets one of its own."""
        if isinstance(value, staticmethod | classmethod | property):
            inner, wrappers = value.fget if isinstance(value, property) else value.__func__, (type(value).__name__,)
            return self._describe(inner, name, is_method=not isinstance(value, staticmethod), wrappers=wrappers)
        if decorator := _known_decorator(value):
            wrappers = (*wrappers, decorator) if decorator != "disable" else wrappers
            return self._describe(value.__wrapped__, name, is_method=is_method, wrappers=wrappers)
        if isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__")):
            self._read(value, name, is_method, wrappers)
            return "function"
        if isinstance(value, ModuleType | type) or (callable(value) and _is_librarys(value)):
            if isinstance(value, ModuleType):
                return value.__name__ if is_library(value.__name__) else "module"
            return getattr(value, "__name__", "callable")
        if isinstance(value, dict | list | set | np.ndarray):
            self.watch.container(value, f"'{name}'", keys=True)
        if isinstance(value, dict | list | set | np.ndarray | tuple | frozenset):
            members = (
                value.items() if isinstance(value, dict) else value.tolist() if hasattr(value, "tolist") else value
            )
            described = [self._describe(member, name) for member in members]
            return sorted(described, key=repr) if isinstance(value, set | frozenset) else described
        if not (value is MISSING or isinstance(value, (*PLAIN, logging.Logger))):
            self.opaque.append(f"{name} is a {type(value).__name__}, whose code cannot be read")
        return ascii(value) if isinstance(value, PLAIN) else None

    def _read(self, function: FunctionType, name: str, is_method: bool, wrappers: tuple[str, ...]) -> None:
        if (name, id(function)) in self._seen:
            return
        self._seen.add((name, id(function)))
        self.watch.function(function)
        code, scope = function.__code__, function.__globals__
        label = name if code.co_name != name else function.__qualname__.rpartition("<locals>.")[2]
        if (source := source_of(function)) is None:
            self.opaque.append(f"{label} is a lambda, or its source is gone or has changed since it was imported")
            return
        for module in sorted(reads_of(code).imports - {*self._role.honours}):
            if not is_library(module):
                self.opaque.append(f"{label} imports {module} as it runs, which is not followed")
        defaults = [*(function.__defaults__ or ()), *sorted((function.__kwdefaults__ or {}).items())]
        bindings = {"defaults": self._describe(tuple(defaults), f"a default of {label}"), "decorators": wrappers}
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for start, (root, *names) in sorted(reads_of(code).paths, key=lambda path: path.names):
            if start is Start.FIRST_ARGUMENT:
                if is_method and names and isinstance(self._holder, type):
                    self._follow_method(names[0])
            elif root in source.outer_names and not {root, *names} & {*self._role.honours}:
                watched = (cells[root], "cell_contents") if start is Start.CLOSURE else (scope, root)
                if (value := self.watch.attribute(*watched)) is not MISSING:  # Else it is a builtin.
                    bindings |= self._resolve(value, root, names, is_method and start is Start.CLOSURE)
                elif root == "super" and is_method:
                    self._follow_bases(function)
        fingerprint = _digest([name, source.structure, sorted(bindings.items())])
        self.functions[fingerprint] = Function(label, source, bindings)

    def _resolve(self, value: Any, path: str, names: list[str], is_method: bool) -> dict[str, Any]:
        bindings = {path: self._describe(value, path.rpartition(".")[2], is_method=is_method)}
        if not names or not isinstance(value, ModuleType | type):
            return bindings
        inner = self.watch.lookup(value, names[0])
        if not is_library(value.__name__ if isinstance(value, ModuleType) else value.__module__):
            return bindings | self._resolve(inner, f"{path}.{names[0]}", names[1:], False)
        # What a library has, and under which names, varies with its version. It counts only if someone replaced it.
        if not _is_librarys(inner):
            self.opaque.append(f"{path}.{names[0]} has been replaced")
        elif isinstance(inner, ModuleType | type):
            self._resolve(inner, f"{path}.{names[0]}", names[1:], False)
        return bindings

    def _follow_method(self, name: str) -> None:
        self.attributes.add(name)
        stored = getattr_static(self._holder, name, None)
        if name not in self._role.honours and (isinstance(stored, property | classmethod) or callable(stored)):
            self.methods.add(name)
            self._describe(self.watch.lookup(self._holder, name), name, is_method=True)

    def _follow_bases(self, function: FunctionType) -> None:
        """Whatever `super()` can lead to."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        bases: Any = getattr(self._holder, "__mro__", ())
        definer = cells["__class__"].cell_contents if "__class__" in cells else bases[0]
        later = bases[bases.index(definer) + 1 :] if definer in bases else bases
        for name in set(function.__code__.co_names) - {*self._role.honours}:
            for base in later:
                if isinstance(self.watch.lookup(base, name), FunctionType) and name in vars(base):
                    self._describe(vars(base)[name], name, is_method=True)
                    break


class Recogniser:
    """Answers for each role and class once, and again whenever any of that code has been replaced."""

    def __init__(self, trust: frozenset[str] = frozenset()) -> None:
        self.trust = trust
        self._readings: dict[str, dict[Any, Reading]] = {}

    def recognise(self, role: Role, owner: Any, *, probing: bool = True) -> Verdict:
        """Whether the fused form may stand in for the code of `owner`, an object, class or module. Ask at each call.

        The facts are the probe's, and under "reads" the attributes that the code names on `self`. With `probing` off,
        code that needs a probe stays unchecked.
        """
        holder = Reading.holder_of(owner)
        reading = self._readings.get(role.name, {}).get(holder)
        if (
            torch.compiler.is_compiling()
        ):  # The compiler turns these reads into guards, and compiles again after an edit.
            if reading is None or reading.verdict is None:
                return NOT_PROBED
            for place, name, value in reading.guards:
                if getattr(place, name, None) is not value:
                    return NOT_PROBED
        elif reading is None or reading.watch.change():
            reading = self._readings.setdefault(role.name, {})[holder] = Reading(role, holder)
        if owner is not holder:
            for name in reading.methods:
                if name in owner.__dict__ and not _is_own_method(owner, name, role):
                    return unsupported(f"its {name} is replaced")
            # An edit to `type(owner)` lands on the class that its swap has made.
            if type(owner) is not holder and not torch.compiler.is_compiling():
                for name in reading.methods.intersection(vars(type(owner))):
                    return unsupported(f"its {name} is replaced")
        if reading.verdict is None:
            verdict = self._judge(role, owner, reading, probing)
            if verdict.kind is Kind.UNCHECKED:
                return verdict
            reading.verdict = replace(verdict, facts={**verdict.facts, "reads": frozenset(reading.attributes)})
        return reading.verdict

    def assume(self, role: Role, owner: Any, **facts: Any) -> None:
        """For a probe, in which the fused form has to run on code that is not yet known."""
        holder = Reading.holder_of(owner)
        reading = self._readings.setdefault(role.name, {})[holder] = Reading(role, holder)
        reading.verdict = agrees(**facts, reads=frozenset(reading.attributes))

    def _judge(self, role: Role, owner: Any, reading: Reading, probing: bool) -> Verdict:
        tables = [known for path in (role.table, user_table_path()) if (known := known_code(path).get(role.name))]
        unknown = [one.label for key, one in reading.functions.items() if not any(key in t.functions for t in tables)]
        objections = [f"{label} is not known code" for label in reversed(unknown)] + reading.opaque
        if role.methods and not reading.functions:
            objections.append(f"it has no {role.methods[0]} of its own")
        if objections and role.part not in self.trust:
            remedy = f'If it only rewords the usual code, run `yolo11-fast add-code` or pass trust=["{role.part}"].'
            return unsupported(objections[0], remedy if role.part else "")
        for known in () if objections else tables:
            if reading.fingerprint in known.tested:
                return agrees(**known.tested[reading.fingerprint][1])
        # The user vouches for it, or each function is known but these have never been tested together.
        return reading.checks.verdict(role, lambda: role.test(owner)) if probing else NOT_PROBED


def _is_own_method(owner: Any, name: str, role: Role) -> bool:
    """As folding a BatchNorm away puts the module's own `forward_fuse` in place of its `forward`."""
    others = [getattr(owner, other, None) for other in role.methods if other != name]
    return isinstance(owner.__dict__[name], MethodType) and owner.__dict__[name] in others


def _is_librarys(value: Any) -> bool:
    """Both a wrapper and what it wraps must be. No `partial`, script or layer is, as it may hold anyone's code."""
    if isinstance(value, MethodType):
        return _is_librarys(value.__func__)
    if isinstance(value, FunctionType) or hasattr(type(value), "cache_info"):
        home = getattr(value, "__globals__", {"__name__": "functools"}).get("__name__")
        return is_library(home) and _is_librarys(getattr(value, "__wrapped__", None))
    if isinstance(value, type):
        return is_library(value.__module__)
    home = str(type(value).__module__)  # For NumPy 2.2's Cython functions it is a descriptor, whose text names Cython.
    return (is_library(home) or "cython" in home) and not home.startswith(
        ("functools", "torch.jit", "torch.nn", "unittest")
    )


def _known_decorator(value: Any) -> str | None:
    """The name of PyTorch's decorator that made `value`, if that only switches gradients or the compiler off."""
    if not (isinstance(value, FunctionType) and hasattr(value, "__wrapped__")):
        return None
    cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
    if value.__globals__.get("__name__") == "torch.utils._contextlib" and "ctx_factory" in cells:
        context = getattr(cells["ctx_factory"].cell_contents, "__self__", None)
        if type(context) is torch.no_grad or (type(context) is torch.inference_mode and context.mode):
            return type(context).__name__
    if value.__globals__.get("__name__") == "torch.optim.optimizer" and hasattr(value, "hooked"):
        return "disable"  # It calls an optimizer's step hooks, and comes with the first instance of the class.
    return (
        "disable" if is_library(value.__globals__.get("__name__")) and hasattr(value, "_torchdynamo_disable") else None
    )


def _digest(content: Any) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]
