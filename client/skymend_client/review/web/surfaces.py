"""HTTP routes of the view that labels surfaces by clicking."""

from typing import Any

import cv2
from fastapi import FastAPI
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field

from skymend_client.imaging.images import fit_size, read_image_size
from skymend_client.inference.surfaces import find_best_classes
from skymend_client.review.click_store import Click
from skymend_client.review.session import ReviewSession
from skymend_client.review.surface_labelling import Query
from skymend_client.review.web.images import format_png_uri

_OVERLAY_SIDE_PX = 800
_ClickRow = tuple[str, int, int]


class _ClickRequest(BaseModel):
    added: list[_ClickRow] = Field([], alias="add", max_length=16)
    removed: list[_ClickRow] = Field([], alias="remove", max_length=16)
    skipped: tuple[int, int] | None = Field(None, alias="skip")
    """The position of a question that has no answer."""
    follow: bool = False
    """Whether to respond with the frame that holds the best question."""


def add_routes(app: FastAPI, session: ReviewSession) -> None:
    def serialize_frame(index: int, follow: bool) -> dict[str, Any]:
        labeller = session.get_surface_labeller()
        query = labeller.choose_query(None if follow else index)
        frame = session.get_frame(query.frame_index)
        overlay = labeller.compute_overlay(query.frame_index)
        size = read_image_size(frame.path)
        classes_uri = None
        if overlay.probabilities is not None:
            classes = find_best_classes(overlay.probabilities, fit_size(size, _OVERLAY_SIDE_PX))
            classes_uri = format_png_uri(cv2.imencode(".png", classes)[1].tobytes())
        return {
            "index": query.frame_index,
            "count": len(session.frames),
            "name": frame.name,
            "size": size,
            "objects": overlay.objects,
            "classes": classes_uri,
            "clicks": overlay.clicks,
            "question": [query.x, query.y],
        }

    @app.get("/api/surfaces/{index}")
    def get_surfaces(index: int) -> Response:
        """`classes` is a grey PNG of indices into `objects`. Any other value is unknown."""
        session.get_frame(index)
        response = JSONResponse(serialize_frame(index, follow=False))
        session.embedding_job.start_task("Reading frames", session.get_surface_labeller().embed_pool)
        return response

    @app.post("/api/surfaces/{index}")
    def change_clicks(index: int, request: _ClickRequest) -> Response:
        session.get_frame(index)
        labeller = session.get_surface_labeller()
        added = [Click(session.labels.validate_object_name(name), x, y) for name, x, y in request.added]
        if added or request.removed:
            labeller.change_clicks(index, added, [Click(*row) for row in request.removed])
        if request.skipped:
            labeller.skip_query(Query(index, *request.skipped))
        return JSONResponse(serialize_frame(index, request.follow))
