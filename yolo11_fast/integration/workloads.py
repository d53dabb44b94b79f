"""What the command line and the benchmarks ask of Ultralytics: real runs, with places to put a clock."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any
from unittest.mock import patch

import psutil
import torch
from ultralytics import YOLO
from ultralytics.cfg import TASKS, get_cfg, merge_equals_args, smart_value
from ultralytics.data.dataset import ClassificationDataset, YOLODataset
from ultralytics.data.utils import check_cls_dataset, check_det_dataset

from yolo11_fast.integration.api import accelerate

Callbacks = Mapping[str, Callable[[Any], None]]
_TEXT_KEYS = ("name", "project", "skip", "trust")


class StopRun(Exception):
    """Raised by a callback to end a training without its last validation and checkpoint."""


def parse_arguments(words: Sequence[str]) -> dict[str, Any]:
    """Ultralytics' `key=value` words, and our `skip=a,b` and `trust=a,b`. A key alone means true. Raises ValueError."""
    arguments: dict[str, Any] = {}
    try:
        for word in merge_equals_args(list(words)):
            key, equals, value = (f"task={word}" if word in TASKS else word).partition("=")
            if not equals and not isinstance(getattr(get_cfg(), key, None), bool):
                raise ValueError(f"expected key=value, got {word!r}")
            arguments[key] = True if not equals else value if key in _TEXT_KEYS else smart_value(value)
        get_cfg(overrides={key: value for key, value in arguments.items() if key not in ("skip", "trust")})
    except (SyntaxError, TypeError) as error:
        raise ValueError(str(error).split("\n\n")[0]) from None  # The rest is the help of another command.
    for key in arguments.keys() & {"skip", "trust"}:
        arguments[key] = [name.strip(" '\"") for name in arguments[key].strip("[]").split(",") if name]
    return arguments


@dataclass(frozen=True)
class Run:
    model: str
    arguments: Mapping[str, Any]
    skip: Sequence[str] | None = None  # The swaps left out of an accelerated run. None for a stock run.
    trust: Sequence[str] = ()

    def load(self, callbacks: Callbacks | None = None) -> Any:
        yolo = YOLO(self.model, task=self.arguments.get("task"))
        for event, callback in (callbacks or {}).items():
            yolo.add_callback(event, callback)
        return yolo if self.skip is None else accelerate(yolo, skip=self.skip, trust=self.trust)


def train(run: Run, callbacks: Callbacks | None = None) -> Any:
    """Train for a benchmark, and return the `YOLO` object."""
    yolo = run.load(callbacks)
    # The check of mixed precision downloads another model, and only the first run would pay for that.
    no_download = patch("ultralytics.engine.trainer.check_amp", lambda model: next(model.parameters()).is_cuda)
    with no_download, suppress(StopRun):
        yolo.train(**run.arguments)
    return yolo


def repeat_batches(run: Run, schedule: Callable[[Any], Iterator[None]], count: int = 1) -> Any:
    """Train in turn on the loader's first `count` batches, which are already on the device.

    `schedule(trainer)` yields once before each step. It finds the batches in `trainer.train_loader.batches`.
    """

    def replace_loader(trainer: Any) -> None:
        batches = [
            {name: value.to(trainer.device) if hasattr(value, "to") else value for name, value in batch.items()}
            for batch in islice(trainer.train_loader, count)
        ]
        trainer.train_loader = _RepeatingLoader(trainer.train_loader, batches, schedule(trainer))

    def refuse_retry(trainer: Any) -> None:
        if not isinstance(trainer.train_loader, _RepeatingLoader):
            raise MemoryError("the batch does not fit in the GPU's memory")

    return train(run, {"on_pretrain_routine_end": replace_loader, "on_train_epoch_start": refuse_retry})


class _RepeatingLoader:
    def __init__(self, stock: Any, batches: Sequence[dict[str, Any]], steps: Iterator[None]) -> None:
        self._stock, self.batches, self._steps = stock, batches, steps

    def __len__(self) -> int:
        return 100_000  # The schedule ends first.

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for _, batch in zip(self._steps, cycle(self.batches)):
            yield dict(batch)
        raise StopRun

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)


def forward_once(trainer: Any) -> None:
    """The network and its loss on the trainer's first batch, from inside the schedule of `repeat_batches`."""
    with torch.autocast("cuda", torch.bfloat16 if trainer.args.amp == "bf16" else torch.float16, bool(trainer.amp)):
        trainer.model(trainer.preprocess_batch(dict(trainer.train_loader.batches[0])))


def load_without_training(run: Run, callbacks: Callbacks) -> Any:
    """Bring batches to the device as training does, with its epoch and batch callbacks, until one raises StopRun."""

    def load(trainer: Any) -> None:
        for epoch in range(trainer.epochs):
            trainer.epoch = epoch
            trainer.run_callbacks("on_train_epoch_start")
            for batch in trainer.epoch_batches() if hasattr(trainer, "epoch_batches") else trainer.train_loader:
                trainer.preprocess_batch(batch)
                trainer.run_callbacks("on_train_batch_end")
            trainer.run_callbacks("on_train_epoch_end")

    return train(run, {**callbacks, "on_train_start": load})


def task_of(model: str, task: str | None = None) -> str:
    """`task` is needed only for a YAML file that does not tell."""
    return YOLO(model, task=task).task


def index_dataset(data: str, task: str, split: str) -> list[str]:
    """The image files of a split. This also builds its label cache, which the first run would otherwise pay for."""
    if task == "classify":
        dataset = ClassificationDataset(check_cls_dataset(data)[split], get_cfg(), prefix=split)
        return [sample[0] for sample in dataset.samples]
    description = check_det_dataset(data)
    return YOLODataset(img_path=description[split], data=description, task=task, augment=False).im_files


def cpu_seconds() -> float:
    """Used so far by this process and by its loader workers, running or ended."""
    process, seconds = psutil.Process(), 0.0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(member.cpu_times()[:4])
    return seconds
