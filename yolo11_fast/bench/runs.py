"""Jobs that time Ultralytics as users call it. Each expects a process of its own."""

import os
import shutil
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from yolo11_fast.bench.jobs import Preparation
from yolo11_fast.bench.profiles import profiling
from yolo11_fast.bench.results import OURS, STOCK, Row
from yolo11_fast.bench.scenario import REHEARSAL_ARGUMENTS, TASKS, Scenario
from yolo11_fast.bench.timer import Timer, kernel_device, spread
from yolo11_fast.bench.worker import wait_for_turn
from yolo11_fast.guard.verdict import AGREES, NOT_RUN
from yolo11_fast.integration import workloads
from yolo11_fast.integration.notes import notes_of
from yolo11_fast.integration.plan import SKIPPED
from yolo11_fast.integration.report import report
from yolo11_fast.ops import dispatch

# Enough for capture, and for the gradient scaler to stop skipping steps.
WARM_UP_STEPS, WINDOWS, WINDOW_STEPS = 96, 7, 16
REHEARSED = (3, 1, 1)  # The third step replays.
START_UP_STEPS, EPOCHS = 32, 3
# With 80 classes, `optimizer=auto` picks a rate for fine-tuning, at which a short run from scratch learns little.
QUICK_LEARNING = {"optimizer": "AdamW", "lr0": 0.002, "warmup_bias_lr": 0.0}
INFERENCE_KEYS = ("imgsz", "compile", "device", "project", "name", "exist_ok", "half", "quantize", "conf", "iou")


def run_of(scenario: Scenario, variant: str, **choices: Any) -> workloads.Run:
    """`variant` is STOCK, OURS, "without SWAP", "compile" or "compile MODE". The user may override `choices`."""
    word, _, rest = variant.partition(" ")
    arguments = {"batch": scenario["batch"], "imgsz": scenario["imgsz"], "epochs": EPOCHS}
    arguments |= {"close_mosaic": 0, "val": False, "plots": False, **choices}
    arguments |= {**scenario.arguments, **(REHEARSAL_ARGUMENTS if scenario.rehearsing else {})}
    arguments |= {
        "data": scenario.data,
        "project": str(scenario.folder),
        "name": f"runs/{os.getpid()}",
        "exist_ok": True,
    }
    arguments |= {"device": 0 if kernel_device().type == "cuda" else "cpu"}
    if word == "compile":
        arguments["compile"] = rest or True
    for key in ("model", "task"):
        arguments.pop(key, None)
    skip = [*arguments.pop("skip", ()), *([rest] if word == "without" else [])]
    return workloads.Run(scenario.model, arguments, skip if word in (OURS, "without") else None)


def prepare_data(scenario: Scenario) -> None:
    scenario.write_inputs()
    for split in ("train", "val"):
        workloads.index_dataset(scenario.data, scenario.task, split)


def prepare_weights(scenario: Scenario) -> None:
    if not scenario.model.endswith(".pt") and not scenario.trained_weights.exists():
        finished = scenario.trained_weights.parents[1]
        run = run_of(scenario, STOCK, nbs=scenario["batch"], warmup_epochs=0.5, **QUICK_LEARNING)
        workloads.train(replace(run, arguments={**run.arguments, "name": f"{finished.name}-unfinished"}))
        (scenario.folder / f"{finished.name}-unfinished").replace(finished)


def data_of(scenario: Scenario) -> Preparation:
    return Preparation(f"{scenario.task} data {scenario.data}", partial(prepare_data, scenario))


def weights_of(scenario: Scenario) -> Preparation:
    return Preparation(f"weights {scenario.trained_weights}", partial(prepare_weights, scenario))


def score_name(scenario: Scenario) -> str:
    return "accuracy" if scenario.task == "classify" else "map"


def stock_parts(run: workloads.Run, yolo: Any) -> list[str]:
    """What `report` says ran stock unasked. An accelerated run that launched no kernel is no measurement of ours."""
    if run.skip is None:
        return []
    if not any(how == dispatch.KERNEL for _, how in dispatch.calls):
        raise RuntimeError(f"no kernel ran: {' '.join(str(report(yolo)).split())}")
    unused = notes_of(yolo.trainer.validator) if run.arguments.get("val") is False else {}
    entries = [entry for entry in report(yolo).entries if entry.part not in unused]
    return [
        f"{entry.part} ran stock: {entry.reason}"
        for entry in entries
        if entry.verdict not in (AGREES, NOT_RUN, SKIPPED)
    ]


def without_loader(run: workloads.Run) -> workloads.Run:
    """With stock's loader, every variant gets the same batch."""
    skip = None if run.skip is None else [*run.skip, "loader"]
    return replace(run, arguments={**run.arguments, "workers": 0}, skip=skip)


