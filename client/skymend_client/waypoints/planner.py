"""Plan candidates, a route and sorties from flight logs. This module does no I/O."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import shapely
from scipy.spatial import KDTree

from skymend_client.flight_logs.track import Track
from skymend_client.missions.formats import MISSION_FORMATS
from skymend_client.missions.mission import Mission, Target
from skymend_client.waypoints.analysis import FlightAnalysis, analyze_flights
from skymend_client.waypoints.battery import Performance, estimate_performance
from skymend_client.waypoints.config import PLANNER
from skymend_client.waypoints.fence import MAX_FENCE_VERTICES, fit_fence
from skymend_client.waypoints.graph import RouteGraph
from skymend_client.waypoints.laps import merge_repeated_laps
from skymend_client.waypoints.options import PlanOptions
from skymend_client.waypoints.resampling import ResampledFlight
from skymend_client.waypoints.routes import Walk, connect_stops, follow_nodes, plan_tour
from skymend_client.waypoints.schedule import SortiesByFormat, schedule_sorties
from skymend_client.waypoints.simplification import Tolerance, simplify_line
from skymend_client.waypoints.site import Site, build_site
from skymend_client.waypoints.sorties import Dispatcher, Sortie
from skymend_client.waypoints.zones import build_exclusion_area, select_nearby_zones
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress


@dataclass(frozen=True, eq=False)
class Plan:
    options: PlanOptions
    site: Site
    analysis: FlightAnalysis
    candidates: np.ndarray
    """[n, 3] metres in `site.frame`."""
    route: np.ndarray
    """[n, 3] simplified, without the paths from and to home."""
    tolerance_m: float
    performance: Performance
    sorties: SortiesByFormat
    notes: list[str]
    """Warnings for the pilot."""

    @property
    def main_sorties(self) -> list[Sortie]:
        """The sorties of the `.plan` files. A format with a lower item limit may need more."""
        return self.sorties[MISSION_FORMATS[0]]


def plan_route(logs: list[Track], options: PlanOptions, progress: ProgressCallback = no_op_progress) -> Plan:
    if options.height_m and options.height_m > options.max_height_m:
        raise InputError(
            f"--height must not exceed the limit of {options.max_height_m:g} m, got {options.height_m:g}. "
            "If you are authorised to fly higher, pass --max-height",
            code="mission_above_height_limit",
        )
    site = build_site(logs, options)
    analysis = analyze_flights(site.flights, options, progress)
    warnings = [*site.warnings, *analysis.warnings]
    candidates, *lines = _apply_height_limits(analysis, site, options, warnings)
    tolerance_m = options.tolerance_m or _estimate_tolerance_m(lines[0], options.cell_m)
    tolerance = Tolerance(tolerance_m, options.tolerance_m or PLANNER.default_tolerance_m)
    options = replace(options, no_fly=select_nearby_zones(options.no_fly, site.frame, np.vstack(lines)))

    # The mission may deviate from the flown line by the tolerance, and the drone from it by half the GPS error.
    no_fly = build_exclusion_area(options.no_fly, site.frame, tolerance_m + options.cell_m / 2)
    log_gaps = shapely.MultiPoint(analysis.gap_points).buffer(0.1)
    graph = RouteGraph(lines, analysis.home, options.cell_m, no_fly | log_gaps)
    if not graph.is_reachable[graph.lines[0]].any() or no_fly.intersects(shapely.Point(graph.points[graph.home_node])):
        raise InputError(
            "a no-fly zone covers the take-off point or the only path from it. Check the --no-fly file",
            code="no_fly_covers_home",
        )
    walk = _plan_walk(graph, site, options, tolerance_m, warnings)
    route, _ = simplify_line(graph.points[walk.nodes], tolerance, np.array(list(walk.stops), int))

    performance = estimate_performance(site.flights, options)
    if options.land_at_end:
        _check_landing_site(site.flights, graph.points[walk.nodes[-1]], options.cell_m)
    home_altitude_m = _estimate_home_altitude_m(analysis.home_flight, site)
    autopilot = options.autopilot or analysis.home_flight.track.autopilot or "px4"
    template = Mission("", (), 0, site.heights_above, home_altitude_m, options.land_at_end, autopilot=autopilot)
    dispatcher = Dispatcher(graph, walk, site.frame, performance, tolerance, template)
    sorties = _add_fence(schedule_sorties(dispatcher, route, options, warnings), site, options, warnings)
    if site.heights_above == "take-off" and analysis.home_flight.positions[0, 2] > PLANNER.max_ground_height_m:
        warnings.append(
            "The log starts in the air, so it does not show the take-off. Launch where that flight did, since the "
            "heights are measured from there, and check the straight path to the first waypoint"
        )
    return Plan(options, site, analysis, candidates, route, tolerance_m, performance, sorties, warnings)


def _add_fence(sorties: SortiesByFormat, site: Site, options: PlanOptions, warnings: list[str]) -> SortiesByFormat:
    paths = [sortie.points for sortie in sorties[MISSION_FORMATS[0]]]
    fence, omitted_count = fit_fence(options.no_fly, site.frame, paths)
    if omitted_count:
        warnings.append(
            f"A geofence of {MAX_FENCE_VERTICES} vertices cannot hold the {omitted_count} farthest of the "
            f"{len(options.no_fly)} no-fly zones. The missions avoid them all"
        )
    return {
        mission_format: [replace(sortie, mission=replace(sortie.mission, no_fly=fence)) for sortie in format_sorties]
        for mission_format, format_sorties in sorties.items()
    }


def _apply_height_limits(
    analysis: FlightAnalysis, site: Site, options: PlanOptions, warnings: list[str]
) -> list[np.ndarray]:
    """Return copies of the candidates and then the lines, raised to `options.height_m` and clear of the ground."""
    if options.height_m is None and not analysis.lines[0][:, 2].any():
        raise InputError(
            "the flights along this route logged no heights. Pass --height METRES above take-off",
            code="route_no_heights",
        )
    if options.height_m and (max_height_m := analysis.lines[0][:, 2].max()) > options.height_m + 1:
        warnings.append(
            f"The logs flew at up to {max_height_m:.0f} m, so the mission stays above --height where they did"
        )
    candidates = analysis.candidates.copy()
    lines = [line.copy() for line in analysis.lines]
    if site.heights_above == "take-off":  # Altitudes above sea level already include a larger margin.
        if not analysis.is_averaged:
            for line in lines:
                line[:, 2] += PLANNER.single_flight_margin_m
        for points in (candidates, *lines):
            points[:, 2] = points[:, 2].clip(options.height_m or PLANNER.min_height_m)
    return [candidates, *lines]


def _estimate_tolerance_m(route: np.ndarray, cell_m: float) -> float:
    """Return a quarter of the spacing of close lanes, so that simplification cannot merge them, or the default."""
    default_m = PLANNER.default_tolerance_m
    distances, neighbours = KDTree(route[:, :2]).query(route[:, :2], 12, distance_upper_bound=4 * default_m)
    is_other_lane = abs(neighbours - np.arange(len(route))[:, None]) > 4 + 16 / cell_m
    spacings = np.where(is_other_lane, distances, np.inf).min(axis=1)
    spacings = spacings[(spacings > 0.4 * cell_m) & np.isfinite(spacings)]
    return round(max(0.5, float(np.median(spacings)) / 4), 1) if len(spacings) > len(route) / 3 else default_m


def _plan_walk(graph: RouteGraph, site: Site, options: PlanOptions, tolerance_m: float, warnings: list[str]) -> Walk:
    if not options.via and not options.targets:
        if unreachable_m := (~graph.is_reachable[graph.lines[0]]).sum() * options.cell_m / 2:
            obstacle = "a no-fly zone" if options.no_fly else "a gap in the log, where the flown path is unknown"
            warnings.append(f"Left out: {unreachable_m:.0f} m of the route in or behind {obstacle}")
        return merge_repeated_laps(graph, follow_nodes(graph, graph.lines[0]), min(options.cell_m, 2.5 * tolerance_m))

    targets = list(options.targets) or [Target(f"--via {lat:g},{lon:g}", lat, lon) for lat, lon in options.via]
    positions = site.frame.to_metres([target.lat for target in targets], [target.lon for target in targets])
    distances, nodes = graph.find_nearest_nodes(positions)
    heights = graph.points[nodes, 2] * (site.heights_above == "take-off" and bool(options.targets))
    reach_m = np.maximum(1.5 * heights, PLANNER.min_default_reach_m) if options.reach_m is None else options.reach_m
    if (far_indices := np.flatnonzero(distances > reach_m)).size:
        far_names = ", ".join(f"{targets[index].name} ({distances[index]:,.0f} m)" for index in far_indices[:8])
        far_names += f" and {len(far_indices) - 8} more" * (len(far_indices) > 8)
        if options.via or len(far_indices) == len(targets):
            raise InputError(
                f"no flown path{' outside the no-fly zones' * bool(options.no_fly)} leads near {far_names}. "
                "Check the positions, or allow the distance with --reach METRES",
                code="targets_out_of_reach",
            )
        warnings.append(f"Left out, since no flown path leads near them (--reach allows more): {far_names}")
    if options.via:
        via_nodes = [graph.home_node] * (len(nodes) == 1) + nodes.tolist()
        return connect_stops(graph, [(node, ()) for node in via_nodes])
    is_near = distances <= reach_m
    return plan_tour(graph, list(compress(targets, is_near)), nodes[is_near])


def _check_landing_site(flights: list[ResampledFlight], route_end: np.ndarray, cell_m: float) -> None:
    landings = np.array([flight.positions[-1] for flight in flights if flight.has_heights] or [[np.inf] * 3])
    is_near = np.linalg.norm(landings[:, :2] - route_end[:2], axis=1) < 2 * cell_m
    if not (is_near & (landings[:, 2] < route_end[2] - 2)).any():
        raise InputError(
            "no log lands at the route's end, so the ground there is unknown. Omit --land-at-end",
            code="route_no_landing",
        )


def _estimate_home_altitude_m(home_flight: ResampledFlight, site: Site) -> float | None:
    is_known = home_flight.track.altitude_reference == "sea level" and site.heights_above == "take-off"
    return home_flight.take_off_altitude_m if is_known and np.isfinite(home_flight.take_off_altitude_m) else None
