"""Describe the public API as lines of text, for comparison with the snapshot in `tests/app/public_api.txt`.

`python -m tests.support.public_api` adds new lines to the snapshot. It never removes a line.
"""

import dataclasses
import functools
import importlib
import inspect
import typing
from pathlib import Path

import click
import pydantic
from platformdirs import user_data_path

import skymend
from skymend_client.datasets import fetching, importing
from tests.support.commands import COMMANDS, ROOT_COMMAND

SNAPSHOT_PATH = Path(__file__).parents[1] / "app" / "public_api.txt"

SIGNATURE_RECORDS = (
    "Drone.join.return",
    "console.return",
    "demo.return",
    "fetch_data.return",
    "fuse.return",
    "import_data.return",
    "inspect.rule",
    "public_sets.return",
    "render_views.return",
    "review.return",
    "simulate.shares",
)
"""Classes that public functions take or return, each as a path through annotations. Fields and methods are pinned."""

NESTED_RECORDS = (
    "Checkup.checks",
    "Comparison.changes",
    "Explanation.neighbours",
    "Explanation.rules",
    "Inspection.defects",
    "PlanOptions.targets",
    "Recipe.cnn",
    "Recipe.masks",
)
"""Classes that are the type of a public field. Fields and properties are pinned."""

DOCUMENTED_PATHS = {
    "skymend.api.console:console": (),
    "skymend.api.inspection:inspect": (),
    "skymend.api.mapping:fuse": (),
    "skymend.api.mapping:make_map": (),
    "skymend.api.mapping:render_views": (),
    "skymend.api.supernode:run_supernode": (),
    "skymend.api.waypoints:read_log": (),
    "skymend.simulation.dealing:deal_by_class": (),
    "skymend.simulation.loopback:LoopbackFleet": (),
    "skymend.simulation.sample:write_sample": (),
    "skymend.town:Camera": (),
    "skymend.town:Town.generate": ("seed", "blocks"),
    "skymend.town:survey": ("rate_hz",),
    "skymend.town:write_labelled": ("per_class",),
    "skymend.town:write_video": (),
    "skymend_client.training.dataset:scan": (),
}
"""The dotted paths that the documentation uses, each with the keyword arguments that it passes."""


def describe_public_api():
    """Return one line per public name, parameter, field, method, documented path, command and option."""
    lines = []
    for name in skymend.__all__:
        value = getattr(skymend, name)
        lines += _describe_class(name, value) if inspect.isclass(value) else _describe_function(name, value)
    for path in SIGNATURE_RECORDS:
        lines += _describe_class(f"<{path}>", resolve_record(path))
    for path in NESTED_RECORDS:
        lines += _describe_class(f"<{path}>", resolve_record(path), include_methods=False)
    for path, keywords in DOCUMENTED_PATHS.items():
        module_name, _, attribute_path = path.partition(":")
        value = functools.reduce(getattr, attribute_path.split("."), importlib.import_module(module_name))
        lines += [path, *(f"{path}({name}=)" for name in keywords if name in inspect.signature(value).parameters)]
    for name, command in {"": ROOT_COMMAND, **COMMANDS}.items():
        lines += _describe_command(f"$ skymend {name}".strip(), command)
    return set(lines)


def read_snapshot():
    return set(SNAPSHOT_PATH.read_text().splitlines())


def resolve_record(path):
    """Return the Skymend class in the annotation at `path`, such as `fuse.return` or `Inspection.defects`."""
    *attribute_names, annotation_name = path.split(".")
    owner = inspect.unwrap(functools.reduce(getattr, attribute_names, skymend))
    if inspect.isclass(owner) and issubclass(owner, pydantic.BaseModel):
        annotation = owner.model_fields[annotation_name].annotation
    else:
        annotation = owner.__annotations__[annotation_name]
    if isinstance(annotation, str):
        annotation = (vars(fetching) | vars(importing))[annotation]
    while typing.get_args(annotation):
        annotation = typing.get_args(annotation)[0]
    return annotation


def _format_default(value):
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_format_default, value))}]"
    if isinstance(value, Path):
        return str(value).replace(str(user_data_path("skymend")), "<user data>")
    return repr(value) if isinstance(value, str | int | float | dict | None) else "<object>"


def _describe_function(name, function):
    """A positional parameter is pinned with its index, so that only appending one counts as an addition."""
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    required_count = sum(
        parameter.default is parameter.empty and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        for parameter in parameters
    )
    lines = [f"{name}() requires {required_count}"]
    for index, parameter in enumerate(parameters):
        position = index if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.description
        default = "" if parameter.default is parameter.empty else f" = {_format_default(parameter.default)}"
        lines.append(f"{name}({position}: {parameter.name}{default})")
    return lines


def _describe_class(name, cls, include_methods=True):
    if issubclass(cls, Exception):
        return [f"{name} extends {cls.__base__.__name__}, exit_code = {cls.exit_code}"]
    lines = [name]
    if issubclass(cls, pydantic.BaseModel):
        field_names = set(cls.model_fields)
        for field_name, field in cls.model_fields.items():
            default = "" if field.is_required() else f" = {_format_default(field.default)}"
            lines.append(f"{name}.{field_name}{default}")
    else:
        field_names = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
        lines += _describe_function(name, cls)
    for base in cls.__mro__:
        if not base.__module__.startswith("skymend"):
            continue
        for member_name, member in vars(base).items():
            if member_name.startswith("_") or member_name in field_names:
                continue
            if isinstance(member, property | functools.cached_property):
                lines.append(f"{name}.{member_name} property")
            elif include_methods and inspect.isroutine(member):
                lines += _describe_function(f"{name}.{member_name}", getattr(cls, member_name))
    return lines


def _describe_command(name, command):
    lines = [name]
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    for parameter in command.params:
        value_type = parameter.type.to_info_dict()
        traits = [
            "|".join(value_type["choices"]) if "choices" in value_type else value_type["name"],
            *(f"{bound} {value_type[bound]}" for bound in ("min", "max") if value_type.get(bound) is not None),
            "required" if parameter.required else f"default {_format_default(parameter.default)}",
            *(["repeatable"] if parameter.multiple or parameter.nargs == -1 else []),
            *([f"${parameter.envvar}"] if parameter.envvar else []),
        ]
        if parameter in arguments:
            spellings = [f"argument {arguments.index(parameter)}"]
        else:
            spellings = parameter.opts + parameter.secondary_opts
        lines += [f"{name} {spelling}: {', '.join(traits)}" for spelling in spellings]
    return lines


if __name__ == "__main__":
    SNAPSHOT_PATH.write_text("".join(f"{line}\n" for line in sorted(read_snapshot() | describe_public_api())))
