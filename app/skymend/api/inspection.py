"""Inspect a flight, and compare two inspections."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
from threadpoolctl import threadpool_limits

from skymend_client.flight_logs.track import LogOptions
from skymend_client.imaging.grades import RatioRule
from skymend_client.inference.detector import Detector
from skymend_client.inspection.analysis.frame_analyzer import FrameAnalyzer
from skymend_client.inspection.analysis.frame_segmenter import FrameSegmenter
from skymend_client.inspection.analysis.frame_selection import FrameSelector
from skymend_client.inspection.analysis.keyframes import KeyframeSegmenter
from skymend_client.inspection.budget import apply_budget_files, check_asset_position
from skymend_client.inspection.learned_types import assign_learned_types
from skymend_client.inspection.outputs.annotated import write_annotated_video
from skymend_client.inspection.outputs.changes import write_changes
from skymend_client.inspection.outputs.publish import write_outputs
from skymend_client.inspection.replacement import identify_footage, protect_inspection
from skymend_client.inspection.results import comparison, storage
from skymend_client.inspection.results.assets.asset_file import AssetFile, read_asset_file
from skymend_client.inspection.results.comparison import Comparison
from skymend_client.inspection.results.prices import read_prices
from skymend_client.inspection.results.record import Asset, Inspection, InspectionOptions
from skymend_client.inspection.results.regions import check_region_positions, read_regions
from skymend_client.inspection.results.repair_plan import AssetCondition, RepairPlan
from skymend_client.inspection.run import InspectionMetadata, InspectionRun, lock_output_directory
from skymend_client.review.carry_over import create_reviser
from skymend_client.sources.factory import FlightLog, open_source
from skymend_client.sources.frame import Frame, Rig, Source
from skymend_client.sources.live.replay import replay_source
from skymend_client.sources.live.stream import Live, StreamSource, is_live_address, redact_address
from skymend_client.sources.tiling import Tiling, get_model_tile_m
from skymend_client.sources.video import VideoSource
from skymend_client.utils.parallel import get_cpu_count
from skymend_client.utils.validation import validate_range
from skymend_common.model.model import Model
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback, no_op_progress
from skymend_common.utils.text import decode_file_name

__all__ = [
    "Asset",
    "AssetCondition",
    "Comparison",
    "Inspection",
    "Live",
    "RepairPlan",
    "Rig",
    "compare",
    "inspect",
    "load_repair_plan",
    "report",
]

_MAX_WORKER_COUNT = 8
"""Each worker holds a few frames in memory, and one decoding thread cannot supply more workers."""
_SUBSCRIBER_TIMEOUT_S = 10.0
"""How long a replay waits for its first subscriber. A short clip would otherwise end before one connects."""


def inspect(
    model: Model | Path | str,
    source: Path | str | StreamSource,
    out: Path | str,
    *,
    log: Path | str | None = None,
    offset_s: float | None = None,
    log_options: LogOptions | None = None,
    regions: Path | str | None = None,
    assets: Path | str | None = None,
    asset_id_field: str | None = None,
    section_length_m: float | None = None,
    prices: Path | str | None = None,
    previous: Sequence[Path | str] = (),
    site_map: Path | str | None = None,
    every_frame: bool = False,
    annotate: bool = False,
    tile_m: float | None = None,
    grid: tuple[int, int] | None = None,
    rule: RatioRule | None = None,
    rig: Rig | None = None,
    live: Live | None = None,
    threads: int | None = None,
    progress: ProgressCallback = no_op_progress,
    announce: Callable[[str], None] = lambda address: None,
) -> Inspection:
    """Detect and track defects in `source` with `model`, and write the report and the exports to the directory `out`.

    `source` is a video, a directory of photos, an orthophoto or a stream. Ctrl-C ends the run and keeps its results.

    - `log` is a video's flight log, read with `log_options`. The video starts `offset_s` seconds into it.
    - `regions` is a GeoJSON file of polygons to compute statistics for.
    - `assets` is a GeoJSON, GeoPackage or shapefile of footprints and centre lines, with ids in `asset_id_field`.
    - `section_length_m` cuts roads into sections of this length. By default, imported centre lines stay whole.
    - `prices` is a CSV file of unit prices, which give each defect and asset a cost.
    - `previous` holds earlier inspections of the site, whose review decisions carry over.
    - `site_map` is a map directory, whose surface gives true positions and slopes.
    - `every_frame` analyses every frame, and `annotate` also writes `annotated.mp4`.
    - `tile_m` is a tile's side on the ground. Alternatively, `grid` is the number of tile columns and rows per frame.
    - `rule` classifies damage by the damaged ratio, in place of the model's classifier.
    - `rig` describes the camera, and `live` holds the options of a stream or a replay.
    - `threads` is the number of cores to use, by default all.
    - `announce` is called with the address of a live run's results service.
    """
    output_directory = Path(out)
    rig = rig or Rig()
    live = live or Live()
    thread_count = threads or get_cpu_count()
    is_stream = is_live_address(str(source))
    _validate_options(is_stream, log, offset_s, annotate, live, site_map)
    region_list = read_regions(Path(regions)) if regions else ()
    asset_file = _read_assets(assets, asset_id_field, section_length_m)
    unit_prices, currency = read_prices(Path(prices)) if prices else ((), None)
    source_path = Path(str(source))
    with lock_output_directory(output_directory), ExitStack() as stack:
        footage = () if is_stream else identify_footage(source_path)
        protect_inspection(output_directory, None if is_stream else source_path, footage)
        model_name = "a model in memory" if isinstance(model, Model) else str(Path(model).absolute())
        model = model if isinstance(model, Model) else Model.load(model)
        if rule:
            rule.check(model.objects)
        # One frame per core maximises throughput. All cores on one frame minimise latency.
        worker_count = 1 if is_stream or live.replay else min(thread_count, _MAX_WORKER_COUNT)
        detector = Detector(model, max(1, thread_count // worker_count))
        tiling = Tiling(detector.tile_px, get_model_tile_m(model) if tile_m is None else tile_m, grid)
        tiling = replace(tiling, working_tile_px=_get_working_tile_px(detector))
        segmenter = FrameSegmenter(detector, tiling)
        analyzer = FrameAnalyzer(detector, segmenter, tiling, rule, thread_count // worker_count)
        if not analyzer.assessable_objects and not rule:
            raise InputError(
                f"{model_name} has learned no damage: label intact and damaged tiles or paint masks in "
                "`skymend review`, or add --paper-rule",
                code="model_no_damage_classifier",
            )
        revisers: list[Callable[[Inspection], Inspection]] = [partial(assign_learned_types, output_directory, model)]
        revisers.append(create_reviser(output_directory, model, [Path(path) for path in previous]))
        stack.enter_context(_limit_library_threads())

        frame_source: Source
        if is_stream:
            stream = source if isinstance(source, StreamSource) else StreamSource(str(source), live, rig)
            frame_source = stack.enter_context(closing(stream))
        else:
            flight_log = FlightLog(Path(log) if log else None, offset_s, log_options or LogOptions())
            frame_source = open_source(
                source_path,
                flight_log,
                rig,
                tiling,
                every_frame=every_frame,
                worker_count=worker_count,
                progress=progress,
            )
        measure_on_surface = None
        if site_map:
            from skymend_client.fusion.inspection import MapFusion
            from skymend_client.mapping.core.storage import Map

            measure_on_surface = MapFusion(Map.load(site_map), frame_source, rig.focal_35mm).measure_defect
        if (annotate or live.replay) and not isinstance(frame_source, VideoSource):
            raise InputError(
                f"{'--annotate' if annotate else '--replay'} requires a video file, got {source}: leave the option out",
                code="inspect_video_required",
            )
        if region_list and not (frame_source.origin or live.mavlink):
            raise InputError(
                f"{regions} cannot be applied to {source}, which has no positions: add --log, or leave out --regions",
                code="inspect_regions_no_position",
            )
        if region_list and frame_source.origin:
            check_region_positions(str(regions), region_list, frame_source.origin)
        if asset_file and not (is_stream and live.mavlink):
            check_asset_position(asset_file, frame_source)

        source_name = redact_address(str(source)) if is_stream else str(source_path.absolute())
        options = InspectionOptions(
            **_resolve_paths(log=log, regions=regions, site_map=site_map, assets=assets, prices=prices),
            offset_s=offset_s,
            log_options=asdict(log_options) if log_options else {},
            every_frame=every_frame,
            tile_m=tile_m,
            grid=grid,
            thresholds=dict(rule.thresholds) if rule else None,
            focal_35mm=rig.focal_35mm,
            pitch_deg=rig.pitch_deg,
            height_m=rig.height_m,
            fixed_camera=rig.fixed,
            asset_id_field=asset_id_field,
            section_length_m=section_length_m,
        )
        metadata = InspectionMetadata(
            decode_file_name(source_name),
            decode_file_name(model_name),
            tuple(model.objects),
            None if rule else analyzer.assessable_objects,
            region_list,
            model_digest=hashlib.sha256(model.to_bytes(backbone=False)).hexdigest(),
            options=options,
            footage=footage,
            asset_file=asset_file,
            prices=unit_prices,
            currency=currency,
        )
        if live.replay:
            replay_source(frame_source)
        keyframes = None
        if frame_source.is_continuous and segmenter.is_dense:
            keyframes = KeyframeSegmenter(
                segmenter, len(detector.surface_objects) + 1, worker_count, is_live=frame_source.is_live
            )
            analyzer = replace(analyzer, segmenter=stack.enter_context(closing(keyframes)))
        selector = FrameSelector(frame_source, tiling, every_frame, annotate, keyframes)
        service = None
        if frame_source.is_live:
            analyzer.warm_up()
        if frame_source.is_live and live.port is not None:
            from skymend_client.inspection.live_service import ResultsService

            service = stack.enter_context(closing(ResultsService(live.port, frame_source)))
            announce(service.address)
            service.subscriber_connected.wait(_SUBSCRIBER_TIMEOUT_S if live.replay else 0)
        run = InspectionRun(output_directory, metadata, frame_source, selector, measure_on_surface, revisers)
        inspection = run.execute(analyzer, worker_count, progress, service.publish_update if service else None)
        if service:
            service.publish_final_defects(inspection.defects)
        if annotate and isinstance(frame_source, VideoSource) and not frame_source.stop_event.is_set():
            write_annotated_video(
                output_directory / "annotated.mp4",
                _read_frames_with_progress(frame_source, progress),
                inspection.repair_list(),
                selector.mosaic_placements,
                frame_source.video.frame_rate,
            )
        return inspection


def compare(before: Path | str, after: Path | str, out: Path | str | None = None) -> Comparison:
    """Return the defects that are new, grown or repaired between the inspection directories `before` and `after`.

    Both are read with their reviews applied. A page and exports are written to the directory `out`, if it is given.
    """
    result = comparison.compare_inspections(Path(before), Path(after))
    if out is not None:
        write_changes(Path(out), result, Path(before), Path(after))
    return result


def report(
    folder: Path | str,
    *,
    assets: Path | str | None = None,
    asset_id_field: str | None = None,
    section_length_m: float | None = None,
    prices: Path | str | None = None,
) -> Path:
    """Rewrite the report and exports of the inspection in `folder` with its review applied, and return the report.

    This also creates the report of a run that was interrupted by a power failure. The options are those of
    `inspect`, and replace the assets or the prices that the inspection holds.
    """
    if assets or asset_id_field or section_length_m is not None or prices:
        asset_file = _read_assets(assets, asset_id_field, section_length_m)
        changes = _resolve_paths(assets=assets, prices=prices)
        changes |= {"asset_id_field": asset_id_field} if assets else {}
        changes |= {"section_length_m": section_length_m} if assets or section_length_m else {}
        apply_budget_files(Path(folder), asset_file, read_prices(Path(prices)) if prices else None, changes)
    write_outputs(Path(folder))
    return Path(folder) / "report.html"


def load_repair_plan(directory: Path | str) -> RepairPlan:
    """Return the ranked defects and assets of the inspection in `directory`, with its review applied."""
    return storage.load_repair_plan(Path(directory))


def _read_assets(path: Path | str | None, id_field: str | None, section_length_m: float | None) -> AssetFile | None:
    validate_range("--section-length", section_length_m, ge=5, le=100_000)
    if id_field and not path:
        raise InputError("--asset-id names an attribute of an asset file: add --assets", code="assets_file_required")
    return read_asset_file(Path(path), id_field) if path else None


def _resolve_paths(**paths: Path | str | None) -> dict[str, Any]:
    """Return those of `paths` that were given, as absolute paths that can be stored."""
    return {name: decode_file_name(str(Path(path).absolute())) for name, path in paths.items() if path}


def _validate_options(
    is_stream: bool,
    log: Path | str | None,
    offset_s: float | None,
    annotate: bool,
    live: Live,
    site_map: Path | str | None,
) -> None:
    if offset_s is not None and not math.isfinite(offset_s):
        raise InputError(f"--offset must be a finite number of seconds, got {offset_s}", code="offset_not_finite")
    if is_stream and (log or offset_s is not None or annotate):
        raise InputError(
            "--log, --offset and --annotate are for video files: give a stream its telemetry with --mavlink",
            code="inspect_video_option_with_stream",
        )
    if not is_stream and live != Live(replay=live.replay, port=live.port if live.replay else Live.port):
        raise InputError(
            "--mavlink, --duration, --video-delay and --port are for streams and cameras: leave them out",
            code="inspect_stream_option_with_file",
        )
    if is_stream and site_map:
        raise InputError(
            "--map is for recorded flights: leave it out, and inspect the recording with it afterwards",
            code="inspect_map_with_stream",
        )


def _get_working_tile_px(detector: Detector) -> float:
    """Return the largest side at which any object's damage is assessed in one training image."""
    supports = map(detector.get_damage_support, detector.surface_objects)
    return max(detector.tile_px, *(support.mask_side_px or support.crop_side_px or 0 for support in supports))


def _read_frames_with_progress(source: VideoSource, progress: ProgressCallback) -> Iterator[Frame]:
    for frame in source.read_frames():
        progress("Annotating the video", source.completed_count, source.total_count)
        yield frame


@contextmanager
def _limit_library_threads() -> Iterator[None]:
    """Limit OpenCV and BLAS to one thread. The workers already fill the cores, and would contend with their pools."""
    previous_thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        cv2.setNumThreads(previous_thread_count)
