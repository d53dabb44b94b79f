"""Swaps of the detection head's decode. Heads keep it in different methods, so there is a swap for each place."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree  # PyTorch 2.2 lacks some of its names.

from yolo11_fast import ops
from yolo11_fast.guard import compare
from yolo11_fast.guard.isolate import CPU, replicate
from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import Verdict
from yolo11_fast.integration import compat
from yolo11_fast.integration.modules.base import TABLE, ModuleSwap
from yolo11_fast.integration.modules.check import Trial, against_stock
from yolo11_fast.integration.plan import Plan
from yolo11_fast.nn.layers import child_obstacle
from yolo11_fast.ops import dispatch
from yolo11_fast.reference.dfl_decode import anchor_grid, expected_distances
from yolo11_fast.reference.dfl_decode import dfl_decode as twin_decode
from yolo11_fast.reference.head import Logits

Levels = Sequence[Tensor]
BARE_CONVOLUTION = ((nn.Conv2d, "forward"), (nn.Conv2d, "_conv_forward"))


def stock_head(name: str = "Detect") -> Any:
    return compat.find(f"nn.modules.head:{name}")(nc=3, ch=(8, 16))


def _probe_bins(dfl: Any) -> Verdict:
    logits = 3 * torch.randn(2, 4 * dfl.conv.in_channels, 5)
    dfl = replicate(dfl, device=CPU, dtype=torch.float32)
    ours = expected_distances(logits, dfl.conv.weight.data.uniform_(0, 16).flatten())
    return compare.close({"distances": ours}, {"distances": dfl(logits)}, compare.SAME_FORMULA)


def _bins_in(networks: Sequence[nn.Module]) -> list[nn.Module]:
    heads: list[Any] = [
        module for owner in (stock_head(), *networks) for module in owner.modules() if HeadSwap.matches(module)
    ]
    return [head.dfl for head in heads if head.reg_max > 1]


BINS = Role("DFL", "decode", TABLE, ("forward", "__call__"), _probe_bins, _bins_in, library=BARE_CONVOLUTION)


class HeadSwap(ModuleSwap):
    part, kernel_op, children_names = "decode", "dfl_decode", ("cv2", "cv3", "dfl")
    replaces: ClassVar[tuple[str, ...]] = ()
    honours, replaces_in_torch = ("end2end",), ()
    # Stock keeps the grid of its latest call in the first three, and so do we. No graph of ours reads it.
    shape: Any
    _fast_unwatched = ("anchors", "strides", "shape", "_fast_local_strides", "_fast_local_grid")
    _fast_local_strides: tuple[list[Any], tuple[float, ...] | None] | None = None
    _fast_local_grid: tuple[list[Any], tuple[float, ...], bool] | None = None

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and all(hasattr(module, name) for name in (*cls.replaces, "stride", "reg_max"))

    @classmethod
    def obstacle(cls, module: nn.Module) -> str | None:
        return "rotated boxes have no fused decode outside the loss" if hasattr(module, "ne") else None

    @classmethod
    def install(cls, module: Any, plan: Plan) -> None:
        super().install(module, plan)
        plan.recognise(BINS, module.dfl, probing=False)  # Nothing new is recognised under `torch.compile`.

    @classmethod
    def trials(cls, module: Any) -> Iterator[Trial]:
        yield partial(_inference_trial, features=probe_features(module))
        yield partial(
            _inference_trial, features=[level.repeat(1, 1, 2, 1) for level in probe_features(module)], xyxy=True
        )

    @property
    def has_edited_grid(self) -> bool:
        """As of its latest call."""
        return self._fast_local_grid is not None and not self._fast_local_grid[2]

    def child_obstacle(self) -> str | None:
        dfl = self.dfl
        if reason := child_obstacle("dfl", dfl, (type(dfl) if self.reg_max > 1 else nn.Identity,)):
            return reason
        if self.reg_max > 1:
            if reason := child_obstacle("dfl.conv", dfl._modules.get("conv"), (nn.Conv2d,)):
                return reason
            if not (verdict := self._fast_plan.recognise(BINS, dfl)):
                return verdict.cause
            if dfl.conv.bias is not None or (dfl.conv.weight.requires_grad and torch.is_grad_enabled()):
                return "dfl has a bias, or its weights are being trained"
        return None if self._level_strides() else "its strides are not set"

    def _level_strides(self) -> tuple[float, ...] | None:
        """Reading them waits for the device, so they are read again only when the tensor has changed."""
        if torch.compiler.is_compiling():
            return _read_strides(self.stride)
        if self._fast_local_strides is None or not _are_unchanged([self.stride], self._fast_local_strides[0]):
            self._fast_local_strides = _marks([self.stride]), _read_strides(self.stride)
        return self._fast_local_strides[1]

    def decodes(self, x: Any) -> bool:
        exporting = getattr(self, "export", False) or getattr(self, "format", None)
        return self.takes(x) and not exporting and not self.child_obstacle()

    def decode(self, boxes: Levels, scores: Levels | None, finest_input: Tensor) -> Tensor | None:
        """None if stock must run after all."""
        is_eager = not (torch.compiler.is_compiling() or dispatch.is_on(dispatch.Mode.GRAPHED))
        if (
            is_eager
            and (self.dynamic or self.shape != finest_input.shape)
            and not dispatch.is_capturing(boxes[0].device)
        ):
            self._fast_local_strides = None  # Stock reads them for each new grid, and so sees a write through `data`.
        strides, reads = self._level_strides() or (), self.code_verdict().facts["reads"]
        corners = ("end2end" in reads and self.end2end) or ("xyxy" in reads and self.xyxy)
        arguments: dict[str, Any] = {"strides": strides, "box_format": "xyxy" if corners else "xywh"}
        arguments["bin_values"] = self.dfl.conv.weight.detach().flatten() if self.reg_max > 1 else None
        if len(strides) != len(boxes) or not self._keeps_grid(boxes, strides, finest_input):
            return None
        if not torch.compiler.is_compiling():
            key = (boxes[0].device, boxes[0].dtype, boxes[0].numel().bit_length())
            if not self.passes_check(key, boxes[0], partial(_check_decode, boxes, scores, arguments)):
                return None
        return self.recorded(lambda: ops.dfl_decode(boxes, class_logits=scores, **arguments))

    def _keeps_grid(self, levels: Levels, strides: tuple[float, ...], finest_input: Tensor) -> bool:
        """Leave `anchors` and `strides` as stock would, for keypoints and for the user. False if they were edited."""

        def grid() -> tuple[Tensor, Tensor]:
            centres, scales = anchor_grid([level.shape[2:] for level in levels], strides, finest_input)
            return centres, scales[None]

        is_new = self.dynamic or self.shape != finest_input.shape
        if is_new:
            (self.anchors, self.strides), self.shape = grid(), finest_input.shape
        if torch.compiler.is_compiling():
            return True
        held, known = (self.anchors, self.strides), self._fast_local_grid
        if is_new or known is None or known[1] != strides or not _are_unchanged(held, known[0]):
            is_regular = is_new or all(torch.equal(one, other.to(one)) for one, other in zip(held, grid(), strict=True))
            known = self._fast_local_grid = _marks(held), strides, is_regular
        return known[2]


class InferenceSwap(HeadSwap):
    """`_inference` turns all logits into boxes and scores: `Detect`, and on Ultralytics 8.3 its subclasses too."""

    replaces = ("_inference",)

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_head()]

    def _inference(self, raw: Any, *args: Any, **kwargs: Any) -> Tensor:
        decoded = None
        if not (args or kwargs) and self.decodes(raw["boxes"] if isinstance(raw, dict) else raw[0]):
            if isinstance(raw, dict):
                boxes, scores = (_by_level(raw[name], raw["feats"]) for name in ("boxes", "scores"))
                decoded = self.decode(boxes, scores, raw["feats"][0])
            else:
                bins = 4 * self.reg_max
                decoded = self.decode([level[:, :bins] for level in raw], [level[:, bins:] for level in raw], raw[0])
        return super()._inference(raw, *args, **kwargs) if decoded is None else decoded


class BoxesSwap(HeadSwap):
    """Segmentation and pose heads add columns in `_inference`, so only the boxes are ours."""

    replaces = ("_get_decode_boxes",)

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_head("Segment")]

    def _get_decode_boxes(self, raw: Any, *args: Any, **kwargs: Any) -> Tensor:
        decoded = None
        if not (args or kwargs) and self.decodes(raw["boxes"]):
            decoded = self.decode(_by_level(raw["boxes"], raw["feats"]), None, raw["feats"][0])
        return super()._get_decode_boxes(raw, *args, **kwargs) if decoded is None else decoded


class InlineSwap(HeadSwap):
    """The heads of some forks, the six-input ones among them, decode inside `forward`."""

    replaces = ("forward",)

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return []

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and not hasattr(module, "_inference")

    def forward(self, features: list[Tensor]) -> Any:
        if self.training or not self.decodes(features[0]):
            return super().forward(features)
        logits = Logits.of(self.cv2, self.cv3, features[: self.nl])
        if (decoded := self.decode(*logits, features[0])) is None:
            return super().forward(features)
        return decoded, [torch.cat(pair, 1) for pair in zip(*logits, strict=True)]


def _marks(tensors: Levels) -> list[Any]:
    """Holding a tensor's storage keeps its address from being used again."""
    return [(tensor.data_ptr(), tensor.is_inference() or tensor._version, tensor.detach()) for tensor in tensors]


