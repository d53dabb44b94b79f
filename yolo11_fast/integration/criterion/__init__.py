"""Swaps the fused loss, or failing that its assigner and decode, into a model's own criterion."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from yolo11_fast.guard.verdict import Verdict, agrees, attempt, unless, unsupported
from yolo11_fast.integration.criterion import assigner
from yolo11_fast.integration.criterion.assigner import AssignerSwap, assigners_in
from yolo11_fast.integration.criterion.branch import PART, BranchSwap, DictSwap
from yolo11_fast.integration.criterion.callers import BRANCHES, CLASSIFICATION, ENTRY, PAIR, WEIGHTS
from yolo11_fast.integration.criterion.capture import Capture
from yolo11_fast.integration.criterion.families import Detection
from yolo11_fast.integration.criterion.pair import WeightedPairSwap
from yolo11_fast.integration.criterion.parts import branch_losses, known_facts, require
from yolo11_fast.integration.notes import can_have_notes, forget_notes, note, share_notes
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import StockClass, Swap, obstacle_on, runs_as_stock, swap_in, swap_out
from yolo11_fast.ops.label_flag import LabelFlag

Criterion = TypeVar("Criterion")
UNKNOWN = unsupported("it is not built like YOLO11's loss")


class ClassificationSwap(Swap, StockClass):
    """Replaces nothing: this loss is one call of PyTorch, with no read on the host. A graph needs it known."""

    _fast_plan: Plan


def accelerate_criterion(criterion: Criterion, plan: Plan | None = None) -> Criterion:
    """Fuse, in place, as much of `criterion` as is known code, and return it. `restore_criterion` undoes this."""
    plan, branches = plan or Plan(), branch_losses(criterion)
    for name, branch in branches.items():
        share_notes(branch, criterion)
        BranchSwap.install(branch, plan, name)
    if "" not in branches and can_have_notes(criterion):
        AssignerSwap.install(criterion, plan, assigner.PART)
        if branches and WeightedPairSwap.matches(criterion):
            swap_in(criterion, WeightedPairSwap)
        elif not branches and _classifies(criterion, plan):
            vars(swap_in(criterion, ClassificationSwap))["_fast_plan"] = plan
        elif not branches:
            note(criterion, PART, UNKNOWN)
    return criterion


def restore_criterion(criterion: Any) -> None:
    for owner in _pieces(criterion):
        swap_out(owner)
        forget_notes(owner)


def takes_levels(criterion: Any) -> bool:
    """Whether the head's logits may come level by level: only known code would see them on their way to ours."""
    return not runs_as_stock() and bool(_whole(criterion))


def capture_of(criterion: Any) -> Capture:
    """Ask before each replay or capture of a call of `criterion`, which may be any object."""
    if isinstance(criterion, ClassificationSwap):
        verdict = _classifies(criterion, criterion._fast_plan)
        return Capture(verdict, None, {}, lambda batch: {name: batch[name] for name in batch.keys() & {"cls"}})
    verdict = unless("stock's loss was asked for" if runs_as_stock() else None) and _whole(criterion)
    if verdict:
        losses: list[Detection] = verdict.facts["losses"]
        branches = branch_losses(criterion).values()
        device = torch.device(next(iter(branches)).device)
        verdict = next((branch._fast_latest for branch in branches if not branch._fast_latest), verdict)
        verdict = unless(obstacle_on(device)) and verdict
    if not verdict:
        if isinstance(criterion, WeightedPairSwap):
            criterion.forget_weights()
        return Capture(verdict)
    weights = criterion.send_weights(device) if isinstance(criterion, WeightedPairSwap) else ()
    key = id(criterion), *map(id, branches), weights, *(loss.key() for loss in losses)
    return Capture(agrees(), key, losses[0].padding, losses[0].entries)


def raise_label_errors(criterion: Any) -> None:
    """Wait for the device, and raise if the criterion has met a bad label."""
    for flag in _flags(criterion):
        flag.check()


def poll_label_errors(criterion: Any) -> None:
    """Like `raise_label_errors`, but never waits, so an error comes a step or two late. Each eager call polls too."""
    for flag in _flags(criterion):
        flag.poll()


def _pieces(criterion: Any) -> list[Any]:
    """All that may have been swapped."""
    owners = [criterion, *(branch for branch in branch_losses(criterion).values() if branch is not criterion)]
    return [*owners, *(one for owner in owners for one in assigners_in(owner))]


def _flags(criterion: Any) -> Iterator[LabelFlag]:
    return filter(None, (getattr(piece, "__dict__", {}).get("_fast_local_flag") for piece in _pieces(criterion)))


def _classifies(criterion: Any, plan: Plan) -> Verdict:
    return attempt(lambda: agrees(**known_facts(plan, CLASSIFICATION, criterion)))


def _whole(criterion: Any) -> Verdict:
    """Whether a call is no more than a weighted sum of fused losses. Those are the fact "losses"."""

    def read() -> Verdict:
        branches, losses = branch_losses(criterion), []
        if not branches:
            return UNKNOWN
        for branch in branches.values():
            require(isinstance(branch, BranchSwap), "it has not been accelerated")
            (form := branch.fused_form()).require()
            losses.append(form.facts["loss"])
            if isinstance(branch, DictSwap):
                known_facts(branch._fast_plan, ENTRY, branch)
        if "" not in branches:
            reads = known_facts(branch._fast_plan, PAIR, criterion)["reads"]
            require(sorted(branches) == list(BRANCHES), "it holds other losses than the usual two")
            require(len({(loss.op, *loss.padding) for loss in losses}) == 1, "its branches read different labels")
            are_plain = all(isinstance(getattr(criterion, name), int | float) for name in reads & {*WEIGHTS})
            require(are_plain, "its branch weights are not plain numbers")
        return agrees(losses=losses)

    return attempt(read)
