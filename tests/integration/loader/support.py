"""Data sets and loaders for the tests of the device loader."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import torch
from ultralytics.cfg import get_cfg
from ultralytics.data import build_dataloader, build_yolo_dataset

from yolo11_fast.integration.loader import DeviceLoader
from yolo11_fast.integration.loader.settings import stages_of

CPU = torch.device("cpu")
NO_AUGMENTATION = dict.fromkeys(("mosaic", "scale", "translate", "hsv_h", "hsv_s", "hsv_v", "fliplr"), 0.0)
TENSORS = ("img", "batch_idx", "cls", "bboxes")


def stock_dataset(root, batch=4, channels=3, **arguments):
    """Without Albumentations, whether or not it is installed."""
    description = {"names": dict(enumerate("abc")), "nc": 3, "channels": channels}
    arguments = get_cfg(overrides={"imgsz": 64, **arguments})
    dataset = build_yolo_dataset(arguments, str(Path(root, "images", "train")), batch, description)
    dataset.transforms[3].transform = None
    return dataset


def device_loader(dataset, device=CPU, *, workers=0, seed=0, **options):
    torch.manual_seed(seed)
    stock = build_dataloader(dataset, dataset.batch_size, 0, shuffle=not dataset.rect, device="cpu")
    stock.num_workers = workers  # `build_dataloader` would cap it at the number of cores.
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


class Compose:
    """What the loader sees of Albumentations' class of this name."""

    p = 1.0

    def __init__(self, transforms):
        self.transforms = transforms


class Blackout:
    def __init__(self, p):
        self.p = p

    def __call__(self, image, force_apply):
        return {"image": np.zeros_like(image)}


def with_effects(dataset, *effects):
    stage = stages_of(dataset).albumentations
    stage.transform, stage.contains_spatial = Compose(effects), False
    return dataset
