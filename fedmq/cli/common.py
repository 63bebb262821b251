"""What the commands share: options, output and confirmation."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmq.node.state import days
from fedmq.shared.text import text_table

if TYPE_CHECKING:
    import pandas as pd

    from fedmq.node.site import Site
    from fedmq.shared.serde.messages import Role

HomeOption = Annotated[Path | None, typer.Option("--home", help="The member's home. Default: $FEDMQ_HOME.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
NodeOption = Annotated[str | None, typer.Option("--node", metavar="NAME", help="A data holder of this name.")]
ResearcherOption = Annotated[
    str | None, typer.Option("--researcher", metavar="NAME", help="A researcher of this name.")
]


def group(purpose: str) -> typer.Typer:
    return typer.Typer(
        help=purpose, no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )


def open_site(home: Path | None) -> "Site":
    from fedmq.node.site import Site

    return Site.open(home)


def name_and_role(node: str | None, researcher: str | None) -> tuple[str, "Role"]:
    from fedmq.shared.errors import ConfigError
    from fedmq.shared.serde.messages import Role

    if (node is None) == (researcher is None):
        raise ConfigError("Give either --node NAME or --researcher NAME.")
    return (node, Role.NODE) if node is not None else (researcher or "", Role.RESEARCHER)


def at_terminal() -> bool:
    """Whether there is someone to answer a question."""
    return sys.stdin.isatty() and sys.stdout.isatty()


def confirm(question: str, yes: bool) -> None:
    if not yes and at_terminal():
        typer.confirm(question, abort=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_json_list(values: Iterable[object]) -> None:
    """One to a line, as they come, so that a long list takes no memory."""
    print("[", end="")
    for index, value in enumerate(values):
        print(",\n " if index else "\n ", json.dumps(value), end="")
    print("\n]")


def show(rows: Sequence[Mapping[str, object]], as_json: bool, empty: str, columns: Sequence[str] = ()) -> None:
    if as_json:
        print_json(rows)
    elif not rows:
        print(empty)
    else:
        names = list(columns or dict.fromkeys(name for row in rows for name in row))
        print(text_table([names, *([_cell(row.get(name)) for name in names] for row in rows)], left=len(names)))


def records(frame: "pd.DataFrame") -> list[dict[str, Any]]:
    """Its rows in plain values, with None for a gap."""
    return json.loads(frame.to_json(orient="records", double_precision=15))


def moment(timestamp: float | None) -> str | None:
    return days.stamped(timestamp) if timestamp else None


def split(values: Sequence[str] | None) -> list[str]:
    """An option that may be repeated, or list several values with commas."""
    return list(dict.fromkeys(part.strip() for value in values or () for part in value.split(",") if part.strip()))


def _cell(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
