"""What the losses and their assigner take and return."""

import enum
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from torch import Tensor


class Labels(NamedTuple):
    """A batch's labels as one flat list, in any order. Rows whose image is −1 are padding."""

    images: Tensor  # (labels,): an index into the batch.
    classes: Tensor  # (labels,)
    # (labels, 4): centre x, centre y, width and height, as shares of the image's size. Rotated boxes add their angle.
    boxes: Tensor

    @staticmethod
    def of(batch: Mapping[str, Tensor]) -> "Labels":
        """From a batch as Ultralytics' loader makes it."""
        return Labels(batch["batch_idx"].reshape(-1), batch["cls"].reshape(-1), batch["bboxes"])


class AssignerSettings(NamedTuple):
    """The defaults are those with which YOLO11 trains."""

    top_k: int = 10
    second_top_k: int | None = None  # How many anchors a label keeps once contests are settled.
    alpha: float = 0.5
    beta: float = 6.0
    # For the test of which anchors lie inside a box, shorter sides count as this long. With a pair, sides shorter than
    # its first number count as its second.
    min_side: float | tuple[float, float] = 16.0
    eps: float = 1e-9

    def widening(self) -> tuple[float, float]:
        """The length under which a side is widened, and the length that it gets."""
        return self.min_side if isinstance(self.min_side, tuple) else (self.min_side, self.min_side)


class LossSettings(NamedTuple):
    """The defaults are YOLO11's. The first five are those of `AssignerSettings`."""

    top_k: int = 10
    second_top_k: int | None = None
    alpha: float = 0.5
    beta: float = 6.0
    min_side: float | tuple[float, float] | None = None  # None is the second stride.
    box_gain: float = 7.5
    class_gain: float = 0.5
    dfl_gain: float = 1.5

    def for_assigner(self, strides: Sequence[float]) -> AssignerSettings:
        min_side = strides[min(1, len(strides) - 1)] if self.min_side is None else self.min_side
        return AssignerSettings(self.top_k, self.second_top_k, self.alpha, self.beta, min_side)


class MaskSettings(NamedTuple):
    gain: float = 7.5
    overlap: bool = (
        True  # Whether an image's labels share one mask, in which they are 1, 2, … in the order of their rows.
    )
    resize: Literal["prototypes", "masks"] = "prototypes"  # Which of the two takes the other's size, if they differ.
    rounded_below: int = 0  # In an image with fewer assigned anchors, boxes are rounded to whole pixels of the mask.


class KeypointSettings(NamedTuple):
    pose_gain: float = 12.0
    visibility_gain: float = 1.0


class OrientedSettings(NamedTuple):
    angle_gain: float = 1.0
    from_logits: bool = False  # Whether the angle is (sigmoid(given) − 0.25)·π. Otherwise it is given in radians.
    variance_floor: float = 0.01  # Added to the variances of both boxes in the box term, in cells².
    aspect_scale: float = 3.0  # A box's angle term is weighted by exp(−(log(width / height) / aspect_scale)²).
    min_size: float = 2.0  # Labels with a side of fewer pixels are dropped.
    crossed_sizes: bool = False  # Whether that test measures widths by the image's height, and heights by its width.
    turned_distances: bool = True  # Whether the bins' targets are measured along the label's axes, or the image's.
    image_size: tuple[float, float] | None = None  # Height and width, where they are not the first level's.
    widens_targets: bool = False  # Whether `min_side` changes the label's box itself, and not only the inside test.


class LabelError(enum.IntFlag):
    IMAGE = 1
    CLASS = 2
    BOX = 4
    KEYPOINT = 8
    MASK = 16


_CAUSES = {
    LabelError.IMAGE: "an image index that is neither in the batch nor −1",
    LabelError.CLASS: "a class index that is negative, NaN or not below the number of classes",
    LabelError.BOX: "a box that is not finite",
    LabelError.KEYPOINT: "a keypoint that is not finite",
    LabelError.MASK: "a label whose mask is missing or not finite",
}


def raise_for_labels(label_errors: int) -> None:
    """Raise if `label_errors` has any bit set, naming the causes."""
    if causes := [cause for error, cause in _CAUSES.items() if label_errors & error]:
        raise ValueError(f"labels: expected valid labels, got {' and '.join(causes)}. The loss of that batch was NaN.")


class DetectionLoss(NamedTuple):
    terms: Tensor  # Each times its gain: box; mask, or pose and visibility, if any; class; DFL; angle, if any.
    assigned: Tensor  # (batch, anchors) int32: the row of each anchor's label, or −1.
    weights: Tensor  # (batch, anchors): each anchor's target score. That of an assigned anchor may be zero.
    label_errors: Tensor  # () int32: bits of `LabelError`.

    def check_labels(self) -> None:
        """Wait for the device, and raise if a label was bad."""
        raise_for_labels(int(self.label_errors))


class Assignment(NamedTuple):
    """Under Ultralytics' names. An anchor without a label has the class, box and index of its image's first row."""

    target_labels: Tensor  # (batch, anchors) int64
    target_bboxes: Tensor  # (batch, anchors, 4 or 5)
    target_scores: Tensor  # (batch, anchors, classes)
    fg_mask: Tensor  # (batch, anchors) bool
    target_gt_idx: Tensor  # (batch, anchors) int64
