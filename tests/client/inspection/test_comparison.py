import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import shapely
import shapely.affinity
from PIL import Image, ImageEnhance, ImageFilter

from skymend.api.inspection import compare
from skymend.town import Town, write_srt, write_video
from skymend_client.inspection.corrections import create_manual_defect
from skymend_client.inspection.results.matching import match_defects
from skymend_client.inspection.results.storage import load_inspection, save_inspection, save_review
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error
from tests.support.painted_scenes import (
    CAMERA,
    MAGENTA,
    PaintDetector,
    build_small_town,
    inspect_painted_scene,
    plan_straight_flight,
    read_csv_rows,
)


def fly_and_inspect(town, poses, directory, drift_m=0.0, **options):
    video = write_video(town, poses, directory / "a.mp4", CAMERA)
    write_srt([replace(pose, north_m=pose.north_m + drift_m) for pose in poses], directory / "a.srt", CAMERA)
    inspect_painted_scene(video, directory / "out", **options)
    return directory / "out"


def copy_flight(source_directory, directory, **changes):
    shutil.copytree(source_directory, directory)
    save_inspection(directory, load_inspection(directory).model_copy(update=changes))
    return directory


def alter_images(directory, alter):
    for path in directory.glob("media-*/*.jpg"):
        with Image.open(path) as image:
            alter(image).save(path, quality=85)


def get_counts(comparison):
    return {status: count for status, count in comparison.counts.items() if count}


def get_status_at(comparison, defect):
    outline = shapely.transform(
        defect.outline_m, lambda xy: comparison.after.frame.to_metres(*Town.to_lonlat(xy).T[::-1])
    )
    return min(comparison.changes, key=lambda change: change.outline.distance(outline)).status


@pytest.mark.parametrize("drift_m", [0, 3])
def test_compare_classifies_changes_despite_gps_drift(painted_flight, tmp_path, drift_m):
    later = build_small_town(7)
    *old, new = later.defects
    repaired, grown = sorted(old, key=lambda defect: abs(defect.outline_m.centroid.y - 24))[:2]
    later = later.repaired([repaired])
    west, south, east, north = grown.outline_m.buffer(0.4).bounds
    later.image[round(960 - north * 20) : round(960 - south * 20), round(west * 20) : round(east * 20)] = MAGENTA
    comparison = compare(
        painted_flight, fly_and_inspect(later, plan_straight_flight(), tmp_path, drift_m), tmp_path / "changes"
    )
    assert [get_status_at(comparison, defect) for defect in (new, grown, repaired)] == ["new", "grown", "repaired"]
    assert comparison.counts["unchanged"] == 4
    assert len(read_csv_rows(tmp_path / "changes" / "changes.csv")) == 7
    assert len(json.loads((tmp_path / "changes" / "changes.geojson").read_text())["features"]) == 7


def test_compare_marks_unobserved_ground_not_seen(painted_flight, tmp_path):
    short_flight = fly_and_inspect(build_small_town(), plan_straight_flight(1.5), tmp_path)
    unobserved_count = sum(defect.outline_m.bounds[0] > 37 for defect in build_small_town().defects)
    forward_counts = compare(painted_flight, short_flight).counts
    reverse_counts = compare(short_flight, painted_flight).counts
    assert (forward_counts["not seen"], forward_counts["repaired"], forward_counts["shrunk"]) == (
        unobserved_count,
        0,
        0,
    )
    assert (reverse_counts["first seen"], reverse_counts["new"], reverse_counts["grown"]) == (unobserved_count, 0, 0)
    assert unobserved_count > 0


@pytest.mark.parametrize(
    ("height_m", "object_name"), [(130, "road"), (42, "unknown")], ids=["too high", "not recognised"]
)
def test_compare_marks_unassessed_ground_not_seen(painted_flight, tmp_path, height_m, object_name):
    intact_town = build_small_town().repaired(build_small_town().defects)
    poses = [replace(pose, height_m=height_m) for pose in plan_straight_flight()]
    assert (
        compare(
            painted_flight, fly_and_inspect(intact_town, poses, tmp_path, detector=PaintDetector(object_name))
        ).counts["not seen"]
        == 6
    )


def test_compare_rejects_flight_without_positions(painted_flight, painted_video, tmp_path):
    (tmp_path / "a.mp4").write_bytes(painted_video.read_bytes())
    inspect_painted_scene(tmp_path / "a.mp4", tmp_path / "out")
    with raises_error("comparison_no_position", tmp_path / "out", error_type=InputError):
        compare(painted_flight, tmp_path / "out")


def test_compare_accepts_empty_repair_lists(painted_flight, repaired_flight, tmp_path):
    assert get_counts(compare(repaired_flight, repaired_flight, tmp_path)) == {}
    assert get_counts(compare(repaired_flight, painted_flight)) == {"new": 6}
    assert get_counts(compare(painted_flight, repaired_flight)) == {"repaired": 6}


