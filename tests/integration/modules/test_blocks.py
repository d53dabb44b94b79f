"""Swapped blocks compute what stock computes, and never skip an edit or something attached."""

import copy
import functools
import io
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint
from ultralytics.nn.modules import block, conv
from ultralytics.utils.torch_utils import fuse_conv_and_bn

from tests.support import assert_same, forward_and_backward, kernel_calls, randomise_norms, reasons
from yolo11_fast import accelerate, ops, report, restore
from yolo11_fast.graph import CapturedStep
from yolo11_fast.integration.swap import Swap
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.graph_safety import forbid_host_sync

pytestmark = pytest.mark.both_versions


def narrow_c2psa():
    module = block.C2PSA(16, 16, 0)  # Ultralytics 8.3.0 would give so few channels no head.
    module.m.append(block.PSABlock(8, num_heads=1))
    return module


BLOCKS = {
    "Conv": (lambda: conv.Conv(16, 37, 3), "conv_bn_act"),
    "C3k2": (lambda: block.C3k2(16, 16, 2), "conv_bn_act"),
    "C3k2 of C3k": (lambda: block.C3k2(16, 32, 1, True), "conv_bn_act"),
    "C2f without shortcut": (lambda: block.C2f(16, 16), "conv_bn_act"),
    "SPPF": (lambda: block.SPPF(16, 16), "sppf_pool"),
    "Attention": (lambda: block.Attention(16, 2), "psa_attention"),
    "C2PSA": (narrow_c2psa, "psa_attention"),
}


def pair(build, device):
    stock = randomise_norms(build()).to(device)
    return accelerate(copy.deepcopy(stock)), stock


def image(device, layout=torch.channels_last):
    return torch.randn(2, 16, 5, 6, device=device).contiguous(memory_format=layout)


def assert_agree(ours, stock, device):
    x = image(device)
    assert_same(forward_and_backward(ours, x), forward_and_backward(stock, x))


def fold(module):
    for layer in module.modules():
        if isinstance(layer, conv.Conv):
            layer.conv = fuse_conv_and_bn(layer.conv, layer.bn)
            del layer.bn
            layer.forward = layer.forward_fuse
    return module.eval()


@pytest.mark.parametrize("name", BLOCKS)
def test_block_equals_stock_through_the_kernels(name, device, strict):
    build, op = BLOCKS[name]
    ours, stock = pair(build, device)
    assert_agree(ours, stock, device)
    assert kernel_calls(op)
    assert reasons(ours, "") == {None}


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_structure_equals_stock_in_eval_mode_and_with_frozen_weights(name, layout, device):
    ours, stock = (module.eval().requires_grad_(False) for module in pair(BLOCKS[name][0], device))
    x = image(device, layout)
    with dispatch.twins():
        assert_same(forward_and_backward(ours, x), forward_and_backward(stock, x))
    assert dispatch.calls


RELATIVES = {
    "C3": lambda: block.C3(16, 16),
    "C2": lambda: block.C2(16, 16),
    "RepNCSPELAN4": lambda: block.RepNCSPELAN4(16, 16, 16, 8),
    "ELAN1": lambda: block.ELAN1(16, 16, 16, 8),
    "SPPELAN": lambda: block.SPPELAN(16, 16, 8),
    "ADown": lambda: block.ADown(16, 16),
    "C2fCIB": lambda: block.C2fCIB(16, 16, shortcut=True),
    "PSA": lambda: nn.Sequential(conv.Conv(16, 128), block.PSA(128, 128)),
}
if hasattr(block, "A2C2f"):
    RELATIVES["A2C2f"] = lambda: block.A2C2f(16, 64, area=2)
    RELATIVES["scaled A2C2f"] = lambda: nn.Sequential(conv.Conv(16, 64), block.A2C2f(64, 64, residual=True))


@pytest.mark.parametrize("name", RELATIVES)
def test_blocks_of_other_families_are_swapped_and_equal_stock(name, device):
    ours, stock = pair(RELATIVES[name], device)
    with dispatch.twins():
        assert_agree(ours, stock, device)
    assert isinstance(ours[-1] if isinstance(ours, nn.Sequential) else ours, Swap) and reasons(ours, "") == {None}


@pytest.mark.skipif(not hasattr(block, "AAttn"), reason="this release has no YOLO12")
def test_area_attention_runs_on_the_attention_kernel(device, strict):
    ours, stock = pair(lambda: block.AAttn(16, 1, area=3), device)
    assert_agree(ours, stock, device)
    assert kernel_calls("psa_attention") and reasons(ours, "") == {None}


