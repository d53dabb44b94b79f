"""Swapped heads and whole models, outside Ultralytics' trainer."""

import copy

import pytest
import torch
from torch import nn
from ultralytics.nn import tasks
from ultralytics.nn.modules.conv import Concat
from ultralytics.nn.modules.head import Detect
from ultralytics.utils.loss import v8DetectionLoss
from ultralytics.utils.tal import dist2bbox, make_anchors

from tests.support import OLDEST, assert_same, detection_model, kernel_calls, random_batch, randomise_norms, reasons
from yolo11_fast import accelerate, report, restore
from yolo11_fast.integration.modules import logits
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.graph_safety import forbid_host_sync

pytestmark = pytest.mark.both_versions


def pair(stock, **options):
    return accelerate(copy.deepcopy(randomise_norms(stock)), **options), stock


def loss_and_gradient(model, batch):
    loss, items = model(batch)
    loss.sum().backward()
    return loss, items, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def lone_head(head_class=Detect, channels=(8, 16)):
    head = head_class(nc=3, ch=channels)
    head.stride = torch.tensor([8.0, 16.0])
    return head.eval()


def features(device):
    return [torch.randn(2, 8, 4, 6, device=device), torch.randn(2, 16, 2, 3, device=device)]


def test_training_step_equals_stock_through_every_kernel(device, strict):
    ours, stock = pair(detection_model().to(device))
    batch = random_batch(device=device)
    assert_same(loss_and_gradient(ours, batch), loss_and_gradient(stock, batch), 1e-3)
    assert_same(dict(ours.state_dict()), dict(stock.state_dict()))
    assert all(kernel_calls(op) for op in ("psa_attention", "conv_bn_act", "sppf_pool", "detection_loss"))
    assert reasons(ours, "") == {None}


@pytest.mark.parametrize("channels", [1, 10])
def test_any_number_of_input_channels(channels, device):
    ours, stock = pair(detection_model(ch=channels).to(device))
    batch = random_batch(device=device, channels=channels)
    with dispatch.twins():
        assert_same(loss_and_gradient(ours, batch), loss_and_gradient(stock, batch), 1e-3)


@pytest.mark.parametrize(
    ("config", "model_class"),
    [
        ("yolo11n.yaml", tasks.DetectionModel),
        ("yolo11n-seg.yaml", tasks.SegmentationModel),
        ("yolo11n-pose.yaml", tasks.PoseModel),
        ("yolo11n-obb.yaml", tasks.OBBModel),
        ("yolov10n.yaml" if OLDEST else "yolo26n.yaml", tasks.DetectionModel),
    ],
)
def test_released_models_keep_their_outputs(config, model_class, device):
    ours, stock = pair(detection_model(config, model_class=model_class).to(device))
    assert reasons(ours, "attention") == reasons(ours, "pool") == {None}
    assert reasons(ours, "decode") == {
        "rotated boxes have no fused decode outside the loss" if "obb" in config else None
    }
    with dispatch.twins(), torch.no_grad():
        for training, size in ((True, (128, 160)), (False, (64, 96)), (False, (96, 64))):
            images = torch.rand(2, 3, *size, device=device)
            got, expected = ours.train(training)(images), stock.train(training)(images)
            if getattr(stock, "end2end", False) and not training:  # Its rows are ranked by nearly equal scores.
                got, expected = ((output[0][..., 4], output[1]) for output in (got, expected))
            assert_same(got, expected, 1e-3)


WITH_NECK = {
    "nc": 3,
    "backbone": [[-1, 1, "Conv", [16, 9, 8]], [-1, 1, "Conv", [16, 3, 2]]],
    "head": [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 0], 1, "Concat", [1]],
        [-1, 1, "C2f", [16]],
        [[4, 1], 1, "Detect", ["nc"]],
    ],
}


@pytest.mark.parametrize("training", [True, False])
def test_the_neck_is_written_in_place(training, device, strict):
    ours, stock = (model.train(training) for model in pair(detection_model(copy.deepcopy(WITH_NECK)).to(device)))
    images = random_batch(device=device)["img"].contiguous(memory_format=torch.channels_last)
    with torch.set_grad_enabled(training):
        assert_same(ours(images), stock(images), 1e-3)
        with forbid_host_sync() as trace:
            ours(images)
    assert trace and not [op for op, _ in trace if "upsample" in str(op)]


