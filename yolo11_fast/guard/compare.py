"""The one tolerance rule, for tests, `check` and the checks that guard a swap at run time."""

import torch
from torch import Tensor

# Sums of thousands of fp32 terms in another order, and the GPU's fast exp, differ by this much.
FP32_FLOOR = 2e-5


def error_ratio(ours: Tensor, peer: Tensor, exact: Tensor) -> float:
    """Our error as a share of what is allowed; at most 1 passes.

    `exact` was computed in a wider dtype, and `peer` by plain PyTorch in ours. Allowed is twice the peer's largest
    error, plus one rounding of the largest value. Where `exact` is not finite, ours must not be either.
    """
    if ours.shape != exact.shape:
        return torch.inf
    if not ours.is_floating_point():
        return 0.0 if torch.equal(ours, peer) else torch.inf
    floor = max(torch.finfo(ours.dtype).eps, FP32_FLOOR)
    finite = exact.isfinite()
    if not torch.equal(ours.isfinite(), finite):
        return torch.inf
    if not finite.any():
        return 0.0

    def largest(values: Tensor) -> float:
        return values.detach().nan_to_num(0, 0, 0).abs().max().item()

    error = largest(ours - exact)
    allowed = 2 * largest(peer - exact) + floor * largest(exact)
    return error / allowed if allowed else (torch.inf if error else 0.0)
