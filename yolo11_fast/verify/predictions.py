"""Random predictions that crowd around objects, as a trained network's do."""

import torch
from torch import Tensor

from yolo11_fast.reference.packed_masks import PackedMasks, masks_from_prototypes

CANDIDATES_PER_OBJECT = 12


def crowded_predictions(
    batch: int,
    anchors: int,
    classes: int,
    candidates: int,
    threshold: float,
    *,
    extra: int = 0,
    rotated: bool = False,
    device: torch.device,
) -> Tensor:
    """(batch, 4 + classes + extra, anchors) in fp32, with about `candidates` scores above `threshold` in each image.

    If `rotated`, the last extra channel is an angle.
    """
    objects = max(min(candidates, anchors) // CANDIDATES_PER_OBJECT, 1)
    owners = torch.randint(objects, (anchors,), device=device)
    centres, sizes = torch.rand(2, batch, 2, objects, device=device)[..., owners]
    centres, sizes = 640 * centres, 16 + 200 * sizes**2
    shift, stretch = 0.05 * torch.randn(2, batch, 2, anchors, device=device)

    # An object's own class passes first, and the others share whatever is still missing.
    own_share = min(candidates / anchors, 1)
    other_share = (candidates / anchors - own_share) / max(classes - 1, 1)
    own_class = torch.randint(classes, (objects,), device=device)[owners]
    is_own = torch.arange(classes, device=device)[:, None] == own_class
    passes = torch.rand(batch, classes, anchors, device=device) < torch.where(is_own, own_share, other_share)
    scores = threshold ** torch.rand(batch, classes, anchors, device=device).sqrt_()
    scores = scores.where(passes, scores * threshold / 2)
    extras = torch.randn(batch, extra, anchors, device=device)
    if rotated:
        extras[:, -1] = 0.05 * extras[:, -1] + torch.pi * torch.rand(batch, objects, device=device)[:, owners]
    return torch.cat((centres + sizes * shift, sizes * (1 + stretch), scores, extras), 1)


def labels_and_detections(
    images: int, labels: int, detections: int, device: torch.device, *, room: float = 200
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of image, class, x1, y1, x2, y2, so many for each image, and the label that each detection stems from.

    Labels start within `room` pixels of the corner. Detections are jittered labels, some misnamed.
    """
    corners, sizes = torch.rand(2, images, labels, 2, device=device)
    boxes = torch.cat((room * corners, room * corners + 40 + 200 * sizes), 2)
    image = torch.arange(images, device=device)[:, None, None].expand(-1, labels, 1)
    truth = torch.cat((image, torch.randint(3, (images, labels, 1), device=device), boxes), 2).flatten(0, 1)
    stems = (labels * image[:, 0] + torch.randint(labels, (detections,), device=device)).flatten()
    found = truth[stems]
    found[:, 1] += torch.rand(len(found), device=device) < 0.3
    found[:, 2:] += 20 * torch.rand(len(found), 1, device=device) * torch.randn_like(found[:, 2:])
    return truth, found, stems


def turned(labels: Tensor, detections: Tensor, stems: Tensor) -> tuple[Tensor, Tensor]:
    """The same tables with rows of image, class, x, y, width, height and angle."""
    angles = torch.pi * torch.rand(len(labels), device=labels.device)
    own_angles = angles[stems] + 0.1 * torch.randn(len(stems), device=labels.device)
    first, second = (
        torch.column_stack((table[:, :2], (table[:, 2:4] + table[:, 4:]) / 2, table[:, 4:] - table[:, 2:4], turns))
        for table, turns in ((labels, angles), (detections, own_angles))
    )
    return first, second


def keypoints_of(labels: Tensor, stems: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """(rows, count, 3) for labels, with a third invisible, and for their detections."""
    places = torch.rand(len(labels), count, 3, device=labels.device)
    points = torch.lerp(labels[:, None, 2:4], labels[:, None, 4:], places[..., :2])
    truth = torch.cat((points, (3 * places[..., 2:]).floor()), 2)
    noise = 12 * torch.rand(len(stems), 1, 1, device=labels.device)
    return truth, truth[stems] + noise * torch.randn(len(stems), count, 3, device=labels.device)


def masks_of(
    labels: Tensor, stems: Tensor, images: int, size: tuple[int, int], image_size: tuple[int, int], depth: int = 32
) -> tuple[Tensor, Tensor, Tensor]:
    """Smooth prototypes, the detections' coefficients, and a dense mask for each label that resembles theirs."""
    coarse = torch.randn(images, depth, 6, 6, device=labels.device)
    prototypes = torch.nn.functional.interpolate(coarse, size, mode="bilinear")
    truth = torch.randn(len(labels), depth, device=labels.device)
    noise = torch.rand(len(stems), 1, device=labels.device) * torch.randn(len(stems), depth, device=labels.device)
    bits = masks_from_prototypes(labels, truth, prototypes, *image_size)
    return prototypes, truth[stems] + 0.5 * noise, PackedMasks(bits, *size).dense()
