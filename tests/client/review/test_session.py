import httpx
import pytest

from skymend.api.review import review
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error


@pytest.mark.parametrize(
    ("source", "labels", "options", "code", "value"),
    [
        ("absent", "labels", {}, "review_source_missing", "absent"),
        ("empty", "labels", {}, "review_source_empty", "empty"),
        ("photos", "photos", {}, "review_source_in_labels", "--labels"),
        ("photos", "photos/a.jpg", {}, "review_labels_not_directory", "a.jpg"),
        ("photos", "labels", {"route": "empty"}, "review_route_missing", "route.geojson"),
        ("photos", "labels", {"log": "a.srt"}, "review_log_needs_video", "--log"),
        ("photos", "labels", {"tile_m": -1}, "option_out_of_range", "--tile-m"),
        ("photos", "labels", {"model": "absent.model"}, "review_model_missing", "absent.model"),
    ],
)
def test_review_rejects_invalid_arguments_before_writing(tmp_path, monkeypatch, source, labels, options, code, value):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "a.jpg").touch()
    with raises_error(code, value, error_type=InputError), review(source, labels, **options):
        pass
    assert not (tmp_path / "labels").exists()


@pytest.mark.parametrize("other_labels", ["labels", "other labels"])
def test_review_rejects_concurrent_session(painted_flight, label_directory, other_labels):
    with (
        review(painted_flight, label_directory),
        raises_error("review_already_running", painted_flight, error_type=InputError),
        review(painted_flight, label_directory.with_name(other_labels)),
    ):
        pass


def test_http_errors_have_codes(painted_flight, label_directory):
    cases = [
        ("/api/defects/D9999", None, 400, "review_unknown_defect"),
        ("/api/absent", None, 404, "request_not_found"),
        ("/api/learn", None, 405, "request_method_not_allowed"),
        ("/api/learn", {}, 400, "review_too_few_labels"),
        ("/api/inspect", {}, 400, "review_no_new_model"),
        ("/api/surfaces/0", None, 400, "review_model_missing"),
        ("/api/tiles/next", {"size": 1}, 400, "review_no_tiles"),
        ("/api/outlines", {"frame": 0}, 422, "request_invalid"),
        ("/api/outlines", {"frame": -1, "point": [1, 1]}, 400, "review_unknown_frame"),
        ("/api/outlines", {"frame": 0, "point": [1e6, 1]}, 400, "review_click_outside"),
        ("/api/outlines", {"frame": 0, "point": [1, 1], "runs": [5, 2]}, 400, "review_mask_invalid"),
    ]
    with review(painted_flight, label_directory) as page, httpx.Client(base_url=page.origin, trust_env=False) as client:
        assert client.get("/api/state").json()["code"] == "request_token_invalid"
        client.headers["Authorization"] = f"Bearer {page.guard.token}"
        for path, body, status, code in cases:
            response = client.get(path) if body is None else client.post(path, json=body)
            assert (response.status_code, response.json()["code"]) == (status, code)
