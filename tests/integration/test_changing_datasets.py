"""Changing a dataset in the console and by command, and what the console may not read. No node need run."""

import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from fedmq import ConfigError
from fedmq.node.site import Site
from support import dicom, postgres, table
from support.commands import cli, cli_json, offer
from support.post import federation
from support.visitor import visiting


@pytest.fixture
def home(tmp_path):
    return federation(tmp_path, ("ann", "bob"), ("lyon",))[1]["lyon"]


@pytest.fixture
def exports(tmp_path):
    (folder := tmp_path / "exports").mkdir()
    table(40, 1).assign(mrn=[f"M{4100 + n}" for n in range(40)]).to_csv(folder / "ward.csv", index=False)
    return folder


@pytest.fixture
def maria(home, exports):
    with visiting(home, exports) as visitor:
        yield visitor


def shown(home, name):
    return cli_json("node", "dataset", "show", name, "--home", home.path)


def stored(home, name):
    with closing(Site(home)) as site:
        return site.catalog.get(name)


def add(page, name):
    page = page.send("draft", patients="none", step="continue")
    return page.send("result", name=name, researchers=["ann"], allow=["train"], step="apply")


def test_nothing_outside_the_named_folders_is_read_or_shown_to_exist(home, exports, maria, tmp_path):
    (secret := tmp_path / "secret.csv").write_text("salary\n31337\n")
    (exports / "link.csv").symlink_to(secret)
    (exports / "parts").mkdir()
    (exports / "parts" / "a.parquet").symlink_to(secret)
    ways = [secret, tmp_path / "absent.csv", exports / ".." / "secret.csv", exports / "link.csv", exports / "parts"]
    for path in (*ways, "secret.csv", "~", f"{exports}/\0", home.path / "policy.toml"):
        page = maria.get("/datasets/read", path=str(path))
        assert "The console may not read" in page.text and page.focus == "path" and "31337" not in page.text
    assert "link.csv" not in maria.get("/datasets/add").text
    assert "may not read" in maria.get("/datasets/add", at=tmp_path).text
    with visiting(home, tmp_path) as above_the_home:
        assert "lyon/" not in above_the_home.get("/datasets/add").text
        for path in (home.path / "node.sqlite", tmp_path):
            assert "may not read" in above_the_home.get("/datasets/read", path=path).text


def test_a_file_that_the_system_withholds_is_named_with_the_cause(home, exports):
    (exports / "locked.csv").symlink_to("/proc/self/mem")  # Even root cannot read its start.
    with visiting(home, exports, exports.joinpath("locked.csv").resolve().parent) as maria:
        page = maria.get("/datasets/read", path=exports / "locked.csv")
    assert page.focus == "path" and "locked.csv: Input/output error" in page.text


def test_a_database_is_added_with_a_typed_query_and_no_secret_of_the_machine(home, exports, maria, tmp_path):
    for path in (exports / "cdm.db", tmp_path / "other.db"):
        with closing(sqlite3.connect(path)) as database:
            table(30, 2).to_sql("visits", database, index=False)
    (exports / "link.db'").symlink_to(tmp_path / "other.db")
    server = "postgresql://reader@127.0.0.1:1/cdm"
    for field, fields in [
        ("url", {"url": f"sqlite:///{exports}/link.db'"}),
        ("url", {"url": f"sqlite:///{tmp_path}/other.db"}),
        ("url", {"url": f"{server}?passfile=/etc/passwd"}),
        ("password_env", {"url": server, "password_env": "HOME"}),
        ("password_file", {"url": server, "password_file": str(home.path / "member.json")}),
    ]:
        assert (
            maria.get("/datasets/read", database="yes").send("draft", fields, table="visits", step="preview").focus
            == field
        )
    page = maria.get("/datasets/read", path=exports / "cdm.db").send("draft", table="visits", step="either")
    assert "30 rows" in page.text and page.send("draft", table="", sql="SELECT z", step="either").focus == "sql"
    page = page.send("draft", table="", sql="SELECT a, y\r\nFROM visits", step="either")
    assert "cdm is now offered" in add(page, "cdm").text
    page = maria.get("/datasets/named/cdm/read").send("draft", sql="SELECT a, y FROM visits LIMIT 20", step="continue")
    assert "It had 30 rows, and now has 20" in page.text
    page.send("result", step="apply")
    assert (shown(home, "cdm")["rows"], list(shown(home, "cdm")["columns"])) == (20, ["a", "y"])