@pytest.mark.parametrize("build", [BLOCKS["C3k2 of C3k"][0], RELATIVES["ELAN1"], RELATIVES["C3"]])
def test_parts_are_written_where_they_concatenate(build, device, strict):
    ours = accelerate(build().to(device))
    x = image(device)
    ours(x)
    with forbid_host_sync() as trace:
        ours(x)
    # The interpreter copies whole storages, which have one dimension.
    moves = [
        op
        for op, arguments in trace
        if op.overloadpacket.__name__ in ("cat", "add", "copy_") and len(arguments[0][0]) == 4
    ]
    assert trace and not moves


@pytest.mark.parametrize("fold_first", [True, False])
def test_folded_block_runs_kernels_and_restores(fold_first, device, strict):
    stock = randomise_norms(narrow_c2psa()).to(device)
    ours = copy.deepcopy(stock)
    ours = accelerate(fold(ours)) if fold_first else fold(accelerate(ours))
    x = image(device)
    with torch.no_grad():
        assert_same(ours(x), fold(stock)(x))
        assert kernel_calls("psa_attention") and reasons(ours, "") == {None}
        dispatch.calls.clear()
        assert torch.equal(restore(ours)(x), stock(x))
    assert not dispatch.calls


def test_autocast_stays_close_to_stock_and_keeps_its_dtypes(device, strict):
    ours, stock = pair(lambda: nn.Sequential(block.PSABlock(16, num_heads=2), block.C3k2(16, 16)), device)
    x = image(device)
    with torch.autocast(device.type, torch.bfloat16):
        assert ours[0](x).dtype == stock[0](x).dtype
        assert_same(ours(x), stock(x), tolerance=0.05)
    assert reasons(ours, "") == {None}


class PastedSPPF(nn.Module):
    def __init__(self):
        super().__init__()
        self.cv1, self.cv2, self.m = conv.Conv(16, 8), conv.Conv(32, 16), nn.MaxPool2d(5, 1, 2)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        """Any release's code is known under any other release."""
        maps = [self.cv1(image)]
        maps.extend(self.m(maps[-1]) for turn in range(3))
        return self.cv2(torch.cat(maps, 1))


def test_pasted_copy_is_accelerated_and_attributes_that_its_code_ignores_stay_ignored(device, strict):
    ours, stock = pair(PastedSPPF, device)
    assert_agree(ours, stock, device)
    assert kernel_calls("sppf_pool") and reasons(ours, "") == {None}
    ours.add = stock.add = True
    assert_agree(ours, stock, device)


class RewordedAttention(nn.Module):
    """The same arithmetic as stock's, in other words."""

    def __init__(self):
        super().__init__()
        self.num_heads, self.key_dim, self.scale = 2, 4, 0.5
        self.qkv, self.proj = conv.Conv(16, 32, act=False), conv.Conv(16, 16, act=False)
        self.pe = conv.Conv(16, 16, 3, g=16, act=False)

    def weights(self, scores):
        return scores.softmax(-1)

    def forward(self, x):
        queries, keys, values = self.qkv(x).flatten(2).unflatten(1, (2, -1)).split((4, 4, 8), 2)
        weights = self.weights(torch.einsum("bhcq,bhck->bhqk", queries, keys) * self.scale)
        attended = torch.einsum("bhqk,bhck->bhcq", weights, values)
        return self.proj(attended.reshape(x.shape) + self.pe(values.reshape(x.shape)))


@pytest.mark.parametrize("trust", [[], ["attention"]])
def test_reworded_block_is_accelerated_only_if_it_is_vouched_for(trust, device, strict):
    stock = randomise_norms(RewordedAttention()).to(device)
    ours = accelerate(copy.deepcopy(stock), trust=trust)
    assert_agree(ours, stock, device)
    assert bool(kernel_calls("psa_attention")) == bool(trust) and kernel_calls("conv_bn_act")
    assert reasons(ours, "attention") == {None if trust else "RewordedAttention.forward is not known code"}


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        (lambda _, scores: (1.01 * scores).softmax(-1), "output"),
        (lambda _, scores: scores.clamp(max=30).softmax(-1), "output"),
        (lambda _, scores: scores.softmax(-1).detach(), "gradient"),
    ],
)
def test_vouching_does_not_help_a_block_that_differs_on_the_probe(weights, reason):
    module = accelerate(type("Edited", (RewordedAttention,), {"weights": weights})(), trust=["attention"])
    assert not isinstance(module, Swap) and isinstance(module.qkv, Swap)
    assert reason in reasons(module, "attention").pop()


