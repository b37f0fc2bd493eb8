"""Run one inspection, from an open source to a finished output directory."""

import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import filelock

from skymend_client.inspection.analysis.frame_analyzer import FrameAnalyzer
from skymend_client.inspection.analysis.frame_selection import FrameSelector, SelectedFrame
from skymend_client.inspection.analysis.thumbnails import ThumbnailStore
from skymend_client.inspection.analysis.tracker import DefectTracker, TrackerUpdate
from skymend_client.inspection.outputs.exports import write_exports
from skymend_client.inspection.outputs.publish import OUTPUT_FILES, write_outputs
from skymend_client.inspection.pipeline import analyze_frames, stop_on_signals
from skymend_client.inspection.results.assessment import UnassessedReason, get_unassessed_reason
from skymend_client.inspection.results.assets.asset_file import AssetFile
from skymend_client.inspection.results.assets.imported import build_assets
from skymend_client.inspection.results.coverage import Coverage
from skymend_client.inspection.results.record import (
    Asset,
    Building,
    Defect,
    Inspection,
    InspectionOptions,
    Measurement,
    Region,
    UnitPrice,
)
from skymend_client.inspection.results.repair_plan import refresh_inspection
from skymend_client.inspection.results.storage import INSPECTION_FILE, has_review, load_inspection, save_inspection
from skymend_client.sources.frame import Source
from skymend_common.utils.errors import InputError
from skymend_common.utils.heap import release_free_memory
from skymend_common.utils.progress import ProgressCallback

_MAX_UNKNOWN_FRACTION = 0.15
"""A larger fraction of out-of-distribution ground gives a warning."""
_MAX_UNASSESSED_FRACTION = 0.15
"""An object with a larger fraction of its ground unassessed gives a warning."""
_MIN_CHECKPOINT_INTERVAL_S = 5.0
_LIVE_CHECKPOINT_INTERVAL_S = 4.0
"""A stream cannot be inspected again, so its interval never grows."""
_MAX_CHECKPOINT_TIME_FRACTION = 0.04
_HEAP_TRIM_INTERVAL_FRAMES = 100

UpdateListener = Callable[[SelectedFrame, TrackerUpdate, DefectTracker], None]


