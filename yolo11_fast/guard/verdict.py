"""The result of every check: a kind, which steers the program, and a cause and a remedy, which are only for people."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from yolo11_fast.ops import dispatch

_logger = logging.getLogger("yolo11_fast")


class Kind(Enum):
    AGREES = auto()  # The fused form may run. No other kind lets it.
    DIFFERS = auto()  # It was compared, and was wrong.
    UNCHECKED = auto()  # It could not be compared this time.
    UNSUPPORTED = auto()  # There is no fused form of this code, these settings or this input.


@dataclass(frozen=True)
class Verdict:
    """True only if it agrees, so `first() and second()` is the first objection."""

    kind: Kind
    cause: str = ""  # A clause that can follow "because".
    remedy: str = ""  # Whole sentences that say what would bring the speed back.
    facts: Mapping[str, Any] = field(default_factory=dict, compare=False)  # What is known of code that agrees.

    def __bool__(self) -> bool:
        return self.kind is Kind.AGREES

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}" if self.remedy else self.cause

    def require(self) -> None:
        if not self:
            raise Declined(self)


class Declined(Exception):
    """Carries a verdict from deep inside a check out to `attempt`."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict = verdict


def agrees(**facts: Any) -> Verdict:
    return Verdict(Kind.AGREES, facts=facts)


def differs(cause: str, remedy: str = "") -> Verdict:
    return Verdict(Kind.DIFFERS, cause, remedy)


def unchecked(cause: str, remedy: str = "") -> Verdict:
    return Verdict(Kind.UNCHECKED, cause, remedy)


def unsupported(cause: str, remedy: str = "") -> Verdict:
    return Verdict(Kind.UNSUPPORTED, cause, remedy)


AGREES = agrees()
NOT_RUN = unchecked("it has not run")
RAN_AS_TWIN = unchecked("it has run only in PyTorch, under dispatch.twins()")
OUT_OF_MEMORY = unchecked("its check ran out of memory", "It is tried again; a smaller batch would leave it room.")


def unless(obstacle: str | None, remedy: str = "") -> Verdict:
    """Turns the answer of an `…_obstacle` function into a verdict."""
    return unsupported(obstacle, remedy) if obstacle else AGREES


def ran(op: str) -> Verdict:
    """Ask right after a call of `op`. It agrees only if that call ran on the kernel."""
    how = dispatch.latest.get(op)
    if how is None or how == dispatch.ASKED_FOR_TWIN:
        return RAN_AS_TWIN if how else NOT_RUN
    return AGREES if how == dispatch.KERNEL else unsupported(how)


def is_out_of_memory(error: BaseException) -> bool:
    """The driver and cuBLAS report it as a plain RuntimeError."""
    by_text = isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("out of memory", "ALLOC_FAILED"))
    return by_text or isinstance(error, torch.cuda.OutOfMemoryError | MemoryError)


def attempt(check: Callable[[], Verdict]) -> Verdict:
    """Run a check, which may raise. One that could not run is unchecked."""
    try:
        return check()
    except Declined as declined:
        return declined.verdict
    except Exception as error:  # Someone's own code may fail in any way on an input that it was not made for.
        return OUT_OF_MEMORY if is_out_of_memory(error) else unchecked(f"its check could not run ({_brief(error)})")


@contextmanager
def fused_side() -> Iterator[None]:
    """Around our side of a check, once stock's has run: an error here is our fault, so the two differ."""
    try:
        yield
    except Exception as error:  # Triton's compiler, assembler and loader each raise their own types.
        if isinstance(error, Declined) or is_out_of_memory(error):
            raise
        raise Declined(differs(f"the fused form failed ({_brief(error)})")) from error


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"


class Checks:
    """Runs the check for each key once. One that stays unchecked is tried again on the 2nd, 4th, 8th… request."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, Verdict] = {}
        self._requests: Counter[Hashable] = Counter()

    def verdict(self, key: Hashable, check: Callable[[], Verdict]) -> Verdict:
        if (verdict := self._verdicts.get(key, NOT_RUN)).kind is Kind.UNCHECKED:
            self._requests[key] += 1
            if self._requests[key].bit_count() == 1:
                verdict = self._verdicts[key] = attempt(check)
        return verdict

    def latest(self, key: Hashable) -> Verdict:
        """What is known, for where no check may run."""
        return self._verdicts.get(key, NOT_RUN)


def warn(consequence: str, verdict: Verdict) -> None:
    """The one place that warns, as in "the loss runs as stock, because …"."""
    _logger.warning("yolo11_fast: %s, because %s", consequence, verdict)
