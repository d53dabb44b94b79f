"""Carries the boxes of all a batch's layers through their mosaics and warps at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from yolo11_fast.integration.loader.draws import NO_IMAGE
from yolo11_fast.integration.loader.geometry import Geometry, project
from yolo11_fast.integration.loader.stages import UnsupportedError

# The share of its area that a label must keep. A box around a cut polygon rightly shrinks much more.
BOX_AREA_SHARE, POLYGON_AREA_SHARE = 0.1, 0.01
MIXUP_LAYER, CUTMIX_LAYER = 1, 2
_ENTRIES = {"im_file", "shape", "cls", "bboxes", "segments", "keypoints", "normalized", "bbox_format"}


class Placed(NamedTuple):
    """The last axis of each array is the label. Boxes are left, top, right and bottom, in pixels."""

    used: list[dict[str, Any]]  # The data set's entry for each tile that has an image.
    polygons: list[np.ndarray]  # One for each label, or none at all.
    tiles: np.ndarray  # Ascending. A layer has four.
    classes: np.ndarray
    extents: np.ndarray  # Of the label's image.
    corners: np.ndarray
    lowest: np.ndarray  # The bounds of the canvas where it is a mosaic, as only that clamps its labels.
    highest: np.ndarray
    matrices: np.ndarray
    on_canvas: np.ndarray
    clamped: np.ndarray
    warped: np.ndarray  # Clamped to the sample.
    is_on_canvas: np.ndarray

    @property
    def is_shown(self) -> np.ndarray:
        """A polygon lies within its box, so only those whose boxes show need any work."""
        return self.is_on_canvas & has_area(self.warped)

    @property
    def is_clamped(self) -> np.ndarray:
        return (self.on_canvas != self.clamped).any(0)


def place(labels: Sequence[dict[str, Any]], geometry: Geometry, size: tuple[int, int]) -> Placed:
    """`labels` is the data set's own list."""
    tiles = np.flatnonzero(geometry.images != NO_IMAGE)
    used = [labels[image] for image in geometry.images.flat[tiles].tolist()]
    check_entries(used)
    tiles = np.repeat(tiles, np.array([len(label["cls"]) for label in used], np.int64))
    classes = np.concatenate([np.zeros((0, 1), np.float32), *[label["cls"] for label in used]]).ravel()
    boxes = np.concatenate([np.zeros((0, 4)), *[label["bboxes"] for label in used]])
    polygons = [polygon for label in used for polygon in label.get("segments", ())]
    if len(polygons) not in (0, len(classes)):
        raise UnsupportedError("some labels have polygons and others do not")

    layers, centres, sides = tiles // 4, boxes.T[:2], boxes.T[2:]
    corners, extents = geometry.label_corners.reshape(-1, 2)[tiles].T, geometry.extents.reshape(-1, 2)[tiles].T
    is_mosaic = geometry.is_mosaic[layers]
    lowest, highest = np.where(is_mosaic, 0, -np.inf), np.where(is_mosaic, geometry.canvases[layers, 0], np.inf)
    on_canvas = np.concatenate([(centres + side * sides / 2) * extents + corners for side in (-1, 1)])
    clamped = on_canvas.clip(lowest, highest)
    matrices = geometry.matrices.transpose(1, 2, 0)[..., layers]
    return Placed(
        used=used,
        polygons=polygons,
        tiles=tiles,
        classes=classes,
        extents=extents,
        corners=corners,
        lowest=lowest,
        highest=highest,
        matrices=matrices,
        on_canvas=on_canvas,
        clamped=clamped,
        warped=warp_boxes(clamped, matrices, size),
        is_on_canvas=~is_mosaic | has_area(clamped),
    )


def warp_boxes(boxes: np.ndarray, matrices: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    points = project(matrices, boxes[[0, 2, 0, 2]], boxes[[1, 1, 3, 3]])
    return np.concatenate((points.min(1), points.max(1))).clip(0, np.array(size * 2)[:, None])


def has_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[2] > boxes[0]) & (boxes[3] > boxes[1])


def check_entries(labels: Sequence[dict[str, Any]]) -> None:
    for label in labels:
        if not (label.keys() <= _ENTRIES and label["normalized"] and label["bbox_format"] == "xywh"):
            raise UnsupportedError(f"the labels of {label['im_file']} have entries or a format of their own")
