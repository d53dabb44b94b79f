"""What one call of `accelerate` asked for and has found out since."""

from collections.abc import Iterable
from typing import Any

from yolo11_fast.guard.recognise import Recogniser
from yolo11_fast.guard.verdict import AGREES, Verdict, unsupported, warn

SWAPS = ("attention", "decode", "loss", "norm", "pool", "graph", "nms", "loader")
SKIPPED = unsupported("it is named in `skip`")


class Plan(Recogniser):
    """Shared by all modules of a network and by their copies, so that a faulty kernel stops them all."""

    def __init__(self, skip: Iterable[str] = (), trust: Iterable[str] = ()) -> None:
        super().__init__(_swap_names("trust", trust))
        self.skip = _swap_names("skip", skip)
        self.kernels = AGREES  # Until one is found to be wrong on this device.

    @property
    def request(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The arguments from which another process can make the same plan."""
        return tuple(sorted(self.skip)), tuple(sorted(self.trust))

    def wants(self, part: str) -> Verdict:
        return SKIPPED if part in self.skip else AGREES

    def fail(self, verdict: Verdict) -> None:
        self.kernels = verdict
        warn("the network carries on as stock", verdict)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Plan":
        return self

    def __reduce__(self) -> Any:
        return Plan, self.request


def _swap_names(argument: str, names: Iterable[str]) -> frozenset[str]:
    chosen = frozenset([names] if isinstance(names, str) else names)
    if unknown := ", ".join(sorted(map(repr, chosen - set(SWAPS)))):
        raise ValueError(f"{argument}: expected names from {', '.join(SWAPS)}, got {unknown}")
    return chosen
