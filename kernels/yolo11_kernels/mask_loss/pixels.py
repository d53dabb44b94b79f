"""The two passes over the pixels. A program owns a tile of one image, and meets the anchors whose box reaches it.

It finds them in the image's part of the list and takes them 16 at a time, so that their logits are one small matrix
product with the tile's prototypes. The prototypes' gradient stays in registers until the tile is done. The
coefficients' gradient is a sum over tiles: they add to it in 64-bit fixed point, where the order does not matter.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from yolo11_kernels.assignment.work import BAD_MASK
from yolo11_kernels.cross_entropy import softplus
from yolo11_kernels.exponentials import fast_sigmoid
from yolo11_kernels.levels import (
    Levels,
    Maps,
    Place,
    any_of,
    channel_pointers,
    flagged_positions,
    load_one_channel,
    locate_tile,
    revealed,
    slot_of,
    store_channels,
)
from yolo11_kernels.mask_loss.positives import BOTTOM, INSTANCE, LEFT, RIGHT, TOP, Positives, fact_pointers
from yolo11_kernels.mask_loss.resizing import Size, bilinear, locate_pixels, nearest
from yolo11_kernels.ranks import from_bits

ANCHORS = tl.constexpr(16)
# The unit of the fixed point is an image's largest prototype over this. That leaves room for 2²⁷ pixels.
_FIXED_POINT = tl.constexpr(2.0**36)
# Lifts small factors of a product clear of fp16's subnormal numbers.
_LIFT = tl.constexpr(256.0)


class Scene(NamedTuple):
    prototypes: Maps
    masks: Maps  # As one image, with a channel for each mask.
    positives: Positives
    size: Size  # Of the pixels that the loss is taken over.
    prototype_size: Size | None  # Only where it is another.
    mask_size: Size
    overlap: tl.constexpr
    checks_masks: tl.constexpr  # Whether their values are the targets, and could be NaN.
    channels: tl.constexpr
    padded: tl.constexpr


@triton.jit
def _meeting(positives: Positives, tile: tl.tuple, entry: tl.tensor, end: tl.tensor) -> tl.tensor:
    """One for each entry of the list whose pixels meet the tile's, and zero for the others."""
    left = tl.maximum(tl.load(fact_pointers(positives, LEFT, entry), entry < end, other=0), tile[0])
    top = tl.maximum(tl.load(fact_pointers(positives, TOP, entry), entry < end, other=0), tile[1])
    right = tl.minimum(tl.load(fact_pointers(positives, RIGHT, entry), entry < end, other=0), tile[2])
    bottom = tl.minimum(tl.load(fact_pointers(positives, BOTTOM, entry), entry < end, other=0), tile[3])
    return ((left < right) & (top < bottom)).to(tl.int32)


@triton.jit
def _entries(first_entry: tl.tensor, order: tl.tensor, done: tl.tensor) -> tl.tensor:
    """The next entries that meet the tile, filled up with −1. `order` is the running sum of `_meeting`."""
    position = flagged_positions(order, done, ANCHORS)
    return tl.where(position < order.shape[0], first_entry + position, -1)


@triton.jit
def _load_prototypes(scene: Scene, place: Place) -> tl.tensor:
    """(pixels, channels), in the dtype of the products."""
    channel = tl.arange(0, scene.padded)
    if scene.prototype_size is None:
        wanted = place.mask[:, None] & (channel < scene.channels)[None, :]
        values = tl.load(channel_pointers(scene.prototypes, place, channel), wanted, other=0)
    else:
        values = bilinear(scene.prototypes, scene.prototype_size, place, channel, channel < scene.channels)
    return values.to(scene.positives.coefficients.dtype.element_ty)  # type: ignore[attr-defined]


@triton.jit
def _product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """In fp32, on tensor cores. Three TF32 products give fp32 inputs their full precision."""
    return tl.dot(left, right, input_precision="tf32x3" if left.dtype == tl.float32 else None)


@triton.jit
def _meet(scene: Scene, place: Place, prototypes: tl.tensor, entry: tl.tensor) -> tl.tuple:
    """For (pixels, anchors): the logits, their targets, and which count. Then the anchors' coefficients and scales."""
    positives, exists = scene.positives, entry >= 0
    offsets = entry.to(tl.int64)[:, None] * scene.padded + tl.arange(0, scene.padded)[None, :]
    coefficients = tl.load(positives.coefficients + offsets, exists[:, None], other=0)
    counts = place.column[:, None] >= tl.load(fact_pointers(positives, LEFT, entry), exists, other=0)[None, :]
    counts &= place.row[:, None] >= tl.load(fact_pointers(positives, TOP, entry), exists, other=0)[None, :]
    counts &= place.column[:, None] < tl.load(fact_pointers(positives, RIGHT, entry), exists, other=0)[None, :]
    counts &= place.row[:, None] < tl.load(fact_pointers(positives, BOTTOM, entry), exists, other=0)[None, :]
    instance = tl.load(fact_pointers(positives, INSTANCE, entry), exists, other=0)
    in_mask = nearest(scene.mask_size, place)
    if scene.overlap:
        owner = load_one_channel(scene.masks, in_mask, place.image)
        targets = (owner[:, None] == instance.to(tl.float32)[None, :]).to(tl.float32)
    else:
        targets = tl.load(channel_pointers(scene.masks, in_mask, instance), counts, other=0).to(tl.float32)
    scales = tl.load(positives.scales + entry, exists, other=0)
    return _product(prototypes, tl.trans(coefficients)), targets, counts, coefficients, scales


