"""From one seed, recipes give stock's very batch; over many, stock's distribution."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ultralytics.data import build_dataloader
from ultralytics.utils.ops import segment2box

from tests.integration.loader.support import (
    CPU,
    NO_AUGMENTATION,
    copy_of,
    device_loader,
    rewrite_as_polygons,
    rewrite_with_alpha,
    stock_dataset,
)
from yolo11_fast.guard.isolate import private_draws
from yolo11_fast.integration.loader.check import both_batches, probe
from yolo11_fast.integration.loader.polygons import visible_boxes
from yolo11_fast.integration.loader.stand_in import stand_in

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
    probe(dataset, CPU)
    ours, stock, drew_alike = both_batches(stand_in(dataset), range(count), seed=1, device=CPU)
    assert drew_alike
    assert len(stock["cls"]) > count / 4
    assert torch.equal(ours["batch_idx"], stock["batch_idx"])
    assert torch.equal(ours["cls"], stock["cls"])
    torch.testing.assert_close(ours["bboxes"], stock["bboxes"], rtol=0, atol=0.01 / dataset.imgsz)
    errors = (ours["img"].float() - stock["img"].float()).abs()
    # Where a warped level rounds the other way, the hue can tip by a step; see docs/loader.md.
    assert (errors > 2).float().mean() < 0.02
    assert errors.mean() < 0.5


@pytest.mark.parametrize("name", ARGUMENTS)
def test_boxes(shapes, name):
    assert_gives_stocks_batch(stock_dataset(shapes, **ARGUMENTS[name]))


@pytest.fixture(scope="module")
def polygons(shapes, tmp_path_factory):
    return rewrite_as_polygons(copy_of(shapes, tmp_path_factory.mktemp("polygons")))


@pytest.mark.parametrize("name", ["defaults", "warps", "mixes", "rect", "one-class"])
def test_polygons(polygons, name):
    assert_gives_stocks_batch(stock_dataset(polygons, **{"imgsz": 128, **ARGUMENTS[name]}))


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
    stock_loader = build_dataloader(stock_dataset(shapes, imgsz=32), 4, 0, device="cpu")
    with private_draws():
        stock = per_sample_statistics(batch for _ in range(epochs) for batch in stock_loader)
    assert len(ours) == len(stock) > 2000
    for our_values, stock_values in zip(ours.T, stock.T, strict=True):
        points = np.concatenate((our_values, stock_values))
        gaps = np.searchsorted(our_values, points, "right") - np.searchsorted(stock_values, points, "right")
        # Kolmogorov–Smirnov at a level of 0.001.
        assert np.abs(gaps).max() / len(ours) < 1.95 * (2 / len(ours)) ** 0.5
