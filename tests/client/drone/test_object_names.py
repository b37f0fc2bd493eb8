from pathlib import Path

from skymend_client.drone.object_names import ObjectNameReport, check_object_names
from skymend_client.training.dataset import Example

OBJECTS = ["roof", "road"]


def create_examples(**counts):
    return [Example(Path(f"{name}/{index}.jpg"), name) for name, count in counts.items() for index in range(count)]


def test_check_object_names_passes_known_or_unannounced_objects():
    assert check_object_names(create_examples(roof=3), OBJECTS) == ObjectNameReport()
    assert check_object_names(create_examples(roofs=12), []) == ObjectNameReport()


def test_check_object_names_tells_names_to_owner_only():
    report = check_object_names(create_examples(roofs=12, helipad=7, road=9), OBJECTS)
    assert not report.has_enough_usable_images
    assert "12 of 'roofs' (rename it to 'roof'?), 7 of 'helipad'." in report.owner_warning
    assert report.server_detail
    assert not any(text in report.server_detail for text in ("roof", "helipad", "12", "7"))


def test_check_object_names_limits_warning_length():
    report = check_object_names(create_examples(roof=10, **{f"site{index}": 1 for index in range(500)}), OBJECTS)
    assert report.has_enough_usable_images
    assert "495 more names" in report.owner_warning
    assert len(report.owner_warning) < 300
