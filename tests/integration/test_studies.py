"""A study as owners decide on it, and as its record replays it."""

import time
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from fedmq import ConfigError, DataError, Experiment, PolicyError, RoundError
from fedmq.shared.serde.messages import Preparation, Where
from support import hospitals, until
from support.commands import cli
from support.plans import Linear

NODES = ("lyon", "nice", "oslo")
TERMS = {"title": "Dose and outcome", "purpose": "To learn.", "reference": "EC-17"}
LYON = hospitals()["lyon"]
ALL_BUT_TWO = f"a > {LYON.a.nsmallest(2).max()}"


def studies(lab, node="lyon"):
    return lab.listing(node, "study", "list")


def approved(lab, directory, nodes=("lyon",), **terms):
    cohort = lab.cohort().study(directory, **TERMS | terms)
    for node in nodes:
        lab.owner(node, "study", "approve", studies(lab, node)[-1]["id"])
    return cohort


def test_without_a_study_only_plain_expressions_are_evaluated(open_lab):
    cohort = open_lab(approval=False).cohort()
    plain = cohort.where("a > -0.5 AND b IS NOT NULL").derive(high="c > 0")
    assert plain.count("high").sum() == (LYON.a > -0.5).sum()
    for free in (cohort.where("a > b"), cohort.derive(a="a * (b > 0)")):
        for ask in (free.describe, lambda free=free: Experiment(Linear(), free).run(1)):
            pytest.raises(PolicyError, ask).match("^lyon: .*needs a study")
    pytest.raises(PolicyError, cohort.where(ALL_BUT_TWO).count).match("leave out none or at least")


def test_one_decision_allows_its_expressions_and_exclusions_and_each_audit_entry_names_it(open_lab, tmp_path, capsys):
    lab = open_lab()
    cohort = lab.cohort().study(tmp_path / "study", **TERMS).where(ALL_BUT_TWO).where("a + b > -2")
    [study] = studies(lab)
    assert (study["status"], study["researcher"], study["columns"]) == ("pending", "ann", list(LYON))
    assert f"fedmq node study approve {study['id']}" in capsys.readouterr().err
    pytest.raises(RoundError, cohort.count, timeout=0.3).match("approval pending")
    flow = lab.background(cohort.flow)
    told = " ".join(lab.owner("lyon", "study", "approve", study["id"][:6]).split())
    assert all(words in told for words in (*TERMS.values(), "any expression", "differ by a few patients"))
    assert "exact times" not in told
    kept = LYON.query(ALL_BUT_TWO)
    assert flow.result(60)["rows"].tolist() == [60, 58, len(kept.query("a + b > -2"))]
    assert {(entry["study"], entry["title"]) for entry in lab.events("lyon", "release")} == {
        (study["id"], TERMS["title"])
    }
    pytest.raises(PolicyError, cohort.where("a > 9 OR b > 2").count).match("min_rows")
    pytest.raises(RoundError, lab.cohort("bob").study(tmp_path / "bob", **TERMS).count, timeout=0.3).match("approval")


def test_a_call_gives_up_in_time_while_the_sites_cannot_be_compared_yet(open_lab, tmp_path):
    cohort = open_lab(nodes=NODES).cohort().study(tmp_path / "study", **TERMS)
    for call in (cohort.count, cohort.describe):
        pytest.raises(RoundError, call, timeout=0.3).match("approval pending")


def test_a_plan_in_a_study_needs_its_own_approval_and_gets_only_its_rows_and_columns(open_lab, tmp_path):
    class Looking(Linear):
        def data(self, source):
            frame = source.frame()
            assert list(frame) == ["a", "b", "value", "c"] and (frame.c == frame.a * frame.b).all() and len(frame) == 58
            return super().data(source)

    lab = open_lab()
    cohort = approved(lab, tmp_path / "study", columns=["a", "b", "value"]).where(ALL_BUT_TWO).derive(c="a * b")
    running = lab.background(Experiment(Looking(), cohort).run, 1)
    lab.owner("lyon", "plan", "approve", lab.pending())
    running.result(60)
    assert [entry["study"] for entry in lab.events("lyon", "request")] == [studies(lab)[0]["id"]]


