"""Procedural pavement, cracks and distractors, drawn onto training crops.

Every `draw_*` function changes `image`, RGB float32 [n, n, 3] from 0 to 255, and `target`, uint8 [n, n] with 255 on
damage, in place. Lengths are in pixels.
"""

import math

import cv2
import numpy as np

_SUBPIXEL_BITS = 3
_NOISE_TABLE = np.random.default_rng(0).standard_normal((512, 512), np.float32)


def sample_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return low * (high / low) ** rng.random()


def generate_noise(side_px: int, cell_px: float, rng: np.random.Generator, elongation: float = 1) -> np.ndarray:
    """Return float32 [side_px, side_px] noise of about unit variance, correlated over `cell_px`.

    The correlation length of its columns is `elongation` times that of its rows.
    """
    width = max(2, round(side_px / cell_px))
    height = max(2, round(side_px / cell_px / elongation))
    top = int(rng.random() * (len(_NOISE_TABLE) - height))
    left = int(rng.random() * (len(_NOISE_TABLE) - width))
    cells = _NOISE_TABLE[top : top + height, left : left + width]
    return cv2.resize(cells, (side_px, side_px), interpolation=cv2.INTER_CUBIC)


def generate_pavement(side_px: int, rng: np.random.Generator) -> np.ndarray:
    """Return intact asphalt or concrete, with grain, stains, wheel tracks and pits: float32 [side_px, side_px, 3]."""
    grain = sample_log_uniform(0.008, 0.07, rng)
    texture = grain * generate_noise(side_px, rng.uniform(1, 2.2), rng)
    texture += grain * rng.uniform(0, 0.5) * generate_noise(side_px, rng.uniform(2.5, 6), rng)
    texture += rng.uniform(0, 0.05) * generate_noise(side_px, rng.uniform(10, 60), rng)
    texture += rng.uniform(0, 0.03) * generate_noise(side_px, rng.uniform(3, 20), rng, rng.uniform(6, 30))
    texture += grain * rng.uniform(0, 0.8) * generate_noise(side_px, rng.uniform(1.5, 5), rng, rng.uniform(3, 15))
    pits = np.maximum(generate_noise(side_px, rng.uniform(1.5, 4), rng) - rng.uniform(1.7, 3), 0)
    texture += rng.uniform(-0.4, 0.25) * pits
    gray = np.exp(texture)
    return cv2.merge([gray * value for value in _sample_colour(70, 200, 0.04, rng)])


def draw_cracks(
    image: np.ndarray, target: np.ndarray, stroke_px: int, signal_to_noise: float, rng: np.random.Generator
) -> None:
    """Draw a branching crack whose depth is `signal_to_noise` times the grain, and label it `stroke_px` wide."""
    side_px = len(image)
    paths = [_generate_crack_path(rng.uniform(0.1, 0.9, 2) * side_px, side_px * rng.uniform(0.5, 2), 0.5, rng)]
    for _ in range(rng.choice((0, 0, 0, 1, 1, 2, 5))):
        parent = paths[rng.integers(len(paths))]
        paths.append(_generate_crack_path(parent[rng.integers(len(parent))], side_px * rng.uniform(0.2, 0.8), 0, rng))
    _draw_crack_paths(image, target, paths, stroke_px, signal_to_noise, rng)


def draw_alligator_cracks(
    image: np.ndarray, target: np.ndarray, stroke_px: int, signal_to_noise: float, rng: np.random.Generator
) -> None:
    """Draw most edges of a mesh of irregular blocks. The parameters are as in `draw_cracks`."""
    side_px = len(image)
    nodes = np.indices((5, 5)).T - 2 + rng.normal(0, 0.25, (5, 5, 2))
    nodes = nodes @ cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 90), rng.uniform(18, 55))[:, :2]
    nodes += rng.uniform(0, side_px, 2)
    edges = [(line[index], line[index + 1]) for line in (*nodes, *nodes.swapaxes(0, 1)) for index in range(4)]
    paths = [np.linspace(*edge, 6) + rng.normal(0, 1.1, (6, 2)) for edge in edges if rng.random() < 0.6]
    _draw_crack_paths(image, target, paths, stroke_px, signal_to_noise, rng)


