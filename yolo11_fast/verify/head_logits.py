"""Random logits of a detection head, in each memory layout that users bring, and labels for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from yolo11_fast.reference.detection_loss.arguments import Labels


@dataclass(frozen=True)
class Head:
    """`joined` levels are views of one (batch, channels, anchors) tensor; `cropped` ones, of larger maps."""

    batch: int
    size: tuple[int, int]
    classes: int = 80
    reg_max: int = 16
    strides: tuple[int, ...] = (8, 16, 32)
    layout: Literal["channels_last", "nchw", "joined", "cropped"] = "channels_last"

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(-(-self.size[0] // stride), -(-self.size[1] // stride)) for stride in self.strides]

    @property
    def anchors(self) -> int:
        """In the whole batch."""
        return self.batch * sum(height * width for height, width in self.shapes)

    def logits(self, dtype: torch.dtype, device: torch.device | str) -> tuple[list[Tensor], list[Tensor]]:
        """Box and class levels, which need gradients. Boxes are a few cells wide, and most scores are low."""
        slope = 0.4 * torch.arange(self.reg_max, device=device).repeat(4)[:, None, None]
        boxes = [1.5 * noise + 2 - slope for noise in self._noise(4 * self.reg_max, device)]
        classes = [2 * noise - 3 for noise in self._noise(self.classes, device)]
        return self._laid_out(boxes, dtype), self._laid_out(classes, dtype)

    def labels(self, counts: Sequence[int], device: torch.device | str, rotated: bool = False) -> Labels:
        """`counts[i]` boxes in image i, from 6 px to a size that shrinks as an image fills, as in real sets."""
        images = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts, dtype=torch.long))
        smallest, largest = 6 / max(self.size), (3 / torch.tensor(counts).sqrt()).clamp(max=1)[images, None]
        sides = smallest * (largest / smallest) ** (0.8 * torch.rand(len(images), 1) + 0.2 * torch.rand(len(images), 2))
        centres = sides / 2 + (1 - sides) * torch.rand(len(images), 2)
        angles = [(torch.rand(len(images), 1) - 0.25) * torch.pi] if rotated else []
        columns = images, torch.randint(self.classes, images.shape), torch.cat((centres, sides, *angles), 1)
        return Labels(*(column.to(device, torch.float32) for column in columns))

    def outputs(self, channels: int, dtype: torch.dtype, device: torch.device | str, scale: float = 1) -> list[Tensor]:
        """The levels of a third output: mask coefficients, keypoints or angles."""
        return self._laid_out([scale * noise for noise in self._noise(channels, device)], dtype)

    def prototypes(self, channels: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        values = torch.randn(self.batch, channels, self.size[0] // 4, self.size[1] // 4, device=device)
        layout = torch.contiguous_format if self.layout == "nchw" else torch.channels_last
        return torch.nn.functional.silu(values).to(dtype, memory_format=layout).requires_grad_()

    def masks(self, labels: Labels, size: Sequence[int], overlap: bool) -> Tensor:
        """An ellipse in each box: one mask for each label or, with `overlap`, numbered in one mask for each image."""
        x, y, width, height = labels.boxes.T[..., None]
        rows, columns = ((torch.arange(pixels, device=x.device) + 0.5) / pixels for pixels in size)
        inside = (((rows - y) / height) ** 2)[:, :, None] < (0.25 - ((columns - x) / width) ** 2)[:, None]
        if not overlap:
            return inside.to(torch.uint8)
        masks = inside.new_zeros((self.batch, *size), dtype=torch.int32)
        for image in labels.images.unique().long():
            own = inside[labels.images == image]
            masks[image] = (own * torch.arange(1, len(own) + 1, device=x.device).int()[:, None, None]).amax(0)
        return masks.to(torch.uint8) if masks.max() < 256 else masks

    def keypoints(self, labels: Labels, count: int, values: int) -> Tensor:
        """Points in each box, of which a third is not visible."""
        boxes = labels.boxes[:, None]
        points = boxes[..., :2] + boxes[..., 2:] * (torch.rand(len(boxes), count, 2).to(boxes.device) - 0.5)
        return torch.cat((points, torch.randint(3, (len(boxes), count, 1)).to(points)), 2)[..., :values].contiguous()

    def _noise(self, channels: int, device: torch.device | str) -> list[Tensor]:
        return [torch.randn(self.batch, channels, *shape, device=device) for shape in self.shapes]

    def _laid_out(self, levels: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        levels = [level.to(dtype) for level in levels]
        if self.layout == "channels_last":
            levels = [level.contiguous(memory_format=torch.channels_last) for level in levels]
        elif self.layout == "joined":
            parts = torch.cat([level.flatten(2) for level in levels], 2).split([h * w for h, w in self.shapes], 2)
            levels = [part.unflatten(2, shape) for part, shape in zip(parts, self.shapes, strict=True)]
        elif self.layout == "cropped":
            levels = [torch.nn.functional.pad(level, (1, 2, 1, 0, 3, 0))[:, 3:, 1:, 1:-2] for level in levels]
        return [level.detach().requires_grad_() for level in levels]
