"""The assigned anchors as one list, in the order of images and anchors, with all that pixels ask of them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from yolo11_kernels.assignment.work import BAD_MASK, load_image, load_target
from yolo11_kernels.detection_loss.head import Kept, Settings
from yolo11_kernels.levels import (
    Levels,
    Maps,
    anchor_count,
    any_of,
    load_channels,
    locate_block,
    locate_flagged,
    revealed,
    slot_of,
)

# The rows of `Positives.facts`. The first four are the pixels that the label's box covers, without RIGHT and BOTTOM.
LEFT, TOP, RIGHT, BOTTOM, INSTANCE, FACTS = map(tl.constexpr, range(6))
_COPIED_AT_ONCE = tl.constexpr(16)


class Positives(NamedTuple):
    entries: torch.Tensor  # (B, A) int32: each anchor's place in the list, or −1.
    starts: torch.Tensor  # (B + 1,) int32: where each image's part of the list starts.
    facts: torch.Tensor  # (FACTS, capacity) int32. INSTANCE is the label's number in its image's mask, or else its row.
    scales: torch.Tensor  # (capacity,): one over the area of the label's box, as a share of the image's.
    coefficients: torch.Tensor  # (capacity, channels padded with zeros), in the dtype of the products.
    peaks: torch.Tensor  # (B,) int32: the bits of the largest magnitude of a prototype that an image has used.
    totals: torch.Tensor  # Like `coefficients`, in int64: their gradient's sums. Zero outside a backward pass.
    capacity: int  # Disguised.


@triton.jit
def fact_pointers(positives: Positives, fact: tl.constexpr, entry: tl.tensor) -> tl.tensor:
    return positives.facts + revealed(positives.capacity).to(tl.int64) * fact + entry


@triton.jit(do_not_specialize=["labels", "mask_rows", "overlap"])
def number_instances(
    targets: tl.tensor,
    instances: tl.tensor,
    label_errors: tl.tensor,
    labels: tl.tensor,
    mask_rows: tl.tensor,
    overlap: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each image. In one mask for the image, its labels are 1, 2, … in the order of their rows."""
    counted = labels * 0
    for first in range(0, labels, BLOCK):
        row = first + tl.arange(0, BLOCK)
        is_own = load_image(targets, row, row < labels) == tl.program_id(0)
        numbers = counted + tl.cumsum(is_own.to(tl.int32), 0)
        tl.store(instances + row, tl.where(overlap > 0, numbers, tl.where(row < mask_rows, row, -1)), is_own)
        if (overlap == 0) & any_of(is_own & (row >= mask_rows)):
            tl.atomic_or(label_errors, BAD_MASK, sem="relaxed")
        counted = tl.max(numbers, 0)


@triton.jit
def _first_pixel_from(share: tl.tensor, pixels: tl.tensor, is_rounded: tl.tensor) -> tl.tensor:
    edge = tl.minimum(tl.maximum(share * pixels, 0.0), pixels)
    # Floats above 2²³ are whole numbers, so this sum rounds as `torch.round` does, halves to even.
    return tl.where(is_rounded, (edge + 8388608.0) - 8388608.0, tl.ceil(edge)).to(tl.int32)


@triton.jit(do_not_specialize_on_alignment=["counts"])
def list_positives(
    levels: Levels,
    coefficients: Maps,
    kept: Kept,
    settings: Settings,
    positives: Positives,
    counts: tl.tensor,
    instances: tl.tensor,
    size: tl.tuple,
    rounded_below: tl.tensor,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each block of anchors, of which `counts` says how many are assigned. `size` is height and width."""
    place = locate_block(levels, BLOCK)
    row = tl.load(kept.assigned + slot_of(levels, place), place.mask, other=-1)
    order = tl.cumsum((row >= 0).to(tl.int32), 0)
    count, entry = tl.max(order, 0), tl.full((BLOCK,), -1, tl.int32)
    first_anchor, is_last = tl.min(place.anchor, 0), tl.program_id(0) == tl.num_programs(0) - 1
    if (count > 0) | (first_anchor == 0) | is_last:
        blocks = (anchor_count(levels) + BLOCK - 1) // BLOCK
        image_start = tl.program_id(0) - tl.program_id(0) % blocks
        earlier, in_image = tl.zeros((4 * BLOCK,), tl.int32), tl.zeros((4 * BLOCK,), tl.int32)
        for first in range(0, image_start + blocks, 4 * BLOCK):
            program = first + tl.arange(0, 4 * BLOCK)
            assigned = tl.load(counts + program, program < image_start + blocks, other=0).to(tl.int32)
            earlier += tl.where(program < tl.program_id(0), assigned, 0)
            in_image += tl.where(program >= image_start, assigned, 0)
        start, is_rounded = tl.sum(earlier, 0), tl.sum(in_image, 0) < rounded_below
        tl.store(positives.starts + place.image, start, first_anchor == 0)
        tl.store(positives.peaks + place.image, 0, first_anchor == 0)
        tl.store(positives.starts + place.image + 1, start + count, is_last)

        entry = tl.where(row >= 0, start + order - 1, -1)
        corners = load_target(kept.targets, row, row >= 0, 4)[0]
        # A pixel on a box's edge is in or out by the rounding of these, so they are divided as PyTorch divides.
        width, height = tl.cast(settings.width, tl.float32), tl.cast(settings.height, tl.float32)
        left, right = tl.div_rn(corners[0], width), tl.div_rn(corners[2], width)
        top, bottom = tl.div_rn(corners[1], height), tl.div_rn(corners[3], height)
        shares, instance = (left, top, right, bottom), tl.load(instances + row, row >= 0, other=-1)
        has_pixels = (instance >= 0) & (left < right) & (top < bottom)
        for side in tl.static_range(4):
            pixel = _first_pixel_from(shares[side], revealed(size[1 - side % 2]).to(tl.float32), is_rounded)
            tl.store(fact_pointers(positives, side, entry), tl.where(has_pixels, pixel, 0), row >= 0)
        tl.store(fact_pointers(positives, INSTANCE, entry), instance, row >= 0)
        tl.store(positives.scales + entry, 1 / tl.where(has_pixels, (right - left) * (bottom - top), 1.0), row >= 0)

        channel = tl.arange(0, PADDED)
        for done in range(0, count, _COPIED_AT_ONCE):
            turn = done + tl.arange(0, _COPIED_AT_ONCE)
            chosen = locate_flagged(levels, place, order, done, _COPIED_AT_ONCE)
            values = load_channels(coefficients, chosen, channel, channel < CHANNELS)
            offsets = (start + turn).to(tl.int64)[:, None] * PADDED + channel[None, :]
            tl.store(positives.coefficients + offsets, values, chosen.mask[:, None])
            tl.store(positives.totals + offsets, 0, chosen.mask[:, None])
    tl.store(positives.entries + slot_of(levels, place), entry, place.mask)
