import json
import shlex
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect

from skymend.demonstration.entry_point import demo
from skymend_common.utils.errors import InputError
from tests.support.browser import TABLET_VIEWPORT, has_horizontal_overflow
from tests.support.errors import raises_error


def test_demo_reports_defects_and_marks_data_as_generated(skymend, page, tmp_path):
    output_directory = tmp_path / "my demo"
    summary = json.loads(skymend("demo", "--out", output_directory, "--json").stdout)
    assert summary["found"] >= 0.9 * summary["known_defects"]
    assert summary["false_alarms"] <= 3
    assert "generated" in (output_directory / "flight" / "report.html").read_text()

    page.goto((output_directory / "report.html").as_uri())
    expect(page.get_by_text("All of this data is generated")).to_be_visible()
    expect(page.locator("svg .route")).to_have_count(2)
    expect(page.locator("svg .stop")).to_have_count(5)
    expect(page.locator("svg .false")).to_have_count(summary["false_alarms"])
    for url in page.locator("a").evaluate_all("links => links.map(link => link.href)"):
        assert (output_directory / unquote(urlsplit(url).path)).is_file()
    page.set_viewport_size(TABLET_VIEWPORT)
    assert not has_horizontal_overflow(page)
    assert "solar" in skymend(*shlex.split(page.get_by_text("skymend predict").inner_text())[1:]).stdout


@pytest.mark.parametrize(
    ("user_file", "code"),
    [("town.model", "demo_output_has_user_files"), ("flight/review.jsonl", "demo_output_has_review")],
)
def test_demo_preserves_user_files(tmp_path, user_file, code):
    (tmp_path / "flight").mkdir()
    (tmp_path / user_file).write_text("user content")
    with raises_error(code, error_type=InputError):
        demo(tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["user content"]
