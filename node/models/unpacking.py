"""From a delivered model to the folder of an exported one, with this node's own layers in it."""

import json
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath

import safetensors.numpy

from fedmq.node.models import approval
from fedmq.node.site import Site
from fedmq.node.state.approvals import APPROVED, PENDING
from fedmq.node.state.models import Model
from fedmq.node.state.operator import operator
from fedmq.shared import weights
from fedmq.shared.errors import PolicyError, ProtocolError, require
from fedmq.shared.models import writing
from fedmq.shared.models.description import Description
from fedmq.shared.serde import bundle
from fedmq.shared.text import visible
from fedmq.shared.weights import Weights

_WITH_OWN_RULES = """
## Rows from {}

Its files become the columns above by these rules, which `fedmq node model predict` applies. This folder does not, so
apply them to the rows first.

{}
"""
_WITH_OWN_LAYERS = "\n## This copy\n\nIt has the local layers of {}, which come from that site's patients alone.\n"


def require_approved(site: Site, model: Model) -> None:
    """Whoever loads an export runs the plan too."""
    if (status := approval.status(site, model)) == PENDING:
        raise PolicyError(f"This model runs a plan that needs your approval. Run {approval.ask_owner(site, model)}.")
    if status != APPROVED:
        raise PolicyError(f"You have {status} this model's plan. To use it, run {approval.how_to_approve(model)}.")


def description(site: Site, model: Model) -> Description:
    """The identifier goes by the name that it had in this node's own dataset."""
    inputs, reading = model.command.inputs, model.reading
    if reading.identifier:
        inputs = replace(inputs, identifier=reading.offered_name(reading.identifier))
    return Description(model.setup, model.command.round, inputs, site.home.name)


def export(site: Site, model: Model, folder: Path, to: str = "") -> None:
    """`to` says where it goes in the end, if that is not `folder`."""
    require_approved(site, model)
    unpack(site, model, folder, writing.export)
    site.audit.record("model exported", model=model.name, to=to or str(folder.absolute()), by=operator())


def unpack(site: Site, model: Model, folder: Path, write: Callable[..., None] = writing.write) -> None:
    try:
        arrays, assets = (_arrays(site.models.file(model, label)) for label in ("weights", "assets"))
        _require_writable(described := description(site, model), arrays)
        card = visible(model.command.card, keep="\n")
        if rules := own_rules(model):
            card += _WITH_OWN_RULES.format(site.home.name, "\n".join(f"    {visible(rule)}" for rule in rules))
        if model.command.local:
            arrays |= _local_layers(site, model, arrays)
            card += _WITH_OWN_LAYERS.format(site.home.name)
        write(folder, described, arrays, assets, card)
    except ProtocolError as error:
        raise ProtocolError(
            f"The model {model.name!r} is damaged. {error} Remove it, and have {model.sender} deliver it again."
        ) from None


def own_rules(model: Model) -> list[str]:
    """The flags by which the values of the model's dataset here differ from those in its file."""
    reading = model.reading
    flags = {
        "--na": reading.na,
        "--shares": reading.shares,
        "--derive": [f"{name}={expression}" for name, expression in reading.derive.items()],
        "--rename": [f"{old}={new}" for old, new in reading.rename.items()],
        "--range": [",".join(map(str, reading.pixel_range))] if reading.pixel_range else [],
    }
    return [f"{flag} {shlex.quote(value)}" for flag, values in flags.items() for value in values]


def _require_writable(described: Description, arrays: Weights) -> None:
    """An honest researcher's model always is."""
    paths = {PurePosixPath(asset.path) for asset in described.setup.assets}
    require(not any(parent in paths for path in paths for parent in path.parents), "One of its assets lies in another.")
    try:
        json.dumps(described.stored())
        safetensors.numpy.save({name: array.reshape(-1)[:1] for name, array in arrays.items()})
    except (TypeError, ValueError, safetensors.SafetensorError) as error:
        raise ProtocolError(f"It cannot be written as a folder ({type(error).__name__}).") from None


def _arrays(path: Path) -> Weights:
    require(path.is_file(), f"Its {path.name} are gone.")
    arrays = bundle.load(path, allow_torch=False)
    require(isinstance(arrays, dict) and not weights.mismatch(arrays, arrays), f"Its {path.name} are no arrays.")
    return arrays


def _local_layers(site: Site, model: Model, arrays: Weights) -> Weights:
    state = bundle.load(site.models.file(model, "state"))
    require(state["plan"] == model.setup.plan_hash, "Its local layers are those of another plan.")
    expected = {name: arrays[name] for name in model.command.local if name in arrays}
    require(not weights.mismatch(state["local"], expected), "Its local layers do not fit it.")
    return state["local"]
