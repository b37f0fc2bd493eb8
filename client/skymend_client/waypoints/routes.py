"""Walks on the route graph: the common route, a path through given points, or a tour of targets."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from skymend_client.missions.dji import MAX_TARGETS_PER_WAYPOINT
from skymend_client.missions.mission import Target
from skymend_client.waypoints.graph import RouteGraph


@dataclass(frozen=True, eq=False)
class Walk:
    nodes: np.ndarray
    stops: dict[int, tuple[Target, ...]] = field(default_factory=dict)
    """By index in `nodes`. A stop without targets is a point that the route must pass."""

    @property
    def is_tour(self) -> bool:
        """Whether the walk has targets. The paths between its stops are then only transit."""
        return any(self.stops.values())


def follow_nodes(graph: RouteGraph, nodes: np.ndarray) -> Walk:
    """Visit the reachable `nodes` in order. Where a no-fly zone removes some, detour by the shortest flown path."""
    indices = np.flatnonzero(graph.is_reachable[nodes])
    path = [int(nodes[indices[0]])]
    for previous, index in pairwise(indices):
        is_adjacent = index == previous + 1 and graph.adjacency[nodes[previous], nodes[index]]
        path += [int(nodes[index])] if is_adjacent else graph.find_shortest_path(path[-1], int(nodes[index]))[1:]
    return Walk(np.array(path))


def connect_stops(graph: RouteGraph, stops: list[tuple[int, tuple[Target, ...]]]) -> Walk:
    """Return the shortest walk through `stops` in order. Each stop is a node and its targets."""
    path = [stops[0][0]]
    targets_by_index = {0: stops[0][1]}
    for node, targets in stops[1:]:
        path += graph.find_shortest_path(path[-1], node)[1:] or [node]
        targets_by_index[len(path) - 1] = targets
    return Walk(np.array(path), targets_by_index)


def plan_tour(graph: RouteGraph, targets: list[Target], nodes: np.ndarray) -> Walk:
    """Visit each of `targets` from its entry in `nodes`, in the order of a short round trip from home."""
    targets_by_node: dict[int, list[Target]] = {}
    for target, node in zip(targets, nodes.tolist(), strict=True):
        while len(targets_by_node.get(node, ())) >= MAX_TARGETS_PER_WAYPOINT:  # Use the nearest unused node instead.
            unused_nodes = np.setdiff1d(np.flatnonzero(graph.is_reachable), list(targets_by_node))
            if not unused_nodes.size:
                break
            node = int(unused_nodes[np.linalg.norm(graph.points[unused_nodes] - graph.points[node], axis=1).argmin()])
        targets_by_node.setdefault(node, []).append(target)
    tour_nodes = np.array([graph.home_node, *targets_by_node])
    ordered_nodes = tour_nodes[solve_round_trip(graph.compute_distance_matrix(tour_nodes))[1:]].tolist()
    return connect_stops(graph, [(node, tuple(targets_by_node[node])) for node in ordered_nodes])


def solve_round_trip(distances: np.ndarray) -> np.ndarray:
    """Return a travelling salesman order from index 0 for [n, n] `distances`: nearest neighbour, then 2-opt."""
    order = [0]
    unvisited = set(range(1, len(distances)))
    while unvisited:
        order.append(min(unvisited, key=distances[order[-1]].__getitem__))
        unvisited.remove(order[-1])
    trip = np.array([*order, 0])
    has_improved = True
    while has_improved:
        has_improved = False
        for first in range(1, len(trip) - 2):
            predecessor, start = trip[first - 1 : first + 1]
            ends = trip[first + 1 : -1]
            successors = trip[first + 2 :]
            removed_lengths = distances[predecessor, start] + distances[ends, successors]
            savings = removed_lengths - distances[predecessor, ends] - distances[start, successors]
            if savings.max() > 1e-6:
                last = first + 1 + int(savings.argmax())
                trip[first : last + 1] = trip[first : last + 1][::-1].copy()
                has_improved = True
    return trip[:-1]
