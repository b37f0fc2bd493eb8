"""Trace the cracks that are connected to clicked points: shortest paths over a line filter's response, then pruning."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import cv2
import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_STRIDE_PX = 2
"""Paths run on a grid of this stride."""
_ORIENTATION_COUNT = 12
_MAD_TO_STD = 1.4826


@dataclass(frozen=True)
class CrackTracingConfig:
    """Chosen on the train split of `road-cracks`. Line scores are in standard deviations of the pavement's texture."""

    across_std_px: float = 2
    along_std_px: float = 8
    texture_std_px: float = 60
    coarse_scale: float = 0.62
    coarse_weight: float = 0.6
    """Wide cracks in coarse aggregate stand out in the image reduced by that scale, whose scores are added."""
    edge_weight: float = 1
    neutral_score: float = 2.55
    """A path gains above this score, and loses below it."""
    max_gain: float = 3
    cost_exponent: float = 0.9
    off_ridge_gain: float = -0.1
    """The maximum gain beside the centre line, so that a path does not wander along the flanks of a strong crack."""
    branch_penalty: float = 25
    max_gap_deficit: float = 25
    """A path ends where it has lost this much since its best point, so that it does not cross to another crack."""
    click_bonus: float = 0.6
    click_range_px: float = 100
    """A score counts `click_bonus` more at a click, and that decays over this distance, so faint cracks are traced."""
    max_link_px: float = 200
    min_link_score: float = 1.7
    click_radius_px: int = 6
    """A click snaps to the highest line score within this distance."""
    stroke_px: int = 6
    min_wide_depth_ratio: float = 0.45
    """A crack that keeps this fraction of its depth when blurred is wide, and gets a stroke that is 2 px wider."""
    surface_window_px: int = 26
    surface_tolerances: tuple[float, float, float, float] = (70, 7, 10, 0.8)
    """A crack stays on ground whose median Lab colour and log roughness are this close to those at the click."""


CRACK_TRACING_CONFIG = CrackTracingConfig()


def compute_line_scores(image: np.ndarray, config: CrackTracingConfig = CRACK_TRACING_CONFIG) -> np.ndarray:
    """Return the float32 score of a dark line at every second pixel of the RGB `image`."""
    log_gray = _to_log_gray(image)
    detail = _reduce_to_grid(log_gray)
    coarse_size = [max(1, round(side * config.coarse_scale)) for side in detail.shape[::-1]]
    coarse_scores = _filter_lines(cv2.resize(log_gray, coarse_size, interpolation=cv2.INTER_AREA), config)
    return _filter_lines(detail, config) + config.coarse_weight * cv2.resize(coarse_scores, detail.shape[::-1])


def fit_stroke_width(
    image: np.ndarray, mask: np.ndarray, config: CrackTracingConfig = CRACK_TRACING_CONFIG
) -> np.ndarray:
    """Return the traced `mask`, widened if the cracks under it in the RGB `image` are wide."""
    centre_lines = cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 3) >= config.stroke_px / 2 - 0.5
    if not centre_lines.any():
        return mask
    log_gray = _to_log_gray(image)
    sharp, blurred, ground = (cv2.GaussianBlur(log_gray, (0, 0), std)[centre_lines].mean() for std in (0.7, 2.5, 8))
    if ground - blurred <= config.min_wide_depth_ratio * max(ground - sharp, 1e-3):
        return mask
    return cv2.dilate(mask.astype(np.uint8), cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))) > 0


def _to_log_gray(image: np.ndarray) -> np.ndarray:
    return np.log(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32) + 8)


def _filter_lines(detail: np.ndarray, config: CrackTracingConfig) -> np.ndarray:
    """Return the standardised response of the best oriented line filter to the log brightness `detail`."""
    responses = np.stack([cv2.filter2D(detail, -1, kernel) for kernel in _create_line_kernels(config)])
    # Low sun stretches the aggregate's shadows in one direction, so each orientation is scaled by its own noise.
    noise = np.median(np.abs(responses[:, ::3, ::3]), axis=(1, 2), keepdims=True) + 1e-4
    responses *= noise.mean() / noise
    # A step edge, such as a shadow's or a marking's, has a dark side too, but also a slope across it.
    smoothed = cv2.GaussianBlur(detail, (0, 0), 2 * config.across_std_px / _STRIDE_PX)
    slope = cv2.magnitude(cv2.Sobel(smoothed, -1, 1, 0), cv2.Sobel(smoothed, -1, 0, 1))
    strength = responses.max(axis=0)
    texture = np.abs(responses).mean(axis=0)
    texture = np.minimum(texture, 3 * np.median(texture))
    for _ in range(3):  # Three box filters approximate a Gaussian.
        texture = cv2.blur(texture, (round(2 * config.texture_std_px / _STRIDE_PX) | 1,) * 2)
    scores = (strength - config.edge_weight * np.maximum(slope - 2 * np.median(slope), 0)) / (texture + 1e-3)
    median = np.median(scores)
    return ((scores - median) / (_MAD_TO_STD * np.median(np.abs(scores - median)) + 0.1)).astype(np.float32)


