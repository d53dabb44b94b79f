"""The reference modules and `yolo11_fast.nn` against Ultralytics' own."""

import copy

import pytest
import torch
from ultralytics.nn.modules import block as stock
from ultralytics.nn.modules.head import Detect as StockDetect

from tests.support import assert_same, forward_and_backward, kernel_calls, randomise_norms
from yolo11_fast import nn as fused
from yolo11_fast import ops
from yolo11_fast.reference import modules as reference

SCALES = {"n": (256, 1), "s and m": (512, 1), "l": (512, 2), "x": (768, 2)}
BLOCKS = [
    ("Attention", (64, 2)),
    ("Attention", (50, 1)),
    ("PSABlock", (32, 0.5, 2, True)),
    ("PSABlock", (32, 0.5, 2, False)),
    ("C2PSA", (128, 128, 2)),
    ("Bottleneck", (16, 16, False)),
    ("C3k2", (16, 32, 2, True)),
    ("C3k2", (16, 64, 1, False, 0.25)),
]
both = pytest.mark.parametrize("library", [reference, fused], ids=["reference", "fused"])
in_both_modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


def compare_block(library, name, arguments, training, device):
    oracle = randomise_norms(getattr(stock, name)(*arguments)).to(device).train(training)
    ours = getattr(library, name)(*arguments).to(device).train(training)
    ours.load_state_dict(oracle.state_dict())
    x = torch.randn(2, arguments[0], 3, 5, device=device)
    assert_same(forward_and_backward(ours, x), forward_and_backward(oracle, x))
    assert bool(kernel_calls("psa_attention")) == (library is fused and hasattr(ours, "qkv") | ("PSA" in name))
    assert bool(kernel_calls("conv_bn_act")) == (library is fused)


@both
@pytest.mark.parametrize("act", [True, False, torch.nn.ReLU(), torch.nn.LeakyReLU(0.2), torch.nn.PReLU()], ids=str)
def test_conv_takes_a_stride_and_any_activation(library, act, device, strict):
    oracle = randomise_norms(stock.Conv(8, 16, 3, 2, act=copy.deepcopy(act))).to(device)
    ours = library.Conv(8, 16, 3, 2, act=copy.deepcopy(act)).to(device)
    ours.load_state_dict(oracle.state_dict())
    x = torch.randn(2, 8, 7, 6, device=device)
    assert_same(forward_and_backward(ours, x), forward_and_backward(oracle, x))
    assert kernel_calls("conv_bn_act") == (library is fused)


def test_conv_refuses_what_is_no_activation():
    with pytest.raises(TypeError, match="act: expected True, False or a module"):
        fused.Conv(8, 8, act="relu")


@both
def test_sppf_equals_the_one_in_yolo11(library, device, strict):
    oracle = randomise_norms(stock.SPPF(16, 24, 3)).to(device)
    oracle.cv1.act = torch.nn.SiLU()  # The newest releases leave it out unless the model's file is YOLO11's.
    ours = library.SPPF(16, 24, 3).to(device)
    ours.load_state_dict(oracle.state_dict())
    x = torch.randn(2, 16, 7, 6, device=device)
    assert_same(forward_and_backward(ours, x), forward_and_backward(oracle, x))
    assert kernel_calls("sppf_pool") == (library is fused)


@pytest.mark.both_versions
@both
@in_both_modes
@pytest.mark.parametrize(("name", "arguments"), BLOCKS)
def test_block_equals_ultralytics(library, name, arguments, training, device, strict):
    compare_block(library, name, arguments, training, device)


@both
@pytest.mark.parametrize("scale", SCALES)
def test_c2psa_at_every_scale(library, scale, device, strict):
    channels, blocks = SCALES[scale]
    compare_block(library, "C2PSA", (channels, channels, blocks), True, device)