def double_result(owner, monkeypatch):
    original = owner.forward
    monkeypatch.setattr(owner, "forward", lambda *arguments: 2 * original(*arguments))


def of_kind(model, kind):
    return next(layer for layer in model.model if isinstance(layer, kind))


def halve_gradient(module, inputs, output):
    output.register_hook(lambda gradient: gradient / 2)


NECK_EDITS = {
    "Concat's class": lambda model, patch: double_result(Concat, patch),
    "Upsample's class": lambda model, patch: double_result(nn.Upsample, patch),
    "one Concat": lambda model, patch: double_result(of_kind(model, Concat), patch),
    "a level dropped": lambda model, patch: vars(model.model[-1]).update(f=[4], nl=1, stride=model.stride[:1]),
    "bilinear": lambda model, patch: setattr(of_kind(model, nn.Upsample), "mode", "bilinear"),
    "tensor hook": lambda model, patch: of_kind(model, nn.Upsample).register_forward_hook(halve_gradient),
}


@pytest.mark.parametrize("name", NECK_EDITS)
def test_an_edit_of_the_neck_takes_effect(name, device, monkeypatch):
    ours, stock = pair(detection_model(copy.deepcopy(WITH_NECK)).to(device))
    batch = random_batch(device=device)
    for model in (ours, stock):
        NECK_EDITS[name](model, monkeypatch)
    with dispatch.twins():
        assert_same(loss_and_gradient(ours, batch), loss_and_gradient(stock, batch), 1e-3)


def test_a_box_branch_that_writes_to_its_input_changes_the_class_branchs_too(device):
    ours, stock = pair(detection_model().to(device))
    batch = random_batch(device=device)
    for model in (ours, stock):
        model.model[-1].cv2[-1].insert(0, nn.ReLU(inplace=True))
    with dispatch.twins():
        assert_same(loss_and_gradient(ours, batch), loss_and_gradient(stock, batch), 1e-3)


def test_an_edit_of_all_convolutions_reaches_the_heads_last_ones(device, strict, monkeypatch):
    ours, stock = pair(detection_model().to(device))
    batch = random_batch(device=device)
    forward = nn.Conv2d.forward
    monkeypatch.setattr(nn.Conv2d, "forward", lambda conv, x: forward(conv, x) + 0.5)
    assert_same(loss_and_gradient(ours, batch), loss_and_gradient(stock, batch), 1e-3)


def test_head_concatenates_only_for_those_who_look(device, monkeypatch):
    model, batch, outputs, by_level = accelerate(detection_model().to(device)), random_batch(device=device), [], []
    real = logits.head_logits
    monkeypatch.setattr(logits, "head_logits", lambda *arguments: by_level.append(True) or real(*arguments))
    with dispatch.twins():
        expected = model(batch)
        assert by_level == [True]
        model.model[-1].register_forward_hook(lambda _, __, output: outputs.append(output))
        assert_same(model(batch), expected)
        assert_same(model.loss(batch, model(batch["img"])), expected)
    assert by_level == [True]
    assert isinstance(outputs[0][0] if OLDEST else outputs[0]["boxes"], torch.Tensor)


def test_edited_loss_method_gets_stocks_logits(device):
    class Regularised(tasks.DetectionModel):
        def loss(self, batch, preds=None):
            preds = self.forward(batch["img"])
            loss, items = super().loss(batch, preds)
            return loss + (preds[0] if OLDEST else preds["scores"]).square().mean(), items

    ours, stock = pair(detection_model(model_class=Regularised).to(device))
    batch = random_batch(device=device)
    with dispatch.twins():
        assert_same(loss_and_gradient(ours, batch), loss_and_gradient(stock, batch), 1e-3)


def test_a_loss_of_ones_own_keeps_its_arguments_and_its_way_of_making_the_criterion(device):
    class Weighted(tasks.DetectionModel):
        def loss(self, batch, preds=None, weight=1.0):
            if getattr(self, "criterion", None) is None:
                self.criterion = v8DetectionLoss(self, tal_topk=1)
            loss, items = super().loss(batch, preds)
            return weight * loss, items

    ours, stock = pair(detection_model(model_class=Weighted).to(device))
    batch = random_batch(device=device)
    with dispatch.twins():
        for _ in range(2):
            assert_same(ours(batch, weight=3.0), stock(batch, weight=3.0), 1e-3)
    assert dispatch.calls["detection_loss", dispatch.ASKED_FOR_TWIN]


