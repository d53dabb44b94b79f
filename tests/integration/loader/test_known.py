"""The loader replaces only known code, and says which is not."""

import random
import threading
from functools import partial
from random import uniform

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from ultralytics.data import augment, base, build
from ultralytics.data.dataset import YOLODataset
from ultralytics.utils import instance

from tests.integration.loader.support import CPU, device_loader, stock_dataset, stock_loader
from yolo11_fast.integration.loader import DeviceLoader, UnsupportedError
from yolo11_fast.integration.loader.stages import stages_of
from yolo11_fast.integration.plan import Plan

pytestmark = pytest.mark.usefixtures("twins")
OWN_GENERATOR = np.random.default_rng(0)


def assert_refused(dataset, reason, **options):
    with pytest.raises(UnsupportedError, match=reason):
        list(device_loader(dataset, **options).epoch(0))


def wrapped(method):
    """It changes nothing today, and no sample could show whether it will tomorrow."""

    def edited(*arguments, **options):
        return method(*arguments, **options)

    return edited


class RarelyInverting(augment.RandomHSV):
    def __call__(self, labels):
        if OWN_GENERATOR.random() < 0.02 or uniform(0, 1) < 0:
            labels["img"] = 255 - labels["img"]
        return super().__call__(labels)


@pytest.mark.both_versions
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (augment.RandomHSV, "__call__"),
        (augment.Compose, "__call__"),
        (augment.Mosaic, "get_indexes"),
        (augment.RandomPerspective, "apply_bboxes"),
        (augment.Format, "_format_img"),
        (augment, "segment2box"),
        (augment, "polygons2masks_overlap"),
        (instance.Instances, "fliplr"),
        (instance, "xywh2xyxy"),
        (base.BaseDataset, "load_image"),
        (YOLODataset, "update_labels_info"),
        (build.InfiniteDataLoader, "__len__"),
        (cv2, "warpAffine"),
    ],
)
def test_an_edit_anywhere_is_named(shapes, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, wrapped(getattr(owner, name)))
    assert_refused(stock_dataset(shapes), f"{name} (is not known code|has been replaced)")


def test_a_transform_that_draws_from_generators_of_its_own(shapes):
    dataset = stock_dataset(shapes)
    stages_of(dataset).hsv.__class__ = RarelyInverting
    assert_refused(dataset, "is not known code")


def test_a_method_replaced_on_one_transform(shapes):
    warp = stages_of(dataset := stock_dataset(shapes)).warp
    warp.box_candidates = partial(warp.box_candidates, wh_thr=3)
    assert_refused(dataset, "its box_candidates is replaced")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_edit_is_noticed_no_later_than_stock_would(shapes, monkeypatch, workers):
    loader = device_loader(stock_dataset(shapes, fraction=0.2), workers=workers)
    next(batches := loader.epoch(0))
    monkeypatch.setattr(augment.RandomHSV, "__call__", wrapped(augment.RandomHSV.__call__))
    with pytest.raises(UnsupportedError, match="is not known code"):
        next(loader.epoch(1) if workers else batches)
    loader.close()


def test_a_setting_is_followed_from_the_next_step_where_there_are_no_workers(shapes):
    dataset = stock_dataset(shapes, fraction=0.2)
    assert len(next(batches := device_loader(dataset).epoch(0))["cls"])
    stages_of(dataset).warp.scale = (0.001, 0.001)
    assert [len(batch["cls"]) for batch in batches] == [0, 0]


def test_a_setting_changed_between_epochs_reaches_the_workers(data_for):
    dataset = stock_dataset(data_for("segment").parent, task="segment")
    loader = device_loader(dataset, workers=1)
    before = next(loader.epoch(0))
    stages_of(dataset).format.mask_ratio = 2
    assert next(loader.epoch(0))["masks"].shape[-1] == 2 * before["masks"].shape[-1]
    stages_of(dataset).format.bgr = 1.0
    assert torch.equal(next(loader.epoch(0))["img"], before["img"].flip(1))
    loader.close()


def test_subclasses_that_change_none_of_the_code_stay_while_another_thread_draws(shapes):
    dataset, done = stock_dataset(shapes, fraction=0.2), threading.Event()
    for owner in (dataset, stages_of(dataset).hsv):
        owner.__class__ = type("Own", (type(owner),), {"describe": lambda self: "mine"})

    def draw():
        while not done.wait(0.001):
            random.random(), np.random.rand()

    (thread := threading.Thread(target=draw)).start()
    try:
        assert len(list(device_loader(dataset).epoch(0))) == 3
    finally:
        done.set(), thread.join()


def test_code_that_is_vouched_for_must_agree_on_a_sample(shapes, monkeypatch):
    dataset, stock = stock_dataset(shapes, fraction=0.1), augment.RandomHSV.__call__
    monkeypatch.setattr(augment.RandomHSV, "__call__", wrapped(stock))
    assert list(device_loader(dataset, plan=Plan(trust="loader")).epoch(0))
    monkeypatch.setattr(augment.RandomHSV, "__call__", lambda *given: stock(*given) | {"img": 255 - given[1]["img"]})
    assert_refused(dataset, "disagreed with stock in its pixels", plan=Plan(trust="loader"))


def adds_an_entry(self, index):
    return YOLODataset.__getitem__(self, index) | {"weight": 1}


def hides_its_look(self, index):
    sample = self.get_image_and_label(index)
    try:
        sample["cls"] *= 0
    except TypeError:
        return self.transforms(sample)
    return self.transforms(sample)


def skips_the_transforms(self, index):
    return self.get_image_and_label(index)


def changes_the_size(self, index):
    self.imgsz = 32
    return YOLODataset.__getitem__(self, index)


def edits_its_labels(self, index):
    self.labels[index]["bboxes"][:, 2:] *= 0.9
    return YOLODataset.__getitem__(self, index)


@pytest.mark.parametrize(
    "method", [adds_an_entry, hides_its_look, skips_the_transforms, changes_the_size, edits_its_labels]
)
def test_indexing_that_does_more_than_redraw(shapes, method):
    dataset = stock_dataset(shapes, fraction=0.2)
    dataset.__class__ = type("Own", (YOLODataset,), {"__getitem__": method})
    assert_refused(dataset, "does more than choose an index", workers=int(method is edits_its_labels))


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (
            lambda dataset: dataset.transforms.insert(1, wrapped),
            "not stock's list .*RandomPerspective, function, MixUp",
        ),
        (lambda dataset: dataset.transforms.transforms.pop(1), "disagreed|not known code"),
        (lambda dataset: dataset.labels[7].update(weight=2.0), "entries or a format of their own"),
        (lambda dataset: setattr(stages_of(dataset).flip_y, "direction", "horizontal"), "flips are not"),
        (lambda dataset: setattr(stages_of(dataset).format, "bbox_format", "xyxy"), "formatted in another way"),
        (lambda dataset: setattr(stages_of(dataset).mixup, "dataset", [0]), "another data set"),
    ],
)
def test_known_code_in_another_arrangement(shapes, edit, reason):
    edit(dataset := stock_dataset(shapes, fraction=0.2))
    assert_refused(dataset, reason)


def test_a_loader_of_ones_own(shapes):
    dataset = stock_dataset(shapes)
    with pytest.raises(UnsupportedError, match="is a DataLoader"):
        DeviceLoader(DataLoader(dataset), CPU)
    with pytest.raises(UnsupportedError, match="collate function of its own"):
        DeviceLoader(stock_loader(dataset, collate_fn=wrapped(dataset.collate_fn)), CPU)
