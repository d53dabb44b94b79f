"""Runs a data set's own transforms from a given seed, without touching the data set or the process's random state."""

import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from yolo11_fast.integration.loader.settings import stages_of


@contextmanager
def seeded(python_seed: int, numpy_seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def next_draws() -> tuple[float, float]:
    """Two blocks with the same seeds end with the same values here only if they drew equally often."""
    return random.random(), np.random.random_sample()


class ChosenEffects:
    """Stands in for Albumentations' list of effects: applies those chosen, and no others."""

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
        replacements[id(compose)] = ChosenEffects(compose.transforms)
    clone.transforms = copy.deepcopy(dataset.transforms, replacements)
    return clone
