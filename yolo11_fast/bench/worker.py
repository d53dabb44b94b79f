"""Runs jobs in another process, so that a crash, a hang or a poisoned CUDA context costs one job."""

import gc
import multiprocessing
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import torch

from yolo11_fast.bench.results import Key, Row
from yolo11_fast.bench.timer import kernel_device
from yolo11_fast.ops import dispatch

SHARED_SECONDS, ALONE_SECONDS, EXIT_SECONDS = 600, 4 * 3600, 20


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
        seconds = ALONE_SECONDS if job.alone else SHARED_SECONDS
        with self.log.open("a", encoding="utf-8") as log:
            print(f"\n==== {job.key}", file=log)
        try:
            if job.prepare is not None and repr(job.prepare) not in self._prepared:
                self.call(job.prepare, seconds)
                self._prepared.add(repr(job.prepare))
            if job.alone:
                self.stop()
            row = self.call(job.run, seconds)
        except JobError as error:
            return Row(error=str(error))
        if job.alone:
            self.stop()
        return row

    def call(self, function: Callable[[], Any], seconds: float = SHARED_SECONDS) -> Any:
        process, connection = self._running = self._running or self._start()
        try:
            connection.send(function)
            if not wait([connection, process.sentinel], seconds):
                self.stop(patience=0)
                raise JobError(f"no result after {seconds:.0f} s")
            if not connection.poll():  # Its own children still hold the pipe.
                raise EOFError
            result, error = connection.recv()
        except (EOFError, ConnectionError):
            self.stop()
            raise JobError(f"the process ended with status {process.exitcode}") from None
        if error:
            self.stop()
            raise JobError(error)
        return result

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


def _serve(connection: Connection, log: Path, rehearsing: bool) -> None:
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
            connection.send((function(), None))
        except Exception as error:  # Whatever it is, the next job still runs.
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            connection.send((None, f"{type(error).__name__}: {first_line}"))
        gc.collect()
