"""Rotated boxes: which points they contain, and ProbIoU with its gradient.

A box is (x, y, width, height, cos, sin). ProbIoU takes it for a Gaussian with the variances A = width²/12 along its
width and B = height²/12 across. For two of them, turned by Δ against each other:

    ProbIoU = 1 − √(1 − exp(−distance)),   distance = Q / 4D + log(D / 4√(A₁B₁A₂B₂)) / 2
    D = A₁B₁ + A₂B₂ + (A₁B₂ + A₂B₁)·cos²Δ + (A₁A₂ + B₁B₂)·sin²Δ,   Q = Σ Bᵢ·uᵢ² + Aᵢ·vᵢ²

(uᵢ, vᵢ) is the offset of the centres in the axes of box i. Every term is positive, so thin boxes lose no digits, as
they do in the determinant of the summed covariance matrices.
"""

import math

import triton
import triton.language as tl

from yolo11_kernels.assignment.work import Geometry, Rules, widened
from yolo11_kernels.rounding import rounded_product

EPSILON = tl.constexpr(1e-7)
_QUARTERS_IN_A_RADIAN = tl.constexpr(2 / math.pi)
# π/2 in three parts. The first two are so short that their multiples are exact.
_QUARTER_HIGH, _QUARTER_MIDDLE = tl.constexpr(201 / 2**7), tl.constexpr(2029 / 2**22)
_QUARTER_LOW = tl.constexpr(math.pi / 2 - 201 / 2**7 - 2029 / 2**22)


@triton.jit
def cos_and_sin(angle: tl.tensor) -> tl.tuple:
    """Taylor series around the nearest quarter turn. CUDA's own keep a table in local memory for huge angles."""
    quarters = tl.floor(angle * _QUARTERS_IN_A_RADIAN + 0.5)
    rest = angle - quarters * _QUARTER_HIGH - quarters * _QUARTER_MIDDLE - quarters * _QUARTER_LOW
    square = rest * rest
    sin = rest + rest * square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * (1 / 362880))))
    cos = 1 + square * (
        -1 / 2 + square * (1 / 24 + square * (-1 / 720 + square * (1 / 40320 - square * (1 / 3628800))))
    )
    quadrant = quarters - 4 * tl.floor(quarters * 0.25)
    odd, sign = (quadrant == 1) | (quadrant == 3), tl.where(quadrant >= 2, -1.0, 1.0)
    return sign * tl.where(odd, -sin, cos), sign * tl.where(odd, cos, sin)


@triton.jit
def with_axis(given: tl.tuple) -> tl.tuple:
    """A box from x, y, width, height and angle."""
    cos, sin = cos_and_sin(given[4])
    return given[0], given[1], given[2], given[3], cos, sin


