"""The random choices of a batch that decide which images it needs.

They are drawn in the order in which stock's transforms draw from `random`. So from one seed both make the same
batch, which is how the probe and the tests compare them.
"""

from collections.abc import Iterable, Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from yolo11_fast.integration.loader.settings import Settings

NO_IMAGE = -1
_NO_LAYER = [NO_IMAGE] * 4 + [0.5] * 10


class Window:
    """The images most recently loaded, from which mosaics take their partners."""

    def __init__(self, length: int, images: Iterable[int]) -> None:
        self.length, self.images = length, list(dict.fromkeys(images))[-length:]
        self._members = set(self.images)

    def admit(self, image: int) -> None:
        if image not in self._members:
            self._members.add(image)
            self.images.append(image)
            if len(self.images) > self.length:
                self._members.remove(self.images.pop(0))


class Draws(NamedTuple):
    leads: Sequence[int]
    images: np.ndarray  # (batch, layers, 4): a mosaic, one image and then NO_IMAGE, or no layer at all.
    geometry: np.ndarray  # (batch, layers, 10) in [0, 1): two for the mosaic's centre, eight for the warp.
    switches: np.ndarray  # (batch, 3): flip x, flip y, swap channels.
    # By their places, the samples that take stock's transforms and have no layer, with the effects that they drew.
    on_host: dict[int, list[bool] | None]
    seed: int  # For what stock draws from NumPy: the mixes' ratios and areas, and the HSV gains.


class Drawer:
    def __init__(self, settings: Settings, image_count: int, window: Window, seed: int) -> None:
        self.settings, self.image_count, self.window = settings, image_count, window
        self.stream, self._own_stream = Random(seed), Random(f"effects {seed}")

    def draw(self, leads: Sequence[int]) -> Draws:
        settings, uniform = self.settings, self.stream.random
        layers: list[float] = []
        switches, on_host = [], {}
        for position, lead in enumerate(leads):
            if settings.all_on_host or any(effects := self._effects()):
                on_host[position], sample = None if settings.all_on_host else effects, _NO_LAYER * 3
            else:
                sample = self._sample(lead)
            layers += sample[: len(_NO_LAYER) * settings.layer_count]
            flip_y, flip_x = uniform() < settings.flip_y, uniform() < settings.flip_x
            switches.append((flip_x, flip_y, uniform() > settings.bgr))
        table = np.array(layers).reshape(len(leads), settings.layer_count, -1)
        images = table[..., :4].astype(np.int64)
        return Draws(leads, images, table[..., 4:], np.array(switches), on_host, self._own_stream.getrandbits(32))

    def _effects(self) -> list[bool]:
        uniform = self._own_stream.random
        is_open = self.settings.effects and uniform() < (self.settings.albumentations or 0)
        return [uniform() < chance for chance in self.settings.effects] if is_open else []

    def _sample(self, lead: int) -> list[float]:
        sample = self._layer(lead)
        for chance in (self.settings.mixup, self.settings.cutmix):
            is_mixed = chance is not None and self.stream.random() < chance
            sample += self._layer(self.stream.randrange(self.image_count)) if is_mixed else _NO_LAYER
        if self.settings.albumentations is not None:
            self.stream.random()  # Stock draws here whether to try its effects.
        return sample

    def _layer(self, lead: int) -> list[float]:
        uniform, fixed = self.stream.random, self.settings.fixed_partners
        self.window.admit(lead)
        if uniform() >= self.settings.mosaic:
            mosaic = [NO_IMAGE, NO_IMAGE, NO_IMAGE, 0.5, 0.5]
        elif isinstance(fixed, range):
            mosaic = [*[self.stream.choice(fixed) for _ in range(3)], uniform(), uniform()]
        else:
            mosaic = [*self.stream.choices(fixed or self.window.images, k=3), uniform(), uniform()]
        return [lead, *mosaic, *[uniform() for _ in range(8)]]
