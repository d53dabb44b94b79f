"""Rows for `ops.match_detections`."""

from typing import Any, Literal

import torch

from yolo11_fast.ops.match_detections import match_detections
from yolo11_fast.reference import match_detections as reference
from yolo11_fast.verify.case import Case, Inputs
from yolo11_fast.verify.predictions import labels_and_detections


def _row(
    name: str,
    tag: Literal["tiny", "edge", "model"],
    images: int,
    labels: int,
    detections: int,
    thresholds: int = 10,
    **options: Any,
) -> Case:
    def make(dtype: torch.dtype, device: torch.device) -> Inputs:
        truth, found = labels_and_detections(images, labels, detections, device)
        return {
            "detections": found.to(dtype),
            "labels": truth.to(dtype),
            "iou_thresholds": torch.linspace(0.5, 0.95, thresholds, device=device),
            "images": images,
        }

    return Case(
        "match_detections",
        name,
        tag,
        make,
        match_detections,
        reference.match_detections,
        dtypes=(torch.float32,),
        launches=(1, 0),
        least_bytes=lambda size: (images * (6 * size * (labels + detections) + thresholds * detections), 0),
        flops=(14 * images * labels * detections, 0),
        discrete=True,
        **options,
    )


CASES = [
    _row("duplicates", "tiny", 2, 4, 10),
    _row("several-tiles", "edge", 1, 40, 70),
    _row("one-of-each", "edge", 1, 1, 1, thresholds=1),
    _row("b32", "model", 32, 7, 300, compiled=True),
    _row("b1", "model", 1, 7, 300),
    _row("b3-2000-labels", "model", 3, 2000, 2000),
]
