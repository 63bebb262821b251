"""Each step between a member's home and a working federation, checked in turn, with the remedy for each failure."""

import re
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from fedmq.broker import probe
from fedmq.broker.address import Address
from fedmq.broker.endpoint import Certificate, Endpoint
from fedmq.broker.failures import explain
from fedmq.node import health
from fedmq.node.governance import authorizer
from fedmq.node.sandbox import confinement, trial
from fedmq.node.site import Site
from fedmq.node.state import slow_calls
from fedmq.node.state.database import DatabaseLost
from fedmq.shared.errors import FedmqError
from fedmq.shared.serde.messages import Role
from fedmq.shared.text import listed
from fedmq.shared.trust import certificates
from fedmq.shared.trust.home import Home
from fedmq.shared.versions import versions

OK, WARNING, FAILED = "ok", "warning", "failed"
_OLDEST_BROKER = (3, 10)
_FILE_SECONDS = 30
_MAX_SKEW = 120  # seconds
_LOW_DISK, _NO_DISK = 2 << 30, 100 << 20


@dataclass(frozen=True)
class Finding:
    check: str
    status: str
    detail: str


def examine(home: Home) -> Iterator[Finding]:
    yield _keys(home)
    try:
        membership, endpoint = home.membership(), Endpoint.of(home)
    except FedmqError as error:
        yield Finding("membership", FAILED, str(error))
    else:
        if membership.member(home.name) == membership.card:
            yield Finding("membership", OK, f"{home.name}, in roster version {membership.roster.version}")
        else:
            yield Finding("membership", FAILED, f"{home.name} is revoked. Make a new home with `fedmq init`.")
        yield from _certificate_and_brokers(home, endpoint)
    yield Finding("versions", OK, ", ".join(f"{name} {version}" for name, version in versions().items()))
    yield _disk(home)
    if home.role == Role.NODE:
        try:
            with closing(Site(home)) as site:
                site.database.require_whole(with_audit_log=True)
                yield from _node(site)
        except DatabaseLost as error:
            yield Finding("database", FAILED, str(error))
        except OSError as error:
            yield Finding("database", FAILED, f"It cannot be opened ({error.strerror}).")


def _keys(home: Home) -> Finding:
    if loose := [path.name for path in (home.path / "keys").iterdir() if path.stat().st_mode & 0o077]:
        return Finding("keys", FAILED, f"Others can read {listed(loose)}. Run `chmod 600` on {home.path / 'keys'}/*.")
    return Finding("keys", OK, "only this account can read them")


def _expiry(check: str, when: datetime, remedy: str) -> Finding:
    left = when + timedelta(seconds=1) - datetime.now(UTC)  # A certificate is valid throughout its last second.
    if left.total_seconds() <= 0:
        return Finding(check, FAILED, f"It expired on {when:%Y-%m-%d}. {remedy}")
    if left < certificates.WARNING:
        return Finding(check, WARNING, f"It expires in {left.days} days, on {when:%Y-%m-%d}. {remedy}")
    return Finding(check, OK, f"valid until {when:%Y-%m-%d}")


def _certificate_and_brokers(home: Home, endpoint: Endpoint) -> Iterator[Finding]:
    assert isinstance(endpoint.login, Certificate)
    try:
        context = endpoint.login.context()
    except FedmqError as error:
        yield Finding("certificate", FAILED, str(error))
        return
    yield _expiry("certificate", certificates.expiry(home.certificate_path.read_text()), "Run `fedmq renew`.")
    ways = [list(_broker(home, endpoint, address, context)) for address in endpoint.addresses]
    one_works = any(all(finding.status != FAILED for finding in way) for way in ways)
    for way in ways:
        for finding in way:
            yield replace(finding, status=WARNING) if one_works and finding.status == FAILED else finding


