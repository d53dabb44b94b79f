"""The middle of an `SPPF` block: an image and its chained max-pools, concatenated."""

import torch
from torch import Tensor
from torch.nn import functional


def sppf_pool(x: Tensor, kernel_size: int = 5, repeats: int = 3) -> Tensor:
    stages = [x]
    for _ in range(repeats):
        stages.append(functional.max_pool2d(stages[-1], kernel_size, stride=1, padding=kernel_size // 2))
    return torch.cat(stages, 1)
