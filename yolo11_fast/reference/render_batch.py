"""The twin of `ops.render_batch`. It works sample by sample, so that its memory does not grow with the batch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

GREY = 114
# Coordinates past this, and NaN, are outside every canvas.
FAR = 2.0**22


def render_batch(
    pool: Tensor,
    tiles: Tensor,
    layers: Tensor,
    finishes: Tensor,
    shape: tuple[int, int, int],
    dtype: torch.dtype = torch.float32,
    memory_format: torch.memory_format = torch.contiguous_format,
    stencils: Tensor | None = None,
    pastes: Tensor | None = None,
) -> Tensor:
    channels, height, width = shape
    images = torch.empty((len(tiles), *shape), dtype=dtype, device=pool.device, memory_format=memory_format)
    columns = torch.arange(width, dtype=torch.float32, device=pool.device)
    rows = torch.arange(height, dtype=torch.float32, device=pool.device)[:, None]
    for sample, finish in enumerate(finishes):
        x = torch.where(finish[0] != 0, width - 1 - columns, columns)
        y = torch.where(finish[1] != 0, height - 1 - rows, rows)
        levels = torch.full(shape, GREY, dtype=torch.float32, device=pool.device)
        for index, layer in enumerate(layers[sample]):
            opacity, left, top, right, bottom = layer[9:]
            paste = None if stencils is None or pastes is None else (stencils, pastes[sample, index])
            warped = _warp(partial(_canvas, pool, tiles[sample, index], paste, channels), layer[:9].view(3, 3), x, y)
            shown = (opacity > 0) & (x >= left) & (x < right) & (y >= top) & (y < bottom)
            levels = torch.where(shown, (levels + opacity * (warped - levels)).floor(), levels)
        if channels == 3:
            levels = torch.where(finish[3] != 0, _recolour(levels, finish[4:]), levels)
            levels = torch.where(finish[2] != 0, levels.flip(0), levels)
        images[sample] = levels if dtype == torch.uint8 else levels * (1 / 255)
    return images


def _warp(canvas: Callable[[Tensor, Tensor], Tensor], matrix: Tensor, x: Tensor, y: Tensor) -> Tensor:
    projected = torch.stack([row[0] * x + (row[1] * y + row[2]) for row in matrix])
    source = projected[:2] / projected[2]
    source = torch.where(source.abs() < FAR, source, -FAR)
    (column, row), (across, down) = source.floor().long(), source - source.floor()

    def along(line: Tensor) -> Tensor:
        left, right = canvas(column, line), canvas(column + 1, line)
        return left + across * (right - left)

    upper, lower = along(row), along(row + 1)
    return (upper + down * (lower - upper) + 0.5).floor()


def _pasted_columns(stencils: Tensor, paste: Tensor, column: Tensor, row: Tensor) -> Tensor:
    start, pitch, left, top, right, bottom, mirror = paste
    address = start + (row - top) * pitch + (column - left) // 8
    inside = (column >= left) & (column < right) & (row >= top) & (row < bottom)
    inside &= (address >= 0) & (address < len(stencils))
    bits = stencils[torch.where(inside, address, 0)].long() >> (column - left) % 8
    return torch.where(inside & (bits % 2 == 1), mirror - column, column)


def _canvas(
    pool: Tensor, tiles: Tensor, paste: tuple[Tensor, Tensor] | None, channels: int, column: Tensor, row: Tensor
) -> Tensor:
    column = column if paste is None else _pasted_columns(*paste, column, row)
    address = torch.full_like(column, -1)
    for start, pitch, left, top, right, bottom in tiles:
        inside = (column >= left) & (column < right) & (row >= top) & (row < bottom)
        address = torch.where(inside, start + (row - top) * pitch + (column - left) * channels, address)
    in_pool = (address >= 0) & (address <= len(pool) - channels)
    planes = torch.arange(channels, device=pool.device)[:, None, None]
    return torch.where(in_pool, pool[torch.where(in_pool, address, 0) + planes], GREY).float()


def _recolour(levels: Tensor, gains: Tensor) -> Tensor:
    """Through OpenCV's 8-bit HSV, whose hue has 180 steps, and back."""
    blue, green, red = levels.int()
    value = levels.amax(0).int()
    spread = value - levels.amin(0).int()
    turn = torch.where(value == green, blue - red + 2 * spread, red - green + 4 * spread)
    turn = torch.where(value == red, green - blue, turn)
    stretch, saturation_shift, value_shift = gains[3:] if len(gains) > 3 else (0.0, 0.0, 0.0)
    hue = _scaled_quotient(turn, spread, 30) % 180
    hue = hue + (hue * stretch).floor().int() + gains[0].int()
    saturation = (_scaled_quotient(spread, value, 255) * gains[1] + saturation_shift).clamp(0, 255).int() * (spread > 0)
    value = (value * gains[2] + value_shift).clamp(0, 255).int()
    phase = torch.stack((hue + 30, hue + 90, hue + 150)) % 180
    ramp = torch.minimum(phase, 120 - phase).clamp(0, 30)
    return (value * (30 * 255 - saturation * ramp) // (30 * 255)).float()


def _scaled_quotient(numerator: Tensor, denominator: Tensor, scale: int) -> Tensor:
    """scale · numerator / denominator, rounded as OpenCV's 12-bit reciprocals round it."""
    denominator = denominator.clamp(min=1)
    return (numerator * ((scale * 4096 + denominator // 2) // denominator) + 2048) // 4096
