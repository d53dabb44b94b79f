"""Matching against Ultralytics' own, image by image."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ultralytics.engine.validator import BaseValidator
from ultralytics.models.yolo import obb, pose, segment
from ultralytics.utils.metrics import OKS_SIGMA, batch_probiou, box_iou, kpt_iou, mask_iou
from ultralytics.utils.ops import process_mask, xyxy2xywh

from tests.launches import watch
from tests.support import OLDEST
from yolo11_fast import ops
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.graph_safety import forbid_host_sync
from yolo11_fast.verify.predictions import crowded_predictions, keypoints_of, labels_and_detections, masks_of, turned

THRESHOLDS = torch.linspace(0.5, 0.95, 10)
CPU = torch.device("cpu")
MASK_SIZE, IMAGE_SIZE = (30, 40), (360, 480)


def by_ultralytics(detections, labels, images, similarity):
    """`similarity` takes the rows of an image's labels and of its detections."""
    correct = torch.zeros(len(detections), len(THRESHOLDS), dtype=torch.bool)
    for image in range(images):
        rows, truth = detections[:, 0] == image, labels[:, 0] == image
        classes = (detections[rows, 1], labels[truth, 1])
        correct[rows] = BaseValidator.match_predictions(
            SimpleNamespace(iouv=THRESHOLDS), *classes, similarity(truth, rows)
        )
    return correct


def assert_matches(expected, op, detections, labels, images, *extras, device, **options):
    """By the rule of the installed Ultralytics, with the kernel's programs in either order, and with the twin."""
    tables = [table.to(device) for table in (detections, labels, THRESHOLDS)]
    for mode, reverse in ((dispatch.strict, False), (dispatch.strict, True), (dispatch.twins, False)):
        with mode(), watch(reverse=reverse):
            got = op(*tables, images, *extras, fall_back=not OLDEST, **options)
        assert torch.equal(got.cpu(), expected)


@pytest.mark.both_versions
@given(seed=st.integers(0, 999), count=st.sampled_from([5, 1, 70]), grid=st.sampled_from([1e-3, 40]))
def test_boxes_equal_ultralytics_in_any_order_of_rows(device, seed, count, grid):
    """On a coarse grid, IoUs tie and meet thresholds exactly. The third image is padding."""
    torch.manual_seed(seed)
    labels, detections = (
        table[torch.randperm(len(table))] for table in labels_and_detections(3, count, 40, CPU, room=60)[:2]
    )
    if not OLDEST:  # Its ties are left to an unstable sort.
        for table in (labels, detections):
            table[:, 2:] = (table[:, 2:] / grid).round() * grid
    expected = by_ultralytics(
        detections, labels, 2, lambda truth, rows: box_iou(labels[truth, 2:], detections[rows, 2:])
    )
    assert_matches(expected, ops.match_detections, detections, labels, 2, device=device)


@pytest.mark.both_versions
def test_rotated_boxes_equal_ultralytics(device):
    labels, detections = turned(*labels_and_detections(2, 40, 60, CPU, room=60))
    expected = by_ultralytics(
        detections, labels, 2, lambda truth, rows: batch_probiou(labels[truth, 2:], detections[rows, 2:])
    )
    assert_matches(expected, ops.match_detections, detections, labels, 2, rotated=True, device=device)
    assert 0 < expected[:, -1].sum() < expected[:, 0].sum()


@pytest.mark.both_versions
@pytest.mark.parametrize("values", [2, 3])
def test_keypoints_equal_ultralytics(device, values):
    """One label has no visible keypoint, and one no area. Two nearly coincide, so that detections fall back."""
    labels, detections, stems = labels_and_detections(2, 18, 50, CPU)
    truth, found = keypoints_of(labels, stems, 17)
    truth[0, :, 2], labels[1, 4], labels[3], truth[3] = 0, labels[1, 2], labels[2], truth[2] + torch.tensor([1, 1, 0])
    areas, found = 0.53 * xyxy2xywh(labels[:, 2:])[:, 2:].prod(1), found[..., :values]
    expected = by_ultralytics(
        detections, labels, 2, lambda own, rows: kpt_iou(truth[own], found[rows], areas[own], OKS_SIGMA)
    )
    extras = [tensor.to(device) for tensor in (found, truth, torch.tensor(OKS_SIGMA))]
    assert_matches(expected, ops.match_keypoints, detections, labels, 2, *extras, device=device)
    assert 0 < expected[:, -1].sum() < expected[:, 0].sum()


