"""DP-SGD as it really runs on a node."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from torch import nn

import fedmq
from fedmq import DP, BudgetExceededError, Experiment, PolicyError
from fedmq.researcher.training.calls import Attempt
from fedmq.shared.algorithms.describe import Moments
from fedmq.shared.serde import bundle
from support import hospitals, table
from support.accountant import opacus
from support.commands import offer
from support.plans import Linear, Logistic, Regression, design, flat

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Optimal order")]


class Declearn(Linear):
    def optimizer(self, model):
        return fedmq.optim.Optimizer(self.lr)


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
        return torch.utils.data.TensorDataset(torch.tensor(source.frame()["row"].to_numpy()))

    def loss(self, model, batch):
        return model(batch[0]).mean()


def test_batches_are_poisson_samples_that_the_seed_does_not_choose(simulate):
    cohort, draws = simulate({"a": table(2000, 0).assign(row=range(2000))}).search(), []
    for _ in range(8):
        experiment = Experiment(Counting(), cohort, steps=1, batch_size=500, dp=DP(noise=0.1, delta=1e-5))
        experiment.run(1, progress=False)
        draws.append((experiment.model().weight.detach().numpy().ravel() * -500).round())
    sizes = np.sum(draws, axis=1)
    assert len(set(sizes)) > 2 and abs(sizes.mean() - 500) < 45 and abs(np.corrcoef(draws) - np.eye(8)).max() < 0.15


def test_a_patients_visits_are_drawn_together_and_share_one_clip(simulate):
    visits = table(2000, 0).assign(row=range(2000), patient=np.arange(2000) // 4)
    cohort = simulate({"a": visits}, id="patient").search()
    experiment = Experiment(Counting(), cohort, steps=1, batch_size=500, dp=DP(noise=0.1, delta=1e-5))
    experiment.run(1, progress=False)
    moves = (experiment.model().weight.detach().numpy().reshape(500, 4) * -500).mean(axis=1)
    drawn = moves > 0.25
    assert 80 < drawn.sum() < 170
    assert_allclose(moves, np.where(drawn, 0.5, 0), atol=0.3)
    assert abs(moves[drawn].mean() - 0.5) < 0.03


class Dropping(Counting):
    def loss(self, model, batch):
        return nn.functional.dropout(model(batch[0])).mean() / 2


class Jittering(Counting):
    def data(self, source):
        [rows] = super().data(source).tensors
        return torch.utils.data.TensorDataset(rows, torch.from_numpy(np.random.randint(2, size=len(rows))))

    def loss(self, model, batch):
        return (model(batch[0])[:, 0] * batch[1]).mean()


@pytest.mark.parametrize("plan", [Dropping(), Jittering()])
def test_no_seed_repeats_a_rows_dropout_or_augmentation(simulate, plan):
    cohort, kept = simulate({"a": table(2000, 0).assign(row=range(2000))}).search(), []
    for _ in range(3):
        experiment = Experiment(plan, cohort, batch_size=None, dp=DP(noise=0.1, delta=1e-5))
        experiment.run(1, progress=False)
        kept.append((experiment.model().weight.detach().numpy().ravel() * -2000).round())
    assert abs(np.mean(kept, axis=1) - 0.5).max() < 0.07 and abs(np.corrcoef(kept) - np.eye(3)).max() < 0.15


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


@pytest.mark.parametrize("secure", [False, True])
def test_nothing_of_the_training_rows_leaves_but_the_noised_update(cohort, secure):
    options = {"dp": DP(noise=1, delta=1e-5), "secure": secure, "holdout": 0.3}
    [report] = (experiment := Experiment(Logistic(), cohort, **options)).rounds(1)
    assert np.isnan(report.loss) and not report.node_losses
    assert experiment._run.directory.records[0].rows == {"lyon": 42, "nice": 70, "oslo": 56}
    for refused in (
        experiment.gradients,
        lambda: experiment.evaluate(on=cohort.only("lyon")),
        lambda: Experiment(Linear(), cohort, preprocess=fedmq.Preprocessor(standardize="a"), **options),
    ):
        with pytest.raises(fedmq.ConfigError, match="outside the (run's )?epsilon"):
            refused()
    changed_client = Experiment(Linear(), cohort, **options)._calls.training_rows(Attempt())
    with pytest.raises(PolicyError, match="no statistics of its training rows"):
        changed_client.sum(Moments(["a"], np.zeros(1)))
    for preprocess in (fedmq.Preprocessor(impute={"a": 0}), fedmq.Preprocessor(standardize="a").fit(cohort)):
        Experiment(Linear(), cohort, preprocess=preprocess, **options).run(1)


def test_labels_are_declared_and_never_discovered(open_lab):
    lab = open_lab(approval=False)
    frame = table(80, 0)
    frame.assign(word=np.where(frame.y, "yes", "no"), stage=frame.y + 1).to_csv(lab.folder / "words.csv", index=False)
    offer(lab.homes["lyon"].path, lab.folder / "words.csv", "words")

    def classes(target):
        experiment = Experiment(Logistic(target=target), lab.connect().search("words"), dp=DP(noise=1, delta=1e-5))
        experiment.run(1)
        return experiment.model().classes_.tolist()

    assert classes("y") == [0, 1]
    for target in ("word", "stage"):
        with pytest.raises(fedmq.FedmqError, match="--categories"):
            classes(target)
    lab.owner("lyon", "dataset", "update", "words", "--categories", "word=no,yes,maybe", "--categories", "stage=1,2")
    assert (classes("word"), classes("stage")) == (["maybe", "no", "yes"], [1, 2])


def test_the_node_itself_keeps_a_private_run_from_its_file_and_from_where(open_lab):
    class Opening(Linear):
        def data(self, source):
            source.path.read_bytes()
            return super().data(source)

    cohort, dp = open_lab(approval=False).cohort(), DP(noise=1, delta=1e-5)
    with pytest.raises(fedmq.DataError, match="source.path is not available"):
        Experiment(Opening(), cohort, dp=dp).run(1)
    changed_client = Experiment(Linear(), cohort, dp=dp)
    changed_client._run._store(cohort=list(cohort.where("a", ">", 0)))
    with pytest.raises(PolicyError, match="public number of rows"):
        changed_client.run(1)
