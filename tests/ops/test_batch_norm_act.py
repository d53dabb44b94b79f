"""What the table of cases does not cover for `batch_norm_act` and `bias_act`."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.launches import watch
from yolo11_fast.ops import BatchNormState, batch_norm_act, batch_norm_act_pays, bias_act, dispatch
from yolo11_fast.reference import batch_norm_act as reference
from yolo11_fast.verify.case import Case, output_gradient
from yolo11_fast.verify.cases.batch_norm_act import Layer, channel_slice, channels_last, cropped, nchw
from yolo11_fast.verify.compare import check_case
from yolo11_fast.verify.compilation import compile_for
from yolo11_kernels import batch_norm_act as kernels
from yolo11_kernels.choices import answered_by

LAYOUTS = (channels_last, nchw, channel_slice, cropped)


def check_layer(layer, device, dtype=torch.float32):
    check_case(Case("batch_norm_act", "", "edge", layer, batch_norm_act, reference.batch_norm_act), dtype, device)


def new_layer(channels, device, **options):
    layer = nn.BatchNorm2d(channels, **options).to(device)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return layer


def new_input(device, shape=(2, 8, 5, 6)):
    return channels_last(torch.randn(shape, device=device)).requires_grad_()


@given(
    shape=st.tuples(st.integers(2, 4), st.sampled_from([1, 3, 8, 12, 24, 48]), st.integers(2, 9), st.integers(1, 9)),
    layout=st.sampled_from(LAYOUTS),
    residual=st.sampled_from([None, *LAYOUTS]),
    out=st.sampled_from([None, *LAYOUTS]),
    activation=st.sampled_from(["silu", None]),
    training=st.booleans(),
)
def test_any_shape_and_strides(device, shape, layout, residual, out, activation, training):
    check_layer(Layer(shape, layout, activation, residual, out, training=training), device)


@pytest.mark.parametrize("layout", [channels_last, nchw])
def test_programs_that_own_several_tiles(device, monkeypatch, layout):
    monkeypatch.setattr("yolo11_kernels.launch._gpu_at", lambda _: dispatch.launch.Gpu(90, multiprocessors=1))
    check_layer(Layer((3, 16, 40, 41), layout, residual=layout, mean=1000), device)


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}, {"affine": False}])
def test_follows_the_layer_through_training_and_eval(device, strict, options):
    stock = new_layer(8, device, **options)
    ours = copy.deepcopy(stock)
    for training in (True, True, False, True):
        x = new_input(device)
        expected = nn.functional.silu(stock.train(training)(x))
        torch.testing.assert_close(batch_norm_act(x, BatchNormState.of(ours.train(training))), expected)
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_variance_is_accurate_under_a_large_mean_and_a_wild_first_value(device, strict):
    x = channels_last(torch.randn(4, 8, 50, 50, device=device) + 1000)
    x[0, :, 0, 0] += 100
    layer = new_layer(8, device, momentum=1.0)
    batch_norm_act(x, BatchNormState.of(layer))
    torch.testing.assert_close(layer.running_var, x.double().var((0, 2, 3)).float(), rtol=2e-5, atol=0)


@pytest.mark.parametrize("layout", [nchw, channel_slice, lambda values: values[:1, :, :1].expand_as(values)])
def test_gradients_may_have_any_strides(device, strict, layout):
    x, layer = new_input(device), new_layer(8, device)
    gradient, leaves = layout(torch.randn_like(x)), (x, layer.weight, layer.bias)
    ours = torch.autograd.grad(batch_norm_act(x, BatchNormState.of(layer)), leaves, gradient)
    torch.testing.assert_close(ours, torch.autograd.grad(nn.functional.silu(layer(x)), leaves, gradient))


def test_twin_passes_gradcheck():
    def function(x, weight, bias, residual):
        norm = BatchNormState(weight, bias, None, None, training=True)
        return batch_norm_act(x, norm, residual=residual, out=torch.empty_like(x))

    shapes = (2, 3, 2, 2), (3,), (3,), (2, 3, 2, 2)
    assert torch.autograd.gradcheck(function, [torch.randn(shape).double().requires_grad_() for shape in shapes])


@pytest.mark.parametrize("mode", [dispatch.strict, dispatch.twins])
def test_slices_of_one_buffer_are_filled_while_earlier_ones_are_saved(device, mode):
    x, norm = new_input(device), BatchNormState.of(new_layer(8, device))
    buffer = channels_last(torch.zeros(2, 24, 5, 6, device=device))

    def chain(op, first_out, second_out):
        first = op(x, norm, out=first_out)
        second = op(first * first, norm, residual=first, out=second_out)
        return first, second, torch.autograd.grad(second, x, output_gradient(second))

    with mode():
        first, second, gradient = chain(batch_norm_act, buffer[:, :8], buffer[:, 16:])
    torch.testing.assert_close((first, second, gradient), chain(reference.batch_norm_act, None, None))
    assert torch.equal(buffer, torch.cat((first, torch.zeros_like(x), second), 1))
    assert first.data_ptr() == buffer.data_ptr()
    assert first._base is None
    assert buffer._version == 0
    assert not buffer.requires_grad


@pytest.mark.parametrize("mode", [dispatch.strict, dispatch.twins])
def test_bias_act_works_in_place_in_inference_mode(device, mode):
    with torch.inference_mode(), mode():
        x, bias = torch.randn(2, 8, 3, 4, device=device), torch.randn(8, device=device)
        expected = nn.functional.silu(x + bias[:, None, None])
        assert bias_act(x, bias, out=x).data_ptr() == x.data_ptr()
    torch.testing.assert_close(x, expected)


def test_bias_act_takes_the_twin_for_a_gradient(device):
    x = new_input(device)
    bias_act(x, None, activation=None).sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))
    assert dispatch.calls == {("bias_act", "the kernel has no backward pass"): 1}


def test_saves_only_its_input_and_leaves_it_intact(device, strict):
    x, saved = new_input(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        result = batch_norm_act(x, BatchNormState.of(new_layer(8, device)), residual=new_input(device))
    assert [tensor.shape for tensor in saved] == [x.shape, (8,), (8,), (4, 8)]
    gradient = output_gradient(result)
    first, second = (torch.autograd.grad(result, x, gradient, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(("residual", "passes"), [(None, 8), (channel_slice, 9)])
def test_memory_passes(device, strict, monkeypatch, residual, passes):
    monkeypatch.setattr("yolo11_kernels.launch._gpu_at", lambda index: dispatch.launch.Gpu(90, multiprocessors=0))

    def bytes_moved(batch):
        with watch() as launches, answered_by(lambda _, candidates: candidates[0]):
            result = batch_norm_act(**Layer((batch, 32, 64, 64), residual=residual)(torch.float16, device))
            result.backward(output_gradient(result))
        return sum(launch.bytes_loaded + launch.bytes_stored for launch in launches)

    # With one program to a launch, partial results and parameters cost the same at any size.
    assert bytes_moved(4) - bytes_moved(3) == passes * 32 * 64 * 64 * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_parameters_may_be_as_narrow_as_the_input(device, strict, dtype):
    x, stock = new_input(device).to(dtype), new_layer(8, device).to(dtype)
    ours = copy.deepcopy(stock)
    batch_norm_act(x, BatchNormState.of(ours)).sum().backward()
    nn.functional.silu(stock.float()(x.detach().float())).sum().backward()
    torch.testing.assert_close(ours.weight.grad, stock.weight.grad.to(dtype))
    torch.testing.assert_close(ours.running_var, stock.running_var.to(dtype))


def test_a_wider_residual_promotes_the_result(device):
    x = new_input(device)
    with dispatch.graphed():
        assert batch_norm_act(x.half(), BatchNormState.of(new_layer(8, device)), residual=x).dtype == torch.float32


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_gradient_reaches_its_channel_only(device, strict, value):
    x, layer = new_input(device), new_layer(8, device)
    gradient = torch.ones_like(x)
    gradient[1, 3, 2, 2] = value
    batch_norm_act(x, BatchNormState.of(layer)).backward(gradient)
    assert layer.bias.grad.isfinite().tolist() == [channel != 3 for channel in range(8)]
    assert not x.grad[:, 3].isfinite().any()


def test_empty_batch(device, strict):
    x, layer = new_input(device, (0, 8, 4, 4)), new_layer(8, device)
    batch_norm_act(x, BatchNormState.of(layer)).sum().backward()
    assert x.grad.shape == x.shape
    assert torch.equal(layer.running_var, torch.ones(8, device=device))


def test_small_tensors_pay_only_in_a_graph(device, monkeypatch):
    monkeypatch.setattr(dispatch, "launches_are_free", lambda: dispatch.is_on(dispatch.Mode.GRAPHED))
    x, norm = new_input(device), BatchNormState.of(new_layer(8, device))
    assert batch_norm_act_pays(torch.empty(16, 16, 320, 320, dtype=torch.float16, device="meta"))
    batch_norm_act(x, norm)
    assert not dispatch.calls["batch_norm_act", dispatch.KERNEL]
    with dispatch.graphed():
        batch_norm_act(x, norm)
    assert dispatch.calls["batch_norm_act", dispatch.KERNEL] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, norm: {"x": x[0]}, r"x: expected shape \(batch, channels, height, width\), got \(8, 5, 6\)"),
        (lambda x, norm: {"x": x.long()}, "x: expected a floating-point tensor, got torch.int64"),
        (lambda x, norm: {"x": x[:, :7]}, r"norm.weight: expected shape \(7,\), got \(8,\)"),
        (lambda x, norm: {"x": x[:1, :, :1, :1]}, "more than 1 value per channel"),
        (lambda x, norm: {"norm": nn.BatchNorm2d(8)}, "norm: expected a BatchNormState.*got BatchNorm2d"),
        (lambda x, norm: {"norm": norm._replace(running_var=None)}, "both running_mean and running_var"),
        (lambda x, norm: {"norm": norm._replace(bias=norm.bias.to("meta"))}, "norm.bias: expected a tensor on"),
        (lambda x, norm: {"norm": norm._replace(bias=x[0, 0, 0, :1].expand(8))}, "norm.bias: expected a contiguous"),
        (lambda x, norm: {"norm": norm._replace(eps=0.0)}, "norm.eps: expected a positive number, got 0.0"),
        (lambda x, norm: {"activation": "tanh"}, "activation: expected None or one of 'silu', 'relu'.*got 'tanh'"),
        (lambda x, norm: {"negative_slope": "0.1"}, "negative_slope: expected a number, got str"),
        (lambda x, norm: {"residual": x[:1]}, r"residual: expected shape \(2, 8, 5, 6\), got \(1, 8, 5, 6\)"),
        (lambda x, norm: {"out": x.detach().half()}, "out: expected torch.float32, like the result, got torch.float16"),
        (lambda x, norm: {"out": x + 1}, "out: expected a tensor that needs no gradient"),
        (lambda x, norm: {"out": x.detach()}, "out: expected memory apart from x"),
        (lambda x, norm: {"out": x.new_empty(()).expand_as(x)}, "out: expected memory for each element"),
    ],
)
def test_bad_input_is_named_before_anything_changes(device, strict, change, message):
    x, layer = new_input(device), new_layer(8, device)
    norm = BatchNormState.of(layer)
    with pytest.raises((TypeError, ValueError), match=message):
        batch_norm_act(**{"x": x, "norm": norm} | change(x, norm))
    assert layer.num_batches_tracked == 0


COUNT_COMPILATIONS = """
import torch
from yolo11_fast.ops import batch_norm_act, dispatch
from yolo11_fast.verify.cases.batch_norm_act import Layer, channel_slice
from yolo11_fast.verify.compilation import compile_for

