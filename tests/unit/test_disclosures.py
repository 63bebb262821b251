"""The account of what left, against a plain count of the audit log's entries."""

import json
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing, contextmanager
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmq import ConfigError
from fedmq.node.governance.disclosures import Account, Question
from fedmq.node.site import Site
from fedmq.shared.serde.messages import Role
from fedmq.shared.trust.home import Home
from support.accountant import opacus
from support.commands import cli, cli_json

ZONES = ["UTC", "Europe/Paris", "America/Santiago", "Asia/Kathmandu", "Pacific/Kiritimati", "Australia/Lord_Howe"]


@contextmanager
def new_site(folder):
    with closing(Site(Home.create(folder / "lyon", "lyon", Role.NODE))) as site:
        yield site


@pytest.fixture
def site(tmp_path):
    with new_site(tmp_path) as opened:
        yield opened


def release(site, time, **details):
    entry = {"researcher": "ann.1", "command": "train", "dataset": "heart", "bytes": 10, "protection": "clear"}
    site.audit.record("release", time=time, **entry | details)


def listed(site, *options):
    return cli_json("node", "disclosures", *options, "--home", site.home.path)


@pytest.mark.parametrize(
    ("zone", "first", "last"),  # the first and the last second of March there, in UTC
    [
        ("UTC", "2026-03-01T00:00:00", "2026-03-31T23:59:59"),
        ("Europe/Paris", "2026-02-28T23:00:00", "2026-03-31T21:59:59"),
        ("Asia/Kathmandu", "2026-02-28T18:15:00", "2026-03-31T18:14:59"),
        ("America/Los_Angeles", "2026-03-01T08:00:00", "2026-04-01T06:59:59"),
    ],
)
def test_a_month_has_its_first_and_last_second_in_each_zone(site, zone, first, last):
    first, last, second = datetime.fromisoformat(f"{first}Z"), datetime.fromisoformat(f"{last}Z"), timedelta(seconds=1)
    for size, moment in {1: first - second, 10: first, 100: last, 1000: last + second}.items():
        release(site, moment.isoformat(), bytes=size)
    march = ["--from", "2026-03-01", "--to", "2026-03-31", "--zone", zone]
    [line] = listed(site, *march)
    assert (line["times"], line["bytes"], line["first_day"], line["last_day"]) == (2, 110, "2026-03-01", "2026-03-31")
    assert [one["time"][:19] for one in listed(site, *march, "--entries")] == [
        "2026-03-31T23:59:59",
        "2026-03-01T00:00:00",
    ]
    assert line["time_zone"] == zone and f"time zone {zone}" in cli(
        "node", "disclosures", *march, "--home", site.home.path
    )


_MOMENTS = st.integers(0, 400 * 96).map(
    lambda quarters: datetime(2025, 12, 1, tzinfo=UTC) + timedelta(minutes=15 * quarters)
)
_ENTRIES = st.tuples(_MOMENTS, st.sampled_from([-1, 0, 1]), st.sampled_from(["ann", "bob"]), st.integers(0, 10**12))


@settings(max_examples=40)
@given(
    st.lists(_ENTRIES, max_size=40),
    st.sampled_from(ZONES),
    st.integers(0, 400),
    st.integers(0, 400),
    st.integers(0, 40),
)
def test_totals_periods_and_entries_agree_with_a_plain_count(entries, zone, start, length, counted_early):
    first = date(2025, 12, 1) + timedelta(start)
    question, expected = Question(first, first + timedelta(length), ZoneInfo(zone)), []
    with tempfile.TemporaryDirectory() as folder, new_site(Path(folder)) as site:
        for index, (moment, seconds, name, size) in enumerate(entries):  # in any order, as after a clock's jump
            moment += timedelta(seconds=seconds)
            site.audit.record("request", researcher=f"{name}.1")
            release(site, moment.isoformat(), researcher=f"{name}.1", bytes=size)
            if question.first <= (day := moment.astimezone(question.zone).date()) <= question.last:
                expected.append((site.audit.last_number(), name, size, day))
            if index == counted_early:
                site.tallies.catch_up()
        lines = (account := Account(site, question)).lines()
        assert {line.researcher: line.times for line in lines} == Counter(name for _, name, _, _ in expected)
        assert sum(line.bytes for line in lines) == sum(size for _, _, size, _ in expected)
        assert [one["number"] for one in account.entries()] == [number for number, *_ in reversed(expected)]
        assert [one["number"] for one in account.entries(before=30)] == [n for n, *_ in reversed(expected) if n < 30]
        periods = account.periods(lines)
        assert [one.times for one in periods] == [
            sum(p.first <= day <= p.last for *_, day in expected) for p in periods
        ]
        assert sum(one.times for one in periods) == len(expected)


