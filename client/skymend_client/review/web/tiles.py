"""HTTP routes of the view that labels tiles."""

from pathlib import Path
from typing import Annotated

from fastapi import Body, FastAPI
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field

from skymend_client.review.session import ReviewSession
from skymend_client.review.tiles import LabelChange, TilePool
from skymend_client.review.web.images import read_as_jpeg
from skymend_common.model.labels import Label
from skymend_common.utils.errors import InputError
from skymend_common.web.rendering import encode_jpeg_data_uri

_MAX_GROUP_SIZE = 48
_GroupSize = Annotated[int, Body(ge=1, le=_MAX_GROUP_SIZE)]


class _LabelPayload(BaseModel):
    object: str
    damaged: bool | None


class _ChangePayload(BaseModel):
    key: str = Field(alias="id")
    old_label: _LabelPayload | None = Field(alias="was")
    new_label: _LabelPayload | None = Field(alias="now")


class _GroupRequest(BaseModel):
    size: int = Field(ge=1, le=_MAX_GROUP_SIZE)
    skipped_keys: list[str] = Field([], alias="skip", max_length=_MAX_GROUP_SIZE)
    displayed_keys: list[str] = Field([], alias="shown", max_length=_MAX_GROUP_SIZE)
    target_label: _LabelPayload | None = Field(None, alias="like")


def add_routes(app: FastAPI, session: ReviewSession) -> None:
    labels = session.labels

    def require_pool() -> TilePool:
        if not session.pool:
            raise InputError("Only raw footage has tiles: reload the page", code="review_no_tiles")
        return session.pool

    def create_group_response(keys: list[str], label: _LabelPayload | None = None) -> Response:
        label_json = label and label.model_dump()
        tiles = {key: require_pool().tiles[key] for key in keys}
        rows = [
            {"id": key, "name": tile.name, "picture": _encode_tile(tile.path), "label": label_json}
            for key, tile in tiles.items()
        ]
        return JSONResponse({"tiles": rows})

    def validate_label(label: _LabelPayload | None) -> Label | None:
        return Label(labels.validate_object_name(label.object), label.damaged) if label else None

    @app.post("/api/tiles/next")
    def get_next_group(request: _GroupRequest) -> Response:
        target_label = validate_label(request.target_label)
        keys = require_pool().get_next_group(
            request.size, request.skipped_keys, set(request.displayed_keys), target_label
        )
        return create_group_response(keys)

    @app.post("/api/tiles/labelled")
    def list_labelled(label: _LabelPayload, offset: Annotated[int, Body(ge=0)], size: _GroupSize) -> Response:
        keys = require_pool().list_labelled(Label(label.object, label.damaged))
        return create_group_response(keys[offset : offset + size], label)

    @app.post("/api/tiles/label")
    def label_tiles(changes: Annotated[list[_ChangePayload], Body(embed=True, max_length=_MAX_GROUP_SIZE)]) -> Response:
        validated_changes = [
            LabelChange(change.key, validate_label(change.old_label), validate_label(change.new_label))
            for change in changes
        ]
        applied_keys = {change.key for change in require_pool().apply_changes(validated_changes)}
        applied_changes = [change.model_dump(by_alias=True) for change in changes if change.key in applied_keys]
        return JSONResponse({"made": applied_changes})

    @app.post("/api/objects")
    def validate_object_name(name: Annotated[str, Body(embed=True)]) -> Response:
        return JSONResponse({"name": labels.validate_object_name(name)})


def _encode_tile(path: Path) -> str:
    """Return `path` as a data URI, which is empty if it is unreadable. This is much faster than a request per tile."""
    try:
        content = read_as_jpeg(path)
    except (InputError, OSError):
        content = b""
    return encode_jpeg_data_uri(content)
