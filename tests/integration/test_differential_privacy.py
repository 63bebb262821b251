"""DP-SGD as it really runs on a node, and the budget that the node keeps."""

import random
import shutil
import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from opacus.accountants import RDPAccountant
from scipy import stats
from sklearn.linear_model import SGDRegressor
from torch import nn

import fedmq
from fedmq import DP, BudgetExceededError, Experiment, PlanError, PolicyError
from fedmq.shared.serde import bundle
from support import hospitals, table, until
from support.commands import offer
from support.plans import Linear, Logistic, Net, design, flat

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order")


def opacus(*history, delta=1e-5):
    accountant = RDPAccountant()
    accountant.history = list(history)
    return accountant.get_epsilon(delta)


class Declearn(Linear):
    def optimizer(self, model):
        return fedmq.optim.Optimizer(self.lr)


class Regression(fedmq.SklearnPlan):
    def model(self):
        return SGDRegressor(learning_rate="constant", eta0=0.1, penalty=None)

    def data(self, source):
        return source.arrays("value", ["a", "b", "c"])


def vector(model):
    return np.append(model.coef_, model.intercept_) if hasattr(model, "coef_") else flat(model)


@pytest.mark.parametrize("plan", [Linear(), Declearn(), Regression()])
def test_each_rows_gradient_is_clipped(simulate, plan):
    frame = table(20_000, 0)
    frame.loc[0, "value"] = 1e12
    dp = DP(noise=0.1, delta=1e-5, clip=0.5)
    experiment = Experiment(plan, simulate({"a": frame}).search(), batch_size=None, dp=dp)
    w, (x, y) = vector(experiment.model()), design(frame)
    rows = x * (x @ w - y)[:, None]
    clipped = rows * np.minimum(1, 0.5 / np.linalg.norm(rows, axis=1))[:, None]
    experiment.run(1)
    assert_allclose(vector(experiment.model()), w - 0.1 * clipped.mean(axis=0), atol=7 * 0.1 * 0.05 / len(y))


class Idle(Linear):
    """No row has a gradient, so all that moves the weights is noise."""

    def model(self):
        return nn.Linear(3, 5000).double()

    def loss(self, model, batch):
        return 0 * model(batch[0]).mean()


class IdleRegression(Regression):
    def data(self, source):
        return np.zeros((len(source), 20_000)), np.zeros(len(source))


@pytest.mark.parametrize("plan", [Idle(), IdleRegression()])
@pytest.mark.parametrize("scaffold", [False, True])
def test_the_noise_has_the_stated_size_and_no_seed_or_fork_repeats_it(simulate, plan, scaffold):
    federation, changes = simulate({"a": table(50, 0), "b": table(50, 0)}), []
    for node in "aab":
        options = {"steps": 1, "batch_size": 10, "scaffold": scaffold, "dp": DP(noise=2, delta=1e-5, clip=3)}
        before = vector((experiment := Experiment(plan, federation.search().only(node), **options)).model())
        experiment.run(1, progress=False)
        changes.append((vector(experiment.model()) - before) / (0.1 * 2 * 3 / 10))
        assert stats.kstest(changes[-1][:-1], "norm").pvalue > 1e-8 and abs(changes[-1].std() - 1) < 0.04
    assert abs(np.corrcoef(changes) - np.eye(3)).max() < 0.05
    if scaffold:  # The variate is the noised gradient, which the update has already shown.
        variate = np.concatenate(
            [v.ravel() for v in bundle.load(*experiment.directory.glob("rounds/*.variate.b")).values()]
        )
        assert_allclose(variate, -changes[-1] * 2 * 3 / 10, atol=1e-9)


class Counting(Linear):
    """Row i has the gradient 1 in weight i, so an update shows which rows were drawn."""

    lr: float = 1.0

    def model(self):
        return nn.Embedding(2000, 1, _weight=torch.zeros(2000, 1))

    def data(self, source):
        return torch.utils.data.TensorDataset(torch.arange(len(source)))

    def loss(self, model, batch):
        return model(batch[0]).mean()


def test_batches_are_poisson_samples_that_the_seed_does_not_choose(simulate):
    cohort, draws = simulate({"a": table(2000, 0)}).search(), []
    for _ in range(8):
        experiment = Experiment(Counting(), cohort, steps=1, batch_size=500, dp=DP(noise=0.1, delta=1e-5))
        experiment.run(1, progress=False)
        draws.append((experiment.model().weight.detach().numpy().ravel() * -500).round())
    sizes = np.sum(draws, axis=1)
    assert len(set(sizes)) > 2 and abs(sizes.mean() - 500) < 45 and abs(np.corrcoef(draws) - np.eye(8)).max() < 0.15