@pytest.mark.parametrize("brightness", [1, 0.5])
@pytest.mark.parametrize("offset_deg", [0, 4e-5])
def test_compare_finds_unlisted_defects_in_images(painted_flight, tmp_path, brightness, offset_deg):
    inspection = load_inspection(painted_flight)
    origin = inspection.origin[0], inspection.origin[1] + offset_deg
    other = copy_flight(painted_flight, tmp_path / "other", defects=inspection.defects[:1], origin=origin)
    alter_images(other, lambda image: ImageEnhance.Brightness(image).enhance(brightness))
    forward = compare(painted_flight, other)
    assert get_counts(forward) == get_counts(compare(other, painted_flight)) == {"unchanged": 6}
    assert forward.drift_m == pytest.approx((0, 111_200 * offset_deg), abs=0.4)


def test_compare_needs_images_for_repaired(painted_flight, repaired_flight, tmp_path):
    later = copy_flight(repaired_flight, tmp_path / "later")
    for view in load_inspection(later).views:
        (later / view.path).unlink()
    assert get_counts(compare(painted_flight, later, tmp_path / "changes")) == {"uncertain": 6}


@pytest.mark.parametrize("is_listed", [True, False])
def test_compare_reports_blur_and_no_improvement(painted_flight, tmp_path, is_listed):
    defects = [
        defect.model_copy(update={"outline": shapely.affinity.scale(defect.outline, 0.7, 0.7)})
        for defect in load_inspection(painted_flight).defects
    ]
    later = copy_flight(painted_flight, tmp_path / "later", defects=tuple(defects) if is_listed else ())
    alter_images(later, lambda image: image.filter(ImageFilter.GaussianBlur(4)))
    comparison = compare(painted_flight, later)
    assert set(get_counts(comparison)) <= {"unchanged", "uncertain"}
    assert any("later flight's images are blurred" in note for note in comparison.notes)


def test_compare_marks_added_defect_uncertain(painted_flight, tmp_path):
    reviewed = copy_flight(painted_flight, tmp_path / "reviewed")
    view = load_inspection(reviewed).views[0]
    mask = np.zeros(view.size[::-1], bool)
    mask[20:50, 300:340] = True
    added = create_manual_defect(reviewed, view, mask, "road")
    save_review(reviewed, added.id, added)
    assert get_counts(compare(reviewed, painted_flight)) == {"unchanged": 6, "uncertain": 1}
    assert get_counts(compare(painted_flight, reviewed)) == {"unchanged": 6, "first seen": 1}


def test_compare_keeps_rejection_of_either_flight(painted_flight, repaired_flight, tmp_path):
    reviewed = copy_flight(painted_flight, tmp_path / "reviewed")
    defect = load_inspection(reviewed).defects[0]
    save_review(reviewed, defect.id, defect.model_copy(update={"review": "rejected"}))
    assert get_counts(compare(reviewed, painted_flight)) == {"unchanged": 5, "rejected": 1}
    assert get_counts(compare(painted_flight, reviewed)) == {"unchanged": 5, "rejected": 1}
    assert get_counts(compare(reviewed, repaired_flight)) == {"repaired": 5}


def test_compare_lists_real_damage_on_rejected_position(painted_flight, repaired_flight, tmp_path):
    defects = [defect.model_copy(update={"review": "rejected"}) for defect in load_inspection(painted_flight).defects]
    earlier = copy_flight(repaired_flight, tmp_path / "earlier", defects=tuple(defects))
    shutil.copytree(painted_flight, earlier, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.json"))
    assert get_counts(compare(earlier, painted_flight)) == {"new": 6}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model": "elsewhere/copy.model"}, None),
        ({"model_digest": "b"}, "different models"),
        ({"model_digest": None}, "cannot be compared"),
        ({"complete": False}, "Later flight: the inspection is incomplete"),
        ({"notes": ("North was assumed.",)}, "Later flight: North was assumed."),
        ({"origin": (-92.0, 46.8)}, "share no ground: they are about 7,000 km apart"),
    ],
)
def test_compare_notes(painted_flight, tmp_path, changes, expected):
    earlier = copy_flight(painted_flight, tmp_path / "earlier", model_digest="a", notes=())
    notes = compare(earlier, copy_flight(earlier, tmp_path / "later", **changes), tmp_path / "changes").notes
    assert [expected in note for note in notes] == ([True] if expected else [])


def test_match_defects_partitions_both_lists(painted_flight):
    inspection = load_inspection(painted_flight)
    shifted_frame = replace(inspection.frame, lat=inspection.frame.lat + 3e-5)
    first, *middle, last = inspection.defects
    groups = match_defects([first, *middle], inspection.frame, [*middle, last], shifted_frame)
    assert {(group.earlier, group.later) for group in groups} == {
        ((first,), ()),
        ((), (last,)),
        *(((defect,), (defect,)) for defect in middle),
    }
