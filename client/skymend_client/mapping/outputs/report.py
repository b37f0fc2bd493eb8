"""The quality report, as one self-contained HTML page."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from skymend_client.geometry.camera import View
from skymend_client.imaging.crops import encode_jpeg
from skymend_client.mapping.core.height_field import HeightField
from skymend_client.mapping.core.storage import Map
from skymend_common.utils.atomic import write_atomic
from skymend_common.web.rendering import encode_jpeg_data_uri, render_template

_IMAGE_SIDE_PX = 900
_OVERLAP_COLOURS = {
    "2 or fewer": (179, 38, 30),
    "3": (240, 160, 60),
    "4": (246, 214, 107),
    "5 to 8": (120, 190, 150),
    "9 or more": (11, 101, 128),
}


def count_overlap(surface: HeightField, views: Sequence[View]) -> np.ndarray:
    """Return the number of `views` whose frame contains each cell of `surface`; NaN where it has no height."""
    is_measured = np.isfinite(surface.measured_heights)
    points = surface.grid.to_points(surface.measured_heights)[is_measured].astype(np.float32)
    counts = np.full(is_measured.shape, np.nan)
    counts[is_measured] = sum(
        view.intrinsics.compute_border_distance_px(view.project_points(points)) > 0 for view in views
    )
    return counts


def write_report(path: Path, site_map: Map, overlap_counts: np.ndarray) -> None:
    """Write the report of `site_map`. `overlap_counts` is the result of `count_overlap` for the whole surface."""
    surface = site_map.relief(_IMAGE_SIDE_PX**2)
    grid = surface.grid
    texture = site_map.texture(grid, 1400)
    ceiling = HeightField(grid, site_map.ceiling(grid))
    camera_pixels = grid.to_pixels(np.reshape([view.position for view in site_map.views], (-1, 3)))
    corners = np.vstack([camera_pixels - 8, camera_pixels + 8, (0, 0), (grid.columns, grid.rows)])
    page = render_template(
        Path(__file__).with_name("pages") / "report.html",
        record=site_map.record,
        quality=site_map.quality,
        name=Path(site_map.record.source).name,
        unit="m" if site_map.site.epsg else "units",
        grid=grid,
        surface_cell_size=site_map.grid.cell_size,
        orthophoto_cell_size=site_map.orthophoto_grid.cell_size,
        view_box=(*corners.min(axis=0), *np.ptp(corners, axis=0)),
        cameras=list(zip(site_map.record.photos, camera_pixels.round(1).tolist(), strict=True)),
        orthophoto=_encode_on_white(texture[..., :3], texture[..., 3] > 127),
        surface=_render_heights(surface),
        ceiling=_render_heights(ceiling) if np.isfinite(ceiling.measured_heights).any() else None,
        overlap=_render_overlap(overlap_counts),
        overlap_colours=_OVERLAP_COLOURS,
    )
    write_atomic(path, page)


def _render_overlap(counts: np.ndarray) -> str:
    colours = np.array(list(_OVERLAP_COLOURS.values()))[np.digitize(np.nan_to_num(counts), [3, 4, 5, 9])]
    factor = max(1, _IMAGE_SIDE_PX // max(counts.shape))
    return _encode_on_white(*(image.repeat(factor, 0).repeat(factor, 1) for image in (colours, np.isfinite(counts))))


def _render_heights(height_field: HeightField) -> dict[str, str | float]:
    """Return a hill-shaded `image` of the heights, and the `minimum` and `maximum` of its colour scale."""
    minimum, maximum = np.nanpercentile(height_field.measured_heights, [0.5, 99.5])
    heights = height_field.filled_heights
    levels = cv2.convertScaleAbs(np.maximum(heights - minimum, 0), alpha=255 / max(maximum - minimum, 1e-3))
    south_slope, east_slope = np.gradient(heights, height_field.grid.cell_size)
    shading = np.clip(0.9 + 0.35 * (south_slope + east_slope) / np.sqrt(1 + south_slope**2 + east_slope**2), 0.4, 1.2)
    colours = cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS)[..., ::-1] * shading[..., None]
    image = _encode_on_white(colours, np.isfinite(height_field.measured_heights))
    return {"image": image, "minimum": minimum, "maximum": maximum}


def _encode_on_white(rgb: np.ndarray, mask: np.ndarray) -> str:
    """Return `rgb` as a JPEG data URI, with white where `mask` is false."""
    return encode_jpeg_data_uri(encode_jpeg(np.where(mask[..., None], rgb.clip(0, 255), 255).astype(np.uint8), 85))
