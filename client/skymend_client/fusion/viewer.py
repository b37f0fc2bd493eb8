"""Write the 3D view: a self-contained page that opens from disk, and links only to the original photos."""

import base64
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import cv2
import numpy as np
import shapely

from skymend_client.geometry.camera import View
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.imaging.crops import encode_jpeg
from skymend_client.imaging.images import read_resized_image
from skymend_client.imaging.metadata import ImageHeader, read_header
from skymend_client.inspection.outputs.wording import describe_damage
from skymend_client.inspection.results.record import Inspection
from skymend_client.mapping.core.storage import Map
from skymend_client.mapping.core.workspace import compute_digest, get_file_signature
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError
from skymend_common.web.rendering import encode_jpeg_data_uri, render_template

if TYPE_CHECKING:
    from skymend_client.fusion.registered_video import RegisteredVideo

_CELLS = 400_000
"""The maximum number of cells in the page's mesh."""
_TEXTURE_PX = 4096
_COPIES_DIRECTORY = "originals"


def write_viewer(
    site_map: Map, path: Path, inspection: Inspection | None = None, video: "RegisteredVideo | None" = None
) -> None:
    """Write the page of `site_map` to `path`, with the defects of `inspection` and with `video` projected onto it."""
    height_field = site_map.relief(_CELLS)
    grid = height_field.grid
    low, high = height_field.height_range
    texture = site_map.texture(grid, _TEXTURE_PX)
    is_textured = cv2.resize(texture[..., 3], grid.shape[::-1], interpolation=cv2.INTER_AREA) > 250
    # 0: no data. 1: imagery over an interpolated height. 2: imagery over a measured height.
    cell_states = (is_textured * (1 + np.isfinite(height_field.measured_heights))).astype(np.uint8)
    quantized_heights = np.round((height_field.filled_heights - low) / max(high - low, 1e-3) * 65535).astype("<u2")
    photos = [view for view in site_map.views if view.path.is_file()] + (video.stills if video else [])
    scene = {
        "grid": {
            "west": grid.west,
            "north": grid.north,
            "cell": grid.cell_size,
            "rows": grid.rows,
            "columns": grid.columns,
            "low": low,
            "high": high,
        },
        "heights": _encode_base64(quantized_heights.tobytes()),
        "known": _encode_base64(cell_states.tobytes()),
        "texture": encode_jpeg_data_uri(encode_jpeg(np.ascontiguousarray(texture[..., :3]), 85)),
        "origin": site_map.site.origin,
        "crs": site_map.site.crs,
        "photos": [
            _serialize_camera(view) | {"name": view.name, "url": _link_photo(view.path, path.parent)} for view in photos
        ],
        "defects": _serialize_defects(site_map, inspection) if inspection else [],
        "film": _serialize_video(video) if video else None,
    }
    name = Path(site_map.record.source).name
    write_atomic(path, render_template(Path(__file__).with_name("page") / "view.html", name=name, scene=scene))


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _serialize_camera(view: View) -> dict[str, Any]:
    return {
        "axes": view.rotation.T.round(6).tolist(),
        "position": view.position.round(3).tolist(),
        "size": view.intrinsics.size,
        "focal": round(view.intrinsics.focal_px, 2),
        "centre": view.intrinsics.centre_px,
        "bend": view.intrinsics.distortion,
    }


def _serialize_video(video: "RegisteredVideo") -> dict[str, Any]:
    cameras = [view and _serialize_camera(view) for view in video.views]
    return {"mp4": _encode_base64(video.mp4), "rate": video.frame_rate, "views": cameras}


def _link_photo(path: Path, page_directory: Path) -> str:
    """Return the relative URL of `path`, or of a lossless copy if a browser would not display it as stored.

    An unreadable photo keeps its own URL, and the page reports that it fails to load.
    """
    header = read_header(path)
    if header and not _is_displayed_as_stored(header):
        copy_path = page_directory / _COPIES_DIRECTORY / f"{compute_digest(get_file_signature(path))}.png"
        try:
            if not copy_path.exists():
                bgr = read_resized_image(path, header.size)[..., ::-1]
                write_atomic(copy_path, cv2.imencode(".png", bgr)[1].tobytes())
            path = copy_path
        except InputError as error:
            if error.code != "image_bit_depth":  # An imported map may list thermal photos, which have no colours.
                raise
    return quote(os.fsencode(Path(os.path.relpath(path.resolve(), page_directory.resolve())).as_posix()))


def _is_displayed_as_stored(header: ImageHeader) -> bool:
    """Return whether browsers decode the format, and will not rotate the image by its EXIF orientation."""
    return header.format == "PNG" or (header.format in ("JPEG", "MPO", "WEBP", "BMP") and header.orientation in (0, 1))


def _serialize_defects(site_map: Map, inspection: Inspection) -> list[dict[str, Any]]:
    """Return the georeferenced defects of `inspection` that intersect `site_map`, in site coordinates."""
    site_map.require_scale("showing defects")
    if inspection.origin is None:
        raise InputError(
            f"the inspection of {inspection.source} has no positions. Run it again with --map {site_map.folder}",
            code="fusion_inspection_no_position",
        )
    origin = LocalFrame(*inspection.origin[::-1])
    map_bounds = shapely.box(*site_map.grid.bounds)
    defects = [defect for defect in inspection.repair_list() if defect.located]
    records = []
    for defect in defects:
        outline = shapely.transform(defect.outline, lambda metres: site_map.site.to_metres(*origin.to_degrees(metres)))
        if np.isfinite(outline.bounds).all() and outline.intersects(map_bounds):
            rings = shapely.get_rings(shapely.get_parts(outline.simplify(0.03)))
            records.append(
                {
                    "id": defect.id,
                    "object": defect.object,
                    "type": f"{defect.object}: {describe_damage(defect)}",
                    "severity": defect.severity,
                    "grade": defect.grade,
                    "area": defect.area_m2,
                    "spot": outline.point_on_surface().coords[0],
                    "rings": [shapely.get_coordinates(ring).round(2).tolist() for ring in rings],
                }
            )
    if defects and not records:
        raise InputError(
            f"no defect from {inspection.source} lies on {site_map.folder}. Give this site's map",
            code="fusion_defects_outside_map",
        )
    return records
