"""The console's HTTP interface. Every route calls `Operator`, so the audit trail records the page's actions."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, FastAPI
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from skymend_common.secure_aggregation.cohort_sizes import MIN_COHORT_SIZE
from skymend_common.utils.database import get_utc_timestamp
from skymend_common.utils.errors import FleetError
from skymend_common.web.serving import create_page_app
from skymend_server.console import curves
from skymend_server.operator.client import Operator

MAX_AUDIT_EVENTS = 500
_TEMPLATE_PATH = Path(__file__).with_name("static") / "console.html"
_Name = Annotated[str, Body(embed=True, max_length=200)]
_Number = Annotated[int, Field(ge=1, le=1 << 31)]


def create_console_app(operator: Operator) -> FastAPI:
    app = create_page_app(_TEMPLATE_PATH, min_cohort_size=MIN_COHORT_SIZE, max_events=MAX_AUDIT_EVENTS)

    @app.get("/api/state")
    def get_state(edition: str = "", view: str = "") -> Response:
        try:
            return JSONResponse(_build_state(operator, edition, view))
        except FleetError as error:  # The page displays an unreachable server as a state, and keeps polling.
            return JSONResponse({"down": str(error)})

    @app.post("/api/train")
    def start_training() -> None:
        operator.train()

    @app.post("/api/invite")
    def invite_drone(name: _Name, hours: Annotated[float, Body()] = 72) -> str:
        return operator.invite(name, hours)

    @app.post("/api/revoke")
    def revoke_drone(name: _Name, fingerprint: Annotated[str, Body(max_length=200)]) -> None:
        """`fingerprint` is the one that the page showed, so a drone that has joined since is not revoked."""
        operator.revoke(name, fingerprint)

    @app.post("/api/cancel")
    def cancel_run() -> str:
        return operator.cancel_run()

    @app.post("/api/objects")
    def add_object(name: _Name) -> list[str]:
        return operator.add_object(name)

    @app.post("/api/accept")
    def accept_batch(batch: Annotated[_Number, Body(embed=True)]) -> None:
        operator.accept_batch(batch)

    @app.post("/api/drop")
    def drop_batch(batch: Annotated[_Number, Body(embed=True)]) -> None:
        operator.drop_batch(batch)

    @app.post("/api/rollback")
    def roll_back_model(version: Annotated[_Number, Body(embed=True)]) -> int:
        """`version` is required, which makes the request idempotent across tabs and repeated clicks."""
        return operator.rollback(version)

    @app.get("/api/models/{version}")
    def export_model(version: _Number) -> Response:
        with tempfile.TemporaryDirectory() as directory:
            operator.export(path := Path(directory) / "model", version)
            headers = {"Content-Disposition": f'attachment; filename="fleet-{version}.model"'}
            return Response(path.read_bytes(), headers=headers, media_type="application/octet-stream")

    return app


def _build_state(operator: Operator, cached_edition: str, view: str) -> dict[str, Any]:
    """Return the server's status. The models are omitted if `cached_edition`, the page's cache key, is current.

    The batches and the audit events are included only for the `view` that displays them.
    """
    state = operator.status()
    training = state["training"]
    training["curves"] = curves.convert_run_curves(training["curves"])
    state["now"] = get_utc_timestamp()
    state["edition"] = f"{state['current_model']} {training['run']} {training['state']} {training['requests']}"
    if state["edition"] != cached_edition:
        state["models"] = list(map(_serialize_model, operator.models()))
    if view == "batches":
        state["batches"] = operator.list_batches()
    if view == "activity":
        state["events"] = operator.audit(MAX_AUDIT_EVENTS)
    return state


def _serialize_model(record: dict[str, Any]) -> dict[str, Any]:
    """Replace the metrics of a model `record` with the two that the page displays."""
    metrics = record.pop("metrics")
    return record | {
        "pictures": metrics.get("pictures", {}),
        "curves": curves.convert_model_curves(metrics.get("curves", {})),
    }
