"""What the swaps of validators and predictors share."""

from functools import cache
from typing import Any

from yolo11_fast.integration.swap import stock_class, swap_in


def swap_around(owner: object, outer: type, inner: type) -> None:
    """Put `outer` in front of `owner`'s class, and `inner` just in front of its own base, if `owner` has that base.

    A task's or a user's subclass then runs unchanged, and reaches `inner` only if it calls `super()`.
    """
    swap_in(owner, _around(outer, stock_class(owner), inner))


@cache
def _around(outer: type, stock: type, inner: type) -> type:
    base = inner.__mro__[1]
    if not issubclass(stock, base):
        return outer
    return type(stock.__name__, (outer, inner) if stock is base else (outer, stock, inner), {})


def local_state(owner: object) -> dict[str, Any]:
    """What has been checked or captured for `owner`. Copies and pickles leave it out."""
    return vars(owner).setdefault("_fast_local", {})
