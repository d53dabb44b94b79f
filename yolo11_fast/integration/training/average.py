"""The moving average of the weights in two launches. Older releases take three for each tensor."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from yolo11_fast.guard import compare
from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import Verdict
from yolo11_fast.integration import compat
from yolo11_fast.integration.notes import can_have_notes, note
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import StockClass, Swap, swap_in, swap_out
from yolo11_fast.integration.training.optimizer import TABLE

PART = "moving average"


def unwrapped(model: Any) -> Any:
    """Without what DDP and `torch.compile` put around it."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif isinstance(getattr(model, "_orig_mod", None), nn.Module):
            model = model._orig_mod
        else:
            return model


def fuse_average(average: Any, plan: Plan, owner: object) -> None:
    if can_have_notes(average) and _goes_one_by_one(average):
        if verdict := plan.recognise(AVERAGE, average):
            swap_in(average, _FusedAverage)._fast_plan = plan
        note(owner, PART, verdict)


def _goes_one_by_one(average: Any) -> bool:
    update = inspect.unwrap(getattr(average.__class__, "update", None))  # type: ignore[arg-type]
    return inspect.isfunction(update) and not any(name.startswith("_foreach") for name in update.__code__.co_names)


class _FusedAverage(Swap, StockClass):
    _fast_plan: Plan

    def update(self, *args: Any, **kwargs: Any) -> None:
        is_known = len(args) == 1 and not kwargs and self._fast_plan.recognise(AVERAGE, self)
        if not (is_known and self.enabled and _updated(self, *args)):
            super().update(*args, **kwargs)


@torch.no_grad()
def _updated(average: Any, model: nn.Module) -> bool:
    """False where one tensor has two names, since stock then moves it twice."""
    latest = unwrapped(model).state_dict(keep_vars=True)
    held = {name: mean for name, mean in average.ema.state_dict(keep_vars=True).items() if mean.is_floating_point()}
    means = list(held.values())
    if not means or len({*map(id, means)}) < len(means):
        return False
    average.updates += 1
    decay = average.decay(average.updates)
    torch._foreach_mul_(means, decay)
    torch._foreach_add_(means, [latest[name] for name in held], alpha=1 - decay)
    return True


def _small_network() -> nn.Module:
    network = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3))
    network(torch.randn(2, 2, 4, 4))
    return network


def _probe(average: Any) -> Verdict:
    ours, stock, start = copy.copy(average), copy.copy(average), _small_network()
    for side in (ours, stock):
        swap_out(side)
        vars(side).update(ema=copy.deepcopy(start).requires_grad_(False), updates=500, enabled=True)
    for network in (_small_network(), _small_network()):
        _updated(ours, network)
        stock.update(network)
    return compare.close(ours.ema.state_dict(), stock.ema.state_dict(), compare.SAME_FORMULA)


def _examples(networks: Sequence[nn.Module]) -> Iterator[Any]:
    return filter(_goes_one_by_one, [compat.find("utils.torch_utils:ModelEMA")(_small_network())])


AVERAGE = Role("the moving average of the weights", None, TABLE, ("update",), _probe, _examples)
