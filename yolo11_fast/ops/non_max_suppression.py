"""Score threshold and non-maximum suppression, for a whole batch."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.checks import as_number, check_float
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.ops.levels import check_levels
from yolo11_fast.reference import non_max_suppression as reference
from yolo11_fast.reference.non_max_suppression import BOX_COLUMNS, DETECTION_COLUMNS, Detections, Rules
from yolo11_fast.reference.probiou import covariance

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
    the anchors that the rows came from. `max_time_img` and `max_wh` have no effect.
    """
    rows, indices = padded_non_max_suppression(
        prediction, conf_thres, iou_thres, classes, agnostic, multi_label, max_det, nc,
        max_nms=max_nms, end2end=end2end, rotated=rotated,
    ).by_image()  # fmt: skip
    return (rows, indices) if return_idxs else rows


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
    rotated: bool = False,
    suppress_equal: bool = False,
    stock_rounding: bool = False,
) -> Detections:
    """NMS with outputs of fixed shape and no host sync, so that a CUDA graph can hold it.

    `prediction` is (batch, 4 + nc + extra, anchors) with xywh boxes, or a tuple that starts with it; `nc` 0 means no
    extra columns. Each anchor's best class is a candidate, or with `multi_label` each of its classes, if the score is
    above `conf_thres` and the class among `classes`. The best `max_nms` candidates are taken in order of score, then
    anchor, then class. One is kept unless a kept box of its class (of any, if `agnostic`) has an IoU above `iou_thres`
    with it, until there are `max_det`. `end2end` rows, (batch, rows, 6 + extra), are only filtered.

    `rotated` boxes have their angle in the last channel, and stay xywh. One is kept unless any better candidate of its
    class has a ProbIoU above `iou_thres` with it. With `suppress_equal`, an IoU equal to `iou_thres` suppresses too.
    `stock_rounding` rounds as Ultralytics does, which rotated boxes always do: the score threshold and the corners to
    the prediction's dtype, and coordinates by adding 7680 for each class before boxes are compared.
    """
    tensor: Any = prediction[0] if isinstance(prediction, list | tuple) and prediction else prediction
    check_float("prediction", tensor, "batch, rows, 6 + extra" if end2end else "batch, 4 + nc + extra, anchors")
    conf_thres, iou_thres = _threshold("conf_thres", conf_thres), _threshold("iou_thres", iou_thres)
    max_det, max_nms, nc = _count("max_det", max_det), _count("max_nms", max_nms), _count("nc", nc)
    if end2end:
        return _filter_end2end(tensor.detach(), conf_thres, classes, max_det, stock_rounding or rotated)
    _, channels, anchors = tensor.shape
    if channels < BOX_COLUMNS + max(nc, 1):
        raise ValueError(
            f"prediction: expected shape (batch, 4 + nc + extra, anchors) with nc={nc or 'at least 1'}, "
            f"got {tuple(tensor.shape)}"
        )
    nc = nc or channels - BOX_COLUMNS
    if rotated and channels == BOX_COLUMNS + nc:
        raise ValueError(f"nc: expected fewer than {nc} classes, since a rotated box has its angle in the last channel")
    rules = _rules(
        tensor, anchors, nc, conf_thres, iou_thres, classes, agnostic, multi_label, max_det, max_nms,
        bool(rotated), bool(suppress_equal), bool(stock_rounding or rotated),
    )  # fmt: skip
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
    conf_thres, iou_thres = _threshold("conf_thres", conf_thres), _threshold("iou_thres", iou_thres)
    max_det, max_nms = _count("max_det", max_det), _count("max_nms", max_nms)
    boxes, scores = box_logits[0], class_logits[0]
    anchors, nc = sum([level.shape[2] * level.shape[3] for level in box_logits]), scores.shape[1]
    rules = _rules(scores, anchors, nc, conf_thres, iou_thres, classes, agnostic, multi_label, max_det, max_nms)
    box_levels, class_levels = [level.detach() for level in box_logits], [level.detach() for level in class_logits]
    if not dispatch.takes_kernel(
        "detect_from_logits", scores, lambda: dispatch.obstacle(boxes) or _size_obstacle(anchors * nc)
    ):
        return reference.detect_from_logits(box_levels, class_levels, strides, rules)
    return Detections(*_launch(box_levels, class_levels, [float(stride) for stride in strides], nc, *rules))


def _threshold(name: str, value: Any) -> float:
    number = as_number(value)
    if not isinstance(number, Real) or not 0 <= float(number) <= 1:
        raise ValueError(f"{name}: expected a number from 0 to 1, got {value!r}")
    return float(number)


def _count(name: str, value: Any) -> int:
    number = as_number(value)
    if not isinstance(number, Integral) or number < 0:
        raise ValueError(f"{name}: expected an integer of at least 0, got {value!r}")
    return int(number)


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
    *switches: bool,
) -> Rules:
    wanted = None
    if classes is not None:
        wanted = like.new_zeros(nc, dtype=torch.bool)
        for first, end in _class_ranges(classes):
            wanted[first:end].fill_(True)
    multi_label = bool(multi_label) and nc > 1
    max_nms = min(max_nms, anchors * nc if multi_label else anchors)
    slots = min(max_det, max_nms)
    return Rules(conf_thres, iou_thres, wanted, bool(agnostic), multi_label, slots, max_nms, *switches)


def _size_obstacle(pairs: int) -> str | None:
    return f"an image has more than {kernels.MAX_PAIRS} scores" if pairs > kernels.MAX_PAIRS else None


def _filter_end2end(
    rows: Tensor, conf_thres: float, classes: Classes, max_det: int, stock_rounding: bool
) -> Detections:
    if rows.shape[2] < DETECTION_COLUMNS:
        raise ValueError(f"prediction: expected shape (batch, rows, 6 + extra) with end2end, got {tuple(rows.shape)}")
    given, rows = rows, rows.to(torch.promote_types(rows.dtype, torch.float32))
    passes = (given if stock_rounding else rows)[..., 4] > conf_thres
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
    boxes: list[Tensor], scores: list[Tensor], strides: list[float], nc: int, *arguments: Any
) -> list[Tensor]:
    slots = Rules(*arguments).slots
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
    rotated: bool,
    suppress_equal: bool,
    stock_rounding: bool,
) -> list[Tensor]:
    rules = Rules(
        conf_thres, iou_thres, wanted, agnostic, multi_label, slots, max_nms, rotated, suppress_equal, stock_rounding
    )
    outputs = _allocate(boxes, scores, strides, nc, *rules)
    if outputs[0].numel():
        covariances = None
        if rotated:  # PyTorch's own sine, cosine and division leave no doubt about their rounding.
            covariances = torch.stack(covariance(*(boxes[0][:, channel, 0].float() for channel in (2, 3, -1))), 1)
            covariances = covariances.contiguous()
        limits = kernels.Limits(
            conf_thres, iou_thres, agnostic, multi_label, max_nms, suppress_equal, stock_rounding, rules.class_offset
        )
        kernels.non_max_suppression(boxes, scores, strides, nc, wanted, covariances, limits, outputs)
    return outputs
