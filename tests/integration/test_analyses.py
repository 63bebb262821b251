"""A researcher's own algorithm on real nodes: what it needs, what is refused, and what a mistake is told."""

import runpy
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from neuroCombat import neuroCombat
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, SGDRegressor

import fedmq
from fedmq import ConfigError, PlanError, PolicyError, ProtocolError
from fedmq.shared.algorithms.analysis import OwnStep
from fedmq.shared.algorithms.describe import summaries
from fedmq.shared.serde.messages import Setup
from support import FEATURES, ROOT, hospitals, table, until
from support.analyses import Least, solved
from support.commands import offer

NODES = ("lyon", "nice", "oslo")
POOLED = pd.concat(hospitals().values(), ignore_index=True)
BETA = np.linalg.lstsq(POOLED[FEATURES], POOLED.value)[0]


def approve(lab, cohort, analysis):
    for node in cohort.submit(analysis):
        lab.owner(node, "plan", "approve", lab.pending(node), "--yes")


def test_a_step_waits_for_an_owner_who_is_told_what_leaves(open_lab):
    lab = open_lab()
    total = lab.background(lab.cohort().analyse(Least()).gram)
    shown = lab.owner("lyon", "plan", "show", digest := lab.pending())
    assert "as sums over the sites: gram, tally." in shown and "and models: residual." in shown
    assert not lab.events("lyon", "release")
    lab.owner("lyon", "plan", "approve", digest, "--yes")
    assert total.result(60)["rows"] == 60
    [release] = lab.events("lyon", "release")
    assert (release["command"], release["plan"]) == ("analysis gram", digest)
    assert not list((lab.homes["lyon"].path / "runs").glob("*/*"))


def test_a_column_needs_the_approval_and_the_use_for_as_long_as_it_is_used(open_lab):
    lab = open_lab()
    offer(lab.homes["lyon"].path, lab.folder / "lyon.csv", "counts", allow="stats")
    cohort = lab.cohort()
    error = cohort.analyse(Least()).residual(BETA)
    described = lab.background(cohort.derive(error=error).describe, "error")
    lab.owner("lyon", "plan", "approve", digest := lab.pending(), "--yes")
    lyon = hospitals()["lyon"]
    assert described.result(60).error["mean"] == pytest.approx((lyon.value - lyon[FEATURES] @ BETA).mean())
    assert lab.events("lyon", "release")[-1]["analyses"] == digest
    with pytest.raises(PolicyError, match="does not allow 'train'"):
        lab.connect().search("counts").derive(error=error).describe("error")
    lab.owner("lyon", "plan", "revoke", digest)
    with pytest.raises(PolicyError, match="revoked the plan"):
        cohort.derive(error=error).describe("error")


def test_a_changed_client_gets_only_the_declared_sums(open_lab):
    lab = open_lab()
    approve(lab, cohort := lab.cohort(), Least())
    nodes = cohort.analyse(Least())
    for step in ("residual", "source", "solved"):
        with pytest.raises(PolicyError, match=f"no @summed step {step}"):
            nodes._nodes.sum(OwnStep(step, nodes.residual(BETA).call))
    with pytest.raises(PolicyError, match="no @column step gram"):
        cohort.derive(x=replace(nodes.residual(BETA), step="gram")).describe("x")
    with pytest.raises(ProtocolError, match="An analysis runs its own steps"):
        summaries(cohort._totals(None, None, None, Setup(Least().source(), "sklearn", {})), ["a"])
    with pytest.raises(ConfigError, match="has no rounds"):
        fedmq.Experiment(Least(), cohort)


