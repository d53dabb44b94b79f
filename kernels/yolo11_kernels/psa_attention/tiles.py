"""Device functions that the attention kernels share: finding, loading and storing a tile, and the stencil's taps."""

import torch
import triton
import triton.language as tl

from yolo11_kernels.positions import offsets_of


@triton.constexpr_function
def padded(width: int) -> int:
    """The block that holds `width` channels: a power of two, and at least the 16 that `tl.dot` needs."""
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def locate_tile(heads: tl.tensor, positions: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's image, head and positions, and its index among the tiles of that head in the whole batch.

    Neighbouring programs share a head, so they find its keys and values in L2.
    """
    tiles = tl.cdiv(positions, TILE)
    tile, pair = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    image = (pair // heads).to(tl.int64)
    return image, pair % heads, tile * TILE + tl.arange(0, TILE), image * tiles + tile


@triton.jit
def start_of_head(
    tensor: tl.tensor, strides: tl.tuple, image: tl.tensor, head: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    return tensor + image * strides[0] + head * DIM * strides[1]


@triton.jit
def split_head(
    qkv: tl.tensor, strides: tl.tuple, image: tl.tensor, head: tl.tensor, KEY_DIM: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where one head's queries, keys and values start."""
    queries = start_of_head(qkv, strides, image, head, 2 * KEY_DIM + HEAD_DIM)
    return queries, queries + KEY_DIM * strides[1], queries + 2 * KEY_DIM * strides[1]


@triton.jit
def _address(
    start: tl.tensor, strides: tl.tuple, position: tl.tensor, inside: tl.tensor, width: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    channel = tl.arange(0, padded(DIM))
    mask = inside[:, None]
    if padded(DIM) != DIM:
        mask &= channel[None, :] < DIM
    return start + offsets_of(strides, position, channel, width), mask


@triton.jit
def load_tile(
    start: tl.tensor, strides: tl.tuple, position: tl.tensor, inside: tl.tensor, width: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """A (position, channel) block, with zeros past `DIM` channels and where `inside` is not set."""
    pointers, mask = _address(start, strides, position, inside, width, DIM)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store_tile(
    start: tl.tensor,
    strides: tl.tuple,
    position: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    tile: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    pointers, mask = _address(start, strides, position, inside, width, DIM)
    tl.store(pointers, tile.to(start.dtype.element_ty), mask)


@triton.jit
def channels_of(head: tl.tensor, HEAD_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The head's channels of the output, and which of them are not padding."""
    within = tl.arange(0, padded(HEAD_DIM))
    return head * HEAD_DIM + within, within < HEAD_DIM


@triton.jit
def per_channel(vector: tl.tensor, channel: tl.tensor, real: tl.tensor, DEFAULT: tl.constexpr) -> tl.tensor:
    """Entries of `vector` in fp32, or `DEFAULT` if it is None."""
    if vector is None:
        entries = tl.full(channel.shape, DEFAULT, tl.float32)
    else:
        entries = tl.load(vector + channel, real, other=DEFAULT).to(tl.float32)
    return entries


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`total + left @ right` in fp32, on tensor cores. Three TF32 products give fp32 inputs their full precision."""
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3" if right.dtype == tl.float32 else None)


@triton.jit
def neighbour(
    position: tl.tensor, down: tl.tensor, right: tl.tensor, positions: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The position `down` rows and `right` columns away, and whether both ends are in the image."""
    other, column = position + down * width + right, position % width + right
    return other, (position < positions) & (other >= 0) & (other < positions) & (column >= 0) & (column < width)


def tap_strides(stencil: torch.Tensor) -> tuple[int, int, int]:
    """Strides of channel, row and column. Both memory formats give (9, 3, 1), so kernels take them as constants."""
    channel, _, row, column = stencil.stride()
    return channel, row, column


@triton.jit
def tap_weights(
    stencil: tl.tensor, head: tl.tensor, tap: tl.tensor, TAPS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """The weights of one tap for the head's channels, as a row in fp32."""
    within = tl.arange(0, padded(HEAD_DIM))
    stencil += head * HEAD_DIM * TAPS[0] + tap // 3 * TAPS[1] + tap % 3 * TAPS[2]
    return per_channel(stencil, within.to(tl.int64) * TAPS[0], within < HEAD_DIM, 0.0)[None, :]


@triton.jit
def convolve(
    values: tl.tensor,
    strides: tl.tuple,
    stencil: tl.tensor,
    stencil_bias: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    positions: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """One tile of the depthwise convolution, in fp32. The nine taps overlap, so L1 serves most of their loads."""
    channel, real = channels_of(head, HEAD_DIM)
    total = tl.zeros((position.shape[0], padded(HEAD_DIM)), tl.float32)
    for tap in range(9):
        source, inside = neighbour(position, tap // 3 - 1, tap % 3 - 1, positions, width)
        weights = tap_weights(stencil, head, tap, TAPS, HEAD_DIM)
        total += weights * load_tile(values, strides, source, inside, width, HEAD_DIM).to(tl.float32)
    return total + per_channel(stencil_bias, channel, real, 0.0)[None, :]
