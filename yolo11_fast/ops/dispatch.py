"""The one place that picks kernel or twin. It decides from metadata alone and counts each decision."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto

import torch

from yolo11_fast.versions import KERNEL_OBSTACLE, is_exporting

HAS_TRITON = KERNEL_OBSTACLE is None  # One that is new enough, under a PyTorch that is.
if HAS_TRITON:
    from yolo11_kernels import launch

INTERPRETING = HAS_TRITON and launch.INTERPRETING
KERNEL = "kernel"
ASKED_FOR_TWIN = "the twin was asked for"

# Calls so far in this process, by op and then KERNEL or the reason for the twin.
calls: Counter[tuple[str, str]] = Counter()
latest: dict[str, str] = {}  # The same of each op's latest call.


class KernelUnavailableError(RuntimeError):
    """Under `strict()`, an op could not run its kernel."""


class Mode(Enum):
    """What a thread can ask of all ops and swaps for the length of a block."""

    STRICT = auto()  # See `strict`.
    TWINS = auto()  # See `twins`.
    GRAPHED = auto()  # See `graphed`.
    STOCK = auto()  # Swapped objects run the code of their own class.
    CHECKING = auto()  # A check is running, so no other starts and nothing counts as having run.
    COMPILE_ONLY = auto()  # Kernels are compiled for CPU tensors, and not run.


_modes = threading.local()
_build_failures: dict[torch.device, str | None] = {}


def is_on(mode: Mode) -> bool:
    return getattr(_modes, mode._name_, False)


@contextmanager
def switched(mode: Mode, on: bool = True) -> Iterator[None]:
    """Set a mode for this thread, for the length of a block."""
    before = is_on(mode)
    setattr(_modes, mode._name_, on)
    try:
        yield
    finally:
        setattr(_modes, mode._name_, before)


def strict() -> AbstractContextManager[None]:
    """Every op runs its kernel, however small the input, or raises. So a twin is never compared with itself."""
    return switched(Mode.STRICT)


def twins() -> AbstractContextManager[None]:
    """Every op runs its twin, and swapped modules keep their fused structure on any device."""
    return switched(Mode.TWINS)


def graphed() -> AbstractContextManager[None]:
    """What runs here is, or warms up for, a CUDA graph: launches cost no host time, so small inputs fuse too."""
    return switched(Mode.GRAPHED)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def launches_are_free() -> bool:
    """Whether an input too small to pay for a launch from Python should take its kernel all the same."""
    return INTERPRETING or is_on(Mode.GRAPHED) or is_on(Mode.STRICT) or is_on(Mode.TWINS)


@torch.compiler.assume_constant_result  # Traced by torch 2.11, `is_exporting` is true under any `torch.compile`.
def _is_exporting() -> bool:
    return is_exporting()


def device_obstacle(device: torch.device) -> str | None:
    """Why no kernel can run on `device` right now, or None."""
    if torch.jit.is_tracing() or _is_exporting():
        return "the model is being exported or traced"
    if device.type == "cpu" and (INTERPRETING or is_on(Mode.COMPILE_ONLY)):
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device.type}, and kernels need an NVIDIA GPU"
    return _build_failure(device)


@torch.compiler.assume_constant_result
def _build_failure(device: torch.device) -> str | None:
    if device not in _build_failures:
        failure = KERNEL_OBSTACLE
        if HAS_TRITON:
            try:
                launch.launch_trial_kernel(device)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A missing C compiler, header or driver library: each raises its own type.
                failure = f"Triton cannot build kernels here ({type(error).__name__}: {error})"
        if failure:
            warnings.warn(f"yolo11_fast runs none of its kernels: {failure}", RuntimeWarning, stacklevel=2)
        _build_failures[device] = failure
    return _build_failures[device]


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why no kernel can take `tensor`, or None."""
    if tensor.dtype == torch.float64:
        return "kernels do not compute in float64"
    return device_obstacle(tensor.device)


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def takes_kernel(op: str, tensor: torch.Tensor, own_obstacle: Callable[[], str | None] | None = None) -> bool:
    """Decide for one call of `op`. `own_obstacle` is asked last, so it may use Triton and the device's properties."""
    asked_for_twin = is_on(Mode.TWINS)
    reason = ASKED_FOR_TWIN if asked_for_twin else obstacle(tensor)
    if reason is None and own_obstacle is not None:
        reason = own_obstacle()
    if reason and is_on(Mode.STRICT) and not asked_for_twin:
        raise KernelUnavailableError(f"{op} cannot run its kernel: {reason}")
    _count(op, reason or KERNEL)
    return not reason


@torch.compiler.assume_constant_result  # So a compiled call counts once, when it is traced.
def _count(op: str, how: str) -> None:
    calls[op, how] += 1
    latest[op] = how
