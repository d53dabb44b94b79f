"""The swapped validator gives stock's metrics, confusion matrix and files, on predictions that score well."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ultralytics.engine.validator import BaseValidator
from ultralytics.models import yolo
from ultralytics.models.yolo.detect import DetectionValidator, val
from ultralytics.utils import metrics

from tests.integration.inference.support import device_argument, network
from tests.support import OLDEST, causes_of, kernel_calls
from yolo11_fast import ops
from yolo11_fast.integration.inference import validating as validator_swap
from yolo11_fast.integration.swap import as_stock
from yolo11_fast.integration.validator import accelerate_validator
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.shapes_dataset import generate_dataset


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Seven validation images, one of them without labels."""
    path = generate_dataset(tmp_path_factory.mktemp("shapes"), train=1, val=7, size=64)
    (path.parent / "labels/val/000002.txt").write_text("")
    return path


def near_the_labels(batch, classes, copies=3):
    """Each label several times, with jitter and some wrong classes. The last image gets no prediction."""
    generator = torch.Generator().manual_seed(len(batch["cls"]))
    (images, _, height, width), anchors = batch["img"].shape, copies * len(batch["cls"]) + 7
    image, label, boxes = (batch[name].cpu().repeat_interleave(copies, 0) for name in ("batch_idx", "cls", "bboxes"))
    boxes = boxes * torch.tensor([width, height, width, height])
    boxes += 0.08 * boxes[:, 2:].repeat(1, 2) * torch.randn(boxes.shape, generator=generator)
    label = (label[:, 0].long() + (torch.rand(len(label), generator=generator) < 0.15)) % classes
    prediction, anchor = torch.zeros(images, 4 + classes, anchors), torch.arange(len(label))
    prediction[image.long(), :4, anchor] = (4 * boxes).round() / 4  # Stock's class offset keeps these exact.
    prediction[image.long(), 4 + label, anchor] = torch.rand(len(label), generator=generator)
    prediction[-1] = 0
    return prediction.to(batch["img"].device)


def run(validator, *, scripted=True, model=None):
    """Validate. If `scripted`, the network's predictions are replaced by ones made from the labels."""
    model = network() if model is None else model
    if scripted:
        latest, preprocess = {}, validator.preprocess
        validator.preprocess = lambda batch: latest.update(preprocess(batch)) or dict(latest)
        model.register_forward_hook(lambda _, __, output: near_the_labels(latest, len(model.names)) if latest else None)
    return validator(model=model)


@pytest.fixture
def pair(shapes, device, tmp_path, monkeypatch):
    """Builds a stock validator and a swapped one. Charts take seconds and follow from the numbers, so none is drawn."""
    for owner, name in (
        (metrics, "plot_pr_curve"),
        (metrics, "plot_mc_curve"),
        (metrics.ConfusionMatrix, "plot"),
        (DetectionValidator, "eval_json"),
    ):
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: args[-1])

    def build(cls=DetectionValidator, **overrides):
        usual = {"data": str(shapes), "imgsz": 64, "batch": 4, "workers": 0, "plots": False, "rect": True}
        arguments = usual | {"device": device_argument(device), "channels_last": False, "mode": "val", **overrides}
        stock, ours = (cls(save_dir=tmp_path / name, args=dict(arguments)) for name in ("stock", "ours"))
        accelerate_validator(ours)
        accelerate_validator(ours)
        return stock, ours

    return build


def assert_same_metrics(stock, ours, **options):
    expected, got = run(stock, **options), run(ours, **options)
    assert got == expected
    assert ours.metrics.box.image_metrics == stock.metrics.box.image_metrics
    np.testing.assert_array_equal(ours.metrics.box.all_ap, stock.metrics.box.all_ap)
    np.testing.assert_array_equal(ours.confusion_matrix.matrix, stock.confusion_matrix.matrix)
    return got


