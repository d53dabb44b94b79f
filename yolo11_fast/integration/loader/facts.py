"""The ways in which releases differ, and the small trials that tell them apart when code is added to a table.

Each trial takes a transform or data set of its role, made up for the purpose.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
from ultralytics.utils.instance import Instances

from yolo11_fast.guard.isolate import private_draws

_TRIANGLE = np.array([[-20.3, 8.1], [20.7, 2.9], [11.3, 21.7]], np.float32)


class Facts(NamedTuple):
    """The defaults stand where a release has no such transform."""

    resampling_keeps_vertices: bool = True
    hides_outer_keypoints: bool = True
    clamps_outer_keypoints: bool = True
    pads_labels_by_halves: bool = False  # The letterbox moves labels by half a pixel more than the image.
    warp_follows_rect: bool = True
    warp_fills_every_channel: bool = True
    boxes_follow_polygon_edges: bool = True  # Else a box spans only those of the resampled points that show.
    pastes_by_chance: bool = False
    cutmix_needs_labels: bool = True
    stretches_hue: bool = False
    adds_levels: bool = False  # To saturation and value, in place of a gain.
    vertical_flip_swaps_keypoints: bool = True
    reverses_any_channels: bool = False


def sample(image: np.ndarray, polygons: Any = (), keypoints: Any = None, **entries: Any) -> dict[str, Any]:
    """What a transform takes, with one label for each polygon or set of keypoints, in pixels."""
    count = len(polygons if keypoints is None else keypoints)
    segments = np.array(polygons, np.float32).reshape(-1, 3, 2)
    boxes = np.tile(np.array([1, 1, 9, 9], np.float32), (count, 1))
    points = None if keypoints is None else np.array(keypoints, np.float32)
    instances = Instances(boxes, segments, points, bbox_format="xyxy", normalized=False)
    return {"img": image, "cls": np.zeros((count, 1), np.float32), "instances": instances, **entries}


def blank(height: int = 32, width: int = 32, channels: int = 3) -> np.ndarray:
    return np.zeros((height, width, channels), np.uint8)


def changed(owner: Any, **attributes: Any) -> Any:
    clone = copy.copy(owner)
    vars(clone).update(attributes)
    return clone


def of_dataset(dataset: Any) -> dict[str, bool]:
    label = copy.deepcopy(dataset.labels[0]) | {"segments": [np.vstack((_TRIANGLE, _TRIANGLE[:2] + 1))]}
    points = dataset.update_labels_info(label)["instances"].segments[0]
    return {"resampling_keeps_vertices": bool((points == _TRIANGLE[1]).all(1).any())}


def of_instances(_: Any) -> dict[str, bool]:
    instances = sample(blank(), keypoints=[[[40, 5, 2]]])["instances"]
    instances.clip(32, 32)
    x, _, visibility = instances.keypoints[0, 0].tolist()
    return {"hides_outer_keypoints": visibility == 0, "clamps_outer_keypoints": x == 32}


def of_letterbox(letterbox: Any) -> dict[str, bool]:
    boxed = changed(letterbox, new_shape=(32, 32))(sample(blank(31), [_TRIANGLE]))
    return {"pads_labels_by_halves": bool(boxed["instances"].bboxes[0, 1] % 1)}


def of_warp(warp: Any) -> dict[str, bool]:
    still = dict.fromkeys(("degrees", "translate", "scale", "shear", "perspective"), 0.0) | {"size": (32, 32)}
    plain = changed(warp, **still, pre_transform=None)
    left = plain(sample(blank(), [_TRIANGLE]))["instances"].bboxes[0, 0]
    shrunk = changed(plain, degrees=45.0)(sample(blank(channels=4)))["img"]
    in_rect = changed(warp, **still)(sample(blank(), rect_shape=np.array([32, 64])))["img"]
    return {
        "warp_follows_rect": in_rect.shape[1] == 64,
        "warp_fills_every_channel": bool(shrunk[..., 3].any()),
        "boxes_follow_polygon_edges": bool(left < 0.01 and _top_of_cut(plain) > 3),
    }


def _top_of_cut(warp: Any) -> float:
    """The triangle's highest vertex is outside. Releases that clamp every point take its height all the same."""
    return float(warp(sample(blank(), [[[-20, 1], [20, 11], [10, 25]]]))["instances"].bboxes[0, 1])


def of_copy_paste(copy_paste: Any) -> dict[str, bool]:
    with private_draws() as draws:
        changed(copy_paste, mode="flip", p=0.5)(sample(blank(), [_TRIANGLE]))
    return {"pastes_by_chance": draws.on_host}


def of_cutmix(cutmix: Any) -> dict[str, bool]:
    mix = changed(cutmix, p=1.0, pre_transform=lambda _: sample(blank() + 1))
    try:
        return {"cutmix_needs_labels": not any(mix(sample(blank()))["img"].any() for _ in range(4))}
    except (IndexError, ValueError):  # One release takes a first label whether or not there is one.
        return {"cutmix_needs_labels": False}


def of_hsv(hsv: Any) -> dict[str, bool]:
    with private_draws():  # The first three gains from this seed are all positive.
        red_and_black = np.array([[[0, 0, 255], [0, 0, 0]]], np.uint8)
        red, black = changed(hsv, hgain=0.5, sgain=0.0, vgain=0.5)(sample(red_and_black))["img"][0]
    return {"stretches_hue": not red[1], "adds_levels": bool(black.any())}


def of_flip(flip: Any) -> dict[str, bool]:
    vertical = changed(flip, direction="vertical", p=1.0, flip_idx=[1, 0])
    keypoints = vertical(sample(blank(), keypoints=[[[1, 1, 1], [2, 2, 2]]]))["instances"].keypoints
    return {"vertical_flip_swaps_keypoints": bool(keypoints[0, 0, 2] == 2)}


def of_format(formatter: Any) -> dict[str, bool]:
    image = changed(formatter, bgr=0.0)(sample(blank(channels=2) + np.array([0, 1], np.uint8)))["img"]
    return {"reverses_any_channels": bool(image[0, 0, 0])}
