"""Candidates as 64-bit keys, and the selection of the largest keys without a sort.

A key is the rank (see `ranks`) of a positive score at the index anchor · classes + class. So a larger key is a better
candidate, ties go to the lower anchor and then the lower class, and 0 is free to mean "none".
"""

import triton
import triton.language as tl

DIGIT_BITS = tl.constexpr(7)  # Nine digits make up a key. The first two resolve a score to about 1%.
DIGITS = tl.constexpr(2**7)


@triton.jit
def find_floor(
    load_keys: tl.constexpr,
    source: tl.tuple,
    part: tl.tensor,
    steps: tl.tensor,
    ceiling: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
) -> tl.tensor:
    """A floor with between `least` and `most` keys in [floor, ceiling). More than `most` must lie below `ceiling`.

    `load_keys(source, part, step)` gives the keys in `steps` blocks. Each pass over them settles a digit of the floor.
    The slack between `least` and `most` makes two passes enough, unless many scores are nearly equal.
    """
    digits = tl.arange(0, DIGITS)
    floor, prefix = ceiling, tl.zeros([], tl.int64)
    taken, shift = tl.zeros([], tl.int32), tl.full([], 8 * DIGIT_BITS, tl.int64)
    while (taken < least) & (shift >= 0):
        histogram = tl.zeros([DIGITS], tl.int32)
        for step in range(steps):
            keys = load_keys(source, part, step)
            leading = keys >> shift
            undecided = (keys > 0) & (keys < ceiling) & (leading >> DIGIT_BITS == prefix)
            histogram += tl.histogram((leading & (DIGITS - 1)).to(tl.int32), DIGITS, mask=undecided)
        from_here_up = taken + tl.sum(histogram) - tl.cumsum(histogram, 0) + histogram
        fits = from_here_up <= most
        boundary = (prefix << DIGIT_BITS) + tl.min(tl.where(fits, digits, DIGITS))
        taken = tl.max(tl.where(fits, from_here_up, taken))
        floor, prefix = boundary << shift, boundary - 1
        shift -= DIGIT_BITS
    return floor


@triton.jit
def collect(
    load_keys: tl.constexpr,
    source: tl.tuple,
    part: tl.tensor,
    steps: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    target: tl.tensor,
    room: tl.tensor,
) -> tl.tensor:
    """Copy the keys in [floor, ceiling) to `target`, and return their number."""
    count = tl.zeros([], tl.int32)
    for step in range(steps):
        keys = load_keys(source, part, step)
        chosen = (keys >= floor) & (keys < ceiling)
        slot = count + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(target + slot, keys, mask=chosen & (slot < room))
        count += tl.sum(chosen.to(tl.int32))
    return tl.minimum(count, room)