def _broker(home: Home, endpoint: Endpoint, address: Address, context: ssl.SSLContext) -> Iterator[Finding]:
    """Each step needs the one before, so the first failure is the last finding."""
    step, proxy = "proxy", None
    try:
        proxy = endpoint.proxy(address)
        step, first_hop = ("proxy", proxy.address) if proxy else ("address", address)
        with socket.create_connection((first_hop.host, first_hop.port), timeout=10) as plain:
            yield Finding(step, OK, f"{first_hop} answers")
            if proxy:
                step = "tunnel"
                proxy.tunnel(plain, address)
                yield Finding(step, OK, f"the proxy has connected us to {address}")
            step = "tls"
            with context.wrap_socket(plain, server_hostname=address.host) as secure:
                ends = ssl.cert_time_to_seconds(str((secure.getpeercert() or {})["notAfter"]))
        yield _expiry(step, datetime.fromtimestamp(ends, UTC), "Its administrator must run `fedmq federation renew`.")
        step = "login"
        with closing(probe.Probe(endpoint, address, home.name)) as broker:
            recent = tuple(map(int, re.findall(r"\d+", broker.version)[:2])) >= _OLDEST_BROKER
            yield Finding(step, OK, "the broker accepts our certificate")
            advice = "" if recent else ". Ask its administrator to upgrade to 3.10 or later."
            yield Finding("broker", OK if recent else FAILED, f"RabbitMQ {broker.version}{advice}")
            step = "permissions"
            stamp = broker.round_trip(f"doctor-{secrets.token_hex(4)}")
            skew = time.time() - stamp.timestamp()
            if broker.overreaches():
                yield Finding(step, WARNING, "This login may use others' queues. Have the definitions imported again.")
            else:
                yield Finding(step, OK, "we can use our own mailboxes, and no others")
        yield _clock(skew)
    except (OSError, FedmqError) as error:
        yield Finding(step, FAILED, proxy.unreachable() if proxy and step == "proxy" else explain(error, address))


def _clock(skew: float) -> Finding:
    if abs(skew) > _MAX_SKEW:
        side = "ahead of" if skew > 0 else "behind"
        return Finding("clock", WARNING, f"It is {abs(skew):,.0f} s {side} the broker's. Turn on time synchronisation.")
    return Finding("clock", OK, f"within {abs(skew) + 1:.0f} s of the broker's")


def _disk(home: Home) -> Finding:
    free = shutil.disk_usage(home.path).free
    status = FAILED if free < _NO_DISK else WARNING if free < _LOW_DISK else OK
    advice = "" if status == OK else ". Make room: a run needs several times the size of its model."
    return Finding("disk", status, f"{free / 2**30:,.1f} GiB free{advice}")


def _node(site: Site) -> Iterator[Finding]:
    if problem := site.running and health.problem(site, site.status()):
        yield Finding("node", FAILED, problem)
    for held in health.held_budgets(site):
        yield Finding("budget", WARNING, held)
    try:
        policy = site.policy.read()
        for dataset in site.catalog.all():
            dataset.require_unchanged(slow_calls.at_most(_FILE_SECONDS))
            site.catalog.require_whole(dataset)
    except TimeoutError:
        yield Finding("policy and data", FAILED, f"The file behind {dataset.name} does not answer. Check its mount.")
        return
    except FedmqError as error:
        yield Finding("policy and data", FAILED, str(error))
        return
    yield Finding("policy and data", OK, f"datasets: {listed(dataset.name for dataset in site.catalog.all())}")
    opt_out = "Or accept the risk, with `confine = false` in policy.toml."
    if not policy.confine:
        yield Finding(
            "sandbox", WARNING, "policy.toml turns it off: an approved plan can use the network and read your keys."
        )
    elif problem := confinement.unavailable():
        yield Finding("sandbox", FAILED, f"This host cannot confine plans: {problem}. Use one that can. {opt_out}")
    elif exposed := authorizer.exposed(site):
        yield Finding(
            "sandbox",
            FAILED,
            f"Plans could read {listed(exposed)}, as it lies among Python's libraries. Move it. {opt_out}",
        )
    else:
        if cause := _tried(site, "cpu"):
            advice = f"A container or unit must allow Landlock and seccomp. {opt_out}"
            yield Finding("sandbox", FAILED, f"A trial failed ({cause}). {advice}")
            return
        yield Finding("sandbox", OK, "a trial worker could neither open a socket nor read our key")
        if policy.device != "cpu":
            yield _gpu(site, policy.device)


def _gpu(site: Site, device: str) -> Finding:
    if cause := _tried(site, device):
        advice = 'Check the driver, and that torch is built for it, or set device = "cpu" in policy.toml.'
        return Finding("gpu", FAILED, f"A confined worker could not train on {device} ({cause}). {advice}")
    return Finding("gpu", OK, f"a confined worker computed a gradient on {device}")


def _tried(site: Site, device: str) -> str | None:
    """Why a trial worker failed, if it did."""
    command = [sys.executable, "-P", "-m", trial.__name__, str(site.home.tls_key_path), device]
    done = subprocess.run(command, capture_output=True, text=True)
    return (done.stderr.strip().splitlines() or ["it was killed"])[-1] if done.returncode else None
