"""What all module swaps share: their role, when they run stock after all, and the record of whether they ran."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from yolo11_fast.guard.isolate import CPU, replicate, without_trace
from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import AGREES, NOT_RUN, RAN_AS_TWIN, Checks, Kind, Verdict, ran, unless, unsupported
from yolo11_fast.integration.modules.check import Trial, probe, randomised
from yolo11_fast.integration.plan import SWAPS, Plan
from yolo11_fast.integration.swap import StockClass, Swap, swap_in, swap_out, swaps_take
from yolo11_fast.ops import dispatch
from yolo11_fast.wiring.attachments import attachment

TABLE = Path(__file__).with_name("known.json")
TOO_SMALL = unsupported(
    "its tensors are too small to pay for kernel launches from Python", "In a CUDA graph, any size is fused."
)


class Record:
    """How a module has fared. Its copies share this, such as the one that a predictor or the weight average holds."""

    _serials = itertools.count()
    by_serial: ClassVar["WeakValueDictionary[int, Record]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self.outcome, self.checks, self.serial = NOT_RUN, Checks(), next(self._serials)
        self.by_serial[self.serial] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Record":
        return self


class ModuleSwap(Swap, StockClass):
    """A subclass that has the static method `stock_examples` gets a role, and so a place in the table of known code."""

    part: ClassVar[str]  # Its name in SWAPS.
    kernel_op: ClassVar[str | None] = None  # The op without which it has not been accelerated. By default, any.
    children_names: ClassVar[tuple[str, ...]]
    replaces: ClassVar[tuple[str, ...]] = ("__call__", "forward")  # These three are the role's.
    honours: ClassVar[tuple[str, ...]] = ()
    replaces_in_torch: ClassVar[tuple[tuple[Any, str], ...]] = ((nn.Sequential, "forward"),)
    role: ClassVar[Role]
    _fast_plan: Plan
    _fast_record: Record

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "stock_examples" in vars(cls):
            name, probe_of = cls.__name__.removesuffix("Swap"), cls._probe
            cls.role = Role(
                name, cls.part, TABLE, cls.replaces, probe_of, cls._examples, cls.honours, cls.replaces_in_torch
            )

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        """Whether `module` is built like this swap's, so that its code is worth a look."""
        return all(name in module._modules for name in cls.children_names)

    @classmethod
    def obstacle(cls, module: nn.Module) -> str | None:
        """Why a module that matches has no fused form, whatever its code, or None."""
        return None

    @classmethod
    def trials(cls, module: Any) -> Iterator[Trial]:
        """The calls on which stock and fused must agree, before new code is added to a table or is trusted."""
        raise NotImplementedError

    def child_obstacle(self) -> str | None:
        """Why the fused form may not stand in for the children that it does not call, or None."""
        return None

    @classmethod
    def install(cls, module: Any, plan: Plan) -> None:
        vars(swap_in(module, cls)).update(_fast_plan=plan, _fast_record=Record())

    @classmethod
    def _examples(cls, networks: Sequence[nn.Module]) -> Iterator[nn.Module]:
        owners = (*cls.stock_examples(), *networks)
        return (module for owner in owners for module in owner.modules() if cls.matches(module))

    @classmethod
    def _probe(cls, module: nn.Module) -> Verdict:
        stock = randomised(replicate(module, device=CPU, dtype=torch.float32))
        for part in stock.modules():
            swap_out(part)
        ours, plan = replicate(stock), Plan(trust=SWAPS)  # Any child's code is left to its own probe.
        cls.install(ours, plan)
        plan.assume(cls.role, ours)
        return probe(ours, stock, cls.trials(stock))

    def code_verdict(self, *, probing: bool = True) -> Verdict:
        return self._fast_plan.kernels and self._fast_plan.recognise(self.role, self, probing=probing)

    def takes(self, x: Any) -> bool:
        """Whether the fused form may run on `x`, but for `child_obstacle`."""
        return swaps_take(x) and self.code_verdict().kind is Kind.AGREES  # Older compilers cannot trace `bool`.

    def passes_check(self, key: Hashable, x: Tensor, check: Callable[[], Verdict]) -> bool:
        """Run `check` on the device, once for each `key`. After that, no kernel error is caught."""
        if not x.numel() or dispatch.is_on(dispatch.Mode.TWINS) or dispatch.is_on(dispatch.Mode.CHECKING):
            return True
        record = self._fast_record
        if not (verdict := record.checks.latest(key)) and not dispatch.is_capturing(x.device):
            verdict = record.checks.verdict(key, without_trace(x.device)(check))
            if verdict.kind is Kind.DIFFERS:
                self._fast_plan.fail(
                    replace(verdict, cause=f"on the first batch of a {type(self).__name__}, {verdict}")
                )
            if not verdict:
                record.outcome = verdict
        return bool(verdict)

    def recorded(self, fused: Callable[..., Any], *args: Any) -> Any:
        """Call `fused`, and until a kernel has run in it, see whether one does."""
        if not torch.compiler.is_compiling() and self._fast_record.outcome:
            return fused(*args)
        before = _kernel_calls()
        result = fused(*args)
        _record(self._fast_record.serial, self.kernel_op, before)
        return result

    def swap_state(self, *, placed: bool) -> Verdict:
        """What stands in the way now, or else how it has fared. Unless `placed`, it may yet move to a GPU."""
        replaced = "its forward is replaced" if attachment(self) == "a replaced forward" else None
        verdict = unless(replaced) and self.code_verdict(probing=False) and unless(self.child_obstacle())
        outcome, weight = self._fast_record.outcome, next(self.parameters(), None)
        if (
            verdict
            and not outcome
            and weight is not None
            and (placed or weight.is_cuda or not torch.cuda.is_available())
        ):
            verdict = unless(dispatch.obstacle(weight))
        return verdict and outcome


@torch.compiler.assume_constant_result  # The compiler calls these two as it traces, and leaves them out of its graph.
def _kernel_calls() -> int:
    return sum(count for (_, how), count in list(dispatch.calls.items()) if how == dispatch.KERNEL)


@torch.compiler.assume_constant_result
def _record(serial: int, op: str | None, kernel_calls_before: int) -> None:
    if not dispatch.is_on(dispatch.Mode.CHECKING) and not (record := Record.by_serial[serial]).outcome:
        if op is not None or dispatch.is_on(dispatch.Mode.TWINS):
            record.outcome = RAN_AS_TWIN if op is None else ran(op)
        else:
            record.outcome = AGREES if _kernel_calls() > kernel_calls_before else TOO_SMALL
