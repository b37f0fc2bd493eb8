"""The frame record, the base class of sources, and the user's camera settings."""

import logging
import threading
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from skymend_client.flight_logs.track import Track
from skymend_client.geometry.camera import Projection
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.geometry.homography import Size
from skymend_client.geometry.surface import FlatGround, Surface
from skymend_client.imaging.images import fit_size
from skymend_client.sources.region_cache import RegionCache
from skymend_client.utils.validation import validate_range
from skymend_common.utils.errors import InputError
from skymend_common.utils.text import decode_file_name

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Frame:
    """One image of a source. Its pixels are converted lazily."""

    name: str
    size: Size
    read_rgb: Callable[[Size], np.ndarray]
    """Returns the upright image at the given size, as uint8 [h, w, 3]."""
    time_s: float | None = None
    """The time since the first frame, for video and streams."""
    projection: Projection | None = None
    grid: tuple[int, int] | None = None
    """Columns and rows of tiles, if the source has cut the frame to fit them."""
    data_mask: np.ndarray | None = None
    """Bool, on a raster that spans the frame: where it has data. None is everywhere."""
    overlap_tiles: tuple[int, int] = (0, 0)
    """The number of leading columns and rows of `grid` that earlier frames contained too."""
    arrival_time_s: float | None = None
    """The `time.monotonic` at which a live frame arrived."""
    read_luma: Callable[[Size], np.ndarray] | None = None
    """Returns a grayscale image faster than `read_rgb`, if the source can."""
    region_cache: RegionCache = field(default_factory=RegionCache, init=False)

    @property
    def is_near_duplicate(self) -> bool:
        """Whether a frame that was analysed just before shows nearly the same view, as with `--every-frame`."""
        return self.region_cache.has_reference

    def compute_once(self, key: Hashable, centre_px: np.ndarray, side_px: float, compute: Callable[[], T]) -> T:
        """Return `compute()` for the square at `centre_px`, or its value for that ground in a near-duplicate frame."""
        if not self.projection:
            return compute()
        return self.region_cache.get_or_compute(self.projection, key, centre_px, side_px, compute)

    def read_gray(self, side_px: int) -> np.ndarray:
        """Return the frame in grayscale, with a longer side of at most `side_px`."""
        size = fit_size(self.size, side_px)
        return self.read_luma(size) if self.read_luma else cv2.cvtColor(self.read_rgb(size), cv2.COLOR_RGB2GRAY)


@dataclass(frozen=True)
class Rig:
    """The user's settings for the camera and the ground. A value that is set overrides the log's."""

    focal_35mm: float | None = None
    """The 35 mm equivalent focal length."""
    pitch_deg: float | None = None
    """The camera's pitch, where -90 is nadir."""
    height_m: float | None = None
    """The camera's height above the ground."""
    fixed: bool = False
    """Whether the camera is fixed to the airframe without a gimbal, and so tilts with it."""
    surface: Callable[[LocalFrame], Surface] = lambda origin: FlatGround()
    """Returns the terrain, given the origin of its coordinates."""

    def __post_init__(self) -> None:
        validate_range("--focal-length", self.focal_35mm, ge=8, le=2000)
        validate_range("--pitch", self.pitch_deg, ge=-135, le=90)
        validate_range("--height", self.height_m, ge=1.5, le=10_000)


@dataclass
class Source:
    """A sequence of frames with its metadata. The counts and `warnings` are updated while `frames` is consumed."""

    frames: Generator[Frame, None, None] = field(init=False)
    total_count: int | None = None
    is_continuous: bool = False
    """Whether consecutive frames show nearly the same view, as in video."""
    is_live: bool = False
    is_unbounded: bool = False
    """Whether the source has no end, so that stopping it is not an interruption."""
    quiet: bool = False
    """Whether warnings are recorded without being logged."""
    origin: LocalFrame | None = None
    radius_m: float = 0.0
    """For an orthophoto, the distance from `origin` to its corners."""
    track: Track | None = None
    flight_time: datetime | None = None
    completed_count: int = 0
    """The progress, out of `total_count`."""
    read_count: int = 0
    dropped_count: int = 0
    """Live frames that were dropped to limit latency."""
    skipped_count: int = 0
    """Images that could not be read."""
    is_complete: bool = True
    warnings: list[str] = field(default_factory=list)
    stop_event: threading.Event = field(default_factory=threading.Event)
    _position_warnings: set[str] = field(default_factory=set, init=False)

    @property
    def cruise_height_m(self) -> float | None:
        """The upper quartile of the track's heights, which take-off and landing do not affect."""
        heights = self.track.height_m if self.track else None
        return None if heights is None or np.isnan(heights).all() else float(np.nanpercentile(heights, 75))

    def add_warning(self, message: str) -> None:
        """Log `message` and record it for the report, once."""
        message = decode_file_name(message)
        if message not in self.warnings:
            self.warnings.append(message)
            self._log_warning(message)

    def add_position_warning(self, message: str) -> None:
        """Add a warning that frames have no position, or one that rests on an assumption."""
        self._position_warnings.add(decode_file_name(message))
        self.add_warning(message)

    def clear_position_warnings(self) -> None:
        """Remove the warnings of `add_position_warning`, once every frame has a position from another source."""
        self.warnings[:] = [message for message in self.warnings if message not in self._position_warnings]

    def skip_image(self, reason: str) -> None:
        self.skipped_count += 1
        self._log_warning(f"{reason}; skipped")

    def _log_warning(self, message: str) -> None:
        if not self.quiet:
            log.warning("%s", message)


def create_thermal_error(path: Path) -> InputError:
    return InputError(
        f"{path} is from a thermal camera, whose false colours a model would misjudge: give the colour camera's files",
        code="source_thermal",
    )
