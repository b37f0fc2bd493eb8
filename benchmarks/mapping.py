"""Mapping against its targets: python -m benchmarks.mapping survey|poses|variations|video|imports|scaling|town"""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import DATA_DIRECTORY, Cost, measure_command, measure_skymend
from skymend_common.utils.errors import InputError

PHOTO_DIRECTORY = DATA_DIRECTORY / "survey" / "photos"
REFERENCE_CLOUD_PATH = DATA_DIRECTORY / "survey" / "reference-cloud.laz"
_SKYMEND_POSES_SCRIPT = """
import sys, cv2, threadpoolctl
from pathlib import Path
from skymend_client.mapping.core.workspace import Workspace
from skymend_client.mapping.sparse_pipeline import Capture, estimate_poses, read_survey
photo_directory, directory = map(Path, sys.argv[1:])
cv2.setNumThreads(1)
threadpoolctl.threadpool_limits(1)
workspace = Workspace(directory)
survey = read_survey(Capture((photo_directory,)), directory, workspace)
reconstruction = estimate_poses(photo_directory, survey, workspace)
print(f"{len(reconstruction.views)} registered, {reconstruction.errors_px.mean():.2f} px")
"""
_PYCOLMAP_POSES_SCRIPT = """
import sys, pycolmap
photo_directory, directory = sys.argv[1:]
pycolmap.logging.minloglevel = 3
pycolmap.extract_features(f"{directory}/colmap.db", photo_directory)
pycolmap.match_exhaustive(f"{directory}/colmap.db")
models = pycolmap.incremental_mapping(f"{directory}/colmap.db", photo_directory, directory)
model = max(models.values(), key=lambda candidate: candidate.num_reg_images())
print(f"{model.num_reg_images()} registered, {model.compute_mean_reprojection_error():.2f} px")
"""


def format_cost(cost: Cost) -> str:
    return f"{cost.seconds:.1f} s, {cost.cpu_seconds:.1f} CPU s, {cost.peak_mb:.0f} MB"


def score_map(map_directory: Path) -> str:
    """Compare a map of the real survey with the publisher's point cloud, after removing one vertical offset."""
    import laspy

    from skymend.api.mapping import Map

    site_map = Map.load(map_directory)
    surface = site_map.relief()
    quality = site_map.quality
    points = laspy.read(REFERENCE_CLOUD_PATH).xyz - (*site_map.site.origin, 0)
    columns, rows = (np.floor(surface.grid.to_pixels(points)).astype(int) + 1).T
    padded = np.pad(surface.measured_heights, 1, constant_values=np.nan)
    errors_m = padded[rows.clip(0, len(padded) - 1), columns.clip(0, padded.shape[1] - 1)] - points[:, 2]
    median_m, p90_m = np.nanpercentile(np.abs(errors_m - np.nanmedian(errors_m)), [50, 90])
    return (
        f"{quality.placed} of {quality.photos} registered, {quality.reprojection_error_px or np.nan:.2f} px, "
        f"median error {median_m:.2f} m (90% within {p90_m:.2f} m) over {np.isfinite(errors_m).mean():.1%} of the cloud"
    )


