"""Compares the recipes with a data set's transforms from the same seeds, before their code is added to a table."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from ultralytics.cfg import get_cfg
from ultralytics.data.dataset import YOLODataset

from yolo11_fast.guard.compare import CLOSE_LEVELS, CLOSE_PIXELS, DISAGREED, MOST_FAR_SHARE
from yolo11_fast.guard.isolate import private_draws
from yolo11_fast.guard.verdict import AGREES, Verdict, differs
from yolo11_fast.integration.loader.draws import Drawer, Window
from yolo11_fast.integration.loader.facts import Facts
from yolo11_fast.integration.loader.recipes import Recipes, rendered
from yolo11_fast.integration.loader.settings import read_settings
from yolo11_fast.integration.loader.stages import stages_of
from yolo11_fast.reference.render_batch import render_batch

_SIDE = 64
# Width, height, number of labels, and how far past the image they spread. Few labels leave cutmix room; many, of
# which the frame cuts some under any warp, try the thresholds of the filter.
_SCENES = ((64, 47, 1, -0.3), (38, 64, 0, 0), (64, 64, 2, -0.3), (64, 58, 12, 0.1), (51, 64, 1, -0.3))
_LEADS = (0, 3, 2, 3, 4, 1)
_VARIED = {"mosaic": 0.5, "flipud": 0.5, "bgr": 0.5, "degrees": 20.0, "shear": 5.0, "hsv_h": 0.2}
_TRIALS: tuple[tuple[str, bool, dict[str, Any]], ...] = (  # The task, whether labels are polygons, and arguments.
    ("detect", True, {"perspective": 0.001}),
    ("pose", False, {"mixup": 0.3, "cutmix": 0.9}),
    ("segment", True, {"copy_paste": 0.6}),
    ("obb", True, {}),
)


class _Copies(list[np.ndarray]):
    """Older transforms write into the image that they are given."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index).copy()


def made_up_datasets() -> Iterator[Any]:
    """One for each task, with the installed transforms, and with images in memory and no files."""
    for task, has_polygons, arguments in _TRIALS:
        dataset, random = object.__new__(YOLODataset), np.random.default_rng(0)
        images = [cv2.resize(random.integers(0, 256, (8, 8, 3), dtype=np.uint8), scene[:2]) for scene in _SCENES]
        shapes, files = [image.shape[:2] for image in images], [Path("made-up.jpg")] * len(images)
        labels = [_made_up_label(random, task, has_polygons, *scene[2:]) for scene in _SCENES]
        vars(dataset).update(labels=labels, ims=_Copies(images), im_hw0=shapes, im_hw=shapes, im_files=files)
        vars(dataset).update(npy_files=files, buffer=list(range(len(images))), max_buffer_length=len(images) + 1)
        vars(dataset).update(imgsz=_SIDE, channels=3, augment=True, rect=False, cache=None)
        vars(dataset).update(use_segments=task == "segment", use_keypoints=task == "pose", use_obb=task == "obb")
        dataset.data = {"kpt_shape": [3, 3], "flip_idx": [0, 2, 1]}
        hyperparameters = get_cfg()
        vars(hyperparameters).update(_VARIED | arguments)
        dataset.transforms = dataset.build_transforms(hyperparameters)
        stages_of(dataset).albumentations.transform = None
        yield dataset


def _made_up_label(random: Any, task: str, has_polygons: bool, count: int, overhang: float) -> dict[str, Any]:
    centres = random.uniform(-overhang, 1 + overhang, (count, 1, 2))
    outlines = (centres + random.uniform(0.05, 0.3, (count, 1, 2)) * random.uniform(-1, 1, (count, 4, 2))).astype("f")
    low, high = outlines.min(1), outlines.max(1)
    return {
        "im_file": "made-up.jpg",
        "cls": np.arange(count, dtype=np.float32)[:, None],
        "bboxes": np.hstack(((low + high) / 2, high - low)),
        "segments": list(outlines) if has_polygons else [],
        "keypoints": np.insert(outlines[:, :3], 2, 2, axis=2) if task == "pose" else None,
        "normalized": True,
        "bbox_format": "xywh",
    }


def both_batches(
    dataset: Any, facts: Facts, leads: Sequence[int], seed: int
) -> tuple[dict[str, Tensor], Mapping[str, Any], bool]:
    """Our batch and stock's from one seed, and whether they drew equally often. Every image is in `dataset.buffer`."""
    settings = read_settings(dataset, facts)
    images = [dataset.load_image(index)[0] for index in range(len(dataset))]
    drawer = Drawer(settings, len(dataset), Window(len(dataset), dataset.buffer), seed)
    draws, recipes = drawer.draw(leads), Recipes(dataset, settings, np.array([image.shape[1::-1] for image in images]))
    arrays = recipes.build(draws, np.cumsum([0] + [image.size for image in images])[draws.images])
    pixels = torch.from_numpy(np.concatenate([image.ravel() for image in images]))
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    ours = rendered(render_batch, pixels, tensors, (settings.channels, *recipes.size_of(leads)[::-1]), torch.uint8)
    with private_draws(seed, draws.seed) as own:
        samples = [dataset.transforms(dataset.get_image_and_label(lead)) for lead in leads]
        # Older collate functions go by the order of the keys, which depends on whether a sample is a mosaic.
        stock = dataset.collate_fn([dict(sorted(sample.items())) for sample in samples])
    drew_alike = own.python.random() == drawer.stream.random() and own.numpy.rand() == recipes.random.rand()
    return ours, stock, drew_alike and not own.devices


def compare(dataset: Any, facts: Facts) -> Verdict:
    if read_settings(dataset, facts).all_on_host:  # There the code runs as written, so the rest is what is compared.
        for stage in filter(None, (stages_of(dataset).copy_paste, stages_of(dataset).cutmix)):
            stage.p = 0.0
    difference = _difference(*both_batches(dataset, facts, _LEADS, seed=0))
    return differs(f"{DISAGREED} in its {difference}") if difference else AGREES


def _difference(ours: Mapping[str, Tensor], stock: Mapping[str, Any], drew_alike: bool) -> str | None:
    if not drew_alike:
        return "random draws"
    if stock.keys() - {"im_file", "ori_shape", "resized_shape", "ratio_pad"} != ours.keys():
        return "batch's keys"
    for name, tensor in ours.items():
        if tensor.numel() != stock[name].numel():
            return name
        errors = (tensor.double() - stock[name].reshape(tensor.shape)).abs()
        if name == "img" and (errors > CLOSE_LEVELS).float().mean((1, 2, 3)).max() > MOST_FAR_SHARE:
            return "pixels"
        if name != "img" and (errors > CLOSE_PIXELS / _SIDE).any():
            return name
    return None
