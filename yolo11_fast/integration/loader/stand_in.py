"""Runs a data set's own transforms from a given seed, without touching the data set or the process's random state."""

import copy
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from yolo11_fast.guard.isolate import Draws, private_draws
from yolo11_fast.integration.loader.settings import stages_of


def has_drawn_like(draws: Draws, python_stream: random.Random, numpy_stream: np.random.RandomState) -> bool:
    """Whether `draws` has been drawn from as often as these streams have, and never by torch."""
    same_in_python = draws.python.random() == python_stream.random()
    return same_in_python and draws.numpy.random_sample() == numpy_stream.random_sample() and not draws.devices


def draws_at_random(function: Callable[[], object]) -> bool:
    with private_draws() as draws:
        function()
    return bool(draws)


class ChosenCompose:
    """Stands in for Albumentations' list of effects: it draws none, and applies those chosen for it."""

    p, transforms = 1.0, ()

    def __init__(self, effects: Sequence[Any]) -> None:
        self.effects = effects
        self.chosen: Sequence[int] = ()

    def __call__(self, image: np.ndarray) -> dict[str, np.ndarray]:
        for effect in (self.effects[index] for index in self.chosen):
            if hasattr(effect, "set_random_seed"):  # Older versions draw from the global generators.
                effect.set_random_seed(random.getrandbits(32))
            image = effect(force_apply=True, image=image)["image"]
        return {"image": image}


def stand_in(dataset: Any) -> Any:
    """A copy with transforms of its own, whose `buffer` changes only when it is assigned."""
    clone = copy.copy(dataset)
    clone.load_image = dataset.load_image
    replacements = {id(dataset): clone}
    if (compose := stages_of(dataset).albumentations.transform) is not None:
        replacements[id(compose)] = ChosenCompose(compose.transforms)
    clone.transforms = copy.deepcopy(dataset.transforms, replacements)
    return clone
