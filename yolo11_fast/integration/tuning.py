"""Has `YOLO.tune` start `yolo11-fast train` for each trial, where it would start `yolo train`.

Nothing is patched. Stock's own functions run with a private copy of their globals, in which `subprocess` is ours.
"""

import builtins
import shlex
import subprocess
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import with_globals

# Each imports the next inside a method, and the last one that a release has starts the trial.
_STARTERS = ("Tuner", "MultiTrainer")


def with_accelerated_trials(tune: MethodType, plan: Plan) -> Callable[..., Any]:
    def run(command: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(command, str) and command.startswith("yolo train "):  # Some releases go through a shell.
            command = command.replace("yolo train", shlex.join(trial_command(plan)), 1)
        elif isinstance(command, list) and "train" in command[:4]:
            command = trial_command(plan) + command[command.index("train") + 1 :]
        return subprocess.run(command, *args, **kwargs)

    def import_redirected(*args: Any) -> Any:
        module = builtins.__import__(*args)
        wanted = (args[3] or ()) if len(args) > 3 else ()
        starters = {name: redirected_class(getattr(module, name)) for name in _STARTERS if name in wanted}
        return SimpleNamespace(**{name: getattr(module, name) for name in wanted} | starters) if starters else module

    def redirected(function: Any) -> Any:
        ours = {"__builtins__": vars(builtins) | {"__import__": import_redirected}}
        return with_globals(function, **ours, subprocess=SimpleNamespace(**vars(subprocess) | {"run": run}))

    def redirected_class(stock: type) -> type:
        methods = {name: redirected(value) for name, value in vars(stock).items() if isinstance(value, FunctionType)}
        return type(stock.__name__, (stock,), methods)

    return MethodType(redirected(tune.__func__), tune.__self__)


def trial_command(plan: Plan) -> list[str]:
    lists = [f"{key}={','.join(names)}" for key, names in zip(("skip", "trust"), plan.request, strict=True) if names]
    return [sys.executable, "-m", "yolo11_fast.cli", "train", *lists]
