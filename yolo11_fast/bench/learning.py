"""Does it learn through the kernels and the graph? Stock in fp32, stock in fp16 and ours take the same steps."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from yolo11_fast.bench import runs
from yolo11_fast.bench.jobs import Job, Process
from yolo11_fast.bench.results import OURS, STOCK, Key, Row, Rows
from yolo11_fast.bench.scenario import Scenario
from yolo11_fast.bench.timer import is_virtual
from yolo11_fast.integration import workloads

KIND, EXACT = "learning", f"{STOCK} fp32"
FACTOR = 2
PASSES = 5  # Over the same batches, so that the losses of the first pass and of the last can be compared.
UNREPLAYED_STEPS = 4  # Warm-up and the checks come first.
SIZES = {"batch": 16, "imgsz": 320}
VIRTUAL_SIZES = {"batch": 4, "imgsz": 96}
# Plain SGD passes an error in a gradient on to the weights, where Adam would normalise it away. At a higher
# rate, roundings alone would soon part the runs by more than such an error does.
CHOICES = {"optimizer": "SGD", "lr0": 0.0002, "warmup_epochs": 0}
# From its usual 65,536 the scaler would skip the first steps, and that lag would hide any smaller difference.
LOSS_SCALE = 16.0


def jobs(scenario: Scenario, steps: int) -> Iterator[Job]:
    sized = replace(scenario, arguments={**(VIRTUAL_SIZES if is_virtual() else SIZES), **scenario.arguments})
    sized = replace(sized, images=steps // PASSES * sized["batch"])
    for variant in (EXACT, STOCK, OURS):
        run = partial(take_steps, sized, variant, steps)
        yield Job(Key(KIND, sized.name, variant), run, Process.TOGETHER, [runs.data_of(sized)])


def take_steps(scenario: Scenario, variant: str, steps: int) -> Row:
    series: dict[str, list[float]] = {"loss": [], "replays": []}
    replays, real_replay = [0], torch.cuda.CUDAGraph.replay

    def replay(graph: torch.cuda.CUDAGraph) -> None:
        replays[0] += 1
        real_replay(graph)

    def schedule(trainer: Any) -> Iterator[None]:
        trainer.scaler = torch.amp.GradScaler(enabled=trainer.amp, init_scale=LOSS_SCALE)
        series["batch"] = [batch["img"].double().sum().item() for batch in trainer.train_loader.batches]
        for _ in range(steps):
            replays[0] = 0
            yield
            series["loss"].append(trainer.loss.item())
            series["replays"].append(replays[0])

    run = runs.run_of(scenario.but(amp=variant != EXACT), variant, nbs=scenario["batch"], **CHOICES)
    run = runs.without_loader(run)
    torch.backends.cudnn.allow_tf32 = False  # It has no more digits than fp16.
    with patch.object(torch.cuda.CUDAGraph, "replay", replay):
        yolo = workloads.repeat_batches(run, schedule, steps // PASSES)
    return Row(series=series, notes=runs.stock_parts(run, yolo))


def distance(losses: Sequence[float], exact: Sequence[float]) -> float:
    """The median difference, as a share of the mean loss. A few steps in which a rounding moves a label to another
    anchor would decide a mean."""
    differences = [abs(ours - theirs) for ours, theirs in zip(losses, exact, strict=True)]
    return statistics.median(differences) / statistics.fmean(exact) if math.isfinite(sum(losses)) else math.nan


def _ends(run: Mapping[str, Sequence[float]]) -> tuple[float, float]:
    """The mean loss on the first pass over the batches, and on the last."""
    batches = len(run["batch"])
    return statistics.fmean(run["loss"][:batches]), statistics.fmean(run["loss"][-batches:])


def judge(rows: Rows) -> Iterator[tuple[bool, str]]:
    """For each model: whether it passes, and a sentence that says why."""
    for name in dict.fromkeys(key.name for key in rows if key.kind == KIND):
        exact, stock, ours = (rows.get(Key(KIND, name, variant), Row()).series for variant in (EXACT, STOCK, OURS))
        if not (exact and stock and ours and len(exact["loss"]) == len(stock["loss"]) == len(ours["loss"])):
            yield False, f"{name}: undecided, as not all three runs have finished."
            continue
        steps, replayed = len(ours["loss"]), sum(map(bool, ours["replays"]))
        our_distance, stock_distance = (distance(run["loss"], exact["loss"]) for run in (ours, stock))
        figures = (
            "the loss went from {:.4g} to {:.4g}, and stock's from {:.4g} to {:.4g}; ".format(
                *_ends(ours), *_ends(stock)
            )
            + f"it is {our_distance:.3%} from stock's in fp32, where stock's in fp16 is {stock_distance:.3%}; "
            + f"{replayed} of {steps} steps replayed"
        )
        faults = {
            "the runs got different batches": not exact["batch"] == stock["batch"] == ours["batch"],
            "the step did not replay from a graph": replayed < max(0.9 * (steps - UNREPLAYED_STEPS), 1),
            "a loss did not fall": not all(last < first for first, last in map(_ends, (stock, ours))),
            f"it strays over {FACTOR} times as far as stock": not our_distance <= FACTOR * stock_distance,
        }
        found = " and ".join(fault for fault, is_found in faults.items() if is_found)
        yield not found, f"{name}: {f'FAILED, as {found}' if found else 'learns as stock does'} ({figures})."
