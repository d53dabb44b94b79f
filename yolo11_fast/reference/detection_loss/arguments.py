"""What the detection loss takes and returns."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor


class Labels(NamedTuple):
    """A batch's labels as one flat list, in any order. Rows whose image is −1 are padding."""

    images: Tensor  # (labels,): an index into the batch.
    classes: Tensor  # (labels,)
    boxes: Tensor  # (labels, 4): centre x, centre y, width and height, as shares of the image's size.

    @staticmethod
    def of(batch: Mapping[str, Tensor]) -> "Labels":
        """From a batch as Ultralytics' loader makes it."""
        return Labels(batch["batch_idx"].reshape(-1), batch["cls"].reshape(-1), batch["bboxes"])


class LossSettings(NamedTuple):
    """The defaults are YOLO11's."""

    top_k: int = 10
    second_top_k: int | None = None  # How many anchors a label keeps once contests are settled.
    alpha: float = 0.5
    beta: float = 6.0
    # For the test of which anchors lie inside a box, shorter sides count as this long. None is the second stride.
    min_side: float | None = None
    box_gain: float = 7.5
    class_gain: float = 0.5
    dfl_gain: float = 1.5

    def min_side_for(self, strides: Sequence[float]) -> float:
        return float(strides[min(1, len(strides) - 1)] if self.min_side is None else self.min_side)


class LabelError(enum.IntFlag):
    IMAGE = 1
    CLASS = 2
    BOX = 4


_CAUSES = {
    LabelError.IMAGE: "an image index that is neither in the batch nor −1",
    LabelError.CLASS: "a class index that is negative, NaN or not below the number of classes",
    LabelError.BOX: "a box that is not finite",
}


def raise_for_labels(label_errors: int) -> None:
    """Raise if `label_errors` has any bit set, naming the causes."""
    if causes := [cause for error, cause in _CAUSES.items() if label_errors & error]:
        raise ValueError(f"labels: expected valid labels, got {' and '.join(causes)}. The loss of that batch was NaN.")


class DetectionLoss(NamedTuple):
    terms: Tensor  # (3,): box, class and DFL, each times its gain.
    assigned: Tensor  # (batch, anchors) int32: the row of each anchor's label, or −1.
    weights: Tensor  # (batch, anchors): each anchor's target score. That of an assigned anchor may be zero.
    label_errors: Tensor  # () int32: bits of `LabelError`.

    def check_labels(self) -> None:
        """Wait for the device, and raise if a label was bad."""
        raise_for_labels(int(self.label_errors))
