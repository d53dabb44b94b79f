"""Puts the device loader behind a trainer's own, which stays in place to take over whenever ours cannot serve."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any
from unittest.mock import patch

import torch

from yolo11_fast.guard import memory
from yolo11_fast.guard.verdict import NOT_RUN, Kind, Verdict, is_out_of_memory, ran, unsupported
from yolo11_fast.integration.loader import roles
from yolo11_fast.integration.loader.loader import DeviceLoader, RenderedBatch
from yolo11_fast.integration.loader.stages import UnsupportedError
from yolo11_fast.integration.loader.workers import shut_down
from yolo11_fast.integration.notes import note, notes_of
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import StockClass, Swap, swap_in, swap_out


class _Fronted(Swap, StockClass):
    """Stock's loader. Only the training loop gets our batches: a callback that looks in gets stock's, on the CPU."""

    # A copy has neither, and so is stock's loader.
    _fast_local_loader: DeviceLoader | None = None
    _fast_local_trainer: Callable[[], Any] = type(None)
    iterator: Any

    def __iter__(self) -> Iterator[dict[str, Any]]:
        caller, trainer = sys._getframe(1).f_code, self._fast_local_trainer()
        is_training_loop = caller.co_name == "_do_train" and "preprocess_batch" in caller.co_names
        if is_training_loop and trainer is not None and trainer.train_loader is self:
            return trainer.epoch_batches()
        return self._stock_batches()

    def _stock_batches(self) -> Iterator[dict[str, Any]]:
        if self.iterator is None:
            self.iterator = self._get_iterator()
        yield from super().__iter__()

    def reset(self) -> None:
        if self._fast_local_loader is not None:
            self._fast_local_loader.reset()
        self.park()

    def hand_over(self, first: Iterator[Sequence[int]]) -> None:
        """Become stock's loader for good, and begin with these batches, so that the epoch has each image once."""
        self.park()
        swap_out(self)
        with patch.dict(vars(self), batch_sampler=chain(first, self.batch_sampler)):
            iterator = self._get_iterator()
        self.iterator = iterator

    def park(self) -> None:
        """Older releases start their workers at once, and those hold batches that nobody will take."""
        shut_down(self.iterator)
        self.iterator = None


def device_loader_of(trainer: Any) -> DeviceLoader | None:
    return getattr(getattr(trainer, "train_loader", None), "_fast_local_loader", None)


class DeviceLoading(StockClass):
    """A mixin for any Ultralytics trainer that has a plan as `acceleration`."""

    acceleration: Plan
    _passes: Counter[int]

    def get_dataloader(self, *arguments: Any, **options: Any) -> Any:
        loader = super().get_dataloader(*arguments, **options)
        if options.get("mode") != "train" or isinstance(loader, _Fronted):
            return loader
        self._close_device_loader()  # The trainer builds another loader after running out of memory.
        try:
            ours = DeviceLoader(loader, self.device, step_growth=self._step_growth(), plan=self.acceleration)
            self._check_preprocess()
        except UnsupportedError as error:
            note(self, "loader", error.verdict)
            return loader
        vars(swap_in(loader, _Fronted)).update(_fast_local_loader=ours, _fast_local_trainer=weakref.ref(self))
        loader.park()
        self._passes = Counter()
        note(self, "loader", NOT_RUN)
        return loader

    def epoch_batches(self) -> Iterator[dict[str, Any]]:
        """The training loop's pass over `train_loader`. Images are 8-bit, as stock's are before `preprocess_batch`."""
        loader, ours = self.train_loader, device_loader_of(self)
        if ours is None:
            yield from loader
            return
        # An epoch that is repeated after a NaN must not meet the same batches again.
        number, served = self.epoch + self._passes[self.epoch] * self.epochs, 0
        self._passes[self.epoch] += 1
        verdict: Verdict
        try:
            self._check_preprocess()
            for batch in ours.epoch(number, torch.uint8, self._image_layout()):
                note(self, "loader", ran("render_batch"))
                served += 1
                yield batch
                self._check_preprocess()
            return
        except UnsupportedError as error:
            verdict = error.verdict
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            verdict = memory.GAVE_WAY
        note(
            self,
            "loader",
            verdict if verdict.kind is Kind.DIFFERS else unsupported(verdict.cause, verdict.remedy),
            loud=True,
        )
        unserved = ours.unserved()
        ours.close()
        loader.hand_over(unserved)
        yield from islice(loader, max(len(loader) - served, 0))

    def preprocess_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(batch, RenderedBatch):
            latest = notes_of(self).get("loader")
            if latest is not None and latest.kind in (Kind.AGREES, Kind.UNCHECKED) and device_loader_of(self) is None:
                note(self, "loader", unsupported("the trainer's loader was replaced"))
            return super().preprocess_batch(batch)
        dtype = torch.float32 if not self.amp else torch.bfloat16 if self.args.amp == "bf16" else torch.float16
        is_as_rendered = all(value.device == self.device for value in batch.values() if isinstance(value, torch.Tensor))
        if self.args.multi_scale or not (is_as_rendered and self._preprocess_verdict()):
            batch = super().preprocess_batch(batch)
            batch["img"] = batch["img"].to(dtype)
        else:  # One launch, where stock's code and autocast take three.
            batch["img"] = torch.div(batch["img"], 255, out=torch.empty_like(batch["img"], dtype=dtype))
        return batch

    def final_eval(self, *arguments: Any, **options: Any) -> Any:
        self._close_device_loader()
        return super().final_eval(*arguments, **options)

    def train(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().train(*arguments, **options)
        finally:  # An interrupted run leaves no workers and no image cache.
            self._close_device_loader()

    def _close_device_loader(self) -> None:
        if (ours := device_loader_of(self)) is not None:
            ours.close()

    def _step_growth(self) -> float:
        """How many times its first steps' memory a run may need besides: once more, at its largest size."""
        spread = 0.5 if self.args.multi_scale is True else self.args.multi_scale
        return max((1 + spread) / max(1 - spread, 32 / self.args.imgsz), 1) ** 2

    def _image_layout(self) -> torch.memory_format:
        channels_last = any(weight.ndim == 4 and not weight.is_contiguous() for weight in self.model.parameters())
        return torch.channels_last if channels_last else torch.contiguous_format

    def _preprocess_verdict(self) -> Verdict:
        if "preprocess_batch" in vars(self):
            return unsupported("the trainer's preprocess_batch is replaced")
        definers = (kind for kind in type(self).__mro__ if "preprocess_batch" in vars(kind))
        definer = next(kind for kind in definers if not kind.__module__.startswith("yolo11_fast."))
        return self.acceleration.recognise(roles.PREPROCESS, definer)

    def _check_preprocess(self) -> None:
        """Other code may expect a batch on the CPU."""
        if not (verdict := self._preprocess_verdict()):
            raise UnsupportedError(verdict)
