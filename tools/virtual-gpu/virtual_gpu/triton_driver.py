"""Triton compiles for the device as usual. Its launcher and its calls to the driver are replaced here."""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia_driver
from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel

from virtual_gpu import launches, runtime, watching
from virtual_gpu.ordering import Access
from virtual_gpu.ptx.flops import FlopCounter, Flops
from virtual_gpu.ptx.program import Program

MAX_GRID = (2**31 - 1, 65535, 65535)
FLOAT_FORMATS = {"fp16": "e", "fp32": "f", "f32": "f", "fp64": "d"}

# What each kernel was compiled to, by its hash. Triton does not give that to a launcher.
_stages: dict[str, dict[str, str]] = {}


class Utils:
    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[int, int, int, int, int]:
        """Module, function, registers, spills and most threads. The cubin is not what runs."""
        return 1, 1, 0, 0, 1024

    def unload_module(self, module: int) -> None:
        pass

    def get_device_properties(self, device: int) -> dict[str, int]:
        properties: Any = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": properties.shared_memory_per_block_optin,
            "multiprocessor_count": properties.multi_processor_count,
            "max_num_regs": properties.regs_per_multiprocessor,
            "warpSize": properties.warp_size,
            # An H100's, in kHz and bits. PyTorch 2.8 does not tell them.
            "sm_clock_rate": 1980000,
            "mem_clock_rate": 2619000,
            "mem_bus_width": 5120,
        }


def _flatten(types: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from _flatten(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _parameter(index: int, kind: str, value: Any) -> int:
    if kind in FLOAT_FORMATS:
        return int.from_bytes(struct.pack(FLOAT_FORMATS[kind], value), "little")
    if kind[0] in "iu":
        return int(value) % 2**64
    if kind[0] != "*":
        raise NotImplementedError(f"the virtual GPU takes no arguments of type {kind}")
    address = (value or 0) if isinstance(value, int | None) else value.data_ptr()
    if address and not runtime.allocation_at(address):
        raise ValueError(f"Pointer argument (at {index}) cannot be accessed from Triton (cpu tensor?)")
    return address


def _region(pointer: Any) -> tuple[int, int] | None:
    """What a kernel may reach through a pointer argument."""
    if isinstance(pointer, int | None):
        return runtime.allocation_at(pointer or 0)
    storage = getattr(pointer, "base", pointer).untyped_storage()  # `triton.reinterpret` wraps its tensor.
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._source, self._metadata, self._stages = source, metadata, _stages[metadata.hash]

    @cached_property
    def _program(self) -> Program:
        return Program(self._metadata.name, self._stages["ptx"])

    @cached_property
    def _flop_counter(self) -> FlopCounter:
        return FlopCounter(self._program)

    def _count_flops(self, grid: list[int], parameters: list[int]) -> Flops:
        return self._flop_counter.count(grid, self._metadata.num_warps, parameters)

    @cached_property
    def _makes_pointers(self) -> bool:
        """From integers, as a multi-tensor kernel does. It may then reach all device memory."""
        return "tt.int_to_ptr" in self._stages["ttir"]

    def __call__(self, *everything: Any) -> None:
        *grid, stream, _function, _metadata, hook_metadata, enter_hook, exit_hook = everything[:9]
        if any(not 0 <= size <= most for size, most in zip(grid, MAX_GRID, strict=True)):
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        with torch._C.DisableTorchFunction():
            arguments = list(_flatten(tuple(self._source.signature.values()), everything[9:]))
            parameters = [_parameter(index, kind, value) for index, (kind, value) in enumerate(arguments)]
            regions = {_region(value) for kind, value in arguments if kind[0] == "*"} - {None}
            description = launches.described([getattr(value, "base", value) for _, value in arguments])
        if enter_hook:
            enter_hook(hook_metadata)
        if all(grid):
            integers = [description[index] for index, (kind, _) in enumerate(arguments) if kind[:2] in ("*i", "*u")]
            run = partial(self._run, grid, parameters, sorted(regions), description, integers)
            count_flops = partial(self._count_flops, grid, parameters)
            launches.submit(launches.Launch(self._metadata.name, True, description, (), run, count_flops), stream)
        if exit_hook:
            exit_hook(hook_metadata)

    def _run(
        self, grid: list[int], parameters: list[int], regions: list[Any], arguments: list[Any], integers: list[Any]
    ) -> list[Access]:
        if not launches.is_skipping:
            if self._makes_pointers:
                regions = regions + runtime.allocations()
            accesses = self._program.run(grid, self._metadata.num_warps, self._metadata.shared, parameters, regions)
            confined = () if self._makes_pointers else accesses
            watching.note_launch(self._metadata.name, grid, list(launches.layouts_in(arguments)), confined)
            return accesses
        for layout in launches.layouts_in(integers):  # Any of them may be a result that the host takes for an error.
            if 0 < layout.distinct_bytes <= launches.LARGEST_ZEROED_BYTES:
                for start, end in layout.runs().tolist():
                    ctypes.memset(start, 0, end - start)
        return []


class VirtualTarget(GPUTarget):
    """Marks what is compiled to run here. Nothing reads its cubin, and ptxas would add a third to the time."""


def install() -> None:
    nvidia_driver.CudaUtils, nvidia_driver.CudaLauncher = Utils, Launcher
    real_target, real_cubin, real_hash = CudaDriver.get_current_target, CUDABackend.make_cubin, CUDABackend.hash
    real_load = CompiledKernel._init_handles

    def load(kernel: Any) -> None:
        _stages[kernel.metadata.hash] = kernel.asm
        real_load(kernel)

    def get_current_target(driver: Any) -> VirtualTarget:
        return VirtualTarget(**vars(real_target(driver)))

    def make_cubin(backend: Any, *arguments: Any) -> bytes:
        return b"" if isinstance(backend.target, VirtualTarget) else real_cubin(backend, *arguments)

    def cache_key(backend: Any) -> str:  # Keeps kernels without a cubin apart from whole ones in Triton's cache.
        return real_hash(backend) + ("-virtual" if isinstance(backend.target, VirtualTarget) else "")

    CompiledKernel._init_handles = load
    CudaDriver.get_current_target, CUDABackend.make_cubin, CUDABackend.hash = get_current_target, make_cubin, cache_key