def test_a_criterion_may_be_any_object(device):
    class Plain(tasks.DetectionModel):
        def init_criterion(self):
            return {"size": torch.norm}

        def loss(self, batch):
            self.criterion = self.init_criterion()
            return self.criterion["size"](self.model[0](batch["img"]))

    ours, stock = pair(detection_model(model_class=Plain).to(device))
    batch = random_batch(device=device)
    for _ in range(2):
        assert_same(ours(batch), stock(batch))
    assert not reasons(ours, "loss") and type(restore(ours)) is Plain


class Reading(v8DetectionLoss):
    strength = 0

    def __call__(self, preds, batch):
        loss, items = super().__call__(preds, batch)
        return loss + (self.strength and preds["scores"].mean()), items


class Peeking(tasks.DetectionModel):
    strength = 0

    def predict(self, *args, **kwargs):
        preds = super().predict(*args, **kwargs)
        return preds | {"scores": preds["scores"] * 2} if self.strength else preds


@pytest.mark.skipif(OLDEST, reason="its logits have no names")
@pytest.mark.parametrize("edited", [Reading, Peeking])
def test_users_code_gets_stocks_logits_when_it_begins_to_look(edited, device, monkeypatch):
    ours, stock = pair(detection_model(model_class=Peeking if edited is Peeking else tasks.DetectionModel).to(device))
    if edited is Reading:
        ours.criterion, stock.criterion = Reading(ours), Reading(stock)
    batch = random_batch(device=device)
    with dispatch.twins():
        for strength in (0, 1):
            monkeypatch.setattr(edited, "strength", strength)
            assert_same(ours(batch), stock(batch), 1e-3)


def test_neck_is_upsampled_outside_autocast_to_the_same_values(device, monkeypatch):
    ours, stock = (model.eval() for model in pair(detection_model("yolo11n.yaml").to(device)))
    real, autocast = nn.functional.interpolate, []

    def interpolate(*args, **kwargs):
        autocast.append(torch.is_autocast_enabled(device.type))
        return real(*args, **kwargs)

    monkeypatch.setattr(nn.functional, "interpolate", interpolate)
    x = torch.randn(1, 8, 3, 4, device=device, dtype=torch.float16)
    with torch.autocast(device.type, torch.float16):
        for layer in (11, 14):
            assert torch.equal(ours.model[layer](x), stock.model[layer](x).half())
    assert autocast == [False, True] * 2


def test_augmented_prediction(device):
    ours, stock = (model.eval() for model in pair(detection_model().to(device)))
    images = torch.rand(1, 3, 64, 64, device=device)
    with dispatch.twins(), torch.no_grad():
        assert_same(ours(images, augment=True)[0], stock(images, augment=True)[0])


def test_lone_head_decodes_with_the_kernel_and_follows_its_strides(device):
    ours, stock = pair(lone_head().to(device), skip=["norm"])
    maps = features(device)
    for factor in (1, 2):
        for head in (ours, stock):
            head.stride.mul_(factor)
            head.shape = None
        assert_same(ours(list(maps)), stock(list(maps)))
    assert kernel_calls("dfl_decode") >= 2


def test_head_passes_through_torch_compile_whole(device):
    ours, stock = pair(lone_head().to(device), skip=["norm"])
    maps = features(device)
    assert_same(torch.compile(ours, fullgraph=True, backend="aot_eager")(list(maps)), stock(list(maps)))


