"""The task-aligned assigner: its settings for the fused loss, and its own swap beneath a loss that runs as written."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from yolo11_fast.guard import compare
from yolo11_fast.guard.isolate import CPU, replicate
from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import AGREES, NOT_RUN, Checks, Verdict, agrees, attempt, ran, unless, unsupported
from yolo11_fast.integration.criterion.capture import watch_in_graph
from yolo11_fast.integration.criterion.check import kernels_agree, observe
from yolo11_fast.integration.criterion.examples import criteria_of, stock_criterion
from yolo11_fast.integration.criterion.parts import (
    TABLE,
    Facts,
    branch_losses,
    known_facts,
    members,
    read_code,
    require,
)
from yolo11_fast.integration.criterion.samples import IMAGES, noise, sample_labels
from yolo11_fast.integration.notes import note, share_notes
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import StockClass, Swap, runs_as_stock, swap_in, swap_out, swaps_take
from yolo11_fast.ops import dispatch
from yolo11_fast.ops.label_flag import LabelFlag
from yolo11_fast.ops.loss_checks import check_settings
from yolo11_fast.ops.task_aligned_assign import checked_task_aligned_assign
from yolo11_fast.reference.detection_loss import label_corners
from yolo11_fast.reference.detection_loss.arguments import AssignerSettings
from yolo11_fast.reference.detection_loss.geometry import widened
from yolo11_fast.reference.dfl_decode import anchor_grid
from yolo11_fast.reference.task_aligned_assign import BadOverlapError, Overlap

PART = "assigner in the loss"
_SETTINGS = ("topk", "topk2", "alpha", "beta", "eps", "stride", "stride_val", "num_classes", "bg_idx")
_WRITTEN_BY_A_CALL = ("bs", "n_max_boxes", "_oom_warned")
_RANKED_BY = {"SegTaskAlignedAssigner": "masks", "PoseTaskAlignedAssigner": "keypoints"}


def assigners_in(criterion: Any) -> list[Any]:
    held = members(criterion).values()
    return [part for part in held if hasattr(type(part), "select_topk_candidates") and isinstance(part, nn.Module)]


def number(value: Any) -> Any:
    """NumPy's numbers as Python's. Anything else is left for the ops' own checks to refuse."""
    return int(value) if isinstance(value, Integral) else float(value) if isinstance(value, Real) else value


def require_plain_ranking(assigner: Any) -> None:
    """Such code is not known anyway. This gives the reason in plain words."""
    ranked_by = _RANKED_BY.get(type(assigner).__name__)
    require(not ranked_by, f"YOLO26's assigner ranks anchors by their {ranked_by} too, which no kernel does yet")


def read_assigner(plan: Plan, assigner: Any, role: Role | None = None) -> tuple[AssignerSettings, Facts]:
    """Raises `Declined` unless the op gives this assigner's result."""
    require_plain_ranking(assigner)
    facts = known_facts(plan, role or ASSIGNER, assigner)
    return _settings(assigner, facts["reads"]), facts


def _settings(assigner: Any, reads: frozenset[str]) -> AssignerSettings:
    """Releases differ in which sides they widen, and by which of their attributes."""
    wide = assigner.stride_val if "stride_val" in reads else assigner.stride[1] if "stride" in reads else 0
    min_side = number(assigner.stride[0] if "stride" in reads else wide), number(wide)
    second_top_k = assigner.topk2 if "topk2" in reads and assigner.topk2 != assigner.topk else None
    top_k, second_top_k, alpha, beta = map(number, (assigner.topk, second_top_k, assigner.alpha, assigner.beta))
    settings = AssignerSettings(top_k, second_top_k, alpha, beta, min_side, number(assigner.eps))
    try:
        check_settings(settings)
    except ValueError as error:
        require(False, f"its assigner's settings are beyond the kernels ({error})")
    return settings


