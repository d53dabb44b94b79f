"""The commands that check, time and calibrate."""

import importlib.util
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from yolo11_fast.bench import parts as catalogue
from yolo11_fast.bench.jobs import Job
from yolo11_fast.bench.scenario import TASKS, Scenario
from yolo11_fast.bench.session import Session
from yolo11_fast.bench.timer import is_virtual, kernel_device, require_gpu
from yolo11_fast.cli.arguments import clear_errors, parse, words_argument
from yolo11_fast.ops.calibration import Table, describe_gpu, own_table_path, read_table
from yolo11_fast.versions import KERNEL_OBSTACLE

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
match_option = click.option("--match", default="", metavar="PATTERN", help="Only the jobs whose name has this.")
task_option = click.option(
    "--task",
    "tasks",
    type=click.Choice([*TASKS, "all"]),
    multiple=True,
    help="That task's YOLO11n on generated data; may be repeated.  [default: the model's task]",
)
output_option = click.option(
    "--output",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Folder for results, plots and the log.  [default: results/COMMAND]",
)
together_option = click.option(
    "--together",
    type=click.IntRange(1),
    default=1,
    help="Whole runs that share the machine. One that is timed has it alone while it is.",
)


def session_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        output_option,
        click.option("--resume", is_flag=True, help="Skip the jobs that the folder already has a result for."),
        click.option(
            "--minutes",
            type=click.FloatRange(0, min_open=True),
            help="End after this long. A job that takes over half of it, and keeps others waiting, fails.",
        ),
        together_option,
        click.option("--rehearse", is_flag=True, help="Run at a tiny size, on CPU too, and keep no figure."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def part_option(default: Sequence[str]) -> Decorator:
    choice = click.Choice(list(catalogue.PARTS))
    return click.option("--part", "parts", type=choice, multiple=True, default=default, help="May be repeated.")


def open_scenario(command: str, words: Sequence[str], output: Path | None, rehearse: bool, **options: Any) -> Scenario:
    importlib.import_module("yolo11_fast.bench.plots")  # Without Matplotlib, fail now and not after the jobs.
    folder = output or Path("results", f"{command}-rehearsal" if rehearse else command).resolve()
    arguments = parse(words)
    task = arguments.get("task") or "detect"
    if "model" in arguments:
        from yolo11_fast.integration.workloads import task_of

        task = task_of(arguments["model"], arguments.get("task"))
    return Scenario(folder, arguments, rehearse, task=task, **options)


def open_timed_scenario(
    command: str, words: Sequence[str], output: Path | None, rehearse: bool, **options: Any
) -> Scenario:
    """On the virtual GPU, every run is a rehearsal."""
    scenario = open_scenario(command, words, output, rehearse or is_virtual(), **options)
    if not scenario.rehearsing:
        require_gpu()
    return scenario


def for_each_task(scenario: Scenario, tasks: Sequence[str]) -> list[Scenario]:
    return [scenario.for_task(task) for task in (TASKS if "all" in tasks else dict.fromkeys(tasks))] or [scenario]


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
        scenario = open_timed_scenario(command, words, output, rehearse)
        jobs = matching_jobs(parts, scenario, match)
        session = Session(scenario)
    succeeded = session.run(jobs, **pace)
    session.show()
    raise SystemExit(int(not succeeded))


def conclude(session: Session, judged: Sequence[tuple[bool, str]]) -> None:
    session.show([sentence for _, sentence in judged])
    has_passed = session.scenario.rehearsing or (bool(judged) and all(passed for passed, _ in judged))
    raise SystemExit(int(not has_passed or any(row.error for row in session.results.rows.values())))


@click.command()
@match_option
@click.option("--full-size", is_flag=True, help="Also at YOLO11's real sizes. Needs a GPU with much memory.")
@click.option("--candidates", is_flag=True, help="Also under every launch config that a calibration may choose.")
def check(match: str, full_size: bool, candidates: bool) -> None:
    """Is every kernel right on this machine? Without a GPU, asks Triton's interpreter."""
    interpreting = kernel_device().type == "cpu"
    if full_size and (interpreting or is_virtual()):
        raise click.UsageError("--full-size needs a real GPU")
    if KERNEL_OBSTACLE:
        raise click.ClickException(f"{KERNEL_OBSTACLE}. PyTorch's CUDA builds for Linux bring the right one.")
    scenario = Scenario(Path(tempfile.mkdtemp(prefix="yolo11-fast-check-")))
    with clear_errors():
        parts = ["check", "check-edges", *["check-candidates"] * candidates, *["check-full-size"] * full_size]
        jobs = matching_jobs(parts, scenario, match)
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


@click.command("check-training")
@words_argument
@task_option
@click.option("--steps", type=click.IntRange(10), default=100, show_default=True)
@output_option
@together_option
def check_training(words: Sequence[str], tasks: Sequence[str], steps: int, output: Path | None, together: int) -> None:
    """Does it learn as unmodified Ultralytics does? Compares their losses over the same steps.

    Takes Ultralytics' training arguments. By default it trains YOLO11n on a generated data set.
    """
    with clear_errors():
        from yolo11_fast.bench import learning

        scenario = open_scenario("check-training", words, output, rehearse=False)
        if kernel_device().type != "cuda":
            raise click.ClickException("this needs an NVIDIA GPU, or the virtual one: see tools/virtual-gpu")
        (scenario.folder / "results.json").unlink(missing_ok=True)
        jobs = [job for each in for_each_task(scenario, tasks) for job in learning.jobs(each, steps)]
        session = Session(scenario)
    session.run(jobs, together=together)
    conclude(session, list(learning.judge(session.results.rows)))


@click.command()
@words_argument
@part_option(catalogue.WHOLE_RUN_PARTS)
@match_option
@session_options
def bench(**options: Any) -> None:
    """How much faster is a run? Times stock, compiled and accelerated, and ends with a plain answer.

    Takes Ultralytics' training arguments, such as model=yolo11s.pt data=mine.yaml batch=32. By default it runs the
    parts step, train, inference, compile and breakdown, on YOLO11n and a generated data set.
    """
    run_parts("bench", **options)


@click.command()
@words_argument
@part_option(tuple(catalogue.PARTS))
@match_option
@session_options
def qualify(**options: Any) -> None:
    """Check and time everything against its target, most telling first, saving after every job."""
    run_parts("qualify", **options)


@click.command()
@words_argument
@click.option("--data", "datasets", multiple=True, metavar="YAML", help="A data set to use besides the generated one.")
@task_option
@click.option("--seeds", type=click.IntRange(2), default=3, show_default=True)
@session_options
def converge(
    words: Sequence[str],
    datasets: Sequence[str],
    tasks: Sequence[str],
    seeds: int,
    output: Path | None,
    rehearse: bool,
    **pace: Any,
) -> None:
    """Train from scratch, stock and accelerated, and compare the final accuracy."""
    with clear_errors():
        from yolo11_fast.bench import converge as convergence

        scenario = open_timed_scenario("converge", words, output, rehearse, images=convergence.GENERATED_IMAGES)
        if scenario["data"]:
            raise ValueError("data: give data sets with --data")
        scenarios = for_each_task(scenario, tasks)
        if datasets and scenarios[1:]:
            raise ValueError("--data: expected only one --task, since a data set is for one")
        session = Session(scenario)
    session.run([job for each in scenarios for job in convergence.jobs(each, datasets, seeds)], **pace)
    conclude(session, list(convergence.judge(session.results.rows)))


@click.command()
@words_argument
@output_option
@click.option("--minutes", type=click.FloatRange(0, min_open=True), default=5, show_default=True, help="Time limit.")
@click.option("--table", "table_path", type=click.Path(dir_okay=False, path_type=Path), help="Save to this file.")
@click.option("--rehearse", is_flag=True, help="Run at a tiny size, and save no choice.")
def calibrate(
    words: Sequence[str], output: Path | None, minutes: float, table_path: Path | None, rehearse: bool
) -> None:
    """Time the kernels' launch configs on this GPU, and save the fastest for later runs.

    Takes the arguments of your training, such as model=yolo11s.pt data=mine.yaml batch=32 imgsz=640.
    """
    if kernel_device().type != "cuda":
        raise click.ClickException("this needs an NVIDIA GPU, and PyTorch finds none")
    with clear_errors():
        from yolo11_fast.bench import calibrate as calibrating

        scenario = open_timed_scenario("calibrate", words, output, rehearse)
        (scenario.folder / "results.json").unlink(missing_ok=True)
        session = Session(scenario)
        with session.worker:
            gpu, capability = session.worker.call(describe_gpu)
        path = table_path or own_table_path(gpu)
        table = read_table(path, capability, gpu) if path.exists() else Table(gpu, capability)
    jobs = calibrating.jobs(scenario, session.machine, 60 * minutes)
    succeeded = session.run(jobs, minutes=minutes, together=len(jobs))
    for note in (note for row in session.results.rows.values() for note in row.notes):
        session.say(note, "dim")
    if scenario.rehearsing:
        session.say(f"This was a rehearsal of {len(calibrating.winners(session.results.rows))} choices. None is saved.")
    else:
        table.answers |= calibrating.winners(session.results.rows)
        table.save(path)
        session.say(f"{calibrating.outcome(session.results.rows)} Saved to {path}.")
    raise SystemExit(int(not succeeded))


@click.command()
def demo() -> None:
    """Train YOLO11n on a generated data set, stock beside accelerated. Needs no download, and no GPU."""
    with clear_errors():
        from yolo11_fast.bench import demo as demonstration
    folder = Path("results", "demo").resolve()
    (folder / "results.json").unlink(missing_ok=True)
    if kernel_device().type == "cpu" or is_virtual():
        scenario = Scenario(folder, {"batch": 2, "imgsz": 96}, images=8)
        raise SystemExit(int(not demonstration.compare_without_timing(Session(scenario))))
    raise SystemExit(int(not demonstration.time_on_gpu(Session(Scenario(folder)))))
