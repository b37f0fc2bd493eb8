"""HTTP routes of the view that shows a proposed route and serves its mission files."""

import threading
from typing import Annotated

from fastapi import Body, FastAPI
from fastapi.responses import FileResponse, JSONResponse, Response

from skymend_client.review.route import list_missions, read_route
from skymend_client.review.session import ReviewSession
from skymend_common.utils.errors import InputError


def add_routes(app: FastAPI, session: ReviewSession) -> None:
    planning_lock = threading.Lock()

    @app.get("/api/route")
    def get_route() -> Response:
        directory = session.get_route_directory()
        local_frame = session.defects.original_inspection.frame if session.defects else None
        route = read_route(directory, local_frame).to_json() if directory else None
        return JSONResponse({"can_plan": bool(session.defects), "route": route})

    @app.post("/api/route")
    def plan_revisit(replace: Annotated[bool, Body(embed=True)] = False) -> None:
        with planning_lock:
            session.plan_revisit(replace)

    @app.get("/missions/{name}")
    def download_mission(name: str) -> Response:
        directory = session.get_route_directory()
        if not directory or name not in list_missions(directory):
            raise InputError(f"There is no mission {name}: reload the page", code="review_unknown_mission")
        return FileResponse(directory / name, filename=name)
