"""Look for one flight's defect in another flight's image, by registration and photometric comparison.

A model that finds nothing may have missed the defect. The images are independent evidence: the ground around the
defect must match, which proves that both show the same ground comparably, before the defect itself is compared.
"""

from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np

from skymend_client.geometry import homography
from skymend_client.imaging.images import resize_image


@dataclass(frozen=True)
class AppearanceConfig:
    """Chosen on generated flights, and on darkened, blurred and retouched copies of the survey and road train photos.

    Lengths are in pixels of the working resolution: that of the coarser image, with a side of `max_side_px` at most.
    """

    max_side_px: int = 320
    max_search_px: int = 320
    min_context_correlation: float = 0.45
    min_context_pixel_count: int = 200
    defect_score_weight: float = 0.5
    """The weight of the defect's own correlation in the search. It resolves the ambiguity along a uniform road."""
    min_defect_correlation: float = 0.55
    min_sole_defect_correlation: float = 0.8
    """Identifies a defect whose surroundings do not match, as on a roof or on featureless ground."""
    blur_sigmas_px: tuple[float, ...] = (0.0, 1.0, 2.0, 3.0, 5.0)
    blur_penalty_per_px: float = 0.03
    min_blurred_sigma_px: float = 2.0
    min_contrast: float = 0.03
    """The root mean square of the defect's log contrast, below which its absence cannot be seen."""
    min_visible_slope: float = 0.5
    max_absent_fraction: float = 0.25
    max_absent_energy_ratio: float = 0.5
    max_absent_correlation: float = 0.3


_CONFIG = AppearanceConfig()
_LOG_OFFSET = 8
_NOISE_SIGMA_PX = 0.8
_DETAIL_SIGMA_PX = 4.0
_MASK_MARGIN_PX = 3
_MAX_CRACK_HALF_WIDTH_PX = _MASK_MARGIN_PX + 4
_LEVELS_PER_LOG_UNIT = 72
_MAX_AFFINE_DEVIATION = 0.08


@dataclass(frozen=True)
class Appearance:
    """What an image shows at the position of a defect. The default is no evidence."""

    offset_px: tuple[float, float] | None = None
    """Where the ground was found, relative to its expected position, in thumbnail pixels. None if it was not found."""
    visible_fraction: float | None = None
    """The fraction of the defect's contrast that the image also shows."""
    is_recognized: bool = False
    """Whether the image shows the defect's own pattern."""
    is_absent: bool = False
    """Whether the image resolves the ground, and shows neither the defect nor anything else in its position."""
    is_blurred: bool = False
    """Whether the image is clearly less sharp than the thumbnail."""


