"""The swap of a whole Ultralytics model: its criterion is accelerated, and its step may be replayed from a graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import AGREES, Verdict, differs
from yolo11_fast.integration import compat
from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.modules.base import TABLE
from yolo11_fast.integration.modules.logits import logits_by_level
from yolo11_fast.integration.notes import can_have_notes, notes_of
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import StockClass, Swap, runs_as_stock, swap_in, swapped_out


class ModelSwap(Swap, StockClass):
    _fast_plan: Plan
    _fast_local_step: Callable[[Any], Any] | None = None  # A captured step, which stands in for `uncaptured_loss`.

    @staticmethod
    def matches(module: nn.Module) -> bool:
        methods = all(hasattr(type(module), name) for name in ("loss", "init_criterion"))
        return methods and isinstance(module._modules.get("model"), nn.Sequential)

    @staticmethod
    def install(model: Any, plan: Plan, *, probing: bool) -> None:
        swap_in(model, ModelSwap)._fast_plan = plan
        if probing:  # Else its first call does this.
            model._accelerated(getattr(model, "criterion", None))

    def init_criterion(self, *args: Any, **kwargs: Any) -> Any:
        return self._accelerated(super().init_criterion(*args, **kwargs))

    @torch.compiler.disable
    def _accelerated(self, criterion: Any) -> Any:
        if can_have_notes(criterion) and not notes_of(criterion):
            criteria.accelerate_criterion(criterion, self._fast_plan)
        return criterion

    def loss(self, *args: Any, **kwargs: Any) -> Any:
        if self._fast_local_step is None or len(args) != 1 or kwargs or runs_as_stock():
            return self.uncaptured_loss(*args, **kwargs)
        return self._fast_local_step(*args)

    def uncaptured_loss(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().loss(*args, **kwargs)
        criterion = self.prepare_criterion()
        if len(args) != 1 or kwargs or not (self.has_plain_loss() and criteria.takes_levels(criterion)):
            return super().loss(*args, **kwargs)
        # No code but ours comes between the head and the criterion, so the head's logits need not be concatenated.
        head, features = self.model[-1], inputs_of_last_layer(self, args[0]["img"])
        logits = logits_by_level(self._fast_plan, head, features, list(criteria.branch_losses(criterion)))
        return criterion(head(features) if logits is None else logits, args[0])

    def has_plain_loss(self) -> Verdict:
        """Whether `loss` is known to do nothing but run the layers on the images and call the criterion."""
        return self._fast_plan.recognise(PLAIN_LOSS, self)

    def prepare_criterion(self) -> Any:
        """The criterion, accelerated. None if there is none yet and an unknown `loss` may make it in its own way."""
        if getattr(self, "criterion", None) is None and self.has_plain_loss():
            self.criterion = self.init_criterion()
        return self._accelerated(getattr(self, "criterion", None))

    def _predict_augment(self, *args: Any, **kwargs: Any) -> Any:
        with swapped_out(self.model[-1]):  # Stock augments only for a head of exactly its own class.
            return super()._predict_augment(*args, **kwargs)


def inputs_of_last_layer(model: Any, images: Tensor) -> Any:
    """A layer's `f` names the layers whose outputs it takes, with −1 for the one before. `save` lists those."""
    outputs: list[Any] = []
    latest = images
    for remaining, layer in zip(range(len(model.model), 0, -1), model.model, strict=True):
        sources = [latest if source == -1 else outputs[source] for source in _as_list(layer.f)]
        inputs = sources[0] if isinstance(layer.f, int) else sources
        if remaining == 1:
            return inputs
        latest = layer(inputs)
        outputs.append(latest if layer.i in model.save else None)
    return None


def _as_list(sources: int | Sequence[int]) -> Sequence[int]:
    return [sources] if isinstance(sources, int) else sources


class _Signer(nn.Module):
    """A layer whose output says what it was made from."""

    def __init__(self, index: int, sources: Any) -> None:
        super().__init__()
        self.i, self.f = index, sources

    def forward(self, x: Any) -> Tensor:
        parts = x if isinstance(x, list) else [x]
        return torch.stack([(place + 2) * part for place, part in enumerate(parts)]).sum(0).sin() + self.i


def _probe(model: Any) -> Verdict:
    shell: Any = object.__new__(model.__class__)
    nn.Module.__init__(shell)
    shell.model = nn.Sequential(*map(_Signer, range(6), (-1, -1, 0, [-1, 1], -2, [3, -1, 0])))
    shell.save, shell.criterion, batch = [0, 1, 2, 3], lambda *arguments: arguments, {"img": torch.rand(2, 3, 4, 4)}
    for training in (True, False):
        preds, given = shell.train(training).loss(batch)
        if given is not batch or not torch.equal(preds, shell.model[-1](inputs_of_last_layer(shell, batch["img"]))):
            return differs("its loss does more than run the layers and call the criterion")
    return AGREES


def _examples(networks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    yield compat.find("nn.tasks:BaseModel")()
    yield from (module for network in networks for module in network.modules() if ModelSwap.matches(module))


PLAIN_LOSS = Role(
    "a model's loss and layer loop",
    part=None,  # Running it as written costs too little to be worth a risk.
    table=TABLE,
    methods=("loss", "forward"),
    probe=_probe,
    examples=_examples,
    honours=("init_criterion", "_predict_augment", "_profile_one_layer", "feature_visualization"),
)
