"""Atomic file writes: readers see either the previous content or the complete new content."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from skymend_common.utils.errors import InputError


@contextmanager
def atomic_path(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield an empty hidden file with the suffix of `path` and the permissions `mode`.

    If the block succeeds, the file is synced and renamed to `path`. An `OSError` about it names `path` instead.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory: give the name of a file to write", code="output_is_directory")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(6)}{path.suffix}")
    try:
        temporary_path.touch(mode, exist_ok=False)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes | str, mode: int = 0o666) -> None:
    """Replace `path` with `content` atomically. A string is encoded as UTF-8."""
    with atomic_path(path, mode) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
