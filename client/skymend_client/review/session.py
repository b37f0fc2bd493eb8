"""One review: its source, its label store, and its background jobs."""

import os
import shutil
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from skymend_client.imaging.file_names import IMAGE_SUFFIXES
from skymend_client.inference.embedder import Embedder
from skymend_client.inspection.results.storage import INSPECTION_FILE, load_inspection
from skymend_client.review import history, learning, reinspection, retraining
from skymend_client.review.carry_over import load_reviews
from skymend_client.review.click_store import ClickStore
from skymend_client.review.defects import DefectReview
from skymend_client.review.footage import MAX_TILES, Footage, WholeFrame
from skymend_client.review.jobs import BackgroundJob
from skymend_client.review.labels import OTHER_CLASS, LabelStore, compute_content_key, infer_tile_m
from skymend_client.review.outline_labels import OutlineLabeller
from skymend_client.review.publishing import ReportPublisher
from skymend_client.review.route import ROUTE_FILE
from skymend_client.review.surface_labelling import SurfaceLabeller
from skymend_client.review.tiles import TilePool
from skymend_client.sources.factory import FlightLog
from skymend_client.sources.tiling import Tiling, get_model_tile_m
from skymend_common.model.backbone import Backbone, load_backbone
from skymend_common.model.model import Model
from skymend_common.utils.cache import get_cache_directory
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback

REVISIT_DIRECTORY = "revisit"
_LOCK_FILE = ".reviewing"
_DEFAULT_OBJECTS = "roof", "road", "lawn", OTHER_CLASS


@dataclass(frozen=True)
class ReviewCommands:
    """The functions of the higher layers that the page can run."""

    plan_revisit: Callable[[Path, Path], object]
    """Called with an inspection's directory and the output directory for the missions."""
    inspect: Callable[..., object]
    """`skymend.inspect`."""


