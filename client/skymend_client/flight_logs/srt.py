"""Telemetry in DJI's and Autel's subtitles: SRT, WebVTT or ASS, as a sidecar file or embedded in a video."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np

from skymend_client.flight_logs.text_lines import decode_normalized_text
from skymend_client.flight_logs.track import TRUNCATION_WARNING, LogOptions, Track, build_track
from skymend_client.imaging.camera_tags import excludes_digital_zoom

_NUMBER = r"([-+]?\d+(?:\.\d+)?)"
_EQUALS = r"\s*[:=]\s*"
_CUE = re.compile(r"\n(?:[ \t]*|dialogue: ?[\w=]+,)(?:(\d{1,4}):)?(\d\d):(\d\d)[,.](\d+)(?: *--?(?:>|&gt;)|,\d+:)")
_COUNTER = re.compile(r"\n\d+[ \t\r]*\n")
_DATE = re.compile(r"(20\d\d)[-./](\d\d?)[-./](\d\d?)[ t,]+(\d\d?):(\d\d?):(\d\d?)(?:[.,:](\d{3}))?")
_PAIR = (
    rf" *\( *([nsew]?):? *{_NUMBER}°? *([nsew]?) *, *([nsew]?):? *{_NUMBER}°? *([nsew]?) *(?:, *[-+\d.]+ *(m?))?[,)]"
)
_ANGLES = rf" *\( *{_NUMBER}[^,]*, *{_NUMBER}[^,]*, *{_NUMBER}"
_MIN_CLIP_GAP_S = 2.5
"""Old subtitles give the time of day in whole seconds."""
_LENGTH = rf"{_NUMBER}(?= *(ft)|[^\d.])"


def read_srt(path: Path, options: LogOptions) -> Track:
    return parse_subtitles(path, decode_normalized_text(path.read_bytes(), path), options)


class _Cues:
    """Searches the whole text once per field, which is several times faster than parsing cue by cue."""

    def __init__(self, text: str) -> None:
        self.text = text
        headers = [(match.start(), *match.groups()) for match in _CUE.finditer(text)]
        self.time_s = np.array(
            [
                int(hours or 0) * 3600 + int(minutes) * 60 + float(f"{seconds}.{fraction}")
                for _, hours, minutes, seconds, fraction in headers
            ]
        )
        self.offsets = np.array(
            [header[0] for header in headers] or [match.start() for match in _COUNTER.finditer(text)]
        )

    def find_matches(self, pattern: str | re.Pattern[str]) -> Iterator[tuple[int, tuple[str, ...]]]:
        """Yield the cue index and the groups of each match of `pattern`."""
        matches = [(match.start(), match.groups("")) for match in re.finditer(pattern, self.text)]
        cue_indices = np.searchsorted(self.offsets, [offset for offset, _ in matches], side="right") - 1
        return ((cue, groups) for cue, (_, groups) in zip(cue_indices.tolist(), matches, strict=True) if cue >= 0)

    def extract_numbers(self, *patterns: str, group: int = 0) -> np.ndarray:
        """Return each cue's value of `group` in the first of `patterns` that it matches. Feet become metres."""
        values = np.full(len(self.offsets), np.nan)
        for pattern in patterns:
            if not np.isnan(values).any():
                break
            pattern_values = np.full(len(values), np.nan)
            for cue, groups in self.find_matches(pattern):
                pattern_values[cue] = float(groups[group]) * (0.3048 if groups[-1] == "ft" else 1)
            values = np.where(np.isnan(values), pattern_values, values)
        return values


