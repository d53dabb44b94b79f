"""Runs a list of jobs with progress, writes results as they come, and shows them."""

import io
from collections.abc import Sequence

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from yolo11_fast.bench.answer import answer
from yolo11_fast.bench.jobs import Job, Runner
from yolo11_fast.bench.results import Key, Results, Row, describe_machine
from yolo11_fast.bench.scenario import Scenario
from yolo11_fast.bench.tables import row_tables, target_table
from yolo11_fast.bench.targets import verdicts
from yolo11_fast.bench.timer import is_virtual
from yolo11_fast.bench.worker import Worker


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
        left = dict.fromkeys(job.key for job in waiting)
        columns = MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        with self.worker, Progress(*columns, console=self.console, transient=True) as progress:
            task = progress.add_task(str(next(iter(left), "")), total=len(waiting))
            for key, row in Runner(self.worker, self.scenario.rehearsing, minutes, together).run(waiting):
                self._record(key, row)
                del left[key]
                progress.update(task, description=str(next(iter(left), "")), advance=1)
        if left:
            self.say(f"Time is up, with {len(left)} jobs left. Add --resume to go on.")
        return not any(job.key in rows and rows[job.key].error for job in jobs)

    def _record(self, key: Key, row: Row) -> None:
        self.results.rows[key] = row
        self.results.save([verdict.as_json() for verdict in verdicts(self.results.rows)])
        if row.error or not self.console.is_terminal:
            self.say(f"FAILED {key}: {row.error}" if row.error else f"done {key}", "red" if row.error else None)

    def show(self, conclusion: Sequence[str] = ()) -> None:
        """A rehearsal builds the same tables and plots, and throws them away."""
        from yolo11_fast.bench.plots import convergence_plot, ratio_plot  # `check` works without Matplotlib.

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
            where = " on the virtual GPU" if is_virtual() else ""
            self.say(f"This was a rehearsal at a tiny size{where}. It says nothing about speed, and no figure is kept.")
