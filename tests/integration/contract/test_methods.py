"""Each statistic, against the library that a statistician would use on the pooled rows."""

import lifelines
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import integrate, stats
from sklearn import metrics
from statsmodels.stats.meta_analysis import combine_effects
from statsmodels.stats.oneway import anova_oneway

from support import oracles
from support.clinics import COMPLETE, POOLED, SITES

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def exact(cohort, tmp_path):
    return cohort.study(tmp_path, title="Exact times", exact_times=True)


def close(found, expected, rtol=1e-6):
    assert_allclose(np.asarray(found, float), np.asarray(expected, float), rtol=rtol, atol=1e-10)


def same_fit(fit, oracle):
    assert list(fit.params.index) == list(oracle.params.index)
    close(fit.params, oracle.params)
    close(fit.bse, oracle.bse)


def test_counts_and_summaries_by_group(cohort, secure):
    assert cohort.count(secure=secure) == len(POOLED)
    assert cohort.count("arm", secure=secure).to_dict() == POOLED.arm.value_counts().to_dict()
    described, groups = cohort.describe(["age", "dose"], by="stage", secure=secure), POOLED.groupby("stage")
    for figure in ("count", "mean", "std"):
        close(described.xs(figure, level=1), groups[["age", "dose"]].agg(figure), 1e-12)
    counted = cohort.histogram("age", [0, 60, 120], by="arm", secure=secure)
    assert counted["drug"].tolist() == np.histogram(POOLED.age[POOLED.arm == "drug"], [0, 60, 120])[0].tolist()
    table = cohort.crosstab("stage", "died", by="arm", secure=secure)
    pd.testing.assert_frame_equal(table, pd.crosstab([POOLED.arm, POOLED.stage], POOLED.died))


def test_expressions_and_the_flow(cohort, secure):
    prepared = (
        cohort.where("age >= 45").derive(load="dose * age / 10", late="stage IN ('ii', 'III')").where("load < 30")
    )
    rows = POOLED[POOLED.age >= 45].assign(load=lambda rows: rows.dose * rows.age / 10)
    kept = rows[rows.load < 30]
    assert prepared.flow(secure=secure)["rows"].tolist() == [len(POOLED), len(rows), len(kept)]
    means = prepared.describe(["load", "late"], secure=secure).loc["mean"]
    close(means, [kept.load.mean(), (kept.stage != "I").mean()], 1e-12)


def test_quantiles(cohort, secure, way):
    q, columns = [0.05, 0.25, 0.5, 0.9], ["age", "dose", "change"]
    for by, expected in ((None, POOLED[columns].quantile(q)), ("arm", POOLED.groupby("arm")[columns].quantile(q))):
        found = cohort.quantiles(columns, q, by, secure=secure)
        assert bool(found.attrs["errors"]) == ("±" in str(found)) == (way == "clear")
        for column in columns:
            error = found.attrs["errors"].get(column, 0)
            assert_allclose(found[column], expected[column], rtol=1e-14, atol=error)
            assert error < 0.5 * POOLED[column].std()


