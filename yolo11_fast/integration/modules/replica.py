"""Runs a copy of a module, so that the module's statistics, gradients and hooks, and all random state, see nothing."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.guard.isolate import host_random_state, set_host_random_state
from yolo11_fast.integration.swap import swap_out
from yolo11_fast.ops import dispatch
from yolo11_fast.wiring.attachments import attachment


def replicate(module: nn.Module, *, device: Any = None, dtype: torch.dtype | None = None, swapped: bool = False) -> Any:
    """A copy without hooks and with BatchNorm in place of SyncBatchNorm. It is stock unless `swapped`."""
    memo: dict[int, Any] = {}
    for part in module.modules():
        for name, value in [*vars(part).items(), *part._parameters.items(), *part._buffers.items()]:
            if isinstance(value, Tensor):
                clone = value.detach().to(device, dtype if value.is_floating_point() else None, copy=True)
                memo[id(value)] = nn.Parameter(clone, value.requires_grad) if name in part._parameters else clone
            elif name.endswith("_hooks") and isinstance(value, OrderedDict):
                memo[id(value)] = OrderedDict()
            elif name == "process_group":
                memo[id(value)] = None
    replica = copy.deepcopy(module, memo)
    for part in replica.modules():
        if not swapped:
            swap_out(part)
        if attachment(part) == "a replaced forward":  # It would call the original.
            del part.forward
        if type(part) is nn.SyncBatchNorm:
            part.__class__ = nn.BatchNorm2d  # type: ignore[assignment]
    return replica


@contextmanager
def unnoticed(device: torch.device) -> Iterator[None]:
    """Random state is put back, gradients work, and activation checkpointing does not count what is saved here."""
    random_state = host_random_state()
    try:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.inference_mode(False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        ):
            yield
    finally:
        set_host_random_state(random_state)


def forward_only() -> AbstractContextManager[None]:
    """Probes run no backward pass. A process's first one, on any device, fixes which GPUs it can see."""
    return dispatch.switched(dispatch.Mode.FORWARD_ONLY)


def is_forward_only() -> bool:
    return dispatch.is_on(dispatch.Mode.FORWARD_ONLY)


def noise_like(tensor: Tensor, seed: int = 0) -> Tensor:
    """The same values for any dtype and layout."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    values = torch.randn(tensor.shape, generator=generator, device=tensor.device, dtype=torch.float32)
    return torch.empty_like(tensor).copy_(values.bfloat16())


def observe_block(replica: nn.Module, x: Tensor, *, gradients: bool, autocast: torch.dtype | None) -> dict[str, Tensor]:
    """Small tensors are joined into long ones: a gradient that is zero but for rounding says nothing alone."""
    x = x.clone().requires_grad_(gradients)
    with torch.set_grad_enabled(gradients), torch.autocast(x.device.type, autocast, bool(autocast), False):
        output = replica(x.clone())
    seen = {"output": output}
    if gradients:
        weights = [weight for weight in replica.parameters() if weight.requires_grad]
        of_x, *of_weights = torch.autograd.grad(output, [x, *weights], noise_like(output) / 16, materialize_grads=True)
        seen["input gradient"] = of_x
        if weights:
            seen["weight gradients"] = torch.cat([gradient.flatten() for gradient in of_weights])
    if buffers := list(replica.buffers()):
        seen["running statistics"] = torch.cat([buffer.flatten().to(buffers[0].dtype) for buffer in buffers])
    return {name: tensor.detach() for name, tensor in seen.items()}
