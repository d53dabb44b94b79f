"""Device functions that the attention kernels share: finding, loading and storing a tile, and matrix products."""

from typing import NamedTuple

import triton
import triton.language as tl

from yolo11_kernels.positions import offsets_of

# Triton 3.4 keeps this decorator in its language module.
_constexpr_function = triton.constexpr_function if hasattr(triton, "constexpr_function") else tl.constexpr_function


@_constexpr_function
def padded(width: int) -> int:
    """The block that holds `width` channels: a power of two, and at least the 16 that `tl.dot` needs."""
    return max(16, 1 << (width - 1).bit_length())


class Tile(NamedTuple):
    image: tl.tensor
    head: tl.tensor
    position: tl.tensor
    inside: tl.tensor  # Which of the positions are in the area.
    number: tl.tensor  # Among the tiles of this head in the whole batch.
    first_row: tl.tensor  # Of this image and head, in a (B, heads, N) tensor.
    # The area is whole steps from `start` to `tail`, which need no mask, and then from 1 to TAIL positions up to `end`.
    # If TAIL is 0, there is no such last step, and every step is masked.
    start: tl.tensor
    tail: tl.tensor
    end: tl.tensor


@triton.jit
def locate_tile(
    program: tl.tensor,
    heads: tl.tensor,
    areas: tl.tensor,
    span: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    TAIL: tl.constexpr,
) -> Tile:
    """Neighbouring programs share an area of a head, so they find its keys and values in L2."""
    tiles = tl.cdiv(span, TILE)
    tile, area, pair = program % tiles, program // tiles % areas, program // tiles // areas
    image, start = (pair // heads).to(tl.int64), area * span
    position = start + tile * TILE + tl.arange(0, TILE)
    return Tile(
        image,
        pair % heads,
        position,
        position < start + span,
        (image * areas + area) * tiles + tile,
        pair.to(tl.int64) * areas * span,
        start,
        start + ((span - 1) // STEP * STEP if TAIL else span),
        start + span,
    )


@triton.jit
def start_of_head(tensor: tl.tensor, strides: tl.tuple, tile: Tile, DIM: tl.constexpr) -> tl.tensor:
    return tensor + tile.image * strides[0] + tile.head * DIM * strides[1]


@triton.jit
def split_head(
    qkv: tl.tensor, strides: tl.tuple, tile: Tile, KEY_DIM: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where one head's queries, keys and values start."""
    queries = start_of_head(qkv, strides, tile, 2 * KEY_DIM + HEAD_DIM)
    return queries, queries + KEY_DIM * strides[1], queries + 2 * KEY_DIM * strides[1]


@triton.jit
def step_from(first: tl.tensor, tile: Tile, COUNT: tl.constexpr, MASKED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """COUNT positions, and which of them are in the area. Unless MASKED, all are, and the compiler drops the mask."""
    position = first + tl.arange(0, COUNT)
    return position, position < tile.end if MASKED else tl.full((COUNT,), True, tl.int1)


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
    block: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    pointers, mask = _address(start, strides, position, inside, width, DIM)
    tl.store(pointers, block.to(start.dtype.element_ty), mask)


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
