"""Runs a data set's own transforms from a given seed, without touching the data set or the process's random state."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from yolo11_fast.guard.isolate import host_random_state, set_host_random_state
from yolo11_fast.integration.loader.settings import stages_of


@contextmanager
def seeded(python_seed: int, numpy_seed: int) -> Iterator[None]:
    random_state = host_random_state()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        set_host_random_state(random_state)


def has_drawn_like(python_stream: random.Random, numpy_stream: np.random.RandomState) -> bool:
    """At the end of a `seeded` block: whether it drew as often as these streams did, and nothing from torch."""
    return (
        random.random() == python_stream.random()
        and np.random.random_sample() == numpy_stream.random_sample()
        and torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())
    )


def draws_at_random(function: Callable[[], object]) -> bool:
    with seeded(0, 0):
        function()
        return not has_drawn_like(random.Random(0), np.random.RandomState(0))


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
