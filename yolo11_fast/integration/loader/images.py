"""The shapes that a data set's images will have once read, known before any is decoded."""

from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from ultralytics.data.utils import exif_size
from ultralytics.utils import NUM_THREADS


class Shapes(NamedTuple):
    """Width and height, (images, 2). Each decoded image is checked against `resized`."""

    original: np.ndarray
    resized: np.ndarray


def expected_shapes(dataset: Any) -> Shapes:
    if all("shape" in label for label in dataset.labels):
        original = np.array([label["shape"][::-1] for label in dataset.labels])
    else:  # `rect` removes them.
        with ThreadPool(NUM_THREADS) as threads:
            original = np.array(threads.map(_size_in_header, dataset.im_files))
    ratios = dataset.imgsz / original.max(1, keepdims=True)
    return Shapes(original, np.minimum(np.ceil(original * ratios), dataset.imgsz).astype(np.int64))


def _size_in_header(file: str) -> tuple[int, int]:
    with Image.open(file) as image:
        return exif_size(image)
