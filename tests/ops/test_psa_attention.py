"""What the table of cases does not cover for `psa_attention`."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from ultralytics.nn.modules import block as blocks

from tests.launches import watch
from tests.ops.images import GRADIENT_LAYOUTS, LAYOUTS, far_apart
from yolo11_fast.ops import BatchNormState, dispatch, psa_attention
from yolo11_fast.reference import psa_attention as reference
from yolo11_fast.verify.case import Case, differentiable, observe, output_gradient, widened
from yolo11_fast.verify.cases.batch_norm_act import channel_slice, channels_last, nchw
from yolo11_fast.verify.cases.psa_attention import PEERS, AreaBlock, Block
from yolo11_fast.verify.compare import check_case
from yolo11_kernels import choices, launch
from yolo11_kernels.psa_attention import config
from yolo11_kernels.psa_attention.config import MERGE, Plan, Strips, Tiling

SMALL = Block(2, 2, (3, 4), key_dim=4, head_dim=8)
USUAL, AREAS = Block(1, 2, (7, 10)), AreaBlock(2, 2, (12, 14), areas=2)  # As in the table of cases.
BOTH = pytest.mark.parametrize("op", [psa_attention, reference.psa_attention], ids=["kernel", "twin"])


def case_of(make):
    return Case("psa_attention", "", "edge", make, psa_attention, reference.psa_attention)


def inputs_of(block, device, dtype=torch.float32):
    return case_of(block).inputs(dtype, device)


def check(make, device, dtype=torch.float32):
    with watch():
        check_case(case_of(make), dtype, device)


def through_op(op, block, x):
    """Ultralytics' `Attention` or `AAttn`, with `op` between its two 1×1 convolutions."""
    conv, norm = block.pe.conv, getattr(block.pe, "bn", None)
    branch = {"stencil_bias": conv.bias, "norm": norm and BatchNormState.of(norm)}
    sizes = {"key_dim": getattr(block, "key_dim", block.head_dim), "areas": getattr(block, "area", 1)}
    return block.proj(op(block.qkv(x), conv.weight, num_heads=block.num_heads, **sizes, **branch))


def assert_follows(op, stock, shape, device):
    for parameter in stock.pe.bn.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    ours = copy.deepcopy(stock.to(device))
    for training in (True, False, True):
        x, gradient = torch.randn(shape, device=device, requires_grad=True), torch.randn(shape).to(device)
        seen = []
        for block, output in ((ours, through_op(op, ours.train(training), x)), (stock, stock.train(training)(x))):
            seen.append((output, torch.autograd.grad(output, (x, *block.parameters()), gradient), block.state_dict()))
        torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)


@pytest.mark.both_versions
@BOTH
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}, {"affine": False}])
def test_follows_ultralytics_through_training_and_eval(device, strict, op, options):
    stock = blocks.Attention(24, num_heads=2)
    stock.pe.bn = nn.BatchNorm2d(24, eps=1e-3, **options)
    assert_follows(op, stock, (1, 24, 4, 5), device)


@BOTH
@pytest.mark.parametrize("bias", [False, True])
def test_follows_area_attention_through_training_and_eval(device, strict, op, bias):
    """These areas end in the middle of rows."""
    stock = blocks.AAttn(16, num_heads=2, area=4)
    stock.pe.conv.bias = nn.Parameter(torch.randn(16)) if bias else None
    assert_follows(op, stock, (2, 16, 6, 10), device)


@pytest.mark.both_versions
@BOTH
def test_matches_ultralytics_with_batch_norm_folded(device, strict, op):
    stock, x = blocks.Attention(24, num_heads=2).to(device), torch.randn(2, 24, 4, 5, device=device)
    stock(x)
    folded = copy.deepcopy(stock.eval())
    folded.pe.conv = nn.utils.fuse_conv_bn_eval(folded.pe.conv, folded.pe.bn)
    del folded.pe.bn
    with torch.no_grad():
        torch.testing.assert_close(through_op(op, folded, x), stock(x))


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("layout", [channels_last, nchw])
@pytest.mark.parametrize(("areas", "stencil_size"), [(1, 3), (4, 7)])
def test_every_peer_computes_the_same(peer, layout, areas, stencil_size):
    block = Block(2, 2, (3, 4), key_dim=3, head_dim=7, layout=layout, areas=areas, stencil_size=stencil_size)
    seen = [observe(op, inputs_of(block, "cpu", torch.float32)) for op in (PEERS[peer], reference.psa_attention)]
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)