def test_a_server_is_read_with_a_password_from_a_named_folder(home, exports, maria, postgres_server):
    postgres_server.execute("CREATE TABLE IF NOT EXISTS doses AS SELECT n / 8.0 AS dose FROM generate_series(1, 50) n")
    (secret := exports / "password").write_text(f"{postgres.PASSWORD}\n")
    fields = {"url": postgres_server.url, "table": "doses", "password_file": str(secret)}
    page = add(maria.get("/datasets/read", database="yes").send("draft", fields, step="either"), "doses")
    assert "50 rows" in page.text and postgres.PASSWORD not in page.response.text


def test_scans_are_offered_as_by_command_without_their_patients_numbers(home, exports, maria):
    for number in range(3):
        dicom.series(
            exports / "ct" / f"Name{number}", np.ones((2, 4, 4), np.int16), patient=f"MRN-{number}", PatientSex="F"
        )
    page = maria.get("/datasets/read", path=exports / "ct").send("draft", open="PatientSex", step="either")
    assert page.ticked("offered") == ["scan", "PatientSex"]
    page = page.send("draft", step="continue")
    assert "MRN-" not in page.text and "Name0" not in page.text
    page.send("result", name="ct", researchers=["ann"], allow=["train"], step="apply")
    offer(home.path, exports / "ct", "by-command", "--open", "PatientSex")
    assert shown(home, "ct")["columns"] == shown(home, "by-command")["columns"]
    page = maria.get("/datasets/named/by-command/read").send("draft", step="continue")
    assert "the same rows, columns and values" in page.text


def test_reading_again_keeps_every_option_also_with_odd_names(home, maria, tmp_path):
    rows = "".join(f"{n}\t0{n}/02/2024\t{n},5\tk.A.\tx{n % 2}\t{n}\n" for n in range(1, 10))
    (path := tmp_path / "odd.txt").write_text(f'Title\nno\tday\tdo\u200bse, mg\t<b>"lab\tkind\ta=b\n{rows}')
    flags = [
        "--sep",
        "tab",
        "--skip",
        1,
        "--dates",
        "dmy",
        "--decimal",
        ",",
        "--na",
        "k.A.",
        "--id",
        "no",
        "--hide",
        "no",
    ]
    flags += [
        "--hide",
        "a=b",
        "--rename",
        "kind=sort",
        "--derive",
        'twice="a=b" -- doubled\n* 2',
        "--categories",
        "kind=x0,x1",
    ]
    offer(home.path, path, "odd", *flags)
    before = stored(home, "odd")
    page = maria.get("/datasets/named/odd/read").send("draft", step="continue")
    page = page.send("result", step="preview").send("draft", step="either")
    assert "the same rows, columns and values" in page.text
    page.send("result", step="apply")
    assert (stored(home, "odd").reading, stored(home, "odd").digest) == (before.reading, before.digest)


def test_an_error_is_at_its_own_field(exports, maria):
    wrong = {"na": "z=999", "derive": "old=a >", "encoding": "Windows", "rename": "a", "text": "z", "header": "one"}
    for field, text in wrong.items():
        page = maria.get("/datasets/read", path=exports / "ward.csv").send("draft", {field: text}, step="either")
        assert page.focus == field and page.form("draft")[field].value == text