def _are_unchanged(tensors: Levels, marks: list[Any]) -> bool:
    now = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors]
    return now == [mark[:2] for mark in marks]


def _by_level(concatenated: Tensor, maps: Levels) -> list[Tensor]:
    parts = concatenated.split([level.shape[2] * level.shape[3] for level in maps], 2)
    return [part.unflatten(2, level.shape[2:]) for part, level in zip(parts, maps, strict=True)]


@torch.compiler.assume_constant_result
def _read_strides(strides: Tensor) -> tuple[float, ...] | None:
    values = tuple(float(stride) for stride in strides.tolist())
    return values if min(values) > 0 else None


def _check_decode(boxes: Levels, scores: Levels | None, arguments: dict[str, Any]) -> Verdict:
    """The kernel takes the whole batch as it lies in memory, and the first and last image are compared."""
    ends = [0, -1]

    def named(decoded: Tensor) -> dict[str, Tensor]:
        return {"boxes": decoded[:, :4].nan_to_num(0, 0, 0), "scores": decoded[:, 4:].nan_to_num(0, 0, 0)}

    def twin(dtype: torch.dtype) -> dict[str, Tensor]:
        class_logits = scores and [level[ends].to(dtype) for level in scores]
        return named(twin_decode([level[ends].to(dtype) for level in boxes], class_logits=class_logits, **arguments))

    with torch.no_grad():
        return against_stock(
            lambda: named(ops.dfl_decode(boxes, class_logits=scores, **arguments)[ends]),
            partial(twin, boxes[0].dtype),
            partial(twin, torch.float64),
            fp16=False,  # The decode computes in fp32.
        )


def probe_features(head: Any) -> list[Tensor]:
    """A random map for each input of `head`, the auxiliary ones included."""
    branches = [*(head.cv2 or head.one2one_cv2), *(head.cv4 if "cv5" in head._modules else ())]
    widths = [
        next(layer for layer in branch.modules() if isinstance(layer, nn.Conv2d)).in_channels for branch in branches
    ]
    shrink = [2 ** (head.nl - 1 - level % head.nl) for level in range(len(widths))]
    return [3 * torch.randn(2, width, scale, 2 * scale) for width, scale in zip(widths, shrink, strict=True)]


def named_leaves(tree: Any) -> dict[str, Tensor]:
    leaves = pytree.tree_flatten_with_path(tree)[0]
    return {f"output{pytree.keystr(path)}": leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def _inference_trial(head: Any, features: list[Tensor], xyxy: bool = False) -> dict[str, Tensor]:
    head.stride = 8.0 * 2 ** torch.arange(head.nl)  # A head has none until its model is built.
    head.shape, head.export, head.xyxy, decodes = None, False, xyxy, dispatch.calls.total()
    with torch.no_grad():
        seen = named_leaves(head.eval()(list(features)))
    if isinstance(head, HeadSwap) and not head.child_obstacle() and dispatch.calls.total() == decodes:
        raise LookupError(f"its forward does not call {head.replaces[0]}")
    # Boxes are hundreds of times the size of scores, and would hide a change to them.
    predictions, is_ranked = next(iter(seen.values())), getattr(head, "end2end", False)
    scores = predictions[..., 4] if is_ranked else predictions[:, 4 : 4 + head.nc]
    return seen | {"scores": scores, "anchors": head.anchors, "strides": head.strides}
