"""Greedy matching of detections to labels, at several thresholds at once.

    At each threshold, each detection in turn takes the free label of its image and class that is most similar to it,
    if that similarity reaches the threshold. Without falling back, it tries only its most similar label, free or not.

detections (D, columns) and labels (L, columns) are fp32 rows of image, class and geometry. correct is (D, thresholds).

`find_label_spans` notes where each image's labels lie. `find_best_labels` compares each detection with those, once for
all thresholds. `settle_claims` then needs no order among detections, as `claims` explains. Nothing of size detections ×
labels is stored, and the work is bound by arithmetic or latency, not by bytes.
"""

from typing import Any, NamedTuple

import torch

from yolo11_kernels.choices import choose
from yolo11_kernels.launch import cdiv, next_power_of_2, on_device_of
from yolo11_kernels.match_detections import similarities
from yolo11_kernels.match_detections.claims import SCAN, find_best_labels, find_label_spans, settle_claims

MAX_THRESHOLDS = 32
MAX_ROWS = 2**31 // MAX_THRESHOLDS  # Offsets are 32-bit.


class Pairs(NamedTuple):
    """A program of four warps owns so many detections, and meets so many labels at a time.

    There is at least one pair for each thread: Triton 3.4 gives an atomic's result to only one of the threads that
    share an element.
    """

    detections: int
    labels: int


# A pair of masks takes hundreds of steps, so a block of them should hold few labels that do not exist.
SIMILARITIES: dict[str, tuple[Any, tuple[Pairs, ...]]] = {
    "boxes": (similarities.of_boxes, (Pairs(16, 32), Pairs(16, 64), Pairs(32, 32), Pairs(16, 8))),
    "gaussians": (similarities.of_gaussians, (Pairs(16, 16), Pairs(16, 32), Pairs(16, 8))),
    "keypoints": (similarities.of_keypoints, (Pairs(16, 16), Pairs(16, 32), Pairs(16, 8))),
    "masks": (similarities.of_masks, (Pairs(16, 8), Pairs(8, 16))),
}


def match_detections(
    detections: torch.Tensor,
    labels: torch.Tensor,
    thresholds: torch.Tensor,
    images: int,
    kind: str,
    extras: list[torch.Tensor],
    fall_back: bool,
) -> torch.Tensor:
    """`kind` names the similarity, and `extras` are what it reads beside the tables. All tensors are contiguous."""
    (detection_count, columns), label_count, threshold_count = detections.shape, len(labels), len(thresholds)
    if not (detection_count and label_count and threshold_count and images):
        return detections.new_zeros(detection_count, threshold_count, dtype=torch.bool)
    correct = detections.new_empty(detection_count, threshold_count, dtype=torch.bool)
    best, runner_up = detections.new_empty(detection_count, dtype=torch.int64), detections.new_empty(detection_count)
    span_words = 4 * cdiv(images, 2)  # Two for each image, and then up to an aligned address.
    zeros = detections.new_zeros(span_words + label_count * threshold_count, dtype=torch.int32)
    spans, claims = zeros[:span_words], zeros[span_words:]

    similarity, candidates = SIMILARITIES[kind]
    key = (next_power_of_2(cdiv(label_count, images)),)
    pairs = choose(f"match_detections.{kind}", detections.device.index, key, candidates)
    tiles, sizes = cdiv(detection_count, pairs.detections), extras[0].shape[1:] if extras else ()
    arguments = (
        detections, labels, (*extras, *sizes) or None, thresholds, spans, best, runner_up, correct,
        detection_count, label_count, threshold_count, images,
    )  # fmt: skip
    config = {
        "similarity": similarity,
        "COLUMNS": columns,
        "FALL_BACK": fall_back,
        "DETECTIONS": pairs.detections,
        "LABELS": pairs.labels,
        "num_warps": 4,
        "num_stages": 1,
        "enable_fp_fusion": False,
    }
    with on_device_of(detections):
        find_label_spans[(cdiv(label_count, SCAN.value),)](labels, spans, label_count, images, COLUMNS=columns)
        find_best_labels[(tiles,)](*arguments, **config)
        settle_claims[(tiles * threshold_count,)](claims, *arguments, **config)
    return correct
