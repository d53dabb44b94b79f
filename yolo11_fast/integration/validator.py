"""`accelerate_validator`, for a validator that the user has built."""

from typing import Any

from yolo11_fast.integration.plan import Plan


def accelerate_validator(validator: Any, *, graph: bool = True, plan: Plan | None = None) -> None:
    """Swap a validator of any task, in place. `swap_out` undoes it."""
    from yolo11_fast.integration.inference import (  # These need torchvision, which Ultralytics brings.
        replay,
        validating,
    )

    validating.swap_validator(validator, replay.graph_verdict(graph), plan or Plan())
