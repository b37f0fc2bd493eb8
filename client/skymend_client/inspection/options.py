"""Restore the options that an inspection was run with, so that it can be repeated with another model."""

from typing import Any

from skymend_client.flight_logs.track import LogOptions
from skymend_client.imaging.grades import RatioRule
from skymend_client.inspection.results.record import Inspection, InspectionOptions
from skymend_client.sources.frame import Rig

_KEYWORD_FIELDS = (
    *("log", "offset_s", "regions", "site_map", "every_frame", "tile_m", "grid"),
    *("assets", "asset_id_field", "section_length_m", "prices"),
)
_FLAGS = {
    "log": "--log",
    "offset_s": "--offset",
    "regions": "--regions",
    "site_map": "--map",
    "every_frame": "--every-frame",
    "tile_m": "--tile-m",
    "focal_35mm": "--focal-length",
    "pitch_deg": "--pitch",
    "height_m": "--height",
    "fixed_camera": "--fixed-camera",
    "assets": "--assets",
    "asset_id_field": "--asset-id",
    "section_length_m": "--section-length",
    "prices": "--prices",
}
_LOG_FLAGS = {"order": "--order", "units": "--units", "home_altitude_m": "--home-altitude"}


def restore_options(inspection: Inspection) -> dict[str, Any]:
    """Return the keyword arguments of `skymend.inspect` that repeat `inspection`. Release 0.2.0 stored none."""
    options = inspection.options or InspectionOptions()
    return {
        **{name: getattr(options, name) for name in _KEYWORD_FIELDS},
        "log_options": LogOptions(**options.log_options),
        "rule": None if options.thresholds is None else RatioRule(options.thresholds),
        "rig": Rig(options.focal_35mm, options.pitch_deg, options.height_m, options.fixed_camera),
    }


def list_option_arguments(inspection: Inspection) -> list[str]:
    """Return the same options as arguments of `skymend inspect`."""
    options = inspection.options or InspectionOptions()
    log_options = LogOptions(**options.log_options)
    values = [(flag, getattr(options, name)) for name, flag in _FLAGS.items()]
    values += [(flag, getattr(log_options, name)) for name, flag in _LOG_FLAGS.items()]
    values += [("--column", f"{role}={header}") for role, header in log_options.columns.items()]
    values += [("--day-first", log_options.day_first is True), ("--month-first", log_options.day_first is False)]
    values += [("--grid", options.grid and "{}x{}".format(*options.grid))]
    values += [("--paper-rule", options.thresholds is not None)]
    values += [("--threshold", f"{name}={value}") for name, value in (options.thresholds or {}).items()]
    return [
        argument
        for flag, value in values
        if value is not None and value is not False
        for argument in ([flag] if value is True else [flag, str(value)])
    ]
