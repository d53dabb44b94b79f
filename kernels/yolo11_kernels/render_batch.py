"""Renders a batch of augmented images from a pool of 8-bit images, in one pass.

    canvas[layer] = up to four tiles of the pool on grey, and its own mirror image where the layer's stencil is set
    warped[layer](x, y) = round(bilinear(canvas[layer], matrix[layer] · (x, y, 1)))
    mixed = floor(mixed + opacity · (warped[layer] − mixed)) inside the layer's window, layer by layer
    images = flips(channel order(HSV gains(mixed))) / 255

    pool      (bytes,) uint8                   images of height × width × channels, anywhere in it
    tiles     (batch, layers, 4, 6) int64      first byte, bytes per row, left, top, right, bottom
    layers    (batch, layers, 14) float32      3×3 matrix, opacity, left, top, right, bottom
    finishes  (batch, 10) float32              flip x, flip y, swap channels, HSV on, hue shift, saturation gain, value
                                               gain, hue stretch, saturation shift, value shift
    stencils  (bytes,) uint8 or None           rows of bits, the lowest bit first
    pastes    (batch, layers, 7) int64 or None first byte, bytes per row, left, top, right, bottom, mirror of column 0
    images    (batch, channels, height, width) any strides

A program owns a patch of one image and up to three channels. No canvas exists in memory: each of a pixel's four taps
finds its own tile, so seams blend as they would on one. At 640 px an image reads about 1.2 MB and writes 2.5 MB in
fp16. The taps are single bytes, which L1 serves, so instructions bound the kernel before memory does.
"""

import torch
import triton
import triton.language as tl

from yolo11_kernels.launch import cdiv, on_device_of
from yolo11_kernels.rounding import rounded_product

MAX_BATCH = 65535  # The grid's second axis.

GREY = tl.constexpr(114)
NOWHERE = tl.constexpr(-(2**31))
# Coordinates past this, and NaN, are outside every canvas; int32 holds those within it.
FAR = tl.constexpr(4194304.0)
# Rows and columns. A warp writes a run of a row, and under any rotation the patch reads few cache lines.
PATCH_SHAPE = (16, 32)


