"""Addressing an image of any strides as a matrix with one row for each position, in reading order."""

import torch
import triton
import triton.language as tl


def position_strides(image: torch.Tensor) -> tuple[int, ...]:
    """Strides of batch, channel and position, then the gap after each row of pixels, but only if there is one."""
    batch, channel, row, column = image.stride()
    height, width = image.shape[2:]
    if width == 1:
        return batch, channel, row
    gap = row - width * column
    return (batch, channel, column, gap) if gap and height > 1 else (batch, channel, column)


def image_obstacle(image: torch.Tensor, growth: int = 1) -> str | None:
    """Offsets between images are 64-bit, and those within one 32-bit. The op's result is `growth` times as large."""
    _, channels, height, width = image.shape
    span = channels * image.stride(1) + height * image.stride(2) + width * image.stride(3)
    too_large = max(span, growth * channels * height * width) >= 2**30
    return "one image spans 2³⁰ elements or more" if too_large else None


@triton.jit
def offsets_of(strides: tl.tuple, position: tl.tensor, channel: tl.tensor, width: tl.tensor) -> tl.tensor:
    """A (position, channel) block of offsets from the start of an image."""
    along_image = position * strides[2]
    if len(strides) == 4:
        along_image += position // width * strides[3]
    return along_image[:, None] + channel[None, :] * strides[1]
