"""Label surfaces by clicking: the overlay of each frame, and the point at which a click would teach most."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from skymend_client.imaging.images import read_image, resize_image
from skymend_client.inference.cell_embedder import CellEmbedder, evict_cached_views
from skymend_client.inference.click_correction import (
    CLICK_CORRECTION_CONFIG,
    ClickedSurfaceHead,
    compute_cell_kernel,
    compute_head_logits,
    normalize_rows,
)
from skymend_client.inference.surfaces import (
    blend_windows,
    choose_still_scales,
    get_map_size,
    get_scale_weights,
    refine_logits,
    resize_channels,
    resize_to_cells,
)
from skymend_client.review.click_store import Click, ClickStore
from skymend_client.review.footage import WholeFrame
from skymend_client.review.labels import compute_content_key
from skymend_common.model.backbone import Backbone
from skymend_common.model.corrections import SurfaceClick
from skymend_common.model.model import Model
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

_MAX_CACHED_FRAMES = 10
"""Up to 35 MB each."""


@dataclass(frozen=True)
class QueryConfig:
    """Chosen with scripted answers on `whole-scenes/surfaces`."""

    pool_frame_count: int = 6
    """The frames that are embedded in the background, and searched for questions."""
    candidates_per_frame: int = 350
    max_reference_count: int = 700
    margin_scale: float = 0.6
    """A point's uncertainty is exp(-scale * margin), where the margin is between its two greatest logits."""
    border_cells: int = 2
    boundary_fraction: float = 0.4
    """No question is asked in this fraction of the cells, which differ most from their neighbours."""
    skipped_noise_variance: float = 0.3
    skipped_similarity: float = 0.85
    """A skipped question counts as a noisy answer, and a point with this cosine similarity to it is never asked."""


_CONFIG = QueryConfig()


@dataclass(frozen=True)
class Query:
    frame_index: int
    x: int
    y: int


@dataclass(frozen=True)
class SurfaceOverlay:
    objects: tuple[str, ...]
    probabilities: np.ndarray | None
    """[h, w, objects + 1] as in `CellSegmenter`, or None before the first click if there is no surface head."""
    clicks: list[Click]