GATE, CALLS = 0.0, []


class Gated(block.Bottleneck):
    def forward(self, x):
        CALLS.append(None)
        return super().forward(x) + GATE * x


class Noisy(nn.Module):
    def forward(self, x):
        return x * random.random()


def c3k2_of(layer):
    module = block.C3k2(16, 16)
    module.m[0] = layer
    return module


def test_a_global_that_is_zero_at_first_takes_effect_and_costs_only_its_block(device, strict, monkeypatch):
    ours, stock = pair(lambda: c3k2_of(Gated(8, 8)), device)
    CALLS.clear()
    for gate in (0.0, 1.0):
        monkeypatch.setitem(globals(), "GATE", gate)
        assert_agree(ours, stock, device)
    assert len(CALLS) == 4  # The check of the block around it has left no trace.
    assert {entry.part for entry in report(ours).entries if entry.reason} == {"norm: Gated"}


def test_a_random_layer_draws_what_it_would_under_stock(device, strict):
    x, outputs = image(device), []
    for module in pair(lambda: c3k2_of(Noisy()), device):
        random.seed(0)
        outputs.append((module(x), torch.tensor(random.random())))
    assert_same(*outputs)
    assert kernel_calls("conv_bn_act")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (block.Attention, "forward"),
        (block.Attention, "__call__"),
        (conv.Conv, "forward"),
        (nn.BatchNorm2d, "forward"),
        (nn.Sequential, "forward"),
        (nn.functional, "silu"),
    ],
)
def test_edit_of_stock_code_is_honoured_before_and_after_accelerate(owner, name, device, strict, monkeypatch):
    early, stock = pair(narrow_c2psa, device)
    assert_agree(early, copy.deepcopy(stock), device)
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: 2 * original(*args, **kwargs)))
    for ours in (early, accelerate(copy.deepcopy(stock))):
        ours.load_state_dict(stock.state_dict()), ours.zero_grad()
        assert_agree(ours, copy.deepcopy(stock), device)
        assert reasons(ours, "") != {None}


@pytest.mark.parametrize("name", BLOCKS)
def test_with_hooks_on_its_layers_autograd_has_the_concatenations_that_pruning_libraries_look_for(name, device, strict):
    def concatenations(node):
        return {*[node][: node.name() == "CatBackward0"]}.union(*(visit(one) for one, _ in node.next_functions if one))

    visit, counts = functools.cache(concatenations), []
    for module in pair(BLOCKS[name][0], device):
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                layer.register_forward_hook(lambda *_: None)
        with dispatch.switched(dispatch.Mode.CHECKING):
            counts.append(len(visit(module(image(device)).grad_fn)))
    assert counts[0] == counts[1] and not kernel_calls("sppf_pool")


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def double_output(name):
    return lambda module: module.get_submodule(name).register_forward_hook(lambda _, __, output: 2 * output)


def double_input_gradient(name):
    return lambda module: module.get_submodule(name).register_full_backward_hook(lambda _, of_x, __: (2 * of_x[0],))


def replace_forward(module):
    inner = module.m[0].attn.proj
    inner.forward = lambda x: 2 * inner.bn(inner.conv(x))


ATTACHMENTS = {
    "hook on pe": (double_output("m.0.attn.pe"), "pe has a hook"),
    "hook on pe.bn": (double_output("m.0.attn.pe.bn"), "pe.bn has a hook"),
    "hook on bn": (double_output("cv1.bn"), "bn has a hook"),
    "hook on a block with a residual": (double_output("m.0.attn"), None),
    "hook on a sequence": (double_output("m.0.ffn"), None),
    "hook on a convolution": (double_output("cv2.conv"), None),
    "backward hook": (double_input_gradient("m.0.ffn.1"), None),
    "pruned stencil": (lambda module: prune.l1_unstructured(module.m[0].attn.pe.conv, "weight", 0.5), "has a hook"),
    "pruned convolution": (lambda module: prune.l1_unstructured(module.cv1.conv, "weight", 0.5), None),
    "parametrised": (lambda module: parametrize.register_parametrization(module.cv1.bn, "weight", Doubled()), "Param"),
    "replaced activation": (lambda module: setattr(module.cv1, "act", nn.Tanh()), None),
    "replaced pe": (lambda module: setattr(module.m[0].attn, "pe", Doubled()), "(m.0.attn): "),
    "dilated pe": (
        lambda module: vars(module.m[0].attn.pe.conv).update(dilation=(2, 2), padding=(2, 2)),
        "keeps the size",
    ),
    "replaced forward": (replace_forward, "forward is replaced"),
}


