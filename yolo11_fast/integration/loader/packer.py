"""What a worker does for a batch: decode the images that the cache lacks, and work out the recipes and labels."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset, get_worker_info

from yolo11_fast.guard.verdict import Verdict
from yolo11_fast.integration.loader.draws import Draws
from yolo11_fast.integration.loader.images import Shapes, stamp_of
from yolo11_fast.integration.loader.parcel import Mailbox, Parcel, plan_sections
from yolo11_fast.integration.loader.recipes import Recipes
from yolo11_fast.integration.loader.settings import Settings
from yolo11_fast.integration.loader.stages import UnsupportedError


class Order(NamedTuple):
    draws: Draws
    starts: np.ndarray
    missing: np.ndarray
    mailbox: int


class Packer(Dataset[Parcel | Verdict]):
    def __init__(self, dataset: Any, settings: Settings, shapes: Shapes, mailboxes: Sequence[Mailbox]) -> None:
        self.dataset, self.settings, self.shapes, self.mailboxes = dataset, settings, shapes, mailboxes
        self.refusal: Verdict | None = None
        self._recipes = Recipes(dataset, settings, shapes.resized)

    def __getitem__(self, order: Order) -> Parcel | Verdict:
        try:
            return self._fill(order) if self.refusal is None else self.refusal
        except UnsupportedError as error:
            return error.verdict  # Raised in a worker, it would arrive with a traceback in its message.

    def _fill(self, order: Order) -> Parcel:
        draws, settings, mailbox = order.draws, self.settings, self.mailboxes[order.mailbox]
        if get_worker_info() and not (settings.all_on_host or any(settings.effects)):
            self.dataset.max_buffer_length = 0  # The device keeps the images, so this copy of the data set need not.
        arrays = self._recipes.build(draws, order.starts)
        sections, pixels_start = plan_sections(arrays)
        for name, section in sections.items():
            mailbox.write(arrays[name], section.start)
        end = pixels_start
        stamps = {index: self._stamp(index) for index in {*draws.leads, *order.missing.tolist()}}
        for index in order.missing.tolist():
            mailbox.write(image := self._decoded(index), end)
            end += image.size
        width, height = self._recipes.size_of(draws.leads)
        description = self._describe(list(draws.leads), (height, width))
        shape = (settings.channels, height, width)
        return Parcel(mailbox.home, end, sections, pixels_start, shape, description, stamps)

    def _stamp(self, index: int) -> Any:
        """Without workers, stock sees at once an edit to the images that the data set keeps in memory."""
        if self.dataset.cache == "ram" and not get_worker_info() and (image := self.dataset.ims[index]) is not None:
            return zlib.crc32(np.ascontiguousarray(image).data)
        return stamp_of(self.dataset.im_files[index])

    def _decoded(self, index: int) -> np.ndarray:
        dataset, (width, height) = self.dataset, self.shapes.resized[index].tolist()
        if dataset.cache != "ram" and index in dataset.buffer:  # That copy may be older than the file.
            dataset.buffer.remove(index)
            dataset.ims[index] = None
        image, shape = dataset.load_image(index)[0], (height, width, self.settings.channels)
        if image.shape != shape or image.dtype != np.uint8:
            raise UnsupportedError(
                f"{self.dataset.im_files[index]} was read as {image.dtype} {image.shape}, "
                f"where its scan promised uint8 {shape}"
            )
        return image

    def _describe(self, leads: list[int], shape: tuple[int, int]) -> dict[str, tuple[Any, ...]]:
        """The entries of stock's batch that are not tensors."""
        original, resized = (extents[leads, ::-1] for extents in self.shapes)
        description = {
            "im_file": tuple(self.dataset.labels[lead]["im_file"] for lead in leads),
            "ori_shape": tuple(map(tuple, original.tolist())),
            "resized_shape": (shape,) * len(leads),
        }
        if not self.settings.letterboxed:  # Where there is a letterbox, these two go no further.
            description["ratio_pad"] = tuple(map(tuple, (resized / original).tolist()))
            if self.dataset.rect:
                description["rect_shape"] = tuple(self.dataset.batch_shapes[self.dataset.batch[leads]])
        return description