@dataclass(eq=False)
class _EmbeddedFrame:
    """The cells of one image at each scale. Everything else is on the grid of the finest."""

    key: str
    size: tuple[int, int]
    guide: np.ndarray
    cells: list[np.ndarray]
    """Of unit length. `norms` restores the features."""
    norms: list[np.ndarray]
    head_logits: np.ndarray = field(init=False)
    candidates: np.ndarray = field(init=False)
    """[n, 2]: the x and y at which a question may be asked."""
    candidate_cells: np.ndarray = field(init=False)
    click_kernels: dict[bytes, np.ndarray] = field(default_factory=dict)

    def fuse_scales(self, maps: Sequence[np.ndarray]) -> np.ndarray:
        size = self.cells[-1].shape[1], self.cells[-1].shape[0]
        weights = get_scale_weights(len(maps))
        return np.sum([weight * resize_channels(part, size) for weight, part in zip(weights, maps, strict=True)], 0)

    def sample_features(self, points: np.ndarray) -> np.ndarray:
        """Return the features [n, scales, features] of the cells under the [n, 2] `points`."""
        indices = [self.find_cells(points, cells.shape) for cells in self.cells]
        return np.stack([c[i] * n[i] for c, n, i in zip(self.cells, self.norms, indices, strict=True)], axis=1)

    def find_cells(self, points: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        grid = np.array(shape[1::-1])
        columns, rows = np.clip((points + 0.5) * grid / self.size, 0, grid - 1).astype(int).T
        return rows, columns

    def compute_click_kernel(self, click: SurfaceClick) -> np.ndarray:
        """Return the kernel [rows, columns] of every cell with `click`."""
        if (key := click.features[:, :32].tobytes()) not in self.click_kernels:
            weights = get_scale_weights(len(click.features))[:, None]
            kernels = [compute_cell_kernel(cells, normalize_rows(click.features)) @ weights for cells in self.cells]
            self.click_kernels[key] = self.fuse_scales(kernels)[..., 0]
        return self.click_kernels[key]


class SurfaceLabeller:
    """Corrects the surfaces of `model` on `frames` with the clicks in `store`. `backbone` has a cell network."""

    def __init__(
        self, frames: Sequence[WholeFrame], store: ClickStore, backbone: Backbone, model: Model | None
    ) -> None:
        self.frames = frames
        self._store = store
        self._head = model.surface_head if model else None
        self._model_clicks = model.corrections.clicks if model and model.corrections else ()
        self._embedders = {False: CellEmbedder(backbone), True: CellEmbedder(backbone, 1)}
        """By whether it runs in the background, where one thread leaves a core to answer clicks."""
        self._lock = threading.RLock()
        self._embedded_frames: OrderedDict[Path, _EmbeddedFrame] = OrderedDict()
        self._frame_indices: dict[Path, int] = {}
        self._click_samples: dict[tuple[str, Click], SurfaceClick] = {}
        self._skipped_cells: list[np.ndarray] = []
        self._fitted_head: tuple[list[int], ClickedSurfaceHead | None] = [], None
        self._candidate_kernel: tuple[list[str], np.ndarray] = [], np.empty((0, 0))

    def embed_pool(self, progress: ProgressCallback) -> None:
        """Embed frames from all over the footage, so that the questions cover it."""
        indices = np.unique(np.linspace(0, len(self.frames) - 1, _CONFIG.pool_frame_count).astype(int)).tolist()
        for count, index in enumerate(indices):
            progress("Reading frames", count, len(indices))
            try:
                if self.frames[index].path not in self._frame_indices:
                    self._get_frame(index, is_background=True)
            except InputError:
                continue  # The page reports an unreadable frame when it shows it.
        evict_cached_views()

    def collect_clicks(self) -> tuple[SurfaceClick, ...]:
        """Return the saved clicks with their features, and those of the model that are on other images."""
        clicks = []
        for path, image_clicks in self._store.read_clicks().items():
            key = path.stem[-16:]
            if any((key, click) not in self._click_samples for click in image_clicks):
                embedded = next((item for item in list(self._embedded_frames.values()) if item.key == key), None)
                embedded = embedded or self._embed_image(path, is_background=False)
                features = embedded.sample_features(np.array([click[1:] for click in image_clicks])).astype(np.float16)
                for click, rows in zip(image_clicks, features, strict=True):
                    self._click_samples.setdefault((key, click), SurfaceClick(click.object, key, rows))
            clicks += [self._click_samples[key, click] for click in image_clicks]
        keys = {click.image_key for click in clicks}
        return *(click for click in self._model_clicks if click.image_key not in keys), *clicks

    def change_clicks(self, frame_index: int, added: Sequence[Click], removed: Sequence[Click]) -> None:
        width, height = self._get_frame(frame_index).size
        if outside := next((click for click in added if not (0 <= click.x < width and 0 <= click.y < height)), None):
            raise InputError(
                f"a click must lie in the frame's {width} x {height} px, got ({outside.x}, {outside.y})",
                code="review_click_outside",
            )
        frame = self.frames[frame_index]
        self._store.change_clicks(frame.path, frame.name, added, removed)

    def skip_query(self, query: Query) -> None:
        """Ask about nothing like `query` again in this review."""
        features = self._get_frame(query.frame_index).sample_features(np.array([[query.x, query.y]]))
        self._skipped_cells.append(_pool_scales(features[0]))

    def compute_overlay(self, frame_index: int) -> SurfaceOverlay:
        embedded = self._get_frame(frame_index)
        with self._lock:
            clicks, head = self._fit_head()
            logits = embedded.head_logits
            if head:
                kernels = np.stack([embedded.compute_click_kernel(click) for click in clicks], axis=2)
                logits = head.extend_logits(logits) + kernels @ head.coefficients
        classifier = head or self._head
        image_path = self._store.find_image(embedded.key)
        return SurfaceOverlay(
            classifier.objects if classifier else (),
            refine_logits(logits, embedded.guide) if classifier else None,
            self._store.read_clicks().get(image_path, []) if image_path else [],
        )

    def choose_query(self, frame_index: int | None = None) -> Query:
        """Return the point whose label would most reduce the variance at uncertain points, in any frame by default."""
        if frame_index is not None or not self._embedded_frames:
            self._get_frame(frame_index or 0)
        with self._lock:
            paths = sorted(self._embedded_frames)
            frames = [self._embedded_frames[path] for path in paths]
            clicks, head = self._fit_head()
            cells = np.vstack([frame.candidate_cells for frame in frames])
            stride = 1 + len(cells) // _CONFIG.max_reference_count
            if self._candidate_kernel[0] != (keys := [frame.key for frame in frames]):
                self._candidate_kernel = keys, compute_cell_kernel(cells, cells[::stride])
            covariance = self._candidate_kernel[1]
        logits = np.vstack([f.head_logits[f.find_cells(f.candidates, f.head_logits.shape)] for f in frames])
        variances = np.ones(len(cells))
        noise = CLICK_CORRECTION_CONFIG.noise_variance
        if observed_rows := [*(_pool_scales(click.features) for click in clicks), *self._skipped_cells]:
            observed = np.stack(observed_rows)
            kernel = compute_cell_kernel(cells, observed)
            noises = np.repeat([noise, _CONFIG.skipped_noise_variance], [len(clicks), len(self._skipped_cells)])
            precision = np.linalg.inv(compute_cell_kernel(observed, observed) + np.diag(noises))
            weights = kernel @ precision.astype(np.float32)
            covariance = covariance - weights @ kernel[::stride].T
            variances -= (weights * kernel).sum(axis=1)
        if head:
            logits = head.extend_logits(logits) + compute_cell_kernel(cells, head.cells) @ head.cell_coefficients
        margins = np.diff(np.sort(logits)[:, -2:]).ravel() if logits.shape[1] > 1 else np.zeros(len(cells))
        uncertainty = np.exp(-_CONFIG.margin_scale * margins, dtype=np.float32)
        gains = np.square(covariance) @ uncertainty[::stride] / (variances.clip(min=0) + noise) * uncertainty**0.5
        if self._skipped_cells:
            gains[(cells @ np.transpose(self._skipped_cells)).max(axis=1) > _CONFIG.skipped_similarity] = 0
        counts = [len(frame.candidates) for frame in frames]
        frame_indices = np.repeat([self._frame_indices[path] for path in paths], counts)
        if frame_index is not None:
            gains[frame_indices != frame_index] = -1
        x, y = np.vstack([frame.candidates for frame in frames])[gains.argmax()].tolist()
        return Query(int(frame_indices[gains.argmax()]), x, y)

    def _fit_head(self) -> tuple[tuple[SurfaceClick, ...], ClickedSurfaceHead | None]:
        clicks = self.collect_clicks()
        if self._fitted_head[0] != (identities := list(map(id, clicks))):
            self._fitted_head = identities, ClickedSurfaceHead(self._head, clicks) if clicks else None
        return clicks, self._fitted_head[1]

    def _get_frame(self, index: int, is_background: bool = False) -> _EmbeddedFrame:
        path = self.frames[index].path
        embedded = self._embedded_frames.get(path) or self._embed_image(path, is_background)
        with self._lock:
            self._frame_indices[path] = index
            self._embedded_frames[path] = embedded
            self._embedded_frames.move_to_end(path)
            if len(self._embedded_frames) > _MAX_CACHED_FRAMES:
                self._embedded_frames.popitem(last=False)
        return embedded

    def _embed_image(self, path: Path, is_background: bool) -> _EmbeddedFrame:
        def embed_window(pixels: np.ndarray, window: tuple[slice, slice]) -> np.ndarray:
            shape = [part.stop - part.start for part in window]
            return self._embedders[is_background].embed_view(pixels).reshape(*shape, -1)

        image = read_image(path)
        size = image.shape[1], image.shape[0]
        features = [blend_windows(resize_to_cells(image, scale), embed_window) for scale in choose_still_scales(size)]
        shape = features[-1].shape
        embedded = _EmbeddedFrame(
            compute_content_key(path.read_bytes()),
            size,
            resize_image(image, get_map_size(shape)),
            list(map(normalize_rows, features)),
            [np.linalg.norm(cells, axis=2, keepdims=True) for cells in features],
        )
        embedded.head_logits = embedded.fuse_scales([compute_head_logits(self._head, cells) for cells in features])
        embedded.candidates = _sample_candidates(embedded)
        embedded.candidate_cells = _pool_scales(embedded.sample_features(embedded.candidates))
        return embedded


def _pool_scales(features: np.ndarray) -> np.ndarray:
    """Map `features` [..., scales, features] to one cell of unit length."""
    return normalize_rows(get_scale_weights(features.shape[-2]) @ normalize_rows(features))


def _sample_candidates(frame: _EmbeddedFrame) -> np.ndarray:
    """Return random cell centres [n, 2] away from boundaries, where a question would have no clear answer."""
    cells = frame.cells[-1]
    similarity = np.linalg.norm(np.stack([cv2.blur(part, (3, 3)) for part in np.split(cells, 8, axis=2)]), axis=(0, 3))
    border = min(_CONFIG.border_cells, (min(similarity.shape) - 1) // 2)
    inner = similarity[border : len(similarity) - border, border : similarity.shape[1] - border]
    points = np.argwhere(inner >= np.quantile(inner, _CONFIG.boundary_fraction))[:, ::-1] + border
    points = np.random.default_rng(0).permutation(points)[: _CONFIG.candidates_per_frame]
    return ((points + 0.5) * frame.size / similarity.shape[::-1]).astype(int)
