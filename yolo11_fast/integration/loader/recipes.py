"""Turns a batch's draws into the arguments of `ops.render_batch`, and the labels that go with them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from ultralytics.utils.metrics import bbox_ioa

from yolo11_fast.integration.loader.boxes import BoxLabels
from yolo11_fast.integration.loader.draws import NO_IMAGE, Draws
from yolo11_fast.integration.loader.effects import through_stock
from yolo11_fast.integration.loader.geometry import Geometry, lay_out
from yolo11_fast.integration.loader.outlines import OutlineLabels
from yolo11_fast.integration.loader.placing import (
    BOX_AREA_SHARE,
    CUTMIX_LAYER,
    MIXUP_LAYER,
    POLYGON_AREA_SHARE,
    check_entries,
    place,
)
from yolo11_fast.integration.loader.polygons import DENSE_POINTS
from yolo11_fast.integration.loader.settings import Settings
from yolo11_fast.integration.loader.stages import UnsupportedError, stages_of
from yolo11_fast.ops.render_batch import FINISH_FIELDS, LAYER_FIELDS, TILE_FIELDS, TILES

MIXUP_BETA = 32.0
_OPACITY, _WINDOW = 9, slice(10, 14)
_RECIPE = ("tiles", "layers", "finishes")
_HOST_RECIPE = tuple(f"host_{name}" for name in ("images", *_RECIPE))


class Recipes:
    """`extents` holds the width and height of every image of the data set."""

    def __init__(self, dataset: Any, settings: Settings, extents: np.ndarray) -> None:
        self.dataset, self.settings, self.extents = dataset, settings, extents
        self.random = np.random.RandomState()

    def size_of(self, leads: Sequence[int]) -> tuple[int, int]:
        """The width and height of a batch."""
        if not (self.dataset.rect and self.settings.facts.warp_follows_rect):
            return self.settings.size
        shapes = self.dataset.batch_shapes[self.dataset.batch[list(leads)]]
        if (shapes != shapes[0]).any() or self.settings.mosaic or self.settings.layer_count > 1:
            raise UnsupportedError("`rect` gives the images of one batch different shapes")
        return int(shapes[0, 1]), int(shapes[0, 0])

    def build(self, draws: Draws, starts: np.ndarray) -> dict[str, np.ndarray]:
        """What `rendered` takes. `starts` holds the place in the image cache of each of `draws.images`."""
        settings, size, (batch, layer_count) = self.settings, self.size_of(draws.leads), draws.images.shape[:2]
        uniforms = draws.geometry.reshape(batch * layer_count, -1)
        geometry = lay_out(draws.images.reshape(-1, TILES), uniforms, self.extents, settings, size)
        labels = self._labels(geometry, size)
        is_drawn = draws.images[..., 0] != NO_IMAGE
        layers = _layers(np.linalg.inv(geometry.matrices.astype(np.float64)), size).reshape(batch, layer_count, -1)
        layers[..., _OPACITY] = is_drawn

        has_hsv = settings.channels == 3 and any(settings.hsv_gains)
        colour_draws = np.zeros((batch, 3))
        self.random.seed(draws.seed)
        for sample, drawn in enumerate(is_drawn.tolist()):
            if layer_count > 1 and drawn[MIXUP_LAYER]:
                layers[sample, MIXUP_LAYER, _OPACITY] = 1 - self.random.beta(MIXUP_BETA, MIXUP_BETA)
            if layer_count > 1 and drawn[CUTMIX_LAYER]:
                layers[sample, CUTMIX_LAYER, _WINDOW] = self._cut_in(sample, labels, size)
            if has_hsv:
                colour_draws[sample] = self.random.random_sample(3)

        tiles = _tiles(geometry, starts.reshape(-1, TILES), settings.channels).reshape(batch, layer_count, TILES, -1)
        arrays = {"tiles": tiles, "layers": layers, "finishes": self._finishes(draws.switches, colour_draws, has_hsv)}
        if isinstance(labels, OutlineLabels) and len(labels.stencils):
            arrays |= {"stencils": labels.stencils, "pastes": labels.pastes.reshape(batch, layer_count, -1)}
        if draws.on_host:
            arrays |= self._on_host(draws, labels, arrays["finishes"], size)
        return arrays | labels.formatted(draws.switches)

    def _labels(self, geometry: Geometry, size: tuple[int, int]) -> BoxLabels | OutlineLabels:
        stages, facts = stages_of(self.dataset), self.settings.facts
        placed = place(self.dataset.labels, geometry, size)
        vertices_suffice = facts.boxes_follow_polygon_edges and facts.resampling_keeps_vertices
        vertices_suffice &= max(map(len, placed.polygons), default=0) < DENSE_POINTS - 1 and not self.dataset.use_obb
        needs_points = placed.polygons and (self.settings.copy_paste or not vertices_suffice)
        if needs_points or stages.format.return_mask or stages.format.return_obb:
            return OutlineLabels(self.dataset, placed, geometry, stages, self.settings, size)
        return BoxLabels(placed, geometry, stages, self.settings, size)

    def _finishes(self, switches: np.ndarray, uniforms: np.ndarray, has_hsv: bool) -> np.ndarray:
        facts, gains = self.settings.facts, (2 * uniforms - 1) * self.settings.hsv_gains
        finishes = np.zeros((len(switches), FINISH_FIELDS), np.float32)
        finishes[:, :3], finishes[:, 3], finishes[:, 5:7] = switches, has_hsv, 1
        if facts.stretches_hue:
            finishes[:, 7] = gains[:, 0]
        else:
            finishes[:, 4] = np.floor(gains[:, 0] * 180)
        if facts.adds_levels:
            finishes[:, 8:] = gains[:, 1:] * 255
        else:
            finishes[:, 5:7] = 1 + gains[:, 1:]
        return finishes

    def _cut_in(self, sample: int, labels: BoxLabels | OutlineLabels, size: tuple[int, int]) -> np.ndarray:
        """Cutmix: an area that hides no label and brings some, or an empty one."""
        (own, brought, from_polygons), cutmix = labels.for_cutmix(sample), stages_of(self.dataset).cutmix
        areas = np.array([self._random_area(cutmix.beta, size) for _ in range(cutmix.num_areas)], np.float32)
        if len(free := np.flatnonzero(bbox_ioa(areas, own).sum(1) <= 0)):
            area = areas[self.random.choice(free)]
            least_share = POLYGON_AREA_SHARE if from_polygons and len(own) else BOX_AREA_SHARE
            if (chosen := bbox_ioa(area[None], brought)[0] >= least_share).any():
                labels.bring(sample, chosen, area)
                return area
        return np.zeros(4)

    def _random_area(self, beta: float, size: tuple[int, int]) -> list[int]:
        side_share = (1 - self.random.beta(beta, beta)) ** 0.5
        spans = [(self.random.randint(length), int(length * side_share) // 2, length) for length in size]
        return [min(max(centre + side * reach, 0), length) for side in (-1, 1) for centre, reach, length in spans]

    def _on_host(
        self, draws: Draws, labels: BoxLabels | OutlineLabels, finishes: np.ndarray, size: tuple[int, int]
    ) -> dict[str, np.ndarray]:
        """The samples that take stock's transforms. Each becomes one tile, which is left to recolour and flip."""
        stages, places = stages_of(self.dataset), np.array(list(draws.on_host))
        check_entries([self.dataset.labels[draws.leads[sample]] for sample in draws.on_host])
        images = np.empty((len(places), size[1], size[0], self.settings.channels), np.uint8)
        for image, (sample, effects) in zip(images, draws.on_host.items(), strict=True):
            made = through_stock(self.dataset, stages, draws.leads[sample], effects)
            if made["img"].shape != image.shape or made["img"].dtype != np.uint8:
                raise UnsupportedError("a transform changes the shape or type of the image")
            image[...] = made["img"]
            made["instances"].convert_bbox("xyxy")
            made["instances"].denormalize(*size)
            labels.add(sample, made["cls"], made["instances"])
        tiles = np.zeros((len(places), 1, TILES, TILE_FIELDS), np.int64)
        tiles[:, 0, 0] = (0, images[0, 0].size, 0, 0, *size)
        tiles[:, 0, 0, 0] = np.arange(len(places)) * images[0].size
        layers = _layers(np.tile(np.eye(3), (len(places), 1, 1)), size)[:, None]
        recipe = (images.ravel(), tiles, layers, finishes[places])
        return {"host_places": places, **dict(zip(_HOST_RECIPE, recipe, strict=True))}


