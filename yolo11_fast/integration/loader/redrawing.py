"""Runs the `__getitem__` of a data set that only chooses another index, as class balancing does."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import is_
from typing import Any, NoReturn

import numpy as np
from torch.utils.data import Dataset

from yolo11_fast.guard.verdict import Verdict, unsupported
from yolo11_fast.integration.loader.images import sources_of
from yolo11_fast.integration.loader.stages import UnsupportedError

_DOES_MORE = unsupported("the data set's __getitem__ does more than choose an index")


class _Sealed:
    """Stands for a sample, or for the transforms. It notes any look inside, even if the error is caught."""

    def __init__(self, looks: list[str], call: Callable[[Any], Any] | None = None) -> None:
        object.__setattr__(self, "held", (looks, call))

    def _refuse(self, *_: Any) -> NoReturn:
        object.__getattribute__(self, "held")[0].append("look")
        raise TypeError("this stands in for a sample")

    def __call__(self, *arguments: Any) -> Any:
        return (object.__getattribute__(self, "held")[1] or _Sealed._refuse.__get__(self))(*arguments)

    def __bool__(self) -> bool:
        return True

    __getattribute__ = __setattr__ = __getitem__ = __setitem__ = __delitem__ = __contains__ = _refuse
    __iter__ = __len__ = __or__ = __ror__ = _refuse


class Redrawing(Dataset[Any]):
    """Runs a data set's own `__getitem__` on sealed samples, to see which image it returns untouched."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, index: Any) -> tuple[int, int] | Verdict:
        """The index that was drawn, and a checksum of its labels."""
        looks: list[str] = []
        read: dict[int, tuple[_Sealed, Any]] = {}
        finished: dict[int, tuple[_Sealed, Any]] = {}

        def sealed(kind: dict[int, tuple[_Sealed, Any]], drawn: Any) -> _Sealed:
            sample = _Sealed(looks)
            kind[id(sample)] = sample, drawn
            return sample

        def transform(sample: Any) -> _Sealed:
            looks.extend(["transforms"] * (id(sample) not in read))
            return sealed(finished, read.pop(id(sample))[1])

        attributes = vars(self.dataset)
        transforms = attributes["transforms"]
        attributes.update(transforms=_Sealed(looks, transform), get_image_and_label=lambda index: sealed(read, index))
        before = [attributes["transforms"], *sources_of(self.dataset)]
        try:
            drawn = range(len(self.dataset.labels))[finished[id(self.dataset[index])][1]]
        except Exception:  # Stock's loader meets any error that is not due to the seals.
            return _DOES_MORE
        finally:
            is_as_before = all(map(is_, [attributes["transforms"], *sources_of(self.dataset)], before))
            attributes["transforms"] = transforms
            del attributes["get_image_and_label"]
        return _DOES_MORE if looks or not is_as_before else (drawn, checksum(self.dataset, drawn))


def checksum(dataset: Any, index: int) -> int:
    label = dataset.labels[index]
    arrays = chain((label["cls"], label["bboxes"], label.get("keypoints")), label.get("segments", ()))
    parts = [np.asarray(array).tobytes() for array in arrays if array is not None]
    return zlib.crc32(b"".join([*parts, str((dataset.im_files[index], *label)).encode()]))


def redrawn(batches: Iterator[Sequence[Any]], dataset: Any) -> Iterator[list[int]]:
    """The indices in batches from `Redrawing`. A worker that has edited its labels no longer has the data set's."""
    for batch in batches:
        if any(isinstance(drawn, Verdict) or checksum(dataset, drawn[0]) != drawn[1] for drawn in batch):
            raise UnsupportedError(_DOES_MORE)
        yield [index for index, _ in batch]
