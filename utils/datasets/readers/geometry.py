"""The upright boxes around the shapes that labelling tools draw."""

import math
from collections.abc import Sequence

from repyolo.utils.datasets.labels import Box

Point = Sequence[float]


def between(left: float, top: float, right: float, bottom: float) -> Box:
    return left, top, right - left, bottom - top


def around(points: Sequence[Point]) -> Box:
    xs, ys = [float(point[0]) for point in points], [float(point[1]) for point in points]
    not_finite = 0 * sum(xs + ys)  # `min` and `max` would pass over a NaN
    return between(min(xs) + not_finite, min(ys), max(xs), max(ys))


def around_turned(box: Box, degrees: float, pivot: Point) -> Box:
    """Turned clockwise, as seen on the screen."""
    left, top, width, height = box
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    arms = [(x - pivot[0], y - pivot[1]) for x in (left, left + width) for y in (top, top + height)]
    return around([(pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos) for x, y in arms])


def around_ellipse(centre: Point, radii: Point, degrees: float = 0) -> Box:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(radii[0] * cos, radii[1] * sin), math.hypot(radii[0] * sin, radii[1] * cos)
    return centre[0] - across, centre[1] - down, 2 * across, 2 * down
