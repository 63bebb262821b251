"""The manual runs, its links lead somewhere, and its reference is the list of what is public."""

import dataclasses
import inspect
import re
import subprocess
import sys

import pytest
import typer

import fedmq
from fedmq.cli import app
from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
REFERENCE = (ROOT / "docs/reference.md").read_text()
ELSEWHERE = ("README.md", "federation.md")  # run with the files and the federation that they need


def python(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if python(p) and p.name not in ELSEWHERE], ids=lambda page: page.stem
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    (tmp_path / "page.py").write_text(python(page))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_statistic_that_contributors_are_shown_is_real():
    real = "".join(
        (ROOT / path).read_text()
        for path in ("shared/algorithms/histogram.py", "tests/integration/contract/test_methods.py")
    )
    shown = re.findall(r"^```py\n(.*?)^```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL | re.MULTILINE)
    assert shown and all(block in real for block in shown)


def test_the_files_that_the_architecture_names_exist():
    paths = re.findall(r"`(\w+/[\w/]+\.\w+)`", (ROOT / "docs/architecture.md").read_text())
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in headings]


def test_the_reference_names_all_that_is_public():
    exported = {name: getattr(module, name) for module in (fedmq, fedmq.optim) for name in dir(module)}
    classes = [value for value in exported.values() if inspect.isclass(value) and value is not fedmq.Policy]
    own = [base for kind in classes for base in kind.__mro__ if base.__module__.startswith("fedmq")]
    public = {*exported, *(name for base in own for name in vars(base) if not name.startswith("_"))}
    assert not public - set(re.findall(r"\w+", REFERENCE))
    assert all(
        f"`{rule.name}`" in (ROOT / "docs/node.md").read_text() for rule in dataclasses.fields(fedmq.Policy)[:-1]
    )


def test_every_public_name_has_a_docstring():
    exported = {name: getattr(module, name) for module in (fedmq, fedmq.optim) for name in dir(module)}
    for name, value in list(exported.items()):
        own = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("fedmq")]
        members = {member: getattr(value, member) for base in own for member in vars(base) if member[0] != "_"}
        exported |= {f"{name}.{key}": one for key, one in members.items() if callable(one) or isinstance(one, property)}
    generated = [name for name, value in exported.items() if (value.__doc__ or "").startswith(f"{name}(")]
    assert not generated + [name for name, value in exported.items() if not inspect.getdoc(value)]


def test_every_command_is_in_the_reference():
    def commands(group, prefix):
        for name, command in group.commands.items():
            yield from commands(command, f"{prefix} {name}") if hasattr(command, "commands") else [(prefix, name)]

    for prefix, name in commands(typer.main.get_command(app), "fedmq"):
        assert re.search(rf"^{prefix} (.* \| )?{name}\b", REFERENCE, re.MULTILINE), (prefix, name)
