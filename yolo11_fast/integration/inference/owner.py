"""What the swaps of validators and predictors share: where they sit among the classes, and our NMS."""

import dis
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from yolo11_fast.guard.reads import Start, reads_of
from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import AGREES, NOT_RUN, Verdict, ran, unless, unsupported
from yolo11_fast.integration.inference import check, suppression
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.swap import (
    StockClass,
    definer,
    derived_class,
    obstacle_on,
    runs_as_stock,
    stock_class,
    swap_in,
    with_globals,
)

NMS_NAME = "non_max_suppression"


class Inner(NamedTuple):
    """A mixin that sits just in front of the class whose `method` calls `callee`.

    A task's or a user's subclass then runs unchanged, and reaches the mixin only if it calls `super()`.
    """

    part: str
    mixin: type
    method: str
    callee: str
    tasks: tuple[str, ...] = ("detect", "segment", "pose", "obb")  # Those of which it is worth a word if it is missing.

    def base_in(self, owner: object) -> Any:
        return definer(stock_class(owner), self.method, self.callee)

    def recognise(self, role: Role, owner: Any, behind: Any) -> Verdict:
        """`behind` is the method that the mixin reaches through `super()`. It may have been replaced since the swap."""
        base = self.base_in(owner)
        if base is None or getattr(behind, "__func__", None) is not vars(base)[self.method]:
            return unsupported(f"its {self.method} has been replaced")
        return owner._fast_plan.recognise(role, base)


def swap_around(owner: Any, outer: type, inners: Iterable[Inner]) -> None:
    stock, placed = stock_class(owner), []
    for inner in inners:
        if base := inner.base_in(owner):
            placed.append((stock.__mro__.index(base), derived_class(stock.__name__, (inner.mixin, base), {})))
            note(owner, inner.part, NOT_RUN)
        elif getattr(getattr(owner, "args", None), "task", None) in inner.tasks:
            note(owner, inner.part, unsupported(f"its {inner.method} does not call {inner.callee} itself"))
    placed += [] if any(depth == 0 for depth, _ in placed) else [(0, stock)]
    bases = [kind for _, kind in sorted(placed, key=lambda place: place[0])]
    swap_in(owner, derived_class(stock.__name__, (outer, *bases), {}))


class _FastNms(StockClass):
    """`postprocess` runs as written, but finds our NMS under the name that it calls."""

    def postprocess(self, *args: Any, **kwargs: Any) -> Any:
        postprocess = super().postprocess
        if runs_as_stock():
            return postprocess(*args, **kwargs)
        function: Any = getattr(postprocess, "__func__", None)
        name, scope = _way_to_nms(getattr(function, "__code__", None)), getattr(function, "__globals__", {})
        module = sys.modules.get(scope.get("__name__", "")) if name == NMS_NAME else scope.get(name)
        if not (isinstance(module, ModuleType) and hasattr(module, NMS_NAME)):
            note(self, NMS.part, unsupported("postprocess does not simply call Ultralytics' NMS"))
            return postprocess(*args, **kwargs)
        ours: Any = partial(_suppress, self, module)
        ours = ours if name == NMS_NAME else SimpleNamespace(**vars(module) | {NMS_NAME: ours})
        return with_globals(function, **{str(name): ours})(self, *args, **kwargs)


NMS = Inner("NMS", _FastNms, "postprocess", NMS_NAME)


@lru_cache(maxsize=32)
def _way_to_nms(code: CodeType | None) -> str | None:
    """The global through which `code` calls NMS. None if it sets a global, since it would run on a copy of them."""
    if code is None or "globals" in code.co_names or "STORE_GLOBAL" in {step.opname for step in dis.Bytecode(code)}:
        return None
    paths = (names for start, names in reads_of(code).paths if start is Start.GLOBAL and len(names) <= 2)
    return min((names[0] for names in paths if names[-1] == NMS_NAME), default=None)


def _suppress(owner: Any, module: ModuleType, *args: Any, **kwargs: Any) -> Any:
    stock: Callable[..., Any] = getattr(module, NMS_NAME)
    if verdict := owner._fast_plan.recognise(check.NMS, module):
        arguments, facts = suppression.named_arguments(stock, *args, **kwargs), verdict.facts
        if verdict := unless(suppression.obstacle(arguments, facts)) and _kernel_verdict(arguments, facts):
            result = suppression.suppress(arguments, facts)
            note(owner, NMS.part, AGREES if arguments["end2end"] else ran(NMS_NAME))
            return result
    note(owner, NMS.part, verdict)
    return stock(*args, **kwargs)


def _kernel_verdict(arguments: suppression.Arguments, facts: Any) -> Verdict:
    prediction = arguments["prediction"]
    if not (verdict := unless(obstacle_on(prediction.device))) or arguments["end2end"]:  # That needs no kernel.
        return verdict
    variant = (prediction.device, prediction.dtype, prediction.shape[1], arguments["rotated"], arguments["multi_label"])
    return check.kernels_pass((NMS_NAME, *variant), partial(check.check_nms, arguments, facts))