def draw_twigs(image: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
    """Draw a bare branch. Unlike a crack it is smooth, tapers, forks at acute angles and has its own colour."""
    side_px = len(image)
    canvas = np.zeros((2 * side_px, 2 * side_px), np.uint8)
    heading = rng.uniform(0, 2 * math.pi)
    start = side_px * (rng.uniform(0.2, 0.8, 2) - 0.7 * np.array([math.cos(heading), math.sin(heading)]))
    branches = [(start, heading, side_px * rng.uniform(0.8, 1.6), int(rng.integers(2, 8)))]
    for start, heading, length_px, thickness in branches:
        headings = heading + np.cumsum(rng.normal(rng.normal(0, 0.04), 0.05, 12))
        points = start + np.cumsum(length_px / 12 * np.column_stack([np.cos(headings), np.sin(headings)]), axis=0)
        _draw_polyline(canvas, 2 * np.vstack([start, points]), thickness)
        for index in rng.integers(11, size=rng.integers(1, 5) * (len(branches) < 12)):
            fork_heading = headings[index] + rng.choice((-1, 1)) * rng.uniform(0.3, 0.9)
            branches.append((points[index], fork_heading, length_px * rng.uniform(0.25, 0.6), max(1, thickness // 2)))
    coverage = cv2.resize(canvas, (side_px, side_px), interpolation=cv2.INTER_AREA).astype(np.float32) / 255
    alpha = rng.uniform(0.4, 1) * cv2.GaussianBlur(coverage, (5, 5), rng.uniform(0.4, 1.1))
    _blend_colour(image, target, alpha, _sample_colour(40, 120, 0.03, rng) * (1.1, 0.92, 0.8))


def _draw_crack_paths(
    image: np.ndarray,
    target: np.ndarray,
    paths: list[np.ndarray],
    stroke_px: int,
    signal_to_noise: float,
    rng: np.random.Generator,
) -> None:
    """Darken `image` along each of `paths` [k, 2]. Only the first may be wide."""
    side_px = len(image)
    canvas = np.zeros((2 * side_px, 2 * side_px), np.uint8)
    thickness = int(rng.choice((1, 1, 2, 2, 2, 3, 4, 6, 10)))
    for index, path in enumerate(paths):
        _draw_polyline(canvas, 2 * path + 0.5, thickness if index == 0 else min(thickness, 2))
        _draw_polyline(target, path, max(1, stroke_px - 1), cv2.LINE_8)
    coverage = cv2.resize(canvas, (side_px, side_px), interpolation=cv2.INTER_AREA).astype(np.float32)
    profile: np.ndarray = cv2.GaussianBlur(coverage, (5, 5), rng.uniform(0.4, 0.9))
    profile /= max(float(profile.max()), 1)
    variation = rng.uniform(0.15, 0.5) * generate_noise(side_px, rng.uniform(2, 6), rng)
    variation += rng.uniform(0, 0.35) * generate_noise(side_px, rng.uniform(12, 40), rng)
    depth = min(0.9, signal_to_noise * max(_measure_grain(image), 0.012))
    log_gain = -depth * profile * np.maximum(1 + variation, 0)
    if rng.random() < 0.3:
        # Dust lightens the edges of a crack, and moisture darkens them.
        log_gain += depth * rng.uniform(-0.7, 1) * cv2.GaussianBlur(profile, (0, 0), 2.5) * (1 - variation)
    image *= _repeat_channels(np.exp(log_gain))


def draw_marking(image: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
    """Draw parallel painted lines or dashes, which may be worn. The gap between two resembles a crack."""
    side_px = len(image)
    across, along = _generate_axes(side_px, rng)
    width_px = sample_log_uniform(3, 40, rng)
    period_px = width_px + sample_log_uniform(2, 20, rng)
    alpha = np.zeros_like(across)
    for index in range(rng.choice((1, 1, 2, 2, 4))):
        alpha += _compute_band(across - index * period_px, width_px)
    if rng.random() < 0.4:
        alpha *= np.clip(np.sin(along / sample_log_uniform(2, 40, rng)) * 6 + rng.uniform(0, 4), 0, 1)
    if rng.random() < 0.5:
        alpha *= np.clip(generate_noise(side_px, rng.uniform(1.5, 5), rng) + rng.uniform(1, 3), 0, 1)
    colour = _sample_colour(190, 255, 0.02, rng) * ((1, 0.85, 0.4) if rng.random() < 0.3 else 1)
    if rng.random() < 0.4:
        # Dirt, or the camera's sharpening, leaves a dark fringe beside paint.
        image *= _repeat_channels(1 - rng.uniform(0.1, 0.6) * cv2.GaussianBlur(alpha, (0, 0), rng.uniform(1, 2.5)))
    _blend_colour(image, target, alpha * rng.uniform(0.6, 1), colour)


def draw_joints(image: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
    """Draw straight joints, the shadows of wires, a kerb or the edge of a patch, with a step in brightness."""
    across, along = _generate_axes(len(image), rng)
    if rng.random() < 0.25:
        across = np.minimum(across, along)
    across += rng.uniform(0, 0.5) * generate_noise(len(image), rng.uniform(2, 10), rng)
    log_gain = np.zeros_like(across)
    offset_px = 0.0
    for _ in range(rng.choice((1, 1, 2, 3))):
        if rng.random() < 0.75:
            log_gain -= sample_log_uniform(0.06, 0.9, rng) * _compute_band(across - offset_px, rng.uniform(0.8, 6))
        if rng.random() < 0.65:
            log_gain += rng.normal(0, 0.2) * np.clip(across - offset_px, 0, 1)
        offset_px += sample_log_uniform(4, 40, rng)
    if rng.random() < 0.2:
        period_px = sample_log_uniform(6, 60, rng)
        grid = np.maximum(_compute_band(across % period_px - 2, 1.5), _compute_band(along % period_px - 2, 1.5))
        log_gain -= rng.uniform(0.1, 0.5) * grid * (across > 0)
    log_gain *= 1 + rng.uniform(0, 0.45) * generate_noise(len(image), rng.uniform(2, 12), rng)
    image *= _repeat_channels(np.exp(log_gain))


def draw_shadow(image: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
    """Draw the dappled shadow of foliage, or the hard shadow of a pole or a wall. Damage in it stays labelled."""
    side_px = len(image)
    if rng.random() < 0.6:
        cell_px = sample_log_uniform(5, 24, rng)
        field = generate_noise(side_px, cell_px, rng) + 0.5 * generate_noise(side_px, cell_px / 2, rng)
        field += 1.5 * generate_noise(side_px, 64, rng) + rng.uniform(-1.5, 0.5)
        alpha = np.clip(field * sample_log_uniform(0.7, 5, rng), 0, 1)
    else:
        across, _ = _generate_axes(side_px, rng)
        across += rng.uniform(0, 4) * rng.integers(2) * generate_noise(side_px, rng.uniform(8, 40), rng)
        alpha = cv2.GaussianBlur(_compute_band(across, sample_log_uniform(7, 200, rng)), (0, 0), rng.uniform(0.6, 2.5))
    strength = rng.uniform(0.2, 0.8)
    blue_shift = rng.uniform(0, 0.2)
    image *= cv2.merge([1 - alpha * strength * (1 - blue_shift * index / 2) for index in range(3)])


def draw_objects(image: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
    """Draw a manhole cover, a car or scattered leaves and stains, each with a dark outline or shadow."""
    side_px = len(image)
    canvas = np.zeros((side_px, side_px, 4), np.uint8)
    centre = rng.uniform(0, side_px, 2).tolist()
    angle = rng.uniform(0, 180)
    outline = (*_sample_colour(15, 80, 0.05, rng).tolist(), 255)
    shape = rng.integers(3)
    if shape == 0:
        diameter_px = rng.uniform(18, 110)
        cv2.ellipse(canvas, (centre, [diameter_px] * 2, 0), (*_sample_colour(50, 170, 0.08, rng).tolist(), 255), -1)
        for scale in (1, *rng.uniform(0.2, 0.95, rng.integers(3))):
            cv2.ellipse(canvas, (centre, [diameter_px * scale] * 2, 0), outline, int(rng.integers(1, 3)), cv2.LINE_AA)
    elif shape == 1:
        size_px = rng.uniform(40, 140) * np.array([1, 2.2])
        paint = (*_sample_colour(30, 250, 0.3, rng).tolist(), 255)
        for scale, colour in (((1, 1), paint), ((0.85, 0.6), outline), ((0.72, 0.35), paint)):
            corners = cv2.boxPoints((centre, (size_px * scale).tolist(), angle)).astype(np.int32)
            cv2.fillConvexPoly(canvas, corners, colour, cv2.LINE_AA)
            cv2.polylines(canvas, [corners], True, outline, int(rng.integers(1, 4)), cv2.LINE_AA)
    else:
        for x, y, length, aspect, turn in rng.random((int(sample_log_uniform(1, 40, rng)), 5)).tolist():
            colour = (*(_sample_colour(30, 170, 0.1, rng) * (1, 0.9, 0.6)).tolist(), 255)
            axes_px = (3 + 18 * length**2, (3 + 18 * length**2) * (0.3 + 0.7 * aspect))
            cv2.ellipse(canvas, ((x * side_px, y * side_px), axes_px, 180 * turn), colour, -1, cv2.LINE_AA)
    layer = cv2.GaussianBlur(canvas, (3, 3), 0.7).astype(np.float32)
    image *= _repeat_channels(1 - layer[..., 3] / 255)
    image += cv2.cvtColor(layer, cv2.COLOR_RGBA2RGB) * _repeat_channels(1 + 0.04 * generate_noise(side_px, 1.5, rng))
    target[canvas[..., 3] > 127] = 0


def draw_verge(image: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
    """Cover one side with foliage, grass or soil, whose dark gaps resemble cracks."""
    side_px = len(image)
    across, _ = _generate_axes(side_px, rng)
    cell_px = sample_log_uniform(2, 10, rng)
    across += sample_log_uniform(0.5, 12, rng) * generate_noise(side_px, 2 * cell_px, rng)
    relief = np.abs(generate_noise(side_px, 2.5 * cell_px, rng)) - 0.7
    relief += 0.7 * generate_noise(side_px, cell_px, rng) + 0.4 * generate_noise(side_px, 1.5, rng)
    brightness = np.exp(np.minimum(relief, 1) * rng.uniform(0.12, 0.55))
    hue = rng.uniform(0.02, 0.12) * generate_noise(side_px, 3 * cell_px, rng)
    red, green, blue = _sample_colour(45, 150, 0.08, rng) * (rng.uniform(0.6, 1.25), 1, rng.uniform(0.4, 0.8))
    texture = cv2.merge([brightness * (1 + hue) * float(red), brightness * float(green), brightness * float(blue)])
    alpha = np.clip(across, 0, 1)
    image += _repeat_channels(alpha) * (texture - image)
    target[alpha > 0.5] = 0


def _generate_crack_path(
    anchor: np.ndarray, length_px: float, anchor_fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the points [k, 2] of a jagged walk that passes `anchor` at `anchor_fraction` of `length_px`."""
    step_px = rng.uniform(2, 6)
    point_count = max(3, int(length_px / step_px))
    headings = rng.uniform(0, 2 * math.pi) + np.cumsum(rng.normal(0, rng.uniform(0.01, 0.15), point_count))
    headings += np.convolve(rng.normal(0, rng.uniform(0.12, 0.45), point_count + 2), (0.6, 1, 0.6), "valid")
    points = np.cumsum(step_px * np.column_stack([np.cos(headings), np.sin(headings)]), axis=0)
    return points - points[int(anchor_fraction * point_count)] + anchor


def _draw_polyline(canvas: np.ndarray, points: np.ndarray, thickness: int, line_type: int = cv2.LINE_AA) -> None:
    fixed_points = np.rint(points * 2**_SUBPIXEL_BITS).astype(np.int32)
    cv2.polylines(canvas, [fixed_points], False, (255,), thickness, line_type, _SUBPIXEL_BITS)


def _measure_grain(image: np.ndarray) -> float:
    """Return the robust standard deviation of the fine texture of `image`, relative to its brightness."""
    green = cv2.extractChannel(image, 1) + 8
    ratios = cv2.GaussianBlur(green, (3, 3), 0.7)[::4, ::4] / cv2.blur(green, (11, 11))[::4, ::4]
    return 1.5 * float(np.median(np.abs(ratios - 1)))


def _generate_axes(side_px: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's signed distance across and along a random line, which is often nearly axis-aligned."""
    angle = rng.uniform(0, 2 * math.pi) if rng.random() < 0.5 else rng.integers(4) * math.pi / 2 + rng.normal(0, 0.05)
    x = np.arange(side_px, dtype=np.float32) - rng.uniform(0, side_px)
    y = np.arange(side_px, dtype=np.float32)[:, None] - rng.uniform(0, side_px)
    return x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)


def _compute_band(distances_px: np.ndarray, width_px: float) -> np.ndarray:
    """Return the anti-aliased coverage of a band of `width_px` around a distance of zero."""
    return np.clip(width_px / 2 + 0.5 - np.abs(distances_px), 0, 1)


def _sample_colour(low: float, high: float, log_tint_std: float, rng: np.random.Generator) -> np.ndarray:
    return (rng.uniform(low, high) * np.exp(rng.normal(0, log_tint_std, 3))).astype(np.float32)


def _repeat_channels(values: np.ndarray) -> np.ndarray:
    """Map `values` [n, n] to [n, n, 3], which is several times faster to multiply by than a broadcast."""
    return cv2.cvtColor(values, cv2.COLOR_GRAY2RGB)


def _blend_colour(image: np.ndarray, target: np.ndarray, alpha: np.ndarray, colour: np.ndarray) -> None:
    image *= _repeat_channels(1 - alpha)
    image += cv2.merge([alpha * float(value) for value in colour])
    target[alpha > 0.5] = 0