def test_table_one(cohort, secure, way):
    table = cohort.table_one(["age", "dose", "stage", "died"], by="arm", secure=secure)
    drug, placebo = (rows for _, rows in POOLED.groupby("arm"))
    assert list(table) == ["Overall", "drug", "placebo", "SMD", "p"] and table.loc["n", "drug"] == f"{len(drug):,}"
    smd = abs(drug.dose.mean() - placebo.dose.mean()) / np.sqrt((drug.dose.var() + placebo.dose.var()) / 2)
    p = stats.ttest_ind(drug.dose.dropna(), placebo.dose.dropna(), equal_var=False).pvalue
    means = [f"{rows.dose.mean():.1f} ({rows.dose.std():.1f})" for rows in (POOLED, drug, placebo)]
    assert table.loc["dose, mean (SD)"].tolist() == [*means, f"{smd:.3f}", f"{p:.3f}"]
    assert table.loc["dose, missing", "placebo"] == str(placebo.dose.isna().sum())
    assert table.loc["died = 1, n (%)", "drug"] == f"{drug.died.sum()} ({100 * drug.died.mean():.1f})"
    p = stats.chi2_contingency(pd.crosstab(POOLED.arm, POOLED.stage)).pvalue
    assert table.loc["stage = I, n (%)", "p"] == f"{p:.3f}"
    shares = np.array([drug.died.mean(), placebo.died.mean()])
    assert table.loc["died = 0, n (%)", "SMD"] == f"{np.ptp(shares) / np.sqrt((shares * (1 - shares)).mean()):.3f}"
    low, median, high = POOLED.dose.quantile([0.25, 0.5, 0.75])
    quartiles = f"{median:.1f} [{low:.1f}, {high:.1f}]"
    assert table.loc["dose, median [IQR]", "Overall"] == f"{'≈' * (way == 'clear')}{quartiles}"
    p = anova_oneway(POOLED.age, POOLED.stage).pvalue
    assert cohort.table_one("age", "stage", secure=secure).loc["age, mean (SD)", "p"] == f"{p:.3f}"


def test_table_one_with_weights(cohort, secure):
    table = cohort.table_one(["change", "stage"], by="arm", weights="w", secure=secure)
    drug = POOLED[POOLED.arm == "drug"]
    mean, deviation = np.average(drug.change, weights=drug.w), np.sqrt(np.cov(drug.change, aweights=drug.w))
    assert table.loc["change, mean (SD)", "drug"] == f"{mean:.1f} ({deviation:.1f})" and "p" not in table
    median = np.quantile(drug.change, 0.5, weights=drug.w, method="inverted_cdf")
    shown = float(table.loc["change, median [IQR]", "drug"].lstrip("≈").split()[0])
    assert abs(shown - median) <= 0.05 + table.attrs["errors"].get("change", 0)
    weight = drug.w[drug.stage == "II"].sum()
    assert table.loc["stage = II, n (%)", "drug"] == f"{weight:.1f} ({100 * weight / drug.w.sum():.1f})"


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("died ~ arm * stage + age + I(age ** 2) + np.log(dose)", "Binomial"),
        ("died ~ C(stage, Treatment(reference='III')) + frail:age + I(age < 55)", "Binomial"),
        ("change ~ arm:stage - 1 + bs(age, knots=(50, 60), lower_bound=0, upper_bound=120)", "Gaussian"),
        ("change ~ arm * cr(age, knots=(50, 60), lower_bound=40, upper_bound=75, constraints='center')", "Gaussian"),
        ("visits ~ age + dose - 1", "Poisson"),
    ],
)
def test_glm_has_statsmodels_terms(cohort, secure, formula, family):
    fit = cohort.glm(formula=formula, family=family.lower(), secure=secure)
    oracle = smf.glm(formula, POOLED, family=getattr(sm.families, family)()).fit(tol=1e-13)
    same_fit(fit, oracle)
    close([fit.deviance, fit.aic, fit.rows], [oracle.deviance, oracle.aic, oracle.nobs])
    close(fit.predict(COMPLETE), oracle.predict(COMPLETE))


def test_glm_with_splines_whose_knots_it_chooses(cohort, secure, way):
    fit = cohort.glm(formula="died ~ arm + cr(change, df=4)", secure=secure)
    low, *inner, high = knots = fit.knots["cr(change, df=4)"]
    assert_allclose(knots, POOLED.change.quantile([0.05, 0.35, 0.65, 0.95]), atol=0.1 * (way == "clear") + 1e-12)
    formula = f"died ~ arm + cr(change, knots={inner}, lower_bound={low}, upper_bound={high}, constraints='center')"
    oracle = smf.glm(formula, POOLED, family=sm.families.Binomial()).fit(tol=1e-13)
    close([fit.deviance, *fit.predict(POOLED)], [oracle.deviance, *oracle.fittedvalues])
    if way != "clear":
        oracle = smf.ols("dose ~ bs(change, df=5)", COMPLETE).fit()
        close(cohort.glm(formula="dose ~ bs(change, df=5)", family="gaussian", secure=secure).deviance, oracle.ssr)


