"""Finds the transforms of a data set by their places in stock's list for training."""

from typing import Any, NamedTuple

from yolo11_fast.guard.verdict import Declined, Verdict, unsupported


class UnsupportedError(Declined):
    """The device loader would not give what stock's gives. The message says why, as a clause."""

    def __init__(self, reason: Verdict | str) -> None:
        super().__init__(unsupported(reason) if isinstance(reason, str) else reason)


class Stages(NamedTuple):
    outer: Any  # The whole list.
    inner: Any  # The list that makes one layer: the mosaic, copy-paste and the warp.
    mosaic: Any
    copy_paste: Any
    letterbox: Any  # None in releases whose warp takes an image as it is.
    warp: Any
    mixup: Any
    cutmix: Any  # None in releases that have none.
    albumentations: Any
    hsv: Any
    flip_y: Any
    flip_x: Any
    format: Any

    @property
    def before_colours(self) -> list[Any]:
        return [stage for stage in (self.inner, self.mixup, self.cutmix, self.albumentations) if stage is not None]


def stages_of(dataset: Any) -> Stages:
    """Whether each has the code that belongs in its place is for `recognise_dataset` to say."""
    outer = _members(getattr(dataset, "transforms", None))
    if not outer:
        own = f"a {type(dataset).__name__} has no list of Ultralytics' transforms"
        raise UnsupportedError(
            "classification keeps torchvision's transforms" if hasattr(dataset, "torch_transforms") else own
        )
    inner = _members(outer[0])
    mixes = outer[1:-5]
    if len(inner) != 3 or len(mixes) not in (1, 2):
        names = ", ".join(type(stage).__name__ for stage in (*inner, *outer[bool(inner) :]))
        raise UnsupportedError(f"the transforms are not stock's list for training ({names})")
    mosaic, copy_paste, warp = inner
    if getattr(warp, "mode", None) == "mixup":  # In this mode, copy-paste comes last.
        copy_paste, warp = warp, copy_paste
    letterbox, cutmix = getattr(warp, "pre_transform", None), mixes[1] if len(mixes) == 2 else None
    return Stages(dataset.transforms, outer[0], mosaic, copy_paste, letterbox, warp, mixes[0], cutmix, *outer[-5:])


def _members(compose: Any) -> list[Any]:
    members = getattr(compose, "transforms", None)
    return members if isinstance(members, list) else []
