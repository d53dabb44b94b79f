"""Turns a batch's draws into the arguments of `ops.render_batch`, and the labels that go with them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ultralytics.utils.metrics import bbox_ioa

from yolo11_fast.integration.loader.draws import NO_IMAGE, Draws
from yolo11_fast.integration.loader.geometry import Geometry, lay_out
from yolo11_fast.integration.loader.labels import BOX_AREA_SHARE, POLYGON_AREA_SHARE, LayerLabels, warp_labels
from yolo11_fast.integration.loader.settings import Settings, UnsupportedError
from yolo11_fast.ops.render_batch import FINISH_FIELDS, LAYER_FIELDS

MIXUP_BETA = 32.0
_MIXUP_LAYER, _CUTMIX_LAYER = 1, 2
_OPACITY, _WINDOW = 9, slice(10, 14)


class Recipes(NamedTuple):
    """The first three are `render_batch`'s arguments, and the others are as in stock's batch."""

    tiles: np.ndarray
    layers: np.ndarray
    finishes: np.ndarray
    batch_idx: np.ndarray
    cls: np.ndarray
    bboxes: np.ndarray


def batch_size_in_pixels(dataset: Any, leads: Sequence[int], settings: Settings) -> tuple[int, int]:
    """Width and height."""
    if not dataset.rect:
        return settings.size
    shapes = dataset.batch_shapes[dataset.batch[list(leads)]]
    if (shapes != shapes[0]).any():
        raise UnsupportedError("`rect` gives the images of one batch different shapes")
    return int(shapes[0, 1]), int(shapes[0, 0])


def build_recipes(
    draws: Draws,
    starts: np.ndarray,
    *,
    settings: Settings,
    labels: Sequence[dict[str, Any]],
    extents: np.ndarray,
    size: tuple[int, int],
    random: np.random.RandomState,
) -> Recipes:
    """`starts` holds the place in the pool of each of `draws.images`; `extents`, every image's width and height."""
    batch, layer_count = draws.images.shape[:2]
    geometry = lay_out(
        draws.images.reshape(-1, 4), draws.geometry.reshape(batch * layer_count, -1), extents, settings, size
    )
    warped = warp_labels(labels, geometry, size)

    layers = np.empty((batch, layer_count, LAYER_FIELDS), np.float32)
    layers[..., :_OPACITY] = np.linalg.inv(geometry.matrices).reshape(batch, layer_count, 9)
    layers[..., _OPACITY] = is_drawn = draws.images[..., 0] != NO_IMAGE
    layers[..., _WINDOW] = (0, 0, *size)

    has_hsv = settings.channels == 3 and any(settings.hsv_gains)
    uniforms, kept = np.zeros((batch, 3)), np.ones(len(warped.layers), bool)
    random.seed(draws.seed)
    for sample, drawn in enumerate(is_drawn.tolist()):
        if layer_count > 1 and drawn[_MIXUP_LAYER]:
            layers[sample, _MIXUP_LAYER, _OPACITY] = 1 - random.beta(MIXUP_BETA, MIXUP_BETA)
        if layer_count > 1 and drawn[_CUTMIX_LAYER]:
            layers[sample, _CUTMIX_LAYER, _WINDOW] = _cut_in(sample, warped, kept, settings, size, random)
        if has_hsv:
            uniforms[sample] = random.random_sample(3)

    gains = (2 * uniforms - 1) * settings.hsv_gains
    finishes = np.empty((batch, FINISH_FIELDS), np.float32)
    finishes[:, :3], finishes[:, 3] = draws.switches, has_hsv
    finishes[:, 4], finishes[:, 5:] = np.floor(gains[:, 0] * 180), 1 + gains[:, 1:]

    samples, boxes = warped.layers[kept] // layer_count, warped.boxes[:, kept].T / (size * 2)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    centres = np.where(draws.switches[samples, :2], 1 - centres, centres)
    return Recipes(
        tiles=_tiles(geometry, starts.reshape(-1, 4), settings.channels).reshape(batch, layer_count, 4, -1),
        layers=layers,
        finishes=finishes,
        batch_idx=samples.astype(np.float32),
        cls=warped.classes[kept, None].astype(np.float32),
        bboxes=np.concatenate((centres, boxes[:, 2:] - boxes[:, :2]), axis=1, dtype=np.float32),
    )


def _tiles(geometry: Geometry, starts: np.ndarray, channels: int) -> np.ndarray:
    near = np.maximum(geometry.corners, 0)
    far = np.minimum(geometry.corners + geometry.extents, geometry.canvases[:, None])
    cropped, pitches = near - geometry.corners, geometry.extents[..., 0] * channels
    starts = starts + cropped[..., 1] * pitches + cropped[..., 0] * channels
    return np.concatenate((starts[..., None], pitches[..., None], near, far), axis=-1)


def _cut_in(
    sample: int,
    labels: LayerLabels,
    kept: np.ndarray,
    settings: Settings,
    size: tuple[int, int],
    random: np.random.RandomState,
) -> np.ndarray:
    """Cutmix: return an area that hides no label and brings some, or an empty one.

    The labels of the cutmix layer are clipped to it in place, and `kept` is cleared for those that stay out.
    """
    base = sample * settings.layer_count
    first, first_brought, end = np.searchsorted(labels.layers, [base, base + _CUTMIX_LAYER, base + _CUTMIX_LAYER + 1])
    own, brought = labels.boxes[:, first:first_brought].T, labels.boxes[:, first_brought:end].T
    kept[first_brought:end] = False

    areas = np.array([_random_area(settings.cutmix_beta, size, random) for _ in range(settings.cutmix_tries)], float)
    if len(free := np.flatnonzero(bbox_ioa(areas, own).sum(1) <= 0)):
        area = areas[random.choice(free)]
        least_share = POLYGON_AREA_SHARE if labels.from_polygons and len(own) else BOX_AREA_SHARE
        kept[first_brought:end] = bbox_ioa(area[None], brought)[0] >= least_share
        if kept[first_brought:end].any():
            brought.clip(area[[0, 1, 0, 1]], area[[2, 3, 2, 3]], out=brought)
            return area
    return np.zeros(4)


def _random_area(beta: float, size: tuple[int, int], random: np.random.RandomState) -> list[int]:
    side_share = (1 - random.beta(beta, beta)) ** 0.5
    spans = [(random.randint(length), int(length * side_share) // 2, length) for length in size]
    return [min(max(centre + side * reach, 0), length) for side in (-1, 1) for centre, reach, length in spans]