def parse_subtitles(path: Path, text: str, options: LogOptions) -> Track:
    cues = _Cues(f"\n{text}".replace("\\N", " ").lower())
    lat = cues.extract_numbers(rf"latitude{_EQUALS}{_NUMBER}[\]\s,]", rf"lat{_EQUALS}{_NUMBER}[\]\s,]")
    lon = cues.extract_numbers(rf"longt?itude{_EQUALS}{_NUMBER}[\]\s,]", rf"long?{_EQUALS}{_NUMBER}[\]\s,]")
    if np.isnan(lat).any():
        _fill_from_coordinate_pairs(cues, lat, lon, options)
    time_s, clock_start = _extract_times(cues)
    part = None
    if cues.time_s.size > 2:
        time_s, part = _separate_clips(cues)
    focal_length = cues.extract_numbers(rf"focal_len{_EQUALS}{_NUMBER}")
    is_in_tenths = re.search(rf"focal_len{_EQUALS}\d+[\]\s,]", cues.text[:4000])
    zoom = cues.extract_numbers(rf"dzoom_ratio{_EQUALS}{_NUMBER}", rf"dzoom {_NUMBER}")
    if not is_in_tenths:  # Newer cameras may include the zoom in the focal length, which a track holds separately.
        for cue in np.flatnonzero((zoom > 1) & (zoom < 1000)):
            focal_length[cue] /= 1 if excludes_digital_zoom(focal_length[cue], zoom[cue]) else zoom[cue]
    angles = {}
    for group, axis in enumerate(("pitch", "roll", "yaw")):
        airframe_patterns = rf"drone_{axis}{_EQUALS}{_NUMBER}", rf"drone:[^\]]*{axis}{_EQUALS}{_NUMBER}"
        gimbal_patterns = rf"gb_{axis}{_EQUALS}{_NUMBER}", rf"gimbal[_ ]{axis}{_EQUALS}{_NUMBER}"
        for name, patterns, triple_prefix in (
            (f"{axis}_deg", airframe_patterns, r"f\.pry"),
            (f"gimbal_{axis}_deg", gimbal_patterns, r"g\.pry"),
        ):
            angles[name] = cues.extract_numbers(*patterns)
            if not np.isfinite(angles[name]).any():
                angles[name] = cues.extract_numbers(triple_prefix + _ANGLES, group=group)
    track = build_track(
        path,
        "SRT",
        lat=lat,
        lon=lon,
        time_s=time_s,
        clock_start=clock_start,
        part=part,
        height_m=cues.extract_numbers(
            rf"rel_alt{_EQUALS}{_LENGTH}",
            rf"h(?<![\w.]h)[ :=]+{_LENGTH}",
            rf"barometer *[:=(] *{_LENGTH}",
            rf"hb{_EQUALS}{_LENGTH}",
        ),
        altitude_m=cues.extract_numbers(
            rf"abs_alt{_EQUALS}{_LENGTH}", rf"altitude{_EQUALS}{_LENGTH}", rf"gps *\([ew]:[^)]*, *{_LENGTH}"
        ),
        focal_length_35mm=np.where(focal_length > 0, focal_length / 10 if is_in_tenths else focal_length, np.nan),
        digital_zoom=np.where(zoom >= 1000, zoom / 10000, zoom),
        **angles,
    )
    if len(lat) > 1:  # Without its numbers, a truncated cue is an incomplete copy of the previous cue.
        previous_template, last_template = (
            re.sub(r"[-\d.\s]+", "", cues.text[start:end]) for start, end in pairwise([*cues.offsets[-2:], None])
        )
        has_lost_fix = np.isnan(lat[-1] + lon[-1]) and np.isfinite(lat[-2])
        is_shorter = len(last_template) < len(previous_template)
        if (has_lost_fix and is_shorter) or (last_template != previous_template and not text.endswith("\n")):
            return (track.select(slice(-1)) if has_lost_fix else track).noting(TRUNCATION_WARNING)
    return track


