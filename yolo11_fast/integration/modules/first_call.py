"""The check of a swap on the device, on its first real input. After it, no kernel error is caught."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from yolo11_fast.guard.compare import error_ratio
from yolo11_fast.integration.modules.replica import noise_like, observe_block, replicate, unnoticed
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import as_stock
from yolo11_fast.ops import dispatch

# Checks take a part of the batch, since stock needs more memory. All take the same, to share cuDNN's plans.
IMAGES = 2
# A block chains several roundings, and hundreds of tensors are compared; a faulty kernel is off by far more than this.
WORST_ERROR_RATIO = 8.0

Run = Callable[[], dict[str, Tensor]]


def check_once(plan: Plan, key: Hashable, what: str, x: Tensor, find_fault: Callable[[], str | None]) -> None:
    if (
        key in plan.passed
        or dispatch.is_on(dispatch.Mode.TWINS)
        or dispatch.is_on(dispatch.Mode.CHECKING)
        or not x.numel()
    ):
        return
    if dispatch.is_capturing(x.device):
        return
    with unnoticed(x.device), dispatch.switched(dispatch.Mode.CHECKING), torch.autocast(x.device.type, enabled=False):
        fault = find_fault()
    if fault:
        plan.fail(f"on its first batch the fused {what} {fault}")
    else:
        plan.passed.add(key)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN builds a plan for each new shape and dtype, which takes far longer than one run on two images."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def compare(ours: Run, peer: Run, exact: Run) -> str | None:
    try:
        with as_stock():
            rounded = peer()
            with _without_cudnn():
                expected = exact()
    except Exception:  # There is nothing to compare with. If the input is at fault, the real call says so.
        return None
    try:
        with dispatch.graphed():  # So that these few images take the kernels that a whole batch would.
            got = ours()
    except torch.OutOfMemoryError:  # The real call may still fit, and the trainer would halve its batch for nothing.
        return None
    except Exception as error:  # Triton's compiler, assembler and loader each raise their own types.
        return f"failed ({type(error).__name__}: {error})"
    for name, value in expected.items():
        if rounded[name].isfinite().all() and error_ratio(got[name], rounded[name], value) > WORST_ERROR_RATIO:
            return f"disagreed with stock in its {name}"
    return None


def block_fault(block: nn.Module, x: Tensor, *, gradients: bool, autocast: torch.dtype | None) -> str | None:
    # Warm-up inputs are constant or uninitialised, which would prove nothing.
    sample = x[:IMAGES].detach().nan_to_num(0, 0, 0).clamp(-100, 100)
    sample = sample + noise_like(sample, seed=1) / 8
    wider = torch.float64 if x.dtype == torch.float32 and not autocast else torch.float32
    return compare(
        lambda: observe_block(replicate(block, swapped=True), sample, gradients=gradients, autocast=autocast),
        lambda: observe_block(replicate(block), sample, gradients=gradients, autocast=autocast),
        lambda: observe_block(replicate(block, dtype=wider), sample.to(wider), gradients=gradients, autocast=None),
    )
