"""Assign roles, such as latitude or time, to a table's columns from the words and units in their headers."""

import re
from dataclasses import dataclass
from functools import lru_cache

METRES_PER_UNIT = {"m": 1.0, "ft": 0.3048, "dm": 0.1, "cm": 0.01, "mm": 0.001}
SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "10ms": 1e-2, "us": 1e-6, "ns": 1e-9, "min": 60.0}
_UNIT_PATTERNS = {
    "m": "m|meters?|metres?|metros?",
    "ft": "ft|feet|foot",
    "dm": "dm",
    "cm": "cm",
    "mm": "mm",
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "us": "us|\N{GREEK SMALL LETTER MU}s|usecs?|micros|microseconds?",
    "ns": "ns|nsec|nanoseconds?",
    "min": "minutes",
    "deg": "deg|d[e]?grees?|°|dd",
    "rad": "rad|radians?",
    "%": "%|pct|percent|percentage",
    "v": "v",
    "mv": "mv",
    "ma": "ma",
    "mph": "mph",
}
_STOP_WORDS = (
    "aircraft|drone|uav|uas|vehicle|osd|custom|general|imu|atti|real|actual|true|flown|position|pos|location|"
    "product|sensor|platform|wgs|wgs84|decimal|in|of|the|above|at|value|global|int|field|clock|data|e|a|c|d|\\d+"
)
_EXCLUDED_WORDS = (
    r"\b(home|aim|target|tgt|rc|remote|controller|device|pilot|operator|app|tablet|phone|poi|nofly|no fly|des|"
    r"desired|setpoint|sp|cmd|commanded|planned|wp|next|origin|ref|err|error|acc|accuracy|std|sigma|sd|max|min|"
    r"maximum|limit|rate|speed|vel|start|base|dest|center|centre|corner|diff|delta|last|remaining time)\b"
)
_LAT = "lat|latitude|latitud(ine)?|breite|breitengrad|纬度|緯度|위도|широта"
_LON = "lon|lng|long|longt?itude|longitud(ine)?|länge|laenge|längengrad|经度|経度|경도|долгота"
_ALT = "alt|altitude|altitud|height|h|hgt|elevation|elev|ele"
_MSL = r"(mean )?se[ae] ?level|a?msl|asl|abs|absolute|ellipsoid(al)?|hae"
_GPS = "(gps |gnss |rtk )?"
_HEMISPHERE = "(ref|hem|hemi|hemisphere|dir|direction)"
# The name patterns of each role, best first. A name is a header's words without units and stop words.
_ROLE_PATTERNS = {
    "lat": (rf"{_GPS}({_LAT})", r"gps ?coord\[0\]", rf"(.* )?({_LAT})( .*)?"),
    "lon": (rf"{_GPS}({_LON})", r"gps ?coord\[1\]", rf"(.* )?({_LON})( .*)?"),
    "lat,lon": (rf"gps|({_LAT}) ?({_LON})|({_LON}) ?({_LAT})", "(gps )?(coord(inate)?s?|position|location)"),
    "north_south": (rf"{_GPS}(({_LAT}) ?)?(n|ns)|{_GPS}({_LAT}) ?{_HEMISPHERE}",),
    "east_west": (rf"{_GPS}(({_LON}) ?)?(w|ew)|{_GPS}({_LON}) ?{_HEMISPHERE}",),
    "height": (
        rf"({_ALT}) (take ?off|ato|home|launch|start)|rel(ative)? ?(home )?({_ALT})|({_ALT}) ?rel(ative)?|r ?alt",
        "(flight )?(height|höhe|hoehe|hauteur|altura|altezza|hoogte|高度|相对高度|высота)|h|barometric altitude",
        rf"ascent|({_ALT}) (agl|ground)|agl( ({_ALT}))?",
        "(gps |local )?z|up",
    ),
    "altitude": (
        rf"{_GPS}({_ALT}) ?({_MSL})|{_GPS}({_MSL}) ?({_ALT})|{_MSL}",
        "alt|altitude|altitud(ine)?|elevation|elev|ele|海拔|고도",
        rf"(gps|gnss|rtk|g|baro|barometer|pressure|nav) ?({_ALT})|({_ALT}) (gps|baro)",
        "(?!.*(terrain|ground|sonar|radar|lidar|laser|tof|vps|range|density|set|roi|hold)).* (alt|altitude|elevation)",
    ),
    "time": (
        r"t|time|zeit|temps|tiempo|时间|시간|время|gpst|"
        r"(time ?)?elapsed( time)?|offset ?time|time (boot|since .*)|tmr|secs?|seconds",
        rf"{_GPS}(unix |epoch |utc |update |local |system )?(date ?)?(time ?)?(stamp)?( ?(utc|gmt|local|iso|unix))?",
        r"fly ?time|flight ?time|utc|epoch|datum|uhrzeit|(.* )?(time|timestamp|datetime)( .*)?",
    ),
    "roll_deg": ("(attitude |angle )?roll( angle)?",),
    "pitch_deg": ("(attitude |angle )?(pitch|ptch)( angle)?",),
    "yaw_deg": ("(attitude |angle )?yaw( .*)?", "(compass )?(heading|hdg)( angle)?"),
    "gimbal_roll_deg": ("(gimbal|gb|camera) ?roll( ?(raw|angle))?",),
    "gimbal_pitch_deg": ("(gimbal|gb|camera) ?(pitch|tilt)( ?(raw|angle))?",),
    "gimbal_yaw_deg": ("(gimbal|gb|camera) ?(yaw|heading)( ?(raw|angle))?",),
    "focal_length_35mm": ("focal ?(len|length)( equivalent)?",),
    "recording": ("(camera )?(is ?(taking ?)?video|recording|is recording)",),
    "armed": ("(is ?)?armed|motors? on|is motor (on|up)",),
    "battery_percent": (
        "(battery|batt?)( (charge )?(level|remain|remaining|power|soc))?|remain power|soc|battery relative capacity",
    ),
    "battery_voltage_v": ("((battery|batt?) )?(voltage|volts?)|vbat( latest)?|vfas|rx ?bt",),
    "battery_current_a": ("((battery|batt?) )?(current|curr|amperage)( latest)?",),
    "fix": (f"{_GPS}fix ?(type|quality)?",),
    "part": ("(flight|run|track|trip|sortie)( ?(id|no|number|name))?|(sys|system) ?id",),
}
COLUMN_ROLES = tuple(_ROLE_PATTERNS)
POSITION_HEADER_PATTERN = re.compile(f"{_LAT}|gps|coord|posi|loca", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    text: str
    name: str
    """The lower-case words of `text`, without units and stop words."""
    unit: str | None


@lru_cache(maxsize=4096)
def parse_header(text: str) -> Header:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", " ", re.sub(r"\bm([VA])\b", r"M\1", text))
    words = re.findall(r"coord\[[01]\]|[^\W\d_]+|\d+|[%°]", spaced.lower()[:200])
    units = {word: unit for word in words for unit, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, word)}
    name_words = [word for word in words if word not in units and not re.fullmatch(_STOP_WORDS, word)]
    unit = "10ms" if "10ms" in text else next(iter(units.values()), None)
    if not name_words and words in (["position"], ["location"], ["seconds"], ["sec"], ["secs"]):
        name_words = words
    elif words in (["drone", "id"], ["vehicle", "id"], ["uav", "id"], ["drone"], ["vehicle"]):
        name_words = ["flight"]
    return Header(text.strip(), " ".join(name_words), unit)


def find_candidate_columns(headers: list[Header], role: str) -> list[int]:
    """Return the indices of the `headers` that match `role`, best first."""
    ranks = ((_rank_name(header.name, role), column) for column, header in enumerate(headers))
    return [column for _, column in sorted(ranked for ranked in ranks if ranked[0] is not None)]


@lru_cache(maxsize=2**16)
def _rank_name(name: str, role: str) -> int | None:
    rank = next((rank for rank, pattern in enumerate(_ROLE_PATTERNS[role]) if re.fullmatch(pattern, name)), None)
    is_certain = rank == 0 and role in ("height", "time", "north_south", "east_west")
    return rank if name and (is_certain or not re.search(_EXCLUDED_WORDS, name)) else None