class SixInputs(nn.Module):
    """As forks for visible plus infrared have it: a second pair of branches, and the decode inside `forward`."""

    dynamic, shape, reg_max = False, None, 16

    def __init__(self, nc, ch):
        super().__init__()
        plain = Detect(nc=nc, ch=ch)
        self.nc, self.nl, self.cv2, self.cv3, self.dfl = nc, plain.nl, plain.cv2, plain.cv3, plain.dfl
        self.cv4, self.cv5, self.dfl_aux = copy.deepcopy((self.cv2, self.cv3, self.dfl))

    def forward(self, x):
        branches = zip(
            [*self.cv2, *self.cv4], [*self.cv3, *self.cv5], x if self.training else x[: self.nl], strict=False
        )
        maps = [torch.cat((boxes(level), scores(level)), 1) for boxes, scores, level in branches]
        if self.training:
            return maps
        flat = torch.cat([level.flatten(2) for level in maps], 2)
        self.anchors, self.strides = (grid.T for grid in make_anchors(maps, self.stride))
        boxes = dist2bbox(self.dfl(flat[:, :64].contiguous()), self.anchors, dim=1) * self.strides
        return torch.cat((boxes, flat[:, 64:].sigmoid()), 1), maps


def test_six_input_head_of_a_fork(device):
    ours, stock = pair(lone_head(SixInputs).to(device), skip=["norm"], trust=["decode"])
    maps = features(device) + features(device)
    for training in (False, True):
        assert_same(ours.train(training)(maps), stock.train(training)(maps))
    assert kernel_calls("dfl_decode")


@pytest.mark.parametrize(
    "edit",
    [
        lambda head: head.dfl.register_forward_hook(lambda _, __, distances: 2 * distances),
        lambda head: setattr(head, "decode_bboxes", lambda distances, *_: distances),
        lambda head: setattr(
            head.dfl, "__class__", type("Wider", (type(head.dfl),), {"forward": lambda _, x: x[:, :4]})
        ),
    ],
    ids=["hook", "replaced method", "another dfl"],
)
def test_decode_edited_after_accelerate_runs_stock(edit, device):
    ours, stock = pair(lone_head().to(device), skip=["norm"])
    maps = features(device)
    ours(list(maps)), edit(ours), edit(stock)
    assert_same(ours(list(maps)), stock(list(maps)))
    assert None not in reasons(ours, "decode")


def test_the_head_keeps_the_anchors_of_its_latest_call_and_follows_an_edit_of_them(device):
    ours, stock = pair(lone_head().to(device), skip=["norm"])
    for repeats in (1, 2, 1):
        maps, bins = [level.repeat(1, 1, repeats, 1) for level in features(device)], torch.randn(2, 64, 30 * repeats)
        for head in (ours, stock):
            head(list(maps))
        by_hand = (h.decode_bboxes(h.dfl(bins.to(device)), h.anchors[None]) * h.strides for h in (ours, stock))
        assert_same(*by_hand)
    assert kernel_calls("dfl_decode") >= 3
    for head in (ours, stock):
        head.anchors += 3
    assert_same(ours(list(maps)), stock(list(maps)))


def test_a_replaced_helper_of_the_decode_takes_effect(device, monkeypatch):
    ours, stock = pair(lone_head().to(device), skip=["norm"])
    maps = features(device)
    ours(list(maps))
    monkeypatch.setattr("ultralytics.nn.modules.head.dist2bbox", lambda *args, **kwargs: dist2bbox(*args, **kwargs) + 1)
    assert_same(ours(list(maps)), stock(list(maps)))
    assert "dist2bbox" in reasons(ours, "decode").pop()


def test_edited_scores_are_left_alone():
    class Calibrated(Detect):
        def _inference(self, x):
            predictions = super()._inference(x)
            predictions[:, 4:] *= 0.99
            return predictions

    ours, stock = pair(lone_head(Calibrated), skip=["norm"])
    maps = features("cpu")
    with dispatch.twins():
        assert_same(ours(list(maps))[0][:, 4:], stock(list(maps))[0][:, 4:])
    assert "decode" in str(report(ours))


def test_writes_through_data_to_the_bins_and_strides_take_effect_on_the_kernel(device, strict):
    ours, stock = pair(lone_head().to(device))
    with torch.no_grad():
        for rows in (1, 2):
            levels = [level.repeat(1, 1, rows, 1) for level in features(device)]
            assert_same(ours(list(levels))[0], stock(list(levels))[0])
            for head in (ours, stock):
                head.dfl.conv.weight.data.square_(), head.stride.data.mul_(2)
    assert reasons(ours, "decode") == {None} and kernel_calls("dfl_decode") >= 2
