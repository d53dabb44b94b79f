"""Puts the device loader behind a trainer's own, which stays in place to take over whenever ours cannot serve."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from ultralytics.data.build import InfiniteDataLoader
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.models.yolo.detect import DetectionTrainer

from yolo11_fast.guard.verdict import NOT_RUN, Kind, ran, unsupported, warn
from yolo11_fast.integration.loader.loader import DeviceLoader, RenderedBatch
from yolo11_fast.integration.loader.settings import UnsupportedError
from yolo11_fast.integration.loader.stand_in import draws_at_random
from yolo11_fast.integration.notes import note, notes_of

if TYPE_CHECKING:
    from ultralytics.models.yolo.detect import DetectionTrainer as _Trainer
else:
    _Trainer = object


class _FrontedLoader(InfiniteDataLoader):
    """Stock's loader. Only the pass that the trainer has announced is ours: a callback that looks in gets stock's."""

    device_loader: DeviceLoader
    announced: Callable[[], Iterator[dict[str, Any]]] | None = None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        announced, self.announced = self.announced, None
        yield from announced() if announced else super().__iter__()

    def close(self) -> None:
        """`reset` comes here too, so the pool stays until the trainer closes ours."""
        self.device_loader.refresh()
        super().close()


def device_loader_of(trainer: Any) -> DeviceLoader | None:
    loader = getattr(trainer, "train_loader", None)
    return loader.device_loader if isinstance(loader, _FrontedLoader) else None


class DeviceLoading(_Trainer):
    """A mixin for any Ultralytics trainer."""

    _pool_may_grow = True
    _batch_of_loader: int

    def get_dataloader(self, *arguments: Any, **options: Any) -> Any:
        loader = super().get_dataloader(*arguments, **options)
        if options.get("mode") != "train":
            return loader
        try:
            ours = DeviceLoader(loader, self.device, step_growth=self._step_growth())
            self._check_preprocess_is_stocks()
        except UnsupportedError as reason:
            note(self, "loader", unsupported(str(reason)))
            return loader
        if not self._pool_may_grow:
            ours.pool_share = 0
        loader.__class__, loader.device_loader = _FrontedLoader, ours
        self._batch_of_loader = self.batch_size
        note(self, "loader", NOT_RUN)
        return loader

    def preprocess_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(batch, RenderedBatch):
            return super().preprocess_batch(batch)
        batch.was_preprocessed = True
        if batch["img"].dtype == torch.uint8:  # Stock does the resizing of `multi_scale`.
            batch = super().preprocess_batch(batch)
            batch["img"] = batch["img"].to(self._image_dtype())
        return batch

    def _model_train(self) -> None:
        """Comes before every epoch, after the callbacks that may replace the loader."""
        super()._model_train()
        if ours := device_loader_of(self):
            self.train_loader.announced = partial(self._epoch_batches, ours, self.train_loader)
        elif (known := notes_of(self).get("loader")) is not None and known.kind in (Kind.AGREES, Kind.UNCHECKED):
            note(self, "loader", unsupported("the trainer's loader was replaced"))

    def validate(self) -> Any:
        try:
            return super().validate()
        except torch.OutOfMemoryError:
            # One rank alone cannot repeat the broadcasts of validation.
            if self.world_size > 1 or not self._give_up_grown_pool():
                raise
        return super().validate()

    def final_eval(self) -> None:
        self._close_device_loader()
        super().final_eval()

    def train(self) -> Any:
        try:
            return super().train()
        finally:  # An interrupted run leaves no workers and no pool.
            self._close_device_loader()

    def _build_train_pipeline(self) -> None:
        # The trainer comes back here, with half the batch, after running out of memory.
        if getattr(self, "_oom_retries", 0) and self._give_up_grown_pool():
            self.args.batch = self.batch_size = self._batch_of_loader
            warn(f"batch={self.batch_size} is tried again", unsupported("the image cache has given its memory back"))
        self._close_device_loader()
        super()._build_train_pipeline()

    def _epoch_batches(self, ours: DeviceLoader, loader: Any) -> Iterator[dict[str, Any]]:
        served = 0
        try:
            self._check_preprocess_is_stocks()
            if not self.args.multi_scale:
                self._probe_preprocess()
            dtype = torch.uint8 if self.args.multi_scale else self._image_dtype()
            # An epoch that is repeated after a NaN must not meet the same batches again.
            number = self.epoch + self.nan_recovery_attempts * self.epochs
            for batch in ours.epoch(number, dtype, self._image_layout()):
                served += 1
                note(self, "loader", ran("render_batch"))
                yield batch
                if served == 1 and not batch.was_preprocessed:  # It would divide by 255 a second time.
                    raise UnsupportedError("the training loop does not call preprocess_batch")
            return
        except UnsupportedError as error:
            reason = str(error)
        except torch.OutOfMemoryError:
            reason = "the device has no memory to spare for images"
        note(self, "loader", unsupported(reason), loud=True)
        ours.close()
        loader.__class__ = InfiniteDataLoader
        yield from islice(loader, len(loader) - served)
        if served:
            loader.reset()  # Its next pass starts with a new epoch's order.

    def _close_device_loader(self) -> None:
        if ours := device_loader_of(self):
            ours.close()

    def _give_up_grown_pool(self) -> bool:
        ours = device_loader_of(self)
        if ours is None or not ours.pool_has_grown:
            return False
        warn("the device keeps only recent images from here on", unsupported("memory ran out"))
        ours.close()
        self._clear_memory()
        ours.pool_share, ours.pool_has_grown, self._pool_may_grow = 0, False, False
        return True

    def _step_growth(self) -> float:
        """How many times its first steps' memory a run may need besides: once more, at its largest size."""
        smallest = max(1 - self.args.multi_scale, 32 / self.args.imgsz)
        return max((1 + self.args.multi_scale) / smallest, 1) ** 2

    def _image_dtype(self) -> torch.dtype:
        if not self.amp:
            return torch.float32
        return torch.bfloat16 if self.args.amp == "bf16" else torch.float16

    def _image_layout(self) -> torch.memory_format:
        channels_last = any(weight.ndim == 4 and not weight.is_contiguous() for weight in self.model.parameters())
        return torch.channels_last if channels_last else torch.contiguous_format

    def _check_preprocess_is_stocks(self) -> None:
        owners = [owner for owner in (self, *type(self).__mro__) if "preprocess_batch" in vars(owner)]
        if any(
            owner is self
            or not (owner in (DetectionTrainer, BaseTrainer) or owner.__module__.startswith("yolo11_fast."))
            for owner in owners
        ):
            raise UnsupportedError("the trainer has a preprocess_batch of its own")

    def _probe_preprocess(self) -> None:
        """The kernel stands in for `preprocess_batch` only if that does nothing but divide by 255."""
        levels = torch.arange(2 * self.data["channels"] * 32 * 32).view(2, -1, 32, 32).remainder(251).byte()
        labels = {"batch_idx": torch.tensor([0.0, 1.0]), "cls": torch.zeros(2, 1), "bboxes": torch.full((2, 4), 0.5)}
        expected = {"img": levels / 255, **labels}
        preprocess = partial(super().preprocess_batch, {"img": levels, **copy.deepcopy(labels)})
        try:
            is_plain = not draws_at_random(
                lambda: torch.testing.assert_close(preprocess(), expected, check_device=False)
            )
        except torch.OutOfMemoryError:
            raise
        except Exception:  # A mismatch, or edited code that fails on a made-up batch.
            is_plain = False
        if not is_plain:
            raise UnsupportedError("preprocess_batch was edited: it does more than scale the images")
