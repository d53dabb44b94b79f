"""Which images lead the samples of each batch."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import chain
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from yolo11_fast.integration.loader.draws import Window

SAMPLED, REDRAWN = "sampled", "redrawn"


class Leads:
    """As in stock, an epoch is so many batches from an endless stream, wherever the sampler's passes may end."""

    def __init__(self) -> None:
        self._source: str | None = None
        self._stream: Iterator[Sequence[int]] = iter(())
        self._window: Window | None = None
        self._last_planned: list[Sequence[int]] = []
        # Workers take batches ahead of their turn. Any that are not served come first the next time.
        self._taken: deque[Sequence[int]] = deque()
        self._returned: deque[Sequence[int]] = deque()

    def plan(self, repeating: Any, number: int, seed: int) -> bool:
        """With PyTorch's own samplers, fix the whole epoch, so that it depends on no earlier one."""
        sampler = repeating.sampler.sampler if type(repeating.sampler) is BatchSampler else None
        if type(sampler) is DistributedSampler:
            sampler.set_epoch(number)
        elif type(sampler) is RandomSampler and sampler.generator is not None:
            sampler.generator.manual_seed(seed)
        elif type(sampler) is not SequentialSampler:
            return False
        batches = list(repeating.sampler)
        self._restart(None, iter(batches))
        self._last_planned = batches
        return True

    def follow(self, source: str, start: Callable[[], Iterator[Sequence[int]]]) -> None:
        """Go on with the stream from `source`, or start it."""
        if source != self._source:
            self._restart(source, start())

    def _restart(self, source: str | None, stream: Iterator[Sequence[int]]) -> None:
        self.close()
        self._source, self._stream, self._window, self._last_planned = source, stream, None, []
        self._taken.clear()
        self._returned.clear()

    def window(self, length: int) -> Window:
        """A planned epoch's starts with the images that lead last, so that its first mosaics are as varied as any."""
        if self._window is None:
            self._window = Window(length, chain.from_iterable(self._last_planned[-length:]))
        return self._window

    def take(self, count: int) -> Iterator[list[int]]:
        self._returned.extendleft(reversed(self._taken))
        self._taken.clear()
        for _ in range(count):
            self._taken.append(batch := self._returned.popleft() if self._returned else next(self._stream))
            yield [int(index) for index in batch]

    def served(self) -> None:
        self._taken.popleft()

    def rest(self) -> Iterator[Sequence[int]]:
        """Hand over what has not been served of the sampler's stream."""
        if self._source == REDRAWN:  # The data set would draw again from these.
            return iter(())
        stream, self._stream = self._stream, iter(())
        return chain(list(self._taken), list(self._returned), stream)

    def close(self) -> None:
        if isinstance(self._stream, Generator):
            self._stream.close()
