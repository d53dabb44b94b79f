"""Spares DistributedDataParallel its two copies of each gradient, into its bucket and out again.

The reducer copies nothing if a gradient already lies in its bucket and a communication hook does the averaging. So a
replayed backward pass puts all gradients there at once, and they are taken out at once for the optimizer.
"""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel


def _has_hook(model: Any) -> bool:
    return bool(model._get_ddp_logging_data().get("comm_hook"))


def keep_gradients_in_buckets(model: Any) -> bool:
    """Build a new wrapper's reducer again, as unpickling would. Returns whether that was done."""
    if type(model) is not DistributedDataParallel or model.process_group is not distributed.group.WORLD:
        return False
    trained = sum(parameter.requires_grad for parameter in model.parameters())
    is_as_built = model._get_ddp_logging_data()["num_parameter_tensors"] == trained and not _has_hook(model)
    if not is_as_built or model.gradient_as_bucket_view or model.static_graph or model.mixed_precision:
        return False
    model._remove_autograd_hooks()
    model.__setstate__(model.__getstate__() | {"gradient_as_bucket_view": True})
    return True


def average_whole_buckets(model: Any) -> None:
    """Call just before the first step: there can be only one hook, and the user's comes first."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    if type(model) is DistributedDataParallel and not _has_hook(model):
        model.register_comm_hook(model.process_group, allreduce_hook)


def take_gradients_out_of_buckets(model: nn.Module) -> dict[Tensor, Tensor]:
    """Code that keeps a gradient must not see the next step write over it. Returns where each one lay."""
    homes = {parameter: parameter.grad for parameter in model.parameters() if parameter.grad is not None}
    for parameter, copy in zip(homes, torch._foreach_mul([*homes.values()], 1.0) if homes else (), strict=True):
        parameter.grad = copy
    return homes  # type: ignore[return-value]
