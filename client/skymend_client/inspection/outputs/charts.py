"""The paper's histogram and Q-Q plot, as coordinates from 0 to 1 that the report draws."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

_MIN_SAMPLE_COUNT = 3
_BIN_COUNT = 20
_MAX_QQ_POINTS = 120
_MAX_Z_SCORE = 3.0
_AXIS_LIMITS = 0.02, 0.1, 0.2, 0.4, 1, math.inf


@dataclass(frozen=True)
class DistributionPlot:
    title: str
    sample_count: int
    mean: float
    standard_deviation: float
    axis_max: float
    """The ratio at the end of the axis."""
    bar_heights: list[float]
    max_bin_count: int
    qq_points: list[tuple[float, float]]
    normal_line: tuple[float, float]
    """The heights of the fitted normal distribution at the Q-Q plot's left and right edges."""


def build_distribution_plot(title: str, ratios: np.ndarray) -> DistributionPlot | None:
    """Return the plots of the [n] `ratios`, or None if there are too few."""
    if len(ratios) < _MIN_SAMPLE_COUNT:
        return None
    axis_max = next(limit for limit in _AXIS_LIMITS if ratios.max() <= limit)
    bin_counts = np.histogram(ratios, _BIN_COUNT, (0, axis_max))[0]
    ranks = np.unique(np.linspace(0, len(ratios) - 1, _MAX_QQ_POINTS).round().astype(int))
    z_scores = np.array([NormalDist().inv_cdf((rank + 0.5) / len(ratios)) for rank in ranks])
    qq_x = np.clip(z_scores / _MAX_Z_SCORE / 2 + 0.5, 0, 1)
    qq_y = np.sort(ratios)[ranks] / axis_max
    mean = float(ratios.mean())
    standard_deviation = float(ratios.std(ddof=1))
    half_range = _MAX_Z_SCORE * standard_deviation
    return DistributionPlot(
        title=title,
        sample_count=len(ratios),
        mean=mean,
        standard_deviation=standard_deviation,
        axis_max=axis_max,
        bar_heights=(bin_counts / bin_counts.max()).tolist(),
        max_bin_count=int(bin_counts.max()),
        qq_points=list(zip(qq_x.tolist(), qq_y.tolist(), strict=True)),
        normal_line=((mean - half_range) / axis_max, (mean + half_range) / axis_max),
    )
