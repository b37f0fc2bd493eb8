"""Build the sorties for every mission format, and the warnings that the pilot needs about them."""

import contextlib
from dataclasses import replace
from functools import cache

import numpy as np

from skymend_client.missions.formats import MISSION_FORMATS, ItemCounter, MissionFormat
from skymend_client.waypoints.battery import Performance
from skymend_client.waypoints.launch_points import LAUNCH_SEPARATION_M
from skymend_client.waypoints.options import PlanOptions
from skymend_client.waypoints.routes import connect_stops, follow_nodes
from skymend_client.waypoints.sorties import DRONE_SEPARATION_M, Dispatcher, OutOfRangeError, Sortie
from skymend_common.utils.errors import InputError

SortiesByFormat = dict[MissionFormat, list[Sortie]]


def schedule_sorties(
    dispatcher: Dispatcher, route: np.ndarray, options: PlanOptions, warnings: list[str]
) -> SortiesByFormat:
    """Return the sorties of each format, and append to `warnings`."""
    try:
        sorties = _dispatch_formats(dispatcher, options)
    except OutOfRangeError:
        if dispatcher.performance.drain_percent_per_s or options.via or options.land_at_end:
            raise
        sorties = _dispatch_within_range(dispatcher, options, warnings)
    _check_height_limit(sorties[MISSION_FORMATS[0]], route, options.max_height_m, warnings)
    warnings += _list_warnings(sorties, dispatcher.performance)
    return sorties


def _dispatch_formats(dispatcher: Dispatcher, options: PlanOptions) -> SortiesByFormat:
    drone_spans = dispatcher.partition_walk(options.drones)
    performance = dispatcher.performance

    @cache
    def build_within_limits(speed_m_s: float, item_limit: int, item_counter: ItemCounter) -> list[Sortie]:
        if speed_m_s == performance.speed_m_s:
            return dispatcher.build_sorties(drone_spans, item_limit, item_counter)
        slower_dispatcher = replace(dispatcher, performance=replace(performance, speed_m_s=speed_m_s))
        with contextlib.suppress(OutOfRangeError):  # A format with a lower speed needs more battery.
            return slower_dispatcher.build_sorties(drone_spans, item_limit, item_counter)
        return []

    sorties = {
        mission_format: build_within_limits(
            min(performance.speed_m_s, mission_format.max_speed_m_s),
            min(options.max_items or mission_format.default_item_limit, mission_format.max_item_limit),
            mission_format.item_counter,
        )
        for mission_format in MISSION_FORMATS
        if dispatcher.template.heights_above == "take-off" or not mission_format.needs_take_off_heights
    }
    if not sorties[MISSION_FORMATS[0]]:
        raise InputError(
            "the path out and back alone exceeds the item limit. Raise --max-items or --tolerance",
            code="mission_too_many_items",
        )
    return sorties


def _dispatch_within_range(dispatcher: Dispatcher, options: PlanOptions, warnings: list[str]) -> SortiesByFormat:
    """Reduce the range until the sorties fit an assumed endurance, and warn that the true one is needed."""
    graph = dispatcher.graph
    walk = dispatcher.walk
    performance = dispatcher.performance
    for range_m in performance.budget_s * performance.speed_m_s / 2 * 0.85 ** np.arange(1, 20):
        graph.limit_range(range_m)
        is_reachable = graph.is_reachable[walk.nodes]
        stops = [(int(walk.nodes[index]), targets) for index, targets in walk.stops.items() if is_reachable[index]]
        if not (stops if walk.is_tour else is_reachable.any()):
            break
        shorter_walk = connect_stops(graph, stops) if walk.is_tour else follow_nodes(graph, walk.nodes)
        with contextlib.suppress(OutOfRangeError):
            sorties = _dispatch_formats(replace(dispatcher, walk=shorter_walk), options)
            warnings.append(
                f"Left out of the missions: everything over {range_m:,.0f} m of flight from home. The logs contain no "
                f"battery data, so a sortie is limited to {performance.budget_s / 60:.0f} minutes. "
                "Pass --endurance MINUTES to allow more"
            )
            return sorties
    raise InputError(
        "the route may exceed the battery's range, and the logs contain no battery data. Pass --endurance MINUTES",
        code="battery_endurance_unknown",
    )


def _check_height_limit(sorties: list[Sortie], route: np.ndarray, limit_m: float, warnings: list[str]) -> None:
    """Raise `InputError` if the vertical separation of the drones takes one above `limit_m`.

    Logs above it give a warning, since the limit is above the ground, which may rise from the take-off point.
    """
    max_height_m = max(sortie.points[:, 2].max() for sortie in sorties)
    if sorties[0].mission.heights_above != "take-off" or round(max_height_m) <= limit_m:
        return
    if _count_drones(sorties) > 1 and max_height_m > route[:, 2].max() + 1:
        raise InputError(
            f"each drone flies {DRONE_SEPARATION_M:g} m above the previous one, which takes the last to "
            f"{max_height_m:.0f} m, above the limit of {limit_m:g} m. Pass fewer --drones, or --max-height",
            code="mission_above_height_limit",
        )
    warnings.append(
        f"The logs take the mission to {max_height_m:.0f} m above take-off, over the limit of {limit_m:g} m. "
        "Check that the terrain or your authorisation allows it"
    )


def _count_drones(sorties: list[Sortie]) -> int:
    return sum("-part" not in sortie.mission.name for sortie in sorties)


def _list_warnings(sorties: SortiesByFormat, performance: Performance) -> list[str]:
    main_sorties = sorties[MISSION_FORMATS[0]]
    drone_count = _count_drones(main_sorties)
    is_split = len(main_sorties) > drone_count
    warnings = []
    if is_split:
        warnings.append(
            f"The battery or the item limit needs {len(main_sorties)} sorties: fly every mission*.plan in turn"
        )
    for mission_format, format_sorties in sorties.items():
        if len(format_sorties) != len(main_sorties):
            outcome = (
                f"it in {len(format_sorties)} files: fly them in turn"
                if format_sorties
                else "no mission. Try --tolerance or --land-at-end"
            )
            warnings.append(f"The limits of {mission_format.application} allow {outcome}")
    if drone_count > 1:
        warnings.append(
            f"Each drone flies {DRONE_SEPARATION_M:g} m above the previous one, from its own launch point "
            f"{LAUNCH_SEPARATION_M:g} m or more from the others' paths. Check that each point in map.html is open "
            "ground at the level of home, with a clear path to it"
        )
    if performance.drain_percent_per_s is None and is_split:
        warnings.append(
            f"The logs contain no battery data, so a sortie is limited to {performance.budget_s / 60:.0f} minutes. "
            "Pass --endurance MINUTES to state the battery's endurance"
        )
    return warnings
