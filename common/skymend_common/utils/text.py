"""Decoding of text files that users edit and save in an encoding of their editor's choice."""

import os
import re
from pathlib import Path

from skymend_common.utils.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "latin_1"]
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def decode_text(content: bytes, name: object = "the file") -> str:
    """Decode `content` as UTF-8, as UTF-16 or UTF-32 with a byte order mark, or as Latin-1.

    The byte order mark is removed and line endings are preserved. Content that is plausible in none of the encodings
    raises an `InputError`, which calls it `name`.
    """
    import charset_normalizer

    match = charset_normalizer.from_bytes(content, threshold=1, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise InputError(
            f"{name} is not text in UTF-8, UTF-16, UTF-32 or Latin-1: check that it is the right file, "
            "and save it as UTF-8",
            code="text_encoding_unknown",
        )
    return str(match)


def decode_file_name(text: str) -> str:
    """Return `text` with the bytes of a file name that are not UTF-8, which Python escapes, decoded as Latin-1."""
    return _ESCAPED_BYTE.sub(lambda match: chr(ord(match[0]) - 0xDC00), text)


def locate_decoded_path(directory: Path, decoded_path: str) -> Path:
    """Return the path, relative to `directory`, that `decode_file_name` turned into `decoded_path`."""
    for part in Path(decoded_path).parts:
        directory /= part
        if not (part.isascii() or directory.exists()):
            latin_1_path = directory.with_name(os.fsdecode(part.encode("latin-1", "backslashreplace")))
            directory = latin_1_path if latin_1_path.exists() else directory
    return directory
