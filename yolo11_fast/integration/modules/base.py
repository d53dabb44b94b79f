"""What all module swaps share: how a candidate is found, and when a swapped module runs stock after all."""

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import Swap, swap_in, swaps_take

Trial = Callable[[nn.Module], dict[str, Tensor]]
_serial_numbers = itertools.count()

if TYPE_CHECKING:
    StockModule = Any  # Whatever class the swap is put in front of.
else:
    StockModule = object


class ModuleSwap(Swap, StockModule):
    part: ClassVar[str]  # Its name in SWAPS.
    children_names: ClassVar[tuple[str, ...]]
    settings: ClassVar[tuple[str, ...]] = ()  # The plain attributes that the fused form honours.
    replaces: ClassVar[tuple[str, ...]] = ("forward",)

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        """Whether `module` is worth a probe."""
        return all(name in module._modules for name in cls.children_names)

    @classmethod
    def prepare(cls, replica: Any) -> None:
        """Make the copy that is probed ready to run."""

    @classmethod
    def trials(cls, module: Any) -> Iterator[Trial]:
        """The calls on which stock and fused must agree."""
        raise NotImplementedError

    @classmethod
    def install(cls, module: Any, plan: Plan) -> None:
        swap_in(module, cls)
        probed = tuple(getattr(module.stock_class, name, None) for name in cls.replaces)
        vars(module).update(_fast_plan=plan, _fast_serial=next(_serial_numbers), _fast_probed=probed)

    def child_obstacle(self) -> str | None:
        """Why the fused form may not stand in for the children that it does not call, or None."""
        return None

    def class_obstacle(self) -> str | None:
        for name, probed in zip(self.replaces, self._fast_probed, strict=True):
            if getattr(self.stock_class, name, None) is not probed:
                return f"its class's {name} was replaced after accelerate"
        return self._fast_plan.failure

    def takes(self, x: Any) -> bool:
        """Whether the fused form can run on `x`."""
        return not self.class_obstacle() and swaps_take(x)
