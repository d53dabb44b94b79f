"""Does accelerated training learn as well as stock? Both from scratch, over several seeds."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from yolo11_fast.bench import runs
from yolo11_fast.bench.results import OURS, STOCK, Key, Row, Rows
from yolo11_fast.bench.scenario import Scenario
from yolo11_fast.bench.timer import Timer
from yolo11_fast.bench.worker import Job
from yolo11_fast.integration import workloads

STEPS = 4000  # Unless `epochs` is given.
GENERATED_IMAGES = 1024
STANDARD_ERRORS = 3
LEARNT_MAP = 0.1  # Below this, two runs would agree merely because neither has learnt.


def jobs(scenario: Scenario, datasets: Sequence[str], seeds: int) -> Iterator[Job]:
    """On the generated set, then on each of `datasets`."""
    for data in (None, *datasets):
        own = scenario.but(data=data)
        name = f"{own.name}-{'/'.join(Path(data).parts[-2:]) if data else 'generated'}"
        for seed in range(seeds):
            for variant in (STOCK, OURS):
                key = Key("converge", name, f"{variant} seed {seed}")
                yield Job(key, partial(learn, own, variant, seed), alone=True, prepare=partial(runs.prepare_data, own))


def learn(scenario: Scenario, variant: str, seed: int) -> Row:
    Timer(scenario.rehearsing)  # Refuses the interpreter, in which this would take months.
    images = len(workloads.index_dataset(scenario.data, "train"))
    epochs = max(STEPS * scenario["batch"] // images, 1)
    choices = {"epochs": epochs, "nbs": scenario["batch"], "close_mosaic": 10, "val": True, "patience": 0}
    run = runs.run_of(scenario.but(seed=seed, pretrained=False), variant, **choices, **runs.QUICK_LEARNING)
    curve: list[float] = []

    def record(trainer: Any) -> None:
        curve.append(float(trainer.metrics["metrics/mAP50-95(B)"]))
        if trainer.stop:  # The last epoch counts, not the luckiest.
            raise workloads.StopRun

    notes = runs.stock_parts(run, workloads.train(run, {"on_fit_epoch_end": record}))
    return Row({"map": curve[-1]}, {"map": curve}, notes)


def judge(rows: Rows) -> Iterator[tuple[bool, str]]:
    """For each data set: whether it passes, and a sentence that says why."""
    for name in dict.fromkeys(key.name for key in rows if key.kind == "converge"):
        finals = {key.variant: row.metrics["map"] for key, row in rows.items() if key.name == name and row.metrics}
        stock, ours = (
            [value for variant, value in finals.items() if variant.startswith(side)] for side in (STOCK, OURS)
        )
        if min(len(stock), len(ours)) < 2:
            yield False, f"{name}: undecided, with fewer than two finished seeds on a side."
            continue
        error = sum(statistics.variance(side) / len(side) for side in (stock, ours)) ** 0.5
        stock_mean, our_mean = statistics.mean(stock), statistics.mean(ours)
        figures = f"final mAP50-95 {our_mean:.4f} against stock's {stock_mean:.4f}, standard error {error:.4f}"
        if stock_mean < LEARNT_MAP:
            yield False, f"{name}: undecided, as stock has not learnt; give more epochs ({figures})."
        elif our_mean < stock_mean - STANDARD_ERRORS * error:
            yield False, f"{name}: FAILED, more than {STANDARD_ERRORS} standard errors below stock ({figures})."
        else:
            yield True, f"{name}: as accurate as stock ({figures})."
