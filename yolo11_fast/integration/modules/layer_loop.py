"""A model's loop over its layers, with upsamplings and concatenations written in place by the layers before them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import AGREES, Verdict, differs
from yolo11_fast.integration import compat
from yolo11_fast.integration.modules.base import TABLE
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import stock_class, swaps_take
from yolo11_fast.wiring.attachments import attachment
from yolo11_fast.wiring.inbox import exposed
from yolo11_fast.wiring.network import run_layers


def call_as_written(layer: nn.Module, x: Any) -> Any:
    return layer(exposed(x))


def run_model(plan: Plan, model: Any, images: Any, call_last: Callable[[Any, Any], Any] = call_as_written) -> Any:
    """What a known loop gives. `call_last` gets the last layer, and its input in a form that only our code may see."""
    fuses = swaps_take(images) and bool(plan.kernels and plan.wants("norm"))
    return run_layers(
        list(model.model),
        images,
        concatenates=lambda layer: fuses and _concatenates(plan, layer),
        doubles=_doubles,
        call_last=call_last,
    )


def _looks_like_concatenation(layer: Any) -> bool:
    return vars(layer).get("d") == 1 and not layer._modules


def _concatenates(plan: Plan, layer: nn.Module) -> bool:
    return _looks_like_concatenation(layer) and not attachment(layer) and bool(plan.recognise(CONCATENATION, layer))


def _doubles(layer: Any) -> bool:
    if stock_class(layer) is not nn.Upsample or attachment(layer):
        return False
    return (layer.mode, layer.scale_factor, layer.size, layer.align_corners) == ("nearest", 2, None, None)


def _probe_concatenation(layer: nn.Module) -> Verdict:
    parts = [torch.randn(2, width, 4, 5) for width in (1, 3, 2)]
    return (
        AGREES
        if torch.equal(layer.forward(parts), torch.cat(parts, 1))
        else differs("it does not just join its inputs")
    )


def _concatenations(networks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    owners = compat.find("nn.modules.conv:Concat")(), *networks
    return (layer for owner in owners for layer in owner.modules() if _looks_like_concatenation(layer))


class _Signer(nn.Module):
    """A layer whose output says what it was made from."""

    def __init__(self, index: int, sources: Any) -> None:
        super().__init__()
        self.i, self.f = index, sources

    def forward(self, x: Any) -> Tensor:
        parts = x if isinstance(x, list) else [x]
        return torch.stack([(place + 2) * part for place, part in enumerate(parts)]).sum(0).sin() + self.i


def probe_loop(run: Callable[[Any, Tensor], Any], model: Any) -> Verdict:
    """Whether `run`, given an object of the class of `model` and images, only runs that object's layers."""
    shell: Any = object.__new__(model.__class__)
    nn.Module.__init__(shell)
    shell.model = nn.Sequential(*map(_Signer, range(6), (-1, -1, 0, [-1, 1], -2, [3, -1, 0])))
    shell.save, images = [0, 1, 2, 3], torch.rand(2, 3, 4, 4)
    for training in (True, False):
        if not torch.equal(run(shell.train(training), images), run_model(Plan(), shell, images)):
            return differs("it does more than run its layers")
    return AGREES


def models_in(networks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    yield compat.find("nn.tasks:BaseModel")()
    yield from (module for network in networks for module in network.modules() if is_model(module))


def is_model(module: nn.Module) -> bool:
    methods = all(hasattr(type(module), name) for name in ("loss", "init_criterion"))
    return methods and isinstance(module._modules.get("model"), nn.Sequential)


# Running either as written costs too little to be worth a risk, so a user cannot vouch for them.
CONCATENATION = Role(
    "Concat",
    part=None,
    table=TABLE,
    methods=("forward", "__call__"),
    probe=_probe_concatenation,
    examples=_concatenations,
    library=((nn.Upsample, "forward"),),
)
LAYER_LOOP = Role(
    "a model's layer loop",
    part=None,
    table=TABLE,
    methods=("_predict_once",),
    probe=partial(probe_loop, lambda model, images: model._predict_once(images)),
    examples=models_in,
    honours=("_profile_one_layer", "feature_visualization"),
    library=((nn.Sequential, "forward"),),
)
