"""HTML from templates. Whatever goes into one stays text."""

from typing import Any

import jinja2

from veilvit_shared.terminal import printable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)
