"""A nadir survey of the generated town with extruded houses, in photos of 640 by 480."""

from benchmarks.suite.cases import Call, Command, Page, Python
from benchmarks.suite.inputs import cached_input, per_case_input, shared_input
from skymend.town import Camera, Pose, Town
from skymend.town.houses import ExtrudedTown, plan_mapping_flight

_CAMERA = Camera(640, 480)


@shared_input()
def make_extruded_town(inputs, path):
    return ExtrudedTown(Town.generate(inputs.seed))


@cached_input((6, "photos"))
def make_survey(inputs, path):
    """Six lanes of ten photos, or the first three of two lanes."""
    poses = plan_mapping_flight(inputs["extruded_town"].town, 40, 12.5, 16)
    inputs["extruded_town"].write_photos(
        poses if inputs.scale > 1 else poses[:3] + poses[17:20], path, _CAMERA, seed=inputs.seed
    )


@cached_input((20, "frames"), ".mp4")
def make_overflight(inputs, path):
    poses = [Pose(frame / 10, 12 + frame / 2, 16, 40, 90) for frame in range(20 * inputs.scale)]
    inputs["extruded_town"].write_video(poses, path, _CAMERA, gps_offset_m=(2, -1))


@per_case_input()
def make_empty(inputs, path):
    path.mkdir()


CASES = [
    Command(
        "map $survey --out $out",
        output_name="site",
        peer=Python("-m benchmarks.suite.colmap_poses $survey $out", name="pycolmap, poses only"),
    ),
    Call("skymend.make_map($survey, $out, detail='low')"),
    Call("skymend.Map.load($site)"),
    Page("$site/report.html", ".card img", name="Page: map report"),
    Page("$site/view.html", "#model[data-drawn]", name="Page: 3D view"),
    Command("fuse $site --video $overflight --out $empty/view.html"),
    Call("skymend.fuse($site, inspection=$inspection, out=$empty / 'view.html')"),
    Command("render $site --height 20 --width 640 --out $out"),
    Call("skymend.render_views($site, $out, flight=skymend.Flight(20, width_px=640))"),
]
