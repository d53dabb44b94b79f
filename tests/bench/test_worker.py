import os
import time
from functools import partial

import pytest

from yolo11_fast.bench.results import Key, Row
from yolo11_fast.bench.worker import Job, JobError, Worker

KEY = Key("op", "any", "stock")


def test_worker_outlives_errors_crashes_and_hangs(tmp_path):
    with Worker(tmp_path / "log.txt") as worker:
        first = worker.call(os.getpid)
        assert worker.call(os.getpid) == first != os.getpid()
        assert worker.run(Job(KEY, partial(int, "x"))).error.startswith("ValueError: invalid literal")
        assert "Traceback" in worker.log.read_text()
        assert worker.run(Job(KEY, partial(os._exit, 3))).error == "the process ended with status 3"
        with pytest.raises(JobError, match="no result after"):
            worker.call(partial(time.sleep, 600), seconds=0.1)
        assert worker.run(Job(KEY, Row, prepare=(tmp_path / "prepared").touch)) == Row()
    assert (tmp_path / "prepared").exists()