def test_glm_with_an_offset_and_site_effects(cohort, secure, way):
    site = "C(site)" if way == "one node" else "node()"
    fit = cohort.glm(formula=f"visits ~ {site} + arm + offset(log(months))", family="poisson", secure=secure)
    oracle = smf.poisson("visits ~ site + arm", POOLED, exposure=POOLED.months).fit(disp=0, tol=1e-13)
    close([*fit.params, *fit.bse], [*oracle.params, *oracle.bse])
    close(fit.predict(POOLED.assign(node=POOLED.site)), oracle.predict())


@pytest.mark.parametrize("family", ["Binomial", "Gaussian", "Poisson"])
@pytest.mark.parametrize("errors", ["model", "robust", "patient", "ward", "region"])
def test_glm_with_weights_and_robust_errors(cohort, secure, family, errors):
    formula = {"Binomial": "died", "Gaussian": "change", "Poisson": "visits"}[family] + " ~ arm + age"
    ours = {"model": {}, "robust": {"robust": True}}.get(errors, {"cluster": errors})
    theirs = {"model": {}, "robust": {"cov_type": "HC0"}}.get(errors)
    if theirs is None:
        theirs = {"cov_type": "cluster", "cov_kwds": {"groups": pd.factorize(POOLED[errors])[0]}}
    fit = cohort.glm(formula=formula, family=family.lower(), weights="w", secure=secure, **ours)
    oracle = smf.glm(formula, POOLED, family=getattr(sm.families, family)(), var_weights=POOLED.w)
    same_fit(fit, oracle := oracle.fit(tol=1e-13, **theirs))
    close([fit.deviance, fit.llf], [oracle.deviance, oracle.llf])


@pytest.mark.parametrize(("outcome", "family"), [("died", "Binomial"), ("change", "Gaussian")])
def test_wald_and_likelihood_ratio_tests_are_on_the_same_rows(cohort, secure, outcome, family):
    fit = cohort.glm(formula=f"{outcome} ~ age + stage * dose", family=family.lower(), secure=secure)
    full, reduced = (
        smf.glm(f"{outcome} ~ age + {rest}", COMPLETE, family=getattr(sm.families, family)()).fit(tol=1e-13)
        for rest in ("stage * dose", "stage")
    )
    wald, oracle = fit.test("dose:stage"), full.wald_test_terms(scalar=True).table.loc["stage:dose"]
    close([wald.statistic, wald.p_value, wald.df], oracle)
    ratio = fit.test(["dose", "stage:dose"], method="lr")
    close([ratio.statistic, ratio.df], [2 * (full.llf - reduced.llf), 3])


@pytest.mark.parametrize(("estimand", "stabilize"), [("ate", False), ("ate", True), ("att", False), ("overlap", False)])
def test_propensity(cohort, secure, estimand, stabilize):
    weighted = cohort.propensity("arm ~ age + dose", estimand, stabilize, positive="drug", secure=secure)
    treated = COMPLETE.arm == "drug"
    p = sm.Logit(treated, sm.add_constant(COMPLETE[["age", "dose"]])).fit(disp=0, tol=1e-13).predict()
    weights = {"ate": 1, "att": p, "overlap": p * (1 - p)}[estimand] / np.where(treated, p, 1 - p)
    weights *= np.where(treated, treated.mean(), 1 - treated.mean()) if stabilize else 1
    close(weighted.describe("weight", secure=secure).loc["mean"], weights.mean())
    fit = weighted.glm(formula="change ~ arm", family="gaussian", weights="weight", secure=secure)
    same_fit(fit, smf.wls("change ~ arm", COMPLETE, weights=weights).fit(cov_type="HC0"))


