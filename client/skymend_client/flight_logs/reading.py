"""Detect a log's format from its content and dispatch to that format's reader."""

import importlib
import logging
import re
from pathlib import Path

from skymend_client.flight_logs.cleaning import clean_track
from skymend_client.flight_logs.track import LogOptions, Track
from skymend_common.utils.errors import InputError

logger = logging.getLogger(__name__)

MAX_DOCUMENT_MB = 100
"""Parsed XML and JSON take ten times their file size in memory."""
_MAX_BINARY_MB = 2000
_MAX_TEXT_MB = 500
_HEAD_BYTES = 64 * 1024
# Readers are referenced by name, so that reading a log imports only the library that its format needs.
_BINARY_SIGNATURES = (
    (rb"\AULog\x01\x12\x35", "ulog.read_ulog"),
    (rb"\A\xa3\x95", "dataflash.read_binary"),
    (rb"\APK\x03\x04", "xml_tracks.read_kmz"),
    (
        rb"\A(\xff\xd8\xff|II\*\x00|MM\x00\*|\x89PNG|RIFF....WEBP|....ftyp(hei[cx]|mif1|avif))",
        "photos.read_photo_track",
    ),
    (rb"\A(....(ftyp|moov|mdat|wide)|\x1a\x45\xdf\xa3|RIFF....AVI )", "video_tracks.read_video"),
    (rb"\A\x00[\x00-\x07]......[\xfd\xfe]", "tlog.read_tlog"),
    (rb"\xa3\x95\x80\x80\x59FMT", "dataflash.read_binary"),
    (rb"\A.{0,300}?\x00([\x04-\x07]..)....[\xfd\xfe](.{7,280}?\x00\1....[\xfd\xfe]){3}", "tlog.read_tlog"),
)
_TEXT_SIGNATURES = (
    (rb"<(\w+:)?gpx[\s>]", "xml_tracks.read_gpx"),
    (rb"<(\w+:)?(kml|Placemark)[\s>]", "xml_tracks.read_kml"),
    (rb"--?(>|&gt;) *\d+:\d\d|\[latitude ?:|\nDialogue: ?\w", "srt.read_srt"),
    (rb"mavlink_\w+_t[,;\s]|GLOBAL_POSITION_INT( \{|\")", "mavlink_text.read_dump"),
    (rb'\A[\xef\xbb\xbf\xff\xfe\s]*(\[\s*)?\{\s*"', "json_tracks.read_json"),
    (rb"\nB\d{13}[NS]\d{8}[EW][AV]", "igc.read_igc"),
    (rb"[\r\n](FMT, ?\d+, ?\d+,|(GPS|POS|ATT|PARM), ?[\w.]+, ?[-\d.]+[,\r\n])|\AFMT, ?128,", "dataflash.read_text"),
    (rb"\$[A-Z]{2}(GGA|RMC|GNS|GLL),", "nmea.read_nmea"),
)
# Signature, error code and message of the recognized formats that cannot be read.
_UNSUPPORTED_FORMATS = (
    (
        rb"\A...\x00\x00\x00\x00\x00..[\x01-\x14].\x00{8}|\A....\x00{4}[\x00-\xff][\x00\x01][\x01-\x0c]",
        "log_dji_record",
        "this is a DJI flight record, which DJI scrambles or encrypts. "
        "Export it as CSV, GPX or KML with Airdata or Flight Reader, or use the video's .SRT file",
    ),
    (
        rb"\A.{0,300}(BUILD [A-Z][a-z]{2} |DJI_LOG_V3|LOGH)",
        "log_dji_dat",
        "this is a DJI .DAT file. Export it as CSV with DatCon, or use the video's .SRT file",
    ),
    (
        rb"\AULogEnc",
        "ulog_encrypted",
        "this ULog is encrypted. Decrypt it with PX4's decrypt_logs.py, and pass the .ulg file",
    ),
    (rb"\AH Product:Blackbox", "log_blackbox", "this is a Blackbox log. Export it as GPX or CSV with blackbox_decode"),
    (
        rb"\A(\x1f\x8b|BZh|7z\xbc\xaf|Rar!|\xfd7zXZ)",
        "log_compressed",
        "this file is compressed. Unpack it, and pass the log inside",
    ),
    (rb"\A\xd0\xcf\x11\xe0", "log_workbook", "this is a workbook. Export the sheet as CSV"),
    (
        rb'\AQGC WPL|"fileType"\s*:\s*"Plan"',
        "log_is_mission",
        "this is a planned mission, not a flight log. Export the flight as CSV, GPX or KML",
    ),
)


def read_log(path: Path | str, options: LogOptions | None = None) -> Track:
    """Read the flight log, video with subtitles, or directory of geotagged photos at `path`.

    `options` resolve ambiguities in the log. Fixes without a position and position jumps are dropped and counted.
    Raises `InputError` if no position is left.
    """
    path = Path(path)
    options = options or LogOptions()
    module_name, function_name = _select_reader(path).split(".")
    reader = getattr(importlib.import_module(f"skymend_client.flight_logs.{module_name}"), function_name)
    track = clean_track(reader(path, options), options)
    for warning in track.notes:
        logger.warning("%s: %s", path, warning)
    return track


def _select_reader(path: Path) -> str:
    """Return the reader for `path` as "module.function", after checking that format's size limit."""
    if path.is_dir():
        return "photos.read_photo_track"
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path", code="log_not_found")
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head.strip(b"\0 \t\r\n"):
        raise InputError(
            f"{path}: the file is empty, so it contains no position. Copy or export the log again", code="log_empty"
        )
    reader = _match_signature(_BINARY_SIGNATURES, head)
    max_size_mb = _MAX_BINARY_MB
    if not reader:
        for pattern, code, message in _UNSUPPORTED_FORMATS:
            if re.search(pattern, head, re.DOTALL):
                raise InputError(f"{path}: {message}", code=code)
        # Without its NUL bytes, UTF-16 matches the same signatures.
        reader = _match_signature(_TEXT_SIGNATURES, head.replace(b"\0", b"")) or "table.read_table"
        max_size_mb = MAX_DOCUMENT_MB if reader.startswith(("xml", "json")) else _MAX_TEXT_MB
    if reader != "video_tracks.read_video" and (size_bytes := path.stat().st_size) > max_size_mb * 1e6:
        raise InputError(
            f"{path}: a log of this format may be {max_size_mb} MB at most, got {size_bytes / 1e6:.0f} MB. "
            "Export one flight at a time",
            code="log_too_large",
        )
    return reader


def _match_signature(signatures: tuple[tuple[bytes, str], ...], head: bytes) -> str | None:
    return next((reader for pattern, reader in signatures if re.search(pattern, head, re.DOTALL)), None)
