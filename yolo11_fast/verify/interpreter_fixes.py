"""Patch the Triton interpreter faults that matter here. Call before the first launch.

bf16 *arithmetic* raises instead of returning garbage: upcast right after loading, and downcast
only for tl.dot and tl.store.
Uses Triton internals; verified on 3.4.0, 3.6.0 and 3.8.0.
"""

from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle


def _widen(x: TensorHandle) -> TensorHandle:
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _forbid_bf16(*values: Any) -> None:
    if any(value.dtype.scalar == tl.bfloat16 for value in values):
        raise TypeError("the interpreter cannot compute in bf16; use .to(tl.float32) first")


@cache
def fix_interpreter() -> None:
    builder = interpreter.interpreter_builder
    patched_modules: set[str] = set()
    real_cast, real_dot, real_binary = builder.cast_impl, builder.create_dot, builder.binary_op
    real_check = interpreter.ReduceScanOpInterface.check_tensor
    real_patch, real_run = interpreter._patch_lang_tensor, interpreter.GridExecutor.__call__

    def cast(
        x: TensorHandle, dtype: tl.dtype
    ) -> TensorHandle:  # Stock casts to bf16 truncate; GPUs round to nearest even.
        if dtype.scalar != tl.bfloat16:
            return real_cast(_widen(x), dtype)
        value = _widen(x).data.astype(np.float32)
        bits = value.view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return TensorHandle(np.where(np.isnan(value), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)

    def binary_op(lhs: TensorHandle, rhs: TensorHandle, op: Any) -> TensorHandle:
        _forbid_bf16(lhs, rhs)
        return real_binary(lhs, rhs, op)

    def check_reduction(self: Any, inputs: Any) -> None:
        real_check(self, inputs)
        _forbid_bf16(*inputs)

    # Up to 3.6, Triton calls int() on a 1-D array, which NumPy 2.4+ rejects. Triton 3.4 has no scope to undo a patch.
    def patch_tensor(tensor: Any, *scope: Any) -> None:
        real_patch(tensor, *scope)
        (scope[0].set_attr if scope else setattr)(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched_modules.clear()
        return real_run(self, *args, **kwargs)

    # Stock re-patches all of tl on every tl.sum, tl.max, ... call.
    def call(self: InterpretedFunction, *args: Any, **kwargs: Any) -> Any:
        if self.fn.__module__ not in patched_modules:
            patched_modules.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    builder.cast_impl, builder.binary_op = cast, binary_op
    interpreter.ReduceScanOpInterface.check_tensor = check_reduction
    builder.create_dot = lambda a, b, *rest: real_dot(_widen(a), _widen(b), *rest)  # Stock multiplies raw bits.
    builder.create_maxnumf = lambda a, b: builder.binary_op(a, b, np.fmax)  # 3.6 propagates NaN; 3.8 and PTX don't.
    builder.create_minnumf = lambda a, b: builder.binary_op(a, b, np.fmin)
    interpreter._patch_lang_tensor = patch_tensor
    interpreter.GridExecutor.__call__, InterpretedFunction.__call__ = run, call
