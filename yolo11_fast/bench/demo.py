"""A first look that needs no download: YOLO11n on a generated data set, stock beside accelerated."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from yolo11_fast.bench import runs
from yolo11_fast.bench.jobs import Job
from yolo11_fast.bench.parts import BOTH, whole_runs
from yolo11_fast.bench.results import OURS, STOCK, Key, Row
from yolo11_fast.bench.scenario import Scenario
from yolo11_fast.bench.session import Session
from yolo11_fast.bench.timer import is_virtual
from yolo11_fast.integration import workloads
from yolo11_fast.integration.report import report

STEPS = 3
# BatchNorm over a few values amplifies fp32 rounding from step to step.
LOSS_TOLERANCE = 2e-3


def time_on_gpu(session: Session) -> bool:
    scenario = session.scenario
    succeeded = session.run([*whole_runs("step", scenario, BOTH, "AdamW"), *whole_runs("train", scenario, BOTH)])
    session.show()
    return succeeded


def compare_without_timing(session: Session) -> bool:
    scenario = session.scenario
    where = "on the virtual GPU" if is_virtual() else "through Triton's interpreter"
    session.say(f"No real GPU is in use: taking {STEPS} steps of {scenario.name} {where}.")
    keys = {variant: Key("demo", scenario.name, variant) for variant in BOTH}
    needs = [runs.data_of(scenario)]
    if not session.run([Job(key, partial(take_steps, scenario, key.variant), needs=needs) for key in keys.values()]):
        session.say(f"See {session.worker.log}.")
        return False
    stock, ours = (session.results.rows[keys[variant]] for variant in (STOCK, OURS))
    session.say("\n".join(ours.notes))
    pairs = list(zip(stock.series["loss"], ours.series["loss"], strict=True))
    session.say(f"\nstep {STOCK + ' loss':>12} {OURS + ' loss':>17}")
    for step, (stock_loss, our_loss) in enumerate(pairs, 1):
        session.say(f"{step:4} {stock_loss:12.5f} {our_loss:17.5f}")
    agree = all(math.isclose(*pair, rel_tol=LOSS_TOLERANCE) for pair in pairs)
    session.say(
        f"The losses {'agree' if agree else 'DISAGREE'}. This says nothing about speed, which needs a real GPU.", "bold"
    )
    return agree


def take_steps(scenario: Scenario, variant: str) -> Row:
    losses: list[float] = []

    def schedule(trainer: Any) -> Iterator[None]:
        for _ in range(STEPS):
            yield
            losses.append(trainer.loss.item())

    run = runs.without_loader(
        runs.run_of(scenario, variant, optimizer="SGD", lr0=1e-5, warmup_epochs=0, nbs=scenario["batch"], amp=False)
    )
    yolo = workloads.repeat_batches(run, schedule)
    runs.stock_parts(run, yolo)  # Raises if no kernel ran.
    return Row(series={"loss": losses}, notes=[str(report(yolo))] if variant == OURS else [])
