"""Reads what known transforms ask for. Every attribute that their code reads is honoured here, or declines."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from yolo11_fast.integration.loader.effects import effect_chances
from yolo11_fast.integration.loader.facts import Facts
from yolo11_fast.integration.loader.stages import Stages, UnsupportedError, stages_of


@dataclass(frozen=True)
class Settings:
    """Fields named after a transform hold its probability, or None where it draws nothing."""

    facts: Facts
    channels: int
    size: tuple[int, int]  # Width and height, unless `rect` gives each batch its own.
    window: int  # How many recent images a mosaic's partners come from.
    fixed_partners: Sequence[int] | None  # In place of those, where the data set keeps its images in memory.
    mosaic: float
    mosaic_side: int
    copy_paste: float
    letterboxed: bool
    degrees: float
    translate: float
    scale: tuple[float, float]
    shear: float
    perspective: float
    mixup: float
    cutmix: float | None
    albumentations: float | None
    effects: tuple[float, ...]
    all_on_host: bool  # Every sample takes stock's transforms up to its colours.
    hsv_gains: tuple[float, float, float]
    flip_y: float
    flip_x: float
    bgr: float
    # What only the workers read, from their own copies of the transforms. A change here starts new workers.
    in_workers: tuple[Any, ...] = field(compare=False)

    @property
    def layer_count(self) -> int:
        """A base, then a mixup and a cutmix layer where either can occur."""
        return 3 if self.mixup or self.cutmix else 1


def read_settings(dataset: Any, facts: Facts) -> Settings:
    stages = stages_of(dataset)
    try:
        _check_arrangement(dataset, stages)
        return _read(dataset, stages, facts)
    except (AttributeError, TypeError) as error:
        raise UnsupportedError(f"the transforms keep their settings in another form ({error})") from None


def _check_arrangement(dataset: Any, stages: Stages) -> None:
    mixes = [stage for stage in (stages.mixup, stages.cutmix) if stage is not None]
    if any(mix.pre_transform is not stages.inner for mix in mixes) or stages.mosaic.pre_transform is not None:
        raise UnsupportedError("the mosaic, mixup or cutmix has transforms of its own")
    if hasattr(stages.warp, "border") == (stages.letterbox is None):  # An older warp has both, and a newer neither.
        raise UnsupportedError("the warp's letterbox has been added or removed")
    if any(mix.dataset is not dataset for mix in (stages.mosaic, *mixes)):
        raise UnsupportedError("the mosaic, mixup or cutmix takes its images from another data set")
    if (stages.flip_y.direction, stages.flip_x.direction) != ("vertical", "horizontal"):
        raise UnsupportedError("the flips are not a vertical and then a horizontal one")
    if (stages.format.bbox_format, stages.format.normalize, stages.format.batch_idx) != ("xywh", True, True):
        raise UnsupportedError("the labels are formatted in another way than for training")


def _read(dataset: Any, stages: Stages, facts: Facts) -> Settings:
    mosaic, warp, hsv, channels = stages.mosaic, stages.warp, stages.hsv, getattr(dataset, "channels", 3)
    if channels not in (1, 3) and facts.reverses_any_channels:
        raise UnsupportedError("this release reverses the order of any number of channels")
    size = tuple(warp.size) if stages.letterbox is None else tuple(stages.letterbox.new_shape)[::-1]
    has_effects = stages.albumentations.transform is not None
    effects = effect_chances(stages.albumentations) if has_effects and channels in (1, 3) else ()
    all_on_host = effects is None or not _kernel_renders(dataset, stages, facts, size)
    is_range = isinstance(warp.scale, tuple | list)
    return Settings(
        facts=facts,
        channels=channels,
        size=(size[0], size[1]),
        window=max(dataset.max_buffer_length - 1, 1),
        fixed_partners=_fixed_partners(dataset, mosaic),
        mosaic=mosaic.p,
        mosaic_side=mosaic.imgsz,
        copy_paste=stages.copy_paste.p,
        letterboxed=stages.letterbox is not None,
        degrees=warp.degrees,
        translate=warp.translate,
        scale=(warp.scale[0], warp.scale[1]) if is_range else (1 - warp.scale, 1 + warp.scale),
        shear=warp.shear,
        perspective=warp.perspective,
        mixup=stages.mixup.p,
        cutmix=None if stages.cutmix is None else stages.cutmix.p,
        albumentations=stages.albumentations.p if has_effects else None,
        effects=() if all_on_host or effects is None else effects,
        all_on_host=all_on_host,
        hsv_gains=(hsv.hgain, hsv.sgain, hsv.vgain),
        flip_y=stages.flip_y.p,
        flip_x=stages.flip_x.p,
        bgr=stages.format.bgr,
        in_workers=tuple(_attributes(stage) for stage in stages if stage is not None),
    )


def _attributes(stage: Any) -> tuple[Any, ...]:
    """Older warps keep the size of their latest result, which is no setting."""
    held = [value for name, value in vars(stage).items() if name != "size"]
    return tuple(repr(value) if isinstance(value, int | float | str | tuple | list) else id(value) for value in held)


def _fixed_partners(dataset: Any, mosaic: Any) -> Sequence[int] | None:
    if not getattr(mosaic, "buffer_enabled", True):
        return range(len(dataset))
    # Older releases go on drawing from the images that they happened to read last.
    is_in_memory = dataset.cache == "ram" and dataset.buffer and dataset.ims[0] is not None
    return tuple(dataset.buffer) if is_in_memory else None


def _kernel_renders(dataset: Any, stages: Stages, facts: Facts, size: tuple[int, ...]) -> bool:
    mosaic, paste, letterbox = stages.mosaic, stages.copy_paste, stages.letterbox
    if getattr(dataset, "channels", 3) > 3 and not facts.warp_fills_every_channel:
        return False
    if mosaic.p and (mosaic.n != 4 or tuple(mosaic.border) != (-mosaic.imgsz // 2,) * 2):
        return False
    if stages.cutmix is not None and stages.cutmix.p and not facts.cutmix_needs_labels:
        return False
    is_plain_paste = paste.mode == "flip" and stages.inner.transforms[1] is paste and not facts.pastes_by_chance
    if paste.p and not is_plain_paste and any(len(label["segments"]) for label in dataset.labels):
        return False
    if letterbox is None:
        return True
    stretches = letterbox.auto or getattr(letterbox, "scale_fill", False) or getattr(letterbox, "scaleFill", False)
    is_plain = letterbox.center and not stretches and getattr(letterbox, "padding_value", 114) == 114
    return is_plain and not any(stages.warp.border) and size == (mosaic.imgsz // 2 * 2,) * 2 == (dataset.imgsz,) * 2
