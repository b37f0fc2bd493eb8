"""Paint the intact town: streets, and on each lot a house, a pond, a wood or a solar array."""

from itertools import product

import numpy as np
import shapely
from shapely import Polygon, box

from skymend.town.canvas import Canvas

BLOCK_M = 64.0, 48.0
"""Between street centres. Half a street runs along each edge of the town, so that its image tiles seamlessly."""
_KERB_M = 3.8
_VERGE_M = 5.0
_ROOF_COLOURS = (190, 98, 68), (166, 78, 62), (112, 124, 142), (204, 132, 86), (150, 156, 162), (140, 92, 80)
_CAR_COLOURS = (232, 234, 236), (176, 40, 44), (44, 84, 150), (190, 196, 202), (226, 184, 60)


def paint_town(canvas: Canvas, blocks: tuple[int, int], solar: bool) -> None:
    corners = [(x * BLOCK_M[0], y * BLOCK_M[1]) for x, y in product(range(blocks[0]), range(blocks[1]))]
    lots = [lot for corner in corners for lot in _paint_block(canvas, *corner)]
    painters = [
        _paint_house,
        _paint_house,
        _paint_pond,
        _paint_solar_array if solar else _paint_house,
        _paint_house,
        _paint_wood,
        _paint_house,
        _paint_park,
    ]
    for index, lot_index in enumerate(canvas.rng.permutation(len(lots))):
        painters[index % len(painters)](canvas, lots[lot_index])


def _paint_block(canvas: Canvas, left: float, top: float) -> list[Polygon]:
    """Paint a block's streets and grass, and return its four lots."""
    right = left + BLOCK_M[0]
    bottom = top + BLOCK_M[1]
    block = box(left, top, right, bottom)
    pavement = block.buffer(-_KERB_M - 3).buffer(3)
    grass = block.buffer(-_VERGE_M - 1.8).buffer(1.8)
    canvas.fill_shape(block, (104, 106, 112), "road", grain=[(0.05, 0.035), (1.6, 0.016)])
    canvas.fill_shape(pavement, (192, 188, 178), grain=[(0.05, 0.025)])
    joints = np.concatenate([_make_hatching(block, 1.5, 0), _make_hatching(block, 1.5, 1)])
    canvas.draw_lines(pavement, joints, 0.05, (120, 118, 112), 0.3)
    dashes = [box(x, y - 0.09, x + 2, y + 0.09) for x in np.arange(left + 9, right - 9, 4) for y in (top, bottom)]
    dashes += [box(x - 0.09, y, x + 0.09, y + 2) for y in np.arange(top + 9, bottom - 9, 4) for x in (left, right)]
    dashes += [
        box(left + 5.6, y, left + 8, y + 0.5) for edge in (top, bottom - 3.5) for y in edge + np.arange(0.25, 3.5)
    ]
    for dash in dashes:
        canvas.fill_shape(dash, (236, 234, 222), opacity=0.9)
    for y in (top + 2.6, bottom - 2.6):
        _paint_car(canvas, canvas.rng.uniform(left + 12, right - 12), y)

    x = (left + right) / 2 + canvas.rng.uniform(-2, 2)
    y = (top + bottom) / 2
    lots = [grass & box(x, y, far_x, far_y) for far_x in (left, right) for far_y in (top, bottom)]
    for lot in lots:
        green = np.array([112, 146, 74]) + canvas.rng.uniform(-1, 1, 3) * (8, 5, 4)
        canvas.fill_shape(lot, green, "lawn", grain=[(0.06, 0.06), (0.4, 0.02), (1.6, 0.03)])
        canvas.draw_lines(lot, _make_hatching(lot, 1.8, int(canvas.rng.integers(2))), 0.9, (190, 220, 130), 0.08)
    return lots


def _paint_house(canvas: Canvas, lot: Polygon) -> None:
    rng = canvas.rng
    left, top, right, bottom = lot.bounds
    width = rng.uniform(13, 16)
    depth = rng.uniform(10.5, 12.5)
    x = rng.choice([left + 2, right - width - 2])
    y = rng.uniform(top + 2.5, bottom - depth - 2.5)
    street_y = top if top % BLOCK_M[1] < BLOCK_M[1] / 4 else bottom
    drive = x + rng.uniform(1, width - 4)
    canvas.fill_shape(box(drive, y + depth / 2, drive + 2.8, street_y), (186, 182, 172), "road", grain=[(0.05, 0.03)])

    roof = box(x, y, x + width, y + depth)
    canvas.cast_shadow(roof, 5)
    colour = np.array(_ROOF_COLOURS[rng.integers(len(_ROOF_COLOURS))]) + rng.uniform(-8, 8, 3)
    hip = rng.choice([0.02, depth / 2.4, depth / 2.1])
    west = x + hip, y + depth / 2
    east = x + width - hip, y + depth / 2
    nw = x, y
    ne = x + width, y
    se = x + width, y + depth
    sw = x, y + depth
    slopes = (
        ([nw, ne, east, west], 1.1, 1),
        ([sw, se, east, west], 0.84, 1),
        ([nw, sw, west], 1.18, 0),
        ([ne, se, east], 0.74, 0),
    )
    for corners, brightness, axis in slopes:
        slope = Polygon(corners)
        canvas.fill_shape(slope, colour * brightness, "roof", grain=[(0.12, 0.03), (1.6, 0.015)])
        canvas.draw_lines(slope, _make_hatching(slope, 0.42, axis), 0.05, colour * 0.45, 0.35)
        canvas.draw_lines(slope, _make_hatching(slope, 0.32, 1 - axis), 0.05, colour * 0.6, 0.14)
    ridges = [(west, east), (nw, west), (sw, west), (ne, east), (se, east), (nw, ne), (sw, se)]
    canvas.draw_lines(roof, ridges, 0.18, colour * 1.2 + 14, 0.75)
    chimney = shapely.Point(rng.choice([x + 1.6, x + width - 1.6]), y + depth / 2 - 1).buffer(0.4, cap_style="square")
    canvas.cast_shadow(chimney, 1.2)
    canvas.fill_shape(chimney, (206, 198, 186), clutter=True)
    _plant_trees(canvas, lot, 2, (1.0, 2.0))


