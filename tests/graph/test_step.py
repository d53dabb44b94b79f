"""`CapturedStep` beside the same function uncaptured, step by step."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from yolo11_fast.graph import CapturedStep
from yolo11_fast.graph.arguments import Call
from yolo11_fast.graph.capture import GraphMemory
from yolo11_fast.graph.check import SCALES, PassCheck
from yolo11_fast.graph.step import LEAST_CAPACITY, MOST_STEPS_AHEAD
from yolo11_fast.graph.weights import Weights
from yolo11_fast.guard import memory
from yolo11_fast.guard.verdict import Kind


class Network(nn.Module):
    def __init__(self, extra=None):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU(0.1))
        self.extra = extra or nn.Identity()
        self.head, self.unused = nn.Conv2d(4, 2, 1), nn.Linear(1, 1)

    def forward(self, images, labels):
        logits = self.head(self.extra(self.stem(images))).float()
        loss = torch.stack((logits.square().mean(), (logits.mean() - labels).square().mul(labels >= 0).sum()))
        return loss, {"first": loss.detach()[0]}


class Pair:
    """One network behind a captured step, and its copy without."""

    def __init__(self, place, extra=None, autocast=None):
        self.place, self.autocast, self.steps = place, autocast, 0
        self.ours = Network(extra).to(place, memory_format=torch.channels_last)
        self.plain = copy.deepcopy(self.ours)
        self.step = CapturedStep(self.ours, self.ours, padded={"labels": -1})

    def both(self, change):
        return [change(network) for network in (self.ours, self.plain)]

    def batch(self, size=8, labels=None):
        rows = self.steps % 5 if labels is None else labels
        return {"images": torch.randn(2, 3, size, size).to(self.place), "labels": torch.rand(rows).to(self.place)}

    def train(self, steps, **shape):
        """Accumulates over two steps. Returns which were replayed."""
        replayed = []
        for _ in range(steps):
            self.steps += 1
            batch, seen = self.batch(**shape), []
            for function, network in ((self.step, self.ours), (self.plain, self.plain)):
                torch.manual_seed(self.steps)
                random.seed(self.steps)
                with torch.autocast(self.place.type, self.autocast, bool(self.autocast)):
                    loss, items = function(**batch)
                (loss @ torch.tensor([self.steps, 0.1], device=self.place)).backward()
                gradients = {
                    name: value.grad.clone() for name, value in network.named_parameters() if value.grad is not None
                }
                if self.steps % 2 == 0:
                    torch.optim.SGD(network.parameters(), lr=0.01).step()
                    network.zero_grad()
                seen.append(
                    (loss, items, gradients, network.state_dict(), torch.rand(1, device=self.place), random.random())
                )
            slack = 2e-2 if self.autocast else 1e-4
            torch.testing.assert_close(*seen, rtol=slack, atol=slack / 10)
            replayed.append(self.step.reason is None)
        return replayed


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_follows_the_uncaptured_run_and_leaves_no_trace(place, autocast):
    pair = Pair(place, nn.Dropout(0.3), autocast)
    assert pair.train(8) == [False] * 2 + [True] * 6
    assert pair.ours.stem[1].num_batches_tracked == 8


@pytest.mark.virtual_gpu
def test_weights_are_cast_together(place):
    from virtual_gpu.launches import logging

    pair, log = Pair(place, autocast=torch.bfloat16), []
    pair.train(3)
    with logging(log):
        pair.train(1)
    replayed = [launch.name for launch, is_replayed in log if is_replayed]
    assert replayed.count("_foreach_copy_") == 3  # Weights; their gradients; BatchNorm's.
    assert replayed.count("copy_") == 3  # The images; the logits, both ways.


def test_results_and_gradients_outlive_the_next_replay(place):
    pair = Pair(place)
    pair.train(4)
    loss, items = pair.step(**pair.batch())
    loss.sum().backward()
    kept = (loss.detach(), items, pair.ours.head.weight.grad)
    expected = copy.deepcopy(kept)
    pair.ours.zero_grad()
    pair.step(**pair.batch())[0].sum().backward()
    torch.testing.assert_close(kept, expected, rtol=0, atol=0)


def test_label_capacity_grows_and_old_rows_are_cleared(place):
    pair = Pair(place)
    assert pair.train(3, labels=LEAST_CAPACITY)[-1]
    assert pair.train(1, labels=0) == [True]
    assert pair.train(3, labels=LEAST_CAPACITY + 1) == [False, True, True]
    assert pair.train(1, labels=2 * LEAST_CAPACITY) == [True]


def test_an_odd_shape_runs_uncaptured_and_recurring_ones_share_their_memory(place):
    pair = Pair(place)
    pair.train(3)
    assert pair.train(1, size=6) + pair.train(1) == [False, True]
    pair.train(4, size=6)
    assert [pair.train(1, size=size) for size in (8, 6, 6, 8)] == [[True]] * 4


def test_twenty_sizes_in_any_order_settle_without_many_wasted_captures(place, counts):
    layer, sizes = nn.Linear(1, 1).to(place), random.Random(0)
    step, replayed = CapturedStep(layer, layer), []
    for _ in range(600):
        step(torch.ones(sizes.randint(10, 30), 1, device=place)).sum().backward()
        replayed.append(step.reason is None)
    assert all(replayed[-100:])
    assert counts["captures"] / 2 < 2 * 21  # A capture of each pass, less than twice for each size.
    assert next(iter(step._graphs.values()))._result[0].shape == (30, 1)


CHANGES = {
    "frozen": lambda network: network.stem.requires_grad_(False),
    "evaluating": lambda network: network.stem[1].eval(),
    "option": lambda network: setattr(network.stem[1], "momentum", 0.5),
    "parameter": lambda network: setattr(network.head, "bias", nn.Parameter(network.head.bias.detach() + 1)),
    "memory": lambda network: setattr(network.head.weight, "data", network.head.weight.data * 2),
    "buffer": lambda network: setattr(network.stem[1], "running_var", network.stem[1].running_var * 2),
    "child": lambda network: setattr(network, "extra", nn.Tanh()),
    "class": lambda network: setattr(network.extra, "__class__", nn.Sigmoid),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_captures_again_after_a_change(place, change):
    pair = Pair(place)
    pair.train(4)
    pair.both(change)
    assert pair.train(1) == [False]
    assert "has changed" in pair.step.reason
    assert pair.train(6)[-1]


class Scheduled(nn.Module):
    gain = 1.0

    def forward(self, x):
        return x * self.gain


def test_a_class_attribute_that_a_layer_reads_is_never_stale(place, monkeypatch):
    pair = Pair(place, Scheduled())
    assert pair.train(4)[-1]
    monkeypatch.setattr(Scheduled, "gain", 2.0)
    assert pair.train(1) == [False] and pair.step.reason == "'Scheduled.gain' has changed"
    assert pair.train(6)[-1]


def test_a_forks_layer_inside_ultralytics_is_watched_like_any_other(place):
    scope = {"__name__": "ultralytics.nn.modules.block", "nn": nn, "GAIN": 1.0}
    exec("class Forked(nn.Module):\n shift = 0\n def forward(self, x): return x * GAIN + Forked.shift", scope)
    pair = Pair(place, scope["Forked"]())
    for edit in (lambda: scope.update(GAIN=2.0), lambda: setattr(scope["Forked"], "shift", 1)):
        assert pair.train(7)[-1]
        edit()
        assert pair.train(1) == [False]


def test_loading_weights_and_setting_equal_values_keep_the_graph(place):
    pair = Pair(place)
    pair.train(4)
    state = Network().state_dict()
    pair.both(lambda network: network.load_state_dict(state))
    pair.both(lambda network: setattr(network.eval().train().stem[1], "momentum", float("0.1")))
    assert pair.train(2) == [True, True]


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward", "global", "wrapper"])
def test_module_hooks_are_never_skipped(place, kind):
    pair, calls = Pair(place), []
    pair.train(4)
    head = pair.ours.head
    if kind == "wrapper":
        head.forward = lambda x: calls.append(head) or nn.Conv2d.forward(head, x)
    else:
        register = getattr(head, f"register_{kind}_hook", nn.modules.module.register_module_forward_hook)
        handle = register(lambda module, *_: calls.append(module))
    try:
        assert not any(pair.train(7))
    finally:
        delattr(head, "forward") if kind == "wrapper" else handle.remove()
    assert calls.count(head) == 7
    assert "hook" in pair.step.reason or "wrapped" in pair.step.reason
    assert pair.train(20)[-1]


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_parameter_hooks_fire_once_a_step_under_the_graph(place, register):
    pair, calls = Pair(place), []
    getattr(pair.ours.head.weight, register)(lambda _: calls.append(None))
    assert pair.train(6)[-1]
    assert len(calls) == 6


def test_autograd_grad_returns_gradients_and_stores_none(place):
    pair = Pair(place)
    pair.train(4)
    batch = pair.batch()
    ours = torch.autograd.grad(pair.step(**batch)[0].sum(), pair.ours.head.weight)
    torch.testing.assert_close(ours, torch.autograd.grad(pair.plain(**batch)[0].sum(), pair.plain.head.weight))
    assert pair.step.reason is None
    assert all(parameter.grad is None for parameter in pair.ours.parameters())


def test_two_forward_passes_before_one_backward(place):
    pair = Pair(place)
    for _ in range(4):
        first, second = pair.batch(), pair.batch()
        for function, network in ((pair.step, pair.ours), (pair.plain, pair.plain)):
            (function(**first)[0].sum() + 2 * function(**second)[0].sum() + network.head.weight.sum()).backward()
        torch.testing.assert_close(*pair.both(lambda network: network.head.weight.grad))
    assert "has not run yet" in pair.step.reason
    pair.step(**first), pair.plain(**first)  # A result that is dropped holds nothing up.
    assert pair.train(1) == [True]


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_second_backward_pass_or_a_gradient_penalty_is_computed_again(place, create_graph):
    pair = Pair(place, nn.Dropout(0.3))
    pair.train(4)
    batch, seen = pair.batch(), []
    for function, network in ((pair.step, pair.ours), (pair.plain, pair.plain)):
        torch.manual_seed(0)
        loss = function(**batch)[0]
        (slope,) = torch.autograd.grad(loss[0], network.head.weight, retain_graph=True, create_graph=create_graph)
        (loss[1] + slope.square().sum()).backward()
        seen.append((slope, network.stem[0].weight.grad, network.state_dict(), torch.rand(1, device=place)))
    torch.testing.assert_close(*seen)
    assert pair.train(1) == [False] and "runs twice" in pair.step.reason


class Pyramid(nn.Module):
    """Returns two features, the second made from the first, and logits that are made from both."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(3))

    def forward(self, images):
        fine = self.layers[0](images).tanh()
        coarse = self.layers[1](fine).tanh()
        return self.layers[2](fine * coarse), coarse, fine


