"""Rows for `ops.padded_non_max_suppression` and `ops.detect_from_logits`."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.dfl_decode import dfl_decode
from yolo11_fast.ops.non_max_suppression import detect_from_logits, padded_non_max_suppression
from yolo11_fast.reference.non_max_suppression import corners_of
from yolo11_fast.verify.case import Case, Inputs
from yolo11_fast.verify.head_logits import Head
from yolo11_fast.verify.predictions import crowded_predictions

Tag = Literal["tiny", "edge", "model"]
FP32, FP16 = (torch.float32,), (torch.float16,)
PREDICT = {"conf_thres": 0.25, "iou_thres": 0.7}
VALIDATE = {"conf_thres": 0.001, "iou_thres": 0.7, "multi_label": True}
ROTATED = {"rotated": True, "nc": 15}


def twin_of(op: Callable[..., Any], **arguments: Any) -> Any:
    with dispatch.twins():
        return op(**arguments)


def _stock(prediction: Tensor, **arguments: Any) -> list[Tensor]:
    from yolo11_fast.integration.inference.suppression import stock_non_max_suppression

    return stock_non_max_suppression(prediction, **arguments)


def _batched_nms(prediction: Tensor, conf_thres: float, iou_thres: float, multi_label: bool = False) -> Tensor:
    """One call for the whole batch. It leaves out the split by image and `max_det`, which only helps it."""
    from torchvision.ops import batched_nms

    scores = prediction[:, 4:]
    if multi_label:
        image, label, anchor = (scores > conf_thres).nonzero(as_tuple=True)
    else:
        best, labels = scores.max(1)
        image, anchor = (best > conf_thres).nonzero(as_tuple=True)
        label = labels[image, anchor]
    boxes = corners_of(prediction[image, :4, anchor].float())
    return batched_nms(boxes, scores[image, label, anchor].float(), image * scores.shape[1] + label, iou_thres)


def _row(
    name: str,
    tag: Tag,
    shape: tuple[int, int, int],
    candidates: int,
    arguments: dict[str, Any],
    *,
    anchors_last: bool = True,
    **options: Any,
) -> Case:
    batch, classes, anchors = shape
    extra, classes = classes - arguments.get("nc", classes), arguments.get("nc", classes)
    rotated = arguments.get("rotated", False)

    def make(dtype: torch.dtype, device: torch.device) -> Inputs:
        threshold = arguments["conf_thres"]
        prediction = crowded_predictions(
            batch, anchors, classes, candidates, threshold, extra=extra, rotated=rotated, device=device
        )
        return {"prediction": (prediction if anchors_last else prediction.mT.contiguous().mT).to(dtype)}

    peers: dict[str, Callable[..., Any]] = {}
    if tag == "model" and importlib.util.find_spec("ultralytics"):  # It brings torchvision.
        peers["stock"] = partial(_stock, **arguments)
        if arguments in (PREDICT, VALIDATE):
            peers["batched_nms"] = partial(_batched_nms, **arguments)
    return Case(
        "non_max_suppression",
        name,
        tag,
        make,
        partial(padded_non_max_suppression, **arguments),
        partial(twin_of, padded_non_max_suppression, **arguments),
        launches=(5 if rotated else 3, 0),
        least_bytes=lambda size: (batch * classes * anchors * size, 0),
        flops=(batch * classes * anchors, 0),
        peers=peers,
        discrete=True,
        **options,
    )


def _logits_row(name: str, tag: Tag, head: Head, shift: float, arguments: dict[str, Any], **options: Any) -> Case:
    def make(dtype: torch.dtype, device: torch.device) -> Inputs:
        """Whole distances and coarse logits, so that no choice hangs on the last bit of an exponential."""
        boxes, classes = ([level.detach() for level in part] for part in head.logits(dtype, device))
        for level in boxes:
            sides = level.unflatten(1, (4, head.reg_max))
            peaks = torch.zeros_like(sides).scatter_(2, sides.argmax(2, keepdim=True), 200)
            sides.copy_(peaks if head.reg_max > 1 else sides.round())
        return {
            "box_logits": boxes,
            "class_logits": [level.mul_(32).round_().div_(32).add_(shift) for level in classes],
        }

    def decode_first(box_logits: list[Tensor], class_logits: list[Tensor]) -> Any:
        return padded_non_max_suppression(dfl_decode(box_logits, head.strides, class_logits), **arguments)

    return Case(
        "detect_from_logits",
        name,
        tag,
        make,
        partial(detect_from_logits, strides=head.strides, **arguments),
        partial(twin_of, detect_from_logits, strides=head.strides, **arguments),
        launches=(3, 0),
        least_bytes=lambda size: (head.anchors * head.classes * size, 0),
        flops=(4 * head.anchors * head.classes, 0),
        peers={"decode, then NMS": decode_first},
        discrete=True,
        **options,
    )


STREAMS = ("list_candidates",)
CASES = [
    _row("best-class", "tiny", (2, 20, 150), 90, PREDICT),
    _row("overflowing-list", "tiny", (2, 20, 70), 500, VALIDATE | {"max_nms": 60}, dtypes=FP16),
    _row("rotated", "tiny", (2, 16, 150), 330, VALIDATE | ROTATED | {"max_nms": 300}, dtypes=FP16),
    _row("several-chunks", "edge", (1, 30, 100), 2200, VALIDATE | {"iou_thres": 0.3, "agnostic": True}, dtypes=FP32),
    _row("extra-columns", "edge", (2, 13, 100), 100, PREDICT | {"nc": 3, "classes": [0, 2]}, dtypes=FP16),
    _row("full-output", "edge", (2, 5, 100), 300, VALIDATE | {"max_det": 70, "classes": [1, 2, 4]}, dtypes=FP32),
    _row("one-class-channels-last", "edge", (3, 1, 21), 10, VALIDATE, anchors_last=False, dtypes=FP32),
    _row("b32-predict", "model", (32, 80, 8400), 100, PREDICT),
    _row("b32-validate", "model", (32, 80, 8400), 5000, VALIDATE, compiled=True, wide_loads=STREAMS),
    _row("b32-30000-candidates", "model", (32, 80, 8400), 30000, VALIDATE),
    _row("b1-predict", "model", (1, 80, 8400), 100, PREDICT),
    _row("b1-validate", "model", (1, 80, 8400), 5000, VALIDATE),
    _row("b32-1536-overflowing", "model", (32, 80, 48384), 200000, VALIDATE, dtypes=FP16),
    _row("b3-1280-masks", "model", (3, 80 + 32, 33600), 400, PREDICT | {"nc": 80}, dtypes=FP32),
    _row("b128-320-one-class", "model", (128, 1, 2100), 500, VALIDATE, dtypes=FP32),
    _row("b3-608x352-600-classes", "model", (3, 600, 4389), 10000, VALIDATE, dtypes=FP32),
    _row("b32-rotated-predict", "model", (32, 16, 21504), 500, PREDICT | ROTATED, dtypes=FP32),
    _row("b32-rotated-validate", "model", (32, 16, 21504), 5000, VALIDATE | ROTATED, dtypes=FP16, compiled=True),
    _row("b1-rotated-predict", "model", (1, 16, 21504), 500, PREDICT | ROTATED, dtypes=FP32),
    _row(
        "b2-rotated-overflowing", "model", (2, 16, 21504), 100000, VALIDATE | ROTATED | {"max_nms": 10000}, dtypes=FP16
    ),
    _logits_row("three-levels", "tiny", Head(1, (64, 96), classes=20), -2, PREDICT, dtypes=FP16),
    _logits_row("overflowing-list", "edge", Head(1, (32, 64), 5, 20), 0, VALIDATE | {"max_nms": 40}, dtypes=FP32),
    _logits_row("nchw-reg-max-1", "edge", Head(2, (32, 32), 3, 1, layout="nchw"), 2, PREDICT, dtypes=(torch.bfloat16,)),
    _logits_row("b1-predict", "model", Head(1, (640, 640)), -5.5, PREDICT, compiled=True, wide_loads=STREAMS),
    _logits_row("b32-predict", "model", Head(32, (640, 640)), -5.5, PREDICT),
    _logits_row("b32-validate", "model", Head(32, (640, 640)), -9, VALIDATE),
    _logits_row("b3-608x352-nchw", "model", Head(3, (608, 352), layout="nchw"), -9, VALIDATE),
]
