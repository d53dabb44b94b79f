"""SGD, MuSGD, Adam and AdamW over PyTorch's fused kernels, which skip a step on the device where stock asks the host.

The optimizer is swapped, and the trainer's `optimizer_step` is not. So clipping, the scaler, the EMA and any override
run as they are written, rates and momenta are read anew at each step, and the state is stock's own. Only Muon's
orthogonalisation, many small launches that depend on no setting and no state, is replayed from a graph.
"""

from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as optimizers

from yolo11_fast.graph import ReplayedFunction
from yolo11_fast.graph.tensors import same_layout
from yolo11_fast.guard.recognise import ROLES
from yolo11_fast.guard.verdict import AGREES, NOT_RUN, Verdict, unless
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import StockClass, Swap
from yolo11_fast.integration.training.muon import orthogonalise

TABLE = Path(__file__).with_name("known.json")
Group = dict[str, Any]
PLAIN_SGD: Group = {"weight_decay": 0.0, "dampening": 0.0, "nesterov": False, "maximize": False, "is_first_step": False}


class FusedOptimizer(Swap, StockClass):
    param_groups: list[Group]
    _fast_plan: Plan
    _fast_role = ""  # Its name. Empty in a check, where the code is not known yet.
    _fast_local_verdict = NOT_RUN  # On the latest step.

    def _decide(self) -> Verdict:
        """Whether the next step is fused."""
        known = self._fast_plan.recognise(ROLES[self._fast_role], self.stock_class) if self._fast_role else AGREES
        self._fast_local_verdict = known and unless(self._obstacle())
        return self._fast_local_verdict

    def _obstacle(self) -> str | None:
        own_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if own_hooks or optimizers._global_optimizer_pre_hooks or optimizers._global_optimizer_post_hooks:
            return "the optimizer has a hook"
        if "step" in vars(self) and getattr(self.step, "__globals__", None) is not vars(torch.optim.lr_scheduler):
            return "the optimizer's step is replaced"
        for group in self.param_groups:
            unusual = any(group.get(option) for option in ("dampening", "maximize", "differentiable", "capturable"))
            if unusual or isinstance(group["lr"], Tensor) or group.get("momentum", 1) <= 0:
                return "a group has no momentum, or has dampening, maximize or a tensor for a rate"
        weights = [weight for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        kinds = {(weight.device, weight.dtype, _is_dense(weight) and not weight.grad.is_sparse) for weight in weights}
        if weights and kinds != {(weights[0].device, torch.float32, True)}:
            return "not all parameters and gradients are dense, in fp32 and on one device"
        return None

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, GradScaler sets `found_inf` and `grad_scale` and calls `step`, without reading either."""
        return bool(self._decide())

    def step(self, closure: Any = None) -> Any:
        if closure is not None or not (hasattr(self, "found_inf") or self._decide()):
            return super().step(closure)
        with torch.no_grad():
            return self._fused_step()

    def _fused_step(self) -> None:
        raise NotImplementedError

    def verdicts(self, part: str) -> dict[str, Verdict]:
        return {part: self._fast_local_verdict}

    def release(self) -> None:
        """Free what was held for speed."""


class FusedAdam(FusedOptimizer):
    """PyTorch's own step, as with `fused=True`. The groups never show that, so a saved state resumes anywhere."""

    def _fused_step(self) -> None:
        groups = self.param_groups
        for weight in (weight for group in groups for weight in group["params"] if weight.grad is not None):
            # A checkpoint, or a stock step, brings its count on the host, and perhaps another memory format.
            if (state := self.state.get(weight, {})) and state["step"].device != weight.device:
                state["step"] = state["step"].to(weight.device, torch.float32)
            if weight.ndim > 1:
                weight.grad = _laid_out_like(weight, weight.grad)
                state |= {name: _laid_out_like(weight, held) for name, held in state.items() if name != "step"}
        self.param_groups = [group | {"fused": True, "foreach": False} for group in groups]
        try:
            super(FusedOptimizer, self).step()
        finally:
            self.param_groups = groups


class FusedSgd(FusedOptimizer):
    _fast_local_muon: ReplayedFunction | None = None

    @property
    def orthogonalise(self) -> ReplayedFunction:
        if self._fast_local_muon is None:
            self._fast_local_muon = ReplayedFunction(orthogonalise, max_graphs=1)
        return self._fast_local_muon

    def verdicts(self, part: str) -> dict[str, Verdict]:
        return super().verdicts(part) | (
            {"Muon's graph": self.orthogonalise.verdict} if self.orthogonalise.failed else {}
        )

    def release(self) -> None:
        self.orthogonalise.release()

    def _fused_step(self) -> None:
        groups = [_Active(self, group) for group in self.param_groups]
        groups = [group for group in groups if group.weights]
        if muon_groups := [group for group in groups if group.options.get("use_muon") and hasattr(self, "muon")]:
            directions = iter(self.orthogonalise([mix for group in muon_groups for mix in group.blend()]))
            for group in muon_groups:
                own_directions = list(islice(directions, len(group.weights)))
                group.descend(group.weights, own_directions, lr=group.options["lr"] * self.muon)
        for group in groups:
            uses_muon = group in muon_groups
            group.descend(
                group.weights,
                group.gradients,
                group.momenta("momentum_buffer_SGD" if uses_muon else "momentum_buffer"),
                lr=group.options["lr"] * (self.sgd if uses_muon else 1),
                weight_decay=group.options["weight_decay"],
                nesterov=group.options["nesterov"],
            )


class _Active:
    """The parameters of one group that have gradients."""

    def __init__(self, optimizer: Any, options: Group) -> None:
        self.options, self._state = options, optimizer.state
        self._found_inf = getattr(optimizer, "found_inf", None)
        self.weights = [weight for weight in options["params"] if weight.grad is not None]
        self.gradients = [_laid_out_like(weight, weight.grad) for weight in self.weights]
        if self.weights and (scale := getattr(optimizer, "grad_scale", None)) is not None:
            torch._foreach_div_(self.gradients, scale)

    def momenta(self, name: str) -> list[Tensor]:
        """Zeros give what stock's first step gives. A checkpoint may bring another memory format."""
        for weight in self.weights:
            held = self._state[weight].get(name)
            self._state[weight][name] = torch.zeros_like(weight) if held is None else _laid_out_like(weight, held)
        return [self._state[weight][name] for weight in self.weights]

    def blend(self) -> list[Tensor]:
        """Move Muon's average of the gradients, and return its mix with the newest ones."""
        momentum = self.options["momentum"]
        share = momentum if self.options["nesterov"] else 1.0
        mixes = list(torch._foreach_mul(self.gradients, 1 - share))
        # Dampening turns SGD's sum into an average, and a step at a negative rate adds a share of it.
        self.descend(mixes, self.gradients, self.momenta("momentum_buffer"), lr=-share, dampening=momentum)
        return mixes

    def descend(
        self, targets: list[Tensor], directions: list[Tensor], momenta: list[Tensor] | None = None, **settings: Any
    ) -> None:
        """One SGD step, unless the scaler has found an overflow."""
        momentum = self.options["momentum"] if momenta else 0.0
        torch._fused_sgd_(
            targets, directions, momenta or [], momentum=momentum, found_inf=self._found_inf, **PLAIN_SGD | settings
        )


def _is_dense(weight: Tensor) -> bool:
    return weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)


def _laid_out_like(weight: Tensor, tensor: Tensor) -> Tensor:
    return tensor if same_layout(weight, tensor) else torch.empty_like(weight).copy_(tensor)
