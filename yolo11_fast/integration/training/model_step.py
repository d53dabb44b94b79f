"""The captured step that stands in for an accelerated model's `loss`."""

from collections.abc import Hashable
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from yolo11_fast.graph import CapturedStep
from yolo11_fast.graph.arguments import Call
from yolo11_fast.graph.pool import CudaPool, device_obstacle
from yolo11_fast.graph.rehearsal import NotCapturableError
from yolo11_fast.graph.replayer import NotNowError
from yolo11_fast.graph.step_graph import StepGraph
from yolo11_fast.graph.trial import SCALES, Trial
from yolo11_fast.guard.compare import at_falling_scales
from yolo11_fast.guard.verdict import NOT_RUN, Kind, Verdict, attempt, unless
from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.model import ModelSwap
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.swap import as_stock

Model = TypeVar("Model", bound=nn.Module)
Batch = dict[str, Any]
PART, LOSS_PART = "step graph", "loss inside the step graph"
CHECKED_IMAGES = 2  # Stock needs more memory than we do.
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
        model._fast_local_step = self
        note(owner, PART, NOT_RUN)

    def detach(self) -> None:
        self.release()
        if vars(self.model).get("_fast_local_step") is self:
            del self.model._fast_local_step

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
        note(self._owner, PART, unless(obstacle or (None if self._graphs else self.reason)), loud=self.failed)
        if graph is None:
            return self._stock_loss(batch) if self._agrees_with_stock is False else self.model.uncaptured_loss(batch)
        note(self._owner, LOSS_PART, unless(loss_obstacle))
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
        capture = criteria.capture_of(model.prepare_criterion())
        loss_obstacle = None if capture.verdict else capture.verdict.cause
        if capture.verdict and capture.labels(batch, batch["img"].device).keys() != PADDING.keys():
            loss_obstacle = "its labels are not only boxes"
        settings = model._fast_plan.kernels, None if loss_obstacle else capture.key
        if settings != self._settings:
            self._settings = settings
            self.release()
        return loss_obstacle, None if model.has_plain_loss() else loss_obstacle

    def _with_labels(self, batch: Batch) -> Batch:
        """The entries that the loss may read. Any other, such as a data set's own ids, would keep graphs away."""
        plain = self.model.has_plain_loss()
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
        if graph is not None and self._agrees_with_stock is None and self.model.has_plain_loss():
            verdict = attempt(
                lambda: self._compare_with_stock(call.run(itemgetter("img"))[:CHECKED_IMAGES], graph.rehearsal.draws)
            )
            if verdict.kind is Kind.UNCHECKED:
                raise NotNowError(verdict.cause)
            self._agrees_with_stock = bool(verdict)
            if not verdict:
                raise NotCapturableError(f"{verdict.cause}, so it runs stock too")
        return graph

    def _compare_with_stock(self, images: Tensor, draws: bool) -> Verdict:
        """The graph has matched the uncaptured step, so this check of the one holds for the other.

        The criterion is left to its own check, since a rounding here may rightly move a label to another anchor.
        """

        def stock(images: Tensor) -> Any:
            with as_stock():
                return self.model.forward(images)

        trial = Trial(self.model, Call((images,), {}, {}), draws)
        passes = trial.uncaptured(self.model.forward), trial.uncaptured(stock), trial.uncaptured(stock, jittered=True)

        def compare(scale: float) -> Verdict:
            ours, expected, jittered = (trial.observe(run, scale) for run in passes)
            return trial.compare(ours, expected, jittered, "the fused network disagreed with stock")

        return at_falling_scales(compare, SCALES)