def test_epsilon_is_calibrated_for_each_node_and_the_model_still_learns(simulate, tmp_path):
    federation = simulate({"small": table(1000, 0), "large": table(4000, 1)})
    dp, cohort = DP(epsilon=2, delta=1e-5, rounds=4), federation.search()
    experiment = Experiment(Logistic(), cohort, tmp_path, batch_size=200, holdout=0.2, dp=dp, secure=False)
    experiment.run(2)
    assert all(1 < spent < 1.6 for spent in experiment.privacy_spent().values())
    (experiment := Experiment.resume(tmp_path, federation)).run(4)
    assert all(1.99 < spent <= 2 for spent in experiment.privacy_spent().values())
    assert experiment.evaluate("accuracy").overall["accuracy"] > 0.8
    pytest.raises(BudgetExceededError, experiment.run, 5)


def test_empty_batches_and_a_fixed_noise(cohort):
    experiment = Experiment(Linear(), cohort, steps=30, batch_size=1, dp=DP(noise=1.5, delta=1e-6), secure=True)
    experiment.run(2)
    expected = {name: opacus((1.5, 1 / len(frame), 60), delta=1e-6) for name, frame in hospitals().items()}
    assert (
        experiment.privacy_spent() == pytest.approx(expected, rel=1e-6) and np.isfinite(flat(experiment.model())).all()
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ordinary_layers_train_privately(cohort, dtype):
    class Words(Net):
        precision: str = "float32"

        def model(self):
            convolution = [nn.Conv1d(3, 4, 3), nn.GroupNorm(4, 4), nn.ReLU(inplace=True), nn.Flatten()]
            layers = [nn.Embedding(9, 6, padding_idx=0), *convolution, nn.Linear(16, 8), nn.ReLU(inplace=True)]
            return nn.Sequential(*layers, nn.LayerNorm(8), nn.Linear(8, 2)).to(getattr(torch, self.precision))

        def loss(self, model, batch):
            return nn.functional.cross_entropy(model(batch[0].abs().long()), batch[1])

    experiment = Experiment(Words(precision=dtype), cohort, dp=DP(noise=1, delta=1e-5))
    assert all(0.3 < report.loss < 2 for report in experiment.rounds(3))


def test_what_would_break_the_guarantee_is_refused_with_its_remedy(cohort):
    class Oversampling(Linear):
        def data(self, source):
            return torch.utils.data.ConcatDataset([super().data(source)] * 2)

    class Bypassing(Linear):
        def loss(self, model, batch):
            return super().loss(model, batch) if self.lr < 0 else (batch[0] @ model.weight[0]).mean()

    class Remembering(Linear):
        def model(self):
            (model := super().model()).register_buffer("last", torch.zeros(3))
            return model

        def loss(self, model, batch):
            model.last.copy_(batch[0][0])
            return super().loss(model, batch)

    class Renormalising(Linear):
        def model(self):
            return nn.Embedding(5, 2, max_norm=1)

    class Nudging(Linear):
        def loss(self, model, batch):
            model.bias.data += batch[1].mean()
            return super().loss(model, batch)

    class Penalised(Linear):
        def loss(self, model, batch):
            return super().loss(model, batch) + 0.01 * model.weight.square().sum()

    class Residual(Linear):
        def loss(self, model, batch):
            return model(batch[0]).add_(1).mean()

    for plan, words in (
        (Renormalising(), "max_norm"),
        (Nudging(), "has changed bias"),
        (Penalised(), "weight_decay"),
        (Residual(), "in place"),
        (Net(), "BatchNorm1d.*GroupNorm"),
        (Oversampling(), "more rows"),
        (Bypassing(), "each row"),
        (Remembering(), "buffer last"),
    ):
        with pytest.raises(PlanError, match=words):
            Experiment(plan, cohort, dp=DP(noise=1, delta=1e-5)).run(1)
    for wrong in ({"epsilon": 1}, {"noise": 1, "epsilon": 1, "rounds": 1}, {"noise": 0}, {"noise": 1, "clip": -1}):
        pytest.raises(fedmq.ConfigError, DP, delta=1e-5, **wrong)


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


def test_jobs_that_are_running_hold_their_share_until_they_end(lab):
    lab.set_rules("lyon", concurrent_jobs=5)
    stuck = [private(lab, plan=Slow()) for _ in range(3)]
    for experiment in stuck:
        lab.background(experiment.run, 1)
    until(lambda: len(list((lab.homes["lyon"].path / "scratch").glob("*"))) == 3)
    pytest.raises(BudgetExceededError, private(lab).run, 1)
    for experiment in stuck:
        experiment.cancel()
    assert spent(lab) == 0
    private(lab).run(3)


def test_a_dataset_with_a_budget_releases_nothing_else(lab):
    cohort = (federation := lab.connect()).search("kept")
    (experiment := private(lab)).run(1)
    assert experiment.history["loss"].isna().all() and not next(experiment.rounds(1)).node_losses
    pytest.raises(fedmq.ConfigError, Experiment, Linear(), cohort.where("a", ">", 0), dp=DP(noise=9, delta=0.1))
    grouped = Experiment(Linear(), cohort, holdout=0.2, group="y", dp=DP(noise=9, delta=0.1))
    for release in (
        lambda: Experiment(Linear(), cohort).run(1),
        lambda: grouped.run(1),
        experiment.gradients,
        lambda: experiment.evaluate(on=experiment._federation.search("kept")),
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
