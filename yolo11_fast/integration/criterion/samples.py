"""The labels and logits on which a loss is compared with another form of itself."""

import torch
from torch import Tensor

from yolo11_fast.guard.isolate import CPU, noise_like
from yolo11_fast.integration.criterion.capture import Batch
from yolo11_fast.reference.head import Logits

IMAGES = 4
# Image, class, centre, size and angle. Image 0 has nested and nearly equal boxes, 1 is empty, 2 has boxes beyond the
# last bin's reach, and 3 has boxes around the sizes at which releases widen or drop one.
_LABELS = (
    (0, 0, 0.41, 0.52, 0.33, 0.41, 0.3),
    (0, 1, 0.43, 0.51, 0.31, 0.44, 0.4),
    (0, 2, 0.40, 0.55, 0.17, 0.23, 1.2),
    (0, 3, 0.47, 0.49, 0.22, 0.19, -0.5),
    (0, 1, 0.44, 0.56, 0.13, 0.18, 0.9),
    (0, 4, 0.81, 0.31, 0.29, 0.09, 0.1),
    (0, 0, 0.93, 0.83, 0.13, 0.33, 0.0),
    (2, 2, 0.51, 0.53, 0.97, 0.91, 0.2),
    (2, 5, 0.49, 0.63, 0.93, 0.67, 1.4),
    (3, 1, 0.331, 0.436, 0.021, 0.033, 0.6),
    (3, 0, 0.63, 0.27, 0.051, 0.071, 0.8),
    (3, 2, 0.65, 0.29, 0.043, 0.11, 0.2),
    (3, 1, 0.17, 0.73, 0.024, 0.21, 0.05),
    (3, 0, 0.77, 0.71, 0.09, 0.13, 1.0),
    (3, 2, 0.484, 0.75, 0.009, 0.2, 0.0),
)
ALL, SMALLEST, LONE = slice(None), slice(9, 10), slice(13, 14)


def noise(*shape: int, seed: int = 0) -> Tensor:
    return noise_like(torch.empty(shape, dtype=torch.float32, device=CPU), seed)


def sample_labels(classes: int, images: int = IMAGES, rows: slice = ALL) -> Batch:
    """Boxes have their angle as a fifth value."""
    labels = torch.tensor(_LABELS[rows], dtype=torch.float32, device=CPU)
    return {"batch_idx": labels[:, 0] * images // IMAGES, "cls": labels[:, 1:2] % classes, "bboxes": labels[:, 2:]}


def sample_logits(strides: tuple[float, ...], classes: int, reg_max: int, seed: int = 0) -> Logits:
    """Box and class logits by level, for 24 × 32 of the finest cells. Boxes are of about the size of their labels."""
    height, width = (-(-cells * min(strides) // max(strides)) * max(strides) for cells in (24, 32))
    ramp = torch.tensor([-0.25, 0, 0.3, -1.5])[:, None] * torch.arange(reg_max).repeat(4)
    offset = (ramp if reg_max > 1 else torch.tensor([3.0, 2, 9, 1.5])[:, None])[:, :, None, None]
    shapes = [(round(height / stride), round(width / stride)) for stride in strides]
    boxes = [noise(IMAGES, 4 * reg_max, *shape, seed=seed) / min(4, 16 / reg_max) + offset for shape in shapes]
    scores = [2 * noise(IMAGES, classes, *shape, seed=seed + 1) - 2 for shape in shapes]
    return Logits(tuple(boxes), tuple(scores))