@pytest.mark.parametrize("name", ATTACHMENTS)
@pytest.mark.parametrize("attach_first", [True, False])
def test_nothing_attached_is_skipped(name, attach_first, device):
    attach, reason = ATTACHMENTS[name]
    stock = randomise_norms(narrow_c2psa()).to(device)
    ours = copy.deepcopy(stock)
    attach(stock)
    for step in (attach, accelerate) if attach_first else (accelerate, attach):
        step(ours)
    with dispatch.twins():
        assert_agree(ours, stock, device)
    assert reason is None or reason in str(report(ours))


def test_global_hook_sees_every_module(device):
    seen = []
    ours, stock = pair(narrow_c2psa, device)
    with (
        nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module.__class__)),
        dispatch.twins(),
    ):
        ours(image(device)), stock(image(device))
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_probe_and_first_call_leave_no_trace(device):
    module, seen = narrow_c2psa().to(device), []
    module.cv1.conv.register_forward_hook(lambda *_: seen.append(True))
    x = image(device)
    state = (torch.get_rng_state(), random.getstate())
    accelerate(module)(x)
    assert torch.equal(torch.get_rng_state(), state[0]) and random.getstate() == state[1]
    assert seen == [True]
    assert all(weight.grad is None for weight in module.parameters())
    assert {count.item() for name, count in module.named_buffers() if "tracked" in name} == {1}


@pytest.mark.parametrize("fault", ["disagreed", "failed"])
def test_faulty_kernel_is_caught_on_the_first_batch(fault, device, strict, monkeypatch, caplog):
    ours, stock = pair(narrow_c2psa, device)
    real = ops.psa_attention

    def faulty(*args, **kwargs):
        if fault == "failed":
            raise RuntimeError("Failed to find C compiler")
        return 1.01 * real(*args, **kwargs) + 0.01 * args[0][:, :8]

    monkeypatch.setattr(ops, "psa_attention", faulty)
    assert_agree(ours, stock, device)
    assert len(caplog.records) == 1 and fault in caplog.text and fault in str(report(ours))


def test_a_check_that_ran_out_of_memory_is_no_pass(device, strict, monkeypatch):
    ours, stock = pair(lambda: block.SPPF(16, 16), device)
    real, errors = ops.sppf_pool, [torch.cuda.OutOfMemoryError("CUDA out of memory")]

    def wrong(*args):
        if errors:
            raise errors.pop()
        return real(*args) + 5.0

    monkeypatch.setattr(ops, "sppf_pool", wrong)
    for cause in ("ran out of memory", "disagreed"):
        assert_agree(ours, stock, device)
        assert cause in reasons(ours, "pool").pop()


@pytest.mark.parametrize("images", [5, 6])
def test_the_kernel_is_checked_at_the_size_of_each_real_batch(images, device, monkeypatch):
    """As when a large batch takes other tiles than two images do."""
    monkeypatch.setattr("yolo11_fast.integration.modules.check.MOST_ELEMENTS", 0)
    ours, stock = pair(lambda: block.Attention(16, 2), device)
    real = ops.psa_attention
    monkeypatch.setattr(ops, "psa_attention", lambda qkv, *args, **kwargs: real(qkv, *args, **kwargs) + (len(qkv) > 9))
    for count in (images, 2 * images):
        x = torch.randn(count, 16, 5, 6, device=device).contiguous(memory_format=torch.channels_last)
        assert_same(forward_and_backward(ours, x), forward_and_backward(stock, x))
        assert (reasons(ours, "attention") == {None}) == (count == images)


def test_only_what_has_run_on_kernels_is_called_accelerated(device, monkeypatch):
    def states():
        return {entry.state for entry in report(ours).entries}

    ours = accelerate(narrow_c2psa().to(device))
    assert states() == {"not yet"}
    with dispatch.twins():
        ours(image(device))
    assert states() == {"not yet"}
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "device_obstacle", lambda _: "Triton is not installed")
        ours(image(device))
        assert report(ours).summary().splitlines() == [
            "yolo11_fast: accelerated: nothing",
            "  not accelerated: attention, norm: Triton is not installed",
        ]
    with dispatch.strict():
        copy.deepcopy(ours)(image(device))
    assert states() == {"accelerated"} and {entry.reason for entry in report(ours).entries} == {None}


