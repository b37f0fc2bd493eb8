import shutil
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import shapely.affinity

from skymend_client.inspection.results.record import InspectionOptions
from skymend_client.inspection.results.storage import load_inspection, save_inspection
from skymend_client.review.carry_over import create_reviser
from skymend_client.review.defects import DefectEdit, DefectReview
from skymend_client.review.labels import LabelStore
from skymend_client.review.reinspection import repeat_inspection
from skymend_client.training.dataset import scan
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error

PLAIN_MODEL = SimpleNamespace(corrections=None)


@pytest.fixture
def reviewed_flight(painted_flight, label_directory):
    """The directory of a copy made before the review, and the id of the defect that got each decision."""
    later_directory = shutil.copytree(painted_flight, painted_flight.with_name("later"))
    review = DefectReview(painted_flight, LabelStore(label_directory), lambda: None)
    defects = dict(zip(("rejected", "graded", "painted"), review.list_defects(), strict=False))
    painted_mask = np.zeros(review.get_editing_image(defects["painted"]).image.size[::-1], bool)
    painted_mask[:4, :4] = True  # Away from the model's outline.
    edits = DefectEdit("reject"), DefectEdit(grade=4, damage_type="rut"), DefectEdit(mask=painted_mask)
    for defect, edit in zip(defects.values(), edits, strict=True):
        review.edit_defect(defect.id, review.get_state(defect.id).revision, edit)
    view = review.original_inspection.views[0]
    added_mask = np.zeros(view.size[::-1], bool)
    added_mask[5:15, 5:15] = True
    [added_id] = review.add_defects(view, added_mask, "road")
    return later_directory, {"added": added_id} | {name: defect.id for name, defect in defects.items()}


def revise_inspection(directory, earlier_directory, **changes):
    inspection = load_inspection(directory).model_copy(update=changes)
    return create_reviser(directory, PLAIN_MODEL, [earlier_directory])(inspection)


def test_same_footage_gets_every_decision_even_through_a_later_inspection(painted_flight, reviewed_flight):
    later_directory, ids = reviewed_flight
    third_directory = shutil.copytree(later_directory, later_directory.with_name("third"))
    earlier = {defect.id: defect for defect in load_inspection(painted_flight).defects}
    # The second inspection detects neither the rejected defect nor the graded one.
    defects = [d for d in load_inspection(later_directory).defects if d.id not in (ids["rejected"], ids["graded"])]
    created = load_inspection(later_directory).created + timedelta(1)
    second = revise_inspection(later_directory, painted_flight, defects=tuple(defects), created=created)
    save_inspection(later_directory, second)
    third = revise_inspection(third_directory, later_directory)

    assert ids["rejected"] in [defect.id for defect in third.suppressed]
    for directory, inspection in ((later_directory, second), (third_directory, third)):
        decided = {defect.outline.wkt: defect for defect in inspection.defects if defect.review != "unreviewed"}
        assert sorted(defect.outline.area for defect in decided.values()) == pytest.approx(
            sorted(earlier[ids[name]].outline.area for name in ("graded", "painted", "added"))
        )
        assert len(inspection.defects) == len(earlier) - 1
        assert [defect.grade for defect in decided.values() if defect.reviewed_type == "rut"] == [4]
        assert all((directory / defect.mask).is_file() for defect in decided.values())


@pytest.mark.parametrize(("growth", "is_suppressed"), [(1, True), (2, False)])
def test_later_flight_gets_decisions_despite_gps_drift(painted_flight, reviewed_flight, growth, is_suppressed):
    later_directory, ids = reviewed_flight
    defects = []
    for defect in load_inspection(later_directory).defects:
        factor = growth if defect.id == ids["rejected"] else 1
        outline = shapely.affinity.scale(shapely.affinity.translate(defect.outline, 2.5, -1), factor, factor)
        defects.append(defect.model_copy(update={"outline": outline}))
    later = revise_inspection(later_directory, painted_flight, defects=tuple(defects), source="next year")

    assert [defect.id for defect in later.suppressed] == [ids["rejected"]] * is_suppressed
    confirmed = {defect.id: defect for defect in later.defects if defect.review == "confirmed"}
    assert confirmed.keys() == {ids["graded"], ids["painted"]}
    assert confirmed[ids["graded"]].grade == 4
    assert not confirmed[ids["painted"]].mask_reviewed
    assert [defect.review for defect in later.defects if defect.confidence is None] == ["unreviewed"]


def test_other_site_gets_no_decisions(painted_flight, reviewed_flight):
    later = revise_inspection(reviewed_flight[0], painted_flight, origin=(-170.0, -40.0), source="elsewhere")
    assert later.defects == tuple(sorted(load_inspection(reviewed_flight[0]).defects, key=lambda defect: defect.id))


def test_suppressed_defect_is_restored_and_undone(painted_flight, reviewed_flight, label_directory):
    later_directory, ids = reviewed_flight
    save_inspection(later_directory, revise_inspection(later_directory, painted_flight))
    review = DefectReview(later_directory, LabelStore(label_directory), lambda: None)
    label_count = len(scan([label_directory]))
    review.edit_defect(ids["rejected"], review.get_state(ids["rejected"]).revision, DefectEdit("confirm"))
    assert ids["rejected"] in [defect.id for defect in load_inspection(later_directory).repair_list()]
    assert [example.damaged for example in scan([label_directory])] == [True] * label_count
    review.undo_edit(ids["rejected"], review.get_state(ids["rejected"]).revision)
    for inspection in (load_inspection(later_directory), review.get_inspection()):
        assert ids["rejected"] not in [defect.id for defect in inspection.defects]


def test_previous_must_be_an_inspection(tmp_path):
    with raises_error("inspection_not_found", tmp_path, error_type=InputError):
        create_reviser(tmp_path / "out", PLAIN_MODEL, [tmp_path])


def test_repeated_inspection_keeps_options(painted_flight, tmp_path):
    options = InspectionOptions(log="/logs/a b.csv", offset_s=3.5)
    request = repeat_inspection(painted_flight, load_inspection(painted_flight).model_copy(update={"options": options}))
    assert "--log '/logs/a b.csv' --offset 3.5 --previous" in request.format_command(tmp_path / "new.model")
    assert (request.options["log"], request.output_directory) == ("/logs/a b.csv", tmp_path / "flight-2")


def test_label_of_first_release_is_replaced_not_duplicated(painted_flight, label_directory):
    defect = load_inspection(painted_flight).defects[0]
    (old_path := label_directory / "road/intact/old-D0001-review-0123456789abcdef.jpg").parent.mkdir(parents=True)
    shutil.copy(painted_flight / defect.picture.path, old_path)
    review = DefectReview(painted_flight, LabelStore(label_directory), lambda: None)
    review.edit_defect(defect.id, review.get_state(defect.id).revision, DefectEdit("confirm"))
    assert [str(example.label) for example in scan([label_directory])] == ["road/damaged"]
    review.undo_edit(defect.id, review.get_state(defect.id).revision)
    assert [example.path for example in scan([label_directory])] == [old_path]
