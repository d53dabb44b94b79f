from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.integration.loader.support import CPU
from yolo11_fast.integration.loader.image_cache import ImageCache, spare_bytes

GIB = 2**30


@settings(max_examples=60)
@given(seed=st.integers(0, 2**32 - 1), share=st.floats(0, 1.1), ahead=st.integers(0, 6), grows=st.booleans())
def test_every_batch_finds_its_images_intact(seed, share, ahead, grows):
    """Whatever the ring's size, however far ahead batches are placed, and whenever those are given up."""
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 20, 40)
    cache = ImageCache(sizes, int(np.clip(share * sizes.sum(), np.sort(sizes)[-5:].sum(), sizes.sum())), CPU)
    placed = deque()

    def take_turns(leaving):
        while len(placed) > leaving:
            needed, starts, missing = placed.popleft()
            if len(missing):
                cache.upload(torch.from_numpy(np.repeat(missing, sizes[missing]).astype(np.uint8)))
            for image, start in zip(needed, starts, strict=True):
                assert cache.pixels()[start : start + sizes[image]].tolist() == [image] * sizes[image]

    for _ in range(60):
        needed = np.unique(random.integers(0, len(sizes), random.integers(0, 6)))
        if grows and cache.would_wrap(needed):
            take_turns(leaving=0)
            cache.grow_to_whole()
        missing = cache.place(needed)
        placed.append((needed, cache.starts(needed), missing))
        take_turns(leaving=ahead)
        if random.random() < 0.1:
            placed.clear()
            cache.forget_awaited()


@pytest.mark.parametrize(
    ("free", "in_use", "allowed_share", "step_growth", "spare"),
    [(70, 8, 1, 1, 35), (45, 33, 1, 1, 12), (30, 48, 1, 1, -18), (70, 4, 1, 9, 34), (70, 8, 0.25, 1, 4)],
)
def test_the_cache_leaves_room_for_the_step_again(monkeypatch, free, in_use, allowed_share, step_growth, spare):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: in_use * GIB)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: allowed_share)
    assert spare_bytes(torch.device("cuda:0"), 0.5, step_growth) == spare * GIB
