"""Every `SkymendError` that the source constructs has a code."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = "app", "client", "common", "server"
CODE_PATTERN = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)+")


def get_name(node):
    """Return the last component of a name or an attribute, and otherwise None."""
    return getattr(node, "id", getattr(node, "attr", None))


def find_error_classes(trees):
    """Return the names of `SkymendError` and its subclasses, each with its definition if `trees` hold it."""
    definitions = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    classes = {"SkymendError": None}
    while subclasses := {
        node.name: node
        for node in definitions
        if node.name not in classes and classes.keys() & map(get_name, node.bases)
    }:
        classes |= subclasses
    return classes


def sets_own_code(definition):
    """Return whether the class `definition` passes a code to its base class's constructor."""
    return definition is not None and any(
        isinstance(node, ast.Call) and get_name(node.func) == "__init__" and has_valid_code(node)
        for node in ast.walk(definition)
    )


def has_valid_code(call):
    """A literal code must be snake case with a subject and a cause. Any other expression passes an existing one on."""
    code = next((keyword.value for keyword in call.keywords if keyword.arg == "code"), None)
    return bool(CODE_PATTERN.fullmatch(code.value)) if isinstance(code, ast.Constant) else code is not None


def find_errors_without_code(sources):
    """Return `path:line` for each error without a valid code in `sources`, which maps paths to their text."""
    trees = {path: ast.parse(text) for path, text in sources.items()}
    names = {name for name, definition in find_error_classes(trees.values()).items() if not sets_own_code(definition)}
    return [
        f"{path}:{node.lineno}"
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if (isinstance(node, ast.Call) and get_name(node.func) in names and not has_valid_code(node))
        or (isinstance(node, ast.Raise) and get_name(node.exc) in names)
    ]


def test_source_errors_have_codes():
    paths = [path for directory in SOURCE_DIRECTORIES for path in (ROOT / directory).rglob("*.py")]
    assert paths
    assert find_errors_without_code({path.relative_to(ROOT): path.read_text() for path in paths}) == []


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("raise ChildError('message', code='log_no_position')", []),
        ("raise ChildError('message', code=error.code)", []),
        ("raise ChildError('message')", ["source.py:2"]),
        ("raise errors.SkymendError('message', code='Bad code')", ["source.py:2"]),
        ("raise ChildError", ["source.py:2"]),
    ],
)
def test_find_errors_without_code_checks_subclasses(statement, expected):
    assert find_errors_without_code({"source.py": f"class ChildError(SkymendError): pass\n{statement}"}) == expected
