"""What the swaps of validators and predictors share."""

from yolo11_fast.integration.swap import derived_class, stock_class, swap_in


def swap_around(owner: object, outer: type, inner: type) -> None:
    """Put `outer` in front of `owner`'s class, and `inner` just in front of its own base, if `owner` has that base.

    A task's or a user's subclass then runs unchanged, and reaches `inner` only if it calls `super()`.
    """
    swap_in(owner, _around(outer, stock_class(owner), inner))


def _around(outer: type, stock: type, inner: type) -> type:
    base = inner.__mro__[1]
    if not issubclass(stock, base):
        return outer
    return derived_class(stock.__name__, (outer, inner) if stock is base else (outer, stock, inner), {})
