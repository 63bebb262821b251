"""Server optimizers, robust aggregators, schedules and local layers, through whole experiments."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from declearn.optimizer.modules import MomentumModule
from declearn.optimizer.regularizers import FedProxRegularizer
from scipy import stats
from torch import nn

import fedmq
from fedmq import Experiment, RoundError, optim
from fedmq.researcher.training.aggregation import Aggregate, Part, checked, weighed
from fedmq.researcher.training.aggregators import Update
from support import FEATURES, ROOT, bits, hospitals, shared, table
from support.plans import Linear, Logistic, Net, flat, gradient

pytestmark = pytest.mark.slow


def test_the_servers_gradient_is_global_minus_aggregate_and_its_state_lasts(cohort):
    server, pooled = optim.FedAdam(0.05), pd.concat(hospitals().values())
    for _ in range(2):  # The same object serves a second experiment from scratch.
        experiment = Experiment(Linear(), cohort, batch_size=None, server_optimizer=server)
        w, m, v = flat(experiment.model()), 0, 1e-16
        for _ in range(5):
            delta = -0.1 * gradient(pooled, w)
            m, v = 0.9 * m + 0.1 * delta, 0.999 * v + 0.001 * delta**2
            w = w + 0.05 * m / (np.sqrt(v) + 1e-8)
        experiment.run(5)
        np.testing.assert_allclose(flat(experiment.model()), w, atol=1e-10)


@pytest.mark.parametrize("server", [optim.FedAvgM, optim.FedAdam, optim.FedYogi, optim.FedAdagrad])
def test_server_optimizers_leave_batchnorm_statistics_to_the_plain_mean(cohort, server):
    plain, adaptive = (Experiment(Net(), cohort, server_optimizer=chosen) for chosen in (None, server(0.5)))
    plain.run(1)
    adaptive.run(1)
    assert torch.equal(plain.model()[1].running_var, adaptive.model()[1].running_var)
    adaptive.run(8)
    assert all(tensor.isfinite().all() for tensor in adaptive.model().state_dict().values())
    assert (adaptive.model()[1].running_var > 0).all()


def test_fedprox_with_momentum_on_the_nodes_equals_numpy(cohort):
    class Proximal(Linear):
        def optimizer(self, model):
            return optim.Optimizer(0.1, modules=[MomentumModule(0.5)], regularizers=[FedProxRegularizer(2.0)])

    experiment = Experiment(Proximal(), cohort.only("nice"), epochs=3, batch_size=None)
    w, velocity = flat(experiment.model()), 0
    for _ in range(3):
        anchor = w
        for _ in range(3):
            velocity = 0.5 * velocity + gradient(hospitals()["nice"], w) + 2 * (w - anchor)
            w = w - 0.1 * velocity
    experiment.run(3)
    np.testing.assert_allclose(flat(experiment.model()), w, atol=1e-12)


def test_a_declearn_optimizer_replaces_an_estimators_own_rate_and_penalty(cohort):
    class Piped(Logistic):
        def model(self):
            return super().model().set_params(eta0=9.0, penalty="l2", alpha=1.0)

        def optimizer(self, model):
            return optim.Optimizer(0.5)

    piped, native = Experiment(Piped(), cohort), Experiment(Logistic(), cohort)
    piped.run(3)
    native.run(3)
    np.testing.assert_allclose(piped.model().coef_, native.model().coef_, atol=1e-12)


def aggregated(aggregator, values):
    updates = [Update(f"n{i}", 10, {"w": row.reshape(-1, 2)}) for i, row in enumerate(values)]
    parts = [Part(one.weights, count) for one, count in zip(updates, weighed(aggregator, updates), strict=True)]
    blocks = Aggregate(aggregator, parts, updates[0].weights).weights()["w"].blocks
    return np.concatenate(list(blocks))


def test_robust_rules_equal_their_definitions_across_blocks():
    values = np.random.default_rng(0).normal(size=(7, 100_000)) * np.arange(7, 0, -1)[:, None]
    np.testing.assert_array_equal(aggregated(fedmq.Median(), values), np.median(values, axis=0))
    np.testing.assert_allclose(aggregated(fedmq.TrimmedMean(0.3), values), stats.trim_mean(values, 0.3), atol=1e-12)
    scores = [sum(sorted(((row - other) ** 2).sum() for other in values)[1:4]) for row in values]
    np.testing.assert_array_equal(aggregated(fedmq.Krum(2), values), values[np.argmin(scores)])


class Garbage(Linear):
    def step(self, model, batch, optimizer):
        loss = super().step(model, batch, optimizer)
        if len(batch[0]) == 333:
            model.weight.data = 1e6 * torch.randn_like(model.weight)
        return loss


@pytest.mark.parametrize("aggregator", [fedmq.Median(), fedmq.TrimmedMean(0.2), fedmq.Krum(1), fedmq.Mean()], ids=str)
def test_robust_rules_survive_a_node_that_sends_garbage(simulate, aggregator):
    cohort = simulate({f"n{i}": table(333 if i == 2 else 300, i) for i in range(5)}).search()
    experiment = Experiment(Garbage(lr=0.5), cohort, batch_size=None, aggregator=aggregator)
    experiment.run(10, progress=False)
    error = np.abs(flat(experiment.model()) - [1, -2, 0.5, 0]).max()
    assert error > 1000 if aggregator == fedmq.Mean() else error < 0.2


def test_the_default_trimmed_mean_leaves_out_a_node_at_each_end_or_refuses(cohort):
    assert fedmq.TrimmedMean().combine(np.array([[1.0], [2], [3], [4], [1e9]]), None) == [3]
    with pytest.raises(fedmq.RoundError, match="at least 3 updates"):
        Experiment(Linear(), cohort.without("oslo"), aggregator=fedmq.TrimmedMean()).run(1)


def test_an_aggregator_of_ones_own(cohort, tmp_path):
    class Largest(fedmq.Aggregator):
        def weigh(self, updates):
            return [update.rows == 100 for update in updates]

    class Broken(fedmq.Aggregator):
        def combine(self, values, shares):
            return values[0] / 0 * 0

    alone = Experiment(Linear(), cohort.only("nice"))
    alone.run(2)
    Experiment(Linear(), cohort, tmp_path, aggregator=Largest()).run(1)
    with pytest.raises(fedmq.ConfigError, match="aggregator="):
        Experiment.resume(tmp_path, cohort._federation)
    resumed = Experiment.resume(tmp_path, cohort._federation, aggregator=Largest())
    resumed.run(2)
    assert bits(resumed.model()) == bits(alone.model())
    with pytest.raises(RoundError, match=r"Broken\(\) made weight NaN"), np.errstate(all="ignore"):
        Experiment(Linear(), cohort, aggregator=Broken()).run(1)


@pytest.mark.parametrize(
    ("sent", "problem"),
    [
        ({"w": np.array([1, np.nan])}, "NaN"),
        ({"w": np.ones(3)}, "shape"),
        ({"w": np.ones(2, int)}, "int64"),
        ({}, "lack w"),
        (7, "not named"),
    ],
)
def test_the_researcher_checks_an_update_even_if_its_node_did_not(sent, problem):
    with pytest.raises(RoundError, match=f"^lyon: .*{problem}"):
        checked("lyon", "weights", sent, {"w": np.ones(2)})


def test_cyclic_hands_the_model_from_node_to_node(cohort):
    experiment = Experiment(Linear(), cohort, batch_size=None, schedule=fedmq.Cyclic())
    w = flat(experiment.model())
    order = [node for report in experiment.rounds(15) for node in report.nodes]
    for node in order:
        w = w - 0.1 * gradient(hospitals()[node], w)
    np.testing.assert_allclose(flat(experiment.model()), w, atol=1e-12)
    cycles = {tuple(order[start : start + 3]) for start in range(0, 15, 3)}
    assert len(cycles) > 1 and all(sorted(cycle) == ["lyon", "nice", "oslo"] for cycle in cycles)


def test_sampling_is_even_and_follows_the_seed():
    nodes, schedule = list("abcdefgh"), fedmq.Sync(sample=0.25)
    counts = Counter(node for round in range(2000) for node in schedule.asks(nodes, round, 0))
    assert sum(counts.values()) == 4000 and stats.chisquare(list(counts.values())).pvalue > 0.001
    assert [schedule.asks(nodes, r, 1) for r in range(9)] != [schedule.asks(nodes, r, 0) for r in range(9)]


class PersonalHead(Linear):
    local_parameters = ["1.*"]

    def model(self):
        return nn.Sequential(nn.Linear(3, 1), nn.Linear(1, 1)).double()


@pytest.mark.parametrize("scaffold", [False, True])
def test_local_layers_stay_on_the_node_and_are_used_to_evaluate(simulate, scaffold):
    frames = {"up": table(200, 0), "down": table(200, 1).eval("value = 5 - value")}
    cohort = simulate(frames).search()
    experiment = Experiment(PersonalHead(lr=0.03), cohort, holdout=0.2, keep_best="-r2", scaffold=scaffold)
    experiment.run(30, progress=False)
    assert set(experiment.gradients()["up"]) == set(experiment.shared_weights()) == {"0.weight", "0.bias"}
    assert all(node["r2"] > 0.55 for node in experiment.evaluate("r2").by_node.values())
    history = experiment.history
    assert history["r2"].idxmin() < 10  # So the chosen round's heads are older than the nodes' latest.
    assert experiment.evaluate("r2", round="best").overall["r2"] == history["r2"].min()


def test_fedbn_keeps_each_nodes_own_statistics(simulate):
    class OwnNorm(Net):
        local_parameters = ["0.*"]

        def model(self):
            return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))

    shifted = table(300, 1)
    shifted[FEATURES] = shifted[FEATURES] * 50 + [900, 0, 0]
    experiment = Experiment(OwnNorm(), simulate({"a": table(300, 0), "b": shifted}).search(), holdout=0.2, epochs=4)
    experiment.run(3)
    assert all(node["accuracy"] > 0.75 for node in experiment.evaluate("accuracy").by_node.values())

    class Misnamed(OwnNorm):
        local_parameters = ["norm.*"]

    with pytest.raises(fedmq.PlanError, match="matches nothing"):
        Experiment(Misnamed(), simulate({"a": table(20, 0)}).search())


def example(name):
    done = subprocess.run([sys.executable, ROOT / "examples" / f"{name}.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(("name", "least"), [("images", 0.95), ("linear", 0.9), ("survival", 0.75)])
def test_the_examples_learn(name, least):
    assert float(example(name)[-1].split()[-1]) > least


def test_monais_unet_learns_to_the_same_bits_twice():
    first, second = example("unet"), example("unet")
    assert first[-8:] == second[-8:] and first[-1].startswith("SHA-256")
    assert min(map(float, next(line for line in first if line.startswith("overall")).split()[2:])) > 0.8


def test_local_federated_and_left_out_models_stand_in_one_table():
    *_, heading, lyon, nice, oslo, bern = example("sites")
    assert heading.split() == ["local", "federated", "site", "left", "out"]
    assert all(float(value) > 0.7 for line in (lyon, nice, oslo, bern) for value in line.split()[1::4])


@pytest.mark.timeout(900)
def test_the_flamby_results_are_reproduced():
    command = [sys.executable, ROOT / "benchmarks" / "flamby.py", shared("data", "heart", "split")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("±") == 8, done.stdout + done.stderr
