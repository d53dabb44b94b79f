"""Is a kernel right on a case?"""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.guard.compare import error_ratio
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.case import Case, observe, widened


def with_levels_joined(seen: dict[str, Tensor]) -> dict[str, Tensor]:
    """The gradients of a list of levels as one tensor. Alone, a level with no weight would make noise its scale."""
    parts = defaultdict(list)
    for name, tensor in seen.items():
        parts[re.sub(r"^(gradient of .*)\[\d+\]$", r"\1", name)].append(tensor)
    return {name: torch.cat([part.flatten() for part in own]) if own[1:] else own[0] for name, own in parts.items()}


def error_ratios(
    case: Case, dtype: torch.dtype, device: torch.device | str, fused: Callable[..., Any] | None = None
) -> dict[str, float]:
    """For each output, gradient and input: the kernel's error as a share of what the tolerance rule allows."""
    with dispatch.strict():
        settled = case.settle(case.inputs(dtype, device)) if case.settle else {}
        ours = observe(fused or case.fused, case.inputs(dtype, device) | settled)
    peer = observe(case.twin, case.inputs(dtype, device) | settled)
    has_oracle = settled or not case.discrete
    exact = observe(case.twin, widened(case.inputs(dtype, device) | settled)) if has_oracle else peer
    if ours.keys() != exact.keys():
        raise AssertionError(f"{case.id}: the op gave {list(ours)}, and its twin {list(exact)}")
    ours, peer, exact = map(with_levels_joined, (ours, peer, exact))
    return {name: error_ratio(ours[name], peer[name], exact[name]) for name in exact}


def check_case(
    case: Case, dtype: torch.dtype, device: torch.device | str, fused: Callable[..., Any] | None = None
) -> float:
    """Return the worst error ratio, or raise AssertionError naming the tensors that are wrong."""
    ratios = error_ratios(case, dtype, device, fused)
    if wrong := [f"{name} ({ratio:.3g}× the allowed error)" for name, ratio in ratios.items() if ratio > 1]:
        raise AssertionError(f"{case.id} in {dtype}: {', '.join(wrong)}")
    return max(ratios.values())
