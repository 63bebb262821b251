"""The privacy budget that a node keeps for a dataset, and what a researcher can learn beside it."""

import random
import shutil
import time

import numpy as np
import pytest
import torch

import fedmq
from fedmq import DP, BudgetExceededError, ConfigError, Experiment, PlanError, PolicyError
from fedmq.shared.serde.messages import Labels
from support import table, until
from support.accountant import opacus
from support.commands import offer
from support.plans import Linear, Logistic

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Optimal order")]

ROUND = (3.0, 0.25, 4)  # noise, rate and steps


@pytest.fixture
def lab(open_lab):
    """With a budget for three such rounds."""
    made = open_lab(approval=False, reminder_seconds=0.05)
    table(80, 9).to_csv(made.folder / "kept.csv", index=False)
    made.budget = opacus(*[ROUND] * 3) + 0.01
    offer(made.homes["lyon"].path, made.folder / "kept.csv", "kept", "--epsilon", made.budget, "--delta", 1e-5)
    return made


def private(lab, name="kept", researcher="ann", plan=None):
    return Experiment(
        plan or Linear(), lab.connect(researcher).search(name), batch_size=20, dp=DP(noise=3, delta=0.001)
    )


def spent(lab, name="kept"):
    return lab.listing("lyon", "dataset", "show", name)["budget"]["spent"]


def test_one_ledger_composes_across_runs_researchers_restarts_and_registrations(lab):
    rng = random.Random(0)  # Replies get lost, so the request is repeated.
    lab.meddle = lambda sender, post: [post] * (sender != "lyon" or rng.random() < 0.3)
    private(lab).run(1)
    lab.meddle = lambda sender, post: [post]
    assert spent(lab) == pytest.approx(opacus(ROUND), rel=1e-6)
    lab.stop("lyon"), lab.start("lyon")
    private(lab, researcher="bob").run(1)
    lab.owner("lyon", "dataset", "remove", "kept")
    offer(lab.homes["lyon"].path, shutil.copy(lab.folder / "kept.csv", lab.folder / "copy.csv"), "again")
    (experiment := private(lab, "again")).run(1)
    with pytest.raises(BudgetExceededError, match=r"^lyon: .* and 0.01 is left"):
        experiment.run(2)
    assert spent(lab, "again") == pytest.approx(opacus(*[ROUND] * 3), rel=1e-6)
    lab.owner("lyon", "dataset", "update", "again", "--epsilon", 9)
    experiment.run(2)


class Slow(Linear):
    def loss(self, model, batch):
        time.sleep(3600)


def test_jobs_that_run_at_once_cannot_overdraw_and_cancelling_gives_nothing_back(lab):
    lab.set_rules("lyon", concurrent_jobs=5)
    stuck = [private(lab, plan=Slow()) for _ in range(3)]
    for experiment in stuck:
        lab.background(experiment.run, 1)
    until(lambda: len(list((lab.homes["lyon"].path / "scratch").glob("*"))) == 3)
    pytest.raises(BudgetExceededError, private(lab).run, 1)
    for experiment in stuck:
        experiment.cancel()
    assert spent(lab) == pytest.approx(opacus(*[ROUND] * 3), rel=1e-6)


def test_a_dataset_with_a_budget_releases_nothing_else(lab):
    cohort = (federation := lab.connect()).search("kept")
    (experiment := private(lab)).run(1)
    assert experiment.history["loss"].isna().all() and not next(experiment.rounds(1)).node_losses
    pytest.raises(fedmq.ConfigError, Experiment, Linear(), cohort.where("a", ">", 0), dp=DP(noise=9, delta=0.1))
    grouped = Experiment(Linear(), cohort, holdout=0.2, group="y", dp=DP(noise=9, delta=0.1))
    for release in (
        lambda: Experiment(Linear(), cohort).run(1),
        lambda: grouped.run(1),
        Experiment(Linear(), cohort).gradients,
        Experiment(Linear(), cohort, holdout=0.3, dp=DP(noise=9, delta=1e-5)).evaluate,
        lambda: Experiment(Linear(), federation.search("data")).evaluate(on=cohort),
        cohort.describe,
        lambda: federation["lyon"].dataset("kept"),
    ):
        with pytest.raises(PolicyError, match="has a privacy budget"):
            release()


