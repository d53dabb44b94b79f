"""Jobs that check or time one call: an op on a row of the table of cases, or a module."""

import copy
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast import nn as fused_modules
from yolo11_fast.bench.results import OURS, STOCK, Row
from yolo11_fast.bench.timer import MIB, Timer, copy_bytes_per_ms, kernel_device, spread
from yolo11_fast.guard.compare import error_ratio
from yolo11_fast.ops import dispatch
from yolo11_fast.reference import modules as reference_modules
from yolo11_fast.verify.candidates import check_candidates
from yolo11_fast.verify.case import Case, differentiable, observe, output_gradient, widened
from yolo11_fast.verify.cases import all_cases
from yolo11_fast.verify.compare import check_case

COMPILED = "compile"
# By scale: C2PSA's channels and blocks, and the channels of Detect's levels.
WIDTHS = {
    "n": (256, 1, (64, 128, 256)),
    "s": (512, 1, (128, 256, 512)),
    "m": (512, 1, (256, 512, 512)),
    "l": (512, 2, (256, 512, 512)),
    "x": (768, 2, (384, 768, 768)),
}


def _case(identifier: str, rehearsing: bool) -> Case:
    case = next(case for case in all_cases() if case.id == identifier)
    if rehearsing and case.tag == "model":
        return replace(next(tiny for tiny in all_cases("tiny") if tiny.op == case.op), peers=case.peers)
    return case


def check_op(identifier: str, dtype: torch.dtype, rehearsing: bool) -> Row:
    torch.backends.cudnn.allow_tf32 = False  # It would blunt the twin, and with it the tolerance.
    return Row({"error_ratio": check_case(_case(identifier, rehearsing), dtype, kernel_device())})


def check_launch_configs(identifier: str, rehearsing: bool) -> Row:
    case = _case(identifier, rehearsing)
    others = check_candidates(case, case.usual_dtype, kernel_device(), only_last=rehearsing)
    ratios = [check_op(identifier, case.usual_dtype, rehearsing).metrics["error_ratio"], *others]
    return Row({"error_ratio": max(ratios), "launch_configs": len(ratios)})


def time_op(identifier: str, dtype: torch.dtype, variant: str, rehearsing: bool) -> Row:
    """On the most crowded inputs, plain PyTorch may not fit in memory. That is a finding, not a failure."""
    timer, case = Timer(rehearsing), _case(identifier, rehearsing)
    if variant != OURS:
        try:
            return _time_case(timer, case, dtype, variant)
        except torch.OutOfMemoryError:
            return Row(notes=["out of memory"])
    try:
        checked = check_op(identifier, dtype, rehearsing)
    except torch.OutOfMemoryError:
        checked = Row(notes=["not checked at this size, as the twin runs out of memory"])
    row = _time_case(timer, case, dtype, variant)
    return replace(row, metrics=row.metrics | checked.metrics, notes=row.notes + checked.notes)


def _time_case(timer: Timer, case: Case, dtype: torch.dtype, variant: str) -> Row:
    functions = {OURS: case.fused, STOCK: case.twin, **case.peers}
    if variant == COMPILED:  # Where stock makes choices, it does so on the host, and only the twin compiles whole.
        functions[COMPILED] = _compiled(case.twin if case.discrete else functions[STOCK])
    inputs = case.inputs(dtype, timer.device)
    row = _measure(timer, lambda: functions[variant](**inputs), differentiable(inputs), strict=variant == OURS)
    if gpu_ms := row.metrics.get("gpu_ms"):
        if case.least_bytes:
            bytes_per_ms = sum(case.least_bytes(dtype.itemsize)) / gpu_ms
            row.metrics["bandwidth_share"] = bytes_per_ms / copy_bytes_per_ms(timer.rehearsing)
        if any(case.flops):
            row.metrics["tflops"] = sum(case.flops) / gpu_ms / 1e9
    return row


