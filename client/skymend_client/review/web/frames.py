"""HTTP routes that serve whole frames, propose outlines on them, and save the damage outlined there."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated

import numpy as np
import shapely
from fastapi import BackgroundTasks, Body, FastAPI
from fastapi.responses import JSONResponse, Response
from pydantic import Base64Bytes, BaseModel, Field, FiniteFloat

from skymend_client.geometry import homography
from skymend_client.imaging.images import read_image, read_image_size
from skymend_client.inspection.corrections import compute_footprint
from skymend_client.inspection.results.record import Defect, ImageRecord
from skymend_client.review.defects import DefectReview
from skymend_client.review.outline_proposals import OutlineProposer, Shape, remove_damage
from skymend_client.review.session import ReviewSession
from skymend_client.review.web.defects import create_edit_response
from skymend_client.review.web.images import decode_mask, decode_runs, encode_runs, format_png_uri, read_as_jpeg
from skymend_common.utils.errors import InputError

_Point = tuple[FiniteFloat, FiniteFloat]


class _AddRequest(BaseModel):
    object: str
    mask: Base64Bytes


class _ProposalRequest(BaseModel):
    """One click on the frame `frame`, or on the inspection's image `picture`."""

    frame: int | None = None
    picture: str = ""
    runs: list[int] = []
    """The current mask. See `encode_runs`."""
    point: _Point
    remove: bool = False
    positive_points: list[_Point] = Field([], alias="kept", max_length=1000)
    shape: Shape = "auto"


def add_routes(app: FastAPI, session: ReviewSession) -> None:
    @lru_cache(4)
    def get_proposer(path: Path) -> OutlineProposer:
        return OutlineProposer(read_image(path))

    @app.get("/api/frames")
    def get_frame(tasks: BackgroundTasks, index: int = 0, near: str | None = None) -> Response:
        """Return the frame `index`, modulo the frame count, or the one centred closest to the defect `near`."""
        if not session.frames:
            return JSONResponse(None)
        review = session.defects
        views = review.original_inspection.views if review else ()
        if review and near and (defect := review.get_state(near).defect):
            index = _find_nearest_view(views, defect)
        index %= len(session.frames)
        frame = session.frames[index]
        view = views[index] if review else None
        mask = None if review else session.outlines.find_mask(frame)
        if frame.path.is_file():
            tasks.add_task(lambda: get_proposer(session.get_frame(index).path).prepare_clicks())
        return JSONResponse(
            {
                "index": index,
                "count": len(session.frames),
                "name": f"{frame.name} at {view.time_s:.1f} s" if view and view.time_s is not None else frame.name,
                "size": view.size if view else read_image_size(frame.path),
                "outlines": _project_outlines(view, review) if view and review else [],
                "mask": mask and format_png_uri(mask),
            }
        )

    @app.get("/frames/{index}")
    def get_frame_image(index: int) -> Response:
        return Response(read_as_jpeg(session.get_frame(index).path), media_type="image/jpeg")

    @app.post("/api/frames/{index}/defects")
    def add_defects(index: int, request: _AddRequest) -> Response:
        frame = session.get_frame(index)
        mask = decode_mask(request.mask, read_image_size(frame.path))
        if review := session.defects:
            defect_ids = review.add_defects(review.original_inspection.views[index], mask, request.object)
            return create_edit_response(review, defect_ids, True)
        revision, count = session.outlines.save_outlines(frame, mask, request.object)
        return JSONResponse({"revision": revision, "count": count})

    @app.post("/api/outlines/undo")
    def undo_outlines(revision: Annotated[str, Body(embed=True)]) -> Response:
        return JSONResponse({"saved": session.outlines.undo_edit(revision)})

    @app.post("/api/outlines")
    def propose_outline(request: _ProposalRequest) -> Response:
        """Return the request's mask, changed by its click. Nothing is saved."""
        if request.frame is None:
            path = session.require_defects().resolve_media_path(request.picture)
        else:
            path = session.get_frame(request.frame).path
        width, height = size = read_image_size(path)
        x, y = request.point
        if not (0 <= x <= width and 0 <= y <= height):
            raise InputError(
                f"a click must lie in the image's {width} x {height} px, got ({x:g}, {y:g})",
                code="review_click_outside",
            )
        mask = decode_runs(request.runs, size)
        if request.remove:
            mask = remove_damage(mask, request.point, request.positive_points)
        else:
            mask = get_proposer(path).add_damage(mask, request.point, request.shape)
        return JSONResponse({"runs": encode_runs(mask)})


def _find_nearest_view(views: tuple[ImageRecord, ...], defect: Defect) -> int:
    """Return the index of the view on the plane of `defect` whose footprint's centroid is closest to it."""
    distances = [
        compute_footprint(view).centroid.distance(defect.outline) if view.located == defect.located else np.inf
        for view in views
    ]
    return int(np.argmin(distances))


def _project_outlines(view: ImageRecord, review: DefectReview) -> list[list[list[list[float]]]]:
    """Return the rings of each listed defect that intersects `view`, in its pixel coordinates."""
    outlines = np.array(
        [
            defect.outline
            for defect in review.list_defects()
            if defect.located == view.located and review.get_status(defect) not in ("rejected", "suppressed")
        ]
    )
    plane_to_view = np.linalg.inv(np.reshape(view.to_plane, (3, 3)))
    projected_outlines = [
        homography.transform_geometry(plane_to_view, outline)
        for outline in outlines[shapely.intersects(compute_footprint(view), outlines.astype(object))]
    ]
    return [
        [shapely.get_coordinates(ring).round(1).tolist() for ring in shapely.get_rings(shapely.get_parts(outline))]
        for outline in projected_outlines
    ]