def write_downscaled(paths: Sequence[Path], directory: Path, side_px: int, is_rotated: bool = False) -> Path:
    """Copy the photos at `paths` into `directory` at `side_px`, with their tags, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        with Image.open(path) as image:
            tags = {name: image.info[name] for name in ("exif", "xmp")}
            image.thumbnail((side_px, side_px), reducing_gap=1)
            image.rotate(90 * is_rotated, expand=True).save(directory / path.name, quality=90, **tags)
    return directory


def benchmark_survey(directory: Path) -> None:
    """Time and score the whole command on the real survey."""
    print("whole command:", format_cost(measure_skymend("map", PHOTO_DIRECTORY, "--out", directory / "map")))
    print(score_map(directory / "map"))


def benchmark_variations(directory: Path) -> None:
    """Score the real survey with fewer, smaller and heterogeneous photos."""
    from skymend.api.mapping import make_map

    paths = sorted(PHOTO_DIRECTORY.iterdir())
    write_downscaled(paths[:9], directory / "mixed" / "a", 1000)
    write_downscaled(paths[9:14], directory / "mixed" / "b", 1200, is_rotated=True)
    write_downscaled(paths[14:] + paths[:2], directory / "mixed" / "c", 1000)
    for name, source in {
        "1000 px": write_downscaled(paths, directory / "1000", 1000),
        "500 px": write_downscaled(paths, directory / "500", 500),
        "two lanes": write_downscaled(paths[6:], directory / "two", 1000),
        "one lane": write_downscaled(paths[6:12], directory / "one", 1000),
        "the lane over woods": write_downscaled(paths[:6], directory / "woods", 1000),
        "every other photo": write_downscaled(paths[::2], directory / "other", 1000),
        "two sizes, five rotated, two duplicates": directory / "mixed",
    }.items():
        try:
            print(f"{name}:", score_map(make_map(source, directory / f"map-{source.name}").folder))
        except InputError as error:
            print(f"{name}: rejected: {error}")


def benchmark_video(directory: Path) -> None:
    """Score two lanes of the real survey as an H.264 time-lapse, with a CSV log of its positions."""
    import av

    from skymend.api.mapping import make_map
    from skymend_client.flight_logs.reading import read_log

    track = read_log(write_downscaled(sorted(PHOTO_DIRECTORY.iterdir())[6:], directory / "photos", 1280))
    video_path = directory / "flight.mp4"
    log_path = directory / "log.csv"
    with av.open(video_path, "w") as file:
        stream = file.add_stream("libx264", 1, {"preset": "veryfast", "crf": "23"}, width=1280, height=720)
        for frame in (*(av.VideoFrame.from_image(Image.open(path)) for path in track.photos), None):
            file.mux(stream.encode(frame))
    rows = np.column_stack([np.arange(len(track)), track.lat, track.lon, track.height_m])
    np.savetxt(log_path, rows, "%.7f", ",", header="time,lat,lon,height", comments="")
    print(score_map(make_map(video_path, directory / "map", log=log_path, offset_s=0, focal_35mm=20).folder))


def benchmark_imports(directory: Path) -> None:
    """Score a project that pycolmap writes from ten small photos, and its undistorted workspace."""
    import pycolmap

    from skymend.api.mapping import make_map

    image_directory = write_downscaled(sorted(PHOTO_DIRECTORY.iterdir())[7:17], directory / "images", 1000)
    database_path = directory / "database.db"
    options = pycolmap.FeatureExtractionOptions(sift={"max_num_features": 2000})
    pycolmap.extract_features(database_path, image_directory, extraction_options=options)
    pycolmap.match_exhaustive(database_path)
    pycolmap.incremental_mapping(database_path, image_directory, directory / "sparse")
    pycolmap.undistort_images(directory / "dense", directory / "sparse" / "0", image_directory)
    for name, project in ("project", directory), ("undistorted", directory / "dense"):
        print(f"{name}:", score_map(make_map(project, directory / f"map-{name}").folder))


def benchmark_poses(directory: Path) -> None:
    """Time structure from motion, from process start, against pycolmap's default pipeline."""
    skymend_cost, peer_cost = (
        measure_command(sys.executable, "-c", script, PHOTO_DIRECTORY, directory)
        for script in (_SKYMEND_POSES_SCRIPT, _PYCOLMAP_POSES_SCRIPT)
    )
    for name, cost in ("skymend", skymend_cost), ("pycolmap", peer_cost):
        print(f"{name}: {format_cost(cost)}, {cost.stdout.strip()}")
    print(
        f"ratio: {skymend_cost.seconds / peer_cost.seconds:.3f} in wall time, "
        f"{skymend_cost.cpu_seconds / peer_cost.cpu_seconds:.3f} in CPU time"
    )


def benchmark_scaling(directory: Path) -> None:
    """Time generated nadir surveys of 30 and 300 photos with the same overlap."""
    from skymend.town import Camera, Town
    from skymend.town.houses import ExtrudedTown, plan_mapping_flight

    for blocks in (2, 1), (4, 5):
        town = ExtrudedTown(Town.generate(3, blocks=blocks, defects_per_block=0))
        photo_directory = directory / f"photos-{blocks[0]}"
        town.write_photos(plan_mapping_flight(town.town, 40, 12.5, 16), photo_directory, Camera(800, 600))
        cost = measure_skymend("map", photo_directory, "--out", directory / f"map-{blocks[0]}", "--json")
        print("{placed} of {photos} photos:".format(**json.loads(cost.stdout)), format_cost(cost))


