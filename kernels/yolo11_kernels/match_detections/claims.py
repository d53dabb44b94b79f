"""Greedy matching without its serial loop.

Every detection claims its best label at once, with an atomic that keeps the earliest claim. Whichever of two detections
loses a label goes on to its best label that no earlier detection holds, in the program that saw it lose. This is
deferred acceptance. Since all labels prefer detections in the same order, it has one outcome, the greedy one, however
the programs interleave. No program waits for another.

A claim is LAST_INDEX − detection, so that the earliest is the largest, and 0 means that a label is free.
"""

import triton
import triton.language as tl

from yolo11_kernels.match_detections.similarities import Rows
from yolo11_kernels.ranks import LAST_INDEX, index_of, rank_of, value_of

SCAN = tl.constexpr(256)
_COUNTS = ["detection_count", "label_count", "threshold_count", "images"]


@triton.jit
def image_of(
    table: tl.tensor, row: tl.tensor, exists: tl.tensor, images: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """−1 for padding."""
    image = tl.load(table + row * COLUMNS, exists, other=-1.0)
    return tl.where((image >= 0) & (image < images) & (image == tl.floor(image)), image, -1.0).to(tl.int32)


@triton.jit
def _load_rows(table: tl.tensor, row: tl.tensor, exists: tl.tensor, images: tl.tensor, COLUMNS: tl.constexpr) -> Rows:
    image, row = image_of(table, row, exists, images, COLUMNS), tl.where(exists, row, 0)
    geometry: tl.tuple = ()
    for column in tl.static_range(2, COLUMNS):
        geometry += (tl.load(table + row * COLUMNS + column),)
    return Rows(row, image, tl.load(table + row * COLUMNS + 1), geometry)


@triton.jit(do_not_specialize=["label_count", "images"])
def find_label_spans(
    labels: tl.tensor, spans: tl.tensor, label_count: tl.tensor, images: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """`spans` starts at zero. Each image gets the rows from its first label to the table's end, and its own end."""
    row = tl.program_id(0) * SCAN + tl.arange(0, SCAN)
    image = image_of(labels, row, row < label_count, images, COLUMNS)
    before = image_of(labels, row - 1, (row > 0) & (row < label_count), images, COLUMNS)
    after = image_of(labels, row + 1, row + 1 < label_count, images, COLUMNS)
    tl.atomic_max(spans + 2 * image, label_count - row, (image >= 0) & (image != before), sem="relaxed")
    tl.atomic_max(spans + 2 * image + 1, row + 1, (image >= 0) & (image != after), sem="relaxed")


@triton.jit
def _mirrored(index: tl.tensor) -> tl.tensor:
    """LAST_INDEX − index."""
    return index ^ LAST_INDEX


@triton.jit
def _tie_order(label: tl.tensor, FALL_BACK: tl.constexpr) -> tl.tensor:
    """Of equal labels, the first is best if detections fall back, and else the last. This is its own inverse."""
    return label if FALL_BACK else _mirrored(label)


@triton.jit
def _best_two(
    own: Rows,
    labels: tl.tensor,
    extras: tl.tuple,
    spans: tl.tensor,
    label_count: tl.tensor,
    images: tl.tensor,
    claims: tl.tensor,
    threshold: tl.tensor,
    similarity: tl.constexpr,
    COLUMNS: tl.constexpr,
    FALL_BACK: tl.constexpr,
    LABELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each detection, the rank of its best label or 0, and its similarity to the second best.

    With `claims`, only labels count that reach the threshold and that no earlier detection holds.
    """
    first = label_count - tl.max(tl.load(spans + 2 * own.image, own.image >= 0, other=0))
    end = tl.max(tl.load(spans + 2 * own.image + 1, own.image >= 0, other=0))
    best = tl.zeros((own.row.shape[0], LABELS), tl.int64)
    second = tl.zeros(best.shape, tl.float32)
    for start in range(first, end, LABELS):
        label = start + tl.arange(0, LABELS)
        theirs = _load_rows(labels, label, label < end, images, COLUMNS)
        counts = (own.image >= 0)[:, None] & (own.image[:, None] == theirs.image[None, :])
        counts &= own.category[:, None] == theirs.category[None, :]
        alike = similarity(extras, own, theirs, counts)
        rank = tl.where(counts & (alike > 0), rank_of(alike, _tie_order(label, FALL_BACK)[None, :]), 0)
        if claims is not None:
            wanted = (rank > best) & (alike >= threshold)
            # Other programs raise these claims meanwhile, so they are read by an atomic that changes nothing.
            held_by = tl.atomic_max(tl.broadcast_to(claims + label[None, :], best.shape), 0, wanted, sem="relaxed")
            rank = tl.where(wanted & (held_by < _mirrored(own.row)[:, None]), rank, 0)
        second = tl.maximum(second, value_of(tl.minimum(rank, best)))
        best = tl.maximum(rank, best)
    top = tl.max(best, 1)
    return top, tl.max(tl.where(best == top[:, None], second, value_of(best)), 1)


@triton.jit
def _reaches(alike: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return (alike > 0) & (alike >= threshold)


@triton.jit(do_not_specialize=_COUNTS)
def find_best_labels(
    detections: tl.tensor,
    labels: tl.tensor,
    extras: tl.tuple,
    thresholds: tl.tensor,
    spans: tl.tensor,
    best: tl.tensor,
    runner_up: tl.tensor,
    correct: tl.tensor,
    detection_count: tl.tensor,
    label_count: tl.tensor,
    threshold_count: tl.tensor,
    images: tl.tensor,
    similarity: tl.constexpr,
    COLUMNS: tl.constexpr,
    FALL_BACK: tl.constexpr,
    DETECTIONS: tl.constexpr,
    LABELS: tl.constexpr,
) -> None:
    """A detection is correct wherever its best label reaches the threshold, unless `settle_claims` takes that back."""
    detection = tl.program_id(0) * DETECTIONS + tl.arange(0, DETECTIONS)
    exists = detection < detection_count
    own = _load_rows(detections, detection, exists, images, COLUMNS)
    top, second = _best_two(
        own, labels, extras, spans, label_count, images, None, None, similarity, COLUMNS, FALL_BACK, LABELS
    )
    tl.store(best + detection, top, exists)
    tl.store(runner_up + detection, second, exists)
    for column in range(threshold_count):
        tl.store(
            correct + detection * threshold_count + column,
            _reaches(value_of(top), tl.load(thresholds + column)),
            exists,
        )


@triton.jit(do_not_specialize=_COUNTS)
def settle_claims(
    claims: tl.tensor,  # (thresholds, L), zero at first.
    detections: tl.tensor,
    labels: tl.tensor,
    extras: tl.tuple,
    thresholds: tl.tensor,
    spans: tl.tensor,
    best: tl.tensor,
    runner_up: tl.tensor,
    correct: tl.tensor,
    detection_count: tl.tensor,
    label_count: tl.tensor,
    threshold_count: tl.tensor,
    images: tl.tensor,
    similarity: tl.constexpr,
    COLUMNS: tl.constexpr,
    FALL_BACK: tl.constexpr,
    DETECTIONS: tl.constexpr,
    LABELS: tl.constexpr,
) -> None:
    """A program owns one threshold. Each lane starts with its own detection, and goes on with whichever one lost."""
    column = tl.program_id(0) % threshold_count
    threshold, claims = tl.load(thresholds + column), claims + column * label_count
    detection = tl.program_id(0) // threshold_count * DETECTIONS + tl.arange(0, DETECTIONS)
    rank = tl.load(best + detection, detection < detection_count, other=0)
    claiming = _reaches(value_of(rank), threshold)
    while tl.max(claiming.to(tl.int32)) > 0:
        # The claims are the first column of a block of pairs, for the reason that `Pairs` gives.
        is_claim, claim = claiming[:, None] & (tl.arange(0, LABELS) == 0)[None, :], _mirrored(detection)
        wanted = tl.broadcast_to(claims + _tie_order(index_of(rank), FALL_BACK)[:, None], is_claim.shape)
        rival = tl.max(tl.where(is_claim, tl.atomic_max(wanted, claim[:, None], is_claim, sem="relaxed"), 0), 1)
        lost = rival > 0
        detection = tl.where(lost, _mirrored(tl.minimum(rival, claim)), 0)
        rank = tl.zeros_like(rank)
        if FALL_BACK:
            # Most losers are duplicates with no second label in reach, and need no further look at the labels.
            hopeful = _reaches(tl.load(runner_up + detection, lost, other=0.0), threshold)
            if tl.max(hopeful.to(tl.int32)) > 0:
                own = _load_rows(detections, detection, hopeful, images, COLUMNS)
                rank = _best_two(
                    own,
                    labels,
                    extras,
                    spans,
                    label_count,
                    images,
                    claims,
                    threshold,
                    similarity,
                    COLUMNS,
                    True,
                    LABELS,
                )[0]
        claiming = rank > 0
        tl.store(correct + detection * threshold_count + column, 0, lost & ~claiming)
