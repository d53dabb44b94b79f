"""Runs a list of jobs with progress, writes results as they come, and shows them."""

import io
import time
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from yolo11_fast.bench.answer import answer
from yolo11_fast.bench.plots import convergence_plot, ratio_plot
from yolo11_fast.bench.results import Key, Results, Row, describe_machine
from yolo11_fast.bench.scenario import Scenario
from yolo11_fast.bench.tables import row_tables, target_table
from yolo11_fast.bench.targets import verdicts
from yolo11_fast.bench.worker import Job, Worker


class Session:
    """Keeps `results.json`, `log.txt` and the plots in the scenario's folder."""

    def __init__(self, scenario: Scenario, console: Console | None = None) -> None:
        self.scenario, self.console = scenario, console or Console(highlight=False)
        scenario.folder.mkdir(parents=True, exist_ok=True)
        self.worker = Worker(scenario.folder / "log.txt", scenario.rehearsing)
        try:
            self.machine = self.worker.call(describe_machine)  # This process never takes GPU memory.
            path = scenario.folder / "results.json"
            self.results = Results(path, self.machine, scenario.arguments, scenario.rehearsing)
        except BaseException:
            self.worker.stop()
            raise

    def say(self, line: str, style: str | None = None) -> None:
        self.console.print(line, style=style, markup=False, soft_wrap=True)

    def run(
        self, jobs: Sequence[Job], *, resume: bool = False, minutes: float | None = None, together: int = 1
    ) -> bool:
        """Return whether no job failed. With `resume`, jobs that have a row in the file, failed or not, are skipped."""
        rows = self.results.rows
        waiting = [job for job in jobs if not (resume and job.key in rows)]
        deadline = time.monotonic() + 60 * (minutes or float("inf"))
        columns = MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        with self.worker, Progress(*columns, console=self.console, transient=True) as progress:
            task, done = progress.add_task("", total=len(waiting)), 0
            for group in _groups(waiting, together):
                if time.monotonic() >= deadline:
                    self.say(f"Time is up, with {len(waiting) - done} jobs left. Add --resume to go on.")
                    break
                progress.update(task, description=str(group[0].key), completed=done)
                for job, row in zip(group, self.worker.run_together(group), strict=True):
                    self._record(job.key, row)
                done += len(group)
        return not any(job.key in rows and rows[job.key].error for job in jobs)

    def _record(self, key: Key, row: Row) -> None:
        self.results.rows[key] = row
        self.results.save([verdict.as_json() for verdict in verdicts(self.results.rows)])
        if row.error or not self.console.is_terminal:
            self.say(f"FAILED {key}: {row.error}" if row.error else f"done {key}", "red" if row.error else None)

    def show(self, conclusion: Sequence[str] = ()) -> None:
        """A rehearsal builds the same tables and plots, and throws them away."""
        rows, rehearsing = self.results.rows, self.scenario.rehearsing
        console = Console(file=io.StringIO()) if rehearsing else self.console
        if not console.is_terminal:
            console.width = 180
        judged = list(verdicts(rows))
        for table in (*row_tables(rows), *([target_table(judged)] if judged else [])):
            console.print(table)
        for name, figure in (("ratios", ratio_plot(judged, self.machine["gpu"])), ("curves", convergence_plot(rows))):
            if figure is not None:
                figure.savefig(io.BytesIO() if rehearsing else self.scenario.folder / f"{name}.png", dpi=120)
        notes: dict[str, list[Key]] = {}
        for key, row in rows.items():
            for note in row.notes:
                notes.setdefault(note, []).append(key)
        for note, keys in notes.items():
            self.say(f"{keys[0]}{f' and {len(keys) - 1} more' if keys[1:] else ''}: {note}", "dim")
        self._say_outcome()
        for line in conclusion or answer(rows, self.scenario.name):
            console.print(line, style="bold", markup=False, soft_wrap=True)

    def _say_outcome(self) -> None:
        rows, path = self.results.rows, self.results.path
        failed = {key: row.error for key, row in rows.items() if row.error}
        for key, error in failed.items():
            self.say(f"FAILED {key}: {error}", "red")
        self.say(f"{len(rows) - len(failed)} of {len(rows)} jobs succeeded. See {path} and {self.worker.log.name}.")
        if self.scenario.rehearsing:
            self.say("This was a rehearsal at a tiny size. It says nothing about speed, and no figure is kept.")


def _groups(jobs: Sequence[Job], size: int) -> Iterator[list[Job]]:
    """Runs of up to `size` neighbouring jobs that each have a process of their own. Any other job is a group."""
    for alone, neighbours in groupby(jobs, attrgetter("alone")):
        while group := list(islice(neighbours, size if alone else 1)):
            yield group
