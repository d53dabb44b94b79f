"""Kernels run on the GPU; without one on the virtual GPU; and in Triton's interpreter if that cannot be built."""

import gc
import multiprocessing.forkserver
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

from virtual_gpu.install import start_in_this_process


def has_real_gpu():  # PyTorch cannot be asked, since the virtual GPU must be loaded before it.
    return shutil.which("nvidia-smi") and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0


if "TRITON_INTERPRET" not in os.environ and ("VIRTUAL_GPU" in os.environ or not has_real_gpu()):
    os.environ["VIRTUAL_GPU_OBSTACLE"] = start_in_this_process() or ""  # The workers of pytest-xdist inherit it.

import torch  # noqa: E402

# Triton and Ultralytics read these when they are first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", OMP_NUM_THREADS="1")
os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))  # Else Inductor moves it midway.
_config = tempfile.TemporaryDirectory(prefix="yolo11-fast-tests-")
os.environ["YOLO_CONFIG_DIR"] = _config.name
os.environ["YOLO11_FAST_KNOWN_CODE"] = f"{_config.name}/known.json"
os.environ["YOLO11_FAST_CALIBRATION"] = f"{_config.name}/calibration"

from hypothesis import HealthCheck, settings  # noqa: E402

from tests.launches import VIRTUAL  # noqa: E402
from yolo11_fast.bench.worker import mend_interpreter  # noqa: E402
from yolo11_fast.ops import dispatch  # noqa: E402
from yolo11_fast.verify.shapes_dataset import generate_dataset  # noqa: E402
from yolo11_fast.versions import KERNEL_OBSTACLE  # noqa: E402

mend_interpreter()
torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=10, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--rewrite", action="store_true", help="write what is found into docs/supported.md")


def pytest_report_header():
    if KERNEL_OBSTACLE:
        return f"no kernel runs: {KERNEL_OBSTACLE}"
    return f"kernels run on: {'the interpreter' if dispatch.INTERPRETING else torch.cuda.get_device_name()}"


def skip_for_want_of(need):
    pytest.skip(os.environ.get("VIRTUAL_GPU_OBSTACLE") or f"needs {need}")


def pytest_runtest_setup(item):
    for marker, is_met, need in (
        ("gpu", not dispatch.INTERPRETING, "a CUDA device"),
        ("real_gpu", not dispatch.INTERPRETING and not VIRTUAL, "a real GPU"),
        ("virtual_gpu", VIRTUAL, "the virtual GPU"),
        ("interpreter", dispatch.INTERPRETING, "TRITON_INTERPRET=1"),
    ):
        if item.get_closest_marker(marker) and not is_met:
            skip_for_want_of(need)


@pytest.fixture(autouse=True)
def clean_slate():
    """Seeded, with no kernel call counted yet, and with `torch.empty` full of NaN so that unwritten outputs show."""
    torch.manual_seed(0)
    dispatch.calls.clear()
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = True
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def cheap_collections():
    """A training collects garbage several times, and would walk all that earlier tests have imported or cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def visible_devices():
    """Ultralytics hides the GPU from child processes once a run has `device="cpu"`."""
    with patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def device():
    """Where kernels run: the GPU, real or virtual, or the CPU through the interpreter."""
    return torch.device("cpu" if dispatch.INTERPRETING else "cuda:0")


@pytest.fixture
def place(device):
    """The device of a test that needs CUDA graphs."""
    if device.type != "cuda":
        skip_for_want_of("a CUDA device")
    return device


@pytest.fixture
def counts(place, monkeypatch):
    """How many "captures" and "replays" of CUDA graphs there have been."""
    counted = Counter()

    def counting(name, method):
        return lambda graph: (method(graph), counted.update([name]))[0]

    for name, method in (("captures", "capture_end"), ("replays", "replay")):
        monkeypatch.setattr(torch.cuda.CUDAGraph, method, counting(name, getattr(torch.cuda.CUDAGraph, method)))
    return counted


@pytest.fixture
def room(place):
    """`room(size)` leaves the allocator that many bytes beside what is in use, as on a smaller card."""

    def leave(size):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])

    gc.unfreeze()  # Graphs of earlier tests may have been frozen with their memory.
    gc.collect()
    gc.freeze()
    yield leave
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture(scope="module")
def forkserver():
    """A process has one, and the benchmarks' has imported Ultralytics. Other tests must not inherit it."""
    multiprocessing.forkserver._forkserver._stop()
    yield
    multiprocessing.forkserver._forkserver._stop()


@pytest.fixture
def strict():
    with dispatch.strict():
        yield


@pytest.fixture(scope="session")
def data_for(tmp_path_factory):
    """Gives, for a task, the `data=` of a generated set of 8 training and 4 validation images."""
    return cache(lambda task: generate_dataset(tmp_path_factory.mktemp(task), task=task, train=8, val=4, size=64))


@pytest.fixture(scope="session")
def data(data_for):
    return data_for("detect")
