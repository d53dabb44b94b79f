"""What one call of `accelerate` asked for and has found out since."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from yolo11_fast.integration.notes import logger

SWAPS = ("attention", "decode", "loss", "norm", "pool", "graph", "nms", "loader")
SKIPPED = "it is named in `skip`"


@dataclass(eq=False)
class Plan:
    """Shared by all modules of a network and by their copies, so that each check runs once and a failure stops all."""

    skip: frozenset[str] = frozenset()
    failure: str | None = None
    passed: set[Hashable] = field(default_factory=set)

    @classmethod
    def skipping(cls, names: Iterable[str]) -> Self:
        skip = frozenset([names] if isinstance(names, str) else names)
        if unknown := skip - set(SWAPS):
            raise ValueError(
                f"skip: expected names from {', '.join(SWAPS)}, got {', '.join(sorted(map(repr, unknown)))}"
            )
        return cls(skip)

    def fail(self, reason: str) -> None:
        self.failure = reason
        logger.warning("yolo11_fast: the network carries on as stock, because %s", reason)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
