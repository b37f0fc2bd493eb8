"""Generate `docs/api-reference.md` from the signatures and docstrings of the public API.

Run `make api-reference`, or `python -m tests.support.api_reference`.
"""

import ast
import inspect
import textwrap
from pathlib import Path

import skymend
from tests.support.public_api import NESTED_RECORDS, SIGNATURE_RECORDS, resolve_record

REFERENCE_PATH = Path(__file__).parents[2] / "docs" / "api-reference.md"
MAX_LINE_LENGTH = 100

_INTRODUCTION = """\
# API reference

This page is generated from the signatures and docstrings by `make api-reference`. For examples, progress callbacks and
error codes, see [Commands and the Python API](python-api.md). `PathLike` is a string or a path, and `PathsLike` is
one or several of them."""


def render_api_reference():
    """Return the page as Markdown."""
    exports = [getattr(skymend, name) for name in sorted(skymend.__all__)]
    records = {resolve_record(path): path in SIGNATURE_RECORDS for path in SIGNATURE_RECORDS + NESTED_RECORDS}
    sections = [_INTRODUCTION, "## Functions"]
    for function in filter(inspect.isfunction, exports):
        sections += _render_function(_parse_definition(function), f"### `{function.__name__}`")
    sections.append("## Classes")
    for cls in filter(inspect.isclass, exports):
        sections += _render_class(cls, include_methods=True)
    sections += ["## Other records", "The API takes or returns these, but `skymend` does not export their names."]
    for cls in sorted(records, key=lambda cls: cls.__name__):
        sections += _render_class(cls, include_methods=records[cls])
    return "\n\n".join(filter(None, sections)) + "\n"


def _parse_definition(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _format_code(lines):
    return "\n".join(["```python", *lines, "```"])


def _format_signature(node):
    """Return the signature of the function `node`, with one line per parameter if it is long."""
    arguments = node.args
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = [
        _format_parameter(argument, default)
        for argument, default in zip(positional, defaults, strict=True)
        if argument.arg not in ("self", "cls")
    ]
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append("*" + (_format_parameter(arguments.vararg) if arguments.vararg else ""))
    parameters += map(_format_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append("**" + _format_parameter(arguments.kwarg))
    suffix = f") -> {_format_annotation(node.returns)}"
    line = f"{node.name}({', '.join(parameters)}{suffix}"
    if len(line) <= MAX_LINE_LENGTH:
        return [line]
    return [f"{node.name}(", *(f"    {parameter}," for parameter in parameters), suffix]


def _format_annotation(node):
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ast.unparse(node)


def _format_parameter(argument, default=None):
    default_text = f" = {ast.unparse(default)}" if default else ""
    return f"{argument.arg}: {_format_annotation(argument.annotation)}{default_text}"


def _render_function(node, heading):
    return [heading, _format_code(_format_signature(node)), ast.get_docstring(node)]


def _render_class(cls, include_methods):
    node = _parse_definition(cls)
    attributes = []
    methods = []
    for statement, next_statement in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(statement, ast.AnnAssign) and not statement.target.id.startswith("_"):
            has_docstring = isinstance(next_statement, ast.Expr)
            attributes.append(_format_attribute(ast.unparse(statement), has_docstring and next_statement.value.value))
        elif isinstance(statement, ast.FunctionDef) and not statement.name.startswith("_"):
            if any("property" in ast.unparse(decorator) for decorator in statement.decorator_list):
                declaration = f"{statement.name}: {_format_annotation(statement.returns)}"
                attributes.append(_format_attribute(declaration, ast.get_docstring(statement), " (property)"))
            elif include_methods:
                methods += _render_function(statement, f"#### `{cls.__name__}.{statement.name}`")
        elif isinstance(statement, ast.FunctionDef) and statement.name == "__init__":
            statement.name = cls.__name__
            methods.insert(0, _format_code(_format_signature(statement)))
    base_name = cls.__base__.__name__
    is_public_base = not base_name.startswith("_") and cls.__base__.__module__.startswith("skymend")
    base_note = f"A subclass of `{base_name}`." if is_public_base else None
    return [f"### `{cls.__name__}`", ast.get_docstring(node), base_note, "\n".join(attributes), *methods]


def _format_attribute(declaration, docstring, suffix=""):
    return f"- `{declaration}`{suffix}" + (f": {' '.join(docstring.split())}" if docstring else "")


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_api_reference())
