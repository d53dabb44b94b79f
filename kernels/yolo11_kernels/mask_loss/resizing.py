"""Tiles of pixels, and reading a map of another size at them, as `torch.nn.functional.interpolate` would resize it."""

from typing import NamedTuple

import triton
import triton.language as tl

from yolo11_kernels.bilinear import neighbours
from yolo11_kernels.levels import Maps, Place, disguised, load_channels, revealed, store_channels


class Size(NamedTuple):
    height: int  # Disguised.
    width: int
    # How many of this map's pixels make one of those that the loss is taken over.
    row_scale: float
    column_scale: float

    @staticmethod
    def of(shape: tuple[int, ...], loss_shape: tuple[int, ...]) -> "Size":
        height, width = disguised(shape)
        return Size(height, width, shape[0] / loss_shape[0], shape[1] / loss_shape[1])


@triton.jit
def _pixels(size: Size, image: tl.tensor, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> Place:
    cell = row * revealed(size.width) + column
    return Place(image, image * 0, cell, cell, row, column, image * 0, mask)


@triton.jit
def locate_pixels(size: Size, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's pixels in a grid of batch × tiles programs, and their left, top, right and bottom."""
    height, width = revealed(size.height), revealed(size.width)
    across, down = (width + COLUMNS - 1) // COLUMNS, (height + ROWS - 1) // ROWS
    left, top = tl.program_id(0) % across * COLUMNS, tl.program_id(0) // across % down * ROWS
    row, column = top + tl.arange(0, ROWS * COLUMNS) // COLUMNS, left + tl.arange(0, ROWS * COLUMNS) % COLUMNS
    image = (tl.program_id(0) // (across * down)).to(tl.int64)
    return _pixels(size, image, row, column, (row < height) & (column < width)), (left, top, left + COLUMNS, top + ROWS)


@triton.jit
def nearest(size: Size, place: Place) -> Place:
    """The pixels of a map of `size` that stand for those of `place`, in its first image."""
    row = tl.minimum((place.row.to(tl.float32) * size.row_scale).to(tl.int32), revealed(size.height) - 1)
    column = tl.minimum((place.column.to(tl.float32) * size.column_scale).to(tl.int32), revealed(size.width) - 1)
    return _pixels(size, place.image * 0, row, column, place.mask)


@triton.jit
def bilinear(maps: Maps, size: Size, place: Place, channel: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """(pixels, channels) in fp32, from maps of `size`."""
    top, bottom, down = neighbours(place.row, size.row_scale, revealed(size.height))
    left, right, across = neighbours(place.column, size.column_scale, revealed(size.width))
    rows, columns, row_weights, column_weights = (top, bottom), (left, right), (1 - down, down), (1 - across, across)
    values = tl.zeros((place.row.shape[0], channel.shape[0]), tl.float32)
    for corner in tl.static_range(4):
        source = _pixels(size, place.image, rows[corner // 2], columns[corner % 2], place.mask)
        weight = row_weights[corner // 2] * column_weights[corner % 2]
        values += load_channels(maps, source, channel, wanted) * weight[:, None]
    return values


@triton.jit
def _reader(source: tl.tensor, step: tl.tensor, scale: tl.tensor, length: tl.tensor, resized: tl.tensor) -> tl.tuple:
    """The `step`-th resized pixel that may have read `source`, and the weight with which it did."""
    index = tl.floor((source.to(tl.float32) - 0.5) / scale - 0.5).to(tl.int32) + step
    first, second, share = neighbours(index, scale, length)
    weight = tl.where(first == source, 1 - share, 0.0) + tl.where(second == source, share, 0.0)
    return index, tl.where((index >= 0) & (index < resized), weight, 0.0)


@triton.jit
def gather_gradients(
    resized_gradients: Maps,
    resized_size: Size,
    gradients: Maps,
    size: Size,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The backward pass of `bilinear`. Each pixel gathers from those that read it, so nothing is added atomically."""
    place, channel = locate_pixels(size, ROWS, COLUMNS)[0], tl.arange(0, PADDED)
    total = tl.zeros((ROWS * COLUMNS, PADDED), tl.float32)
    for down in range(tl.cast(2 / size.row_scale, tl.int32) + 3):
        row, row_weight = _reader(place.row, down, size.row_scale, revealed(size.height), revealed(resized_size.height))
        for along in range(tl.cast(2 / size.column_scale, tl.int32) + 3):
            column, column_weight = _reader(
                place.column, along, size.column_scale, revealed(size.width), revealed(resized_size.width)
            )
            weight = row_weight * column_weight
            source = _pixels(resized_size, place.image, row, column, place.mask & (weight > 0))
            total += load_channels(resized_gradients, source, channel, channel < CHANNELS) * weight[:, None]
    store_channels(gradients, place, channel, channel < CHANNELS, total)
