"""What users attach to a module, which an op that stands in for it would skip."""

from torch import nn
from torch.nn.modules import module as _global


def attachment(module: nn.Module) -> str | None:
    """What calling `module` would run besides its class's own code, or None."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return "a hook"
    if (
        _global._global_forward_hooks
        or _global._global_forward_pre_hooks
        or _global._global_backward_hooks
        or _global._global_backward_pre_hooks
    ):
        return "a global hook"
    # Folding BatchNorm away binds a module's own `forward_fuse` in place of `forward`.
    if "forward" in module.__dict__ and module.forward != getattr(module, "forward_fuse", None):
        return "a replaced forward"
    return None
