"""The jobs of `yolo11-fast qualify` under pytest-benchmark, which then saves and compares their samples."""

from pathlib import Path

import pytest

from yolo11_fast.bench.parts import PARTS, jobs_of
from yolo11_fast.bench.scenario import Scenario
from yolo11_fast.bench.session import Session
from yolo11_fast.bench.timer import CannotTimeError, is_virtual, require_gpu

SESSION = pytest.StashKey[Session]()


def pytest_addoption(parser):
    parser.addoption("--part", action="append", choices=list(PARTS), help="Default: every part that times something.")
    parser.addoption("--output", type=Path, help="Folder for results, plots and the log. Default: results/benchmarks.")
    parser.addoption("--rehearse", action="store_true", help="Run at a tiny size, on CPU too, and keep no figure.")


def scenario_of(config):
    rehearsing = config.getoption("rehearse") or is_virtual()
    usual = Path("results", "benchmarks-rehearsal" if rehearsing else "benchmarks")
    return Scenario((config.getoption("output") or usual).resolve(), rehearsing=rehearsing)


def pytest_generate_tests(metafunc):
    jobs = jobs_of(metafunc.config.getoption("part") or PARTS, scenario_of(metafunc.config))
    timed = [job for job in jobs if job.key.kind != "check"]
    metafunc.parametrize("job", timed, ids=["-".join(job.key).replace(" ", "_") for job in timed])


@pytest.fixture(scope="session")
def session(pytestconfig):
    scenario = scenario_of(pytestconfig)
    if not scenario.rehearsing:
        try:
            require_gpu()
        except CannotTimeError as error:
            pytest.skip(str(error))
    opened = pytestconfig.stash[SESSION] = Session(scenario)
    with opened.worker:
        yield opened


def pytest_terminal_summary(config):
    if SESSION in config.stash:
        config.stash[SESSION].show()
