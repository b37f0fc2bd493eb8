"""The graph of flown edges. Every route is a walk on it, so no route crosses space in which no drone flew."""

import numpy as np
import shapely
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

_MAX_NEIGHBOURS = 12


class RouteGraph:
    """Flown lines, connected where they cross or where one ends on another. `lines[k]` has the nodes of line k."""

    def __init__(self, lines: list[np.ndarray], home: tuple[int, int], cell_m: float, no_fly: shapely.Geometry) -> None:
        """`home` is the line index and point index above the take-off. Edges that intersect `no_fly` are removed."""
        self.points = np.vstack(lines)
        self.no_fly = no_fly
        self.lines = np.split(np.arange(len(self.points)), np.cumsum([len(line) for line in lines])[:-1])
        self.home_node = int(self.lines[home[0]][home[1]])
        line_edges = [np.column_stack([nodes[:-1], nodes[1:]]) for nodes in self.lines]
        edges = np.unique(np.sort(np.vstack([*line_edges, self._find_junctions(cell_m)]), axis=1), axis=0)
        if not no_fly.is_empty:
            shapely.prepare(no_fly)
            edges = edges[~shapely.intersects(no_fly, shapely.linestrings(self.points[edges, :2]))]
        # The offset keeps zero-length edges, which a sparse matrix would drop.
        costs = np.linalg.norm(self.points[edges[:, 0]] - self.points[edges[:, 1]], axis=1) + 1e-3
        upper_triangle = sparse.csr_array((costs, edges.T.astype(np.int32)), shape=(len(self.points),) * 2)
        self.adjacency = upper_triangle + upper_triangle.T
        self.home_distances_m, self._home_predecessors = dijkstra(
            self.adjacency, indices=self.home_node, return_predecessors=True
        )
        self.is_reachable = np.isfinite(self.home_distances_m)

    def _find_junctions(self, cell_m: float) -> np.ndarray:
        """Return [k, 2] pairs of nodes within the GPS error `cell_m`, which the logs cannot distinguish."""
        tree = KDTree(self.points)
        _, neighbours = tree.query(self.points, _MAX_NEIGHBOURS, distance_upper_bound=0.95 * cell_m)
        nodes, ranks = np.nonzero(neighbours < len(self.points))
        pairs = [np.column_stack([nodes, neighbours[nodes, ranks]])]
        end_nodes = np.array([line[[0, -1]] for line in self.lines]).ravel()
        for node, others in zip(end_nodes, tree.query_ball_point(self.points[end_nodes], 1.2 * cell_m), strict=True):
            pairs.append(np.column_stack([np.full(len(others), node), others]))
        # Every flight climbed and descended above the take-off, so lines that end there connect at any height.
        distances_to_home = np.linalg.norm(self.points[end_nodes, :2] - self.points[self.home_node, :2], axis=1)
        nodes_above_home = end_nodes[distances_to_home <= 2 * cell_m]
        pairs.append(np.column_stack([nodes_above_home, np.full(len(nodes_above_home), self.home_node)]))
        junctions = np.vstack(pairs)
        return junctions[junctions[:, 0] != junctions[:, 1]]

    def limit_range(self, range_m: float) -> None:
        """Mark the nodes whose path from home is longer than `range_m` as unreachable."""
        self.is_reachable &= self.home_distances_m <= range_m

    def find_nearest_nodes(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distance from each of [n, 2] `positions` to the nearest reachable node, and that node."""
        distances, indices = KDTree(self.points[self.is_reachable, :2]).query(positions)
        return distances, np.flatnonzero(self.is_reachable)[indices]

    def find_path_home(self, node: int) -> list[int]:
        return _trace_predecessors(self._home_predecessors, node, self.home_node)

    def find_shortest_path(self, start: int, goal: int) -> list[int]:
        """Return the nodes from `start` to `goal`, which must both be reachable."""
        _, predecessors = dijkstra(self.adjacency, indices=start, return_predecessors=True)
        return _trace_predecessors(predecessors, goal, start)[::-1]

    def compute_distance_matrix(self, nodes: np.ndarray) -> np.ndarray:
        """Return the [n, n] shortest path lengths between `nodes`."""
        return np.array([dijkstra(self.adjacency, indices=node)[nodes] for node in nodes])


def _trace_predecessors(predecessors: np.ndarray, node: int, root: int) -> list[int]:
    """Return the path from `node` to the `root` of a shortest-path tree."""
    path = [node]
    while path[-1] != root:
        path.append(int(predecessors[path[-1]]))
    return path
