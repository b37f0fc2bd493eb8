"""Inspection on a map: frames are registered to it, and defects get their heights and sloped areas from it."""

from collections.abc import Generator, Iterable
from dataclasses import replace

import numpy as np

from skymend_client.fusion.ground import MapSurface
from skymend_client.fusion.registration import FrameRegistrar
from skymend_client.geometry.camera import Camera, PoseAccuracy
from skymend_client.geometry.geodesy import LocalFrame
from skymend_client.inspection.results.record import Defect
from skymend_client.mapping.core.storage import Map
from skymend_client.sources.frame import Frame, Source
from skymend_common.utils.errors import InputError

_MAX_SITE_DISTANCE_M = 500.0
"""A flight that never comes this close to the map is over another site."""
_GPS_ERROR_M = 1.5


class MapFusion:
    """Wraps `source.frames`, so that each frame's camera is registered to `site_map`."""

    def __init__(self, site_map: Map, source: Source, focal_35mm: float | None = None) -> None:
        site_map.require_scale("registering a later flight")
        if source.track is not None:
            west, south, east, north = site_map.grid.bounds
            positions = site_map.site.to_metres(source.track.lat, source.track.lon)
            distance_m = np.linalg.norm(positions - positions.clip((west, south), (east, north)), axis=1).min()
            if not distance_m < _MAX_SITE_DISTANCE_M:
                raise InputError(
                    f"{site_map.folder} shows another site, {distance_m / 1000:,.1f} km away. Give this site's map",
                    code="fusion_other_site",
                )
        source.origin = source.origin or LocalFrame(*map(float, site_map.site.to_degrees(np.zeros(2))))
        self.surface = MapSurface(site_map, site_map.relief(), source.origin)
        self.registered_count = 0
        self.unregistered_count = 0
        self._accuracy = PoseAccuracy(_estimate_map_error_m(site_map), tilt_deg=0.1, heading_deg=0.1, scale=0.005)
        self._source = source
        self._registrar = FrameRegistrar(site_map, self.surface.height_field, focal_35mm)
        self._rotation_correction = np.eye(3)
        self._position_correction = np.zeros(3)
        source.frames = self.register_frames(source.frames)

    def register_frames(self, frames: Iterable[Frame]) -> Generator[Frame, None, None]:
        """Yield `frames` with registered cameras. An orthophoto's windows are passed through."""
        for frame in frames:
            yield frame if frame.grid else replace(frame, projection=self._register_camera(frame))
        if self.unregistered_count:
            frame_count = self.registered_count + self.unregistered_count
            self._source.add_warning(
                f"{self.unregistered_count} of {frame_count} frames do not match the map, so their positions come "
                "from the log alone. They may be outside the map, or the site may have changed."
            )
        elif self.registered_count:
            self._source.clear_position_warnings()

    def measure_defect(self, defect: Defect) -> Defect:
        """Return `defect` with its slope factor and its height, if the map has them."""
        if not defect.located or not (measurement := self.surface.measure_slope_and_height(defect.outline)):
            return defect
        slope_factor, height_m = measurement
        return defect.model_copy(update={"slope_factor": slope_factor, "height_m": height_m})

    def _register_camera(self, frame: Frame) -> Camera | None:
        """Return the registered camera, or else the logged one with the last correction applied."""
        logged_camera = frame.projection if isinstance(frame.projection, Camera) else None
        logged_view = self.surface.camera_to_view(logged_camera) if logged_camera else None
        prior = None
        if logged_view:
            prior = replace(
                logged_view,
                rotation=self._rotation_correction @ logged_view.rotation,
                position=logged_view.position + self._position_correction,
            )
        view = self._registrar.register_frame(frame, prior)
        if view is None:
            self.unregistered_count += 1
            return self.surface.view_to_camera(prior, logged_camera.accuracy) if prior and logged_camera else None
        self.registered_count += 1
        # A log's error varies slowly, so the correction carries over between video frames, but not between photos.
        if logged_view and frame.time_s is not None:
            self._rotation_correction = view.rotation @ logged_view.rotation.T
            self._position_correction = view.position - logged_view.position
        return self.surface.view_to_camera(view, self._accuracy)


def _estimate_map_error_m(site_map: Map) -> float:
    """Return the RMS error at the map's ground control points, or the error of GPS if it has fewer than three."""
    errors_m = [point.error_m for point in site_map.quality.control]
    return max(0.1, float(np.sqrt(np.mean(np.square(errors_m))))) if len(errors_m) >= 3 else _GPS_ERROR_M
