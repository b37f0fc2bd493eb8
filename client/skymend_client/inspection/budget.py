"""Check an asset file against a flight, and apply assets and prices to an inspection that has already been run."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.inspection.results.assets.asset_file import AssetFile, read_asset_file
from skymend_client.inspection.results.assets.config import ASSET_CONFIG
from skymend_client.inspection.results.assets.imported import WARNING_PREFIX, build_assets
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.record import InspectionOptions, UnitPrice
from skymend_client.inspection.results.repair_plan import refresh_inspection
from skymend_client.inspection.results.storage import load_inspection, save_inspection
from skymend_client.inspection.run import lock_inspection
from skymend_client.sources.frame import Source
from skymend_common.utils.errors import InputError

log = logging.getLogger(__name__)


def check_asset_position(asset_file: AssetFile, source: Source) -> None:
    """Raise `InputError` if `source` has no position, or if every asset of `asset_file` is far from it."""
    points_m = np.zeros((1, 2))
    if source.origin and source.track:
        points_m = source.origin.to_metres(source.track.lat, source.track.lon)
    _check_distance(asset_file, source.origin, points_m, source.radius_m)


def apply_budget_files(
    directory: Path,
    asset_file: AssetFile | None,
    price_list: tuple[tuple[UnitPrice, ...], str | None] | None,
    option_changes: Mapping[str, Any],
) -> None:
    """Store `asset_file` and `price_list` (prices and currency) in the inspection in `directory`, where given.

    `option_changes` holds the fields of `InspectionOptions` that describe them. The review log is not touched.
    """
    load_inspection(directory, reviewed=False)  # A directory without an inspection gets no lock file.
    with lock_inspection(directory):
        inspection = load_inspection(directory, reviewed=False)
        options = (inspection.options or InspectionOptions()).model_copy(update=option_changes)
        inspection = inspection.model_copy(update={"options": options})
        if price_list:
            inspection = inspection.model_copy(update={"prices": price_list[0], "currency": price_list[1]})
        if asset_file or "section_length_m" in option_changes:
            coverage = Coverage.load(directory, inspection)
            if options.assets:
                asset_file = asset_file or read_asset_file(Path(options.assets), options.asset_id_field)
                centres = coverage.cell_centres if coverage and coverage.is_georeferenced else np.empty((0, 2))
                _check_distance(asset_file, inspection.frame if len(centres) else None, centres, 0.0)
            assets, warnings = build_assets(inspection, coverage, asset_file)
            for warning in warnings:
                log.warning("%s", warning)
            notes = *(note for note in inspection.notes if not note.startswith(WARNING_PREFIX)), *warnings
            inspection = inspection.model_copy(update={"assets": assets, "notes": notes})
        save_inspection(directory, refresh_inspection(directory, inspection))


def _check_distance(asset_file: AssetFile, frame: LocalFrame | None, points_m: np.ndarray, margin_m: float) -> None:
    """The flight covers the ground within `margin_m` of the [n, 2] `points_m` in `frame`."""
    if not frame:
        raise InputError(
            f"{asset_file.path} cannot be applied to a flight without positions: add --log, or leave out --assets",
            code="assets_no_position",
        )
    low, high = np.nanmin(points_m, axis=0), np.nanmax(points_m, axis=0)
    lat, lon = frame.to_degrees((low + high) / 2)
    radius_m = float(np.linalg.norm(high - low)) / 2 + margin_m + ASSET_CONFIG.max_import_distance_m
    asset_file.check_position(float(lat), float(lon), radius_m)