def test_a_changed_client_reads_no_column_outside_the_study(open_lab, tmp_path):
    cohort = approved(open_lab(), tmp_path / "study", columns=["a", "b"])
    pytest.raises(DataError, cohort.where, "y = 1").match("no column 'y'")
    nodes, terms = cohort.summing(), cohort[0].preparation.study
    [assignment] = nodes._assignments.values()
    outside = Preparation(study=terms).with_changes([Where("y + 0 = 7")])
    nodes._assignments["lyon"] = type(assignment)("data", preparation=outside)
    pytest.raises(DataError, nodes._asked, "count", {"grouping": {}}).match("no column 'y'")


def test_a_study_can_be_rejected_or_ended_and_other_terms_need_a_new_decision(open_lab, tmp_path):
    lab = open_lab(approval=False)  # which is about plans
    cohort = approved(lab, tmp_path / "study", until=date.today() + timedelta(30))
    assert cohort.where("a > b").count() == (LYON.a > LYON.b).sum()
    wider = lab.cohort().study(tmp_path / "study", **TERMS, exact_times=True)
    first, second = studies(lab)
    assert second["status"] == "pending" and "exact times" in lab.owner("lyon", "study", "show", second["id"])
    lab.owner("lyon", "study", "reject", second["id"], "--reason", "too much")
    pytest.raises(PolicyError, wider.count).match("rejected the study .*too much")
    lab.owner("lyon", "study", "end", first["id"])
    pytest.raises(PolicyError, cohort.where("a > c").count).match("ended the study")
    lab.owner("lyon", "study", "approve", first["id"], "--until", "9000-01-01")
    assert studies(lab)[0]["until"] == first["until"] == str(date.today() + timedelta(30))
    soon = pd.Timestamp.now() + pd.Timedelta(seconds=1)
    lab.owner("lyon", "study", "approve", first["id"], "--until", soon.isoformat())
    until(lambda: time.time() > soon.to_pydatetime().timestamp())
    pytest.raises(PolicyError, cohort.where("b > c").count).match("approval held until")
    assert cohort.where("a > b").count() == (LYON.a > LYON.b).sum()  # from the record


def test_a_selection_that_a_study_allowed_is_not_allowed_outside_it(open_lab, tmp_path):
    lab, limit = open_lab(), LYON.a.sort_values().iloc[30]
    lab.cohort().where(f"a >= {limit}").describe()
    assert approved(lab, tmp_path / "study", columns=["a"]).where(f"a > {limit}").count() == 29
    pytest.raises(PolicyError, lab.cohort().where(f"a > {limit}").describe).match("differ by fewer")


def test_a_study_does_not_outlive_its_dataset(open_lab, tmp_path):
    lab = open_lab()
    approved(lab, tmp_path / "study")
    lab.owner("lyon", "dataset", "remove", "data")
    assert [study["status"] for study in lab.listing("lyon", "study", "list")] == ["lapsed"]


def script(federation, directory):
    cohort = federation.search("data", timeout=1).where("a > -2").study(directory, **TERMS).derive(both="a * b")
    fit = cohort.propensity("y ~ c").glm(formula="value ~ y + both", family="gaussian", weights="weight")
    with pytest.raises(PolicyError, match="min_cell"):
        cohort.histogram("a", 200)
    return cohort.flow(), cohort.table_one(["a", "both"], by="y"), fit.summary()


