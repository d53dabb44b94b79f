"""Matching against Ultralytics' own, image by image."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ultralytics.engine.validator import BaseValidator
from ultralytics.utils.metrics import box_iou

from yolo11_fast import ops
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.predictions import labels_and_detections

THRESHOLDS = torch.linspace(0.5, 0.95, 10)


def by_ultralytics(detections, labels, images):
    correct = torch.zeros(len(detections), len(THRESHOLDS), dtype=torch.bool)
    for image in range(images):
        rows, truth = detections[:, 0] == image, labels[labels[:, 0] == image]
        iou = box_iou(truth[:, 2:], detections[rows, 2:])
        validator = SimpleNamespace(iouv=THRESHOLDS)
        correct[rows] = BaseValidator.match_predictions(validator, detections[rows, 1], truth[:, 1], iou)
    return correct


@given(seed=st.integers(0, 999), count=st.sampled_from([5, 1, 40]), grid=st.sampled_from([1e-3, 40]))
def test_equals_ultralytics_in_any_order_of_rows(device, seed, count, grid):
    """On a coarse grid, IoUs tie and meet thresholds exactly. The third image is padding."""
    torch.manual_seed(seed)
    tables = [table[torch.randperm(len(table))] for table in labels_and_detections(3, count, 12, torch.device("cpu"))]
    for table in tables:
        table[:, 2:] = (table[:, 2:] / grid).round() * grid
    labels, detections = tables
    expected = by_ultralytics(detections, labels, 2)
    for mode in (dispatch.strict, dispatch.twins):
        with mode():
            got = ops.match_detections(detections.to(device), labels.to(device), THRESHOLDS.to(device), 2)
        assert torch.equal(got.cpu(), expected)


def test_a_duplicate_falls_back_on_its_second_best_label_only_where_the_best_is_taken(device, strict):
    labels = torch.tensor([[0.0, 0, 0, 0, 100, 10], [0, 0, 0, 0, 62, 10]], device=device)
    detections = torch.tensor([[0.0, 0, 0, 0, 120, 10], [0, 0, 0, 0, 100, 10]], device=device)
    correct = ops.match_detections(detections, labels, torch.tensor([0.6, 0.7, 0.9], device=device), 1)
    assert correct.tolist() == [[True, True, False], [True, False, True]]


@pytest.mark.parametrize(("detections", "labels", "images"), [(0, 3, 1), (3, 0, 1), (3, 3, 0)])
def test_nothing_to_match(detections, labels, images, device, strict):
    row = torch.tensor([0.0, 0, 0, 0, 1, 1], device=device)
    correct = ops.match_detections(row.expand(detections, 6), row.expand(labels, 6), THRESHOLDS.to(device), images)
    assert correct.shape == (detections, 10) and not correct.any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("detections", torch.zeros(2, 5)),
        ("labels", torch.zeros(6)),
        ("iou_thresholds", torch.zeros(())),
        ("images", -1),
    ],
)
def test_bad_arguments_are_named(name, value):
    arguments = {"detections": torch.zeros(2, 6), "labels": torch.zeros(2, 6), "iou_thresholds": THRESHOLDS}
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        ops.match_detections(**arguments | {"images": 1, name: value})
