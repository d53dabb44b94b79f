"""The runs that come before a capture. They leave no trace, and find what a graph would break on or get wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from yolo11_fast.graph.arguments import StaticArguments
from yolo11_fast.graph.tensors import copies, copy_all, tensors_in
from yolo11_fast.guard.follow import following
from yolo11_fast.guard.isolate import private_draws
from yolo11_fast.guard.verdict import Declined, unsupported
from yolo11_fast.guard.watch import HOOKS, PLAIN, Watch

aten = torch.ops.aten
TRANSFERS = (aten.to, aten._to_copy, aten.copy_, aten.index_put_)
READS_A_VALUE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def refusal(cause: str, remedy: str = "") -> Declined:
    """To raise for what no graph can hold."""
    return Declined(unsupported(cause, remedy))


class WarmUp(NamedTuple):
    borrowed: list[torch.UntypedStorage]  # Memory that the graph must keep alive.
    watch: Watch  # What the code that ran can read, outside the module's own attributes.
    draws: bool  # Whether it draws random numbers on the device.


@contextmanager
def restoring(statistics: list[Tensor]) -> Iterator[list[Tensor]]:
    """Put the values of `statistics` back afterwards. Yields the values that they had."""
    saved = copies(statistics)
    try:
        yield saved
    finally:
        # Through `data`, so that the backward pass of an earlier call sees no new version.
        with torch.inference_mode():
            copy_all([tensor.data for tensor in statistics], saved)


class Screen(TorchDispatchMode):
    """Refuses what a graph cannot hold, before it is issued: a capture that breaks is costly to recover from."""

    def __init__(self, device: torch.device, *, warming_up: bool) -> None:
        super().__init__()
        self._device, self._warming_up = device, warming_up
        self._seen: set[int] = set()
        self._constants: set[int] = set()
        # Memory that is read but was not made here, such as a cached grid. A graph holds only its address.
        self.borrowed: list[torch.UntypedStorage] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise refusal(f"it talks to other ranks ({op}), which do not capture at the same step")
        if self._warming_up or _is_copy_to_pinned_memory(op, args):  # First calls may check themselves and fill caches.
            return op(*args, **(kwargs or {}))
        if _reads_a_value(op, args):
            raise refusal(f"it reads a tensor's value on the host ({op})")
        if op is aten.lift_fresh.default:
            if args[0].ndim or args[0].is_cuda:
                raise refusal("it builds a tensor from Python values")
            self._constants.add(args[0].untyped_storage()._cdata)  # As `tensor[:] = 1` makes.
        self.borrowed += self._unseen(op, (args, kwargs))
        result = op(*args, **(kwargs or {}))
        if "attention" in op.__name__:  # PyTorch's keeps its seed on the host, unless it is being captured.
            self._constants.update(tensor.untyped_storage()._cdata for tensor in tensors_in(tree_leaves(result)))
        self._unseen(op, result)
        return result

    def _unseen(self, op: Any, tree: Any) -> list[torch.UntypedStorage]:
        storages = []
        for tensor in tensors_in(tree_leaves(tree)):
            storage = tensor.untyped_storage()
            is_elsewhere = tensor.device != self._device and tensor.numel()
            if is_elsewhere and (op.overloadpacket in TRANSFERS or storage._cdata not in self._constants):
                raise refusal(f"it uses a tensor on {tensor.device} ({op})")
            if storage._cdata not in self._seen:
                self._seen.add(storage._cdata)
                storages.append(storage)
        return storages


def _is_copy_to_pinned_memory(op: Any, args: Any) -> bool:
    """Without a wait, as the loss reports bad labels."""
    return op is aten.copy_.default and len(args) > 2 and args[2] and args[1].is_cuda and args[0].is_pinned()


def _reads_a_value(op: Any, args: Any) -> bool:
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(READS_A_VALUE.intersection(op.tags))


def warm_up(
    run: Callable[[], list[Any]], module: nn.Module, arguments: StaticArguments, device: torch.device
) -> WarmUp:
    """Call `run` to warm up, then once more as it will be captured. It returns the leaves of its result.

    Raises Declined if a graph would break on it or get it wrong.
    """
    cold, versions = Watch(module), arguments.versions()
    watches = [cold]
    try:
        with restoring(cold.statistics(device)):
            with private_draws(), Screen(device, warming_up=True), following(cold):
                run()
            watches += [warm := Watch(module), code := Watch(within=warm)]
            with private_draws() as draws, Screen(device, warming_up=False) as screen, following(code):
                leaves = run()
        if obstacle := code.obstacle or (draws.on_host and "it draws random numbers on the host"):
            raise refusal(obstacle)
        if change := warm.change() or code.change():
            raise refusal(f"every call changes {change}")
        if arguments.versions() != versions:
            raise refusal("it writes to its arguments")
        if odd := [leaf for leaf in leaves if not isinstance(leaf, (Tensor, *PLAIN))]:
            raise refusal(f"it returns a {type(odd[0]).__name__}, which is neither tensor nor constant")
    except BaseException:
        for watch in reversed(watches):
            watch.put_back()
        raise
    return WarmUp(screen.borrowed, code, bool(draws))


def module_obstacle(root: nn.Module) -> str | None:
    """What a graph of these modules would skip, or None."""
    if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in HOOKS):
        return "a global module hook is registered"
    for name, module in root.named_modules():
        label = f"'{name}'" if name else "the model"
        if any(getattr(module, hooks) for hooks in HOOKS):
            return f"{label} has a hook"
        if module._compiled_call_impl or getattr(module.forward, "__self__", None) is not module:
            return f"{label} is wrapped or compiled"
        if isinstance(module, nn.SyncBatchNorm) and module.training and torch.distributed.is_initialized():
            return f"{label} is a SyncBatchNorm, and ranks do not capture at the same step"
    return None
