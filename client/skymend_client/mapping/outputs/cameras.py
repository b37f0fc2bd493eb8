"""The pose of each registered photo and its residuals, for `map.json` and `cameras.geojson`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from skymend_client.geometry.camera import View, rotation_to_angles
from skymend_client.geometry.geojson import build_feature, format_feature_collection
from skymend_client.geometry.intrinsics import CameraIntrinsics
from skymend_client.mapping.core.storage import Map, PhotoRecord
from skymend_client.mapping.poses.reconstruction import Reconstruction
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.text import decode_file_name


def build_photo_records(
    views: Sequence[View],
    reconstruction: Reconstruction | None,
    gps_positions: Mapping[str, np.ndarray],
    output_directory: Path,
) -> tuple[tuple[CameraIntrinsics, ...], tuple[PhotoRecord, ...]]:
    """Return the distinct intrinsics of `views`, and one record per view with its path relative to `output_directory`.

    `gps_positions` is keyed by photo name. Without a `reconstruction`, the records have no tie point figures.
    """
    distinct_intrinsics = tuple(dict.fromkeys(view.intrinsics for view in views))
    intrinsics_indices = {intrinsics: index for index, intrinsics in enumerate(distinct_intrinsics)}
    records = []
    for index, view in enumerate(views):
        errors_px = reconstruction.errors_px[reconstruction.rows_by_view[index]] if reconstruction else None
        gps_offset_m = float(np.linalg.norm(view.position - gps_positions.get(view.name, np.nan)))
        record = PhotoRecord(
            name=view.name,
            path=decode_file_name(os.path.relpath(view.path.resolve(), output_directory.resolve())),
            lens=intrinsics_indices[view.intrinsics],
            rotation=view.rotation.tolist(),
            position=view.position.tolist(),
            tie_points=None if errors_px is None else len(errors_px),
            reprojection_error_px=None if errors_px is None else round(errors_px.mean(), 3),
            gps_offset_m=round(gps_offset_m, 2) if np.isfinite(gps_offset_m) else None,
        )
        records.append(record)
    return distinct_intrinsics, tuple(records)


def write_cameras(path: Path, site_map: Map) -> None:
    """Write one GeoJSON point per registered photo.

    If the map is not georeferenced, the geometry is null and the properties `x`, `y` and `z` are local.
    """
    site = site_map.site
    features = []
    for photo, view in zip(site_map.record.photos, site_map.views, strict=True):
        x, y, z = np.add(view.position, (*site.origin, 0))
        yaw_deg, pitch_deg, roll_deg = rotation_to_angles(view.rotation)
        parameters = {
            "x": x,
            "y": y,
            "z": z,
            "yaw_deg": (yaw_deg - site.true_north_deg) % 360,
            "pitch_deg": pitch_deg,
            "roll_deg": roll_deg,
            "focal_px": view.intrinsics.focal_px,
        }
        properties = photo.model_dump(include={"name", "tie_points", "reprojection_error_px", "gps_offset_m"})
        properties |= {key: round(float(value), 3) for key, value in parameters.items()}
        coordinates = None
        if site.epsg:
            lat, lon = site.to_degrees(view.position)
            coordinates = [round(float(lon), 8), round(float(lat), 8), round(z, 3)]
        features.append(build_feature("Point", coordinates, **properties))
    write_atomic(path, format_feature_collection(features, end=""))
