"""Run diagnostics on this computer, its devices and its fleet directories."""

import os
from collections.abc import Callable
from pathlib import Path

from skymend.diagnostics import machine
from skymend.diagnostics.results import Check, Checkup
from skymend_common.utils.progress import ProgressCallback, no_op_progress

__all__ = ["Checkup", "doctor"]

PathLike = str | os.PathLike[str]


def doctor(
    *,
    drone_home: PathLike | None = None,
    server_home: PathLike | None = None,
    camera: PathLike | None = None,
    mavlink: str | None = None,
    model: PathLike | None = None,
    preset: str = "fast",
    fetch: bool = False,
    progress: ProgressCallback = no_op_progress,
) -> Checkup:
    """Check the machine, the installation and each argument that is given. Failures are returned, not raised.

    It contacts only `camera`, the autopilot at `mavlink`, and the server of `drone_home` or `server_home`. With `fetch`
    it also contacts the model hub, to download the server's backbone, or otherwise that of `preset`.
    """
    checks: list[Check] = []

    def run_check(name: str, check_function: Callable[[], str]) -> bool:
        """Record the check's result, and return whether it passed."""
        progress("Checking", len(checks), None)
        checks.append(Check.from_function(name, check_function))
        return checks[-1].state != "failed"

    run_check("machine", machine.describe_system)
    run_check("memory", machine.check_memory)
    has_cache = run_check("cache", machine.check_cache)
    if not run_check("libraries", machine.check_libraries):
        return Checkup(tuple(checks))  # The remaining checks would import those libraries.
    run_check("extras", machine.check_extras)

    from skymend.diagnostics import models
    from skymend_common.model.recipe import Recipe

    if has_cache and not server_home and (fetch or not (drone_home or model)):
        run_check("backbone", lambda: models.check_cached_backbone(Recipe.preset(preset), fetch, is_required=False))
    if model:
        run_check("model", lambda: models.check_model(Path(model)))
    if camera or mavlink:
        from skymend.diagnostics import devices

        if camera:
            run_check("camera", lambda: devices.check_camera(os.fspath(camera)))
        if mavlink:
            run_check("autopilot", lambda: devices.check_autopilot(mavlink))
    if drone_home:
        from skymend.diagnostics.homes import DroneChecks

        drone = DroneChecks(Path(drone_home))
        if run_check("drone", drone.check_settings):
            run_check("drone disk", lambda: machine.check_disk(Path(drone_home)))
            run_check("drone pictures", drone.check_data_directories)
            if run_check("drone certificates", drone.check_certificates):
                run_check("drone link", drone.check_connection)
            run_check("drone backbone", drone.check_backbone)
            run_check("drone model", drone.check_model)
    if server_home:
        from skymend.diagnostics.homes import ServerChecks

        server = ServerChecks(Path(server_home))
        if run_check("server", server.check_settings):
            run_check("server disk", lambda: machine.check_disk(Path(server_home)))
            if run_check("server certificates", server.check_certificates):
                run_check("server link", server.check_connection)
            run_check("server backbone", lambda: server.check_backbone(fetch))
            run_check("server model", server.check_model)
    progress("Checking", len(checks), len(checks))
    return Checkup(tuple(checks))
