"""`accelerate_validator`, for a validator that the user has built."""

from typing import Any

from yolo11_fast.integration import compat
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.plan import Plan


def accelerate_validator(validator: Any, *, graph: bool = True, plan: Plan | None = None) -> None:
    """Swap a validator of any task, in place. `swap_out` undoes it."""
    if verdict := compat.INFERENCE.verdict():
        from yolo11_fast.integration.inference.validating import swap_validator

        swap_validator(validator, graph, plan or Plan())
    else:
        for part in ("NMS", "matching", "inference graph"):
            note(validator, part, verdict)