@triton.jit
def sum_pixels(
    scene: Scene,
    label_errors: tl.tensor,
    sums: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    place, tile = locate_pixels(scene.size, ROWS, COLUMNS)
    start, end = tl.load(scene.positives.starts + place.image), tl.load(scene.positives.starts + place.image + 1)
    total = 0.0
    for first in range(start, end, SCAN):
        meeting = _meeting(scene.positives, tile, first + tl.arange(0, SCAN), end)
        count = tl.sum(meeting, 0)
        if count > 0:
            prototypes, order = _load_prototypes(scene, place), tl.cumsum(meeting, 0)
            losses = tl.zeros((ROWS * COLUMNS, ANCHORS), tl.float32)
            for done in range(0, count, ANCHORS):
                logits, targets, counts, _, scales = _meet(scene, place, prototypes, _entries(first, order, done))
                losses += tl.where(counts, softplus(logits) - logits * targets, 0.0) * scales[None, :]
                if scene.checks_masks:  # noqa: SIM102
                    if any_of(~(tl.abs(targets) < float("inf"))):
                        tl.atomic_or(label_errors, BAD_MASK, sem="relaxed")
            total += tl.sum(losses)
            peak = tl.max(tl.abs(prototypes.to(tl.float32)))
            tl.atomic_max(scene.positives.peaks + place.image, peak.to(tl.int32, bitcast=True), sem="relaxed")
    tl.store(sums + tl.program_id(0), total / (revealed(scene.size.height) * revealed(scene.size.width)).to(tl.float32))


@triton.jit
def _unit(positives: Positives, image: tl.tensor) -> tl.tensor:
    return tl.maximum(from_bits(tl.load(positives.peaks + image)), 1e-20) * (1 / _FIXED_POINT)


@triton.jit
def _upstream(term_gradient: tl.tensor, gain: tl.tensor, normalisers: tl.tensor, size: Size) -> tl.tensor:
    pixels = (revealed(size.height) * revealed(size.width)).to(tl.float32)
    return tl.load(term_gradient) * gain / (tl.load(normalisers + 1) * pixels)


@triton.jit(do_not_specialize_on_alignment=["term_gradient"])
def write_pixel_gradients(
    scene: Scene,
    gradients: Maps,
    term_gradient: tl.tensor,
    gain: tl.tensor,
    normalisers: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """Write the gradient of the (resized) prototypes, and add this tile's part of the coefficients' to `totals`."""
    place, tile = locate_pixels(scene.size, ROWS, COLUMNS)
    start, end = tl.load(scene.positives.starts + place.image), tl.load(scene.positives.starts + place.image + 1)
    channel, by_prototypes = tl.arange(0, scene.padded), tl.zeros((ROWS * COLUMNS, scene.padded), tl.float32)
    per_unit = 1 / (_unit(scene.positives, place.image) * _LIFT)
    for first in range(start, end, SCAN):
        meeting = _meeting(scene.positives, tile, first + tl.arange(0, SCAN), end)
        count = tl.sum(meeting, 0)
        if count > 0:
            prototypes, order = _load_prototypes(scene, place), tl.cumsum(meeting, 0)
            for done in range(0, count, ANCHORS):
                entry = _entries(first, order, done)
                logits, targets, counts, coefficients, scales = _meet(scene, place, prototypes, entry)
                errors = tl.where(counts, (fast_sigmoid(logits) - targets) * _LIFT, 0.0)
                steps = (_product(tl.trans(errors.to(prototypes.dtype)), prototypes) * per_unit).to(tl.int64)
                offsets = entry.to(tl.int64)[:, None] * scene.padded + channel[None, :]
                tl.atomic_add(scene.positives.totals + offsets, steps, (entry >= 0)[:, None], sem="relaxed")
                largest = tl.max(scales, 0)
                shares = (errors * (scales / largest)[None, :]).to(prototypes.dtype)
                by_prototypes += _product(shares, coefficients) * largest
    by_prototypes *= _upstream(term_gradient, gain, normalisers, scene.size) * (1 / _LIFT)
    store_channels(gradients, place, channel, channel < scene.channels, by_prototypes)


@triton.jit(do_not_specialize_on_alignment=["term_gradient"])
def write_coefficient_gradients(
    levels: Levels,
    positives: Positives,
    size: Size,
    gradients: Maps,
    term_gradient: tl.tensor,
    gain: tl.tensor,
    normalisers: tl.tensor,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program owns a tile of cells. Those that are not in the list get zeros."""
    place, channel = locate_tile(levels, TILE), tl.arange(0, PADDED)
    entry = tl.load(positives.entries + slot_of(levels, place), place.mask, other=-1)
    gradient = tl.zeros((TILE, PADDED), tl.float32)
    if any_of(entry >= 0):
        totals = positives.totals + entry.to(tl.int64)[:, None] * PADDED + channel[None, :]
        steps = tl.load(totals, (entry >= 0)[:, None], other=0)
        tl.debug_barrier()
        tl.store(totals, 0, (entry >= 0)[:, None])  # With `retain_graph`, another pass may follow.
        scales = tl.load(positives.scales + entry, entry >= 0, other=0) * _upstream(
            term_gradient, gain, normalisers, size
        )
        gradient = steps.to(tl.float32) * _unit(positives, place.image) * scales[:, None]
    store_channels(gradients, place, channel, channel < CHANNELS, gradient)
