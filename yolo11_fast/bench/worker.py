"""A process that runs jobs, so that a crash, a hang or a poisoned CUDA context costs one job."""

import gc
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from yolo11_fast.bench.timer import kernel_device
from yolo11_fast.ops import dispatch

CALL_SECONDS, EXIT_SECONDS = 600, 20
READY = "ready"
# Imported once, by the process from which every worker forks. Importing them does not touch CUDA.
_PRELOADED = ["yolo11_fast.bench.parts", "yolo11_fast.bench.runs", "ultralytics.models.yolo", "torchvision"]

_turns: Connection | None = None  # In a worker, the line to the process that hands out turns.


class JobError(RuntimeError):
    """A call in the worker raised, died or hung."""


class OutOfTimeError(JobError):
    """A call in the worker was stopped at its time limit."""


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

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop(patience=0 if any(exception) else EXIT_SECONDS)

    def call(self, function: Callable[[], Any], seconds: float = CALL_SECONDS) -> Any:
        """The function travels by pickle."""
        self.send(function)
        return self.receive(seconds)

    def send(self, message: object) -> None:
        _, connection = self._running = self._running or self._start()
        with suppress(ConnectionError):  # Waiting for the answer shows how it ended.
            connection.send(message)

    def receive(self, seconds: float) -> Any:
        assert self._running is not None
        process, connection = self._running
        try:
            if not first_to_answer([self], seconds):
                self.stop(patience=0)
                raise OutOfTimeError("it gave no result within its time limit")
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

    def signal(self, number: int) -> None:
        """Send a signal to the process and to the loaders and compilers that it has started."""
        if self._running:
            with suppress(ProcessLookupError):
                os.killpg(self._running[0].pid, number)

    def stop(self, patience: float = EXIT_SECONDS) -> None:
        if self._running:
            process, connection = self._running
            connection.close()
            process.join(patience)
            self.signal(signal.SIGKILL)
            process.kill()  # It may not have formed its group yet.
            process.join()
            self._running = None

    def _start(self) -> tuple[Any, Any]:
        if os.name != "posix":
            raise JobError("they run in forked processes, so on Windows they need WSL 2")
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self.log, self._rehearsing))
        with patch.dict(os.environ, {"TRITON_INTERPRET": "1"} if kernel_device().type == "cpu" else {}):
            process.start()
        theirs.close()
        return process, ours


def first_to_answer(workers: Sequence[Worker], seconds: float) -> Worker | None:
    """The first of `workers` that has answered or ended, or None if none has after `seconds`."""
    signs = {
        sign: worker
        for worker in workers
        if worker._running
        for sign in (worker._running[1], worker._running[0].sentinel)
    }
    ready = wait(list(signs), max(seconds, 0))
    return next((worker for sign, worker in signs.items() if sign in ready), None)


def _serve(connection: Connection, log: Path, rehearsing: bool) -> None:
    global _turns
    _turns = connection
    os.setpgid(0, 0)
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
            answer = function()
        except Exception as error:  # Whatever it is, the next job still runs.
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            answer = JobError(f"{type(error).__name__}: {first_line}")
        print(end="", flush=True)  # The log is read as soon as the answer arrives.
        connection.send(answer)
        gc.collect()
