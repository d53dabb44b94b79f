"""Translates between a stock criterion's settings, inputs and results and those of `ops.detection_loss`."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops.detection_loss import packed_detection_loss
from yolo11_fast.ops.dfl_decode import dfl_decode
from yolo11_fast.ops.levels import HeadLogits
from yolo11_fast.reference.detection_loss import label_corners
from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, Labels, LossSettings
from yolo11_fast.reference.dfl_decode import anchor_grid

Batch = dict[str, Any]
LABEL_KEYS = ("batch_idx", "cls", "bboxes")
# The methods that ours can stand in for. Ultralytics 8.4 has the first two, which take a dict of logits: the whole
# loss, and the part that masks and keypoints build on. 8.3 has the last, which takes a list of maps.
LOSS, TERMS, CALL = "loss", "get_assigned_targets_and_loss", "__call__"


@dataclass(frozen=True)
class Form:
    """What a probe has found out about a criterion."""

    method: str
    strides: tuple[float, ...]
    l1: bool = True  # Whether reg_max 1 has a third term.
    summed: bool = False  # Whether the loss is one number.
    branch_counts: tuple[int, ...] = (1,)  # A six-input head passes its auxiliary maps after the others.


def read_settings(criterion: Any, form: Form, assigner: Any) -> LossSettings:
    second_top_k = getattr(assigner, "topk2", assigner.topk)
    numbers = (
        *(assigner.alpha, assigner.beta, getattr(assigner, "stride_val", 0)),
        *(criterion.hyp.box, criterion.hyp.cls, criterion.hyp.dfl if form.l1 or criterion.reg_max > 1 else 0),
    )
    plain: list[Any] = [float(number) if isinstance(number, Real) else number for number in numbers]
    return LossSettings(assigner.topk, None if second_top_k == assigner.topk else second_top_k, *plain)


def assigners_of(criterion: Any) -> list[Any]:
    """The main one and, in the forks that have six-input heads, the auxiliary one."""
    return [criterion.assigner, *([criterion.assigner_aux] if hasattr(criterion, "aux_loss_ratio") else [])]


def read_logits(criterion: Any, form: Form, preds: Any) -> list[HeadLogits] | None:
    """One entry for each branch, or None if `preds` is nothing that the probe has seen."""
    count = len(form.strides)
    if form.method != CALL:
        known = (
            isinstance(preds, dict) and preds.keys() >= {"boxes", "scores", "feats"} and len(preds["feats"]) == count
        )
        return [HeadLogits.of(preds)] if known else None
    maps = preds[1] if isinstance(preds, tuple) else preds
    if not isinstance(maps, list) or len(maps) / count not in form.branch_counts:
        return None
    branches = [maps[first : first + count] for first in range(0, len(maps), count)]
    if isinstance(maps[0], tuple):
        return [HeadLogits.by_level(*zip(*branch, strict=True)) for branch in branches]
    known = all(isinstance(level, Tensor) and level.ndim == 4 and level.shape[1] == criterion.no for level in maps)
    return [HeadLogits.joined_channels(branch, criterion.reg_max) for branch in branches] if known else None


def with_rows(batch: Batch, rows: Tensor) -> Batch:
    return batch | {name: batch[name][rows.to(batch[name].device)] for name in LABEL_KEYS}


def fused_loss(criterion: Any, form: Form, method: str, branches: list[HeadLogits], batch: Batch) -> tuple[Any, Tensor]:
    """What the criterion's `method` returns, and the label errors."""
    like = branches[0].tensors[0]
    # Ultralytics 8.3 leaves the labels on the host.
    labels = Labels(*(column.to(like.device, non_blocking=like.is_cuda) for column in Labels.of(batch)))
    class_weights = getattr(criterion, "class_weights", None)
    class_weights = None if class_weights is None else class_weights.flatten()
    main, *others = (
        packed_detection_loss(logits, form.strides, labels, read_settings(criterion, form, assigner), class_weights)
        for logits, assigner in zip(branches, assigners_of(criterion), strict=False)
    )
    terms = main.terms + criterion.aux_loss_ratio * others[0].terms if others else main.terms
    names = getattr(criterion, "loss_names", None)
    items = terms.detach() if names is None else dict(zip(names, terms.detach(), strict=False))
    if method == TERMS:
        return (_assignment(main, labels, branches[0].levels()[0], form.strides), terms, items), main.label_errors
    return ((terms.sum() if form.summed else terms) * like.shape[0], items), main.label_errors


def _assignment(loss: DetectionLoss, labels: Labels, levels: list[Tensor], strides: tuple[float, ...]) -> tuple:
    """Which anchors are assigned, their label's place in its image and its corners, and the anchors' grid."""
    images, order = labels.images.sort(stable=True)
    places = torch.arange(len(images), device=images.device) - torch.searchsorted(images, images)
    corners = label_corners(labels.boxes.float(), *(side * strides[0] for side in levels[0].shape[:1:-1]))
    # Unassigned anchors have row −1, and so get the zeros at the end.
    places = places.new_zeros(len(places) + 1).scatter_(0, order, places)
    corners = torch.nn.functional.pad(corners, (0, 0, 0, 1))
    centres, scales = anchor_grid([level.shape[2:] for level in levels], strides, levels[0])
    return loss.assigned >= 0, places[loss.assigned], corners[loss.assigned], centres.T.contiguous(), scales[:, None]


def fused_decode(criterion: Any, anchors: Tensor, logits: Tensor, *rest: Any) -> Tensor:
    """`bbox_decode` of (batch, anchors, 4·reg_max) logits. The criterion itself turns the distances into boxes."""
    distances = dfl_decode([logits.transpose(1, 2)[:, :, None]], [1], box_format="ltrb").transpose(1, 2)
    criterion.use_dfl = False
    try:
        distances = distances.to(logits.dtype, memory_format=torch.contiguous_format, copy=True)
        return criterion.__class__.bbox_decode(criterion, anchors, distances, *rest)
    finally:
        criterion.use_dfl = True
