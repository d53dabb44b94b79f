"""The two keypoint terms, for the anchors that the detection loss has assigned.

    predicted = 2·logit + the anchor's cell,   error = |predicted − label|² / (2·(2σ)²·area of the box), all in cells
    pose = Σ over visible keypoints of (1 − exp(−error)) / their number
    visibility = mean over keypoints of BCE(third logit, is visible)

logits: (B, K·2 or K·3, H, W) for each level; keypoints: (labels, K, 2 or 3); sigmas: (K,). A program owns a tile of
cells, and takes the assigned ones 16 at a time. The bytes that must move are the gradient's, written once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.assignment import Blocks
from yolo11_kernels.assignment.work import BAD_KEYPOINT, load_image, load_target
from yolo11_kernels.choices import choose
from yolo11_kernels.cross_entropy import softplus
from yolo11_kernels.detection_loss import Kept, Rules, Settings, Sums, Task, Upstream
from yolo11_kernels.exponentials import fast_exp, fast_sigmoid
from yolo11_kernels.launch import next_power_of_2
from yolo11_kernels.levels import (
    Levels,
    Maps,
    Place,
    describe_maps,
    describe_tiles,
    load_channels,
    locate_flagged,
    locate_tile,
    narrowed,
    slot_of,
    store_channels,
)

_TILES = (Blocks(128, 4), Blocks(128, 8), Blocks(64, 4), Blocks(256, 8))
_ANCHORS = tl.constexpr(16)
_CHECKED_AT_ONCE = tl.constexpr(256)


class Pose(NamedTuple):
    levels: Levels
    logits: Maps
    kept: Kept
    settings: Settings
    points: tl.constexpr
    predicted_values: tl.constexpr
    label_values: tl.constexpr


@triton.jit
def _label_values(
    pose: Pose, keypoints: tl.tensor, place: Place, row: tl.tensor, index: tl.tensor, value: tl.constexpr
) -> tl.tensor:
    """(anchors, keypoints), and zero where masked. Labels without a third value are all visible."""
    wanted = place.mask[:, None] & (index < pose.points)[None, :]
    if value < pose.label_values:
        offsets = (row.to(tl.int64)[:, None] * pose.points + index[None, :]) * pose.label_values + value
        values = tl.load(keypoints + offsets, wanted, other=0).to(tl.float32)
    else:
        values = wanted.to(tl.float32)
    return values


@triton.jit
def _rows(pose: Pose, place: Place) -> tl.tensor:
    return tl.load(pose.kept.assigned + slot_of(pose.levels, place), place.mask, other=-1)


@triton.jit
def _area(pose: Pose, place: Place, row: tl.tensor) -> tl.tensor:
    corners = load_target(pose.kept.targets, row, place.mask, 4)[0]
    return (corners[2] - corners[0]) * (corners[3] - corners[1]) / (place.stride * place.stride) + 1e-9


@triton.jit
def _errors(
    pose: Pose, keypoints: tl.tensor, sigmas: tl.tensor, place: Place, row: tl.tensor, index: tl.tensor
) -> tl.tuple:
    """The prediction's offsets in x and y, and the factor that makes an error of their squares."""
    wanted, channel = index < pose.points, index * pose.predicted_values
    x = 2 * load_channels(pose.logits, place, channel, wanted) + place.column.to(tl.float32)[:, None]
    y = 2 * load_channels(pose.logits, place, channel + 1, wanted) + place.row.to(tl.float32)[:, None]
    x -= _label_values(pose, keypoints, place, row, index, 0) * (pose.settings.width / place.stride)[:, None]
    y -= _label_values(pose, keypoints, place, row, index, 1) * (pose.settings.height / place.stride)[:, None]
    sigma = tl.load(sigmas + index, wanted, other=1).to(tl.float32)
    return x, y, (1 / _area(pose, place, row))[:, None] * (0.125 / (sigma * sigma))[None, :]


