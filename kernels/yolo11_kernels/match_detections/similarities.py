"""How alike detections and labels are, rounded as PyTorch rounds it.

Each function takes its extra tensors and their sizes, the `Rows` of some detections and of some labels, and which pairs
count. It returns a (detections, labels) block that may hold anything where a pair does not count.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from yolo11_kernels.overlap import along, iou_where
from yolo11_kernels.probiou import probiou
from yolo11_kernels.rounding import rounded_exp, rounded_product

EPSILON = tl.constexpr(1e-7)
BODY_SHARE = tl.constexpr(0.53)  # Of its box's area, which stands in for the area of a body.
WORDS = tl.constexpr(32)


class Rows(NamedTuple):
    """Vectors with one entry for each row of a table. Where there is no row, `row` is 0 and `image` is −1."""

    row: tl.tensor
    image: tl.tensor
    category: tl.tensor
    geometry: tl.tuple


@triton.jit
def of_boxes(extras: tl.tuple, detections: Rows, labels: Rows, counts: tl.tensor) -> tl.tensor:
    return iou_where(counts, along(detections.geometry, 0), along(labels.geometry, 1), EPSILON)


@triton.jit
def of_gaussians(extras: tl.tuple, detections: Rows, labels: Rows, counts: tl.tensor) -> tl.tensor:
    return probiou(along(detections.geometry, 0), along(labels.geometry, 1))


@triton.jit
def of_keypoints(extras: tl.tuple, detections: Rows, labels: Rows, counts: tl.tensor) -> tl.tensor:
    """The mean over a label's visible keypoints of exp(−distance² / (2 · (2σ)² · area))."""
    points, label_points, sigmas, keypoints, values = extras
    x1, y1, x2, y2 = labels.geometry
    area = rounded_product(rounded_product(x2 - x1, y2 - y1), BODY_SHARE) + EPSILON
    total, seen = tl.zeros(counts.shape, tl.float32), tl.zeros(area.shape, tl.float32)
    if tl.max(counts.to(tl.int32)) > 0:
        for keypoint in range(keypoints):
            point = points + (detections.row.to(tl.int64) * keypoints + keypoint) * values
            label_point = label_points + (labels.row.to(tl.int64) * keypoints + keypoint) * 3
            dx = tl.load(label_point)[None, :] - tl.load(point)[:, None]
            dy = tl.load(label_point + 1)[None, :] - tl.load(point + 1)[:, None]
            visible, width = (tl.load(label_point + 2) != 0).to(tl.float32), 2 * tl.load(sigmas + keypoint)
            spread = rounded_product(rounded_product(width, width), area) * 2
            exponent = tl.div_rn(rounded_product(dx, dx) + rounded_product(dy, dy), spread[None, :])
            total += rounded_exp(-exponent) * visible[None, :]
            seen += visible
    return tl.div_rn(total, (seen + EPSILON)[None, :])


@triton.jit
def _set_bits(words: tl.tensor) -> tl.tensor:
    """The compiler knows this idiom, and makes one instruction of it."""
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return ((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24


@triton.jit
def _load_words(bits: tl.tensor, row: tl.tensor, first: tl.tensor, words: tl.tensor) -> tl.tensor:
    word = (first + tl.arange(0, WORDS))[None, :]
    return tl.load(bits + row.to(tl.int64)[:, None] * words + word, word < words, other=0).to(tl.uint32, bitcast=True)


@triton.jit
def of_masks(extras: tl.tuple, detections: Rows, labels: Rows, counts: tl.tensor) -> tl.tensor:
    """The IoU of masks that have one bit for each pixel."""
    bits, label_bits, words = extras
    iou = tl.zeros(counts.shape, tl.float32)
    if tl.max(counts.to(tl.int32)) > 0:
        shared = tl.zeros((counts.shape[0], counts.shape[1], WORDS), tl.uint32)
        areas, label_areas = (
            tl.zeros((counts.shape[0], WORDS), tl.uint32),
            tl.zeros((counts.shape[1], WORDS), tl.uint32),
        )
        for first in range(0, words, WORDS):
            own, theirs = (
                _load_words(bits, detections.row, first, words),
                _load_words(label_bits, labels.row, first, words),
            )
            shared += _set_bits(own[:, None, :] & theirs[None, :, :])
            areas += _set_bits(own)
            label_areas += _set_bits(theirs)
        overlap = tl.sum(shared, 2).to(tl.float32)
        union = tl.sum(areas, 1).to(tl.float32)[:, None] + tl.sum(label_areas, 1).to(tl.float32)[None, :] - overlap
        iou = tl.div_rn(overlap, union + EPSILON)
    return iou
