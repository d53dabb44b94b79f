"""Nothing but agreement is a pass: not an error, a lack of memory or an overflow."""

import pytest
import torch

from yolo11_fast.guard import compare
from yolo11_fast.guard.verdict import AGREES, OUT_OF_MEMORY, Checks, Kind, attempt, differs, fused_side


@pytest.mark.parametrize(
    ("error", "on_stock_side", "on_our_side"),
    [
        (torch.cuda.OutOfMemoryError("CUDA out of memory"), Kind.UNCHECKED, Kind.UNCHECKED),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), Kind.UNCHECKED, Kind.UNCHECKED),
        (KeyError("proto"), Kind.UNCHECKED, Kind.DIFFERS),
    ],
)
def test_an_error_in_a_check(error, on_stock_side, on_our_side):
    def fail():
        raise error

    assert (attempt(fail).kind, attempt(fused_side()(fail)).kind) == (on_stock_side, on_our_side)


@pytest.mark.parametrize("last", [AGREES, differs("it is wrong")])
def test_a_check_is_repeated_ever_more_rarely_until_it_has_an_answer(last):
    checks, answers = Checks(), [OUT_OF_MEMORY, OUT_OF_MEMORY, OUT_OF_MEMORY, last]
    verdicts = [checks.verdict("key", lambda: answers.pop(0)) for _ in range(20)]
    assert verdicts == [OUT_OF_MEMORY] * 7 + [last] * 13


def in_fp16(largest):
    return {"gradients": [torch.tensor([largest, 1.0]).half()]}


@pytest.mark.parametrize(
    ("ours", "stock", "jittered", "kind"),
    [
        (68_645, 61_370, 64_000, Kind.UNCHECKED),  # Ours is infinite, by a rounding's chance.
        (61_370, 68_645, 64_000, Kind.UNCHECKED),
        (5, 61_370, 68_645, Kind.UNCHECKED),  # The bound is infinite, and anything would pass.
        (5, 61_370, 61_400, Kind.DIFFERS),
        (61_500, 61_370, 61_400, Kind.AGREES),
    ],
)
def test_overflow_on_any_side_is_neither_a_pass_nor_a_rejection(ours, stock, jittered, kind):
    sides = [in_fp16(largest) for largest in (ours, stock, jittered)]
    assert compare.close_in_norm(*sides, torch.float16).kind is kind
    assert compare.within_rounding(*({"it": side["gradients"][0]} for side in sides), fp16=True).kind is kind


@pytest.mark.parametrize(
    ("ours", "kind"), [(68_645, Kind.AGREES), (-68_645, Kind.DIFFERS), (torch.nan, Kind.UNCHECKED)]
)
def test_a_smaller_scale_settles_an_overflow(ours, kind):
    def at(scale):
        return compare.close_in_norm(*(in_fp16(scale * value) for value in (ours, 61_370, 64_000)), torch.float16)

    assert compare.at_falling_scales(at, (1, 1 / 32)).kind is kind


def test_where_nothing_overflows_by_chance_a_nan_is_a_fault():
    ours, stock = {"output": torch.tensor([torch.nan])}, {"output": torch.ones(1)}
    assert compare.close(ours, stock, 1.0) == differs("the fused form disagreed with stock in its output")
    assert compare.within_rounding(ours, stock, stock, fp16=False).kind is Kind.DIFFERS
