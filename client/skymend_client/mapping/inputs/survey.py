"""The photos of one site with their tagged positions and attitudes, before feature matching."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from skymend_client.geometry.camera import DEFAULT_FOCAL_35MM, angles_to_rotation, compute_focal_px
from skymend_client.geometry.geodesy import compute_distance_m
from skymend_client.geometry.homography import Size
from skymend_client.geometry.intrinsics import CameraIntrinsics
from skymend_client.mapping.core.site import Site
from skymend_common.utils.errors import InputError

log = logging.getLogger(__name__)

MIN_PHOTO_COUNT = 3
MAX_PHOTO_COUNT = 3000
DEFAULT_HEIGHT_M = 50.0
_NO_PARALLAX_MESSAGE = (
    "the camera hardly moves, as when hovering or turning on the spot, so there is no parallax to measure. "
    "Fly lanes over the site with 70% overlap along them and 60% between them"
)


@dataclass(frozen=True)
class SiteClusteringConfig:
    """A gap separates two sites if it exceeds all three minimums, or `max_gap_m`. No tuning set is recorded."""

    min_gap_m: float = 200.0
    min_gap_flight_heights: float = 4
    min_gap_photo_spacings: float = 5
    max_gap_m: float = 5000.0


CONFIG = SiteClusteringConfig()


@dataclass(frozen=True)
class Shot:
    """The metadata of one photo. An unknown value is NaN, and the angles follow `Track`'s gimbal convention."""

    name: str
    path: Path
    size: Size
    camera: str
    """Photos with the same camera, size and focal length share a calibration."""
    focal_35mm: float = np.nan
    lat: float = np.nan
    lon: float = np.nan
    altitude_m: float = np.nan
    height_m: float = np.nan
    yaw_deg: float = np.nan
    pitch_deg: float = np.nan
    roll_deg: float = np.nan

    @property
    def has_position(self) -> bool:
        return bool(abs(self.lat) <= 84 and abs(self.lon) <= 180 and (self.lat or self.lon))

    @property
    def intrinsics(self) -> CameraIntrinsics:
        """The initial intrinsics: the tagged focal length, a central principal point and no distortion."""
        focal_35mm = self.focal_35mm if self.focal_35mm > 0 else DEFAULT_FOCAL_35MM
        width, height = self.size
        name = f"{self.camera}, {width} x {height}, {focal_35mm:.0f} mm"
        focal_px = compute_focal_px(round(focal_35mm, 1), self.size)
        return CameraIntrinsics.from_focal_length(self.size, focal_px, name)

    @property
    def gravity_direction(self) -> np.ndarray:
        """Gravity's unit vector in the camera frame. It needs no heading, which drones often tag wrongly."""
        # Many drones write a pitch of exactly 0 when it is unknown.
        return -angles_to_rotation(0, self.pitch_deg or np.nan, np.nan_to_num(self.roll_deg))[2]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys that the workspace stores."""
        return {
            "name": self.name,
            "path": self.path,
            "size": self.size,
            "camera": self.camera,
            "focal_35mm": self.focal_35mm,
            "lat": self.lat,
            "lon": self.lon,
            "altitude_m": self.altitude_m,
            "height_m": self.height_m,
            "yaw_deg": self.yaw_deg,
            "pitch_deg": self.pitch_deg,
            "roll_deg": self.roll_deg,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], directory: Path) -> Self:
        """Invert `to_dict` for an image that is now in `directory`."""
        keys = "camera", "focal_35mm", "lat", "lon", "altitude_m", "height_m", "yaw_deg", "pitch_deg", "roll_deg"
        return cls(stored["name"], directory / stored["name"], tuple(stored["size"]), *(stored[key] for key in keys))


@dataclass
class Survey:
    """The shots of one site, and the exclusions and warnings that the stages have collected."""

    shots: list[Shot]
    site: Site
    positions: np.ndarray
    """[n, 3] in the site's coordinates, NaN without GPS."""
    take_off_altitude_m: float | None
    exclusion_reasons: dict[str, str] = field(default_factory=dict)
    """By the photo's name."""
    warnings: list[str] = field(default_factory=list)

    @property
    def has_position(self) -> np.ndarray:
        return np.isfinite(self.positions[:, 0])

    def add_warning(self, text: str) -> None:
        """Log `text` once, and keep it for the report."""
        if text not in self.warnings:
            self.warnings.append(text)
            log.warning("%s", text)


