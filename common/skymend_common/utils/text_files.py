"""Read and validate the small text files that users edit or exchange: settings and invitations."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ValidationError

from skymend_common.utils.errors import InputError
from skymend_common.utils.text import decode_text

MAX_TEXT_FILE_BYTES = 1 << 20


def read_small_text(path: Path) -> str:
    """Read `path` with `decode_text`, which also accepts the UTF-16 that `>` writes in Windows PowerShell."""
    with path.open("rb") as file:
        content = file.read(MAX_TEXT_FILE_BYTES + 1)
    if len(content) > MAX_TEXT_FILE_BYTES:
        raise InputError(
            f"{path} is over {MAX_TEXT_FILE_BYTES >> 20} MB, too large for settings or an invitation: check it",
            code="text_file_too_large",
        )
    return decode_text(content, path)


def _validate_address(address: str) -> str:
    match = re.fullmatch(r"[^/\s]+:(\d{1,5})", address.strip(), re.ASCII)
    if not match or int(match[1]) > 65535:
        raise ValueError("write it as HOST:PORT, such as fleet.example.org:7443")
    return match[0]


Address = Annotated[str, AfterValidator(_validate_address)]


def format_validation_error(error: ValidationError) -> str:
    """Return one line that names the first invalid setting in `error`, and the reason."""
    details = error.errors()[0]
    reason = "no such setting" if details["type"] == "extra_forbidden" else details["msg"].removeprefix("Value error, ")
    return f"correct {details['loc'][0]}: {reason}"
