"""A small YOLO11 wired by `run_layers`, beside the same layers called one by one."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import assert_same, randomise_norms
from yolo11_fast import nn as fused
from yolo11_fast.graph import CapturedStep
from yolo11_fast.guard.compare import error_ratio
from yolo11_fast.ops import dispatch
from yolo11_fast.reference import modules as reference
from yolo11_fast.verify.case import output_gradient
from yolo11_fast.wiring.inbox import inbox_of
from yolo11_fast.wiring.network import run_layers


class Concat(nn.Module):
    def forward(self, parts):
        return torch.cat(parts, 1)


class Network(nn.Module):
    """Layer 1 feeds a convolution and a concatenation. Layer 3 feeds two concatenations, one through an upsampling."""

    def __init__(self, library):
        super().__init__()
        rows = [
            (-1, library.Conv(3, 16, 3, 2)),
            (-1, library.C3k2(16, 32, 2)),
            (-1, library.Conv(32, 32, 3, 2)),
            (-1, library.C3k2(32, 32, 1, True)),
            (-1, nn.Upsample(scale_factor=2)),
            ([-1, 1], Concat()),
            (-1, library.C3k2(64, 32)),
            (-1, library.Conv(32, 16, 3, 2)),
            ([-1, 3], Concat()),
            (-1, library.C3k2(48, 32)),
            ([6, 9], library.Detect(8, (32, 32), (2, 4), reg_max=4)),
        ]
        self.layers, self.is_wired = nn.ModuleList(layer for _, layer in rows), library is fused
        for sources, layer in rows:
            layer.f = sources

    def forward(self, x):
        def logits(head, levels):
            return [level for branch in head.logits(levels)["one2many"] for level in branch]

        if self.is_wired:
            concatenates, doubles = (partial(is_plain, kind) for kind in (Concat, nn.Upsample))
            return run_layers(self.layers, x, concatenates=concatenates, doubles=doubles, call_last=logits)
        results = []
        for layer in self.layers:
            x = x if layer.f == -1 else [results[source] for source in layer.f]
            results.append(x := logits(layer, x) if layer is self.layers[-1] else layer(x))
        return x


def is_plain(kind, layer):
    return type(layer) is kind and not layer._forward_hooks


@pytest.fixture
def networks(device, strict):
    ours, plain = (Network(library).to(device, memory_format=torch.channels_last) for library in (fused, reference))
    ours.load_state_dict(randomise_norms(plain).state_dict())
    return ours, plain, torch.randn(2, 3, 16, 24, device=device)


def step(network, x, autocast=False):
    network.zero_grad()
    with torch.autocast(x.device.type, torch.float16, autocast):
        outputs = network(x)
    torch.autograd.backward(outputs, [output_gradient(output) for output in outputs])
    gradients = [weight.grad.flatten() for weight in network.parameters() if weight.grad is not None]
    return [torch.cat([output.detach().flatten() for output in outputs]), torch.cat(gradients)]


class Operators(TorchDispatchMode):
    """Notes those that compute or copy a map."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if isinstance(result, torch.Tensor) and result.ndim > 3 and len(result) == 2 and not op.is_view:
            self.seen += [] if "empty" in name else [name]
        return result


def test_equals_the_plain_network_with_no_pass_between_layers(networks):
    ours, plain, x = networks
    assert_same(step(ours, x), step(plain, x))
    assert_same(list(ours.buffers()), list(plain.buffers()))
    outputs = ours(x)
    incoming = [output_gradient(output) for output in outputs]
    with Operators() as operators:
        torch.autograd.backward(ours(x), incoming)
    assert set(operators.seen) == {"convolution"}
    assert not any(map(inbox_of, outputs))


def test_in_half_precision_it_is_as_close_to_fp32_as_the_plain_network(networks):
    ours, plain, x = networks
    for got, peer, exact in zip(step(ours, x, True), step(plain, x, True), step(plain, x), strict=True):
        assert error_ratio(got, peer, exact) <= 1


def test_without_gradients(networks):
    ours, plain, x = networks
    with torch.inference_mode():
        assert_same(ours.eval()(x), plain.eval()(x))


@pytest.mark.parametrize(
    "name", ["1", "1.m.0", "1.m.0.cv1.conv", "2", "3", "3.m.0.cv2", "4", "5", "6.cv2", "10.cv2.0.0"]
)
def test_hooks_see_whole_gradients(networks, name):
    def gradients_seen_around(network):
        seen = {}

        def watch(module, inputs, output):
            for key, tensor in (("input", inputs[0]), ("output", output)):
                if isinstance(tensor, torch.Tensor):
                    tensor.register_hook(partial(seen.__setitem__, key))

        network.layers.get_submodule(name).register_forward_hook(watch)
        return step(network, x), dict(sorted(seen.items()))

    ours, plain, x = networks
    assert_same(gradients_seen_around(ours), gradients_seen_around(plain))


def test_a_layer_that_writes_to_its_input_changes_the_concatenation_too(networks):
    ours, plain, x = networks
    for network in (ours, plain):
        network.layers[2].register_forward_pre_hook(lambda module, inputs: inputs[0].mul_(2))
    assert_same(step(ours, x), step(plain, x))


def test_a_backward_pass_that_stops_short_leaves_nothing_for_the_next(networks):
    def twice(network):
        loss = sum(output.square().sum() for output in network(x))
        late = torch.autograd.grad(loss, network.layers[7].conv.weight, retain_graph=True)
        return late, torch.autograd.grad(loss, network.layers[0].conv.weight)

    ours, plain, x = networks
    assert_same(twice(ours), twice(plain))


def test_a_gradient_penalty(networks):
    def penalised(network):
        loss = sum(output.mean() for output in network(x.requires_grad_()))
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return slope, torch.autograd.grad(loss + 100 * slope.norm(), network.layers[0].conv.weight)

    ours, plain, x = networks
    for network in (ours, plain):
        network.layers[3].eval()
    assert_same(penalised(ours), penalised(plain), 1e-3)


def test_frozen_layers_and_parts_of_odd_width(networks):
    ours, plain, x = networks
    ours.layers[9], plain.layers[9] = (library.C3k2(48, 32, 2, e=0.4).to(x.device) for library in (fused, reference))
    ours.layers[9].f = plain.layers[9].f = -1
    ours.load_state_dict(plain.state_dict())
    for network in (ours, plain):
        network.layers[:3].requires_grad_(False).eval()
    assert_same(step(ours, x), step(plain, x))


@pytest.mark.gpu
def test_a_captured_step_on_forked_streams_equals_the_uncaptured_one_and_repeats_bit_for_bit(networks, monkeypatch):
    ours, _, x = networks
    streams, record_event = set(), torch.cuda.Stream.record_event
    monkeypatch.setattr(
        torch.cuda.Stream, "record_event", lambda self, *args: streams.add(self) or record_event(self, *args)
    )
    uncaptured, captured = copy.deepcopy(ours), CapturedStep(ours, ours)
    captured.zero_grad, captured.parameters = ours.zero_grad, ours.parameters
    for _ in range(3):
        x = torch.randn_like(x)
        with dispatch.graphed():
            assert_same(step(captured, x, True), step(uncaptured, x, True), tolerance=1e-3)
    assert_same(step(captured, x, True), step(captured, x, True), tolerance=0)
    assert captured.reason is None
    assert len(streams) >= 3
