"""Score threshold and exact greedy non-maximum suppression, for a whole batch."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.checks import check_float
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.ops.levels import check_levels
from yolo11_fast.reference import non_max_suppression as reference
from yolo11_fast.reference.non_max_suppression import BOX_COLUMNS, DETECTION_COLUMNS, Detections, Rules

if dispatch.HAS_TRITON:
    from yolo11_kernels import non_max_suppression as kernels

Prediction = Tensor | Sequence[Any]
Classes = Sequence[int] | int | Tensor | None


def non_max_suppression(
    prediction: Prediction,
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Classes = None,
    agnostic: bool = False,
    multi_label: bool = False,
    max_det: int = 300,
    nc: int = 0,
    max_time_img: float = 0.05,
    max_nms: int = 30000,
    max_wh: int = 7680,
    rotated: bool = False,
    end2end: bool = False,
    return_idxs: bool = False,
) -> Any:
    """A list with each image's rows of x1, y1, x2, y2, score, class and extra columns. Waits for the device once.

    The arguments are Ultralytics', as described for `padded_non_max_suppression`. `return_idxs` adds a second list, of
    the anchors that the rows came from. `max_time_img` and `max_wh` have no effect: there is no time limit, and classes
    are compared rather than moved apart.
    """
    if rotated:
        raise ValueError("rotated: expected False, since only axis-aligned boxes are supported")
    padded = padded_non_max_suppression(
        prediction, conf_thres, iou_thres, classes, agnostic, multi_label, max_det, nc, max_nms=max_nms, end2end=end2end
    )
    slots = padded.rows.shape[1]
    sizes = [size for count in padded.counts.tolist() for size in (count, slots - count)]

    def trimmed(tensor: Tensor) -> list[Tensor]:
        return list(tensor.flatten(0, 1).split_with_sizes(sizes)[::2])

    return (trimmed(padded.rows), trimmed(padded.indices)) if return_idxs else trimmed(padded.rows)


def padded_non_max_suppression(
    prediction: Prediction,
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Classes = None,
    agnostic: bool = False,
    multi_label: bool = False,
    max_det: int = 300,
    nc: int = 0,
    *,
    max_nms: int = 30000,
    end2end: bool = False,
) -> Detections:
    """NMS with outputs of fixed shape and no host sync, so that a CUDA graph can hold it.

    `prediction` is (batch, 4 + nc + extra, anchors) with xywh boxes, or a tuple that starts with it; `nc` 0 means no
    extra columns. Each anchor's best class is a candidate, or with `multi_label` each of its classes, if the score is
    above `conf_thres` and the class among `classes`. The best `max_nms` candidates are taken in order of score, then
    anchor, then class. One is kept unless a kept box of its class (of any, if `agnostic`) has an IoU above `iou_thres`
    with it, until there are `max_det`. `end2end` rows, (batch, rows, 6 + extra), are only filtered.
    """
    tensor: Any = prediction[0] if isinstance(prediction, list | tuple) and prediction else prediction
    check_float("prediction", tensor, "batch, rows, 6 + extra" if end2end else "batch, 4 + nc + extra, anchors")
    _check_options(conf_thres, iou_thres, max_det=max_det, max_nms=max_nms, nc=nc)
    if end2end:
        return _filter_end2end(tensor.detach(), conf_thres, classes, max_det)
    _, channels, anchors = tensor.shape
    if channels < BOX_COLUMNS + max(nc, 1):
        raise ValueError(
            f"prediction: expected shape (batch, 4 + nc + extra, anchors) with nc={nc or 'at least 1'}, "
            f"got {tuple(tensor.shape)}"
        )
    nc = int(nc) or channels - BOX_COLUMNS
    rules = _rules(tensor, anchors, nc, conf_thres, iou_thres, classes, agnostic, multi_label, max_det, max_nms)
    if not dispatch.takes_kernel("non_max_suppression", tensor, lambda: _size_obstacle(anchors * nc)):
        return reference.non_max_suppression(tensor, nc, rules)
    level = [tensor.detach().unsqueeze(2)]
    return Detections(*_launch(level, level, [], nc, *rules))


def detect_from_logits(
    box_logits: Sequence[Tensor],
    class_logits: Sequence[Tensor],
    strides: Sequence[float],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Classes = None,
    agnostic: bool = False,
    multi_label: bool = False,
    max_det: int = 300,
    *,
    max_nms: int = 30000,
) -> Detections:
    """`dfl_decode` and `padded_non_max_suppression` in one, decoding only the candidates that NMS gets to."""
    if class_logits is None:
        raise TypeError("class_logits: expected a list or tuple with one tensor for each level, got None")
    check_levels(box_logits, class_logits, strides)
    _check_options(conf_thres, iou_thres, max_det=max_det, max_nms=max_nms)
    boxes, scores = box_logits[0], class_logits[0]
    anchors, nc = sum([level.shape[2] * level.shape[3] for level in box_logits]), scores.shape[1]
    rules = _rules(scores, anchors, nc, conf_thres, iou_thres, classes, agnostic, multi_label, max_det, max_nms)
    box_levels, class_levels = [level.detach() for level in box_logits], [level.detach() for level in class_logits]
    if not dispatch.takes_kernel(
        "detect_from_logits", scores, lambda: dispatch.obstacle(boxes) or _size_obstacle(anchors * nc)
    ):
        return reference.detect_from_logits(box_levels, class_levels, strides, rules)
    return Detections(*_launch(box_levels, class_levels, [float(stride) for stride in strides], nc, *rules))


def _check_options(conf_thres: float, iou_thres: float, **counts: int) -> None:
    for name, threshold in (("conf_thres", conf_thres), ("iou_thres", iou_thres)):
        if not isinstance(threshold, Real) or not 0 <= threshold <= 1:
            raise ValueError(f"{name}: expected a number from 0 to 1, got {threshold!r}")
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 0:
            raise ValueError(f"{name}: expected an integer of at least 0, got {count!r}")


def _class_ranges(classes: Any) -> list[list[int]]:
    """Consecutive classes as [first, end). Masks are filled from these, because a graph cannot hold an upload."""
    listed = classes.tolist() if hasattr(classes, "tolist") else classes
    listed = listed if isinstance(listed, list | tuple | set | range) else [listed]
    if not all(isinstance(label, Real) and label % 1 == 0 for label in listed):
        raise ValueError(f"classes: expected class indices, got {classes!r}")
    ranges: list[list[int]] = []
    for label in sorted({int(label) for label in listed if label >= 0}):
        if ranges and ranges[-1][1] == label:
            ranges[-1][1] += 1
        else:
            ranges.append([label, label + 1])
    return ranges


def _rules(
    like: Tensor,
    anchors: int,
    nc: int,
    conf_thres: float,
    iou_thres: float,
    classes: Classes,
    agnostic: bool,
    multi_label: bool,
    max_det: int,
    max_nms: int,
) -> Rules:
    wanted = None
    if classes is not None:
        wanted = like.new_zeros(nc, dtype=torch.bool)
        for first, end in _class_ranges(classes):
            wanted[first:end].fill_(True)
    multi_label = bool(multi_label) and nc > 1
    max_nms = min(int(max_nms), anchors * nc if multi_label else anchors)
    slots = min(int(max_det), max_nms)
    return Rules(float(conf_thres), float(iou_thres), wanted, bool(agnostic), multi_label, slots, max_nms)


def _size_obstacle(pairs: int) -> str | None:
    return f"an image has more than {kernels.MAX_PAIRS} scores" if pairs > kernels.MAX_PAIRS else None


def _filter_end2end(rows: Tensor, conf_thres: float, classes: Classes, max_det: int) -> Detections:
    if rows.shape[2] < DETECTION_COLUMNS:
        raise ValueError(f"prediction: expected shape (batch, rows, 6 + extra) with end2end, got {tuple(rows.shape)}")
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    passes = rows[..., 4] > conf_thres
    if classes is not None:
        wanted = torch.zeros_like(passes)
        for first, end in _class_ranges(classes):
            wanted |= (rows[..., 5] >= first) & (rows[..., 5] < end)
        passes &= wanted
    passes, order = (part[:, :max_det] for part in passes.byte().sort(dim=1, descending=True, stable=True))
    kept, is_padding = rows.take_along_dim(order[..., None], 1), passes == 0
    counts = passes.sum(1, dtype=torch.int32)
    return Detections(kept.masked_fill_(is_padding[..., None], 0), counts, order.masked_fill(is_padding, -1))


def _allocate(
    boxes: list[Tensor],
    scores: list[Tensor],
    strides: list[float],
    nc: int,
    conf_thres: float,
    iou_thres: float,
    wanted: Tensor | None,
    agnostic: bool,
    multi_label: bool,
    slots: int,
    max_nms: int,
) -> list[Tensor]:
    like = scores[0]
    batch, extra = like.shape[0], 0 if strides else like.shape[1] - BOX_COLUMNS - nc
    return [
        like.new_empty((batch, slots, DETECTION_COLUMNS + extra), dtype=torch.float32),
        like.new_zeros(batch, dtype=torch.int32),
        like.new_empty((batch, slots), dtype=torch.int64),
    ]


@compilable("non_max_suppression", fake=_allocate)
def _launch(
    boxes: list[Tensor],
    scores: list[Tensor],
    strides: list[float],
    nc: int,
    conf_thres: float,
    iou_thres: float,
    wanted: Tensor | None,
    agnostic: bool,
    multi_label: bool,
    slots: int,
    max_nms: int,
) -> list[Tensor]:
    outputs = _allocate(
        boxes, scores, strides, nc, conf_thres, iou_thres, wanted, agnostic, multi_label, slots, max_nms
    )
    if outputs[0].numel():
        limits = kernels.Limits(conf_thres, iou_thres, agnostic, multi_label, max_nms)
        kernels.non_max_suppression(boxes, scores, strides, nc, wanted, limits, outputs)
    return outputs
