"""Which detections are true positives, for a whole batch and all IoU thresholds at once."""

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.checks import check_device, check_float, check_shape
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.reference import match_detections as twin

if dispatch.HAS_TRITON:
    from yolo11_kernels import match_detections as kernels


def _allocate(detections: Tensor, labels: Tensor, iou_thresholds: Tensor, images: int) -> Tensor:
    return detections.new_empty(detections.shape[0], iou_thresholds.shape[0], dtype=torch.bool)


@compilable("match_detections", fake=_allocate)
def _launch(detections: Tensor, labels: Tensor, iou_thresholds: Tensor, images: int) -> Tensor:
    return kernels.match_detections(detections, labels, iou_thresholds, images)


def match_detections(detections: Tensor, labels: Tensor, iou_thresholds: Tensor, images: int) -> Tensor:
    """Return (detections, thresholds) flags, true where a detection is matched to a label.

    `detections` and `labels` are rows of image, class, x1, y1, x2, y2. Rows whose image is not in `range(images)` are
    padding. At each threshold, each detection in the order given takes the free label of its image and class that it
    overlaps most, the earliest on a tie, if that IoU is above zero and reaches the threshold.
    """
    for name, table in (("detections", detections), ("labels", labels)):
        check_float(name, table, "rows, 6")
        check_shape(name, table, (table.shape[0], 6))
    check_float("iou_thresholds", iou_thresholds, "thresholds")
    check_device("labels", labels, detections.device)
    check_device("iou_thresholds", iou_thresholds, detections.device)
    if images < 0:
        raise ValueError(f"images: expected a count of at least 0, got {images}")

    def too_large() -> str | None:
        if iou_thresholds.shape[0] > kernels.MAX_THRESHOLDS:
            return f"there are more than {kernels.MAX_THRESHOLDS} thresholds"
        rows = max(detections.shape[0], labels.shape[0])
        return f"there are more than {kernels.MAX_ROWS} rows" if rows > kernels.MAX_ROWS else None

    if not dispatch.takes_kernel("match_detections", detections, too_large):
        return twin.match_detections(detections, labels, iou_thresholds, images)
    tables = [table.detach().float().contiguous() for table in (detections, labels, iou_thresholds)]
    return _launch(tables[0], tables[1], tables[2], images)
