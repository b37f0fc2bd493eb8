"""Initial poses for a connected component of the match graph: from GPS and attitude, or else incrementally."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pycolmap

from skymend_client.geometry.camera import View
from skymend_client.geometry.vectors import normalize_vectors
from skymend_client.mapping.inputs.survey import MIN_PHOTO_COUNT, Shot, label_components
from skymend_client.mapping.poses.alignment import DOWN, fit_rotation
from skymend_client.mapping.poses.bundle_adjustment import run_bundle_adjustment
from skymend_client.mapping.poses.colmap import from_colmap_image, from_colmap_model, to_colmap_cameras, to_colmap_model
from skymend_client.mapping.poses.features import DETECTION_SIDE_PX, FeatureType
from skymend_client.mapping.poses.matching import MIN_MATCH_COUNT, SurveyMatcher, TwoViewGeometry
from skymend_client.mapping.poses.reconstruction import Reconstruction

_FEATURE_TYPES: tuple[FeatureType, ...] = "orb", "sift"


@dataclass(frozen=True)
class InitializationConfig:
    """Pixel values are at the image size of feature detection.

    No tuning set is recorded. Checked on the Brighton Beach survey and on generated towns.
    """

    coarse_tolerance_deg: float = 5.0
    coarse_points_per_view: int = 100
    coarse_loss_scale_px: int = 4
    fine_tolerance_deg: float = 1.5
    fine_points_per_view: int = 250
    fine_loss_scale_px: int = 1
    final_tolerance_deg: float = 0.5
    max_inlier_error_px: float = 2.5
    min_inlier_ratio: float = 0.4
    max_registration_error_px: int = 3
    """The reprojection error in resection and in the incremental mapper."""


CONFIG = InitializationConfig()


class PoseInitializer:
    """Initialises the images `image_indices` of `matcher`.

    They are renumbered from 0, and each image's ORB and SIFT keypoints are concatenated.
    """

    def __init__(self, matcher: SurveyMatcher, image_indices: np.ndarray) -> None:
        self.shots: list[Shot] = [matcher.survey.shots[index] for index in image_indices]
        self._gps_positions = matcher.survey.positions[image_indices]
        self._keypoints = [
            np.concatenate(
                [matcher.keypoints.get((index, feature_type), np.empty((0, 2))) for feature_type in _FEATURE_TYPES]
            )
            for index in image_indices
        ]
        local_indices = {int(index): local_index for local_index, index in enumerate(image_indices)}
        self._geometries: list[TwoViewGeometry] = []
        for (first, second), geometry in matcher.geometries.items():
            if first in local_indices and second in local_indices:
                is_sift = geometry.feature_type == "sift"
                offsets = [len(matcher.keypoints[index, "orb"]) if is_sift else 0 for index in geometry.pair]
                pair = local_indices[first], local_indices[second]
                self._geometries.append(replace(geometry, pair=pair, matches=geometry.matches + offsets))
        self._pixel_scale = max(1.0, float(np.median([max(shot.size) for shot in self.shots])) / DETECTION_SIDE_PX)
        """Pixels of an original photo per pixel of feature detection."""

    def initialize_from_gps(self) -> Reconstruction | None:
        """Triangulate from the GPS positions and averaged rotations, and run a coarse and a fine bundle adjustment.

        Return None if fewer than `MIN_PHOTO_COUNT` views fit.
        """
        is_registered = np.isfinite(self._gps_positions[:, 0])
        if is_registered.sum() < MIN_PHOTO_COUNT or (views := self._estimate_initial_views()) is None:
            return None
        all_tracks = self._build_tracks(views)
        tracks = all_tracks.select_views(is_registered)
        for tolerance_deg, points_per_view, loss_scale_px, is_final in (
            (CONFIG.coarse_tolerance_deg, CONFIG.coarse_points_per_view, CONFIG.coarse_loss_scale_px, False),
            (CONFIG.fine_tolerance_deg, CONFIG.fine_points_per_view, CONFIG.fine_loss_scale_px, True),
        ):
            reconstruction = tracks.triangulate_points(tolerance_deg).subsample_points(points_per_view)
            is_supported = reconstruction.observation_counts >= MIN_MATCH_COUNT // 2
            if is_supported.sum() < MIN_PHOTO_COUNT:
                return None
            reconstruction = run_bundle_adjustment(
                reconstruction.select_views(is_supported),
                self._pixel_scale * loss_scale_px,
                self._gps_positions[is_registered][is_supported],
                refine_intrinsics="radial" if is_final else "fixed",
            )
            is_registered[is_registered] = is_supported
            tracks = replace(tracks.select_views(is_supported), views=reconstruction.views)
        if not is_registered.all():
            registered_views = dict(zip(np.flatnonzero(is_registered).tolist(), tracks.views, strict=True))
            tracks = self._resect_remaining_views(all_tracks, registered_views)
        reconstruction = tracks.triangulate_points(CONFIG.final_tolerance_deg)
        inlier_mask = reconstruction.errors_px < CONFIG.max_inlier_error_px * self._pixel_scale
        inlier_counts = np.bincount(reconstruction.view_indices[inlier_mask], minlength=len(reconstruction.views))
        # Repetitive structure, such as a row of houses, gives outliers, so many inliers suffice even at a low ratio.
        required_counts = np.minimum(CONFIG.min_inlier_ratio * tracks.observation_counts, 4 * MIN_MATCH_COUNT)
        is_supported = inlier_counts > required_counts
        if is_supported.sum() < MIN_PHOTO_COUNT:
            return None
        return reconstruction.select_observations(inlier_mask).select_views(is_supported)

    def _resect_remaining_views(self, tracks: Reconstruction, registered_views: dict[int, View]) -> Reconstruction:
        """Register the views with a missing or wrong GPS tag against the points that `registered_views` triangulate."""
        views = [
            registered_views.get(index, replace(view, position=np.zeros(3))) for index, view in enumerate(tracks.views)
        ]
        is_registered = np.isin(np.arange(len(views)), list(registered_views))
        mask = is_registered[tracks.view_indices]
        registered_tracks = Reconstruction(
            views, tracks.points, tracks.view_indices[mask], tracks.point_indices[mask], tracks.pixels[mask]
        )
        points, inlier_mask = registered_tracks.intersect_rays(CONFIG.final_tolerance_deg)
        is_triangulated = np.isin(tracks.point_indices, registered_tracks.point_indices[inlier_mask])
        refined_intrinsics = {view.intrinsics.name: view.intrinsics for view in registered_views.values()}
        options = pycolmap.AbsolutePoseEstimationOptions()
        options.ransac.max_error = CONFIG.max_registration_error_px * self._pixel_scale
        options.ransac.random_seed = 0
        for index in np.flatnonzero(~is_registered):
            view: View = views[index]
            rows = tracks.rows_by_view[index][is_triangulated[tracks.rows_by_view[index]]]
            if len(rows) < MIN_MATCH_COUNT:
                continue
            intrinsics = refined_intrinsics.get(view.intrinsics.name, view.intrinsics)
            camera = to_colmap_cameras([intrinsics])[intrinsics]
            estimate = pycolmap.estimate_and_refine_absolute_pose(
                tracks.pixels[rows], points[tracks.point_indices[rows]], camera, options
            )
            if estimate and estimate["num_inliers"] >= MIN_MATCH_COUNT:
                pose = estimate["cam_from_world"].inverse()
                views[index] = replace(
                    view, intrinsics=intrinsics, rotation=pose.rotation.matrix(), position=pose.translation.copy()
                )
                is_registered[index] = True
        return replace(tracks, views=views).select_views(is_registered)

    def initialize_incrementally(self, thread_count: int) -> Reconstruction | None:
        """Run COLMAP's incremental mapper, which needs no pose prior but is superlinear in the number of images."""
        cameras = to_colmap_cameras([shot.intrinsics for shot in self.shots])
        options = pycolmap.IncrementalPipelineOptions(
            min_model_size=MIN_PHOTO_COUNT,
            extract_colors=False,
            random_seed=0,
            num_threads=thread_count,
            ba_refine_focal_length=False,
        )
        options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.5
        options.ba_global_max_refinements = options.ba_local_max_refinements = 1
        options.ba_global_function_tolerance = options.ba_local_function_tolerance = 1e-4
        options.triangulation.ignore_two_view_tracks = False
        options.mapper.init_min_tri_angle = 6.0
        options.mapper.abs_pose_min_num_inliers = 15
        max_error_px = CONFIG.max_registration_error_px * self._pixel_scale
        options.mapper.filter_max_reproj_error = options.mapper.init_max_error = max_error_px
        with tempfile.TemporaryDirectory() as directory:
            database_path = Path(directory, "matches.db")
            with pycolmap.Database.open(database_path) as database, pycolmap.DatabaseTransaction(database):
                self._write_database(database, [cameras[shot.intrinsics] for shot in self.shots])
            models = pycolmap.incremental_mapping(database_path, directory, directory, options)
        if not models:
            return None
        model = max(models.values(), key=lambda candidate: candidate.num_reg_images())
        views = {}
        for image_id in sorted(model.reg_image_ids()):
            shot: Shot = self.shots[image_id - 1]
            views[image_id] = from_colmap_image(model.image(image_id), shot.path, shot.intrinsics.name)
        return from_colmap_model(model, views) if len(views) >= MIN_PHOTO_COUNT else None

    def _write_database(self, database: pycolmap.Database, cameras: Sequence[pycolmap.Camera]) -> None:
        """Write the keypoints and verified matches. `cameras` has one item per shot."""
        for camera in {camera.camera_id: camera for camera in cameras}.values():
            database.write_camera(camera, use_camera_id=True)
        for image_id, (shot, camera, keypoints) in enumerate(zip(self.shots, cameras, self._keypoints, strict=True), 1):
            database.write_image(pycolmap.Image(name=shot.name, camera_id=camera.camera_id, image_id=image_id), True)
            database.write_keypoints(image_id, keypoints.astype(np.float32))
        for geometry in self._geometries:
            record = pycolmap.TwoViewGeometry(inlier_matches=geometry.matches.astype(np.uint32))
            record.config = pycolmap.TwoViewGeometryConfiguration.CALIBRATED
            database.write_two_view_geometry(geometry.pair[0] + 1, geometry.pair[1] + 1, record)

    def _estimate_initial_views(self) -> list[View] | None:
        """Return views at the GPS positions with rotations from rotation averaging, or None if that fails."""
        views = [View(shot.name, shot.path, shot.intrinsics, np.eye(3), np.zeros(3)) for shot in self.shots]
        model = to_colmap_model(
            Reconstruction(views, np.empty((0, 3)), np.empty(0, int), np.empty(0, int), np.empty((0, 2)))
        )
        graph = pycolmap.PoseGraph()
        for geometry in self._geometries:
            edge = pycolmap.PoseGraphEdge(pycolmap.Rigid3d(np.column_stack([geometry.rotation, geometry.translation])))
            edge.num_matches = len(geometry.matches)
            graph.add_edge(geometry.pair[0] + 1, geometry.pair[1] + 1, edge)
        options = pycolmap.RotationEstimatorOptions(random_seed=0, max_rotation_error_deg=0)
        if not pycolmap.run_rotation_averaging(options, graph, model, []) or model.num_reg_images() < len(views):
            return None
        rotations = np.array(
            [model.image(index + 1).cam_from_world().rotation.matrix().T for index in range(len(views))]
        )
        alignment = self._fit_global_rotation(rotations)
        return [
            replace(view, rotation=alignment @ rotations[index], position=self._gps_positions[index])
            for index, view in enumerate(views)
        ]

    def _fit_global_rotation(self, rotations: np.ndarray) -> np.ndarray:
        """Return the rotation of all [views, 3, 3] `rotations` that fits baselines to GPS and gravity to the gimbal."""
        first, second = np.array([geometry.pair for geometry in self._geometries]).T
        translations = [geometry.translation for geometry in self._geometries]
        baselines = np.einsum("nij,nj->ni", rotations[second], translations)
        gps_baselines = np.nan_to_num(self._gps_positions[first] - self._gps_positions[second])
        baseline_weights = np.minimum(np.linalg.norm(gps_baselines, axis=1, keepdims=True) / 5, 1)
        gimbal_gravity = np.array([shot.gravity_direction for shot in self.shots])
        has_gimbal = np.isfinite(gimbal_gravity).any()
        # Without a gimbal reading, assume nadir views with a low weight.
        camera_gravity = np.nan_to_num(gimbal_gravity) if has_gimbal else [(0, 0, 1)] * len(rotations)
        weighted_gravity = (1.0 if has_gimbal else 0.1) * np.einsum("nij,nj->ni", rotations, camera_gravity)
        return fit_rotation(
            np.vstack([baselines, weighted_gravity]),
            np.vstack([baseline_weights * normalize_vectors(gps_baselines), [DOWN] * len(rotations)]),
        )

    def _build_tracks(self, views: Sequence[View]) -> Reconstruction:
        """Chain the matches into untriangulated tracks. A track with two keypoints in one image loses both."""
        offsets = np.cumsum([0, *map(len, self._keypoints)])
        edges = np.concatenate([geometry.matches + offsets[list(geometry.pair)] for geometry in self._geometries])
        keypoint_indices, edges = np.unique(edges, return_inverse=True)
        point_indices = label_components(len(keypoint_indices), edges).astype(int)
        view_indices = np.searchsorted(offsets, keypoint_indices, "right") - 1
        _, inverse, counts = np.unique(
            point_indices * len(views) + view_indices, return_inverse=True, return_counts=True
        )
        pixels = np.concatenate(self._keypoints)[keypoint_indices]
        tracks = Reconstruction(views, np.zeros((point_indices.max() + 1, 3)), view_indices, point_indices, pixels)
        return tracks.select_observations(counts[inverse] == 1)
