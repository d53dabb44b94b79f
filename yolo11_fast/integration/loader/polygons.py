"""The boxes around the visible parts of many polygons at once."""

import numpy as np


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