def measure_appearance(
    thumbnail: np.ndarray, mask: np.ndarray, image: np.ndarray, to_image: np.ndarray, search_radius_px: float
) -> Appearance:
    """Look in the RGB `image` for the defect under the boolean `mask` of the RGB `thumbnail`.

    `to_image` is the expected homography from thumbnail to image pixels. It may be wrong by `search_radius_px`
    thumbnail pixels.
    """
    thumbnail_size = thumbnail.shape[1::-1]
    corners = homography.transform_points(to_image, homography.get_corners(thumbnail_size))
    image_scale = np.sqrt(cv2.contourArea(corners.astype(np.float32)) / mask.size)
    scale = min(1, image_scale, _CONFIG.max_side_px / max(thumbnail_size))
    width, height = size = round(thumbnail_size[0] * scale), round(thumbnail_size[1] * scale)
    if min(size) < 4 * _MASK_MARGIN_PX:
        return Appearance()
    template = _to_log_intensity(resize_image(thumbnail, size))
    mask = cv2.resize(mask.astype(np.float32), size, interpolation=cv2.INTER_AREA) > 0.2
    if not mask.any():
        return Appearance()
    zone = _dilate_mask(mask, _MASK_MARGIN_PX)
    context = ~_dilate_mask(zone, _MASK_MARGIN_PX)

    margin = min(_CONFIG.max_search_px, round(search_radius_px * scale))
    window_to_image = (
        to_image
        @ homography.make_scaling(*np.divide(thumbnail_size, size))
        @ homography.make_translation(-margin, -margin)
    )
    window, is_valid = _warp_window(
        image, window_to_image, (width + 2 * margin, height + 2 * margin), scale / image_scale
    )
    template_to_window = _register_template(template, window, is_valid, zone, context)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    patch = cv2.warpAffine(window, template_to_window, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    is_valid = cv2.warpAffine(is_valid.astype(np.float32), template_to_window, size, flags=flags) > 0.5
    if is_valid[mask].mean() < 0.9:
        return Appearance()
    centre = np.argwhere(mask).mean(axis=0)[::-1]
    offset_x, offset_y = (template_to_window @ [*centre, 1] - centre - margin) / scale
    return _compare_patches(template, patch, mask, zone, context & is_valid, (float(offset_x), float(offset_y)))


def _compare_patches(
    template: np.ndarray,
    patch: np.ndarray,
    mask: np.ndarray,
    zone: np.ndarray,
    context: np.ndarray,
    offset_px: tuple[float, float],
) -> Appearance:
    """Compare two registered log images inside `zone`, which is `mask` with a margin, relative to their `context`."""
    patch_detail = _extract_detail(patch)
    has_context = np.count_nonzero(context) >= _CONFIG.min_context_pixel_count
    control = context if has_context else zone
    sigma_px = max(
        _CONFIG.blur_sigmas_px,
        key=lambda sigma: (
            _compute_correlation(_extract_detail(_blur_image(template, sigma))[control], patch_detail[control])
            - _CONFIG.blur_penalty_per_px * sigma
        ),
    )
    template = _blur_image(template, sigma_px)
    template_detail = _extract_detail(template)
    context_correlation = _compute_correlation(template_detail[context], patch_detail[context]) if has_context else 0
    is_registered = context_correlation >= _CONFIG.min_context_correlation
    defect_correlation = _compute_correlation(template_detail[zone], patch_detail[zone])
    if not is_registered and defect_correlation < _CONFIG.min_sole_defect_correlation:
        return Appearance()

    # Haze and tone curves scale every contrast alike.
    gain = np.clip(np.sqrt(_compute_energy(patch_detail[control]) / _compute_energy(template_detail[control])), 0.5, 1)
    template_contrast = _subtract_background(template, zone)
    patch_contrast = _subtract_background(patch, zone) / gain
    energies = _blur_image((template_contrast**2).sum(axis=2), 1.5)[mask]
    products = _blur_image((template_contrast * patch_contrast).sum(axis=2), 1.5)[mask]
    weights = np.minimum(energies, np.quantile(energies, 0.75)) + 1e-12
    visible_fraction = float(np.average(products > _CONFIG.min_visible_slope * energies, weights=weights))

    max_ratio = _CONFIG.max_absent_energy_ratio
    is_blended_in = visible_fraction <= _CONFIG.max_absent_fraction and (
        _compute_energy(patch_contrast[zone]) <= max_ratio * _compute_energy(template_contrast[zone])
    )
    # A new roof or a patch differs from its surroundings, but is smoother than the damage that it replaced.
    is_resurfaced = defect_correlation <= _CONFIG.max_absent_correlation and (
        _compute_energy(patch_detail[zone] / gain) <= max_ratio * _compute_energy(template_detail[zone])
    )
    is_blurred = sigma_px >= _CONFIG.min_blurred_sigma_px
    is_resolved = not is_blurred and _compute_energy(template_contrast[mask]) >= _CONFIG.min_contrast**2
    return Appearance(
        offset_px=offset_px,
        visible_fraction=visible_fraction,
        is_recognized=defect_correlation >= _CONFIG.min_defect_correlation,
        is_absent=bool(is_registered and is_resolved and (is_blended_in or is_resurfaced)),
        is_blurred=is_blurred,
    )


def _warp_window(
    image: np.ndarray, window_to_image: np.ndarray, size: tuple[int, int], scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log intensities of a window of `size`, and where it has data. It shows `image` reduced by `scale`."""
    image_size = image.shape[1::-1]
    reduced_size = max(1, round(image_size[0] * scale)), max(1, round(image_size[1] * scale))
    reduced = resize_image(image, reduced_size) if scale < 0.8 else image
    to_window = np.linalg.inv(window_to_image) @ homography.make_scaling(*np.divide(image_size, reduced.shape[1::-1]))
    is_valid = homography.warp_image(np.full(reduced.shape[:2], 255, np.uint8), to_window, size) > 127
    return _to_log_intensity(homography.warp_image(reduced, to_window, size, cv2.BORDER_REPLICATE)), is_valid


def _register_template(
    template: np.ndarray, window: np.ndarray, is_valid: np.ndarray, zone: np.ndarray, context: np.ndarray
) -> np.ndarray:
    """Return the affine matrix [2, 3] from `template` to `window`: a correlation search, refined by ECC."""
    template_detail = _extract_detail(template.mean(axis=2))
    window_detail = _extract_detail(window.mean(axis=2)) * is_valid
    scores = _CONFIG.defect_score_weight * _correlate_masked(window_detail, template_detail, zone).clip(0)
    if np.count_nonzero(context) >= _CONFIG.min_context_pixel_count:
        scores += _correlate_masked(window_detail, template_detail, context)
    left, top = cv2.minMaxLoc(scores)[3]
    height, width = zone.shape
    patch_detail = window_detail[top : top + height, left : left + width]
    matrix: np.ndarray = np.eye(2, 3, dtype=np.float32)
    with suppress(cv2.error):  # It does not converge on unrelated images.
        criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3
        _, refined = cv2.findTransformECC(template_detail, patch_detail, matrix.copy(), cv2.MOTION_AFFINE, criteria)
        if np.abs((refined - matrix) / (1, 1, max(zone.shape))).max() <= _MAX_AFFINE_DEVIATION:
            matrix = refined
    return matrix + np.array([[0, 0, left], [0, 0, top]], np.float32)


def _correlate_masked(window: np.ndarray, template: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the normalized cross-correlation of `template` under `mask`, at each position in `window`."""
    masked = template * mask
    template_energy = float((masked**2).sum()) + 1e-9
    window_energies = cv2.matchTemplate(window**2, mask.astype(np.float32), cv2.TM_CCORR)
    # The floor keeps featureless ground from matching anything.
    norms = np.sqrt(template_energy * np.maximum(window_energies, 0.05 * template_energy))
    return cv2.matchTemplate(window, masked, cv2.TM_CCORR) / norms


def _subtract_background(image: np.ndarray, zone: np.ndarray) -> np.ndarray:
    """Return the log `image` minus its background, which is interpolated across `zone`.

    Across a crack it is a median, which keeps the edges of shadows. Elsewhere it is a normalized convolution.
    """
    if zone.all():
        return image - image.mean(axis=(0, 1))
    half_width_px = cv2.distanceTransform(zone.astype(np.uint8), cv2.DIST_C, 3).max()
    side = 2 * round(1.5 * half_width_px) + 1
    if half_width_px <= _MAX_CRACK_HALF_WIDTH_PX:
        levels = ((image - np.log(_LOG_OFFSET)) * _LEVELS_PER_LOG_UNIT).round().clip(0, 255).astype(np.uint8)
        return (levels.astype(np.float32) - cv2.medianBlur(levels, side)) / _LEVELS_PER_LOG_UNIT
    weights = (~zone).astype(np.float32)
    sums = cv2.blur(image * weights[..., None], (side, side))
    return image - sums / np.maximum(cv2.blur(weights, (side, side)), 1e-6)[..., None]


def _to_log_intensity(image: np.ndarray) -> np.ndarray:
    """In the log domain, a change of exposure is an offset, which the band-pass filters remove."""
    return _blur_image(np.log(image.astype(np.float32) + _LOG_OFFSET), _NOISE_SIGMA_PX)


def _extract_detail(image: np.ndarray) -> np.ndarray:
    return image - _blur_image(image, _DETAIL_SIGMA_PX)


def _blur_image(image: np.ndarray, sigma_px: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma_px) if sigma_px else image


def _dilate_mask(mask: np.ndarray, radius_px: int) -> np.ndarray:
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * radius_px + 1,) * 2, np.uint8)) > 0


def _compute_energy(values: np.ndarray) -> float:
    return float((values**2).mean()) + 1e-12


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float((first * second).mean() / np.sqrt(_compute_energy(first) * _compute_energy(second)))
