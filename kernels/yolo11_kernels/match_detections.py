"""Greedy matching of detections to labels, at several IoU thresholds at once.

    At each threshold, each detection in turn takes the free label of its image and class that it overlaps most,
    if that IoU reaches the threshold.

detections (D, 6) and labels (L, 6) are fp32 rows of image, class, x1, y1, x2, y2. correct is (D, thresholds).

One program owns an image. It screens detections a tile at a time, and visits one by one only those that reach the
lowest threshold with some label. The work is bound by latency, not by its 24·(D + L) bytes.
"""

import torch
import triton
import triton.language as tl

from yolo11_kernels.launch import next_power_of_2, on_device_of
from yolo11_kernels.overlap import along, iou_where, load_box

COLUMNS = tl.constexpr(6)
UNION_EPSILON = tl.constexpr(1e-7)
MAX_THRESHOLDS = 32
MAX_ROWS = 2**31 // MAX_THRESHOLDS  # Offsets are 32-bit.


@triton.jit
def _span(table: tl.tensor, length: tl.tensor, image: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The range of rows that holds all of an image's. It holds no others if rows come image by image."""
    first, end = tl.full([BLOCK], 2**31 - 1, tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, length, BLOCK):
        row = start + tl.arange(0, BLOCK)
        own = tl.load(table + row * COLUMNS, mask=row < length, other=-1.0) == image
        first, end = tl.where(own, tl.minimum(first, row), first), tl.where(own, row + 1, end)
    return tl.min(first), tl.max(end)


@triton.jit
def _load_rows(table: tl.tensor, row: tl.tensor, end: tl.tensor, image: tl.tensor) -> tl.tuple:
    """Classes and boxes. Rows of other images get boxes that overlap nothing."""
    own = tl.load(table + row * COLUMNS, mask=row < end, other=-1.0) == image
    return tl.load(table + row * COLUMNS + 1, mask=own, other=0.0), load_box(table + row * COLUMNS + 2, own)


@triton.jit(do_not_specialize=["detection_count", "label_count"], do_not_specialize_on_alignment=["taken"])
def _match(
    detections: tl.tensor,
    labels: tl.tensor,
    iou_thresholds: tl.tensor,
    correct: tl.tensor,
    taken: tl.tensor,
    detection_count: tl.tensor,
    label_count: tl.tensor,
    threshold_count: tl.tensor,
    THRESHOLDS: tl.constexpr,
    DETECTIONS: tl.constexpr,
    LABELS: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    image = tl.program_id(0)
    first_detection, detection_end = _span(detections, detection_count, image, SCAN)
    first_label, label_end = _span(labels, label_count, image, SCAN)
    column = tl.arange(0, THRESHOLDS)
    is_column = column < threshold_count
    threshold = tl.load(iou_thresholds + column, mask=is_column, other=float("inf"))
    lowest = tl.min(threshold)

    for detection_start in range(first_detection, detection_end, DETECTIONS):
        tile = detection_start + tl.arange(0, DETECTIONS)
        tile_classes, tile_boxes = _load_rows(detections, tile, detection_end, image)
        reach = tl.zeros([DETECTIONS], tl.float32)
        for label_start in range(first_label, label_end, LABELS):
            classes, boxes = _load_rows(labels, label_start + tl.arange(0, LABELS), label_end, image)
            same_class = tile_classes[:, None] == classes[None, :]
            pairs = iou_where(same_class, along(tile_boxes, 0), along(boxes, 1), UNION_EPSILON)
            reach = tl.maximum(reach, tl.max(pairs, 1))
        pending = tl.where((reach > 0) & (reach >= lowest), tile, detection_end)

        detection = tl.min(pending)
        while detection < detection_end:
            own_class, own_box = _load_rows(detections, detection, detection_end, image)
            best_iou, best_label = tl.zeros([THRESHOLDS], tl.float32), tl.zeros([THRESHOLDS], tl.int32)
            for label_start in range(first_label, label_end, LABELS):
                label = label_start + tl.arange(0, LABELS)
                classes, boxes = _load_rows(labels, label, label_end, image)
                iou = iou_where(classes == own_class, own_box, boxes, UNION_EPSILON)[:, None]
                flags = taken + label[:, None] * threshold_count + column[None, :]
                free_iou = tl.where(tl.load(flags, mask=(iou > 0) & is_column[None, :], other=1) == 0, iou, 0.0)
                top = tl.max(free_iou, 0)
                top_label = tl.min(tl.where(free_iou == top[None, :], label[:, None], label_end), 0)
                best_label = tl.where(top > best_iou, top_label, best_label)
                best_iou = tl.maximum(best_iou, top)
            matched = is_column & (best_iou > 0) & (best_iou >= threshold)
            tl.debug_barrier()  # Threads that hold copies of a flag must all have read it before one sets it.
            tl.store(taken + best_label * threshold_count + column, 1, mask=matched)
            tl.store(correct + detection * threshold_count + column, 1, mask=matched)
            tl.debug_barrier()  # Other threads read these flags for the next detection.
            detection = tl.min(tl.where(pending > detection, pending, detection_end))


def match_detections(
    detections: torch.Tensor, labels: torch.Tensor, iou_thresholds: torch.Tensor, images: int
) -> torch.Tensor:
    """All three tensors are contiguous fp32."""
    detection_count, label_count, threshold_count = len(detections), len(labels), len(iou_thresholds)
    flags = torch.zeros(detection_count + label_count, threshold_count, dtype=torch.bool, device=detections.device)
    correct = flags[:detection_count]
    if detection_count and label_count and threshold_count and images:
        with on_device_of(detections):
            _match[(images,)](
                detections,
                labels,
                iou_thresholds,
                correct,
                flags[detection_count:],
                detection_count,
                label_count,
                threshold_count,
                THRESHOLDS=next_power_of_2(threshold_count),
                DETECTIONS=32,
                LABELS=32,
                SCAN=1024,
                num_warps=4,
                num_stages=1,  # Loads of the flags must not run ahead of the barrier.
                enable_fp_fusion=False,
            )
    return correct
