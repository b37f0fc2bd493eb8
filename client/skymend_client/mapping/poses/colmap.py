"""Convert between a `Reconstruction` and COLMAP's model, in which every id is the index plus one."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pycolmap

from skymend_client.geometry.camera import View
from skymend_client.geometry.intrinsics import CameraIntrinsics
from skymend_client.mapping.poses.reconstruction import Reconstruction
from skymend_common.utils.errors import InputError

pycolmap.logging.minloglevel = pycolmap.logging.Level.FATAL.value

_BROWN_MODELS = "SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV"


def to_colmap_cameras(
    all_intrinsics: Sequence[CameraIntrinsics], tangential: bool = False
) -> dict[CameraIntrinsics, pycolmap.Camera]:
    """Return one COLMAP camera for each distinct item of `all_intrinsics`.

    The model with `tangential` distortion has two focal lengths, so it is usable only while those stay fixed.
    """
    cameras = {}
    for camera_id, intrinsics in enumerate(dict.fromkeys(all_intrinsics), 1):
        if tangential:
            parameters = [intrinsics.focal_px, intrinsics.focal_px, *intrinsics.centre_px, *intrinsics.distortion[:4]]
        else:
            parameters = [intrinsics.focal_px, *intrinsics.centre_px, *intrinsics.distortion[:2]]
        cameras[intrinsics] = pycolmap.Camera(
            camera_id=camera_id,
            model="OPENCV" if tangential else "RADIAL",
            width=intrinsics.size[0],
            height=intrinsics.size[1],
            params=parameters,
            has_prior_focal_length=True,
        )
    return cameras


def _from_colmap_camera(camera: pycolmap.Camera, name: str) -> CameraIntrinsics:
    parameters = dict(zip(camera.params_info.replace(" ", "").split(","), camera.params.tolist(), strict=True))
    if camera.model.name not in _BROWN_MODELS or any(parameters.get(key) for key in ("k4", "k5", "k6")):
        raise InputError(
            f"{name} has the unsupported model {camera.model.name}: "
            "run `colmap image_undistorter`, and give its output",
            code="colmap_unsupported_camera",
        )
    parameters.setdefault("k1", parameters.get("k", 0.0))
    distortion = tuple(parameters.get(key, 0.0) for key in ("k1", "k2", "p1", "p2", "k3"))
    size = int(camera.width), int(camera.height)
    return CameraIntrinsics(name, size, camera.mean_focal_length(), (parameters["cx"], parameters["cy"]), distortion)


def to_colmap_model(reconstruction: Reconstruction, tangential: bool = False) -> pycolmap.Reconstruction:
    """Convert `reconstruction`. `tangential` selects the camera model, as in `to_colmap_cameras`."""
    model = pycolmap.Reconstruction()
    cameras = to_colmap_cameras([view.intrinsics for view in reconstruction.views], tangential)
    for camera in cameras.values():
        model.add_camera_with_trivial_rig(camera)
    keypoint_indices = np.empty(len(reconstruction.pixels), int)
    for image_id, (view, rows) in enumerate(reconstruction.iter_views(), 1):
        keypoint_indices[rows] = np.arange(len(rows))
        keypoints = reconstruction.pixels[rows].astype(float)
        image = pycolmap.Image(view.name, keypoints, cameras[view.intrinsics].camera_id, image_id)
        pose = np.column_stack([view.rotation.T, -view.rotation.T @ view.position])
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(pose))
    tracks = [pycolmap.Track() for _ in reconstruction.points]
    image_ids = reconstruction.view_indices + 1
    for point_index, image_id, keypoint_index in zip(
        reconstruction.point_indices.tolist(), image_ids.tolist(), keypoint_indices.tolist(), strict=True
    ):
        tracks[point_index].add_element(image_id, keypoint_index)
    for point, track in zip(reconstruction.points, tracks, strict=True):
        model.add_point3D(point, track)
    return model


def from_colmap_image(image: pycolmap.Image, path: Path, camera_name: str) -> View:
    """Return the view of the registered `image`, whose file is at `path`."""
    assert image.camera
    intrinsics = _from_colmap_camera(image.camera, camera_name)
    return View(image.name, path, intrinsics, image.cam_from_world().rotation.matrix().T, image.projection_center())


def from_colmap_model(model: pycolmap.Reconstruction, views: dict[int, View]) -> Reconstruction:
    """Return the points of `model` with their observations in `views`, which is keyed by image id."""
    point_ids = sorted(model.point3D_ids())
    observations = [
        (view_index, observation.point3D_id, *observation.xy)
        for view_index, image_id in enumerate(views)
        for observation in model.image(image_id).get_observation_points2D()
    ]
    rows = np.reshape(observations, (-1, 4))
    reconstruction = Reconstruction(
        views=list(views.values()),
        points=np.reshape([model.point3D(point_id).xyz for point_id in point_ids], (-1, 3)),
        view_indices=rows[:, 0].astype(int),
        point_indices=np.searchsorted(point_ids, rows[:, 1]),
        pixels=rows[:, 2:],
    )
    return reconstruction.select_observations(np.isfinite(reconstruction.errors_px))