def test_thresholds_hold_for_selections_counters_and_derived_columns(open_lab, tmp_path):
    lab = open_lab(nodes=NODES, approval=False)
    cohort, highest = lab.cohort(), POOLED.a.nlargest(3).min()
    with pytest.raises(PolicyError, match="must keep at least 10"):
        cohort.where("a", ">=", highest).analyse(Least()).gram()
    with pytest.raises(PolicyError, match="A count in the Counter of the step tally has fewer"):
        cohort.analyse(Least()).tally("a")
    rare = cohort.derive(b=f"a >= {highest}")
    with pytest.raises(PolicyError, match="rarer side of 'b'"):
        rare.analyse(Least()).gram()
    low, high = POOLED.a.sort_values()[119:121]
    with pytest.raises(PolicyError, match="difference between two true-or-false columns.*before that `derive`"):
        cohort.derive(b=f"a > {low}", c=f"a > {high}").analyse(Least()).gram()
    error = cohort.analyse(Least()).residual(BETA)
    with pytest.raises(PolicyError, match="rarer side of 'b'"):
        rare.derive(error=error, b="a > 0").describe("error")
    with pytest.raises(PolicyError, match="column that an analysis has made needs a study"):
        cohort.derive(error=error, large="error > 0").where("large").count()
    assert cohort.derive(error=error).where("a > 0").describe("error").error["count"] == (POOLED.a > 0).sum()


