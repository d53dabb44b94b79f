"""The fused SGD and MuSGD beside stock's, under a real GradScaler."""

import copy
import pickle
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from ultralytics.utils.torch_utils import ModelEMA

from tests.support import causes_of
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.training import check, muon
from yolo11_fast.integration.training.average import fuse_average
from yolo11_fast.integration.training.optimizer import FusedOptimizer
from yolo11_fast.verify.graph_safety import forbid_host_sync

SHAPES = [(16, 3, 3, 3), (24, 16, 1, 1), (12, 1, 3, 3), (1, 16, 1, 1), (20, 6), (8, 8, 3, 1), (24, 16, 1, 1)]
MuSGD = getattr(find_spec("ultralytics.optim") and import_module("ultralytics.optim"), "MuSGD", None)
KINDS = pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, *filter(None, [MuSGD])])
needs_muon = pytest.mark.skipif(MuSGD is None, reason="this release has no MuSGD")


def fuse_optimizer(optimizer):
    return check.fuse_optimizer(optimizer, Plan())


def matrices(device, memory_format=torch.channels_last):
    values = [torch.randn(shape) / 8 for shape in SHAPES]
    return [value.to(device, memory_format=memory_format if value.ndim == 4 else None) for value in values]


def build(kind, device, nesterov=True, **layout):
    torch.manual_seed(0)
    weights = [nn.Parameter(value) for value in matrices(device, **layout)]
    use_muon = {"use_muon": True} if kind is MuSGD else {}
    groups = [
        {"params": weights[:2], "weight_decay": 0.1, **use_muon},
        {"params": weights[2:], "weight_decay": 0.1, "lr": 0.03, **use_muon},
        {"params": [nn.Parameter(torch.ones(5, device=device)), nn.Parameter(torch.ones(2, device=device), False)]},
        {"params": []},
    ]
    return kind(groups, lr=0.01, **{} if kind is torch.optim.AdamW else {"momentum": 0.9, "nesterov": nesterov})


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def train(optimizer, steps, overflows=(), unscale=True):
    """Returns how far each weight has moved. Rates and momenta change at every step, as in warm-up."""
    starts = [weight.detach().clone() for weight in weights_of(optimizer)]
    scaler = torch.amp.GradScaler(starts[0].device.type, init_scale=8.0)
    for step in steps:
        torch.manual_seed(step)
        for index, group in enumerate(optimizer.param_groups):
            group.update(lr=0.01 * step * (index + 1), momentum=0.5 + 0.05 * step)
        loss = sum((weight * torch.randn(weight.shape).to(weight.device)).sum() for weight in weights_of(optimizer))
        scaler.scale(loss * (torch.inf if step in overflows else 0.01)).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return [weight.detach() - start for weight, start in zip(weights_of(optimizer), starts, strict=True)]


def assert_near(got, expected, kind):
    for ours, stock in zip(got, expected, strict=True):
        assert (ours - stock).norm() <= (5e-2 if kind is MuSGD and ours.ndim > 1 else 1e-4) * stock.norm()


