"""Capture and replay on the CPU, with a CUDA graph's blind spots.

A capture records operators and Triton launches with raw addresses and the host's scalars, and undoes their effects.
A replay runs no Python of the captured function. Memory that a graph owns holds NaN until a replay writes it, and
again once an unrelated graph of its pool has replayed. A replay that would touch freed memory raises.
"""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from yolo11_fast.graph.pool import POOLS
from yolo11_fast.graph.tensors import tensors_in
from yolo11_fast.verify.graph_safety import forbid_host_sync


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class _Recording(TorchDispatchMode):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool
        self.commands = []
        self.owned = {}  # By address: a tensor over the whole of each storage that was made here.
        self.borrowed = {}  # By address: a weak reference to each older storage.
        self.undo = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten.lift_fresh.default:  # A constant, which a kernel would take by value.
            self.owned.setdefault(args[0].untyped_storage().data_ptr(), args[0])
        with _disable_current_modes():
            arguments = self.addresses((args, kwargs))
        result = op(*args, **kwargs)
        with _disable_current_modes():
            made = [self.own(tensor) for tensor in tensors_in(tree_leaves(result))]
            if "empty" not in op.__name__ and torch.Tag.inplace_view not in op.tags:
                outputs = [self.address(tensor) for tensor in tensors_in(tree_leaves(result))]
                if any(made) or op._schema.is_mutable:
                    self.commands.append((op, *arguments, outputs if any(made) else None))
        return result

    def launch(self, run, kernel, *args, **kwargs):
        with _disable_current_modes():
            self.commands.append((run, *self.addresses(((kernel, *args), kwargs)), None))
            return run(kernel, *args, **kwargs)

    def own(self, tensor):
        storage = tensor.untyped_storage()
        if not storage.nbytes() or storage.data_ptr() in self.owned or storage.data_ptr() in self.borrowed:
            return False
        self.owned[storage.data_ptr()] = tensor.new_empty(0).set_(storage)
        return True

    def addresses(self, tree):
        return tree_map_only(Tensor, self.address, tree)

    def address(self, tensor):
        """A tensor over the same memory that does not keep it alive."""
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        if start and start not in self.owned and start not in self.borrowed:
            self.borrowed[start] = StorageWeakRef(storage)
            self.undo.append((storage, _bytes_of(storage).clone()))
        with torch.inference_mode(False):
            raw = torch._C._construct_storage_from_data_pointer(start, tensor.device, storage.nbytes())
            return torch.empty(0, dtype=tensor.dtype).set_(raw, tensor.storage_offset(), tensor.shape, tensor.stride())

    def spoil(self):
        with _disable_current_modes(), torch.inference_mode():
            for tensor in self.owned.values():
                if tensor.is_floating_point() and tensor.ndim:
                    tensor.fill_(torch.nan)

    def replay(self):
        RecordedPool.counts["replays"] += 1
        RecordedPool.counts["replayed commands"] += len(self.commands)
        assert not any(reference.expired() for reference in self.borrowed.values()), "a graph touches freed memory"
        for graph in self.pool.graphs:
            if not graph.owned.keys() & self.borrowed.keys():
                graph.spoil()
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for command, args, kwargs, outputs in self.commands:
                result = command(*args, **kwargs)
                for output, value in zip(outputs or (), tensors_in(tree_leaves(result)), strict=bool(outputs)):
                    output.copy_(value)


class RecordedPool:
    counts = None
    spare = 1 << 40

    def __init__(self, device):
        self.graphs = []
        self.reserved_bytes = 0

    def capture(self, function):
        graph, run = _Recording(self), InterpretedFunction.run
        try:
            with (
                torch.random.fork_rng([]),
                patch.object(InterpretedFunction, "run", lambda *args, **kwargs: graph.launch(run, *args, **kwargs)),
                forbid_host_sync(),
                graph,
            ):
                result = function()
        finally:
            while graph.undo:
                storage, saved = graph.undo.pop()
                _bytes_of(storage).copy_(saved)
        graph.spoil()
        self.graphs.append(graph)
        self.reserved_bytes = max(self.reserved_bytes, sum(tensor.nbytes for tensor in graph.owned.values()))
        RecordedPool.counts["captures"] += 1
        return graph.replay, result

    def spare_bytes(self):
        return self.spare


@contextmanager
def recorded_graphs():
    """Give the CPU graphs. Yields the counts of captures and replays."""
    with patch.dict(POOLS, cpu=RecordedPool), patch.object(RecordedPool, "counts", Counter()) as counts:
        yield counts
