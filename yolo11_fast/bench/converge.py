"""Does accelerated training learn as well as stock? Both from scratch, over several seeds."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from yolo11_fast.bench import runs
from yolo11_fast.bench.jobs import Job, Process
from yolo11_fast.bench.results import OURS, STOCK, Key, Row, Rows
from yolo11_fast.bench.scenario import TASKS, Scenario
from yolo11_fast.bench.tables import METRICS
from yolo11_fast.bench.timer import Timer
from yolo11_fast.integration import workloads

STEPS = 4000  # Unless `epochs` is given.
GENERATED_IMAGES = 1024
STANDARD_ERRORS = 3
# Below these, two runs would agree merely because neither has learnt.
LEARNT = {"map": 0.1, "accuracy": 0.5}


def jobs(scenario: Scenario, datasets: Sequence[str], seeds: int) -> Iterator[Job]:
    """On the generated set, then on each of `datasets`. Nothing is timed, so they may run wholly together."""
    for data in (None, *datasets):
        own = scenario.but(data=data)
        name = f"{own.name}-{'/'.join(Path(data).parts[-2:]) if data else 'generated'}"
        for seed in range(seeds):
            for variant in (STOCK, OURS):
                key = Key("converge", name, f"{variant} seed {seed}")
                yield Job(key, partial(learn, own, variant, seed), Process.TOGETHER, [runs.data_of(own)])


def learn(scenario: Scenario, variant: str, seed: int) -> Row:
    Timer(scenario.rehearsing)  # Refuses the interpreter and the virtual GPU, on which this would take months.
    images = len(workloads.index_dataset(scenario.data, scenario.task, "train"))
    epochs = max(STEPS * scenario["batch"] // images, 1)
    choices = {"epochs": epochs, "nbs": scenario["batch"], "close_mosaic": 10, "val": True, "patience": 0}
    run = runs.run_of(scenario.but(seed=seed, pretrained=False), variant, **choices, **runs.QUICK_LEARNING)
    curve: list[float] = []

    def record(trainer: Any) -> None:
        curve.append(float(trainer.metrics[TASKS[scenario.task].score]))
        if trainer.stop:  # The last epoch counts, not the luckiest.
            raise workloads.StopRun

    notes = runs.stock_parts(run, workloads.train(run, {"on_fit_epoch_end": record}))
    return Row({runs.score_name(scenario): curve[-1]}, {runs.score_name(scenario): curve}, notes)


def judge(rows: Rows) -> Iterator[tuple[bool, str]]:
    """For each data set: whether it passes, and a sentence that says why."""
    for name in dict.fromkeys(key.name for key in rows if key.kind == "converge"):
        finished = {key.variant: row.metrics for key, row in rows.items() if key.name == name and row.metrics}
        score = "accuracy" if any("accuracy" in metrics for metrics in finished.values()) else "map"
        finals = {variant: metrics[score] for variant, metrics in finished.items()}
        stock, ours = (
            [value for variant, value in finals.items() if variant.startswith(side)] for side in (STOCK, OURS)
        )
        if min(len(stock), len(ours)) < 2:
            yield False, f"{name}: undecided, with fewer than two finished seeds on a side."
            continue
        error = sum(statistics.variance(side) / len(side) for side in (stock, ours)) ** 0.5
        stock_mean, our_mean = statistics.mean(stock), statistics.mean(ours)
        figures = f"final {METRICS[score][0]} {our_mean:.4f} against stock's {stock_mean:.4f}"
        figures += f", standard error {error:.4f}"
        if stock_mean < LEARNT[score]:
            yield False, f"{name}: undecided, as stock has not learnt; give more epochs ({figures})."
        elif our_mean < stock_mean - STANDARD_ERRORS * error:
            yield False, f"{name}: FAILED, more than {STANDARD_ERRORS} standard errors below stock ({figures})."
        else:
            yield True, f"{name}: as accurate as stock ({figures})."
