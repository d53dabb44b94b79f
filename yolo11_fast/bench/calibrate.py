"""Finds the fastest launch configs for one model, batch and size, on this GPU.

Several processes share out the model's op calls. They compile and check at the same time, and then time in turn.
"""

import json
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from yolo11_fast import nn
from yolo11_fast.bench import runs
from yolo11_fast.bench.examination import Examiner, OpCall, Stopwatch, seeing_op_calls
from yolo11_fast.bench.jobs import Job, Process
from yolo11_fast.bench.results import OURS, Key, Row, Rows
from yolo11_fast.bench.scenario import Scenario
from yolo11_fast.bench.timer import Timer
from yolo11_fast.bench.worker import wait_for_turn
from yolo11_fast.integration import workloads
from yolo11_fast.ops import dispatch
from yolo11_fast.ops.batch_norm_act import PAYING_MIB, PAYING_SIZE, paying_sizes
from yolo11_fast.reference import modules as reference
from yolo11_kernels.choices import Question

# The shares of the time limit after which no more candidates are checked, and no more are timed.
CHECKING_SHARE, TIMING_SHARE = 0.65, 0.9
MIB_FOR_A_PROCESS, MOST_PROCESSES = 5 * 1024, 16


def jobs(scenario: Scenario, machine: dict[str, Any], seconds: float) -> list[Job]:
    """They are to run together."""
    processes = max(min(machine["cpu_cores"], machine["gpu_mib"] // MIB_FOR_A_PROCESS, MOST_PROCESSES), 1)
    processes = 1 if scenario.rehearsing else processes
    scenario, began = replace(scenario, images=max(64, scenario["batch"])), time.time()
    deadlines = began + CHECKING_SHARE * seconds, began + TIMING_SHARE * seconds
    return [
        Job(
            Key("calibrate", scenario.name, f"part {index + 1}"),
            partial(examine, scenario, index, processes, deadlines),
            Process.TOGETHER,
            [runs.data_of(scenario)],
        )
        for index in range(processes)
    ]


def winners(rows: Rows) -> dict[Question, Any]:
    described = [json.loads(name) for row in rows.values() for name in row.series]
    return {Question(name, tuple(key)): winner for name, key, _, winner in described}


def outcome(rows: Rows) -> str:
    timed = {name: times for row in rows.values() for name, times in row.series.items()}
    changed = sum(candidates[0] != winner for *_, candidates, winner in map(json.loads, timed))
    left = sum(row.metrics.get("calls_left", 0) for row in rows.values())
    ending = f" {left:.0f} op calls were left for lack of time; a second run gets further." if left else ""
    return f"{len(timed)} choices were timed, and {changed} of them have a faster answer than the default.{ending}"


def examine(scenario: Scenario, index: int, processes: int, deadlines: tuple[float, float]) -> Row:
    """The row's series are each question's times, under the JSON of the question, its candidates and its winner."""
    examiner = Examiner()
    faults: list[str] = []
    left: set[str] = set()

    def each_own_call(trainer: Any, deadline: float, examine_call: Callable[[OpCall], None]) -> None:
        seen: set[str] = set()

        def see(call: OpCall) -> None:
            if (signature := call.signature()) not in seen:
                seen.add(signature)
                if len(seen) % processes != index:
                    return
                try:
                    with dispatch.switched(dispatch.Mode.TWINS, on=False), dispatch.graphed():
                        if time.time() < deadline:
                            examine_call(call)
                except (AssertionError, torch.OutOfMemoryError) as error:
                    faults.append(str(error)[:300])
                left.update([signature] if time.time() >= deadline else [])
                torch.cuda.empty_cache()

        # Nothing is kept for a backward pass, so that several processes fit on the GPU. The network itself runs on
        # twins, so that each process compiles only its own share of the kernels.
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing)
        with forgetting, dispatch.twins():
            workloads.forward_once(trainer)  # The first call may compare unknown code with the ops.
            with seeing_op_calls(see):
                workloads.forward_once(trainer)

    def schedule(trainer: Any) -> Iterator[None]:
        stream = torch.cuda.Stream()  # The default one cannot be captured.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            each_own_call(trainer, deadlines[0], partial(examiner.check, deadline=deadlines[0]))
            paying_size = _PayingSize(Timer(scenario.rehearsing)) if index == 0 else None
            wait_for_turn()
            each_own_call(trainer, deadlines[1], partial(examiner.measure, stopwatch=Stopwatch()))
            if paying_size is not None and time.time() < deadlines[1]:
                paying_size.measure(examiner)
        yield from ()

    run = runs.run_of(scenario.but(skip=["graph"]), OURS)
    workloads.repeat_batches(runs.without_loader(run), schedule)
    series = {
        json.dumps([*question, list(times), examiner.winners[question]]): list(times.values())
        for question, times in examiner.microseconds.items()
        if times
    }
    notes = [
        f"{question.name} {question.key}: {candidate} is not used, as {fault}"
        for (question, candidate), fault in examiner.rejected.items()
    ]
    return Row({"calls_left": len(left)}, series, faults + notes)


class _PayingSize:
    """Finds the size from which a fused Conv block beats PyTorch's, although Python launches its kernels."""

    CHANNELS, SIDE = 128, 64  # So an image in fp16 is 1 MiB.

    def __init__(self, timer: Timer) -> None:
        self._timer, self._side = timer, 4 if timer.rehearsing else self.SIDE
        self._sizes = sorted(PAYING_MIB)[: 2 if timer.rehearsing else -1]  # The largest is for when none wins.
        self._blocks = [
            kind(self.CHANNELS, self.CHANNELS).to(timer.device).to(memory_format=torch.channels_last)
            for kind in (nn.Conv, reference.Conv)
        ]
        self._ratios()  # Compiles while the other processes do.

    def measure(self, examiner: Examiner) -> None:
        ratios = self._ratios()
        losing = [mib for mib, ratio in ratios.items() if ratio > 1]
        examiner.winners[PAYING_SIZE] = min(mib for mib in PAYING_MIB if mib > max(losing, default=0))
        examiner.microseconds[PAYING_SIZE] = {mib: ratios[mib] for mib in paying_sizes(0) if mib in ratios}

    def _ratios(self) -> dict[int, float]:
        """Our time as a share of PyTorch's, by the MiB of the result."""
        return {mib: self._wall_ms(self._blocks[0], mib) / self._wall_ms(self._blocks[1], mib) for mib in self._sizes}

    def _wall_ms(self, block: torch.nn.Module, images: int) -> float:
        x = torch.randn(images, self._side, self._side, self.CHANNELS, device=self._timer.device, dtype=torch.float16)
        x = x.permute(0, 3, 1, 2).requires_grad_()

        def both_ways() -> None:
            with dispatch.strict(), torch.autocast("cuda"):
                torch.autograd.grad(block(x), [x, *block.parameters()], x)

        return statistics.median(self._timer.wall_and_host(both_ways)[0])
