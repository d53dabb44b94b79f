"""`accelerate`, `restore` and `capture_step`. Ultralytics is imported only when it is needed."""

from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from yolo11_fast.integration.network import accelerate_network, check_module, is_yolo, restore_network
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.plan import Plan

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, *, skip: Iterable[str] = ()) -> Model:
    """Swap in fused kernels wherever they are shown to compute the same, in place, and return `model`.

    `model` is a `YOLO` object or any module. `skip` names swaps to leave stock, from `SWAPS`.
    """
    check_module(model)
    plan = Plan.skipping(skip)
    if is_yolo(model):
        from yolo11_fast.integration.yolo import YoloSwap

        YoloSwap.install(model, plan)
    else:
        accelerate_network(model, plan)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return `model`."""
    check_module(model)
    if is_yolo(model):
        from yolo11_fast.integration.yolo import YoloSwap

        YoloSwap.uninstall(model)
    restore_network(model)
    return model


def capture_step(model: Model) -> Model:
    """Make `model(batch)` replay from CUDA graphs in a loop of one's own. `model` is an accelerated network."""
    from yolo11_fast.integration.compat import ENGINE_OBSTACLE

    if ENGINE_OBSTACLE:
        note(model, "step graph", ENGINE_OBSTACLE, loud=True)
        return model
    from yolo11_fast.integration import training

    return training.capture_step(model)
