"""HTTP routes of the views that correct an inspection.

The page's map has y up. It shows the ground if any frame is georeferenced, and otherwise the mosaic plane.
"""

from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Body, FastAPI
from fastapi.responses import FileResponse, JSONResponse, Response
from pydantic import Base64Bytes, BaseModel, Field

from skymend_client.inspection.corrections import compute_footprint
from skymend_client.inspection.outputs.mosaic import get_or_create_mosaic
from skymend_client.inspection.outputs.publish import OUTPUT_FILES
from skymend_client.inspection.results.quantities.severity import get_damage_types
from skymend_client.inspection.results.record import Defect, Severity
from skymend_client.review.defects import DefectEdit, DefectReview, Verdict, get_centres
from skymend_client.review.session import ReviewSession
from skymend_client.review.web.images import decode_mask
from skymend_common.utils.errors import InputError

_DEFECT_FIELDS = {"id", "object", "grade", "damage_ratio", "confidence", "sightings", "outlined", "suspected"}
_DEFECT_FIELDS |= {"damage_type", "severity", "reviewed_type", "reviewed_severity", "asset_id"}


class _EditRequest(BaseModel):
    revision: str
    verdict: Verdict | None = None
    object: str | None = None
    grade: int | None = Field(None, ge=1, le=4)
    damage_type: str | None = None
    severity: Severity | Literal[""] | None = None
    mask: Base64Bytes | None = None


def add_routes(app: FastAPI, session: ReviewSession) -> None:
    @app.get("/api/defects")
    def list_defects() -> Response:
        review = session.require_defects()
        version = review.version
        defects = review.list_defects()
        rows = [
            [defect.id, position, defect.grade, review.get_status(defect)]
            for defect, position in zip(defects, _get_positions(review, defects), strict=True)
        ]
        path_m = review.original_inspection.path_m
        return JSONResponse({"version": version, "located": _is_georeferenced(review), "path": path_m, "defects": rows})

    @app.get("/api/defects/{defect_id}")
    def get_defect(defect_id: str) -> Response:
        return JSONResponse(_serialize_defect(session.require_defects(), defect_id))

    @app.post("/api/defects/{defect_id}")
    def edit_defect(defect_id: str, request: _EditRequest) -> Response:
        review = session.require_defects()
        mask = None
        if request.mask is not None and (defect := review.get_state(defect_id).defect):
            mask = decode_mask(request.mask, review.get_editing_image(defect).image.size)
        edit = DefectEdit(request.verdict, request.object, request.grade, request.damage_type, request.severity, mask)
        added_ids = review.edit_defect(defect_id, request.revision, edit)
        return create_edit_response(review, [defect_id, *(added_ids or ())], added_ids is not None)

    @app.post("/api/defects/{defect_id}/undo")
    def undo_edit(defect_id: str, revision: Annotated[str, Body(embed=True)]) -> Response:
        review = session.require_defects()
        return create_edit_response(review, [defect_id], review.undo_edit(defect_id, revision))

    @app.get("/api/damage-types")
    def list_damage_types(object: str) -> Response:
        defects = session.require_defects().list_defects()
        used_types = sorted({d.reviewed_type or d.learned_type or "" for d in defects if d.object == object} - {""})
        return JSONResponse(list(dict.fromkeys([*get_damage_types(object), *used_types])))

    @app.get("/defects/{defect_id}")
    def get_thumbnail(defect_id: str) -> Response:
        defect = session.require_defects().get_state(defect_id).defect
        return get_media(defect.picture.path if defect else "")

    @app.get("/media/{name:path}")
    def get_media(name: str) -> Response:
        path = session.require_defects().resolve_media_path(name)
        return FileResponse(path, media_type="image/png" if path.suffix == ".png" else "image/jpeg")

    @app.get("/api/backdrop")
    def get_mosaic() -> Response:
        review = session.require_defects()
        mosaic = get_or_create_mosaic(review.directory, review.original_inspection)
        if not mosaic or mosaic.is_georeferenced != _is_georeferenced(review):
            return JSONResponse(None)
        corners = np.reshape(mosaic.bounds, (2, 2)) * (1, 1 if mosaic.is_georeferenced else -1)
        return JSONResponse({"path": mosaic.path, "corners": corners.tolist()})

    @app.get("/exports/{name}")
    def download_export(name: str) -> Response:
        path = session.require_defects().directory / name
        session.publisher.flush_outputs()
        if name not in OUTPUT_FILES or not path.is_file() or path.is_symlink():
            raise InputError(f"{name} is not among this inspection's exports", code="review_unknown_export")
        return FileResponse(path, filename=name)


def create_edit_response(review: DefectReview, defect_ids: list[str], is_saved: bool) -> Response:
    """Describe the edited defect, which is the first of `defect_ids`, and the others that the edit added."""
    defect, *added = (_serialize_defect(review, defect_id) for defect_id in defect_ids)
    return JSONResponse({"saved": is_saved, "defect": defect, "added": added, "version": review.version})


def _is_georeferenced(review: DefectReview) -> bool:
    inspection = review.original_inspection
    return any(view.located for view in inspection.views) or any(defect.located for defect in inspection.defects)


def _get_positions(review: DefectReview, defects: list[Defect]) -> list[list[float] | None]:
    """Return the map position of each defect, or None if it is not on the map's plane."""
    is_georeferenced = _is_georeferenced(review)
    points = (get_centres(defects) * (1, 1 if is_georeferenced else -1)).round(2).tolist()
    return [
        point if defect.located == is_georeferenced else None for defect, point in zip(defects, points, strict=True)
    ]


def _serialize_defect(review: DefectReview, defect_id: str) -> dict[str, Any] | None:
    state = review.get_state(defect_id)
    if state.defect is None:
        return None
    editing_image = review.get_editing_image(state.defect)
    image = editing_image.image
    defect = review.measure_defect(state.defect)
    return {
        **defect.model_dump(include=_DEFECT_FIELDS),
        "review": review.get_status(defect),
        "area_m2": defect.area_m2,
        "length_m": defect.length_m,
        "width_m": defect.width_m,
        "pixel_m2": compute_footprint(image).area * defect.slope_factor / np.prod(image.size)
        if image.located
        else None,
        "at": _get_positions(review, [defect])[0],
        "picture": image.path,
        "mask": editing_image.mask_path,
        "size": image.size,
        "label": state.label and state.label._asdict(),
        "revision": state.revision,
    }
