"""What every launcher needs: cheap host arithmetic, the right device, and facts about it."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

INTERPRETING: bool = triton.knobs.runtime.interpret
_NO_SWITCH = nullcontext()


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90.
    multiprocessors: int

    @property
    def shared_bytes(self) -> int:
        """The shared memory that the programs on one multiprocessor may have between them."""
        return 1024 * {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.capability, 99)


# What launch configs assume for CPU tensors. Compilation without a GPU replaces it, target by target.
assumed_gpu = Gpu(capability=90, multiprocessors=132)


def gpu_of(tensor: torch.Tensor) -> Gpu:
    return _gpu_at(tensor.device.index) if tensor.is_cuda else assumed_gpu


@torch.compiler.assume_constant_result  # `torch.compile` warns of any cached function that it has to trace.
def _gpu_at(index: int) -> Gpu:
    return _describe(index)


@cache
def _describe(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


def on_device_of(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, whichever one holds the tensors."""
    if tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    return _NO_SWITCH


# Triton's own versions of these two cost 2.5 µs a call on the host.
def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


@triton.jit
def _store_one(target: tl.tensor) -> None:
    tl.store(target, 1)


def launch_trial_kernel(device: torch.device) -> None:
    """Raise whatever stops Triton from building and launching a kernel on `device`."""
    target = torch.empty(1, dtype=torch.int32, device=device)
    with on_device_of(target):
        _store_one[(1,)](target)
