"""The sparse half of the pipeline: from photos and videos to a reconstruction with camera poses."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from skymend_client.geometry.camera import DEFAULT_FOCAL_35MM
from skymend_client.imaging.file_names import IMAGE_SUFFIXES
from skymend_client.imaging.images import find_images
from skymend_client.mapping.core.storage import DSM_FILE
from skymend_client.mapping.core.workspace import Arrays, RecordKey, Workspace, compute_digest, get_file_signature
from skymend_client.mapping.inputs.photos import read_shots
from skymend_client.mapping.inputs.survey import Shot, Survey, build_survey
from skymend_client.mapping.poses.reconstruction import Reconstruction
from skymend_client.mapping.poses.triangulation import reconstruct_survey
from skymend_client.sources.factory import FlightLog, is_generated_image
from skymend_client.sources.frame import Rig
from skymend_common.utils.errors import InputError

KEYFRAME_DIRECTORY_PREFIX = "frames"
"""A video's keyframes are written to a subdirectory of the map whose name starts with this."""
_MESSAGES_KEY = "said"
"""The stored key of the exclusion reasons and warnings that belong to cached poses."""


@dataclass(frozen=True)
class Capture:
    """The user's description of the input: photo directories or videos, a flight log and a focal length."""

    sources: tuple[Path, ...]
    log: FlightLog = field(default_factory=FlightLog)
    focal_35mm: float | None = None


def read_survey(capture: Capture, output_directory: Path, workspace: Workspace) -> Survey:
    """Read the photos of `capture`, and extract the keyframes of its videos into `output_directory`."""
    rig = Rig(focal_35mm=capture.focal_35mm)
    video_paths = [path for path in capture.sources if path.is_file() and path.suffix.lower() not in IMAGE_SUFFIXES]
    if archive_path := next((path for path in video_paths if path.suffix.lower() == ".zip"), None):
        raise InputError(
            f"{archive_path} is an archive: unpack it, and give the directory", code="map_source_is_archive"
        )
    if capture.log.path and not video_paths:
        raise InputError(
            f"--log {capture.log.path} applies only to a video. Omit --log, and geotag the photos",
            code="map_log_without_video",
        )
    photo_paths = _find_photos([path for path in capture.sources if path not in video_paths], output_directory)
    shots, exclusion_reasons = read_shots(photo_paths, capture.focal_35mm) if photo_paths else ([], {})
    warnings = []
    for index, video_path in enumerate(video_paths):
        keyframes, video_warnings = _get_keyframes(
            video_path, capture.log, rig, output_directory, workspace, f"video{index}"
        )
        prefix = f"{video_path.stem}/" if len(capture.sources) > 1 else ""
        shots += [replace(shot, name=prefix + shot.name) for shot in keyframes]
        warnings += video_warnings
    survey = build_survey(capture.sources[0], shots, exclusion_reasons)
    survey.warnings[:0] = warnings
    if not all(shot.focal_35mm > 0 for shot in survey.shots):
        survey.add_warning(
            f"The focal length is unknown, so {DEFAULT_FOCAL_35MM:g} mm is assumed, and heights may be stretched. "
            "State it with --focal-length."
        )
    return survey


def estimate_poses(source: Path, survey: Survey, workspace: Workspace) -> Reconstruction:
    """Run structure from motion on `survey`, or load the cached result for the same files. Errors name `source`."""

    def compute_arrays() -> Arrays:
        reconstruction = reconstruct_survey(source, survey, workspace.open_stage("matches"))
        messages = json.dumps([survey.exclusion_reasons, survey.warnings])
        return reconstruction.to_arrays() | {_MESSAGES_KEY: np.array(messages)}

    shot_keys = [(RecordKey("Shot", shot.to_dict()), get_file_signature(shot.path)) for shot in survey.shots]
    arrays = workspace.open_stage("poses", shot_keys, survey.exclusion_reasons).cache_arrays("block", compute_arrays)
    survey.exclusion_reasons, warnings = json.loads(arrays[_MESSAGES_KEY].item())
    for warning in warnings:
        survey.add_warning(warning)
    return Reconstruction.from_arrays(arrays)


def _find_photos(sources: list[Path], output_directory: Path) -> list[Path]:
    """Return the images under `sources`, except those of maps and inspections, which are often stored among them."""
    paths = find_images(sources)
    map_directories = {output_directory.resolve()} | {path.parent.resolve() for path in paths if path.name == DSM_FILE}
    map_directories -= {ancestor for path in sources for ancestor in (path.resolve(), *path.resolve().parents)}
    return [
        path for path in paths if not map_directories & set(path.resolve().parents) and not is_generated_image(path)
    ]


def _get_keyframes(
    video_path: Path, log: FlightLog, rig: Rig, output_directory: Path, workspace: Workspace, stage_name: str
) -> tuple[list[Shot], list[str]]:
    """Return the video's keyframes and the warnings about its log, from an earlier run if its files still exist."""
    # Imported here because PyAV is slow to load.
    from skymend_client.mapping.inputs.video import SurveyVideoSource, extract_shots, find_subtitles

    video_signature = get_file_signature(video_path)
    directory = output_directory.absolute() / f"{KEYFRAME_DIRECTORY_PREFIX}-{compute_digest(video_signature)[:8]}"

    def extract_arrays() -> Arrays:
        source = SurveyVideoSource(video_path, log, rig, workspace.progress)
        rows = [shot.to_dict() for shot in extract_shots(source, directory, rig.focal_35mm, workspace.progress)]
        return {"shots": np.array(json.dumps([rows, source.warnings], default=str))}

    log_signatures = [get_file_signature(path) for path in ([log.path] if log.path else find_subtitles(video_path))]
    stage = workspace.open_stage(stage_name, video_signature, log_signatures, log.offset_s, log.options, rig.focal_35mm)
    if not directory.is_dir():
        (stage.directory / "shots.npz").unlink(missing_ok=True)
    rows, warnings = json.loads(stage.cache_arrays("shots", extract_arrays)["shots"].item())
    return [Shot.from_dict(row, directory) for row in rows], warnings
