"""An image and its chained stride-1 max-pools, concatenated.

    output[:, 0] = x        output[:, stage + 1] = max_pool(output[:, stage])        each of shape (B, C, H, W)

A square pool is a sweep along rows and then one along columns: 2k taps in place of k². That keeps PyTorch's choice too,
which is the first maximum in reading order, or the last NaN. Each sweep records the tap it chose in a byte, and the
backward pass gathers through those bytes, so it needs no atomics.

One program owns a few channels of one image, whole, so it can run every sweep of the chain: a barrier parts each sweep
from the next, and no sweep writes what it reads. What one sweep writes the next finds in cache. With U the bytes of x,
each direction must move (repeats + 2)·U; the choices and one image of scratch come on top.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.choices import Key, choose
from yolo11_kernels.launch import cdiv, gpu_of, on_device_of
from yolo11_kernels.positions import image_obstacle, offsets_of, position_strides

MAX_KERNEL_SIZE = 15  # Taps are unrolled.
# Below this, stock's four launches end as fast as the host makes them, and that is faster than our one.
LEAST_ELEMENTS = 2**19


class Block(NamedTuple):
    """A program owns `channels` channels of an image, and sweeps `positions` positions at a time."""

    channels: int
    positions: int
    warps: int


# Sixteen channels are one 32-byte sector in half precision, and give YOLO11n 128 programs at batch 16. Each thread
# holds one 128-bit vector of every tap, or four scalars where loads cannot be that wide.
VECTOR_BLOCKS = (Block(16, 256, 16), Block(8, 512, 16), Block(32, 128, 16), Block(16, 128, 8), Block(8, 256, 8))
SCALAR_BLOCKS = (Block(16, 128, 16), Block(8, 256, 16), Block(4, 512, 16), Block(8, 128, 8))


def obstacle(x: Tensor, kernel_size: int, repeats: int) -> str | None:
    if kernel_size > MAX_KERNEL_SIZE:
        return f"the window is wider than {MAX_KERNEL_SIZE}"
    return image_obstacle(x, repeats + 1)


def why_slower(x: Tensor, kernel_size: int, repeats: int, launches_are_free: bool) -> str | None:
    """Why PyTorch's pools would be faster for this input, or None."""
    batch, channels, height, width = x.shape
    reason = None
    if x.numel() < LEAST_ELEMENTS and not launches_are_free:
        reason = "the input is too small to pay for a launch"
    elif height * width > 512 and 4 * batch * cdiv(channels, VECTOR_BLOCKS[0].channels) < gpu_of(x).multiprocessors:
        # A few programs would each crawl over a large image, which PyTorch spreads over the whole GPU.
        reason = "too few images and channels share the work"
    if torch.compiler.is_compiling():  # It cannot trace the table of measurements.
        return reason
    key = (*_key(x, kernel_size, repeats), int(launches_are_free))
    if choose("sppf_pool.uses_kernel", x.device.index, key, (reason is None, reason is not None)):
        return None
    return reason or "PyTorch's pools measured faster on this GPU"


def _key(x: Tensor, kernel_size: int, repeats: int) -> Key:
    return (*x.shape, kernel_size, repeats, x.element_size(), int(x.stride(1) == 1))


