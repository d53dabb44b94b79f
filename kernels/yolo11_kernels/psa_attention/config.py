"""Limits of the attention kernels, and their launch configs.

Each kernel's tiling is one question to `choose`. The batch only orders the candidates, so the answers for a whole batch
also serve for a few of its images. Every candidate fits a consumer card's shared memory.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from yolo11_kernels.choices import Choice, Key, choose
from yolo11_kernels.launch import Gpu, cdiv, gpu_of, next_power_of_2
from yolo11_kernels.positions import image_obstacle

MAX_WIDTH = 128
MAX_STENCIL = 7
LEAST_STEP = 16  # Of a matrix product.

Config = dict[str, Any]
# The launches that merge one row per tile: a program takes one 32-byte sector from each of LANES rows at a time.
MERGE: Config = {"LANES": 256, "CHANNELS": 8, "num_warps": 8}


class Tiling(NamedTuple):
    """A program owns `tile` positions, and meets the others `step` at a time."""

    tile: int
    step: int
    warps: int = 4
    stages: int = 3


class Strips(NamedTuple):
    """A program of four warps owns `strips` strips, each a column of `rows` positions, in `channels` channels."""

    rows: int
    strips: int
    channels: int


class Problem(NamedTuple):
    """All that the choice of a config depends on, beside the GPU."""

    batch: int
    heads: int
    height: int
    width: int
    areas: int
    key_dim: int
    head_dim: int
    stencil_size: int
    itemsize: int
    channels_last: bool
    aligned: bool  # Whether a tile can be loaded 128 bits at a time.

    @property
    def span(self) -> int:
        """The positions in one area."""
        return self.height * self.width // self.areas

    def tiles(self, tile: int) -> int:
        """Tiles of one head in the whole batch."""
        return self.batch * self.areas * cdiv(self.span, tile)

    def strip_groups(self, shape: Strips) -> int:
        """Programs that share a block of channels."""
        return cdiv(self.batch * cdiv(self.height, shape.rows) * self.width, shape.strips)

    def strip_programs(self, shape: Strips) -> int:
        return self.strip_groups(shape) * self.heads * cdiv(self.head_dim, shape.channels)


class Launch(NamedTuple):
    programs: int
    partial_rows: int  # Programs that share a channel, each of which leaves one row of partial sums.
    config: Config


def obstacle(qkv: torch.Tensor, key_dim: int, head_dim: int, stencil_size: int) -> str | None:
    if max(key_dim, head_dim) > MAX_WIDTH:
        return f"heads are wider than {MAX_WIDTH} channels"
    if stencil_size > MAX_STENCIL:
        return f"the stencil is larger than {MAX_STENCIL}×{MAX_STENCIL}"
    if gpu_of(qkv).capability < 80:
        return "Triton uses no tensor cores below sm_80"
    return image_obstacle(qkv)


class Plan:
    """The launches of one call."""

    def __init__(self, qkv: torch.Tensor, heads: int, key_dim: int, areas: int, stencil_size: int) -> None:
        batch, channels, height, width = qkv.shape
        head_dim = channels // heads - 2 * key_dim
        _, channel_stride, _, column_stride = qkv.stride()
        if channels_last := channel_stride == 1:
            aligned = column_stride % 16 == key_dim % 8 == head_dim % 8 == 0
        else:
            aligned = channel_stride % 16 == height * width // areas % 16 == 0
        sizes = (batch, heads, height, width, areas, key_dim, head_dim, stencil_size)
        self.problem = Problem(*sizes, qkv.element_size(), channels_last, aligned)
        self._gpu, self._device_index = gpu_of(qkv), qkv.device.index

    def _choose(self, question: str, candidates: tuple[Choice, ...]) -> Choice:
        key: Key = tuple(self.problem)
        return choose(f"psa_attention.{question}", self._device_index, key, candidates)

    def attention(self, kernel: str) -> Launch:
        """`kernel` is "forward", "query_gradient" or "key_value_gradient"."""
        tiling = self._choose(kernel, _tilings(kernel, self.problem, self._gpu))
        return _attention_launch(self.problem, tiling, self._gpu)

    def stencil(self, kernel: str) -> Launch:
        """`kernel` is "stencil" or "stencil_gradient"."""
        shape = self._choose(kernel, _strips(kernel, self.problem, self._gpu))
        return _stencil_launch(self.problem, shape, self._gpu)

    def convolves_in_attention(self) -> bool:
        """Loading a tile once for each tap saves a launch and two passes, which pays for nine taps but not for 49."""
        return self.problem.stencil_size <= 3 and self._choose("convolves_in_attention", (True, False))


def _is_usual(problem: Problem) -> bool:
    return problem.itemsize == 2 and problem.aligned and problem.key_dim <= 32 and problem.head_dim <= 64


def _register_limit(problem: Problem, gpu: Gpu) -> Config:
    """Where ptxas, left to itself, spills a few registers to fit one more program on a multiprocessor."""
    return {} if _is_usual(problem) and gpu.capability != 100 else {"maxnreg": 255}


@lru_cache(maxsize=1024)
def _tilings(kernel: str, problem: Problem, gpu: Gpu) -> tuple[Tiling, ...]:
    if not _is_usual(problem):
        return (_frugal_tiling(kernel, problem, gpu.capability),)
    # These GPUs feed tensor cores from shared memory. The others hold the operands in registers.
    roomy = gpu.capability in (90, 100)
    if kernel == "key_value_gradient":
        steps = (Tiling(64, 64), Tiling(64, 32)) if roomy else (Tiling(64, 32), Tiling(64, 64))
        return (*steps, Tiling(64, 64, stages=2), Tiling(128, 32, 8), Tiling(128, 64, 8))
    # At 64 queries a program, L2 cannot deliver keys and values as fast as an H100 uses them. But 128 may leave
    # multiprocessors idle, or pad an area further: 400 positions to 512 in place of 448.
    crowded = problem.heads * problem.tiles(128) >= 2 * gpu.multiprocessors
    snug = 2 * problem.tiles(128) <= 1.1 * problem.tiles(64)
    tiles = (Tiling(128, 64, 8), Tiling(64, 64)) if roomy and crowded and snug else (Tiling(64, 64), Tiling(128, 64, 8))
    return (*tiles, Tiling(128, 64), Tiling(128, 32), Tiling(64, 32), Tiling(64, 128, stages=2))


def _frugal_tiling(kernel: str, problem: Problem, capability: int) -> Tiling:
    """The largest that compiles without spills, where operands take more registers than usual."""
    narrow = problem.key_dim <= 32 and problem.head_dim <= 64
    if problem.itemsize == 2:  # An unaligned load takes a register for each element.
        if kernel != "key_value_gradient":
            return Tiling(64, 32)
        return Tiling(32 if problem.aligned or capability == 90 else 16, 32)
    # An fp32 product holds each operand in two parts.
    if not narrow:
        tile, step = 16, 16
    elif kernel == "forward":
        tile, step = 64, 32 if capability == 90 and problem.aligned else 16
    elif capability == 90 and (problem.aligned or kernel == "query_gradient"):
        tile, step = 64, 16
    else:
        tile, step = 16, 32
    return Tiling(tile, step, stages=2)


@lru_cache(maxsize=1024)
def _attention_launch(problem: Problem, tiling: Tiling, gpu: Gpu) -> Launch:
    config = {
        "KEY_DIM": problem.key_dim,
        "HEAD_DIM": problem.head_dim,
        "TILE": tiling.tile,
        "STEP": tiling.step,
        # 400 positions are six steps of 64 and 16 more, for which a seventh whole step would be wasted.
        "TAIL": LEAST_STEP if problem.span % tiling.step == LEAST_STEP else tiling.step,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }
    if not _is_usual(problem):
        config["TAIL"] = 0  # These kernels are short of registers, and a second copy of their step would take more.
    tiles = problem.tiles(tiling.tile)
    return Launch(tiles * problem.heads, tiles, config | _register_limit(problem, gpu))


def _strip_shapes(channels_last: bool, aligned: bool, head_dim: int, crowds_registers: bool) -> tuple[Strips, ...]:
    """From the most work for each thread to the least. Maps of 20, 40 and 80 rows leave no strip short."""
    if not channels_last:  # With one channel, neighbouring threads take neighbouring columns.
        return Strips(10, 128, 1), Strips(5, 128, 1)
    channels = min(32, next_power_of_2(head_dim))
    shapes: tuple[tuple[int, int], ...] = ((10, 4), (5, 4), (10, 2), (5, 2)) if aligned else ((10, 1), (5, 1))
    shapes = shapes[1:] if crowds_registers else shapes  # The first would spill.
    return tuple(Strips(rows, 128 * channels_of_thread // channels, channels) for rows, channels_of_thread in shapes)


@lru_cache(maxsize=1024)
def _strips(kernel: str, problem: Problem, gpu: Gpu) -> tuple[Strips, ...]:
    crowds_registers = kernel == "stencil_gradient" and (problem.stencil_size > 3 or problem.itemsize > 2)
    shapes = _strip_shapes(problem.channels_last, problem.aligned, problem.head_dim, crowds_registers)
    # Long strips and wide loads take the fewest instructions, as long as three programs share each multiprocessor.
    filling = (shape for shape in shapes if problem.strip_programs(shape) >= 3 * gpu.multiprocessors)
    best = next(filling, shapes[-1])
    return best, *(shape for shape in shapes if shape != best)


@lru_cache(maxsize=1024)
def _stencil_launch(problem: Problem, shape: Strips, gpu: Gpu) -> Launch:
    config = {
        "KEY_DIM": problem.key_dim,
        "HEAD_DIM": problem.head_dim,
        "SIZE": problem.stencil_size,
        "ROWS": shape.rows,
        "STRIPS": shape.strips,
        "CHANNELS": shape.channels,
        "num_warps": 4,
        "num_stages": 1,
    }
    return Launch(problem.strip_programs(shape), problem.strip_groups(shape), config | _register_limit(problem, gpu))
