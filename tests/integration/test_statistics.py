"""Each statistic against pandas, statsmodels or lifelines on the pooled rows, in the clear and as a secure sum."""

from contextlib import ExitStack

import lifelines
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from lifelines.statistics import multivariate_logrank_test
from numpy.testing import assert_allclose

import fedmq
from fedmq import ConfigError, DataError, Policy, PolicyError, simulation
from fedmq.shared.algorithms.cox import CoxStrata
from fedmq.shared.algorithms.design import Model
from fedmq.shared.algorithms.factors import Design, Factor
from fedmq.shared.algorithms.glm import GlmStep
from support.clinics import clinic, clinics, pooled

POOLED = pooled()
OPEN = Policy(min_cell=1)


@pytest.fixture(scope="module")
def cohort(forks, tmp_path_factory):
    members = simulation.enrol(tmp_path_factory.mktemp("clinics"), clinics(), None)
    with simulation.in_memory(ExitStack(), *members, forks, 0) as federation:
        yield federation.search("data")


@pytest.fixture(params=[False, True], ids=["clear", "secure"])
def secure(request):
    return request.param


def test_describe_also_with_large_values_and_a_small_spread(cohort, secure):
    numeric = POOLED.select_dtypes("number")
    expected = pd.DataFrame({"count": numeric.count(), "missing": numeric.isna().sum(), "mean": numeric.mean()})
    expected["std"] = (numeric - numeric.iloc[1].fillna(0)).std()
    pd.testing.assert_frame_equal(cohort.describe(secure=secure), expected.T, rtol=1e-11)


def test_histogram_and_crosstab(cohort, secure):
    edges = [0, 50, 60, 70, 120]
    assert cohort.histogram("age", edges, secure=secure).tolist() == np.histogram(POOLED.age, edges)[0].tolist()
    around = cohort.histogram("age", 4, secure=secure)
    assert around.tolist() == pd.cut(POOLED.age, around.index).value_counts(sort=False).tolist()
    assert cohort.histogram("stage", secure=secure).to_dict() == POOLED.stage.value_counts().to_dict()
    table = cohort.crosstab("stage", "died", secure=secure)
    pd.testing.assert_frame_equal(table, pd.crosstab(POOLED.stage, POOLED.died))


def test_a_crosstab_of_booleans_has_both_values(simulate):
    frame = pd.DataFrame({"treated": [True, False] * 20, "died": [True] * 30 + [False] * 10})
    table = simulate({"lyon": frame}).search().crosstab("treated", "died")
    pd.testing.assert_frame_equal(table, pd.crosstab(frame.treated, frame.died))


def test_labels_that_are_numbers_at_one_site_and_text_at_another_are_refused(simulate):
    frame = pd.DataFrame({"died": [0, 1, 1] * 20, "months": 5, "day": pd.Timestamp("2024-01-02")})
    lyon, oslo = frame.assign(stage=[1, 2] * 30), frame.assign(stage=["1", "2a"] * 30)
    cohort = simulate({"lyon": lyon, "oslo": oslo}).search()
    for statistic in (
        lambda: cohort.histogram("stage"),
        lambda: cohort.crosstab("died", "stage"),
        lambda: cohort.kaplan_meier("months", "died", by="stage", bins=[10]),
        lambda: cohort.glm("died", ["stage"]),
        lambda: fedmq.Preprocessor(one_hot="stage").fit(cohort),
    ):
        with pytest.raises(DataError, match="'stage' is integer on lyon.* text on oslo"):
            statistic()
    with pytest.raises(DataError, match="'stage' must hold text"):
        fedmq.Preprocessor(one_hot="stage").fit(cohort.only(["oslo"])).transform(lyon)
    with pytest.raises(DataError, match="Write one as 2024-12-31"):
        cohort.where("day", ">", "01/02/2021").describe()


