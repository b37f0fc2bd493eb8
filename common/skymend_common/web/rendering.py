"""Render the Jinja templates of all pages. Assets are served or inlined locally, so pages work offline."""

import base64
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

ASSETS_DIRECTORY = Path(__file__).with_name("assets")


def render_template(template: Path, **values: object) -> str:
    """Render the Jinja file `template` with `values`, all of which are HTML-escaped.

    A template may extend `page.html`. `inline("name")` embeds a file from its directory or from `ASSETS_DIRECTORY`.
    """
    return _get_environment(template.parent).get_template(template.name).render(values)


def encode_jpeg_data_uri(jpeg: bytes) -> str:
    """Return `jpeg` as a data URI, so that a page can embed its images."""
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


@cache
def _get_environment(directory: Path) -> jinja2.Environment:
    loader = jinja2.FileSystemLoader([directory, ASSETS_DIRECTORY])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "sort_keys": True}
    environment.globals["inline"] = lambda name: Markup(loader.get_source(environment, name)[0])
    return environment
