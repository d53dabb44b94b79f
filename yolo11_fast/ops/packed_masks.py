"""The masks of a whole batch with one bit for each pixel, which `match_masks` compares."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.checks import check_count, check_device, check_float, check_shape, check_table
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.reference import packed_masks as twin
from yolo11_fast.reference.packed_masks import PackedMasks

if dispatch.HAS_TRITON:
    from yolo11_kernels import packed_masks as kernels
    from yolo11_kernels.positions import image_obstacle

    _from_prototypes = compilable(
        "masks_from_prototypes",
        fake=lambda table, _, maps, *size: kernels.allocate_bits(table, table.shape[0], *maps.shape[2:]),
    )(kernels.masks_from_prototypes)
    _pack = compilable(
        "pack_masks",
        fake=lambda masks, owners, *size: kernels.allocate_bits(
            masks, (masks if owners is None else owners).shape[0], *size
        ),
    )(kernels.pack_masks)


def masks_from_prototypes(
    detections: Tensor, coefficients: Tensor, prototypes: Tensor, image_size: Sequence[int]
) -> PackedMasks:
    """Each detection's mask, at the prototypes' size: where `coefficients · prototypes` is above 0 inside its box.

    `detections` is rows of image, class, x1, y1, x2, y2, in the pixels of an image of `image_size`, (height, width).
    `coefficients` is (detections, C), and `prototypes` (images, C, height, width). A padding row gets an empty mask.
    """
    check_table("detections", detections, 6)
    check_float("prototypes", prototypes, "images, channels, height, width")
    check_float("coefficients", coefficients)
    check_shape("coefficients", coefficients, (detections.shape[0], prototypes.shape[1]))
    check_device("coefficients", coefficients, detections.device)
    check_device("prototypes", prototypes, detections.device)
    height, width = _checked_size("prototypes", prototypes.shape[2:])
    image_size = _checked_size("image_size", image_size)
    dtype = torch.promote_types(prototypes.dtype, torch.float32)
    rows = [table.detach().to(dtype).contiguous() for table in (detections, coefficients)]
    takes_kernel = dispatch.takes_kernel("masks_from_prototypes", prototypes, lambda: image_obstacle(prototypes))
    make = _from_prototypes if takes_kernel else twin.masks_from_prototypes
    return PackedMasks(make(rows[0], rows[1], prototypes.detach(), *image_size), height, width)


def pack_masks(masks: Tensor, size: Sequence[int] | None = None, *, images: Tensor | None = None) -> PackedMasks:
    """The pixels of (masks, height, width) that are above ½, after bilinear resizing to `size` if that is given.

    With `images`, which holds the image of each label, `masks` has one map for each image, in which the number n marks
    the pixels of that image's n-th label, counted from 1. A label of no image gets an empty mask.
    """
    if not isinstance(masks, Tensor) or masks.is_complex():
        raise TypeError(
            f"masks: expected a tensor of real numbers, got {getattr(masks, 'dtype', type(masks).__name__)}"
        )
    if masks.ndim != 3:
        raise ValueError(f"masks: expected shape (masks, height, width), got {tuple(masks.shape)}")
    own_size = _checked_size("masks", masks.shape[1:])
    height, width = own_size if size is None else _checked_size("size", size)
    owners = None if images is None else _numbered(images, masks.device)

    def too_large() -> str | None:
        return "one mask has 2³⁰ pixels or more" if height * width >= 2**30 else image_obstacle(masks[:, None])

    pack = _pack if dispatch.takes_kernel("pack_masks", masks, too_large) else twin.pack_masks
    return PackedMasks(pack(masks.detach(), owners, height, width), height, width)


def _checked_size(name: str, size: Sequence[int]) -> tuple[int, int]:
    if not isinstance(size, Sequence) or len(size) != 2:
        raise TypeError(f"{name}: expected a height and a width, got {size!r}")
    check_count(f"{name}: height", size[0])
    check_count(f"{name}: width", size[1])
    return size[0], size[1]


def _numbered(images: Tensor, device: torch.device) -> Tensor:
    """Rows of each label's image and its number among that image's labels, in fp32."""
    if not isinstance(images, Tensor) or images.ndim != 1:
        raise TypeError("images: expected a tensor with one entry for each label, such as a batch's batch_idx")
    check_device("images", images, device)
    images = images.detach().float().nan_to_num(-1)
    in_order, order = images.sort(stable=True)
    numbers = torch.arange(1, images.shape[0] + 1, device=device) - torch.searchsorted(in_order, in_order)
    return torch.stack((images, numbers[order.argsort()].float()), 1)