@pytest.mark.both_versions
def test_masks_equal_ultralytics(device, strict):
    """One label is empty, and two are the same but for a row."""
    labels, detections, stems = labels_and_detections(2, 12, 50, CPU, room=60)
    prototypes, coefficients, truth = masks_of(labels, stems, 2, MASK_SIZE, IMAGE_SIZE)
    truth[0], labels[3], truth[3], truth[3, 10] = 0, labels[2], truth[2], 0
    parts = zip(prototypes, coefficients.chunk(2), detections[:, 2:].chunk(2), strict=True)
    found = torch.cat([process_mask(*part, IMAGE_SIZE) for part in parts]).float()
    expected = by_ultralytics(
        detections, labels, 2, lambda own, rows: mask_iou(truth[own].flatten(1).float(), found[rows].flatten(1))
    )
    packed = [ops.pack_masks(masks.float().to(device)) for masks in (found, truth)]
    assert_matches(expected, ops.match_masks, detections, labels, 2, *packed, device=device)
    assert 0 < expected[:, -2].sum() < expected[:, 0].sum()


def validator_of(kind, task, device, **settings):
    validator = kind.__new__(kind)
    options = {
        "conf": 0.001,
        "iou": 0.7,
        "single_cls": False,
        "agnostic_nms": False,
        "max_det": 30,
        "overlap_mask": True,
    }
    validator.args = SimpleNamespace(task=task, **options)
    vars(validator).update(nc=15, end2end=False, iouv=THRESHOLDS, niou=10, device=device, **settings)
    return validator


@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_a_batch_gets_the_flags_of_stock_validators_without_a_host_read(task, device, strict):
    """From the network's output on. The labels are some of stock's own detections, moved a little."""
    extra, rotated = {"segment": 32, "pose": 51, "obb": 1}[task], task == "obb"
    prediction = crowded_predictions(2, 150, 15, 200, 0.001, extra=extra, rotated=rotated, device=device)
    prototypes = torch.nn.functional.interpolate(torch.randn(2, 32, 5, 5, device=device), (160, 160), mode="bilinear")
    kind = {"segment": segment.SegmentationValidator, "pose": pose.PoseValidator, "obb": obb.OBBValidator}[task]
    stock = validator_of(kind, task, device, process=process_mask, kpt_shape=(17, 3), sigma=OKS_SIGMA)
    found = stock.postprocess([prediction, prototypes] if task == "segment" else prediction)

    chosen = {name: torch.cat([image[name][:12:2] for image in found]) for name in found[0]}
    boxes = chosen["bboxes"] if rotated else xyxy2xywh(chosen["bboxes"])
    boxes = torch.column_stack((boxes[:, :4] * (1 + 0.02 * torch.randn_like(boxes[:, :4])) / 640, boxes[:, 4:]))
    batch = {"batch_idx": torch.arange(2.0, device=device).repeat_interleave(6), "cls": chosen["cls"][:, None]}
    batch |= {"bboxes": boxes, "img": torch.empty(2, 0, 640, 640)}
    batch |= dict.fromkeys(("ori_shape", "ratio_pad", "im_file"), (None, None))
    if task == "segment":
        numbers = torch.arange(1.0, 7, device=device)[:, None, None]
        batch["masks"] = (chosen["masks"].roll(1, 2).unflatten(0, (2, 6)) * numbers).amax(1)
    elif task == "pose":
        batch["keypoints"] = (chosen["keypoints"] + 5 * torch.randn_like(chosen["keypoints"])) / 640
    prepared = [stock._prepare_batch(image, batch) for image in range(2)]
    expected = [stock._process_batch(*image) for image in zip(found, prepared, strict=True)]

    labels = torch.column_stack((batch["batch_idx"], batch["cls"], torch.cat([image["bboxes"] for image in prepared])))
    thresholds, sigmas = THRESHOLDS.to(device), torch.tensor(OKS_SIGMA, device=device)
    with forbid_host_sync():
        padded = ops.padded_non_max_suppression(
            prediction, 0.001, 0.7, multi_label=True, max_det=30, nc=15, rotated=rotated, stock_rounding=True
        )
        tables, extras = (padded.table(rotated=rotated), labels, thresholds, 2), padded.rows[..., 6:].flatten(0, 1)
        got = {"tp": ops.match_detections(*tables, rotated=rotated)}
        if task == "segment":
            masks = ops.masks_from_prototypes(tables[0], extras, prototypes, (640, 640))
            got["tp_m"] = ops.match_masks(*tables, masks, ops.pack_masks(batch["masks"], images=batch["batch_idx"]))
        elif task == "pose":
            got["tp_p"] = ops.match_keypoints(*tables, extras.view(-1, 17, 3), 640 * batch["keypoints"], sigmas)
    assert got.keys() == expected[0].keys()
    for name, flags in got.items():
        stock_flags = np.concatenate([image[name] for image in expected])
        assert np.array_equal(flags[padded.indices.flatten() >= 0].cpu(), stock_flags)
        assert 0 < stock_flags[:, -1].sum() + 1 <= stock_flags[:, 0].sum() == flags[:, 0].sum()


