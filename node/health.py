"""Whether a node can work. `/health`, `node status`, `doctor`, the console and systemd all ask here."""

from collections.abc import Iterator
from typing import Any

from fedmq.node.site import Site
from fedmq.node.state import ledger
from fedmq.shared.errors import ConfigError


def problem(site: Site, status: dict[str, Any] | None) -> str | None:
    """Why it cannot work at all, in words that need no login. `status` is that of the running node."""
    if not status:
        return "The node is not running, or does not respond."
    try:
        site.policy.read()
    except ConfigError:
        return "Nothing runs, since policy.toml has an error. `fedmq node policy check` shows it."
    return status["fault"] or status["trouble"]


def held_budgets(site: Site) -> Iterator[str]:
    for dataset in site.catalog.all():
        if (balance := site.ledger.balance(dataset)) and balance.held:
            yield f"{ledger.why_held(dataset.name)} It is at least {balance.spent:.4g}."
