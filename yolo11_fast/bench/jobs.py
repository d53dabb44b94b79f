"""Runs jobs in worker processes: what they need first, which may share the machine, and for how long."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

from yolo11_fast.bench.results import Key, Row
from yolo11_fast.bench.worker import CALL_SECONDS, READY, JobError, OutOfTimeError, Worker, first_to_answer

WHOLE_RUN_SECONDS = 4 * 3600
CORES_FOR_A_PREPARATION = 4


class Process(Enum):
    """A whole run gets a process of its own, so that it inherits no memory, compiled code or settings."""

    SHARED = auto()
    ALONE = auto()  # Nothing else runs meanwhile.
    TOGETHER = auto()  # Others may run meanwhile, until it calls `wait_for_turn`.


class Preparation(NamedTuple):
    """Makes data or weights unless they are there, in a process before the job's."""

    product: str
    make: Callable[[], object]


@dataclass(frozen=True)
class Job:
    """The callables travel by pickle."""

    key: Key
    run: Callable[[], Row]
    process: Process = Process.SHARED
    needs: Sequence[Preparation] = ()  # Each may use the ones before it.


class Runner:
    """Gives each job's output a heading of its own in `worker.log`."""

    def __init__(self, worker: Worker, rehearsing: bool, minutes: float | None = None, together: int = 1) -> None:
        self._worker, self._rehearsing, self._together = worker, rehearsing, together
        self._seconds = 60 * (minutes or float("inf"))
        self._deadline = time.monotonic() + self._seconds
        self._made: set[str] = set()
        self._unmade: dict[str, JobError] = {}

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Key, Row]]:
        """Yield a row for each job as it ends, a failed one too. Jobs for which no time is left get none."""
        done = 0
        for group in _groups(jobs, self._together):
            if self._seconds_left() <= 0:
                return
            self._prepare(group, jobs[done:])
            done += len(group)
            runs = {job.key: job.run for job in group if all(need.product in self._made for need in job.needs)}
            for job in group:
                if job.key not in runs and self._seconds_left() > 0:
                    error = next(self._unmade[need.product] for need in job.needs if need.product not in self._made)
                    yield job.key, Row(error=str(error))
            yield from self._run_group(runs, group[0].process, is_last=done == len(jobs))

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _prepare(self, group: Sequence[Job], waiting: Sequence[Job]) -> None:
        """Make what `group` needs. Spare cores meanwhile make what later jobs need."""
        width = max((os.cpu_count() or 1) // CORES_FOR_A_PREPARATION, 1)
        while self._next_needs(group):
            makers = dict(islice((self._next_needs(group) | self._next_needs(waiting)).items(), width))
            for product, answer in self._run_side_by_side(makers, WHOLE_RUN_SECONDS):
                if isinstance(answer, JobError):
                    self._unmade[product] = answer
                else:
                    self._made.add(product)

    def _next_needs(self, jobs: Sequence[Job]) -> dict[str, Callable[[], object]]:
        firsts = (next((need for need in job.needs if need.product not in self._made), None) for job in jobs)
        return {need.product: need.make for need in firsts if need and need.product not in self._unmade}

    def _run_group(self, runs: dict[Key, Any], process: Process, is_last: bool) -> Iterator[tuple[Key, Row]]:
        # A job that takes over half of the time fails, so that the jobs after it get theirs, now and on --resume.
        is_a_fair_try = self._seconds_left() >= self._seconds / 2
        seconds = min(WHOLE_RUN_SECONDS, self._seconds if is_last else self._seconds / 2)
        for key, answer in (self._run_shared if process is Process.SHARED else self._run_side_by_side)(runs, seconds):
            if not isinstance(answer, OutOfTimeError) or self._seconds_left() > 0 or (is_a_fair_try and is_last):
                yield key, Row(error=str(answer)) if isinstance(answer, JobError) else answer

    def _run_shared(self, functions: dict[Any, Any], seconds: float) -> Iterator[tuple[Any, Any]]:
        for key, run in functions.items():
            self._log(key, b"")
            self._worker.send(run)
            yield key, _answer_of(self._worker, min(CALL_SECONDS, seconds, self._seconds_left()))

    def _run_side_by_side(self, functions: dict[Any, Any], seconds: float) -> Iterator[tuple[Any, Any]]:
        """Each in a new process. One that is ready to be timed has the machine to itself, while the others are paused.

        `seconds` limits each one's warm-up, in which pauses do not count, and its timing.
        """
        self._worker.stop()  # It may hold GPU memory.
        with ExitStack() as stack:
            running, spent = {}, 0.0
            for index, (name, function) in enumerate(functions.items()):
                log = self._worker.log.with_suffix(f".{index}.txt")
                log.write_bytes(b"")
                stack.callback(log.unlink)
                worker = stack.enter_context(Worker(log, self._rehearsing))
                worker.send(function)
                running[worker] = name
            while running:
                began = time.monotonic()
                patience = min(seconds - spent, self._seconds_left())
                worker = first_to_answer(list(running), patience) or next(iter(running))
                spent += time.monotonic() - began
                name, answer = running.pop(worker), _answer_of(worker, 0)
                if answer == READY:
                    with _paused(list(running)):
                        worker.send(None)
                        answer = _answer_of(worker, min(seconds, self._seconds_left()))
                worker.stop(patience=0)
                self._log(name, worker.log.read_bytes())
                yield name, answer

    def _log(self, heading: object, output: bytes) -> None:
        with self._worker.log.open("ab") as log:
            log.write(f"\n==== {heading}\n".encode() + output)


def _answer_of(worker: Worker, seconds: float) -> Any:
    try:
        return worker.receive(seconds)
    except JobError as error:
        return error


@contextmanager
def _paused(workers: Sequence[Worker]) -> Iterator[None]:
    try:
        for worker in workers:
            worker.signal(signal.SIGSTOP)
        yield
    finally:
        for worker in workers:
            worker.signal(signal.SIGCONT)


def _groups(jobs: Sequence[Job], size: int) -> Iterator[list[Job]]:
    """Runs of up to `size` neighbouring jobs that may run together. Any other job is a group."""
    for process, neighbours in groupby(jobs, attrgetter("process")):
        while group := list(islice(neighbours, size if process is Process.TOGETHER else 1)):
            yield group