def describe_ground(image: np.ndarray, config: CrackTracingConfig = CRACK_TRACING_CONFIG) -> np.ndarray:
    """Return the local median colour and log roughness, float32 [h, w, 4], on the grid of `compute_line_scores`."""
    side = config.surface_window_px // _STRIDE_PX | 1
    lab = cv2.cvtColor(_reduce_to_grid(image), cv2.COLOR_RGB2LAB)
    colours = cv2.medianBlur(lab, side)
    deviations = cv2.absdiff(lab[..., 0], colours[..., 0]).astype(np.float32) / (colours[..., 0] + np.float32(20))
    roughness = cv2.medianBlur(cv2.convertScaleAbs(cv2.blur(deviations, (3, 3)), alpha=600), 2 * side + 1)
    return np.dstack([colours, np.log(roughness + np.float32(4))]).astype(np.float32)


def restrict_line_scores(
    scores: np.ndarray,
    ground: np.ndarray,
    point: tuple[float, float],
    config: CrackTracingConfig = CRACK_TRACING_CONFIG,
) -> np.ndarray:
    """Return `scores` standardised on the surface at `point`, and zero on the others, such as foliage."""
    row, column = _to_grid(point, scores.shape)
    is_similar = (
        np.square((ground - ground[row, column]) / np.array(config.surface_tolerances, np.float32)).sum(axis=2) < 1
    )
    median = np.median(scores[is_similar])
    deviation = _MAD_TO_STD * np.median(np.abs(scores[is_similar] - median)) + 0.05
    # The edge of a road is a dark line too.
    is_inside = cv2.erode(cv2.medianBlur(is_similar.astype(np.uint8), 5), np.ones((7, 7), np.uint8)) > 0
    return np.where(is_inside, (scores - median) / max(deviation, 0.5), 0).astype(np.float32)


def trace_cracks(
    scores: np.ndarray,
    point: tuple[float, float],
    mask: np.ndarray,
    config: CrackTracingConfig = CRACK_TRACING_CONFIG,
) -> np.ndarray:
    """Return the bool mask of the cracks through `point` (x, y), given the image's `compute_line_scores`.

    `mask` holds the cracks that are outlined already. A faint crack from `point` to one of them is traced too.
    """
    from scipy.sparse.csgraph import dijkstra

    size = mask.shape[1], mask.shape[0]
    # The cost keeps falling above the clip, or a path would leave the centre line of a strong crack.
    costs = np.exp(-config.cost_exponent * scores.clip(-1, 6)) * (6 / scores.clip(min=6)) ** 3
    root = _snap_to_line(scores, point, config)
    distances, parents = dijkstra(create_grid_graph(costs), indices=root, return_predecessors=True)
    is_ridge = np.zeros(scores.shape, bool)
    for shape in ((1, 5), (5, 1)):
        is_ridge |= scores >= cv2.dilate(scores, np.ones(shape, np.uint8))
    is_root = parents < 0
    parents = np.where(is_root, np.arange(len(parents)), parents)
    depths = _compute_depths(parents)
    click_bonus = config.click_bonus * np.exp(-depths * _STRIDE_PX / config.click_range_px)
    gains = scores.ravel() - config.neutral_score + click_bonus
    gains = np.minimum(gains, np.where(is_ridge.ravel(), config.max_gain, config.off_ridge_gain))
    is_selected = _prune_forest(parents, depths, gains, config)
    outlined_nodes = np.flatnonzero(_reduce_to_grid(mask.astype(np.float32)) > 0.9)
    if len(outlined_nodes):
        path = [outlined_nodes[distances[outlined_nodes].argmin()]]
        while path[-1] != root:
            path.append(parents[path[-1]])
        if len(path) * _STRIDE_PX < config.max_link_px and scores.flat[path].mean() > config.min_link_score:
            is_selected[path] = True
    centre_lines = cv2.resize(is_selected.reshape(scores.shape).astype(np.uint8), size, interpolation=cv2.INTER_NEAREST)
    stroke = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, ((config.stroke_px - _STRIDE_PX) | 1,) * 2)
    return cv2.dilate(centre_lines, stroke) > 0