def retained(loss, features):
    for feature in features:
        feature.retain_grad()
    return features


LOOKS = {
    "nothing": lambda loss, features: (),
    "a hook on the first": lambda loss, features: features[1].register_hook(torch.neg) and (),
    "a hook on the second": lambda loss, features: features[0].register_hook(torch.neg) and (),
    "retain_grad": retained,
    "autograd.grad": lambda loss, features: torch.autograd.grad(loss, features, retain_graph=True),
}


@pytest.mark.parametrize("look", LOOKS)
def test_a_result_that_others_are_made_from_gets_its_whole_gradient(place, look):
    ours = Pyramid().to(place)
    plain, step = copy.deepcopy(ours), CapturedStep(ours, ours)
    for index in range(5):
        images, seen = torch.randn(2, 3, 4, 4).to(place), []
        for function, network in ((step, ours), (plain, plain)):
            network.zero_grad()
            logits, *features = function(images)
            assert index != 3 or step.reason is None or function is plain
            loss = logits.square().sum() + features[0].sum()
            found = LOOKS[look](loss, features) if index >= 3 else ()
            loss.backward()
            gradients = [one.grad if one.retains_grad else one for one in found]
            seen.append((gradients, [weight.grad for weight in network.parameters()]))
        torch.testing.assert_close(*seen)
    assert (step.reason is None) == (look == "nothing")


