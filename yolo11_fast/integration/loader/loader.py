"""The loader: draws each batch, has workers prepare it, uploads what is new and renders it."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from operator import is_
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo11_fast.guard import memory
from yolo11_fast.guard.verdict import Declined, Verdict, differs, fused_side, is_out_of_memory
from yolo11_fast.integration.loader import roles
from yolo11_fast.integration.loader.draws import NO_IMAGE, Drawer, Draws
from yolo11_fast.integration.loader.image_cache import CacheLostError, ImageCache, ring_bytes, spare_bytes
from yolo11_fast.integration.loader.images import Shapes, expected_shapes, sources_of
from yolo11_fast.integration.loader.leads import REDRAWN, SAMPLED, Leads
from yolo11_fast.integration.loader.packer import Order
from yolo11_fast.integration.loader.parcel import Parcel
from yolo11_fast.integration.loader.recipes import rendered
from yolo11_fast.integration.loader.settings import Settings, read_settings
from yolo11_fast.integration.loader.stages import UnsupportedError
from yolo11_fast.integration.loader.workers import Workers, redrawn_leads
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import obstacle_on
from yolo11_fast.ops.render_batch import render_batch
from yolo11_fast.reference import render_batch as reference


class RenderedBatch(dict[str, Any]):
    """Stock's batch, already on the device."""


