"""The loss's three terms.

BCE(x, t) = softplus(x) − x·t, and t is zero for all but a few logits. So `survey` sums the softplus while it streams
over all the logits, before anything is assigned; `sum_positives` adds what the assigned anchors owe; `finish` adds up
the programs' sums in a fixed order.
"""

import triton
import triton.language as tl

from yolo11_kernels.detection_loss.overlap import ciou, distances_to
from yolo11_kernels.detection_loss.work import (
    CUTOFF,
    PEAK_ALIGNMENT,
    PEAK_COLUMNS,
    PEAK_OVERLAP,
    Kept,
    Scratch,
    distance_pointers,
    image_size,
    load_distances,
    load_target,
    locate_block,
    narrowed,
    slot_of,
)
from yolo11_kernels.exponentials import fast_exp
from yolo11_kernels.levels import (
    Levels,
    Maps,
    Place,
    decode_side,
    load_channels,
    load_one_channel,
    locate_tile,
    scaled,
)
from yolo11_kernels.ranks import LAST_INDEX, from_bits, rank_of

# A row of the sums of `sum_positives`: the three terms, then the weights.
SUM_COLUMNS = tl.constexpr(4)


@triton.jit
def _softplus(logits: tl.tensor) -> tl.tensor:
    """log(1 + e) is e times a polynomial fitted on [0, 1], to 2e-7 of its value.

    A logarithm would cost more than the load, and 1 + e loses most digits of the usual e of 1e-5.
    """
    small = fast_exp(-tl.abs(logits))
    series = ((-0.008574884 * small + 0.044215256) * small - 0.107855699) * small + 0.177572108
    series = (((series * small - 0.244997014) * small + 0.332761982) * small - 0.499974516) * small + 0.999999811
    return series * small + tl.maximum(logits, 0.0)


