"""The swap of a `YOLO` object: whatever network, trainer, validator or predictor it builds is accelerated too."""

import copy
from typing import Any

import torch
from torch import nn

from yolo11_fast.guard.verdict import unsupported
from yolo11_fast.integration import compat
from yolo11_fast.integration.engine import accelerate_engine
from yolo11_fast.integration.network import accelerate_network, restore_network
from yolo11_fast.integration.notes import forget_notes, note, share_notes
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import StockClass, Swap, stock_class, swap_in, swap_out
from yolo11_fast.integration.trainer import accelerated_trainer
from yolo11_fast.integration.tuning import with_accelerated_trials


class YoloSwap(Swap, StockClass):
    _fast_plan: Plan
    _fast_local_tuning = False

    @staticmethod
    def install(yolo: Any, plan: Plan) -> Any:
        swap_in(yolo, YoloSwap)
        vars(yolo).update(_fast_plan=plan, predictor=None)  # A predictor holds its own copy of the network.
        if isinstance(yolo.model, nn.Module):
            # A probe's backward pass would fix which GPUs the process sees, and older releases choose one later.
            accelerate_network(yolo.model, plan, probing=torch.cuda.is_initialized())
        return yolo

    @staticmethod
    def uninstall(yolo: Any) -> None:
        swap_out(yolo)
        forget_notes(yolo)
        yolo.predictor = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "model" and isinstance(value, nn.Module):
            accelerate_network(value, self._fast_plan)
        elif name == "predictor" and value is not None:
            swap_out(value)
            accelerate_engine(value, self._fast_plan)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if verdict := compat.YOLO_OBJECT.verdict() and compat.TRAINING.verdict():
            trainer = (args[0] if args else kwargs.get("trainer")) or self._smart_load("trainer")
            if isinstance(trainer, type):
                kwargs.pop("trainer", None)
                return super().train(accelerated_trainer(trainer, *self._fast_plan.request), *args[1:], **kwargs)
            verdict = unsupported("`trainer` is not a class")
        note(self, "training", verdict, loud=True)
        return super().train(*args, **kwargs)

    def val(self, *args: Any, **kwargs: Any) -> Any:
        if not (verdict := compat.YOLO_OBJECT.verdict()):
            note(self, "NMS", verdict)
            return super().val(*args, **kwargs)
        validator = (args[0] if args else kwargs.pop("validator", None)) or self._smart_load("validator")

        def build(*args: Any, **kwargs: Any) -> Any:
            built = validator(*args, **kwargs)
            accelerate_engine(built, self._fast_plan)
            share_notes(built, self)
            return built

        return super().val(build, *args[1:], **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        # Stock builds a new predictor unless the one that it has is of exactly the class asked for.
        if self.predictor is not None and kwargs.get("predictor") is stock_class(self.predictor):
            kwargs["predictor"] = type(self.predictor)
        return super().predict(*args, **kwargs)

    def tune(self, *args: Any, **kwargs: Any) -> Any:
        self._fast_local_tuning = True
        try:
            return with_accelerated_trials(super().tune, self._fast_plan)(*args, **kwargs)
        finally:
            del self._fast_local_tuning

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._fast_local_tuning:
            return super().__reduce_ex__(protocol)
        return YoloSwap.install, (copy.copy(self), self._fast_plan)  # Ray pickles this object for each trial.

    def export(self, *args: Any, **kwargs: Any) -> Any:
        network = self.model
        if not isinstance(network, nn.Module):
            return super().export(*args, **kwargs)
        stock = self._modules["model"] = copy.deepcopy(network)
        try:
            restore_network(stock)
            return super().export(*args, **kwargs)
        finally:
            self._modules["model"] = network