@pytest.mark.filterwarnings("ignore:No answer from")
def test_a_script_replays_with_the_nodes_offline_and_asks_again_where_a_dataset_has_changed(open_lab, tmp_path):
    lab, directory = open_lab(nodes=NODES), tmp_path / "study"
    approved(lab, directory, NODES)
    first = script(lab.connect(), directory)
    released = len(lab.events("lyon", "release"))
    for node in NODES:
        lab.stop(node)
    for replayed, expected in zip(script(lab.connect(), directory), first, strict=True):
        pd.testing.assert_frame_equal(replayed, expected, check_exact=True)
    offline = lab.connect().search("data", timeout=0.1).study(directory, **TERMS)
    pytest.raises(DataError, offline.describe).match("not in the study's record")
    for node in NODES:
        lab.start(node)
    online = lab.cohort().study(directory, **TERMS)
    assert online.where("a > -2").flow().equals(first[0]) and len(lab.events("lyon", "release")) == released
    LYON[:40].to_csv(lab.folder / "lyon.csv", index=False)
    lab.owner("lyon", "dataset", "update", "data")
    pytest.raises(RoundError, online.describe).match("^lyon: .*updated after the search")
    assert script(lab.connect(), directory)[0]["rows"].iloc[0] == 220
    assert len(studies(lab)) == 1


def test_the_report_has_the_findings_flow_tables_figures_and_versions_and_labels_stay_text(simulate, tmp_path, capsys):
    rng, label = np.random.default_rng(0), "<script>alert(1)</script>"
    frame = pd.DataFrame({"pressure": rng.normal(130, 15, 900), "arm": rng.choice([label, "b"], 900)})
    frame = frame.assign(months=rng.exponential(9, 900), died=rng.random(900) < 0.7)
    sites = {"lyon": frame[:300], "nice": frame[300:600], "oslo": frame[600:].eval("pressure = pressure / 7.5")}
    cohort = simulate(sites).search().study(tmp_path, title=f"A {label}").where("months > 1")
    assert "pressure at oslo: It may be in other units" in capsys.readouterr().err
    cohort.flow(), cohort.table_one("pressure", by="arm"), cohort.kaplan_meier("months", "died", by="arm")
    fit = cohort.cox("months", "died", formula="arm")
    fit.check_proportional(), fit.test("arm"), fit.evaluate(), cohort.count()
    cli("study", "report", tmp_path)
    page = (tmp_path / "report.html").read_text()
    for words in ("other units", "months &gt; 1", "median [IQR]", "log-rank", "check_proportional", "Wald", "duckdb"):
        assert words in page
    assert page.count("data:image/svg+xml") == 2 and "<script" not in page and "has changed since" not in page
    sites["lyon"] = frame[:200]
    simulate(sites).search().study(tmp_path, title="Again")
    cli("study", "report", tmp_path)
    assert "The data of lyon has changed since" in (tmp_path / "report.html").read_text()


def test_mistakes_in_the_terms_are_named(cohort, tmp_path):
    for terms, kind, words in [
        ({"title": " "}, ConfigError, "needs a title"),
        ({"until": "31/12/2030"}, ConfigError, "last day"),
        ({"until": "2020-01-01"}, PolicyError, "last day was 2020-01-01"),
        ({"columns": ["a", "valu"]}, DataError, "Did you mean 'value'"),
    ]:
        pytest.raises(kind, cohort.study, tmp_path, **TERMS | terms).match(words)
    assert not list(tmp_path.iterdir())


def test_an_owner_derives_a_column_from_a_hidden_one(open_lab):
    lab, born = open_lab(), pd.date_range("1940-06-01", periods=60, freq="200D")
    LYON.assign(born=born, seen="2024-03-01").to_csv(path := lab.folder / "births.csv", index=False)
    flags = ["--name", "births", "--allow", "stats", "--researcher", "all", "--hide", "born"]
    shown = lab.owner("lyon", "dataset", "add", path, *flags, "--derive", "age=date_sub('year', born, seen)")
    lab.owner("lyon", "dataset", "update", "births", "--derive", "old=age >= 65")
    cohort, ages = lab.connect().search("births"), 2024 - born.year - (born.month * 100 + born.day > 301)
    assert "'age' is derived" in shown and "born" not in cohort[0].columns
    assert cohort.describe(["age", "old"]).loc["mean"].tolist() == pytest.approx([np.mean(ages), np.mean(ages >= 65)])