def _fill_from_coordinate_pairs(cues: _Cues, lat: np.ndarray, lon: np.ndarray, options: LogOptions) -> None:
    """Write the positions of `GPS(a, b, c)` fields into `lat` and `lon`.

    The longitude is first, unless `c` has a unit, as on the Matrice 300.
    """
    matches = [*cues.find_matches("gps" + _PAIR), *cues.find_matches("rtk" + _PAIR)]
    matches = [(cue, groups) for cue, groups in matches if float(groups[1]) or float(groups[4])]
    if not matches:
        return
    first, second = (np.array([float(groups[group]) for _, groups in matches]) for group in (1, 4))
    hemispheres = [np.array([groups[group] or groups[group + 2] for _, groups in matches]) for group in (0, 3)]
    if hemispheres[0][0]:
        is_lat_first = hemispheres[0][0] in "ns"
    elif options.order:
        is_lat_first = options.order == "lat,lon"
    elif max(np.median(abs(first)), np.median(abs(second))) > 90:
        is_lat_first = bool(np.median(abs(second)) > 90)
    else:
        is_lat_first = matches[0][1][6] == "m" or "barometer(" in cues.text[:4000]
    first, second = (
        np.where(np.isin(letters, ("s", "w")), -abs(degrees), degrees)
        for letters, degrees in zip(hemispheres, (first, second), strict=True)
    )
    cue_indices = [cue for cue, _ in matches]
    lat[cue_indices], lon[cue_indices] = (first, second) if is_lat_first else (second, first)


def _separate_clips(cues: _Cues) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the times in a video that was joined from clips, and each cue's clip index, or None for a single clip.

    A clip starts where the cue times or the frame counter restart, or where the time of day jumps.
    """
    steps_s = np.diff(cues.time_s)
    first, last = (_DATE.search(cues.text, cues.offsets[index]) for index in (0, -1))
    start, end = (match and _parse_datetime(match.groups("")) for match in (first, last))
    if start and end and steps_s.min() >= 0 and abs((end - start).total_seconds() - steps_s.sum()) < _MIN_CLIP_GAP_S:
        return cues.time_s, None  # This spares an ordinary file two more searches of its text.
    is_restart = (steps_s < 0) & (cues.time_s[1:] <= 1)
    restart_offsets_s = np.where(is_restart, cues.time_s[:-1] + np.median(steps_s), 0)
    is_start = is_restart | (np.diff(cues.extract_numbers(rf"cnt{_EQUALS}{_NUMBER}\D")) < 0)
    day_times_s = np.full(len(cues.time_s), np.nan)
    for cue, groups in cues.find_matches(_DATE):
        day_times_s[cue] = int(groups[3]) * 3600 + int(groups[4]) * 60 + int(groups[5])
    drifts_s = (np.diff(day_times_s) - steps_s + 43_200) % 86_400 - 43_200
    if np.isfinite(drifts_s).any():  # The clocks of a time lapse drift apart at every cue.
        is_start |= abs(drifts_s - np.nanmedian(drifts_s)) > _MIN_CLIP_GAP_S
    time_s = cues.time_s + np.r_[0, np.cumsum(restart_offsets_s)]
    return time_s, np.r_[0, np.cumsum(is_start)] if is_start.any() else None


def _parse_datetime(groups: tuple[str, ...]) -> datetime | None:
    year, month, day, hour, minute, second, milliseconds = (int(part or 0) for part in groups)
    try:
        return datetime(year, month, day, hour, minute, second, milliseconds * 1000)
    except ValueError:
        return None


def _extract_times(cues: _Cues) -> tuple[np.ndarray | None, datetime | None]:
    """Return each cue's time in seconds, and the local time at which that clock was 0."""
    first_match = _DATE.search(cues.text)
    start = _parse_datetime(first_match.groups("")) if first_match else None
    if cues.time_s.size:
        if first_match is None or start is None:
            return cues.time_s, None
        cue = max(0, int(np.searchsorted(cues.offsets, first_match.start())) - 1)
        return cues.time_s, start - timedelta(seconds=cues.time_s[cue])
    if start is None:
        return None, None
    time_s = np.full(len(cues.offsets), np.nan)
    for cue, groups in cues.find_matches(_DATE):
        if timestamp := _parse_datetime(groups):
            time_s[cue] = (timestamp - start).total_seconds()
    return time_s, start
