"""The swap of a whole Ultralytics model: its loss."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.modules.base import StockModule
from yolo11_fast.integration.modules.logits import logits_by_level
from yolo11_fast.integration.modules.replica import is_forward_only
from yolo11_fast.integration.notes import notes_of
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import Swap, runs_as_stock, swap_in, swapped_out
from yolo11_fast.wiring.attachments import attachment


class ModelSwap(Swap, StockModule):
    """`_fast_local`, if set, is a captured step that stands in for `uncaptured_loss`."""

    @staticmethod
    def matches(module: nn.Module) -> bool:
        methods = all(hasattr(type(module), name) for name in ("loss", "init_criterion"))
        return methods and isinstance(module._modules.get("model"), nn.Sequential)

    @staticmethod
    def install(model: Any, plan: Plan) -> None:
        hands_on = _hands_logits_on(model)
        swap_in(model, ModelSwap)
        vars(model).update(_fast_plan=plan, _fast_hands_logits_on=hands_on)
        if getattr(model, "criterion", None) is not None and not is_forward_only():  # Else its first call does this.
            model.prepare_criterion()

    def loss(self, batch: Any, preds: Any = None) -> Any:
        captured = self.__dict__.get("_fast_local")
        if preds is None and captured is not None and not runs_as_stock():
            return captured(batch)
        return self.uncaptured_loss(batch, preds)

    def uncaptured_loss(self, batch: Any, preds: Any = None) -> Any:
        compiling = torch.compiler.is_compiling()
        if getattr(self, "criterion", None) is None or not (compiling or notes_of(self.criterion)):
            self.prepare_criterion()
        if compiling:
            return super().loss(batch, preds)
        unseen = self._fast_hands_logits_on and not attachment(self.model[-1]) and not attachment(self)
        with logits_by_level() if unseen and criteria.takes_levels(self.criterion) else nullcontext():
            return super().loss(batch, preds)

    @torch.compiler.disable
    def prepare_criterion(self) -> None:
        if getattr(self, "criterion", None) is None:
            self.criterion = self.init_criterion()
        skip = self._fast_plan.skip
        criteria.accelerate_criterion(self.criterion, decode="decode" not in skip, loss="loss" not in skip)

    def _predict_augment(self, x: torch.Tensor) -> Any:
        with swapped_out(self.model[-1]):  # Stock augments only for a head of exactly its own class.
            return super()._predict_augment(x)


class _OpaqueLayer(nn.Module):
    f, i = -1, 0  # Ultralytics' names for a layer's input and index.

    def __init__(self) -> None:
        super().__init__()
        self.output = object()

    def forward(self, x: Any) -> object:
        return self.output


def _hands_logits_on(model: Any) -> bool:
    """Whether `loss` gives the last layer's output to the criterion without looking at it."""
    layer, received = _OpaqueLayer(), []
    shell = object.__new__(model.__class__)
    vars(shell).update(vars(model), _modules={"model": nn.Sequential(layer)})
    vars(shell).update(criterion=lambda preds, batch: received.append(preds))
    if any(name in vars(model) for name in ("forward", "predict", "_predict_once", "loss")):
        return False
    try:
        shell.loss({"img": torch.zeros(1, 3, 32, 32)})
    except Exception:  # It looked.
        return False
    return received == [layer.output]