def test_retain_graph_alone_keeps_the_graph_and_without_it_a_second_pass_raises(place):
    pair = Pair(place)
    pair.train(4)
    pair.step(**pair.batch())[0].sum().backward(retain_graph=True)
    (loss := pair.step(**pair.batch())[0].sum()).backward()
    assert pair.step.verdict
    with pytest.raises(RuntimeError, match="needs retain_graph"):
        loss.backward()


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("takes_a_view", [False, True])
def test_channels_last_is_used_inside_the_graph_alone_and_where_the_layers_allow(place, autocast, takes_a_view):
    def flattened(_, x):
        return x.view(len(x), -1).view(x.shape) if takes_a_view else x

    pair = Pair(place, nn.Sequential(Custom(flattened), nn.Conv2d(4, 3, 3), nn.Conv2d(3, 4, 3)), autocast)
    pair.both(lambda network: network.to(memory_format=torch.contiguous_format))
    pair.step = CapturedStep(pair.ours, pair.ours, padded={"labels": -1}, channels_last=True)
    assert pair.train(7)[-2:] == [True, True]
    assert pair.step._weights.changes_format != takes_a_view
    assert all(tensor.is_contiguous() for weight in pair.ours.extra.parameters() for tensor in (weight, weight.grad))


def test_the_host_waits_for_a_step_that_is_several_behind(place, monkeypatch):
    pair, awaited = Pair(place), []
    pair.train(2)
    monkeypatch.setattr(torch.cuda.Event, "query", lambda event: False)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: awaited.append(event))
    pair.train(MOST_STEPS_AHEAD)
    queued = list(pair.step._queued)
    assert not awaited
    pair.train(2)
    assert awaited == queued[:2]


