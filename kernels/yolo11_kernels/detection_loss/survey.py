"""The loss's first launch, which reads every logit once and makes the labels ready for the assigner.

BCE(x, t) = softplus(x) − x·t, and t is zero for all but a few logits. So the softplus is summed here, before anything
is assigned. A program owns a tile of cells, and the first few also take a block of labels each.
"""

import triton
import triton.language as tl

from yolo11_kernels.assignment.candidates import clear_anchors, enter_labels, errors_of
from yolo11_kernels.assignment.rotated import with_axis
from yolo11_kernels.assignment.work import BAD_IMAGE, Geometry, Rules, Work, store_boxes, widened
from yolo11_kernels.cross_entropy import softplus
from yolo11_kernels.detection_loss.head import Head, Settings, load_angle, rotated_box
from yolo11_kernels.levels import (
    Maps,
    decode_distances,
    decode_side,
    load_class_blocks,
    load_sides,
    load_values,
    locate_tile,
    revealed,
    slot_of,
)
from yolo11_kernels.rounding import rounded_product


@triton.jit
def _in_pixels(given: tl.tuple, rules: Rules, settings: Settings) -> tl.tuple:
    """A label's box, the sum of its numbers, and whether it is too small to keep."""
    x, y = rounded_product(given[0], settings.width), rounded_product(given[1], settings.height)
    width, height = rounded_product(given[2], settings.width), rounded_product(given[3], settings.height)
    if len(given) == 4:
        box = x - width * 0.5, y - height * 0.5, x + width * 0.5, y + height * 0.5
        box_sum, is_dropped = box[0] + box[1] + box[2] + box[3], tl.zeros(x.shape, tl.int1)
    else:
        box_sum = x + y + width + height + given[4]
        crossed = tl.minimum(given[2] * settings.height, given[3] * settings.width)
        is_dropped = tl.where(settings.crossed_sizes > 0, crossed, tl.minimum(width, height)) < settings.min_size
        width = tl.where(settings.widens_targets > 0, widened(width, rules), width)
        height = tl.where(settings.widens_targets > 0, widened(height, rules), height)
        box = with_axis((x, y, width, height, given[4]))
    return box, box_sum, is_dropped


@triton.jit(
    do_not_specialize=["batch"], do_not_specialize_on_alignment=["label_images", "label_classes", "label_boxes"]
)
def survey(
    geometry: Geometry,
    head: Head,
    guide_logits: Maps,
    work: Work,
    rules: Rules,
    settings: Settings,
    label_images: tl.tensor,
    label_classes: tl.tensor,
    label_boxes: tl.tensor,
    label_strides: tl.tuple,
    batch: tl.tensor,
    boxes: tl.tensor,
    guide_boxes: tl.tensor,
    log_totals: tl.tensor,
    background_sums: tl.tensor,
    REG_MAX: tl.constexpr,
    BINS: tl.constexpr,
    CLASSES: tl.constexpr,
    CLASS_BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`guide_logits` are the box logits of another branch that decides the assignment, or None.

    `log_totals` gets the logarithm of the softmax's denominator, averaged over the sides.
    """
    levels = head.levels
    for first_row in range(tl.program_id(0) * TILE, revealed(work.labels), tl.num_programs(0) * TILE):
        row = (first_row + tl.arange(0, TILE)).to(tl.int64)
        exists = row < revealed(work.labels)
        image = tl.load(label_images + row * revealed(label_strides[0]), exists, other=0).to(tl.float32)
        category = tl.load(label_classes + row * revealed(label_strides[1]), exists, other=0).to(tl.float32)
        first_value, step = label_boxes + row * revealed(label_strides[2]), revealed(label_strides[3]).to(tl.int64)
        given = load_values(first_value, step, exists, 4 if geometry.length == 4 else 5)
        target, box_sum, is_dropped = _in_pixels(given, rules, settings)
        errors = tl.where((image >= 0) & (image < batch) & (image == tl.floor(image)), 0, BAD_IMAGE)
        errors = tl.where(image == -1, 0, errors | errors_of(category, CLASSES, box_sum))
        image = tl.where(is_dropped, -1.0, image)
        label = image, category, target
        enter_labels(geometry, levels, None, work, rules, row, label, errors, (image >= 0) & (box_sum > 0))

    place = locate_tile(levels, TILE)
    background = tl.zeros((TILE, CLASS_BLOCK), tl.float32)
    for first in range(0, CLASSES, CLASS_BLOCK * DEPTH):
        blocks = load_class_blocks(head.classes, place, first, CLASSES, CLASS_BLOCK, DEPTH)
        for block in tl.static_range(DEPTH):
            classes, logits = blocks[block]
            losses = softplus(logits)
            if head.class_weights is not None:
                losses *= tl.load(head.class_weights + classes, classes < CLASSES, other=0).to(tl.float32)[None, :]
            elif CLASSES % (CLASS_BLOCK * DEPTH):
                losses = tl.where((classes < CLASSES)[None, :], losses, 0.0)
            background += losses

    distances, peaks, totals = (), tl.zeros((TILE,), tl.float32), tl.full((TILE,), 1, tl.float32)
    sides = load_sides(head.boxes, place, REG_MAX, BINS)
    for side in tl.static_range(4):
        distance, _, peak, total = decode_side(sides[side], REG_MAX, BINS)
        distances += (distance,)  # type: ignore[assignment]
        peaks, totals = peaks + peak * 0.25, totals * total
    if geometry.length == 4:
        store_boxes(levels, boxes, place, distances)
    else:
        angle = load_angle(head, settings, place)[0]
        store_boxes(levels, boxes, place, rotated_box(distances, angle))
        peaks += 0 * angle  # An angle that is not finite must stop the step, as such a distance does.
    if guide_boxes is not None:
        store_boxes(levels, guide_boxes, place, decode_distances(guide_logits, place, REG_MAX, BINS))
    tl.store(log_totals + slot_of(levels, place), peaks + tl.log(totals) * 0.25, place.mask)
    tl.store(background_sums + tl.program_id(0), tl.sum(tl.where(place.mask[:, None], background, 0.0)))
    clear_anchors(levels, work, place)
