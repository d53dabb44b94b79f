"""ProbIoU, the overlap of two rotated boxes taken as Gaussians, rounded step by step as PyTorch rounds it.

A Gaussian is a tuple of fp32 tensors: x, y, and the covariance's xx, yy and xy. With Σ the sum of two covariances and d
the offset between their centres:

    distance = ¼ dᵀ Σ⁻¹ d + ½ ln(det Σ / (4 √(det Σ₁ · det Σ₂)))          ProbIoU = 1 − √(1 − exp(−distance))

Kernels that use it are launched with `enable_fp_fusion=False`.
"""

import triton
import triton.language as tl

from yolo11_kernels.rounding import rounded_exp, rounded_product

EPSILON = tl.constexpr(1e-7)
MAX_DISTANCE = tl.constexpr(100.0)


@triton.jit
def determinant(xx: tl.tensor, yy: tl.tensor, xy: tl.tensor) -> tl.tensor:
    return rounded_product(xx, yy) - rounded_product(xy, xy)


@triton.jit
def probiou(first: tl.tuple, second: tl.tuple) -> tl.tensor:
    """NaN where PyTorch's is."""
    dx, dy = first[0] - second[0], first[1] - second[1]
    xx, yy, xy = first[2] + second[2], first[3] + second[3], first[4] + second[4]
    joint = determinant(xx, yy, xy)
    along_axes = rounded_product(xx, rounded_product(dy, dy)) + rounded_product(yy, rounded_product(dx, dx))
    across_axes = rounded_product(rounded_product(xy, -dx), dy)
    offset = tl.div_rn(along_axes, joint + EPSILON) * 0.25 + tl.div_rn(across_axes, joint + EPSILON) * 0.5
    own = rounded_product(
        tl.maximum(determinant(first[2], first[3], first[4]), 0.0),
        tl.maximum(determinant(second[2], second[3], second[4]), 0.0),
    )
    distance = offset + tl.log(tl.div_rn(joint, 4 * tl.sqrt_rn(own) + EPSILON) + EPSILON) * 0.5
    distance = tl.where(distance < EPSILON, EPSILON, tl.where(distance > MAX_DISTANCE, MAX_DISTANCE, distance))
    return 1 - tl.sqrt_rn(1 - rounded_exp(-distance) + EPSILON)
