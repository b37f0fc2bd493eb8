"""The canonical form of class names, shared by data sets, imported labels and server settings."""

import unicodedata


def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC, stripped and in lower case, so that every spelling of a class compares equal."""
    return unicodedata.normalize("NFC", name).strip().lower()