def test_a_counters_thresholds_are_pooled_and_count_patients(simulate):
    sites = {name: table(40, seed).assign(kind=["rare"] * 2 + ["usual"] * 38) for seed, name in enumerate(NODES)}
    cohort = simulate(sites).search()
    assert cohort.analyse(Least()).tally("kind") == {"rare": 6, "usual": 114}
    with pytest.raises(PolicyError, match="min_cell"):
        cohort.analyse(Least(), secure=False).tally("kind")
    twice = simulate({name: rows.assign(who=np.arange(40) // 2) for name, rows in sites.items()}, id="who").search()
    with pytest.raises(PolicyError, match="min_cell"):
        twice.analyse(Least()).tally("kind")


class Faulty(fedmq.Analysis):
    @fedmq.summed
    def give(self, source, what):
        frame = source.frame()
        is_odd = frame.site.iloc[0] == "nice"
        return {
            "shape": lambda: {"fine": 1, "xx": np.ones(2 + is_odd)},
            "key": lambda: {"fine": 1} | ({"more": 1} if is_odd else {}),
            "kind": lambda: {"n": Counter(frame.y) if is_odd else 1},
            "nan": lambda: (1, {"mean": np.nan if is_odd else 0}),
            "object": lambda: {"table": frame if is_odd else 0},
            "nothing": lambda: None,
            "size": lambda: np.zeros(1_000_001),
            "rows": lambda: {"x": frame.a.dropna().to_numpy().repeat(2)},
            "oldest": lambda: np.bincount(abs(frame.a * 10).astype(int)),
            "labels": lambda: {f"is {name}": 1 for name in frame.name},
            "numbers": lambda: frame.y.value_counts().to_dict(),
            "who": lambda: frame.who.max(),
            "square": lambda: np.eye(100),
            "error": lambda: frame.nothing,
        }[what]()

    @fedmq.column
    def short(self, source):
        return source.frame().query("a > 0").a

    @fedmq.column
    def reordered(self, source):
        return source.frame().sort_values("b").a


@pytest.fixture
def named(simulate):
    """Four patients at each site have a rare name."""
    sites = {
        node: rows.assign(site=node, name=np.where(rows.index < 4, "rare", "usual"), who=rows.index + 7000)
        for node, rows in hospitals().items()
    }
    return simulate(sites, id="who").search()


@pytest.mark.parametrize("secure", [False, True])
def test_a_result_that_cannot_be_added_names_the_step_the_key_and_in_the_clear_the_node(named, secure):
    nodes, at = named.analyse(Faulty(), secure=secure), "some nodes" if secure else "nice"
    expected = {
        "shape": rf"step give, at \['xx'\], cannot be added up.*shape \(3,\) at {at}",
        "key": rf"step give, at \['more'\], .*a number at {at}",
        "kind": rf"step give, at \['n'\], .* a Counter at {at}",
        "nan": r"nice: The result of the step give, at \[1\]\['mean'\], has NaN",
        "object": r"nice: .*give, at \['table'\], is a DataFrame",
        "nothing": "step give is a NoneType",
        "size": "too large. It may have 1,000,000 numbers",
        "numbers": "keys are not all text",
        "error": "AttributeError at its line",
    }
    for what, words in expected.items():
        with pytest.raises(PlanError, match=words):
            nodes.give(what)
    assert nodes.give("square").trace() == 300  # One node has 100 rows.


def test_a_form_that_depends_on_the_rows_stays_on_the_node(named):
    nodes = named.only("lyon").analyse(Faulty())
    for what, where in {"rows": r", at \['x'\],", "labels": "", "oldest": ""}.items():
        with pytest.raises(PlanError, match=f"step give{where} has keys or a shape that depend on the rows") as refusal:
            nodes.give(what)
        assert "rare" not in str(refusal.value)
    assert nodes.give("who") == 59


class Logarithm(fedmq.Analysis):
    @fedmq.column
    def below(self, source, name, limit):
        return np.log(limit - source.frame()[name])


def test_a_column_cannot_set_one_patient_apart_by_a_gap_or_an_unseen_selection(open_lab):
    lab = open_lab(approval=False)
    lyon = hospitals()["lyon"]
    lyon.assign(b=lyon.b.where(lyon.index > 1)).to_csv(lab.folder / "gaps.csv", index=False)
    offer(lab.homes["lyon"].path, lab.folder / "gaps.csv", "gaps")
    cohort, second = lab.connect().search("gaps"), lyon.a.nlargest(2).mean()
    nodes = cohort.analyse(Logarithm())
    assert cohort.derive(x=nodes.below("b", 9)).describe("x").x["missing"] == 2
    with pytest.raises(PolicyError, match="analysis gives NaN has fewer"):
        cohort.derive(x=nodes.below("a", second)).describe("x")
    with pytest.raises(PolicyError, match="between two criteria"):
        cohort.where("a", "<", second).derive(x=nodes.below("a", 9)).where("a < 0").describe("x")


def test_a_column_has_a_value_for_each_row_and_a_series_is_aligned(cohort):
    nodes = cohort.analyse(Faulty())
    with pytest.raises(PlanError, match="one number for each row"):
        cohort.derive(x=nodes.short()).describe("x")
    assert cohort.derive(x=nodes.reordered()).where("x = a").count() == len(POOLED)


def test_mistakes_are_named_before_any_node_is_asked(cohort):
    nodes = cohort.analyse(Least())
    with pytest.raises(AttributeError, match="Did you mean 'gram'"):
        nodes.grams()
    with pytest.raises(ConfigError, match="takes centre after its source"):
        nodes.gram(center=1)
    with pytest.raises(ConfigError, match="must be arrays, numbers or text"):
        nodes.gram(LinearRegression())
    with pytest.raises(ConfigError, match="at most 1 MiB"):
        nodes.residual(np.zeros(200_000))
    with pytest.raises(ConfigError, match="instance"):
        cohort.analyse(Least)


CALLS = []


class Forgetful(fedmq.Analysis):
    @fedmq.summed
    def count(self, source, number):
        CALLS.append(number)
        return len(CALLS), np.random.default_rng().random()


def test_a_step_keeps_nothing_and_its_random_numbers_follow_from_its_arguments(cohort):
    nodes = cohort.analyse(Forgetful())
    first, second, again = nodes.count(1), nodes.count(2), nodes.count(1)
    assert first == again and first[1] != second[1] and second[0] == 3


def test_a_study_replays_its_steps_and_tells_analyses_apart(open_lab, tmp_path):
    def run():
        cohort = lab.connect().search("data", timeout=1 if offline else None).study(tmp_path / "study", title="Own")
        return [solved(cohort.analyse(Least(target=target)).gram()).tolist() for target in ("value", "y")]

    lab, offline = open_lab(approval=False), False
    first = lab.background(run)
    lab.owner("lyon", "study", "approve", until(lambda: lab.listing("lyon", "study", "list"))[0]["id"], "--yes")
    assert first.result(60)[0] != first.result()[1]
    lab.stop("lyon")
    offline = True
    with pytest.warns(UserWarning, match="No answer from lyon"):
        assert run() == first.result()


class OnErrors(fedmq.SklearnPlan):
    def model(self):
        return SGDRegressor()

    def data(self, source):
        return source.arrays("value", ["error", "a"])


def test_a_column_feeds_an_experiment_whose_model_then_cannot_score_new_patients(simulate, cohort, tmp_path):
    derived = cohort.derive(error=cohort.analyse(Least()).residual(np.array([1.0, 0, 0])))
    prepared = {node: rows.assign(error=rows.value - rows.a) for node, rows in hospitals().items()}
    experiments = [
        fedmq.Experiment(OnErrors(), one, tmp_path / name)
        for name, one in {"made": derived, "given": simulate(prepared).search()}.items()
    ]
    for experiment in experiments:
        experiment.run(2, progress=False)
    assert_allclose(*(experiment.model().coef_ for experiment in experiments))
    assert len(list(fedmq.Experiment.resume(tmp_path / "made", cohort._federation).rounds(3))) == 3
    with pytest.raises(ConfigError, match="cannot score new patients"):
        experiments[0].export(tmp_path / "export")
    with pytest.raises(ConfigError, match="cannot score new patients"):
        derived.model(derived.fit(LinearRegression(), "value", ["error"])).deliver("model")
    derived.model(derived.fit(LinearRegression(), "value", ["a"])).export(tmp_path / "export")


def test_the_combat_example_gives_neurocombats_values(simulate):
    example = runpy.run_path(str(ROOT / "examples" / "combat.py"))
    regions, sites = list(example["REGIONS"]), example["SITES"]
    pooled = pd.concat([rows.assign(site=name) for name, rows in sites.items()], ignore_index=True)
    covariates = pooled[["site", "age", "male"]].astype({"male": float})
    oracle = neuroCombat(pooled[regions].to_numpy().T, covariates, "site", continuous_cols=["age", "male"])["data"]
    pooled[[f"{name}_oracle" for name in regions]] = oracle.T
    federation = simulate({name: rows.drop(columns="site") for name, rows in pooled.groupby("site")})
    cohort = example["harmonised"](federation.search(), tuple(regions), ("age", "male"))
    assert cohort.where(" AND ".join(f"abs({name}_combat - {name}_oracle) < 1e-5" for name in regions)).count() == 1200


class ByGroup(fedmq.Analysis):
    @fedmq.summed
    def sums(self, source, labels):
        frame, kinds = source.frame(), source.arrays("kind", ["a"])[1]
        by_label = [[frame.a[frame.kind == label].sum(), (kinds == label).sum()] for label in labels]
        return by_label, (frame.large**2).sum(), frame.select_dtypes("number").sum().to_numpy()


def test_each_node_shows_a_step_its_part_of_the_pooled_table(simulate):
    sites = {
        node: rows[["a"]].assign(kind=np.where(rows.y, "icu", "ward"), large=10**9)
        for node, rows in hospitals().items()
    }
    sites["lyon"]["crp"], sites["nice"]["hb"], sites["oslo"]["hb"] = 1000, 1, 1
    sites["oslo"]["large"] += 0.5
    pooled = pd.concat(sites.values())
    sites["nice"]["kind"] = sites["nice"].kind.str.upper()
    by_label, squares, by_column = simulate(sites).search().analyse(ByGroup()).sums(["icu", "ward"])
    assert_allclose(by_label, pooled.groupby("kind").a.agg(["sum", "size"]))
    assert squares == pytest.approx((pooled.large**2).sum())
    assert_allclose(by_column, pooled.select_dtypes("number").sum())


class Spellings(fedmq.Analysis):
    @fedmq.summed
    def count(self, source, column, unit):
        frame = source.frame()
        strokes = frame[column].str.contains("stroke").sum()
        return {"STROKE": strokes, "ward": (frame.ward == "icu").sum(), "unit": (frame.unit == unit).sum()}


def test_labels_that_all_sites_spell_alike_stay_as_they_are(simulate):
    rows = table(20, 0).assign(Stroke="stroke", ward="icu", unit="ICU")
    total = simulate({"lyon": rows}).search().analyse(Spellings()).count("Stroke", "ICU")
    assert total == {"STROKE": 20, "ward": 20, "unit": 20}
