"""Check a mission's vertical clearance above a map. Space that the photos did not observe is never assumed free."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise

import cv2
import numpy as np
import shapely
from scipy.spatial import KDTree

from skymend_client.mapping.core.rasters import Grid, read_heights
from skymend_client.mapping.core.storage import DTM_FILE, Map
from skymend_client.missions.mission import Mission
from skymend_client.utils.validation import validate_range
from skymend_common.utils.errors import InputError

LATERAL_MARGIN_M = 5.0
"""Obstacles within this distance of the route count, to allow for GPS error."""
_MAX_CELL_COUNT = 4e6
_MAX_ROUTE_DISTANCE_M = 50_000.0


@dataclass(frozen=True)
class ClearanceConfig:
    """Settings of the obstacle map, tuned on the Brighton Beach survey and on generated towns with trees.

    A `fraction` is relative to the height of the mapping flight.
    """

    min_cell_size_m: float = 0.5
    home_radius_m: float = 3.0
    overflown_margin_fraction: float = 0.25
    """The mapping flight is assumed to have passed above everything within this distance of its path."""
    unbounded_gap_fraction: float = 0.1
    """A surface this close to the cameras, such as a tower that they orbit, may continue above them."""
    surface_preference_m: float = 2.0
    """The ceiling is about a voxel above even a well-measured surface, so within this the surface is reported."""


_CONFIG = ClearanceConfig()


class HeightSource(IntEnum):
    """The origin of an obstacle's height, from the most reliable."""

    SURFACE = 0
    CEILING = 1
    NONE = 2


@dataclass(frozen=True)
class LegClearance:
    """The point of minimum clearance between two waypoints."""

    mission_name: str
    number: int
    coordinates: str
    clearance_m: float
    """Minus infinity if an obstacle's height is unbounded."""
    max_obstacle_height_m: float
    """Along the whole leg, above take-off."""
    height_source: HeightSource

    def __str__(self) -> str:
        return f"leg {self.number} of {self.mission_name}"


