"""The labels of a batch whose polygons matter point by point: for masks, oriented boxes and copy-paste.

A mask depends on the last bit of each point, so the points take stock's steps in fp32, and for the most part
stock's own helpers. The time is saved on the polygons that will not show.
"""

import copy
import inspect
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from ultralytics.utils.instance import Instances
from ultralytics.utils.metrics import bbox_ioa

from yolo11_fast.integration.loader.draws import NO_IMAGE
from yolo11_fast.integration.loader.facts import changed
from yolo11_fast.integration.loader.geometry import Geometry
from yolo11_fast.integration.loader.placing import CUTMIX_LAYER, POLYGON_AREA_SHARE, Placed, has_area, warp_boxes
from yolo11_fast.integration.loader.polygons import DENSE_POINTS, ORIENTED_POINTS, resampled
from yolo11_fast.integration.loader.settings import Settings
from yolo11_fast.integration.loader.stages import Stages, UnsupportedError
from yolo11_fast.integration.swap import with_globals
from yolo11_fast.ops.render_batch import PASTE_FIELDS

# A pasted object may cover less than this share of any other.
_MOST_COVERED = 0.3
_EXTREMES = (np.minimum.reduce, np.maximum.reduce)


class Objects(NamedTuple):
    classes: np.ndarray  # (labels, 1)
    instances: Any  # In pixels, with boxes as left, top, right and bottom.

    def taken(self, chosen: np.ndarray) -> "Objects":
        return Objects(self.classes[chosen], self.instances[chosen])


def _joined(parts: list[Objects]) -> Objects:
    if len(parts) == 1:
        return parts[0]
    classes, instances = zip(*parts, strict=True)
    return Objects(np.concatenate(classes), Instances.concatenate(list(instances)))


@lru_cache(maxsize=1)
def _with_our_resampling(clip: Any) -> Any:
    """It gives the same points in a fifth of the time."""
    return with_globals(clip, resample_segments=lambda corners, n: resampled(corners, n, keeps_vertices=True))


def _clipped(objects: Objects, width: int, height: int, stage: Any) -> Objects:
    """In releases that have the option, an oriented box that is cut is fitted anew to what is left of it."""
    if getattr(stage, "preserve_obb", False):
        _with_our_resampling(Instances.clip)(objects.instances, width, height, preserve_obb=True)
    else:
        objects.instances.clip(width, height)
    return objects


