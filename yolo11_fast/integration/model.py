"""The swap of a whole Ultralytics model: its criterion is accelerated, and its step may be replayed from a graph."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import Declined, Verdict, differs
from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.modules.base import TABLE
from yolo11_fast.integration.modules.layer_loop import (
    LAYER_LOOP,
    call_as_written,
    is_model,
    models_in,
    probe_loop,
    run_model,
)
from yolo11_fast.integration.modules.logits import logits_by_level
from yolo11_fast.integration.notes import can_have_notes, notes_of
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import StockClass, Swap, runs_as_stock, swap_in, swapped_out, swaps_take


class ModelSwap(Swap, StockClass):
    _fast_plan: Plan
    _fast_local_step: Any = None  # A captured step, which stands in for `loss` and `predict`.

    matches = staticmethod(is_model)

    @staticmethod
    def install(model: Any, plan: Plan, *, probing: bool) -> None:
        swap_in(model, ModelSwap)._fast_plan = plan
        if probing:  # Else its first call does this.
            model._accelerated(getattr(model, "criterion", None))

    def init_criterion(self, *args: Any, **kwargs: Any) -> Any:
        return self._accelerated(super().init_criterion(*args, **kwargs))

    @torch.compiler.disable
    def _accelerated(self, criterion: Any) -> Any:
        if can_have_notes(criterion) and not notes_of(criterion):
            criteria.accelerate_criterion(criterion, self._fast_plan)
        return criterion

    def loss(self, *args: Any, **kwargs: Any) -> Any:
        if self._fast_local_step is None or len(args) != 1 or kwargs or runs_as_stock():
            return self.uncaptured_loss(*args, **kwargs)
        return self._fast_local_step.loss(*args)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        is_plain = self._fast_local_step is not None and len(args) == 1 and not kwargs
        if not is_plain or torch.compiler.is_compiling() or runs_as_stock():
            return super().predict(*args, **kwargs)
        return self._fast_local_step.predict(*args)

    def uncaptured_loss(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().loss(*args, **kwargs)
        criterion = self.prepare_criterion()
        if len(args) != 1 or kwargs or not (self.has_plain_loss() and criteria.takes_levels(criterion)):
            return super().loss(*args, **kwargs)

        # No code but ours comes between the head and the criterion, so the head's logits need not be concatenated.
        def call_head(head: Any, features: Any) -> Any:
            logits = logits_by_level(self._fast_plan, head, features, list(criteria.branch_losses(criterion)))
            return call_as_written(head, features) if logits is None else logits

        return criterion(run_model(self._fast_plan, self, args[0]["img"], call_head), args[0])

    def _predict_once(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """The other arguments ask for profiles, pictures of the layers or embeddings."""
        is_known = not torch.compiler.is_compiling() and swaps_take(x) and self._fast_plan.recognise(LAYER_LOOP, self)
        if is_known and not any((*args, *kwargs.values())):
            return run_model(self._fast_plan, self, x)
        return super()._predict_once(x, *args, **kwargs)

    def has_plain_loss(self) -> Verdict:
        """Whether `loss` is known to do nothing but run the layers on the images and call the criterion."""
        return self._fast_plan.recognise(PLAIN_LOSS, self)

    def prepare_criterion(self) -> Any:
        """The criterion, accelerated. None if there is none yet and an unknown `loss` may make it in its own way."""
        if getattr(self, "criterion", None) is None and self.has_plain_loss():
            self.criterion = self.init_criterion()
        return self._accelerated(getattr(self, "criterion", None))

    def _predict_augment(self, *args: Any, **kwargs: Any) -> Any:
        with swapped_out(self.model[-1]):  # Stock augments only for a head of exactly its own class.
            return super()._predict_augment(*args, **kwargs)


def _what_the_criterion_gets(model: Any, images: Tensor) -> Any:
    model.criterion, batch = lambda *arguments: arguments, {"img": images}
    preds, given = model.loss(batch)
    if given is not batch:
        raise Declined(differs("its loss changes the batch"))
    return preds


PLAIN_LOSS = Role(
    "a model's loss and layer loop",
    part=None,  # Running it as written costs too little to be worth a risk.
    table=TABLE,
    methods=("loss", "forward"),
    probe=partial(probe_loop, _what_the_criterion_gets),
    examples=models_in,
    honours=("init_criterion", "_predict_augment", "_profile_one_layer", "feature_visualization"),
)
