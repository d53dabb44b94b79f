"""Runs a network's layers so that its upsamplings and concatenations take no pass of their own.

The layer that makes a part writes it into the concatenation, at twice its size if an upsampling lies between.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from yolo11_fast.wiring.concatenation import Concatenation
from yolo11_fast.wiring.forks import mark_written
from yolo11_fast.wiring.inbox import exposed
from yolo11_fast.wiring.slots import Place, Result, Slot, is_plain_sequence, writes

IsKind = Callable[[nn.Module], bool]


class _Destination(NamedTuple):
    concatenation: Concatenation
    at_end: bool
    scale: int

    def reserve(self, result: Result) -> Tensor | None:
        return self.concatenation.reserve(result, at_end=self.at_end, scale=self.scale)


class _Routes:
    """Who reads whom, and where each layer is to write. All are by the layer's index, and the input is −1."""

    def __init__(self, layers: Sequence[Any], concatenates: IsKind, doubles: IsKind) -> None:
        self.sources = [_sources_of(layer, index) for index, layer in enumerate(layers)]
        self.readers: dict[int, list[int]] = defaultdict(list)
        for index, sources in enumerate(self.sources):
            for source in sources:
                self.readers[source].append(index)
        self.concatenations: dict[int, Concatenation] = {}
        self.upsamplings: set[int] = set()  # Those that are left to a concatenation.
        self.destinations: dict[int, list[_Destination]] = defaultdict(list)
        for index, (layer, sources) in enumerate(zip(layers, self.sources, strict=True)):
            readers = [layers[reader] for reader in self.readers[index]]
            if len(sources) > 1 and len(readers) == 1 and concatenates(layer) and writes(readers[0]):
                self.concatenations[index] = Concatenation.read_by(readers[0])
                self.upsamplings |= {
                    each for each in sources if self._only_feeds(each, index) and doubles(layers[each])
                }
                # Where the parts in between start is not known in time.
                self._route(sources[0], index, at_end=False)
                self._route(sources[-1], index, at_end=True)

    def _only_feeds(self, source: int, reader: int) -> bool:
        """An upsampling is put off only past no layer, since one might write to its input."""
        return 0 <= source == reader - 1 and self.readers[source] == [reader]

    def _route(self, source: int, concatenation: int, *, at_end: bool) -> None:
        maker, scale = (self.sources[source][0], 2) if source in self.upsamplings else (source, 1)
        self.destinations[maker].append(_Destination(self.concatenations[concatenation], at_end, scale))

    def place(self, index: int, result: Result) -> Place:
        """cuDNN would rather read a dense map, so a result lives in a concatenation only if nothing else reads it."""
        destinations = self.destinations.pop(index, [])
        homes = [each for each in destinations if each.scale == 1 and len(destinations) == len(self.readers[index])]
        others = [each for each in destinations if each not in homes[:1]]
        return Place(homes[0].reserve(result) if homes else None, others[0].reserve(result) if others else None)


def _sources_of(layer: Any, index: int) -> list[int]:
    named = [layer.f] if isinstance(layer.f, int) else layer.f
    return [index + source if source < 0 else source for source in named]


def run_layers(
    layers: Sequence[Any], x: Any, *, concatenates: IsKind, doubles: IsKind, call_last: Callable[[Any, Any], Any]
) -> Any:
    """Each layer's `f` names the layer or layers that it reads, with −1 for the one before.

    `concatenates` and `doubles` say whether a layer is known to do nothing but join channels, or repeat each pixel
    2×2. Such layers may not be called. `call_last` calls the last layer, whose inputs may still have their inboxes.
    """
    routes, results = _Routes(layers, concatenates, doubles), {-1: x}
    for index, (layer, sources) in enumerate(zip(layers, routes.sources, strict=True)):
        inputs = [results[source] for source in sources]
        for source in sources:
            if routes.readers[source][-1] == index:
                results.pop(source, None)
        x = inputs[0] if isinstance(layer.f, int) else inputs
        if concatenation := routes.concatenations.pop(index, None):
            for source, part in zip(sources, inputs, strict=True):
                concatenation.add(part, 2 if source in routes.upsamplings else 1)
            x = concatenation.join()
        elif index == len(layers) - 1:
            x = call_last(layer, x)
        elif index not in routes.upsamplings:
            x = _call(layer, x, partial(routes.place, index))
        results[index] = x
        if index in routes.sources[-1]:
            mark_written(x)
    return x


def _call(layer: Any, x: Any, slot: Slot) -> Any:
    if is_plain_sequence(layer):
        *first, last = layer
        for part in first:
            x = _call(part, x, lambda _: Place())
        return _call(last, x, slot)
    return layer.write(x, None, slot) if writes(layer) and layer.writes_alone(x) else layer(exposed(x))
