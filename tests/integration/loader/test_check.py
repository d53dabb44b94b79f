"""Whatever the kernel does not render is refused, with its reason."""

import random
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from ultralytics.data import augment, build_dataloader
from ultralytics.data.base import BaseDataset
from ultralytics.data.dataset import YOLODataset

from tests.integration.loader.support import (
    CPU,
    Blackout,
    copy_of,
    device_loader,
    rewrite_as_polygons,
    stock_dataset,
    with_effects,
)
from yolo11_fast.integration.loader import DeviceLoader, UnsupportedError
from yolo11_fast.integration.loader.settings import stages_of

pytestmark = pytest.mark.usefixtures("twins")


def assert_refused(dataset, reason):
    with pytest.raises(UnsupportedError, match=reason):
        next(device_loader(dataset).epoch(0))


def then(method, edit):
    def edited(*arguments, **options):
        return edit(method(*arguments, **options))

    return edited


def darker(labels):
    return labels | {"img": labels["img"] // 4 * 3}


def rarely(draw):
    return lambda labels: darker(labels) if draw() < 1e-6 else labels


# Edits in place, as a fork makes them: the owner, the name, what it becomes, and what the probe finds.
FORKS = {
    "colours": (augment.RandomHSV, "apply_image", lambda stock: then(stock, darker), "pixels differ"),
    "rare-mixup": (augment.MixUp, "apply_image", lambda stock: then(stock, darker), "pixels differ"),
    "interpolation": (cv2, "warpAffine", lambda stock: partial(stock, flags=cv2.INTER_CUBIC), "pixels differ"),
    "rare-effect": (
        augment.RandomFlip,
        "apply_image",
        lambda stock: then(stock, rarely(lambda: random.random())),
        "draws",
    ),
    "rare-numpy": (
        augment.RandomFlip,
        "apply_image",
        lambda stock: then(stock, rarely(lambda: np.random.rand())),
        "draws",
    ),
    "rare-torch": (
        augment.RandomFlip,
        "apply_image",
        lambda stock: then(stock, rarely(partial(torch.rand, 1))),
        "draws",
    ),
    "boxes": (
        augment.RandomPerspective,
        "apply_bboxes",
        lambda stock: then(stock, lambda boxes: boxes + 0.2),
        "differ",
    ),
    "extra-key": (
        augment.Format,
        "apply_image",
        lambda stock: then(stock, lambda labels: labels | {"depths": 0}),
        "keys",
    ),
    "resampling": (BaseDataset, "__getitem__", lambda stock: lambda self, index: stock(self, 0), "differ"),
    "noisy-reader": (
        BaseDataset,
        "load_image",
        lambda stock: then(stock, rarely(lambda: random.random())),
        "reads its images at",
    ),
    "failure": (
        augment.Mosaic,
        "apply_image",
        lambda stock: then(stock, lambda labels: labels["infrared"]),
        "KeyError",
    ),
}


@pytest.mark.parametrize("name", FORKS)
def test_a_forks_edit_is_found(shapes, monkeypatch, name):
    owner, attribute, edit, reason = FORKS[name]
    monkeypatch.setattr(owner, attribute, edit(getattr(owner, attribute)))
    assert_refused(stock_dataset(shapes, mixup=0.01), reason)


@pytest.mark.parametrize("mosaic", [0.0, 1.0])
@pytest.mark.parametrize("threshold", [{"area_thr": 0.2}, {"area_thr": 0.01}, {"wh_thr": 3}])
def test_a_forks_threshold_for_labels_is_found(shapes, monkeypatch, threshold, mosaic):
    def with_threshold(self, labels, parameters, stock=augment.RandomPerspective.apply_instances):
        self.box_candidates = lambda **given: type(self).box_candidates(**given | threshold)
        return stock(self, labels, parameters)

    monkeypatch.setattr(augment.RandomPerspective, "apply_instances", with_threshold)
    assert_refused(stock_dataset(shapes, imgsz=160, mosaic=mosaic), "labels differ")


def test_an_edit_between_epochs_is_found(shapes, monkeypatch):
    loader = device_loader(stock_dataset(shapes, fraction=0.1))
    assert list(loader.epoch(0))
    monkeypatch.setattr(augment.RandomHSV, "apply_image", then(augment.RandomHSV.apply_image, darker))
    with pytest.raises(UnsupportedError, match="pixels differ"):
        next(loader.epoch(1))


def test_a_setting_changed_between_epochs_is_followed(shapes):
    dataset = stock_dataset(shapes, fraction=0.1, bgr=0.0)
    loader = device_loader(dataset, workers=1)
    before = next(loader.epoch(0))
    stages_of(dataset).format.bgr = 1.0
    after = next(loader.epoch(0))
    loader.close()
    assert torch.equal(after["img"], before["img"].flip(1))


def test_a_mosaic_of_nine(shapes):
    dataset = stock_dataset(shapes)
    stages_of(dataset).mosaic.n = 9
    assert_refused(dataset, "random draws differ")


def test_an_added_transform(shapes):
    dataset = stock_dataset(shapes)
    dataset.transforms.insert(1, darker)
    assert_refused(dataset, "not stock's list for training .*RandomPerspective, function, MixUp")


def test_a_data_set_class_of_ones_own(shapes):
    dataset = stock_dataset(shapes)
    dataset.__class__ = type("Weighted", (YOLODataset,), {})
    assert_refused(dataset, "is a Weighted, not a YOLODataset")


@pytest.mark.parametrize(("arguments", "reason"), [({"copy_paste": 0.1}, "copy-paste"), ({"task": "segment"}, "masks")])
def test_what_needs_masks(shapes, tmp_path, arguments, reason):
    assert_refused(stock_dataset(rewrite_as_polygons(copy_of(shapes, tmp_path)), **arguments), reason)


def test_albumentations_that_moves_pixels_or_is_drawn_often(shapes):
    dataset = with_effects(stock_dataset(shapes), Blackout(0.2), Blackout(0.5))
    assert_refused(dataset, "60% of samples draw an Albumentations effect")
    stages_of(dataset).albumentations.contains_spatial = True
    assert_refused(dataset, "moves pixels")


def test_a_loader_of_ones_own(shapes):
    dataset = stock_dataset(shapes)
    with pytest.raises(UnsupportedError, match="is a DataLoader"):
        DeviceLoader(DataLoader(dataset), CPU)
    stock = build_dataloader(dataset, 4, 0, device="cpu")
    stock.collate_fn = then(dataset.collate_fn, darker)
    with pytest.raises(UnsupportedError, match="collate function of its own"):
        DeviceLoader(stock, CPU)
