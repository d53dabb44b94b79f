"""The `yolo11-fast` command. Modules that need Ultralytics are imported by the commands that use them."""

import importlib.util
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from yolo11_fast.bench import parts as catalogue
from yolo11_fast.bench.scenario import Scenario
from yolo11_fast.bench.session import Session
from yolo11_fast.bench.timer import CannotTimeError, kernel_device, require_gpu
from yolo11_fast.bench.worker import Job, JobError, mend_interpreter
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.report import report
from yolo11_fast.ops import dispatch

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
words_argument = click.argument("words", nargs=-1, metavar="[KEY=VALUE]...")
match_option = click.option("--match", default="", metavar="PATTERN", help="Only the jobs whose name has this.")


def session_options(folder: str) -> Decorator:
    options = (
        click.option(
            "--output",
            type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
            help=f"Folder for results, plots and the log.  [default: results/{folder}]",
        ),
        click.option("--resume", is_flag=True, help="Skip the jobs that the folder already has a result for."),
        click.option("--minutes", type=click.FloatRange(0, min_open=True), help="Start no job after this long."),
        click.option(
            "--together",
            type=click.IntRange(1),
            default=1,
            help="Whole runs that start and compile at once. They are still timed one by one.",
        ),
        click.option("--rehearse", is_flag=True, help="Run at a tiny size, on CPU too, and keep no figure."),
    )

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def part_option(default: Sequence[str]) -> Decorator:
    choice = click.Choice(list(catalogue.PARTS))
    return click.option("--part", "parts", type=choice, multiple=True, default=default, help="May be repeated.")


@contextmanager
def clear_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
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
    Plan.skipping(arguments.get("skip", ()))
    return arguments


def open_scenario(command: str, words: Sequence[str], output: Path | None, rehearse: bool, **options: Any) -> Scenario:
    folder = output or Path("results", f"{command}-rehearsal" if rehearse else command).resolve()
    scenario = Scenario(folder, parse(words), rehearse, **options)
    if not rehearse:
        require_gpu()
    return scenario


def matching_jobs(parts: Sequence[str], scenario: Scenario, match: str) -> list[Job]:
    if not (jobs := catalogue.jobs_of(parts, scenario, match)):
        raise ValueError(f"--match: expected a part of a job's name, but no job of {', '.join(parts)} has {match!r}")
    return jobs


def run_parts(
    command: str,
    words: Sequence[str],
    parts: Sequence[str],
    match: str,
    output: Path | None,
    rehearse: bool,
    **pace: Any,
) -> None:
    with clear_errors():
        scenario = open_scenario(command, words, output, rehearse)
        jobs = matching_jobs(parts, scenario, match)
        session = Session(scenario)
    succeeded = session.run(jobs, **pace)
    session.show()
    raise SystemExit(int(not succeeded))


@click.group()
@click.version_option(package_name="yolo11_fast")
def main() -> None:
    """Fused Triton kernels that make YOLO11 train faster on NVIDIA GPUs."""


@main.command()
@words_argument
def train(words: Sequence[str]) -> None:
    """Train with Ultralytics' arguments, then say what was accelerated.

    For example: model=yolo11n.pt data=coco.yaml epochs=100. Add skip=graph,loader to leave those swaps stock.
    """
    with clear_errors():
        from yolo11_fast.integration.workloads import Run

        arguments = parse(words)
    mend_interpreter()
    model, skip = arguments.pop("model", "yolo11n.pt"), arguments.pop("skip", ())
    try:
        yolo = Run(model, arguments, skip).load()
    except FileNotFoundError as error:
        raise click.UsageError(f"model: {error}") from None
    yolo.train(**arguments)
    click.echo(report(yolo))


@main.command()
@match_option
@click.option("--full-size", is_flag=True, help="Also at YOLO11's real sizes. Needs a GPU with much memory.")
def check(match: str, full_size: bool) -> None:
    """Is every kernel right on this machine? Without a GPU, asks Triton's interpreter."""
    interpreting = kernel_device().type == "cpu"
    if interpreting and full_size:
        raise click.UsageError("--full-size needs a GPU")
    if not dispatch.HAS_TRITON:
        raise click.ClickException("Triton is not installed. PyTorch's CUDA builds for Linux bring it.")
    scenario = Scenario(Path(tempfile.mkdtemp(prefix="yolo11-fast-check-")))
    with clear_errors():
        jobs = matching_jobs(("check", "check-edges", "check-full-size")[: 2 + full_size], scenario, match)
        session = Session(scenario)
    if session.run(jobs):
        shutil.rmtree(scenario.folder)
    else:
        click.echo(f"The tracebacks are in {session.worker.log}.")
    rows = session.results.rows.values()
    ratios = [row.metrics["error_ratio"] for row in rows if not row.error]
    where = "in Triton's interpreter" if interpreting else f"on {session.machine['gpu']}"
    worst = f", with at most {max(ratios):.0%} of the allowed error" if ratios else ""
    click.echo(f"{len(ratios)} of {len(rows)} cases are right {where}{worst}.")
    raise SystemExit(int(len(ratios) < len(rows)))


@main.command()
@words_argument
@part_option(catalogue.WHOLE_RUN_PARTS)
@match_option
@session_options("bench")
def bench(**options: Any) -> None:
    """How much faster is a run? Times stock, compiled and accelerated, and ends with a plain answer.

    Takes Ultralytics' training arguments, such as model=yolo11s.pt data=mine.yaml batch=32. By default it runs the
    parts step, train, inference, compile and breakdown, on YOLO11n and a generated data set.
    """
    run_parts("bench", **options)


@main.command()
@words_argument
@part_option(tuple(catalogue.PARTS))
@match_option
@session_options("qualify")
def qualify(**options: Any) -> None:
    """Check and time everything against its target, most telling first, saving after every job."""
    run_parts("qualify", **options)


@main.command()
@words_argument
@click.option("--data", "datasets", multiple=True, metavar="YAML", help="A data set to use besides the generated one.")
@click.option("--seeds", type=click.IntRange(2), default=3, show_default=True)
@session_options("converge")
def converge(
    words: Sequence[str], datasets: Sequence[str], seeds: int, output: Path | None, rehearse: bool, **pace: Any
) -> None:
    """Train from scratch, stock and accelerated, and compare the final mAP."""
    with clear_errors():
        from yolo11_fast.bench import converge as convergence

        scenario = open_scenario("converge", words, output, rehearse, images=convergence.GENERATED_IMAGES)
        if scenario["data"]:
            raise ValueError("data: give data sets with --data")
        session = Session(scenario)
    succeeded = session.run(list(convergence.jobs(scenario, datasets, seeds)), **pace)
    judged = list(convergence.judge(session.results.rows))
    session.show([sentence for _, sentence in judged])
    raise SystemExit(int(not (succeeded and (rehearse or all(passed for passed, _ in judged)))))


@main.command()
def demo() -> None:
    """Train YOLO11n on a generated data set, stock beside accelerated. Needs no download, and no GPU."""
    with clear_errors():
        from yolo11_fast.bench import demo as demonstration
    folder = Path("results", "demo").resolve()
    (folder / "results.json").unlink(missing_ok=True)
    if kernel_device().type == "cpu":
        scenario = Scenario(folder, {"batch": 2, "imgsz": 96}, images=8)
        raise SystemExit(int(not demonstration.compare_in_interpreter(Session(scenario))))
    raise SystemExit(int(not demonstration.time_on_gpu(Session(Scenario(folder)))))


if __name__ == "__main__":
    main()
