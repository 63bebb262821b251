"""Rounds of training, against NumPy."""

import random
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import SGDRegressor

import fedmq
from fedmq import Experiment
from support import FEATURES, bits, hospitals, table
from support.plans import Linear, Logistic, Net, flat, gradient


@pytest.mark.parametrize("weighted", [True, False])
def test_full_batch_fedavg_equals_numpy(cohort, weighted):
    experiment = Experiment(Linear(), cohort, epochs=3, batch_size=None, aggregator=fedmq.Mean(weighted))
    w, frames = flat(experiment.model()), hospitals().values()
    for _ in range(4):
        ends = []
        for frame in frames:
            local = w.copy()
            for _ in range(3):
                local -= 0.1 * gradient(frame, local)
            ends.append(local)
        w = np.average(ends, axis=0, weights=[len(frame) for frame in frames] if weighted else None)
    experiment.run(4)
    np.testing.assert_allclose(flat(experiment.model()), w, atol=1e-12)


def test_single_precision_comes_within_a_millionth(cohort):
    class Single(Linear):
        def model(self):
            return torch.nn.Linear(3, 1)

        def data(self, source):
            return source.tensors("value", FEATURES)

    experiment = Experiment(Single(), cohort, batch_size=None)
    w, pooled = flat(experiment.model()).astype(np.float64), pd.concat(hospitals().values())
    for _ in range(5):
        w -= 0.1 * gradient(pooled, w)
    experiment.run(5)
    np.testing.assert_allclose(flat(experiment.model()), w, atol=1e-6)


def test_gradients_equal_numpy_and_take_no_step(cohort):
    experiment = Experiment(Linear(), cohort, batch_size=7)
    experiment.run(1)
    before, gradients = experiment.model(), experiment.gradients()
    for node, frame in hospitals().items():
        found = np.append(gradients[node]["weight"], gradients[node]["bias"])
        np.testing.assert_allclose(found, gradient(frame, flat(before)), atol=1e-12)
    assert bits(experiment.model()) == bits(before)


def test_sklearn_fedavg_and_gradients_equal_numpy(cohort):
    def logistic(frame, w):
        x = np.column_stack([frame[FEATURES], np.ones(len(frame))])
        return x.T @ (1 / (1 + np.exp(-x @ w)) - frame["y"]) / len(frame)

    experiment, w = Experiment(Logistic(), cohort, batch_size=None), np.zeros(4)
    for _ in range(5):
        w -= 0.5 * logistic(pd.concat(hospitals().values()), w)
    experiment.run(5)
    model = experiment.model()
    np.testing.assert_allclose(np.append(model.coef_, model.intercept_), w, atol=1e-12)
    assert model.predict_proba(np.zeros((1, 3)))[0, 1] == pytest.approx(1 / (1 + np.exp(-w[3])))
    found = experiment.gradients()["nice"]
    np.testing.assert_allclose(
        np.append(found["coef_"], found["intercept_"]), logistic(hospitals()["nice"], w), atol=1e-12
    )


def test_a_regressor_finds_the_coefficients(simulate):
    class Regression(fedmq.SklearnPlan):
        def model(self):
            return SGDRegressor(eta0=0.3)

        def data(self, source):
            return source.frame()[FEATURES], source.frame()["value"]

    experiment = Experiment(Regression(), simulate({"a": table(900, 0), "b": table(700, 1)}).search())
    experiment.run(5)
    np.testing.assert_allclose(experiment.model().coef_, [1, -2, 0.5], atol=0.1)


@pytest.mark.rabbitmq
def test_memory_and_rabbitmq_give_the_same_bits(simulate, broker_url):
    def train(federation, plan):
        experiment = Experiment(plan, federation.search("data"), steps=3, batch_size=16, holdout=0.2, validate=["auc"])
        experiment.run(3)
        return bits(experiment.model()), experiment.history[["loss", "auc"]].to_numpy().tolist()

    memory, rabbit = simulate(hospitals()), simulate(hospitals(), url=broker_url)
    # The wide one has 29 MB of weights, which no single message to a stock broker could hold.
    for plan in (Net(), Logistic(), Net(hidden=720_000, lr=1e-6)):
        assert train(memory, plan) == train(rabbit, plan)


class Tardy(Net):
    def data(self, source):
        self.rows = len(source)
        return super().data(source)

    def loss(self, model, batch):
        time.sleep(random.SystemRandom().random() / 20)
        return super().loss(model, batch)


def test_replies_in_another_order_give_the_same_bits(cohort):
    results = set()
    for plan in (Net(), Tardy(), Tardy()):
        experiment = Experiment(plan, cohort, batch_size=None)
        experiment.run(6)
        results.add(bits(experiment.model()))
    assert len(results) == 1


def test_the_seed_decides_everything_and_leaves_the_callers_generator_alone(cohort):
    def train(seed):
        experiment = Experiment(Net(), cohort, seed=seed)
        experiment.run(2)
        return bits(experiment.model())

    state = torch.get_rng_state()
    assert train(1) == train(1) != train(2)
    assert torch.equal(state, torch.get_rng_state())


