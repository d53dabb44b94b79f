"""Swaps an optimizer once its fused step has matched its own, on copies of the weights."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.optim import MuSGD

from yolo11_fast.graph.pool import device_obstacle
from yolo11_fast.guard.compare import MUON_STEP, OPTIMIZER_STEP
from yolo11_fast.guard.verdict import AGREES, Verdict, attempt, differs, unless, unsupported
from yolo11_fast.integration.swap import swap_in
from yolo11_fast.integration.training.optimizer import FusedStepping

# A run starts at a rate of zero, and its decay is too slight to show. With these, every term of a step counts.
RATE, MOMENTUM, DECAY, GRADIENT_SIZE = 0.1, 0.8, 0.25, 0.01
# Muon's graph is captured in the second step, so the last checks a replay on other values.
OVERFLOWS = (False, False, True, False)


def fuse_optimizer(optimizer: Any) -> Verdict:
    """Swap `optimizer` if it agrees. This must come before a scheduler takes hold of its `step`."""
    name = type(optimizer).__name__
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        return unsupported(f"PyTorch's fused {name} already takes few launches and reads nothing")
    if type(optimizer) not in (torch.optim.SGD, MuSGD) or "step" in vars(optimizer):
        return unsupported(f"only plain SGD and MuSGD are fused, and this is {name}")

    def check_and_swap() -> Verdict:
        ours, stock = swap_in(_replica(optimizer), FusedStepping), _replica(optimizer)
        if wrong := _disagreement(ours, stock):
            return differs(f"the fused step disagreed with {name} in its {wrong}")
        swap_in(optimizer, FusedStepping)._fast_local_muon = ours.orthogonalise  # The very graph that was checked.
        return AGREES

    obstacle = device_obstacle(_weights(optimizer)[0].device) or FusedStepping.obstacle(optimizer)
    return unless(obstacle) and attempt(check_and_swap)


def _weights(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _replica(optimizer: Any) -> Any:
    replica = copy.copy(optimizer)
    vars(replica).update(vars(optimizer), state=defaultdict(dict))
    replica.param_groups = [
        group
        | {"lr": RATE, "momentum": MOMENTUM, "weight_decay": DECAY if group["weight_decay"] else 0.0}
        | {"params": [nn.Parameter(weight.detach().clone()) for weight in group["params"] if weight.requires_grad]}
        for group in optimizer.param_groups
    ]
    return replica


@torch.no_grad()
def _disagreement(ours: Any, stock: Any) -> str | None:
    pairs = list(zip(_weights(ours), _weights(stock), strict=True))
    starts = {weight: weight.clone() for _, weight in pairs}
    generator = torch.Generator(pairs[0][0].device).manual_seed(0)
    for overflow in OVERFLOWS:
        for our_weight, stock_weight in pairs:
            our_weight.grad = torch.empty_like(our_weight).normal_(0, GRADIENT_SIZE, generator=generator)
            stock_weight.grad = None if overflow else our_weight.grad.clone()
        ours.found_inf = pairs[0][0].new_full((), overflow)
        ours.step()
        stock.step()
    for our_group, group in zip(ours.param_groups, stock.param_groups, strict=True):
        norms: dict[str, list[Tensor]] = defaultdict(list)  # Of the error, and of what it is an error in.
        for our_weight, weight in zip(our_group["params"], group["params"], strict=True):
            if ours.state[our_weight].keys() != stock.state[weight].keys():
                return "state's entries"
            norms["updated weights"] += [weight.dist(our_weight), weight.dist(starts[weight])]
            for name, value in stock.state[weight].items():
                norms[name] += [value.dist(ours.state[our_weight][name]), value.norm()]
        for name, values in norms.items():
            error, size = torch.stack(values).view(-1, 2).norm(dim=0).tolist()
            if not error <= (MUON_STEP if group.get("use_muon") else OPTIMIZER_STEP) * size:
                return name
    return None
