"""Twin of `non_max_suppression`. It goes image by image and reads values on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolo11_fast.reference.dfl_decode import dfl_decode, joined

BOX_COLUMNS = 4
DETECTION_COLUMNS = 6


class Detections(NamedTuple):
    """The padded form. Image i has `counts[i]` detections, best first; later rows are 0 and later indices −1."""

    rows: Tensor  # (batch, slots, 6 + extra): x1, y1, x2, y2, score, class, extra columns.
    counts: Tensor  # (batch,), int32.
    indices: Tensor  # (batch, slots), int64: the anchor that each row came from.


class Rules(NamedTuple):
    """The checked arguments of a call."""

    conf_thres: float
    iou_thres: float
    wanted: Tensor | None  # (classes,), bool.
    agnostic: bool
    multi_label: bool
    slots: int  # The most detections an image can get.
    max_nms: int


def corners_of(boxes: Tensor) -> Tensor:
    """Rows of xywh as xyxy."""
    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
    return torch.cat((centres - halves, centres + halves), 1)


def overlap_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Areas, for xyxy boxes that broadcast."""
    shared = (first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])).clamp(min=0)
    first_area, second_area = ((boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (first, second))
    overlap = shared.prod(-1)
    return overlap, first_area + second_area - overlap


def _ranked_candidates(scores: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    """Anchors and classes, best first, from one image's (anchors, classes) scores."""
    passes = scores > rules.conf_thres
    if not rules.multi_label:
        best = scores.where(passes, 0).argmax(1, keepdim=True)
        passes &= best == torch.arange(scores.shape[1], device=scores.device)
    if rules.wanted is not None:
        passes &= rules.wanted
    anchors, classes = passes.nonzero(as_tuple=True)
    order = scores[anchors, classes].argsort(descending=True, stable=True)[: rules.max_nms]
    return anchors[order], classes[order]


def _greedy(boxes: Tensor, classes: Tensor, rules: Rules) -> list[int]:
    """Which of the ranked boxes are kept."""
    kept: list[int] = []
    alive = torch.ones_like(classes, dtype=torch.bool)
    while len(kept) < rules.slots and alive.any():
        kept.append(best := int(alive.byte().argmax()))
        overlap, union = overlap_and_union(boxes[best], boxes)
        alive &= ~((overlap / union > rules.iou_thres) & ((classes == classes[best]) | rules.agnostic))
        alive[best] = False
    return kept


def non_max_suppression(prediction: Tensor, classes: int, rules: Rules, *, corners: bool = False) -> Detections:
    """`prediction` is (batch, 4 + classes + extra, anchors), with xywh boxes, or xyxy ones if `corners`."""
    batch, extra = len(prediction), prediction.shape[1] - BOX_COLUMNS - classes
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    result = Detections(
        prediction.new_zeros(batch, rules.slots, DETECTION_COLUMNS + extra, dtype=dtype),
        prediction.new_zeros(batch, dtype=torch.int32),
        prediction.new_full((batch, rules.slots), -1, dtype=torch.int64),
    )
    for image, columns in enumerate(prediction.detach()):
        boxes, scores, extras = columns.T.to(dtype).split((BOX_COLUMNS, classes, extra), 1)
        boxes = boxes if corners else corners_of(boxes)
        anchors, labels = _ranked_candidates(scores, rules)
        kept = _greedy(boxes[anchors], labels, rules)
        anchors, labels = anchors[kept], labels[kept]
        parts = (boxes[anchors], scores[anchors, labels, None], labels[:, None].to(dtype), extras[anchors])
        result.rows[image, : len(kept)] = torch.cat(parts, 1)
        result.counts[image] = len(kept)
        result.indices[image, : len(kept)] = anchors
    return result


def detect_from_logits(
    box_logits: Sequence[Tensor], class_logits: Sequence[Tensor], strides: Sequence[float], rules: Rules
) -> Detections:
    # On CPU, `sigmoid` can round equal logits apart, by their place in memory, which would undo the rule for ties.
    scores = (1 + (-joined(class_logits)).exp()).reciprocal()
    prediction = torch.cat((dfl_decode(box_logits, strides, box_format="xyxy"), scores), 1)
    return non_max_suppression(prediction, scores.shape[1], rules, corners=True)
