"""A BatchNorm layer as an argument of an op, and what it computes."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional


class BatchNormState(NamedTuple):
    """The tensors and settings of one BatchNorm. In training, ops update the running tensors in place."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    batches_tracked: Tensor | None = None
    training: bool = False
    momentum: float | None = 0.1  # None keeps a cumulative average.
    eps: float = 1e-5

    @property
    def uses_batch_statistics(self) -> bool:
        return self.training or self.running_mean is None

    @staticmethod
    def of(layer: nn.BatchNorm2d) -> "BatchNormState":
        frozen = layer.training and not layer.track_running_stats
        mean, variance, count = (
            (None, None, None) if frozen else (layer.running_mean, layer.running_var, layer.num_batches_tracked)
        )
        return BatchNormState(
            layer.weight, layer.bias, mean, variance, count, layer.training, layer.momentum, layer.eps
        )


def batch_norm(x: Tensor, norm: BatchNormState) -> Tensor:
    """What the layer itself would do with `x`, to its running tensors too."""
    share = norm.momentum
    if norm.training and norm.batches_tracked is not None:
        norm.batches_tracked.add_(1)
        if share is None:
            share = 1 / float(norm.batches_tracked)
    return functional.batch_norm(
        x,
        norm.running_mean,
        norm.running_var,
        norm.weight,
        norm.bias,
        norm.uses_batch_statistics,
        share or 0.0,
        norm.eps,
    )