def _paint_park(canvas: Canvas, lot: Polygon) -> None:
    _plant_trees(canvas, lot, 2, (1.8, 2.8))


def _paint_wood(canvas: Canvas, lot: Polygon) -> None:
    floor = lot.buffer(-3).buffer(1.8)
    canvas.fill_shape(floor, (38, 66, 38), "other", grain=[(0.4, 0.15)])
    left, top, right, bottom = floor.buffer(-1.4).bounds
    positions = np.array(list(product(np.linspace(left, right, 7), np.linspace(top, bottom, 5))))
    for position in canvas.rng.permutation(positions + canvas.rng.normal(0, 0.5, positions.shape)):
        _paint_tree(canvas, position, canvas.rng.uniform(1.9, 2.7))


def _paint_pond(canvas: Canvas, lot: Polygon) -> None:
    centre = lot.centroid.coords[0]
    water = shapely.transform(canvas.make_blob((0, 0), 1, 0.14), lambda xy: xy * (11, 7.2) + centre) & lot.buffer(-1.2)
    water = water.buffer(-2).buffer(2)
    canvas.fill_shape(water.buffer(0.45), (70, 104, 62), "other", grain=[(0.12, 0.18)])
    for inset_m, colour in enumerate([(84, 140, 146), (66, 126, 144), (56, 114, 140), (50, 106, 136)]):
        canvas.fill_shape(water.buffer(-0.6 * inset_m), colour, grain=[(0.12, 0.02), (1.6, 0.02)])
    _plant_trees(canvas, lot, 3, (1.0, 1.8))


def _paint_solar_array(canvas: Canvas, lot: Polygon) -> None:
    yard = lot.envelope.buffer(-1.2)
    canvas.fill_shape(yard, (176, 172, 160), "solar", grain=[(0.06, 0.07)])
    left, top, right, bottom = yard.buffer(-0.6).bounds
    for y in np.arange(top, bottom - 2, 2.65):
        row = box(left, y, right, y + 2)
        canvas.cast_shadow(row, 1.5)
        canvas.fill_shape(row, (32, 54, 112), grain=[(1.6, 0.07)])
        canvas.draw_lines(
            row, np.concatenate([_make_hatching(row, 1, 0), _make_hatching(row, 1, 1)]), 0.05, (200, 214, 236), 0.7
        )


def _plant_trees(canvas: Canvas, lot: Polygon, count: int, radii_m: tuple[float, float]) -> None:
    for _ in range(12 * count):
        position = canvas.rng.uniform(lot.bounds[:2], lot.bounds[2:])
        radius_m = canvas.rng.uniform(*radii_m)
        is_near_edge = lot.exterior.distance(shapely.Point(position)) < radius_m + 1.5
        if count and is_near_edge and canvas.is_free(shapely.Point(position).buffer(radius_m + 0.3), "lawn"):
            _paint_tree(canvas, position, radius_m)
            count -= 1


def _paint_tree(canvas: Canvas, centre: np.ndarray, radius_m: float) -> None:
    crown = canvas.make_blob(centre, radius_m, 0.13)
    green = np.array([50, 92, 46]) + canvas.rng.uniform(-1, 1, 3) * (14, 10, 6)
    canvas.cast_shadow(crown, 2 * radius_m)
    canvas.fill_shape(crown, green * 0.85, "other", grain=[(0.12, 0.16), (0.4, 0.1)])
    for size, brightness in (0.74, 1.1), (0.42, 1.36):
        highlight = canvas.make_blob(centre - (1 - size) * 0.4 * radius_m, size * radius_m, 0.3)
        canvas.fill_shape(highlight, green * brightness, grain=[(0.12, 0.16), (0.4, 0.08)], opacity=0.75)


def _paint_car(canvas: Canvas, x: float, y: float) -> None:
    body = box(x - 1.7, y - 0.45, x + 1.7, y + 0.45).buffer(0.45)
    colour = _CAR_COLOURS[canvas.rng.integers(len(_CAR_COLOURS))]
    canvas.cast_shadow(body, 1.4)
    canvas.fill_shape(body, colour, clutter=True)
    canvas.fill_shape(box(x - 1.2, y - 0.45, x + 0.8, y + 0.45).buffer(0.28), (48, 62, 78))
    canvas.fill_shape(box(x - 0.9, y - 0.5, x + 0.25, y + 0.5).buffer(0.14), colour)


def _make_hatching(shape: Polygon, step_m: float, axis: int) -> np.ndarray:
    """Return [n, 2, 2] parallel segments across `shape`, one every `step_m` along `axis`."""
    low, high = np.reshape(shape.bounds, (2, 2))
    steps = np.arange(low[axis], high[axis] + 1e-6, step_m)
    segments = np.tile([low, high], (len(steps), 1, 1))
    segments[:, :, axis] = steps[:, None]
    return segments
