"""Where the images of a batch's layers lie on their canvases, and how each canvas is warped."""

from typing import NamedTuple

import numpy as np

from yolo11_fast.integration.loader.draws import NO_IMAGE
from yolo11_fast.integration.loader.settings import Settings

# Whether each tile of a mosaic lies left of, and above, the centre.
_BEFORE_CENTRE = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])


class Geometry(NamedTuple):
    """One row for each layer of each sample. Pairs are (x, y), in pixels."""

    images: np.ndarray  # (layers, 4)
    corners: np.ndarray  # (layers, 4, 2): each whole image's top left corner, which may be off the canvas.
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
    return Geometry(images, corners, extents, canvases, is_mosaic, *_warps(uniforms[:, 2:], canvases, settings, size))


def _warps(
    uniforms: np.ndarray, canvases: np.ndarray, settings: Settings, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    signed = 2 * uniforms - 1
    centre, lean, turn, shear, shift = np.tile(np.eye(3), (5, len(uniforms), 1, 1))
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
