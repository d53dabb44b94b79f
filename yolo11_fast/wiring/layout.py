"""The memory format that an op's output inherits."""

import torch


def memory_format_of(image: torch.Tensor) -> torch.memory_format:
    """Unlike `is_contiguous`, this also knows a slice of a channels-last tensor."""
    return torch.channels_last if image.stride(1) == 1 else torch.contiguous_format


def empty_image_like(image: torch.Tensor, channels: int) -> torch.Tensor:
    """A dense image that differs from `image` only in its number of channels."""
    batch, _, height, width = image.shape
    shape = (batch, channels, height, width)
    return torch.empty(shape, dtype=image.dtype, device=image.device, memory_format=memory_format_of(image))
