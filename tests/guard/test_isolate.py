"""A check's draws and another thread's never meet."""

import random
import threading
from types import ModuleType

import numpy as np
import torch

from yolo11_fast.graph import ReplayedFunction
from yolo11_fast.guard.isolate import private_draws


def draw():
    return random.random(), np.random.rand(), torch.rand(1).item()


def seed():
    random.seed(1), np.random.seed(1), torch.manual_seed(1)


def elsewhere(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start(), thread.join()
    return results[0]


def test_another_threads_draws_are_neither_taken_for_ours_nor_repeated():
    seed()
    expected = [draw() for _ in range(3)]
    seed()
    with private_draws(5, 6) as draws:
        theirs = [elsewhere(draw)]
        assert not draws
        ours, kept = draw(), random.random
        theirs.append(elsewhere(draw))
    assert draws.on_host and draws.devices == {torch.device("cpu")}
    assert ours[:2] == (random.Random(5).random(), np.random.RandomState(6).rand())
    assert [*theirs, (kept(), np.random.rand(), torch.rand(1).item())] == expected
    assert type(random) is type(np.random) is ModuleType


def test_dropout_repeats_and_leaves_the_devices_generator_alone(device):
    def dropped():
        return torch.nn.functional.dropout(torch.ones(64, device=device))

    seed()
    expected, masks = dropped(), []
    seed()
    for _ in range(2):
        with private_draws() as draws:
            masks.append(dropped())
    assert draws.devices == {device} and not draws.on_host
    assert torch.equal(*masks) and torch.equal(dropped(), expected)


def test_a_graph_is_captured_while_another_thread_draws(place, monkeypatch):
    theirs = []

    class Interrupted(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            theirs.append(elsewhere(draw))
            return op(*args, **(kwargs or {}))

    seed()
    function, values = ReplayedFunction(torch.exp), torch.zeros(2, device=place)
    with Interrupted():
        function(values), function(values)
    assert function.reason is None
    seed()
    assert theirs == [draw() for _ in theirs]
