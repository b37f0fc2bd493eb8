"""Serialize nested tuples as XML, so that all text is escaped."""

import re
from collections.abc import Iterable
from xml.etree import ElementTree

KML_NAMESPACE = "http://www.opengis.net/kml/2.2"
XmlNode = tuple[str, object] | tuple[str, object, dict[str, str]]
"""A tag, its text or list of children, and optionally its attributes."""


def serialize_xml(node: XmlNode) -> str:
    root = _build_element(node)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def prefix_tags(prefix: str, contents: dict[str, object]) -> Iterable[XmlNode]:
    """Return one node per item of `contents`, with the namespace `prefix` added to its tag."""
    return [(f"{prefix}:{tag}", content) for tag, content in contents.items()]


def _build_element(node: XmlNode) -> ElementTree.Element:
    element = ElementTree.Element(node[0], node[2] if len(node) == 3 else {})
    if isinstance(node[1], list):
        element.extend(map(_build_element, node[1]))
    else:
        element.text = re.sub(r"[\x00-\x08\x0b-\x1f]", "", str(node[1]))  # XML cannot represent control characters.
    return element
