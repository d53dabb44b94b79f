"""The fused SGD and MuSGD beside stock's, under a real GradScaler."""

import copy
import pickle

import pytest
import torch
from torch import nn
from ultralytics.optim import MuSGD
from ultralytics.optim.muon import muon_update

from yolo11_fast.integration.training import muon
from yolo11_fast.integration.training.check import fuse_optimizer
from yolo11_fast.integration.training.optimizer import FusedStepping
from yolo11_fast.verify.graph_safety import forbid_host_sync

SHAPES = [(16, 3, 3, 3), (24, 16, 1, 1), (12, 1, 3, 3), (1, 16, 1, 1), (20, 6), (8, 8, 3, 1), (24, 16, 1, 1)]
KINDS = pytest.mark.parametrize("kind", [torch.optim.SGD, MuSGD])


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
    return kind(groups, lr=0.01, momentum=0.9, nesterov=nesterov)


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
    torch.testing.assert_close(saved["state"], expected["state"], rtol=1e-2, atol=1e-3)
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
    assert b"yolo11_fast" not in pickle.dumps(ours)


@KINDS
def test_hooks_and_unusual_options_get_the_stock_step(place, kind):
    ours, stock, calls = build(kind, place), build(kind, place), []
    fuse_optimizer(ours)
    torch.optim.lr_scheduler.LambdaLR(ours, lambda _: 1)
    handle = ours.register_step_post_hook(lambda *_: calls.append(None))
    torch.testing.assert_close(train(ours, [1, 2, 3], {2}), train(stock, [1, 2, 3], {2}))
    assert (len(calls), ours.obstacle()) == (2, "the optimizer has a hook")
    handle.remove()
    assert ours.obstacle() is None
    ours.param_groups[0]["momentum"] = 0
    assert "no momentum" in ours.obstacle()


def test_other_and_edited_optimizers_are_left_alone(place, monkeypatch):
    weight = nn.Parameter(torch.ones(1, device=place))
    assert "already" in fuse_optimizer(torch.optim.AdamW([weight], fused=True)).cause
    assert "this is RMSprop" in fuse_optimizer(torch.optim.RMSprop([weight])).cause
    assert "this is Mine" in fuse_optimizer(type("Mine", (torch.optim.SGD,), {})([weight], momentum=0.9)).cause
    monkeypatch.setattr(
        "ultralytics.optim.muon.muon_update",
        lambda *args, **kwargs: [1.5 * update for update in muon_update(*args, **kwargs)],
    )
    edited = build(MuSGD, place)
    assert "disagreed with MuSGD in its updated weights" in fuse_optimizer(edited).cause
    assert not isinstance(edited, FusedStepping)


def test_a_stale_muon_graph_is_caught(place, counts, monkeypatch):
    from yolo11_fast.graph.arguments import StaticArguments

    load = StaticArguments.load
    monkeypatch.setattr(StaticArguments, "load", lambda *args: counts["captures"] or load(*args))
    assert "disagreed" in fuse_optimizer(build(MuSGD, place)).cause


@pytest.mark.parametrize("most_padding", [0, 500, muon.MOST_PADDING])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_batched_orthogonalisation_matches_one_matrix_at_a_time(monkeypatch, most_padding, memory_format):
    monkeypatch.setattr(muon, "MOST_PADDING", most_padding)
    updates = matrices("cpu", memory_format)
    expected = [muon_update(update, update.clone(), beta=1.0, nesterov=False) for update in updates]
    assert_near(muon.orthogonalise(updates), expected, MuSGD)
