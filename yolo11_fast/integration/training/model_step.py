"""The captured step that stands in for an accelerated model's `loss`."""

from collections.abc import Hashable
from contextlib import suppress
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from yolo11_fast.graph import CapturedStep
from yolo11_fast.graph.arguments import Call
from yolo11_fast.graph.pool import CudaPool, device_obstacle
from yolo11_fast.graph.rehearsal import NotCapturableError
from yolo11_fast.graph.step_graph import StepGraph
from yolo11_fast.graph.trial import Trial
from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.model import ModelSwap
from yolo11_fast.integration.modules.first_call import IMAGES
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.swap import as_stock

Model = TypeVar("Model", bound=nn.Module)
Batch = dict[str, Any]
PART, LOSS_PART = "step graph", "loss inside the step graph"
PADDING = {"batch_idx": -1, "cls": 0, "bboxes": 0}
# Entries for plots and metrics. They differ in every batch, so no graph could hold them.
DESCRIPTIONS = ("im_file", "ori_shape", "resized_shape", "ratio_pad", "rect_shape")


def capture_step(model: Model) -> Model:
    """Make `model(batch)` replay its forward pass, loss and backward pass from CUDA graphs, and return `model`.

    `model` is an accelerated Ultralytics network, such as `accelerate(YOLO(...)).model`. `restore` undoes this too.
    """
    if not isinstance(model, ModelSwap):
        raise TypeError(f"model: expected an accelerated Ultralytics network, got {type(model).__name__}")
    ModelStep(model, owner=model)
    return model


class ModelStep(CapturedStep):
    """Attaches itself to `model`, and tells `report` about itself through `owner`.

    Where the criterion cannot be captured, as for masks, keypoints or an edited loss, the network alone is.
    """

    def __init__(self, model: Any, owner: object) -> None:
        super().__init__(self._run, model, padded=PADDING)
        self.model, self._owner = model, owner
        self._settings: Hashable = None
        self._agrees_with_stock: bool | None = None
        vars(model)["_fast_local"] = self
        note(owner, PART, "no training step has run")

    def detach(self) -> None:
        self.release()
        if vars(self.model).get("_fast_local") is self:
            del vars(self.model)["_fast_local"]

    def accept_number_of_epochs(self) -> None:
        """With `time`, the trainer estimates it anew after each epoch, in the arguments that the model holds."""
        if self._watch:
            self._watch.accept(self.model.args, "epochs")

    def __call__(self, batch: Batch) -> Any:
        if not (torch.is_grad_enabled() and self.model.training):
            return self.model.uncaptured_loss(batch)
        loss_obstacle, obstacle = self._obstacles(batch)
        inputs = {"img": batch.get("img")} if loss_obstacle else self._with_labels(batch)
        call = Call((inputs,), {}, PADDING)
        graph = None if obstacle else self._step_graph_for(call)
        # An odd batch between replays is not worth a line in the report.
        note(self._owner, PART, obstacle or (None if self._graphs else self.reason), loud=self.failed)
        if graph is None:
            return self._stock_loss(batch) if self._agrees_with_stock is False else self.model.uncaptured_loss(batch)
        note(self._owner, LOSS_PART, loss_obstacle)
        result = graph(call, self._turns)
        if loss_obstacle:
            return self.model.uncaptured_loss(batch, result)
        criteria.poll_label_errors(self.model.criterion)
        return result

    def _obstacles(self, batch: Batch) -> tuple[str | None, str | None]:
        """Why the loss cannot be captured, and why nothing can."""
        model = self.model
        if not isinstance(batch.get("img"), Tensor):
            return "the batch has no images", "the batch has no images"
        if obstacle := device_obstacle(batch["img"].device):
            return obstacle, obstacle
        if getattr(model, "criterion", None) is None:
            model.prepare_criterion()
        loss_obstacle = criteria.capture_obstacle(model.criterion)
        settings = model._fast_plan.failure, None if loss_obstacle else criteria.capture_key(model.criterion)
        if settings != self._settings:
            self._settings = settings
            self.release()
        return loss_obstacle, None if _loss_only_joins_network_and_criterion(model) else loss_obstacle

    def _with_labels(self, batch: Batch) -> Batch:
        """The entries that the loss may read. Any other, such as a data set's own ids, would keep graphs away."""
        plain = _loss_only_joins_network_and_criterion(self.model)
        names = batch.keys() & {"img", *PADDING} if plain else batch.keys() - DESCRIPTIONS
        inputs = {name: batch[name] for name in sorted(names)}
        labels = {name: inputs[name].to(batch["img"].device, non_blocking=True) for name in PADDING if name in inputs}
        return inputs | labels

    def _run(self, inputs: Batch) -> Any:
        return self.model.forward(inputs["img"]) if len(inputs) == 1 else self.model.uncaptured_loss(inputs)

    def _stock_loss(self, batch: Batch) -> Any:
        with as_stock():
            return self.model.uncaptured_loss(batch)

    def _try_capture(self, call: Call, signature: Hashable) -> StepGraph | None:
        criteria.raise_label_errors(self.model.criterion)  # In warm-up, the error would pass for a failed capture.
        return super()._try_capture(call, signature)

    def _capture(self, call: Call, pool: CudaPool) -> StepGraph | None:
        graph = super()._capture(call, pool)
        if graph is not None and self._agrees_with_stock is None and _loss_only_joins_network_and_criterion(self.model):
            wrong = None
            with suppress(torch.OutOfMemoryError):  # Stock may not fit at all. Each block has had a check of its own.
                wrong = self._disagreement_with_stock(call.run(itemgetter("img"))[:IMAGES])
            self._agrees_with_stock = wrong is None
            if wrong:
                raise NotCapturableError(f"the fused network disagreed with stock in its {wrong}, so it runs stock too")
        return graph

    def _disagreement_with_stock(self, images: Tensor) -> str | None:
        """The graph has matched the uncaptured step, so this check of the one holds for the other.

        The criterion is left to its own check, since a rounding here may rightly move a label to another anchor.
        """

        def stock(images: Tensor) -> Any:
            with as_stock():
                return self.model.forward(images)

        trial = Trial(self.model, Call((images,), {}, {}))
        expected = trial.observe_finite(trial.uncaptured(stock))
        jittered = trial.observe(trial.uncaptured(stock, jittered=True))
        return trial.disagreement(trial.observe(trial.uncaptured(self.model.forward)), expected, jittered)


def _loss_only_joins_network_and_criterion(model: Any) -> bool:
    """Models that take text or prompts override `loss` to pass them to the network."""
    return model._fast_hands_logits_on and model.stock_class.loss.__qualname__ == "BaseModel.loss"