def test_the_cost_of_a_step_is_worked_out_once(site):
    release(site, "2026-03-01T12:00:00+00:00", delta=1e-5, noise=1.0, rate=0.25, steps=6)
    [first] = listed(site)
    assert first["epsilon"] == pytest.approx(opacus((1.0, 0.25, 6), delta=1e-5))
    site.database.execute("UPDATE step_costs SET cost = zeroblob(length(cost))")
    assert listed(site)[0]["epsilon"] == 0
    site.verify_audit()
    assert listed(site) == [first]


def test_what_an_old_entry_lacks_stays_blank(site):
    site.audit.record("release", researcher="ann.1", command="masking mask", dataset="heart", bytes=5)
    site.audit.record("objects", researcher="ann.1", command="get", id="7", bytes=800)
    site.audit.record("failure", researcher="ann.1", command="train", dataset="heart", kind="PlanError")
    site.audit.record("answer", researcher="ann.1", command="ping", bytes=9)
    wanted = ("kind", "dataset", "bytes", "protection", "epsilon", "decided_by")
    assert [tuple(line[name] for name in wanted) for line in listed(site)] == [
        ("Values through pointers", "", 800, "", None, ""),
        ("Parts of secure sums", "heart", 5, "", None, ""),
        ("Refusals and errors", "heart", None, "", None, ""),
    ]
    assert {line.privacy_cost for line in Account(site, Question()).lines()} == {""}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--researcher", "anne"], "this node has had: ann"),
        (["--dataset", "hart"], "this node has had: heart"),
        (["--study", "abcdef"], "ID of a study"),
        (["--from", "03/01/2026"], "YYYY-MM-DD"),
        (["--to", "9999-12-31"], "YYYY-MM-DD"),
        (["--from", "2026-03-02", "--to", "2026-03-01"], "lies before"),
        (["--zone", "europe/pariss"], "Did you mean 'Europe/Paris'"),
        (["--zone", "../../etc/passwd"], "Europe/Paris"),
    ],
)
def test_a_slip_does_not_read_as_if_nothing_had_left(site, options, message):
    release(site, "2026-03-01T12:00:00+00:00")
    pytest.raises(ConfigError, listed, site, *options).match(message)


@pytest.mark.parametrize("edit", ["'$.time', 'noon'", "'$.time', NULL", "'$.bytes', 'many'", "'$.researcher', 7"])
def test_an_edited_entry_stops_neither_the_account_nor_its_own_discovery(site, edit):
    release(site, "2026-03-01T12:00:00+00:00")
    release(site, "2026-03-01T12:00:01+00:00")
    with closing(sqlite3.connect(site.home.path / "node.sqlite")) as database, database:
        database.execute(f"UPDATE audit SET entry = json_set(entry, {edit}) WHERE number = 2")
    assert [entry["number"] for entry in listed(site, "--entries")] == [3] and listed(site)[0]["bytes"] == 10
    pytest.raises(ConfigError, site.verify_audit).match("entry 2 was edited")


def test_verifying_the_log_mends_tallies_that_were_tampered_with(site):
    release(site, "2026-03-01T12:00:00+00:00")
    before = listed(site)
    with closing(sqlite3.connect(site.home.path / "node.sqlite")) as database, database:
        database.execute("DELETE FROM tallies")
    cli("node", "audit", "verify", "--home", site.home.path)
    assert listed(site) == before and json.dumps(before).count("heart") == 1