def test_its_classes_are_the_ones_that_the_owner_declares(lab):
    with pytest.raises(PolicyError, match="--categories"):
        private(lab, plan=Logistic()).run(1)
    with pytest.raises(fedmq.DataError, match="also holds 1"):
        lab.owner("lyon", "dataset", "update", "kept", "--categories", "y=0,2")
    lab.owner("lyon", "dataset", "update", "kept", "--categories", "y=0,1,2")
    (experiment := private(lab, plan=Logistic())).run(1)
    assert experiment.model().classes_.tolist() == [0, 1, 2]


def test_a_job_that_fails_has_paid(lab):
    class Failing(Linear):
        def data(self, source):
            raise ValueError

    experiment = private(lab, plan=Failing())
    for tries in (1, 2):
        pytest.raises(PlanError, experiment.run, 1)
        assert spent(lab) == pytest.approx(opacus(*[ROUND] * tries), rel=1e-6)


def offer_with_one_rare_row(lab, **rare):
    frame = table(100, 3).assign(outcome="no")
    frame.loc[36, list(rare)] = list(rare.values())
    frame.to_csv(path := lab.folder / "rare.csv", index=False)
    budget = ("--epsilon", 1000, "--delta", 1e-5, "--categories", "outcome=no,yes")
    offer(lab.homes["lyon"].path, path, "rare", *budget)
    return lab.connect().search("rare")


def outcomes(plan, cohort, labels=None):
    """What a researcher sees of runs with ever fewer training rows. They may have chosen the `labels` themselves."""
    seen = set()
    for holdout in (0.0, 0.2, 0.5, 0.7, 0.88):
        experiment = Experiment(plan, cohort, holdout=holdout, dp=DP(noise=100, delta=1e-5))
        if labels:
            experiment._run.begin(labels)
        try:
            experiment.run(1, progress=False)
            seen.add("trains")
        except fedmq.FedmqError as error:
            seen.add(str(error))
    return seen


def test_leaving_out_a_declared_class_does_not_show_which_rows_have_it(lab):
    cohort = offer_with_one_rare_row(lab, outcome="yes")
    for labels in (Labels({"outcome": ("no", "other")}, ("no", "other"), 3), Labels({}, ("no", "yes"), 3)):
        [refusal] = outcomes(Logistic(target="outcome"), cohort, labels)
        assert "does not know every class" in refusal


def test_a_missing_value_is_refused_whichever_rows_were_chosen(lab):
    [refusal] = outcomes(Linear(), offer_with_one_rare_row(lab, a=np.nan))
    assert "'a' has missing" in refusal


@pytest.mark.parametrize("hook", ["data", "loss"])
def test_a_plan_that_fails_on_one_patient_does_not_fail_the_job(lab, hook):
    class Fragile(Linear):
        fails_in: str = ""

        def data(self, source):
            assert self.fails_in != "data" or source.frame()["a"].max() < 100
            return super().data(source)

        def loss(self, model, batch):
            assert self.fails_in != "loss" or batch[0].max() < 100
            return super().loss(model, batch)

    assert outcomes(Fragile(fails_in=hook), offer_with_one_rare_row(lab, a=1000.0)) == {"trains"}


def test_only_an_update_changes_a_limit(lab):
    home, stored = lab.homes["lyon"].path, set(lab.homes["lyon"].path.glob("datasets/*"))
    for epsilon, delta in ((100, 1e-5), (lab.budget, 1e-3)):
        with pytest.raises(ConfigError, match="already has a budget"):
            offer(home, lab.folder / "kept.csv", "again", "--epsilon", epsilon, "--delta", delta)
    assert set(home.glob("datasets/*")) == stored
    offer(home, lab.folder / "kept.csv", "again")
    limits = [lab.listing("lyon", "dataset", "show", name)["budget"]["epsilon"] for name in ("kept", "again")]
    assert limits == [lab.budget] * 2