class DeviceLoader:
    """Gives the batches of a stock loader's data set, with its sampler, batch size and number of workers.

    Its seed is torch's at construction. Raises UnsupportedError, here or during an epoch, where it would not give
    what stock gives. The image cache grows to the whole set if that takes no more than `pool_share` of the free
    memory, and leaves free `step_growth` times what is in use by then.
    """

    def __init__(
        self,
        stock: Any,
        device: torch.device,
        *,
        pool_share: float = 0.5,
        step_growth: float = 1.0,
        plan: Plan | None = None,
    ) -> None:
        if not 0 <= pool_share <= 1:
            raise ValueError(f"pool_share: expected a number from 0 to 1, got {pool_share}")
        if obstacle := obstacle_on(device):
            raise UnsupportedError(obstacle)
        self.stock, self.device, self.pool_share, self.step_growth = stock, device, pool_share, step_growth
        self.cache: ImageCache | None = None
        self._plan, self._seed = plan or Plan(), torch.initial_seed()
        self._settings = self._read_settings()
        self._check_collate()
        self._leads = Leads()
        self._workers: Workers | None = None
        self._epoch: Generator[RenderedBatch, None, None] | None = None
        self._shapes: Shapes
        self._sources: list[Any] = []
        self._checked_variants: set[bool] = set()
        self._may_grow = self._was_reset = True

    def __len__(self) -> int:
        return len(self.stock)

    def epoch(
        self,
        number: int,
        dtype: torch.dtype = torch.float32,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> Iterator[RenderedBatch]:
        """The batches of one epoch. This ends any epoch that is under way."""
        self._end_epoch()
        self._epoch = self._batches(number, dtype, memory_format)
        return self._epoch

    def reset(self) -> None:
        """From the next batch on, the images, the labels, the sampler and the transforms are all read afresh."""
        self._was_reset = True

    def unserved(self) -> Iterator[Sequence[int]]:
        """The sampler's batches with which another loader should go on, once this one is closed."""
        return iter(()) if self._was_reset else self._leads.rest()

    def close(self) -> None:
        """Stop the workers and free the image cache. A later epoch starts over."""
        self._end_epoch()
        self._start_over()
        self._drop_cache()
        self._was_reset = True

    def _end_epoch(self) -> None:
        if self._epoch is not None:
            self._epoch.close()
        self._epoch = None

    def _start_over(self) -> None:
        self._stop_workers()
        self._leads.close()
        self._leads, self._sources = Leads(), []

    def _drop_cache(self) -> None:
        """Its memory comes back at once, whatever traceback or unfinished generator may still refer to it."""
        if self.cache is not None:
            memory.let_go(self.cache)
            self.cache.give_back()
        self.cache = None

    def _stop_workers(self) -> None:
        if self._workers is not None:
            self._workers.stop()
        self._workers = None

    def _read_settings(self) -> Settings:
        if not hasattr(self.stock, "reset"):
            raise UnsupportedError(f"the loader is a {type(self.stock).__name__}, not an InfiniteDataLoader")
        if not (verdict := self._plan.recognise(roles.LOADER, self.stock)):
            raise UnsupportedError(verdict)
        return read_settings(self.stock.dataset, roles.recognise_dataset(self.stock.dataset, self._plan))

    def _check_collate(self) -> None:
        if self.stock.collate_fn is not self.stock.dataset.collate_fn:
            raise UnsupportedError("the loader has a collate function of its own")

    def _has_changed(self) -> bool:
        settings = self._read_settings()
        is_same = settings == self._settings and settings.in_workers == self._settings.in_workers
        return not (is_same and self._has_same_sources())

    def _has_same_sources(self) -> bool:
        return bool(self._sources) and all(map(is_, sources_of(self.stock.dataset), self._sources))

    def _batches(self, number: int, *form: Any) -> Generator[RenderedBatch, None, None]:
        left, is_new_pass = len(self), True
        while left:
            seeds = Random(f"{self._seed} {number} {left}")
            if self._was_reset:
                self._start_over()
                self._check_collate()
                self._was_reset, is_new_pass = False, True
            self._prepare(Random(seeds.random()))
            if is_new_pass:
                self._begin_pass(number, Random(f"{self._seed} {number} {left} order").getrandbits(63))
            is_new_pass, window = False, self._leads.window(self._settings.window)
            drawer = Drawer(self._settings, len(self.stock.dataset), window, seeds.getrandbits(63))
            with suppress(CacheLostError):
                for batch in self._rendered(map(drawer.draw, self._leads.take(left)), form):
                    left -= 1
                    self._leads.served()
                    yield batch
                    # Stock's workers see no change until they are reset. Without workers, it sees each at once.
                    if left and (self._was_reset or (not self.stock.num_workers and self._has_changed())):
                        break
        for mailbox in self._workers.mailboxes if self._workers is not None else ():
            mailbox.empty()

    def _begin_pass(self, number: int, seed: int) -> None:
        stock, recognise = self.stock, self._plan.recognise
        if hasattr(stock.dataset, "__getitems__"):
            raise UnsupportedError("the data set makes whole batches, in a __getitems__ of its own")
        if not recognise(roles.INDEXING, stock.dataset):
            self._leads.follow(REDRAWN, lambda: redrawn_leads(stock, seed))
        elif not (
            recognise(roles.SAMPLER, stock.batch_sampler) and self._leads.plan(stock.batch_sampler, number, seed)
        ):
            self._leads.follow(SAMPLED, lambda: iter(stock.batch_sampler))

    def _prepare(self, seeds: Random) -> None:
        dataset = self.stock.dataset
        if self._has_changed():
            self._stop_workers()
            self._settings = self._read_settings()
        if self.cache is not None and self.cache.is_lost:
            if not self.cache.has_grown:
                raise UnsupportedError(memory.GAVE_WAY)
            self.pool_share, self.cache = 0.0, None
        if not self._has_same_sources():
            self._sources, self._shapes = sources_of(dataset), expected_shapes(dataset)
            if self.cache is not None:
                self.cache.clear()
        sizes = self._shapes.resized.prod(1) * self._settings.channels
        batch = getattr(getattr(self.stock.batch_sampler, "sampler", None), "batch_size", dataset.batch_size)
        capacity = ring_bytes(sizes, self._settings, batch)
        if self.cache is not None and (self.cache.capacity < capacity or not np.array_equal(sizes, self.cache.sizes)):
            self._drop_cache()
            torch.cuda.empty_cache()  # Else its memory would count as in use, and the new cache could not grow.
        if self.cache is None:
            self.cache, self._may_grow = ImageCache(sizes, capacity, self.device), True
        self.cache.forget_awaited()
        if self._workers is None:
            seed, pinned = seeds.getrandbits(63), self.device.type == "cuda"
            self._workers = Workers(self.stock, self._settings, self._shapes, self._plan, seed, pinned=pinned)

    def _rendered(self, upcoming: Iterator[Draws], form: tuple[Any, ...]) -> Iterator[RenderedBatch]:
        assert self.cache is not None and self._workers is not None
        cache, parcels = self.cache, self._parcels(upcoming, self.cache, self._workers)
        if not self.stock.num_workers:
            yield from (memory.retried(self._render, parcel, cache, form) for parcel in parcels)
            return
        parcel = next(parcels, None)
        while parcel is not None:
            batch = memory.retried(self._render, parcel, cache, form)
            try:
                parcel = next(parcels, None)  # Its images upload during the step on this batch.
            except CacheLostError:  # This batch is sound, and so each attempt gets further.
                yield batch
                return
            yield batch

    def _parcels(self, upcoming: Iterator[Draws], cache: ImageCache, workers: Workers) -> Iterator[Parcel]:
        """Each parcel's images are on their way to the cache when it is yielded.

        The first time that the ring is full, orders pause until the batches before have been trained on. Only then
        is it known how much memory the steps leave for the whole set.
        """
        paused: list[Draws] = []

        def orders(batches: Iterator[Draws]) -> Iterator[Order]:
            for serial, draws in zip(count(), batches):
                needed = np.unique(draws.images[draws.images != NO_IMAGE])
                if self._may_grow and cache.would_wrap(needed):
                    paused.append(draws)
                    return
                missing = cache.place(needed)
                yield Order(draws, cache.starts(draws.images), missing, serial % len(workers.mailboxes))

        while True:
            for parcel in workers.parcels(orders(upcoming)):
                if isinstance(parcel, Verdict):
                    raise UnsupportedError(parcel)
                cache.check_files(parcel.stamps)
                if len(pixels := parcel.pixels()):
                    cache.upload(pixels)
                yield parcel
            if not paused:
                return
            self._grow_if_it_fits(cache)
            upcoming = chain([paused.pop()], upcoming)

    def _grow_if_it_fits(self, cache: ImageCache) -> None:
        self._may_grow = False
        if cache.total <= spare_bytes(self.device, self.pool_share, self.step_growth):
            try:
                cache.grow_to_whole()
            except RuntimeError as error:
                if not is_out_of_memory(error):  # Else another process was quicker.
                    raise

    def _render(self, parcel: Parcel, cache: ImageCache, form: tuple[Any, ...]) -> RenderedBatch:
        arrays = parcel.arrays_on(self.device)
        variant = "pastes" in arrays
        render = render_batch if variant in self._checked_variants else _render_and_check
        tensors = rendered(render, cache.pixels(), arrays, parcel.shape, *form)
        self._checked_variants.add(variant)
        return RenderedBatch(**tensors, **parcel.description)


def _render_and_check(*arguments: Any, **pastes: Any) -> Tensor:
    try:
        with fused_side():
            images = render_batch(*arguments, **pastes)
    except Declined as declined:
        raise UnsupportedError(declined.verdict) from None
    # They are meant to be bit-equal. A few values may still round the other way on some GPU, which does no harm.
    if (images != reference.render_batch(*arguments, **pastes)).count_nonzero() > images.numel() / 100:
        raise UnsupportedError(differs("the render kernel disagrees with its twin on the first batch"))
    return images
