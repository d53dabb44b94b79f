"""Runs a sample's transforms as written, up to its colours, for what the kernel does not render."""

from collections.abc import Sequence
from typing import Any

from yolo11_fast.integration.loader.stages import Stages


def effect_chances(albumentations: Any) -> tuple[float, ...] | None:
    """How often each of Albumentations' effects is drawn, or None unless a sample that draws none stays as it is."""
    compose = albumentations.transform
    is_list = type(compose).__name__ == "Compose" and _is_albumentations(compose) and compose.p == 1
    if albumentations.contains_spatial or not is_list or not all(map(_obeys_its_chance, compose.transforms)):
        return None
    is_each_once = len(set(map(id, compose.transforms))) == len(compose.transforms)
    return tuple(effect.p for effect in compose.transforms) if is_each_once else None


def _obeys_its_chance(effect: Any) -> bool:
    """Other lists do not: `OneOrOther`, for one, always applies something."""
    is_single = not hasattr(effect, "transforms") or type(effect).__name__ == "OneOf"
    return is_single and _is_albumentations(effect) and not getattr(effect, "always_apply", False)


def _is_albumentations(transform: Any) -> bool:
    """Whether the code that decides if it applies is the library's own."""
    methods = [getattr(transform, name) for name in ("__call__", "should_apply") if hasattr(transform, name)]
    homes = [getattr(method, "__globals__", {}).get("__name__", "") for method in methods]
    return bool(homes) and all(home.startswith("albumentations.") for home in homes)


def through_stock(dataset: Any, stages: Stages, lead: int, drawn: Sequence[bool] | None) -> dict[str, Any]:
    """`drawn` says which effects apply, if that is decided. Partners come from the data set's own recent images."""
    gates = [] if drawn is None else [stages.albumentations, *stages.albumentations.transform.transforms]
    chances = [gate.p for gate in gates]
    try:
        for gate, is_open in zip(gates, (True, *(drawn or ())), strict=False):
            gate.p = float(is_open)
        sample = dataset.get_image_and_label(lead)
        for stage in stages.before_colours:
            sample = stage(sample)
        return sample
    finally:
        for gate, chance in zip(gates, chances, strict=True):
            gate.p = chance
