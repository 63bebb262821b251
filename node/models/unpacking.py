"""From a delivered model to the folder of an exported one, with this node's own layers in it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fedmq.node.models import approval
from fedmq.node.site import Site, operator
from fedmq.node.state.approvals import APPROVED, PENDING, SHORT
from fedmq.node.state.models import Model
from fedmq.shared import weights
from fedmq.shared.errors import PolicyError, ProtocolError, require
from fedmq.shared.models import writing
from fedmq.shared.models.description import Description
from fedmq.shared.serde import bundle
from fedmq.shared.weights import Weights

_WITH_OWN_LAYERS = "\n## This copy\n\nIt has the local layers of {}, which come from that site's patients alone.\n"


def require_approved(site: Site, model: Model) -> None:
    """Whoever loads an export runs the plan too."""
    if (status := approval.status(site, model)) == PENDING:
        raise PolicyError(f"This model runs a plan that needs your approval. Run {approval.ask_owner(site, model)}.")
    if status != APPROVED:
        short = model.setup.plan_hash[:SHORT]
        raise PolicyError(f"You have {status} this model's plan. To use it, run `fedmq node plan approve {short}`.")


def description(site: Site, model: Model) -> Description:
    """The identifier goes by the name that it had in this node's own dataset."""
    inputs, reading = model.command.inputs, model.reading
    if reading.identifier:
        inputs = replace(inputs, identifier=reading.offered_name(reading.identifier))
    return Description(model.setup, model.command.round, inputs, site.home.name)


def export(site: Site, model: Model, folder: Path) -> None:
    require_approved(site, model)
    unpack(site, model, folder, writing.export)
    site.audit.record("model exported", model=model.name, to=str(folder.absolute()), by=operator())


def unpack(site: Site, model: Model, folder: Path, write: Callable[..., None] = writing.write) -> None:
    try:
        arrays, assets = (_arrays(site.models.file(model, label)) for label in ("weights", "assets"))
        card = model.command.card
        if model.command.local:
            arrays |= _local_layers(site, model, arrays)
            card += _WITH_OWN_LAYERS.format(site.home.name)
        write(folder, description(site, model), arrays, assets, card)
    except ProtocolError as error:
        raise ProtocolError(
            f"The model {model.name!r} is damaged. {error} Remove it, and have {model.sender} deliver it again."
        ) from None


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
