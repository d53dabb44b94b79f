"""`render_batch` against OpenCV, and on bad input. The table of cases compares it with its twin."""

import cv2
import numpy as np
import pytest
import torch

from tests.launches import watch
from yolo11_fast.ops import render_batch
from yolo11_fast.reference import render_batch as reference
from yolo11_fast.verify.cases.render_batch import make

pytestmark = pytest.mark.usefixtures("strict")
IDENTITY = np.eye(3)
PLAIN = (0, 0, 0, 0, 0, 1, 1)


def render(device, placed, size, matrix=IDENTITY, finish=PLAIN, dtype=torch.uint8, **paste):
    """One layer from (image, left, top) tiles; `matrix` maps the canvas to the result, which is height × width × C."""
    tiles, start = np.zeros((4, 6), np.int64), 0
    for tile, (image, left, top) in zip(tiles, placed, strict=False):
        tile[:] = start, image[0].size, left, top, left + image.shape[1], top + image.shape[0]
        start += image.size
    pool = torch.from_numpy(np.concatenate([image.ravel() for image, _, _ in placed]))
    layer = torch.tensor([[[*np.linalg.inv(matrix).ravel(), 1, 0, 0, *size]]], dtype=torch.float32)
    arguments = (pool, torch.from_numpy(tiles)[None, None], layer, torch.tensor([finish], dtype=torch.float32))
    shape = (placed[0][0].shape[2], size[1], size[0])
    images = render_batch(*(tensor.to(device) for tensor in arguments), shape, dtype, **paste)
    return images[0].permute(1, 2, 0).cpu().numpy()


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize("lean", [0, 2e-3])
def test_warps_a_mosaic_as_opencv_does_seams_and_border_included(device, lean):
    images = [cv2.resize(noise(6, 6, seed), shape) for seed, shape in enumerate([(40, 30), (24, 40), (40, 40), (9, 9)])]
    placed = list(zip(images, (5, 45, 5, 45), (20, 10, 50, 50), strict=True))
    canvas = np.full((100, 100, 3), 114, np.uint8)
    for image, left, top in placed:
        canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
    matrix = np.array([[0.83, 0.31, -17.2], [-0.27, 0.91, 3.4], [lean, -lean, 1]])
    expected = cv2.warpPerspective(canvas, matrix, (80, 72), borderValue=(114, 114, 114))
    errors = np.abs(render(device, placed, (80, 72), matrix).astype(int) - expected)
    # Before 4.12, OpenCV rounds coordinates to 1/32 px, which shows at the tiles' sharp edges.
    assert errors.max() <= (1 if tuple(map(int, cv2.__version__.split(".")[:2])) >= (4, 12) else 5)
    assert errors.mean() < 0.2


@pytest.mark.parametrize(("shift", "saturation", "value"), [(0, 1, 1), (-3, 1.7, 0.6), (2, 0.3, 1.4), (-180, 0, 2)])
def test_hsv_gains_are_within_a_level_of_opencv(device, shift, saturation, value):
    image = noise(128, 128)
    image[:32] = image[:32] // 64 + noise(32, 128, seed=1)[..., :1] // 2  # Nearly grey, where hue is least stable.
    image[32, :8] = [[blue, green, red] for blue in (0, 255) for green in (0, 255) for red in (0, 255)]
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV).astype(np.float32)
    hsv[..., 0] = (hsv[..., 0] + shift) % 180
    hsv[..., 1:] = (hsv[..., 1:] * np.float32([saturation, value])).clip(0, 255)
    expected = cv2.cvtColor(hsv.astype(np.uint8), cv2.COLOR_HSV2BGR)
    ours = render(device, [(image, 0, 0)], (128, 128), finish=(0, 0, 0, 1, shift, saturation, value))
    assert np.abs(ours.astype(int) - expected).max() <= 1


def test_a_stretched_hue_and_shifted_levels_are_within_a_level_of_opencv(device):
    image = noise(64, 64)
    image[0] = image[0, :, :1]  # Grey stays grey.
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV).astype(np.float32)
    shifted = np.dstack((hsv[..., 0] * 1.25 % 180, (hsv[..., 1] + 40) * (hsv[..., 1] > 0), hsv[..., 2] - 30))
    expected = cv2.cvtColor(shifted.clip(0, 255).astype(np.uint8), cv2.COLOR_HSV2BGR)
    ours = render(device, [(image, 0, 0)], (64, 64), finish=(0, 0, 0, 1, 0, 1, 1, 0.25, 40, -30))
    assert np.abs(ours.astype(int) - expected).max() <= 1


