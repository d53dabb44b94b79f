"""The gradients of the box and class logits and of the angles, in one pass.

    class: (sigmoid(x) − target · (sigmoid(x) + pos_weight · (1 − sigmoid(x)))) · class weight
    box:   target score · (−∂overlap/∂distance · ∂distance/∂logit + (softmax − the two nearest bins' shares) / 4)

each times its gain, over the normaliser. A program owns a tile of cells. It reads box logits only of assigned anchors.
"""

import triton
import triton.language as tl

from yolo11_kernels.assignment.rotated import probiou, turned
from yolo11_kernels.assignment.upright import ciou
from yolo11_kernels.assignment.work import Geometry, load_boxes
from yolo11_kernels.detection_loss.head import (
    Head,
    Kept,
    Settings,
    angle_error,
    load_angle,
    nearest_bins,
    share_of_image,
    target_of,
)
from yolo11_kernels.exponentials import fast_sigmoid
from yolo11_kernels.levels import (
    Maps,
    decode_side,
    distance_gradient,
    load_class_blocks,
    load_sides,
    locate_tile,
    narrowed,
    slot_of,
    store_channels,
)


@triton.jit
def _probiou_by_predictions(box: tl.tuple, target: tl.tuple, settings: Settings) -> tl.tuple:
    """The derivatives by the four distances, and by the angle, which also swings the centre around the anchor."""
    by_x, by_y, by_width, by_height, by_angle = probiou(box, target, settings.variance_floor, GRADIENT=True)
    by_u, by_v = turned(0.5 * by_x, 0.5 * by_y, box[4], -box[5])
    by_distances = by_width - by_u, by_height - by_v, by_width + by_u, by_height + by_v
    return by_distances, by_angle + by_y * box[0] - by_x * box[1]


@triton.jit(do_not_specialize=["term_stride", "task_terms"], do_not_specialize_on_alignment=["term_gradients"])
def write_gradients(
    geometry: Geometry,
    head: Head,
    kept: Kept,
    settings: Settings,
    box_gradients: Maps,
    class_gradients: Maps,
    angle_gradients: Maps,
    term_gradients: tl.tensor,
    term_stride: tl.tensor,
    task_terms: tl.tensor,
    gains: tl.tuple,
    REG_MAX: tl.constexpr,
    BINS: tl.constexpr,
    CLASSES: tl.constexpr,
    CLASS_BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`gains` leaves out the `task_terms` that follow the box term in `term_gradients`."""
    place = locate_tile(head.levels, TILE)
    normaliser, later_terms = tl.load(kept.normalisers), term_gradients + task_terms * term_stride
    box_scale = tl.load(term_gradients) * gains[0] / normaliser
    class_scale = tl.load(later_terms + term_stride) * gains[1] / normaliser
    dfl_scale = tl.load(later_terms + 2 * term_stride) * gains[2] / normaliser * 0.25
    weight = tl.load(kept.weights + slot_of(head.levels, place), place.mask, other=0)
    nothing = 0 * (box_scale + dfl_scale)  # Or NaN, if the scale is.

    bins, has_positives = tl.arange(0, BINS), tl.max(weight, 0) > 0
    category, by_angle = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.float32)
    if has_positives:
        positive = narrowed(place, weight > 0)
        row = tl.load(kept.assigned + slot_of(head.levels, place), positive.mask, other=0)
        target, distances, category = target_of(geometry, kept, settings, positive, row)
        box = load_boxes(head.levels, kept.boxes, positive, geometry.length)
        if geometry.length == 4:
            by_distances = ciou(box, target, GRADIENT=True)
        else:
            by_distances, by_turn = _probiou_by_predictions(box, target, settings)
            angle_scale = tl.load(later_terms + 3 * term_stride) * gains[3] / normaliser
            by_turn = angle_scale * angle_error(box, target, settings)[1] - box_scale * by_turn
            by_angle = tl.where(positive.mask, weight * by_turn * load_angle(head, settings, positive)[1], 0.0)
        sides = load_sides(head.boxes, positive, REG_MAX, BINS)
        for side in tl.static_range(4):
            distance, shares, _, _ = decode_side(sides[side], REG_MAX, BINS)
            by_distance = -box_scale * weight * tl.where(positive.mask, by_distances[side], 0.0)
            if REG_MAX == 1:
                sign = tl.where(distance > distances[side], 1.0, tl.where(distance < distances[side], -1.0, 0.0))
                by_spread = (sign * share_of_image(settings, place, side))[:, None]
            else:
                below, upper_share = nearest_bins(distances[side], REG_MAX)
                gap = (bins[None, :] - below[:, None]).to(tl.float32) - upper_share[:, None]
                by_spread = shares - tl.maximum(1 - tl.abs(gap), 0.0)
            gradient = by_distance[:, None] * distance_gradient(distance, shares, REG_MAX, BINS)
            gradient += (dfl_scale * weight)[:, None] * by_spread
            store_channels(box_gradients, place, side * REG_MAX + bins, bins < REG_MAX, gradient)
    else:
        for side in tl.static_range(4):
            zeros = tl.zeros((TILE, BINS), tl.float32) + nothing
            store_channels(box_gradients, place, side * REG_MAX + bins, bins < REG_MAX, zeros)
    if geometry.length == 6:
        only = tl.arange(0, 1)
        store_channels(angle_gradients, place, only, only == 0, (by_angle + nothing)[:, None])

    for first in range(0, CLASSES, CLASS_BLOCK * DEPTH):
        blocks = load_class_blocks(head.classes, place, first, CLASSES, CLASS_BLOCK, DEPTH)
        for block in tl.static_range(DEPTH):
            classes, logits = blocks[block]
            scores = fast_sigmoid(logits)
            targets = tl.where(classes[None, :] == category[:, None], weight[:, None], 0.0)
            if head.pos_weight is not None:
                pos_weight = tl.load(head.pos_weight + classes, classes < CLASSES, other=0).to(tl.float32)
                targets *= scores + pos_weight[None, :] * (1 - scores)
            errors = (scores - targets) * class_scale
            if head.class_weights is not None:
                errors *= tl.load(head.class_weights + classes, classes < CLASSES, other=0).to(tl.float32)[None, :]
            store_channels(class_gradients, place, classes, classes < CLASSES, errors)