class ObstacleMap:
    """An upper bound on the altitude of obstacles in each cell of a map."""

    def __init__(self, site_map: Map) -> None:
        site_map.require_scale("a clearance check")
        self._map = site_map
        self._terrain = site_map.terrain()
        camera_positions = np.reshape([view.position for view in site_map.views], (-1, 3))
        flight_height_m = 0.0
        if len(camera_positions):
            camera_heights_m = camera_positions[:, 2] - self._terrain.sample_heights(camera_positions)
            flight_height_m = max(0.0, float(np.median(camera_heights_m)))
        overflown_area = shapely.union_all(shapely.buffer(shapely.points(camera_positions[:, :2]), flight_height_m))
        overflown_area = overflown_area.buffer((_CONFIG.overflown_margin_fraction - 1) * flight_height_m)
        low, high = np.reshape(shapely.box(*site_map.grid.bounds).union(overflown_area).bounds, (2, 2))
        cell_size = max(_CONFIG.min_cell_size_m, site_map.grid.cell_size)
        # The margin of unknown cells keeps routes away from the edge.
        self.grid = grid = Grid.from_bounds(low, high, cell_size).limit_cell_count(_MAX_CELL_COUNT).add_margin(1)
        kernel_side = 2 * math.ceil(LATERAL_MARGIN_M / grid.cell_size) + 1
        self._margin_kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (kernel_side, kernel_side))
        surface = site_map.heights(grid, "max")
        ceiling = site_map.ceiling(grid)
        flight_level = _compute_flight_level(grid, overflown_area, camera_positions)
        flight_level[surface > flight_level - _CONFIG.unbounded_gap_fraction * flight_height_m] = np.inf
        assumed = np.where(np.isnan(ceiling), flight_level, np.nan)
        self.max_altitudes = np.stack([self.dilate_heights(layer) for layer in (surface, ceiling, assumed)])
        """[HeightSource, rows, columns]: the maximum within `LATERAL_MARGIN_M`. inf is unbounded, and -inf no data."""

    def get_home_altitude_m(self, lat: float, lon: float) -> float | None:
        """Return the terrain's altitude at `lat`, `lon`, or None if the map lacks it."""
        position = self._map.site.to_metres(lat, lon)
        radius_m = _CONFIG.home_radius_m
        window = Grid.from_bounds(position - radius_m, position + radius_m, self.grid.cell_size)
        altitudes_m = read_heights(self._map.folder / DTM_FILE, self._map.site, window)
        return float(np.nanmedian(altitudes_m)) if np.isfinite(altitudes_m).any() else None

    @property
    def min_ground_altitude_m(self) -> float:
        """The lower of the map's lowest terrain and the mapping flight's take-off point."""
        terrain_m = float(np.nanpercentile(self._terrain.measured_heights, 1))
        take_off_m = self._map.record.take_off_altitude_m
        return terrain_m if take_off_m is None else min(terrain_m, take_off_m)

    def measure_legs(
        self, mission: Mission, home_altitude_m: float, tallest_m: float | None = None
    ) -> Iterator[LegClearance]:
        """Yield each leg's clearance. `tallest_m`, above home, replaces the assumed height of unobserved obstacles."""
        lat, lon, height_m = np.array([(point.lat, point.lon, point.height_m) for point in mission.waypoints]).T
        vertices = np.column_stack([self._map.site.to_metres(lat, lon), height_m])
        for number, (start, end) in enumerate(pairwise(vertices if len(vertices) > 1 else [*vertices] * 2), 1):
            points = np.linspace(start, end, int(2 * math.dist(start[:2], end[:2]) / self.grid.cell_size) + 2)
            cells = np.floor(self.grid.to_pixels(points)).astype(int)
            columns, rows = cells.clip(0, np.subtract(self.grid.shape[::-1], 1)).T
            obstacle_heights_m = self.max_altitudes[:, rows, columns] - home_altitude_m
            assumed_heights_m = obstacle_heights_m[HeightSource.NONE]  # a view
            assumed_heights_m[(cells[:, 0] != columns) | (cells[:, 1] != rows)] = np.inf
            if tallest_m is not None:
                assumed_heights_m[assumed_heights_m > -np.inf] = tallest_m
            clearances_m = points[:, 2] - obstacle_heights_m
            source = HeightSource(int(np.argmin(clearances_m.min(axis=1) - (_CONFIG.surface_preference_m, 0, 0))))
            coordinates = "{:.6f}, {:.6f}".format(*self._map.site.to_degrees(points[clearances_m[source].argmin()]))
            yield LegClearance(
                mission.name, number, coordinates, float(clearances_m.min()), float(obstacle_heights_m.max()), source
            )

    def dilate_heights(self, heights: np.ndarray) -> np.ndarray:
        """Return the maximum of `heights` within `LATERAL_MARGIN_M` of each cell, or -inf where all are NaN."""
        dilated = cv2.dilate(np.nan_to_num(heights, nan=-1e9, posinf=1e9).astype(np.float32), self._margin_kernel)
        return np.where(np.abs(dilated) < 1e8, dilated, np.copysign(np.float32(np.inf), dilated))


def _compute_flight_level(grid: Grid, overflown_area: shapely.Geometry, camera_positions: np.ndarray) -> np.ndarray:
    """Return, for each cell in `overflown_area`, the maximum altitude of the nearest cameras, and inf elsewhere."""
    flight_level = np.full(grid.shape, np.inf, np.float32)
    centres = grid.to_points(np.zeros(grid.shape))[..., :2]
    if (is_overflown := shapely.contains_xy(overflown_area, centres[..., 0], centres[..., 1])).any():
        tree = KDTree(camera_positions[:, :2])
        ranks = [*range(1, min(6, len(camera_positions)) + 1)]
        local_max_altitudes = camera_positions[tree.query(tree.data, ranks)[1], 2].max(axis=1)
        flight_level[is_overflown] = local_max_altitudes[tree.query(centres[is_overflown])[1]]
    return flight_level