def _projected(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """As one product of matrices, which rounds as stock's does."""
    rows = np.ones((points.size // 2, 3), np.float32)
    rows[:, 0], rows[:, 1] = points.reshape(-1, 2).T
    rows = rows @ matrix.T
    return np.stack((rows[:, 0] / rows[:, 2], rows[:, 1] / rows[:, 2]), axis=1).reshape(points.shape)


def _with_area(objects: Objects) -> Objects:
    return Objects(objects.classes[objects.instances.remove_zero_area_boxes()], objects.instances)


class OutlineLabels:
    """Has the methods of `BoxLabels`, and the stencils of copy-paste."""

    def __init__(
        self,
        dataset: Any,
        placed: Placed,
        geometry: Geometry,
        stages: Stages,
        settings: Settings,
        size: tuple[int, int],
    ) -> None:
        if stages.format.return_keypoint:
            raise UnsupportedError("the labels have both keypoints and polygons")
        if len(placed.polygons) != len(placed.classes):
            raise UnsupportedError("masks or oriented boxes are asked for, and the labels have no polygons")
        self._dataset, self._placed, self._geometry = dataset, placed, geometry
        self._stages, self._settings, self._size = stages, settings, size
        self._point_count = ORIENTED_POINTS if dataset.use_obb else DENSE_POINTS
        # Older warps keep the size on themselves, and newer ones are told it.
        self._warp = changed(stages.warp, size=size)
        self._told = {"size": size} if "size" in inspect.signature(self._warp.apply_segments).parameters else {}
        self.pastes = np.zeros((len(geometry.images), PASTE_FIELDS), np.int64)
        self.stencils = np.zeros(0, np.uint8)

        self._is_wanted = placed.is_shown | bool(settings.copy_paste)
        if getattr(stages.mosaic, "preserve_obb", False):
            # A box that is fitted to a cut polygon reaches past that polygon's box by at most half of its diagonal.
            reach = np.hypot(*(placed.clamped[2:] - placed.clamped[:2])) / 2 * np.array([[-1], [-1], [1], [1]])
            may_show = has_area(warp_boxes(placed.clamped + reach, placed.matrices, size))
            self._is_wanted |= placed.is_clamped & placed.is_on_canvas & may_show
        corners = placed.corners * geometry.is_mosaic[placed.tiles // 4]
        self._extents, self._corners = placed.extents.astype(np.float32), corners.astype(np.float32)
        self._boxes = (placed.on_canvas - np.tile(placed.corners - corners, (2, 1))).T.astype(np.float32)
        self._first_rows = np.searchsorted(placed.tiles, np.arange(geometry.images.size + 1)).tolist()
        drawn = np.flatnonzero(geometry.images[:, 0] != NO_IMAGE).tolist()
        self._samples: list[list[Objects]] = [[] for _ in geometry.images[:: settings.layer_count]]
        self._to_cut_in: dict[int, Objects] = {}
        for layer in drawn:
            sample, kind = divmod(layer, settings.layer_count)
            objects = self._warped(self._on_canvas(layer), layer)
            if kind == CUTMIX_LAYER:
                self._to_cut_in[sample] = objects
            else:
                self._samples[sample].append(objects)

    def _on_canvas(self, layer: int) -> Objects:
        geometry = self._geometry
        if geometry.is_mosaic[layer]:
            width, height = geometry.canvases[layer].tolist()
            objects = _with_area(_clipped(self._tiles(4 * layer, 4 * layer + 4), width, height, self._stages.mosaic))
            return self._with_pastes(objects, layer, (0, 0), (width, height))
        # An image on its own is pasted into before its letterbox.
        corner, extent = geometry.corners[layer, 0].tolist(), geometry.extents[layer, 0].tolist()
        objects = self._with_pastes(self._tiles(4 * layer, 4 * layer + 1), layer, corner, extent)
        objects.instances.add_padding(*geometry.label_corners[layer, 0].tolist())
        return objects

    def _tiles(self, tile: int, end_tile: int) -> Objects:
        placed, first, end = self._placed, self._first_rows[tile], self._first_rows[end_tile]
        rows = first + np.flatnonzero(self._is_wanted[first:end])
        if max(map(len, placed.polygons[first:end]), default=0) < self._point_count:
            wanted = [placed.polygons[row] for row in rows.tolist()]
            points = resampled(wanted, self._point_count, self._settings.facts.resampling_keeps_vertices)
        elif end_tile > tile + 1:  # The data set gives an image that has so long a polygon more points than others.
            return _joined([self._tiles(one, one + 1) for one in range(tile, end_tile)])
        else:
            label = copy.deepcopy(self._dataset.labels[self._geometry.images.flat[tile]])
            points = self._dataset.update_labels_info(label)["instances"].segments[rows - first]
        extents, corners = self._extents[:, rows, None], self._corners[:, rows, None]
        for axis in (0, 1):
            points[..., axis] = points[..., axis] * extents[axis] + corners[axis]
        instances = Instances(self._boxes[rows], points, None, bbox_format="xyxy", normalized=False)
        return Objects(placed.classes[rows, None], instances)

    def _with_pastes(self, objects: Objects, layer: int, corner: Any, extent: Any) -> Objects:
        """Adds the mirror images of the objects that would cover the least, and notes the layer's stencil."""
        if not (self._settings.copy_paste and len(objects.classes)):
            return objects
        boxes = objects.instances.bboxes
        mirrored = boxes.copy()
        mirrored[:, ::2] = extent[0] - boxes[:, 2::-2]
        covered = bbox_ioa(mirrored, boxes).max(1)
        free = np.flatnonzero(covered < _MOST_COVERED)
        pasted = objects.taken(free[covered[free].argsort()][: round(self._settings.copy_paste * len(free))])
        if not len(pasted.classes):
            return objects
        pasted.instances.fliplr(extent[0])
        outlines = pasted.instances.segments.astype(np.int32)
        low = np.array([outlines[..., axis].min() for axis in (0, 1)]).clip(0, extent)
        high = np.array([outlines[..., axis].max() + 1 for axis in (0, 1)]).clip(0, extent)
        if (high > low).all():
            stencil = np.zeros((high - low)[::-1], np.uint8)
            for outline in outlines:
                cv2.drawContours(stencil, [outline], 0, (1,), cv2.FILLED, offset=(-low).tolist())
            bits, mirror = np.packbits(stencil, axis=1, bitorder="little"), 2 * corner[0] + extent[0] - 1
            self.pastes[layer] = (len(self.stencils), bits.shape[1], *(low + corner), *(high + corner), mirror)
            self.stencils = np.append(self.stencils, bits)
        return _joined([objects, pasted])

    def _warped(self, objects: Objects, layer: int) -> Objects:
        if not len(objects.classes):
            return objects
        matrix, before = self._geometry.matrices[layer], objects.instances.bboxes * float(self._geometry.scales[layer])
        if getattr(self._warp, "preserve_obb", False):  # Refitting gives each polygon that is cut a new box anyway.
            points = _projected(objects.instances.segments, matrix)
            boxes = np.stack([extreme(points[..., axis], 1) for extreme in _EXTREMES for axis in (0, 1)], axis=1)
        else:
            boxes, points = self._warp.apply_segments(objects.instances.segments, matrix, **self._told)
        warped = Objects(objects.classes, Instances(boxes, points, None, bbox_format="xyxy", normalized=False))
        after = _clipped(warped, *self._size, self._warp).instances.bboxes
        return warped.taken(self._warp.box_candidates(before.T, after.T, area_thr=POLYGON_AREA_SHARE))

    def for_cutmix(self, sample: int) -> tuple[np.ndarray, np.ndarray, bool]:
        self._samples[sample] = [own := _joined(self._samples[sample])]
        return own.instances.bboxes, self._to_cut_in[sample].instances.bboxes, True

    def bring(self, sample: int, chosen: np.ndarray, area: np.ndarray) -> None:
        left, top, right, bottom = area.astype(np.int32)
        brought = self._to_cut_in[sample].taken(chosen)
        brought.instances.add_padding(-left, -top)
        brought = _clipped(brought, right - left, bottom - top, self._stages.cutmix)
        brought = _with_area(brought) if getattr(self._stages.cutmix, "preserve_obb", False) else brought
        brought.instances.add_padding(left, top)
        self._samples[sample].append(brought)

    def add(self, sample: int, classes: np.ndarray, instances: Any) -> None:
        self._samples[sample] = [Objects(classes.reshape(-1, 1), instances)]

    def formatted(self, switches: np.ndarray) -> dict[str, np.ndarray]:
        width, height = self._size
        # Stock's last transform draws the masks and fits the oriented boxes. Of the image it needs only the size.
        formatter, frame = changed(self._stages.format, _format_img=len), np.empty((height, width, 0), np.uint8)
        samples = []
        for parts, (flip_x, flip_y, _) in zip(self._samples, switches.tolist(), strict=True):
            classes, instances = _joined(parts)
            if flip_y:
                instances.flipud(height)
            if flip_x:
                instances.fliplr(width)
            entries = formatter({"img": frame, "cls": classes, "instances": instances})
            samples.append({name: tensor.numpy() for name, tensor in entries.items() if name != "img"})
        return _collated(samples)


def _collated(samples: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    for position, sample in enumerate(samples):
        sample["batch_idx"] += position
        sample["cls"] = sample["cls"].reshape(-1, 1)
        if "masks" in sample and sample["masks"].dtype.kind == "f":  # Only where there is no label.
            sample["masks"] = sample["masks"].astype(np.uint8)
        if "sem_masks" in sample:
            sample["sem_masks"] = sample["sem_masks"][None]
    return {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
