"""Device memory that we hold only for speed, such as graphs and cached images. It goes back when anything needs it.

PyTorch's allocator cannot call back before it fails. But an operator allocates before it writes, so one that has run
out of memory can be run again, where a whole step or a user's callback cannot.
"""

import gc
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from yolo11_fast.guard.verdict import is_out_of_memory, unchecked
from yolo11_fast.ops import dispatch

Result = TypeVar("Result")
GAVE_WAY = unchecked("other work needed its memory", "A smaller batch would leave room for both.")
_BACKWARD_PASSES = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Use(IntEnum):
    """In the order in which memory is given back."""

    IMAGES = 0
    GRAPHS = 1


class Holder(Protocol):
    def give_back(self) -> None:
        """Drop the memory and carry on without it. This may come during any operator, on any thread."""


class _Holding(NamedTuple):
    use: Use
    size: int
    device: torch.device


_holdings: WeakKeyDictionary[Holder, _Holding] = WeakKeyDictionary()


def hold(holder: Holder, use: Use, size: int, device: torch.device) -> None:
    """Say that `holder` now has `size` bytes that it can do without."""
    _holdings[holder] = _Holding(use, size, device)


def let_go(holder: Holder) -> None:
    _holdings.pop(holder, None)


def held_bytes(*uses: Use) -> int:
    return sum(holding.size for holding in list(_holdings.values()) if holding.use in (uses or Use))


def give_back(*uses: Use) -> bool:
    """Take back one holder's memory. Returns whether there was one."""
    holdings = [(holder, holding) for holder, holding in list(_holdings.items()) if holding.use in (uses or Use)]
    if not holdings:
        return False
    holder, _ = min(holdings, key=lambda entry: (entry[1].use, -entry[1].size))
    let_go(holder)
    holder.give_back()
    gc.collect()
    return True


def free_bytes(device: torch.device) -> int:
    """What the allocator can still get from the driver."""
    free, total = torch.cuda.mem_get_info(device)
    share = torch.cuda.get_per_process_memory_fraction(device)
    return free if share == 1 else min(free, int(share * total) - torch.cuda.memory_reserved(device))


def spare_bytes(device: torch.device) -> int:
    """What uncaptured work can still allocate. It cannot borrow from a graph's memory, idle or not."""
    in_graphs = sum(size for use, size, place in list(_holdings.values()) if use is Use.GRAPHS and place == device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_bytes(device) + max(cached - in_graphs, 0)


def retried(work: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call `work`, and again for as long as it runs out of memory and we have some. It must be safe to repeat."""
    while True:
        try:
            return work(*args, **kwargs)
        except RuntimeError as error:
            # A capture cannot take memory that is freed while it runs, and is given up by whoever began it.
            is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            if not is_out_of_memory(error) or is_capturing or dispatch.is_on(dispatch.Mode.GRAPHED) or not give_back():
                raise


class GivingWay(TorchDispatchMode):
    """Inside, every operator is `retried`, in backward passes too. Each costs the host some microseconds more."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:  # Else `torch.compile` would leave its functions uncompiled.
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return retried(op, *args, **(kwargs or {}))


class CallsGiveWay(TorchFunctionMode):
    """The same for anyone's code, call by call. It is slower, but leaves alone what an export sees of operators."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        if function not in _BACKWARD_PASSES:
            return retried(function, *args, **(kwargs or {}))
        with GivingWay():  # As a whole, a backward pass cannot be repeated.
            return function(*args, **(kwargs or {}))

    def switch(self, on: bool) -> None:
        """For a span that is no block of code. Others may end first, so it goes beneath all but the default device."""
        modes = [mode for _ in range(torch._C._len_torch_function_stack()) if (mode := _pop_mode()) is not self][::-1]
        place = int(bool(modes) and isinstance(modes[0], DeviceContext))
        for mode in modes[:place] + [self] * on + modes[place:]:
            _push_mode(mode)
