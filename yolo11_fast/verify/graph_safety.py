"""Reject, on CPU tensors, the usual operations that break CUDA graph capture. A stand-in, not a proof."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


def _reject(what: object) -> NoReturn:
    raise RuntimeError(f"not CUDA-graph-safe: {what}")


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, torch.Generator):
        return value.device
    return value.nbytes() if isinstance(value, torch.UntypedStorage) else value


class _ForbidSync(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.trace: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                _reject("boolean-mask indexing; use torch.where or masked_fill")
        elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
            _reject(op)
        elif op is aten.lift_fresh.default and args[0].ndim:
            _reject("tensor built from a Python sequence (a host-to-device copy)")
        self.trace.append((op, [_describe(value) for value in tree_leaves((args, kwargs))]))
        return op(*args, **(kwargs or {}))


@contextmanager
def forbid_host_sync() -> Iterator[list[Any]]:
    """Yield the trace of operations, shapes and scalars; it must be equal for any two batches.

    Blind to `cpu_tensor.to(device)`, to Triton's scalar arguments, and to operations inside custom ops.
    """
    # These never reach the dispatcher for CPU tensors.
    methods: dict[str, Any] = {
        name: lambda *_, name=name, **__: _reject(f".{name}()") for name in ("tolist", "numpy", "cpu")
    }
    with patch.multiple(torch.Tensor, **methods), _ForbidSync() as mode:
        yield mode.trace
