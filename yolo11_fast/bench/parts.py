"""Every job, in parts. The parts come in the order that tells the most soonest."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from yolo11_fast.bench import calls
from yolo11_fast.bench.calls import COMPILED
from yolo11_fast.bench.jobs import Job, Process
from yolo11_fast.bench.results import OURS, STOCK, Key
from yolo11_fast.bench.scenario import TASKS, Scenario
from yolo11_fast.bench.targets import TARGETS, TASK_LOSSES, targets_for
from yolo11_fast.integration.plan import SWAPS
from yolo11_fast.verify.case import Case
from yolo11_fast.verify.cases import all_cases, first_of_each_op

BOTH = (STOCK, OURS)
OPTIMIZERS = ("AdamW", "MuSGD")
COMPILE_MODES = (COMPILED, f"{COMPILED} reduce-overhead", f"{COMPILED} max-autotune")
UNTUNED_STEPS = ((1, 640), (3, 608), (128, 320), (4, 1280))
LABELLED_TASKS = ("segment", "pose", "obb")
STEP_IMAGES = 256  # A step needs only one batch of the generated set.
SWAPS_OF_OTHER_RUNS = {"loader": "train", "nms": "val"}


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _checks(tag: str, scenario: Scenario) -> Iterator[Job]:
    for case in all_cases(tag):
        for dtype in case.dtypes:
            yield Job(
                Key("check", case.id, _dtype_name(dtype)), partial(calls.check_op, case.id, dtype, scenario.rehearsing)
            )


def _candidate_checks(scenario: Scenario) -> Iterator[Job]:
    for case in all_cases("tiny"):
        run = partial(calls.check_launch_configs, case.id, scenario.rehearsing)
        yield Job(Key("check", case.id, "every launch config"), run)


def _op_jobs(
    scenario: Scenario, case: Case, variants: Iterable[str], dtype: torch.dtype | None = None
) -> Iterator[Job]:
    name = f"{case.id}-{_dtype_name(dtype)}" if dtype else case.id
    for variant in variants:
        run = partial(calls.time_op, case.id, dtype or case.usual_dtype, variant, scenario.rehearsing)
        yield Job(Key("op", name, variant), run)


def _timed_cases(*, with_target: bool) -> list[Case]:
    return [case for case in all_cases("model") if bool(targets_for(Key("op", case.id, OURS))) == with_target]


def _headline_cases() -> list[Case]:
    """The row that the op's first target is about, or else its first row."""
    cases = all_cases("model")
    aimed_at = [case for target in TARGETS for case in cases if target.applies_to(Key("op", case.id, OURS))]
    return first_of_each_op((*aimed_at, *cases))


def _eager_ops(scenario: Scenario, cases: Iterable[Case]) -> Iterator[Job]:
    for case in cases:
        yield from _op_jobs(scenario, case, dict.fromkeys((*BOTH, *case.peers)))


def _untuned_ops(scenario: Scenario) -> Iterator[Job]:
    yield from _eager_ops(scenario, _timed_cases(with_target=False))
    for case, dtype in product(_headline_cases(), (torch.bfloat16, torch.float32)):
        if dtype in case.dtypes and dtype != case.usual_dtype:
            yield from _op_jobs(scenario, case, BOTH, dtype)


def _compiled_ops(scenario: Scenario) -> Iterator[Job]:
    """A twin that loops over its results in Python is no case for a compiler."""
    wanted = [case for case in _headline_cases() if not case.discrete]
    for case in all_cases("model"):
        targets = targets_for(Key("op", case.id, OURS))
        if case in wanted or any(re.fullmatch(target.against, COMPILED) for target in targets):
            yield from _op_jobs(scenario, case, [COMPILED])


def _modules(scenario: Scenario, variants: Sequence[str]) -> Iterator[Job]:
    size = (2, 64) if scenario.rehearsing else (16, 640)
    for scale, name, variant in product(calls.WIDTHS, ("C2PSA", "Detect"), variants):
        run = partial(calls.time_module, name, scale, *size, variant, scenario.rehearsing)
        yield Job(Key("module", f"{name}-{scale}-b16-640px", variant), run)


def whole_runs(kind: str, scenario: Scenario, variants: Iterable[str], optimizer: str = "") -> Iterator[Job]:
    from yolo11_fast.bench import runs  # The other parts work without Ultralytics.

    functions: dict[str, Callable[..., Any]] = {
        "step": partial(runs.time_step, optimizer=optimizer),
        "train": runs.time_training,
        "loader": runs.time_loader,
        "start-up": runs.time_start_up,
        "val": runs.time_validation,
        "predict": runs.time_prediction,
    }
    if kind == "step":
        scenario = replace(scenario, images=max(STEP_IMAGES, scenario["batch"]))
    needs = [runs.data_of(scenario), *([runs.weights_of(scenario)] if kind in ("val", "predict") else [])]
    process = Process.TOGETHER if kind in ("step", "val", "predict") else Process.ALONE  # The others time start-up.
    name = f"{scenario.name}-{optimizer}" if optimizer else scenario.name
    for variant in variants:
        yield Job(Key(kind, name, variant), partial(functions[kind], scenario, variant), process, needs)


def _optimizers(scenario: Scenario) -> Sequence[str]:
    return [scenario["optimizer"]] if scenario["optimizer"] else OPTIMIZERS


