"""The review page's HTTP interface. No route serves a file outside the directories that the user selected."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import JSONResponse, Response

from skymend_client.review.session import ReviewSession
from skymend_client.review.web import defects, frames, missions, surfaces, tiles
from skymend_common.web.serving import create_page_app

_TEMPLATE_PATH = Path(__file__).with_name("static") / "review.html"


def create_review_app(session: ReviewSession) -> FastAPI:
    app = create_page_app(_TEMPLATE_PATH, name=session.source.resolve().name)

    @app.get("/api/state")
    def get_state() -> Response:
        return JSONResponse(session.get_state())

    @app.post("/api/learn")
    def start_training() -> None:
        session.start_training()

    @app.post("/api/inspect")
    def start_inspection() -> None:
        session.start_inspection()

    for module in (defects, frames, missions, surfaces, tiles):
        module.add_routes(app, session)
    return app
