"""The demo's report: one offline page with its results and the commands to run next."""

import shlex
from pathlib import Path
from statistics import median

import numpy as np
import shapely

from skymend.demonstration import pipeline
from skymend.demonstration.pipeline import DemoResult
from skymend.town import Town
from skymend_client.imaging.crops import encode_jpeg
from skymend_client.imaging.images import read_image, resize_image
from skymend_client.missions.mavlink import Command
from skymend_client.review.route import FLIGHTS_FILE, ROUTE_FILE, read_geojson_lines
from skymend_client.training.dataset import scan
from skymend_common.utils.atomic import write_atomic
from skymend_common.web.rendering import encode_jpeg_data_uri, render_template


def get_next_commands(directory: Path) -> dict[str, str]:
    """Return the commands to try after a demo in `directory`, by their descriptions."""
    flight, labels, model = (shlex.quote(str(directory / name)) for name in ("flight", "labels", "town.model"))
    return {
        "Confirm and correct this flight": f"skymend review {flight} --labels {labels}",
        "Classify single images": f"skymend predict {model} {shlex.quote(str(directory / 'lesson'))}",
        "Label your own footage, and train a first model": "skymend review VIDEO_OR_PHOTOS --labels labels",
        "Get its repair list": "skymend inspect labels-1.model VIDEO_OR_PHOTOS --out flight",
        "Federate your labelled images": "skymend simulate labels --drones 4 --out fleet.model",
        "Create a server for real drones": "skymend server init --address HOST:7443",
    }


def write_report(result: DemoResult) -> None:
    directory = result.folder
    town = result.town
    true_positives = [(match, match.ground_truth) for match in result.findings if match.ground_truth]
    detected_defects = [ground_truth for _, ground_truth in true_positives]
    page = render_template(
        Path(__file__).with_name("report.html"),
        result=result,
        pipeline=pipeline,
        backdrop=_encode_data_uri(resize_image(town.image, (1536, 1536 * town.image.shape[0] // town.image.shape[1]))),
        outlines=[_format_svg_outline(match.outline_m) for match in result.findings],
        missed_outlines=[
            _format_svg_outline(ground_truth.outline_m)
            for ground_truth in town.defects
            if ground_truth not in detected_defects
        ],
        position_error_m=median(
            [
                match.outline_m.centroid.distance(ground_truth.outline_m.centroid)
                for match, ground_truth in true_positives
            ]
            or [0]
        ),
        area_error=median(
            [abs(match.outline_m.area / ground_truth.area_m2 - 1) for match, ground_truth in true_positives] or [0]
        ),
        urgent_defects=[
            (match, _encode_data_uri(read_image(directory / "flight" / match.defect.picture.path)))
            for match in result.findings[: pipeline.REVISIT_COUNT]
        ],
        drone_samples={name: _sample_images(directory / "drones" / name, 6) for name in pipeline.DRONE_OBJECTS},
        support_images=_sample_images(directory / "lesson", pipeline.SHOT_COUNT)[1],
        flight_lines=_read_svg_lines(directory / "route" / FLIGHTS_FILE),
        route_lines=_read_svg_lines(directory / "route" / ROUTE_FILE),
        revisit_lines=_read_svg_lines(directory / "flight" / "revisit" / ROUTE_FILE),
        sight_lines=_read_sight_lines(directory / "flight" / "revisit" / "mission.waypoints"),
        next_commands=get_next_commands(directory),
    )
    write_atomic(result.report, page.encode(errors="replace"))


def _encode_data_uri(image: np.ndarray) -> str:
    return encode_jpeg_data_uri(encode_jpeg(image, 82))


def _sample_images(directory: Path, count: int) -> tuple[int, list[str]]:
    examples = scan([directory])
    indices = np.linspace(0, len(examples) - 1, count).round().astype(int)
    return len(examples), [_encode_data_uri(read_image(examples[index].path)) for index in indices]


def _format_svg_path(points_m: np.ndarray) -> str:
    """Return SVG path data for `points_m`, of shape (n, 2) as east and north. The y axis of SVG points south."""
    return "M" + " ".join(f"{east:.2f},{-north:.2f}" for east, north in points_m)


def _format_svg_outline(shape: shapely.Geometry) -> str:
    return "".join(
        _format_svg_path(shapely.get_coordinates(ring)) for ring in shapely.get_rings(shapely.get_parts(shape))
    )


def _read_sight_lines(mission_path: Path) -> list[np.ndarray]:
    """Return the drone's position and the camera's target for each photo of the mission, in town coordinates."""
    items = np.loadtxt(mission_path, skiprows=1)
    roi_indices = np.flatnonzero((items[:, 3] == Command.SET_ROI) & items[:, 8:10].any(axis=1))
    # The camera is aimed just before the waypoint of each photo.
    return [Town.to_metres(items[[roi_index + 1, roi_index]][:, [9, 8]]) for roi_index in roi_indices]


def _read_svg_lines(path: Path) -> list[tuple[str | None, str]]:
    return [(line_type, _format_svg_path(Town.to_metres(lonlat))) for line_type, lonlat in read_geojson_lines(path)]
