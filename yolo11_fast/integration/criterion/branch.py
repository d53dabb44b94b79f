"""The swap of the loss of one pair of box and class branches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.guard.verdict import NOT_RUN, ran, unless, unsupported
from yolo11_fast.integration.criterion import first_batch
from yolo11_fast.integration.criterion.check import probe_decode, probe_loss
from yolo11_fast.integration.criterion.forms import (
    CALL,
    LOSS,
    TERMS,
    Batch,
    Form,
    assigners_of,
    fused_decode,
    fused_loss,
    read_logits,
    read_settings,
    with_rows,
)
from yolo11_fast.integration.criterion.parts import attached, fingerprint
from yolo11_fast.integration.modules.logits import concatenated
from yolo11_fast.integration.notes import note, notes_of
from yolo11_fast.integration.swap import StockClass, Swap, runs_as_stock, swap_in, swaps_take
from yolo11_fast.ops import dispatch
from yolo11_fast.ops.detection_loss import check_settings
from yolo11_fast.ops.label_flag import LabelFlag

LOSS_PART, DECODE_PART = "loss", "decode in the loss"
SKIPPED = "it was skipped"
# A probe costs as much as many steps, so a criterion that is edited this often is left to itself.
MAX_PROBES = 10


@dataclass
class Standing:
    """What is known of one swap of one criterion: that of its loss, or of its decode."""

    refusal: str | None = None  # It lasts.
    probed: tuple | None = None  # The criterion as it was then.
    probes: int = 0
    checked: set[tuple[torch.device, torch.dtype]] = field(default_factory=set)

    def is_stale(self, current: tuple) -> bool:
        """Whether the criterion needs another probe, which then counts as made."""
        if self.refusal or current == self.probed:
            return False
        self.probed, self.probes = current, self.probes + 1
        self.checked.clear()
        if self.probes > MAX_PROBES:
            self.refusal = "its attributes keep changing"
        return not self.refusal

    def passes(self, logits: Tensor, check: Callable[[], str | None]) -> bool:
        """Run `check` if logits like these have not had one."""
        kind = logits.device, logits.dtype
        if kind not in self.checked and len(logits) and not dispatch.is_capturing(logits.device):
            self.refusal = check()
            self.checked.add(kind)
        return not self.refusal


class BranchSwap(Swap, StockClass):
    _fast_form: Form | None
    _fast_local_flag: LabelFlag | None = None

    @staticmethod
    def install(criterion: Any, *, decode: bool, loss: bool) -> None:
        if not (isinstance(criterion, BranchSwap) and criterion._fast_wanted == (decode, loss)):
            swap_in(criterion, DictSwap if hasattr(criterion, TERMS) else ListSwap)
            vars(criterion).update(
                _fast_wanted=(decode, loss),
                _fast_form=None,
                _fast_loss=Standing(None if loss else SKIPPED),
                _fast_decode=Standing(None if decode else SKIPPED),
            )

    def loss_obstacle(self) -> str | None:
        """Why the loss runs stock as things stand, or None."""
        verdict = self._fast_loss
        if reason := verdict.refusal or attached(self):
            return reason
        if verdict.is_stale(fingerprint(self)):
            self._fast_form, verdict.refusal = probe_loss(self)
        if verdict.refusal or self._fast_form is None:
            return verdict.refusal
        try:
            for assigner in assigners_of(self):
                check_settings(read_settings(self, self._fast_form, assigner))
        except ValueError as error:
            return f"its settings are beyond the fused loss ({error})"
        return None

    def decode_obstacle(self) -> str | None:
        verdict, bins = self._fast_decode, getattr(self, "proj", None)
        if "bbox_decode" in self.__dict__ or getattr(bins, "requires_grad", False):
            return "its decode is replaced or learnt"
        if verdict.is_stale((id(self.stock_class.bbox_decode), id(bins), getattr(self, "use_dfl", None))):
            verdict.refusal = probe_decode(self)
        return verdict.refusal

    def is_whole(self) -> bool:
        """Whether the probe found no term but the fused three."""
        return self._fast_form is not None and self._fast_form.method != TERMS

    @torch.compiler.disable  # There is nothing left to fuse.
    def _fused_loss(self, method: str, preds: Any, batch: Batch) -> Any:
        """What `method` returns, or None if stock must run."""
        if runs_as_stock() or (method == LOSS and not self.is_whole()):
            return None
        before = self._fast_form
        obstacle, form = self.loss_obstacle(), self._fast_form
        if obstacle or form is None or (method == LOSS and not self.is_whole()):
            note(self, LOSS_PART, unless(obstacle) and notes_of(self).get(LOSS_PART, NOT_RUN), loud=before is not None)
            return None
        if (branches := read_logits(self, form, preds)) is None:
            note(self, LOSS_PART, unsupported("it was given logits in a form that the probe has not seen"))
            return None
        if not swaps_take(logits := branches[0].tensors[0]):
            note(self, LOSS_PART, unless(dispatch.obstacle(logits)) and NOT_RUN)
            return None
        passes = self._fast_loss.passes(logits, lambda: first_batch.check_loss(self, form, preds, branches[0], batch))
        if not passes:
            note(self, LOSS_PART, unless(self._fast_loss.refusal), loud=True)
            return None
        result, label_errors = fused_loss(self, form, method, branches, batch)
        note(self, LOSS_PART, ran("detection_loss"))
        flag = self._fast_local_flag = LabelFlag.noting(self._fast_local_flag, label_errors)
        flag.poll()
        return result

    def _loss(self, method: str, preds: Any, batch: Batch) -> Any:
        if (result := self._fused_loss(method, preds, batch)) is not None:
            return result
        if method != TERMS and self.is_whole():  # Only then may there be padding, which stock cannot take.
            batch = with_rows(batch, batch["batch_idx"].reshape(-1) != -1)
        return getattr(super(), method)(concatenated(preds), batch)

    @torch.compiler.disable
    def _fused_decode(self, anchors: Tensor, *inputs: Tensor) -> Tensor | None:
        if not (inputs and swaps_take(inputs[0])) or self.decode_obstacle():
            return None
        passes = self._fast_decode.passes(inputs[0], lambda: first_batch.check_decode(self, anchors, inputs))
        boxes = fused_decode(self, anchors, *inputs) if passes else None
        note(self, DECODE_PART, unless(self._fast_decode.refusal) and ran("dfl_decode"), loud=not passes)
        return boxes

    def bbox_decode(self, *args: Any, **kwargs: Any) -> Tensor:
        # The compiler fuses stock's decode with what follows it.
        boxes = None if kwargs or torch.compiler.is_compiling() else self._fused_decode(*args)
        return super().bbox_decode(*args, **kwargs) if boxes is None else boxes


class DictSwap(BranchSwap):
    def loss(self, preds: Any, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return super().loss(concatenated(preds), batch, *args, **kwargs)
        return self._loss(LOSS, preds, batch)

    def get_assigned_targets_and_loss(self, preds: Any, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return super().get_assigned_targets_and_loss(concatenated(preds), batch, *args, **kwargs)
        return self._loss(TERMS, preds, batch)


class ListSwap(BranchSwap):
    def __call__(self, preds: Any, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return super().__call__(concatenated(preds), batch, *args, **kwargs)
        return self._loss(CALL, preds, batch)