class ReviewSession:
    """A context manager. `source` is an inspection, an output directory of `waypoints`, or raw video or photos.

    `route_directory` is an additional output directory of `waypoints` to show. `tile_m` and `flight_log` apply to raw
    footage only. Once a learned model is applied, `source` is the new inspection.
    """

    def __init__(
        self,
        source: Path,
        label_directory: Path,
        commands: ReviewCommands,
        model_path: Path | None = None,
        route_directory: Path | None = None,
        tile_m: float | None = None,
        flight_log: FlightLog | None = None,
    ) -> None:
        _validate_paths(source, label_directory, route_directory)
        self._flight_log = flight_log or FlightLog()
        self._tile_m = Tiling(1, tile_m).tile_m  # `Tiling` validates the range.
        _validate_footage_options(source, tile_m, self._flight_log.path)
        self.source = source
        self.labels = LabelStore(label_directory)
        self.clicks = ClickStore(label_directory)
        self.outlines = OutlineLabeller(self.labels)
        self.defects: DefectReview | None = None
        self.pool: TilePool | None = None
        self.frames: list[WholeFrame] = []
        self.route_directory = route_directory or (source if (source / ROUTE_FILE).is_file() else None)
        self.loading_job = BackgroundJob()
        self.embedding_job = BackgroundJob()
        self.training_job = BackgroundJob()
        self._commands = commands
        self._training_result: dict[str, Any] | None = None
        self._model_path = model_path
        self._surfaces: SurfaceLabeller | None = None
        self._surface_lock = threading.Lock()
        self._notice: str | None = None
        self._exit_stack = ExitStack()
        if model_path:
            self.model  # noqa: B018 - an invalid --model must fail now, not at the first training run.
        if not (source / INSPECTION_FILE).is_file() and self.route_directory != source:
            self.pool = TilePool(self._open_footage(tile_m), self.labels)
            self.frames = self.pool.footage.frames

    @cached_property
    def model(self) -> Model | None:
        if self._model_path and not self._model_path.exists():
            raise InputError(
                f"The model {self._model_path} does not exist: start review with --model and its path",
                code="review_model_missing",
            )
        return Model.load(self._model_path) if self._model_path else None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.push(self._exit_stack)
            if self.pool:
                tile_directory = self._create_tile_directory()
                self.loading_job.start_task("Getting ready", lambda report: self._load_tiles(tile_directory, report))
            elif (self.source / INSPECTION_FILE).is_file():
                self._open_inspection(self.source, self._model_path)
            self.labels.directory.mkdir(parents=True, exist_ok=True)
            stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exit_stack:
            for job in (self.training_job, self.embedding_job, self.loading_job):
                job.cancel_and_join()

    def require_defects(self) -> DefectReview:
        if not self.defects:
            raise InputError("This needs an inspection: run `skymend inspect` first", code="review_no_inspection")
        return self.defects

    def get_frame(self, index: int) -> WholeFrame:
        if not 0 <= index < len(self.frames):
            raise InputError(f"There is no frame {index}: reload the page", code="review_unknown_frame")
        if self.defects:
            self.defects.resolve_media_path(self.defects.original_inspection.views[index].path)
        return self.frames[index]

    def get_surface_labeller(self) -> SurfaceLabeller:
        """Return the labeller of `frames`, which is created on first use, since it needs the model."""
        with self._surface_lock:
            if not self._surfaces:
                backbone = self._load_backbone()
                if not backbone.cell_network:
                    raise InputError(
                        "Clicks need a model with a surface head: create one with `skymend bootstrap` or `train`",
                        code="review_no_cell_network",
                    )
                self._surfaces = SurfaceLabeller(self.frames, self.clicks, backbone, self.model)
            return self._surfaces

    def list_objects(self) -> list[str]:
        model_objects = (
            self.defects.original_inspection.objects if self.defects else self.model.objects if self.model else ()
        )
        clicked_objects = [click.object for clicks in self.clicks.read_clicks().values() for click in clicks]
        labelled_objects = sorted(label.object for label in self.labels.count_labels())
        return list(dict.fromkeys([*_DEFAULT_OBJECTS, *model_objects, *clicked_objects, *labelled_objects]))

    def get_state(self) -> dict[str, Any]:
        """Return the JSON state that the page polls."""
        counts = self.labels.count_labels()
        click_count = sum(map(len, self.clicks.read_clicks().values()))
        views = ["tiles", "surfaces", "frames", "learn"] if self.pool else []
        if self.defects:
            views = ["defects", "frames", "surfaces", "learn", "route"]
        elif self.route_directory:
            views.append("route")
        state = {
            "source": self.source.resolve().name,
            "views": views,
            "working": bool(self.loading_job.stage or self.training_job.stage),
            "labels": str(self.labels.directory),
            "objects": self.list_objects(),
            "counts": [{**label._asdict(), "count": counts[label]} for label in sorted(counts, key=str)],
            "clicks": click_count,
            "frames": len(self.frames),
            "learning": {
                "title": self._get_training_title(),
                "missing": self._describe_missing_labels(),
                "advice": [] if self.defects else retraining.get_labelling_advice(counts, self._list_damage_objects()),
                "result": self._training_result,
                "stage": self.training_job.stage,
                "done": self.training_job.completed_count,
                "total": self.training_job.total_count,
                "failure": self.training_job.last_error,
            },
        }
        if self.defects:
            state["inspection"] = {
                "version": self.defects.version,
                "publishing": self.publisher.is_stale,
                "failure": self.publisher.last_error,
                "report": str(self.source / "report.html"),
                "notice": self._notice,
            }
        if pool := self.pool:
            warnings = pool.footage.warnings
            if pool.is_truncated:
                warnings.append(f"Only the first {MAX_TILES:,} tiles are shown. Review subdirectories for the rest.")
            state["tiles"] = {
                "reading": self.loading_job.stage,
                "failure": self.loading_job.last_error,
                "tile_m": next((tile.side_m for tile in pool.tiles.values()), None),
                "read": len(pool.tiles),
                "labelled": len(pool.tiles.keys() & self.labels.get_examples().keys()),
                "notes": warnings,
            }
        return state

    def get_summary_lines(self) -> list[str]:
        """Return the lines to print at exit: the review's outputs, and the command to run next."""
        lines = [f"Labels: {self.labels.count_labels().total()}, in {self.labels.directory}"]
        if click_count := sum(map(len, self.clicks.read_clicks().values())):
            lines.append(f"Clicks: {click_count}")
        if self.defects:
            lines.append(f"Report: {self.source / 'report.html'}")
        if self.defects and (self.source / REVISIT_DIRECTORY / ROUTE_FILE).is_file():
            lines.append(f"Missions: {self.source / REVISIT_DIRECTORY}")
        if result := self._training_result:
            lines.append(f"Model: {reinspection.format_path(result['model'])}")
            if result["command"]:
                lines.append(f"Next: {result['command']}")
        return lines

    def start_training(self) -> None:
        """Train in the background. The model is saved to a new file beside the labelled directory."""
        if message := self._describe_missing_labels():
            raise InputError(message, code="review_too_few_labels")
        self.training_job.start_task("Starting", self._train_model)

    def start_inspection(self) -> None:
        """Inspect the footage with the learned model in the background, and then review that inspection."""
        if not (self._training_result and self._training_result["command"]):
            raise InputError("There is no new model that finds damage: learn one first", code="review_no_new_model")
        model_path = Path(self._training_result["model"])
        request = self._build_request(model_path)
        request.check_source()

        def inspect_and_open(progress: ProgressCallback) -> None:
            directory = request.output_directory
            self._commands.inspect(model_path, request.source, directory, **request.options, progress=progress)
            earlier_count = len(self.defects.get_inspection().repair_list()) if self.defects else None
            self.loading_job.cancel_and_join()
            self.embedding_job.cancel_and_join()
            self.loading_job = BackgroundJob()
            self.embedding_job = BackgroundJob()
            self._notice = _describe_new_inspection(directory, earlier_count)
            self._open_inspection(directory, model_path)
            if self._training_result:
                self._training_result = {**self._training_result, "command": None, "applied": str(directory)}

        self.training_job.start_task("Inspecting", inspect_and_open)

    def get_route_directory(self) -> Path | None:
        """Return `route_directory` until `plan_revisit` replaces it, and otherwise the inspection's revisit, if any."""
        revisit_directory = self.source / REVISIT_DIRECTORY
        has_revisit = self.defects and (revisit_directory / ROUTE_FILE).is_file()
        return self.route_directory or (revisit_directory if has_revisit else None)

    def plan_revisit(self, may_replace: bool) -> None:
        self.require_defects()
        if (directory := self.get_route_directory()) and not may_replace:
            raise InputError(f"{directory} holds a plan: confirm that a new one replaces it", code="review_plan_exists")
        self.publisher.flush_outputs()
        self._commands.plan_revisit(self.source, self.source / REVISIT_DIRECTORY)
        self.route_directory = None

    def _acquire_lock(self, path: Path, source: Path) -> None:
        try:
            self._exit_stack.enter_context(FileLock(path, timeout=0, thread_local=False))
        except Timeout:
            raise InputError(
                f"{source} is already under review: use that page, or stop its command", code="review_already_running"
            ) from None

    def _create_tile_directory(self) -> Path:
        session_id = os.fsencode(f"{self.source.resolve()}\0{self.labels.directory.resolve()}")
        tile_directory = get_cache_directory("reviews") / f"{compute_content_key(session_id)}.tiles"
        self._acquire_lock(tile_directory.with_suffix(".lock"), self.source)
        shutil.rmtree(tile_directory, ignore_errors=True)  # A killed review leaves its tiles.
        tile_directory.mkdir()
        self._exit_stack.callback(shutil.rmtree, tile_directory, ignore_errors=True)
        return tile_directory

    def _open_inspection(self, directory: Path, model_path: Path | None) -> None:
        """Make the inspection in `directory` the source. It is locked first, whichever labels another review uses."""
        self._acquire_lock(directory / _LOCK_FILE, directory)
        if carried_count := history.apply_earlier_reviews(self.labels.directory, directory):
            self._notice = self._notice or f"Decisions carried over from your earlier reviews: {carried_count}."

        def handle_change() -> None:
            history.record_inspection(self.labels.directory, directory)
            publisher.schedule_write(len(inspection.defects))

        defects = DefectReview(directory, self.labels, handle_change)
        inspection = defects.original_inspection
        self.publisher = publisher = ReportPublisher(directory, defects.get_inspection)
        self._exit_stack.callback(publisher.flush_outputs)
        publisher.schedule_if_stale()
        with self._surface_lock:
            if model_path != self._model_path or not model_path:
                self._model_path = model_path or Path(inspection.model)
                vars(self).pop("model", None)
            self._surfaces = None
            self.frames = [WholeFrame(directory / view.path, view.frame, view.tile_px) for view in inspection.views]
        self.defects = defects
        self.pool = None
        self.source = directory
        self.loading_job.start_task("Getting ready", self._order_defects)

    def _open_footage(self, tile_m: float | None) -> Footage:
        footage = Footage(self.source, self.labels.directory, self._flight_log)
        if not footage.photos and not footage.videos:
            raise InputError(
                f"{self.source} holds no inspection, video or photos: give footage, or the directory of an inspection",
                code="review_source_empty",
            )
        if len(footage.photos) > MAX_TILES:
            raise InputError(
                f"{self.source} holds over {MAX_TILES:,} images: review its subdirectories one at a time",
                code="review_too_many_images",
            )
        # By default the tile size is the model's, or else that of the existing labels.
        examples = self.labels.get_examples().values()
        footage.tile_m = tile_m or (get_model_tile_m(self.model) if self.model else infer_tile_m(examples))
        footage.may_choose_scale = not (tile_m or self.model or examples)
        return footage

    def _get_training_title(self) -> str:
        if self._model_path:
            return "Learn from my corrections"
        return "Learn again" if self._training_result else "Learn a first model"

    def _describe_missing_labels(self) -> str | None:
        clicks = [click for image_clicks in self.clicks.read_clicks().values() for click in image_clicks]
        return learning.describe_missing_labels(self.labels, clicks, bool(self._model_path))

    def _list_damage_objects(self) -> list[str]:
        outlined_objects = [example.object for example in self.labels.get_examples().values() if example.mask]
        return [*(learning.list_damage_objects(self.model) if self.model else ()), *outlined_objects]

    def _load_backbone(self) -> Backbone:
        return self.model.backbone if self.model else load_backbone(retraining.select_first_recipe([]))

    def _load_tiles(self, tile_directory: Path, progress: ProgressCallback) -> None:
        progress("Loading the backbone, which is downloaded the first time", 0, None)
        if pool := self.pool:
            pool.load_tiles(Embedder(self._load_backbone(), 1), tile_directory, progress)

    def _order_defects(self, progress: ProgressCallback) -> None:
        if self._model_path and self._model_path.exists() and self.model:
            self.require_defects().diversify_order(self.model.backbone, progress)

    def _train_model(self, progress: ProgressCallback) -> None:
        reviews = {self.source.resolve(): self.defects.get_inspection()} if self.defects else {}
        reviews |= load_reviews(history.list_reviewed_inspections(self.labels.directory), self.source)
        progress("Reading the clicks", 0, None)
        has_clicks = self.clicks.read_clicks() and self._load_backbone().cell_network
        clicks = self.get_surface_labeller().collect_clicks() if has_clicks else ()
        model, result = learning.learn_model(self.model, self.labels, clicks, reviews, progress)
        label_directory = self.labels.directory.absolute()
        output_path = reinspection.find_unused_path(label_directory.parent, label_directory.name, ".model")
        model.save(output_path)
        command = self._build_request(output_path).format_command(output_path) if result.damage_objects else None
        self._training_result = {**result.to_json(), "model": str(output_path), "command": command, "applied": None}

    def _build_request(self, model_path: Path) -> reinspection.InspectionRequest:
        if self.defects:
            return reinspection.repeat_inspection(self.source, self.defects.original_inspection)
        directory = model_path.with_name(f"{model_path.stem}-flight")
        directory = reinspection.find_unused_path(directory.parent, directory.name) if directory.exists() else directory
        tile_m = self._tile_m if self.model else None  # A first model records it.
        return reinspection.inspect_footage(self.source, directory, self._flight_log, tile_m)


