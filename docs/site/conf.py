"""The manual as a site: `make docs`.

The pages are plain Markdown, so that they read well in the repository too. The sources' root is the repository's, since
the changelog and the examples lie there.
"""

import re

from fedmq import __version__

project, release = "fedmq", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["docs/*.md", "docs/api/*.rst", "CHANGELOG.md", "CONTRIBUTING.md"]
exclude_patterns = [".*", "build", "fedmq"]
nitpicky = True
myst_heading_anchors = 3
highlight_language = "text"
smartquotes = False  # Quoted values and flags must stay as they are typed.

default_role = "literal"
autodoc_default_options = {"members": True, "inherited-members": "object,BaseException,Sequence"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar, napoleon_attr_annotations = True, False
toc_object_entries_show_parents = "hide"

html_theme, html_title = "furo", f"fedmq {release}"
html_static_path, html_css_files = ["manual.css"], ["manual.css"]
html_extra_path = ["index.html"]
html_copy_source = html_show_copyright = False

# The members by which fedmq's own parts meet. docs/reference.md names them as private.
INTERNAL = {"advise", "as_record", "as_text", "asks", "carried_over", "collect", "commands", "summing", "wait"}


def add_navigation(app: object, name: str, source: list[str]) -> None:
    """The sidebar has the headings and links of the home page, so a page that is not listed there fails the build."""
    if name == root_doc:
        for heading, section in re.findall(r"^## (.*)\n((?:(?!#).*\n)*)", source[0], re.MULTILINE):
            links = re.findall(r"^- \[(.*?)\]\((.*?)\)", section, re.MULTILINE)
            entries = "\n".join(f"{title} <{path}>" for title, path in links)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {heading}\n\n{entries}\n```\n"


def as_rst(app: object, kind: str, name: str, value: object, options: object, lines: list[str]) -> None:
    """Docstrings are written for `help()`. An indented block under "Example:" or after an empty line is Python."""

    def as_code(match: re.Match[str]) -> str:
        return "\n\n.. code-block:: python\n\n" + match[1]

    text = re.sub(r"\n\n(?:Example:\n)?((?: {4}.*\n|\n(?= {4}))+)", as_code, "\n".join(lines) + "\n")
    text = re.sub(r"(`\w+`)s\b", r"\1\\ s", text)  # the plural of a name
    text = re.sub(r'( "\w+)_"(?= and|\.)', r'\1\\_"', text)  # A word that ends in an underscore would be a link.
    if kind == "property":
        text = f"..\n\n{text}"  # Napoleon would take all before a colon in the first line for a type.
    lines[:] = text.split("\n")


def skip_internal(app: object, kind: str, name: str, *_: object) -> bool | None:
    return name in INTERNAL or None


def setup(app) -> None:  # noqa: ANN001
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", as_rst, priority=100)  # before napoleon
    app.connect("autodoc-skip-member", skip_internal)