def _layers(matrices: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    layers = np.empty((len(matrices), LAYER_FIELDS), np.float32)
    layers[:, :_OPACITY], layers[:, _OPACITY], layers[:, _WINDOW] = matrices.reshape(-1, 9), 1, (0, 0, *size)
    return layers


def _tiles(geometry: Geometry, starts: np.ndarray, channels: int) -> np.ndarray:
    near = np.maximum(geometry.corners, 0)
    far = np.minimum(geometry.corners + geometry.extents, geometry.canvases[:, None])
    cropped, pitches = near - geometry.corners, geometry.extents[..., 0] * channels
    starts = starts + cropped[..., 1] * pitches + cropped[..., 0] * channels
    return np.concatenate((starts[..., None], pitches[..., None], near, far), axis=-1)


def rendered(
    render: Callable[..., Tensor], pixels: Tensor, arrays: Mapping[str, Tensor], shape: tuple[int, int, int], *form: Any
) -> dict[str, Tensor]:
    """The tensors of stock's batch. `render` is the op or its twin, and `form` its dtype and memory format."""
    batch = dict(arrays)
    recipe = [batch.pop(name) for name in _RECIPE]
    pastes = {name: batch.pop(name) for name in ("stencils", "pastes") if name in batch}
    places: Any = batch.pop("host_places", ())
    from_host = render(*(batch.pop(name) for name in _HOST_RECIPE), shape, *form) if len(places) else torch.empty(0)
    images = from_host if len(places) == len(recipe[0]) else render(pixels, *recipe, shape, *form, **pastes)
    if len(places) and images is not from_host:
        images[places] = from_host
    return {"img": images, **batch}
