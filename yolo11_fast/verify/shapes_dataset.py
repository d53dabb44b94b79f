"""A small detection data set that needs no download: discs, squares and triangles on a textured ground."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

NAMES = ("disc", "square", "triangle")


def generate_dataset(root: Path, *, train: int = 64, val: int = 16, size: int = 320, seed: int = 0) -> Path:
    """Write JPEG images whose longer side is `size`, with YOLO labels, and return the data set's YAML file."""
    random = np.random.default_rng(seed)
    for split, count in (("train", train), ("val", val)):
        for folder in ("images", "labels"):
            (root / folder / split).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image, labels = _draw(random, size)
            image.save(root / "images" / split / f"{index:06}.jpg", quality=90)
            (root / "labels" / split / f"{index:06}.txt").write_text("".join(labels))
    description = {"path": str(root.resolve()), "train": "images/train", "val": "images/val", "names": NAMES}
    path = root / "data.yaml"
    path.write_text(json.dumps(description, ensure_ascii=False), encoding="utf-8")  # JSON is YAML.
    return path


def _draw(random: np.random.Generator, size: int) -> tuple[Image.Image, list[str]]:
    width, height = ((size, size * 3 // 4), (size * 3 // 4, size), (size, size))[random.integers(3)]
    ground = random.integers(0, 110, (height // 8, width // 8, 3), dtype=np.uint8)
    image = Image.fromarray(ground).resize((width, height), Image.Resampling.BICUBIC)
    canvas, labels = ImageDraw.Draw(image), []
    for side in sorted(random.uniform(0.12, 0.45, random.integers(1, 7)) * size, reverse=True):
        left, top = random.uniform(0, width - side), random.uniform(0, height - side)
        right, bottom, middle = left + side, top + side, left + side / 2
        kind, colour = random.integers(len(NAMES)), tuple(random.integers(120, 256, 3).tolist())
        if NAMES[kind] == "triangle":
            canvas.polygon([(left, bottom), (right, bottom), (middle, top)], colour, outline="black")
        else:
            (canvas.ellipse if NAMES[kind] == "disc" else canvas.rectangle)((left, top, right, bottom), colour, "black")
        labels.append(
            f"{kind} {middle / width:.6f} {(top + side / 2) / height:.6f} {side / width:.6f} {side / height:.6f}\n"
        )
    return image, labels
