"""Does a module compute what our structure computes? Decided on CPU, on a copy with random weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.guard.isolate import host_random_state
from yolo11_fast.integration.modules.replica import replicate, unnoticed
from yolo11_fast.integration.plan import Plan
from yolo11_fast.ops import dispatch

# Both sides run in fp32 on CPU, and differ only in the order of sums.
TOLERANCE = 2e-4
_ANY_MODULES_ATTRIBUTES = frozenset(vars(nn.Module())) | {"forward"}


def probe(module: nn.Module, swap: Any) -> str | None:
    """Why `module` is not what the ModuleSwap class `swap` computes, or None."""
    if unknown := _unknown_settings(module, swap):
        return f"its code reads {', '.join(unknown)}, which the fused form does not"
    cpu = torch.device("cpu")
    try:
        with (
            unnoticed(cpu),
            cpu,
            dispatch.twins(),
            dispatch.switched(dispatch.Mode.STOCK, False),
            torch.autocast("cpu", enabled=False),
        ):
            torch.default_generator.manual_seed(0)
            stock = replicate(module, device=cpu, dtype=torch.float32)
            _randomise(stock)
            swap.prepare(stock)
            ours = replicate(stock)
            swap.install(ours, Plan())
            if reason := ours.child_obstacle():
                return reason
            for trial in swap.trials(stock):
                if reason := _compare(trial, stock, ours):
                    return reason
    except Exception as error:  # Someone's own module may fail in any way on an input that it was not made for.
        return f"it could not be probed ({type(error).__name__}: {error})"
    return None


def _unknown_settings(module: nn.Module, swap: Any) -> list[str]:
    """An edit that is switched off now, such as a gate at zero, can be switched on later."""
    held = {*vars(module), *module._modules, *module._parameters, *module._buffers} - _ANY_MODULES_ATTRIBUTES
    code = [getattr(getattr(module.__class__, name, None), "__code__", None) for name in swap.replaces]
    read = {name for method in code if method for name in method.co_names}
    return sorted((held & read | module._parameters.keys()) - {*swap.children_names, *swap.settings})


def _randomise(module: nn.Module) -> None:
    """Fresh BatchNorms are the identity, which would hide an edit around them."""
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if "dfl" not in name:
                fan_in = weight[0].numel() if weight.ndim > 1 else 4
                weight.normal_(weight.ndim == 1 and name.endswith("weight"), fan_in**-0.5).requires_grad_()
        for norm in module.modules():
            if isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None:
                norm.running_mean.normal_(0, 0.3)
                norm.running_var.uniform_(0.5, 2)


def _compare(trial: Callable[[nn.Module], dict[str, Tensor]], stock: nn.Module, ours: nn.Module) -> str | None:
    random_state = _random_state()
    expected = trial(stock)
    if _random_state() != random_state:
        return "it draws random numbers"
    got = trial(ours)
    kept = {name for name, value in vars(stock).items() if _size(value) != _size(vars(ours).get(name))}
    if kept := kept - {"anchors", "strides", "shape"}:  # The head's cache.
        return f"it keeps {', '.join(sorted(kept))} from each call"
    for name in dict.fromkeys([*expected, *got]):
        if name not in got or name not in expected or not _close(got[name], expected[name]):
            return f"it differs from the fused form in its {name}"
    return None


def _size(value: Any) -> Any:
    """Enough of an attribute to show that a call has stored something in it."""
    if isinstance(value, Tensor):
        return value.shape
    return len(value) if isinstance(value, list | dict) else value if isinstance(value, int | float) else None


def _random_state() -> Any:
    return torch.get_rng_state().numpy().tobytes(), host_random_state()


def _close(got: Tensor, expected: Tensor) -> bool:
    return got.shape == expected.shape and bool((got - expected).abs().max() <= TOLERANCE * expected.abs().max())
