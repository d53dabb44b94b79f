"""`train`, `val` and `predict`: what `yolo` does, accelerated."""

from collections.abc import Sequence
from typing import Any

import click

from yolo11_fast.bench.scenario import TASKS
from yolo11_fast.bench.worker import mend_interpreter
from yolo11_fast.cli.arguments import clear_errors, parse, words_argument
from yolo11_fast.integration.report import report


def load_model(words: Sequence[str]) -> tuple[Any, dict[str, Any]]:
    """The accelerated `YOLO` object, and the arguments for its method."""
    with clear_errors():
        from yolo11_fast.integration.workloads import Run

        arguments = parse(words)
        suffix = TASKS.get(arguments.get("task", ""), TASKS["detect"]).suffix
        model, skip = arguments.pop("model", f"yolo11n{suffix}.pt"), arguments.pop("skip", ())
        yolo = Run(model, arguments, skip, arguments.pop("trust", ())).load()
    if (task := arguments.pop("task", yolo.task)) != yolo.task:
        click.echo(f"Ignoring the task {task}, since {model} is a model for {yolo.task}.", err=True)
    mend_interpreter()
    return yolo, arguments


@click.command()
@words_argument
def train(words: Sequence[str]) -> None:
    """Train with Ultralytics' arguments, then say what was accelerated.

    For example: model=yolo11n.pt data=coco.yaml epochs=100. Add skip=graph,loader to leave those parts unchanged.
    """
    yolo, arguments = load_model(words)
    yolo.train(**arguments)
    click.echo(report(yolo))


@click.command()
@words_argument
def val(words: Sequence[str]) -> None:
    """Validate with Ultralytics' arguments, then say what was accelerated.

    For example: model=best.pt data=coco.yaml batch=32.
    """
    yolo, arguments = load_model(words)
    with clear_errors(FileNotFoundError):
        yolo.val(**arguments)
    click.echo(report(yolo))


@click.command()
@words_argument
def predict(words: Sequence[str]) -> None:
    """Predict with Ultralytics' arguments and save the pictures, then say what was accelerated.

    For example: model=best.pt source=video.mp4.
    """
    yolo, arguments = load_model(words)
    with clear_errors(FileNotFoundError):
        for _ in yolo.predict(stream=True, **{"save": True} | arguments):  # A list of a video's results would not fit.
            pass
    click.echo(report(yolo))
