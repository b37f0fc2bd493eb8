"""Convert video in a logarithmic or HDR colour profile to sRGB, which the models are trained on."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

Primaries = tuple[tuple[float, float], ...]
"""The chromaticities of red, green and blue. The white point is D65."""

_BT709 = (0.64, 0.33), (0.30, 0.60), (0.15, 0.06)
_BT2020 = (0.708, 0.292), (0.170, 0.797), (0.131, 0.046)
_D_GAMUT = (0.71, 0.31), (0.21, 0.88), (0.09, -0.08)
_D65 = 0.3127, 0.3290
_MAX_LINEAR = 4.0
"""Linear light is stored as uint16 up to this multiple of diffuse white."""
_SHOULDER_START = 0.7
"""Brighter linear values are compressed, so that white roofs keep their detail."""
_COLOUR_MODE = re.compile(r"color_md ?: ?([\w -]+)", re.IGNORECASE)
_BT709_TRANSFER = 1
"""This and the keys of `_PROFILES_BY_TRANSFER` are the transfer characteristics of ITU-T H.273."""


@dataclass(frozen=True)
class ColourProfile:
    name: str
    decode: Callable[[np.ndarray], np.ndarray]
    """Maps signal values in [0, 1] to linear light, in which mid-grey is 0.18."""
    primaries: Primaries

    def convert_to_srgb(self, image: np.ndarray) -> np.ndarray:
        """Convert `image`, uint16 [h, w, 3] in this profile, to uint8."""
        decoding_table, matrix, encoding_table = self._tables
        return encoding_table[np.asarray(cv2.transform(decoding_table[image], matrix), np.uint16)]

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ramp = np.linspace(0, 1, 2**16)
        decoding_table = np.rint(np.clip(self.decode(ramp) / _MAX_LINEAR, 0, 1) * 65535).astype(np.uint16)
        linear = ramp * _MAX_LINEAR
        excess = np.maximum(0, linear - _SHOULDER_START) / (1 - _SHOULDER_START)
        linear = np.minimum(linear, _SHOULDER_START) + (1 - _SHOULDER_START) * np.tanh(excess)
        encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
        matrix = np.linalg.solve(_compute_xyz_matrix(_BT709), _compute_xyz_matrix(self.primaries))
        return decoding_table, matrix, np.rint(255 * encoded).astype(np.uint8)


def _compute_xyz_matrix(primaries: Primaries) -> np.ndarray:
    """Return the matrix from linear RGB with `primaries` to CIE XYZ."""
    columns = np.array([(x, y, 1 - x - y) for x, y in (*primaries, _D65)]).T
    return columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3] / _D65[1])


def _decode_d_log(signal: np.ndarray) -> np.ndarray:
    """From DJI's white paper on D-Log and D-Gamut (2017)."""
    return np.where(signal <= 0.14, (signal - 0.0929) / 6.025, (10 ** (3.89616 * signal - 2.27752) - 0.0108) / 0.9892)


def _decode_d_log_m(signal: np.ndarray) -> np.ndarray:
    """DJI publishes no formula. This exponential has Thatcher Freeman's measurements: 0.18 at 0.4, and 2.47 at 1."""
    return 0.0445 * np.expm1(4.035 * signal)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    """The inverse OETF of ITU-R BT.2100, with diffuse white at a signal of 0.75 as in BT.2408."""
    linear = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return linear / 0.26496


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """The EOTF of ITU-R BT.2100, with diffuse white at 203 cd/m2 as in BT.2408."""
    power = signal ** (1 / 78.84375)
    return (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125) * 10_000 / 203


HLG = ColourProfile("HLG", _decode_hlg, _BT2020)
_PROFILES_BY_TRANSFER = {16: ColourProfile("PQ", _decode_pq, _BT2020), 18: HLG}
_PROFILES_BY_MODE = {
    "dlog": ColourProfile("D-Log", _decode_d_log, _D_GAMUT),
    "dlogm": ColourProfile("D-Log M", _decode_d_log_m, _BT709),
    "hlg": HLG,
}


def detect_colour_profile(transfer: int, subtitles: str) -> ColourProfile | None:
    """Return the profile that a stream's `transfer` characteristics or DJI's `subtitles` name, or None if ordinary."""
    match = _COLOUR_MODE.search(subtitles)
    profile = _PROFILES_BY_MODE.get(re.sub(r"[ _-]", "", match[1].lower())) if match else None
    is_converted = profile is HLG and transfer == _BT709_TRANSFER  # An editor's export, with the original subtitles.
    return _PROFILES_BY_TRANSFER.get(transfer) or (None if is_converted else profile)