with compile_for(90) as kernels, dispatch.strict():
    for channels in (8, 16, 24, 48, 80, 256):
        for batch, height, width in ((1, 11, 19), (16, 20, 20), (3, 160, 160)):
            for options in ({}, {"activation": None, "residual": channel_slice, "out": channel_slice}):
                result = batch_norm_act(**Layer((batch, channels, height, width), **options)(torch.float16, "cpu"))
                result.backward(torch.empty_like(result))
print(len(kernels), all(kernel.wide_loads for kernel in kernels))
"""


def test_nine_compilations_with_wide_loads_serve_every_layer():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, "-c", COUNT_COMPILATIONS], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["9", "True"], result.stderr


@pytest.mark.real_gpu
def test_offsets_past_32_bits(device, strict):
    buffer = torch.zeros(3, 1024, 1024, 1024, dtype=torch.float16, device=device).permute(0, 3, 1, 2)
    inputs = Layer((3, 8, 1024, 1024))(torch.float16, device)
    batch_norm_act(**inputs, out=buffer[:, -8:])
    assert torch.equal(buffer[:, -8:], batch_norm_act(**inputs))
    assert not buffer[:, :8].any()


@pytest.mark.gpu  # Triton compiles nothing while it interprets.
def test_copies_and_pieces_of_the_gradient_move_whole_vectors():
    """A mask that the compiler cannot see through splits each vector into eight accesses, at a fifth of the speed."""

    def image(channels, side):
        return torch.empty(2, side, side, channels, dtype=torch.float16).permute(0, 3, 1, 2)

    x, doubled, silu = image(128, 40), image(192, 80)[:, :128], kernels.activation_arguments("silu", 0.0)
    with compile_for(90) as compiled:
        saved = kernels.forward(x, kernels.Norm(), None, image(128, 40), silu, batch_statistics=False, copy=doubled)
        kernels.gradient_sums(x, saved, [(doubled, 0), (image(64, 40), 64)], silu, True, "sums")
    assert [kernel.narrow_accesses for kernel in compiled] == [0, 0]
