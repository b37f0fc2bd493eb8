"""Privacy accounting with the Renyi accountant of Google's dp-accounting."""

from collections.abc import Mapping
from functools import lru_cache


def compute_epsilon(releases: Mapping[float, int], delta: float) -> float:
    """Return the epsilon at `delta` of `releases`, which counts the Gaussian mechanisms by noise multiplier."""
    return _compose_releases(tuple(sorted(releases.items())), delta) if releases else 0.0


@lru_cache(maxsize=64)
def _compose_releases(releases: tuple[tuple[float, int], ...], delta: float) -> float:
    import dp_accounting

    accountant = dp_accounting.rdp.RdpAccountant()
    for multiplier, count in releases:
        accountant.compose(dp_accounting.GaussianDpEvent(multiplier), count)
    return float(accountant.get_epsilon(delta))


def calibrate_noise_multiplier(epsilon: float, delta: float) -> float:
    """Return the noise multiplier at which one release costs `epsilon`. Releases compose as 1 / multiplier^2."""
    import dp_accounting

    return dp_accounting.calibrate_dp_mechanism(
        dp_accounting.rdp.RdpAccountant,
        dp_accounting.GaussianDpEvent,
        epsilon,
        delta,
        dp_accounting.ExplicitBracketInterval(1e-2, 1e5),
    )