@settings(max_examples=4)  # Each example compiles every kernel anew.
@given(
    block=st.builds(
        Block,
        batch=st.integers(1, 2),
        heads=st.integers(1, 3),
        size=st.tuples(st.integers(1, 6), st.integers(3, 9)),
        key_dim=st.sampled_from([3, 8, 25, 32, 40]),
        head_dim=st.sampled_from([5, 16, 50, 64, 96]),
        layout=st.sampled_from(LAYOUTS),
        mode=st.sampled_from(["training", "eval", "frozen", "folded", "inference"]),
        stencil_size=st.sampled_from([3, 7, 5, 1]),
    ),
    areas=st.sampled_from([1, 12]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_any_shape_strides_and_mode(device, block, areas, dtype):
    check(replace(block, areas=math.gcd(areas, math.prod(block.size))), device, dtype)


def test_the_tilings_of_a_large_batch(device):
    """Each of two areas is a whole tile of 128 and a tail of 16."""
    large = {"forward": Tiling(128, 64, 8), "query_gradient": Tiling(128, 64, 8)}
    large |= {"stencil": Strips(10, 16, 32), "stencil_gradient": Strips(5, 16, 32)}

    def answer(question, candidates):
        return candidates[candidates.index(large.get(question.name.removeprefix("psa_attention."), candidates[0]))]

    with choices.answered_by(answer):
        check(AreaBlock(1, 1, (12, 24), areas=2), device, torch.float16)


def test_inference_may_convolve_in_a_launch_of_its_own(device):
    with choices.answered_by(lambda question, candidates: False if False in candidates else candidates[0]):
        check(replace(USUAL, mode="inference"), device, torch.float16)


def test_two_images_can_take_the_tilings_of_their_batch():
    def configs(batch):
        plan = Plan(torch.empty(batch, 768, 40, 40, device="meta").half().to(memory_format=torch.channels_last), *sizes)
        launches = [plan.attention(kernel) for kernel in ("forward", "query_gradient", "key_value_gradient")]
        return [each.config for each in (*launches, plan.stencil("stencil"), plan.stencil("stencil_gradient"))]

    sizes, answers = (6, 32, 1, 3), {}
    with choices.answered_by(lambda question, candidates: answers.setdefault(question.name, candidates[0])):
        of_batch = configs(64)
    assert configs(2) != of_batch
    with choices.answered_by(lambda question, candidates: candidates[candidates.index(answers[question.name])]):
        assert configs(2) == of_batch


def test_more_tiles_than_one_step_merges(device, monkeypatch):
    monkeypatch.setitem(MERGE, "LANES", 2)
    check(replace(SMALL, batch=20), device)


@pytest.mark.parametrize("mode", ["training", "eval", "folded"])
def test_gradients_match_finite_differences(device, strict, mode):
    """The kernel's own forward pass is the oracle, along one random direction for each input."""
    inputs = inputs_of(Block(1, 1, (3, 4), key_dim=4, head_dim=8, mode=mode), device) | {"scale": 0.7}
    leaves, step = differentiable(inputs), 2e-3
    output = psa_attention(**inputs)
    weights = output_gradient(output)
    for leaf, gradient in zip(leaves, torch.autograd.grad(output, leaves, weights), strict=True):
        direction, centre, sides = torch.randn_like(leaf), leaf.detach().clone(), []
        with torch.no_grad():
            for sign in (1, -1):
                leaf.copy_(centre + sign * step * direction)
                sides.append((psa_attention(**inputs).double() * weights).sum())
            leaf.copy_(centre)
        slope = (sides[0] - sides[1]) / (2 * step)
        torch.testing.assert_close((gradient * direction).sum().double(), slope, rtol=5e-3, atol=5e-3)


def test_twin_passes_gradcheck():
    inputs = widened(inputs_of(Block(1, 2, (2, 2), key_dim=1, head_dim=2), "cpu"))
    assert torch.autograd.gradcheck(lambda *_: reference.psa_attention(**inputs), differentiable(inputs))


@pytest.mark.parametrize("arrange", GRADIENT_LAYOUTS)
def test_gradients_may_have_any_strides(device, strict, arrange):
    inputs = inputs_of(Block(1, 2, (3, 4), key_dim=4, head_dim=8), device)
    outputs = [op(**inputs) for op in (psa_attention, reference.psa_attention)]
    gradient = arrange(torch.randn_like(outputs[0]))
    seen = [torch.autograd.grad(output, differentiable(inputs), gradient) for output in outputs]
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)


def test_stencil_may_have_any_strides_and_a_bias_under_batch_norm(device):
    def make(dtype, device):
        inputs = Block(1, 2, (3, 4), key_dim=4, head_dim=8, mode="eval")(dtype, device)
        stencil = inputs["stencil"].detach().permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0).requires_grad_()
        return inputs | {"stencil": stencil, "stencil_bias": torch.randn(16, device=device, requires_grad=True)}

    check(make, device)


