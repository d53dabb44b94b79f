"""The swap of the loss of one pair of box and class branches.

The widest known piece is fused: the whole loss, or else its three detection terms, or else its assigner and its decode.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from yolo11_fast.guard.verdict import (
    AGREES,
    NOT_RUN,
    Checks,
    Declined,
    Kind,
    Verdict,
    agrees,
    attempt,
    ran,
    unless,
    unsupported,
)
from yolo11_fast.integration.criterion import assigner, decode
from yolo11_fast.integration.criterion.assigner import AssignerSwap, assigners_in
from yolo11_fast.integration.criterion.capture import Batch, on_device, watch_in_graph
from yolo11_fast.integration.criterion.check import kernels_agree, like_the_first_images
from yolo11_fast.integration.criterion.families import Detection
from yolo11_fast.integration.criterion.families.detection import Outputs
from yolo11_fast.integration.criterion.known import CALL, LOSS, TERMS, fused_result, read_loss, whole_method
from yolo11_fast.integration.criterion.samples import IMAGES, sample_labels
from yolo11_fast.integration.modules.logits import as_stock_output
from yolo11_fast.integration.notes import note, notes_of
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import StockClass, Swap, runs_as_stock, swap_in, swaps_take
from yolo11_fast.ops import dispatch
from yolo11_fast.ops.label_flag import LabelFlag

PART, TERMS_PART = "loss", "box and class terms in the loss"


class BranchSwap(Swap, StockClass):
    _fast_plan: Plan
    _fast_checks: Checks
    _fast_branch: str  # Its name within the criterion that holds it, if any.
    _fast_latest: Verdict  # Whether the arguments and the kernels of the latest call were fit for the whole loss.
    _fast_local_flag: LabelFlag | None = None

    @staticmethod
    def install(criterion: Any, plan: Plan, branch: str) -> None:
        if vars(criterion).get("_fast_plan") is not plan:
            swap_in(criterion, DictSwap if whole_method(criterion) == LOSS else ListSwap)
            vars(criterion).update(_fast_plan=plan, _fast_checks=Checks(), _fast_branch=branch, _fast_latest=AGREES)
        criterion._note(PART, (verdict := criterion.fused_form()) and NOT_RUN)
        if not verdict:
            criterion._swap_assigners()

    def _named(self, part: str) -> str:
        return f"{part}: {self._fast_branch}" if self._fast_branch else part

    def _note(self, part: str, verdict: Verdict) -> None:
        """It warns if an edit during the run ends what was running."""
        before = notes_of(self).get(part := self._named(part), NOT_RUN)
        note(self, part, verdict, loud=before != NOT_RUN and before.kind is not Kind.UNSUPPORTED)

    def _swap_assigners(self) -> None:
        if not all(isinstance(one, AssignerSwap) and notes_of(one) for one in assigners_in(self)):
            AssignerSwap.install(self, self._fast_plan, self._named(assigner.PART))

    def fused_form(self, method: str | None = None) -> Verdict:
        """Whether `method`, by default the whole loss, has one as things stand. It is the fact "loss"."""
        plan, method = self._fast_plan, method or whole_method(self)
        return plan.wants("loss") and attempt(lambda: agrees(loss=read_loss(self, method, plan)))

    def _call(self, method: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        if len(args) == 2 and not kwargs:
            result, args = self._fused(method, *args)
            if result is not None:
                return result
        return getattr(super(), method)(*map(as_stock_output, args), **kwargs)

    @torch.compiler.disable  # There is nothing left to fuse.
    def _fused(self, method: str, preds: Any, batch: Batch) -> tuple[Any, tuple]:
        """What `method` returns; or else None, and the arguments for stock's."""
        part, result = TERMS_PART if method == TERMS else PART, None
        if form := self.fused_form(method):
            loss: Detection = form.facts["loss"]
            try:
                result, verdict = (None, None) if runs_as_stock() else self._run(loss, method, preds, batch)
            except Declined as declined:
                verdict = declined.verdict
            if verdict is not None and method != TERMS:
                self._fast_latest = verdict if result is None else AGREES
            if result is None and method != TERMS and dispatch.is_on(dispatch.Mode.GRAPHED):
                batch = _without_padding(batch, loss)
        else:
            verdict = None if runs_as_stock() else form
        if verdict is not None:
            # Why the terms are not fused is said of the whole loss.
            if method != TERMS or result is not None or self._named(part) in notes_of(self):
                self._note(part, verdict)
            if result is None:
                self._swap_assigners()
        return result, (preds, batch)

    def _run(self, loss: Detection, method: str, preds: Any, batch: Batch) -> tuple[Any, Verdict]:
        try:
            outputs = loss.read_outputs(preds, by_name=method != CALL)
            if not swaps_take(like := outputs.branches[0].tensors[0]):
                return None, unless(dispatch.obstacle(like)) and NOT_RUN
            labels = on_device(loss.entries(batch), like.device)
            self._check_kernels(loss, outputs, labels).require()
            result, label_errors = fused_result(loss, method, outputs, labels)
        except (LookupError, TypeError, ValueError, AttributeError) as error:  # Stock may take more, or says why not.
            return None, unsupported(f"its arguments are not what stock's head and loader give ({error})")
        watch_in_graph(lambda: (form := self.fused_form(method)) and form.facts["loss"].key())
        self._fast_local_flag = LabelFlag.noting(self._fast_local_flag, label_errors)
        self._fast_local_flag.poll()
        return result, ran(loss.op)

    def _check_kernels(self, loss: Detection, outputs: Outputs, labels: Batch) -> Verdict:
        like = outputs.branches[0].tensors[0]

        def trial(seed: int) -> tuple[Callable[[Any], Any], Any]:
            images = min(IMAGES, len(like))
            sample = loss.sample_batch(self, sample_labels(loss.classes, images), images, labels)
            batch = {name: sample[name].to(real) if isinstance(real, Tensor) else real for name, real in labels.items()}
            inputs = tree_map_only(Tensor, lambda tensor: like_the_first_images(tensor, seed), outputs)
            return lambda inputs: loss.loss(inputs, batch).terms, inputs

        dtypes = [leaf.dtype for leaf in tree_leaves(labels) if isinstance(leaf, Tensor)]
        variant = loss.settings.second_top_k, loss.class_weights, loss.weight, loss.pos_weight
        key = loss.op, outputs.branches[0].packing, len(outputs.branches), *dtypes, *(one is None for one in variant)
        return kernels_agree(self._fast_checks, (*key, *loss.padding), like, trial)

    def bbox_decode(self, *args: Any, **kwargs: Any) -> Tensor:
        # The compiler fuses stock's decode with what follows it.
        is_plain = len(args) > 1 and not (kwargs or torch.compiler.is_compiling()) and swaps_take(args[1])
        if is_plain and getattr(self, "use_dfl", False) and args[1].shape[2:] == (4 * getattr(self, "reg_max", 0),):
            verdict = decode.decode_verdict(self, self._fast_plan) and decode.check_decode(self._fast_checks, args[1])
            boxes = decode.fused_decode(self, *args) if verdict else None
            note(self, self._named(decode.PART), verdict and ran("dfl_decode"))
            if boxes is not None:
                return boxes
        return super().bbox_decode(*args, **kwargs)


def _without_padding(batch: Batch, loss: Detection) -> Batch:
    """A graph pads the labels for the fused loss, and stock's cannot take that."""
    real = batch["batch_idx"].reshape(-1) != -1
    return batch | {name: batch[name][real.to(batch[name].device)] for name in loss.padding}


class DictSwap(BranchSwap):
    def loss(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(LOSS, args, kwargs)

    def get_assigned_targets_and_loss(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(TERMS, args, kwargs)


class ListSwap(BranchSwap):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(CALL, args, kwargs)
