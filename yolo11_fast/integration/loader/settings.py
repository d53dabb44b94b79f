"""Reads what a stock data set's transforms ask for, and refuses what the kernel does not render."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from ultralytics.data import augment
from ultralytics.data.dataset import YOLODataset

# A sample with an Albumentations effect decodes its four images anew: about twice what stock spends on a sample.
MOST_EFFECT_SHARE = 0.25


class UnsupportedError(Exception):
    """The device loader would not give what stock's gives. The message says why, as a clause."""


class Stages(NamedTuple):
    mosaic: Any
    copy_paste: Any
    warp: Any
    mixup: Any
    cutmix: Any
    albumentations: Any
    hsv: Any
    flip_y: Any
    flip_x: Any
    format: Any


@dataclass(frozen=True)
class Settings:
    """Fields named after a transform hold its probability."""

    channels: int
    size: tuple[int, int]  # Width and height, unless `rect` gives each batch its own.
    window: int  # How many recent images a mosaic's partners come from.
    partners_from_whole_set: bool
    mosaic: float
    mosaic_side: int
    degrees: float
    translate: float
    scale: tuple[float, float]
    shear: float
    perspective: float
    mixup: float
    cutmix: float
    cutmix_beta: float
    cutmix_tries: int
    albumentations: float | None  # None where it is not installed.
    effects: tuple[float, ...]
    hsv_gains: tuple[float, float, float]
    flip_y: float
    flip_x: float
    bgr: float

    @property
    def layer_count(self) -> int:
        """A base, then a mixup and a cutmix layer where either can occur."""
        return 3 if self.mixup or self.cutmix else 1


def stages_of(dataset: Any) -> Stages:
    if type(dataset) is not YOLODataset:
        raise UnsupportedError(f"the data set is a {type(dataset).__name__}, not a YOLODataset")
    if dataset.use_segments or dataset.use_keypoints or dataset.use_obb:
        raise UnsupportedError("masks, keypoints and oriented boxes are not rendered")
    outer = _members(dataset.transforms)
    inner = _members(outer[0]) if outer else []
    if len(inner) == 3 and type(inner[2]) is augment.CopyPaste:  # Where `copy_paste_mode="mixup"` puts it.
        inner = [inner[0], inner[2], inner[1]]
    found = inner + outer[1:]
    expected = "Mosaic CopyPaste RandomPerspective MixUp CutMix Albumentations RandomHSV RandomFlip RandomFlip Format"
    if [type(stage) for stage in found] != [getattr(augment, name) for name in expected.split()]:
        names = ", ".join(type(stage).__name__ for stage in found) or type(dataset.transforms).__name__
        raise UnsupportedError(f"the transforms are not stock's list for training ({names})")
    stages = Stages(*found)
    if not (stages.mixup.pre_transform is stages.cutmix.pre_transform is outer[0]):
        raise UnsupportedError("mixup or cutmix has transforms of its own")
    return stages


def _members(compose: Any) -> list[Any]:
    return list(compose.transforms) if type(compose) is augment.Compose else []


def has_polygons(dataset: Any) -> bool:
    return any(len(label["segments"]) for label in dataset.labels)


def read_settings(dataset: Any) -> Settings:
    stages = stages_of(dataset)
    if stages.copy_paste.p and has_polygons(dataset):  # Without polygons it does nothing.
        raise UnsupportedError("copy-paste is not rendered")
    try:
        return _read(dataset, stages)
    except (AttributeError, TypeError) as error:
        raise UnsupportedError(f"the transforms keep their settings in another form ({error})") from error


def _read(dataset: Any, stages: Stages) -> Settings:
    warp, hsv = stages.warp, stages.hsv
    return Settings(
        channels=dataset.channels,
        size=(warp.size[0], warp.size[1]),
        window=max(dataset.max_buffer_length - 1, 1),
        partners_from_whole_set=not stages.mosaic.buffer_enabled,
        mosaic=stages.mosaic.p,
        mosaic_side=stages.mosaic.imgsz,
        degrees=warp.degrees,
        translate=warp.translate,
        scale=(warp.scale[0], warp.scale[1])
        if isinstance(warp.scale, tuple | list)
        else (1 - warp.scale, 1 + warp.scale),
        shear=warp.shear,
        perspective=warp.perspective,
        mixup=stages.mixup.p,
        cutmix=stages.cutmix.p,
        cutmix_beta=stages.cutmix.beta,
        cutmix_tries=stages.cutmix.num_areas,
        albumentations=None if stages.albumentations.transform is None else stages.albumentations.p,
        effects=_effect_chances(stages.albumentations) if dataset.channels in (1, 3) else (),
        hsv_gains=(hsv.hgain, hsv.sgain, hsv.vgain),
        flip_y=stages.flip_y.p,
        flip_x=stages.flip_x.p,
        bgr=stages.format.bgr,
    )


def _effect_chances(albumentations: Any) -> tuple[float, ...]:
    if (compose := albumentations.transform) is None:
        return ()
    if albumentations.contains_spatial:
        raise UnsupportedError("an Albumentations transform moves pixels")
    if not type(compose).__name__.endswith("Compose") or compose.p != 1:
        raise UnsupportedError("the Albumentations transforms are not a plain list")
    chances = tuple(effect.p for effect in compose.transforms)
    if (share := albumentations.p * (1 - prod(1 - chance for chance in chances))) > MOST_EFFECT_SHARE:
        raise UnsupportedError(f"{share:.0%} of samples draw an Albumentations effect, which stock does faster")
    return chances


class Snapshot:
    """Every attribute and method of a data set and its transforms, to notice when one is replaced."""

    def __init__(self, dataset: Any) -> None:
        owners = [dataset, dataset.transforms, *stages_of(dataset)]
        classes = dict.fromkeys(base for owner in owners for base in type(owner).__mro__[:-1])
        self.values = owners + [value for owner in owners for value in vars(owner).values()]
        self.values += [value for base in classes for value in vars(base).values() if callable(value)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and list(map(id, self.values)) == list(map(id, other.values))