COX = "arm + age + stage"
X = pd.get_dummies(POOLED[["arm", "stage", "age"]], drop_first=True, dtype=float).iloc[:, [1, 2, 3, 0]].to_numpy()


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("pooled", [False, True], ids=["strata", "pooled"])
def test_cox(exact, secure, ties, pooled):
    strata = None if pooled else ["site", "frail"]
    fit = exact.cox("months", "died", formula=COX, ties=ties, strata=strata, secure=secure)
    codes = None if pooled else POOLED.groupby(strata).ngroup()
    oracle = sm.PHReg(POOLED.months, X, POOLED.died, strata=codes, ties=ties).fit(tol=1e-13)
    close([*fit.params, *fit.bse, fit.llf], [*oracle.params, *oracle.bse, oracle.llf])
    reduced = sm.PHReg(POOLED.months, X[:, [0, 3]], POOLED.died, strata=codes, ties=ties).fit(tol=1e-13)
    close(fit.test("stage", "lr").statistic, 2 * (oracle.llf - reduced.llf))
    close(fit.predict(POOLED), np.exp((X - X.mean(axis=0)) @ oracle.params))


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("pooled", [False, True], ids=["strata", "pooled"])
def test_cox_with_weights_and_clusters_and_its_check_of_proportional_hazards(exact, secure, ties, pooled):
    options = {"ties": ties, "strata": None if pooled else "site", "weights": "w", "secure": secure}
    fit = exact.cox("months", "died", formula=COX, cluster="patient", **options)
    strata = np.zeros(len(X)) if pooled else POOLED.site
    oracle = oracles.Cox(POOLED.months, POOLED.died, X, POOLED.w, strata, ties, fit.params)
    assert abs(oracle.residuals.sum(axis=0) / fit.bse).max() < 1e-4
    close(fit.bse, oracle.robust_errors(POOLED.patient))
    close(exact.cox("months", "died", formula=COX, robust=True, **options).bse, oracle.robust_errors(POOLED.index))
    for trend, function in (("identity", np.asarray), ("log", np.log)):
        expected = [oracle.trend_test(function, columns) for columns in ([0], [1, 2], [3], [0, 1, 2, 3])]
        close(fit.check_proportional(trend)["statistic"], expected)


def test_cox_on_bins_is_that_of_the_binned_times(cohort, secure):
    ends = np.array([7, 14, 21, 30, 40])
    fit = cohort.cox("months", "died", formula=COX, strata=None, bins=ends, secure=secure)
    binned = ends[np.searchsorted(ends, POOLED.months.clip(upper=40))]
    oracle = sm.PHReg(binned, X, POOLED.died * (POOLED.months <= 40), ties="efron").fit(tol=1e-13)
    close([*fit.params, *fit.bse], [*oracle.params, *oracle.bse])
    assert fit.bins == ends.tolist() and "5 bins" in repr(fit)
    finest = cohort.cox("months", "died", formula=COX, strata=None, secure=secure)
    oracle = sm.PHReg(POOLED.months, X, POOLED.died, ties="efron").fit()
    assert abs((finest.params - oracle.params) / oracle.bse).max() < 0.25


def test_weighted_curves_with_numbers_at_risk(exact, secure):
    curves = exact.kaplan_meier("months", "died", by="arm", weights="w", secure=secure)
    for arm, rows in POOLED.groupby("arm"):
        oracle, curve = lifelines.KaplanMeierFitter().fit(rows.months, rows.died, weights=rows.w), curves[arm]
        close(
            [curve.median, *curve.survival([0, 7.77, 30])],
            [oracle.median_survival_time_, *oracle.predict([0, 7.77, 30])],
        )
        close(curve.at_risk([0, 12, 12.05]), [rows.w[rows.months >= time].sum() for time in (0, 12, 12.05)])
        chance, error = oracles.incidence(rows.months, rows.died, rows.w, cause=1, by=20)
        lower = (1 - chance) ** np.exp(-stats.norm.ppf(0.975) * error / (1 - chance) / np.log(1 - chance))
        close(curve.table["lower"][:20.0].iloc[-1], lower, 1e-5)
    null = oracles.Cox(POOLED.months, POOLED.died, X[:, :1], POOLED.w, np.zeros(len(X)), "breslow", [0])
    close(curves.logrank.statistic, null.residuals.sum() ** 2 / (null.residuals**2).sum())


