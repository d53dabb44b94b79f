"""The generated data sets, as Ultralytics reads them."""

import numpy as np
import pytest
from ultralytics.data.dataset import YOLODataset
from ultralytics.data.utils import check_cls_dataset, check_det_dataset

from yolo11_fast.verify.shapes_dataset import NAMES, generate_dataset


def labels_of(data, task):
    description = check_det_dataset(str(data))
    dataset = YOLODataset(img_path=description["train"], data=description, task=task, augment=False, imgsz=64)
    assert len(dataset) == 8, "Ultralytics drops an image whose labels are corrupt"
    return description, dataset


@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
def test_labels_lie_on_the_shapes(data_for, task):
    _, dataset = labels_of(data_for(task), task)
    for index, label in enumerate(dataset.labels):
        image = dataset.load_image(index)[0]
        x, y = label["bboxes"][-1, :2] * image.shape[1::-1]
        assert image[int(y), int(x)].mean() > 60
        assert len(label["segments"]) == len(label["cls"]) * (task in ("segment", "obb"))


def test_keypoints_mirror_as_flip_idx_says_and_have_every_visibility(data_for):
    description, dataset = labels_of(data_for("pose"), "pose")
    points, boxes = (np.concatenate([label[key] for label in dataset.labels]) for key in ("keypoints", "bboxes"))
    mirrored = points[:, description["flip_idx"]]
    labelled = (points[..., 2] > 0) & (mirrored[..., 2] > 0)
    assert set(points[..., 2].ravel()) == {0, 1, 2}
    assert np.abs(points[..., 0] + mirrored[..., 0] - 2 * boxes[:, :1])[labelled].max() < 1e-5
    assert np.abs(points[..., 1] - mirrored[..., 1])[labelled].max() < 1e-5


def test_rotated_boxes_are_rectangles_at_many_angles(data_for):
    _, dataset = labels_of(data_for("obb"), "obb")
    corners = np.array([box * label["shape"][::-1] for label in dataset.labels for box in label["segments"]])
    along, across = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 1]
    assert np.abs((along * across).sum(1)).max() < 0.01
    assert np.ptp(np.arctan2(along[:, 1], along[:, 0])) > 2


def test_every_class_has_a_folder(data_for):
    assert tuple(check_cls_dataset(data_for("classify"))["names"].values()) == NAMES


def test_an_unknown_task_is_named(tmp_path):
    with pytest.raises(ValueError, match="task: expected one of detect"):
        generate_dataset(tmp_path, task="seg")