def _launch(direction: str, x: Tensor, kernel_size: int, repeats: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the config."""
    vectors = x.stride(1) == 1 and x.shape[1] % 16 == 0 and x.element_size() == 2
    candidates = VECTOR_BLOCKS if vectors else SCALAR_BLOCKS
    block = choose(f"sppf_pool.{direction}", x.device.index, _key(x, kernel_size, repeats), candidates)
    return (x.shape[0] * cdiv(x.shape[1], block.channels),), {
        "RADIUS": kernel_size // 2,
        "POSITIONS": block.positions,
        "CHANNELS": block.channels,
        "num_warps": block.warps,
        # Left to itself, ptxas spills to fit a third program on a multiprocessor.
        "maxnreg": 64 if vectors and kernel_size <= 5 else 128,
    }


@triton.jit
def _locate(channels: tl.tensor, CHANNELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    blocks = tl.cdiv(channels, CHANNELS)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit
def _line(position: tl.tensor, height: tl.tensor, width: tl.tensor, VERTICAL: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each position's place along its line of the sweep, the line's length, and the positions in one step."""
    return (position // width, height, width) if VERTICAL else (position % width, width, 1)


@triton.jit
def _sweep(
    source: tl.tensor,
    source_strides: tl.tuple,
    target: tl.tensor,
    target_strides: tl.tuple,
    choices: tl.tensor,
    choice_strides: tl.tuple,
    channel: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    RADIUS: tl.constexpr,
    VERTICAL: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    for first in range(0, height * width, POSITIONS):
        position = first + tl.arange(0, POSITIONS)
        owned = (position < height * width)[:, None] & (channel < channels)[None, :]
        place, length, step = _line(position, height, width, VERTICAL)
        best = tl.full(owned.shape, float("-inf"), tl.float32)
        choice = tl.broadcast_to(tl.maximum(-RADIUS, -place)[:, None], owned.shape)  # The first tap inside the image.
        for tap in tl.static_range(-RADIUS, RADIUS + 1):
            exists = owned & ((place + tap >= 0) & (place + tap < length))[:, None]
            offsets = offsets_of(source_strides, position + tap * step, channel, width)
            candidate = tl.load(source + offsets, exists, other=float("-inf")).to(tl.float32)
            wins = (candidate > best) | (candidate != candidate)
            best, choice = tl.where(wins, candidate, best), tl.where(wins, tap, choice)
        tl.store(target + offsets_of(target_strides, position, channel, width), best, owned)
        if choices is not None:
            tl.store(choices + offsets_of(choice_strides, position, channel, width), choice, owned)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["height", "width", "repeats"])
def sppf_forward(
    x: tl.tensor,
    x_strides: tl.tuple,
    output: tl.tensor,
    output_strides: tl.tuple,
    scratch: tl.tensor,
    choices: tl.tensor,  # (B, 2·repeats) images laid out like one of `scratch`, or None.
    strides: tl.tuple,  # Of `scratch`, which is dense.
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    repeats: tl.tensor,
    RADIUS: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    image, channel = _locate(channels, CHANNELS)
    x += image * x_strides[0]
    output += image * output_strides[0]
    scratch += image * strides[0]
    image_size = channels * height * width
    if choices is not None:
        choices += image * 2 * repeats * image_size
    # A window of one copies x.
    _sweep(x, x_strides, output, output_strides, None, strides, channel, channels, height, width, 0, False, POSITIONS)
    for _ in range(repeats):
        _sweep(
            output, output_strides, scratch, strides, choices, strides,
            channel, channels, height, width, RADIUS, False, POSITIONS,
        )  # fmt: skip
        output += channels * output_strides[1]
        if choices is not None:
            choices += image_size
        _sweep(
            scratch, strides, output, output_strides, choices, strides,
            channel, channels, height, width, RADIUS, True, POSITIONS,
        )  # fmt: skip
        if choices is not None:
            choices += image_size


@triton.jit
def _sweep_back(
    source: tl.tensor,
    source_strides: tl.tuple,
    addend: tl.tensor,
    addend_strides: tl.tuple,
    target: tl.tensor,
    choices: tl.tensor,
    strides: tl.tuple,  # Of the last two.
    channel: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    RADIUS: tl.constexpr,
    VERTICAL: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """Each position gets `addend`, plus the gradient in `source` of every window that chose it."""
    for first in range(0, height * width, POSITIONS):
        position = first + tl.arange(0, POSITIONS)
        owned = (position < height * width)[:, None] & (channel < channels)[None, :]
        place, length, step = _line(position, height, width, VERTICAL)
        if addend is None:
            total = tl.zeros(owned.shape, tl.float32)
        else:
            offsets = offsets_of(addend_strides, position, channel, width)
            total = tl.load(addend + offsets, owned, other=0.0).to(tl.float32)
        for tap in tl.static_range(-RADIUS, RADIUS + 1):
            window = position - tap * step
            exists = owned & ((place - tap >= 0) & (place - tap < length))[:, None]
            choice = tl.load(choices + offsets_of(strides, window, channel, width), exists, other=0)
            gradient = tl.load(source + offsets_of(source_strides, window, channel, width), exists, other=0.0)
            total += tl.where(choice == tap, gradient.to(tl.float32), 0.0)
        tl.store(target + offsets_of(strides, position, channel, width), total, owned)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["height", "width", "repeats"])
def sppf_gradient(
    grad_output: tl.tensor,
    grad_output_strides: tl.tuple,
    grad_x: tl.tensor,
    scratch: tl.tensor,
    choices: tl.tensor,
    strides: tl.tuple,  # Of one image of the last three.
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    repeats: tl.tensor,
    RADIUS: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    image, channel = _locate(channels, CHANNELS)
    stage_stride = channels * grad_output_strides[1]
    grad_output += image * grad_output_strides[0] + repeats * stage_stride
    grad_x += image * strides[0]
    scratch += image * strides[0]
    image_size = channels * height * width
    choices += (image + 1) * 2 * repeats * image_size
    # `grad_x` holds the gradient of each stage in turn, from the last one down to x.
    _sweep(
        grad_output, grad_output_strides, grad_x, strides, None, strides,
        channel, channels, height, width, 0, False, POSITIONS,
    )  # fmt: skip
    for _ in range(repeats):
        choices -= 2 * image_size
        grad_output -= stage_stride
        _sweep_back(
            grad_x, strides, None, strides, scratch, choices + image_size, strides,
            channel, channels, height, width, RADIUS, True, POSITIONS,
        )  # fmt: skip
        _sweep_back(
            scratch, strides, grad_output, grad_output_strides, grad_x, choices, strides,
            channel, channels, height, width, RADIUS, False, POSITIONS,
        )  # fmt: skip


def forward(x: Tensor, output: Tensor, scratch: Tensor, choices: Tensor | None, kernel_size: int) -> None:
    """Fill in `output`, and `choices` if given. `scratch` is dense, and has the shape of `x`."""
    _, channels, height, width = x.shape
    repeats = output.shape[1] // channels - 1
    grid, config = _launch("forward", x, kernel_size, repeats)
    with on_device_of(x):
        sppf_forward[grid](
            x, position_strides(x), output, position_strides(output), scratch, choices, position_strides(scratch),
            channels, height, width, repeats, **config,
        )  # fmt: skip


def backward(grad_output: Tensor, choices: Tensor, grad_x: Tensor, kernel_size: int) -> None:
    """Fill in `grad_x`, which has the strides that `scratch` had in the forward pass."""
    _, channels, height, width = grad_x.shape
    scratch, repeats = torch.empty_like(grad_x), grad_output.shape[1] // channels - 1
    grid, config = _launch("gradient", grad_x, kernel_size, repeats)
    with on_device_of(grad_x):
        sppf_gradient[grid](
            grad_output, position_strides(grad_output), grad_x, scratch, choices, position_strides(grad_x),
            channels, height, width, repeats, **config,
        )  # fmt: skip