def _assign(
    settings: AssignerSettings, widens_targets: bool, inputs: Sequence[Tensor], overlap: Overlap | None
) -> tuple[tuple, Tensor]:
    scores, predicted, points, classes, boxes, mask = inputs
    if widens_targets:  # These releases write to their caller's tensor.
        sides = boxes.detach()[..., 2:4]
        sides.copy_(widened(sides, settings.widening()).where(mask.bool(), sides))
    arguments = scores, predicted, points, classes, boxes, mask, settings
    assignment, label_errors = checked_task_aligned_assign(*arguments, overlap=overlap)
    return tuple(assignment), label_errors


def _nearness(labelled: Tensor, predicted: Tensor) -> Tensor:
    """Stands in for a user's overlap in the check of the kernels, since that may count its calls."""
    return 16 / (16 + (labelled - predicted).abs().mean(1))


class AssignerSwap(Swap, StockClass):
    """If only its `iou_calculation` is not known, that runs as written, on the same pairs of boxes as in stock."""

    _fast_plan: Plan
    _fast_checks: Checks
    _fast_part: str
    _fast_overlaps = AGREES  # Until an overlap of its own gives numbers that the kernels cannot rank.
    _fast_local_flag: LabelFlag | None = None

    @staticmethod
    def install(criterion: Any, plan: Plan, part: str) -> None:
        for assigner in assigners_in(criterion) if plan.wants("loss") else ():
            if vars(assigner).get("_fast_plan") is not plan:
                vars(swap_in(assigner, AssignerSwap)).update(_fast_plan=plan, _fast_checks=Checks(), _fast_part=part)
            share_notes(assigner, criterion)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fused = self._fused(*args) if len(args) == 6 and not kwargs else None
        return super().forward(*args, **kwargs) if fused is None else fused

    def fused_form(self) -> Verdict:
        def read(role: Role) -> Verdict:
            settings, facts = read_assigner(self._fast_plan, self, role)
            return agrees(**facts, settings=settings, has_own_overlap=role is AROUND_OVERLAP)

        return attempt(partial(read, ASSIGNER)) or (self._fast_overlaps and attempt(partial(read, AROUND_OVERLAP)))

    @torch.compiler.disable
    def _fused(self, *inputs: Any) -> tuple | None:
        scores, boxes, labelled = inputs[0], inputs[1], inputs[4]
        # Without labels there is nothing to assign, and releases differ in the dtypes of that answer.
        if runs_as_stock() or not all(isinstance(given, Tensor) and given.numel() for given in inputs):
            return None
        if not (form := self.fused_form()) or not swaps_take(scores):
            note(self, self._fast_part, form and unless(dispatch.obstacle(scores)) and NOT_RUN)
            return None
        if (scores.shape[2:], boxes.shape[2:]) != ((self.num_classes,), (4 + form.facts["rotated"],)):
            return None
        if not (verdict := self._check_kernels(form.facts, inputs)):
            note(self, self._fast_part, verdict)
            return None
        self.bs, self.n_max_boxes = len(scores), labelled.shape[1]
        overlap = self.iou_calculation if form.facts["has_own_overlap"] else None
        try:
            assignment, label_errors = _assign(form.facts["settings"], form.facts["widens_targets"], inputs, overlap)
        except BadOverlapError:
            if boxes.isfinite().all():  # Otherwise the network has overflowed, which the next step may not.
                self._fast_overlaps = unsupported("its IoU does not give a finite number of zero or more for each pair")
                note(self, self._fast_part, self._fast_overlaps)
            return None
        except (TypeError, ValueError):  # The op's checks are stricter than stock, which would broadcast some shapes.
            return None
        watch_in_graph(lambda: (self.fused_form().facts.get("settings"), self.num_classes))
        note(self, self._fast_part, ran("task_aligned_assign"))
        self._fast_local_flag = LabelFlag.noting(self._fast_local_flag, label_errors)
        self._fast_local_flag.poll()
        return assignment

    def _check_kernels(self, facts: Facts, inputs: Sequence[Tensor]) -> Verdict:
        settings, overlap = facts["settings"], _nearness if facts["has_own_overlap"] else None

        def trial(seed: int) -> tuple[Callable[[Any], Any], Any]:
            sample = _sample(self.num_classes, facts["rotated"], seed)
            sample = [ours.to(given) for ours, given in zip(sample, inputs, strict=True)]
            return lambda _: _assign(settings, False, sample, overlap)[0], ()

        key = facts["rotated"], settings.second_top_k is None, overlap, inputs[1].dtype
        return kernels_agree(self._fast_checks, key, inputs[0], trial)


