"""What the table of cases cannot say about `conv_bn_act`."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.launches import watch
from yolo11_fast.guard.compare import error_ratio
from yolo11_fast.ops import conv_bn_act, dispatch
from yolo11_fast.reference import conv_bn_act as reference
from yolo11_fast.verify.case import observe, output_gradient, widened
from yolo11_fast.verify.cases import all_cases
from yolo11_fast.verify.cases.batch_norm_act import cropped, nchw
from yolo11_fast.verify.cases.conv_bn_act import Block
from yolo11_fast.verify.compare import check_case
from yolo11_kernels.choices import answered_by
from yolo11_kernels.conv_bn_act.plans import LIBRARY

TINY = {case.name: case for case in all_cases("tiny") if case.op == "conv_bn_act"}
OURS = ["pointwise", "depthwise", "first-layer", "3x3", "3x3-stride-2", "head"]


def leaving_to_cudnn(*passes):
    return answered_by(lambda question, candidates: LIBRARY if question.name in passes else candidates[0])


@given(name=st.sampled_from(OURS), batch=st.integers(2, 3), height=st.integers(1, 23), width=st.integers(3, 23))
def test_any_size(device, name, batch, height, width):
    block = TINY[name].make
    block = replace(block, shape=(batch, block.shape[1], height, width))
    check_case(replace(TINY[name], make=block), torch.float16, device)


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("pointwise", "conv_product normalize gradient_sums conv_gradients conv_weight_gradient"),
        ("depthwise", "conv_depthwise normalize gradient_sums conv_depthwise_gradients conv_weight_gradient"),
        ("first-layer", "conv_product normalize gradient_sums conv_gradients conv_weight_gradient"),
        ("head", "conv_product conv_gradients conv_weight_gradient"),
        ("folded", "conv_product"),
    ],
)
def test_memory_bound_convolutions_are_ours(device, strict, name, kernels):
    with watch() as launches:
        observe(conv_bn_act, TINY[name].inputs(torch.float16, device))
    assert [launch.name.removeprefix("batch_norm_") for launch in launches] == kernels.split()


@pytest.mark.virtual_gpu
def test_ten_memory_passes(device, strict):
    def bytes_moved(batch):
        with watch() as launches:
            observe(conv_bn_act, Block((batch, 64, 16, 16), 64)(torch.float16, device))
        return sum(launch.bytes_loaded + launch.bytes_stored for launch in launches)

    # With one program to a launch, weights and partial results cost the same at any size.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("yolo11_kernels.launch._gpu_at", lambda index: dispatch.launch.Gpu(90, multiprocessors=0))
        assert bytes_moved(3) - bytes_moved(2) == 10 * 64 * 16 * 16 * 2


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize(
    "passes", [("conv_backward",), ("conv_forward", "conv_backward", "conv_input_gradient", "conv_weight_gradient")]
)
def test_passes_may_be_separate_or_cudnns(device, name, passes):
    with leaving_to_cudnn(*passes):
        check_case(TINY[name], torch.float16, device)


@pytest.mark.parametrize("name", ["pointwise", "depthwise", "head"])
@pytest.mark.parametrize("frozen", ["x", "weight"])
def test_only_some_inputs_need_a_gradient(device, name, frozen):
    def make(dtype, device):
        inputs = TINY[name].make(dtype, device)
        inputs[frozen].requires_grad_(False)
        return inputs

    check_case(replace(TINY[name], make=make), torch.float16, device)


@pytest.mark.parametrize("name", ["pointwise", "depthwise", "head"])
@pytest.mark.parametrize("layout", [nchw, cropped, lambda gradient: gradient[:1, :, :1].expand_as(gradient)])
def test_gradients_may_have_any_strides(device, strict, name, layout):
    def gradients(layout):
        inputs = TINY[name].inputs(torch.float16, device)
        result = conv_bn_act(**inputs)
        return torch.autograd.grad(result, (inputs["x"], inputs["weight"]), layout(output_gradient(result)))

    dense = gradients(lambda gradient: layout(gradient).contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(gradients(layout), dense, rtol=2e-3, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["first-layer", "head"])
def test_autocast_takes_fp32_inputs(device, strict, name):
    def under_autocast(function):
        return observe(torch.autocast("cuda")(function), TINY[name].inputs(torch.float32, device))

    ours, peer = under_autocast(conv_bn_act), under_autocast(reference.conv_bn_act)
    exact = observe(reference.conv_bn_act, widened(TINY[name].inputs(torch.float32, device)))
    assert {name: tensor.dtype for name, tensor in ours.items()} == {
        name: tensor.dtype for name, tensor in peer.items()
    }
    assert max(error_ratio(ours[name], peer[name], exact[name]) for name in exact) <= 1


@pytest.mark.parametrize("name", ["pointwise", "depthwise"])
def test_variance_is_accurate_under_a_large_mean(device, name):
    def make(dtype, device):
        inputs = TINY[name].make(dtype, device)
        with torch.no_grad():  # Only the centre tap, since padding would spread the values out.
            inputs["weight"].zero_().flatten(2)[:, 0, inputs["weight"].shape[2] ** 2 // 2] = 1
            inputs["x"].add_(500)
        return inputs

    ours = make(torch.float16, device)
    exact = widened(ours)
    with dispatch.strict():
        conv_bn_act(**ours)
    reference.conv_bn_act(**exact)
    torch.testing.assert_close(ours["norm"].running_var.double(), exact["norm"].running_var, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", OURS)
def test_an_overflow_reaches_the_weights_gradient(device, strict, name):
    inputs = TINY[name].inputs(torch.float16, device)
    result = conv_bn_act(**inputs)
    gradient = output_gradient(result)
    gradient[-1, 1, -1, -1] = torch.inf
    assert not torch.autograd.grad(result, inputs["weight"], gradient)[0].isfinite().all()


def test_saves_its_input_and_one_tensor_of_the_results_size(device, strict):
    inputs, saved = TINY["pointwise"].inputs(torch.float16, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        result = conv_bn_act(**inputs)
    assert [tensor.shape for tensor in saved if tensor.ndim == 4] == [
        inputs["x"].shape,
        inputs["weight"].shape,
        result.shape,
    ]
    before = [tensor.clone() for tensor in saved]
    result.backward(output_gradient(result))
    assert all(map(torch.equal, saved, before))
    assert not vars(result)


def test_empty_batch(device, strict):
    inputs = TINY["folded"].inputs(torch.float16, device)
    assert conv_bn_act(inputs["x"][:0], inputs["weight"]).shape == (0, 64, 13, 11)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, weight: {"x": x[0]}, r"x: expected shape \(batch, channels, height, width\)"),
        (lambda x, weight: {"x": x[:, :40]}, "weight: expected a multiple of 1 outputs and 40 inputs"),
        (lambda x, weight: {"weight": weight.expand(-1, -1, 2, 2)}, "weight: expected a square kernel of odd size"),
        (lambda x, weight: {"weight": weight.float()}, "weight: expected torch.float16, like x, outside autocast"),
        (lambda x, weight: {"weight": weight[:32], "residual": None}, r"norm.weight: expected shape \(32,\)"),
        (lambda x, weight: {"stride": (1, 1)}, "stride: expected an integer, got tuple"),
        (lambda x, weight: {"stride": 2}, r"residual: expected shape \(2, 64, 7, 6\)"),
        (lambda x, weight: {"groups": 0}, "groups: expected at least 1, got 0"),
        (lambda x, weight: {"bias": weight[0, :, 0, 0]}, r"bias: expected shape \(64,\), got \(48,\)"),
    ],
)
def test_bad_input_is_named_before_anything_changes(device, strict, change, message):
    inputs = TINY["pointwise"].inputs(torch.float16, device)
    with pytest.raises((TypeError, ValueError), match=message):
        conv_bn_act(**inputs | change(inputs["x"], inputs["weight"]))
    assert inputs["norm"].batches_tracked == 2