def test_where_selects_rows(cohort, secure):
    narrow = cohort.where("age", ">", 50).where("stage", "in", ["i", "III"]).where("dose", "!=", 0)
    rows = POOLED[(POOLED.age > 50) & (POOLED.stage != "II") & POOLED.dose.notna()]
    assert_allclose(narrow.describe("age", secure=secure)["age"], [len(rows), 0, rows.age.mean(), rows.age.std()])
    assert """where "age" > 50\nwhere "stage" IN ('III', 'i')""" in repr(narrow) and "where" not in repr(cohort)


def same_curve(curve, rows):
    oracle = lifelines.KaplanMeierFitter().fit(rows.months, rows.died)
    times = curve.table.index
    assert_allclose(curve.survival([0, 7.5, *times]), oracle.predict([0, 7.5, *times]), atol=1e-12)
    assert_allclose(curve.table[["lower", "upper"]], oracle.confidence_interval_.loc[times], atol=1e-9)
    assert curve.median == oracle.median_survival_time_
    assert curve.table["at_risk"].tolist() == oracle.event_table.loc[times, "at_risk"].tolist()


def test_an_open_policy_gives_the_exact_curve(simulate, secure):
    cohort = simulate(clinics(), OPEN).search()
    same_curve(curve := cohort.kaplan_meier("months", "died", secure=secure), POOLED)
    assert curve.bins is None and "thresholds" not in repr(curve)
    curves = cohort.kaplan_meier("months", "died", by="stage", secure=secure)
    for stage, rows in POOLED.groupby("stage"):
        same_curve(curves[stage], rows)
    oracle = multivariate_logrank_test(POOLED.months, POOLED.stage, POOLED.died)
    assert_allclose([curves.logrank.statistic, curves.logrank.p_value], [oracle.test_statistic, oracle.p_value])


@pytest.mark.parametrize("by", [None, "arm"])
def test_without_bins_a_curve_is_the_finest_that_the_thresholds_allow_and_says_so(cohort, secure, by):
    result = cohort.kaplan_meier("months", "died", by, secure=secure)
    assert "bins, the finest that the nodes' thresholds allow" in repr(result)
    for group, rows in POOLED.groupby(by) if by else [(None, POOLED)]:
        curve = result[group] if by else result
        for died, column in enumerate(["censored", "events"]):
            counts, own = curve.table[column][lambda counts: counts > 0], rows[rows.died == died]
            ends = counts.index[np.searchsorted(counts.index, own.months)]
            assert ends.value_counts().to_dict() == counts.to_dict()
            assert own.groupby([ends] if secure else [ends, own.site]).size().min() >= 5
        if secure:  # Only the patients who share a time, or the last few, make a bin fuller than it must be.
            assert counts.median() <= rows.groupby(["months", "died"]).size().max() + 5
        oracle, times = lifelines.KaplanMeierFitter().fit(rows.months, rows.died), np.arange(25)
        assert curve.bins == counts.index.tolist()
        assert_allclose(curve.survival(times), oracle.predict(times), atol=0.01 if secure else 0.03)


def cohort_with_a_small_group():
    rng = np.random.default_rng(0)
    treated, followed = rng.random(3000) < 0.03, rng.uniform(500, 3000, 3000) + rng.exponential(700, 3000)
    survives = rng.exponential(4000, 3000)
    return pd.DataFrame({"days": np.minimum(survives, followed), "died": survives < followed, "treated": treated})


@pytest.mark.parametrize("nodes", [1, 2, 3])
def test_a_small_group_widens_only_its_own_bins_and_a_curve_ends_where_they_cannot_tell(simulate, nodes):
    pooled, times = cohort_with_a_small_group(), np.arange(0, 8000, 50)
    cohort = simulate({f"n{at}": pooled[at::nodes] for at in range(nodes)}).search()
    curves = cohort.kaplan_meier("days", "died", by="treated")
    for treated, rows in pooled.groupby("treated"):
        curve, oracle = curves[treated], lifelines.KaplanMeierFitter().fit(rows.days, rows.died)
        errors = abs(curve.survival(times) - oracle.predict(times).to_numpy())
        assert np.nanmax(errors) < (0.05 if treated else 0.02)
        assert abs(curve.table["survival"] - oracle.predict(curve.table.index)).max() < 0.05
        assert curve.median_range[0] <= oracle.median_survival_time_ <= curve.median_range[1]
        assert_allclose(curve.at_risk(times), [(rows.days >= time).sum() for time in times], atol=12)
    assert not np.isnan(curves[False].survival(times[times <= 3500])).any()
    assert np.isnan(curves[True].survival(6000)) and "ends early" in repr(curves)
    oracle = multivariate_logrank_test(pooled.days, pooled.treated, pooled.died)
    assert abs(curves.logrank.statistic**0.5 - oracle.test_statistic**0.5) < 0.2


