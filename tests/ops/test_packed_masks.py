"""Packed masks against Ultralytics' dense ones."""

import pytest
import torch
from torch.nn import functional
from ultralytics.utils.ops import process_mask

from tests.launches import watch
from yolo11_fast import ops
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.cases.packed_masks import on_a_grid
from yolo11_fast.verify.predictions import labels_and_detections, masks_of

IMAGE_SIZE = (360, 400)


@pytest.fixture(params=["kernel", "twin"])
def either(request):
    with dispatch.strict() if request.param == "kernel" else dispatch.twins(), watch():
        yield


def assert_masks_of_ultralytics(detections, coefficients, prototypes, images):
    with torch.autocast(prototypes.device.type):
        got = ops.masks_from_prototypes(detections, coefficients, prototypes[:images], IMAGE_SIZE).dense()
    expected = torch.zeros_like(got)
    for image, maps in enumerate(prototypes[:images]):
        own = detections[:, 0] == image
        expected[own] = process_mask(maps.contiguous(), coefficients[own], detections[own, 2:], IMAGE_SIZE).byte()
    assert torch.equal(got, expected) and got.any()


@pytest.mark.both_versions
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_masks_from_prototypes_equal_ultralytics_in_any_order_of_rows(device, either):
    """Boxes end on pixels, leave the image, are empty or NaN. The third image is padding."""
    labels, detections, stems = labels_and_detections(3, 4, 50, device)
    prototypes, coefficients, _ = masks_of(labels, stems, 3, (30, 40), IMAGE_SIZE)
    detections[:5, 2:] = torch.tensor(
        [[20, 24, 100, 120], [-50, -50, 900, 900], [50, 50, 50, 90], [90, 90, 50, 50], [torch.nan, 0, 90, 90]]
    )
    order = torch.randperm(150, device=device)
    maps = on_a_grid(prototypes).to(torch.float16, memory_format=torch.channels_last)
    assert_masks_of_ultralytics(detections[order], on_a_grid(coefficients)[order], maps, 2)


@pytest.mark.real_gpu
def test_masks_at_full_size_differ_from_ultralytics_only_by_the_rounding_of_a_logit(device, strict):
    labels, detections, stems = labels_and_detections(8, 7, 300, device)
    prototypes, coefficients, _ = masks_of(labels, stems, 8, (160, 160), IMAGE_SIZE)
    got = ops.masks_from_prototypes(detections, coefficients, prototypes, IMAGE_SIZE).dense()
    for maps, weights, rows, own in zip(
        prototypes, *(part.chunk(8) for part in (coefficients, detections, got)), strict=True
    ):
        differs = own != process_mask(maps, weights, rows[:, 2:], IMAGE_SIZE)
        assert ((weights @ maps.flatten(1))[differs.flatten(1)].abs() < 1e-5).all()


@pytest.mark.parametrize("size", [(24, 36), (6, 9), (12, 18), (96, 144), (18, 27), (7, 50)], ids=str)
def test_maps_of_numbers_and_masks_of_instances_are_resized_as_by_the_validator(size, device, either):
    """Labels come in any order of images, and one is padding."""
    maps = functional.interpolate(torch.randint(4, (1, 2, 8, 12), device=device).float(), (24, 36))[0].roll(1, 2)
    images, numbers = [1, 0, -1, 1, 0, 1], [1, 1, 9, 2, 2, 3]
    instances = torch.stack([maps[image] == number for image, number in zip(images, numbers, strict=True)]).float()
    expected = functional.interpolate(instances[None], size, mode="bilinear")[0].gt(0.5).byte()
    assert torch.equal(ops.pack_masks(maps, size, images=torch.tensor(images, device=device)).dense(), expected)
    assert torch.equal(ops.pack_masks(instances, size).dense(), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32])
def test_masks_may_have_any_dtype_and_strides_and_spare_bits_are_zero(dtype, device, either):
    packed = ops.pack_masks(torch.ones(2, 7, 5, dtype=dtype, device=device).mT)
    assert packed.bits.tolist() == [[-1, 7]] * 2 and packed.dense().shape == (2, 5, 7)


def test_no_masks(device, either):
    table, maps = torch.zeros(0, 6, device=device), torch.ones(2, 3, 7, 9, device=device)
    assert ops.masks_from_prototypes(table, table[:, :3], maps, IMAGE_SIZE).dense().shape == (0, 7, 9)
    assert ops.pack_masks(maps[0], images=table[:, 0]).dense().shape == (0, 7, 9)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda table, maps: ops.masks_from_prototypes(table, table, maps, (8, 8)), ValueError, "coefficients"),
        (lambda table, maps: ops.masks_from_prototypes(table, table[:, :3], maps[0], (8, 8)), ValueError, "prototypes"),
        (lambda table, maps: ops.masks_from_prototypes(table, table[:, :3], maps, 8), TypeError, "image_size"),
        (lambda table, maps: ops.masks_from_prototypes(table, table[:, :3], maps, (0, 8)), ValueError, "image_size"),
        (lambda table, maps: ops.pack_masks(maps), ValueError, "masks"),
        (lambda table, maps: ops.pack_masks(maps[0].numpy()), TypeError, "masks"),
        (lambda table, maps: ops.pack_masks(maps[0], (4.0, 4)), TypeError, "size"),
        (lambda table, maps: ops.pack_masks(maps[0], images=2), TypeError, "images"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=f"^{message}: "):
        call(torch.zeros(2, 6), torch.zeros(1, 3, 4, 4))