@pytest.mark.parametrize("weights", [None, "w"])
def test_cumulative_incidence(exact, secure, weights):
    found = exact.cumulative_incidence("months", "cause", by="arm", weights=weights, censored="none", secure=secure)
    rows = POOLED[POOLED.arm == "drug"]
    kinds = rows.cause.map({"none": 0, "heart": 1, "other": 2})
    chance, error = oracles.incidence(rows.months, kinds, rows.w if weights else np.ones(len(rows)), cause=2, by=20)
    close(found.incidence([20]).loc["drug", "other"], chance)
    close(found.table.loc["drug", "other"]["se"][:20.0].iloc[-1], error, 1e-5)


def test_a_life_table_is_close_to_the_exact_curve(cohort, secure):
    curve = cohort.kaplan_meier("months", "died", bins=[12, 24, 36], secure=secure)
    exact = lifelines.KaplanMeierFitter().fit(POOLED.months, POOLED.died)
    assert_allclose(curve.survival([12, 24, 36]), exact.predict([12, 24, 36]), atol=0.01)
    assert np.isnan([curve.survival(6), curve.survival(37), curve.median]).all()
    assert curve.median_range[0] < exact.median_survival_time_ <= curve.median_range[1]


@pytest.mark.parametrize("group", ["site", "ward", "patient"])
def test_a_gaussian_mixed_model(cohort, secure, way, group):
    fit = cohort.mixed("change ~ arm + age", None if group == "site" and way != "one node" else group, secure=secure)
    oracle = oracles.reml(POOLED.change, sm.add_constant(X[:, [0, 3]]), POOLED[group])
    close([*fit.params, *fit.bse, fit.group_variance, fit.residual_variance, fit.llf], oracle, 1e-5)


def test_a_binomial_mixed_model_has_the_integrated_likelihood_at_its_peak(cohort, secure):
    fit = cohort.mixed("died ~ arm", "ward", "binomial", secure=secure)

    def likelihood(point):
        def joint(u, treated, died):
            eta = point[0] + point[1] * treated + point[2] * u
            return np.exp((died * eta - np.logaddexp(0, eta)).sum() + 0.6 * len(eta) - u**2 / 2)

        wards = [((rows.arm == "placebo").to_numpy(), rows.died.to_numpy()) for _, rows in POOLED.groupby("ward")]
        areas = [integrate.quad(joint, -9, 9, ward, epsabs=0, epsrel=1e-12)[0] for ward in wards]
        return np.log(areas).sum() - 0.6 * len(POOLED) - len(areas) * np.log(2 * np.pi) / 2

    point = np.array([*fit.params, np.sqrt(fit.group_variance)])
    close(fit.llf, likelihood(point), 1e-9)
    covariance = np.linalg.inv(-sm.tools.numdiff.approx_hess3(point, likelihood, 1e-3))
    assert abs(covariance @ sm.tools.numdiff.approx_fprime(point, likelihood, 1e-5, centered=True)).max() < 1e-6
    close(fit.bse, np.sqrt(np.diag(covariance))[:2], 1e-4)