def test_what_is_applied_is_what_was_previewed(home, exports, maria):
    result = maria.get("/datasets/read", path=exports / "ward.csv").send("draft", patients="none", step="continue")
    table(40, 1).assign(remark=1).to_csv(exports / "ward.csv", index=False)
    page = result.send("result", name="ward", researchers=["ann"], allow=["train"], step="apply")
    assert "The columns have changed" in page.text and "remark" in page.ticked("offered")
    result = page.send("draft", step="continue")
    assert result.form("result")["name"].value == "ward" and result.ticked("allow") == ["train"]
    table(39, 1).assign(remark=1).to_csv(exports / "ward.csv", index=False)
    assert "has changed since it was shown" in result.send("result", step="apply").text
    assert not cli_json("node", "dataset", "list", "--home", home.path)


def test_a_column_that_was_hidden_in_another_tab_is_not_shown_again(home, exports, maria):
    add(maria.get("/datasets/read", path=exports / "ward.csv"), "ward")
    old = maria.get("/datasets/named/ward/read").send("draft", step="continue")
    cli("node", "dataset", "update", "ward", "--hide", "a", "--home", home.path)
    page = old.send("result", step="apply")
    assert (
        "has changed since" in page.text
        and "a" not in page.ticked("offered")
        and "a" not in shown(home, "ward")["columns"]
    )


def test_an_identifying_column_that_is_switched_on_is_named_before_it_is_offered(exports, maria):
    for offered, is_named in ((["a"], False), (["a", "mrn"], True)):
        page = maria.get("/datasets/read", path=exports / "ward.csv")
        page = page.send("draft", offered=offered, patients="column:mrn", step="continue")
        assert "Step 2" in page.text and ("will get them as they are: mrn" in page.text) == is_named


def test_a_column_that_is_switched_off_stays_off(home, exports, maria):
    page = maria.get("/datasets/read", path=exports / "ward.csv")
    page = page.send("draft", offered=["a"], sep=";", step="preview").send("draft", sep="", step="preview")
    assert page.ticked("offered") == ["a"]
    add(page, "ward")
    link = {"lost": "b", "now-0": "none", "listed": "b", "offered": "b", "patients": "column:b"}
    assert maria.get("/datasets/named/ward/read", **link).ticked("offered") == ["a"]


def test_columns_that_differ_only_in_case_keep_their_own_switches_under_new_names(home, exports, maria):
    (path := exports / "tests.csv").write_text("hiv,HIV,age\n" + "1,2,3\n" * 12)
    offer(home.path, path, "tests", "--hide", "HIV")
    path.write_text("tested (1=yes),result,age,AGE\n" + "1,2,3,4\n" * 12)
    page = maria.get("/datasets/named/tests/read")
    assert page.ticked("offered") == ["age"]
    page = page.send("draft", {"now-0": "column:tested (1=yes)", "now-1": "column:result"}, step="continue")
    page.send("result", step="apply")
    facts = shown(home, "tests")
    assert (list(facts["columns"]), sorted(facts["hidden"])) == (["hiv", "age"], ["AGE", "result"])


def test_a_file_whose_name_is_not_utf_8_can_be_chosen(home, exports, maria):
    (exports / "ward.csv").rename(exports / os.fsdecode(b"Station-M\xfcller.csv"))
    link = maria.get("/datasets/add").html.select_one(".list a")["href"]
    assert "ward is now offered" in add(maria.get(link), "ward").text


def test_a_moved_file_and_renamed_columns_by_command(home, exports):
    offer(home.path, exports / "ward.csv", "ward", "--id", "mrn", "--hide", "mrn", "--hide", "b", "--hide", "c")
    before = stored(home, "ward")
    frame = table(40, 1).assign(mrn=[f"M{4100 + n}" for n in range(40)])
    frame.rename(columns={"mrn": "case", "a": "alpha", "b": "beta"}).to_csv(moved := exports / "new.csv", index=False)
    renamed = ["--now", "mrn=case", "--now", "a=alpha", "--now", "b=beta"]
    cli("node", "dataset", "update", "ward", moved, *renamed, "--home", home.path)
    assert stored(home, "ward").digest == before.digest and shown(home, "ward")["path"] == str(moved)
    cli("node", "dataset", "update", "ward", "--forget", "c", "--home", home.path)
    assert list(shown(home, "ward")["columns"]) == ["a", "c", "y", "value", "mrn"]


