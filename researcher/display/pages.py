"""The reports' templates. Whatever they print is escaped, and has its hidden characters spelled out."""

from pathlib import Path

import jinja2

from fedmq.shared.text import visible


def page(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: visible(value, "\n") if type(value) is str else value,
    )
    return environment.get_template(template).render(**values)
