"""Rows for `ops.detection_loss`."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor

from yolo11_fast.ops.detection_loss import detection_loss
from yolo11_fast.reference import detection_loss as reference
from yolo11_fast.reference.detection_loss import YOLO11
from yolo11_fast.reference.detection_loss.arguments import Labels, LossSettings
from yolo11_fast.reference.dfl_decode import anchor_grid, dfl_decode
from yolo11_fast.verify.case import Case, Inputs, widened
from yolo11_fast.verify.head_logits import Head


def _without_close_calls(case: Case, head: Head, inputs: Inputs) -> Inputs:
    """Turn into padding the labels whose result hangs on a rounding. Among thousands, a few always do.

    They have two anchors nearly tied, or a predicted side right next to their own, where CIoU has a kink.
    """
    images, exact_inputs = inputs["images"].clone(), widened(inputs)
    predicted = dfl_decode(exact_inputs["box_logits"], head.strides, box_format="xyxy")
    corners = reference.label_corners(exact_inputs["boxes"], *head.size[::-1])
    scales = anchor_grid(head.shapes, head.strides, predicted)[1]
    for _ in range(8):
        exact = case.twin(**exact_inputs | {"images": images}).assigned
        others = torch.stack([run(**inputs | {"images": images}).assigned for run in (case.fused, case.twin)])
        disputed = (others != exact).any(0)
        if (count := int(disputed.sum())) > 4 + (exact >= 0).sum() / 1000:
            raise AssertionError(f"{case.id}: {count} anchors are assigned differently, too many for close calls")
        kinked = (exact >= 0) & ((corners[exact].transpose(1, 2) - predicted).abs() < 1e-4 * scales).any(1)
        rows = torch.cat((exact[disputed | kinked], others[:, disputed].flatten()))
        if not len(rows):
            break
        images[rows[rows >= 0]] = -1
    return {"images": images}


def _stock(*arguments: Any) -> Tensor:
    from yolo11_fast.integration.criterion.baseline import stock_loss

    return stock_loss(*arguments)[0]


def _row(
    name: str,
    tag: Literal["tiny", "edge", "model"],
    head: Head,
    counts: int | Sequence[int],
    settings: LossSettings = YOLO11,
    *,
    weighted: bool = False,
    **options: Any,
) -> Case:
    def make(dtype: torch.dtype, device: torch.device) -> Inputs:
        box_logits, class_logits = head.logits(dtype, device)
        labels = head.labels([counts] * head.batch if isinstance(counts, int) else counts, device)
        weights = 0.5 + torch.rand(head.classes, device=device) if weighted else None
        return {"box_logits": box_logits, "class_logits": class_logits, "weights": weights, **labels._asdict()}

    def with_settings(loss: Any) -> Any:
        def call(box_logits: list[Tensor], class_logits: list[Tensor], weights: Tensor | None, **labels: Tensor) -> Any:
            return loss(box_logits, class_logits, head.strides, Labels(**labels), settings, weights)

        return call

    logits = head.anchors * (4 * head.reg_max + head.classes)
    case: Case = Case(
        "detection_loss",
        name,
        tag,
        make,
        with_settings(detection_loss),
        with_settings(reference.detection_loss),
        launches=(5 + bool(settings.second_top_k), 1),
        least_bytes=lambda size: (logits * size, (logits + head.anchors * head.classes) * size),
        flops=(12 * logits, 6 * logits),
        peers={"stock": with_settings(_stock)} if tag == "model" and find_spec("ultralytics") else {},
        discrete=tag != "edge",
        settle=None if tag == "edge" else lambda inputs: _without_close_calls(case, head, inputs),
        **options,
    )
    return case


FP32, FP16 = (torch.float32,), (torch.float16,)
ONE_TO_ONE = LossSettings(top_k=7, second_top_k=1)
CASES = [
    _row("three-levels", "tiny", Head(2, (64, 96), classes=20), (4, 2)),
    _row("crowded-and-empty", "edge", Head(3, (64, 64), 3, layout="joined"), (1, 0, 24), dtypes=FP32),
    _row("no-labels", "edge", Head(1, (32, 32), 2, layout="nchw"), 0, dtypes=FP16),
    _row("one-to-one-l1", "edge", Head(1, (64, 96), 3, reg_max=1), 8, ONE_TO_ONE, dtypes=FP32),
    _row("second-top-3", "edge", Head(1, (64, 64), 1), 6, LossSettings(20, 3, 1.0, 2.0), dtypes=FP32),
    _row("weighted-cropped", "edge", Head(1, (64, 32), 5, 20, layout="cropped"), 4, weighted=True, dtypes=FP32),
    _row("strides-4-to-64", "edge", Head(1, (128, 128), 2, strides=(4, 8, 16, 32, 64)), 5, dtypes=FP16),
    _row("one-level-unwidened", "edge", Head(1, (16, 32), 2, strides=(8,)), 3, LossSettings(min_side=0), dtypes=FP32),
    *(
        _row(f"b{batch}-{size}-{count}-boxes", "model", Head(batch, (size, size)), count, dtypes=FP16)
        for count in (14, 100, 2000)
        for batch in (16, 64)
        for size in (640, 1280)
    ),
    _row("b16-640-500-boxes", "model", Head(16, (640, 640)), 500, dtypes=FP16),
    _row("b1-1280-20000-boxes", "model", Head(1, (1280, 1280)), 20000, dtypes=FP16),
    _row("b4-640-uneven", "model", Head(4, (640, 640)), (1, 0, 2000, 3)),
    _row("b16-640-joined", "model", Head(16, (640, 640), layout="joined"), 14),
    _row("b16-640-nchw", "model", Head(16, (640, 640), layout="nchw"), 14),
    _row("b128-320-one-class", "model", Head(128, (320, 320), classes=1), 14),
    _row("b3-608x352-600-classes", "model", Head(3, (608, 352), classes=600), 14),
    _row(
        "b1-640-one-to-one",
        "model",
        Head(1, (640, 640)),
        1,
        ONE_TO_ONE,
        compiled=True,
        wide_loads=("survey", "write_gradients"),
    ),
]
