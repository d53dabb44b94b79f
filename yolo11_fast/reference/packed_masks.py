"""Masks with one bit for each pixel, and the twins of the ops that make them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

WORD_BITS = 32
_AT_ONCE = 128  # Masks that are dense at any one time.


class PackedMasks(NamedTuple):
    """Bit b of word w is pixel 32·w + b in reading order. Bits past the last pixel are 0."""

    bits: Tensor  # (masks, ⌈height · width / 32⌉), int32.
    height: int
    width: int

    def dense(self) -> Tensor:
        """(masks, height, width) zeros and ones, in uint8."""
        return unpacked(self.bits)[:, : self.height * self.width].unflatten(1, (self.height, self.width))


def unpacked(bits: Tensor) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits.contiguous().view(torch.uint8)[..., None] >> places).bitwise_and_(1).flatten(1)


def _packed(flags: Tensor) -> Tensor:
    """From (masks, height, width) booleans."""
    flags = functional.pad(flags.flatten(1).byte(), (0, -flags.shape[1] * flags.shape[2] % WORD_BITS))
    places = torch.arange(8, dtype=torch.uint8, device=flags.device)
    return (flags.unflatten(1, (-1, 8)) << places).sum(2, dtype=torch.uint8).view(torch.int32)


def _no_pixels(like: Tensor, masks: int, height: int, width: int) -> Tensor:
    return like.new_zeros(masks, -(-height * width // WORD_BITS), dtype=torch.int32)


def inside_boxes(boxes: Tensor, size: Sequence[int], image_size: Sequence[int]) -> Tensor:
    """(boxes, *size) flags, for xyxy boxes in the pixels of an image of `image_size`."""
    y, x = (torch.arange(length, device=boxes.device) for length in size)
    x1, x2 = (boxes[:, column, None] * (size[1] / image_size[1]) for column in (0, 2))
    y1, y2 = (boxes[:, column, None] * (size[0] / image_size[0]) for column in (1, 3))
    return ((y >= y1) & (y < y2))[:, :, None] & ((x >= x1) & (x < x2))[:, None, :]


def masks_from_prototypes(
    detections: Tensor, coefficients: Tensor, prototypes: Tensor, image_height: int, image_width: int
) -> Tensor:
    height, width = prototypes.shape[2:]
    bits = _no_pixels(detections, len(detections), height, width)
    for image, maps in enumerate(prototypes):
        rows = (detections[:, 0] == image).nonzero()[:, 0]
        with torch.autocast(bits.device.type, enabled=False):
            logits = coefficients[rows] @ maps.flatten(1).to(coefficients.dtype)
        inside = inside_boxes(detections[rows, 2:], (height, width), (image_height, image_width))
        bits[rows] = _packed((logits.unflatten(1, (height, width)) > 0) & inside)
    return bits


def pack_masks(masks: Tensor, owners: Tensor | None, height: int, width: int) -> Tensor:
    """Each row of `owners` is the image of a mask, and its number in that image's map."""
    bits = _no_pixels(masks, len(masks if owners is None else owners), height, width)
    rows = torch.arange(len(masks), device=masks.device)
    if owners is not None:
        rows = torch.isin(owners[:, 0], rows).nonzero()[:, 0]
    for start in range(0, len(rows), _AT_ONCE):
        some = rows[start : start + _AT_ONCE]
        coverage = masks[some] if owners is None else masks[owners[some, 0].long()] == owners[some, 1, None, None]
        if coverage.shape[1:] != (height, width):
            coverage = functional.interpolate(coverage[None].float(), (height, width), mode="bilinear")[0]
        bits[some] = _packed(coverage > 0.5)
    return bits
