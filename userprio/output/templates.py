"""Render the Jinja templates of web pages, escaping every value that is not `Markup`."""

import functools
from typing import Any

import jinja2

from userprio.core.text import escape_terminal


def _escape_template_value(value: object) -> object:
    """Escape control characters in a plain string. Jinja escapes HTML afterwards."""
    if type(value) is str:  # Excludes `Markup`, a subclass of str.
        return escape_terminal(value)
    return value


@functools.cache
def _get_jinja_environment(package_name: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package_name, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escape_template_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render_template(package_name: str, template_name: str, /, **values: Any) -> str:
    """Render the template file `template_name` of `package_name`. `values` are escaped, unless they are `Markup`."""
    return _get_jinja_environment(package_name).get_template(template_name).render(values)
