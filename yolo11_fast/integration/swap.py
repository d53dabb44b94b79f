"""Gives one object new methods, in a way that can be undone, survives `deepcopy` and never reaches a pickle."""

import copy
import copyreg
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from yolo11_fast.ops import dispatch

Owner = TypeVar("Owner")
# Instance attributes with this prefix are ours. Copies keep them; pickles and `swap_out` drop them.
OURS = "_fast_"
_set_class = object.__dict__["__class__"].__set__


class Swap:
    """Base of the mixins that `swap_in` puts in front of an object's own class; `super()` is stock.

    The attribute `_fast_local` holds what a copy must not share or carry, such as CUDA graphs.
    """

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
        state: Any = super().__getstate__()
        return {name: value for name, value in (state or {}).items() if not name.startswith(OURS)}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copyreg.__newobj__, (self.stock_class,), self.__getstate__()  # type: ignore[attr-defined]

    def __copy__(self) -> Any:
        clone: Any = object.__new__(type(self))
        vars(clone).update({name: value for name, value in vars(self).items() if name != "_fast_local"})
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone: Any = object.__new__(type(self))
        memo[id(self)] = clone
        ours = {name: value for name, value in vars(self).items() if name.startswith(OURS) and name != "_fast_local"}
        state = copy.deepcopy(self.__getstate__() | ours, memo)
        getattr(clone, "__setstate__", vars(clone).update)(state)
        return clone


@cache
def _swapped_class(mixin: type, stock_class: type) -> type:
    namespace = {"stock_class": stock_class, "__module__": stock_class.__module__}
    # Python changes an object's class only if the first bases of both lead to the same class without a __dict__.
    root: Any = stock_class
    while root.__dictoffset__:
        root = root.__base__
    same_layout = () if root is object else (type("SameLayout", (root,), {}),)
    return type(stock_class.__name__, (*same_layout, mixin, stock_class), namespace)


def stock_class(owner: object) -> type:
    return owner.stock_class if isinstance(owner, Swap) else type(owner)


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