def test_a_rare_cause_does_not_widen_the_bins_of_a_common_one(simulate):
    pooled = cohort_with_a_small_group()[:1000]
    pooled = pooled.assign(cause=pooled.died * (1 + pooled.treated))
    found = simulate({"lyon": pooled}).search().cumulative_incidence("days", "cause")
    oracle = lifelines.AalenJohansenFitter(calculate_variance=False).fit(pooled.days, pooled.cause, event_of_interest=1)
    assert_allclose(found.incidence([500, 1500, 3000]).loc[1], oracle.predict([500, 1500, 3000]), atol=0.01)


@pytest.mark.parametrize("nodes", [1, 2, 3])
def test_a_trial_that_ends_on_one_day_is_known_to_that_day(simulate, nodes):
    rng = np.random.default_rng(0)
    survives, followed = rng.exponential(5000, 1500), rng.exponential(9000, 1500).clip(max=365)
    pooled = pd.DataFrame({"days": np.minimum(survives, followed), "died": survives < followed})
    curve = simulate({f"n{at}": pooled[at::nodes] for at in range(nodes)}).search().kaplan_meier("days", "died")
    oracle = lifelines.KaplanMeierFitter().fit(pooled.days, pooled.died)
    assert curve.survival(365) == pytest.approx(oracle.predict(365), abs=1e-3) and curve.median == np.inf
    assert curve.at_risk(365) == pytest.approx((pooled.days == 365).sum(), abs=5)


def test_a_few_censored_patients_do_not_widen_the_bins_of_the_events(simulate):
    rng = np.random.default_rng(0)
    pooled = pd.DataFrame({"days": rng.exponential(30, 400), "died": np.arange(400) % 30 > 0})
    curve = simulate({"lyon": pooled[:200], "nice": pooled[200:]}).search().kaplan_meier("days", "died")
    exact = lifelines.KaplanMeierFitter().fit(pooled.days, pooled.died)
    assert_allclose(curve.survival(curve.bins), exact.predict(curve.bins), atol=0.04)
    assert len(curve.bins) > 15 and curve.median == pytest.approx(exact.median_survival_time_, rel=0.1)
    assert "{:g} to {:g}".format(*curve.median_range) in repr(curve)
    assert_allclose(curve.survival(np.arange(60)), exact.predict(np.arange(60)), atol=0.02)


@pytest.mark.parametrize("nodes", [1, 2, 3])
def test_late_events_among_many_censored_patients_do_not_bring_the_curve_down(simulate, nodes):
    rng = np.random.default_rng(0)
    arm, followed = rng.integers(2, size=600), rng.uniform(30, 75, 600)
    survives = 60 * rng.weibull(0.5, 600) * (1 + 3 * arm)
    pooled = pd.DataFrame({"months": np.minimum(survives, followed), "died": survives < followed, "arm": arm})
    cohort = simulate({f"n{at}": pooled[at::nodes] for at in range(nodes)}).search()
    curve, exact = cohort.kaplan_meier("months", "died"), lifelines.KaplanMeierFitter().fit(pooled.months, pooled.died)
    assert_allclose(curve.survival(np.arange(55)), exact.predict(np.arange(55)), atol=0.025)
    oracle = sm.PHReg(pooled.months, pooled[["arm"]], pooled.died, ties="efron").fit()
    assert cohort.cox("months", "died", "arm", strata=None).params["arm"] == pytest.approx(oracle.params[0], abs=0.015)


