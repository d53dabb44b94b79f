"""Resamples polygons as the data set does, and finds the boxes around the visible parts of many at once."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

# The data set resamples each polygon to this many points, which decides where one that is clamped bends.
DENSE_POINTS, ORIENTED_POINTS = 1000, 100


def resampled(polygons: Sequence[np.ndarray], count: int, keeps_vertices: bool) -> np.ndarray:
    """(polygons, count, 2) in fp32. Each polygon has fewer than `count` vertices."""
    points = np.empty((len(polygons), count), np.complex64)
    for index, polygon in enumerate(polygons):
        places, vertices, closed = _places(len(polygon), count, keeps_vertices)
        points[index] = np.interp(places, vertices, polygon.astype(np.float64, order="C").view(complex)[closed, 0])
    return points.view(np.float32).reshape(-1, count, 2)


@lru_cache(maxsize=2048)
def _places(length: int, count: int, keeps_vertices: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where the points lie along a closed outline, on a scale on which vertex i lies at i."""
    vertices = np.arange(length + 1.0)
    kept = vertices if keeps_vertices and len(vertices) < count else vertices[:0]
    places = np.sort(np.concatenate((kept, np.linspace(0, length, count - len(kept)))))
    return places, vertices, np.arange(length + 1) % length


def visible_boxes(points: np.ndarray, lengths: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Left, top, right and bottom, (4, polygons), of what lies between the origin and `size`; zeros if nothing does.

    `points` is (2, vertices), polygon after polygon. The visible part is spanned by the vertices in the frame, the
    points where edges cross the frame, and the frame's corners that the polygon covers.
    """
    ends = np.cumsum(lengths)
    starts = ends - lengths
    inside = (points[0] >= 0) & (points[0] <= size[0]) & (points[1] >= 0) & (points[1] <= size[1])
    low = np.minimum.reduceat(np.where(inside, points, np.inf), starts, axis=1)
    high = np.maximum.reduceat(np.where(inside, points, -np.inf), starts, axis=1)

    following = np.roll(points, -1, axis=1)
    following[:, ends - 1] = points[:, starts]
    for axis, other in ((0, 1), (1, 0)):
        for line in (0, size[axis]):
            edges = np.flatnonzero((points[axis] < line) != (following[axis] < line))
            start, step = points[:, edges], following[:, edges] - points[:, edges]
            places = start[other] + (line - start[axis]) / step[axis] * step[other]
            polygons = np.searchsorted(ends, edges, side="right")
            # Along the line, a polygon covers the stretches between its first and second crossing, third and fourth…
            order = np.lexsort((places, polygons))
            entries, exits = places[order].reshape(-1, 2).T
            shown = (exits >= 0) & (entries <= size[other])
            polygons = polygons[order[::2]][shown]
            np.minimum.at(low[other], polygons, np.maximum(entries[shown], 0))
            np.maximum.at(high[other], polygons, np.minimum(exits[shown], size[other]))
            low[axis, polygons] = np.minimum(low[axis, polygons], line)
            high[axis, polygons] = np.maximum(high[axis, polygons], line)
    return np.where(np.isfinite(low[0]), np.concatenate((low, high)), 0)
