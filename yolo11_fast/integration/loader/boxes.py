"""The labels of a batch that needs only boxes and keypoints, worked out for all its layers at once."""

from typing import Any

import numpy as np

from yolo11_fast.integration.loader.geometry import Geometry, project
from yolo11_fast.integration.loader.placing import BOX_AREA_SHARE, CUTMIX_LAYER, POLYGON_AREA_SHARE, Placed
from yolo11_fast.integration.loader.polygons import DENSE_POINTS, resampled, visible_boxes
from yolo11_fast.integration.loader.settings import Settings
from yolo11_fast.integration.loader.stages import Stages


class BoxLabels:
    """Boxes are (labels, 4), left, top, right and bottom, and keypoints (labels, points, 3), in a sample's pixels."""

    def __init__(
        self, placed: Placed, geometry: Geometry, stages: Stages, settings: Settings, size: tuple[int, int]
    ) -> None:
        self._stages, self._settings, self._size = stages, settings, np.array(size)
        self._has_polygons = bool(placed.polygons)
        layers, boxes, kept = placed.tiles // 4, placed.warped, placed.is_shown
        if placed.polygons and kept.any():
            boxes[:, kept] = self._around_polygons(placed, np.flatnonzero(kept), size)
        least_share = POLYGON_AREA_SHARE if placed.polygons else BOX_AREA_SHARE
        kept &= stages.warp.box_candidates(placed.clamped * geometry.scales[layers], boxes, area_thr=least_share)
        self._layers, self._classes, self._boxes = layers[kept], placed.classes[kept], boxes.T[kept]
        self._keypoints = (
            self._warped_keypoints(placed, kept) if stages.format.return_keypoint and placed.used else None
        )
        self._is_kept = self._layers % settings.layer_count != CUTMIX_LAYER
        self._from_host: list[tuple[np.ndarray, np.ndarray, np.ndarray, Any]] = []

    def _around_polygons(self, placed: Placed, shown: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Resampling adds no bend to a polygon unless it is clamped."""
        outlines = [placed.polygons[index] for index in shown.tolist()]
        for index in np.flatnonzero(placed.is_clamped[shown]).tolist():
            outlines[index] = resampled([outlines[index]], DENSE_POINTS, keeps_vertices=True)[0]
        lengths = np.array([len(outline) for outline in outlines])

        def per_vertex(values: np.ndarray) -> np.ndarray:
            return np.repeat(values[..., shown], lengths, axis=-1)

        vertices = np.concatenate(outlines).T * per_vertex(placed.extents) + per_vertex(placed.corners)
        vertices = np.minimum(np.maximum(vertices, per_vertex(placed.lowest)), per_vertex(placed.highest))
        return visible_boxes(project(per_vertex(placed.matrices), *vertices), lengths, size)

    def _warped_keypoints(self, placed: Placed, kept: np.ndarray) -> np.ndarray:
        keypoints = np.concatenate([label["keypoints"] for label in placed.used], dtype=np.float64)[kept]
        keypoints[..., :2] = keypoints[..., :2] * placed.extents.T[kept, None] + placed.corners.T[kept, None]
        self._confine(keypoints, placed.lowest[kept, None, None], placed.highest[kept, None, None])
        keypoints[..., :2] = project(placed.matrices[..., kept], *keypoints.T[:2]).T
        self._confine(keypoints, 0, self._size, always_hides=True)
        return keypoints

    def _confine(self, keypoints: np.ndarray, lowest: Any, highest: Any, *, always_hides: bool = False) -> None:
        inside, facts = keypoints[..., :2].clip(lowest, highest), self._settings.facts
        if always_hides or facts.hides_outer_keypoints:
            keypoints[(inside != keypoints[..., :2]).any(-1), 2] = 0
        if facts.clamps_outer_keypoints:
            keypoints[..., :2] = inside

    def _rows(self, sample: int) -> np.ndarray:
        base = sample * self._settings.layer_count
        return np.searchsorted(self._layers, [base, base + CUTMIX_LAYER, base + CUTMIX_LAYER + 1])

    def for_cutmix(self, sample: int) -> tuple[np.ndarray, np.ndarray, bool]:
        """The boxes that the sample has so far, those of its cutmix layer, and whether labels are polygons."""
        first, first_brought, end = self._rows(sample)
        return self._boxes[first:first_brought], self._boxes[first_brought:end], self._has_polygons

    def bring(self, sample: int, chosen: np.ndarray, area: np.ndarray) -> None:
        """Keep these labels of the sample's cutmix layer, within `area`."""
        rows = slice(*self._rows(sample)[1:])
        self._is_kept[rows] = chosen
        self._boxes[rows] = self._boxes[rows].clip(area[[0, 1, 0, 1]], area[[2, 3, 2, 3]])
        if self._keypoints is not None:
            self._confine(self._keypoints[rows], area[:2], area[2:])

    def add(self, sample: int, classes: np.ndarray, instances: Any) -> None:
        """The labels of a sample that has no layer."""
        self._from_host.append((np.full(len(classes), sample), classes.ravel(), instances.bboxes, instances.keypoints))

    def formatted(self, switches: np.ndarray) -> dict[str, np.ndarray]:
        """The entries of stock's batch, after the flips."""
        kept, parts = self._is_kept, self._from_host
        keypoints = None if self._keypoints is None else self._keypoints[kept]
        own = (self._layers[kept] // self._settings.layer_count, self._classes[kept], self._boxes[kept], keypoints)
        order = np.argsort(np.concatenate([part[0] for part in (own, *parts)]), kind="stable")

        def joined(field: int) -> np.ndarray:
            return np.concatenate([part[field] for part in (own, *parts) if part[field] is not None])[order]

        samples, corners = joined(0), joined(2).reshape(-1, 2, 2) / self._size
        flips, centres = switches[samples, :2], corners.mean(1)
        arrays = {"batch_idx": samples, "cls": joined(1)[:, None]}
        arrays["bboxes"] = np.hstack((np.where(flips, 1 - centres, centres), corners[:, 1] - corners[:, 0]))
        if self._stages.format.return_keypoint:
            arrays["keypoints"] = self._flipped(joined(3), flips)
        return {name: array.astype(np.float32) for name, array in arrays.items()}

    def _flipped(self, keypoints: np.ndarray, flips: np.ndarray) -> np.ndarray:
        keypoints[..., :2] /= self._size
        for axis, flip in ((1, self._stages.flip_y), (0, self._stages.flip_x)):
            if len(rows := np.flatnonzero(flips[:, axis])):
                keypoints[rows, :, axis] = 1 - keypoints[rows, :, axis]
                if flip.flip_idx is not None and (axis == 0 or self._settings.facts.vertical_flip_swaps_keypoints):
                    keypoints[rows] = keypoints[rows][:, flip.flip_idx]
        return keypoints
