"""What the table of cases does not cover for `sppf_pool`."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ultralytics.nn.modules.block import SPPF

from tests.launches import watch
from tests.ops.images import GRADIENT_LAYOUTS, LAYOUTS, far_apart
from yolo11_fast.ops import dispatch, sppf_pool
from yolo11_fast.reference import sppf_pool as reference
from yolo11_fast.verify.case import output_gradient
from yolo11_fast.verify.cases.batch_norm_act import channel_slice, channels_last, nchw
from yolo11_fast.verify.cases.sppf_pool import Pools
from yolo11_kernels import choices


def assert_same_as_pytorch(x, kernel_size=5, repeats=3, arrange=lambda gradient: gradient):
    """Bit for bit: the gradients that go in are multiples of 1/32, whose sums fp32 holds exactly."""
    ours, plain = x.detach().requires_grad_(), x.detach().cpu().contiguous().requires_grad_()
    with dispatch.strict():
        output = sppf_pool(ours, kernel_size, repeats)
    expected = reference.sppf_pool(plain, kernel_size, repeats)
    gradient = arrange(output_gradient(output))
    output.backward(gradient)
    expected.backward(gradient.cpu())
    torch.testing.assert_close(
        (output, ours.grad), (expected, plain.grad), rtol=0, atol=0, equal_nan=True, check_device=False
    )


@pytest.mark.both_versions
def test_matches_ultralytics(device, strict):
    block, x = SPPF(8, 8).to(device), torch.randn(2, 8, 7, 9, device=device, requires_grad=True)
    outputs = block.cv2(sppf_pool(block.cv1(x))), block(x)
    seen = [(output, torch.autograd.grad(output, x, output_gradient(output))) for output in outputs]
    torch.testing.assert_close(*seen)


@given(
    pools=st.builds(
        Pools,
        shape=st.tuples(st.integers(1, 2), st.sampled_from([1, 3, 16, 17]), st.integers(1, 12), st.integers(1, 12)),
        layout=st.sampled_from(LAYOUTS),
        kernel_size=st.sampled_from([1, 3, 5, 9]),
        repeats=st.integers(0, 3),
    )
)
def test_ties_go_where_pytorch_sends_them_for_any_shape_and_strides(device, pools):
    with watch():
        assert_same_as_pytorch(**pools(torch.float32, device))


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_special_values(device, special):
    """From one in twenty in the first channel to all of the last."""
    x = torch.randn(1, 4, 9, 11, device=device)
    shares = torch.tensor([0.05, 0.3, 0.9, 1], device=device)[:, None, None]
    assert_same_as_pytorch(x.masked_fill(torch.rand_like(x) < shares, special))


@pytest.mark.parametrize("arrange", GRADIENT_LAYOUTS)
def test_gradients_may_have_any_strides(device, arrange):
    assert_same_as_pytorch(channels_last(torch.randn(2, 3, 5, 6, device=device)), repeats=2, arrange=arrange)


def test_gradient_matches_finite_differences(device, strict):
    x = torch.randperm(2 * 6 * 7, device=device).float().view(1, 2, 6, 7).requires_grad_()
    output = sppf_pool(x, 3, 2)
    weights, step = output_gradient(output), torch.randint_like(x, -3, 4) / 8  # Too short to change any maximum.
    output.backward(weights)
    assert ((sppf_pool(x.detach() + step, 3, 2) - output) * weights).sum() == (x.grad * step).sum()


def test_images_more_than_two_billion_elements_apart(device):
    x = torch.randn(3, 2, 3, 4, device=device).half()
    assert_same_as_pytorch(far_apart(x), repeats=1, arrange=far_apart)


@pytest.mark.parametrize(
    ("layout", "memory_format"),
    [(channels_last, torch.channels_last), (channel_slice, torch.channels_last), (nchw, torch.contiguous_format)],
)
def test_result_has_the_format_of_x(device, strict, layout, memory_format):
    x = layout(torch.randn(1, 3, 4, 5, device=device))
    assert sppf_pool(x, repeats=1).is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize(
    ("shape", "kernel_size", "graphed", "reason"),
    [
        ((1, 8, 6, 6), 5, False, "the input is too small to pay for a launch"),
        ((1, 8, 6, 6), 5, True, dispatch.KERNEL),
        ((1, 8, 40, 40), 5, True, "too few images and channels share the work"),
        ((1, 8, 6, 6), 17, True, "the window is wider than 15"),
    ],
)
@pytest.mark.gpu
def test_declines_where_stock_is_faster(device, shape, kernel_size, graphed, reason):
    x = torch.randn(shape, device=device)
    with dispatch.graphed() if graphed else nullcontext():
        assert torch.equal(sppf_pool(x, kernel_size), reference.sppf_pool(x, kernel_size))
    assert dispatch.calls == {("sppf_pool", reason): 1}


def test_a_measurement_overrules_the_model(device):
    with choices.answered_by(lambda question, candidates: candidates[-1]), dispatch.graphed():
        sppf_pool(torch.randn(1, 8, 6, 6, device=device))
    assert dispatch.calls == {("sppf_pool", "PyTorch's pools measured faster on this GPU"): 1}


def test_an_empty_batch(device, strict):
    x = torch.randn(0, 3, 4, 5, device=device, requires_grad=True)
    output = sppf_pool(x)
    output.sum().backward()
    assert (output.shape, x.grad.shape) == ((0, 12, 4, 5), x.shape)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(1, 2, 3, 3).long(),), TypeError, "x: expected a floating-point tensor, got torch.int64"),
        ((torch.ones(2, 3, 3),), ValueError, r"x: expected shape \(batch, .* got \(2, 3, 3\)"),
        ((torch.ones(1, 2, 0, 3),), ValueError, "x: expected at least one channel and position"),
        ((torch.ones(1, 2, 3, 3), 4), ValueError, "kernel_size: expected an odd number, got 4"),
        ((torch.ones(1, 2, 3, 3), (5, 5)), TypeError, "kernel_size: expected an integer, got tuple"),
        ((torch.ones(1, 2, 3, 3), 5, -1), ValueError, "repeats: expected at least 0, got -1"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        sppf_pool(*arguments)
