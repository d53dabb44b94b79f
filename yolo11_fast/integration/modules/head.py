"""Swaps of the detection head's decode.

Heads keep their decode in different methods, so there is a swap for each place. The first that agrees is used.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path

from yolo11_fast import ops
from yolo11_fast.integration.modules.base import ModuleSwap, Trial
from yolo11_fast.integration.modules.first_call import IMAGES, check_once, compare
from yolo11_fast.integration.plan import Plan
from yolo11_fast.nn.layers import child_obstacle
from yolo11_fast.ops import dispatch
from yolo11_fast.reference.dfl_decode import dfl_decode as twin_decode
from yolo11_fast.reference.head import Logits

Levels = Sequence[Tensor]
PAIRS = {"one2many": ("cv2", "cv3"), "one2one": ("one2one_cv2", "one2one_cv3")}


class HeadSwap(ModuleSwap):
    part, children_names = "decode", ("cv2", "cv3", "dfl")
    settings: ClassVar[tuple[str, ...]] = (
        *("nc", "nl", "no", "reg_max", "stride", "strides", "anchors", "shape"),
        *("dynamic", "export", "format", "end2end", "xyxy", "cv4", "cv5", "dfl_aux"),
    )

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and all(hasattr(module, name) for name in (*cls.replaces, "stride", "reg_max"))

    @classmethod
    def prepare(cls, replica: Any) -> None:
        replica.stride = 8.0 * 2 ** torch.arange(replica.nl)  # A head has none until its model is built.
        replica.shape, replica.export = None, False
        replica.dfl.requires_grad_(False)

    @classmethod
    def trials(cls, module: Any) -> Iterator[Trial]:
        features = probe_features(module)
        yield partial(_inference_trial, features=features)
        for switch in ("xyxy", "end2end") if hasattr(module, "forward_head") else ("xyxy",):
            if hasattr(module, switch) and (switch == "xyxy" or all(has_pair(module, name) for name in PAIRS)):
                yield partial(_inference_trial, features=features, flip=switch)

    @classmethod
    def install(cls, module: Any, plan: Plan) -> None:
        super().install(module, plan)
        module._fast_dfl_class = module.dfl.__class__

    def child_obstacle(self) -> str | None:
        if reason := child_obstacle("dfl", self.dfl, (self._fast_dfl_class,)):
            return reason
        if self.reg_max > 1 and (reason := child_obstacle("dfl.conv", self.dfl._modules.get("conv"), (nn.Conv2d,))):
            return reason
        if "decode_bboxes" in self.__dict__ or "_get_decode_boxes" in self.__dict__:
            return "its box decode is replaced"
        if self.reg_max > 1 and self.dfl.conv.weight.requires_grad and torch.is_grad_enabled():
            return "the weights of dfl are being trained"
        return None if self._level_strides() else "its strides are not set, or the weights of dfl are not 0, 1, 2, …"

    def _level_strides(self) -> tuple[float, ...] | None:
        """Reading them waits for the device, so they are read again only when a tensor has changed."""
        tensors = (self.stride, self.dfl.conv.weight) if self.reg_max > 1 else (self.stride,)
        if torch.compiler.is_compiling():
            return _read_strides(*tensors)
        versions = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors]
        known = vars(self).get("_fast_local")
        if known is None or known[0] != versions:
            # Holding the storages keeps their addresses from being used again.
            known = self._fast_local = (versions, _read_strides(*tensors), [tensor.detach() for tensor in tensors])
        return known[1]

    def decodes(self, x: Any) -> bool:
        return self.takes(x) and not getattr(self, "export", False) and not self.child_obstacle()

    def decode(self, boxes: Levels, scores: Levels | None) -> Tensor | None:
        """None if the kernel has just failed its first call."""
        corners = getattr(self, "end2end", False) or getattr(self, "xyxy", False)
        arguments: dict[str, Any] = {"strides": self._level_strides(), "box_format": "xyxy" if corners else "xywh"}
        if not torch.compiler.is_compiling():
            key = (self._fast_serial, boxes[0].device, boxes[0].dtype)
            check_once(self._fast_plan, key, "decode", boxes[0], partial(_decode_fault, boxes, scores, arguments))
        return None if self._fast_plan.failure else ops.dfl_decode(boxes, class_logits=scores, **arguments)

    def anchors_are_needed(self, finest: Tensor) -> bool:
        """Keypoints are decoded from the anchors that stock's box decode leaves behind."""
        return hasattr(self, "kpts_decode") and (self.dynamic or self.shape != finest.shape)


