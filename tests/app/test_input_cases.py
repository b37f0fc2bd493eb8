"""Small generated inputs, each with a trait of a public bug report or a real file, run through the commands.

`input_cases/expected.json` gives each one's source, command and right values. Of `any_of`, the first entry is required.
"""

import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from skymend.cli.main import app
from skymend_client.geometry import homography
from skymend_client.geometry.geodesy import LocalFrame
from tests.support.painted_scenes import read_csv_rows

CASE_DIRECTORY = Path(__file__).parent / "input_cases"
CASES = json.loads((CASE_DIRECTORY / "expected.json").read_text())


def measure_view_error_m(output_directory, lat, lon):
    """Return the distance from the middle of the inspection's first view to `lat`, `lon`."""
    inspection = json.loads((output_directory / "inspection.json").read_text())
    view = inspection["views"][0]
    centre = homography.transform_points(np.reshape(view["to_plane"], (3, 3)), np.array([view["size"]]) / 2)
    return np.linalg.norm(centre - LocalFrame(*inspection["origin"][::-1]).to_metres(lat, lon))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_input_case_gives_expected_values(case, request, tmp_path, monkeypatch, caplog):
    output_directory = tmp_path / "out"
    placeholders = {"OUT": output_directory}
    if "MODEL" in case["command"]:
        placeholders["MODEL"] = request.getfixturevalue("town_model")
    if "map" in case["command"]:
        pytest.importorskip("pycolmap")
    monkeypatch.chdir(CASE_DIRECTORY / case["kind"])
    monkeypatch.setattr("skymend.cli.main.log_warnings_to_stderr", lambda: None)
    with caplog.at_level(logging.WARNING):
        arguments = [str(placeholders.get(word, word)) for word in case["command"]]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    printed = json.loads(result.stdout)
    expected = case["expected"].get("any_of", [case["expected"]])[0]
    for key, value in expected.get("json", {}).items():
        assert printed[key] == pytest.approx(value, abs=1e-5 if key == "bbox" else 0.1)
    assert set(expected.get("fields", ())) <= set(printed.get("fields", ()))
    assert re.search(expected.get("says", ""), f"{caplog.text} {printed.get('notes')}", re.IGNORECASE)
    if "view_centre" in expected:
        assert measure_view_error_m(output_directory, *expected["view_centre"]) < expected["within_m"]
    if "seen_m2_at_least" in expected:
        assert float(read_csv_rows(output_directory / "regions.csv")[0]["seen_m2"]) >= expected["seen_m2_at_least"]
    if "mask_bounds" in expected:
        with Image.open(min(output_directory.rglob("*.mask.png"))) as mask:
            assert mask.getbbox() == pytest.approx(expected["mask_bounds"], abs=2)
