"""Lets a plain detection head hand the fused loss its logits level by level, so that nothing is concatenated."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_structure

from yolo11_fast.integration.modules.base import Trial
from yolo11_fast.integration.modules.head import PAIRS, InferenceSwap, has_pair, probe_features
from yolo11_fast.integration.modules.replica import is_forward_only, noise_like
from yolo11_fast.ops import dispatch
from yolo11_fast.reference.head import Logits


def logits_by_level() -> AbstractContextManager[None]:
    return dispatch.switched(dispatch.Mode.LEVELS)


class LevelsSwap(InferenceSwap):
    replaces = ("_inference", "forward")
    settings = (*InferenceSwap.settings, *PAIRS["one2one"], "max_det")

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and not is_forward_only()  # Nothing but the probe compares its gradients.

    def forward(self, features: list[Tensor]) -> Any:
        if not (
            self.training and dispatch.is_on(dispatch.Mode.LEVELS) and self.takes(features[0])
        ) or "forward_head" in vars(self):
            return super().forward(features)
        outputs = {"one2many": self._pair("one2many", features)}
        if has_pair(self, "one2one"):
            return outputs | {"one2one": self._pair("one2one", [level.detach() for level in features])}
        return outputs["one2many"]

    def _pair(self, name: str, features: list[Tensor]) -> Any:
        box_branch, class_branch = (self._modules[branch] for branch in PAIRS[name])
        logits = Logits.of(box_branch, class_branch, features)
        if hasattr(self, "forward_head"):
            return logits._asdict() | {"feats": features}
        return list(zip(*logits, strict=True))

    @classmethod
    def trials(cls, module: Any) -> Iterator[Trial]:
        yield partial(_training_trial, features=probe_features(module))
        yield from super().trials(module)


def concatenated(preds: Any) -> Any:
    """Stock's structure, from that or from logits by level."""
    if isinstance(preds, dict) and isinstance(preds.get("boxes"), tuple):
        return preds | Logits(preds["boxes"], preds["scores"]).concatenated()
    if isinstance(preds, list) and preds and isinstance(preds[0], tuple):
        return [torch.cat(pair, 1) for pair in preds]
    return preds


def _training_trial(head: Any, features: list[Tensor]) -> dict[str, Tensor]:
    features = [level.clone().requires_grad_() for level in features]
    with logits_by_level():
        output = head.train()(list(features))
    has_pairs = isinstance(output, dict) and "one2many" in output
    output = {name: concatenated(pair) for name, pair in sorted(output.items())} if has_pairs else concatenated(output)
    leaves = [leaf for leaf in tree_leaves(output) if leaf.requires_grad]
    gradients = torch.autograd.grad(leaves, features, [noise_like(leaf) for leaf in leaves])
    seen = {f"training output {index} of {tree_structure(output)}": leaf for index, leaf in enumerate(leaves)}
    return seen | {f"gradient of input {index}": gradient for index, gradient in enumerate(gradients)}
