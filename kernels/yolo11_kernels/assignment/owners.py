"""From picks to each anchor's label and target score. A program owns a block of anchors."""

import triton
import triton.language as tl

from yolo11_kernels.assignment.picking import ONE_PICK, enter_ranking, measure
from yolo11_kernels.assignment.work import (
    PEAK_ALIGNMENT,
    PEAK_OVERLAP,
    Geometry,
    Predictions,
    Rules,
    Work,
    load_target,
    of_label,
)
from yolo11_kernels.levels import Levels, any_of, load_values, locate_block, narrowed, slot_of
from yolo11_kernels.ranks import LAST_INDEX, from_bits, index_of, rank_of


@triton.jit
def _raise_peaks(work: Work, row: tl.tensor, alignment: tl.tensor, overlap: tl.tensor, mask: tl.tensor) -> None:
    alignment, overlap = alignment.to(tl.int32, bitcast=True), overlap.to(tl.int32, bitcast=True)
    tl.atomic_max(of_label(work, work.tallies, PEAK_ALIGNMENT, row), alignment, mask, sem="relaxed")
    tl.atomic_max(of_label(work, work.tallies, PEAK_OVERLAP, row), overlap, mask, sem="relaxed")


@triton.jit
def resolve(geometry: Geometry, predictions: Predictions, work: Work, rules: Rules, BLOCK: tl.constexpr) -> None:
    """Give each anchor to the one label that picked it or, if several did, to the closest that contains it."""
    place = locate_block(predictions.levels, BLOCK)
    slot = slot_of(predictions.levels, place)
    picks = tl.load(work.picks + slot, place.mask, other=0)
    row = tl.where(picks > 0, (picks & LAST_INDEX).to(tl.int32), -1)
    if any_of(picks > 0):
        contested = picks >= 2 * ONE_PICK
        closest = tl.load(work.closest + slot, contested, other=0)
        # Where all overlaps are zero, the tie goes to the image's first label, which need not contain the anchor.
        tied = contested & (closest == 0)
        row = tl.where(tied, tl.load(work.first_rows + place.image), tl.where(contested, index_of(closest), row))
        owned = narrowed(place, (picks > 0) & ~tied)
        target = load_target(work.targets, row, owned.mask, geometry.length)
        alignment, overlap = measure(geometry, predictions, rules, owned, row, target)
        tl.store(work.measures + 2 * slot, alignment, picks > 0)
        tl.store(work.measures + 2 * slot + 1, overlap, picks > 0)
        if rules.second_top_k > 0:
            first, end = tl.cast(rules.top_k, tl.int32), tl.cast(rules.top_k + rules.second_top_k, tl.int32)
            enter_ranking(work, row, tl.where(alignment > 0, rank_of(alignment, place.anchor), 0), first + 0 * row, end)
        else:
            _raise_peaks(work, row, alignment, overlap, owned.mask)
    tl.store(work.assigned + slot, row, place.mask)


@triton.jit
def trim(levels: Levels, work: Work, rules: Rules, BLOCK: tl.constexpr) -> None:
    """Leave each label only its best `second_top_k` anchors."""
    place = locate_block(levels, BLOCK)
    slot = slot_of(levels, place)
    row = tl.load(work.assigned + slot, place.mask, other=-1)
    if any_of(row >= 0):
        alignment, overlap = load_values(work.measures + 2 * slot, 1, row >= 0, 2)
        # At zero alignment, all earlier anchors rank higher, whoever owns them, and so do the later ones above zero.
        ahead, first = tl.where(alignment > 0, 0, place.anchor), tl.cast(rules.top_k, tl.int32)
        for position in range(first, first + tl.cast(rules.second_top_k, tl.int32)):
            rival = tl.load(of_label(work, work.rankings, position, row), row >= 0, other=0)
            is_counted = (alignment == 0) & (index_of(rival) < place.anchor)
            ahead += ((rival > rank_of(alignment, place.anchor)) & ~is_counted).to(tl.int32)
        stays = ahead < rules.second_top_k
        _raise_peaks(work, row, alignment, overlap, (row >= 0) & stays)
        tl.debug_barrier()  # Threads that hold copies of an anchor must all have read it before one overwrites it.
        tl.store(work.assigned + slot, -1, (row >= 0) & ~stays)


@triton.jit
def target_score(work: Work, rules: Rules, slot: tl.tensor, row: tl.tensor) -> tl.tensor:
    """For the launch after the assignment. It is zero where `row` is −1."""
    alignment = tl.load(work.measures + 2 * slot, row >= 0, other=0)
    peak_alignment = from_bits(tl.load(of_label(work, work.tallies, PEAK_ALIGNMENT, row), row >= 0, other=0))
    peak_overlap = from_bits(tl.load(of_label(work, work.tallies, PEAK_OVERLAP, row), row >= 0, other=0))
    return tl.where(row >= 0, alignment * peak_overlap / (peak_alignment + rules.epsilon), 0.0)
