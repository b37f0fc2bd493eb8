"""Headless Chromium for page tests. This pytest plugin provides the fixtures `chromium` and `page`."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

LAPTOP_VIEWPORT = {"width": 1366, "height": 768}
TABLET_VIEWPORT = {"width": 820, "height": 1180}
TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def launch_chromium():
    """Yield a browser that resolves no host name but loopback."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "the page tests need Chromium on PATH: install Debian's chromium package"
    arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost", "--disable-gpu"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=arguments)


@contextmanager
def open_monitored_page(browser, viewport=LAPTOP_VIEWPORT):
    """Yield a page, and fail on exit if any tab logged an error or sent a request to an external host.

    `page.errors` lists these, so that a test that provokes an error can assert on it and clear it.
    """
    errors = []

    def check_request(request):
        url = urlsplit(request.url)
        if url.scheme not in ("data", "blob", "file") and url.hostname not in ("127.0.0.1", "localhost"):
            errors.append(f"external request: {request.url}")

    with browser.new_context(viewport=viewport) as context:
        context.set_default_timeout(TIMEOUT_MS)
        context.on("request", check_request)
        context.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        context.on("weberror", lambda error: errors.append(str(error.error)))
        page = context.new_page()
        page.errors = errors
        yield page
        assert not errors, errors


@pytest.fixture(scope="module")
def chromium():
    """Module-scoped, because a thread can run only one Playwright instance at a time."""
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(chromium):
    with open_monitored_page(chromium) as page:
        yield page


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")
