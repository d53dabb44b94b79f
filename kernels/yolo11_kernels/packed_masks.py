"""Masks with one bit for each pixel: bit b of word w is pixel 32·w + b in reading order, and bits past the end are 0.

    from prototypes     bit = coefficients · prototypes[image, :, pixel] > 0, and the pixel lies in the detection's box
    from dense masks    bit = bilinear(mask)[pixel] > ½, where the mask may be one number's pixels in a map of numbers

A mask's logits exist only in registers. The bytes that move are the prototypes or dense masks, and pixels / 8 a mask.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.bilinear import neighbours
from yolo11_kernels.choices import choose
from yolo11_kernels.launch import cdiv, on_device_of
from yolo11_kernels.match_detections.claims import image_of
from yolo11_kernels.positions import offsets_of, position_strides
from yolo11_kernels.rounding import rounded_product

TABLE_COLUMNS = tl.constexpr(6)
DEPTH = tl.constexpr(16)  # Prototypes in one step of the product.


class Block(NamedTuple):
    """What one program owns."""

    masks: int
    pixels: int
    warps: int


PRODUCT_BLOCKS = (Block(32, 128, 4), Block(64, 128, 8), Block(32, 256, 8), Block(16, 256, 4))
PACKING_BLOCKS = (Block(1, 1024, 4), Block(1, 2048, 8), Block(1, 512, 4))


@triton.jit
def _store_bits(
    bits: tl.tensor, row: tl.tensor, exists: tl.tensor, first_pixel: tl.tensor, pixels: tl.tensor, flags: tl.tensor
) -> None:
    """`flags` is (masks, pixels)."""
    WORDS: tl.constexpr = flags.shape[1] // 32
    places = tl.reshape(flags.to(tl.int32), (flags.shape[0], WORDS, 32)) << tl.arange(0, 32)[None, None, :]
    word, words = (first_pixel // 32 + tl.arange(0, WORDS))[None, :], tl.cdiv(pixels, 32)
    tl.store(bits + row.to(tl.int64)[:, None] * words + word, tl.xor_sum(places, 2), exists[:, None] & (word < words))


@triton.jit(do_not_specialize=["detection_count", "images", "width"])
def masks_of_detections(
    detections: tl.tensor,
    coefficients: tl.tensor,
    prototypes: tl.tensor,
    strides: tl.tuple,
    bits: tl.tensor,
    x_ratio: tl.tensor,
    y_ratio: tl.tensor,
    detection_count: tl.tensor,
    images: tl.tensor,
    depth: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    MASKS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Neighbouring programs share their pixels, so they find the prototypes in L2."""
    tiles = tl.cdiv(detection_count, MASKS)
    row, first_pixel = tl.program_id(0) % tiles * MASKS + tl.arange(0, MASKS), tl.program_id(0) // tiles * PIXELS
    exists, pixel = row < detection_count, first_pixel + tl.arange(0, PIXELS)
    image = image_of(detections, row, exists, images, TABLE_COLUMNS)
    box = detections + row * TABLE_COLUMNS + 2
    x1, x2 = tl.load(box, exists, other=0.0) * x_ratio, tl.load(box + 2, exists, other=0.0) * x_ratio
    y1, y2 = tl.load(box + 1, exists, other=0.0) * y_ratio, tl.load(box + 3, exists, other=0.0) * y_ratio

    positive = tl.zeros((MASKS, PIXELS), tl.int1)
    current = tl.min(tl.where(image >= 0, image, images))
    while current < images:  # Once or twice, if detections come image by image.
        logits, own = tl.zeros((MASKS, PIXELS), tl.float32), (image == current)[:, None]
        for first in range(0, depth, DEPTH):
            channel = first + tl.arange(0, DEPTH)
            real = (channel < depth)[None, :]
            weights = tl.load(
                coefficients + row.to(tl.int64)[:, None] * depth + channel[None, :], own & real, other=0.0
            )
            maps = prototypes + current.to(tl.int64) * strides[0] + offsets_of(strides, pixel, channel, width)
            maps = tl.load(maps, (pixel < pixels)[:, None] & real, other=0.0).to(tl.float32)
            # In fp32 and in order, as a plain matrix product is. Tensor cores would round more logits across zero.
            logits = tl.dot(weights, tl.trans(maps), logits, input_precision="ieee")
        positive |= own & (logits > 0)
        current = tl.min(tl.where(image > current, image, images))

    x, y = (pixel % width).to(tl.float32)[None, :], (pixel // width).to(tl.float32)[None, :]
    inside = (x >= x1[:, None]) & (x < x2[:, None]) & (y >= y1[:, None]) & (y < y2[:, None])
    _store_bits(bits, row, exists, first_pixel, pixels, positive & inside)


@triton.jit
def _coverage(pointers: tl.tensor, inside: tl.tensor, number: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, inside, other=0).to(tl.float32)
    return values if number is None else (inside & (values == number)).to(tl.float32)


@triton.jit
def _blend(first: tl.tensor, second: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.fma(1 - share, first, rounded_product(share, second))


@triton.jit(do_not_specialize=["sources", "source_height", "source_width", "pixels", "width"])
def pack_dense_masks(
    masks: tl.tensor,
    strides: tl.tuple,
    owners: tl.tensor,  # (masks, 2): the image of each, and its number in that image's map. Or None.
    bits: tl.tensor,
    scales: tl.tuple,  # Rows and columns of the source for each of the result, or None if they are the same.
    sources: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    PIXELS: tl.constexpr,
) -> None:
    chunks = tl.cdiv(pixels, PIXELS)
    row, first_pixel = tl.program_id(0) // chunks, tl.program_id(0) % chunks * PIXELS
    pixel = first_pixel + tl.arange(0, PIXELS)
    if owners is None:
        source, number = row, None
    else:
        source, number = image_of(owners, row, True, sources, 2), tl.load(owners + 2 * row + 1)
    masks += source.to(tl.int64) * strides[0]
    inside, y, x = tl.where(source >= 0, pixel < pixels, False), pixel // width, pixel % width
    if scales is None:
        coverage = _coverage(masks + y * strides[1] + x * strides[2], inside, number)
    else:
        top, bottom, down = neighbours(y, scales[0], source_height)
        left, right, across = neighbours(x, scales[1], source_width)
        upper, lower, left, right = (
            masks + top * strides[1],
            masks + bottom * strides[1],
            left * strides[2],
            right * strides[2],
        )
        coverage = _blend(
            _blend(_coverage(upper + left, inside, number), _coverage(upper + right, inside, number), across),
            _blend(_coverage(lower + left, inside, number), _coverage(lower + right, inside, number), across),
            down,
        )
    one = tl.full((1,), True, tl.int1)
    _store_bits(bits, row + tl.zeros((1,), tl.int32), one, first_pixel, pixels, (coverage > 0.5)[None, :])


def allocate_bits(like: Tensor, masks: int, height: int, width: int) -> Tensor:
    return like.new_empty(masks, cdiv(height * width, 32), dtype=torch.int32)


def masks_from_prototypes(
    detections: Tensor, coefficients: Tensor, prototypes: Tensor, image_height: int, image_width: int
) -> Tensor:
    """`detections` and `coefficients` are contiguous fp32."""
    (images, depth, height, width), count = prototypes.shape, len(detections)
    bits = allocate_bits(detections, count, height, width)
    key = (depth, prototypes.element_size(), int(prototypes.stride(1) == 1))
    block = choose("masks_from_prototypes", bits.device.index, key, PRODUCT_BLOCKS)
    with on_device_of(bits):
        masks_of_detections[(cdiv(count, block.masks) * cdiv(height * width, block.pixels),)](
            detections, coefficients, prototypes, position_strides(prototypes), bits,
            width / image_width, height / image_height, count, images, depth, height * width, width,
            MASKS=block.masks, PIXELS=block.pixels, num_warps=block.warps, num_stages=1,
        )  # fmt: skip
    return bits


def pack_masks(masks: Tensor, owners: Tensor | None, height: int, width: int) -> Tensor:
    """`owners` is contiguous fp32."""
    sources, source_height, source_width = masks.shape
    bits = allocate_bits(masks, sources if owners is None else len(owners), height, width)
    resized = (source_height, source_width) != (height, width)
    block = choose("pack_masks", bits.device.index, (masks.element_size(), int(resized)), PACKING_BLOCKS)
    with on_device_of(bits):
        pack_dense_masks[(len(bits) * cdiv(height * width, block.pixels),)](
            masks, masks.stride(), owners, bits, (source_height / height, source_width / width) if resized else None,
            sources, source_height, source_width, height * width, width,
            PIXELS=block.pixels, num_warps=block.warps, enable_fp_fusion=False,
        )  # fmt: skip
    return bits
