"""Shows that a data set's transforms do what the recipes do, by running both on made-up images from the same seeds.

Types alone would miss a fork that edits a transform in place, and a change upstream.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from yolo11_fast.guard.compare import CLOSE_LEVELS, CLOSE_PIXELS, MOST_FAR_SHARE
from yolo11_fast.guard.isolate import private_draws
from yolo11_fast.integration.loader.draws import Drawer, Window
from yolo11_fast.integration.loader.recipes import batch_size_in_pixels, build_recipes
from yolo11_fast.integration.loader.settings import UnsupportedError, has_polygons, read_settings, stages_of
from yolo11_fast.integration.loader.stand_in import draws_at_random, has_drawn_like, stand_in
from yolo11_fast.reference.render_batch import render_batch

BATCH_KEYS = {"img", "batch_idx", "cls", "bboxes", "im_file", "ori_shape", "resized_shape", "ratio_pad"}
# Width, height, number of labels, and how far past the image they spread. Few labels leave cutmix room; many, of
# which the frame cuts some under any warp, try the thresholds of the filter.
_SCENES = ((1, 0.75, 1, -0.3), (0.6, 1, 0, 0), (1, 1, 2, -0.3), (1, 0.9, 300, 0.25), (0.8, 1, 1, -0.3))
_LEADS = (0, 3, 2, 3)


def probe(dataset: Any, device: torch.device) -> None:
    """Raise UnsupportedError unless the recipes give what `dataset` gives."""
    if draws_at_random(lambda: dataset.load_image(0)):
        raise UnsupportedError("the data set reads its images at random, so they cannot be kept")
    try:
        # A label within rounding of a threshold can fall on either side; once nudged, it does not.
        difference = _first_difference(dataset, 1.0, device) and _first_difference(dataset, 0.99, device)
    except (UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Edited code can fail on made-up images in any way.
        raise UnsupportedError(f"the transforms could not be probed ({type(error).__name__}: {error})") from error
    if difference:
        raise UnsupportedError(f"the data set or a transform was edited: on a probe, its {difference} differ")


def _first_difference(dataset: Any, label_scale: float, device: torch.device) -> str | None:
    clone = _with_made_up_images(dataset, label_scale)
    uncertain = [stage for stage in stages_of(clone) if 0 < getattr(stage, "p", 0) < 1]
    for seed, chance in enumerate((1.0, 0.5, 0.0)):
        for stage in uncertain:
            stage.p = chance
        if difference := _difference(clone, _LEADS, seed, device):
            return difference
    return None


def _difference(dataset: Any, leads: Sequence[int], seed: int, device: torch.device) -> str | None:
    ours, stock, drew_alike = both_batches(dataset, leads, seed, device)
    if not drew_alike:
        return "random draws"
    if stock.keys() - {"rect_shape"} != BATCH_KEYS:
        return "batch's keys"
    if not all(torch.equal(ours[name], stock[name]) for name in ("batch_idx", "cls")):
        return "labels"
    if not torch.allclose(ours["bboxes"], stock["bboxes"], rtol=0, atol=CLOSE_PIXELS / max(ours["img"].shape)):
        return "boxes"
    if ours["img"].shape != stock["img"].shape or ours["img"].dtype != stock["img"].dtype:
        return "images' shape or type"
    is_far = (ours["img"].short() - stock["img"].short()).abs() > CLOSE_LEVELS
    return "pixels" if is_far.float().mean((1, 2, 3)).max() > MOST_FAR_SHARE else None


def both_batches(
    dataset: Any, leads: Sequence[int], seed: int, device: torch.device
) -> tuple[dict[str, Tensor], Mapping[str, Any], bool]:
    """Our batch and stock's from one seed, and whether they drew equally often. `dataset` is a `stand_in`."""
    settings, everything = read_settings(dataset), range(len(dataset))
    images = [dataset.load_image(index)[0] for index in everything]
    dataset.buffer = list(everything)
    drawer = Drawer(settings, len(dataset), Window(len(dataset), everything), seed)
    draws, random = drawer.draw(leads), np.random.RandomState()
    size = batch_size_in_pixels(dataset, leads, settings)
    recipes = build_recipes(
        draws,
        np.cumsum([0] + [image.size for image in images])[draws.images],
        settings=settings,
        labels=dataset.labels,
        extents=np.array([image.shape[1::-1] for image in images]),
        size=size,
        random=random,
    )
    ours = {name: torch.from_numpy(array) for name, array in recipes._asdict().items()}
    pool = torch.from_numpy(np.concatenate([image.ravel() for image in images])).to(device)
    tiles, layers, finishes = (ours.pop(name).to(device) for name in ("tiles", "layers", "finishes"))
    ours["img"] = render_batch(pool, tiles, layers, finishes, (settings.channels, size[1], size[0]), torch.uint8).cpu()
    with private_draws(seed, draws.seed) as stock_draws:
        stock = dataset.collate_fn([dataset[lead] for lead in leads])
        return ours, stock, has_drawn_like(stock_draws, drawer.stream, random)


def _with_made_up_images(dataset: Any, label_scale: float) -> Any:
    clone, random = stand_in(dataset), np.random.default_rng(0)
    polygons, images = has_polygons(dataset), []
    clone.labels = []
    for width_share, height_share, count, overhang in _SCENES:
        # An odd side centres on half a pixel, where an unwarped image is all ties for rounding.
        width, height = (2 * round(share * dataset.imgsz / 2) for share in (width_share, height_share))
        coarse = random.integers(0, 256, (dataset.channels, height // 8 + 1, width // 8 + 1), dtype=np.uint8)
        images.append(np.stack([cv2.resize(plane, (width, height)) for plane in coarse], axis=-1))
        least_reach = 0.7 / dataset.imgsz if overhang > 0 else 0.1
        reaches = np.exp(random.uniform(np.log(least_reach), np.log(0.3), (count, 1, 2)))
        centres = random.uniform(-overhang, 1 + overhang, (count, 1, 2))
        outlines = centres + label_scale * reaches * random.uniform(-1, 1, (count, 5, 2))
        low, high = outlines.min(1), outlines.max(1)
        made_up = {
            "cls": np.arange(count, dtype=np.float32)[:, None],
            "bboxes": np.concatenate(((low + high) / 2, high - low), axis=1, dtype=np.float32),
            "segments": list(outlines.astype(np.float32)) if polygons else [],
        }
        clone.labels.append(dataset.labels[0] | made_up)
    clone.load_image = lambda index: (images[index].copy(), images[index].shape[:2], images[index].shape[:2])
    if dataset.rect:
        clone.batch = np.zeros(len(images), int)
    return clone