@pytest.mark.parametrize(
    ("fall_back", "expected"),
    [(True, [[True, True, False], [True, False, True]]), (False, [[True, True, False], [False, False, True]])],
)
def test_a_duplicate_falls_back_only_where_its_best_label_is_taken(fall_back, expected, device, strict):
    labels = torch.tensor([[0.0, 0, 0, 0, 100, 10], [0, 0, 0, 0, 62, 10]], device=device)
    detections = torch.tensor([[0.0, 0, 0, 0, 120, 10], [0, 0, 0, 0, 100, 10]], device=device)
    thresholds = torch.tensor([0.6, 0.7, 0.9], device=device)
    assert ops.match_detections(detections, labels, thresholds, 1, fall_back=fall_back).tolist() == expected


@pytest.mark.parametrize("mode", [dispatch.strict, dispatch.twins])
@pytest.mark.parametrize(("fall_back", "second_is_matched"), [(True, False), (False, True)])
def test_which_of_two_equal_labels_is_taken(fall_back, second_is_matched, mode, device):
    """The second detection reaches only the first label."""
    labels = torch.tensor([[0.0, 0, 0, 0, 10, 10], [0, 0, 4, 0, 14, 10]], device=device)
    detections = torch.tensor([[0.0, 0, 2, 0, 12, 10], [0, 0, 0, 0, 10, 10]], device=device)
    with mode():
        correct = ops.match_detections(detections, labels, THRESHOLDS[:1].to(device), 1, fall_back=fall_back)
    assert correct[:, 0].tolist() == [True, second_is_matched]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_chain_of_displacements_across_programs(reverse, device, strict):
    """All boxes are the same. In reverse, every detection first holds a label that an earlier one then takes."""
    row = torch.tensor([0.0, 0, 0, 0, 1, 1], device=device)
    with watch(reverse=reverse):
        correct = ops.match_detections(row.expand(50, 6), row.expand(37, 6), THRESHOLDS[:1].to(device), 1)
    assert correct[:, 0].tolist() == [True] * 37 + [False] * 13


@pytest.mark.virtual_gpu
def test_a_crowd_is_spread_over_programs_and_read_about_once(device, strict):
    """These labels lie apart, so the many duplicates among the detections need no second look at them."""
    labels, detections, _ = labels_and_detections(1, 400, 400, device, room=20000)
    with watch() as launches:
        ops.match_detections(detections, labels, THRESHOLDS.to(device), 1)
    _, finding, settling = launches
    assert finding.grid[0] == 25 and settling.grid[0] == 250
    assert settling.bytes_loaded < finding.bytes_loaded


@pytest.mark.real_gpu
def test_programs_that_really_interleave_give_one_result(device, strict):
    labels, detections, _ = labels_and_detections(3, 2000, 2000, device)
    arguments = (detections, labels, THRESHOLDS.to(device), 3)
    with dispatch.twins():
        expected = ops.match_detections(*arguments)
    assert all(torch.equal(ops.match_detections(*arguments), expected) for _ in range(20))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mode", [dispatch.strict, dispatch.twins])