@pytest.mark.parametrize("nodes", [2, 3])
@pytest.mark.parametrize("hardship", ["unequal censoring", "early events and a long follow-up"])
def test_a_cox_model_and_a_test_on_the_finest_bins_are_near_the_exact_ones(simulate, nodes, hardship):
    rng = np.random.default_rng(1)
    arm = rng.integers(2, size=800)
    if hardship == "unequal censoring":
        survives, followed = rng.exponential(100, 800), rng.exponential(np.where(arm, 150, 700))
    else:
        survives = np.where(rng.random(800) < 0.4, rng.exponential(np.where(arm, 0.5, 3)), np.inf)
        followed = rng.uniform(365, 3650, 800)
    pooled = pd.DataFrame({"days": np.minimum(survives, followed), "died": survives < followed, "arm": arm})
    cohort = simulate({f"n{at}": pooled[at::nodes] for at in range(nodes)}).search()
    oracle = sm.PHReg(pooled.days, pooled[["arm"]], pooled.died, ties="efron").fit()
    assert abs(cohort.cox("days", "died", "arm", strata=None).params["arm"] - oracle.params[0]) < oracle.bse[0] / 3
    exact = multivariate_logrank_test(pooled.days, pooled.arm, pooled.died).test_statistic
    assert abs(cohort.kaplan_meier("days", "died", "arm").logrank.statistic ** 0.5 - exact**0.5) < 1 / 3


def test_events_just_before_the_end_of_a_bin_are_not_taken_to_be_at_it(simulate):
    frame = pd.DataFrame({"days": [*np.linspace(345, 360, 120), *[700] * 80], "died": [1] * 120 + [0] * 80})
    curve = simulate({"lyon": frame}).search().kaplan_meier("days", "died", bins=[365, 730])
    assert curve.median_range == (0, 365) and np.isnan([curve.median, curve.survival(362)]).all()


def test_bins_that_end_at_the_times_themselves_give_the_exact_curve(simulate, secure):
    yearly = {
        name: frame.assign(months=12 * np.ceil(frame.months / 12).clip(upper=3)) for name, frame in clinics().items()
    }
    cohort, rows = simulate(yearly).search(), pd.concat(yearly.values())
    curves = cohort.kaplan_meier("months", "died", "arm", bins=[0, 12, 24, 36], secure=secure)
    same_curve(curves["drug"], rows[rows.arm == "drug"])
    assert "log-rank" in repr(curves) and "<table" in curves._repr_html_()
    assert len(cohort.kaplan_meier("months", "died", bins=2, secure=secure).table) == 2


FEATURES = ["age", "dose", "arm", "stage"]


def design(rows):
    return pd.get_dummies(rows[FEATURES], drop_first=True, dtype=float)


@pytest.mark.parametrize(("target", "family"), [("died", "Binomial"), ("months", "Gaussian"), ("visits", "Poisson")])
def test_glm(cohort, secure, target, family):
    rows, fit = POOLED.dropna(), cohort.glm(target, FEATURES, family.lower(), secure=secure)
    oracle = sm.GLM(rows[target], sm.add_constant(design(rows)), getattr(sm.families, family)()).fit(tol=1e-13)
    pd.testing.assert_series_equal(fit.params, oracle.params, rtol=1e-8)
    pd.testing.assert_series_equal(fit.bse, oracle.bse, rtol=1e-7)
    assert_allclose(fit.summary()[["lower", "upper"]], oracle.conf_int(), rtol=1e-6)
    assert (fit.rows, fit.dropped) == (len(rows), len(POOLED) - len(rows))


def test_a_feature_with_large_values_and_a_small_spread_loses_nothing(cohort):
    oracle = sm.Logit(POOLED.died, sm.add_constant(POOLED.stamp - 1.7e9)).fit(disp=0)
    fit = cohort.glm("died", "stamp")
    assert_allclose([fit.params["stamp"], fit.bse["stamp"]], [oracle.params["stamp"], oracle.bse["stamp"]], rtol=1e-7)


