"""Checks of a BatchNorm argument, for every op that takes one."""

import torch

from yolo11_fast.ops.checks import check_device, check_float, check_shape
from yolo11_fast.reference.norm import BatchNormState


def check_per_channel(name: str, tensor: torch.Tensor, channels: int, device: torch.device) -> None:
    check_float(name, tensor)
    check_shape(name, tensor, (channels,))
    check_device(name, tensor, device)
    if not tensor.is_contiguous():
        raise ValueError(f"{name}: expected a contiguous tensor, got stride {tensor.stride(0)}")


def check_norm(norm: BatchNormState, channels: int, device: torch.device, values_per_channel: int) -> None:
    if not isinstance(norm, BatchNormState):
        raise TypeError(f"norm: expected a BatchNormState, such as BatchNormState.of(layer), got {type(norm).__name__}")
    for name, tensor in (
        ("norm.weight", norm.weight),
        ("norm.bias", norm.bias),
        ("norm.running_mean", norm.running_mean),
        ("norm.running_var", norm.running_var),
    ):
        if tensor is not None:
            check_per_channel(name, tensor, channels, device)
    if (norm.running_mean is None) != (norm.running_var is None):
        raise ValueError("norm: expected both running_mean and running_var or neither, got one of them")
    if norm.batches_tracked is not None:
        check_shape("norm.batches_tracked", norm.batches_tracked, ())
        check_device("norm.batches_tracked", norm.batches_tracked, device)
    if norm.eps < 0 or (norm.eps == 0 and norm.uses_batch_statistics):
        raise ValueError(f"norm.eps: expected a positive number, got {norm.eps}")
    if norm.uses_batch_statistics and values_per_channel == 1:
        raise ValueError("norm: expected more than 1 value per channel for batch statistics, got 1")
