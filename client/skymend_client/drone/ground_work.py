"""The settings of what a drone does between flights: training with its fleet, inspecting footage and planning."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from skymend_client.state.home import DroneHome, DroneSettings
from skymend_common.utils.errors import InputError

_MEMORY_MARGIN_MB = 500
"""The hard limit is this far above `memory_mb`, at which training stops by itself."""


class GroundWork(BaseModel):
    """Every path is absolute, since a child process receives these settings."""

    model_config = ConfigDict(frozen=True)

    home: Path
    output_directory: Path
    footage_directory: Path | None = None
    log_directory: Path | None = None
    no_fly_files: tuple[Path, ...] = ()
    own_model_file: Path | None = None
    """Replaces the fleet's model."""
    labelled_directories: tuple[Path, ...] = ()
    """Saved in the settings if the drone joins a fleet while it runs."""
    threads: int | None = None
    memory_mb: int | None = None
    records_flights: bool = False
    rig_options: tuple[str, ...] = ()
    """The options of `skymend inspect` that describe the drone's own camera."""

    @property
    def model_file(self) -> Path:
        return self.own_model_file or DroneHome(self.home).model_file

    @property
    def flights_directory(self) -> Path:
        return self.output_directory / "flights"

    def get_thread_count(self) -> int:
        settings = self._load_settings()
        return settings.threads if settings else self.threads or 1

    def get_memory_limit_mb(self) -> int:
        settings = self._load_settings()
        default_mb = DroneSettings.model_fields["memory_mb"].default
        return (settings.memory_mb if settings else self.memory_mb or default_mb) + _MEMORY_MARGIN_MB

    def check_inputs(self) -> None:
        for directory in filter(None, (self.footage_directory, self.log_directory)):
            if not directory.is_dir():
                raise InputError(
                    f"{directory} is not a directory: create it, even if it is still empty",
                    code="drone_input_not_directory",
                )
        if self.own_model_file and not self.own_model_file.is_file():
            raise InputError(f"--model {self.own_model_file} is not a file: give a model", code="drone_model_not_found")
        for path in self.no_fly_files:
            from skymend_client.waypoints.targets import read_no_fly

            read_no_fly(path)

    def _load_settings(self) -> DroneSettings | None:
        with suppress(InputError):
            return DroneHome(self.home).settings
        return None
