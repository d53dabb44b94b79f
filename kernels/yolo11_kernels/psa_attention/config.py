"""Limits of the attention kernels, and their launch configs.

The tilings are chosen to compile without spills and to fit a consumer card's shared memory. None has been timed.
"""

from functools import cache
from typing import Any, NamedTuple

import torch

from yolo11_kernels.launch import cdiv, gpu_of
from yolo11_kernels.positions import image_obstacle

MAX_WIDTH = 128

Config = dict[str, Any]
# The launches that merge one row per tile: a program takes one 32-byte sector from each of LANES rows at a time.
MERGE: Config = {"LANES": 256, "CHANNELS": 8, "num_warps": 8}


class Configs(NamedTuple):
    """A program owns TILE positions, and meets the others STEP at a time."""

    stencil: Config
    forward: Config
    query_gradient: Config
    key_value_gradient: Config


def obstacle(qkv: torch.Tensor, key_dim: int, head_dim: int) -> str | None:
    if max(key_dim, head_dim) > MAX_WIDTH:
        return f"heads are wider than {MAX_WIDTH} channels"
    if gpu_of(qkv).capability < 80:
        return "Triton uses no tensor cores below sm_80"
    return image_obstacle(qkv)


def tile_count(qkv: torch.Tensor, config: Config) -> int:
    """Tiles of one head in the whole batch."""
    batch, _, height, width = qkv.shape
    return batch * cdiv(height * width, config["TILE"])


def configs_for(qkv: torch.Tensor, heads: int, key_dim: int) -> Configs:
    batch, channels, height, width = qkv.shape
    head_dim, gpu = channels // heads - 2 * key_dim, gpu_of(qkv)
    _, channel_stride, _, column_stride = qkv.stride()
    aligned = channel_stride % 16 == 0 or column_stride % 16 == key_dim % 8 == head_dim % 8 == 0
    crowded = batch * heads * cdiv(height * width, 128) >= 2 * gpu.multiprocessors
    return _configs(key_dim, head_dim, qkv.element_size(), aligned, crowded, gpu.capability)


@cache
def _configs(key_dim: int, head_dim: int, itemsize: int, aligned: bool, crowded: bool, capability: int) -> Configs:
    narrow = key_dim <= 32 and head_dim <= 64
    usual = itemsize == 2 and narrow and aligned
    # (TILE, STEP) of the forward pass, the query gradient, and the key and value gradient.
    if usual:
        # These GPUs feed tensor cores from shared memory. The others hold the operands in registers.
        roomy = capability in (90, 100)
        # At 64 queries a program, L2 cannot deliver keys and values as fast as an H100 uses them.
        queries = (128 if crowded and roomy else 64, 64)
        tilings = (queries, queries, (64, 64 if roomy else 32))
    elif itemsize == 2:  # An unaligned load takes a register for each element.
        tilings = ((64, 32), (64, 32), (32, 32) if aligned or capability == 90 else (16, 32))
    elif narrow and capability == 90:  # An fp32 product holds each operand in two parts.
        tilings = ((64, 32), (64, 16), (64, 16)) if aligned else ((64, 16), (64, 16), (16, 32))
    elif narrow:
        tilings = ((64, 16), (16, 32), (16, 32))
    else:
        tilings = ((16, 16), (16, 16), (16, 16))

    shared = {"KEY_DIM": key_dim, "HEAD_DIM": head_dim}
    stages = 3 if itemsize == 2 else 2
    loops = (
        shared | {"TILE": tile, "STEP": step, "num_warps": max(4, tile // 16), "num_stages": stages}
        for tile, step in tilings
    )
    configs = Configs(shared | {"TILE": 64 if narrow else 32, "num_warps": 4}, *loops)
    # Left to itself, ptxas spills a few registers of these to fit one more program on a multiprocessor.
    for config in (configs.key_value_gradient,) if usual else configs:
        config["maxnreg"] = 255
    return configs
