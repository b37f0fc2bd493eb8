"""Create a directory atomically, and extract archives within size limits."""

import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from skymend_common.utils.errors import InputError

MAX_ARCHIVE_BYTES = 100 << 30
MAX_ARCHIVE_FILES = 1_000_000


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a hidden directory that is renamed to `path` if the block succeeds. `path` must be absent or empty."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(
            f"{path} already exists, and is never overwritten: give a new directory (train takes several)",
            code="output_not_empty",
        )
    path = path.resolve()
    staging_directory = path.with_name(f".{path.name}-{secrets.token_hex(4)}")
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        if path.exists():
            path.rmdir()
        staging_directory.rename(path)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def extract_archive(archive_path: Path, output_directory: Path, display_name: object) -> None:
    """Extract a zip archive, which errors call `display_name`.

    `zipfile` confines every member to `output_directory`, and reads no more of it than its declared size.
    """
    try:
        with zipfile.ZipFile(archive_path) as archive:
            total_bytes = sum(member.file_size for member in archive.infolist())
            if total_bytes > MAX_ARCHIVE_BYTES or len(archive.infolist()) > MAX_ARCHIVE_FILES:
                raise InputError(
                    f"{display_name} holds over 100 GB or a million files: export the data set in parts",
                    code="archive_too_large",
                )
            if total_bytes > shutil.disk_usage(output_directory).free:
                raise InputError(
                    f"{display_name} extracts to {total_bytes / 1e9:.1f} GB, which does not fit: free some space",
                    code="archive_no_disk_space",
                )
            archive.extractall(output_directory)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"{display_name} is not a readable zip archive ({error}): download it again", code="archive_unreadable"
        ) from error
