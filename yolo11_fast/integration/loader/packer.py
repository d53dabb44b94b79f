"""What a worker does for a batch: decode the images that the pool lacks, and work out the recipes and labels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from yolo11_fast.guard.isolate import private_draws
from yolo11_fast.integration.loader.draws import Draws, EffectSample
from yolo11_fast.integration.loader.images import Shapes
from yolo11_fast.integration.loader.parcel import Parcel, plan_sections
from yolo11_fast.integration.loader.recipes import batch_size_in_pixels, build_recipes
from yolo11_fast.integration.loader.settings import Settings, UnsupportedError, stages_of
from yolo11_fast.integration.loader.stand_in import stand_in

# Batches that each worker has in hand.
PREFETCH = 2


class Order(NamedTuple):
    draws: Draws
    starts: np.ndarray
    missing: np.ndarray


class Packer(Dataset[Parcel | UnsupportedError]):
    def __init__(self, dataset: Any, settings: Settings, shapes: Shapes) -> None:
        self.dataset, self.settings, self.shapes = dataset, settings, shapes
        self._random = np.random.RandomState()
        self._stock: Any = None
        # Fresh shared memory costs a page fault every 4 KiB, so buffers are reused: each only after the parcel in it
        # has been taken.
        self._buffers = [torch.empty(0, dtype=torch.uint8) for _ in range(PREFETCH + 1)]

    def __getitem__(self, order: Order) -> Parcel | UnsupportedError:
        try:
            return self._fill(order)
        except UnsupportedError as error:
            return error  # Raised in a worker, it would arrive with a traceback in its message.

    def _fill(self, order: Order) -> Parcel:
        draws, dataset = order.draws, self.dataset
        if get_worker_info():
            dataset.max_buffer_length = 0  # The pool keeps the images, so the worker's copy of the data set need not.
        size = batch_size_in_pixels(dataset, draws.leads, self.settings)
        shape = (self.settings.channels, size[1], size[0])
        arrays = build_recipes(
            draws,
            order.starts,
            settings=self.settings,
            labels=dataset.labels,
            extents=self.shapes.resized,
            size=size,
            random=self._random,
        )._asdict()
        if draws.effect_samples:
            arrays |= self._with_effects(draws, arrays, shape)

        sections, pixels_start = plan_sections(arrays)
        length = pixels_start + int(self.shapes.resized[order.missing].prod(1).sum()) * self.settings.channels
        # A few kilobytes cross a pipe faster than a handle to shared memory does.
        buffer = self._next_buffer(length) if len(order.missing) or draws.effect_samples else None
        payload = np.empty(length, np.uint8) if buffer is None else buffer.numpy()
        for name, section in sections.items():
            payload[section.start : section.end] = arrays[name].ravel().view(np.uint8)
        self._decode(order.missing, payload[pixels_start:])
        return Parcel(
            payload=payload if buffer is None else buffer,
            worker_buffer=buffer,
            sections=sections,
            pixels_start=pixels_start,
            shape=shape,
            finished_positions=[sample.position for sample in draws.effect_samples],
            description=self._describe(list(draws.leads), shape[1:]),
        )

    def _describe(self, leads: list[int], shape: tuple[int, int]) -> dict[str, tuple[Any, ...]]:
        """The entries of stock's batch that are not tensors."""
        original, resized = (extents[leads, ::-1] for extents in self.shapes)
        description = {
            "im_file": tuple(self.dataset.labels[lead]["im_file"] for lead in leads),
            "ori_shape": tuple(map(tuple, original.tolist())),
            "resized_shape": (shape,) * len(leads),
            "ratio_pad": tuple(map(tuple, (resized / original).tolist())),
        }
        return description | ({"rect_shape": (np.array(shape),) * len(leads)} if self.dataset.rect else {})

    def _decode(self, indices: np.ndarray, remaining: np.ndarray) -> None:
        for index, (width, height) in zip(indices.tolist(), self.shapes.resized[indices].tolist(), strict=True):
            image, shape = self.dataset.load_image(index)[0], (height, width, self.settings.channels)
            if image.shape != shape or image.dtype != np.uint8:
                raise UnsupportedError(
                    f"{self.dataset.im_files[index]} was read as {image.dtype} {image.shape}, "
                    f"where its scan promised uint8 {shape}"
                )
            remaining[: image.size].reshape(shape)[...] = image
            remaining = remaining[image.size :]

    def _next_buffer(self, size: int) -> Tensor:
        buffer = self._buffers.pop(0)
        if len(buffer) < size:
            buffer = torch.empty(size + size // 8, dtype=torch.uint8)
            if get_worker_info():
                buffer.share_memory_()  # Left to the queue's thread, a full /dev/shm would hang the run.
        self._buffers.append(buffer)
        return buffer[:size]

    def _with_effects(
        self, draws: Draws, rendered: dict[str, np.ndarray], shape: tuple[int, int, int]
    ) -> dict[str, np.ndarray]:
        """The finished images of the samples that drew an effect, and the whole batch's labels."""
        samples = [self._through_stock(draws.leads[sample.position], sample) for sample in draws.effect_samples]
        if any(sample["img"].shape != shape or sample["img"].dtype != torch.uint8 for sample in samples):
            raise UnsupportedError("an Albumentations effect changes the shape or type of the image")
        labels = {
            name: np.concatenate([rendered[name], *(sample[name].numpy() for sample in samples)], dtype=np.float32)
            for name in ("batch_idx", "cls", "bboxes")
        }
        by_sample = np.argsort(labels["batch_idx"], kind="stable")
        finished = np.stack([sample["img"].numpy() for sample in samples])
        return {name: values[by_sample] for name, values in labels.items()} | {"finished": finished}

    def _through_stock(self, lead: int, sample: EffectSample) -> dict[str, Any]:
        if self._stock is None:
            self._stock = stand_in(self.dataset)
        albumentations = stages_of(self._stock).albumentations
        albumentations.p, albumentations.transform.chosen, self._stock.buffer = 1.0, sample.effects, sample.window
        with private_draws(sample.seed, sample.seed):
            finished = self._stock[lead]
        finished["batch_idx"] += sample.position
        return finished
