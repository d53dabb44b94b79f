"""Puts the captured step, the fused optimizer and the quiet progress bar under any Ultralytics trainer."""

from typing import Any

from yolo11_fast.graph.capture import device_obstacle
from yolo11_fast.guard.verdict import NOT_RUN, unsupported
from yolo11_fast.integration import compat
from yolo11_fast.integration.model import ModelSwap
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.training import ranks
from yolo11_fast.integration.training.average import fuse_average, unwrapped
from yolo11_fast.integration.training.check import fuse_optimizer
from yolo11_fast.integration.training.events import TrainingEvents
from yolo11_fast.integration.training.model_step import PART, ModelStep
from yolo11_fast.integration.training.optimizer import FusedOptimizer
from yolo11_fast.integration.training.progress import LossReader, feeds_a_bar

OPTIMIZER_PART = "optimizer step"
COMPILED = unsupported("with compile, the network runs through torch.compile and outside the model's loss")


class CapturedTraining(TrainingEvents):
    """Replaces no method of the trainer: each of these calls the one behind it, be it stock or the user's."""

    _captured_step: ModelStep | None = None
    _prepared: tuple[Any, ...] = ()
    _shares_buckets = False
    _loss_reader: LossReader | None = None
    _running_losses: Any = None

    def build_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        self._shares_buckets = ranks.keep_gradients_in_buckets(self.model) or self._shares_buckets
        optimizer = super().build_optimizer(*args, **kwargs)
        # One that PyTorch has fused already takes few launches and reads nothing.
        if not getattr(optimizer, "_step_supports_amp_scaling", False):
            note(self, OPTIMIZER_PART, fuse_optimizer(optimizer, self.acceleration) and NOT_RUN)
        return optimizer

    def _before_step(self) -> None:
        super()._before_step()
        # Callbacks may replace any of these, and the trainer halves its batch when memory runs out.
        if (parts := (self.model, getattr(self, "ema", None), self.batch_size)) != self._prepared:
            before, self._prepared = self._prepared, parts
            if not device_obstacle(self.device):
                fuse_average(parts[1], self.acceleration, owner=self)
            if before[::2] != parts[::2]:
                self._attach_step()

    def _attach_step(self) -> None:
        self._detach_step()
        model = unwrapped(self.model)
        if getattr(self.args, "compile", False):
            note(self, PART, COMPILED)
        elif not isinstance(model, ModelSwap):
            note(self, PART, unsupported(f"the loss of a {type(model).__name__} is not swapped"))
        else:
            # Where False is the default, nobody has asked for it.
            default = getattr(compat.STEP_GRAPH.get("DEFAULT_CFG"), "channels_last", False)
            is_refused = getattr(self.args, "channels_last", None) is False and default is not False
            self._captured_step = ModelStep(model, owner=self, channels_last=not is_refused)
        if self._shares_buckets:
            ranks.average_whole_buckets(self.model)

    def _detach_step(self) -> None:
        if self._captured_step is not None:
            self._captured_step.detach()
            self._captured_step = None

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._shares_buckets:
            homes = ranks.take_gradients_out_of_buckets(self.model)
            if self._captured_step is not None:
                self._captured_step.gradient_homes = homes
        result = super().optimizer_step(*args, **kwargs)
        if isinstance(self.optimizer, FusedOptimizer):
            for part, verdict in self.optimizer.verdicts(OPTIMIZER_PART).items():
                note(self, part, verdict)
        return result

    def _after_training(self) -> None:
        super()._after_training()
        self._detach_step()
        self._prepared = ()
        if isinstance(optimizer := getattr(self, "optimizer", None), FusedOptimizer):
            optimizer.release()

    @property
    def tloss(self) -> Any:
        """The loop sets this to None before an epoch, then to the running means, which it formats for the bar."""
        return self._running_losses

    @tloss.setter
    def tloss(self, losses: Any) -> None:
        if losses is None:
            self._loss_reader = None
        elif feeds_a_bar(losses):
            self._loss_reader = self._loss_reader or LossReader(len(self.train_loader))
            losses = self._loss_reader.follow(losses)
        self._running_losses = losses
