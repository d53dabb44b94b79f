"""A value that is not negative and its 31-bit index as one 64-bit rank, which one comparison or atomic can order.

A larger value ranks higher, and at a tie the smaller index does. So ranks of distinct indices are distinct.
"""

import triton
import triton.language as tl

LAST_INDEX = tl.constexpr(2**31 - 1)
ABOVE_ALL = tl.constexpr(2**63 - 1)


@triton.jit
def bits_of(value: tl.tensor) -> tl.tensor:
    """Floats that are not negative sort as their bits do, so integer atomics can find their maximum."""
    return value.to(tl.int32, bitcast=True).to(tl.int64)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def rank_of(value: tl.tensor, index: tl.tensor) -> tl.tensor:
    return bits_of(value) << 32 | (index ^ LAST_INDEX).to(tl.int64)


@triton.jit
def value_of(rank: tl.tensor) -> tl.tensor:
    return from_bits(rank >> 32)


@triton.jit
def index_of(rank: tl.tensor) -> tl.tensor:
    return (rank & LAST_INDEX).to(tl.int32) ^ LAST_INDEX