class EarliestTies(TorchFunctionMode):
    """Of equal values, `topk` takes the earliest on CUDA, as our assigner does. This has it do so on a CPU too."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not torch.topk or len(args) != 2:
            return function(*args, **kwargs)
        dim = kwargs.get("dim", -1)
        values, places = args[0].sort(dim=dim, descending=kwargs.get("largest", True), stable=True)
        return torch.return_types.topk((values.narrow(dim, 0, args[1]), places.narrow(dim, 0, args[1]).clone()))


def _sample(classes: int, rotated: bool, seed: int = 0) -> list[Tensor]:
    """An assigner's arguments, for images of 192 × 256 pixels."""
    labels = sample_labels(classes)
    centres, scales = anchor_grid([(24, 32), (12, 16)], (8, 16), labels["bboxes"])
    points, sizes = (centres * scales).T, labels["bboxes"].new_tensor((256, 192, 256, 192, 1))
    usual_sides = points.new_tensor((48, 64, 160, 16))[:, None, None]
    sides = usual_sides * (noise(IMAGES, len(points), 2, seed=seed) / 3).exp()
    turns = noise(IMAGES, len(points), 3, seed=seed + 1)
    middles = points + turns[..., :2]
    boxes = (middles, sides, turns[..., 2:]) if rotated else (middles - sides / 2, middles + sides / 2)
    labelled = labels["bboxes"] * sizes if rotated else label_corners(labels["bboxes"], 256, 192)
    rows = torch.cat((labels["cls"], labelled, torch.ones_like(labels["cls"])), 1)
    by_image = nn.utils.rnn.pad_sequence([rows[labels["batch_idx"] == image] for image in range(IMAGES)], True)
    columns = (column.contiguous() for column in by_image.split((1, labelled.shape[1], 1), 2))
    return [noise(IMAGES, len(points), classes, seed=seed + 2).sigmoid(), torch.cat(boxes, 2), points, *columns]


def _probe(original: Any, has_own_overlap: bool = False) -> Verdict:
    code = read_code(AROUND_OVERLAP if has_own_overlap else ASSIGNER, original, _SETTINGS + _WRITTEN_BY_A_CALL)
    assigner = replicate(original, device=CPU)
    overlap = _nearness if has_own_overlap else None
    vars(assigner).update({"iou_calculation": overlap} if overlap else {})
    swap_out(assigner)
    # These all differ from each other, so that the code cannot pass while it reads the wrong one.
    vars(assigner).update(topk=7, topk2=3, alpha=0.7, beta=4, stride=[7, 19], stride_val=14)

    def as_one_of(rotated: bool) -> Verdict:
        given, own = (_sample(assigner.num_classes, rotated) for _ in range(2))
        with EarliestTies():
            expected = observe(lambda _: tuple(assigner(*given)), ())
        widens_targets = not torch.equal(given[4], own[4])
        ours = observe(lambda _: _assign(_settings(assigner, code["reads"]), widens_targets, own, overlap)[0], ())
        facts = {"rotated": rotated, "widens_targets": widens_targets, "switches": code["switches"]}
        return compare.close(ours, expected, compare.SAME_FORMULA) and agrees(**facts)

    upright = attempt(partial(as_one_of, False))
    return upright or attempt(partial(as_one_of, True)) or upright


def _examples(networks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    for criterion in (*criteria_of(networks), stock_criterion("v8DetectionLoss"), stock_criterion("v8OBBLoss")):
        for owner in (criterion, *branch_losses(criterion).values()):
            yield from assigners_in(owner)


ASSIGNER = Role("an assigner", "loss", TABLE, ("forward", "__call__"), _probe, _examples)
AROUND_OVERLAP = replace(
    ASSIGNER,
    name="an assigner but for its IoU",
    probe=partial(_probe, has_own_overlap=True),
    honours=("iou_calculation",),
)
