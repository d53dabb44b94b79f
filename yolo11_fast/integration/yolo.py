"""The swap of a `YOLO` object: whatever network, trainer, validator or predictor it builds is accelerated too."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from yolo11_fast.integration.compat import ENGINE_OBSTACLE
from yolo11_fast.integration.engine import accelerate_engine
from yolo11_fast.integration.modules.base import StockModule
from yolo11_fast.integration.modules.replica import forward_only
from yolo11_fast.integration.network import accelerate_network, restore_network
from yolo11_fast.integration.notes import forget_notes, note, share_notes
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import Swap, stock_class, swap_in, swap_out
from yolo11_fast.integration.trainer import accelerated_trainer


class YoloSwap(Swap, StockModule):
    @staticmethod
    def install(yolo: Any, plan: Plan) -> None:
        swap_in(yolo, YoloSwap)
        # A predictor holds its own copy of the network.
        vars(yolo).update(_fast_plan=plan, predictor=None)
        if isinstance(yolo.model, nn.Module):
            # Older releases choose a GPU later, through CUDA_VISIBLE_DEVICES. They train a new network, not this one.
            with forward_only() if ENGINE_OBSTACLE and not torch.cuda.is_initialized() else nullcontext():
                accelerate_network(yolo.model, plan)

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

    def train(self, trainer: Any = None, **kwargs: Any) -> Any:
        trainer = trainer or self._smart_load("trainer")
        if isinstance(trainer, type):
            trainer = accelerated_trainer(trainer, self._fast_plan.skip)
        else:
            note(self, "training", "`trainer` is not a class", loud=True)
        return super().train(trainer, **kwargs)

    def val(self, validator: Any = None, **kwargs: Any) -> Any:
        def build(**arguments: Any) -> Any:
            built = (validator or self._smart_load("validator"))(**arguments)
            accelerate_engine(built, self._fast_plan)
            share_notes(built, self)
            return built

        return super().val(validator=build, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        # Stock builds a new predictor unless the one that it has is of exactly the class asked for.
        if self.predictor is not None and kwargs.get("predictor") is stock_class(self.predictor):
            kwargs["predictor"] = type(self.predictor)
        return super().predict(*args, **kwargs)

    def export(self, **kwargs: Any) -> Any:
        network = self.model
        if not isinstance(network, nn.Module):
            return super().export(**kwargs)
        stock = self._modules["model"] = copy.deepcopy(network)
        try:
            restore_network(stock)
            return super().export(**kwargs)
        finally:
            self._modules["model"] = network
