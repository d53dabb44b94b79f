"""Gives one object new methods, in a way that can be undone, survives `deepcopy` and never reaches a pickle."""

import copy
import copyreg
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from weakref import WeakValueDictionary

import torch

from yolo11_fast.ops import dispatch

Owner = TypeVar("Owner")
# Instance attributes with this prefix are ours. Copies keep them; pickles and `swap_out` drop them.
OURS = "_fast_"
LOCAL = "_fast_local_"  # Copies drop these too. They hold such things as CUDA graphs and events.
_set_class = object.__dict__["__class__"].__set__
_derived: WeakValueDictionary[Hashable, type] = WeakValueDictionary()

if TYPE_CHECKING:
    StockClass = Any  # Whatever class a mixin is put in front of.
else:
    StockClass = object


class Swap:
    """Base of the mixins that `swap_in` puts in front of an object's own class; `super()` is stock."""

    stock_class: Any

    if not TYPE_CHECKING:

        @property
        def __class__(self) -> type:  # Pickle compares this with the class that it is asked to write.
            return self.stock_class

        @__class__.setter
        def __class__(self, replacement: type) -> None:  # As sharding and quantisation libraries do.
            swap_out(self)
            _set_class(self, replacement)

    def __getstate__(self) -> dict[str, Any]:
        state: Any = getattr(super(), "__getstate__", lambda: vars(self))()
        return {name: value for name, value in (state or {}).items() if not name.startswith(OURS)}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copyreg.__newobj__, (self.stock_class,), self.__getstate__()  # type: ignore[attr-defined]

    def __copy__(self) -> Any:
        clone: Any = object.__new__(type(self))
        vars(clone).update({name: value for name, value in vars(self).items() if not name.startswith(LOCAL)})
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone: Any = object.__new__(type(self))
        memo[id(self)] = clone
        ours = {name: value for name, value in vars(self.__copy__()).items() if name.startswith(OURS)}
        state = copy.deepcopy(self.__getstate__() | ours, memo)
        getattr(clone, "__setstate__", vars(clone).update)(state)
        return clone


def derived_class(name: str, bases: tuple[type, ...], namespace: dict[str, Any], key: Hashable = None) -> type:
    """The same class each time, for as long as it is in use. A cache would keep alive all that a user's class holds."""
    key = (name, *map(id, bases), key)
    return _derived.get(key) or _derived.setdefault(key, type(name, bases, namespace))


def with_globals(function: Any, **replaced: Any) -> FunctionType:
    """The same code with a private copy of its globals, so that nothing changes for any other caller."""
    scope = function.__globals__ | replaced
    rebound = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


class _GenericLayout(Generic[Owner]):
    """A DataLoader's first bases lead to Generic, from which no class may derive without a parameter."""


def _swapped_class(mixin: type, stock_class: type) -> type:
    namespace = {"stock_class": stock_class, "__module__": stock_class.__module__}
    # Python changes an object's class only if the first bases of both lead to the same class without a __dict__.
    root: Any = stock_class
    while root.__dictoffset__:
        root = root.__base__
    root = _GenericLayout if root is Generic else root
    same_layout = () if root is object else (derived_class("SameLayout", (root,), {}),)
    return derived_class(stock_class.__name__, (*same_layout, mixin, stock_class), namespace)


def stock_class(owner: object) -> type:
    return owner.stock_class if isinstance(owner, Swap) else type(owner)


def definer(kind: type, method: str, callee: str) -> Any:
    """The first of a class's bases whose own `method` mentions `callee`. None if there is none."""
    for base in kind.__mro__:
        if callee in getattr(getattr(vars(base).get(method), "__code__", None), "co_names", ()):
            return base
    return None


def _change_class(owner: object, new_class: type) -> None:
    """Own methods that the instance holds bound, as `fuse()` holds `forward_fuse`, follow the class."""
    bound = {
        name: value.__name__
        for name, value in vars(owner).items()
        if isinstance(value, MethodType) and value == getattr(owner, value.__name__, None) and name != value.__name__
    }
    _set_class(owner, new_class)
    vars(owner).update({name: getattr(owner, method) for name, method in bound.items()})


def swap_in(owner: Owner, mixin: type) -> Owner:
    """Put `mixin` in front of `owner`'s class, in place of any earlier one."""
    _change_class(owner, _swapped_class(mixin, stock_class(owner)))
    return owner


def swap_out(owner: object) -> None:
    if isinstance(owner, Swap):
        _change_class(owner, owner.stock_class)
        for name in [name for name in vars(owner) if name.startswith(OURS)]:
            del vars(owner)[name]


@contextmanager
def swapped_out(owner: object) -> Iterator[None]:
    """For stock code that asks for an object's exact type."""
    swapped = type(owner)
    _set_class(owner, stock_class(owner))
    try:
        yield
    finally:
        _set_class(owner, swapped)


def as_stock() -> AbstractContextManager[None]:
    """Every swapped module and loss runs its stock code."""
    return dispatch.switched(dispatch.Mode.STOCK)


def runs_as_stock() -> bool:
    return dispatch.is_on(dispatch.Mode.STOCK)


def obstacle_on(device: torch.device) -> str | None:
    """Why stock's code runs for tensors on `device`, or None."""
    return None if dispatch.is_on(dispatch.Mode.TWINS) else dispatch.device_obstacle(device)


def swaps_take(x: Any) -> bool:
    """Whether a swapped module or loss may run its fused form on `x`."""
    if not isinstance(x, torch.Tensor) or runs_as_stock():
        return False
    if not torch.compiler.is_compiling() and (
        type(x) is not torch.Tensor or torch._C._are_functorch_transforms_active()
    ):
        return False
    return dispatch.is_on(dispatch.Mode.TWINS) or not dispatch.obstacle(x)