def _steps(scenarios: Iterable[Scenario], variants: Sequence[str]) -> Iterator[Job]:
    for scenario in scenarios:
        for optimizer in _optimizers(scenario):
            yield from whole_runs("step", scenario, variants, optimizer)


def _other_scales(scenario: Scenario) -> list[Scenario]:
    sizes = (("s", 16), ("n", 64), ("m", 16), ("l", 16), ("x", 16))
    return [scenario.at_scale(scale).but(batch=batch) for scale, batch in sizes]


def _inference(scenario: Scenario, variants: Sequence[str]) -> Iterator[Job]:
    yield from whole_runs("val", scenario, variants)
    yield from whole_runs("predict", scenario, variants)


def _compiled_runs(scenario: Scenario) -> Iterator[Job]:
    yield from _steps([scenario], [COMPILED])
    yield from whole_runs("train", scenario, [COMPILED])
    yield from _inference(scenario, [COMPILED])


def _breakdown(scenario: Scenario) -> Iterator[Job]:
    for swap in SWAPS:
        kind = SWAPS_OF_OTHER_RUNS.get(swap, "step")
        optimizer = _optimizers(scenario)[0] if kind == "step" else ""
        yield from whole_runs(kind, scenario, [OURS, f"without {swap}"], optimizer)


def _scales(scenario: Scenario) -> Iterator[Job]:
    yield from _steps(_other_scales(scenario), BOTH)
    for scale in "sm":
        yield from whole_runs("train", scenario.at_scale(scale), BOTH)


def _tasks(scenario: Scenario) -> Iterator[Job]:
    """Kind by kind, so that the jobs which can warm up together are neighbours."""
    yield from _eager_ops(scenario, [case for case in all_cases("model") if re.fullmatch(TASK_LOSSES, case.id)])
    for task in (*LABELLED_TASKS, "classify"):
        yield from whole_runs("step", scenario.for_task(task), BOTH, _optimizers(scenario)[0])
    for kind, task in product(("val", "train"), LABELLED_TASKS):
        yield from whole_runs(kind, scenario.for_task(task), BOTH)


def _task_loaders(scenario: Scenario) -> Iterator[Job]:
    for task in LABELLED_TASKS:
        yield from whole_runs("loader", scenario.for_task(task), BOTH)


def _untuned_steps(scenario: Scenario) -> Iterator[Job]:
    for batch, imgsz in UNTUNED_STEPS:
        yield from whole_runs("step", scenario.but(batch=batch, imgsz=imgsz), BOTH, _optimizers(scenario)[0])


PARTS: dict[str, Callable[[Scenario], Iterable[Job]]] = {
    "check": lambda scenario: _checks("tiny", scenario),
    "step": lambda scenario: _steps([scenario], BOTH),
    "train": lambda scenario: whole_runs("train", scenario, BOTH),
    "ops": lambda scenario: _eager_ops(scenario, _headline_cases()),
    "inference": lambda scenario: _inference(scenario, BOTH),
    "tasks": _tasks,
    "check-edges": lambda scenario: _checks("edge", scenario),
    "compile": _compiled_runs,
    "breakdown": _breakdown,
    "op-targets": lambda scenario: _eager_ops(scenario, _timed_cases(with_target=True)),
    "modules": lambda scenario: _modules(scenario, BOTH),
    "loader": lambda scenario: whole_runs("loader", scenario, BOTH),
    "task-loaders": _task_loaders,
    "start-up": lambda scenario: whole_runs("start-up", scenario, (STOCK, "empty cache", "warm cache")),
    "scales": _scales,
    "check-candidates": _candidate_checks,
    "check-full-size": lambda scenario: _checks("model", scenario),
    "untuned-ops": _untuned_ops,
    "untuned-steps": _untuned_steps,
    "compile-ops": _compiled_ops,
    "compile-modules": lambda scenario: _modules(scenario, [COMPILED]),
    "compile-modes": lambda scenario: _steps([scenario], COMPILE_MODES),
    "compile-scales": lambda scenario: _steps(_other_scales(scenario), COMPILE_MODES),
}
# What answers "how much faster is my run?".
WHOLE_RUN_PARTS = ("step", "train", "inference", "compile", "breakdown")


def jobs_of(parts: Iterable[str], scenario: Scenario, match: str = "") -> list[Job]:
    """Each job once. At a rehearsal's tiny size, jobs that differ only in size are one."""
    jobs: dict[object, Job] = {}
    try:
        pattern = re.compile(match)
    except re.error as error:
        raise ValueError(f"--match: expected a regular expression, got {match!r} ({error})") from None
    for part in parts:
        for job in PARTS[part](scenario):
            if pattern.search(str(job.key)):
                jobs.setdefault(_code_path(part, job.key) if scenario.rehearsing else job.key, job)
    return list({job.key: job for job in jobs.values()}.values())


def _code_path(part: str, key: Key) -> object:
    if part in ("check", "check-edges"):
        return key
    first, *_, last = key.name.split("-")
    what = first if key.kind in ("op", "module", "check") else last if key.kind == "step" else None
    task = next((name for name, task in TASKS.items() if task.suffix and f"{task.suffix}-b" in key.name), None)
    return key.kind, task, what, last if last in ("bfloat16", "float32") else None, key.variant
