"""`server.toml` while the server runs: reloaded when it changes, and edited without losing its comments."""

import logging
import threading
from pathlib import Path
from typing import Any

from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError
from skymend_common.utils.text_files import read_small_text
from skymend_server.state.settings import ServerSettings, read_settings, validate_settings

log = logging.getLogger(__name__)


class SettingsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.lock = threading.RLock()
        self._file_signature = self._get_file_signature()
        self._settings = read_settings(path)

    def get_settings(self) -> ServerSettings:
        """Return the file's settings, or the last valid ones while the file is missing or invalid."""
        with self.lock:
            if (file_signature := self._get_file_signature()) != self._file_signature:
                self._file_signature = file_signature
                try:
                    self._settings = read_settings(self._path)
                except (InputError, OSError) as error:
                    log.warning("the previous settings stay in effect: %s", error)
            return self._settings

    def update_settings(self, **changes: Any) -> ServerSettings:
        """Validate `changes` and write them to the file. Its other lines and its permissions are kept."""
        import tomlkit

        with self.lock:
            values = read_settings(self._path).model_dump() | changes
            normalized_values = validate_settings(values, self._path).model_dump(mode="json")
            document = tomlkit.parse(read_small_text(self._path))
            document.update({name: normalized_values[name] for name in changes if name in document})
            new_lines = tomlkit.dumps({name: normalized_values[name] for name in changes if name not in document})
            write_atomic(self._path, new_lines + tomlkit.dumps(document), self._path.stat().st_mode & 0o777)
            return self.get_settings()

    def _get_file_signature(self) -> tuple[int, ...]:
        try:
            stat = self._path.stat()
        except OSError:
            return ()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns
