"""The loader: draws each batch, has workers prepare it, uploads what is new and renders it."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import chain
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from ultralytics.data.build import InfiniteDataLoader

from yolo11_fast.integration.loader.check import probe
from yolo11_fast.integration.loader.draws import NO_IMAGE, Drawer, Draws, Window
from yolo11_fast.integration.loader.image_cache import Pool, ring_bytes, spare_bytes
from yolo11_fast.integration.loader.images import expected_shapes
from yolo11_fast.integration.loader.packer import PREFETCH, Order, Packer
from yolo11_fast.integration.loader.parcel import Parcel
from yolo11_fast.integration.loader.settings import Settings, Snapshot, UnsupportedError, read_settings
from yolo11_fast.integration.swap import obstacle_on
from yolo11_fast.ops.render_batch import render_batch
from yolo11_fast.reference import render_batch as reference

POOL_SHARE = 0.5


class RenderedBatch(dict[str, Any]):
    """Stock's batch, already on the device."""

    was_preprocessed = False


class _Orders:
    """The sampler of the workers' DataLoader, which cannot be given another once it is built."""

    source: Iterator[Order] = iter(())

    def __iter__(self) -> Iterator[Order]:
        return self.source


def _as_it_is(parcel: Any) -> Any:
    return parcel


class DeviceLoader:
    """Gives the batches of a stock loader's data set, with its sampler, batch size and number of workers.

    Its seed is torch's at construction. Raises UnsupportedError, here or during an epoch, where it would not give
    what stock gives. The pool grows to the whole set if that takes no more than `pool_share` of the free memory, and
    leaves free `step_growth` times what is in use by then.
    """

    def __init__(
        self, stock: Any, device: torch.device, *, pool_share: float = POOL_SHARE, step_growth: float = 1.0
    ) -> None:
        if not 0 <= pool_share <= 1:
            raise ValueError(f"pool_share: expected a number from 0 to 1, got {pool_share}")
        if obstacle := obstacle_on(device):
            raise UnsupportedError(obstacle)
        if type(stock) is not InfiniteDataLoader:
            raise UnsupportedError(f"the loader is a {type(stock).__name__}, not an InfiniteDataLoader")
        read_settings(stock.dataset)
        if stock.collate_fn is not stock.dataset.collate_fn:
            raise UnsupportedError("the loader has a collate function of its own")
        self.dataset, self.device = stock.dataset, device
        self.pool_share, self.step_growth = pool_share, step_growth
        self.pool: Pool | None = None
        self.pool_has_grown = False
        self._batch_sampler, self._worker_count = stock.batch_sampler.sampler, stock.num_workers
        self._seed = torch.initial_seed()
        self._orders = _Orders()
        self._workers: DataLoader[Any] | None = None
        self._worker_buffers: deque[Tensor] = deque(maxlen=(PREFETCH + 1) * self._worker_count)
        self._probed: tuple[Settings, Snapshot] | None = None
        self._pool_contents: tuple[Any, ...] = ()
        self._may_grow = self._kernel_unchecked = True
        self._epoch: Generator[RenderedBatch, None, None] | None = None

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def epoch(
        self,
        number: int,
        dtype: torch.dtype = torch.float32,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> Iterator[RenderedBatch]:
        """The batches of one epoch, which depend on no earlier one. This ends any epoch that is under way."""
        self._end_epoch()
        self._epoch = self._batches(number, dtype, memory_format)
        return self._epoch

    def refresh(self) -> None:
        """Have the next epoch start new workers, which see the data set as it is then."""
        self._probed = None

    def close(self) -> None:
        """Stop the workers and free the pool. A later epoch starts over."""
        self._end_epoch()
        self._stop_workers()
        self.pool = None

    def _stop_workers(self) -> None:
        if (iterator := getattr(self._workers, "_iterator", None)) is not None:
            iterator._shutdown_workers()
        self._workers = None
        self._worker_buffers.clear()

    def _end_epoch(self) -> None:
        if self._epoch is not None:
            self._epoch.close()
        self._epoch, self._orders.source = None, iter(())

    def _batches(
        self, number: int, dtype: torch.dtype, memory_format: torch.memory_format
    ) -> Generator[RenderedBatch, None, None]:
        settings, pool, workers = self._prepare()
        parcels = self._parcels(self._draw_epoch(number, settings), pool, workers)
        parcel = next(parcels, None)
        while parcel is not None:
            batch = self._render(parcel, pool, dtype, memory_format)
            parcel = next(parcels, None)  # Its images upload during the step on this batch.
            yield batch

    def _prepare(self) -> tuple[Settings, Pool, DataLoader[Any]]:
        settings = read_settings(self.dataset)
        state = (settings, Snapshot(self.dataset))
        if self.pool is not None and self._workers is not None and state == self._probed:
            self.pool.forget_awaited()
            return settings, self.pool, self._workers

        self._stop_workers()
        probe(self.dataset, self.device)
        shapes = expected_shapes(self.dataset)
        sizes = shapes.resized.prod(1) * settings.channels
        capacity = ring_bytes(sizes, settings, self._batch_sampler.batch_size)
        contents = (list(self.dataset.im_files), self.dataset.imgsz, self.dataset.load_image)
        if self.pool is None or contents != self._pool_contents or self.pool.capacity < capacity:
            self.pool = None  # Its memory comes back first.
            self.pool, self._pool_contents, self._may_grow = Pool(sizes, capacity, self.device), contents, True
        self.pool.forget_awaited()
        self._workers = DataLoader(
            Packer(self.dataset, settings, shapes),
            batch_size=None,
            sampler=self._orders,
            collate_fn=_as_it_is,
            num_workers=self._worker_count,
            persistent_workers=self._worker_count > 0,
            prefetch_factor=PREFETCH if self._worker_count else None,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # Or it draws its workers' seeds from the global one.
        )
        self._probed = state
        return settings, self.pool, self._workers

    def _draw_epoch(self, number: int, settings: Settings) -> Iterator[Draws]:
        seeds, sampler = Random(f"{self._seed} {number}"), self._batch_sampler.sampler
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(number)
        if getattr(sampler, "generator", None) is not None:
            sampler.generator.manual_seed(seeds.getrandbits(63))
        batches = list(self._batch_sampler)
        # The window starts full, with the images that lead last, so an epoch's first mosaics are as varied as any.
        window = Window(settings.window, chain.from_iterable(batches[-settings.window :]))
        return map(Drawer(settings, len(self.dataset), window, seeds.getrandbits(63)).draw, batches)

    def _parcels(self, epoch: Iterator[Draws], pool: Pool, workers: DataLoader[Any]) -> Iterator[Parcel]:
        """Each parcel's images are on their way to the pool when it is yielded.

        The first time that the ring is full, orders pause until the batches before have been trained on. Only then
        is it known how much memory the steps leave for the whole set.
        """
        paused: list[Draws] = []

        def orders(upcoming: Iterator[Draws]) -> Iterator[Order]:
            for draws in upcoming:
                needed = np.unique(draws.images[draws.images != NO_IMAGE])
                if self._may_grow and pool.would_wrap(needed):
                    paused.append(draws)
                    return
                missing = pool.place(needed)
                yield Order(draws, pool.starts(draws.images), missing)

        while True:
            self._orders.source = orders(epoch)
            for parcel in workers:
                if isinstance(parcel, UnsupportedError):
                    raise parcel
                if len(pixels := parcel.pixels()):
                    pool.upload(pixels)
                if parcel.worker_buffer is not None:
                    self._worker_buffers.append(parcel.worker_buffer)
                yield parcel
            if not paused:
                return
            self._grow_if_it_fits(pool)
            epoch = chain([paused.pop()], epoch)

    def _grow_if_it_fits(self, pool: Pool) -> None:
        self._may_grow = False
        if pool.total <= spare_bytes(self.device, self.pool_share, self.step_growth):
            with suppress(torch.OutOfMemoryError):  # Another process was quicker.
                pool.grow_to_whole()
                self.pool_has_grown = True

    def _render(
        self, parcel: Parcel, pool: Pool, dtype: torch.dtype, memory_format: torch.memory_format
    ) -> RenderedBatch:
        arrays = parcel.arrays_on(self.device)
        recipes = (arrays.pop("tiles"), arrays.pop("layers"), arrays.pop("finishes"))
        arguments = (pool.pixels(), *recipes, parcel.shape, dtype, memory_format)
        images = _render_and_check(*arguments) if self._kernel_unchecked else render_batch(*arguments)
        self._kernel_unchecked = False
        for position, finished in zip(parcel.finished_positions, arrays.pop("finished", ()), strict=True):
            images[position] = reference.scale_levels(finished, dtype)
        return RenderedBatch(img=images, **arrays, **parcel.description)


def _render_and_check(*arguments: Any) -> Tensor:
    try:
        images = render_batch(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and the driver each raise their own types.
        raise UnsupportedError(f"the render kernel failed here ({type(error).__name__}: {error})") from error
    # They are meant to be bit-equal. A few values may still round the other way on some GPU, which does no harm.
    if (images != reference.render_batch(*arguments)).count_nonzero() > images.numel() / 100:
        raise UnsupportedError("the render kernel disagrees with its twin on the first batch")
    return images
