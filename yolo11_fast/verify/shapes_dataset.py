"""A data set for each task that needs no download: discs, squares and triangles on a textured ground."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.path import Path as Outline
from PIL import Image, ImageDraw

TASKS = ("detect", "segment", "pose", "obb", "classify")
NAMES = ("disc", "square", "triangle")
UNLABELLED_KEYPOINTS = 0.1
# Outlines in a square from −1 to 1, with y down.
_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)], float)
_OUTLINES = (np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1), _SQUARE, np.array([(-1, 1), (1, 1), (0, -1)], float))


class _Shape(NamedTuple):
    kind: int
    colour: tuple[int, ...]
    centre: np.ndarray
    axes: np.ndarray  # Half of each side of its box, as two rows.
    is_labelled: np.ndarray  # For each keypoint.

    def placed(self, points: np.ndarray) -> np.ndarray:
        return self.centre + points @ self.axes

    @property
    def outline(self) -> np.ndarray:
        return self.placed(_OUTLINES[self.kind])


class _Scene(NamedTuple):
    size: tuple[int, int]
    ground: np.ndarray
    shapes: list[_Shape]  # Later ones cover earlier ones.


def generate_dataset(
    root: Path,
    *,
    task: str = "detect",
    train: int = 64,
    val: int = 16,
    size: int = 320,
    seed: int = 0,
    classes: int = len(NAMES),
    kpt_shape: tuple[int, int] = (5, 3),
) -> Path:
    """Write JPEG images whose longer side is `size`, with their labels, and return what `data=` takes.

    `classes` beyond the three kinds of shape have no instance, and classification always has three.
    """
    if task not in TASKS:
        raise ValueError(f"task: expected one of {', '.join(TASKS)}, got {task!r}")
    random = np.random.default_rng(seed)

    def write(split: str, index: int, scene: _Scene) -> None:
        folder = root / split / NAMES[scene.shapes[0].kind] if task == "classify" else root / "images" / split
        folder.mkdir(parents=True, exist_ok=True)
        _painted(scene).save(folder / f"{index:06}.jpg", quality=90)
        if task != "classify":
            rows = [(shape.kind % classes, *_label(task, scene, shape, kpt_shape)) for shape in scene.shapes]
            (root / "labels" / split).mkdir(parents=True, exist_ok=True)
            text = "".join(f"{kind} {' '.join(f'{value:.6f}' for value in values)}\n" for kind, *values in rows)
            (root / "labels" / split / f"{index:06}.txt").write_text(text)

    with ThreadPoolExecutor() as threads:  # Pillow resizes and encodes outside the GIL.
        writes = [
            threads.submit(write, split, index, _draw(random, task, size, index, kpt_shape[0]))
            for split, count in (("train", train), ("val", val))
            for index in range(count)
        ]
    for finished in writes:
        finished.result()
    if task == "classify":
        return root
    names = [*NAMES[:classes], *(f"unused {index}" for index in range(len(NAMES), classes))]
    description: dict[str, Any] = {"path": str(root.resolve()), "train": "images/train", "val": "images/val"}
    description["names"] = names
    if task == "pose":
        description |= {"kpt_shape": kpt_shape, "flip_idx": _mirror_images(kpt_shape[0])}
    path = root / "data.yaml"
    path.write_text(json.dumps(description, ensure_ascii=False), encoding="utf-8")  # JSON is YAML.
    return path


def _draw(random: np.random.Generator, task: str, size: int, index: int, keypoints: int) -> _Scene:
    width, height = ((size, size * 3 // 4), (size * 3 // 4, size), (size, size))[random.integers(3)]
    ground = random.integers(0, 110, (height // 8, width // 8, 3), dtype=np.uint8)
    shares = random.uniform(0.4, 0.7, 1) if task == "classify" else random.uniform(0.12, 0.45, random.integers(1, 7))
    shapes = []
    for side in sorted(shares * size, reverse=True):
        centre = np.array([random.uniform(0, width - side), random.uniform(0, height - side)]) + side / 2
        kind = index % len(NAMES) if task == "classify" else int(random.integers(len(NAMES)))
        colour, axes = tuple(random.integers(120, 256, 3).tolist()), np.eye(2) * side / 2
        if task == "obb":  # The corners of the box lie on a circle that fits the image, so it can turn freely.
            slant, turn = random.uniform(0.3, 0.6), random.uniform(0, np.pi)
            rotation = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
            axes = np.diag([np.cos(slant), np.sin(slant)]) @ rotation * side / 2
        is_labelled = random.random(keypoints if task == "pose" else 0) >= UNLABELLED_KEYPOINTS
        shapes.append(_Shape(kind, colour, centre, axes, is_labelled))
    return _Scene((width, height), ground, shapes)


def _painted(scene: _Scene) -> Image.Image:
    image = Image.fromarray(scene.ground).resize(scene.size, Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image)
    for shape in scene.shapes:
        canvas.polygon(shape.outline.ravel().tolist(), shape.colour, outline="black")
    return image


def _label(task: str, scene: _Scene, shape: _Shape, kpt_shape: tuple[int, int]) -> np.ndarray:
    """What follows the class in a row of a label file."""
    if task in ("segment", "obb"):
        return ((shape.outline if task == "segment" else shape.placed(_SQUARE)) / scene.size).ravel()
    box = np.concatenate([shape.centre / scene.size, 2 * shape.axes.diagonal() / scene.size])
    if task == "detect":
        return box
    count, values = kpt_shape
    points, visibility = shape.placed(_keypoints(count)), np.full(count, 2)
    for other in reversed(scene.shapes):
        if other is shape:
            break
        visibility[Outline(other.outline).contains_points(points)] = 1
    keypoints = np.column_stack([points / scene.size, visibility])
    keypoints = keypoints * shape.is_labelled[:, None] if values == 3 else keypoints[:, :2]
    return np.concatenate([box, keypoints.ravel()])


def _keypoints(count: int) -> np.ndarray:
    """The centre if `count` is odd, and then pairs of a left and a right point on a circle around it."""
    angles = np.linspace(0, np.pi, count // 2 + 2)[1:-1].repeat(2)
    pairs = 0.8 * np.stack([np.sin(angles) * np.tile([-1, 1], count // 2), -np.cos(angles)], 1)
    return np.concatenate([np.zeros((count % 2, 2)), pairs])


def _mirror_images(count: int) -> list[int]:
    unpaired = count % 2
    return [*range(unpaired), *(unpaired + (index ^ 1) for index in range(count - unpaired))]
