"""Who gets into the console, and what it refuses them."""

import csv
import io
import re
import subprocess
import sys
from contextlib import closing

import pytest

from fedmq.node.console import application
from fedmq.node.console.settings import Settings
from fedmq.node.governance import accounts
from fedmq.node.site import Site
from fedmq.shared.errors import ConfigError
from support.commands import cli, offer
from support.plans import Linear
from support.visitor import PASSWORD, Page, Visitor, visiting


@pytest.fixture
def lab(open_lab):
    return open_lab()


@pytest.fixture
def maria(lab):
    with visiting(lab.homes["lyon"]) as visitor:
        yield visitor


def every_route(app):
    for rule in app.url_map.iter_rules():
        for method in rule.methods - {"HEAD", "OPTIONS"} if rule.endpoint != "static" else ():
            yield rule.endpoint, method, re.sub("<.*?>", "1", rule.rule)


def add_viewer(maria):
    accounts.add(maria.app.config["SITE"], "vera", "viewer", PASSWORD)
    (vera := Visitor(maria.app)).log_in("vera")
    return vera


def test_every_page_needs_the_login_and_shows_nothing_without(maria):
    stranger, routes = Visitor(maria.app), list(every_route(maria.app))
    for endpoint, method, url in routes:
        response = stranger.client.request(f"{url}?token=wr%C3%B6ng", method=method, expect_errors=True)
        assert response.status_int in (401, 403) or endpoint == "login.page"
        assert "lyon" not in response.text
    assert len(routes) > 50


def test_a_viewer_changes_nothing_and_sees_no_value(lab, maria):
    (export := lab.folder / "ward.csv").write_text("ward,age\n" + "Psychiatry,4711\nPSYCHIATRY ,4711\n" * 10)
    offer(lab.homes["lyon"].path, export, "ward", "--upper", "ward")
    lab.connect()["lyon"].dataset("ward")["age"].max().request("why not")
    vera = add_viewer(maria)
    for url in ("/datasets/named/ward", "/releases/1"):
        assert "4711" in maria.get(url).text
        assert not re.search("4711|psychiatry", vera.get(url).text, re.IGNORECASE)
    csrf = vera.get("/").html.select_one("[name=csrf]")["value"]
    own = ("login.", "accounts.change_password", "audit.verify")
    for endpoint, method, url in every_route(maria.app):
        reads_files = endpoint.startswith("sources.") or re.match("models.(choose|scor|download)", endpoint)
        if (method == "POST" or reads_files) and not endpoint.startswith(own):
            sent = (
                vera.client.post(url, {"csrf": csrf}, status=403)
                if method == "POST"
                else vera.client.get(url, status=403)
            )
            assert "Only a steward" in sent.text


def test_other_hosts_other_origins_and_forms_without_the_token_are_refused(lab, maria):
    form = {"csrf": maria.get("/").form("pause")["csrf"].value, "paused": "yes"}
    maria.client.get("/", headers={"Host": "localhost.example"}, status=400)
    for data, origin in ((form, "http://localhost:1"), (form, "null"), (form | {"csrf": "x"}, "http://localhost")):
        maria.client.post("/pause", data, headers={"Origin": origin}, status=403)
    maria.client.get("/pause", status=405)
    assert not lab.events("lyon", "paused")
    maria.client.post("/pause", form, status=303)
    policy = maria.client.get("/").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_guessing_is_limited_by_address_and_by_name_and_one_address_locks_nobody_out(maria):
    guesser = Visitor(maria.app, "10.0.0.1")
    assert [guesser.log_in("Maria", f"guess {n}").status for n in range(6)] == [401] * 5 + [429]
    assert "Try again in 15 minutes" in guesser.log_in("maria").text
    assert Visitor(maria.app, "10.0.0.2").log_in("maria").status == 200
    statuses = [Visitor(maria.app, f"10.0.1.{n}").log_in("maria", "guess").status for n in range(31)]
    assert statuses == [401] * 30 + [429] and maria.get("/").status == 200


def test_a_new_password_ends_the_wait(maria):
    locked_out = Visitor(maria.app)
    assert [locked_out.log_in("maria", "a guess").status for _ in range(6)][-1] == 429
    accounts.set_password(maria.app.config["SITE"], "maria", "another set of words")
    assert locked_out.log_in("maria", "another set of words").status == 200