@pytest.mark.gpu
def test_small_block_runs_stock_until_it_is_captured_and_is_checked_then(device):
    ours, stock = pair(lambda: block.Bottleneck(16, 16), device)
    step = CapturedStep(ours, ours)
    for index in range(4):
        x = image(device)
        got, expected = step(x), stock(x)
        got.square().sum().backward(), expected.square().sum().backward()
        assert_same([got, ours.cv1.conv.weight.grad], [expected, stock.cv1.conv.weight.grad])
        assert (step.reason is None) == bool(kernel_calls("conv_bn_act")) == (index >= 2)
        assert ({entry.reason for entry in report(ours).entries} == {None}) == (index >= 2)


def test_activation_checkpointing(device):
    ours, stock = pair(lambda: block.C3k2(16, 16), device)
    x = image(device).requires_grad_()
    got, expected = (
        torch.autograd.grad(checkpoint(module, x, use_reentrant=False).square().sum(), x) for module in (ours, stock)
    )
    assert_same(got, expected)


def test_torch_compile_takes_a_swapped_block_whole(device, strict):
    ours, stock = pair(lambda: nn.Sequential(block.C3k2(16, 16), block.SPPF(16, 16), narrow_c2psa()), device)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ours.compile(fullgraph=True, backend=backend)
    assert_agree(ours, stock, device)
    compiled = len(graphs)
    assert_agree(ours, stock, device)
    assert len(graphs) == compiled and {entry.state for entry in report(ours).entries} == {"accelerated"}
    assert all(f"yolo11_fast.{op}" in "".join(graphs) for op in ("batch_norm_act", "sppf_pool", "psa_attention"))


@pytest.mark.filterwarnings("ignore")
def test_tracing_and_export_see_stock_operations(device):
    ours, stock = (module.eval() for module in pair(narrow_c2psa, device))
    x = image(device)
    dispatch.calls.clear()
    scripted = [torch.jit.trace(ours, x, check_trace=False)] if hasattr(torch.jit, "trace") else []  # Gone in 2.16.
    for traced in (*scripted, torch.export.export(ours, (x,)).module()):
        assert_same(traced(x), stock(x))
        assert "yolo11_fast." not in traced.code
    assert not dispatch.calls


def test_copies_stay_accelerated_and_pickles_are_stock(device):
    ours = accelerate(accelerate(fold(narrow_c2psa().to(device))))
    assert reasons(copy.deepcopy(ours), "") == {None}
    torch.save(ours, saved := io.BytesIO())
    assert b"_fast" not in saved.getvalue()
    restore(ours)
    assert not any(isinstance(module, Swap) or "_fast" in str(list(vars(module))) for module in ours.modules())
    assert str(report(ours)).startswith("nothing is accelerated")


def test_an_edit_after_torch_compile_takes_effect(device, strict, monkeypatch):
    ours, stock = pair(lambda: conv.Conv(16, 16), device)
    compiled = torch.compile(ours, backend="eager")
    assert_agree(compiled, stock, device)
    monkeypatch.setattr(conv.Conv, "forward", lambda self, x: self.conv(x))
    x = image(device)
    assert_same(compiled(x), stock(x))


def test_skip_leaves_a_swap_stock(device):
    module = accelerate(narrow_c2psa().to(device), skip=["norm"])
    assert reasons(module, "attention") == {None} and reasons(module, "norm") == {"it is named in `skip`"}
    with pytest.raises(ValueError, match=r"skip: expected names from attention.*got 'batchnorm'"):
        accelerate(module, skip=["batchnorm"])
    with pytest.raises(ValueError, match=r"trust: expected names from attention.*got 'Conv'"):
        accelerate(module, trust="Conv")
    with pytest.raises(TypeError, match=r"model: expected .* got str"):
        accelerate("yolo11n.pt")


def test_empty_batch(device):
    assert accelerate(narrow_c2psa().to(device).eval())(image(device)[:0]).shape == (0, 16, 5, 6)


def test_a_pool_that_a_rounding_tips_on_one_sample_is_no_faulty_kernel(device, strict, monkeypatch):
    ours, stock = pair(lambda: block.SPPF(16, 16), device)
    real, tips = ops.sppf_pool, [5.0]
    monkeypatch.setattr(ops, "sppf_pool", lambda *args: real(*args) + (tips.pop() if tips else 0))
    assert_agree(ours, stock, device)
    assert not tips and reasons(ours, "pool") == {None}
