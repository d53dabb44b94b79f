"""The shape of a convolution, and its maps as matrices: on the host and on the device."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.launch import INTERPRETING, gpu_of

VECTOR = 8  # Channels in 16 bytes.
MOST_ELEMENTS = 2**31 - 2**24  # Offsets are 32-bit, with room for a last tile.
MOST_UNALIGNED_INPUTS = 7  # An image's few channels are worth reading one by one.


class Geometry(NamedTuple):
    """Of a convolution that pads by half its size. Height and width are the input's."""

    batch: int
    inputs: int
    height: int
    width: int
    outputs: int
    size: int
    stride: int
    groups: int

    @property
    def out_size(self) -> tuple[int, int]:
        return (self.height - 1) // self.stride + 1, (self.width - 1) // self.stride + 1

    @property
    def positions(self) -> int:
        """Of the output."""
        return self.batch * self.out_size[0] * self.out_size[1]

    @property
    def depth(self) -> int:
        """The number of products in one output value."""
        return self.size**2 * self.inputs // self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1


def obstacle(geometry: Geometry, x: Tensor, weight: Tensor) -> str | None:
    """Why no kernel here can take this convolution, or None. `weight` has the dtype to compute in."""
    if weight.element_size() != 2 or (INTERPRETING and weight.dtype == torch.bfloat16):
        return "it is not in half precision"
    if gpu_of(x).capability < 80:
        return "Triton uses no tensor cores on this GPU"
    shape = geometry.size, geometry.stride
    if geometry.is_depthwise:
        if shape != (3, 1) or not geometry.groups == geometry.inputs == geometry.outputs:
            return "it has groups, and is not a depthwise 3×3 convolution of stride 1"
    elif shape not in ((1, 1), (3, 1), (3, 2)):
        return "it is neither 1×1 with stride 1 nor 3×3 with stride 1 or 2"
    elif not weight.is_contiguous(memory_format=torch.channels_last):
        return "its weight is not channels-last"
    if max(geometry.batch * x.stride(0), 4 * geometry.positions, geometry.positions * geometry.outputs) > MOST_ELEMENTS:
        return "a map has too many elements for 32-bit offsets"
    is_image = shape[0] == 3 and geometry.inputs <= MOST_UNALIGNED_INPUTS and not geometry.is_depthwise
    if is_image and x.stride(2) == geometry.width * x.stride(3):
        return None
    return None if is_vectorised(x) else "its input is not channels-last in multiples of 8"


def is_matrix(image: Tensor) -> bool:
    """Whether channels are dense, positions are evenly spaced, and 32 bits reach them all."""
    batch, channels, height, width = image.shape
    between_images, between_channels, between_rows, _ = image.stride()
    step = _position_stride(image)
    return (
        (channels == 1 or between_channels == 1)
        and (height == 1 or between_rows == width * step)
        and (batch == 1 or between_images == height * width * step)
        and batch * height * width * step <= MOST_ELEMENTS
    )


def _position_stride(image: Tensor) -> int:
    return image.stride(3 if image.shape[3] > 1 else 2 if image.shape[2] > 1 else 0)


def is_vectorised(image: Tensor) -> bool:
    return is_matrix(image) and not (image.shape[1] | _position_stride(image) | image.storage_offset()) % VECTOR


def vector_of(*images: Tensor) -> int:
    return VECTOR if all(map(is_vectorised, images)) else 1


def matrix(image: Tensor, vector: int) -> tuple[Tensor, int]:
    """As `row_stride` takes it. Triton learns of an argument only whether it divides by 16, so strides go doubled."""
    return image, _position_stride(image) * (2 if vector > 1 else 1)


def window_source(image: Tensor, vector: int) -> tuple[Tensor | int, ...]:
    """As `window_rows` takes it. Read one by one, channels may lie anywhere."""
    return matrix(image, vector) if vector > 1 or is_matrix(image) else (image, image.stride(3), *image.stride()[:2])


@triton.jit
def row_stride(operand: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    return operand[1] if VECTOR == 1 else operand[1] // (2 * VECTOR) * VECTOR


@triton.jit
def tile_of(operand: tl.tuple, position: tl.tensor, channel: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return operand[0] + (position * row_stride(operand, VECTOR))[:, None] + channel[None, :]


@triton.jit
def window_rows(
    source: tl.tuple, position: tl.tensor, sizes: tl.tuple, TAPS: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each position: the offset of its window's centre, and a bit for each tap that lies inside the image.

    A window of TAPS × TAPS starts one before its centre if TAPS is 3, and else at it.
    """
    positions, height, width, source_height, source_width, stride = sizes
    if TAPS == 1:
        offset, inside = position * row_stride(source, VECTOR), 1
    else:
        row = (position.to(tl.uint32) // width.to(tl.uint32)).to(tl.int32)
        image = (row.to(tl.uint32) // height.to(tl.uint32)).to(tl.int32)
        y, x = (row - image * height) * stride, (position - row * width) * stride
        if len(source) == 2:
            offset = ((image * source_height + y) * source_width + x) * row_stride(source, VECTOR)
        else:
            offset = image * source[2] + (y * source_width + x) * source[1]
        if TAPS == 3:
            across = tl.where(x > 0, 1, 0) + tl.where(x + 1 < source_width, 6, 2)
            down = tl.where(y > 0, 1, 0) + tl.where(y + 1 < source_height, 72, 8)
        else:
            across, down = tl.where(x + 1 < source_width, 3, 1), tl.where(y + 1 < source_height, 5, 1)
        inside = across * down
    return offset, tl.where(position < positions, inside, 0)


@triton.jit
def split_columns(column: tl.tensor, vectors: tl.tensor, VECTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which run of `vectors` vectors a column is in, and its channel. The compiler sees that vectors stay whole."""
    run = column // VECTOR // vectors
    return run, column - run * vectors * VECTOR


@triton.jit
def window_columns(
    source: tl.tuple, column: tl.tensor, vectors: tl.tensor, sizes: tl.tuple, TAPS: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each column, which is a channel at a tap: its offset from the window's centre, and its tap's bit."""
    if TAPS == 1:
        offset, bit = column, tl.where(column < vectors * VECTOR, 1, 0)
    else:
        tap, channel = split_columns(column, vectors, VECTOR)
        before: tl.constexpr = (TAPS - 1) // 2
        offset = ((tap // TAPS - before) * sizes[4] + tap % TAPS - before) * row_stride(source, VECTOR)
        offset += channel if len(source) == 2 else channel * source[3]
        bit = tl.where(tap < TAPS * TAPS, 1 << tap, 0)
    return offset, bit


@triton.jit
def load_windows(source: tl.tuple, rows: tl.tuple, columns: tl.tuple) -> tl.tensor:
    """A tile of the matrix whose rows are the windows. Padding is zero."""
    inside = (rows[1][:, None] & columns[1][None, :]) != 0
    return tl.load(source[0] + (rows[0][:, None] + columns[0][None, :]), inside, other=0.0)
