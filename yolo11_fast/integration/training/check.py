"""Swaps an optimizer whose code is known. MuSGD must also match its fused step, on copies of the weights."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.graph.capture import device_obstacle
from yolo11_fast.guard.compare import MUON_STEP, OPTIMIZER_STEP
from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import AGREES, Verdict, agrees, attempt, differs, unless, unsupported
from yolo11_fast.integration import compat
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import swap_in
from yolo11_fast.integration.training.optimizer import TABLE, FusedAdam, FusedSgd

# A run starts at a rate of zero, and its decay is too slight to show. With these, every term of a step counts.
RATE, MOMENTUM, DECAY, GRADIENT_SIZE = 0.1, 0.8, 0.25, 0.01
# Muon's graph is captured in the second step, so the last checks a replay on other values.
OVERFLOWS = (False, False, True, False)


def fuse_optimizer(optimizer: Any, plan: Plan) -> Verdict:
    """This must come before a scheduler takes hold of the optimizer's `step`."""
    kind = type(optimizer)
    role, fused = _PYTORCHS.get(kind, (MUSGD, FusedSgd))
    if role is MUSGD and not hasattr(optimizer, "muon"):
        return unsupported(f"only plain SGD, MuSGD, Adam and AdamW are fused, and this is {kind.__name__}")
    if "step" in vars(optimizer):
        return unsupported("the optimizer's step is replaced")
    verdict = unless(device_obstacle(_weights(optimizer)[0].device)) and plan.recognise(role, kind)
    if verdict and role is MUSGD:
        verdict = attempt(lambda: _compare(optimizer))
    if verdict:  # It keeps the very graph that was checked.
        vars(swap_in(optimizer, fused)).update(
            _fast_plan=plan, _fast_role=role.name, _fast_local_muon=verdict.facts.get("graph")
        )
    return verdict


def _compare(optimizer: Any) -> Verdict:
    ours, stock = swap_in(_replica(optimizer), FusedSgd), _replica(optimizer)
    if wrong := _disagreement(ours, stock):
        return differs(f"the fused step disagreed with {type(optimizer).__name__} in its {wrong}")
    return agrees(graph=ours.orthogonalise)


def _probe(kind: Any) -> Verdict:
    shapes = (16, 3, 3, 3), (24, 16, 1, 1), (20, 6), (8, 8, 3, 1), (5,)
    *matrices, vector = (nn.Parameter(torch.randn(shape) / 8) for shape in shapes)
    for nesterov in (True, False):
        groups = [{"params": matrices, "use_muon": True}, {"params": [vector]}]
        _compare(kind(groups, weight_decay=DECAY, nesterov=nesterov, muon=0.2, sgd=0.7)).require()
    return AGREES


def _examples(networks: Sequence[nn.Module]) -> Iterator[Any]:
    with suppress(ImportError, AttributeError):
        yield compat.find("optim:MuSGD")


def _pytorchs(kind: type, module: str) -> Role:
    """PyTorch's own step is known for as long as nobody has replaced a part of it."""
    home, names = (
        import_module(f"torch.optim.{module}"),
        (module, f"_multi_tensor_{module}", f"_single_tensor_{module}"),
    )
    library = ((kind, "step"), *((home, name) for name in names))
    return Role(f"PyTorch's {kind.__name__}", None, TABLE, (), lambda _: AGREES, lambda _: (), library=library)


MUSGD = Role("MuSGD's step", None, TABLE, ("step",), _probe, _examples)
_PYTORCHS: dict[type, tuple[Role, type]] = {
    kind: (_pytorchs(kind, module), fused)
    for kind, module, fused in (
        (torch.optim.SGD, "sgd", FusedSgd),
        (torch.optim.Adam, "adam", FusedAdam),
        (torch.optim.AdamW, "adam", FusedAdam),
    )
}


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
