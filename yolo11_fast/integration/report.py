"""`report`: what ran on kernels, what did not, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from yolo11_fast.guard.verdict import AGREES, NOT_RUN, Kind, Verdict, unsupported
from yolo11_fast.integration.modules.base import ModuleSwap
from yolo11_fast.integration.network import check_module, is_yolo
from yolo11_fast.integration.notes import notes_of
from yolo11_fast.ops import dispatch
from yolo11_fast.versions import TORCH_OBSTACLE

_NAMES_SHOWN = 3
_STATES = {Kind.AGREES: "accelerated", Kind.UNCHECKED: "not yet", Kind.DIFFERS: "stock", Kind.UNSUPPORTED: "stock"}


@dataclass(frozen=True)
class Entry:
    scope: str  # "model", or the last "training", "validation" or "prediction".
    part: str
    reason: str | None  # Why it has not run accelerated. None if it has.
    modules: tuple[str, ...] = ()
    verdict: Verdict = field(default=AGREES, repr=False)

    @property
    def state(self) -> str:
        return _STATES[self.verdict.kind]

    @property
    def text(self) -> str:
        count = f" ×{len(self.modules)}" if len(self.modules) > 1 else ""
        if self.verdict or self.verdict == NOT_RUN:
            return f"{self.part}{count}" + ("" if self.verdict else f": {self.verdict}")
        names = ", ".join(self.modules[:_NAMES_SHOWN]) + ", …" * (len(self.modules) > _NAMES_SHOWN)
        return f"{self.part}{count}{f' ({names})' if names else ''}: {self.verdict}"

    def __str__(self) -> str:
        return f"{self.state:13}{self.text}"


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

    def summary(self) -> str:
        """One line for what is accelerated, and one for each cause that keeps something stock."""
        by_verdict: dict[Verdict, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            by_verdict[entry.verdict].append(entry)

        def parts(entries: list[Entry]) -> str:
            return ", ".join(dict.fromkeys(entry.part.partition(":")[0] for entry in entries))

        lines = [f"yolo11_fast: accelerated: {parts(by_verdict.pop(AGREES, [])) or 'nothing'}"]
        if waiting := by_verdict.pop(NOT_RUN, []):
            lines[0] += f"; still to run: {parts(waiting)}"
        for verdict, entries in by_verdict.items():
            lines.append(
                f"  not accelerated: {entries[0].text if len(entries) == 1 else f'{parts(entries)}: {verdict}'}"
            )
        return "\n".join(lines)


def report(model: Any) -> Report:
    """Say, for a `YOLO` object or any module, what has run accelerated, what runs stock, and why."""
    is_trainer = hasattr(type(model), "setup_model")
    if not is_trainer:
        check_module(model)
    trainer, predictor = model if is_trainer else vars(model).get("trainer"), vars(model).get("predictor")
    network = model.model if is_trainer or is_yolo(model) else model
    entries = list(_network_entries("model", network, placed=is_trainer))
    if trainer is not None:
        trained = list(_network_entries("training", getattr(trainer, "model", None), placed=True))
        # Training ends by loading a fresh copy, of which there is nothing to say until it has run.
        entries = [entry for entry in entries if entry.verdict != NOT_RUN or is_trainer or not trained]
        shown = {(entry.part, entry.verdict) for entry in entries}
        entries += [entry for entry in trained if (entry.part, entry.verdict) not in shown]
        entries += [*_noted("training", trainer), *_noted("training", getattr(trainer, "validator", None))]
        if getattr(trainer, "ddp", False):
            elsewhere = unsupported("its workers trained, and rank 0 has logged their report")
            entries.append(_entry("training", "this process", elsewhere))
    if is_yolo(model):
        entries += [*_noted("validation", model), *_noted("prediction", predictor)]
    unprobed = Counter({key: count for key, count in dispatch.calls.items() if key[1] != dispatch.ASKED_FOR_TWIN})
    return Report(tuple(entries), unprobed, _device_note())


def _entry(scope: str, part: str, verdict: Verdict, modules: tuple[str, ...] = ()) -> Entry:
    return Entry(scope, part, None if verdict else verdict.cause, modules, verdict)


def _noted(scope: str, owner: object) -> list[Entry]:
    return [_entry(scope, part, verdict) for part, verdict in notes_of(owner).items()]


def _network_entries(scope: str, network: Any, placed: bool) -> Iterator[Entry]:
    if not isinstance(network, nn.Module):  # An exported model is a path.
        return
    groups: dict[tuple[str, Verdict], list[str]] = defaultdict(list)
    states: dict[str, Verdict] = {}
    for name, module in network.named_modules():
        verdicts = notes_of(module)
        if isinstance(module, ModuleSwap) and hasattr(type(module), "role"):
            states[name] = module.swap_state(placed=placed)
            if states[name] == NOT_RUN:  # Its parent's op may stand in for it, as attention does for its `pe`.
                states[name] = states.get(name.rpartition(".")[0], NOT_RUN)
            verdicts = {module.part: states[name]}
        for part, verdict in verdicts.items():
            groups[f"{part}: {type(module).__name__}", verdict].append(name or "the root")
    for (part, verdict), names in sorted(groups.items(), key=str):
        yield _entry(scope, part, verdict, tuple(names))
    for module in network.modules():
        yield from _noted(scope, vars(module).get("criterion"))


def _device_note() -> str | None:
    if TORCH_OBSTACLE:
        return f"Everything runs as stock, because {TORCH_OBSTACLE}"
    if dispatch.INTERPRETING:
        return "Kernels run in Triton's interpreter, which is slow and only shows that they are right."
    return None if torch.cuda.is_available() else "There is no NVIDIA GPU here, so everything runs stock."