@triton.jit(do_not_specialize=["labels"], do_not_specialize_on_alignment=["keypoints", "sigmas"])
def sum_keypoints(
    pose: Pose,
    keypoints: tl.tensor,
    sigmas: tl.tensor,
    labels: tl.tensor,
    label_errors: tl.tensor,
    sums: tl.tensor,
    KEYPOINTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The first few programs also look for values that are not finite, among those of all the labels."""
    row_values: tl.constexpr = pose.points * pose.label_values
    for start in range(tl.program_id(0) * _CHECKED_AT_ONCE, labels * row_values, tl.num_programs(0) * _CHECKED_AT_ONCE):
        offset = start + tl.arange(0, _CHECKED_AT_ONCE)
        is_real = load_image(pose.kept.targets, offset // row_values, offset < labels * row_values) >= 0
        is_finite = tl.abs(tl.load(keypoints + offset, is_real, other=0).to(tl.float32)) < float("inf")
        tl.atomic_or(label_errors + 0 * offset, BAD_KEYPOINT, ~is_finite, sem="relaxed")

    tile = locate_tile(pose.levels, TILE)
    order = tl.cumsum((_rows(pose, tile) >= 0).to(tl.int32), 0)
    pose_sum, visibility_sum = 0.0, 0.0
    for done in range(0, tl.max(order, 0), _ANCHORS):
        place = locate_flagged(pose.levels, tile, order, done, _ANCHORS)
        row, misses = _rows(pose, place), tl.zeros((_ANCHORS, KEYPOINTS), tl.float32)
        visible_count, entropies = misses, misses
        for first in range(0, pose.points, KEYPOINTS):
            index = first + tl.arange(0, KEYPOINTS)
            visible = _label_values(pose, keypoints, place, row, index, 2) != 0
            x, y, factor = _errors(pose, keypoints, sigmas, place, row, index)
            misses += tl.where(visible, 1 - fast_exp(-(x * x + y * y) * factor), 0.0)
            visible_count += visible.to(tl.float32)
            if pose.predicted_values == 3:
                logit = load_channels(pose.logits, place, 3 * index + 2, index < pose.points)
                wanted = place.mask[:, None] & (index < pose.points)[None, :]
                entropies += tl.where(wanted, softplus(tl.where(visible, -logit, logit)), 0.0)
        pose_sum += tl.sum(tl.sum(misses, 1) / (tl.sum(visible_count, 1) + 1e-9), 0)
        visibility_sum += tl.sum(entropies) / pose.points
    tl.store(sums + tl.program_id(0), pose_sum)
    tl.store(sums + tl.num_programs(0) + tl.program_id(0), visibility_sum)


@triton.jit(do_not_specialize=["term_stride"], do_not_specialize_on_alignment=["keypoints", "sigmas", "term_gradients"])
def write_keypoint_gradients(
    pose: Pose,
    keypoints: tl.tensor,
    sigmas: tl.tensor,
    gradients: Maps,
    term_gradients: tl.tensor,
    term_stride: tl.tensor,
    gains: tl.tuple,
    KEYPOINTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = locate_tile(pose.levels, TILE)
    is_assigned = _rows(pose, tile) >= 0
    channels: tl.constexpr = pose.points * pose.predicted_values
    for start in range(0, channels, KEYPOINTS):
        channel, zeros = start + tl.arange(0, KEYPOINTS), tl.zeros((TILE, KEYPOINTS), tl.float32)
        store_channels(gradients, narrowed(tile, tile.mask & ~is_assigned), channel, channel < channels, zeros)

    order, assigned_count = tl.cumsum(is_assigned.to(tl.int32), 0), tl.load(pose.kept.normalisers + 1)
    for done in range(0, tl.max(order, 0), _ANCHORS):
        place = locate_flagged(pose.levels, tile, order, done, _ANCHORS)
        row, visible_count = _rows(pose, place), tl.zeros((_ANCHORS, KEYPOINTS), tl.float32)
        for first in range(0, pose.points, KEYPOINTS):
            visibility = _label_values(pose, keypoints, place, row, first + tl.arange(0, KEYPOINTS), 2)
            visible_count += (visibility != 0).to(tl.float32)
        pose_scale = tl.load(term_gradients + term_stride) * gains[1] / assigned_count
        pose_scales = pose_scale / (tl.sum(visible_count, 1) + 1e-9)
        visibility_scale = tl.load(term_gradients + 2 * term_stride) * gains[2] / (assigned_count * pose.points)
        for first in range(0, pose.points, KEYPOINTS):
            index = first + tl.arange(0, KEYPOINTS)
            wanted, own_channel = index < pose.points, index * pose.predicted_values
            visible = _label_values(pose, keypoints, place, row, index, 2) != 0
            x, y, factor = _errors(pose, keypoints, sigmas, place, row, index)
            slope = tl.where(visible, 4 * factor * fast_exp(-(x * x + y * y) * factor) * pose_scales[:, None], 0.0)
            if pose.predicted_values == 3:
                score = fast_sigmoid(load_channels(pose.logits, place, own_channel + 2, wanted))
                by_logit = (score - visible.to(tl.float32)) * visibility_scale
                store_channels(gradients, place, own_channel + 2, wanted, by_logit)
            store_channels(gradients, place, own_channel, wanted, slope * x)
            store_channels(gradients, place, own_channel + 1, wanted, slope * y)


def _describe(name: str, task: Task, kept: Kept, settings: Settings) -> tuple[Pose, int, dict[str, Any]]:
    """The kernels' first argument, their number of programs, and their constants."""
    first, (_, count, label_values) = task.logits[0], task.labels[0].shape
    tile, warps = choose(
        name, first.device.index, (*first.shape, first.element_size(), int(first.stride(1) == 1)), _TILES
    )
    levels, maps, programs = describe_tiles(task.logits, task.strides, tile)
    pose = Pose(levels, maps, kept, settings, *map(tl.constexpr, (count, first.shape[1] // count, label_values)))
    # Left to itself, ptxas spills a few registers to fit one more program on a multiprocessor.
    constants = {"KEYPOINTS": min(32, next_power_of_2(count)), "TILE": tile, "num_warps": warps, "maxnreg": 128}
    return pose, programs, constants


def allocate_kept(task: Task, kept: Kept, rules: Rules) -> list[Tensor]:
    """The backward pass needs nothing that the detection loss does not keep."""
    return []


def sum_terms(task: Task, own_kept: Sequence[Tensor], sums: Sums) -> Tensor:
    """The two terms in parts. The task's labels are the contiguous keypoints and sigmas."""
    pose, programs, constants = _describe("keypoint_loss.sums", task, sums.kept, sums.settings)
    own_sums = sums.positives.new_empty((2, programs))
    sum_keypoints[(programs,)](pose, *task.labels, task.labels[0].shape[0], sums.label_errors, own_sums, **constants)
    return own_sums


def backward(task: Task, own_kept: Sequence[Tensor], results: Task, upstream: Upstream) -> None:
    settings, kept, term_gradients, gains = upstream
    pose, programs, constants = _describe("keypoint_loss.gradients", task, kept, settings)
    write_keypoint_gradients[(programs,)](
        pose, *task.labels, describe_maps(results.logits), term_gradients, term_gradients.stride(0), gains, **constants
    )