def check_missions(
    site_map: Map, missions: Iterable[Mission], min_clearance_m: float, tallest_m: float | None = None
) -> tuple[float, list[str]]:
    """Return the minimum clearance of `missions`, and warnings for the pilot.

    Raise `InputError` if it is below `min_clearance_m`. `tallest_m` is the user's upper bound, above take-off, on the
    obstacles that the photos did not observe.
    """
    validate_range("--clearance", min_clearance_m, ge=0, lt=1000)
    validate_range("--tallest", tallest_m, ge=0, lt=1000)
    obstacles = ObstacleMap(site_map)
    warnings = []
    legs: list[LegClearance] = []
    for mission in missions:
        if mission.heights_above != "take-off":
            raise InputError(
                "the logs' altitudes and the map's may have different vertical datums. Pass --home-altitude",
                code="clearance_datum_unknown",
            )
        positions = site_map.site.to_metres(*np.array([(point.lat, point.lon) for point in mission.waypoints]).T)
        if not np.abs(positions).max() < _MAX_ROUTE_DISTANCE_M:
            raise InputError(
                f"{site_map.folder} has no heights under this route. Give this site's map", code="clearance_other_site"
            )
        home = mission.waypoints[0]
        if (home_altitude_m := obstacles.get_home_altitude_m(home.lat, home.lon)) is None:
            home_altitude_m = obstacles.min_ground_altitude_m
            warnings = ["The map has no ground at home, so the check assumes that home is as low as its lowest ground"]
        legs += obstacles.measure_legs(mission, home_altitude_m, tallest_m)
    worst_leg = min(legs, key=lambda leg: leg.clearance_m)
    if worst_leg.clearance_m < min_clearance_m:
        max_obstacle_height_m = max(leg.max_obstacle_height_m for leg in legs)
        raise _make_clearance_error(site_map, worst_leg, max_obstacle_height_m, min_clearance_m, tallest_m)
    warnings.append(
        f"The minimum clearance is {worst_leg.clearance_m:.1f} m, at {worst_leg.coordinates}. "
        "A map misses wires, masts and bare trees"
    )
    return round(worst_leg.clearance_m, 1), warnings


def _make_clearance_error(
    site_map: Map, leg: LegClearance, max_obstacle_height_m: float, min_clearance_m: float, tallest_m: float | None
) -> InputError:
    tallest_hint = "set --tallest to the maximum height of anything unmapped above take-off"
    if math.isinf(leg.clearance_m):
        return InputError(
            f"{leg} passes within {LATERAL_MARGIN_M:g} m of ground that the map does not cover, at {leg.coordinates}, "
            f"so no mission is written. Map the whole route, or {tallest_hint}",
            code="clearance_unmapped",
        )
    is_above = leg.clearance_m >= 0
    distance = f"only {leg.clearance_m:.1f} m above" if is_above else f"{-leg.clearance_m:.1f} m below"
    hint = f"a --clearance under {min_clearance_m:g} m"
    if leg.height_source == HeightSource.SURFACE:
        code = "clearance_surface"
        obstacle = "the surface" if is_above else "the top of the surface"
    elif leg.height_source == HeightSource.CEILING:
        code = "clearance_ceiling"
        obstacle = "the top of something that the photos cannot see through, such as a tree,"
    elif tallest_m is not None:
        code = "clearance_tallest"
        obstacle = "--tallest, over ground whose height was not measured,"
    else:
        code = "clearance_flight_level"
        obstacle = "the level of the mapping flight, which unmeasured trees may reach,"
        hint = tallest_hint
        if not site_map.has_ceiling:
            hint += ", or map the photos with this release, which outlines trees"
    safe_height_m = math.ceil(max_obstacle_height_m + min_clearance_m)
    return InputError(
        f"{leg} passes {distance} {obstacle} at {leg.coordinates}, so no mission is written. "
        f"Pass --height {safe_height_m}, or {hint}",
        code=code,
    )
