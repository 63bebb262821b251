"""The `fedmq` command. Each command imports what it needs as it runs, so that `--help` is quick."""

import enum
import sys
from typing import Annotated

import typer

from fedmq.cli import administrator, member, node, overview, runs, studies
from fedmq.cli.common import group
from fedmq.shared import VERSION
from fedmq.shared.errors import FedmqError
from fedmq.shared.text import visible

app = group("Federated learning for hospitals and other data holders, over RabbitMQ.")


class Broker(enum.StrEnum):
    RABBITMQ = "rabbitmq"
    MEMORY = "memory"


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"fedmq {VERSION}")
        raise typer.Exit


@app.command()
def demo(
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of training.")] = 10,
    broker: Annotated[Broker, typer.Option(help="What the nodes talk through.")] = Broker.RABBITMQ,
) -> None:
    """Train across four simulated hospitals, compare with each alone, and run a short study."""
    from fedmq import demo

    demo.run(rounds, broker.value)


app.add_typer(member.app)
app.add_typer(overview.app)
app.add_typer(administrator.federation, name="federation")
app.add_typer(administrator.broker, name="broker")
app.add_typer(node.app, name="node")
app.add_typer(runs.app, name="run")
app.add_typer(studies.researcher, name="study")


def main() -> None:
    try:
        app(prog_name="fedmq")
    except (FedmqError, OSError) as error:
        print("error:", visible(str(error), keep="\n"), file=sys.stderr)
        sys.exit(1)
