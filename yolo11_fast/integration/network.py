"""Finds and swaps the modules of any network."""

from typing import Any

from torch import nn

from yolo11_fast.guard.verdict import Kind, Verdict, unless
from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.model import ModelSwap
from yolo11_fast.integration.modules import MODULE_SWAPS
from yolo11_fast.integration.modules.upsample import UpsampleSwap
from yolo11_fast.integration.notes import can_have_notes, forget_notes, note
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import Swap, swap_out
from yolo11_fast.wiring.slots import Writer


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a YOLO object or a torch.nn.Module, got {type(model).__name__}")


def is_yolo(model: nn.Module) -> bool:
    return hasattr(type(model), "task_map")


def accelerate_network(network: nn.Module, plan: Plan, *, probing: bool = True) -> None:
    """Swap what is not yet swapped under `plan`. With `probing` off, any probe waits for the first call."""
    joined_upsamples: set[nn.Module] = set()
    for module in network.modules():
        if vars(module).get("_fast_plan") is plan:
            continue
        _restore_module(module)
        if ModelSwap.matches(module):
            ModelSwap.install(module, plan, probing=probing)
            joined_upsamples.update(UpsampleSwap.found_in(module) if plan.wants(UpsampleSwap.part) else ())
        elif module in joined_upsamples:
            UpsampleSwap.install(module, plan)
        elif not isinstance(module, Writer):  # Our own modules are fused as they are.
            _swap_module(module, plan, probing)


def _swap_module(module: nn.Module, plan: Plan, probing: bool) -> None:
    objections: list[tuple[str, Verdict]] = []
    for swap in (swap for swap in MODULE_SWAPS if swap.matches(module)):
        verdict = plan.wants(swap.part) and unless(swap.obstacle(module))
        verdict = verdict and plan.recognise(swap.role, module, probing=probing)
        if verdict or verdict.kind is Kind.UNCHECKED:  # It asks again at each call.
            return swap.install(module, plan)
        objections.append((swap.part, verdict))
    return note(module, *objections[0]) if objections else None


def restore_network(network: nn.Module) -> None:
    for module in network.modules():
        _restore_module(module)


def _restore_module(module: Any) -> None:
    if isinstance(module, ModelSwap) and can_have_notes(getattr(module, "criterion", None)):
        criteria.restore_criterion(module.criterion)
    if isinstance(module, Swap):
        swap_out(module)
    forget_notes(module)
