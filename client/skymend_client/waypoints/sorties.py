"""Split a walk into sorties: between drones, within the battery budget, and within a format's item limit.

Every sortie is a complete mission. It takes off at home or beside it, and flies out and back along flown edges.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.missions.formats import ItemCounter
from skymend_client.missions.mission import Mission, Waypoint
from skymend_client.waypoints.battery import Performance
from skymend_client.waypoints.graph import RouteGraph
from skymend_client.waypoints.launch_points import choose_launch_points
from skymend_client.waypoints.lines import compute_arc_lengths
from skymend_client.waypoints.routes import Walk
from skymend_client.waypoints.simplification import Tolerance, simplify_line
from skymend_common.utils.errors import InputError

_MAX_LEG_M = 850.0
"""PX4 rejects legs over 900 m by default."""
_MIN_LEG_M = 0.7
"""DJI's drones reject legs under 0.6 m."""
_MIN_TAKE_OFF_HEIGHT_M = 2.0
_MAX_SORTIES = 200
DRONE_SEPARATION_M = 5.0
"""All drones use the same paths from and to home, so each flies this much higher than the previous one."""


class OutOfRangeError(InputError):
    """The battery does not last to the far part of the route and back."""


@dataclass(frozen=True, eq=False)
class Sortie:
    mission: Mission
    points: np.ndarray
    """[n, 3] the waypoints in metres."""
    duration_s: float

    @property
    def length_m(self) -> float:
        return float(compute_arc_lengths(self.points)[-1])


Span = tuple[int, int]
"""The first and last of a walk's split points that a sortie flies."""


def _is_within_limits(
    sortie: Sortie, max_duration_s: float, item_limit: int = 0, item_counter: ItemCounter | None = None
) -> bool:
    if sortie.duration_s > max_duration_s:
        return False
    return item_counter is None or item_counter(replace(sortie.mission, max_item_count=item_limit)) <= item_limit


