"""Where the images of a batch's layers lie on their canvases, and how each canvas is warped."""

from typing import NamedTuple

import numpy as np

from yolo11_fast.integration.loader.draws import NO_IMAGE
from yolo11_fast.integration.loader.settings import Settings
from yolo11_fast.integration.loader.stages import UnsupportedError

# Whether each tile of a mosaic lies left of, and above, the centre.
_BEFORE_CENTRE = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])


class Geometry(NamedTuple):
    """One row for each layer of each sample. Pairs are (x, y), in pixels."""

    images: np.ndarray  # (layers, 4)
    corners: np.ndarray  # (layers, 4, 2): each whole image's top left corner, which may be off the canvas.
    label_corners: np.ndarray  # (layers, 4, 2): how far the image's labels move.
    extents: np.ndarray  # (layers, 4, 2): zero where there is no image.
    canvases: np.ndarray  # (layers, 2)
    is_mosaic: np.ndarray  # (layers,)
    matrices: np.ndarray  # (layers, 3, 3): from the canvas to the sample.
    scales: np.ndarray  # (layers,)


def lay_out(
    images: np.ndarray, uniforms: np.ndarray, extents: np.ndarray, settings: Settings, size: tuple[int, int]
) -> Geometry:
    """`extents` holds the width and height of every image of the data set."""
    side, is_mosaic = settings.mosaic_side, images[:, 1] != NO_IMAGE
    extents = extents[images] * (images != NO_IMAGE)[..., None]
    margin = (side + 1) // 2
    centres = (margin + uniforms[:, 1::-1] * (2 * side - 2 * margin)).astype(np.int64)
    corners = (centres[:, None] - extents * _BEFORE_CENTRE) * is_mosaic[:, None, None]
    canvases = np.where(is_mosaic[:, None], 2 * side, extents[:, 0])
    label_corners = corners.astype(np.float64)
    if settings.letterboxed and (is_alone := ~is_mosaic & (images[:, 0] != NO_IMAGE)).any():
        margins = size - extents[is_alone, 0]
        if margins.min(1).any():
            raise UnsupportedError("the letterbox resizes an image a second time")
        canvases[is_alone], corners[is_alone, 0] = size, margins // 2
        label_corners[is_alone, 0] = margins / 2 if settings.facts.pads_labels_by_halves else margins // 2
    warps = _warps(uniforms[:, 2:], canvases, settings, size)
    return Geometry(images, corners, label_corners, extents, canvases, is_mosaic, *warps)


def _warps(
    uniforms: np.ndarray, canvases: np.ndarray, settings: Settings, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """In fp32 and in stock's order, since a mask's pixels depend on the last bit of its polygon."""
    signed = 2 * uniforms - 1
    centre, lean, turn, shear, shift = np.tile(np.eye(3, dtype=np.float32), (5, len(uniforms), 1, 1))
    centre[:, :2, 2] = -canvases / 2
    lean[:, 2, :2] = signed[:, :2] * settings.perspective
    angles = np.radians(signed[:, 2] * settings.degrees)
    scales = settings.scale[0] + uniforms[:, 3] * (settings.scale[1] - settings.scale[0])
    turn[:, 0, 0] = turn[:, 1, 1] = scales * np.cos(angles)
    turn[:, 0, 1] = scales * np.sin(angles)
    turn[:, 1, 0] = -turn[:, 0, 1]
    shear[:, 0, 1], shear[:, 1, 0] = np.tan(np.radians(signed[:, 4:6].T * settings.shear))
    shift[:, :2, 2] = (0.5 + signed[:, 6:] * settings.translate) * size
    return shift @ shear @ turn @ lean @ centre, scales


def project(matrices: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Points through `matrices` of shape (3, 3, points), as an array whose first axis is (x, y)."""
    across, down, depth = (row[0] * x + row[1] * y + row[2] for row in matrices)
    return np.stack((across, down)) / depth
