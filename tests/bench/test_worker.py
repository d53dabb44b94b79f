"""Workers, and how jobs share them and the time. The jobs here tell of each other through files."""

import os
import time
from functools import partial

import psutil
import pytest
import torch

from yolo11_fast.bench.jobs import Job, Preparation, Process, Runner
from yolo11_fast.bench.results import Key, Row
from yolo11_fast.bench.worker import JobError, Worker, wait_for_turn

pytestmark = pytest.mark.usefixtures("forkserver")


@pytest.fixture
def worker(tmp_path):
    with Worker(tmp_path / "log.txt") as worker:
        worker.call(int)  # The first start is slow, and must not count against a time limit.
        yield worker


def job(name, run, process=Process.TOGETHER, needs=()):
    return Job(Key("step", name, "stock"), run, process, needs)


def errors(worker, jobs, **pace):
    return {key.name: row.error for key, row in Runner(worker, False, **pace).run(jobs)}


def meet(folder, name, others):
    """Returns only once `others` are running too."""
    print(f"{name} is here")
    (folder / name).write_text(str(os.getpid()))
    while not all((folder / other).exists() and (folder / other).read_text() for other in others):
        time.sleep(0.01)
    return Row()


def warm_up_for_ever(folder):
    meet(folder, "slow", [])
    time.sleep(600)


def time_beside_the_slow_one(folder):
    meet(folder, "quick", ["slow"])
    wait_for_turn()
    slow = psutil.Process(int((folder / "slow").read_text()))
    while slow.status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)
    return Row()


def sum_on_the_gpu():
    return torch.ones(3, device="cuda").sum().item()


def test_worker_outlives_errors_crashes_and_hangs(worker):
    first = worker.call(os.getpid)
    assert worker.call(os.getpid) == first != os.getpid()
    with pytest.raises(JobError, match="time limit"):
        worker.call(partial(time.sleep, 600), seconds=0.1)
    runs = {"raises": partial(int, "x"), "dies": partial(os._exit, 3), "works": Row}
    assert errors(worker, [job(name, run, Process.SHARED) for name, run in runs.items()]) == {
        "raises": "ValueError: invalid literal for int() with base 10: 'x'",
        "dies": "the process ended with status 3",
        "works": None,
    }
    assert "==== step raises: stock\nTraceback" in worker.log.read_text()


@pytest.mark.gpu
def test_what_workers_inherit_has_not_touched_cuda(worker):
    assert worker.call(sum_on_the_gpu) == 3


def test_jobs_that_are_not_timed_run_wholly_together_and_each_has_its_own_log(worker, tmp_path):
    jobs = [job(name, partial(meet, tmp_path, name, "abc")) for name in "abc"]
    assert errors(worker, jobs, together=3, minutes=2) == dict.fromkeys("abc")
    assert all(f"==== step {name}: stock\n{name} is here\n" in worker.log.read_text() for name in "abc")
    assert [path.name for path in tmp_path.glob("log*")] == ["log.txt"]


def test_a_slow_warm_up_is_paused_for_others_and_costs_only_its_own_result(worker, tmp_path):
    jobs = [job("slow", partial(warm_up_for_ever, tmp_path)), job("quick", partial(time_beside_the_slow_one, tmp_path))]
    outcome = errors(worker, [*jobs, job("later", Row)], together=2, minutes=0.15)
    assert list(outcome.items()) == [
        ("quick", None),
        ("slow", "it gave no result within its time limit"),
        ("later", None),
    ]
    assert not psutil.pid_exists(int((tmp_path / "slow").read_text()))


def test_a_job_that_the_end_cuts_short_is_left_for_the_next_call(worker):
    jobs = [job(name, partial(time.sleep, 600)) for name in ("first", "second", "third")]
    assert list(errors(worker, jobs, minutes=0.02)) == ["first"]


def test_needs_are_made_once_in_order_and_beside_those_of_later_jobs(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    first, second = (Preparation(name, partial(meet, tmp_path, name, "ab")) for name in "ab")
    after, broken = Preparation("after", (tmp_path / "a").unlink), Preparation("broken", partial(os._exit, 3))
    needs = {"one": [first, after], "two": [second], "again": [first, after], "none": [broken, second]}
    outcome = errors(worker, [job(name, Row, Process.ALONE, own) for name, own in needs.items()], minutes=2)
    assert outcome == {"one": None, "two": None, "again": None, "none": "the process ended with status 3"}
