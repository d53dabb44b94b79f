"""Lets a Triton launcher pass through `torch.compile` without slowing the eager path."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from yolo11_fast.versions import KERNEL_OBSTACLE

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def compilable(
    name: str, *, fake: Callable[..., Any] | None = None, mutates: Sequence[str] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorate a launcher: a plain call when eager (4–8 µs), a custom op (17–25 µs) only while compiling.

    The launcher's annotations must suit `torch.library.custom_op`. `fake` allocates its outputs, with the same strides.
    """

    def decorate(launcher: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        if KERNEL_OBSTACLE:  # It is never called, and an old PyTorch could not register it.
            return launcher
        op = torch.library.custom_op(f"yolo11_fast::{name}", launcher, mutates_args=mutates)
        if fake is not None:
            op.register_fake(fake)

        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return op(*args, **kwargs) if torch.compiler.is_compiling() else launcher(*args, **kwargs)

        return call

    return decorate
