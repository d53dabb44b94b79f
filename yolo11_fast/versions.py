"""The package imports on an older PyTorch than its kernels and graphs need, so that installing it replaces nothing."""

import torch

OLDEST_IMPORTING_TORCH = "2.2"
OLDEST_TORCH, OLDEST_TRITON = "2.8", "3.4"  # That PyTorch brings that Triton.


def _is_before(version: str, oldest: str) -> bool:
    """By major and minor number alone, since NVIDIA's containers have versions such as 2.8.0a0+5228986."""
    return [*map(int, version.split(".")[:2])] < [*map(int, oldest.split("."))]


def _torch_obstacle() -> str | None:
    if not _is_before(torch.__version__, OLDEST_TORCH):
        return None
    return (
        f"PyTorch {torch.__version__} is too old. "
        f'Upgrade it together with torchvision: pip install --upgrade "torch>={OLDEST_TORCH}" torchvision'
    )


def _triton_obstacle() -> str | None:
    try:
        import triton

        version = triton.__version__
    except Exception as error:  # A build for another system, or a half-removed one, fails in its own way.
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        return "Triton is not installed" if is_absent else f"Triton cannot be imported ({error})"
    if _is_before(version, OLDEST_TRITON):
        return f"Triton {version} is too old. Install the one that your PyTorch asks for, {OLDEST_TRITON} or later"
    return None


# Why nothing is accelerated in this process, and why no kernel can run in it. Each is None if nothing is in the way.
TORCH_OBSTACLE = _torch_obstacle()
if _is_before(torch.__version__, OLDEST_IMPORTING_TORCH):
    raise ImportError(f"yolo11_fast: {TORCH_OBSTACLE}")
KERNEL_OBSTACLE = TORCH_OBSTACLE or _triton_obstacle()

# For code that runs on every PyTorch: the ops' twins, and `yolo11_fast.nn`. These names came with 2.3 and 2.7.
is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What autocast computes in on `device`, or None if it is off."""
    if hasattr(torch, "get_autocast_dtype"):  # It came with 2.4.
        return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    if device.type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
