"""`report`: what is swapped, what is not, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from yolo11_fast.integration.modules.base import ModuleSwap
from yolo11_fast.integration.network import check_module, is_yolo
from yolo11_fast.integration.notes import notes_of
from yolo11_fast.ops import dispatch
from yolo11_fast.wiring.attachments import attachment

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Entry:
    scope: str  # "model", or the last "training", "validation" or "prediction".
    part: str
    reason: str | None  # Why it runs stock. None if it is accelerated.
    modules: tuple[str, ...] = ()

    def __str__(self) -> str:
        count = f" ×{len(self.modules)}" if len(self.modules) > 1 else ""
        if self.reason is None:
            return f"accelerated  {self.part}{count}"
        names = ", ".join(self.modules[:_NAMES_SHOWN]) + ", …" * (len(self.modules) > _NAMES_SHOWN)
        return f"stock        {self.part}{count}{f' ({names})' if names else ''}: {self.reason}"


@dataclass(frozen=True, repr=False)
class Report:
    entries: tuple[Entry, ...]
    # Calls in this process, by op and then "kernel" or the reason for the PyTorch twin. Graph replays make none.
    calls: Counter[tuple[str, str]]
    device_note: str | None

    def __repr__(self) -> str:
        lines = [] if self.entries else ["nothing is accelerated"]
        for scope in dict.fromkeys(entry.scope for entry in self.entries):
            lines += [f"{scope}:", *(f"  {entry}" for entry in self.entries if entry.scope == scope)]
        if self.calls:
            lines.append("op calls in this process:")
            for (op, how), count in sorted(self.calls.items()):
                lines.append(f"  {op} ×{count}: {'Triton kernel' if how == dispatch.KERNEL else f'PyTorch, as {how}'}")
        return "\n".join([*lines, *filter(None, [self.device_note])])


def report(model: Any) -> Report:
    """Say, for a `YOLO` object or any module, what is swapped, what runs stock, and why."""
    is_trainer = hasattr(type(model), "setup_model")
    if not is_trainer:
        check_module(model)
    trainer, predictor = model if is_trainer else vars(model).get("trainer"), vars(model).get("predictor")
    network = model.model if is_trainer or is_yolo(model) else model
    entries = list(_network_entries("model", network))
    if trainer is not None:
        shown = {(entry.part, entry.reason) for entry in entries}
        trained = _network_entries("training", trainer.model)
        entries += [entry for entry in trained if (entry.part, entry.reason) not in shown]
        entries += [*_noted("training", trainer), *_noted("training", getattr(trainer, "validator", None))]
        if getattr(trainer, "ddp", False):
            entries.append(Entry("training", "this process", "its workers trained, and rank 0 has logged their report"))
    if is_yolo(model):
        entries += [*_noted("validation", model), *_noted("prediction", predictor)]
    unprobed = Counter({key: count for key, count in dispatch.calls.items() if key[1] != dispatch.ASKED_FOR_TWIN})
    return Report(tuple(entries), unprobed, _device_note(network))


def _noted(scope: str, owner: object) -> list[Entry]:
    return [] if owner is None else [Entry(scope, part, reason) for part, reason in notes_of(owner).items()]


def _network_entries(scope: str, network: Any) -> Iterator[Entry]:
    if not isinstance(network, nn.Module):  # An exported model is a path.
        return
    groups: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for name, module in network.named_modules():
        verdicts = notes_of(module)
        if isinstance(module, ModuleSwap):
            replaced = "its forward is replaced" if attachment(module) == "a replaced forward" else None
            verdicts = {module.part: module.class_obstacle() or module.child_obstacle() or replaced}
        for part, reason in verdicts.items():
            groups[f"{part}: {type(module).__name__}", reason].append(name or "the root")
    yield from (Entry(scope, part, reason, tuple(names)) for (part, reason), names in sorted(groups.items(), key=str))
    for module in network.modules():
        yield from _noted(scope, vars(module).get("criterion"))


def _device_note(network: Any) -> str | None:
    if dispatch.INTERPRETING:
        return "Kernels run in Triton's interpreter, which is slow and only shows that they are right."
    if not torch.cuda.is_available():
        return "There is no NVIDIA GPU here, so everything runs stock."
    weight = next(network.parameters(), None) if isinstance(network, nn.Module) else None
    reason = dispatch.obstacle(weight) if weight is not None and weight.is_cuda else None
    return reason and f"Everything runs stock: {reason}."
