"""Structure from motion (aerial triangulation) of a whole survey, with a reason for each excluded photo."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from skymend_client.geometry.camera import View
from skymend_client.mapping.core.workspace import Workspace
from skymend_client.mapping.inputs.survey import MIN_PHOTO_COUNT, Survey, build_no_parallax_error
from skymend_client.mapping.poses import refinement
from skymend_client.mapping.poses.alignment import align_reconstruction
from skymend_client.mapping.poses.bundle_adjustment import run_bundle_adjustment
from skymend_client.mapping.poses.matching import MIN_MATCH_COUNT, SurveyMatcher
from skymend_client.mapping.poses.orientation import PoseInitializer
from skymend_client.mapping.poses.reconstruction import MIN_PARALLAX_DEG, Reconstruction
from skymend_common.utils.errors import InputError

_TEXTURELESS_REASON = "it shows a textureless surface, such as water, snow or sky"
_ISOLATED_REASON = "it overlaps too little with any other photo"
_DISCONNECTED_REASON = "it belongs to a separate group of photos, of another site or with too little overlap to join"
_NO_POSE_REASON = "no pose fits its matches: it may be blurred, or show moving objects"
_OVERLAP_HINT = "Fly with 70% overlap along the lanes and 60% between them, or 85% over woods and crops"
_HINTS = {
    _TEXTURELESS_REASON: "Fly higher, or along the shore, so that a third of each photo shows firm, textured ground",
    _ISOLATED_REASON: _OVERLAP_HINT,
    _DISCONNECTED_REASON: "Map each site separately, or fly lanes that join the groups",
    _NO_POSE_REASON: "Fly slower or in better light, with 70% overlap",
}


@dataclass(frozen=True)
class ReconstructionConfig:
    """No tuning set is recorded. Checked on the Brighton Beach survey and on generated towns."""

    min_registered_ratio: float = 0.9
    """If initialisation from GPS registers a smaller fraction of the photos, the incremental mapper is tried too."""
    points_per_view: int = 1600
    max_errors_px: tuple[float, ...] = (2.0, 1.0)
    """The outlier threshold after each bundle adjustment, at the image size of tie point refinement."""
    max_lane_width_ratio: float = 0.08
    """Relative to the median range. Cameras that deviate less from a line form a single lane."""
    min_direction_spread_deg: float = 12
    """The spread of the optical axes from which the focal length is observable."""
    distortion_probe: float = 0.01
    """The step in k1 for the finite difference along a single lane."""
    max_distortion_correction: float = 0.15
    max_gps_residual_m: float = 30.0
    """A larger median residual gives a warning."""


CONFIG = ReconstructionConfig()


def reconstruct_survey(source: Path, survey: Survey, workspace: Workspace) -> Reconstruction:
    """Register the photos in the coordinates of `survey.site`, and record exclusions and warnings in `survey`.

    Raise an `InputError` that names `source` if no photo can be registered.
    """
    matcher = SurveyMatcher(survey, workspace)
    matcher.match_all()
    photo_count = len(survey.shots)
    parallaxes_deg = [geometry.parallax_deg for geometry in matcher.geometries.values()]
    parallaxes_deg += [0.0] * len(matcher.static_pairs)
    is_textured = len(matcher.textureless_images) < photo_count / 2
    if parallaxes_deg and np.percentile(parallaxes_deg, 90) < MIN_PARALLAX_DEG and is_textured:
        raise build_no_parallax_error(source)
    components = matcher.label_images()
    component_sizes = np.bincount(components)
    has_gps = np.bincount(components, survey.has_position) >= MIN_PHOTO_COUNT
    # Only GPS can put separate components into one coordinate system.
    selected_labels = np.flatnonzero(has_gps) if survey.site.epsg else np.array([component_sizes.argmax()])
    selected_labels = selected_labels[component_sizes[selected_labels] >= MIN_PHOTO_COUNT]
    initializers = (PoseInitializer(matcher, np.flatnonzero(components == label)) for label in selected_labels)
    parts = [part for initializer in initializers if (part := _reconstruct_component(initializer, survey, workspace))]

    def get_exclusion_reason(index: int) -> str:
        if index in matcher.read_errors:
            return matcher.read_errors[index]
        if index in matcher.textureless_images:
            return _TEXTURELESS_REASON
        if components[index] in selected_labels:
            return _NO_POSE_REASON
        return _DISCONNECTED_REASON if component_sizes[components[index]] > 2 else _ISOLATED_REASON

    registered_names = {view.name for part in parts for view in part.views}
    reasons_by_name = {
        shot.name: get_exclusion_reason(index)
        for index, shot in enumerate(survey.shots)
        if shot.name not in registered_names
    }
    reasons = list(reasons_by_name.values())
    if not parts:
        reason = max(dict.fromkeys(reasons), key=reasons.count)
        raise InputError(
            f"{source}: no photo could be registered. For {reasons.count(reason)} of the {photo_count}, {reason}. "
            f"{_HINTS.get(reason, 'Copy the photos again')}",
            code="survey_no_photo_registered",
        )
    survey.exclusion_reasons |= reasons_by_name
    for reason, hint in _HINTS.items():
        if names := [name for name in reasons_by_name if reasons_by_name[name] == reason]:
            survey.add_warning(
                f"{len(names)} of {photo_count} photos are excluded, such as {names[0]}: {reason}. {hint}."
            )
    if len(parts) > 1:
        survey.add_warning(
            f"The photos form {len(parts)} groups that only GPS joins, so steps between them are errors. "
            f"{_OVERLAP_HINT}."
        )
    return Reconstruction.from_parts(parts)


def get_pose_priors(reconstruction: Reconstruction, survey: Survey) -> tuple[np.ndarray, np.ndarray]:
    """Return each view's GPS position and its gimbal's direction of gravity, both [views, 3] and NaN if unknown."""
    indices_by_name = {shot.name: index for index, shot in enumerate(survey.shots)}
    indices = [indices_by_name[view.name] for view in reconstruction.views]
    return survey.positions[indices], np.array([survey.shots[index].gravity_direction for index in indices])


def _reconstruct_component(initializer: PoseInitializer, survey: Survey, workspace: Workspace) -> Reconstruction | None:
    """Initialise, refine, adjust and align one component. Return None if too few of its photos fit."""
    reconstruction = _initialize_poses(initializer, workspace)
    if reconstruction is None or (reconstruction := _drop_weak_views(reconstruction)) is None:
        return None
    reconstruction = align_reconstruction(reconstruction, *get_pose_priors(reconstruction, survey))
    reconstruction = refinement.refine_observations(reconstruction.subsample_points(CONFIG.points_per_view), workspace)
    median_side_px = np.median([max(view.intrinsics.size) for view in reconstruction.views])
    pixel_scale = max(1.0, median_side_px / refinement.CONFIG.side_px)
    pass_count = len(CONFIG.max_errors_px)
    for pass_index in range(pass_count):
        workspace.progress("Bundle adjustment", pass_index, pass_count)
        if (reconstruction := _drop_weak_views(reconstruction.subsample_points(CONFIG.points_per_view))) is None:
            return None
        max_error_px = CONFIG.max_errors_px[pass_index] * pixel_scale
        reconstruction = _adjust_and_calibrate(reconstruction, max_error_px / 3, survey, is_first_pass=pass_index == 0)
        errors_px = reconstruction.errors_px
        reconstruction = reconstruction.select_observations(errors_px < max(max_error_px, 3 * np.median(errors_px)))
    workspace.progress("Bundle adjustment", pass_count, pass_count)
    if (reconstruction := _drop_weak_views(reconstruction)) is None:
        return None
    gps_positions, gimbal_gravity = get_pose_priors(reconstruction, survey)
    if survey.site.epsg and np.isfinite(gps_positions[:, 0]).sum() < 2:
        return None
    reconstruction = align_reconstruction(reconstruction, gps_positions, gimbal_gravity)
    if survey.site.epsg:
        residual_m = np.nanmedian(np.linalg.norm(reconstruction.positions - gps_positions, axis=1))
        if residual_m > CONFIG.max_gps_residual_m:
            survey.add_warning(
                f"The GPS tags lie {residual_m:.0f} m from the reconstructed positions, "
                "so the map's position and scale are uncertain."
            )
    return reconstruction


def _initialize_poses(initializer: PoseInitializer, workspace: Workspace) -> Reconstruction | None:
    """Initialise from GPS, and fall back to the incremental mapper if that registers more photos."""
    workspace.progress("Registering photos", 0, 1)
    reconstruction = initializer.initialize_from_gps()
    if reconstruction is None or len(reconstruction.views) < CONFIG.min_registered_ratio * len(initializer.shots):
        workspace.progress("Registering photos incrementally", 0, 1)
        incremental = initializer.initialize_incrementally(workspace.thread_count)
        if incremental and (reconstruction is None or len(incremental.views) > len(reconstruction.views)):
            reconstruction = incremental
        workspace.progress("Registering photos incrementally", 1, 1)
    workspace.progress("Registering photos", 1, 1)
    return reconstruction


def _adjust_and_calibrate(
    reconstruction: Reconstruction, tolerance_px: float, survey: Survey, is_first_pass: bool
) -> Reconstruction:
    """Run a bundle adjustment that refines the intrinsics which the flight's geometry makes observable."""
    gps_positions, _ = get_pose_priors(reconstruction, survey)
    if is_first_pass and _is_focal_length_observable(reconstruction):
        return run_bundle_adjustment(reconstruction, tolerance_px, gps_positions, refine_intrinsics="focal")
    if _is_single_lane(reconstruction):
        reconstruction = run_bundle_adjustment(reconstruction, tolerance_px, gps_positions, refine_intrinsics="radial")
        return _correct_doming(reconstruction, tolerance_px, survey)
    return run_bundle_adjustment(reconstruction, tolerance_px, gps_positions, refine_intrinsics="tangential")


