"""An RGB image that is drawn in metres, with x east and y south, and a map of each pixel's object class."""

from collections.abc import Sequence

import cv2
import numpy as np
import shapely
from numpy.typing import ArrayLike

OBJECTS = ("lawn", "road", "roof", "other", "solar")
_NOISE_TEXTURE_PX = 512
_SUBPIXEL_BITS = 4

Colour = Sequence[float] | np.ndarray
Window = tuple[slice, slice]


class Canvas:
    def __init__(self, size_m: tuple[float, float], resolution_m: float, rng: np.random.Generator) -> None:
        self.resolution_m = resolution_m
        self.rng = rng
        self.extent = shapely.box(0, 0, *size_m)
        shape = round(size_m[1] / resolution_m), round(size_m[0] / resolution_m)
        self.image = np.zeros((*shape, 3), np.uint8)
        self.object_map = np.zeros(shape, np.uint8)
        """Indices into OBJECTS."""
        self.clutter_mask = np.zeros(shape, np.uint8)
        """Non-zero where a car or a chimney occludes the object below."""
        self._noise_textures: dict[float, np.ndarray] = {}

    def fill_shape(
        self,
        shape: shapely.Geometry,
        colour: Colour,
        object_name: str | None = None,
        *,
        grain: Sequence[tuple[float, float]] = (),
        opacity: float = 1.0,
        clutter: bool = False,
    ) -> None:
        """Fill the polygons of `shape`. `grain` lists noise layers as (feature size in metres, relative amplitude)."""
        window, alpha_mask = self.rasterize_shape(shape)
        if not alpha_mask.size:
            return
        brightness = np.ones(alpha_mask.shape, np.float32)
        for size_m, strength in grain:
            brightness += strength * self._sample_noise(size_m, alpha_mask.shape)
        layer = cv2.merge([cv2.convertScaleAbs(brightness, alpha=float(channel)) for channel in colour])
        weight = alpha_mask * np.float32(opacity / 255)
        self.image[window] = cv2.blendLinear(layer, self.image[window], weight, 1 - weight)
        if object_name:
            self.object_map[window][alpha_mask > 127] = OBJECTS.index(object_name)
        if clutter:
            self.clutter_mask[window] |= alpha_mask

    def cast_shadow(self, shape: shapely.Geometry, height_m: float) -> None:
        """Draw the shadow of `shape`, which is `height_m` tall, with the sun in the north-west."""
        shadow = shapely.transform(shape, lambda xy: xy + np.array([0.2, 0.16]) * height_m)
        self.fill_shape(shapely.union(shape, shadow).convex_hull, (12, 22, 34), opacity=0.36)

    def draw_lines(
        self, shape: shapely.Geometry, segments: ArrayLike, width_m: float, colour: Colour, opacity: float
    ) -> None:
        """Draw the [n, 2, 2] `segments`, clipped to `shape`."""
        window, alpha_mask = self.rasterize_shape(shape)
        if not alpha_mask.size:
            return
        drawn = self.image[window].copy()
        points = list(self._to_fixed_point(np.asarray(segments), window))
        width_px = max(1, round(width_m / self.resolution_m))
        cv2.polylines(
            drawn, points, False, [float(channel) for channel in colour], width_px, cv2.LINE_AA, _SUBPIXEL_BITS
        )
        weight = alpha_mask * np.float32(opacity / 255)
        self.image[window] = cv2.blendLinear(drawn, self.image[window], weight, 1 - weight)

    def rasterize_shape(self, shape: shapely.Geometry) -> tuple[Window, np.ndarray]:
        """Return the pixel window around `shape`, and each pixel's coverage by it, from 0 to 255."""
        left, top, right, bottom = (np.array(shape.bounds) / self.resolution_m + (-1, -1, 2, 2)).astype(int).clip(0)
        window = slice(top, bottom), slice(left, right)
        alpha_mask = np.zeros_like(self.object_map[window])
        if alpha_mask.size:
            rings = shapely.get_rings(shapely.get_parts(shape))
            points = [self._to_fixed_point(shapely.get_coordinates(ring), window) for ring in rings]
            cv2.fillPoly(alpha_mask, points, 255, cv2.LINE_8, _SUBPIXEL_BITS)
            cv2.GaussianBlur(alpha_mask, (3, 3), 0.6, dst=alpha_mask)
        return window, alpha_mask

    def is_free(self, shape: shapely.Geometry, object_name: str) -> bool:
        """Return whether `shape` lies entirely on `object_name`, clear of clutter."""
        window, alpha_mask = self.rasterize_shape(shape)
        is_occupied = (self.object_map[window] != OBJECTS.index(object_name)) | (self.clutter_mask[window] > 0)
        return not is_occupied[alpha_mask > 0].any()

    def make_blob(
        self, centre: ArrayLike, radius_m: float, roughness: float = 0.12, stretch: float = 1.0
    ) -> shapely.Polygon:
        """Return an irregular round polygon about `centre`."""
        angle = np.linspace(0, 2 * np.pi, 48, endpoint=False)
        harmonics = np.arange(2, 12)[:, None]
        ripple = (
            self.rng.normal(size=(10, 1)) / harmonics**0.8 * np.sin(harmonics * angle + self.rng.uniform(0, 7, (10, 1)))
        )
        radius = radius_m * np.exp(roughness * ripple.sum(0))
        points = radius * (np.cos(angle) * stretch + 1j * np.sin(angle) / stretch) * np.exp(1j * self.rng.uniform(0, 7))
        return shapely.Polygon(np.column_stack([points.real, points.imag]) + centre)

    def _to_fixed_point(self, points_m: np.ndarray, window: Window) -> np.ndarray:
        pixels = points_m / self.resolution_m - (window[1].start + 0.5, window[0].start + 0.5)
        return np.round(pixels * 2**_SUBPIXEL_BITS).astype(np.int32)

    def _sample_noise(self, size_m: float, shape: tuple[int, ...]) -> np.ndarray:
        """Return noise of unit variance and `shape`, cropped at a random offset from a periodic texture."""
        if size_m not in self._noise_textures:
            frequency = np.hypot(np.fft.fftfreq(_NOISE_TEXTURE_PX)[:, None], np.fft.rfftfreq(_NOISE_TEXTURE_PX))
            spectrum = np.fft.rfft2(self.rng.normal(size=(_NOISE_TEXTURE_PX, _NOISE_TEXTURE_PX)))
            texture = np.fft.irfft2(spectrum * np.exp(-((2 * frequency * size_m / self.resolution_m) ** 2)))
            self._noise_textures[size_m] = (texture / texture.std()).astype(np.float32)
        top, left = (int(self.rng.integers(max(1, _NOISE_TEXTURE_PX - side))) for side in shape)
        texture = self._noise_textures[size_m]
        if max(shape) > _NOISE_TEXTURE_PX:
            texture = np.tile(
                texture,
                [(side + start) // _NOISE_TEXTURE_PX + 1 for side, start in zip(shape, (top, left), strict=True)],
            )
        return texture[top : top + shape[0], left : left + shape[1]]
