"""Each label picks its best k anchors.

A label's candidates are cut into rounds of BLOCK. Labels are dealt into groups, and the programs of a group share all
its rounds evenly, so a box that fills the image is spread over a hundred programs or more.

A round finds its own best k and enters them in the label's ranking. It counts as picked each anchor that it put in,
and takes back the pick of each one that it pushed out. Integer atomics commute, so the rounds' order is free.
"""

import triton
import triton.language as tl

from yolo11_kernels.assignment.candidates import locate_candidates
from yolo11_kernels.assignment.pairs import given_overlap
from yolo11_kernels.assignment.work import (
    CANDIDATES,
    FLOOR,
    Geometry,
    Predictions,
    Rules,
    Work,
    anchor_points,
    load_boxes,
    load_image,
    load_target,
    of_label,
)
from yolo11_kernels.levels import Place, anchor_count, any_of, load_one_channel, narrowed, revealed, scaled, slot_of
from yolo11_kernels.ranks import LAST_INDEX, index_of, rank_of

ONE_PICK = tl.constexpr(2**32)
GROUP = tl.constexpr(128)


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Zero for a NaN, which reaches the gradients by another way."""
    logarithm = tl.log(tl.where(base > 0, base, 1.0))
    return tl.where(base > 0, tl.exp(exponent * logarithm), tl.where(exponent == 0, 1.0, 0.0))


@triton.jit
def measure(
    geometry: Geometry, predictions: Predictions, rules: Rules, place: Place, row: tl.tensor, target: tl.tuple
) -> tl.tuple:
    """The alignment and the overlap of these anchors with a label's box and class. Both are zero where masked."""
    score = load_one_channel(predictions.scores, place, target[1])
    if predictions.points is None:
        score = tl.sigmoid(score)
    if predictions.pair_starts is None:
        x, y = anchor_points(predictions.points, place)
        predicted = scaled(load_boxes(predictions.levels, predictions.boxes, place, geometry.length), place.stride)
        overlap = geometry.overlap(predicted, geometry.seen_from(target[0], x, y))
    else:
        overlap = given_overlap(predictions, place, row)
    overlap = tl.where(place.mask & (overlap > 0), overlap, 0.0)
    return tl.where(place.mask, _power(score, rules.alpha) * _power(overlap, rules.beta), 0.0), overlap


@triton.jit
def enter_ranking(work: Work, row: tl.tensor, ranks: tl.tensor, position: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Insert `ranks` into the lines from `position` to `end` of a label's ranking. Return what fell off its end.

    Each line keeps the larger of its rank and the newcomer, and the smaller moves on. Zero stands for no rank.
    """
    for step in range(end - tl.min(tl.where(ranks > 0, position, end), 0)):
        moving = (ranks > 0) & (position + step < end)
        held = tl.atomic_max(of_label(work, work.rankings, position + step, row), ranks, moving, sem="relaxed")
        ranks = tl.where(moving, tl.minimum(held, ranks), ranks)
    return ranks


@triton.jit
def _best_of_round(bits: tl.tensor, anchor: tl.tensor, top_k: tl.tensor) -> tl.tuple:
    """Each candidate's position among the best k, or k, and the k-th best value, or −1 if there are fewer.

    `bits` is −1 for what cannot be picked. Two 32-bit reductions cost a fraction of one over 64-bit ranks.
    """
    position, count = tl.zeros_like(anchor) + top_k, tl.minimum(tl.sum((bits >= 0).to(tl.int32), 0), top_k)
    leader = count * 0
    for taken in range(count):
        leader = tl.max(bits, 0)
        leaders = tl.where(bits == leader, anchor, LAST_INDEX)
        is_next = leaders == tl.min(leaders, 0)
        position, bits = tl.where(is_next, taken, position), tl.where(is_next, -1, bits)
    return position, tl.where(count == top_k, leader, -1)


@triton.jit
def _play_round(
    geometry: Geometry,
    predictions: Predictions,
    work: Work,
    rules: Rules,
    row: tl.tensor,
    index: tl.tensor,
    is_only_round: tl.tensor,
) -> None:
    levels, top_k = predictions.levels, tl.cast(rules.top_k, tl.int32)
    target, image = load_target(work.targets, row, row >= 0, geometry.length), load_image(work.targets, row, row >= 0)
    place = locate_candidates(levels, predictions.points, image, geometry.bounds(target[0], rules), index, top_k)
    x, y = anchor_points(predictions.points, place)
    inside = place.mask & geometry.contains(target[0], x, y, rules)
    is_first = place.mask & (index < top_k)
    if any_of(inside | is_first):
        alignment, overlap = measure(geometry, predictions, rules, narrowed(place, inside), row, target)
        tl.atomic_max(work.closest + slot_of(levels, place), rank_of(overlap, row), overlap > 0, sem="relaxed")
        bits = tl.where((alignment > 0) | is_first, alignment.to(tl.int32, bitcast=True), -1)
        position, weakest = _best_of_round(bits, place.anchor, top_k)
        enters, pick = position < top_k, row.to(tl.int64) + ONE_PICK
        if not is_only_round:
            # What is weaker than another round's k-th best need not try. That spares most rounds of a large box.
            enters &= bits >= tl.atomic_max(of_label(work, work.tallies, FLOOR, row), weakest, sem="relaxed")
            # The index's last bit marks an anchor that takes up a place, but lies outside and so is not picked.
            ranks = tl.where(enters, rank_of(alignment, 2 * place.anchor + tl.where(inside, 0, 1)), 0)
            fallen = enter_ranking(work, row, ranks, position, top_k)
            enters &= fallen != ranks
            was_picked = enters & (fallen > 0) & (index_of(fallen) & 1 == 0)
            loser = place.image * anchor_count(levels) + (index_of(fallen) >> 1)
            tl.atomic_add(work.picks + loser, -pick, was_picked, sem="relaxed")
        tl.atomic_add(work.picks + slot_of(levels, place), pick, enters & inside, sem="relaxed")


@triton.jit(do_not_specialize=["groups"])
def pick(
    geometry: Geometry, predictions: Predictions, work: Work, rules: Rules, groups: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """The grid is a multiple of `groups`. A group has every `groups`-th label, so that padding thins all alike."""
    group, member = tl.program_id(0) % groups, tl.program_id(0) // groups
    rows = group + tl.arange(0, GROUP) * groups
    exists = rows < revealed(work.labels)
    rounds = (tl.load(of_label(work, work.tallies, CANDIDATES, rows), exists, other=0) + BLOCK - 1) // BLOCK
    if member == 0:
        images = load_image(work.targets, rows, exists)
        tl.atomic_min(work.first_rows + images, rows, images >= 0, sem="relaxed")
        tl.atomic_or(work.label_errors + 0 * rows, -1 - images, images < -1, sem="relaxed")
    ends = tl.cumsum(rounds, 0)
    for turn in range(member, tl.max(ends, 0), tl.num_programs(0) // groups):
        is_over = ends <= turn
        start, end = tl.max(tl.where(is_over, ends, 0), 0), tl.min(tl.where(is_over, LAST_INDEX, ends), 0)
        row, index = group + tl.sum(is_over.to(tl.int32), 0) * groups, (turn - start) * BLOCK + tl.arange(0, BLOCK)
        _play_round(geometry, predictions, work, rules, row, index, end - start == 1)
