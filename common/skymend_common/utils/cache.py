"""The cache directory, for data that can be recomputed, such as exported backbones and image features."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of `SKYMEND_CACHE` or of the user's cache, creating it with mode 0o700."""
    directory = Path(os.environ.get("SKYMEND_CACHE") or platformdirs.user_cache_path("skymend")) / name
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory
