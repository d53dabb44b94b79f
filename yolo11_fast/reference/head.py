"""YOLO11's detection head in plain PyTorch. It loads Ultralytics' `state_dict`s."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yolo11_fast.reference.blocks import Conv
from yolo11_fast.reference.dfl_decode import dfl_decode


class Logits(NamedTuple):
    """One pair of branches' outputs, level by level: (B, 4·reg_max, H, W) and (B, nc, H, W)."""

    boxes: tuple[Tensor, ...]
    scores: tuple[Tensor, ...]

    @staticmethod
    def of(box_branch: Iterable[nn.Module], class_branch: Iterable[nn.Module], features: Sequence[Tensor]) -> "Logits":
        boxes, scores = (
            tuple(layers(level) for layers, level in zip(branch, features, strict=True))
            for branch in (box_branch, class_branch)
        )
        return Logits(boxes, scores)

    def concatenated(self) -> dict[str, Any]:
        """As (B, channels, anchors), under Ultralytics' names."""
        boxes, scores = (torch.cat([level.flatten(2) for level in levels], 2) for levels in self)
        return {"boxes": boxes, "scores": scores}


class _Bins(nn.Module):
    """Holds the fixed weights 0, 1, 2, … that checkpoints store. The decode computes them itself."""

    def __init__(self, reg_max: int) -> None:
        super().__init__()
        if reg_max > 1:
            self.conv = nn.Conv2d(reg_max, 1, 1, bias=False).requires_grad_(False)
            self.conv.weight.view(-1).copy_(torch.arange(reg_max))


class Detect(nn.Module):
    """Box and class branches for each level, and their decode.

    `ch` and `strides` have an entry per level. With `auxiliary`, `ch` has twice as many: the second half of the inputs
    feeds a second pair of branches, in training only. `end2end` adds a one-to-one copy of the first pair, which takes
    over at inference. `legacy` builds the class branch from full 3×3 convolutions.
    """

    conv_class: type[Conv] = Conv
    decode = staticmethod(dfl_decode)
    run_branches = staticmethod(Logits.of)

    def __init__(
        self,
        nc: int,
        ch: Sequence[int],
        strides: Sequence[float] = (8, 16, 32),
        *,
        reg_max: int = 16,
        legacy: bool = False,
        end2end: bool = False,
        auxiliary: bool = False,
        xyxy: bool = False,
        max_det: int = 300,
    ) -> None:
        super().__init__()
        self.nl, inputs = len(strides), len(strides) * (1 + auxiliary)
        if len(ch) != inputs or not inputs:
            raise ValueError(f"ch: expected {inputs} channel counts for strides {tuple(strides)}, got {len(ch)}")
        self.nc, self.reg_max, self.strides = nc, reg_max, tuple(float(stride) for stride in strides)
        self.end2end, self.auxiliary, self.xyxy, self.max_det = end2end, auxiliary, xyxy, max_det
        self.cv2, self.cv3 = self._branches(ch[: self.nl], ch[0], legacy)
        self.dfl = _Bins(reg_max)
        if end2end:
            self.one2one_cv2, self.one2one_cv3 = copy.deepcopy((self.cv2, self.cv3))
        if auxiliary:
            self.cv4, self.cv5 = self._branches(ch[self.nl :], ch[0], legacy)
            self.dfl_aux = _Bins(reg_max)

    def _branches(self, channels: Sequence[int], finest: int, legacy: bool) -> tuple[nn.ModuleList, nn.ModuleList]:
        conv = self.conv_class

        def full(inputs: int, outputs: int) -> nn.Module:
            return conv(inputs, outputs, 3)

        def separable(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(conv(inputs, inputs, 3, groups=inputs), conv(inputs, outputs))

        def branch(layer: Any, inputs: int, width: int, outputs: int, bias: float) -> nn.Module:
            last = nn.Conv2d(width, outputs, 1)
            assert last.bias is not None
            nn.init.constant_(last.bias, bias)
            return nn.Sequential(layer(inputs, width), layer(width, width), last)

        box_width, class_width = max(16, finest // 4, 4 * self.reg_max), max(finest, min(self.nc, 100))
        boxes, scores = nn.ModuleList(), nn.ModuleList()
        for inputs, stride in zip(channels, self.strides, strict=True):
            prior = math.log(5 * stride**2 / (self.nc * 640**2))  # Five objects a level in a 640 px image.
            boxes.append(branch(full, inputs, box_width, 4 * self.reg_max, 2.0))
            scores.append(branch(full if legacy else separable, inputs, class_width, self.nc, prior))
        return boxes, scores

    def logits(self, features: Sequence[Tensor]) -> dict[str, Logits]:
        """Raw outputs by branch pair: "one2many", and "one2one" and "auxiliary" where the head runs them."""
        return {name: self.run_branches(*pair) for name, pair in self._pairs(features).items()}

    def _pairs(self, features: Sequence[Tensor]) -> dict[str, tuple[nn.ModuleList, nn.ModuleList, list[Tensor]]]:
        expected = self.nl * (1 + self.auxiliary)
        if len(features) != expected and (self.training or len(features) != self.nl):
            raise ValueError(f"features: expected {expected} maps, got {len(features)}")
        main = list(features[: self.nl])
        pairs = {"one2many": (self.cv2, self.cv3, main)}
        if self.end2end:
            inputs = [level.detach() for level in main] if self.training else main
            pairs["one2one"] = (self.one2one_cv2, self.one2one_cv3, inputs)
        if self.auxiliary and self.training:
            pairs["auxiliary"] = (self.cv4, self.cv5, list(features[self.nl :]))
        return pairs

    def forward(self, features: Sequence[Tensor]) -> Any:
        """In training, Ultralytics' dict of `boxes`, `scores` and `feats`, or one such dict per branch pair.

        At inference, (predictions, that dict). Predictions are (B, 4 + nc, anchors), or with `end2end` the best
        `max_det` rows of x1, y1, x2, y2, score, class.
        """
        pairs = self.logits(features)
        raw: dict[str, Any] = {
            name: pairs[name].concatenated() | {"feats": inputs} for name, (*_, inputs) in self._pairs(features).items()
        }
        raw = raw if len(raw) > 1 else raw["one2many"]
        if self.training:
            return raw
        boxes, scores = pairs["one2one" if self.end2end else "one2many"]
        decoded = self.decode(boxes, self.strides, scores, box_format="xyxy" if self.xyxy or self.end2end else "xywh")
        return self._best_rows(decoded) if self.end2end else decoded, raw

    def _best_rows(self, decoded: Tensor) -> Tensor:
        anchors = decoded.shape[2]
        scores, place = decoded[:, 4:].flatten(1).topk(min(self.max_det, anchors))
        boxes = decoded[:, :4].gather(2, (place % anchors)[:, None].expand(-1, 4, -1))
        return torch.cat((boxes, scores[:, None], (place // anchors)[:, None].to(scores.dtype)), 1).transpose(1, 2)
