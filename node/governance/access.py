"""Who may do what with a dataset, and the node's rules: an owner's changes, which also bind the work under way."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedmq.node.site import Site
from fedmq.node.state.catalog import Dataset
from fedmq.node.state.ledger import Budget
from fedmq.node.state.operator import operator
from fedmq.node.state.policy import Policy, check_access
from fedmq.node.state.releases import CLOSED, Release
from fedmq.shared import files
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde.messages import EVERYONE
from fedmq.shared.text import listed, suggestion

Access = Mapping[str, Sequence[str]]  # `allow` and `researchers`, as in a dataset's table of policy.toml


def edit(site: Site, name: str, access: Access, tags: Sequence[str], budget: Budget | None) -> None:
    """The data is not read again. Without a `budget`, any that it has stays."""
    with files.locked(site.home.path):  # as for any change of a dataset
        dataset = replace(site.catalog.get(name), tags=list(tags))
        with site.change("dataset edited", dataset=name, **access, tags=list(tags), **(vars(budget) if budget else {})):
            site.catalog.put(dataset)
            set_budget(site, dataset, budget)
            grant(site, dataset, access)
    site.releases.erase_ended()


def grant(site: Site, dataset: Dataset, access: Access) -> None:
    """Inside the owner's transaction, and last in it, since the policy's file is not rolled back."""
    check_access(dataset.name, access)
    _require_no_misspelling(site, dataset.name, access["researchers"])
    if access["researchers"]:
        require_usable(site, dataset, access["allow"])
    now = site.policy.read()
    lapse_closed_releases(site, replace(now, datasets={**now.datasets, dataset.name: access}))
    site.openings.note(dataset.name, access, operator())
    site.policy.set_access(dataset.name, access)


def set_budget(site: Site, dataset: Dataset, budget: Budget | None) -> None:
    """Inside the owner's transaction."""
    if budget:
        site.ledger.change_limit(dataset, budget)
    site.ledger.open(dataset, budget)


def state_spent(site: Site, dataset: Dataset, epsilon: float) -> None:
    with site.change("spending stated", dataset=dataset.name, epsilon=epsilon):
        site.ledger.state_spent(dataset, epsilon)


def require_usable(site: Site, dataset: Dataset, uses: Sequence[str]) -> None:
    """With no use at all it is closed, which is how an owner withdraws it for a while."""
    if uses and "train" not in uses and site.ledger.covers(dataset):
        shared = site.ledger.shared_with(dataset, site.catalog)
        whose = f"shares the privacy budget of {listed(shared)}" if shared else "has a privacy budget"
        raise ConfigError(
            f"Nobody could use {dataset.name}: its data {whose}, under which only training with differential privacy "
            f"is possible, and not {listed(uses)}. Add train to --allow{'' if shared else ', or give it no budget'}."
        )


def remarks(site: Site, dataset: Dataset) -> list[str]:
    """What is allowed and yet cannot happen, as things stand."""
    policy, found = site.policy.read(), []
    access, members = policy.datasets.get(dataset.name, {}), site.researchers()
    uses, researchers = access.get("allow", ()), access.get("researchers", ())
    if not (uses and researchers):
        found.append("It is closed: no researcher can see it or use it.")
    if members is not None and (strangers := [name for name in researchers if name not in (EVERYONE, *members)]):
        found.append(f"This node knows no researcher named {listed(strangers)} yet. Names are case-sensitive.")
    if site.ledger.covers(dataset) and (idle := [use for use in uses if use != "train"]):
        found.append(
            f"Under its privacy budget it only trains with differential privacy, so {listed(idle)} cannot work."
        )
    if (balance := site.ledger.balance(dataset)) and balance.spent >= balance.epsilon:
        found.append("Its privacy budget is spent, so nothing more trains on it.")
    if dataset.patients < policy.min_rows:
        found.append(f"With fewer than {policy.min_rows} patients (min_rows), it can only join secure statistics.")
    return found


def set_rules(site: Site, rules: Mapping[str, object]) -> None:
    """A rule of None goes back to its default."""
    now = site.policy.read()
    if changes := {name: value for name, value in rules.items() if value != getattr(now, name, object())}:
        with site.change("policy changed", **{name: "unset" if new is None else new for name, new in changes.items()}):
            site.policy.set_rules(changes)


def lapse_closed_releases(site: Site, policy: Policy) -> None:
    """Of any dataset, since a budget also closes the others that have the same data."""
    site.releases.lapse(lambda release: not is_open(site, policy, release), operator(), CLOSED)


def is_open(site: Site, policy: Policy, release: Release) -> bool:
    """Whether its researcher may still use pointers on all the datasets that it draws on."""

    def allows(name: str) -> bool:
        dataset = site.catalog.find(name)
        return bool(dataset and "pointers" in policy.uses(name, release.name) and not site.ledger.covers(dataset))

    return all(map(allows, release.datasets))


def _require_no_misspelling(site: Site, dataset: str, names: Sequence[str]) -> None:
    """A node that has yet to start does not know who has joined after it, so a name that is unlike any may stand."""
    known, before = site.researchers() or [], site.policy.read().datasets.get(dataset, {}).get("researchers", ())
    for name in names:
        if name not in (EVERYONE, *known, *before) and (hint := suggestion(name, [*known, EVERYONE])):
            raise ConfigError(
                f"No researcher is named {name!r}.{hint} If they have only just joined, start the node, which then "
                "hears of them."
            )
