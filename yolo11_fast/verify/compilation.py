"""Compile, without a GPU, every Triton launch that a block of Python makes.

    with compile_for(90) as kernels:
        my_op(cpu_tensor).sum().backward()

Nothing runs, so outputs are uninitialised. Triton's own launch path derives the signature, constexprs and
specialisations. TRITON_INTERPRET must be unset when Triton is first imported. Uses Triton internals.

As a program, this prints what the compiler reports for the table of cases, and fails on what it should not see:

    python -m yolo11_fast.verify.compilation [--case TEXT] [--target 90] [--dtype float16]
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import click
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from yolo11_fast.ops import dispatch
from yolo11_fast.verify.case import Case, differentiable
from yolo11_fast.verify.cases import all_cases
from yolo11_kernels import launch

# Opt-in shared memory per block. Triton only checks it when loading onto a real device.
SHARED_LIMIT_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
GRID_LIMIT = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class Compiled:
    name: str
    registers: int
    spills: int  # Bytes of per-thread stack and local memory.
    shared: int  # Bytes of dynamic shared memory per block.
    tensor_cores: bool
    wide_loads: bool  # Whether any global load is 128 bits wide.
    narrow_accesses: int  # Global loads and stores of a single 16-bit value.


def _describe(kernel: Any) -> Compiled:
    with tempfile.NamedTemporaryFile(buffering=0) as cubin:
        cubin.write(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {key: int(value) for key, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", listing)}
    ptx = kernel.asm["ptx"]
    return Compiled(
        name=kernel.name,
        registers=usage["REG"],
        spills=usage["STACK"] + usage["LOCAL"],
        shared=kernel.metadata.shared,
        tensor_cores=bool(re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx)),
        wide_loads=bool(re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.[bf]64)|cp\.async\.c[ag]\S* .*, (0x10|16)\b", ptx)),
        narrow_accesses=len(re.findall(r"(ld|st)\.global\S*\.b16", ptx)),
    )


@contextmanager
def compile_for(target: int) -> Iterator[list[Compiled]]:
    """Yield a list that gains one entry per distinct kernel variant. Raise on what the target could not launch."""
    if launch.INTERPRETING:
        raise RuntimeError("compiling needs a process without TRITON_INTERPRET")
    results: list[Compiled] = []
    seen, real_run = set(), JITFunction.run
    fake_driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{target}",  # Kernel caches are keyed by device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", target, 32),
        utils=SimpleNamespace(unload_module=lambda module: None),  # A kernel that has run may be collected meanwhile.
    )

    def run(self: JITFunction, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> None:
        if any(size > limit for size, limit in zip(grid, GRID_LIMIT, strict=False)):
            raise ValueError(f"{self.__name__}: grid {grid} exceeds {GRID_LIMIT}")
        kernel = real_run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.metadata.shared > (limit := SHARED_LIMIT_KIB[target] * 1024):
            raise triton.OutOfResources(kernel.metadata.shared, limit, f"shared memory of {self.__name__}")
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            results.append(_describe(kernel))

    with (
        patch.object(JITFunction, "run", run),
        patch.dict(vars(driver), _active=fake_driver, active=fake_driver),  # Triton 3.4 has the second name.
        patch.object(launch, "assumed_gpu", launch.assumed_gpu._replace(capability=target)),
        dispatch.switched(dispatch.Mode.COMPILE_ONLY),
    ):
        yield results


def compile_case(case: Case, dtype: torch.dtype, target: int) -> list[Compiled]:
    inputs = case.inputs(dtype, "cpu")
    with compile_for(target) as kernels, dispatch.strict():
        if outputs := differentiable(case.fused(**inputs)):
            gradients = [torch.empty_like(output) for output in outputs]
            torch.autograd.grad(outputs, differentiable(inputs), gradients, allow_unused=True)
    return kernels


def faults(case: Case, kernels: list[Compiled], target: int) -> list[str]:
    if target < 80:  # Older GPUs need only be right.
        return []
    found = [] if kernels else ["nothing was launched"]
    found += [f"{kernel.name} spills {kernel.spills} bytes" for kernel in kernels if kernel.spills]
    for feature in ("tensor_cores", "wide_loads"):
        showing = {kernel.name for kernel in kernels if getattr(kernel, feature)}
        found += [f"{name} has no {feature}" for name in getattr(case, feature) if name not in showing]
    return found


@click.command()
@click.option("--case", "text", help="Rows whose id contains this. Default: the rows marked `compiled`.")
@click.option("--target", "targets", type=int, multiple=True, default=tuple(SHARED_LIMIT_KIB))
@click.option("--dtype", help="Default: float16, or the row's first dtype.")
def main(text: str | None, targets: tuple[int, ...], dtype: str | None) -> None:
    failed = False
    for case in (case for case in all_cases() if (text in case.id if text else case.compiled)):
        for target in targets:
            try:
                kernels = compile_case(case, getattr(torch, dtype) if dtype else case.usual_dtype, target)
            except dispatch.KernelUnavailableError as error:
                if target >= 80:
                    raise
                click.echo(f"{case.id} sm_{target}: {error}")
                continue
            for kernel in kernels:
                click.echo(f"{case.id} sm_{target}: {kernel}")
            for fault in faults(case, kernels, target):
                click.echo(f"{case.id} sm_{target}: FAULT: {fault}")
                failed = True
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
