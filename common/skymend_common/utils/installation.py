"""The libraries that `make install-drone` leaves out, and what needs each."""

import sys
from pathlib import Path

from skymend_common.utils.errors import SetupError

OMITTED_LIBRARIES = {
    "torch": "training masks or the cnn preset, `bootstrap`, and `waypoints --method dense`",
    "timm": "exporting a backbone, for `train`, `simulate`, `demo` and `server init`",
    "huggingface_hub": "downloading a backbone",
    "sentencepiece": "`bootstrap`",
    "rawpy": "the pixels of DNG photos that have no JPEG beside them",
    "matplotlib": "plots, such as `track --out`",
}
"""By import name."""
DRONE_MARKER_FILE = "skymend-drone"
"""In the root of a virtual environment, it marks the drone install."""


def is_drone_install() -> bool:
    return Path(sys.prefix, DRONE_MARKER_FILE).exists()


def describe_omitted_libraries() -> str:
    return "; ".join(f"{name} ({purpose})" for name, purpose in OMITTED_LIBRARIES.items())


def explain_missing_library(error: ModuleNotFoundError) -> SetupError:
    """Return the error to show for `error`, or raise `error` if the drone install does not omit that library."""
    if (name := (error.name or "").partition(".")[0]) not in OMITTED_LIBRARIES:
        raise error
    return SetupError(
        f"this needs {name}, which `make install-drone` leaves out: run it on a computer with `make install`",
        code="library_not_in_drone_install",
    )