def _drop_weak_views(reconstruction: Reconstruction) -> Reconstruction | None:
    """Repeatedly drop the views with too few observations. Return None if fewer than `MIN_PHOTO_COUNT` remain."""
    while len(reconstruction.views) >= MIN_PHOTO_COUNT:
        is_supported = reconstruction.observation_counts >= MIN_MATCH_COUNT * 3 // 4
        if is_supported.all():
            return reconstruction
        reconstruction = reconstruction.select_views(is_supported)
    return None


def _is_single_lane(reconstruction: Reconstruction) -> bool:
    positions = reconstruction.positions
    lateral_deviation = np.linalg.svd(positions - positions.mean(axis=0))[1][1] / np.sqrt(len(positions))
    return bool(lateral_deviation < CONFIG.max_lane_width_ratio * np.median(reconstruction.ranges))


def _correct_doming(reconstruction: Reconstruction, tolerance_px: float, survey: Survey) -> Reconstruction:
    """Choose the radial distortion k1 at which the camera tilts agree with the gimbal.

    Along a single lane, a curved flight over domed ground fits the images as well as a distorted lens does.
    """
    gps_positions, gimbal_gravity = get_pose_priors(reconstruction, survey)
    if np.isnan(gimbal_gravity).any():
        return reconstruction

    def adjust_with_offset(k1_offset: float) -> Reconstruction:
        views = [_offset_distortion(view, k1_offset) for view in reconstruction.views]
        return run_bundle_adjustment(replace(reconstruction, views=views), 3 * tolerance_px, gps_positions)

    def compute_tilt_residuals(candidate: Reconstruction) -> np.ndarray:
        directions = np.array(
            [view.rotation @ gravity for view, gravity in zip(candidate.views, gimbal_gravity, strict=True)]
        )
        directions -= directions.mean(axis=0)
        return (directions @ candidate.views[0].rotation).ravel()

    residuals = compute_tilt_residuals(reconstruction)
    probe_residuals = compute_tilt_residuals(adjust_with_offset(CONFIG.distortion_probe))
    jacobian = (probe_residuals - residuals) / CONFIG.distortion_probe
    k1_offset = -(residuals @ jacobian) / (jacobian @ jacobian + 1e-9)
    limit = CONFIG.max_distortion_correction
    corrected = adjust_with_offset(float(np.clip(k1_offset, -limit, limit)))
    return corrected if np.median(corrected.errors_px) < 2 * np.median(reconstruction.errors_px) else reconstruction


def _offset_distortion(view: View, k1_offset: float) -> View:
    k1, *other_terms = view.intrinsics.distortion
    return replace(view, intrinsics=replace(view.intrinsics, distortion=(k1 + k1_offset, *other_terms)))


def _is_focal_length_observable(reconstruction: Reconstruction) -> bool:
    """Return whether the optical axes differ enough. With parallel axes, focal length and depth are ambiguous."""
    directions = np.array([view.rotation[:, 2] for view in reconstruction.views])
    return bool(np.linalg.norm(directions.mean(axis=0)) < np.cos(np.radians(CONFIG.min_direction_spread_deg)))