@pytest.mark.parametrize("penalizer", [0.0, 0.1])
def test_cox(cohort, secure, penalizer):
    rows, fit = POOLED.dropna(), cohort.cox("months", "died", FEATURES, penalizer, secure=secure)
    oracle = lifelines.CoxPHFitter(penalizer=penalizer)
    frame = design(rows).join(rows[["months", "died", "site"]])
    oracle.fit(frame, "months", "died", strata=["site"], fit_options={"precision": 1e-13, "r_precision": 1e-15})
    assert_allclose(fit.params, oracle.params_, rtol=1e-6)
    assert_allclose(fit.bse, oracle.standard_errors_, rtol=1e-6)


def test_separation_and_collinearity_are_named(simulate):
    def spoilt(frame):
        sure = (frame.died == 1) & (frame.index % 3 == 0)
        return frame.assign(twice=2 * frame.age + 1, same=1, sure=sure, oracle=frame.died + frame.dose.fillna(0) / 99)

    frames = {name: spoilt(frame).assign(site=len(frame)) for name, frame in clinics().items()}
    cohort = simulate(frames).search()
    for features, problem in (
        (["age", "twice", "dose"], "age, twice: these are collinear"),
        (["same"], "same has one"),
    ):
        with pytest.raises(DataError, match=problem):
            cohort.glm("died", features)
    with pytest.raises(DataError, match="site: .*constant within"):
        cohort.cox("months", "died", ["age", "site"])
    with pytest.raises(DataError, match="coefficient of sure grows.*separation"):
        cohort.glm("died", ["age", "sure"])
    with pytest.raises(fedmq.FedmqError, match="separat"):
        cohort.glm("died", ["oracle"])


def test_labels_and_names_are_one_across_sites_whatever_their_case(simulate, secure):
    frames = clinics()
    frames["nice"] = frames["nice"].assign(arm=frames["nice"].arm.str.upper()).rename(columns=str.title)
    cohort = simulate(frames).search()
    assert cohort.histogram("arm", secure=secure).tolist() == POOLED.arm.value_counts().sort_index().tolist()
    assert list(cohort.describe(secure=secure)) == list(POOLED.select_dtypes("number"))
    assert len(cohort.glm("died", ["age", "arm"], secure=secure).params) == 3


def test_nodes_keep_small_cells_to_themselves(simulate):
    frames = clinics()
    frames["lyon"].loc[:1, "stage"], frames["lyon"].loc[3:, "dose"] = "a rare disease", np.nan
    frames = {name: frame.assign(flag=frame.index < (1 if name == "lyon" else 50)) for name, frame in frames.items()}
    cohort = simulate(frames | {"tiny": clinic(11, 3)}).search()
    big = cohort.without("tiny")
    refusals = [
        (lambda: big.crosstab("stage", "died", secure=False), "min_cell, 5. Use broader categories"),
        (lambda: big.glm("died", ["stage"], secure=False), "A category of 'stage'"),
        (lambda: big.glm("died", ["flag"], secure=False), "rarer side of 'flag'"),
        (lambda: big.histogram("age", range(0, 120, 2), secure=False), "Use wider `bins`"),
        (lambda: big.only("lyon").histogram("age", [0, 84]), "outside"),
        (lambda: big.kaplan_meier("months", "died", bins=range(60), secure=False), "Use wider `bins`"),
        (lambda: big.histogram("dose", [0, 99], secure=False), "have a value in 'dose'"),
        (lambda: big.where("flag", "==", False).describe("age", secure=False), "leave out none or at least"),
        (lambda: big.where("age", ">", 200).describe("age"), "must keep at least 10"),
        (lambda: cohort.glm("months", ["age", "stamp", "visits"], "gaussian", secure=False), "^tiny: .*too many param"),
        (lambda: big.histogram("stage", secure=True), "Over all nodes together: .*min_cell"),
    ]
    for ask, words in refusals:
        with pytest.raises(PolicyError, match=words) as raised:
            ask()
        assert "rare disease" not in str(raised.value)
    encoded = fedmq.Preprocessor(one_hot="stage").fit(big).transform(frames["lyon"])
    assert "rare" not in "".join(encoded) and not encoded.filter(like="stage_").iloc[0].any()
    described = big.describe(secure=False)
    assert described.attrs["withheld"] == ["dose", "flag"] and described["dose"].isna().all()
    with pytest.raises(PolicyError, match="min_cell"):
        simulate(frames, Policy(secure_thresholds=True)).search().histogram("stage", secure=True)


