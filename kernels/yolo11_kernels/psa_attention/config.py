"""Limits of the attention kernels, and their launch configs."""

from functools import cache
from typing import Any

import torch

from yolo11_kernels.launch import cdiv, gpu_of, next_power_of_2
from yolo11_kernels.positions import image_obstacle

MAX_WIDTH = 128
Config = dict[str, Any]
# The launches that merge one row per tile: a program takes one 32-byte sector of each of LANES rows at a time.
MERGE: Config = {"LANES": 256, "CHANNELS": 8, "num_warps": 4}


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


def stencil_config(qkv: torch.Tensor, heads: int, key_dim: int) -> Config:
    head_dim = qkv.shape[1] // heads - 2 * key_dim
    return {"KEY_DIM": key_dim, "HEAD_DIM": head_dim, "TILE": 64, "num_warps": 4}


def query_config(qkv: torch.Tensor, heads: int, key_dim: int) -> Config:
    return stencil_config(qkv, heads, key_dim) | {"STEP": 64, "num_stages": 3}


def key_config(qkv: torch.Tensor, heads: int, key_dim: int) -> Config:
    return stencil_config(qkv, heads, key_dim) | {"STEP": 64, "num_stages": 2}