def test_a_budget_says_what_shares_it_and_a_dataset_that_nobody_could_use_is_refused(home, exports, maria):
    ward = [exports / "ward.csv", "--id", "mrn"]
    offer(home.path, ward[0], "first", *ward[1:], allow="stats")
    for command in ("edit", "update"):
        budget = ["node", "dataset", command, "first", "--epsilon", 2, "--delta", 1e-5, "--home", home.path]
        pytest.raises(ConfigError, cli, *budget).match("Nobody could use first")
    page = maria.get("/datasets/named/first").send("edit", allow=["train", "stats"], epsilon="2", delta="1e-5")
    assert page.focus == "for_good" and page.send("edit", for_good=True).status == 200
    page = maria.get("/datasets/read", path=ward[0]).send("draft", patients="none", step="continue")
    assert "already has a privacy budget, which the dataset will share" in page.text
    pytest.raises(ConfigError, offer, home.path, ward[0], "second", *ward[1:], allow="stats").match("budget of first")
    offer(home.path, ward[0], "second", *ward[1:], allow="train")
    page = maria.get("/datasets/named/first")
    assert all(words in page.text for words in ("of 2, at δ 0.00001", "this budget, as second", "stats cannot work"))
    for field, wrong in (("epsilon", {"delta": ""}), ("epsilon", {}), ("delta", {"epsilon": "2", "delta": "0.5"})):
        assert maria.get("/datasets/named/first").send("edit", {"epsilon": ""} | wrong).focus == field


def test_a_held_budget_waits_in_the_inbox_until_its_spending_is_stated(home, exports, maria):
    offer(home.path, exports / "ward.csv", "ward", "--id", "mrn", "--epsilon", 2, "--delta", 1e-5)
    maria.app.config["SITE"].ledger.hold_all()
    assert "budget is held" in maria.get("/inbox").text
    assert maria.get("/datasets/named/ward").send("spent", spent="-1").focus == "spent"
    maria.get("/datasets/named/ward").send("spent", spent="1,5")
    assert shown(home, "ward")["budget"]["spent"] == pytest.approx(1.5) and "Nothing waits" in maria.get("/inbox").text


def test_a_misspelt_researcher_is_refused(home, exports, maria):
    offer(home.path, exports / "ward.csv", "ward", "--id", "mrn")
    edit = ["node", "dataset", "edit", "ward", "--home", home.path, "--researcher"]
    for slip in ("Ann", "anne", "al"):
        pytest.raises(ConfigError, cli, *edit, slip).match("Did you mean")
    form = maria.get("/datasets/named/ward").form("edit")
    sent = [(name, "zoe" if name == "researchers" else value) for name, value in form.submit_fields()]
    assert "No researcher on the roster is named zoe" in maria.client.post(form.action, sent, status=400).text
    assert "knows no researcher named zoe yet" in cli(*edit, "zoe")  # The node may not have heard of her.


def test_the_policy_keeps_its_comments_and_the_console_cannot_lift_confinement(home, maria):
    form = maria.get("/policy/").form("rules")
    (path := home.path / "policy.toml").write_text(
        f"# Agreed with the DPO.\n{path.read_text()}\n[datasets.x]\nallow = []\n"
    )
    form["min_cell"], form["require_secure"], form["approval_days"] = "11", True, "90"
    form.submit(status=303)
    cli("node", "policy", "set", "approval_days=", "device=cuda:1", "--home", home.path)
    rules = cli_json("node", "policy", "show", "--home", home.path)
    wanted = {"min_cell": 11, "require_secure": True, "approval_days": None, "device": "cuda:1", "confine": True}
    assert wanted.items() <= rules.items() and "x" in rules["datasets"] and "the DPO" in path.read_text()
    for wrong in ("min_cel=3", "min_cell=0", "min_cell", "datasets=1", "approval=maybe"):
        pytest.raises(ConfigError, cli, "node", "policy", "set", wrong, "--home", home.path)
