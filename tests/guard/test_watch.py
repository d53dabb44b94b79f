"""Whatever unknown code can read is watched, or is said to be beyond watching."""

import multiprocessing
import os
import random
import sys
import time
from functools import partial
from itertools import count
from random import uniform
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import tests.support
from yolo11_fast.guard.follow import following
from yolo11_fast.guard.watch import Watch

GAIN = 1.0
STATE = {"schedule": {"gain": 1.0}}
GAINS = np.ones(2)
TRAINER = SimpleNamespace(epoch=1, loss=0.0)


class Settings:
    gain = 1.0

    def read(self):
        return self.gain


class Slotted:
    __slots__ = ("gain",)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -GAIN * gradient


class Layer(nn.Module):
    gain = 1.0

    def __init__(self, body):
        super().__init__()
        self.body, self.settings, self.trainer, self.slotted = body, Settings(), TRAINER, Slotted()
        self.slotted.gain, self.weight = 1.0, nn.Parameter(torch.ones(1))
        self.optimizer = torch.optim.SGD([self.weight], lr=1.0)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    def forward(self, x):
        return self.body(self, x)


def helper(gain=1.0):
    return gain


def enclosing(gain=1.0):
    return lambda self, x: x * gain


def importing(self, x):
    from tests.support import SMALL

    return x * len(SMALL)


def watched(layer):
    with following(Watch(within=(tree := Watch(layer)))) as watch:
        layer(torch.ones(2, requires_grad=True)).sum().backward()
    watch.included[0] = tree
    return watch


def set_global(name, value):
    return lambda patch, layer: patch.setitem(globals(), name, value)


def set_gain(owner):
    return lambda patch, layer: patch.setattr(owner(layer), "gain", 2.0)


READS = {
    "global": (lambda self, x: x * GAIN, set_global("GAIN", 2.0)),
    "global in a comprehension": (lambda self, x: sum(x * GAIN for _ in range(2)), set_global("GAIN", 2.0)),
    "global in a backward pass": (lambda self, x: Reversal.apply(x), set_global("GAIN", 2.0)),
    "helper": (lambda self, x: x * helper(), set_global("helper", lambda: 2.0)),
    "helper's default": (lambda self, x: x * helper(), lambda patch, _: patch.setattr(helper, "__defaults__", (2.0,))),
    "nested dictionary": (
        lambda self, x: x * STATE.get("schedule")["gain"],
        lambda patch, _: patch.setitem(STATE["schedule"], "gain", 2.0),
    ),
    "array": (lambda self, x: x * float(GAINS[0]), lambda patch, _: np.add(GAINS, 1, out=GAINS)),
    "closure": (enclosing(), lambda patch, layer: patch.setattr(layer.body.__closure__[0], "cell_contents", 2.0)),
    "partial": (
        partial(lambda self, x, state: x * state["gain"], state={"gain": 1.0}),
        lambda patch, layer: patch.setitem(layer.body.keywords["state"], "gain", 2.0),
    ),
    "class attribute": (lambda self, x: x * self.gain, set_gain(type)),
    "class attribute by name": (lambda self, x: x * Settings.gain, set_gain(lambda _: Settings)),
    "class attribute by type": (lambda self, x: x * type(self).gain, set_gain(type)),
    "class attribute through a variable": (lambda layer, x: x * layer.gain, set_gain(type)),
    "computed name": (lambda self, x: x * getattr(self, "ga" + "in".lower()), set_gain(type)),
    "absent attribute": (
        lambda self, x: x * getattr(self, "later", 1),
        lambda patch, layer: patch.setattr(Layer, "later", 2, raising=False),
    ),
    "object's method": (lambda self, x: x * self.settings.read(), set_gain(lambda layer: layer.settings)),
    "slot": (lambda self, x: x * self.slotted.gain, set_gain(lambda layer: layer.slotted)),
    "optimizer's rate": (
        lambda self, x: x * self.weight.shape[0] * self.weight.data * self.optimizer.param_groups[0]["lr"],
        lambda patch, layer: patch.setitem(layer.optimizer.param_groups[0], "lr", 2.0),
    ),
    "library's method": (
        lambda self, x: x * self.schedule.get_last_lr()[0],
        lambda patch, layer: (layer.optimizer.step(), layer.schedule.step()),
    ),
    "import": (importing, lambda patch, _: patch.setattr(tests.support, "SMALL", "")),
    "module by name": (
        lambda self, x: x * len(sys.modules["tests.support"].SMALL),
        lambda patch, _: patch.setattr(tests.support, "SMALL", ""),
    ),
    "library's function": (lambda self, x: torch.sin(x), lambda patch, _: patch.setattr(torch, "sin", torch.cos)),
}


@pytest.mark.parametrize(("body", "edit"), READS.values(), ids=READS)
def test_what_a_layer_reads_is_watched(body, edit, monkeypatch):
    layer = Layer(body)
    layer(torch.ones(2))
    watch = watched(layer)
    assert (watch.obstacle, watch.change()) == (None, None)
    edit(monkeypatch, layer)
    assert watch.change()


def test_what_it_does_not_read_is_free_to_change(monkeypatch):
    watch = watched(Layer(lambda self, x: x * TRAINER.epoch * GAIN))
    monkeypatch.setattr(Settings, "gain", 2.0), monkeypatch.setitem(globals(), "GAIN", float("1"))
    assert watch.change() is None
    monkeypatch.setattr(TRAINER, "epoch", 2)
    assert "trainer" in watch.change() or "epoch" in watch.change()


SHARED = multiprocessing.RawValue("d", 1.0)
LARGE = list(range(100_000))


@pytest.mark.parametrize(
    ("body", "obstacle"),
    [
        (lambda self, x: x * random.random(), "draws random numbers on the host"),
        (lambda self, x: x * uniform(0, 1), "draws random numbers on the host"),
        (lambda self, x: x * self.generator.random(), "draws random numbers on the host"),
        (lambda self, x: x * time.time(), "it uses time, which cannot be watched"),
        (lambda self, x: x * len(os.environ.get("GAIN", "")), "it uses os, which"),
        (lambda self, x: x * next(self.counter), "it uses self.counter, which"),
        (lambda self, x: x * SHARED.value, "it uses SHARED, which"),
        (lambda self, x: x * LARGE[5], "too large to watch"),
    ],
)
def test_what_cannot_be_watched_is_named(body, obstacle):
    layer = Layer(body)
    layer.counter, layer.generator = count(), np.random.default_rng(0)
    assert obstacle in watched(layer).obstacle


def test_what_the_code_changes_is_seen_and_can_be_put_back():
    def counting(self, x):
        global GAIN
        GAIN += 1
        STATE["schedule"]["calls"] = Layer.calls = 1
        return x * 2

    watch = watched(Layer(counting))
    assert watch.change()
    watch.put_back()
    assert (GAIN, STATE, hasattr(Layer, "calls"), watch.change()) == (1.0, {"schedule": {"gain": 1.0}}, False, None)


def test_a_write_to_a_tensor_outside_the_layers_is_undone_and_named():
    steps = torch.zeros(())
    assert "it writes to steps" in watched(Layer(lambda self, x: x * steps.add_(1))).obstacle
    assert steps == 0


def test_a_watch_that_is_consulted_meanwhile_is_included(monkeypatch):
    swaps = Watch()
    swaps.lookup(Settings, "read")
    with following(Watch()) as watch:
        swaps.change()
    monkeypatch.setattr(Settings, "read", lambda self: 2.0)
    assert watch.change() == "'Settings.read'"
