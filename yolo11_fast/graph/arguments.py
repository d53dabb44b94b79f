"""The arguments of a call: which graph they belong to, and the buffers from which that graph reads them."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree  # PyTorch 2.2 lacks some of its names.

from yolo11_fast.graph.capture import device_obstacle
from yolo11_fast.graph.tensors import copy_all, images_in, layout, tensors_in
from yolo11_fast.guard.watch import PLAIN
from yolo11_fast.ops import dispatch
from yolo11_fast.versions import autocast_dtype


class Call:
    """`padded` gives a filler for the keywords or dictionary entries whose number of rows varies."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], padded: Mapping[str, float]) -> None:
        named, self.structure = pytree.tree_flatten_with_path((args, kwargs))
        self.paths = [path for path, _ in named]
        self.leaves = [leaf for _, leaf in named]
        self.fillers = {
            index: padded[name]
            for index, (path, leaf) in enumerate(named)
            if (name := getattr(path[-1], "key", "")) in padded and isinstance(leaf, Tensor) and leaf.ndim
        }
        tensors = tensors_in(self.leaves)
        self.device = tensors[0].device if tensors else torch.device("cpu")
        self.rows = max((len(self.leaves[index]) for index in self.fillers), default=0)
        # What the memory that the call needs is taken to grow with.
        self.elements = sum(leaf.numel() for index, leaf in enumerate(self.leaves) if self.is_whole(index))

    def is_whole(self, index: int) -> bool:
        return isinstance(self.leaves[index], Tensor) and index not in self.fillers

    def obstacle(self) -> str | None:
        """Why these arguments can feed no graph, or None."""
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            if isinstance(leaf, PLAIN):
                continue
            if type(leaf) not in (Tensor, torch.nn.Parameter) or leaf.layout != torch.strided:
                return f"argument {pytree.keystr(path[1:])} is neither a plain tensor nor a constant"
            if leaf.device != self.device:
                return f"the arguments are on both {self.device} and {leaf.device}"
            if leaf.requires_grad and torch.is_grad_enabled():
                return f"argument {pytree.keystr(path[1:])} needs a gradient"
        return device_obstacle(self.device)

    def signature(self) -> Hashable:
        """Equal for calls that launch the same kernels."""
        modes = (
            autocast_dtype(self.device),
            torch.is_inference_mode_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            *map(dispatch.is_on, (dispatch.Mode.STOCK, dispatch.Mode.TWINS, dispatch.Mode.STRICT)),
        )
        return self.device, modes, tuple(self.paths), tuple(map(self._describe, range(len(self.leaves))))

    def _describe(self, index: int) -> tuple[Any, ...]:
        leaf = self.leaves[index]
        if not isinstance(leaf, Tensor):
            return type(leaf), leaf
        return (leaf.dtype, leaf.shape[1:]) if index in self.fillers else (leaf.dtype, leaf.shape, layout(leaf))

    def run(self, function: Callable[..., Any], leaves: list[Any] | None = None) -> Any:
        """Call `function` on these arguments, or on `leaves` in their structure, as a graph would hold it."""
        args, kwargs = pytree.tree_unflatten(self.leaves if leaves is None else leaves, self.structure)
        # A cast from autocast's cache would be missing from the graph, and the cache would keep the graph's memory.
        dtype = autocast_dtype(self.device)
        with dispatch.graphed(), torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False):
            return function(*args, **kwargs)


class StaticArguments:
    """Buffers that hold a copy of `call`'s tensors, with `capacity` rows where it is padded."""

    def __init__(self, call: Call, capacity: int = 0) -> None:
        self.leaves = list(call.leaves)
        self._rows: dict[int, int] = {}
        with torch.inference_mode(False):  # Inference tensors have no version by which to notice a write.
            for index, leaf in enumerate(call.leaves):
                if index in call.fillers:
                    self.leaves[index] = leaf.new_empty((capacity, *leaf.shape[1:]))
                elif isinstance(leaf, Tensor):
                    self.leaves[index] = torch.empty_like(leaf)
        self.load(call)

    def lay_out(self, memory_format: torch.memory_format) -> None:
        self.leaves = images_in(memory_format, self.leaves)

    def load(self, call: Call) -> None:
        whole = [index for index in range(len(self.leaves)) if call.is_whole(index)]
        targets, sources = [self.leaves[index] for index in whole], [call.leaves[index] for index in whole]
        copy_all(targets, sources)
        for index, filler in call.fillers.items():
            buffer, rows = self.leaves[index], call.leaves[index]
            buffer[: len(rows)].copy_(rows)
            if len(rows) < self._rows.get(index, len(buffer)):  # The rest still holds the filler.
                buffer[len(rows) : self._rows.get(index)].fill_(filler)
            self._rows[index] = len(rows)

    def versions(self) -> list[int]:
        return [tensor._version for tensor in tensors_in(self.leaves)]
