"""Finds and swaps the modules of any network."""

from collections.abc import Hashable
from typing import Any

from torch import nn

from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.model import ModelSwap
from yolo11_fast.integration.modules.base import ModuleSwap
from yolo11_fast.integration.modules.blocks import BLOCK_SWAPS
from yolo11_fast.integration.modules.check import probe
from yolo11_fast.integration.modules.head import BoxesSwap, InferenceSwap, InlineSwap
from yolo11_fast.integration.modules.logits import LevelsSwap
from yolo11_fast.integration.modules.upsample import UpsampleSwap
from yolo11_fast.integration.notes import forget_notes, note
from yolo11_fast.integration.plan import SKIPPED, Plan
from yolo11_fast.integration.swap import Swap, swap_out
from yolo11_fast.wiring.slots import Writer

MODULE_SWAPS: tuple[type[ModuleSwap], ...] = (*BLOCK_SWAPS, LevelsSwap, InferenceSwap, BoxesSwap, InlineSwap)
_PLACE_IN_MODEL = {"i", "f", "np", "type", "training"}


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a YOLO object or a torch.nn.Module, got {type(model).__name__}")


def is_yolo(model: nn.Module) -> bool:
    return hasattr(type(model), "_smart_load")


def accelerate_network(network: nn.Module, plan: Plan) -> None:
    """Swap what is not swapped yet. Modules that were swapped under another plan are probed again."""
    verdicts: dict[Hashable, tuple[type[ModuleSwap] | None, str | None]] = {}
    joined_upsamples: set[nn.Module] = set()
    for module in network.modules():
        if vars(module).get("_fast_plan") is plan:
            continue
        _restore_module(module)
        if ModelSwap.matches(module):
            ModelSwap.install(module, plan)
            joined_upsamples.update(UpsampleSwap.found_in(module) if "norm" not in plan.skip else ())
        elif module in joined_upsamples:
            UpsampleSwap.install(module, plan)
        # Our own modules are fused as they are.
        elif not isinstance(module, Writer) and (candidates := [swap for swap in MODULE_SWAPS if swap.matches(module)]):
            kind = _kind(module)
            if kind not in verdicts:
                verdicts[kind] = _choose(module, candidates, plan)
            swap, reason = verdicts[kind]
            if swap is None:
                note(module, candidates[0].part, reason)
            else:
                swap.install(module, plan)


def restore_network(network: nn.Module) -> None:
    for module in network.modules():
        _restore_module(module)


def _restore_module(module: Any) -> None:
    if isinstance(module, ModelSwap) and getattr(module, "criterion", None) is not None:
        criteria.restore_criterion(module.criterion)
        forget_notes(module.criterion)
    if isinstance(module, Swap):
        swap_out(module)
    forget_notes(module)


def _choose(
    module: nn.Module, candidates: list[type[ModuleSwap]], plan: Plan
) -> tuple[type[ModuleSwap] | None, str | None]:
    if candidates[0].part in plan.skip:
        return None, SKIPPED
    reasons = []
    for swap in candidates:
        if (reason := probe(module, swap)) is None:
            return swap, None
        reasons.append(reason)
    return None, min(reasons, key=len)  # The plainest.


def _kind(module: nn.Module) -> Hashable:
    """Modules of one kind run the same code in the same way, and share one probe."""

    def value_or_identity(value: Any) -> Hashable:
        return value if isinstance(value, bool | int | float | str | None) else id(value)

    own = {
        name: value for name, value in vars(module).items() if not name.startswith("_") and name not in _PLACE_IN_MODEL
    }
    settings = tuple((name, name == "forward" or value_or_identity(value)) for name, value in own.items())
    children = tuple((name, child.__class__) for name, child in module.named_modules())
    return settings, children, tuple(module._parameters)