def test_a_stencil_shows_the_mirror_image_before_the_warp(device):
    image, stencil = noise(20, 30), noise(8, 13, seed=1)[..., 0] > 127
    pasted = image.copy()
    pasted[5:13, 2:15][stencil] = image[:, ::-1][5:13, 2:15][stencil]
    bits = torch.from_numpy(np.packbits(stencil, axis=1, bitorder="little").ravel()).to(device)
    paste = {"stencils": bits, "pastes": torch.tensor([[[0, 2, 2, 5, 15, 13, 29]]], device=device)}
    matrix = np.array([[1.3, 0.2, -3.4], [-0.1, 1.2, 1.7], [0, 0, 1]])
    ours = render(device, [(image, 0, 0)], (32, 24), matrix, **paste)
    assert np.array_equal(ours, render(device, [(pasted, 0, 0)], (32, 24), matrix))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_flips_and_channel_order(device, axis):
    image = noise(10, 14)
    finish = (axis == 1, axis == 0, axis == 2, *PLAIN[3:])
    assert np.array_equal(render(device, [(image, 0, 0)], (14, 10), finish=finish), np.flip(image, axis))


def test_scales_every_level_as_stock_does(device):
    image = np.arange(256, dtype=np.uint8).reshape(16, 16, 1)
    ours = render(device, [(image, 0, 0)], (16, 16), dtype=torch.float16)
    assert np.array_equal(ours, (image.astype(np.float32) / 255).astype(np.float16))


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_writes_the_layout_asked_for(device, memory_format):
    inputs = make(torch.float16, device, batch=2, shape=(3, 8, 12), memory_format=memory_format)
    assert render_batch(**inputs).is_contiguous(memory_format=memory_format)


def test_reads_a_pool_past_two_gibibytes(device):
    inputs = make(torch.float32, device, batch=1, shape=(3, 16, 16))
    expected, small = render_batch(**inputs), inputs["pool"]
    inputs["pool"] = torch.from_numpy(np.zeros(2**31 + len(small), np.uint8)).to(device)
    inputs["pool"][2**31 :] = small
    inputs["tiles"][..., 0] += 2**31
    assert torch.equal(render_batch(**inputs), expected)


def test_a_recipe_that_points_outside_the_pool_gives_grey_and_no_stray_read(device):
    inputs = make(torch.uint8, device, batch=4, shape=(3, 16, 16))
    inputs["finishes"][:, 3] = 0
    inputs["tiles"][0, ..., 0] = -(10**6)
    inputs["tiles"][1, ..., 0] = len(inputs["pool"]) - 2
    inputs["layers"][2, :, :9] = torch.nan
    inputs["layers"][3, :, 6:9] = 0
    with watch(), np.errstate(all="ignore"):
        images = render_batch(**inputs)
    assert (images == 114).all()
    assert torch.equal(images, reference.render_batch(**inputs))


def test_takes_recipes_that_are_not_contiguous(device):
    inputs = make(torch.float32, device, batch=4, shape=(3, 8, 8))
    every_other = {name: inputs[name][::2] for name in ("tiles", "layers", "finishes")}
    assert torch.equal(render_batch(**inputs | every_other), render_batch(**inputs)[::2])


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("pool", lambda pool: pool.float(), TypeError, "expected a tensor of torch.uint8, got torch.float32"),
        ("pool", lambda pool: pool.view(2, -1), ValueError, "expected 1 dimensions"),
        ("pool", lambda pool: pool[:2], ValueError, "expected at least one pixel"),
        ("tiles", lambda tiles: tiles.tolist(), TypeError, "expected a tensor of torch.int64, got list"),
        ("tiles", lambda tiles: tiles[:, :, :3], ValueError, r"expected shape \(2, 1, 4, 6\), got \(2, 1, 3, 6\)"),
        ("layers", lambda layers: layers[:1], ValueError, r"expected shape \(2, 1, 14\)"),
        ("finishes", lambda finishes: finishes.to("meta"), ValueError, "expected a tensor on"),
        ("pastes", lambda _: None, TypeError, "expected a tensor of torch.int64, got NoneType"),
        ("pastes", lambda pastes: pastes[:1], ValueError, r"expected shape \(2, 1, 7\)"),
        ("shape", lambda shape: shape[1:], ValueError, "expected positive"),
        ("shape", lambda _: (3, 2**15, 2**15), ValueError, "expected positive .* under 2³¹"),
        ("dtype", lambda _: torch.int32, TypeError, "expected torch.uint8 or a floating-point dtype"),
    ],
)
def test_bad_arguments_are_named(device, name, spoil, error, message):
    inputs = make(torch.float32, device, batch=2, shape=(3, 8, 8), pastes=True)
    with pytest.raises(error, match=f"{name}: {message}"):
        render_batch(**inputs | {name: spoil(inputs[name])})
