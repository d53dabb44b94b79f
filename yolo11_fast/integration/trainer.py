"""Accelerated subclasses of any Ultralytics trainer.

The workers of a multi-GPU run import the trainer by name. So each class is named after its stock class and its plan,
and this module builds it again from that name.
"""

import gc
import importlib
import json
import os
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from yolo11_fast.guard.verdict import Verdict
from yolo11_fast.integration import compat
from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.engine import accelerate_engine
from yolo11_fast.integration.network import accelerate_network
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.report import report
from yolo11_fast.integration.swap import derived_class
from yolo11_fast.integration.training.giving_way import TrainingGivesWay

# Each is imported only if its feature is there: its name in `report` and in `skip`, the feature, and where it is.
MIXINS = (
    ("step graph", "graph", compat.STEP_GRAPH, "training.captured.CapturedTraining"),
    ("loader", "loader", compat.LOADER, "loader.DeviceLoading"),
)
STEPS_BEFORE_SUMMARY = 8  # By then the step has been captured, if it can be.


class AcceleratedTraining(TrainingGivesWay):
    """Overrides no method that calls callbacks directly, since some read the variables of their caller's caller."""

    stock_trainer: type
    request: tuple[tuple[str, ...], tuple[str, ...]]
    left_out: Mapping[str, Verdict]
    _steps_to_summary = STEPS_BEFORE_SUMMARY

    @cached_property
    def acceleration(self) -> Plan:
        """The plan of the `YOLO` object that brought the model, if any, so that nothing is recognised twice."""
        known = getattr(self.model, "_fast_plan", None)
        return known if known is not None and known.request == self.request else Plan(*self.request)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # A forked worker that collected an earlier run's pinned memory or graphs would call CUDA, and abort.
        gc.collect()
        # Under `deterministic`, Ultralytics 8.3 has every `torch.empty` filled, in a launch of its own.
        settings: Any = torch.utils.deterministic
        fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
        try:
            return super().train(*args, **kwargs)
        finally:
            settings.fill_uninitialized_memory = fills

    def setup_model(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = super().setup_model(*args, **kwargs)
        accelerate_network(self.model, self.acceleration)
        for part, verdict in self.left_out.items():
            note(self, part, verdict)
        return checkpoint

    def get_validator(self, *args: Any, **kwargs: Any) -> Any:
        validator = super().get_validator(*args, **kwargs)
        accelerate_engine(validator, self.acceleration)
        return validator

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(*args, **kwargs)
        self._steps_to_summary -= 1
        if self._steps_to_summary == 0:
            self._log_summary()
        return result

    def _log_summary(self) -> None:
        self._steps_to_summary = -1
        if compat.SUMMARY.verdict():
            compat.SUMMARY.get("LOGGER").info(f"\n{report(self).summary()}")

    def validate(self, *args: Any, **kwargs: Any) -> Any:
        result = super().validate(*args, **kwargs)
        self._raise_label_errors()
        return result

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        self._raise_label_errors()
        return super().save_model(*args, **kwargs)

    def _raise_label_errors(self) -> None:
        for network in (self.model, getattr(getattr(self, "ema", None), "ema", None)):
            for module in network.modules() if network is not None else ():
                if (criterion := vars(module).get("criterion")) is not None:
                    criteria.raise_label_errors(criterion)

    def final_eval(self, *args: Any, **kwargs: Any) -> Any:
        """The validator loads `best.pt` itself, and first shows the loaded network to `init_metrics`."""
        if self._steps_to_summary > 0:
            self._log_summary()
        if os.environ.get("RANK") == "0" and compat.SUMMARY.verdict():  # Its notes never reach the parent process.
            compat.SUMMARY.get("LOGGER").info(str(report(self)))
        if (init_metrics := getattr(self.validator, "init_metrics", None)) is None:
            return super().final_eval(*args, **kwargs)

        def accelerate_then_init_metrics(backend: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if isinstance(network := getattr(backend, "model", None), nn.Module):
                accelerate_network(network, self.acceleration)
            return init_metrics(backend, *args, **kwargs)

        with patch.object(self.validator, "init_metrics", accelerate_then_init_metrics):
            return super().final_eval(*args, **kwargs)


def accelerated_trainer(stock: Any, skip: Iterable[str] = (), trust: Iterable[str] = ()) -> type:
    stock, plan = vars(stock).get("stock_trainer", stock), Plan(skip, trust)
    mixins, left_out = [AcceleratedTraining], {}
    for part, swap, feature, path in MIXINS:
        if verdict := plan.wants(swap) and feature.verdict():
            module, _, mixin = path.rpartition(".")
            mixins.append(getattr(importlib.import_module(f"{__package__}.{module}"), mixin))
        else:
            left_out[part] = verdict
    name = stock.__name__
    # A class from a script or a function cannot be imported. Under a name that is not found, it travels by value.
    if stock.__module__ != "__main__" and getattr(sys.modules.get(stock.__module__), name, None) is stock:
        name += "_" + json.dumps([stock.__module__, *plan.request]).encode().hex()
    namespace = {"stock_trainer": stock, "request": plan.request, "left_out": left_out, "__module__": __name__}
    return derived_class(name, (*mixins, stock), namespace, key=(plan.request, *left_out.values()))


def __getattr__(name: str) -> type:
    stock_name, _, encoded = name.rpartition("_")
    try:
        module, skip, trust = json.loads(bytes.fromhex(encoded))
    except (ValueError, TypeError):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None
    return accelerated_trainer(getattr(importlib.import_module(module), stock_name), skip, trust)
