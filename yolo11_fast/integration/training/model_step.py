"""The captured step of an Ultralytics model: network and loss together, or else the network alone."""

import sys
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.graph import CapturedStep
from yolo11_fast.graph.arguments import Call
from yolo11_fast.graph.capture import GraphMemory, device_obstacle
from yolo11_fast.graph.check import PassCheck
from yolo11_fast.graph.replayer import WAITING
from yolo11_fast.graph.step_graph import StepGraph
from yolo11_fast.graph.weights import Weights
from yolo11_fast.guard.compare import on_fresh_samples
from yolo11_fast.guard.verdict import AGREES, NOT_RUN, Kind, Verdict, attempt, differs, unsupported
from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.criterion.capture import SettingsWatch
from yolo11_fast.integration.model import ModelSwap
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.swap import as_stock

Batch = dict[str, Any]
PART, LOSS_PART = "step graph", "loss inside the step graph"
CHECKED_IMAGES = 2  # Stock needs more memory than we do.
OWN_LOSS = unsupported("the model has a loss method of its own")


class ModelStep(CapturedStep):
    """Attaches itself to `model`, whose `loss` and `predict` then come here. It tells `report` through `owner`."""

    def __init__(self, model: Any, owner: object, *, channels_last: bool = True) -> None:
        # Ultralytics keeps that format from Windows, where it was found to be slower.
        super().__init__(self._run, _layers_of(model), channels_last=channels_last and sys.platform != "win32")
        self.model, self._owner = model, owner
        self._layers: list[Any] = _parts_of(model)
        self._settings: Hashable = None
        self._beside_stock = NOT_RUN
        self._with_loss = AGREES  # Until a graph with the loss in it has been refused.
        self._is_inside = False  # Whether `predict` is being called on behalf of `loss`, uncaptured or for a capture.
        model._fast_local_step = self
        note(owner, PART, NOT_RUN)

    def detach(self) -> None:
        self.release()
        if vars(self.model).get("_fast_local_step") is self:
            del self.model._fast_local_step

    def loss(self, batch: Batch) -> Any:
        model = self.model
        if not (torch.is_grad_enabled() and model.training and model.has_plain_loss()):
            if self._graphs and torch.is_grad_enabled() and model.training:
                note(self._owner, LOSS_PART, OWN_LOSS)
            return model.uncaptured_loss(batch)  # This comes back to `predict`.
        images, criterion = batch["img"], model.prepare_criterion()
        if obstacle := device_obstacle(images.device) if isinstance(images, Tensor) else "its images are no tensor":
            note(self._owner, PART, unsupported(obstacle))
            return self._as_checked(model.uncaptured_loss, batch)
        capture = criteria.capture_of(criterion)
        if not (verdict := capture.verdict and self._with_loss):
            if self.failed:
                return self._as_checked(model.uncaptured_loss, batch)
            predictions = self.predict(images)
            if self._graphs:
                note(self._owner, LOSS_PART, verdict)
            return model.uncaptured_loss(batch, predictions)
        if (settings := (criterion, capture.key)) != self._settings:
            self._settings = settings
            self.release()
        call = Call(({"img": images, **capture.labels(batch, images.device)},), {}, capture.padding)
        if (graph := self._noted_graph_for(call)) is None:
            return self._as_checked(model.uncaptured_loss, batch)
        note(self._owner, LOSS_PART, AGREES)
        result = self._replay(graph, call)
        criteria.poll_label_errors(criterion)
        return result

    def predict(self, images: Tensor) -> Any:
        if self._is_inside or not (torch.is_grad_enabled() and self.model.training):
            return self._predict(images)
        graph = self._noted_graph_for(call := Call(({"img": images},), {}, {}))
        return self._as_checked(self._predict, images) if graph is None else self._replay(graph, call)

    def _predict(self, images: Tensor) -> Any:
        return super(ModelSwap, self.model).predict(images)  # type: ignore[misc]

    def _noted_graph_for(self, call: Call) -> StepGraph | None:
        if (parts := _parts_of(self.model)) != self._layers:
            self.release()
            self._module, self._layers = _layers_of(self.model), parts
        graph, with_loss = self._step_graph_for(call), len(call.leaves) > 1
        if self.failed and with_loss and self._with_loss and self._beside_stock.kind is not Kind.DIFFERS:
            self._with_loss = self.verdict
            self.failed, self._patience, self._waiting = False, 1, WAITING
        else:  # An odd batch between replays is not worth a line in the report.
            note(self._owner, PART, AGREES if self._graphs else self.verdict, loud=self.failed)
        return graph

    def _as_checked(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Uncaptured, and as stock if the fused network has disagreed with it."""
        if self._beside_stock.kind is not Kind.DIFFERS:
            return self._uncaptured(self._inside, function, argument)
        with as_stock():
            return self._inside(function, argument)

    def _inside(self, function: Callable[[Any], Any], argument: Any) -> Any:
        before, self._is_inside = self._is_inside, True
        try:
            return function(argument)
        finally:
            self._is_inside = before

    def _run(self, inputs: Batch) -> Any:
        return self._predict(inputs["img"]) if len(inputs) == 1 else self._inside(self.model.uncaptured_loss, inputs)

    def _try_capture(self, call: Call, signature: Hashable) -> StepGraph | None:
        # In warm-up, the error would pass for a failed capture.
        criteria.raise_label_errors(getattr(self.model, "criterion", None))
        return super()._try_capture(call, signature)

    def _capture(self, call: Call, shared: GraphMemory) -> StepGraph | None:
        graph = super()._capture(call, shared)
        if graph is None:
            return None
        watch = graph.warm_up.watch
        watch.included = {key: one for key, one in watch.included.items() if not isinstance(one, SettingsWatch)}
        if not self._beside_stock:
            images = call.run(itemgetter("img"))[:CHECKED_IMAGES]
            self._beside_stock = verdict = attempt(lambda: self._compare_with_stock(images, graph.warm_up.draws))
            (differs(f"{verdict.cause}, so it runs stock too") if verdict.kind is Kind.DIFFERS else verdict).require()
        return graph

    def _compare_with_stock(self, images: Tensor, draws: bool) -> Verdict:
        """The graph has matched the uncaptured step, so this check of the one holds for the other.

        The criterion is left to its own check, since a rounding here may rightly move a label to another anchor.
        """

        def stock(images: Tensor) -> Any:
            with as_stock():
                return self._predict(images)

        def compare(sample: int) -> Verdict:
            call = Call((images.roll(sample, -1),), {}, {})
            check = PassCheck(stock, self._module, Weights(self._module), call, draws)
            ours = check.uncaptured(self._predict, Weights(self._module, channels_last=self._channels_last))
            return check.verdict(ours, "the fused network disagreed with stock")

        return on_fresh_samples(compare)


def _parts_of(model: Any) -> list[Any]:
    """A faulty kernel changes the last, after which blocks run as stock."""
    return [*model._modules.values(), id(getattr(model, "save", None)), model._fast_plan.kernels]


def _layers_of(model: Any) -> nn.Module:
    """The model without its criterion, hooks and notes, which may change at every step and are in no graph.

    Whatever else the captured code reads of the model is found and watched when it is first run.
    """
    layers = nn.Module()
    children = {name: child for name, child in model._modules.items() if name != "criterion"}
    vars(layers).update(_parameters=model._parameters, _buffers=model._buffers, _modules=children)
    vars(layers)["save"] = getattr(model, "save", None)
    return layers
