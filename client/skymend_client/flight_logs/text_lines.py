"""Normalized lines of text logs and tables, which spreadsheets re-save and power failures truncate."""

import unicodedata

from skymend_common.utils.text import decode_text


def decode_lines(content: bytes, name: object = "the file") -> list[str]:
    """Decode `content` into NFKC-normalized lines, without the NUL bytes that a power failure leaves."""
    lines = decode_text(content, name).replace("\0", "").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return [line if line.isascii() else unicodedata.normalize("NFKC", line) for line in lines]


def decode_normalized_text(content: bytes, name: object = "the file") -> str:
    """Return the lines of `decode_lines` joined by line feeds."""
    return "\n".join(decode_lines(content, name))
