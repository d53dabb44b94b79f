"""The swapped validator gives stock's metrics, confusion matrix and files, on predictions that score well."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ultralytics.engine.validator import BaseValidator
from ultralytics.models import yolo
from ultralytics.models.yolo.detect import DetectionValidator, val
from ultralytics.utils import metrics
from ultralytics.utils import ops as stock_ops

from tests.integration.inference.support import HALF, SAME_LAYOUT, assert_equal, device_argument, network
from tests.support import causes_of, kernel_calls
from yolo11_fast import ops
from yolo11_fast.guard.verdict import Checks
from yolo11_fast.integration.inference import check
from yolo11_fast.integration.inference import validating as validator_swap
from yolo11_fast.integration.notes import notes_of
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
        arguments = usual | SAME_LAYOUT | {"device": device_argument(device), "mode": "val", **overrides}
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
    assert min(map(kernel_calls, ("non_max_suppression", "match_detections"))) >= len(ours.dataloader)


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
        np.testing.assert_allclose(got, expected, atol=1.1e-3)  # A GPU scales the labels' boxes by a reciprocal.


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
    assert (
        "Lenient.match_predictions is not known code" in causes_of(ours)["matching"] and causes_of(ours)["NMS"] is None
    )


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


def test_visualize_keeps_stocks_matching(pair):
    stock, ours = pair(plots=True, visualize=True)
    assert_same_metrics(stock, ours)
    assert "visualize" in causes_of(ours)["matching"] and any(ours.save_dir.glob("visualizations/*"))


VALIDATORS = {
    "detect": DetectionValidator,
    "segment": yolo.segment.SegmentationValidator,
    "pose": yolo.pose.PoseValidator,
    "obb": yolo.obb.OBBValidator,
}


@pytest.fixture
def side_by_side(pair, data_for):
    """Validates a random network twice, at thresholds so low that it scores, and compares all that was recorded."""

    def validate(task, *, cls=None, before_batch=lambda validator: None, **overrides):
        options = {"data": str(data_for(task)), "task": task, "batch": 2, "max_det": 30, "conf": 0.3, **overrides}
        model, recorded = network(task), []
        for validator in (validators := pair(cls or VALIDATORS[task], **options)):
            validator.iouv = torch.linspace(0.01, 0.2, 10)
            validator.plot_val_samples = validator.plot_predictions = lambda *_: None
            validator.add_callback("on_val_batch_start", before_batch)

            def record(validator=validator, get_stats=validator.get_stats):
                statistics = validator.stats or validator.metrics.stats
                recorded.append({name: [*map(torch.as_tensor, parts)] for name, parts in statistics.items()})
                return get_stats()

            validator.get_stats = record
            validator.results = validator(model=copy.deepcopy(model))
        stock, ours = validators
        assert_equal(recorded[1], recorded[0])
        assert ours.results == stock.results and ours.seen == stock.seen
        np.testing.assert_array_equal(ours.confusion_matrix.matrix, stock.confusion_matrix.matrix)
        return ours, {name: torch.cat(parts) for name, parts in recorded[1].items() if name.startswith("tp")}

    return validate


@pytest.mark.both_versions
@pytest.mark.parametrize(
    ("task", "overrides", "kernels"),
    [
        ("detect", {"plots": True}, ["match_detections"]),
        ("segment", {"plots": True}, ["masks_from_prototypes", "pack_masks", "match_masks"]),
        ("segment", {"overlap_mask": False, "single_cls": True, "mask_ratio": 2}, ["match_masks"]),
        ("pose", {"plots": True, "save_txt": True}, ["match_keypoints"]),
        ("obb", {"plots": True}, ["match_detections"]),
        ("segment", HALF, ["match_masks"]),
    ],
    ids=str,
)
def test_each_task_records_what_stock_does(task, overrides, kernels, side_by_side):
    ours, flags = side_by_side(task, before_batch=lambda one: setattr(one, "sigma", 2.0), **overrides)
    assert all(part.any() and not part.all() for part in flags.values())
    assert all(verdict for part, verdict in notes_of(ours).items() if part != "inference graph"), causes_of(ours)
    assert all(kernel_calls(op) >= 2 for op in ("non_max_suppression", *kernels))


@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_other_tasks_with_a_batch_without_labels_and_one_without_detections(task, side_by_side, tmp_path):
    data = generate_dataset(tmp_path / task, task=task, train=1, val=4, size=64)
    for labels in sorted(data.parent.glob("labels/val/*"))[:2]:
        labels.write_text("")

    def before_batch(validator):
        validator.args.conf = 1.0 if validator.seen else 0.3

    ours, flags = side_by_side(task, data=str(data), rect=False, overlap_mask=False, before_batch=before_batch)
    assert notes_of(ours)["matching"] and len(flags["tp"]) and not flags["tp"].any()


@pytest.mark.both_versions
@pytest.mark.parametrize(
    ("task", "owner", "name", "edit"),
    [
        ("detect", val, "box_iou", tolerant_of_tiny_boxes),
        ("detect", BaseValidator, "match_predictions", best_overlap_first),
        ("segment", stock_ops, "crop_mask", lambda masks, boxes: masks),
    ],
)
def test_an_edit_between_two_batches_takes_effect(task, owner, name, edit, side_by_side, monkeypatch):
    original, states = getattr(owner, name), []

    def before_batch(validator):
        states.append(dict(notes_of(validator)))
        monkeypatch.setattr(owner, name, edit if validator.seen else original)

    ours, _ = side_by_side(task, before_batch=before_batch)
    assert all(verdict for part, verdict in states[-1].items() if part != "inference graph")
    assert any(name in cause for cause in causes_of(ours).values() if cause)


def test_a_copy_of_the_loop_that_is_wrapped_later_does_not_pass_for_the_one_beneath(side_by_side):
    loop = DetectionValidator.update_metrics

    class Pasted(DetectionValidator):
        update_metrics = loop

    def first_image_only(self, preds, batch):
        loop(self, preds[:1], batch)

    def before_batch(validator):
        Pasted.update_metrics = first_image_only if validator.seen else loop

    ours, _ = side_by_side("detect", cls=Pasted, before_batch=before_batch)
    assert ours.seen == 3 and causes_of(ours)["matching"] == "its update_metrics has been replaced"


def test_code_of_ones_own_gets_its_tensors_on_the_device(side_by_side, device):
    calls = {}

    class Exporting(DetectionValidator):
        def pred_to_json(self, predn, pbatch):
            calls.setdefault(self, []).append((self.seen, predn["bboxes"], pbatch["bboxes"]))

        def init_metrics(self, model):
            super().init_metrics(model)
            self.confusion_matrix.process_batch = lambda pred, *_, **__: calls.setdefault(self, []).append(pred)

    ours, _ = side_by_side("detect", cls=Exporting, save_json=True, plots=True)
    assert_equal(*calls.values())
    assert notes_of(ours)["matching"] and calls[ours][1][1].device == device


def test_masks_that_a_subclass_changes_are_matched_as_changed(side_by_side):
    def changing(change):
        class Changing(VALIDATORS["segment"]):
            def postprocess(self, preds):
                return [pred | {"masks": change(pred["masks"])} for pred in super().postprocess(preds)]

        return causes_of(side_by_side("segment", cls=Changing)[0])["matching"]

    assert changing(lambda masks: 1 - masks) is None
    assert changing(lambda masks: 0.4 * masks) == "a mask has other values than 0 and 1"


def test_a_faulty_kernel_is_found_before_the_first_batch(side_by_side, monkeypatch, caplog):
    real = ops.match_keypoints
    monkeypatch.setattr(ops, "match_keypoints", lambda *args, **kwargs: real(*args, **kwargs) & False)
    monkeypatch.setattr(check, "on_devices", Checks())
    side_by_side("pose")
    assert caplog.text.count("matching runs as stock") == 1
