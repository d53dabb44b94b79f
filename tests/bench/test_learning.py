"""The short form of `yolo11-fast check-training`, and its verdict on made-up losses."""

import pytest

from yolo11_fast.bench import learning
from yolo11_fast.bench.results import OURS, STOCK, Key, Row
from yolo11_fast.bench.scenario import TASKS, Scenario

STEPS = 20


@pytest.mark.gpu
@pytest.mark.parametrize("task", TASKS)
def test_learns_through_the_kernels_and_the_graph(task, tmp_path):
    tiny = Scenario(tmp_path, rehearsing=True, task=task)
    tiny.write_inputs()
    # With smaller objects a new model's boxes hardly overlap them, and its loss rises as they begin to.
    arguments = {"model": tiny.model, "batch": 2, "imgsz": 128, "mosaic": 0, "scale": 0}
    jobs = list(learning.jobs(Scenario(tmp_path, arguments, task=task), STEPS))
    jobs[0].needs[0].make()
    [(passed, sentence)] = learning.judge({job.key: job.run() for job in jobs})
    assert passed, sentence


def made_up(offset=0.0, slope=-0.1, batch=1.0, replays=2):
    losses = [10 + slope * step + offset * (-1) ** step for step in range(STEPS)]
    return Row(series={"loss": losses, "batch": [batch] * 4, "replays": [0, 0] + [replays] * (STEPS - 2)})


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        (made_up(0.019), "learns as stock does"),
        (made_up(0.021), "FAILED, as it strays over 2 times as far as stock ("),
        (made_up(float("nan")), "FAILED"),
        (made_up(slope=0), "a loss did not fall"),
        (made_up(batch=2), "different batches"),
        (made_up(replays=0), "did not replay"),
        (Row(error="it failed"), "undecided"),
    ],
)
def test_verdict(ours, words):
    rows = {learning.EXACT: made_up(), STOCK: made_up(0.01), OURS: ours}
    [(passed, sentence)] = learning.judge({Key(learning.KIND, "model", variant): row for variant, row in rows.items()})
    assert words in sentence
    assert passed == words.startswith("learns")