def time_step(scenario: Scenario, variant: str, optimizer: str) -> Row:
    """The trainer's own loop, on a batch that is already on the device. A step is one batch."""
    timer, row = Timer(scenario.rehearsing), Row()
    warm_up, windows, window_steps = REHEARSED if scenario.rehearsing else (WARM_UP_STEPS, WINDOWS, WINDOW_STEPS)

    def schedule(trainer: Any) -> Iterator[None]:
        _require_batch(trainer, run)
        yield
        row.metrics["first_loss"] = trainer.loss.item()
        steps = -(-window_steps // trainer.accumulate) * trainer.accumulate  # Each window holds whole optimizer steps.
        yield from [None] * (warm_up - 1)
        wait_for_turn()
        timer.reset_peak()
        samples, hosts = [], []
        for _ in range(windows + (not scenario.rehearsing)):
            start = timer.clock()
            yield from [None] * steps
            samples.append((timer.clock() - start) / steps)
        samples = samples[-windows:]  # The first refilled the allocator's cache.
        for _ in range(steps):
            start = timer.clock()
            yield
            hosts.append(timer.host_clock() - start)
        with timer.counting_syncs() as syncs:
            yield from [None] * steps
        if not scenario.rehearsing:
            with profiling(scenario.folder / "profiles" / f"{scenario.name}-{optimizer}-{variant}", trainer.accumulate):
                yield from [None] * trainer.accumulate
        if not trainer.loss.isfinite():
            raise RuntimeError(f"the loss became {trainer.loss.item()}, so optimizer steps were skipped")
        wall_ms = statistics.median(samples)
        row.series["ms"] = samples
        row.metrics.update(wall_ms=wall_ms, spread=spread(samples), host_ms=statistics.mean(hosts))
        row.metrics.update(images_per_s=1000 * trainer.batch_size / wall_ms, syncs=len(syncs) / steps)
        row.metrics["peak_mib"] = timer.peak_mib("reserved")
        row.notes.extend(f"a host sync at {place}" for place in dict.fromkeys(syncs) if variant == OURS)

    run = without_loader(run_of(scenario, variant, optimizer=optimizer, lr0=0.001, warmup_epochs=0))
    row.notes.extend(stock_parts(run, workloads.repeat_batches(run, schedule)))
    return row


def _require_batch(trainer: Any, run: workloads.Run) -> None:
    if trainer.train_loader.batch_size != run.arguments["batch"] or trainer.batch_size != run.arguments["batch"]:
        raise RuntimeError(f"batch={run.arguments['batch']} is more than the GPU's memory or the data set holds")


class _EpochClock:
    """Times each epoch's batches. The first few of a run count as start-up instead."""

    def __init__(self, timer: Timer, run: workloads.Run) -> None:
        self._timer, self._run, self._began = timer, run, timer.host_clock()
        self._batches = self._skipped = 0
        self._start = (0.0, 0.0)
        self.start_up_s = 0.0
        self.images_per_s: list[float] = []
        self.cpu_ms: list[float] = []
        self.callbacks = {
            "on_train_epoch_start": self._start_epoch,
            "on_train_batch_end": self._end_batch,
            "on_train_epoch_end": self._end_epoch,
        }

    def _now(self) -> tuple[float, float]:
        return self._timer.clock(), 1000 * workloads.cpu_seconds()

    def _start_epoch(self, trainer: Any) -> None:
        _require_batch(trainer, self._run)
        self._skipped, self._start = 0, self._now()

    def _end_batch(self, trainer: Any) -> None:
        self._batches += 1
        if self._batches == min(START_UP_STEPS, max(len(trainer.train_loader) // 2, 1)):
            self._start = self._now()
            self.start_up_s = (self._start[0] - self._began) / 1000
            self._skipped = self._batches * trainer.batch_size

    def _end_epoch(self, trainer: Any) -> None:
        loader = trainer.train_loader
        images = min(len(loader.dataset), len(loader) * loader.batch_size) - self._skipped
        if images < 1:
            raise ValueError("data: expected more than one batch of training images")
        wall_ms, cpu_ms = (end - start for end, start in zip(self._now(), self._start, strict=True))
        self.images_per_s.append(1000 * images / wall_ms)
        self.cpu_ms.append(cpu_ms / images)
        if trainer.epoch + 1 == trainer.epochs:
            raise workloads.StopRun

    def row(self, notes: list[str]) -> Row:
        metrics = {
            "first_images_per_s": self.images_per_s[0],
            "images_per_s": self.images_per_s[-1],
            "first_cpu_ms": self.cpu_ms[0],
            "cpu_ms": self.cpu_ms[-1],
            "start_up_s": self.start_up_s,
            "peak_mib": self._timer.peak_mib("reserved"),
        }
        return Row(metrics, {"ms": [1000 / rate for rate in self.images_per_s]}, notes)


def time_training(scenario: Scenario, variant: str) -> Row:
    run = run_of(scenario, variant, warmup_epochs=0)  # Warm-up steps the optimizer more often than most of a run does.
    clock = _EpochClock(Timer(scenario.rehearsing), run)
    return clock.row(stock_parts(run, workloads.train(run, clock.callbacks)))


def time_loader(scenario: Scenario, variant: str) -> Row:
    run = run_of(scenario, variant)
    clock = _EpochClock(Timer(scenario.rehearsing), run)
    notes = stock_parts(run, workloads.load_without_training(run, clock.callbacks))
    return clock.row([note for note in notes if note.startswith("loader")])


def time_start_up(scenario: Scenario, variant: str) -> Row:
    """`variant` is STOCK, "empty cache", or "warm cache", which uses the kernels that "empty cache" left."""
    cache = scenario.folder / "kernel-cache"
    if variant == "empty cache":
        shutil.rmtree(cache, ignore_errors=True)
    elif variant == "warm cache" and not cache.exists():
        raise RuntimeError("the job with an empty cache must run first")
    if variant != STOCK:
        cache.mkdir(exist_ok=True)
        os.environ["TRITON_CACHE_DIR"] = str(cache)
    before = set(cache.rglob("*.cubin"))
    row = time_training(scenario.but(epochs=1), STOCK if variant == STOCK else OURS)
    metrics = {"start_up_s": row.metrics["start_up_s"], "compilations": len(set(cache.rglob("*.cubin")) - before)}
    return Row(metrics, {"ms": [1000 * metrics["start_up_s"]]}, row.notes)


def _for_inference(scenario: Scenario, variant: str, *more_keys: str) -> workloads.Run:
    run = run_of(scenario, variant)
    arguments = {key: value for key, value in run.arguments.items() if key in (*INFERENCE_KEYS, *more_keys)}
    return workloads.Run(str(scenario.trained_weights), arguments, run.skip)


def time_validation(scenario: Scenario, variant: str) -> Row:
    """Apart from image loading: the median batch, which compiled and captured nothing, and the final metrics."""
    timer, run = Timer(scenario.rehearsing), _for_inference(scenario, variant, "data", "batch", "workers", "plots")
    starts: list[float] = []
    ends: list[float] = []
    finish: list[tuple[float, int]] = []
    yolo = run.load(
        {
            "on_val_batch_start": lambda validator: starts.append(timer.clock()),
            "on_val_batch_end": lambda validator: ends.append(timer.clock()),
            "on_val_end": lambda validator: finish.append((timer.clock(), len(validator.dataloader.dataset))),
        }
    )
    wait_for_turn()
    began = timer.clock()
    scores = yolo.val(**run.arguments)
    [(finished, images)] = finish
    samples = [end - start for start, end in zip(starts, ends, strict=True)]
    total_ms = len(samples) * statistics.median(samples) + finished - ends[-1]
    metrics = {"images_per_s": 1000 * images / total_ms, "spread": spread(samples)}
    metrics[score_name(scenario)] = float(scores.results_dict[TASKS[scenario.task].score])
    metrics |= {"whole_call_s": (finished - began) / 1000, "peak_mib": timer.peak_mib("reserved")}
    return Row(metrics, {"ms": samples}, stock_parts(run, yolo))


def time_prediction(scenario: Scenario, variant: str) -> Row:
    """One validation image as a tensor on the device."""
    timer, run = Timer(scenario.rehearsing), _for_inference(scenario, variant)
    side = run.arguments["imgsz"]
    path = workloads.index_dataset(scenario.data, scenario.task, "val")[0]
    image = Image.open(path).convert("RGB").resize((side, side))
    tensor = torch.from_numpy(np.array(image)).to(timer.device).permute(2, 0, 1)[None].contiguous() / 255
    yolo = run.load()

    def predict() -> Any:
        return yolo.predict(tensor, verbose=False, **run.arguments)

    for _ in range(1 if scenario.rehearsing else WINDOW_STEPS):
        boxes = len(predict()[0])
    wait_for_turn()
    walls, _ = timer.wall_and_host(predict)
    metrics = {"wall_ms": statistics.median(walls), "spread": spread(walls), "boxes": boxes}
    return Row(metrics | {"peak_mib": timer.peak_mib("reserved")}, {"ms": walls}, stock_parts(run, yolo))