def build_survey(source: Path, shots: Sequence[Shot], exclusion_reasons: Mapping[str, str]) -> Survey:
    """Return the survey of the site with the most `shots`. Raise `InputError` naming `source` if it is unusable."""
    if len(shots) < MIN_PHOTO_COUNT:
        raise InputError(
            f"{source}: mapping needs at least {MIN_PHOTO_COUNT} usable photos, got {len(shots)}",
            code="survey_too_few_photos",
        )
    geotagged_shots = [shot for shot in shots if shot.has_position]
    if len(geotagged_shots) < MIN_PHOTO_COUNT:
        return Survey(list(shots), Site(), np.full((len(shots), 3), np.nan), None, dict(exclusion_reasons))
    flight_height_m = estimate_flight_height_m(geotagged_shots)
    other_site_reasons = _exclude_other_sites(geotagged_shots, flight_height_m)
    shots = [shot for shot in shots if shot.name not in other_site_reasons]
    geotagged_shots = [shot for shot in shots if shot.has_position]
    if len(geotagged_shots) < MIN_PHOTO_COUNT:
        raise InputError(
            f"{source}: the photos are too far apart to overlap. Fly one site with 70% overlap",
            code="survey_photos_too_far_apart",
        )
    lat, lon, altitudes_m, heights_m = np.array(
        [(shot.lat, shot.lon, shot.altitude_m, shot.height_m) for shot in geotagged_shots]
    ).T
    site = Site.from_coordinates(lat, lon)
    take_off_altitude_m = _compute_median(altitudes_m - heights_m, 0.0) if np.isfinite(heights_m).any() else None
    if take_off_altitude_m is not None:
        # The barometric height is less noisy than the GPS altitude, which only sets the datum.
        altitudes_m = np.where(np.isfinite(heights_m), heights_m + take_off_altitude_m, altitudes_m)
    has_position = np.array([shot.has_position for shot in shots])
    positions = np.full((len(shots), 3), np.nan)
    positions[has_position, :2] = site.to_metres(lat, lon)
    positions[has_position, 2] = np.where(np.isfinite(altitudes_m), altitudes_m, _compute_median(altitudes_m, 0.0))
    if np.ptp(positions[has_position, :2], axis=0).max() < max(1.0, 0.05 * flight_height_m):
        raise build_no_parallax_error(source)
    survey = Survey(shots, site, positions, take_off_altitude_m, {**exclusion_reasons, **other_site_reasons})
    if not np.isfinite(altitudes_m).any():
        survey.add_warning("The photos have no altitude tag, so heights are relative to the flight's level.")
    if other_site_reasons:
        survey.add_warning(
            f"The photos show several sites. The one with the most photos is mapped, and {len(other_site_reasons)} "
            f"photos are excluded, such as {next(iter(other_site_reasons))}. "
            "Put each site in its own directory and map it separately."
        )
    return survey


def build_no_parallax_error(source: Path) -> InputError:
    """Return the error for a `source` whose camera does not translate."""
    return InputError(f"{source}: {_NO_PARALLAX_MESSAGE}", code="survey_no_parallax")


def estimate_flight_height_m(shots: Sequence[Shot]) -> float:
    """Return the median height of the airborne `shots`, or `DEFAULT_HEIGHT_M` if none has one."""
    return _compute_median(np.array([shot.height_m for shot in shots if shot.height_m > 2]), DEFAULT_HEIGHT_M)


def label_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return the connected component of each of `node_count` nodes in the undirected graph of [k, 2] `edges`."""
    coordinates = tuple(np.reshape(edges, (-1, 2)).T.astype(int))
    graph = coo_array((np.ones(len(edges), bool), coordinates), (node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _exclude_other_sites(shots: Sequence[Shot], flight_height_m: float) -> dict[str, str]:
    """Cluster `shots` by single linkage, and return an exclusion reason for those outside the largest cluster."""
    lat, lon = np.array([(shot.lat, shot.lon) for shot in shots]).T
    phi, lam = np.radians([lat, lon])
    tree = KDTree(6.371e6 * np.column_stack([np.cos(phi) * np.cos(lam), np.cos(phi) * np.sin(lam), np.sin(phi)]))
    spacing_m = np.median(tree.query(tree.data, 2)[0][:, 1])
    gap_m = max(
        CONFIG.min_gap_m, CONFIG.min_gap_flight_heights * flight_height_m, CONFIG.min_gap_photo_spacings * spacing_m
    )
    labels = label_components(len(shots), tree.query_pairs(min(gap_m, CONFIG.max_gap_m), output_type="ndarray"))
    is_main_site = labels == np.bincount(labels).argmax()
    distances_km = compute_distance_m(lat, lon, lat[is_main_site][0], lon[is_main_site][0]) / 1000
    return {
        shots[index].name: f"taken at another site, {distances_km[index]:,.1f} km away"
        for index in np.flatnonzero(~is_main_site).tolist()
    }


def _compute_median(values: np.ndarray, default: float) -> float:
    return float(np.nanmedian(values)) if np.isfinite(values).any() else default