@pytest.mark.parametrize("overrides", [{}, {"single_cls": True}, {"max_det": 4, "batch": 7, "rect": False}], ids=str)
def test_metrics_and_confusion_matrix_are_stocks(overrides, pair):
    stock, ours = pair(plots=True, **overrides)
    results = assert_same_metrics(stock, ours)
    assert 0.2 < results["metrics/mAP50(B)"] < 0.95 and ours.confusion_matrix.matrix.trace() > 5
    assert causes_of(ours)["NMS"] is None and causes_of(ours)["matching"] is None
    assert kernel_calls("non_max_suppression") == len(ours.dataloader) <= kernel_calls("match_detections")


def test_json_and_text_files_are_stocks(pair):
    stock, ours = pair(save_json=True, save_txt=True, save_conf=True)
    assert_same_metrics(stock, ours)

    def numbers(validator):
        detections = json.loads((validator.save_dir / "predictions.json").read_text())
        return [
            [[row["image_id"], row["category_id"], row["score"], *row["bbox"]] for row in detections],
            [[row["image_id"], row["category_id"], *row["bbox"]] for row in validator.gdict["annotations"]],
            np.concatenate([np.loadtxt(path, ndmin=2) for path in sorted(validator.save_dir.glob("labels/*"))]),
        ]

    for got, expected in zip(numbers(ours), numbers(stock), strict=True):
        assert len(got) > 10
        np.testing.assert_allclose(got, expected, atol=1.1e-3)  # A GPU scales boxes by a reciprocal.


def test_a_batch_is_one_transfer_and_no_matching_by_image(pair, monkeypatch):
    _, ours = pair()
    with dispatch.twins():
        run(ours)
        batch = ours.preprocess(next(iter(ours.dataloader)))
        preds = ours.postprocess(near_the_labels(batch, 3))
        monkeypatch.setattr(val, "box_iou", None)
        sizes, cpu = [], torch.Tensor.cpu
        monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: sizes.append(tensor.numel()) or cpu(tensor))
        with monkeypatch.context() as patch:
            patch.setattr(DetectionValidator, "update_metrics", lambda *_: None)
            ours.update_metrics(preds, batch)
        assert len(sizes) == 1
        ours.update_metrics(preds, batch)
    assert len(ours.metrics.stats["tp"]) == 4


def test_a_batch_without_labels_or_detections(pair, shapes, tmp_path):
    empty = generate_dataset(tmp_path / "empty", train=1, val=2, size=64)
    for labels in empty.parent.glob("labels/val/*"):
        labels.write_text("")
    stock, ours = pair(data=str(empty), conf=1.0)
    assert_same_metrics(stock, ours, scripted=False)
    assert causes_of(ours)["matching"] is None and ours.seen == 2


def test_validation_inside_training_is_swapped_but_not_captured(pair, device):
    def trainer_of(validator):
        model = network().to(device)
        model.loss = lambda batch, preds: (None, {})
        return SimpleNamespace(
            **{"device": device, "data": validator.data, "amp": False, "loss_items": {}, "world_size": 1},
            **{"epoch": 0, "epochs": 2, "stopper": SimpleNamespace(possible_stop=False)},
            ema=SimpleNamespace(ema=model),
            label_loss_items=lambda *_, **__: {},
        )

    stock, ours = pair(iou=0.9)
    with as_stock():
        assert_same_metrics(stock, ours, scripted=False)
    assert not dispatch.calls
    trainer = trainer_of(stock)
    assert ours(trainer) == stock(trainer)
    assert ours.metrics.box.image_metrics == stock.metrics.box.image_metrics
    assert kernel_calls("match_detections") and "training" in causes_of(ours)["inference graph"]


def test_a_long_validation_replays_the_network(place, pair, monkeypatch):
    monkeypatch.setattr(validator_swap, "REPLAYS_TO_PAY_OFF", 2)
    stock, ours = pair(batch=1, rect=False, max_det=20)
    model = network()
    with dispatch.twins():
        assert_same_metrics(stock, ours, scripted=False, model=model)
    assert causes_of(ours) == {"NMS": None, "matching": None, "inference graph": None}


