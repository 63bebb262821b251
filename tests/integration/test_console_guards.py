"""What the console refuses, and what its export does to a researcher's words."""

import csv
import io
import re
from contextlib import closing

import pytest

from fedmq.node.console import application
from fedmq.node.site import Site
from support.plans import Linear


@pytest.fixture
def lab(open_lab):
    return open_lab()


@pytest.fixture
def client(lab):
    with closing(Site(lab.homes["lyon"])) as site:
        yield application(site, "the-token").test_client()


def log_in(client):
    assert client.get("/login?token=the-token").status_code == 303
    return re.search(r'name="csrf" value="(.*?)"', client.get("/").text)[1]


def test_every_page_needs_the_login_and_shows_nothing_without(client):
    rules = [rule for rule in client.application.url_map.iter_rules() if rule.endpoint != "static"]
    for rule in rules:
        for method in rule.methods - {"HEAD", "OPTIONS"}:
            response = client.open(re.sub("<.*?>", "1", rule.rule), method=method, query_string={"token": "wröng"})
            assert response.status_code == 401 and "lyon" not in response.text
    assert len(rules) > 12


def test_other_hosts_other_origins_and_forms_without_the_token_are_refused(lab, client):
    form = {"csrf": log_in(client), "paused": "yes"}
    assert client.get("/", headers={"Host": "localhost.example"}).status_code == 400
    for data, origin in ((form, "http://localhost:1"), (form, "null"), (form | {"csrf": "x"}, "http://localhost")):
        assert client.post("/pause", data=data, headers={"Origin": origin}).status_code == 403
    assert client.get("/pause").status_code == 405 and not lab.events("lyon", "paused")
    assert client.post("/pause", data=form).status_code == 303 and lab.events("lyon", "paused")
    policy = client.get("/").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_an_approval_is_of_what_was_shown(lab, client, tmp_path):
    cohort, csrf = lab.cohort(), log_in(client)
    cohort.submit(Linear())
    shown = re.search(r'name="shown" value="(.*?)"', client.get(page := f"/plans/{lab.pending()}").text)[1]
    cohort.submit(Linear(), assets={"extra": lab.folder / "lyon.csv"})
    form = {"csrf": csrf, "researcher": "ann", "dataset": "data", "shown": shown, "decision": "approved"}
    assert "has changed since" in client.post(page, data=form).text
    assert "Give a reason" in client.post(page, data=form | {"decision": "rejected", "reason": " "}).text
    assert lab.pending()


def test_a_formula_in_the_export_stays_text(lab, client):
    log_in(client)
    for reason in ("=1+1", " @SUM(A1)", "a;-2+3", 'say "x",\r\n+1'):
        lab.cohort().submit(Linear())
        lab.owner("lyon", "plan", "revoke" if reason != "=1+1" else "reject", digest(lab), "--reason", reason)
        lab.owner("lyon", "plan", "approve", digest(lab))
    exported = client.get("/audit/export.csv?text=plan+re").text
    reasons = [row["reason"] for row in csv.DictReader(io.StringIO(exported))]
    assert reasons == ["'=1+1", "' @SUM(A1)", "a;'-2+3", 'say "x",<U+000D><U+000A>+1']
    assert lab.owner("lyon", "audit", "show", "--csv", "--text", "plan re") == exported


def digest(lab):
    return lab.listing("lyon", "plan", "list")[0]["hash"]