def test_meta(federation):
    cohort, name = federation.search("dealt"), "arm[T.placebo]"
    fits = [smf.ols("change ~ age + arm", rows).fit() for rows in SITES.values()]
    estimates, variances = np.array([(fit.params[name], fit.bse[name] ** 2) for fit in fits]).T
    oracle = combine_effects(estimates, variances, method_re="dl")
    fixed, dl, reml = (cohort.meta("change ~ arm + age", "gaussian", method=one) for one in ("fixed", "dl", "reml"))
    close(dl.by_node["estimate"], estimates)
    close([fixed.estimate, fixed.se], [oracle.mean_effect_fe, oracle.sd_eff_w_fe])
    close([dl.estimate, dl.se, dl.tau2, dl.i2], [oracle.mean_effect_re, oracle.sd_eff_w_re, oracle.tau2, oracle.i2])
    weights = 1 / (variances + reml.tau2)  # REML is a fixed point of this (Viechtbauer 2005).
    close(reml.tau2, np.average((estimates - reml.estimate) ** 2 - variances, weights=weights**2) + 1 / weights.sum())
    assert reml.term == name and reml.tau2 > 0 and len(reml.plot().get_yticklabels()) == 4


def test_validation_of_a_logistic_model(cohort, secure, way):
    fit = cohort.where("age < 60").glm(formula="died ~ arm + age + dose", secure=secure)
    names = ["auc", "brier", "calibration_slope", "calibration_intercept", "observed_expected", "accuracy", "loss"]
    found, p, y = fit.evaluate(names, on=cohort, secure=secure), fit.predict(COMPLETE), COMPLETE.died
    logit = np.log(p / (1 - p))
    slope = sm.Logit(y, sm.add_constant(logit)).fit(disp=0, tol=1e-13)
    intercept = sm.GLM(y, np.ones(len(y)), sm.families.Binomial(), offset=logit).fit(tol=1e-13)
    expected = [metrics.brier_score_loss(y, p), slope.params[0], intercept.params.iloc[0], y.sum() / p.sum()]
    close(list(found.overall.values())[1:], [*expected, ((p > 0.5) == y).mean(), metrics.log_loss(y, p)])
    close(found.interval("calibration_slope"), slope.conf_int().loc[0])
    tolerance = 1e-3 if found.estimated else found.errors.get("auc", 0) + 1e-9
    assert_allclose(found.overall["auc"], metrics.roc_auc_score(y, p), atol=tolerance)
    assert_allclose(found.interval("auc"), oracles.delong(y, p), atol=tolerance)
    assert found.dropped == len(POOLED) - len(COMPLETE) and tolerance <= 1e-3
    bins = pd.DataFrame(found.calibration)
    close([bins.rows.sum(), bins.rows @ bins.observed, bins.rows @ bins.predicted], [len(y), y.sum(), p.sum()])
    assert len(bins) > 3 and found.plot().get_xlabel() == "predicted risk"
    for site, own in found.by_node.items() if way == "clear" else ():
        close(own["auc"], metrics.roc_auc_score(y[COMPLETE.site == site], p[COMPLETE.site == site]))


def test_the_c_index(cohort, secure, way):
    fit = cohort.cox("months", "died", formula="arm + age + dose", secure=secure)
    found, risks = fit.evaluate(), fit.predict(COMPLETE)
    expected = lifelines.utils.concordance_index(COMPLETE.months, -risks, COMPLETE.died)
    value, margin = oracles.concordance(COMPLETE.months, COMPLETE.died, risks, COMPLETE.site if way == "clear" else 0)
    tolerance = found.errors.get("c_index", 0) + 1e-9
    assert_allclose(found.overall["c_index"], value if way == "clear" else expected, atol=tolerance)
    assert_allclose(found.interval("c_index"), [value - margin, value + margin], atol=tolerance)
    assert tolerance < 0.005 and ("only patients of one site" in repr(found)) == (way == "clear")


def test_folds_part_the_same_patients_however_the_rows_are_dealt(federation, cohort, secure):
    sizes = [[part.count(secure=secure) for part in pair] for pair in cohort.folds(3)]
    assert all(sum(pair) == len(POOLED) for pair in sizes) and sum(test for _, test in sizes) == len(POOLED)
    assert [test for _, test in sizes] == [test.count() for _, test in federation.search("whole").folds(3)]
