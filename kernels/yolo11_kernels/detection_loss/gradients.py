"""The gradients of all logits, in one pass.

    class: (sigmoid(x) − target) · class weight
    box:   target score · (−∂CIoU/∂distance · ∂distance/∂logit + (softmax − the two nearest bins' shares) / 4)

each times its gain, over the normaliser. A program owns 64 cells. It reads box logits only of assigned anchors.
"""

import triton
import triton.language as tl

from yolo11_kernels.detection_loss.overlap import ciou, distances_to
from yolo11_kernels.detection_loss.terms import nearest_bins, share_of_image
from yolo11_kernels.detection_loss.work import Kept, load_distances, load_target, narrowed, slot_of
from yolo11_kernels.levels import (
    Levels,
    Maps,
    decode_side,
    distance_gradient,
    load_channels,
    locate_tile,
    scaled,
    store_channels,
)


@triton.jit(do_not_specialize=["term_stride"], do_not_specialize_on_alignment=["term_gradients"])
def write_gradients(
    levels: Levels,
    box_logits: Maps,
    class_logits: Maps,
    class_weights: tl.tensor,
    kept: Kept,
    box_gradients: Maps,
    class_gradients: Maps,
    term_gradients: tl.tensor,
    term_stride: tl.tensor,
    box_gain: tl.tensor,
    class_gain: tl.tensor,
    dfl_gain: tl.tensor,
    REG_MAX: tl.constexpr,
    BINS: tl.constexpr,
    CLASSES: tl.constexpr,
    CLASS_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    place = locate_tile(levels, TILE)
    normaliser = tl.load(kept.normaliser)
    box_scale = tl.load(term_gradients) * box_gain / normaliser
    class_scale = tl.load(term_gradients + term_stride) * class_gain / normaliser
    dfl_scale = tl.load(term_gradients + 2 * term_stride) * dfl_gain / normaliser * 0.25
    weight = tl.load(kept.weights + slot_of(levels, place), place.mask, other=0)
    row = tl.load(kept.assigned + slot_of(levels, place), place.mask, other=-1)
    positive = narrowed(place, weight > 0)
    corners, category = load_target(kept, row, positive.mask)

    bins = tl.arange(0, BINS)
    if tl.max(weight, 0) > 0:
        distances = load_distances(levels, kept, positive)
        targets = scaled(distances_to(place, corners), 1 / place.stride)
        by_distances = ciou(distances, targets, GRADIENT=True)
        for side in tl.static_range(4):
            distance, shares, _, _ = decode_side(box_logits, positive, side, REG_MAX, BINS)
            by_distance = -box_scale * weight * tl.where(positive.mask, by_distances[side], 0.0)
            if REG_MAX == 1:
                sign = tl.where(distance > targets[side], 1.0, tl.where(distance < targets[side], -1.0, 0.0))
                by_spread = (sign * share_of_image(levels, place, side))[:, None]
            else:
                below, upper_share = nearest_bins(targets[side], REG_MAX)
                gap = (bins[None, :] - below[:, None]).to(tl.float32) - upper_share[:, None]
                by_spread = shares - tl.maximum(1 - tl.abs(gap), 0.0)
            gradient = by_distance[:, None] * distance_gradient(distance, shares, REG_MAX, BINS)
            gradient += (dfl_scale * weight)[:, None] * by_spread
            store_channels(box_gradients, place, side * REG_MAX + bins, bins < REG_MAX, gradient)
    else:
        nothing = tl.zeros((TILE, BINS), tl.float32) + 0 * (box_scale + dfl_scale)  # Or NaN, if the scale is.
        for side in tl.static_range(4):
            store_channels(box_gradients, place, side * REG_MAX + bins, bins < REG_MAX, nothing)

    for first in range(0, CLASSES, CLASS_BLOCK):
        classes = first + tl.arange(0, CLASS_BLOCK)
        scores = tl.sigmoid(load_channels(class_logits, place, classes, classes < CLASSES))
        errors = (scores - tl.where(classes[None, :] == category[:, None], weight[:, None], 0.0)) * class_scale
        if class_weights is not None:
            errors *= tl.load(class_weights + classes, classes < CLASSES, other=0).to(tl.float32)[None, :]
        store_channels(class_gradients, place, classes, classes < CLASSES, errors)