def benchmark_town(directory: Path) -> None:
    """Map a five-lens survey of the generated town, and measure each roof's area from its outline in a later video."""
    import shapely

    from skymend.api.mapping import Flight, make_map, render_views
    from skymend.town import Camera, Pose, Town
    from skymend.town.houses import ExtrudedTown, compute_projection_matrix, plan_mapping_flight
    from skymend_client.fusion.inspection import MapFusion
    from skymend_client.geometry.homography import repair_polygons
    from skymend_client.mapping.inputs.video import SurveyVideoSource
    from skymend_client.sources.factory import FlightLog
    from skymend_client.sources.frame import Rig
    from skymend_common.utils.progress import no_op_progress

    town = ExtrudedTown(Town.generate(7, blocks=(1, 1)))
    survey_poses = plan_mapping_flight(town.town, 40, 12, 16)
    site_map = make_map(town.write_rig_photos(survey_poses, directory / "photos", Camera(960, 720)), directory / "map")
    quality = site_map.quality
    print(f"{quality.placed} of {quality.photos} registered, {quality.reprojection_error_px:.2f} px")

    camera = Camera(1280, 720)
    poses = [Pose(time_s, 4 + 8 * time_s, 24, 40, 90) for time_s in np.arange(0, 7, 0.1)]
    video_path = town.write_video(poses, directory / "later.mp4", camera, gps_offset_m=(3, -2))
    logged_cameras = [
        frame.projection for frame in SurveyVideoSource(video_path, FlightLog(), Rig(), no_op_progress).frames
    ]
    source = SurveyVideoSource(video_path, FlightLog(), Rig(), no_op_progress)
    start_cpu_s = time.process_time()
    fusion = MapFusion(site_map, source)
    registered_cameras = [frame.projection for frame in source.frames]
    cpu_s = time.process_time() - start_cpu_s
    print(f"{fusion.registered_count} of {len(poses)} frames registered in {cpu_s:.1f} CPU s")

    for house in town.houses:
        frame_index = int(np.argmin([abs(pose.east_m - house.footprint.centroid.x) for pose in poses]))
        boundary = shapely.get_coordinates(house.footprint.segmentize(0.25))
        points = np.column_stack([boundary, house.get_roof_height(boundary[:, 1]), np.ones(len(boundary))])
        projected = points @ compute_projection_matrix(camera, poses[frame_index]).T
        pixels = projected[:, :2] / projected[:, 2:] + 0.5
        mapped_outline, flat_outline = (
            repair_polygons(shapely.Polygon(cameras[frame_index].to_plane(pixels)))
            for cameras in (registered_cameras, logged_cameras)
        )
        area_m2 = mapped_outline.area * fusion.surface.measure_slope_and_height(mapped_outline)[0]
        lat, lon = source.origin.to_degrees(shapely.get_coordinates(mapped_outline.centroid)[0])
        error_m = house.footprint.centroid.distance(shapely.Point(Town.to_metres((lon, lat))))
        print(
            f"roof of {house.roof_area_m2:.0f} m2: {area_m2 / house.roof_area_m2 - 1:+.1%} and {error_m:.2f} m off "
            f"on the map, {flat_outline.area / house.roof_area_m2 - 1:+.1%} on flat ground"
        )

    start_cpu_s = time.process_time()
    view_count = len(render_views(site_map, directory / "views", flight=Flight(25)).pictures)
    print(f"{view_count} views rendered, {(time.process_time() - start_cpu_s) / view_count:.2f} CPU s each")


BENCHMARKS = {
    "survey": benchmark_survey,
    "poses": benchmark_poses,
    "variations": benchmark_variations,
    "video": benchmark_video,
    "imports": benchmark_imports,
    "scaling": benchmark_scaling,
    "town": benchmark_town,
}


def main() -> None:
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            BENCHMARKS[name](Path(directory))


if __name__ == "__main__":
    main()