@KINDS
@pytest.mark.parametrize(("nesterov", "unscale"), [(True, True), (False, False)])
def test_follows_stock_through_warm_up_and_skipped_steps(place, kind, nesterov, unscale):
    ours, stock = build(kind, place, nesterov), build(kind, place, nesterov)
    assert fuse_optimizer(ours)
    assert not ours.state
    torch.testing.assert_close(weights_of(ours), weights_of(stock), rtol=0, atol=0)
    for steps in ([0, 1], [2], [3], [4, 5]):
        assert_near(train(ours, steps, {0, 3}, unscale), train(stock, steps, {0, 3}, unscale), kind)
    saved, expected = ours.state_dict(), stock.state_dict()
    assert saved["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(saved["state"], expected["state"], rtol=1e-2, atol=1e-3, check_device=False)
    assert kind is not MuSGD or ours.orthogonalise.reason is None


@KINDS
def test_a_step_reads_no_value(place, kind):
    ours, stock = build(kind, place), build(kind, place)
    fuse_optimizer(ours)
    with forbid_host_sync():
        train(ours, [1])
        with pytest.raises(RuntimeError, match="graph-safe"):
            train(stock, [1])


@KINDS
@pytest.mark.parametrize("saver_is_ours", [False, True])
def test_state_passes_to_and_from_stock_in_another_memory_format(place, kind, saver_is_ours):
    saver = build(kind, place, memory_format=torch.contiguous_format)
    ours, stock = build(kind, place), build(kind, place)
    for optimizer in (ours, saver) if saver_is_ours else (ours,):
        assert fuse_optimizer(optimizer)
    train(saver, [1, 2])
    for optimizer in (ours, stock):
        train(optimizer, [0])
        optimizer.load_state_dict(copy.deepcopy(saver.state_dict()))
    assert_near(train(ours, [3, 4]), train(stock, [3, 4]), kind)
    assert b"yolo11_fast" not in pickle.dumps(copy.deepcopy(ours))


@KINDS
def test_hooks_and_unusual_options_get_the_stock_step(place, kind):
    ours, stock, calls = build(kind, place), build(kind, place), []
    fuse_optimizer(ours)
    torch.optim.lr_scheduler.LambdaLR(ours, lambda _: 1)
    handle = ours.register_step_post_hook(lambda *_: calls.append(None))
    torch.testing.assert_close(train(ours, [1, 2, 3], {2}), train(stock, [1, 2, 3], {2}))
    assert (len(calls), ours._decide().cause) == (2, "the optimizer has a hook")
    handle.remove()
    assert ours._decide()
    ours.param_groups[0]["momentum"] = 0
    assert "no momentum" in ours._decide().cause


def test_other_optimizers_are_left_alone(place):
    weight = nn.Parameter(torch.ones(1, device=place))
    assert "this is RMSprop" in fuse_optimizer(torch.optim.RMSprop([weight])).cause
    assert "this is Mine" in fuse_optimizer(type("Mine", (torch.optim.SGD,), {})([weight], momentum=0.9)).cause


@KINDS
@pytest.mark.parametrize("where", ["helper", "instance"])
def test_an_edit_that_starts_later_takes_effect(place, kind, where, monkeypatch):
    ours, stock = build(kind, place), build(kind, place)
    assert fuse_optimizer(ours)
    assert_near(train(ours, [1]), train(stock, [1]), kind)
    if where == "instance":
        for optimizer in (ours, stock):
            optimizer.step = lambda own=optimizer: weights_of(own)[0].data.add_(1)
    elif kind is MuSGD:
        monkeypatch.setattr("ultralytics.optim.muon.muon_update", lambda gradients, *_, **__: gradients)
    else:
        name = "sgd" if kind is torch.optim.SGD else "adam"
        monkeypatch.setattr(import_module(f"torch.optim.{name}"), f"_multi_tensor_{name}", lambda *_, **__: None)
    assert_near(train(ours, [2, 3], {2}), train(stock, [2, 3], {2}), kind)
    assert not ours.verdicts("step")["step"]


@needs_muon
def test_a_musgd_whose_edit_no_sample_shows_is_left_alone(place):
    class Late(MuSGD):
        def step(self, closure=None):
            self.steps = getattr(self, "steps", 0) + 1
            return super().step(closure) if self.steps < 100 else None

    edited = build(MuSGD, place)
    edited.__class__ = Late
    assert "Late.step is not known code" in fuse_optimizer(edited).cause
    assert not isinstance(edited, FusedOptimizer)


@pytest.mark.both_versions
def test_the_moving_average_is_stocks_in_a_few_operators(place):
    network = nn.Sequential(*(nn.BatchNorm2d(3) for _ in range(8))).to(place)
    ours, stock = ModelEMA(network, tau=2), ModelEMA(network, tau=2)
    fuse_average(ours, Plan(), owner=network)
    for _ in range(3):
        network(torch.randn(2, 3, 4, 4, device=place))
        stock.update(network)
        with forbid_host_sync() as trace:
            ours.update(network)
    torch.testing.assert_close(ours.ema.state_dict(), stock.ema.state_dict())
    assert ours.updates == 3 and sum(not op.is_view for op, _ in trace) <= 2 and not any(causes_of(network).values())


@needs_muon
def test_a_stale_muon_graph_is_caught(place, counts, monkeypatch):
    from yolo11_fast.graph.arguments import StaticArguments

    load = StaticArguments.load
    monkeypatch.setattr(StaticArguments, "load", lambda *args: counts["captures"] or load(*args))
    assert "disagreed" in fuse_optimizer(build(MuSGD, place)).cause


@needs_muon
@pytest.mark.parametrize("most_padding", [0, 500, muon.MOST_PADDING])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_batched_orthogonalisation_matches_one_matrix_at_a_time(monkeypatch, most_padding, memory_format):
    monkeypatch.setattr(muon, "MOST_PADDING", most_padding)
    updates = matrices("cpu", memory_format)
    muon_update = import_module("ultralytics.optim.muon").muon_update
    expected = [muon_update(update, update.clone(), beta=1.0, nesterov=False) for update in updates]
    assert_near(muon.orthogonalise(updates), expected, MuSGD)