@pytest.mark.parametrize(
    ("column", "value"), [(0, -1), (0, 0.5), (0, 1e12), (0, torch.nan), (1, torch.nan), (4, torch.nan)]
)
def test_a_broken_row_matches_nothing_and_spoils_no_other(column, value, mode, device):
    table = torch.tensor([0.0, 0, 0, 0, 1, 1], device=device).repeat(2, 1)
    table[0, column] = value
    with mode(), watch():
        assert ops.match_detections(table, table, THRESHOLDS[:1].to(device), np.int64(1)).tolist() == [[False], [True]]


@pytest.mark.parametrize(("detections", "labels", "images"), [(0, 3, 1), (3, 0, 1), (3, 3, 0)])
@pytest.mark.parametrize("mode", [dispatch.strict, dispatch.twins])
def test_nothing_to_match(detections, labels, images, mode, device):
    row = torch.tensor([0.0, 0, 0, 0, 1, 1], device=device)
    tables = (row.expand(detections, 6), row.expand(labels, 6), THRESHOLDS.to(device), images)
    with mode():
        points = [torch.ones(rows, 2, 3, device=device) for rows in (detections, labels)]
        masks = [ops.pack_masks(torch.ones(rows, 30, 41, device=device)) for rows in (detections, labels)]
        results = [
            ops.match_detections(*tables),
            ops.match_keypoints(*tables, *points, row[4:]),
            ops.match_masks(*tables, *masks),
        ]
    assert all(correct.shape == (detections, 10) and not correct.any() for correct in results)


POINTS, BITS = torch.zeros(2, 5, 3), ops.PackedMasks(torch.zeros(2, 1, dtype=torch.int32), 4, 4)
EXTRAS = {
    ops.match_detections: {},
    ops.match_keypoints: {"keypoints": POINTS, "label_keypoints": POINTS, "sigmas": torch.ones(5)},
    ops.match_masks: {"masks": BITS, "label_masks": BITS},
}


@pytest.mark.parametrize(
    ("op", "change", "error", "message"),
    [
        (ops.match_detections, {"detections": torch.zeros(2, 5)}, ValueError, r"detections: expected shape \(2, 6\)"),
        (ops.match_detections, {"rotated": True}, ValueError, r"detections: expected shape \(2, 7\)"),
        (ops.match_detections, {"labels": torch.zeros(6)}, ValueError, "labels: expected shape"),
        (ops.match_detections, {"iou_thresholds": torch.zeros(())}, ValueError, "iou_thresholds: expected shape"),
        (ops.match_detections, {"images": -1}, ValueError, "images: expected at least 0, got -1"),
        (ops.match_detections, {"images": 1.5}, TypeError, "images: expected an integer, got float"),
        (ops.match_keypoints, {"keypoints": POINTS[:1]}, ValueError, r"keypoints: expected shape \(2, 5, 3\)"),
        (ops.match_keypoints, {"label_keypoints": POINTS[..., :2]}, ValueError, "label_keypoints: expected shape"),
        (ops.match_keypoints, {"sigmas": torch.ones(17)}, ValueError, r"sigmas: expected shape \(5,\)"),
        (ops.match_keypoints, {"sigmas": np.ones(5)}, TypeError, "sigmas: expected a tensor"),
        (ops.match_masks, {"masks": torch.zeros(2, 4, 4)}, TypeError, "masks: expected PackedMasks"),
        (ops.match_masks, {"label_masks": BITS._replace(width=2)}, ValueError, "label_masks: expected masks of 4×4"),
        (ops.match_masks, {"masks": BITS._replace(bits=BITS.bits[:1])}, ValueError, "masks.bits: expected shape"),
    ],
)
def test_bad_arguments_are_named(op, change, error, message):
    arguments = {
        "detections": torch.zeros(2, 6),
        "labels": torch.zeros(2, 6),
        "iou_thresholds": THRESHOLDS,
        "images": 1,
    }
    with pytest.raises(error, match=f"^{message}"):
        op(**arguments | EXTRAS[op] | change)