def test_a_form_that_is_sent_after_a_logout_says_that_nothing_was_done(maria):
    page = maria.get("/datasets/named/data")
    Page(maria.client.get("/").forms[0].submit())
    assert "nothing was done" in page.send("edit").text


@pytest.mark.parametrize("age", ["used", "began"])
def test_a_session_expires(maria, age):
    [session] = maria.app.config["SESSIONS"]._sessions.values()
    vars(session)[age] -= {"used": 29 * 60, "began": 11.9 * 3600}[age]
    page = maria.get("/")
    vars(session)[age] -= {"used": 31 * 60, "began": 0.2 * 3600}[age]
    assert page.status == 200 and "has ended, so nothing was done" in page.send("pause").text
    assert "Plans" in maria.get("/plans/").send("login", name="maria", password=PASSWORD).html.h1


def test_a_login_leads_to_no_other_site(maria):
    for wanted in ("//example.org", "/\\example.org", "https://example.org", "/\t/example.org", ""):
        form = {"name": "maria", "password": PASSWORD, "next": wanted}
        assert (
            Visitor(maria.app).client.post("/login", form).headers["Location"].removeprefix("http://localhost") == "/"
        )


def test_a_logout_a_new_password_and_a_removal_each_end_sessions(lab, maria):
    vera, elsewhere, thief = add_viewer(maria), Visitor(maria.app), Visitor(maria.app)
    elsewhere.log_in("vera")
    new = {"password": "another set of words", "again": "another set of words"}
    assert vera.get("/accounts/").send("own", new, current="a guess").focus == "current"
    assert vera.get("/accounts/").send("own", new, current=PASSWORD).status == 200
    assert (vera.get("/").status, elsewhere.get("/").status) == (200, 401)
    lab.owner("lyon", "user", "remove", "vera")
    assert vera.get("/").status == 401
    for name, value in maria.client.cookies.items():
        thief.client.set_cookie(name, value)
    Page(maria.client.get("/").forms[0].submit())
    assert (maria.get("/").status, thief.get("/").status) == (401, 401)


def test_the_first_link_dies_with_the_first_account_however_that_is_made(tmp_path):
    cli("init", "--node", "graz", "--home", home := tmp_path / "graz")
    add = [sys.executable, "-m", "fedmq", "node", "user", "add", "maria", "--home", home]
    with closing(Site.open(home)) as site:
        visitor = Visitor(app := application(site, Settings()))
        page = visitor.get("/first", token=app.config["SESSIONS"].first_token)
        assert b"12 to 1,000 characters" in subprocess.run(add, input=b"short\n", capture_output=True).stderr
        subprocess.run(add, input=f"{PASSWORD}\r\n".encode(), check=True)
        assert site.users.verified("maria", PASSWORD).password_hash.startswith("scrypt:")
        assert PASSWORD.encode() not in b"".join(path.read_bytes() for path in home.glob("node.sqlite*"))
        cli("node", "user", "remove", "maria", "--home", home)
        assert page.send("first", name="eve", password=PASSWORD, again=PASSWORD).status == 403
        assert not site.users.all()


@pytest.mark.parametrize("url", ["http://fedmq.example.org", "fedmq.example.org", "https://", "https://a:port"])
def test_an_address_without_tls_is_refused(url):
    pytest.raises(ConfigError, Settings.of, [], url).match("https://")


def test_a_formula_in_an_export_stays_text(lab, maria):
    digest = lab.submit_text(Linear().source())
    for reason in ("=1+1", " @SUM(A1)", "a;-2+3", 'say "x",\r\n+1'):
        lab.owner("lyon", "plan", "revoke" if reason != "=1+1" else "reject", digest, "--reason", reason)
        lab.owner("lyon", "plan", "approve", digest)
    exported = maria.client.get("/audit/export.csv?text=plan+re").text
    reasons = [row["reason"] for row in csv.DictReader(io.StringIO(exported))]
    assert reasons == ["'=1+1", "' @SUM(A1)", "a;'-2+3", 'say "x",<U+000D><U+000A>+1']
    assert lab.owner("lyon", "audit", "show", "--csv", "--text", "plan re") == exported