def test_a_delta_that_would_allow_a_whole_patient_out_is_refused(lab):
    for refused in (
        lambda: offer(lab.homes["lyon"].path, lab.folder / "lyon.csv", "loose", "--epsilon", 1, "--delta", 1 / 60),
        lambda: lab.owner("lyon", "dataset", "update", "kept", "--epsilon", 1, "--delta", 0.5),
    ):
        with pytest.raises(ConfigError, match="too large for the dataset"):
            refused()
    for name in ("kept", "data"):
        with pytest.raises(PolicyError, match="too large for the dataset"):
            Experiment(Linear(), lab.connect().search(name), dp=DP(noise=3, delta=0.02)).run(1)
    assert spent(lab) == 0


def test_no_one_patient_decides_whether_a_plan_is_refused(lab):
    class Logarithm(Logistic):
        limit: float = 0.0

        def data(self, source):
            X, y = super().data(source)
            return np.log(X - self.limit), y

    cohort = offer_with_one_rare_row(lab, a=1000.0, b=1000.0, c=1000.0)
    lab.owner("lyon", "dataset", "update", "rare", "--categories", "y=0,1")
    below, above = (outcomes(Logarithm(limit=limit), cohort) for limit in (999.0, 1001.0))
    assert below == above != {"trains"}


def test_a_wrong_number_of_features_does_not_show_the_size_of_a_batch(lab):
    labels = Labels({"outcome": ("no", "yes")}, ("no", "yes"), 2)
    assert outcomes(Logistic(target="outcome"), offer_with_one_rare_row(lab, outcome="yes"), labels) == {
        "lyon: X has 3 features here, and the model has 2."
    }


def test_a_target_that_the_plan_recodes_has_the_classes_that_it_makes(lab):
    class Recoding(Logistic):
        def data(self, source):
            X, y = super().data(source)
            return X, np.where(y == "yes", "dead", y)

    offer_with_one_rare_row(lab, outcome="yes")
    (experiment := private(lab, "rare", plan=Recoding(target="outcome"))).run(1)
    assert experiment.model().classes_.tolist() == ["dead", "no"]


def test_other_spellings_of_a_class_do_not_show_which_rows_have_it(lab):
    labels = Labels({"outcome": ("no", "YES")}, ("no", "yes", "Yes"), 3)
    assert outcomes(Logistic(target="outcome"), offer_with_one_rare_row(lab, outcome="yes"), labels) == {"trains"}


@pytest.mark.parametrize("fault", ["loss", "mixing"])
def test_a_filter_that_leaves_one_patient_does_not_make_the_trial_fail(lab, fault):
    class Filtering(Linear):
        fault: str = ""

        def data(self, source):
            x, y = super().data(source).tensors
            kept = x[:, 0] > 999
            return torch.utils.data.TensorDataset(x[kept] - (x.mean() if self.fault == "mixing" else 0), y[kept])

        def loss(self, model, batch):
            assert self.fault != "loss"
            return super().loss(model, batch)

    assert outcomes(Filtering(fault=fault), offer_with_one_rare_row(lab, a=1000.0)) == {"trains"}


def test_what_can_be_refused_before_a_round_costs_nothing(lab):
    class Worded(Linear):
        def data(self, source):
            return source.tensors("word", ["a", "b", "c"])

    table(80, 9).assign(word=["yes", "no"] * 40).to_csv(lab.folder / "kept.csv", index=False)
    lab.owner("lyon", "dataset", "update", "kept")
    with pytest.raises(PolicyError, match="--categories"):
        private(lab, plan=Worded()).run(1)
    with pytest.raises(ConfigError, match="Leave out `validate`"):
        Experiment(Linear(), lab.connect().search("kept"), holdout=0.2, validate="loss", dp=DP(noise=3, delta=1e-5))
    assert spent(lab) == 0


def test_a_target_from_the_frame_has_its_columns_declared_classes(lab):
    class Framed(Logistic):
        def data(self, source):
            frame = source.frame()
            return frame[["a", "b"]], frame["outcome"]

    offer_with_one_rare_row(lab, outcome="yes")
    (experiment := private(lab, "rare", plan=Framed())).run(1)
    assert experiment.model().classes_.tolist() == ["no", "yes"]
