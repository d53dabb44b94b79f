"""Device functions for BatchNorm's statistics.

The moments of a set of values are its count, its mean, and `m2`, the sum of squared distances from that mean. Unlike
sums of squares, they merge without cancellation when the mean is far larger than the deviation.
"""

import triton
import triton.language as tl


@triton.jit
def merge_moments(counts: tl.tensor, means: tl.tensor, m2s: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merge disjoint sets along axis 0 of three fp32 blocks of one shape. An empty set is all zeros."""
    count = tl.sum(counts, 0)
    share = 1 / tl.maximum(count, 1.0)
    rough_mean = tl.sum(counts * means, 0) * share
    # Summing large means loses their last bits. Their distances from the rough mean bring those back.
    distances = means - tl.expand_dims(rough_mean, 0)
    correction = tl.sum(counts * distances, 0) * share
    m2 = tl.sum(m2s + counts * distances * distances, 0) - count * correction * correction
    return count, rough_mean + correction, tl.where(m2 < 0, 0.0, m2)


@triton.jit
def join_moments(
    count: tl.tensor, mean: tl.tensor, m2: tl.tensor, more: tl.tensor, other_mean: tl.tensor, other_m2: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Those of the union of two disjoint sets. The second has `more` values, at least one."""
    share, distance = more / (count + more), other_mean - mean
    return count + more, mean + share * distance, m2 + other_m2 + count * share * distance * distance


@triton.jit
def count_batch(batches_tracked: tl.tensor) -> None:
    """Add one to the counter, if it is not None. Every program may call this; the first one acts."""
    if batches_tracked is not None:  # noqa: SIM102  One test is made when compiling, the other when running.
        if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
            tl.store(batches_tracked, tl.load(batches_tracked) + 1)


@triton.jit
def move_running_statistics(
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches_tracked: tl.tensor,
    momentum: tl.tensor,
    channel: tl.tensor,
    owned: tl.tensor,
    count: tl.tensor,
    mean: tl.tensor,
    m2: tl.tensor,
) -> None:
    """Move the channels where `owned` is set towards a batch's moments. Each channel must have one owner in the grid.

    A `momentum` of None keeps a cumulative average, and `count_batch` must then have run in an earlier launch.
    """
    if momentum is not None:
        share = momentum
    elif batches_tracked is not None:
        share = 1.0 / tl.load(batches_tracked).to(tl.float32)
    else:
        share = 0.0
    old_mean = tl.load(running_mean + channel, owned, other=0.0).to(tl.float32)
    old_variance = tl.load(running_var + channel, owned, other=0.0).to(tl.float32)
    # Threads that hold copies of a channel must all have read it before one of them writes.
    tl.debug_barrier()
    tl.store(running_mean + channel, (1 - share) * old_mean + share * mean, owned)
    tl.store(running_var + channel, (1 - share) * old_variance + share * m2 / (count - 1), owned)
