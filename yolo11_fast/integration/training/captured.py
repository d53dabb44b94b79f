"""Puts the captured step, the fused optimizer and the quiet progress bar under any Ultralytics trainer."""

from typing import Any

from torch import Tensor, nn
from ultralytics.utils import RANK
from ultralytics.utils.torch_utils import unwrap_model

from yolo11_fast.graph.pool import device_obstacle
from yolo11_fast.guard.verdict import unless, unsupported
from yolo11_fast.integration.model import ModelSwap
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.swap import StockClass
from yolo11_fast.integration.training.check import fuse_optimizer
from yolo11_fast.integration.training.model_step import PART, ModelStep
from yolo11_fast.integration.training.optimizer import FusedStepping
from yolo11_fast.integration.training.progress import LossReader

OPTIMIZER_PART = "optimizer step"


class CapturedTraining(StockClass):
    """Replaces no method of the trainer: each of these calls the one behind it, be it stock or the user's."""

    _captured_step: ModelStep | None = None
    _loss_reader: LossReader | None = None
    _running_losses: Any = None

    def build_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().build_optimizer(*args, **kwargs)
        note(self, OPTIMIZER_PART, fuse_optimizer(optimizer))
        return optimizer

    def _model_train(self) -> None:
        """Comes before every epoch, after the callbacks that may replace the model or the optimizer."""
        super()._model_train()
        model = unwrap_model(self.model)
        if self._captured_step is None or vars(model).get("_fast_local_step") is not self._captured_step:
            self._attach_step(model)
        elif self.args.time and getattr(model, "args", None) is self.args:
            self._captured_step.accept_number_of_epochs()
        if isinstance(self.optimizer, FusedStepping):
            note(self, OPTIMIZER_PART, unless(self.optimizer.obstacle()))
            if self.optimizer.orthogonalise.failed:
                note(self, "Muon's graph", unless(self.optimizer.orthogonalise.reason), loud=True)

    def _attach_step(self, model: nn.Module) -> None:
        self._detach_step()
        if self.args.compile:
            note(
                self,
                PART,
                unsupported("with compile, the network runs through torch.compile and outside the model's loss"),
            )
        elif not isinstance(model, ModelSwap):
            note(self, PART, unsupported(f"the loss of a {type(model).__name__} is not swapped"))
        else:
            self._captured_step = ModelStep(model, owner=self)

    def _detach_step(self) -> None:
        if self._captured_step is not None:
            self._captured_step.detach()
            self._captured_step = None

    def _clear_memory(self, threshold: float | None = None) -> None:
        """Comes with a threshold before validation and after an epoch, and without one when memory has run out."""
        if self._captured_step is not None:
            (self._captured_step.make_room if threshold else self._captured_step.release)()
        super()._clear_memory(threshold)

    def _do_train(self) -> None:
        try:
            super()._do_train()
        finally:
            self._detach_step()
            if isinstance(self.optimizer, FusedStepping):
                self.optimizer.orthogonalise.release()

    @property
    def tloss(self) -> Any:
        """The loop sets this to None before an epoch, then to the running means, which it formats for the bar."""
        return self._running_losses

    @tloss.setter
    def tloss(self, losses: Any) -> None:
        if losses is None:
            self._loss_reader = None
        elif self._has_bar_to_feed(losses):
            self._loss_reader = self._loss_reader or LossReader(len(self.train_loader))
            losses = self._loss_reader.follow(losses)
        self._running_losses = losses

    def _has_bar_to_feed(self, losses: Any) -> bool:
        if RANK > 0 or not isinstance(losses, dict) or not losses or device_obstacle(self.device):
            return False
        return all(isinstance(loss, Tensor) and loss.numel() == 1 for loss in losses.values())
