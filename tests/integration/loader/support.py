"""Data sets and loaders for the tests of the device loader."""

import shutil
from pathlib import Path
from types import ModuleType

import cv2
import numpy as np
import torch
from ultralytics.cfg import get_cfg
from ultralytics.data import build_yolo_dataset
from ultralytics.data.build import InfiniteDataLoader, seed_worker

from yolo11_fast.integration.loader import DeviceLoader
from yolo11_fast.integration.loader.stages import stages_of

CPU = torch.device("cpu")
NO_AUGMENTATION = dict.fromkeys(("mosaic", "scale", "translate", "hsv_h", "hsv_s", "hsv_v", "fliplr"), 0.0)
TENSORS = ("img", "batch_idx", "cls", "bboxes")


def stock_dataset(root, batch=4, channels=3, **arguments):
    """Without Albumentations, whether or not it is installed."""
    description = {
        "names": dict(enumerate("abc")),
        "nc": 3,
        "channels": channels,
        "kpt_shape": [5, 3],
        "flip_idx": [0, 2, 1, 4, 3],
    }
    hyperparameters = get_cfg()
    vars(hyperparameters).update({"imgsz": 64, **arguments})  # A release ignores those that it does not have.
    dataset = build_yolo_dataset(hyperparameters, str(Path(root, "images", "train")), batch, description)
    stages_of(dataset).albumentations.transform = None
    return dataset


def stock_loader(dataset, workers=0, **options):
    """As `build_dataloader` makes it, but that would cap the workers at the number of cores."""
    usual = {"shuffle": not (dataset.rect or "sampler" in options), "worker_init_fn": seed_worker}
    usual |= {"batch_size": dataset.batch_size, "collate_fn": dataset.collate_fn, "generator": torch.Generator()}
    return InfiniteDataLoader(dataset, num_workers=workers, **usual | options)


def device_loader(dataset, device=CPU, *, workers=0, seed=0, **options):
    torch.manual_seed(seed)
    stock = stock_loader(dataset)
    stock.num_workers = workers  # Only now, or older releases would start them.
    return DeviceLoader(stock, device, **options)


def assert_same_batches(first, second):
    first, second = ([{name: batch[name] for name in TENSORS} for batch in batches] for batches in (first, second))
    assert first
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)


def copy_of(root, target):
    return Path(shutil.copytree(root, target, ignore=shutil.ignore_patterns("*.cache", "*.npy"), dirs_exist_ok=True))


def rewrite_as_polygons(root):
    """Each box becomes a concave polygon that fills it."""
    random = np.random.default_rng(0)
    for file in Path(root, "labels", "train").iterdir():
        rows = []
        for kind, *box in np.loadtxt(file, ndmin=2):
            angles = np.sort(random.uniform(0, 2 * np.pi, random.integers(5, 15)))
            points = np.stack((np.cos(angles), np.sin(angles)), 1) * random.uniform(0.3, 1, (len(angles), 1))
            points = ((points - points.min(0)) / np.ptp(points, axis=0) - 0.5) * box[2:] + box[:2]
            rows.append(" ".join([str(int(kind)), *(f"{value:.6f}" for value in points.clip(0, 1).ravel())]))
        file.write_text("\n".join(rows))
    return root


def rewrite_with_alpha(root):
    for file in list(Path(root, "images", "train").iterdir()):
        image = cv2.imread(str(file))
        cv2.imwrite(str(file.with_suffix(".png")), np.dstack((image, image[::-1, :, 0])))
        file.unlink()
    return root


def count_reads(dataset):
    """The indices of the images that this process decodes from now on."""
    indices = []

    class Counting(list):
        def __setitem__(self, index, image):
            indices.extend([index] * (image is not None))
            super().__setitem__(index, image)

    dataset.ims = Counting(dataset.ims)
    return indices


# What the loader sees of Albumentations, which the tests do not need installed.
A = ModuleType("albumentations.made_up")
exec(
    """
import random

class Compose:
    p = 1.0
    def __init__(self, transforms): self.transforms = transforms
    def __call__(self, image):
        for effect in self.transforms: image = effect(image)
        return {"image": image}

class Fill:
    def __init__(self, p, level=0): self.p, self.level = p, level
    def __call__(self, image, force_apply=False):
        return image * 0 + self.level if force_apply or random.random() < self.p else image

class OneOrOther:
    def __init__(self, first, second, p): self.transforms, self.p = [first, second], p
    def __call__(self, image): return self.transforms[random.random() >= self.p](image, force_apply=True)
""",
    vars(A),
)


def with_effects(dataset, *effects, compose=A.Compose):
    stage = stages_of(dataset).albumentations
    stage.transform, stage.contains_spatial = compose(list(effects)), False
    return dataset
