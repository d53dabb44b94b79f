"""What the commands share: Ultralytics' `key=value` arguments, and clear errors."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from yolo11_fast.bench.timer import CannotTimeError
from yolo11_fast.bench.worker import JobError
from yolo11_fast.integration.plan import Plan

words_argument = click.argument("words", nargs=-1, metavar="[KEY=VALUE]...")


@contextmanager
def clear_errors(bad_input: Any = (ValueError, FileNotFoundError)) -> Iterator[None]:
    try:
        yield
    except bad_input as error:
        raise click.UsageError(str(error)) from None
    except CannotTimeError as error:
        raise click.ClickException(f"{error}. Add --rehearse to try the command without measuring.") from None
    except JobError as error:
        raise click.ClickException(f"no job can run here: {error}") from None
    except ModuleNotFoundError as error:
        if importlib.util.find_spec("ultralytics"):
            raise
        raise click.ClickException(f"{error}. Install Ultralytics: pip install ultralytics") from None


def parse(words: Sequence[str]) -> dict[str, Any]:
    if not words:
        return {}
    from yolo11_fast.integration.workloads import parse_arguments

    arguments = parse_arguments(words)
    Plan(arguments.get("skip", ()), arguments.get("trust", ()))
    return arguments