def test_hooked_positional_branch_is_called(device):
    attention, seen = fused.Attention(32, 2).to(device).eval(), []
    x = torch.randn(1, 32, 3, 4, device=device)
    expected = attention(x)
    attention.pe.bn.register_forward_hook(lambda *_: seen.append(True))
    assert_same(attention(x), expected)
    assert seen


def stock_head(channels, strides, *, legacy=False, xyxy=False, reg_max=16, end2end=False):
    head = type("Head", (StockDetect,), {"legacy": legacy, "xyxy": xyxy})(5, reg_max, end2end, channels)
    head.stride, head.end2end = torch.tensor(strides), end2end
    return randomise_norms(head)


def features_for(channels, levels, device):
    shrink = [2 ** (levels - 1 - index % levels) for index in range(len(channels))]
    return [
        torch.randn(2, width, scale, 2 * scale, device=device) for width, scale in zip(channels, shrink, strict=True)
    ]


@both
@in_both_modes
@pytest.mark.parametrize(
    ("strides", "options"),
    [
        ((8.0, 16.0, 32.0), {}),
        ((4.0, 8.0, 16.0, 32.0), {"legacy": True, "xyxy": True, "reg_max": 20}),
        ((64.0,), {"legacy": True, "reg_max": 1}),
        ((8.0, 16.0), {"legacy": True, "end2end": True}),
    ],
)
def test_head_equals_ultralytics(library, strides, options, training, device, strict):
    channels = [8 * (level + 1) for level in range(len(strides))]
    oracle = stock_head(channels, strides, **options).to(device).train(training)
    ours = library.Detect(5, channels, strides, **options).to(device).train(training)
    ours.load_state_dict(oracle.state_dict())
    features = features_for(channels, len(strides), device)
    assert_same(forward_and_backward(ours, features), forward_and_backward(oracle, features))
    assert bool(kernel_calls("dfl_decode")) == (library is fused and not training)


@both
def test_six_input_head_is_two_ordinary_heads(library, device):
    channels, strides = [8, 16, 24], (8.0, 16.0, 32.0)
    visible, infrared = (stock_head(channels, strides, legacy=True).to(device) for _ in range(2))
    renamed = {"cv2": "cv4", "cv3": "cv5", "dfl": "dfl_aux"}
    second = {renamed[name[:3]] + name[3:]: value for name, value in infrared.state_dict().items()}
    ours = library.Detect(5, 2 * channels, strides, auxiliary=True, legacy=True).to(device)
    ours.load_state_dict(visible.state_dict() | second)
    features = features_for(2 * channels, 3, device)
    assert_same(ours(features), {"one2many": visible(features[:3]), "auxiliary": infrared(features[3:])})
    ours.cv4.register_forward_hook(lambda *_: pytest.fail("the auxiliary branch ran at inference"))
    for inputs in (features, features[:3]):
        assert_same(ours.eval()(inputs), visible.eval()(features[:3]))


def test_detect_gives_the_boxes_of_decode_then_nms(device):
    head = randomise_norms(fused.Detect(5, [8, 16], (8, 16), legacy=True)).to(device).eval()
    for branch in head.cv3:
        torch.nn.init.normal_(branch[-1].bias), torch.nn.init.normal_(branch[-1].weight)
    features = features_for([8, 16], 2, device)
    with torch.no_grad():
        expected = ops.non_max_suppression(head(features)[0], conf_thres=0.3)
        boxes, counts = head.detect(features, conf_thres=0.3)[:2]
    assert counts.min() > 0
    assert_same([rows[:count] for rows, count in zip(boxes, counts, strict=True)], expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fused.Attention(30, 4), "num_heads.*30.*4"),
        (lambda: fused.C2PSA(64, 128), "c2.*64.*128"),
        (lambda: fused.Detect(3, [8, 16]), "ch: expected 3.*got 2"),
        (lambda: fused.Detect(3, [8], [8])([]), "features: expected 1 maps, got 0"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
