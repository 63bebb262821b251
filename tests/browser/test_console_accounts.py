"""Getting into the console, in real Chromium: the first link, a viewer, and the way through a proxy that does TLS."""

import pytest

from support.browser import console
from support.commands import cli
from support.plans import Linear
from support.steward import AXE, Steward
from support.tls_proxy import tls_proxy
from support.visitor import PASSWORD

pytestmark = pytest.mark.slow


def test_a_new_node_has_one_first_link_and_every_page_is_in_order(browser, tmp_path):
    cli("init", "--node", "graz", "--home", tmp_path / "graz")
    with console(tmp_path / "graz") as link:
        steward = Steward(browser, tmp_path / "downloads")
        browser.get(link)
        steward.fill({"Name": "maria", "Password": "short", "The same again": "short"})
        steward.enter("Name")
        assert steward.focus == "Password" and steward.value("Name") == "maria"
        steward.inspect("first")
        steward.make_first_account(link)
        order = steward.tab_order()
        assert order[:3] == ["Skip to the content", "Log out", "Overview"] and "Pause all work" in order
        empty = {
            "Overview": "Not running",
            "Inbox": "Nothing waits",
            "Studies": "No researcher",
            "Plans": "No researcher",
        }
        empty |= {
            "Releases": "No value",
            "Models": "No researcher",
            "Disclosures": "Nothing left",
            "Audit": "user added",
        }
        for page, words in (empty | {"Datasets": "no data yet", "Add a dataset": "may not read any folder"}).items():
            steward.enter(page)
            assert steward.sees(words)
        steward.enter("Read from a database")
        steward.inspect("database")
        steward.enter("Log out")
        steward.inspect("login")
        browser.get(link)
        assert steward.sees("This link has been used")
    with console(tmp_path / "graz") as address:
        assert "token" not in address


def test_a_viewer_reads_and_decides_nothing(lab, steward):
    lab.cohort().submit(Linear())
    steward.enter("Accounts")
    steward.fill({"Name": "auditor", "First password": PASSWORD, "The same again": PASSWORD})
    steward.enter("Name")
    steward.inspect("accounts")
    steward.enter("Log out")
    steward.log_in("auditor", "not the password")
    assert steward.focus == "Password" and steward.value("Name") == "auditor"
    steward.log_in("auditor")
    for way in (["Overview"], ["Inbox", "Review the plan"], ["Datasets", "data"], ["Policy"]):
        steward.go(*way)
        assert not steward.all("main button") and "First values" not in steward.text


@pytest.mark.parametrize("passes_host", [True, False])
def test_the_console_works_behind_a_proxy(lab, browser, tmp_path, passes_host):
    with tls_proxy(tmp_path, "fedmq.test", passes_host) as proxy:
        options = ["--url", f"https://fedmq.test:{proxy.port}/lyon/", "--host", "127.0.0.2", "--port", proxy.behind]
        with console(lab.homes["lyon"].path, *options) as link:
            assert link.startswith(f"https://fedmq.test:{proxy.port}/lyon/first?")
            steward = Steward(browser, tmp_path / "downloads").make_first_account(link)
            steward.go("Pause all work", "Datasets")
            assert browser.current_url == f"https://fedmq.test:{proxy.port}/lyon/datasets/"
            cookies = browser.get_cookies()
            assert cookies and all(cookie["secure"] and cookie["httpOnly"] for cookie in cookies)
    assert lab.events("lyon", "paused")[0]["by"] == "maria (console)"


def test_the_accessibility_checks_can_fail(browser, tmp_path):
    if not AXE.exists():
        pytest.skip("every page is checked with axe-core only after `make axe`")
    (page := tmp_path / "page.html").write_text("<main><p style='color: #ccc'>Pale</p><input></main>")
    browser.get(page.as_uri())
    pytest.raises(AssertionError, Steward(browser, tmp_path / "downloads").inspect, "pale")
