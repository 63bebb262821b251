"""`fedmq node`: running a node, its policy, its jobs and its audit log."""

import contextlib
import dataclasses
import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedmq.cli import common, datasets, disclosures, models, node_runs, plans, releases, studies, users
from fedmq.cli.common import HomeOption, JsonOption, open_site
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import listed, visible

_ON_A_TERMINAL = 200  # entries of the audit log

app = common.group("For the data holder: run a node, and decide what it does.")
policy = common.group("The node's rules, in policy.toml in its home.")
job = common.group("The work that is running or waiting.")
audit = common.group("The record of every request, decision and release.")
for _name, _commands in {
    "dataset": datasets.app,
    "study": studies.owner,
    "plan": plans.app,
    "model": models.app,
    "policy": policy,
    "release": releases.app,
    "run": node_runs.app,
    "job": job,
    "audit": audit,
    "user": users.app,
}.items():
    app.add_typer(_commands, name=_name)
app.command()(disclosures.disclosures)


class LogFormat(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


@app.command()
def start(
    home: HomeOption = None,
    log_format: Annotated[LogFormat, typer.Option(help="Of the log, on standard error.")] = LogFormat.TEXT,
    metrics: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics and /health.")] = None,
    notify: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND", envvar="FEDMQ_NOTIFY", help="Run when a decision waits, with a message as input."
        ),
    ] = None,
) -> None:
    """Serve researchers in the foreground, until Ctrl-C or SIGTERM."""
    from fedmq.broker.amqp import AmqpLink
    from fedmq.broker.endpoint import Address, Endpoint
    from fedmq.node import consumer, monitoring
    from fedmq.node.notifying import notifying

    site = open_site(home)
    monitoring.start_logging(site.home.name, log_format is LogFormat.JSON)
    endpoint = monitoring.endpoint(site, Address.parse(metrics)) if metrics else contextlib.nullcontext()
    with endpoint, notifying(site, notify):
        consumer.serve_until_signalled(site, lambda: AmqpLink(Endpoint.of(site.home), site.home.name))


@app.command()
def status(home: HomeOption = None) -> None:
    """Say whether the node can work. It exits with 1 if not."""
    from fedmq.node import health

    site = open_site(home)
    if problem := health.problem(site, status := site.status()):
        raise ConfigError(problem)
    print(f"{site.home.name} is connected" + (", and paused." if site.paused else "."))
    for dataset in status["stalled"] if status else ():
        print(f"The file behind {dataset} does not answer, so its jobs wait.")
    for held in health.held_budgets(site):
        print(held)


@app.command()
def console(
    home: HomeOption = None,
    folder: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Where stewards may choose files. Repeatable.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8750,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="To listen on. In a container, 0.0.0.0.")] = "127.0.0.1",
    url: Annotated[str | None, typer.Option(help="Its https address, behind a proxy that does TLS.")] = None,
) -> None:
    """Serve the pages on which stewards manage datasets, decide, and see what has left."""
    from fedmq.node import console
    from fedmq.node.console.settings import Settings

    def announce(words: str) -> None:
        print(f"{words}\nCtrl-C stops the console.", flush=True)

    console.serve(open_site(home), Settings.of(folder or [], url), host, port, announce)


@app.command()
def pause(home: HomeOption = None) -> None:
    """Stop all work. Requests wait, and researchers are told why."""
    open_site(home).set_paused(True)
    print("Paused. `fedmq node unpause` takes the work up again.")


@app.command()
def unpause(home: HomeOption = None) -> None:
    """Take the work up again."""
    open_site(home).set_paused(False)
    print("No longer paused.")


@policy.command("show")
def show_policy(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Print every rule as it now applies."""
    from fedmq.node.state.policy import describe

    rules = open_site(home).policy.read()
    common.print_json(dataclasses.asdict(rules)) if as_json else print(describe(rules))


@policy.command("set")
def set_policy(rules: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...")], home: HomeOption = None) -> None:
    """Change rules, on record. KEY= alone gives a rule its default."""
    from fedmq.node.governance import access
    from fedmq.node.state.policy import rule_from

    parts = [rule.partition("=") for rule in rules]
    if not all(equals for _, equals, _ in parts):
        raise ConfigError("Give each rule as KEY=VALUE, such as min_cell=10.")
    access.set_rules(open_site(home), {key: rule_from(key, text) for key, _, text in parts})
    print("The rules apply now, also to work that is under way.")


@policy.command("check")
def check_policy(home: HomeOption = None) -> None:
    """Check policy.toml after an edit, and have a running node apply it to its waiting jobs."""
    site = open_site(home)
    if unknown := [name for name in site.policy.read().datasets if not site.catalog.find(name)]:
        raise ConfigError(f"{site.policy.path} has rules for {listed(unknown)}, but there is no such dataset.")
    site.ring()
    print(f"{site.policy.path} is valid.")


@job.command("list")
def list_jobs(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List the jobs that have no reply yet."""
    from fedmq.node.jobs import oversight

    site = open_site(home)
    rows = [
        job | {"plan": job["plan"][: None if as_json else 12], "received": common.moment(job["received"])}
        for job in oversight.listing(site, site.status())
    ]
    columns = ["id", "status", "researcher", "command", "round", "dataset", "plan", "received", "detail"]
    common.show(rows, as_json, "No jobs.", columns)


@job.command("cancel")
def cancel_job(number: Annotated[int, typer.Argument(metavar="ID")], home: HomeOption = None) -> None:
    """Stop a job. Its researcher is told, and may ask again."""
    from fedmq.node.jobs import oversight

    oversight.cancel(open_site(home), number)
    print(f"Cancelled job {number}.")


@audit.command("show")
def show_audit(
    home: HomeOption = None,
    last: Annotated[int | None, typer.Option(min=1, help="Only this many of the latest entries.")] = None,
    event: Annotated[str, typer.Option(help="Only entries of this kind, such as release.")] = "",
    text: Annotated[str, typer.Option(help="Only entries that contain this.")] = "",
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Print the audit log. On a terminal, only its latest entries."""
    from fedmq.node.state.audit import as_csv

    log = open_site(home).audit
    if not (last or csv or as_json) and sys.stdout.isatty():
        print(f"At most the latest {(last := _ON_A_TERMINAL)} entries. For more, give --last or --csv.")
    entries = log.latest(last, event, text) if last else log.entries(event, text)
    if csv:
        sys.stdout.writelines(as_csv(entries))
    elif as_json:
        common.print_json_list(entries)
    for entry in () if csv or as_json else entries:
        head = f"{entry.pop('number'):>5}  {entry.pop('time', '')}  {entry.pop('event', ''):<15}"
        details = (f"{key}={value[:12] if key == 'plan' else value!r}" for key, value in entry.items())
        print(visible(f"{head} {' '.join(details)}"))


@audit.command("verify")
def verify_audit(home: HomeOption = None) -> None:
    """Check that no entry was edited, removed or moved."""
    print(open_site(home).verify_audit())
