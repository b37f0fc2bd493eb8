"""Named byte strings in one reproducible, checksummed zip archive."""

import io
import zipfile
import zlib
from collections.abc import Mapping

MAX_ARCHIVE_BYTES = 2_000_000_000
CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, NotImplementedError, TypeError, ValueError)
"""The exceptions raised on reading a truncated, corrupt or unrelated archive and its members."""


def pack_archive(members: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def unpack_archive(content: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_ARCHIVE_BYTES:
            raise ValueError("the archive unpacks to more than 2 GB")
        return {name: archive.read(name) for name in archive.namelist()}
