"""Rows for `ops.dfl_decode`. Those with scores are the head at inference; those without, the decode of a loss."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from yolo11_fast.ops.dfl_decode import dfl_decode
from yolo11_fast.reference import dfl_decode as reference
from yolo11_fast.verify.case import Case, Inputs
from yolo11_fast.verify.head_logits import Head


def _row(
    name: str,
    tag: Literal["tiny", "edge", "model"],
    head: Head,
    box_format: str = "xywh",
    *,
    scores: bool = True,
    own_bins: bool = False,
    **options: Any,
) -> Case:
    backward = tag != "model" or not scores

    def make(dtype: torch.dtype, device: torch.device) -> Inputs:
        boxes, classes = ([level.requires_grad_(backward) for level in part] for part in head.logits(dtype, device))
        bin_values = (head.reg_max * torch.rand(head.reg_max, device=device)).to(dtype) if own_bins else None
        return {"box_logits": boxes, "class_logits": classes if scores else None, "bin_values": bin_values}

    def with_settings(decode: Any) -> Any:
        def call(
            box_logits: Sequence[Tensor], class_logits: Sequence[Tensor] | None, bin_values: Tensor | None
        ) -> Tensor:
            return decode(box_logits, head.strides, class_logits, box_format=box_format, bin_values=bin_values)

        return call

    classes = head.classes * scores
    logits, decoded = head.anchors * (4 * head.reg_max + classes), head.anchors * (4 + classes) * 4
    return Case(
        "dfl_decode",
        name,
        tag,
        make,
        with_settings(dfl_decode),
        with_settings(reference.dfl_decode),
        least_bytes=lambda size: (logits * size + decoded, backward * (2 * logits * size + decoded)),
        flops=(6 * logits, backward * 9 * logits),
        **options,
    )


FP32, FP16 = (torch.float32,), (torch.float16,)
CASES = [
    _row("three-levels", "tiny", Head(2, (64, 96), classes=20)),
    _row("joined-xyxy", "edge", Head(2, (64, 64), classes=3, layout="joined"), "xyxy", dtypes=FP16),
    _row("nchw-ltrb", "edge", Head(1, (96, 32), layout="nchw"), "ltrb", scores=False, dtypes=FP32),
    _row("cropped-reg-max-20", "edge", Head(2, (32, 64), 5, 20, layout="cropped"), own_bins=True, dtypes=FP32),
    _row("reg-max-1-one-class", "edge", Head(1, (32, 32), 1, 1), "xyxy", dtypes=FP32),
    _row("strides-4-to-64", "edge", Head(1, (64, 64), 2, strides=(4, 8, 16, 32, 64)), dtypes=FP16),
    _row("one-level", "edge", Head(3, (24, 8), 2, strides=(8,)), dtypes=FP32),
    _row("b1-640", "model", Head(1, (640, 640))),
    *(
        _row(f"b{batch}-{size}{suffix}", "model", Head(batch, (size, size)), box_format, scores=not suffix)
        for batch in (16, 64)
        for size in (640, 1280)
        for suffix, box_format in (("", "xywh"), ("-gradient", "xyxy"))
    ),
    _row(
        "b3-640-joined-gradient",
        "model",
        Head(3, (640, 640), layout="joined"),
        "xyxy",
        scores=False,
        compiled=True,
        wide_loads=("_decode_forward", "_decode_backward"),
    ),
    _row("b128-320-one-class", "model", Head(128, (320, 320), classes=1)),
    _row("b3-608x352-600-classes", "model", Head(3, (608, 352), classes=600)),
    _row("b16-640-nchw", "model", Head(16, (640, 640), layout="nchw")),
]
