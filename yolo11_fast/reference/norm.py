"""A BatchNorm layer as an argument of an op."""

from typing import NamedTuple

from torch import Tensor, nn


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

    @staticmethod
    def of(layer: nn.BatchNorm2d) -> "BatchNormState":
        frozen = layer.training and not layer.track_running_stats
        mean, variance, count = (
            (None, None, None) if frozen else (layer.running_mean, layer.running_var, layer.num_batches_tracked)
        )
        return BatchNormState(
            layer.weight, layer.bias, mean, variance, count, layer.training, layer.momentum, layer.eps
        )