BY_DOSE = Design([Factor("dose", "dose")], [[], [(0, 0)]])


@pytest.mark.parametrize(
    "step",
    [
        GlmStep(
            Model(BY_DOSE, Factor("died", "died")),
            np.array([0, 2]),
            np.ones(2),
            "binomial",
            None,
            np.array([-9000, 4000]),
        ),
        CoxStrata(
            Model(BY_DOSE, Factor("died", "died")),
            np.array([0, 2]),
            np.ones(2),
            np.array([0, 60]),
            None,
            "months",
            [],
            "efron",
            None,
        ),
    ],
    ids=["glm", "cox"],
)
def test_coefficients_that_would_single_out_a_row_are_refused(cohort, secure, step):
    with pytest.raises(PolicyError, match="single out"):
        cohort.summing(secure).sum(step)


def test_mistakes_are_named(cohort):
    for mistake, kind, words in [
        (lambda: cohort.describe(["agee"]), DataError, "^lyon: .*no column 'agee'"),
        (lambda: cohort.describe(["arm"]), DataError, "'arm' is text"),
        (lambda: cohort.glm("visits", ["age"]), DataError, "only 0 and 1"),
        (lambda: cohort.glm("died", ["age"], "gamma"), ConfigError, "family"),
        (lambda: cohort.histogram("age", [3, 2]), ConfigError, "rising order"),
        (lambda: cohort.where("age", "~", 2), ConfigError, "`where` takes"),
        (lambda: cohort.where("age", ">", "old").describe(), DataError, "cannot be compared"),
        (lambda: cohort.only("lyon", "nice").describe(secure=True), PolicyError, "min_secure_nodes"),
        (lambda: cohort[:0].describe(), DataError, "empty"),
    ]:
        with pytest.raises(kind, match=words):
            mistake()


def test_statistics_need_their_use_but_no_approval(open_lab):
    lab = open_lab()
    cohort = lab.cohort()
    assert cohort.describe("a").loc["count", "a"] == 60 and not lab.listing("lyon", "plan", "list")
    assert {event["command"] for event in lab.events("lyon", "release")} == {"statistic moments"}
    for name, options, words in (
        ("x", ["train"], "does not allow 'stats'"),
        ("y", ["stats", "--id", "a"], "identifies"),
    ):
        lab.owner(
            "lyon",
            "dataset",
            "add",
            lab.folder / "lyon.csv",
            "--name",
            name,
            "--researcher",
            "all",
            "--allow",
            *options,
        )
        with pytest.raises(PolicyError, match=words):
            lab.connect().search(name).describe("a")


def test_labels_in_pictures_and_pages_stay_text(simulate, tmp_path):
    frame = clinic(400, 0).replace({"drug": "$\\oops{<b>$"})
    cohort = simulate({"a": frame}, OPEN).search()
    for result in (cohort.kaplan_meier("months", "died", "arm"), cohort.cox("months", "died", ["arm", "age"])):
        result.plot().figure.savefig(tmp_path / "picture.png")
        assert "<b>" not in result._repr_html_()


@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 1.0), (0.0, 1e-11)])
def test_a_gaussian_outcome_may_be_on_any_scale(simulate, offset, scale):
    frame = clinic(400, 0)
    fit = simulate({"a": frame.assign(y=offset + scale * frame.months)}).search().glm("y", "age", "gaussian")
    assert fit.params["age"] == pytest.approx(scale * np.polyfit(frame.age, frame.months, 1)[0], rel=1e-6)