@dataclass(frozen=True)
class InspectionMetadata:
    """The fields of an `Inspection` that are fixed before the run starts."""

    source: str
    model: str
    objects: tuple[str, ...]
    assessed_objects: tuple[str, ...] | None = None
    regions: tuple[Region, ...] = ()
    model_digest: str | None = None
    options: InspectionOptions | None = None
    footage: tuple[str, ...] = ()
    asset_file: AssetFile | None = None
    prices: tuple[UnitPrice, ...] = ()
    currency: str | None = None


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` for one run. Fail if the run would overwrite review work or an unreadable inspection."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file: give a directory for --out", code="output_not_directory")
    if has_review(directory):
        raise InputError(
            f"{directory} holds an inspection with review work in it, which is never overwritten: choose another --out",
            code="output_has_review",
        )
    if (directory / INSPECTION_FILE).exists():
        try:
            load_inspection(directory, reviewed=False)
        except InputError as error:
            raise InputError(
                f"{directory / INSPECTION_FILE} is corrupt or from a newer release: choose another --out",
                code=error.code,
            ) from None
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with lock_inspection(directory):
            yield
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()  # Succeeds only if the run wrote nothing.


@contextmanager
def lock_inspection(directory: Path) -> Iterator[None]:
    """Hold the lock that every writer of the inspection.json in `directory` takes."""
    lock = filelock.FileLock(directory / ".inspecting", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"another inspection is writing to {directory}: wait for it, or choose another --out", code="output_locked"
        ) from None
    try:
        yield
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


class InspectionRun:
    """Feeds the frames of `source` to a tracker, and saves checkpoints and the final result in `output_directory`.

    `project_onto_surface` gives a defect its slope factor and height from a surface model. Each of `revisers` is
    called in turn with the final findings, when their images are on disk, and returns the findings to save.
    """

    def __init__(
        self,
        output_directory: Path,
        metadata: InspectionMetadata,
        source: Source,
        selector: FrameSelector,
        project_onto_surface: Callable[[Defect], Defect] | None = None,
        revisers: Sequence[Callable[[Inspection], Inspection]] = (),
    ) -> None:
        self._directory = output_directory
        self._metadata = metadata
        self._source = source
        self._selector = selector
        self._project_onto_surface = project_onto_surface
        self._media_name = f"media-{secrets.token_hex(4)}"
        self._start_time_s = time.monotonic()
        self._created_at = datetime.now(UTC)
        self._thumbnails = ThumbnailStore(output_directory, self._media_name)
        self._tracker = DefectTracker(self._thumbnails, selector.get_observation_count)
        self._has_checkpoint = False
        self._revisers = revisers
        self._measurements: dict[tuple[str, str], Measurement | None] = {}
        """Those of the last checkpoint, by defect id and mask."""
        self._assets: tuple[Asset, ...] = ()
        self._next_asset_update_s = 0.0

    def execute(
        self,
        analyzer: FrameAnalyzer,
        worker_count: int,
        progress: ProgressCallback,
        listener: UpdateListener | None = None,
    ) -> Inspection:
        """Analyse the source on `worker_count` threads and write every output. `listener` is called once per frame."""
        source = self._source
        try:
            self._track_frames(analyzer, worker_count, progress, listener)
        except Exception:
            if self._has_checkpoint:
                write_outputs(self._directory)
            raise
        if not self._tracker.frame_count:
            raise InputError(
                f"{self._metadata.source}: no frame could be inspected. Check that it holds images",
                code="inspection_no_frames",
            )
        if source.stop_event.is_set() and not source.is_unbounded:
            source.is_complete = False
            source.add_warning("The inspection was interrupted. The findings cover what had been read.")
        progress("Inspecting", source.completed_count, source.completed_count)
        self._add_limitation_warnings(analyzer)
        inspection = self._save_checkpoint(is_final=True)
        if not has_review(self._directory):
            self._delete_unused_thumbnails(inspection)
        if source.track and len(source.track):
            from skymend_client.flight_logs.table import write_table

            write_table(source.track, self._directory / "track.csv")
        write_outputs(self._directory, None if has_review(self._directory) else inspection)
        return inspection

    def _track_frames(
        self, analyzer: FrameAnalyzer, worker_count: int, progress: ProgressCallback, listener: UpdateListener | None
    ) -> None:
        source = self._source
        tracker = self._tracker
        next_checkpoint_s = time.monotonic() + self._compute_checkpoint_interval_s(0.0)
        saved_frame_count = 0
        with (
            stop_on_signals(source.stop_event),
            closing(analyze_frames(source, self._selector, analyzer, worker_count)) as analyzed_frames,
        ):
            for analyzed_frame in analyzed_frames:
                if analyzed_frame:
                    selected, result = analyzed_frame
                    update = tracker.update_tracks(selected, result)
                    if listener:
                        listener(selected, update, tracker)
                    tracker.update_coverage(selected, result)
                    if tracker.frame_count % _HEAP_TRIM_INTERVAL_FRAMES == 0:
                        release_free_memory()
                progress("Inspecting", source.completed_count, source.total_count)
                if (now_s := time.monotonic()) > next_checkpoint_s and tracker.frame_count > saved_frame_count:
                    write_exports(self._directory, self._save_checkpoint(is_final=False))
                    saved_frame_count = tracker.frame_count
                    next_checkpoint_s = now_s + self._compute_checkpoint_interval_s(time.monotonic() - now_s)

    def _compute_checkpoint_interval_s(self, last_duration_s: float) -> float:
        if self._source.is_unbounded:
            return _LIVE_CHECKPOINT_INTERVAL_S
        return max(_MIN_CHECKPOINT_INTERVAL_S, last_duration_s / _MAX_CHECKPOINT_TIME_FRACTION)

    def _add_limitation_warnings(self, analyzer: FrameAnalyzer) -> None:
        """Warn of what the repair list cannot show: skipped images, unassessed ground and rough outlines."""
        source = self._source
        if source.skipped_count:
            source.add_warning(
                f"{source.skipped_count} of {source.total_count} images could not be read, and were skipped."
            )
        if coverage := self._build_coverage():
            self._add_unassessed_ground_warnings(coverage)
        rough_tracks = [
            track
            for is_georeferenced, track in self._tracker.list_tracks()
            if self._tracker.is_confirmed(is_georeferenced, track)
            and track.object_name not in analyzer.learned_mask_objects
        ]
        if names := ", ".join(sorted({track.object_name for track in rough_tracks if track.is_building})):
            source.add_warning(
                f"The model has learned no masks of {names}, so a damaged building's outline and area are those of "
                "the whole building, and its grade is rough. Paint the damage with the brush in `skymend review`."
            )
        if names := ", ".join(sorted({track.object_name for track in rough_tracks if not track.is_building})):
            source.add_warning(
                f"The model has learned no masks of {names}, so those outlines, areas and grades are rough, and may "
                "include shadows. Correct them with the brush in `skymend review`."
            )

    def _add_unassessed_ground_warnings(self, coverage: Coverage) -> None:
        names_by_reason = defaultdict(list)
        for object_name in sorted(coverage.object_names.tolist()):
            is_object = coverage.get_object_mask(object_name)
            if not is_object.any():
                continue
            reason = get_unassessed_reason(object_name, self._metadata.assessed_objects)
            if reason is UnassessedReason.UNKNOWN_OBJECT and is_object.mean() > _MAX_UNKNOWN_FRACTION:
                self._source.add_warning(
                    f"The model does not recognise {is_object.mean():.0%} of the ground, and has not assessed that "
                    "part. To adapt it to this site, give the footage and --model to `skymend review`."
                )
            unassessed_fraction = 1 - coverage.is_assessed[is_object].mean()
            if unassessed_fraction > _MAX_UNASSESSED_FRACTION:
                names_by_reason[reason].append((object_name, unassessed_fraction))
        if items := names_by_reason[UnassessedReason.NO_DAMAGE_LABELS]:
            names = ", ".join(name for name, _ in items)
            self._source.add_warning(f"Not assessed, since the model was trained on no damage of it: {names}.")
        if items := names_by_reason[UnassessedReason.UNSUPPORTED_VIEW]:
            parts = ", ".join(f"{fraction:.0%} of {name}" for name, fraction in items)
            self._source.add_warning(
                "Not assessed, since the model cannot judge it at this scale, or it is unlike the training images: "
                f"{parts}. Fly at the scale of the training images, or label this site in `skymend review`."
            )

    def _build_coverage(self) -> Coverage | None:
        coverage = self._tracker.build_coverage()
        return coverage and coverage.restrict_assessment(self._metadata.assessed_objects)

    def _save_checkpoint(self, is_final: bool) -> Inspection:
        """Write the current findings. The first checkpoint replaces an earlier inspection in the directory."""
        coverage = self._build_coverage()
        inspection = self._build_inspection(coverage, is_final and self._source.is_complete)
        stale_media_directory = None if self._has_checkpoint else self._find_stale_media_directory()
        self._thumbnails.flush_files()
        if coverage:
            coverage.save(self._directory, self._media_name)
        for revise in self._revisers if is_final else ():
            inspection = revise(inspection)
        inspection = self._add_repair_plan(inspection, coverage, is_final)
        save_inspection(self._directory, inspection)
        if stale_media_directory:
            # The earlier run's outputs would be mistaken for this run's.
            for name in ("annotated.mp4", "track.csv", *OUTPUT_FILES):
                (self._directory / name).unlink(missing_ok=True)
            shutil.rmtree(stale_media_directory, ignore_errors=True)
        self._has_checkpoint = True
        return inspection

    def _add_repair_plan(self, inspection: Inspection, coverage: Coverage | None, is_final: bool) -> Inspection:
        """Add the assets and the defects' derived fields.

        A checkpoint reuses earlier work. The final result does not, so it is independent of the checkpoints' timing.
        """
        if is_final:
            assets, warnings = build_assets(inspection, coverage, self._metadata.asset_file)
            for warning in warnings:
                self._source.add_warning(warning)
            update = {"assets": assets, "notes": (*inspection.notes, *warnings)}
            return refresh_inspection(self._directory, inspection.model_copy(update=update))
        if (start_s := time.monotonic()) > self._next_asset_update_s:
            self._assets, _ = build_assets(inspection, coverage, self._metadata.asset_file)
            self._next_asset_update_s = start_s + (time.monotonic() - start_s) / _MAX_CHECKPOINT_TIME_FRACTION
        defects = tuple(
            defect.model_copy(update={"measurement": self._measurements.get((defect.id, defect.mask))})
            for defect in inspection.defects
        )
        inspection = inspection.model_copy(update={"assets": self._assets, "defects": defects})
        inspection = refresh_inspection(self._directory, inspection)
        self._measurements = {(defect.id, defect.mask): defect.measurement for defect in inspection.defects}
        return inspection

    def _build_inspection(self, coverage: Coverage | None, is_complete: bool) -> Inspection:
        source = self._source
        defects, unconfirmed_tracks = self._tracker.build_results()
        return Inspection(
            source=self._metadata.source,
            model=self._metadata.model,
            objects=self._metadata.objects,
            judged=self._metadata.assessed_objects,
            regions=self._metadata.regions,
            created=self._created_at,
            flown=source.flight_time,
            complete=is_complete,
            interrupted=source.stop_event.is_set() and not source.is_unbounded,
            media=self._media_name,
            origin=(source.origin.lon, source.origin.lat) if source.origin else None,
            frames_read=source.read_count,
            frames_analysed=self._tracker.frame_count,
            fleeting=tuple(unconfirmed_tracks),
            seconds=time.monotonic() - self._start_time_s,
            notes=tuple(source.warnings),
            path_m=tuple(self._tracker.camera_path_m),
            views=tuple(self._thumbnails.overviews),
            defects=tuple(map(self._project_onto_surface, defects) if self._project_onto_surface else defects),
            assessed_fraction=coverage.assessed_fraction if coverage else 0.0,
            model_digest=self._metadata.model_digest,
            options=self._metadata.options,
            buildings=tuple(self._list_buildings()),
            prices=self._metadata.prices,
            currency=self._metadata.currency,
            footage=self._metadata.footage,
        )

    def _list_buildings(self) -> Iterator[Building]:
        for is_georeferenced, track in self._tracker.list_tracks():
            if not track.is_building:
                continue
            centre = track.state_estimate.outline.centroid
            if track.is_confirmed(self._selector.get_observation_count(is_georeferenced, centre.x, centre.y)):
                yield Building(
                    object=track.object_name,
                    outline=track.state_estimate.outline,
                    located=is_georeferenced,
                    sightings=track.detection_count,
                    listed=track.is_damaged,
                )

    def _find_stale_media_directory(self) -> Path | None:
        """Return the media directory of the inspection that this run replaces, if there is one."""
        if has_review(self._directory):
            raise InputError(
                f"{self._directory} has been reviewed since this run began: choose another --out",
                code="output_has_review",
            )
        if not (self._directory / INSPECTION_FILE).exists():
            return None
        return self._directory / load_inspection(self._directory, reviewed=False).media

    def _delete_unused_thumbnails(self, inspection: Inspection) -> None:
        defects = *inspection.defects, *inspection.suppressed
        used_paths = {path for defect in defects for path in (defect.picture.path, defect.mask)}
        for path in (self._directory / self._media_name).glob("[0-9]*"):
            if f"{self._media_name}/{path.name}" not in used_paths:
                path.unlink()
