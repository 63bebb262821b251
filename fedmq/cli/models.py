"""`fedmq node model`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmq.cli import common
from fedmq.cli.common import HomeOption, JsonOption, YesOption, open_site
from fedmq.cli.dataset_flags import with_flags
from fedmq.node.state import options
from fedmq.shared.text import counted, listed, visible

if TYPE_CHECKING:
    from fedmq.node.site import Site
    from fedmq.node.state.models import Model

app = common.group("The models that researchers have delivered, with which you can score your own patients.")


@app.command("list")
def list_models(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List the models. One whose plan is pending waits for `fedmq node plan approve`."""
    site = open_site(home)
    rows = [_facts(site, model, short=not as_json) for model in site.models.all()]
    common.show(rows, as_json, "No researcher has delivered a model.")


@app.command()
def show(name: str, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show who delivered a model, and its card."""
    site = open_site(home)
    facts = _facts(site, model := site.models.get(name), short=not as_json)
    if as_json:
        return common.print_json(facts | {"card": model.command.card})
    common.show([facts], False, "")
    for change in model.command.inputs.preparation.changes:
        print(visible(f"Its cohort has: {change}"))
    print(f"\nThe card, as {model.sender} has sent it:\n")
    return print(visible(model.command.card, keep="\n"))


@app.command()
def export(name: str, directory: Annotated[Path, typer.Argument(metavar="DIR")], home: HomeOption = None) -> None:
    """Write a model as a folder that loads without fedmq. There its plan runs unconfined."""
    from fedmq.node.models import unpacking

    site = open_site(home)
    unpacking.export(site, model := site.models.get(name), directory.expanduser())
    print(visible(f"Wrote {directory}. Its MODEL_CARD.md says how to use it."))
    if rules := unpacking.own_rules(model):
        print(visible(f"Unlike `predict`, it does not apply your dataset's flags: {' '.join(rules)}"))
    if model.command.local:
        print("It has this node's own layers, which come from your patients alone. Protect it as you do the data.")


@app.command()
@with_flags(options.OF_READING)
def predict(
    name: str,
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A table of patients, or a folder of images or scans.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The CSV file to write.")],
    home: HomeOption = None,
    yes: YesOption = False,
    **flags: Any,
) -> None:
    """Score patients. The plan runs confined, and nothing is sent to anyone."""
    from fedmq.node.models import predicting
    from fedmq.node.state.reading import from_flags

    site = open_site(home)
    model = site.models.get(name)
    if out.is_file():
        common.confirm(visible(f"Replace {out}?"), yes)
    scored = predicting.predict(site, model, path, out, from_flags(flags))
    for note in scored.notes:
        print(visible(note))
    print(visible(f"Wrote {counted(scored.rows, 'row')} to {out}: {listed(scored.columns)}."))


@app.command()
def remove(name: str, home: HomeOption = None, yes: YesOption = False) -> None:
    """Delete a model from this node. Its exports and its scores stay."""
    site = open_site(home)
    model = site.models.get(name)
    common.confirm(f"Remove {name}{', with its copy of your own layers' if model.command.local else ''}?", yes)
    site.remove_model(name)
    print(f"Removed {name}.")


def _facts(site: "Site", model: "Model", short: bool) -> dict[str, object]:
    from fedmq.node.models import approval
    from fedmq.node.state.approvals import SHORT

    return {
        "name": model.name,
        "researcher": model.sender,
        "received": common.moment(model.received),
        "round": model.command.round,
        "dataset": model.dataset,
        "plan": model.setup.plan_hash[: SHORT if short else None],
        "status": approval.status(site, model),
        "mib": round(model.size / 2**20, 1),
    }
