import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ultralytics.nn.modules.block import DFL
from ultralytics.utils.tal import dist2bbox, make_anchors

from tests.launches import watch
from tests.support import assert_same, kernel_calls
from yolo11_fast import ops
from yolo11_fast.reference import dfl_decode as reference
from yolo11_fast.verify.case import observe
from yolo11_fast.verify.head_logits import Head

pytestmark = pytest.mark.usefixtures("strict")


@pytest.mark.both_versions
@pytest.mark.parametrize("box_format", ["xywh", "xyxy"])
@pytest.mark.parametrize("reg_max", [1, 16, 20])
def test_equals_stock(reg_max, box_format, device):
    head = Head(1, (64, 128), 2, reg_max, strides=(4, 16, 64))
    boxes, classes = head.logits(torch.float32, device)
    anchors, strides = make_anchors(boxes, head.strides)
    distances = DFL(reg_max).to(device)(reference.joined(boxes)) if reg_max > 1 else reference.joined(boxes)
    decoded = ops.dfl_decode(boxes, head.strides, classes, box_format=box_format)
    assert_same(decoded[:, :4], dist2bbox(distances, anchors.T[None], box_format == "xywh", 1) * strides.T, 1e-6)
    assert_same(decoded[:, 4:], reference.joined(classes).sigmoid(), 1e-6)


@given(
    st.builds(
        Head,
        batch=st.integers(1, 2),
        size=st.tuples(st.integers(1, 90), st.integers(1, 90)),
        classes=st.integers(1, 40),
        reg_max=st.sampled_from([1, 2, 7, 16, 33, 64]),
        strides=st.sampled_from([(8,), (8, 16), (32, 8, 12)]),
        layout=st.sampled_from(["channels_last", "nchw", "joined", "cropped"]),
    ),
    st.sampled_from(["xywh", "xyxy", "ltrb"]),
)
def test_any_shape_and_layout(device, head, box_format):
    boxes, classes = head.logits(torch.float32, device)
    inputs = {"box_logits": boxes, "class_logits": classes, "strides": head.strides, "box_format": box_format}
    assert_same(observe(ops.dfl_decode, inputs), observe(reference.dfl_decode, inputs), 1e-5)


def test_levels_may_differ_in_layout_and_the_gradient_may_be_expanded(device):
    noise = torch.randn(3, 64, 4, 6, device=device)
    levels = [noise.transpose(2, 3), noise[:1, :, :1, :1].expand(3, 64, 2, 3), noise[:, :, ::2, ::3]]
    levels = [level.requires_grad_() for level in levels]
    ours, twin = (decode(levels, (8, 16, 32)) for decode in (ops.dfl_decode, reference.dfl_decode))
    assert_same((ours, torch.autograd.grad(ours.sum(), levels)), (twin, torch.autograd.grad(twin.sum(), levels)), 1e-5)


def test_gradient_matches_finite_differences(device):
    boxes, classes = Head(1, (8, 16), 1, 2, strides=(8,)).logits(torch.float32, device)
    with pytest.warns(UserWarning, match="double precision"):
        assert torch.autograd.gradcheck(
            lambda box, score: ops.dfl_decode([box], [1], [score]), (*boxes, *classes), eps=1e-2, atol=1e-3
        )


def test_fp16_logits_keep_a_centre_at_2049(device):
    logits = torch.full((1, 4, 16, 1, 65), -torch.inf, device=device)
    logits[:, :, 1] = 0
    logits[:, 0, 2] = torch.tensor(15.0).log()  # The left side is 1 + 15/16 cells from the anchor at 2064.
    with torch.autocast(device.type, torch.float16):
        decoded = ops.dfl_decode([logits.flatten(1, 2).half()], [32])
    assert decoded.dtype == torch.float32
    assert decoded[0, 0, 64].item() == pytest.approx(2049, abs=0.1)


def test_empty_batch(device):
    boxes, classes = Head(0, (32, 32), 3).logits(torch.float16, device)
    decoded = ops.dfl_decode(boxes, (8, 16, 32), classes)
    decoded.sum().backward()
    assert decoded.shape == (0, 7, 21)
    assert boxes[0].grad.shape == boxes[0].shape


@pytest.mark.virtual_gpu
def test_moves_each_byte_once():
    head = Head(1, (64, 96))
    boxes, classes = head.logits(torch.float16, "cuda")
    with watch() as launches:
        ops.dfl_decode(boxes, head.strides, classes)
    assert [(each.bytes_loaded, each.bytes_stored) for each in launches] == [(head.anchors * 288, head.anchors * 336)]


LEVEL = torch.zeros(1, 64, 2, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([LEVEL], (8, 16)), "strides: expected one for each of the 1 levels, got 2"),
        (([LEVEL], torch.ones(1)), "strides: expected a list or tuple of numbers, got Tensor"),
        (([LEVEL], (0,)), r"strides: expected positive, finite numbers, got \(0,\)"),
        (([], ()), "box_logits: expected one or more levels, got 0"),
        ((LEVEL, (8,)), "box_logits: expected a list or tuple"),
        (([LEVEL.int()], (8,)), r"box_logits\[0\]: expected a floating-point tensor, got torch.int32"),
        (([LEVEL[0]], (8,)), r"box_logits\[0\]: expected shape \(batch, channels, height, width\)"),
        (([LEVEL[:, :63]], (8,)), "box_logits: expected 4·reg_max channels with reg_max up to 64, got 63"),
        (([LEVEL.repeat(1, 5, 1, 1)], (8,)), "up to 64, got 320"),
        (([LEVEL[..., :1, :1].expand(1, 64, 2**15, 2**14)], (8,)), "box_logits: expected at most 268435456 anchors"),
        (([LEVEL[..., :0]], (8,)), "at least one channel and one cell"),
        (([LEVEL, LEVEL.half()], (8, 16)), r"box_logits\[1\]: expected torch.float32, like the first level"),
        (([LEVEL], (8,), [LEVEL.to("meta")]), r"class_logits\[0\]: expected a tensor on cpu"),
        (([LEVEL], (8,), [LEVEL[..., :1]]), r"class_logits\[0\]: expected shape \(1, 64, 2, 2\), got \(1, 64, 2, 1\)"),
        (([LEVEL], (8,), [LEVEL, LEVEL]), "class_logits: expected 1 levels, got 2"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.dfl_decode(*arguments)
    assert not kernel_calls("dfl_decode")


def test_unknown_format_is_named():
    with pytest.raises(ValueError, match="box_format: expected 'xywh', 'xyxy' or 'ltrb', got 'yxyx'"):
        ops.dfl_decode([LEVEL], (8,), box_format="yxyx")


@pytest.mark.real_gpu
def test_offsets_past_two_to_the_31(device):
    logits = torch.randn(1, 64, 512, 512, device=device, dtype=torch.float16).repeat(130, 1, 1, 1)
    decoded = ops.dfl_decode([logits], [8])
    assert torch.equal(decoded[-1], decoded[0])
