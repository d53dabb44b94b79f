"""The shapes that a data set's images will have once read, known before any is decoded, and where they come from."""

import os
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from ultralytics.data.utils import exif_size

_SOURCES = ("labels", "im_files", "npy_files", "ims", "imgsz", "channels", "cv2_flag", "rect", "batch", "batch_shapes")


class Shapes(NamedTuple):
    """Width and height, (images, 2). Each decoded image is checked against `resized`."""

    original: np.ndarray
    resized: np.ndarray


def expected_shapes(dataset: Any) -> Shapes:
    if all("shape" in label for label in dataset.labels):
        original = np.array([label["shape"][::-1] for label in dataset.labels])
    else:  # `rect` removes them.
        with ThreadPool(8) as threads:
            original = np.array(threads.map(_size_in_header, dataset.im_files))
    side = np.max(dataset.imgsz)
    return Shapes(
        original, np.minimum(np.ceil(original * (side / original.max(1, keepdims=True))), side).astype(np.int64)
    )


def _size_in_header(file: str) -> tuple[int, int]:
    with Image.open(file) as image:
        return exif_size(image)


def sources_of(dataset: Any) -> list[Any]:
    """What the known code reads of a data set as it makes a sample, but for its transforms."""
    return [vars(dataset).get(name) for name in _SOURCES]


def stamp_of(file: str) -> tuple[Any, ...]:
    """It changes when the file is written again."""
    try:
        status = os.stat(file)  # noqa: PTH116  Making a Path would cost more than the call.
    except OSError:  # The data set says so itself, if it ever needs the file.
        return (file,)
    return file, status.st_mtime_ns, status.st_size
