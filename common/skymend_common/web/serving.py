"""Serve a page to one user: on loopback, with token authentication, and rejecting cross-origin requests."""

import secrets
import socket
import threading
import time
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skymend_common.utils.errors import InputError, SetupError, SkymendError
from skymend_common.web.rendering import ASSETS_DIRECTORY, render_template

MAX_BODY_BYTES = 16 * 2**20
_LOOPBACK_HOSTS = "127.0.0.1", "localhost"
_PUBLIC_PREFIXES = "/assets/", "/static/"
"""Skymend's own scripts and styles, which contain no user data and need no token."""
_SECURITY_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; connect-src 'self'; "
        b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


def create_page_app(template: Path, **values: object) -> FastAPI:
    """Create an app that serves `template` at /, its directory under /static, and the shared assets under /assets.

    `values` are the template's variables. An error that the user can correct is returned as {"detail": message,
    "code": code}.
    """
    app = FastAPI(openapi_url=None)
    app.mount("/assets", StaticFiles(directory=ASSETS_DIRECTORY))
    app.mount("/static", StaticFiles(directory=template.parent))
    html = render_template(template, **values)
    app.get("/")(lambda: HTMLResponse(html))

    @app.exception_handler(SkymendError)
    @app.exception_handler(OSError)
    def handle_user_error(request: Request, error: Exception) -> Response:
        return _create_error_response(400, error.code if isinstance(error, SkymendError) else "file_error", str(error))

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        details = error.errors()[0]
        return _create_error_response(422, "request_invalid", f"{details['loc'][-1]}: {details['msg']}")

    @app.exception_handler(HTTPException)
    def handle_http_error(request: Request, error: HTTPException) -> Response:
        code = f"request_{HTTPStatus(error.status_code).name.lower()}"
        return _create_error_response(error.status_code, code, error.detail)

    return app


class AccessGuard:
    """ASGI middleware that rejects a request with a foreign Host or Origin, no valid token, or an oversized body."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.token = secrets.token_urlsafe(24)
        self.tickets: set[str] = set()
        """One-time tickets, each of which can be exchanged for the token."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = list(message.get("headers", []))
                if all(name != b"cache-control" for name, _ in headers):
                    headers.append((b"cache-control", b"no-store"))
                message["headers"] = headers + _SECURITY_HEADERS
            await send(message)

        handler = self._intercept_request(Request(scope)) or self.app
        await handler(scope, receive, send_with_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        host = request.headers.get("host", "")
        hostname, _, port = host.partition(":")
        if hostname not in _LOOPBACK_HOSTS or not (port or "80").isdecimal():
            return _create_error_response(
                403, "request_host_forbidden", "The Host header must be 127.0.0.1 or localhost"
            )
        if request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return _create_error_response(403, "request_origin_forbidden", "Cross-origin requests are not allowed")
        if (ticket := request.query_params.get("ticket")) in self.tickets:
            self.tickets.remove(ticket)
            return RedirectResponse(f"/?token={self.token}", 303)
        token = request.query_params.get("token") or request.headers.get("authorization", "").removeprefix("Bearer ")
        if not request.scope["path"].startswith(_PUBLIC_PREFIXES) and not secrets.compare_digest(
            token.encode(), self.token.encode()
        ):
            return _create_error_response(
                401,
                "request_token_invalid",
                "The token is missing or out of date: open the whole address that the command printed",
            )
        if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return _create_error_response(
                413,
                "request_too_large",
                f"A request must have a Content-Length of at most {MAX_BODY_BYTES // 2**20} MB",
            )
        return None


@dataclass(frozen=True)
class ServedPage:
    """A page that is being served on 127.0.0.1."""

    origin: str
    guard: AccessGuard

    @property
    def address(self) -> str:
        """The URL of the page, including its access token."""
        return f"{self.origin}/?token={self.guard.token}"

    def open_browser(self) -> None:
        """Open the page with a one-time ticket, because other local users can read the browser's command line."""
        ticket = secrets.token_urlsafe(24)
        self.guard.tickets.add(ticket)
        threading.Thread(target=webbrowser.open, args=(f"{self.origin}/?ticket={ticket}",), daemon=True).start()


@contextmanager
def serve_app(app: ASGIApp, port: int = 0) -> Iterator[ServedPage]:
    """Serve `app` behind an `AccessGuard` on 127.0.0.1, in a thread, while the block runs. `port` 0 is a free port."""
    try:
        listener = socket.create_server((_LOOPBACK_HOSTS[0], port))
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Port {port} cannot be used ({error}): choose another, or 0 for a free one", code="page_port_unavailable"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    guard = AccessGuard(app)
    config = uvicorn.Config(
        guard,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        timeout_graceful_shutdown=3,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="page", daemon=True)
    with listener:
        thread.start()
        while not server.started:
            if not thread.is_alive():
                raise SetupError(
                    "The page's server did not start: see the error above", code="page_server_start_failed"
                )
            time.sleep(0.005)
        try:
            yield ServedPage(f"http://{_LOOPBACK_HOSTS[0]}:{listener.getsockname()[1]}", guard)
        finally:
            server.should_exit = True
            thread.join()


def _create_error_response(status_code: int, code: str, message: str) -> Response:
    return JSONResponse({"detail": message, "code": code}, status_code)