def time_module(name: str, scale: str, batch: int, pixels: int, variant: str, rehearsing: bool) -> Row:
    """In training, channels-last, under fp16 autocast."""
    timer = Timer(rehearsing)
    dtype = torch.float16 if timer.device.type == "cuda" else torch.float32
    torch.manual_seed(0)
    stock, shapes = _build(reference_modules, name, scale, pixels)
    ours, _ = _build(fused_modules, name, scale, pixels)
    ours.load_state_dict(stock.state_dict())
    for module in (stock, ours):
        module.to(timer.device).to(memory_format=torch.channels_last)
    maps = [torch.randn(batch, *shape).to(timer.device, dtype, memory_format=torch.channels_last) for shape in shapes]
    inputs = [each.requires_grad_() for each in maps]

    def forward(module: Callable[..., Any], inputs: list[Tensor]) -> Any:
        with torch.autocast(timer.device.type, enabled=inputs[0].dtype == torch.float16):
            result = module(inputs if name == "Detect" else inputs[0])
        return (result["boxes"], result["scores"]) if name == "Detect" else result

    def observed(module: nn.Module, arguments: dict[str, Any]) -> dict[str, Tensor]:
        return observe(lambda inputs: forward(module, inputs), arguments)

    if variant == OURS:
        few = {"inputs": [each[:2].detach().requires_grad_() for each in inputs]}
        with dispatch.strict():
            got = observed(ours, few)
        peer, exact = observed(stock, few), observed(copy.deepcopy(stock).double(), widened(few))
        if wrong := [tensor for tensor in exact if error_ratio(got[tensor], peer[tensor], exact[tensor]) > 1]:
            raise AssertionError(f"{name} disagrees with the reference in {', '.join(wrong)}")
    module = ours if variant == OURS else stock
    timed = _compiled(module) if variant == COMPILED else module
    leaves = differentiable([inputs, list(module.parameters())])
    return _measure(timer, lambda: forward(timed, inputs), leaves, strict=variant == OURS)


def _build(family: Any, name: str, scale: str, pixels: int) -> tuple[nn.Module, list[tuple[int, int, int]]]:
    channels, blocks, levels = WIDTHS[scale]
    if name == "C2PSA":
        return family.C2PSA(channels, channels, blocks), [(channels, pixels // 32, pixels // 32)]
    head = family.Detect(80, levels)
    sides = [pixels // int(stride) for stride in head.strides]
    return head, [(width, side, side) for width, side in zip(levels, sides, strict=True)]


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # Past a few shapes, an earlier job's function would silently run eagerly.
    return torch.compile(function, dynamic=False)


def _measure(timer: Timer, forward: Callable[[], Any], leaves: list[Tensor], strict: bool) -> Row:
    """GPU time and memory are the kernels'. Wall and host time are those of a user's call, which may take a twin."""
    kernels_only = dispatch.strict if strict else nullcontext
    with kernels_only():
        gradients = [output_gradient(output) for output in differentiable(forward())]

    def both_ways() -> tuple[Tensor | None, ...]:
        outputs = differentiable(forward())
        return torch.autograd.grad(outputs, leaves, gradients, allow_unused=True) if outputs else ()

    metrics: dict[str, float] = {}
    with kernels_only():
        both_ways()
        before = timer.reset_peak()
        with timer.counting_syncs() as syncs:
            kept = sum(gradient.nbytes for gradient in both_ways() if gradient is not None)
        metrics["extra_mib"] = max(timer.peak_mib("allocated") - before - kept / MIB, 0.001)
        metrics["syncs"] = len(syncs)
        queueing_ms = statistics.median(timer.wall_and_host(both_ways)[1])
        # A call that waits for the GPU has no GPU time apart from its wall time.
        samples = [] if syncs else timer.gpu_times(both_ways, queueing_ms)
        if samples:
            metrics["gpu_ms"] = statistics.median(samples)
        if samples and gradients:
            metrics["forward_gpu_ms"] = statistics.median(timer.gpu_times(forward, queueing_ms))
    dispatch.calls.clear()
    both_ways()
    declined = [(op, how) for op, how in dispatch.calls if strict and how != dispatch.KERNEL]
    notes = [f"called eagerly, {op} takes its twin: {how}" for op, how in declined]
    walls, hosts = timer.wall_and_host(both_ways)
    metrics |= {"wall_ms": statistics.median(walls), "host_ms": statistics.median(hosts)}
    return Row(metrics | {"spread": spread(samples or walls)}, {"ms": samples or walls}, notes)