@triton.jit
def turned(x: tl.tensor, y: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    """A vector turned by an angle. With the sine negated, that is the vector in the axes of a box at this angle."""
    return x * cos - y * sin, x * sin + y * cos


@triton.jit
def seen_from(box: tl.tuple, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    return box[0] - x, box[1] - y, box[2], box[3], box[4], box[5]


@triton.jit
def _half_sides(box: tl.tuple, rules: Rules) -> tl.tuple:
    """The vectors from the centre to the middles of two sides."""
    half_width, half_height = widened(box[2], rules) * 0.5, widened(box[3], rules) * 0.5
    along = rounded_product(half_width, box[4]), rounded_product(half_width, box[5])
    return along, (rounded_product(-half_height, box[5]), rounded_product(half_height, box[4]))


@triton.jit
def bounds(box: tl.tuple, rules: Rules) -> tl.tuple:
    along, across = _half_sides(box, rules)
    # The margin holds the edges and their rounding. Where a side is zero, `contains` leaves that direction open.
    is_flat = (tl.abs(along[0]) + tl.abs(along[1]) < 1e-3) | (tl.abs(across[0]) + tl.abs(across[1]) < 1e-3)
    margin = tl.where(is_flat, 1e9, 0.5)
    reach_x, reach_y = tl.abs(along[0]) + tl.abs(across[0]) + margin, tl.abs(along[1]) + tl.abs(across[1]) + margin
    return box[0] - reach_x, box[1] - reach_y, box[0] + reach_x, box[1] + reach_y


@triton.jit
def _projects_onto(x: tl.tensor, y: tl.tensor, side_x: tl.tensor, side_y: tl.tensor) -> tl.tensor:
    projection = rounded_product(x, side_x) + rounded_product(y, side_y)
    return (projection >= 0) & (projection <= rounded_product(side_x, side_x) + rounded_product(side_y, side_y))


@triton.jit
def contains(box: tl.tuple, x: tl.tensor, y: tl.tensor, rules: Rules) -> tl.tensor:
    """Edges included. Measuring from one corner along its two sides rounds as Ultralytics does."""
    along, across = _half_sides(box, rules)
    corner_x, corner_y = box[0] + along[0] + across[0], box[1] + along[1] + across[1]
    first = box[0] + along[0] - across[0] - corner_x, box[1] + along[1] - across[1] - corner_y
    second = box[0] - along[0] + across[0] - corner_x, box[1] - along[1] + across[1] - corner_y
    x, y = x - corner_x, y - corner_y
    return _projects_onto(x, y, first[0], first[1]) & _projects_onto(x, y, second[0], second[1])


@triton.jit
def turn_between(box: tl.tuple, target: tl.tuple) -> tl.tuple:
    """The cosine and sine of the angle of `box` less that of `target`."""
    return turned(box[4], box[5], target[4], -target[5])


@triton.jit
def probiou(box: tl.tuple, target: tl.tuple, floor: tl.tensor = 0.0, GRADIENT: tl.constexpr = False) -> tl.tensor:
    """ProbIoU, or its derivatives by the x, y, width, height and angle of `box`. `floor` is added to each variance."""
    along, across = box[2] * box[2] * (1 / 12) + floor, box[3] * box[3] * (1 / 12) + floor
    target_along, target_across = target[2] * target[2] * (1 / 12) + floor, target[3] * target[3] * (1 / 12) + floor
    cos, sin = turn_between(box, target)
    u, v = turned(box[0] - target[0], box[1] - target[1], box[4], -box[5])
    target_u, target_v = turned(box[0] - target[0], box[1] - target[1], target[4], -target[5])
    # The target's variances in the axes of the box.
    mixed_along = target_along * cos * cos + target_across * sin * sin
    mixed_across = target_across * cos * cos + target_along * sin * sin
    determinant = along * (across + mixed_across) + across * mixed_along + target_along * target_across
    quadratic = (
        across * u * u + along * v * v + target_across * target_u * target_u + target_along * target_v * target_v
    )
    areas = 4 * tl.sqrt(along * across) * tl.sqrt(target_along * target_across)
    by_quadratic, ratio = 0.25 / (determinant + EPSILON), determinant / (areas + EPSILON)
    distance = quadratic * by_quadratic + 0.5 * tl.log(ratio + EPSILON)
    likeness = tl.exp(-tl.clamp(distance, EPSILON, 100.0, propagate_nan=tl.PropagateNan.ALL))
    hellinger = tl.sqrt(1 - likeness + EPSILON)
    if GRADIENT:
        by_distance = tl.where((distance >= EPSILON) & (distance <= 100), -0.5 * likeness / hellinger, 0.0)
        by_ratio = 0.5 * by_distance / ((ratio + EPSILON) * (areas + EPSILON))
        by_quadratic *= by_distance
        by_determinant = by_ratio - by_quadratic * quadratic / (determinant + EPSILON)
        by_variances = -0.5 * by_ratio * ratio * areas  # By the logarithm of either variance, through `areas`.
        by_along = by_quadratic * v * v + by_determinant * (across + mixed_across)
        by_across = by_quadratic * u * u + by_determinant * (along + mixed_along)
        own_x, own_y = turned(across * u, along * v, box[4], box[5])
        target_x, target_y = turned(target_across * target_u, target_along * target_v, target[4], target[5])
        by_angle = by_determinant * sin * cos * (target_along - target_across) - by_quadratic * u * v
        result = (
            2 * by_quadratic * (own_x + target_x),
            2 * by_quadratic * (own_y + target_y),
            (by_along + by_variances / tl.maximum(along, 1e-30)) * box[2] * (1 / 6),
            (by_across + by_variances / tl.maximum(across, 1e-30)) * box[3] * (1 / 6),
            2 * by_angle * (along - across),
        )
    else:
        result = (likeness - EPSILON) / (1 + hellinger)  # Equal to 1 − hellinger, which cancels for distant boxes.
    return result


ROTATED = Geometry(tl.constexpr(6), bounds, contains, seen_from, probiou)
