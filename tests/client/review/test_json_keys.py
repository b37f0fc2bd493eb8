"""Snapshots of the JSON keys that the review server exchanges with its page."""

import time
from contextlib import contextmanager

import httpx

from skymend.api.review import review

STATE_KEYS = {"source", "views", "working", "labels", "objects", "counts", "clicks", "frames", "learning"}
LEARNING_KEYS = {"title", "missing", "advice", "result", "stage", "done", "total", "failure"}
DEFECT_KEYS = {"id", "object", "grade", "review", "damage_ratio", "confidence", "sightings", "mask", "outlined"}
DEFECT_KEYS |= {"area_m2", "at", "picture", "size", "label", "revision", "length_m", "width_m", "pixel_m2"}
DEFECT_KEYS |= {"suspected", "damage_type", "severity", "reviewed_type", "reviewed_severity", "asset_id"}


@contextmanager
def open_api(source, label_directory):
    """Yield a function that GETs a path, or POSTs a body to it, once the review of `source` has loaded."""
    with (
        review(source, label_directory) as page,
        httpx.Client(base_url=page.origin, trust_env=False, timeout=120) as client,
    ):
        client.headers["Authorization"] = f"Bearer {page.guard.token}"

        def fetch_json(path, body=None):
            response = client.get(path) if body is None else client.post(path, json=body)
            return response.raise_for_status().json()

        deadline_s = time.monotonic() + 300
        while fetch_json("/api/state")["working"]:
            assert time.monotonic() < deadline_s
            time.sleep(0.1)
        yield fetch_json


def test_inspection_json_keys_are_stable(inspection_directory, label_directory):
    with open_api(inspection_directory, label_directory) as fetch_json:
        state = fetch_json("/api/state")
        assert state.keys() == STATE_KEYS | {"inspection"}
        assert state["learning"].keys() == LEARNING_KEYS
        assert state["inspection"].keys() == {"version", "publishing", "failure", "report", "notice"}

        index = fetch_json("/api/defects")
        assert index.keys() == {"version", "located", "path", "defects"}
        defect_path = f"/api/defects/{index['defects'][0][0]}"
        response = fetch_json(defect_path, {"revision": fetch_json(defect_path)["revision"], "verdict": "confirm"})
        assert response.keys() == {"saved", "defect", "added", "version"}
        assert response["defect"].keys() == DEFECT_KEYS
        assert response["defect"]["label"].keys() == {"object", "damaged"}
        assert fetch_json("/api/frames").keys() == {"index", "count", "name", "mask", "size", "outlines"}
        assert fetch_json("/api/backdrop").keys() == {"path", "corners"}

        fetch_json("/api/route", {})
        response = fetch_json("/api/route")
        assert response.keys() == {"can_plan", "route"}
        assert response["route"].keys() == {"lines", "sorties", "missions", "notes", "visited"}
        assert response["route"]["lines"][0].keys() == {"kind", "points"}


def test_tile_json_keys_are_stable(town_data, label_directory):
    with open_api(next((town_data / "other").iterdir()), label_directory) as fetch_json:
        [tile] = fetch_json("/api/tiles/next", {"size": 8, "skip": [], "shown": [], "like": None})["tiles"]
        assert tile.keys() == {"id", "name", "picture", "label"}
        change = {"id": tile["id"], "was": None, "now": {"object": "roof", "damaged": True}}
        assert fetch_json("/api/tiles/label", {"changes": [change]}) == {"made": [change]}

        state = fetch_json("/api/state")
        assert state.keys() == STATE_KEYS | {"tiles"}
        assert state["counts"] == [{"object": "roof", "damaged": True, "count": 1}]
        assert state["tiles"].keys() == {"reading", "failure", "tile_m", "read", "labelled", "notes"}
