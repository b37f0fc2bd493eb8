"""Import the sparse model and the fused point cloud of a COLMAP project, and georeference them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pycolmap
import trimesh
from scipy.spatial import KDTree

from skymend_client.mapping.inputs.photos import read_shots
from skymend_client.mapping.inputs.survey import MIN_PHOTO_COUNT, Survey, build_survey
from skymend_client.mapping.poses.alignment import align_reconstruction, fit_rotation
from skymend_client.mapping.poses.colmap import from_colmap_image, from_colmap_model
from skymend_client.mapping.poses.reconstruction import Reconstruction
from skymend_client.mapping.poses.triangulation import get_pose_priors
from skymend_common.utils.errors import InputError

MAX_CLOUD_BYTES = 2**30
_BATCH_POINT_COUNT = 1_000_000
_CLOUD_HINT = "Move it elsewhere, and the heights are measured from the photos"


def read_model(directory: Path, photo_directory: Path | None) -> tuple[Reconstruction, Survey, Reconstruction]:
    """Return the model in `directory` aligned to its photos' GPS tags, their survey, and the unaligned model.

    `photo_directory` defaults to the nearest `images` directory.
    """
    try:
        model = pycolmap.Reconstruction(directory)
    except (ValueError, RuntimeError, IndexError, MemoryError) as error:
        raise InputError(
            f"{directory} is not a complete COLMAP model: it needs cameras, images and points3D",
            code="colmap_incomplete_model",
        ) from error
    candidates = (ancestor / "images" for ancestor in (directory, *directory.resolve().parents[:2]))
    photo_directory = photo_directory or next((path for path in candidates if path.is_dir()), None)
    images = [model.image(image_id) for image_id in sorted(model.reg_image_ids())]
    existing_images = [image for image in images if photo_directory and (photo_directory / image.name).is_file()]
    if photo_directory is None or len(existing_images) < MIN_PHOTO_COUNT:
        raise InputError(
            f"{directory}: the model's photos are not in {photo_directory or 'an images directory'}. "
            "Give --photos DIRECTORY",
            code="colmap_photos_not_found",
        )
    shots, exclusion_reasons = read_shots([photo_directory / image.name for image in existing_images], max_count=None)
    exclusion_reasons |= {
        image.name: "its file is missing" for image in images if not (photo_directory / image.name).is_file()
    }
    survey = build_survey(directory, shots, exclusion_reasons)
    shots_by_path = {shot.path: shot for shot in survey.shots}
    views = {}
    for image in existing_images:
        if shot := shots_by_path.get((photo_directory / image.name).absolute()):
            image.name = shot.name
            views[image.image_id] = from_colmap_image(image, shot.path, f"camera {image.camera_id}")
            width, height = views[image.image_id].intrinsics.size
            if abs(np.divide(*shot.size) / np.divide(width, height) - 1) > 0.005:
                raise InputError(
                    f"{shot.path} must be the {width} x {height} image that {directory} was made from, or a smaller "
                    f"copy, got {shot.size[0]} x {shot.size[1]}. Give those images with --photos",
                    code="colmap_photo_size_mismatch",
                )
    unaligned = from_colmap_model(model, views)
    unaligned = unaligned.select_views(unaligned.observation_counts > 0)
    if len(unaligned.views) < MIN_PHOTO_COUNT:
        raise InputError(
            f"{directory}: the model has no points. Run `colmap point_triangulator` on it", code="colmap_no_points"
        )
    return align_reconstruction(unaligned, *get_pose_priors(unaligned, survey)), survey, unaligned


def read_cloud(
    path: Path, unaligned: Reconstruction, aligned: Reconstruction
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield [n, 3] positions and colours from the PLY file at `path`, transformed as `unaligned` was to `aligned`."""
    if path.stat().st_size > MAX_CLOUD_BYTES:
        raise InputError(
            f"{path} is over {MAX_CLOUD_BYTES / 2**30:g} GB, and would be loaded into memory. {_CLOUD_HINT}",
            code="colmap_cloud_too_large",
        )
    try:
        cloud = trimesh.load(path, process=False)
        points = np.asarray(cloud.vertices)  # type: ignore[attr-defined]
        colours = np.asarray(cloud.visual.vertex_colors)  # type: ignore[attr-defined]
        tree = KDTree(points[:: 1 + len(points) // 200_000])
        tie_point_distances = tree.query(unaligned.points[:: 1 + len(unaligned.points) // 1000])[0]
    except (ValueError, KeyError, IndexError, AttributeError) as error:
        raise InputError(
            f"{path} is not a readable point cloud. {_CLOUD_HINT}", code="colmap_unreadable_cloud"
        ) from error
    if not np.median(tie_point_distances) < 0.05 * np.median(unaligned.ranges):
        raise InputError(
            f"{path} does not coincide with the model's points, so it belongs to another model. {_CLOUD_HINT}",
            code="colmap_cloud_mismatch",
        )
    source_mean = unaligned.points.mean(axis=0)
    target_mean = aligned.points.mean(axis=0)
    scale = np.linalg.norm(aligned.points - target_mean) / np.linalg.norm(unaligned.points - source_mean)
    rotation = fit_rotation(unaligned.points - source_mean, aligned.points - target_mean)
    max_range = 2 * np.median(aligned.ranges)
    lower_bound = aligned.positions.min(axis=0) - max_range
    upper_bound = aligned.positions.max(axis=0) + max_range
    for start in range(0, len(points), _BATCH_POINT_COUNT):
        batch = slice(start, start + _BATCH_POINT_COUNT)
        positions = scale * (points[batch] - source_mean) @ rotation.T + target_mean
        is_near = ((positions > lower_bound) & (positions < upper_bound)).all(axis=1)
        yield positions[is_near], colours[batch, :3][is_near] if len(colours) else np.full((is_near.sum(), 3), 128)
