"""Export a comparison as changes.html, changes.geojson and changes.csv."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from skymend_client.geometry import homography
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.geometry.lonlat import to_lonlat
from skymend_client.imaging.crops import Box, compute_crop_box
from skymend_client.inspection.outputs.contact_sheets import Figure, build_defect_figure
from skymend_client.inspection.outputs.exports import FeatureTable, write_feature_table
from skymend_client.inspection.outputs.map_page import MAX_ROW_COUNT, MapList, write_map_page
from skymend_client.inspection.outputs.tables import Row, round_optional
from skymend_client.inspection.outputs.wording import describe_damage, format_flight_time, is_suspected
from skymend_client.inspection.results.assessment import format_assessed_fraction
from skymend_client.inspection.results.comparison import STATUS_DESCRIPTIONS, Comparison, DefectChange, sum_area_m2
from skymend_client.inspection.results.flight_index import FlightIndex
from skymend_client.inspection.results.record import SEVERITIES, Defect, ImageRecord

_COLUMNS: dict[str, type] = {
    "status": str,
    "object": str,
    "area_before_m2": float,
    "area_after_m2": float,
    "grade_before": int,
    "grade_after": int,
    "latitude": float,
    "longitude": float,
    "position_uncertainty_m": float,
    "id_before": str,
    "id_after": str,
    "damage_type": str,
    "severity_before": str,
    "severity_after": str,
    "suspected": bool,
    "reason": str,
}
_MAX_CROP_COUNT = 500


def build_change_rows(comparison: Comparison) -> list[Row]:
    assert comparison.after.frame
    return [_build_row(change, comparison.after.frame) for change in comparison.changes]


def describe_assessed_ground(comparison: Comparison) -> str:
    """Return when each flight was flown, and how much of its ground it assessed."""
    before, after = (
        f"on {format_flight_time(inspection.flown)}, "
        f"assessed {format_assessed_fraction(inspection.assessed_fraction or 0)}"
        for inspection in (comparison.before, comparison.after)
    )
    return f"The earlier flight, {before} of the ground that it saw. The later one, {after}."


def write_changes(
    output_directory: Path, comparison: Comparison, before_directory: Path, after_directory: Path
) -> None:
    """Write the three files. The page's images are read from the two inspections' directories."""
    earlier = FlightIndex(before_directory, comparison.before)
    later = FlightIndex(after_directory, comparison.after)
    rows = build_change_rows(comparison)
    outlines = np.array([change.outline for change in comparison.changes], object)
    write_feature_table(output_directory, FeatureTable("changes", _COLUMNS, rows, to_lonlat(later.frame, outlines)))

    figures: list[Figure] = []
    items: list[dict[str, object]] = []
    crop_count = 0
    for change, row in zip(comparison.changes[: MAX_ROW_COUNT * 2 // 3], rows, strict=False):
        figure_indices = {}
        for caption, flight, defects in (("before", earlier, change.before), ("after", later, change.after)):
            figure = None
            if defects:
                figure = build_defect_figure(flight.directory, defects[0])
            elif crop_count < _MAX_CROP_COUNT:
                outline = change.outline if flight is later else comparison.in_earlier_flight(change.outline)
                figure = _build_overview_figure(flight, outline)
                crop_count += bool(figure)
            if figure:
                figure_indices[caption if defects else f"{caption}: not listed"] = len(figures)
                figures.append(figure)
        main_defect = (change.after or change.before)[0]
        items.append(
            {
                **row,
                "tone": change.status.replace(" ", "-"),
                "label": str(len(items) + 1),
                "type": describe_damage(main_defect),
                "figures": figure_indices,
            }
        )
    flight_notes = *comparison.before.notes, *comparison.after.notes
    keys = "status", "object", "area_before_m2", "area_after_m2"
    write_map_page(
        output_directory / "changes.html",
        "changes.html",
        after_directory,
        comparison.after,
        later.coverage,
        [MapList("list", len(rows), items, list(outlines[: len(items)]), keys)],
        figures,
        before_name=before_directory.resolve().name,
        after_name=after_directory.resolve().name,
        descriptions=STATUS_DESCRIPTIONS,
        counts=comparison.counts,
        notes=[note for note in comparison.notes if not note.endswith(flight_notes)],
        flight_notes=[note for note in comparison.notes if note.endswith(flight_notes)],
        assessment=describe_assessed_ground(comparison),
    )


def _build_overview_figure(flight: FlightIndex, outline: shapely.Geometry) -> Figure | None:
    """Show ground on which `flight` lists no defect, from the overview in which `outline` is most central."""
    for view in flight.find_views(shapely.get_coordinates(outline.centroid)[0]):
        to_plane = np.reshape(view.to_plane, (3, 3))
        outline_px = homography.transform_geometry(np.linalg.inv(to_plane), outline)
        left, top, right, bottom = box = compute_crop_box(outline_px.bounds, (view.tile_px, view.tile_px), view.size)
        to_plane = to_plane @ homography.make_translation(left, top)
        return Figure(partial(_crop_overview, flight, view, box), (right - left, bottom - top), outline, to_plane)
    return None


def _crop_overview(flight: FlightIndex, view: ImageRecord, box: Box, max_reduction: float) -> np.ndarray | None:
    image = flight.read_view(view)
    return None if image is None else image[box[1] : box[3], box[0] : box[2]]


def _get_worst_severity(defects: Sequence[Defect]) -> str | None:
    return max((defect.severity for defect in defects), key=SEVERITIES.index, default=None)


def _build_row(change: DefectChange, frame: LocalFrame) -> Row:
    latitude, longitude = frame.to_degrees(shapely.get_coordinates(change.outline.centroid)[0])
    return {
        "status": change.status,
        "object": change.object,
        "area_before_m2": round_optional(sum_area_m2(change.before), 4),
        "area_after_m2": round_optional(sum_area_m2(change.after), 4),
        "grade_before": max((defect.grade for defect in change.before), default=None),
        "grade_after": max((defect.grade for defect in change.after), default=None),
        "latitude": round_optional(latitude, 8),
        "longitude": round_optional(longitude, 8),
        "position_uncertainty_m": round_optional((change.after or change.before)[0].uncertainty_m, 2),
        "id_before": " ".join(defect.id for defect in change.before) or None,
        "id_after": " ".join(defect.id for defect in change.after) or None,
        "damage_type": (change.after or change.before)[0].damage_type,
        "severity_before": _get_worst_severity(change.before),
        "severity_after": _get_worst_severity(change.after),
        "suspected": all(map(is_suspected, (*change.before, *change.after))),
        "reason": change.reason,
    }
