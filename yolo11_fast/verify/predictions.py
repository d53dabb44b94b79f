"""Random predictions that crowd around objects, as a trained network's do."""

import torch
from torch import Tensor

CANDIDATES_PER_OBJECT = 12


def crowded_predictions(
    batch: int, anchors: int, classes: int, candidates: int, threshold: float, *, extra: int = 0, device: torch.device
) -> Tensor:
    """(batch, 4 + classes + extra, anchors) in fp32, with about `candidates` scores above `threshold` in each image."""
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
    return torch.cat((centres + sizes * shift, sizes * (1 + stretch), scores, extras), 1)


def labels_and_detections(images: int, labels: int, detections: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Rows of image, class, x1, y1, x2, y2, so many for each image. Detections are jittered labels, some misnamed."""
    corners, sizes = torch.rand(2, images, labels, 2, device=device)
    boxes = torch.cat((200 * corners, 200 * corners + 40 + 200 * sizes), 2)
    image = torch.arange(images, device=device)[:, None, None].expand(-1, labels, 1)
    truth = torch.cat((image, torch.randint(3, (images, labels, 1), device=device), boxes), 2)
    found = truth[:, torch.randint(labels, (detections,), device=device)]
    found[..., 1] += torch.rand(images, detections, device=device) < 0.3
    found[..., 2:] += 20 * torch.rand(images, detections, 1, device=device) * torch.randn_like(found[..., 2:])
    return truth.flatten(0, 1), found.flatten(0, 1)
