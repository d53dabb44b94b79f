"""The families of losses that have a fused form. A criterion belongs to the first of these that matches it."""

from typing import Any

from yolo11_fast.integration.criterion.families.detection import Detection
from yolo11_fast.integration.criterion.families.keypoints import Keypoints
from yolo11_fast.integration.criterion.families.masks import Masks
from yolo11_fast.integration.criterion.families.oriented import Oriented

FAMILIES: tuple[type[Detection], ...] = (Masks, Keypoints, Oriented, Detection)


def family_of(criterion: Any) -> type[Detection]:
    return next(family for family in FAMILIES if family.matches(criterion))
