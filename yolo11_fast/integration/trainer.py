"""Accelerated subclasses of any Ultralytics trainer.

The workers of a multi-GPU run import the trainer by name. So each class is named after its stock class and what it
skips, and this module builds it again from that name.
"""

import gc
import importlib
import json
import sys
from functools import cache
from typing import Any

import torch
from torch import nn
from ultralytics.utils import RANK

from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.compat import ENGINE_OBSTACLE
from yolo11_fast.integration.engine import accelerate_engine
from yolo11_fast.integration.modules.base import StockModule
from yolo11_fast.integration.network import accelerate_network
from yolo11_fast.integration.notes import logger, note
from yolo11_fast.integration.plan import SKIPPED, Plan
from yolo11_fast.integration.report import report


class AcceleratedTraining(StockModule):
    stock_trainer: type
    skip: frozenset[str]

    def train(self) -> Any:
        # A forked worker that collected an earlier run's pinned memory or graphs would call CUDA, and abort.
        gc.collect()
        # Under `deterministic`, Ultralytics 8.3 has every `torch.empty` filled, in a launch of its own.
        settings: Any = torch.utils.deterministic
        fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
        try:
            return super().train()
        finally:
            settings.fill_uninitialized_memory = fills

    def setup_model(self) -> Any:
        checkpoint = super().setup_model()
        known = vars(self.model).get("_fast_plan")
        self.acceleration = known if known is not None and known.skip == self.skip else Plan(self.skip)
        accelerate_network(self.model, self.acceleration)
        for swap, part in (("graph", "step graph"), ("loader", "loader")):
            if reason := SKIPPED if swap in self.skip else ENGINE_OBSTACLE:
                note(self, part, reason)
        return checkpoint

    def get_validator(self) -> Any:
        validator = super().get_validator()
        accelerate_engine(validator, self.acceleration)
        return validator

    def validate(self) -> Any:
        result = super().validate()
        self._raise_label_errors()
        return result

    def save_model(self) -> Any:
        self._raise_label_errors()
        return super().save_model()

    def _raise_label_errors(self) -> None:
        for network in (self.model, getattr(self.ema, "ema", None)):
            for module in network.modules() if network is not None else ():
                if (criterion := vars(module).get("criterion")) is not None:
                    criteria.raise_label_errors(criterion)

    def final_eval(self) -> Any:
        """The validator loads `best.pt` itself, and first shows the loaded network to `init_metrics`."""
        if RANK == 0:  # A worker's notes never reach the process that started it.
            logger.warning("%s", report(self))
        init_metrics = self.validator.init_metrics

        def accelerate_then_init_metrics(backend: nn.Module) -> None:
            if isinstance(network := getattr(backend, "model", None), nn.Module):
                accelerate_network(network, self.acceleration)
            init_metrics(backend)

        self.validator.init_metrics = accelerate_then_init_metrics
        try:
            return super().final_eval()
        finally:
            del self.validator.init_metrics


@cache
def accelerated_trainer(stock: Any, skip: frozenset[str] = frozenset()) -> type:
    stock = vars(stock).get("stock_trainer", stock)
    mixins: list[type] = [AcceleratedTraining]
    if not ENGINE_OBSTACLE:  # These import what older releases lack.
        from yolo11_fast.integration.loader import DeviceLoading
        from yolo11_fast.integration.training import CapturedTraining

        mixins += [
            mixin for swap, mixin in (("graph", CapturedTraining), ("loader", DeviceLoading)) if swap not in skip
        ]
    name = stock.__name__
    # A class from a script or a function cannot be imported. Under a name that is not found, it travels by value.
    if stock.__module__ != "__main__" and getattr(sys.modules.get(stock.__module__), name, None) is stock:
        name += "_" + json.dumps([stock.__module__, sorted(skip)]).encode().hex()
    return type(name, (*mixins, stock), {"stock_trainer": stock, "skip": skip, "__module__": __name__})


def __getattr__(name: str) -> type:
    stock_name, _, encoded = name.rpartition("_")
    try:
        module, skip = json.loads(bytes.fromhex(encoded))
    except (ValueError, TypeError):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None
    return accelerated_trainer(getattr(importlib.import_module(module), stock_name), frozenset(skip))