class InferenceSwap(HeadSwap):
    """`_inference` turns all logits into boxes and scores: `Detect`, and on Ultralytics 8.3 its subclasses too."""

    replaces: ClassVar[tuple[str, ...]] = ("_inference",)

    def _inference(self, raw: Any) -> Tensor:
        maps = raw["feats"] if isinstance(raw, dict) else raw
        if self.decodes(raw["boxes"] if isinstance(raw, dict) else raw[0]):
            if self.anchors_are_needed(maps[0]):
                super()._inference(raw)
            if isinstance(raw, dict):
                decoded = self.decode(_by_level(raw["boxes"], maps), _by_level(raw["scores"], maps))
            else:
                bins = 4 * self.reg_max
                decoded = self.decode([level[:, :bins] for level in raw], [level[:, bins:] for level in raw])
            if decoded is not None:
                return decoded
        return super()._inference(raw)


class BoxesSwap(HeadSwap):
    """Segmentation and pose heads add columns in `_inference`, so only the boxes are ours."""

    replaces = ("_get_decode_boxes",)

    def _get_decode_boxes(self, raw: dict[str, Any]) -> Tensor:
        if self.decodes(raw["boxes"]):
            if self.anchors_are_needed(raw["feats"][0]):
                super()._get_decode_boxes(raw)
            if (decoded := self.decode(_by_level(raw["boxes"], raw["feats"]), None)) is not None:
                return decoded
        return super()._get_decode_boxes(raw)


class InlineSwap(HeadSwap):
    """Older heads, the six-input ones of forks among them, decode inside `forward`."""

    def forward(self, features: list[Tensor]) -> Any:
        if self.training or not self.decodes(features[0]):
            return super().forward(features)
        logits = Logits.of(self.cv2, self.cv3, features[: self.nl])
        if (decoded := self.decode(*logits)) is None:
            return super().forward(features)
        return decoded, [torch.cat(pair, 1) for pair in zip(*logits, strict=True)]


def has_pair(head: nn.Module, name: str) -> bool:
    return all(head._modules.get(branch) is not None for branch in PAIRS[name])


def _by_level(concatenated: Tensor, maps: Levels) -> list[Tensor]:
    parts = concatenated.split([level.shape[2] * level.shape[3] for level in maps], 2)
    return [part.unflatten(2, level.shape[2:]) for part, level in zip(parts, maps, strict=True)]


@torch.compiler.assume_constant_result
def _read_strides(strides: Tensor, bin_weights: Tensor | None = None) -> tuple[float, ...] | None:
    bins = [] if bin_weights is None else bin_weights.flatten().tolist()
    values = tuple(float(stride) for stride in strides.tolist())
    # A moving average of constant weights drifts by a few roundings.
    return values if min(values) > 0 and all(abs(weight - index) < 1e-3 for index, weight in enumerate(bins)) else None


def _decode_fault(boxes: Levels, scores: Levels | None, arguments: dict[str, Any]) -> str | None:
    def run(op: Any, dtype: torch.dtype) -> dict[str, Tensor]:
        box_logits, class_logits = (
            [level[:IMAGES].detach().nan_to_num(0, 0, 0).to(dtype) for level in levels] if levels else None
            for levels in (boxes, scores)
        )
        decoded = op(box_logits, class_logits=class_logits, **arguments)
        return {"boxes": decoded[:, :4], "scores": decoded[:, 4:]}

    dtype = boxes[0].dtype
    return compare(
        partial(run, ops.dfl_decode, dtype), partial(run, twin_decode, dtype), partial(run, twin_decode, torch.float64)
    )


def probe_features(head: Any) -> list[Tensor]:
    """A random map for each input of `head`, the auxiliary ones included."""
    branches = [*(head.cv2 or head.one2one_cv2), *(head.cv4 if "cv5" in head._modules else ())]
    widths = [
        next(layer for layer in branch.modules() if isinstance(layer, nn.Conv2d)).in_channels for branch in branches
    ]
    shrink = [2 ** (head.nl - 1 - level % head.nl) for level in range(len(widths))]
    return [3 * torch.randn(2, width, scale, 2 * scale) for width, scale in zip(widths, shrink, strict=True)]


def _named_leaves(tree: Any) -> dict[str, Tensor]:
    return {f"output{keystr(path)}": leaf for path, leaf in tree_flatten_with_path(tree)[0] if isinstance(leaf, Tensor)}


def _inference_trial(head: Any, features: list[Tensor], flip: str | None = None) -> dict[str, Tensor]:
    head.eval()
    if flip:
        setattr(head, flip, not getattr(head, flip))
    decodes = dispatch.calls.total()
    with torch.no_grad():
        seen = _named_leaves(head(list(features)))
    if isinstance(head, HeadSwap) and dispatch.calls.total() == decodes:
        raise LookupError(f"its forward does not call {head.replaces[0]}")
    # Boxes are hundreds of times the size of scores, and would hide a change to them.
    predictions = next(iter(seen.values()))
    columns = 2 if getattr(head, "end2end", False) else 1
    seen["scores"] = predictions.narrow(columns, 4, 1 if columns == 2 else head.nc)
    if flip:
        setattr(head, flip, not getattr(head, flip))
    return seen