@pytest.mark.parametrize("fault", [1, 3], ids=["right", "wrong"])
def test_where_only_our_side_overflows_a_smaller_scale_decides(place, fault):
    layer = nn.Linear(4, 1, bias=False).to(place)
    weights, call = Weights(layer), Call((torch.full((1, 4), 120.0, device=place),), {}, {})
    with torch.autocast(place.type):
        check = PassCheck(layer, layer, weights, call, draws=False)

        def ours(scale):  # At the first scale the expected gradient is 61,440, and this one infinite.
            outputs, (gradient,) = check.uncaptured(layer, weights)(scale)
            return outputs, [(gradient * (1.1 if scale == SCALES[0] else fault)).half()]

        assert check.usable_scales() == SCALES
        assert check.verdict(ours, "it disagreed").kind is (Kind.AGREES if fault == 1 else Kind.DIFFERS)


def test_parameters_behind_an_unused_output_get_no_gradient(place):
    heads = nn.ModuleList(nn.Linear(2, 2) for _ in range(2)).to(place)
    step = CapturedStep(lambda values: [head(values) for head in heads], heads)
    for used in (0, 1, 0, 1):
        heads.zero_grad()
        step(torch.ones(3, 2, device=place))[used].sum().backward()
        assert (heads[used].bias.grad.tolist(), heads[1 - used].bias.grad) == ([3, 3], None)
    assert step.reason is None


class Custom(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.calls, self.seen = body, 0, []

    def forward(self, x):
        return self.body(self, x)


def count_calls(module, x):
    module.calls += 1
    return x / module.calls


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (count_calls, "'extra' has changed"),
        (lambda module, x: module.seen.append(None) or x / len(module.seen), "'extra.seen' has changed"),
        (lambda module, x: x * (random.random() < 0.5), "random numbers on the host"),
        (lambda module, x: x if x.mean() > 0 else -x, "reads a tensor's value"),
        (lambda module, x: x * torch.tensor([2.0], device=x.device), "from Python values"),
        (lambda module, x: checkpoint(torch.tanh, x, use_reentrant=True), "reentrant checkpointing"),
    ],
)
def test_modules_with_host_side_behaviour_run_uncaptured(place, body, reason):
    pair = Pair(place, Custom(body))
    assert not any(pair.train(10))
    assert reason in pair.step.reason


def test_a_parameter_held_outside_the_module_still_trains(place):
    layer, gain = nn.Linear(2, 1).to(place), torch.ones(1, device=place, requires_grad=True)
    step = CapturedStep(lambda values: (layer(values) + gain).sum(), layer)
    for _ in range(4):
        step(torch.ones(1, 2, device=place)).backward()
    assert gain.grad.item() == 4
    assert "does not take from the module" in step.reason


