"""The manual runs and prints what it shows, its links lead somewhere, and its reference has all that is public."""

import dataclasses
import inspect
import re
import runpy

import pytest
import typer

import fedmq
from fedmq.cli import app
from support import ROOT, manual, surface

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
REFERENCE = (ROOT / "docs/reference.md").read_text()
EXPORTED = {
    f"{module.__name__}.{name}": getattr(module, name) for module in (fedmq, fedmq.optim) for name in dir(module)
}


@pytest.mark.slow
@pytest.mark.parametrize("page", manual.plain_pages(), ids=lambda page: page.stem)
def test_a_pages_code_prints_what_it_shows_and_its_plans_keep_their_released_hashes(page, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    printed, hashes = surface.run(source := manual.program(page), tmp_path)
    assert manual.not_printed(page.read_text(), printed) == []
    released = [one for archive in surface.ARCHIVES for one in surface.archived(archive)["programs"].values()]
    assert all(one["hashes"] == hashes for one in released if one["source"] == source)


@pytest.mark.slow
def test_each_form_that_stands_for_a_function_of_datashield_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    page = ROOT / "docs/datashield.md"
    rows = "\n".join(line for line in page.read_text().splitlines() if line.startswith("|"))
    forms = re.findall(r"`((?:cohort|federation|fit)[.\[].*?)`", rows)
    assert len(forms) > 40
    # A cohort is only a recipe, so the nodes are also asked about what it makes.
    asking = "if isinstance(result, fedmq.Cohort):\n    result.table_one(list(result[0].columns)[-1])"
    program = "\n".join([manual.program(page), *(f"result = {form}\n{asking}" for form in forms)])
    assert manual.not_printed(page.read_text(), surface.run(program, tmp_path)[0]) == []


def test_output_that_differs_by_more_than_rounding_is_noticed():
    page = "```text\nlyon  1,400  0.7170\n```"
    assert manual.not_printed(page, "lyon 1,400 0.7171") == []
    for printed in ("lyon 1,400 0.7370", "lyon 1,401 0.7170", "nice 1,400 0.7170", ""):
        assert manual.not_printed(page, printed) == ["lyon  1,400  0.7170"]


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


def test_the_apis_pages_have_exactly_the_public_names():
    listed = []
    for page in ROOT.glob("docs/api/*.rst"):
        [module] = re.findall(r"^\.\. currentmodule:: (\S+)", page.read_text(), re.MULTILINE)
        listed += [f"{module}.{name}" for name in re.findall(r"^\.\. auto\w+:: (\w+)", page.read_text(), re.MULTILINE)]
    assert sorted(listed) == sorted(EXPORTED.keys() - {"fedmq.optim"})


def test_the_members_that_the_site_leaves_out_are_said_to_be_private():
    private = REFERENCE.partition("| Of | Private |")[2].partition("\n\n")[0]
    assert runpy.run_path(ROOT / "docs/site/conf.py")["INTERNAL"] <= set(re.findall(r"`(\w+)`", private))


def test_an_attribute_without_a_docstring_is_named_by_its_class_or_the_reference():
    for name, kind in EXPORTED.items():
        if inspect.isclass(kind) and kind is not fedmq.Policy:
            own = [base for base in kind.__mro__ if base.__module__.startswith("fedmq")]
            members = {member: getattr(kind, member) for base in own for member in vars(base) if member[0] != "_"}
            plain = {
                member for member, value in members.items() if not (callable(value) or isinstance(value, property))
            }
            fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
            described = " ".join([*(base.__doc__ or "" for base in own), *fields, *re.findall(r"`(\w+)`", REFERENCE)])
            assert not plain - set(re.findall(r"\w+", described)), name


def test_the_stewards_guide_has_every_key_of_the_policy():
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
