"""`accelerate`, `restore` and `capture_step`. They work without Ultralytics, too."""

from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from yolo11_fast.guard.verdict import unsupported, warn
from yolo11_fast.integration import compat
from yolo11_fast.integration.network import accelerate_network, check_module, is_yolo, restore_network
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.plan import Plan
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
        warn("everything runs as stock", unsupported(TORCH_OBSTACLE))
    else:
        (YoloSwap.install if is_yolo(model) else accelerate_network)(model, plan)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return `model`."""
    check_module(model)
    if is_yolo(model):
        YoloSwap.uninstall(model)
    restore_network(model)
    return model


def capture_step(model: Model) -> Model:
    """Make `model(batch)` replay from CUDA graphs in a loop of one's own. `model` is an accelerated network."""
    if TORCH_OBSTACLE:  # `accelerate` has said so.
        return model
    if not (verdict := compat.STEP_GRAPH.verdict()):
        note(model, "step graph", verdict, loud=True)
        return model
    from yolo11_fast.integration import training

    return training.capture_step(model)