def test_a_rounding_that_the_function_amplifies_is_no_fault(place):
    layer = nn.Linear(64, 64).to(place)

    def touchy(values, labels):
        hidden = layer(values) + 1e-4 * (len(labels) > 1)  # Only the graph sees padding.
        return hidden + 1e-3 * (1e4 * hidden).sin()

    step = CapturedStep(touchy, layer, padded={"labels": 0})
    for _ in range(3):
        step(torch.randn(8, 64, device=place), labels=torch.ones(1, device=place)).sum().backward()
    assert step.reason is None


def test_a_loss_that_counts_padding_is_caught(place):
    pair = Pair(place)
    pair.step = CapturedStep(pair.ours, pair.ours, padded={"labels": 3})
    assert not any(pair.train(5))
    assert "disagreed with the uncaptured step in its outputs" in pair.step.reason


@pytest.mark.parametrize(
    ("skipped", "part"), [("copy_", "outputs"), ("add_", "statistics"), ("_foreach_copy_", "gradients")]
)
def test_a_faulty_graph_is_caught_before_it_trains(place, monkeypatch, skipped, part):
    capture = GraphMemory.capture

    class Skipping(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.__name__.startswith(skipped):
                return args[0] if op._schema.returns else None
            return op(*args, **(kwargs or {}))

    def capture_with_a_fault(shared, function):
        with Skipping():
            result = capture(shared, function)
        if skipped == "copy_":  # It holds on to the batch that it was captured on.
            monkeypatch.setattr("yolo11_fast.graph.arguments.StaticArguments.load", lambda *_: None)
        return result

    monkeypatch.setattr(GraphMemory, "capture", capture_with_a_fault)
    pair = Pair(place)
    assert not any(pair.train(5))
    assert pair.step.failed
    assert pair.step.reason.endswith(part)


@pytest.mark.parametrize("failing", [0, 1], ids=["forward", "backward"])
@pytest.mark.parametrize("error", [RuntimeError("stream capture invalidated"), torch.OutOfMemoryError("out of memory")])
def test_a_failed_capture_ends_in_correct_uncaptured_steps(place, counts, monkeypatch, failing, error):
    capture = GraphMemory.capture

    def capture_and_fail(shared, function):
        result = capture(shared, function)
        if counts["captures"] == failing + 1:
            raise error
        return result

    monkeypatch.setattr(GraphMemory, "capture", capture_and_fail)
    pair = Pair(place)
    assert not any(pair.train(5))
    assert ("too little memory" if isinstance(error, torch.OutOfMemoryError) else str(error)) in pair.step.reason
    assert pair.train(5)[-1] == isinstance(error, torch.OutOfMemoryError)


def test_a_batch_that_is_not_finite_puts_the_check_off(place):
    pair = Pair(place)
    batch = pair.batch()
    for _ in range(3):
        pair.step(**batch | {"images": batch["images"] * torch.nan})
    assert "not finite" in pair.step.reason
    pair.ours.load_state_dict(pair.plain.state_dict())
    assert pair.train(6)[-1]


def test_no_graph_where_the_optimizer_would_not_fit(place, monkeypatch):
    monkeypatch.setattr(memory, "spare_bytes", lambda _: 100)
    pair = Pair(place)
    assert not any(pair.train(4))
    assert "too little memory" in pair.step.reason


def test_release_frees_the_graphs_at_once_though_a_loss_is_kept(place):
    pair = Pair(place)
    pair.train(3)
    loss = pair.step(**pair.batch())[0].sum()
    loss.backward()
    graph = weakref.ref(*pair.step._graphs.values())
    gc.disable()
    try:
        pair.step.release()
        assert graph() is None
    finally:
        gc.enable()


def test_without_gradients_it_only_calls(place):
    pair = Pair(place)
    pair.train(4)
    batch = pair.batch()
    with torch.no_grad():
        torch.testing.assert_close(pair.step(**batch), pair.plain(**batch))
    assert pair.step.reason == "gradients are off"
    assert pair.train(1) == [True]
