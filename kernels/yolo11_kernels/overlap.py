"""Box overlap, rounded step by step as PyTorch rounds it, so that a comparison with a threshold has the same outcome.

Kernels that use it are launched with `enable_fp_fusion=False`. A box is a tuple (x1, y1, x2, y2) of fp32 tensors.
"""

import triton
import triton.language as tl

from yolo11_kernels.rounding import rounded_product


@triton.jit
def load_box(row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The four values from `row` on. A masked box overlaps nothing."""
    return (
        tl.load(row, mask=mask, other=0.0),
        tl.load(row + 1, mask=mask, other=0.0),
        tl.load(row + 2, mask=mask, other=0.0),
        tl.load(row + 3, mask=mask, other=0.0),
    )


@triton.jit
def along(box: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    """Lay a vector of boxes along one axis of a matrix of pairs."""
    laid: tl.tuple = ()
    for index in tl.static_range(len(box)):
        laid += (tl.expand_dims(box[index], 1 - AXIS),)
    return laid


@triton.jit
def _area(box: tl.tuple) -> tl.tensor:
    return rounded_product(box[2] - box[0], box[3] - box[1])


@triton.jit
def iou_where(counts: tl.tensor, first: tl.tuple, second: tl.tuple, EPSILON: tl.constexpr) -> tl.tensor:
    """overlap / (union + EPSILON), or 0 where a pair does not count or the result would be NaN."""
    width = tl.minimum(first[2], second[2]) - tl.maximum(first[0], second[0])
    height = tl.minimum(first[3], second[3]) - tl.maximum(first[1], second[1])
    overlap = rounded_product(width, height)
    union = _area(first) + _area(second) - overlap
    counts = counts & (width > 0) & (height > 0) & (union > 0)
    # Most pairs do not count. Dividing 1 by 1 keeps them off the slow path of a correctly rounded division.
    return tl.where(counts, tl.div_rn(tl.where(counts, overlap, 1.0), tl.where(counts, union + EPSILON, 1.0)), 0.0)
