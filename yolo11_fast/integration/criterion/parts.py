"""What a criterion is made of, and whether one of its parts is known code with known settings."""

import ast
import copy
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from yolo11_fast.guard.isolate import CPU, replicate
from yolo11_fast.guard.recognise import Reading, Role
from yolo11_fast.guard.verdict import Declined, unsupported
from yolo11_fast.guard.watch import MISSING
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import swap_out
from yolo11_fast.wiring.attachments import attachment

TABLE = Path(__file__).with_name("known.json")
Facts = Mapping[str, Any]


def members(owner: Any) -> dict[str, Any]:
    return {**getattr(owner, "__dict__", {}), **(owner._modules if isinstance(owner, nn.Module) else {})}


def is_branch_loss(criterion: Any) -> bool:
    """Whether it looks like the loss of one pair of box and class branches."""
    return hasattr(type(criterion), "bbox_decode") and hasattr(criterion, "assigner")


def branch_losses(criterion: Any) -> dict[str, Any]:
    """Itself, or by name those that it holds, as an end-to-end pair does."""
    if is_branch_loss(criterion):
        return {"": criterion}
    return {name: part for name, part in members(criterion).items() if is_branch_loss(part)}


def part_at(owner: Any, path: str) -> Any:
    """As `owner.bbox_loss.dfl_loss` for "bbox_loss.dfl_loss", or MISSING."""
    return reduce(lambda holder, name: getattr(holder, name, MISSING), path.split("."), owner)


def require(condition: object, obstacle: str) -> None:
    if not condition:
        raise Declined(unsupported(obstacle))


def require_bare(name: str, part: Any) -> None:
    """The fused loss calls none of the criterion's modules, so it would skip their hooks."""
    found = attachment(part) if isinstance(part, nn.Module) else None
    require(not found, f"its {name} has {found}")


def known_facts(plan: Plan, role: Role, owner: Any) -> Facts:
    """What the table says of the code of `owner`. Raises `Declined` if it is unknown, or if a switch has been moved."""
    (verdict := plan.recognise(role, owner)).require()
    for path, tested in verdict.facts.get("switches", {}).items():
        if _setting(owner, path) != tested:
            cause = f"{type(owner).__name__}.{path} is set to something that the fused form does not have"
            raise Declined(unsupported(cause))
    return verdict.facts


def read_code(role: Role, owner: Any, honoured: Iterable[str]) -> dict[str, Any]:
    """For a probe: what the code names on `self`, and the present value of all that the fused form would not read.

    Those are its switches, such as a fork's choice of IoU. The code counts as known only while they stay as tested.
    """
    reading = Reading(role, Reading.holder_of(owner))
    nodes = [node for function in reading.functions.values() for node in ast.walk(function.source.node)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    options = {f"hyp.{node.attr}" for node in attributes if getattr(node.value, "attr", None) == "hyp"}
    switches = (reading.attributes | options) - reading.methods - {*honoured, *role.honours}
    return {
        "reads": frozenset(reading.attributes),
        "mentions": {node.attr for node in attributes},
        "switches": {path: _setting(owner, path) for path in sorted(switches)},
    }


def _setting(owner: Any, path: str) -> Any:
    """In the form in which a table holds it."""
    value = part_at(owner, path)
    if value is MISSING or value is None or isinstance(value, bool | int | float | str):
        return None if value is MISSING else value
    return repr(value) if isinstance(value, dict | list | tuple) else f"a {type(value).__name__}"


def replica_of(criterion: Any) -> Any:
    """A stock copy on the CPU, which can be changed and run without the criterion noticing."""

    def copied(name: str, value: Any) -> Any:
        if isinstance(value, nn.Module):
            replica = replicate(value, device=CPU)
            swap_out(replica)
            return replica
        if isinstance(value, Tensor):
            return value.detach().to(CPU, copy=True)
        if name == "_modules":
            return {key: copied(key, child) for key, child in value.items()}
        if name == "hyp" or isinstance(value, list | dict | set):
            return copy.copy(value)
        return CPU if name == "device" else value

    replica = copy.copy(criterion)
    swap_out(replica)
    vars(replica).update({name: copied(name, value) for name, value in vars(replica).items()})
    return replica


def values_of(criterion: Any, name: str) -> tuple[float, ...]:
    """The numbers in an attribute. Reading a tensor waits for its device, so that is done only when it has changed."""
    held = getattr(criterion, name)
    if not (isinstance(held, Tensor) and held.is_cuda):
        return tuple(map(float, held.tolist() if isinstance(held, Tensor) else held))
    cache = vars(criterion).setdefault("_fast_local_values", {})
    mark = held.data_ptr(), held.is_inference() or held._version
    if name not in cache or cache[name][0] is not held or cache[name][1] != mark:
        cache[name] = held, mark, tuple(map(float, held.tolist()))
    return cache[name][2]


def has_plain_bins(criterion: Any) -> bool:
    """Whether a distance is the expected index of its bin."""
    is_fixed = not getattr(criterion.proj, "requires_grad", False)
    return is_fixed and values_of(criterion, "proj") == tuple(range(criterion.reg_max))