def create_grid_graph(costs: np.ndarray) -> "csr_array":
    """Return the 8-connected graph of the pixels of `costs` [h, w]. An edge weighs its length times its end's cost."""
    from scipy.sparse import csr_array

    indices = np.pad(np.arange(costs.size, dtype=np.int32).reshape(costs.shape), 1, mode="edge")
    height, width = costs.shape
    offsets = [(row, column) for row in range(3) for column in range(3) if (row, column) != (1, 1)]
    targets = np.stack([indices[row : row + height, column : column + width] for row, column in offsets], axis=2)
    weights = costs.ravel()[targets] * np.hypot(*(np.transpose(offsets) - 1))
    return csr_array((weights.ravel(), targets.ravel(), np.arange(0, targets.size + 1, 8, dtype=np.int32)))


def _reduce_to_grid(values: np.ndarray) -> np.ndarray:
    size = [max(1, side // _STRIDE_PX) for side in values.shape[1::-1]]
    return cv2.resize(values, size, interpolation=cv2.INTER_AREA)


@cache
def _create_line_kernels(config: CrackTracingConfig) -> list[np.ndarray]:
    """Return second derivatives of an elongated Gaussian across its axis, with zero mean and unit norm."""
    radius = round(2.3 * config.along_std_px / _STRIDE_PX)
    y, x = _STRIDE_PX * np.mgrid[-radius : radius + 1, -radius : radius + 1]
    kernels = []
    for angle in np.arange(_ORIENTATION_COUNT) * np.pi / _ORIENTATION_COUNT:
        across = (x * np.sin(angle) - y * np.cos(angle)) / config.across_std_px
        along = (x * np.cos(angle) + y * np.sin(angle)) / config.along_std_px
        window = np.exp(-(across**2 + along**2) / 2)
        kernel = (across**2 - np.average(across**2, weights=window)) * window
        kernels.append((kernel / np.linalg.norm(kernel)).astype(np.float32))
    return kernels


def _to_grid(point: tuple[float, float], shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the row and the column of `point` (x, y) on a grid of `shape`."""
    return min(int(point[1] // _STRIDE_PX), shape[0] - 1), min(int(point[0] // _STRIDE_PX), shape[1] - 1)


def _snap_to_line(scores: np.ndarray, point: tuple[float, float], config: CrackTracingConfig) -> int:
    """Return the flat index of the highest line score near `point`."""
    row, column = _to_grid(point, scores.shape)
    radius = config.click_radius_px // _STRIDE_PX
    top = max(row - radius, 0)
    left = max(column - radius, 0)
    window = scores[top : row + radius + 1, left : column + radius + 1]
    row, column = divmod(int(window.argmax()), window.shape[1])
    return int((top + row) * scores.shape[1] + left + column)


def _compute_depths(parents: np.ndarray) -> np.ndarray:
    """Return each node's number of edges to its root, by pointer jumping. A root is its own parent."""
    depths = (parents != np.arange(len(parents))).astype(np.int32)
    ancestors = parents
    while (increments := depths[ancestors]).any():
        depths = depths + increments
        ancestors = ancestors[ancestors]
    return depths


def _prune_forest(parents: np.ndarray, depths: np.ndarray, gains: np.ndarray, config: CrackTracingConfig) -> np.ndarray:
    """Return the nodes of the rooted subtrees that maximise the sum of `gains`, less a penalty per fork."""
    penalty = config.branch_penalty
    deficits = np.zeros(len(parents))
    levels = []
    for nodes in np.split(np.argsort(depths, kind="stable"), np.cumsum(np.bincount(depths))[:-1])[1:]:
        deficit = np.maximum(deficits[parents[nodes]] - gains[nodes], 0)
        is_reached = deficit < config.max_gap_deficit
        if not is_reached.any():
            break
        deficits[nodes] = np.where(is_reached, deficit, np.inf)
        levels.append(nodes[is_reached])
    totals = gains.astype(np.float64)
    best_children = np.zeros(len(parents))
    for nodes in reversed(levels):
        totals[nodes] += np.minimum(best_children[nodes], penalty)  # The best child pays no penalty.
        np.add.at(totals, parents[nodes], np.maximum(totals[nodes] - penalty, 0))
        np.maximum.at(best_children, parents[nodes], totals[nodes])
    is_selected = depths == 0
    is_worthwhile = (totals > penalty) | ((totals > 0) & (totals >= best_children[parents]))
    for nodes in levels:
        is_selected[nodes] = is_selected[parents[nodes]] & is_worthwhile[nodes]
    return is_selected
