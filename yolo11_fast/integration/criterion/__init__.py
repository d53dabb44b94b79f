"""Swaps the fused loss, or failing that the fused decode, into a model's own criterion."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch

from yolo11_fast.guard.verdict import AGREES, NOT_RUN, unless, unsupported
from yolo11_fast.integration.criterion.branch import DECODE_PART, LOSS_PART, BranchSwap, ListSwap
from yolo11_fast.integration.criterion.capture import Capture
from yolo11_fast.integration.criterion.check import tried
from yolo11_fast.integration.criterion.entry import LOGITS_ENTRY
from yolo11_fast.integration.criterion.forms import assigners_of, read_settings
from yolo11_fast.integration.criterion.pair import WEIGHTS, PairSwap, WeightedPairSwap, plain_sum_fault
from yolo11_fast.integration.criterion.parts import attached, branch_losses, fingerprint, values_of
from yolo11_fast.integration.notes import forget_notes, note
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import obstacle_on, runs_as_stock, swap_out
from yolo11_fast.ops.label_flag import LabelFlag

UNKNOWN = "it is not built like YOLO11's loss"


def accelerate_criterion(criterion: Any, plan: Plan | None = None) -> Any:
    """Swap in, in place, what a probe shows to be the same, and note why the rest stays stock."""
    branches, plan = branch_losses(criterion), plan or Plan()
    if not branches or not callable(criterion):
        note(criterion, LOSS_PART, unsupported(UNKNOWN))
        return criterion
    for branch in branches.values():
        BranchSwap.install(branch, decode="decode" not in plan.skip, loss="loss" not in plan.skip)
        note(branch, LOSS_PART, unless(obstacle := branch.loss_obstacle()) and NOT_RUN)
        if obstacle:
            note(branch, DECODE_PART, unless(branch.decode_obstacle()) and NOT_RUN)
    if not isinstance(criterion, BranchSwap):
        PairSwap.install(criterion)
        criterion.gather_notes()
    vars(criterion)["_fast_plan"] = plan
    _plain_obstacle(criterion)  # Its probe belongs here, not in the first step.
    return criterion


def restore_criterion(criterion: Any) -> None:
    for owner in (*branch_losses(criterion).values(), criterion):
        swap_out(owner)
        forget_notes(owner)


def takes_levels(criterion: Any) -> bool:
    """Whether the head's logits may come level by level: only known code would see them on their way to ours."""
    if runs_as_stock() or _plain_obstacle(criterion):
        return False
    owners = {criterion, *branch_losses(criterion).values()}
    return all(isinstance(owner, ListSwap) or criterion._fast_plan.recognise(LOGITS_ENTRY, owner) for owner in owners)


def capture_of(criterion: Any) -> Capture:
    if obstacle := capture_obstacle(criterion):
        return Capture(unsupported(obstacle))
    padding = {"batch_idx": -1, "cls": 0, "bboxes": 0}
    return Capture(AGREES, capture_key(criterion), padding, lambda batch: {k: batch[k] for k in padding if k in batch})


def capture_obstacle(criterion: Any) -> str | None:
    """Why a CUDA graph cannot replay a call of the criterion, or None."""
    if reason := _plain_obstacle(criterion):
        return f"the loss reads values on the host, as {reason}"
    if runs_as_stock():
        return "stock's loss was asked for"
    if isinstance(criterion, WeightedPairSwap) and not criterion.send_weights():
        return "its branch weights are not plain numbers"
    devices = [torch.device(branch.device) for branch in branch_losses(criterion).values()]
    return next(filter(None, map(obstacle_on, devices)), None)


def capture_key(criterion: Any) -> Hashable:
    """All that a graph of a call holds fixed, for a criterion with no `capture_obstacle`."""
    key: list[Hashable] = [id(criterion), values_of(criterion)]
    for branch in branch_losses(criterion).values():
        key += [read_settings(branch, branch._fast_form, assigner) for assigner in assigners_of(branch)]
        weights = getattr(branch, "class_weights", None)
        key += [fingerprint(branch), weights is None or weights.data_ptr(), getattr(branch, "aux_loss_ratio", 0)]
    if not isinstance(criterion, WeightedPairSwap):
        key += [getattr(criterion, name, None) for name in WEIGHTS]
    return tuple(key)


def raise_label_errors(criterion: Any) -> None:
    """Wait for the device, and raise if the criterion has met a bad label."""
    for flag in _flags(criterion):
        flag.check()


def poll_label_errors(criterion: Any) -> None:
    """Like `raise_label_errors`, but never waits, so an error comes a step or two late. Each eager call polls too."""
    for flag in _flags(criterion):
        flag.poll()


def _flags(criterion: Any) -> Iterator[LabelFlag]:
    return filter(None, (vars(branch).get("_fast_local_flag") for branch in branch_losses(criterion).values()))


def _whole_obstacle(criterion: Any) -> str | None:
    """Why the fused loss is not all of every branch's loss, or None."""
    if not isinstance(criterion, BranchSwap | PairSwap):
        return UNKNOWN
    for branch in branch_losses(criterion).values():
        if not isinstance(branch, BranchSwap):
            return "a branch's loss was replaced"
        if reason := branch.loss_obstacle():
            return reason
        if not branch.is_whole():
            return "it has terms of its own"
    return attached(criterion) if isinstance(criterion, PairSwap) else None


def _plain_obstacle(criterion: Any) -> str | None:
    """Why a call is more than a weighted sum of fused losses, or None."""
    if reason := _whole_obstacle(criterion):
        return reason
    if "_fast_plain" not in vars(criterion):
        vars(criterion)["_fast_plain"] = not tried(lambda: plain_sum_fault(criterion))
    return None if criterion._fast_plain else "it does more than add up its branches"