@dataclass(frozen=True, eq=False)
class Dispatcher:
    graph: RouteGraph
    walk: Walk
    frame: LocalFrame
    performance: Performance
    tolerance: Tolerance
    template: Mission
    """Supplies the mission fields other than the name, waypoints and speed."""
    height_offset_m: float = 0.0
    launch_point: np.ndarray | None = None
    """[2] where the drone takes off and lands, if not at home."""
    _optimized_sorties: dict[Span, Sortie] = field(default_factory=dict, init=False)

    @cached_property
    def _split_points(self) -> np.ndarray:
        """The indices in the walk at which a sortie may begin or end."""
        return np.array(sorted(self.walk.stops)) if self.walk.is_tour else np.arange(len(self.walk.nodes))

    def partition_walk(self, drone_count: int) -> list[Span]:
        """Return one consecutive span per drone, minimizing the maximum duration by bisection."""
        full_span = (0, len(self._split_points) - 1)
        spans = [full_span]
        lower_s = 0.0
        upper_s = self._build_sortie(full_span).duration_s if drone_count > 1 else 0.0
        while upper_s - lower_s > 1:
            middle_s = (lower_s + upper_s) / 2
            if trial := self._split_span(full_span, partial(_is_within_limits, max_duration_s=middle_s), drone_count):
                spans = trial
                upper_s = middle_s
            else:
                lower_s = middle_s
        # On a line from home, the farthest span sets the duration and fewer drones would suffice. All are still used.
        while len(spans) < min(drone_count, len(self._split_points) - (not self.walk.is_tour)):
            first, last = max(spans, key=lambda span: span[1] - span[0])
            index = spans.index((first, last))
            middle = (first + last) // 2
            spans[index : index + 1] = [(first, middle), (middle + self.walk.is_tour, last)]
        return spans

    def build_sorties(self, drone_spans: list[Span], item_limit: int, item_counter: ItemCounter) -> list[Sortie]:
        """Fly each of `drone_spans` in the minimum number of sorties. Return [] if `item_limit` is too low."""
        sorties = []
        dispatchers = [self, *self._create_further_dispatchers(len(drone_spans) - 1)]
        for drone, (dispatcher, span) in enumerate(zip(dispatchers, drone_spans, strict=True)):
            if not (parts := dispatcher._build_parts(span, item_limit, item_counter)):
                return []
            for part, sortie in enumerate(parts):
                name = "mission" + f"-drone{drone + 1}" * bool(drone) + f"-part{part + 1}" * bool(part)
                sorties.append(replace(sortie, mission=replace(sortie.mission, name=name, max_item_count=item_limit)))
        return sorties

    def _create_further_dispatchers(self, count: int) -> list["Dispatcher"]:
        if not count:
            return []
        graph = self.graph
        home = graph.points[graph.home_node, :2]
        launch_points = choose_launch_points(home, graph.points[graph.is_reachable, :2], graph.no_fly, count)
        return [
            replace(self, height_offset_m=number * DRONE_SEPARATION_M, launch_point=launch_point)
            for number, launch_point in enumerate(launch_points, 1)
        ]

    def _build_parts(self, drone_span: Span, item_limit: int, item_counter: ItemCounter) -> list[Sortie]:
        budget_s = self.performance.budget_s
        fits_battery = partial(_is_within_limits, max_duration_s=budget_s)
        is_feasible = partial(fits_battery, item_limit=item_limit, item_counter=item_counter)
        if is_feasible(sortie := self._get_optimized_sortie(drone_span)):
            return [sortie]
        spans = self._split_span(drone_span, is_feasible, _MAX_SORTIES)
        if spans is None and self._split_span(drone_span, fits_battery, _MAX_SORTIES) is None:
            raise OutOfRangeError(
                f"the battery allows {budget_s / 60:.1f} minutes, too few to fly to the far part of the route and "
                "back. Check --charge, --reserve and --endurance, or pass --land-at-end for a one-way route",
                code="battery_range_exceeded",
            )
        # The search tested unoptimized sorties. An optimized one has other waypoints, and in rare cases more items.
        return [
            sortie if is_feasible(sortie := self._get_optimized_sortie(span)) else self._build_sortie(span)
            for span in spans or ()
        ]

    def _split_span(self, span: Span, is_feasible: Callable[[Sortie], bool], max_count: int) -> list[Span] | None:
        """Split `span` greedily into feasible spans. Return None if that needs more than `max_count`."""
        first, end = span
        spans: list[Span] = []
        while len(spans) < max_count:
            if is_feasible(self._build_sortie((first, end))):
                return [*spans, (first, end)]
            ends = range(first + (not self.walk.is_tour), end)
            feasible_count = bisect_left(
                ends, True, key=lambda last: not is_feasible(self._build_sortie((first, last)))
            )
            if not feasible_count:
                return None
            spans.append((first, ends[feasible_count - 1]))
            first = spans[-1][1] + self.walk.is_tour
        return None

    def _get_optimized_sortie(self, span: Span) -> Sortie:
        if span not in self._optimized_sorties:
            self._optimized_sorties[span] = self._build_sortie(span, optimize=True)
        return self._optimized_sorties[span]

    def _build_sortie(self, span: Span, optimize: bool = False) -> Sortie:
        """Return the sortie from home over `span` and back. Searches leave `optimize` off, because it is slow."""
        first, last = self._split_points[list(span)].tolist()
        nodes = self.walk.nodes[first : last + 1].tolist()
        lands_at_end = self.template.lands_at_end and last == len(self.walk.nodes) - 1
        outbound = self.graph.find_path_home(nodes[0])[:0:-1]
        inbound = [] if lands_at_end else self.graph.find_path_home(nodes[-1])[1:]
        stops = {
            len(outbound) + index - first: targets
            for index, targets in self.walk.stops.items()
            if first <= index <= last
        }
        line = self.graph.points[outbound + nodes + inbound]
        points, indices = simplify_line(line, self.tolerance, np.array(list(stops), int), optimize)
        points[:, 2] += self.height_offset_m
        is_above_take_off = self.template.heights_above == "take-off"
        if is_above_take_off:
            points[0, 2] = max(points[0, 2], _MIN_TAKE_OFF_HEIGHT_M)

        positions = [points[0]]
        targets = [stops.get(0, ())]
        for point, index in zip(points[1:], indices[1:].tolist(), strict=True):
            leg_m = float(np.linalg.norm(point - positions[-1]))
            if leg_m >= _MIN_LEG_M or (targets[-1] and stops.get(index)):
                leg_count = int(leg_m // _MAX_LEG_M) + 1
                positions += list(np.linspace(positions[-1], point, leg_count + 1)[1:])
                targets += [()] * leg_count
            targets[-1] += stops.get(index, ())
        if self.launch_point is not None:
            positions.insert(0, np.r_[self.launch_point, positions[0][2]])
            targets.insert(0, ())
            if not lands_at_end:
                positions.append(np.r_[self.launch_point, positions[-1][2]])
                targets.append(())
        if len(positions) == 1:  # A mission needs two waypoints, even for a target directly below home.
            positions.append(positions[0] + (0, 0, 1))
            targets.insert(0, ())
        points = np.array(positions)
        lat, lon = self.frame.to_degrees(points)
        waypoints = tuple(map(Waypoint, lat.tolist(), lon.tolist(), points[:, 2].tolist(), targets))
        duration_s = self.performance.estimate_duration_s(points, sum(map(len, targets)), is_above_take_off)
        mission = replace(
            self.template, waypoints=waypoints, speed_m_s=self.performance.speed_m_s, lands_at_end=lands_at_end
        )
        return Sortie(mission, points, duration_s)
