from tests.support.api_reference import REFERENCE_PATH, render_api_reference


def test_api_reference_is_current():
    assert REFERENCE_PATH.read_text() == render_api_reference(), "regenerate the page with `make api-reference`"