def test_a_subclass_that_scores_its_own_way_keeps_it(pair):
    class Lenient(DetectionValidator):
        def match_predictions(self, pred_classes, true_classes, iou):
            return super().match_predictions(pred_classes, true_classes, iou.sqrt())

    stock, ours = pair(Lenient)
    assert_same_metrics(stock, ours)
    assert causes_of(ours)["matching"] == "Lenient has its own match_predictions" and causes_of(ours)["NMS"] is None


def test_a_subclass_that_wraps_the_steps_is_accelerated_beneath(pair):
    class Wrapping(DetectionValidator):
        def postprocess(self, preds):
            return [{name: values[1:] for name, values in pred.items()} for pred in super().postprocess(preds)]

        def update_metrics(self, preds, batch):
            self.iouv = torch.linspace(0.3, 0.75, 10)
            super().update_metrics(preds, batch)

    stock, ours = pair(Wrapping)
    assert_same_metrics(stock, ours)
    assert causes_of(ours)["matching"] is None and causes_of(ours)["NMS"] is None


def tolerant_of_tiny_boxes(labels, boxes):
    grow = torch.tensor([-0.5, -0.5, 0.5, 0.5], device=boxes.device)
    return metrics.box_iou(labels + grow, boxes + grow)


def best_overlap_first(self, pred_classes, true_classes, iou, match=BaseValidator.match_predictions):
    order = iou.amax(0).argsort(descending=True)
    return match(self, pred_classes[order], true_classes, iou[:, order])[order.argsort().cpu()]


@pytest.mark.parametrize(
    "edit", [(val, "box_iou", tolerant_of_tiny_boxes), (BaseValidator, "match_predictions", best_overlap_first)]
)
def test_a_forks_edit_is_found_by_the_probe(edit, pair, monkeypatch):
    monkeypatch.setattr(*edit)
    stock, ours = pair()
    assert_same_metrics(stock, ours)
    assert "other rules" in causes_of(ours)["matching"]


def test_a_faulty_kernel_is_found_on_the_first_batch(pair, monkeypatch, caplog):
    real = ops.match_detections
    monkeypatch.setattr(ops, "match_detections", lambda *args: real(*args) & dispatch.is_on(dispatch.Mode.TWINS))
    assert_same_metrics(*pair())
    assert caplog.text.count("matching runs as stock") == 1


def test_visualize_keeps_stocks_matching(pair):
    stock, ours = pair(plots=True, visualize=True)
    assert_same_metrics(stock, ours)
    assert "visualize" in causes_of(ours)["matching"] and any(ours.save_dir.glob("visualizations/*"))


@pytest.mark.parametrize(
    ("task", "cls"), [("segment", yolo.segment.SegmentationValidator), ("pose", yolo.pose.PoseValidator)]
)
def test_other_tasks_get_the_nms_and_keep_their_matching(task, cls, pair, tmp_path):
    data = generate_dataset(tmp_path / task, train=1, val=2, size=64)
    data.write_text(json.dumps(json.loads(data.read_text()) | ({"kpt_shape": [2, 3]} if task == "pose" else {})))
    for labels in data.parent.glob("labels/*/*"):
        labels.write_text("0 .5 .5 .9 .9 .3 .3 2 .6 .6 2\n" if task == "pose" else "0 .1 .1 .9 .1 .9 .9 .1 .9\n")
    stock, ours = pair(cls, data=str(data), task=task, max_det=20)
    assert_same_metrics(stock, ours, scripted=False, model=network(task))
    assert kernel_calls("non_max_suppression") and "has its own" in causes_of(ours)["matching"]


@pytest.mark.both_versions
@pytest.mark.skipif(not OLDEST, reason="needs Ultralytics 8.3.0")
def test_old_validator_is_left_alone_with_a_reason(tmp_path):
    validator = DetectionValidator(save_dir=tmp_path)
    accelerate_validator(validator)
    assert type(validator) is DetectionValidator and "in this Ultralytics" in causes_of(validator)["matching"]