def test_statistics_stay_accurate_under_a_large_mean(device, strict):
    inputs = inputs_of(Block(3, 1, (9, 9), key_dim=4, head_dim=8, momentum=1.0), device)
    inputs["stencil_bias"] = torch.full((8,), 1000.0, device=device, requires_grad=True)
    exact = widened(inputs)
    output = psa_attention(**inputs)
    torch.testing.assert_close(output, reference.psa_attention(**exact).float(), rtol=0, atol=2e-3)
    torch.testing.assert_close(inputs["norm"].running_var, exact["norm"].running_var.float(), rtol=1e-4, atol=0)
    assert not torch.autograd.grad(output, inputs["stencil_bias"], output_gradient(output))[0].any()


@BOTH
@pytest.mark.parametrize(("entry", "sign"), [(50, 1), (120, 1), (120, -1), (60000, 1), (60000, -1)])
def test_scores_past_the_range_of_fp16_give_uniform_weights(device, strict, op, entry, sign):
    qkv = torch.randn(1, 128, 3, 4, device=device).half()
    qkv[:, :32], qkv[:, 32:64] = entry, sign * entry
    output = op(channels_last(qkv).requires_grad_(), torch.zeros(64, 1, 3, 3, device=device), num_heads=1, key_dim=32)
    torch.testing.assert_close(output, qkv[:, 64:].mean((2, 3), keepdim=True).expand_as(output), rtol=0, atol=2e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("entry", [120, 60000])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_past_the_range_of_fp16_give_finite_gradients(device, strict, entry, sign):
    qkv = channels_last(torch.randn(1, 128, 3, 4, device=device).half())
    qkv[:, :32], qkv[:, 32:64] = entry, sign * entry
    output = psa_attention(qkv.requires_grad_(), torch.zeros(64, 1, 3, 3, device=device), num_heads=1, key_dim=32)
    output.sum().backward()
    assert qkv.grad.isfinite().all()
    if entry == 120:  # Beyond, fp32 cannot tell the scores apart.
        torch.testing.assert_close(qkv.grad[:, 64:], torch.ones_like(output), rtol=0, atol=1e-2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poisoned", ["query", "key", "value", "gradient"])
def test_a_nan_reaches_the_gradients_of_its_own_image(device, strict, poisoned):
    inputs = inputs_of(Block(2, 1, (2, 3), key_dim=4, head_dim=8, mode="eval"), device)
    gradient = torch.ones(2, 8, 2, 3, device=device)
    if poisoned == "gradient":
        gradient[0, 0, 1, 1] = torch.nan
    else:
        inputs["qkv"].detach()[0, {"query": 0, "key": 4, "value": 8}[poisoned], 1, 1] = torch.nan
    psa_attention(**inputs).backward(gradient)
    assert inputs["qkv"].grad[0].isnan().any()
    assert inputs["qkv"].grad[1].isfinite().all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("runs", ["kernel", "twin", pytest.param("twin on the GPU", marks=pytest.mark.real_gpu)])
@pytest.mark.parametrize("poisoned", [(0, 0, 1, 1), (0, 4, 1, 1), (0, 4)], ids=["query", "key", "all keys"])
def test_a_nan_reaches_the_outputs_that_it_does_in_stock(device, strict, runs, poisoned):
    inputs = inputs_of(Block(2, 1, (2, 3), key_dim=4, head_dim=8, mode="eval"), "cpu" if runs == "twin" else device)
    inputs["qkv"].detach()[poisoned] = torch.nan
    output = (psa_attention if runs == "kernel" else reference.psa_attention)(**inputs)
    assert output.isnan().any() and torch.equal(output.isnan(), PEERS["stock"](**inputs).isnan())


@BOTH
@pytest.mark.parametrize(
    ("layout", "memory_format"),
    [(channels_last, torch.channels_last), (channel_slice, torch.channels_last), (nchw, torch.contiguous_format)],
)
def test_result_has_the_dtype_and_format_of_qkv_under_autocast(device, strict, op, layout, memory_format):
    inputs = inputs_of(Block(1, 2, (3, 4), key_dim=4, head_dim=8, layout=layout), device, torch.float16)
    with torch.autocast(device.type, torch.float16):
        output = op(**inputs)
    assert output.dtype == torch.float16
    assert output.is_contiguous(memory_format=memory_format)


def test_backward_can_repeat_after_the_output_is_overwritten(device, strict):
    inputs = inputs_of(Block(1, 1, (3, 4), key_dim=4, head_dim=8), device)
    output = psa_attention(**inputs)
    gradient = output_gradient(output)
    first = torch.autograd.grad(output, differentiable(inputs), gradient, retain_graph=True)
    second = torch.autograd.grad(output.add_(1), differentiable(inputs), gradient)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_images_more_than_two_billion_elements_apart(device, strict):
    inputs = inputs_of(Block(3, 1, (2, 3), key_dim=4, head_dim=8), device, torch.float16)
    distant = inputs | {"qkv": far_apart(inputs["qkv"]).requires_grad_()}
    outputs = [psa_attention(**arguments) for arguments in (inputs, distant)]
    gradient = output_gradient(outputs[0])
    torch.autograd.backward(outputs, [gradient, far_apart(gradient)])
    torch.testing.assert_close((outputs[1], distant["qkv"].grad), (outputs[0], inputs["qkv"].grad))


class Operators(TorchDispatchMode):
    """The names of the operators that ran, and the elements of the largest floating-point result."""

    names, elements = frozenset(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.names |= {str(op)}
        sizes = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.is_floating_point()]
        self.elements = max([self.elements, *sizes])
        return result


@BOTH
def test_no_tensor_is_larger_than_qkv(device, strict, op):
    inputs = inputs_of(Block(1, 1, (8, 12), key_dim=5, head_dim=10), device)
    with Operators() as largest:
        observe(op, inputs)
    assert 0 < largest.elements <= inputs["qkv"].numel()


@pytest.mark.gpu
@pytest.mark.parametrize("block", [USUAL, AREAS], ids=["psa", "areas"])
def test_channel_slices_and_their_gradients_are_never_copied(device, strict, block):
    def sliced(image):
        """Sixteen more channels on each side keep the alignment, and with it the kernels, of a dense tensor."""
        return channels_last(nn.functional.pad(image.detach(), (0, 0, 0, 0, 16, 16)))[:, 16:-16]

    inputs = inputs_of(block, device, torch.float16)
    expected = observe(psa_attention, inputs_of(block, device, torch.float16))
    inputs["qkv"], gradient = sliced(inputs["qkv"]).requires_grad_(), sliced(output_gradient(expected["output"]))
    with Operators() as operators:
        output = psa_attention(**inputs)
        grad_qkv, *_ = torch.autograd.grad(output, differentiable(inputs), gradient)
    assert all("empty" in name or "detach" in name for name in operators.names), operators.names
    assert torch.equal(output, expected["output"]) and torch.equal(grad_qkv, expected["gradient of input['qkv']"])


@pytest.mark.real_gpu
def test_188_by_188_positions_take_linear_memory(device, strict):
    inputs = inputs_of(Block(1, 4, (188, 188)), device, torch.float16)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    ours = observe(psa_attention, inputs)
    assert torch.cuda.max_memory_allocated(device) - before < 8 * inputs["qkv"].nbytes
    expected = reference.psa_attention(**inputs_of(Block(1, 4, (188, 188)), device, torch.float16))
    torch.testing.assert_close(ours["output"], expected, rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
def test_runs_on_the_device_of_its_tensors():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    check(SMALL, torch.device("cuda:1"))


@pytest.mark.parametrize(
    ("block", "capability", "reason"),
    [
        (Block(1, 1, (3, 4), head_dim=136), 90, "heads are wider than 128 channels"),
        (Block(1, 1, (3, 4), stencil_size=9), 90, "the stencil is larger than 7×7"),
        (SMALL, 75, "Triton uses no tensor cores below sm_80"),
    ],
)
def test_declines_with_a_reason_and_stays_right(device, monkeypatch, block, capability, reason):
    monkeypatch.setattr(config, "gpu_of", lambda tensor: launch.Gpu(capability, multiprocessors=40))
    seen = [observe(op, inputs_of(block, device)) for op in (psa_attention, PEERS["stock"])]
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    assert dispatch.calls == {("psa_attention", reason): 1}


def test_twin_insists_on_determinism_only_inside_attention(device, monkeypatch):
    modes, attention = [], nn.functional.scaled_dot_product_attention

    def watched(*args, **options):
        modes.append(torch.get_deterministic_debug_mode())
        attended = attention(*args, **options)
        attended.register_hook(lambda _: modes.append(torch.get_deterministic_debug_mode()))
        return attended

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", watched)
    observe(reference.psa_attention, inputs_of(SMALL, device))
    assert modes == [2, 2]
    assert torch.is_deterministic_algorithms_warn_only_enabled()


@pytest.mark.parametrize("mode", ["training", "eval", "folded"])
def test_an_empty_batch_moves_no_statistics(device, strict, mode):
    block = Block(0, 2, (3, 4), key_dim=4, head_dim=8, mode=mode)
    seen, before = observe(psa_attention, inputs_of(block, device)), inputs_of(block, device)
    assert seen["output"].shape == (0, 16, 3, 4)
    assert not any(tensor.any() for name, tensor in seen.items() if name.startswith("gradient"))
    if "norm" in before:
        assert torch.equal(seen["input['norm'].running_mean"], before["norm"].running_mean)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda qkv, **_: {"qkv": qkv.long()}, TypeError, "qkv: expected a floating-point tensor, got torch.int64"),
        (lambda qkv, **_: {"qkv": qkv[0]}, ValueError, r"qkv: expected shape \(batch, .* got \(32, 3, 4\)"),
        (lambda qkv, **_: {"qkv": qkv[:, :, :0]}, ValueError, "qkv: expected at least one position"),
        (lambda qkv, **_: {"qkv": qkv[:1, :, :1, :1]}, ValueError, "norm: expected more than 1 value per channel"),
        (lambda **_: {"num_heads": 3}, ValueError, "qkv: expected channels that divide by num_heads=3, got 32"),
        (lambda **_: {"num_heads": 0}, ValueError, "num_heads: expected at least 1, got 0"),
        (lambda **_: {"key_dim": 4.0}, TypeError, "key_dim: expected an integer, got float"),
        (lambda **_: {"key_dim": 8}, ValueError, "key_dim: expected less than half of a head's 16 channels, got 8"),
        (lambda **_: {"areas": 5}, ValueError, "areas: expected a divisor of the 3×4 positions, got 5"),
        (lambda **_: {"areas": -1}, ValueError, "areas: expected at least 1, got -1"),
        (lambda stencil, **_: {"stencil": stencil[..., :2, :2]}, ValueError, "stencil: expected an odd size, got 2×2"),
        (lambda stencil, **_: {"stencil": stencil[..., :1]}, ValueError, r"stencil: expected shape \(16, 1, 3, 3\)"),
        (lambda **_: {"scale": 0.0}, ValueError, "scale: expected a positive number, got 0.0"),
        (lambda **_: {"scale": torch.ones(())}, TypeError, "scale: expected a number or None, got Tensor"),
        (lambda stencil, **_: {"stencil": stencil[:8]}, ValueError, r"stencil: expected shape \(16, 1, 3, 3\), got"),
        (lambda stencil, **_: {"stencil": stencil.to("meta")}, ValueError, "stencil: expected a tensor on .* meta"),
        (lambda norm, **_: {"stencil_bias": norm.bias[:3]}, ValueError, r"stencil_bias: expected shape \(16,\)"),
        (lambda norm, **_: {"norm": norm._replace(bias=norm.bias[:3])}, ValueError, "norm.bias: expected shape"),
        (lambda **_: {"norm": nn.BatchNorm2d(16)}, TypeError, "norm: expected a BatchNormState"),
    ],
)
def test_bad_input_raises_before_anything_is_modified(device, change, error, message):
    inputs = inputs_of(SMALL, device)
    with pytest.raises(error, match=message):
        psa_attention(**(inputs | change(**inputs)))
    torch.testing.assert_close(inputs["norm"][:5], inputs_of(SMALL, device)["norm"][:5], rtol=0, atol=0)
