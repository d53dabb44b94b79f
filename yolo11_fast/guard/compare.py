"""Every tolerance, for tests, for `check` and for the checks that guard a swap at run time.

Half precision can overflow on either side by a rounding's chance. That is neither a pass nor a rejection.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from yolo11_fast.guard.verdict import AGREES, Kind, Verdict, differs, unchecked

# Sums of thousands of fp32 terms in another order, and the GPU's fast exp, differ by this much.
FP32_FLOOR = 2e-5
# A block chains several roundings, and hundreds of tensors are compared; a faulty kernel is off by far more than this.
WORST_ERROR_RATIO = 8.0

# Shares of a tensor's largest value, for `close`.
SAME_FORMULA = 2e-4  # Both sides run in fp32 on the CPU, and differ only in the order of sums.
LOSS_ON_CPU, LOSS_ON_DEVICE = 1e-4, 1e-3
REPLAY = 1e-2  # A replay runs the same kernels as the call beside it, unless cuDNN picks another algorithm.
# Shares of a tensor's norm. Muon iterates in bf16, where one flipped rounding moves the result by 2 to 3%.
OPTIMIZER_STEP, MUON_STEP = 1e-3, 6e-2
# For `close_in_norm`. Sums in another order flip roundings all along a backward pass; a stale tensor is wrong by its
# whole size. A pass may also be a few times further from its peer than one rounding of the weights moves that peer.
ROUNDINGS_ALLOWED, NOISE_ALLOWED = 16, 4
# OpenCV's builds round a warp and HSV each in their own way, and a hue that tips moves a pixel by several levels.
# On the probe's images, OpenCV 4.10 puts under 2% of the values further off than this; a cubic warp puts 13%.
CLOSE_LEVELS, MOST_FAR_SHARE, CLOSE_PIXELS = 4, 0.05, 0.05
SAMPLES = 3

DISAGREED = "the fused form disagreed with stock"
OVERFLOWED = unchecked("the numbers in its check were not finite", "It is tried again on a later batch.")
Named = Mapping[str, Tensor]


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


def within_rounding(ours: Named, peer: Named, exact: Named, *, fp16: bool, finding: str = DISAGREED) -> Verdict:
    """Whether ours is about as near to `exact` as `peer` is. `fp16` says that anything was computed in that dtype."""
    if _overflow([*peer.values(), *exact.values()], ours.values(), fp16):
        return OVERFLOWED
    wrong = (name for name in exact if error_ratio(ours[name], peer[name], exact[name]) > WORST_ERROR_RATIO)
    return _verdict(wrong, finding)


def close(ours: Named, expected: Named, tolerance: float, *, fp16: bool = False, finding: str = DISAGREED) -> Verdict:
    """Whether both have the same tensors, each to `tolerance` of its largest value."""

    def is_close(name: str) -> bool:
        if name not in ours or name not in expected or ours[name].shape != expected[name].shape:
            return False
        mine, theirs = ours[name].detach().double(), expected[name].detach().double()
        return not theirs.numel() or bool((mine - theirs).abs().max() <= tolerance * theirs.abs().max())

    if _overflow(expected.values(), ours.values(), fp16):
        return OVERFLOWED
    return _verdict((name for name in {**expected, **ours} if not is_close(name)), finding)


def close_in_norm(
    ours: Mapping[str, Sequence[Tensor]],
    expected: Mapping[str, Sequence[Tensor]],
    jittered: Mapping[str, Sequence[Tensor]] | None,
    dtype: torch.dtype,
    finding: str = DISAGREED,
) -> Verdict:
    """For the many tensors of a whole step in `dtype`. `jittered` is `expected` with the weights off by a rounding."""

    def is_close(name: str) -> bool:
        if [tensor.shape for tensor in ours[name]] != [tensor.shape for tensor in expected[name]]:
            return False
        allowed = ROUNDINGS_ALLOWED * rounding_of(dtype) * _norms(expected[name])
        if jittered is not None:
            allowed += NOISE_ALLOWED * _distances(jittered[name], expected[name])
        # Some gradients are zero but for rounding, so each tensor also gets the allowance of a typical one.
        return bool((_distances(ours[name], expected[name]) <= allowed + allowed.mean()).all())

    references = [_norms(tensors) for side in (expected, jittered or {}) for tensors in side.values()]
    if _overflow(references, map(_norms, ours.values()), dtype == torch.float16):
        return OVERFLOWED
    return _verdict((name for name in expected if not is_close(name)), finding)


def at_falling_scales(compare: Callable[[float], Verdict], scales: Iterable[float]) -> Verdict:
    """Compare backward passes from ever smaller gradients, as a loss scaler would, until nothing overflows."""
    return next((verdict for verdict in map(compare, scales) if verdict is not OVERFLOWED), OVERFLOWED)


def on_fresh_samples(compare: Callable[[int], Verdict]) -> Verdict:
    """A rounding can tip a max-pool or a ReLU on one side only, which rightly moves gradients far. So two forms differ
    only if they do on each of a few samples, which `compare` makes from their numbers."""
    for sample in range(SAMPLES):
        if (verdict := compare(sample)).kind is not Kind.DIFFERS:
            break
    return verdict


def rounding_of(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)  # TF32 is as coarse as fp16.


def _overflow(references: Iterable[Tensor], ours: Iterable[Tensor], fp16: bool) -> bool:
    """In a wider dtype nothing overflows by chance, so there a NaN of ours is a fault like any other."""
    return not all(tensor.isfinite().all() for tensor in (*references, *(ours if fp16 else ())))


def _verdict(wrong: Iterable[str], finding: str) -> Verdict:
    return next((differs(f"{finding} in its {name}") for name in wrong), AGREES)


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.float().norm() for tensor in tensors]) if tensors else torch.zeros(0)


def _distances(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    return _norms([left.float() - right.float() for left, right in zip(first, second, strict=True)])