def test_a_loader_and_its_optimizer_carry_on_in_the_next_round(cohort):
    class Momentum(Linear):
        def optimizer(self, model):
            return torch.optim.Adam(model.parameters(), lr=0.05)

    class OwnLoader(Momentum):
        def loader(self, dataset, batch_size, training):
            sampler = torch.utils.data.WeightedRandomSampler(dataset.tensors[1].abs() + 1, len(dataset))
            return torch.utils.data.DataLoader(dataset, batch_size, sampler=sampler)

    for plan in (Momentum(), OwnLoader()):
        at_once, in_parts = (Experiment(plan, cohort.only("lyon"), steps=steps, batch_size=16) for steps in (9, 3))
        at_once.run(1)
        in_parts.run(3)
        assert bits(at_once.model()) == bits(in_parts.model())


def test_a_scheduler_moves_once_a_round_and_a_rate_may_follow_the_round(cohort):
    class Scheduled(Linear):
        def optimizer(self, model):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    class ByRound(Linear):
        def optimizer(self, model):
            return torch.optim.SGD(model.parameters(), lr=0.2 * 0.5**self.round)

    for plan in (Scheduled(), ByRound()):
        experiment = Experiment(plan, cohort.only("nice"), epochs=2, batch_size=None)
        w = flat(experiment.model())
        for rate in (0.1, 0.1, 0.05, 0.05, 0.025, 0.025):
            w = w - rate * gradient(hospitals()["nice"], w)
        experiment.run(3)
        np.testing.assert_allclose(flat(experiment.model()), w, atol=1e-12)


def test_a_plan_with_its_own_step_and_two_optimizers(cohort):
    class Alternating(Linear):
        def optimizer(self, model):
            return {name: torch.optim.SGD([parameter], lr=0.1) for name, parameter in model.named_parameters()}

        def step(self, model, batch, optimizer):
            for name in ("weight", "bias"):
                model.zero_grad()
                loss = self.loss(model, batch)
                loss.backward()
                optimizer[name].step()
            return loss

    experiment = Experiment(Alternating(), cohort.only("nice"), batch_size=None)
    w = flat(experiment.model())
    for moved in (slice(0, 3), slice(3, 4)) * 2:
        w[moved] -= 0.1 * gradient(hospitals()["nice"], w)[moved]
    experiment.run(2)
    np.testing.assert_allclose(flat(experiment.model()), w, atol=1e-12)


def test_nested_batches_assets_and_starting_weights(cohort, tmp_path):
    class Nested(Linear):
        def data(self, source):
            scale = float((self.assets["folder"] / "inner" / "scale.txt").read_text()) * len(
                self.assets["file"].read_text()
            )
            return [{"x": (x, "text"), "y": y * scale} for x, y in super().data(source)]

        def loss(self, model, batch):
            return super().loss(model, (batch["x"][0], batch["y"]))

    (tmp_path / "folder" / "inner").mkdir(parents=True)
    (tmp_path / "folder" / "inner" / "scale.txt").write_text("1.5")
    (tmp_path / "two.txt").write_text("ab")
    torch.save({"weight": torch.zeros(1, 3), "bias": torch.zeros(1)}, tmp_path / "start.pt")
    assets = {"folder": tmp_path / "folder", "file": tmp_path / "two.txt"}
    experiment = Experiment(Nested(), cohort, batch_size=None, assets=assets, weights=tmp_path / "start.pt")
    experiment.run(1)
    expected = -0.1 * 3 * gradient(pd.concat(hospitals().values()), np.zeros(4))
    np.testing.assert_allclose(flat(experiment.model()), expected, atol=1e-12)


def test_reports_and_history(cohort):
    experiment = Experiment(Linear(), cohort, batch_size=None)
    pooled, w = pd.concat(hospitals().values()), flat(experiment.model())
    first, second = experiment.rounds(2)
    assert (first.round, second.round, first.nodes, first.missing) == (1, 2, ("lyon", "nice", "oslo"), ())
    assert first.loss == pytest.approx(((pooled[FEATURES] @ w[:3] + w[3] - pooled["value"]) ** 2).mean() / 2)
    assert min(first.seconds, first.bytes_up, first.bytes_down) > 0
    assert experiment.history["loss"].tolist() == [first.loss, second.loss]


def test_the_researcher_sends_one_model_whatever_the_number_of_nodes(cohort):
    experiment = Experiment(Net(hidden=50_000, lr=1e-4), cohort, steps=1, holdout=0.2, validate="accuracy")
    size = sum(tensor.nbytes for tensor in experiment.model().state_dict().values())
    *_, report = experiment.rounds(2)
    assert size < report.bytes_up < 1.05 * size  # The weights that were validated are those that the next round needs.
    assert 3 * size < report.bytes_down < 3.1 * size


def test_latency_is_added_to_each_message(simulate):
    [report] = Experiment(Logistic(), simulate(hospitals(), latency=0.2).search()).rounds(1)
    assert report.seconds >= 0.4


def test_prints_show_in_a_simulation(cohort, capsys):
    class Talks(Linear):
        def data(self, source):
            print("rows:", len(source), "\x1b[2J")
            return super().data(source)

    Experiment(Talks(), cohort).run(3)
    assert capsys.readouterr().out.count("[nice] rows: 100 <U+001B>[2J\n") == 1


@pytest.mark.slow
def test_a_sklearn_simulation_never_imports_torch_or_declearn(tmp_path):
    check = (
        "from fedmq import demo; demo.run(2, 'memory'); import sys; assert not {'torch', 'declearn'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "federated" in done.stdout and "pooled" in done.stdout and "west alone" in done.stdout
