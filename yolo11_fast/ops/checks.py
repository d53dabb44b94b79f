"""Argument checks that ops share. Each error names the argument, what was expected and what came."""

import math
from typing import Any

import torch

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_float(name: str, tensor: torch.Tensor, layout: str | None = None) -> None:
    """`layout` names the dimensions, as in "batch, channels, height, width"."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name}: expected a floating-point tensor, got {tensor.dtype}")
    if layout is not None and tensor.ndim != layout.count(",") + 1:
        raise ValueError(f"{name}: expected shape ({layout}), got {tuple(tensor.shape)}")


def check_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name}: expected shape {tuple(shape)}, got {tuple(tensor.shape)}")


def check_device(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name}: expected a tensor on {device}, like the other arguments, got one on {tensor.device}")


def as_number(value: Any) -> Any:
    """The Python number in a NumPy scalar, or in an array or tensor of one element. Anything else stays as it is."""
    return value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1 else value


def check_count(name: str, value: int, least: int = 1) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name}: expected an integer, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name}: expected at least {least}, got {value}")


def check_table(name: str, table: torch.Tensor, columns: int) -> None:
    check_float(name, table, f"rows, {columns}")
    check_shape(name, table, (table.shape[0], columns))
