"""Georeference a reconstruction by ground control points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from skymend_client.mapping.core.site import Site
from skymend_client.mapping.core.storage import ControlResult
from skymend_client.mapping.inputs.control import ControlPoint
from skymend_client.mapping.inputs.survey import Survey
from skymend_client.mapping.poses.alignment import fit_rotation
from skymend_client.mapping.poses.bundle_adjustment import run_bundle_adjustment
from skymend_client.mapping.poses.reconstruction import Reconstruction
from skymend_common.utils.errors import InputError


@dataclass(frozen=True)
class GroundControlConfig:
    """No tuning set is recorded. Checked on generated surveys."""

    point_weight: int = 8
    """A control point enters the bundle adjustment this many times, to outweigh the tie points."""
    mark_tolerance_deg: float = 0.6
    max_gps_distance_m: float = 200.0
    min_spread_ratio: float = 0.1
    """Relative to the median range. Points that deviate less from a line determine only a translation."""
    max_residual_ratio: float = 0.04
    """Relative to the median range. No deformation of the reconstruction explains a larger residual."""


CONFIG = GroundControlConfig()


def apply_ground_control(
    reconstruction: Reconstruction, points: Sequence[ControlPoint], survey: Survey, path: Path
) -> tuple[Reconstruction, tuple[ControlResult, ...]]:
    """Fit `reconstruction` to the control `points`, and return it with the residual at each point.

    The site and the take-off altitude of `survey` are updated to match. Errors name `path`, the file of the points.
    """
    usable_points, fit_points = _select_points(reconstruction, points, survey, path)
    lat, lon, altitudes_m = np.array([(point.lat, point.lon, point.altitude_m) for point in fit_points]).T
    has_gps = bool(survey.site.epsg)
    site = survey.site if has_gps else Site.from_coordinates(lat, lon)
    if not has_gps and np.isnan(altitudes_m).any():
        raise InputError(
            f"{path}: without GPS, control points need heights. Give 0 for points on level ground",
            code="control_no_heights",
        )
    tracks = [_triangulate_marks(reconstruction, point) for point in fit_points]
    source = np.concatenate([track.points for track in tracks])
    target = np.column_stack([site.to_metres(lat, lon), np.where(np.isnan(altitudes_m), source[:, 2], altitudes_m)])
    distance_m = np.linalg.norm((target - source)[:, :2], axis=1).min()
    if has_gps and not distance_m < CONFIG.max_gps_distance_m:
        raise InputError(
            f"{path}: the control points must lie within {CONFIG.max_gps_distance_m:.0f} m of their position by GPS, "
            f"got {distance_m:,.0f} m. Check the coordinate system, and put east first",
            code="control_far_from_photos",
        )
    centred_source = source - source.mean(axis=0)
    centred_target = target - target.mean(axis=0)
    median_range = float(np.median(reconstruction.ranges))
    is_spread = len(fit_points) >= 3 and np.linalg.svd(centred_source)[1][1] > CONFIG.min_spread_ratio * median_range
    if not is_spread and not has_gps:
        raise InputError(
            f"{path}: without GPS, three control points are needed, spread wide and not collinear",
            code="control_degenerate_layout",
        )
    scale = float(np.linalg.norm(centred_target) / np.linalg.norm(centred_source)) if is_spread else 1.0
    rotation = fit_rotation(centred_source, centred_target) if is_spread else np.eye(3)
    residuals_m = np.linalg.norm(scale * centred_source @ rotation.T - centred_target, axis=1)
    if residuals_m.max() > CONFIG.max_residual_ratio * scale * median_range or rotation[2, 2] < 0:
        raise InputError(
            f"{path}: the control points do not fit the photos ({fit_points[residuals_m.argmax()].name} has the "
            f"largest residual, {residuals_m.max():.1f} m). Check the coordinates and marks",
            code="control_residual_too_large",
        )
    initial_altitude_m = float(np.median(reconstruction.positions[:, 2]))
    translation = target.mean(axis=0) - scale * rotation @ source.mean(axis=0)
    reconstruction = reconstruction.apply_similarity(scale, rotation, translation)
    if is_spread:
        reconstruction = _adjust_to_control(reconstruction, tracks, target)
    else:
        survey.add_warning(
            "Fewer than three control points, or collinear ones, only shift the map. Spread three or more."
        )
    survey.site = site
    if survey.take_off_altitude_m is not None:
        survey.take_off_altitude_m += float(np.median(reconstruction.positions[:, 2])) - initial_altitude_m
    return reconstruction, _measure_residuals(reconstruction, usable_points, site)


def _select_points(
    reconstruction: Reconstruction, points: Sequence[ControlPoint], survey: Survey, path: Path
) -> tuple[list[ControlPoint], list[ControlPoint]]:
    """Return the `points` that can be triangulated, and those of them that enter the fit. Warn about the others."""
    usable_points = [point for point in points if len(_triangulate_marks(reconstruction, point).points)]
    if not usable_points:
        raise InputError(
            f"{path}: no control point has consistent marks in two registered photos. Check the names and pixels",
            code="control_no_usable_points",
        )
    if names := [point.name for point in points if point not in usable_points]:
        survey.add_warning(
            f"Control points without consistent marks in two registered photos are unused: {', '.join(names)}."
        )
    candidates = [point for point in usable_points if not point.is_check_point]
    if not candidates:
        raise InputError(
            f"{path} has only check points. Remove CHK- from the names of three or more",
            code="control_only_check_points",
        )
    fit_points = [point for point in candidates if np.isfinite(point.altitude_m)] or candidates
    if names := [point.name for point in candidates if point not in fit_points]:
        survey.add_warning(
            f"Control points without a height only check the map, since other points have one: {', '.join(names)}."
        )
    return usable_points, fit_points


def _measure_residuals(
    reconstruction: Reconstruction, points: Sequence[ControlPoint], site: Site
) -> tuple[ControlResult, ...]:
    results = []
    for point in points:
        track = _triangulate_marks(reconstruction, point)
        if len(track.points):
            error_m = track.points[0] - (*site.to_metres(point.lat, point.lon), point.altitude_m)
            results.append(
                ControlResult(name=point.name, photos=len(track.pixels), error_m=tuple(np.nan_to_num(error_m)))
            )
    return tuple(results)


def _triangulate_marks(reconstruction: Reconstruction, point: ControlPoint) -> Reconstruction:
    """Return a reconstruction of `point` alone from its marks, which is empty if they do not intersect."""
    marks = {name.casefold(): pixel for name, pixel in point.marks.items()}
    names = (view.name.casefold() for view in reconstruction.views)
    pixels_by_view = {
        index: pixel
        for index, name in enumerate(names)
        if (pixel := marks.get(name) or marks.get(name.rpartition("/")[2]))
    }
    track = Reconstruction(
        views=reconstruction.views,
        points=np.zeros((1, 3)),
        view_indices=np.array(list(pixels_by_view), int),
        point_indices=np.zeros(len(pixels_by_view), int),
        pixels=np.reshape(list(pixels_by_view.values()), (-1, 2)),
    )
    return track.triangulate_points(CONFIG.mark_tolerance_deg)


def _adjust_to_control(
    reconstruction: Reconstruction, tracks: Sequence[Reconstruction], positions: np.ndarray
) -> Reconstruction:
    """Run a bundle adjustment with the point of each of `tracks` fixed at [n, 3] `positions`.

    This removes the doming that nadir photos with unknown lens distortion leave.
    """
    tie_point_count = len(reconstruction.points)
    copies = list(tracks) * CONFIG.point_weight
    copy_point_indices = (track.point_indices + index for index, track in enumerate(copies, tie_point_count))
    combined = Reconstruction(
        views=reconstruction.views,
        points=np.vstack([reconstruction.points, *[positions] * CONFIG.point_weight]),
        view_indices=np.concatenate([reconstruction.view_indices, *(track.view_indices for track in copies)]),
        point_indices=np.concatenate([reconstruction.point_indices, *copy_point_indices]),
        pixels=np.vstack([reconstruction.pixels, *(track.pixels for track in copies)]),
    )
    combined = run_bundle_adjustment(
        combined,
        tolerance_px=max(reconstruction.views[0].intrinsics.size) / 500,
        refine_intrinsics="tangential",
        fixed_point_indices=range(tie_point_count, len(combined.points)),
        max_iterations=40,
    )
    return replace(reconstruction, views=combined.views, points=combined.points[:tie_point_count])
