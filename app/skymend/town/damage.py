"""Paint holes in roofs, potholes in roads and bare patches in lawns."""

from itertools import cycle, islice

import numpy as np
import shapely
from shapely import Polygon

from skymend.town.canvas import OBJECTS, Canvas

_RADII_M = {"roof": (1.0, 2.5), "road": (0.8, 1.4), "lawn": (1.2, 3.0)}
_MAX_ATTEMPTS = 1500


def paint_damage(canvas: Canvas, count: int, gap_m: float) -> list[tuple[str, Polygon]]:
    """Paint up to `count` defects, each entirely on its object and at least `gap_m` from the others."""
    painters = {"roof": _paint_roof_hole, "road": _paint_pothole, "lawn": _paint_bare_patch}
    defects: list[tuple[str, Polygon]] = []
    for object_name in islice(cycle(painters), count):
        outline = _find_free_outline(
            canvas, object_name, shapely.MultiPolygon([outline for _, outline in defects]), gap_m
        )
        if outline:
            painters[object_name](canvas, outline)
            defects.append((object_name, outline))
    return defects


def _find_free_outline(
    canvas: Canvas, object_name: str, existing_outlines: shapely.MultiPolygon, gap_m: float
) -> Polygon | None:
    rng = canvas.rng
    clearance_m = 1.6 if object_name == "road" else 0.8  # Keeps potholes off the pavement.
    for row, column in rng.integers(canvas.object_map.shape, size=(_MAX_ATTEMPTS, 2)):
        if canvas.object_map[row, column] == OBJECTS.index(object_name):
            radius_m = rng.uniform(*_RADII_M[object_name])
            outline = canvas.make_blob(
                np.array([column, row]) * canvas.resolution_m, radius_m, 0.2, rng.uniform(1, 1.25)
            )
            is_clear = canvas.extent.buffer(-0.4).contains(outline) and not outline.dwithin(existing_outlines, gap_m)
            if is_clear and canvas.is_free(outline.buffer(clearance_m), object_name):
                return outline
    return None


def _paint_roof_hole(canvas: Canvas, outline: Polygon) -> None:
    canvas.fill_shape(outline, (74, 54, 44), grain=[(0.12, 0.3)])
    canvas.fill_shape(outline.buffer(-0.18), (30, 25, 25), grain=[(0.4, 0.25)])
    left, top, right, bottom = outline.bounds
    rafters = [((x, top), (x + canvas.rng.normal(0, 0.15), bottom)) for x in np.arange(left + 0.3, right, 0.7)]
    canvas.draw_lines(outline.buffer(-0.12), rafters, 0.1, (176, 138, 92), 0.85)


def _paint_pothole(canvas: Canvas, outline: Polygon) -> None:
    canvas.fill_shape(outline, (40, 38, 38), grain=[(0.12, 0.25)])
    canvas.fill_shape(outline.buffer(-0.22), (78, 62, 48), grain=[(0.06, 0.3), (0.4, 0.16)])


def _paint_bare_patch(canvas: Canvas, outline: Polygon) -> None:
    soil = np.array([168, 134, 92]) * canvas.rng.uniform(0.9, 1.08)
    canvas.fill_shape(outline, soil * (1, 1.06, 1), grain=[(0.06, 0.1), (0.4, 0.05)])
    canvas.fill_shape(outline.buffer(-0.3), soil * (0.94, 0.9, 0.9), grain=[(0.06, 0.08), (0.4, 0.07)], opacity=0.8)
