"""Runs jobs in another process, so that a crash, a hang or a poisoned CUDA context costs one job."""

import gc
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import torch

from yolo11_fast.bench.results import Key, Row
from yolo11_fast.bench.timer import kernel_device
from yolo11_fast.ops import dispatch

SHARED_SECONDS, ALONE_SECONDS, EXIT_SECONDS = 600, 4 * 3600, 20
READY = "ready"

_turns: Connection | None = None  # In a worker, the line to the process that hands out turns.


@dataclass(frozen=True)
class Job:
    """The callables travel by pickle."""

    key: Key
    run: Callable[[], Row]
    # A whole run gets a new process, so that it inherits no memory, compiled code or settings.
    alone: bool = False
    # Makes the job's data or weights if they are not there yet, in a process before the job's.
    prepare: Callable[[], object] | None = None


class JobError(RuntimeError):
    """A call in the worker raised, died or hung."""


def wait_for_turn() -> None:
    """Call between a job's warm-up and its timing. Returns once no other job is using the machine."""
    if _turns is not None:
        torch.cuda.empty_cache()
        _turns.send(READY)
        _turns.recv()


def mend_interpreter() -> None:
    if dispatch.INTERPRETING:
        from yolo11_fast.verify.interpreter_fixes import fix_interpreter  # It needs Triton, which may be missing.

        fix_interpreter()


class Worker:
    """What it prints goes to `log`. Without a GPU, it runs kernels in Triton's interpreter."""

    def __init__(self, log: Path, rehearsing: bool = False) -> None:
        self.log, self._rehearsing = log, rehearsing
        self._running: tuple[Any, Any] | None = None
        self._prepared: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop(patience=0 if any(exception) else EXIT_SECONDS)

    def run(self, job: Job) -> Row:
        """A failure comes back as a row too."""
        return next(self.run_together([job]))

    def run_together(self, jobs: Sequence[Job]) -> Iterator[Row]:
        """Warm up at the same time, each job in a process of its own, and then time one by one.

        Starting Python and compiling take most of a whole run's time, and leave the GPU idle.
        """
        with ExitStack() as stack:
            workers = [stack.enter_context(Worker(self.log, self._rehearsing)) if job.alone else self for job in jobs]
            rows = [_row_of(partial(self._prepare, job)) for job in jobs]
            if self not in workers:
                self.stop()
            for worker, job, row in zip(workers, jobs, rows, strict=True):
                if row is None:
                    worker._send(job.run)
            rows = [
                row or _row_of(partial(worker._receive, job))
                for worker, job, row in zip(workers, jobs, rows, strict=True)
            ]
            for worker, job, row in zip(workers, jobs, rows, strict=True):
                with self.log.open("a", encoding="utf-8") as log:
                    print(f"\n==== {job.key}", file=log)
                while row == READY:
                    worker._send(None)
                    row = _row_of(partial(worker._receive, job))
                if job.alone:
                    worker.stop(patience=0)
                yield row

    def _prepare(self, job: Job) -> None:
        if job.prepare is not None and repr(job.prepare) not in self._prepared:
            self.call(job.prepare, ALONE_SECONDS)
            self._prepared.add(repr(job.prepare))

    def call(self, function: Callable[[], Any], seconds: float = SHARED_SECONDS) -> Any:
        self._send(function)
        return self._answer(seconds)

    def _send(self, message: object) -> None:
        _, connection = self._running = self._running or self._start()
        with suppress(ConnectionError):  # Waiting for the answer shows how it ended.
            connection.send(message)

    def _receive(self, job: Job) -> Any:
        return self._answer(ALONE_SECONDS if job.alone else SHARED_SECONDS)

    def _answer(self, seconds: float) -> Any:
        assert self._running is not None
        process, connection = self._running
        try:
            if not wait([connection, process.sentinel], seconds):
                self.stop(patience=0)
                raise JobError(f"no result after {seconds:.0f} s")
            if not connection.poll():  # Its own children still hold the pipe.
                raise EOFError
            answer = connection.recv()
        except (EOFError, ConnectionError):
            self.stop()
            raise JobError(f"the process ended with status {process.exitcode}") from None
        if isinstance(answer, JobError):
            self.stop()
            raise answer
        return answer

    def stop(self, patience: float = EXIT_SECONDS) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            connection.close()
            process.join(patience)
            process.kill()
            process.join()

    def _start(self) -> tuple[Any, Any]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self.log, self._rehearsing))
        with patch.dict(os.environ, {"TRITON_INTERPRET": "1"} if kernel_device().type == "cpu" else {}):
            process.start()
        theirs.close()
        return process, ours


def _row_of(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except JobError as error:
        return Row(error=str(error))


def _serve(connection: Connection, log: Path, rehearsing: bool) -> None:
    global _turns
    _turns = connection
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they do in a user's script.
    mend_interpreter()
    if rehearsing:
        torch.compiler.set_stance(force_backend="eager")  # Traces, but spends no minutes on code that is not timed.
    while True:
        try:
            function = connection.recv()
        except (EOFError, ConnectionError):
            return
        try:
            connection.send(function())
        except Exception as error:  # Whatever it is, the next job still runs.
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            connection.send(JobError(f"{type(error).__name__}: {first_line}"))
        gc.collect()
