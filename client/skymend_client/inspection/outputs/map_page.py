"""The data of pages/map_page.html: the map and the lists that the report and the comparison both extend.

Lists are rendered here, so that they read without JavaScript. The script only chooses which rows to show.
Map coordinates are centimetres east and south on the ground plane, or pixels on the mosaic plane.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from markupsafe import Markup

from skymend_client.geometry.lonlat import to_metres
from skymend_client.inspection.outputs import wording
from skymend_client.inspection.outputs.contact_sheets import ContactSheets, Figure
from skymend_client.inspection.outputs.coverage_layers import build_coverage_layers
from skymend_client.inspection.outputs.mosaic import get_or_create_mosaic
from skymend_client.inspection.outputs.svg_paths import format_svg_paths
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.record import Inspection
from skymend_common.utils.atomic import write_atomic
from skymend_common.web.rendering import encode_jpeg_data_uri, render_template

MAX_PAGE_BYTES = 19_000_000
MAX_ROW_COUNT = 15_000
"""Of all lists of a page together. The exports hold any further rows."""
_TEMPLATE_DIRECTORY = Path(__file__).with_name("pages")
_SHEETS_PLACEHOLDER = b"<!--sheets-->"
_UNITS_PER_METRE = 100
_MAX_VERTEX_COUNT = 120_000
_MAX_ITEM_DISTANCE_M = 100_000
"""An item that is farther from the plane's origin belongs to another site, and is not drawn."""
_PATH_TOLERANCE_M = 0.3
_MAX_STATIC_LABEL_COUNT = 99
_LABEL_SPACING_FRACTION = 0.055


@dataclass(frozen=True)
class MapList:
    """A list whose items are also drawn on the map. The sequences have one entry per listed item."""

    id: str
    total_count: int
    """Including the items beyond `MAX_ROW_COUNT`."""
    items: Sequence[Mapping[str, Any]]
    """What the template renders each row from. `tone` is its CSS class, and `label` names it on the printed map."""
    outlines: Sequence[shapely.Geometry | None]
    """On the map's plane. None is not drawn."""
    keys: Sequence[str]
    """The keys of `items` that the script sorts and filters by."""


def is_map_georeferenced(inspection: Inspection) -> bool:
    return any(view.located for view in inspection.views) if inspection.views else inspection.frame is not None


def write_map_page(
    path: Path,
    template_name: str,
    directory: Path,
    inspection: Inspection,
    coverage: Coverage | None,
    lists: Sequence[MapList],
    figures: Sequence[Figure],
    **values: object,
) -> None:
    """Render `template_name` to `path`, over the map of the `inspection` in `directory`.

    The template gets `figures` as SVG elements. Their images take what the text leaves of `MAX_PAGE_BYTES`.
    """
    is_georeferenced = is_map_georeferenced(inspection)
    list_data = {entry.id: _build_list_data(entry, is_georeferenced) for entry in lists}
    sheets = ContactSheets(figures)
    page = render_template(
        _TEMPLATE_DIRECTORY / template_name,
        map=_build_map_data(directory, inspection, coverage, list_data),
        lists={entry.id: entry for entry in lists},
        list_data=list_data,
        figures=list(map(Markup, sheets.format_figures())),
        wording=wording,
        **values,
    ).encode(errors="replace")
    images = sheets.format_sheets(max(MAX_PAGE_BYTES - len(page), MAX_PAGE_BYTES // 20))
    write_atomic(path, page.replace(_SHEETS_PLACEHOLDER, images.encode(), 1))


def _build_list_data(entry: MapList, is_georeferenced: bool) -> dict[str, Any]:
    outlines = _convert_to_map(np.array(entry.outlines, object), is_georeferenced)
    bounds = np.nan_to_num(shapely.bounds(outlines))
    if is_georeferenced:
        is_remote = np.abs(bounds).max(axis=1) > _MAX_ITEM_DISTANCE_M * _UNITS_PER_METRE
        outlines[is_remote] = None
        bounds[is_remote] = 0
    return {
        "columns": {key: [item[key] for item in entry.items] for key in ("tone", "label", *entry.keys)},
        "paths": format_svg_paths(outlines, 2 if is_georeferenced else 1, _MAX_VERTEX_COUNT),
        "bounds": bounds.round().astype(int).tolist(),
    }


def _build_map_data(
    directory: Path, inspection: Inspection, coverage: Coverage | None, list_data: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the map's extent and base layers: the mosaic, the `coverage`, the flight path and the regions."""
    is_georeferenced = is_map_georeferenced(inspection)
    layers = build_coverage_layers(coverage) if coverage and coverage.is_georeferenced == is_georeferenced else []
    if mosaic := get_or_create_mosaic(directory, inspection):
        source = encode_jpeg_data_uri((directory / mosaic.path).read_bytes())
        layers.insert(0, {"id": "mosaic", "src": source, "bounds": mosaic.bounds, "is_visible": True, "title": None})
    for layer in layers:
        layer["bounds"] = _convert_to_map(shapely.box(*layer["bounds"]), is_georeferenced).bounds
    item_boxes = list_data["list"]["bounds"]
    corners = np.reshape([layer["bounds"] for layer in layers] + list(filter(any, item_boxes)) or [0, 0, 1, 1], (-1, 2))
    regions = []
    flight_path = ""
    if is_georeferenced and (frame := inspection.frame):
        outlines = to_metres(frame, np.array([region.outline for region in inspection.regions], object))
        outlines = _convert_to_map(outlines, True)
        anchors = shapely.get_coordinates(shapely.point_on_surface(outlines)).round().tolist()
        paths = format_svg_paths(outlines, 20, _MAX_VERTEX_COUNT // 4)
        regions = [
            {"name": region.name, "path": path, "anchor": anchor}
            for region, path, anchor in zip(inspection.regions, paths, anchors, strict=True)
        ]
        if len(inspection.path_m) > 1:
            line = _convert_to_map(shapely.LineString(inspection.path_m).simplify(_PATH_TOLERANCE_M), True)
            flight_path = "M" + " ".join(map(str, shapely.get_coordinates(line).round().astype(int).ravel()))
    return {
        "units_per_metre": _UNITS_PER_METRE if is_georeferenced else None,
        "bounds": [*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()],
        "labels": _select_labels(item_boxes, _LABEL_SPACING_FRACTION * np.ptp(corners, axis=0).max()),
        "layers": layers,
        "flight_path": flight_path,
        "regions": regions,
    }


def _select_labels(boxes: Sequence[Sequence[int]], spacing: float) -> list[tuple[int, float, float]]:
    """Return the rank and position of the static map's labels. One within `spacing` of an earlier one is left out."""
    labels: list[tuple[int, float, float]] = []
    for rank, (left, top, right, _) in enumerate(boxes[:_MAX_STATIC_LABEL_COUNT], 1):
        x = (left + right) / 2
        if right != left and all(math.dist((x, top), label[1:]) > spacing for label in labels):
            labels.append((rank, x, top))
    return labels


def _convert_to_map(geometry: Any, is_georeferenced: bool) -> Any:
    scale = (_UNITS_PER_METRE, -_UNITS_PER_METRE) if is_georeferenced else (1, 1)
    return shapely.transform(geometry, lambda points: points * scale)
