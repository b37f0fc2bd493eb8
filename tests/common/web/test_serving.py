import queue
import webbrowser
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from skymend_common.utils.errors import InputError
from skymend_common.web.serving import MAX_BODY_BYTES, create_page_app, serve_app
from tests.support.errors import raises_error


@pytest.fixture(scope="module")
def served_page(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    (directory / "private.txt").write_text("private")
    template = directory / "static" / "index.html"
    template.parent.mkdir()
    template.write_text('{% extends "served.html" %}{% block title %}{{ name }}{% endblock %}')
    app = create_page_app(template, name="<b>roof</b>")

    @app.post("/fail")
    def raise_user_error():
        raise InputError("the cause: the hint", code="test_error")

    with serve_app(app) as page:
        yield page


def send_request(served_page, path, method="GET", **headers):
    connection = HTTPConnection(urlsplit(served_page.origin).netloc)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path.format(token=served_page.guard.token), headers=headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def test_page_escapes_values_and_sets_content_security_policy(served_page):
    assert served_page.address.startswith("http://127.0.0.1:")
    response = send_request(served_page, served_page.address.removeprefix(served_page.origin))
    assert "&lt;b&gt;roof" in response.text
    assert "script-src 'self';" in response.headers["content-security-policy"]


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/", {}, 401),
        ("/?token=wr%C3%B6ng", {}, 401),
        ("/?ticket=", {}, 401),
        ("/?token={token}", {"Host": "other.invalid"}, 403),
        ("/?token={token}", {"Host": "127.0.0.1:80@other.invalid"}, 403),
        ("/?token={token}", {"Origin": "http://other.invalid"}, 403),
        ("/?token={token}", {"Origin": "null"}, 403),
        ("/?token={token}", {"Content_Length": str(MAX_BODY_BYTES + 1)}, 413),
        ("/static/../private.txt", {}, 404),
        ("/static/%2e%2e/private.txt", {}, 404),
        ("/assets/served.js", {}, 200),
    ],
)
def test_access_guard_returns_expected_status(served_page, path, headers, status):
    assert send_request(served_page, path, **headers).status == status


def test_user_error_returns_its_message(served_page):
    response = send_request(
        served_page, "/fail", "POST", Authorization=f"Bearer {served_page.guard.token}", Origin=served_page.origin
    )
    assert (response.status, response.text) == (400, '{"detail":"the cause: the hint","code":"test_error"}')


def test_browser_ticket_is_single_use(served_page, monkeypatch):
    opened_urls = queue.Queue()
    monkeypatch.setattr(webbrowser, "open", opened_urls.put)
    served_page.open_browser()
    path = opened_urls.get(timeout=30).removeprefix(served_page.origin)
    assert served_page.guard.token not in path
    assert send_request(served_page, path).headers["location"] == f"/?token={served_page.guard.token}"
    assert send_request(served_page, path).status == 401


def test_serve_app_rejects_busy_port(served_page):
    port = urlsplit(served_page.origin).port
    with raises_error("page_port_unavailable", port, error_type=InputError), serve_app(served_page.guard, port):
        pass