@triton.jit
def _source_coordinate(matrix_row: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    from_x, from_y = rounded_product(tl.load(matrix_row), x), rounded_product(tl.load(matrix_row + 1), y)
    return from_x + (from_y + tl.load(matrix_row + 2))


@triton.jit
def _split(coordinate: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    coordinate = tl.where(tl.abs(coordinate) < FAR, coordinate, -FAR)
    whole = tl.floor(coordinate)
    return whole.to(tl.int32), coordinate - whole


@triton.jit
def _find_taps(tiles: tl.tensor, column: tl.tensor, row: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """Where in the pool the canvas pixel at (column, row) and its three neighbours lie; negative for grey."""
    upper_left = tl.full(column.shape, NOWHERE, tl.int64)
    upper_right, lower_left, lower_right = upper_left, upper_left, upper_left
    for tile in tl.static_range(4):
        fields = tiles + 6 * tile
        pitch = tl.load(fields + 1).to(tl.int32)
        left, top = tl.load(fields + 2).to(tl.int32), tl.load(fields + 3).to(tl.int32)
        width = tl.maximum(tl.load(fields + 4).to(tl.int32) - left, 0).to(tl.uint32)
        height = tl.maximum(tl.load(fields + 5).to(tl.int32) - top, 0).to(tl.uint32)
        # Unsigned, one comparison checks both ends.
        across, down = column - left, row - top
        has_left, has_right = across.to(tl.uint32) < width, (across + 1).to(tl.uint32) < width
        has_upper, has_lower = down.to(tl.uint32) < height, (down + 1).to(tl.uint32) < height
        offset = down * pitch + across * CHANNELS
        upper, lower = tl.load(fields) + offset, tl.load(fields) + (offset + pitch)
        upper_left = tl.where(has_upper & has_left, upper, upper_left)
        upper_right = tl.where(has_upper & has_right, upper, upper_right)
        lower_left = tl.where(has_lower & has_left, lower, lower_left)
        lower_right = tl.where(has_lower & has_right, lower, lower_right)
    return upper_left, upper_right + CHANNELS, lower_left, lower_right + CHANNELS


@triton.jit
def _is_pasted(
    stencils: tl.tensor, stencil_bytes: tl.tensor, paste: tl.tensor, column: tl.tensor, row: tl.tensor
) -> tl.tensor:
    across, down = column - tl.load(paste + 2).to(tl.int32), row - tl.load(paste + 3).to(tl.int32)
    inside = (across >= 0) & (down >= 0) & (column < tl.load(paste + 4)) & (row < tl.load(paste + 5))
    address = tl.load(paste) + down * tl.load(paste + 1) + (across >> 3)
    bits = tl.load(stencils + address, inside & (address >= 0) & (address < stencil_bytes), other=0)
    return (bits.to(tl.int32) >> (across & 7)) & 1 != 0


@triton.jit
def _with_paste(
    taps: tl.tuple,
    tiles: tl.tensor,
    stencils: tl.tensor,
    stencil_bytes: tl.tensor,
    paste: tl.tensor,
    column: tl.tensor,
    row: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Each tap under the stencil moves to its mirror image, where left and right change places."""
    mirrored = _find_taps(tiles, tl.load(paste + 6).to(tl.int32) - (column + 1), row, CHANNELS)
    return (
        tl.where(_is_pasted(stencils, stencil_bytes, paste, column, row), mirrored[1], taps[0]),
        tl.where(_is_pasted(stencils, stencil_bytes, paste, column + 1, row), mirrored[0], taps[1]),
        tl.where(_is_pasted(stencils, stencil_bytes, paste, column, row + 1), mirrored[3], taps[2]),
        tl.where(_is_pasted(stencils, stencil_bytes, paste, column + 1, row + 1), mirrored[2], taps[3]),
    )


@triton.jit
def _read(plane: tl.tensor, address: tl.tensor, last_pixel: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    in_pool = address.to(tl.uint64) <= last_pixel.to(tl.uint64)
    return tl.load(plane + address, wanted & in_pool, other=GREY).to(tl.float32)


@triton.jit
def _mix(first: tl.tensor, second: tl.tensor, share: tl.tensor) -> tl.tensor:
    return first + rounded_product(share, second - first)


@triton.jit
def _paint(
    below: tl.tensor,
    plane: tl.tensor,
    taps: tl.tuple,
    fractions: tl.tuple,
    last_pixel: tl.tensor,
    opacity: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    """One channel of one layer, over what is below it. The levels stay whole, as between OpenCV's steps."""
    upper = _mix(_read(plane, taps[0], last_pixel, wanted), _read(plane, taps[1], last_pixel, wanted), fractions[0])
    lower = _mix(_read(plane, taps[2], last_pixel, wanted), _read(plane, taps[3], last_pixel, wanted), fractions[0])
    level = tl.floor(_mix(upper, lower, fractions[1]) + 0.5)
    return tl.where(wanted, tl.floor(_mix(below, level, opacity)), below)


@triton.jit
def _scaled_quotient(numerator: tl.tensor, denominator: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """SCALE · numerator / denominator, rounded as OpenCV's 12-bit reciprocals round it."""
    denominator = tl.maximum(denominator, 1)
    return (numerator * ((SCALE * 4096 + (denominator >> 1)) // denominator) + 2048) >> 12


@triton.jit
def _gained(level: tl.tensor, gain: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(rounded_product(level.to(tl.float32), gain) + shift, 0.0), 255.0).to(tl.int32)


@triton.jit
def _primary(phase: tl.tensor, saturation: tl.tensor, value: tl.tensor) -> tl.tensor:
    phase = tl.where(phase >= 180, phase - 180, phase)
    ramp = tl.minimum(tl.maximum(tl.minimum(phase, 120 - phase), 0), 30)
    return (value * (30 * 255 - saturation * ramp) // (30 * 255)).to(tl.float32)


@triton.jit
def _recolour(blue: tl.tensor, green: tl.tensor, red: tl.tensor, gains: tl.tensor) -> tl.tuple:
    """Through 8-bit HSV, whose hue has 180 steps, and back."""
    blue, green, red = blue.to(tl.int32), green.to(tl.int32), red.to(tl.int32)
    value = tl.maximum(tl.maximum(blue, green), red)
    spread = value - tl.minimum(tl.minimum(blue, green), red)
    turn = tl.where(value == green, blue - red + 2 * spread, red - green + 4 * spread)
    turn = tl.where(value == red, green - blue, turn)
    hue = _scaled_quotient(turn, spread, 30)
    hue = tl.where(hue < 0, hue + 180, hue)
    hue += tl.floor(hue.to(tl.float32) * tl.load(gains + 3)).to(tl.int32)
    # The remainder keeps its sign, so two full turns make the sum positive.
    hue = (hue + (tl.load(gains).to(tl.int32) % 180 + 360)) % 180
    saturation = _gained(_scaled_quotient(spread, value, 255), tl.load(gains + 1), tl.load(gains + 4))
    saturation = tl.where(spread == 0, 0, saturation)
    value = _gained(value, tl.load(gains + 2), tl.load(gains + 5))
    return (
        _primary(hue + 30, saturation, value),
        _primary(hue + 90, saturation, value),
        _primary(hue + 150, saturation, value),
    )


@triton.jit
def _write(target: tl.tensor, level: tl.tensor, wanted: tl.tensor) -> None:
    if target.dtype.element_ty != tl.uint8:
        level *= 1 / 255
    tl.store(target, level.to(target.dtype.element_ty), wanted)


@triton.jit(do_not_specialize=["last_pixel", "stencil_bytes", "layer_count", "height", "width"])
def _render(
    pool: tl.tensor,
    tiles: tl.tensor,
    layers: tl.tensor,
    finishes: tl.tensor,
    stencils: tl.tensor | None,
    pastes: tl.tensor | None,
    images: tl.tensor,
    strides: tl.tuple,
    last_pixel: tl.int64,
    stencil_bytes: tl.int64,
    layer_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sample = tl.program_id(1).to(tl.int64)
    channel = 3 * tl.program_id(2) if CHANNELS > 3 else 0
    patches_across = tl.cdiv(width, COLUMNS)
    pixel = tl.arange(0, ROWS * COLUMNS)
    row = tl.program_id(0) // patches_across * ROWS + pixel // COLUMNS
    column = tl.program_id(0) % patches_across * COLUMNS + pixel % COLUMNS
    in_image = (row < height) & (column < width)

    finish = finishes + 10 * sample
    x = tl.where(tl.load(finish) != 0, width - 1 - column, column).to(tl.float32)
    y = tl.where(tl.load(finish + 1) != 0, height - 1 - row, row).to(tl.float32)

    first = tl.full(pixel.shape, GREY, tl.float32)
    second, third = first, first
    for index in range(layer_count):
        layer = layers + 14 * (sample * layer_count + index)
        opacity = tl.load(layer + 9)
        if opacity > 0:
            wanted = in_image & (x >= tl.load(layer + 10)) & (y >= tl.load(layer + 11))
            wanted &= (x < tl.load(layer + 12)) & (y < tl.load(layer + 13))
            depth = _source_coordinate(layer + 6, x, y)
            source_column, across = _split(tl.div_rn(_source_coordinate(layer, x, y), depth))
            source_row, down = _split(tl.div_rn(_source_coordinate(layer + 3, x, y), depth))
            canvas = tiles + 24 * (sample * layer_count + index)
            taps = _find_taps(canvas, source_column, source_row, CHANNELS)
            if pastes is not None:
                paste = pastes + 7 * (sample * layer_count + index)
                taps = _with_paste(taps, canvas, stencils, stencil_bytes, paste, source_column, source_row, CHANNELS)
            plane, fractions = pool + channel, (across, down)
            first = _paint(first, plane, taps, fractions, last_pixel, opacity, wanted)
            if CHANNELS > 1:
                wanted = tl.where(channel + 1 < CHANNELS, wanted, False)
                second = _paint(second, plane + 1, taps, fractions, last_pixel, opacity, wanted)
                wanted = tl.where(channel + 2 < CHANNELS, wanted, False)
                third = _paint(third, plane + 2, taps, fractions, last_pixel, opacity, wanted)

    if CHANNELS == 3:
        if tl.load(finish + 3) != 0:
            first, second, third = _recolour(first, second, third, finish + 4)
        swapped = tl.load(finish + 2) != 0
        first, third = tl.where(swapped, third, first), tl.where(swapped, first, third)

    target = images + sample * strides[0] + (channel * strides[1] + row * strides[2] + column * strides[3])
    _write(target, first, in_image)
    if CHANNELS > 1:
        _write(target + strides[1], second, tl.where(channel + 1 < CHANNELS, in_image, False))
        _write(target + 2 * strides[1], third, tl.where(channel + 2 < CHANNELS, in_image, False))


def render(
    pool: torch.Tensor,
    tiles: torch.Tensor,
    layers: torch.Tensor,
    finishes: torch.Tensor,
    stencils: torch.Tensor | None,
    pastes: torch.Tensor | None,
    images: torch.Tensor,
) -> None:
    """Fill `images`. The other tensors are contiguous."""
    batch, channels, height, width = images.shape
    rows, columns = PATCH_SHAPE
    with on_device_of(images):
        _render[cdiv(height, rows) * cdiv(width, columns), batch, cdiv(channels, 3)](
            pool,
            tiles,
            layers,
            finishes,
            stencils,
            pastes,
            images,
            images.stride(),
            last_pixel=pool.numel() - channels,
            stencil_bytes=0 if stencils is None else stencils.numel(),
            layer_count=layers.shape[1],
            height=height,
            width=width,
            CHANNELS=channels,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=4,
            # A fused multiply-add can tip a level's rounding, and HSV widens that. Without, the twin is bit-equal.
            enable_fp_fusion=False,
        )