def _describe_new_inspection(directory: Path, earlier_count: int | None) -> str:
    inspection = load_inspection(directory)
    unreviewed_count = sum(defect.review == "unreviewed" for defect in inspection.defects)
    comparison = "" if earlier_count is None else f", against {earlier_count} before"
    return (
        f"This is the new inspection, in {reinspection.format_path(directory)}. It lists {len(inspection.defects)}"
        f"{comparison}: {unreviewed_count} to review. Suppressed: {len(inspection.suppressed)}."
    )


def _validate_paths(source: Path, label_directory: Path, route_directory: Path | None) -> None:
    if not source.exists():
        raise InputError(
            f"{source} does not exist: give a video, a directory of footage, or the directory of an inspection",
            code="review_source_missing",
        )
    if label_directory.is_file():
        raise InputError(
            f"{label_directory} is a file: give --labels a directory, new or already labelled",
            code="review_labels_not_directory",
        )
    if source.resolve().is_relative_to(label_directory.resolve()):
        raise InputError(
            f"{source} lies in the labelled directory, so it would be read as labels: give --labels another directory",
            code="review_source_in_labels",
        )
    if route_directory and not (route_directory / ROUTE_FILE).is_file():
        raise InputError(
            f"{route_directory} holds no {ROUTE_FILE}: give --route the --out directory of `skymend waypoints`",
            code="review_route_missing",
        )


def _validate_footage_options(source: Path, tile_m: float | None, log_path: Path | None) -> None:
    if (tile_m or log_path) and ((source / INSPECTION_FILE).is_file() or (source / ROUTE_FILE).is_file()):
        raise InputError(
            f"{source} is not raw footage, and is not split into tiles: omit --tile-m and --log",
            code="review_option_needs_footage",
        )
    if log_path and (source.is_dir() or source.suffix.lower() in IMAGE_SUFFIXES):
        raise InputError(
            f"--log requires a video, got {source}: give one video, or omit --log", code="review_log_needs_video"
        )
