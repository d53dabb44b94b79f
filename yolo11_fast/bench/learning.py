"""Does it learn through the kernels and the graph? Stock in fp32, stock in fp16 and ours take the same steps."""

import math
import statistics
from collections.abc import Iterator, Sequence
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
UNREPLAYED_STEPS = 4  # Warm-up and the checks come first.
SIZES = {"batch": 16, "imgsz": 320}
VIRTUAL_SIZES = {"batch": 4, "imgsz": 96}
# Plain SGD passes an error in a gradient on to the weights, where Adam would normalise it away.
CHOICES = {"optimizer": "SGD", "lr0": 0.002, "lrf": 1.0, "warmup_epochs": 0, "epochs": 10_000, "save": False}
# From its usual 65,536 the scaler would skip the first steps, and that lag would hide any smaller difference.
LOSS_SCALE = 16.0


def jobs(scenario: Scenario, steps: int) -> Iterator[Job]:
    sized = replace(scenario, arguments={**(VIRTUAL_SIZES if is_virtual() else SIZES), **scenario.arguments})
    sized = replace(sized, images=steps * sized["batch"])
    for variant in (EXACT, STOCK, OURS):
        run = partial(take_steps, sized, variant, steps)
        yield Job(Key(KIND, sized.name, variant), run, Process.TOGETHER, [runs.data_of(sized)])


def take_steps(scenario: Scenario, variant: str, steps: int) -> Row:
    series: dict[str, list[float]] = {"loss": [], "batch": [], "replays": []}
    replays, real_replay = [0], torch.cuda.CUDAGraph.replay

    def replay(graph: torch.cuda.CUDAGraph) -> None:
        replays[0] += 1
        real_replay(graph)

    def prepare(trainer: Any) -> None:
        trainer.scaler = torch.amp.GradScaler(enabled=trainer.amp, init_scale=LOSS_SCALE)
        trainer.train_loader = workloads.ObservedLoader(
            trainer.train_loader, lambda batch: series["batch"].append(batch["img"].double().sum().item())
        )

    def record(trainer: Any) -> None:
        series["loss"].append(trainer.loss.item())
        series["replays"].append(replays[0] - sum(series["replays"]))
        if len(series["loss"]) == steps:
            raise workloads.StopRun

    run = runs.run_of(scenario.but(amp=variant != EXACT), variant, nbs=scenario["batch"], **CHOICES)
    run = runs.without_loader(run)
    torch.backends.cudnn.allow_tf32 = False  # It has no more digits than fp16.
    with patch.object(torch.cuda.CUDAGraph, "replay", replay):
        yolo = workloads.train(run, {"on_pretrain_routine_end": prepare, "on_train_batch_end": record})
    return Row(series=series, notes=runs.stock_parts(run, yolo))


def distance(losses: Sequence[float], exact: Sequence[float]) -> float:
    """The root mean square of the differences, as a share of the mean loss."""
    return math.dist(losses, exact) / math.sqrt(len(exact)) / statistics.fmean(exact)


def _ends(losses: Sequence[float]) -> tuple[float, float]:
    fifth = max(len(losses) // 5, 1)
    return statistics.fmean(losses[:fifth]), statistics.fmean(losses[-fifth:])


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
                *_ends(ours["loss"]), *_ends(stock["loss"])
            )
            + f"it is {our_distance:.3%} from stock's in fp32, where stock's in fp16 is {stock_distance:.3%}; "
            + f"{replayed} of {steps} steps replayed"
        )
        faults = {
            "the runs got different batches": not exact["batch"] == stock["batch"] == ours["batch"],
            "the step did not replay from a graph": replayed < max(0.9 * (steps - UNREPLAYED_STEPS), 1),
            "a loss did not fall": not all(last < first for first, last in (_ends(r["loss"]) for r in (stock, ours))),
            f"it strays over {FACTOR} times as far as stock": not our_distance <= FACTOR * stock_distance,
        }
        found = " and ".join(fault for fault, is_found in faults.items() if is_found)
        yield not found, f"{name}: {f'FAILED, as {found}' if found else 'learns as stock does'} ({figures})."
