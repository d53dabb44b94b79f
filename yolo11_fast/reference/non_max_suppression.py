"""Twin of `non_max_suppression`. It goes image by image and reads values on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolo11_fast.reference.dfl_decode import dfl_decode, joined
from yolo11_fast.reference.probiou import covariance, probiou

BOX_COLUMNS = 4
DETECTION_COLUMNS = 6
STOCK_CLASS_OFFSET = 7680.0
_ROTATED_AT_ONCE = 256


class Detections(NamedTuple):
    """The padded form. Image i has `counts[i]` detections, best first; later rows are 0 and later indices −1."""

    rows: Tensor  # (batch, slots, 6 + extra): x1, y1, x2, y2, score, class, extra columns.
    counts: Tensor  # (batch,), int32.
    indices: Tensor  # (batch, slots), int64: the anchor that each row came from.

    def by_image(self) -> tuple[list[Tensor], list[Tensor]]:
        """Each image's rows, and each image's indices, without the padding. Waits for the device once."""
        sizes = [size for count in self.counts.tolist() for size in (count, self.rows.shape[1] - count)]
        rows, indices = (list(part.flatten(0, 1).split_with_sizes(sizes)[::2]) for part in (self.rows, self.indices))
        return rows, indices

    def table(self, *, rotated: bool = False) -> Tensor:
        """(batch · slots, 6) rows of image, class and box for the matching ops, and the angle too if `rotated`."""
        images = torch.arange(self.rows.shape[0], device=self.rows.device)[:, None].where(self.indices >= 0, -1)
        parts = (images[..., None].to(self.rows.dtype), self.rows[..., 5:6], self.rows[..., :BOX_COLUMNS])
        return torch.cat((*parts, self.rows[..., -1:]) if rotated else parts, 2).flatten(0, 1)


class Rules(NamedTuple):
    """The checked arguments of a call."""

    conf_thres: float
    iou_thres: float
    wanted: Tensor | None  # (classes,), bool.
    agnostic: bool
    multi_label: bool
    slots: int  # The most detections an image can get.
    max_nms: int
    rotated: bool = False
    suppress_equal: bool = False
    stock_rounding: bool = False

    @property
    def class_offset(self) -> float:
        return STOCK_CLASS_OFFSET if self.stock_rounding and not self.agnostic else 0.0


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


def _suppresses(iou: Tensor, rules: Rules) -> Tensor:
    return (iou >= rules.iou_thres) & (iou > 0) if rules.suppress_equal else iou > rules.iou_thres


def _greedy(boxes: Tensor, classes: Tensor, rules: Rules) -> list[int]:
    """Which of the ranked boxes are kept."""
    kept: list[int] = []
    alive, boxes = torch.ones_like(classes, dtype=torch.bool), boxes + rules.class_offset * classes[:, None]
    while len(kept) < rules.slots and alive.any():
        kept.append(best := int(alive.byte().argmax()))
        overlap, union = overlap_and_union(boxes[best], boxes)
        alive &= ~(_suppresses(overlap / union, rules) & ((classes == classes[best]) | rules.agnostic))
        alive[best] = False
    return kept


def _unbeaten(boxes: Tensor, angles: Tensor, classes: Tensor, rules: Rules) -> list[int]:
    """Which of the ranked rotated boxes no better one overlaps."""
    centres = boxes[:, :2] + rules.class_offset * classes[:, None]
    gaussians = torch.column_stack((centres, *covariance(boxes[:, 2], boxes[:, 3], angles)))
    kept: list[int] = []
    for start in range(0, len(boxes), _ROTATED_AT_ONCE):
        if len(kept) < rules.slots:
            end = start + _ROTATED_AT_ONCE
            beats = _suppresses(probiou(gaussians[:end, None], gaussians[start:end]), rules).triu(1 - start)
            kept += (start + (~beats.any(0)).nonzero()[:, 0]).tolist()
    return kept[: rules.slots]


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
        columns = columns.T if rules.stock_rounding else columns.T.to(dtype)
        boxes, scores, extras = columns.split((BOX_COLUMNS, classes, extra), 1)
        anchors, labels = _ranked_candidates(scores, rules)
        boxes = (boxes if corners or rules.rotated else corners_of(boxes)).to(dtype)
        if rules.rotated:
            kept = _unbeaten(boxes[anchors], extras[anchors, -1].to(dtype), labels, rules)
        else:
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
