"""Record Triton interpreter launches; raise on out-of-bounds access and cross-program races.

    with watch_interpreter() as launches:
        my_op(cpu_tensor).sum().backward()

TRITON_INTERPRET=1 must be set before triton is first imported. Each pointer argument gets a tag
in its unused high bits, so an access is checked against the elements of the very tensor (or view)
it derives from. Faults surface as InterpreterError, before memory is touched.
Uses Triton internals; verified on 3.6.0 and 3.8.0.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

TAG_SHIFT = 56
NOBODY, SEVERAL = -1, -2
CONFLICTS = {"load": ("store", "atomic"), "store": ("load", "store", "atomic"), "atomic": ("load", "store")}


@dataclass
class Launch:
    name: str
    grid: tuple[int, ...] = ()
    bytes_loaded: int = 0  # Unmasked lanes, repeats included. An atomic counts as load and store.
    bytes_stored: int = 0


class _Argument:
    """A tensor argument: which storage elements it owns, and which program touched each."""

    def __init__(self, name: str, tensor: torch.Tensor, histories: dict[Any, Any]) -> None:
        storage = tensor.untyped_storage()
        self.name, self.base, self.itemsize = name, storage.data_ptr(), tensor.element_size()
        self.start, size = int(tensor.storage_offset()), storage.nbytes() // self.itemsize
        self.owned = np.zeros(size, bool)
        np.lib.stride_tricks.as_strided(self.owned[self.start :], tensor.shape, tensor.stride())[...] = True
        # Aliasing arguments share one history.
        fresh = {kind: np.full(size, NOBODY, np.int32) for kind in CONFLICTS}
        self.history = histories.setdefault((self.base, self.itemsize), fresh)

    def check_bounds(self, kind: str, addresses: np.ndarray, width: int) -> np.ndarray:
        """Return the indices of the storage elements that `width`-byte accesses cover."""
        covered = (addresses - self.base)[:, None] + np.arange(0, width, self.itemsize)
        index = covered.ravel() // self.itemsize
        valid = (index >= 0) & (index < self.owned.size)
        valid[valid] = self.owned[index[valid]]
        if not valid.all():
            raise IndexError(f"out-of-bounds {kind} at {self.name} + {index[~valid][0] - self.start}")
        return index

    def check_races(self, kind: str, index: np.ndarray, program: Any) -> None:
        for earlier in CONFLICTS[kind]:
            who = self.history[earlier][index]
            if (clash := (who != NOBODY) & (who != program)).any():
                where = f"{self.name} + {index[clash][0] - self.start}"
                raise RuntimeError(f"race at {where}: {kind} after another program's {earlier}")
        who = self.history[kind][index]
        self.history[kind][index] = np.where((who == NOBODY) | (who == program), program, SEVERAL)


@contextmanager
def watch_interpreter(races: bool = True, reverse: bool = False) -> Iterator[list[Launch]]:
    """Yield a list that gains one `Launch` per kernel launch.

    `races` rejects any unsynchronised sharing between programs, including same-value stores and
    lock-protected sections. `reverse` runs the grid backwards, exposing order-dependent results.
    """
    if not isinstance(tl.sum, interpreter.InterpretedFunction):
        raise RuntimeError("set TRITON_INTERPRET=1 before importing triton")
    builder = interpreter.interpreter_builder
    launches: list[Launch] = []
    arguments: list[_Argument] = []
    histories: dict[Any, Any] = {}
    names: dict[int, str] = {}
    real_convert, real_set_index = interpreter._implicit_cvt, builder.set_grid_idx
    real_to_host = interpreter.GridExecutor._init_args_hst

    def begin_launch(executor: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = real_to_host(executor, args, kwargs)
        launches.append(Launch(executor.fn.__name__))
        for state in (arguments, histories, names):
            state.clear()
        names.update(
            {id(value): name for name, value in [*zip(executor.arg_names, args, strict=False), *kwargs.items()]}
        )
        return args, kwargs

    def tag_pointer(value: Any) -> Any:
        converted = real_convert(value)
        if isinstance(value, torch.Tensor):
            arguments.append(_Argument(names.get(id(value), "tuple element"), value, histories))
            converted.handle.data += np.uint64(len(arguments) << TAG_SHIFT)
        return converted

    def set_grid_dim(*grid: int) -> None:
        launches[-1].grid = builder.grid_dim = grid

    def set_grid_idx(*index: int) -> None:
        real_set_index(*(n - 1 - i if reverse else i for i, n in zip(index, builder.grid_dim, strict=True)))

    def check(kind: str, pointers: Any, mask: Any) -> Any:
        """Validate and count one access, and return its pointers without their tags."""
        tagged = pointers.data.astype(np.int64)
        tags = (tagged + (1 << TAG_SHIFT - 1)) >> TAG_SHIFT  # Rounded: offsets may be negative.
        addresses = tagged - (tags << TAG_SHIFT)
        active = np.broadcast_to(True if mask is None else np.asarray(mask.data, bool), tags.shape)
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        for tag in np.unique(tags[active]):
            if not 1 <= tag <= len(arguments):
                raise IndexError(f"{kind} through a pointer that derives from no tensor argument")
            argument = arguments[tag - 1]
            index = argument.check_bounds(kind, addresses[active & (tags == tag)], width)
            if races:
                argument.check_races(kind, index, np.ravel_multi_index(builder.grid_idx, builder.grid_dim))
        moved = int(active.sum()) * width
        launches[-1].bytes_loaded += moved * (kind != "store")
        launches[-1].bytes_stored += moved * (kind != "load")
        return interpreter.TensorHandle(addresses.astype(np.uint64), pointers.dtype)

    def checked(method: str, kind: str, pointer_name: str) -> Any:
        real = getattr(builder, method)
        signature = inspect.signature(real)

        def access(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs).arguments
            bound[pointer_name] = check(kind, bound[pointer_name], bound.get("mask"))
            return real(**bound)

        return patch.object(builder, method, access)

    with ExitStack() as stack:
        for hook in (
            patch.object(interpreter.GridExecutor, "_init_args_hst", begin_launch),
            patch.object(interpreter, "_implicit_cvt", tag_pointer),
            patch.object(builder, "set_grid_dim", set_grid_dim),
            patch.object(builder, "set_grid_idx", set_grid_idx),
            checked("create_masked_load", "load", "ptrs"),
            checked("create_masked_store", "store", "ptrs"),
            checked("create_atomic_rmw", "atomic", "ptr"),
            checked("create_atomic_cas", "atomic", "ptr"),
        ):
            stack.enter_context(hook)
        yield launches
