"""`accelerate`, `restore` and `capture_step`. They work without Ultralytics, too."""

from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

from torch import nn

from yolo11_fast.guard.verdict import unsupported, warn
from yolo11_fast.integration.criterion import accelerate_criterion
from yolo11_fast.integration.model import ModelSwap
from yolo11_fast.integration.network import accelerate_network, check_module, is_yolo, restore_network
from yolo11_fast.integration.notes import can_have_notes, share_notes
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.training.model_step import ModelStep
from yolo11_fast.integration.yolo import YoloSwap
from yolo11_fast.versions import TORCH_OBSTACLE

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, *, skip: Iterable[str] = (), trust: Iterable[str] = ()) -> Model:
    """Swap in fused kernels wherever the code is known to compute the same, in place, and return `model`.

    `model` is a `YOLO` object or any module. `skip` names swaps to leave stock, from `SWAPS`. `trust` names those whose
    unknown code you vouch for: it is replaced if it agrees with the fused form on a sample.
    """
    check_module(model)
    plan = Plan(skip, trust)
    if TORCH_OBSTACLE:
        _say_once_what_to_upgrade(TORCH_OBSTACLE)
    else:
        (YoloSwap.install if is_yolo(model) else accelerate_network)(model, plan)
    return model


@cache
def _say_once_what_to_upgrade(obstacle: str) -> None:
    warn("everything runs as stock", unsupported(obstacle))


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return `model`."""
    check_module(model)
    if is_yolo(model):
        YoloSwap.uninstall(model)
    restore_network(model)
    return model


def capture_step(model: Model, criterion: object = None) -> Model:
    """Make `model(batch)` and `model(images)` replay from CUDA graphs in a loop of one's own, and return `model`.

    `model` is an Ultralytics network, such as `YOLO(...).model`. It is accelerated if it is not yet, and so is the
    `criterion` that the loop calls on `model(images)`, if there is one. `restore` undoes what is done to `model`.
    """
    check_module(model)
    if not ModelSwap.matches(model):
        raise TypeError(f"model: expected an Ultralytics network such as YOLO(...).model, got {type(model).__name__}")
    network: Any = model if isinstance(model, ModelSwap) else accelerate(model)
    if not TORCH_OBSTACLE:  # Else `accelerate` has said so.
        if can_have_notes(criterion):
            share_notes(accelerate_criterion(criterion, network._fast_plan), network)
        ModelStep(network, owner=network)
    return model
