"""The processes that prepare batches, started as the stock loader would start its own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from yolo11_fast.guard.recognise import Recogniser
from yolo11_fast.guard.verdict import unsupported
from yolo11_fast.integration.loader.images import Shapes
from yolo11_fast.integration.loader.packer import Order, Packer
from yolo11_fast.integration.loader.parcel import Mailbox
from yolo11_fast.integration.loader.redrawing import Redrawing, redrawn
from yolo11_fast.integration.loader.roles import recognise_dataset
from yolo11_fast.integration.loader.settings import Settings, read_settings
from yolo11_fast.integration.loader.stages import UnsupportedError

# Batches that each worker has in hand.
PREFETCH = 2


class _Orders:
    """The sampler of the workers' DataLoader, which cannot be given another once it is built."""

    source: Iterator[Order] = iter(())

    def __iter__(self) -> Iterator[Order]:
        return self.source


def _as_it_is(result: Any) -> Any:
    return result


def _initialise(own: Callable[[int], None], recogniser: Recogniser | None, worker: int) -> None:
    """Runs the loader's `worker_init_fn`, which finds its own data set, and may change it."""
    info: Any = get_worker_info()
    served = info.dataset
    object.__setattr__(info, "dataset", served.dataset)
    own(worker)
    if recogniser is not None:
        try:
            is_same = read_settings(served.dataset, recognise_dataset(served.dataset, recogniser)) == served.settings
        except UnsupportedError:
            is_same = False
        served.refusal = None if is_same else unsupported("the loader's worker_init_fn changes the data set")


def _loader(stock: Any, served: Any, seed: int, recogniser: Recogniser | None, **options: Any) -> DataLoader[Any]:
    count, own = stock.num_workers, stock.worker_init_fn
    return DataLoader(
        served,
        collate_fn=_as_it_is,
        num_workers=count,
        worker_init_fn=partial(_initialise, own or _as_it_is, recogniser if own else None),
        multiprocessing_context=stock.multiprocessing_context if count else None,
        timeout=stock.timeout,
        persistent_workers=count > 0,
        prefetch_factor=PREFETCH if count else None,
        generator=torch.Generator().manual_seed(seed),  # Or it draws its workers' seeds from the global one.
        **options,
    )


def shut_down(iterator: Any) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


class Workers:
    def __init__(
        self, stock: Any, settings: Settings, shapes: Shapes, recogniser: Recogniser, seed: int, *, pinned: bool
    ) -> None:
        # A mailbox is used again only after its parcel has been taken.
        self.mailboxes = [Mailbox() for _ in range(PREFETCH * stock.num_workers + 1)]
        self._orders = _Orders()
        packer = Packer(stock.dataset, settings, shapes, self.mailboxes)
        self.loader = _loader(stock, packer, seed, recogniser, batch_size=None, sampler=self._orders, pin_memory=pinned)

    def parcels(self, orders: Iterator[Order]) -> Iterator[Any]:
        self._orders.source = orders
        return iter(self.loader)

    def stop(self) -> None:
        shut_down(self.loader._iterator)
        self._orders.source = iter(())
        for mailbox in self.mailboxes:
            mailbox.close()


def redrawn_leads(stock: Any, seed: int) -> Iterator[list[int]]:
    """A data set's own `__getitem__` runs in workers, as in stock: a weighted draw can take a millisecond."""
    batches = iter(_loader(stock, Redrawing(stock.dataset), seed, None, batch_sampler=stock.batch_sampler))
    try:
        yield from redrawn(batches, stock.dataset)
    finally:
        shut_down(batches)