@triton.jit
def survey(
    levels: Levels,
    box_logits: Maps,
    class_logits: Maps,
    class_weights: tl.tensor,
    kept: Kept,
    scratch: Scratch,
    background_sums: tl.tensor,
    REG_MAX: tl.constexpr,
    BINS: tl.constexpr,
    CLASSES: tl.constexpr,
    CLASS_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Read every logit once: decode the boxes, sum the class loss against zero, and clear what atomics add to."""
    place = locate_tile(levels, TILE)
    background = tl.zeros((TILE, CLASS_BLOCK), tl.float32)
    for first in range(0, CLASSES, CLASS_BLOCK):
        classes = first + tl.arange(0, CLASS_BLOCK)
        losses = _softplus(load_channels(class_logits, place, classes, classes < CLASSES))
        if class_weights is not None:
            losses *= tl.load(class_weights + classes, classes < CLASSES, other=0).to(tl.float32)[None, :]
        elif CLASSES % CLASS_BLOCK:
            losses = tl.where((classes < CLASSES)[None, :], losses, 0.0)
        background += losses
    tl.store(background_sums + tl.program_id(0), tl.sum(tl.where(place.mask[:, None], background, 0.0)))

    peaks, totals = tl.zeros((TILE,), tl.float32), tl.full((TILE,), 1, tl.float32)
    for side in tl.static_range(4):
        distance, _, peak, total = decode_side(box_logits, place, side, REG_MAX, BINS)
        tl.store(distance_pointers(levels, kept, place, side), distance, place.mask)
        peaks, totals = peaks + peak * 0.25, totals * total
    slot = slot_of(levels, place)
    tl.store(scratch.log_totals + slot, peaks + tl.log(totals) * 0.25, place.mask)
    tl.store(scratch.picks + slot, 0, place.mask)
    tl.store(scratch.closest + slot, 0, place.mask)
    tl.store(scratch.first_rows + place.image + place.anchor, LAST_INDEX, place.anchor == 0)
    tl.store(scratch.label_errors, 0, tl.program_id(0) == 0)


@triton.jit
def nearest_bins(distance: tl.tensor, REG_MAX: tl.constexpr) -> tl.tuple:
    """The bin below a target distance, and the share that goes to the bin above."""
    distance = tl.minimum(tl.maximum(distance, 0.0), REG_MAX - 1.01)
    below = tl.floor(distance)
    return below.to(tl.int32), distance - below


@triton.jit
def share_of_image(levels: Levels, place: Place, side: tl.constexpr) -> tl.tensor:
    """A cell's length as a share of the image's: the unit of the L1 term."""
    return place.stride / image_size(levels)[side % 2]


@triton.jit
def sum_positives(
    levels: Levels,
    box_logits: Maps,
    class_logits: Maps,
    class_weights: tl.tensor,
    kept: Kept,
    scratch: Scratch,
    sums: tl.tensor,
    REG_MAX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Turn alignments into target scores, and sum the terms of the anchors that have one."""
    place = locate_block(levels, BLOCK)
    slot = slot_of(levels, place)
    row = tl.load(kept.assigned + slot, place.mask, other=-1)
    alignment = tl.load(kept.weights + slot, place.mask, other=0)
    log_totals = tl.load(scratch.log_totals + slot, place.mask, other=0)
    peaks = scratch.peaks + row.to(tl.int64) * PEAK_COLUMNS
    peak_alignment = from_bits(tl.load(peaks + PEAK_ALIGNMENT, row >= 0, other=0))
    peak_overlap = from_bits(tl.load(peaks + PEAK_OVERLAP, row >= 0, other=0))
    trimmed = rank_of(alignment, place.anchor) < tl.load(peaks + CUTOFF, row >= 0, other=0)
    weight = tl.where(trimmed, 0.0, alignment * peak_overlap / (peak_alignment + 1e-9))
    tl.debug_barrier()  # Threads that hold copies of an anchor must all have read it before one overwrites it.
    tl.store(kept.assigned + slot, -1, trimmed)
    tl.store(kept.weights + slot, weight, row >= 0)

    positive = narrowed(place, weight > 0)
    corners, category = load_target(kept, row, positive.mask)
    distances, targets = load_distances(levels, kept, positive), scaled(distances_to(place, corners), 1 / place.stride)
    logit = load_one_channel(class_logits, positive, category)
    if class_weights is not None:
        logit *= tl.load(class_weights + category, positive.mask, other=0).to(tl.float32)
    spread = tl.zeros_like(weight) if REG_MAX == 1 else log_totals
    for side in tl.static_range(4):
        if REG_MAX == 1:
            spread += 0.25 * tl.abs(distances[side] - targets[side]) * share_of_image(levels, place, side)
        else:
            below, upper_share = nearest_bins(targets[side], REG_MAX)
            lower = load_one_channel(box_logits, positive, side * REG_MAX + below)
            upper = load_one_channel(box_logits, positive, side * REG_MAX + below + 1)
            spread -= 0.25 * (lower * (1 - upper_share) + upper * upper_share)

    own_sums = sums + tl.program_id(0).to(tl.int64) * SUM_COLUMNS
    tl.store(own_sums, tl.sum(tl.where(positive.mask, weight * (1 - ciou(distances, targets)), 0.0), 0))
    tl.store(own_sums + 1, tl.sum(-weight * logit, 0))
    tl.store(own_sums + 2, tl.sum(tl.where(positive.mask, weight * spread, 0.0), 0))
    # A box that is not finite makes the normaliser NaN, and so every gradient, whether it was assigned or not.
    tl.store(own_sums + 3, tl.sum(weight + 0 * log_totals, 0))


@triton.jit(do_not_specialize=["background_count", "sum_count"])
def finish(
    background_sums: tl.tensor,
    sums: tl.tensor,
    label_errors: tl.tensor,
    terms: tl.tensor,
    normaliser: tl.tensor,
    background_count: tl.tensor,
    sum_count: tl.tensor,
    box_gain: tl.tensor,
    class_gain: tl.tensor,
    dfl_gain: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, SUM_COLUMNS)
    backgrounds = tl.zeros((BLOCK * SUM_COLUMNS,), tl.float32)
    for first in range(0, background_count, BLOCK * SUM_COLUMNS):
        index = first + tl.arange(0, BLOCK * SUM_COLUMNS)
        backgrounds += tl.load(background_sums + index, index < background_count, other=0)
    positives = tl.zeros((BLOCK, SUM_COLUMNS), tl.float32)
    for first in range(0, sum_count, BLOCK):
        rows = first + tl.arange(0, BLOCK)[:, None]
        positives += tl.load(sums + rows * SUM_COLUMNS + column[None, :], rows < sum_count, other=0)
    totals = tl.sum(positives, 0) + tl.where(column == 1, tl.sum(backgrounds, 0), 0.0)

    weights = tl.sum(tl.where(column == 3, totals, 0.0), 0)
    weights = tl.where(tl.load(label_errors) == 0, tl.where(weights < 1, 1.0, weights), float("nan"))
    gains = tl.where(column == 0, box_gain, tl.where(column == 1, class_gain, dfl_gain))
    tl.store(terms + column, totals / weights * gains, column < 3)
    tl.store(normaliser, weights)
