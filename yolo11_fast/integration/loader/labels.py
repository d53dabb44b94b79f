"""Carries the labels of all a batch's layers through their mosaics and warps, and filters them by stock's rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ultralytics.data.augment import RandomPerspective
from ultralytics.utils.ops import resample_segments

from yolo11_fast.integration.loader.draws import NO_IMAGE
from yolo11_fast.integration.loader.geometry import Geometry, project
from yolo11_fast.integration.loader.polygons import visible_boxes
from yolo11_fast.integration.loader.settings import UnsupportedError

# The share of its area that a label must keep. A box around a cut polygon rightly shrinks much more.
BOX_AREA_SHARE, POLYGON_AREA_SHARE = 0.1, 0.01
# Stock resamples each polygon to this many points, which decides where one clamped to the canvas bends.
DENSE_POINTS = 1000


class LayerLabels(NamedTuple):
    layers: np.ndarray  # (labels,), ascending.
    classes: np.ndarray  # (labels,)
    boxes: np.ndarray  # (4, labels): left, top, right and bottom in the sample's pixels.
    from_polygons: bool


def warp_labels(labels: Sequence[dict[str, Any]], geometry: Geometry, size: tuple[int, int]) -> LayerLabels:
    """`labels` is the data set's own list."""
    tiles = np.flatnonzero(geometry.images != NO_IMAGE)
    used = [labels[image] for image in geometry.images.flat[tiles].tolist()]
    tiles = np.repeat(tiles, np.array([len(label["cls"]) for label in used], np.int64))
    if not len(tiles):
        return LayerLabels(tiles, np.zeros(0), np.zeros((4, 0)), False)
    layers = tiles // 4
    classes = np.concatenate([label["cls"] for label in used]).ravel()
    centres, sides = np.concatenate([label["bboxes"] for label in used]).T.reshape(2, 2, -1).astype(np.float64)
    polygons = [polygon for label in used for polygon in label["segments"]]
    if len(polygons) not in (0, len(classes)):
        raise UnsupportedError("some labels have polygons and others do not")

    corners, extents = geometry.corners.reshape(-1, 2)[tiles].T, geometry.extents.reshape(-1, 2)[tiles].T
    is_mosaic = geometry.is_mosaic[layers]
    # Only a mosaic clamps its labels to the canvas.
    lowest, highest = np.where(is_mosaic, 0, -np.inf), np.where(is_mosaic, geometry.canvases[layers, 0], np.inf)
    placed = np.concatenate([(centres + side * sides / 2) * extents + corners for side in (-1, 1)])
    clamped = placed.clip(lowest, highest)
    kept = ~is_mosaic | (clamped[2:] > clamped[:2]).all(0)

    matrices = geometry.matrices.transpose(1, 2, 0)[..., layers]
    points = project(matrices, clamped[[0, 2, 0, 2]], clamped[[1, 1, 3, 3]])
    boxes = np.concatenate((points.min(1), points.max(1))).clip(0, np.array(size * 2)[:, None])

    if polygons:
        # A polygon lies within its box, so only those whose boxes show need any work.
        kept &= (boxes[2:] > boxes[:2]).all(0)
        if len(shown := np.flatnonzero(kept)):
            is_clamped = (placed != clamped).any(0)[shown]
            outlines = [
                _dense(polygons[index]) if dense else polygons[index]
                for index, dense in zip(shown.tolist(), is_clamped.tolist(), strict=True)
            ]
            lengths = np.array([len(outline) for outline in outlines])

            def per_vertex(values: np.ndarray) -> np.ndarray:
                return np.repeat(values[..., shown], lengths, axis=-1)

            vertices = np.concatenate(outlines).T * per_vertex(extents) + per_vertex(corners)
            vertices = np.minimum(np.maximum(vertices, per_vertex(lowest)), per_vertex(highest))
            boxes[:, shown] = visible_boxes(project(per_vertex(matrices), *vertices), lengths, size)

    area_share = POLYGON_AREA_SHARE if polygons else BOX_AREA_SHARE
    kept &= RandomPerspective.box_candidates(clamped * geometry.scales[layers], boxes, area_thr=area_share)
    return LayerLabels(layers[kept], classes[kept], boxes[:, kept], bool(polygons))


def _dense(polygon: np.ndarray) -> np.ndarray:
    return resample_segments([polygon], DENSE_POINTS)[0] if len(polygon) < DENSE_POINTS else polygon
