"""Build a map's directory. An earlier map there stays intact until the new one is ready, and a run can resume."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import filelock
import numpy as np
from threadpoolctl import threadpool_limits

from skymend_client.geometry.camera import View
from skymend_client.mapping import sparse_pipeline
from skymend_client.mapping.core import storage
from skymend_client.mapping.core.rasters import Grid, read_colours, read_heights, write_raster
from skymend_client.mapping.core.site import Site
from skymend_client.mapping.core.storage import ControlResult, Map, MapQuality, MapRecord, NewerMapError
from skymend_client.mapping.core.workspace import RecordKey, Workspace, get_file_signature
from skymend_client.mapping.dense import pipeline as dense_pipeline
from skymend_client.mapping.dense.pipeline import DETAIL_LEVELS, DetailLevel
from skymend_client.mapping.dense.surface import PointBatches, split_by_tile
from skymend_client.mapping.inputs import colmap
from skymend_client.mapping.inputs.control import read_control_points
from skymend_client.mapping.inputs.odm import OdmProject
from skymend_client.mapping.inputs.survey import Survey
from skymend_client.mapping.outputs.cameras import build_photo_records, write_cameras
from skymend_client.mapping.outputs.mesh import write_mesh
from skymend_client.mapping.outputs.report import count_overlap, write_report
from skymend_client.mapping.poses import colmap_import
from skymend_client.mapping.poses.control import apply_ground_control
from skymend_client.mapping.poses.reconstruction import Reconstruction
from skymend_common.utils.errors import InputError
from skymend_common.utils.progress import ProgressCallback
from skymend_common.utils.text import decode_file_name

WORK_DIRECTORY = ".work"
NO_SCALE_WARNING = (
    "Without GPS or ground control this map is in local coordinates and has no scale: its lengths are not metres. "
    "Use photos with GPS tags, a video's log, or --gcp."
)
_PERSISTENT_STAGES = "poses", "video"
"""Their results are small, and stay in the workspace after the map is finished."""

ViewWriter = Callable[[Map, Path], None]
"""Writes the 3D view of a map to a path. The caller supplies it, since the viewer is in a higher layer."""


@dataclass(frozen=True)
class _StagedMap:
    """Rasters and a point cloud in the workspace `directory`, not yet moved to the output directory."""

    directory: Path
    survey: Survey
    views: Sequence[View]
    cloud_point_count: int
    reconstruction: Reconstruction | None = None
    control_results: tuple[ControlResult, ...] = ()


def make_map(
    capture: sparse_pipeline.Capture,
    output_directory: Path,
    detail: str,
    control_path: Path | None,
    photo_directory: Path | None,
    progress: ProgressCallback,
    write_view: ViewWriter,
) -> Map:
    """Reconstruct or import `capture` into `output_directory`, at the level of `DETAIL_LEVELS` named `detail`.

    `control_path` lists ground control points, and `photo_directory` holds the photos of an imported project.
    """
    if detail not in DETAIL_LEVELS:
        raise InputError(f"--detail must be one of {', '.join(DETAIL_LEVELS)}, got {detail}", code="map_unknown_detail")
    source = capture.sources[0]
    if any(path.resolve() == output_directory.resolve() for path in capture.sources):
        raise InputError(
            f"{output_directory} contains the photos: give --out a separate directory", code="map_output_is_source"
        )
    odm_project = OdmProject.from_directory(source) if source.is_dir() else None
    model_directory = colmap.find_model(source) if source.is_dir() else None
    is_import = bool(odm_project or model_directory)
    if is_import and len(capture.sources) > 1:
        raise InputError(
            f"{source} is a finished reconstruction, which cannot be combined with other sources. Give it alone",
            code="map_import_with_other_sources",
        )
    if photo_directory and not is_import:
        raise InputError(
            f"{source} is not an OpenDroneMap or COLMAP project: omit --photos, and list every directory as a source",
            code="map_photos_without_project",
        )
    if odm_project and control_path:
        raise InputError(
            f"{source} is already georeferenced: give the --gcp file to OpenDroneMap instead",
            code="odm_already_georeferenced",
        )
    _check_output_directory(output_directory)
    with _open_workspace(output_directory, progress) as workspace:
        if odm_project:
            staged = _import_odm_project(odm_project, photo_directory, workspace)
        else:
            staged = _reconstruct_site(
                capture,
                model_directory,
                output_directory,
                DETAIL_LEVELS[detail],
                control_path,
                photo_directory,
                workspace,
            )
        return _publish_map(source, staged, output_directory, workspace, write_view)


def _check_output_directory(directory: Path) -> None:
    """Raise `InputError` if writing a map into `directory` would overwrite a newer map or an unrelated file."""
    if directory.is_file():
        raise InputError(f"--out must be a directory, got the file {directory}", code="map_output_is_file")
    existing_paths = [directory / name for name in storage.MAP_FILES if (directory / name).exists()]
    try:
        Map.load(directory)
    except NewerMapError:
        raise
    except InputError:
        if existing_paths and not (directory / WORK_DIRECTORY).is_dir():
            raise InputError(
                f"{existing_paths[0]} is not part of a map: give --out a separate directory", code="map_output_conflict"
            ) from None


@contextmanager
def _open_workspace(output_directory: Path, progress: ProgressCallback) -> Iterator[Workspace]:
    """Lock the workspace. An `InputError` removes a new `output_directory`, unless it already holds poses."""
    is_new = not output_directory.exists()
    opencv_thread_count = cv2.getNumThreads()
    directory = output_directory / WORK_DIRECTORY
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(directory / "lock", blocking=False), threadpool_limits(1):
            cv2.setNumThreads(1)  # The stages have their own thread pool.
            yield Workspace(directory, progress)
    except filelock.Timeout as error:
        raise InputError(
            f"{output_directory} is locked by another run. Wait for it, or choose another directory",
            code="map_output_locked",
        ) from error
    except InputError:
        if is_new and not any(directory.glob("poses-*/*.npz")):
            shutil.rmtree(output_directory)
        raise
    finally:
        cv2.setNumThreads(opencv_thread_count)


def _reconstruct_site(
    capture: sparse_pipeline.Capture,
    model_directory: Path | None,
    output_directory: Path,
    detail: DetailLevel,
    control_path: Path | None,
    photo_directory: Path | None,
    workspace: Workspace,
) -> _StagedMap:
    """Estimate the poses, or read them from the COLMAP model in `model_directory`, and run the dense stages."""
    source = capture.sources[0]
    control_points = read_control_points(control_path) if control_path else []
    control_results: tuple[ControlResult, ...] = ()
    cloud_path = None
    if model_directory:
        reconstruction, survey, unaligned = colmap_import.read_model(model_directory, photo_directory)
        cloud_path = colmap.find_cloud(source, model_directory)
    else:
        survey = sparse_pipeline.read_survey(capture, output_directory, workspace)
        reconstruction = sparse_pipeline.estimate_poses(source, survey, workspace)
    if control_path:
        reconstruction, control_results = apply_ground_control(reconstruction, control_points, survey, control_path)
    if not survey.site.epsg:
        survey.add_warning(NO_SCALE_WARNING)

    workspace = workspace.open_stage(
        "dense",
        # Rounded, since a multithreaded bundle adjustment is not bitwise reproducible. Adding 0.0 removes -0.0.
        hashlib.sha256((reconstruction.positions.round(3) + 0.0).tobytes()).hexdigest(),
        [get_file_signature(view.path) for view in reconstruction.views],
        RecordKey("Detail", {"stereo_px": detail.stereo_px, "orthophoto_px": detail.orthophoto_px}),
        cloud_path and get_file_signature(cloud_path),
    )
    cell_size = dense_pipeline.get_cell_size(reconstruction, detail)
    pair_paths = {}
    if cloud_path:
        batches = _cache_batches(colmap_import.read_cloud(cloud_path, unaligned, reconstruction), cell_size, workspace)
    else:
        pair_paths = dense_pipeline.match_stereo_pairs(reconstruction, detail, workspace)
        batches = PointBatches(list(pair_paths.values()), cell_size, is_independent=True)
    point_count = dense_pipeline.write_surface(batches, survey.site, workspace)
    if pair_paths and survey.site.epsg:
        dense_pipeline.write_ceiling(reconstruction, detail, pair_paths, survey.site, workspace)
    dense_pipeline.write_terrain(survey.site, workspace)
    dense_pipeline.write_orthophoto(reconstruction, detail, survey.site, workspace)
    return _StagedMap(workspace.directory, survey, reconstruction.views, point_count, reconstruction, control_results)


def _import_odm_project(project: OdmProject, photo_directory: Path | None, workspace: Workspace) -> _StagedMap:
    """Copy the rasters of `project`, and derive those that it lacks."""
    site = project.read_site()
    views = project.read_views(site, photo_directory)
    survey = Survey([], site, np.empty((0, 3)), None)
    input_paths = project.orthophoto_path, project.dsm_path, project.cloud_path
    workspace = workspace.open_stage("dense", [get_file_signature(path) for path in input_paths if path])
    batches = _cache_batches(project.read_point_batches(site), project.read_cell_size(site), workspace)
    point_count = dense_pipeline.write_surface(batches, site, workspace)
    for path, name in (
        (project.dsm_path, storage.DSM_FILE),
        (project.dtm_path, storage.DTM_FILE),
        (project.orthophoto_path, storage.ORTHOPHOTO_FILE),
    ):
        if path:
            _copy_raster(path, name, site, workspace)
    if project.dtm_path is None:
        dense_pipeline.write_terrain(site, workspace)
    if not views:
        survey.add_warning("The project has no odm_report/shots.geojson, so the 3D view cannot zoom into its photos.")
    elif not any(view.path.is_file() for view in views):
        survey.add_warning(
            "The project's photos were not found, so the 3D view cannot zoom into them. Give --photos DIRECTORY."
        )
    return _StagedMap(workspace.directory, survey, views, point_count)


def _copy_raster(path: Path, name: str, site: Site, workspace: Workspace) -> None:
    """Rewrite the raster at `path` as the cloud-optimised GeoTIFF `name` in the workspace."""
    is_colour = name == storage.ORTHOPHOTO_FILE

    def read_tile(tile: Grid) -> tuple[Grid, np.ndarray]:
        return tile, read_colours(path, site, tile) if is_colour else read_heights(path, site, tile, "nearest")

    grid = Grid.from_raster(path, site)
    tiles = workspace.map_parallel(f"Copying {name}", read_tile, grid.split_tiles(2048))
    write_raster(workspace.directory / name, site, grid, tiles, is_colour)


def _cache_batches(
    batches: Iterable[tuple[np.ndarray, np.ndarray]], cell_size: float, workspace: Workspace
) -> PointBatches:
    """Split `batches` of positions and colours from an imported point cloud by tile, and store them."""
    paths = []
    for index, (positions, colours) in enumerate(batches):
        workspace.progress("Reading the cloud", index, None)
        paths.append(workspace.cache_file(f"batch-{index}", partial(split_by_tile, positions, colours, cell_size)))
    return PointBatches(paths, cell_size, is_independent=False)


def _publish_map(
    source: Path, staged: _StagedMap, output_directory: Path, workspace: Workspace, write_view: ViewWriter
) -> Map:
    """Move the staged files into `output_directory`, write the derived files, and write `map.json` last."""
    workspace.progress("Writing the mesh, report and 3D view", 0, 1)
    record, overlap_counts = _build_record(source, staged, output_directory)
    site_map = Map(output_directory, record)
    for name in storage.RECORD_FILE, storage.CEILING_FILE:
        (output_directory / name).unlink(missing_ok=True)
    staged_names = [storage.DSM_FILE, storage.DTM_FILE, storage.ORTHOPHOTO_FILE, storage.CLOUD_FILE]
    if record.ceiling:
        staged_names.append(storage.CEILING_FILE)
    for name in staged_names:
        (staged.directory / name).replace(output_directory / name)
    write_cameras(output_directory / storage.CAMERAS_FILE, site_map)
    write_mesh(output_directory / storage.MESH_FILE, site_map)
    write_report(output_directory / storage.REPORT_FILE, site_map, overlap_counts)
    write_view(site_map, output_directory / storage.VIEW_FILE)
    site_map.save()
    _remove_stale_directories(output_directory, staged.views, workspace)
    workspace.progress("Writing the mesh, report and 3D view", 1, 1)
    return site_map


def _build_record(source: Path, staged: _StagedMap, output_directory: Path) -> tuple[MapRecord, np.ndarray]:
    """Return the content of `map.json`, and the overlap counts for the report."""
    survey = staged.survey
    reconstruction = staged.reconstruction
    gps_positions = {shot.name: position for shot, position in zip(survey.shots, survey.positions, strict=True)}
    intrinsics, photos = build_photo_records(staged.views, reconstruction, gps_positions, output_directory)
    quality = MapQuality(
        photos=len(photos) + len(survey.exclusion_reasons),
        placed=len(photos),
        reprojection_error_px=round(float(reconstruction.errors_px.mean()), 3) if reconstruction else None,
        tie_points=len(reconstruction.points) if reconstruction else None,
        cloud_points=staged.cloud_point_count,
        control=staged.control_results,
        left_out=dict(sorted(survey.exclusion_reasons.items())),
        notes=tuple(survey.warnings),
    )
    record = MapRecord(
        source=decode_file_name(str(source.resolve())),
        site=survey.site,
        take_off_altitude_m=survey.take_off_altitude_m,
        quality=quality,
        lenses=intrinsics,
        photos=photos,
        ceiling=(staged.directory / storage.CEILING_FILE).exists(),
    )
    staged_map = Map(staged.directory, record)
    overlap_counts = count_overlap(staged_map.relief(40_000), staged.views)
    surface = staged_map.relief(4e6)
    coverage = {
        "median_overlap": float(np.nanmedian(overlap_counts)) if photos else None,
        "area": round(float(np.isfinite(surface.measured_heights).sum() * surface.grid.cell_size**2), 1),
    }
    return record.model_copy(update={"quality": quality.model_copy(update=coverage)}), overlap_counts


def _remove_stale_directories(output_directory: Path, views: Sequence[View], workspace: Workspace) -> None:
    """Remove the keyframe directories that `views` do not use, and the large stages of the workspace."""
    used_directories = {view.path.parent.resolve() for view in views}
    keyframe_directories = output_directory.glob(f"{sparse_pipeline.KEYFRAME_DIRECTORY_PREFIX}-{'[0-9a-f]' * 8}")
    stale_paths = [path for path in keyframe_directories if path.resolve() not in used_directories]
    stale_paths += [path for path in workspace.directory.glob("*-*") if not path.name.startswith(_PERSISTENT_STAGES)]
    for path in stale_paths:
        shutil.rmtree(path)
