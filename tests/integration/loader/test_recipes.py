"""From one seed, recipes give stock's very batch; over many, stock's distribution."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ultralytics.utils.ops import segment2box, segments2boxes

from tests.integration.loader.support import (
    NO_AUGMENTATION,
    copy_of,
    device_loader,
    rewrite_as_polygons,
    rewrite_with_alpha,
    stock_dataset,
    stock_loader,
)
from yolo11_fast.guard.isolate import private_draws
from yolo11_fast.integration.loader.check import both_batches
from yolo11_fast.integration.loader.polygons import visible_boxes
from yolo11_fast.integration.loader.roles import recognise_dataset
from yolo11_fast.integration.plan import Plan

PLAN = Plan()
WARPS = {"degrees": 60, "shear": 10, "perspective": 0.001, "translate": 0.3, "scale": 0.8}
ARGUMENTS = {
    "defaults": {},
    "none": NO_AUGMENTATION,
    "some-mosaics": {"mosaic": 0.5, "flipud": 0.5, "bgr": 0.5, "scale": [0.4, 0.9]},
    "warps": WARPS,
    "mixes": {"mixup": 0.5, "cutmix": 0.8, "mosaic": 0.5},
    "ram-cache": {"cache": "ram", "mixup": 0.3},
    "rect": {"rect": True, "imgsz": 128, "batch": 24},
    "copy-paste-without-polygons": {"copy_paste": 0.5, "copy_paste_mode": "mixup"},
    "one-class": {"classes": [1], "single_cls": True, "fraction": 0.5, "cutmix": 1.0},
}


def assert_gives_stocks_batch(dataset, count=24):
    leads = [index % len(dataset) for index in range(count)]
    if dataset.cache != "ram":
        dataset.max_buffer_length = len(dataset) + 2
    ours, stock, drew_alike = both_batches(dataset, recognise_dataset(dataset, PLAN), leads, seed=1)
    assert drew_alike
    assert len(stock["cls"]) > count / 4
    assert ours.keys() == {name for name, value in stock.items() if isinstance(value, torch.Tensor)}
    for name in ours.keys() - {"img"}:
        tolerance = 0.01 / dataset.imgsz if name in ("bboxes", "keypoints") else 0
        torch.testing.assert_close(ours[name], stock[name], rtol=0, atol=tolerance, check_dtype=name != "masks")
    errors = (ours["img"].float() - stock["img"].float()).abs()
    # Where a warped level rounds the other way, the hue can tip by a step; see docs/loader.md.
    assert (errors > 2).float().mean() < 0.02
    assert errors.mean() < 0.5
    return ours


@pytest.mark.parametrize("name", ARGUMENTS)
def test_boxes(shapes, name):
    assert_gives_stocks_batch(stock_dataset(shapes, **ARGUMENTS[name]))


@pytest.fixture(scope="module")
def polygons(shapes, tmp_path_factory):
    return rewrite_as_polygons(copy_of(shapes, tmp_path_factory.mktemp("polygons")))


@pytest.mark.parametrize("name", ["defaults", "warps", "mixes", "rect", "one-class"])
def test_polygons(polygons, name):
    assert_gives_stocks_batch(stock_dataset(polygons, **{"imgsz": 128, **ARGUMENTS[name]}))


@pytest.mark.parametrize("name", ["defaults", "warps", "mixes", "rect"])
@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_other_tasks(data_for, task, name):
    arguments = {"imgsz": 128, "flipud": 0.5, **ARGUMENTS[name]}
    assert_gives_stocks_batch(stock_dataset(data_for(task).parent, task=task, **arguments), count=16)


@pytest.mark.both_versions
@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
def test_every_release_with_all_that_differs_between_them(data_for, task):
    root = data_for("segment" if task == "detect" else task).parent
    varied = {"mosaic": 0.5, "mixup": 0.3, "degrees": 30, "flipud": 0.5, "hsv_h": 0.3, "imgsz": 96}
    assert_gives_stocks_batch(stock_dataset(root, task=task, **varied), count=12)


def test_oriented_boxes_drawn_by_hand_take_stocks_side_of_every_tie(data_for):
    """Around a quadrilateral that is nearly a rectangle, several rectangles have the least area to within rounding."""
    dataset = stock_dataset(data_for("obb").parent, task="obb", imgsz=128, degrees=45)
    for label in dataset.labels:
        label["segments"] = [np.round(corners * 100) / 100 for corners in label["segments"]]
        label["bboxes"] = segments2boxes(label["segments"])
    assert_gives_stocks_batch(dataset)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("ratio", [1, 3, 16])
def test_masks_at_any_ratio_down_to_those_that_vanish(polygons, ratio, overlap):
    dataset = stock_dataset(polygons, task="segment", imgsz=128, mask_ratio=ratio, overlap_mask=overlap, degrees=20)
    masks = assert_gives_stocks_batch(dataset, count=12)["masks"]
    assert overlap or ratio < 16 or not masks.flatten(1).any(1).all()


@pytest.mark.parametrize("task", ["detect", "segment", "obb"])
@pytest.mark.parametrize("arguments", [{"copy_paste": 1.0}, {"copy_paste": 0.5, "mosaic": 0.5, "mixup": 0.5}])
def test_copy_paste(data_for, task, arguments):
    root = data_for("obb" if task == "obb" else "segment").parent
    with_pastes, without = (
        assert_gives_stocks_batch(stock_dataset(root, task=task, **arguments | other), count=12)
        for other in ({}, {"copy_paste": 0.0})
    )
    assert len(with_pastes["cls"]) > len(without["cls"])


def test_hundreds_of_instances_and_polygons_longer_than_the_resampling(data_for):
    dataset, random = stock_dataset(data_for("segment").parent, task="segment", imgsz=128), np.random.default_rng(0)
    for label, count, vertices in zip(dataset.labels, (400, 2, 2, 2), (4, 999, 1000, 1300), strict=False):
        angles = np.linspace(0, 6, vertices)
        circle = 0.06 * np.stack((np.cos(angles), np.sin(angles)), 1)
        label["segments"] = list((random.uniform(0.1, 0.9, (count, 1, 2)) + circle).astype(np.float32))
        label["bboxes"], label["cls"] = segments2boxes(label["segments"]), np.ones((count, 1), np.float32)
    assert assert_gives_stocks_batch(dataset, count=12)["masks"].max() > 255


@pytest.mark.parametrize("channels", [1, 4])
def test_grey_and_four_channels(shapes, tmp_path, channels):
    root = rewrite_with_alpha(copy_of(shapes, tmp_path))
    assert_gives_stocks_batch(stock_dataset(root, channels=channels, mixup=0.5, **WARPS))


@settings(max_examples=50)
@given(st.integers(0, 2**32 - 1), st.sampled_from([10, 60, 300]))
def test_visible_boxes_of_any_polygons_are_stocks(seed, spread):
    random = np.random.default_rng(seed)
    polygons = [random.normal(random.uniform(-30, 90, 2), spread, (random.integers(3, 9), 2)) for _ in range(20)]
    ours = visible_boxes(np.concatenate(polygons).T, np.array([len(polygon) for polygon in polygons]), (64, 48))
    np.testing.assert_allclose(ours.T, [segment2box(polygon, 64, 48) for polygon in polygons], atol=1e-6)


def per_sample_statistics(batches):
    rows = []
    for batch in batches:
        for sample, image in enumerate(batch["img"].float()):
            boxes = batch["bboxes"][batch["batch_idx"] == sample]
            first_box = boxes[0].tolist() if len(boxes) else [0] * 4
            colours = [*image.mean((1, 2)), image.std(), (image.amax(0) - image.amin(0)).mean()]
            rows.append([len(boxes), *first_box, *boxes.sum(0), *colours])
    return np.sort(np.array(rows, float), axis=0)


@pytest.mark.usefixtures("twins")
def test_counts_sizes_positions_and_colours_are_distributed_as_stocks(shapes):
    epochs = 35
    loader = device_loader(stock_dataset(shapes, imgsz=32))
    ours = per_sample_statistics(batch for epoch in range(epochs) for batch in loader.epoch(epoch, torch.uint8))
    loader = stock_loader(stock_dataset(shapes, imgsz=32))
    with private_draws():
        stock = per_sample_statistics(batch for _ in range(epochs) for batch in loader)
    assert len(ours) == len(stock) > 2000
    for our_values, stock_values in zip(ours.T, stock.T, strict=True):
        points = np.concatenate((our_values, stock_values))
        gaps = np.searchsorted(our_values, points, "right") - np.searchsorted(stock_values, points, "right")
        # Kolmogorov–Smirnov at a level of 0.001.
        assert np.abs(gaps).max() / len(ours) < 1.95 * (2 / len(ours)) ** 0.5
