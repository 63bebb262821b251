"""Secure aggregation: the same results, dropouts at every stage, and a researcher who tries to learn more."""

import dataclasses

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import fedmq
from fedmq import ConfigError, Experiment, PolicyError, ProtocolError, RoundError, Secure, Sync
from fedmq.shared.serde.messages import Signed
from support import hospitals, table
from support.network import STAGES, Network
from support.plans import Linear, Logistic, Net, flat, gradient

pytestmark = pytest.mark.slow

FIVE = {name: table(30 + 25 * number, number, number / 4) for number, name in enumerate("abcde")}
TRUSTING = fedmq.Policy(secure_colluders=0)  # so that three of five nodes can finish a round


def close(model, expected, tolerance=1e-5):
    for name, tensor in expected.state_dict().items():
        torch.testing.assert_close(model.state_dict()[name], tensor, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "options",
    [{}, {"scaffold": True, "aggregator": fedmq.Mean(weighted=False)}, {"scaffold": True, "schedule": Sync(sample=3)}],
)
def test_a_secure_run_equals_a_plain_one_and_shows_no_node(simulate, options):
    cohort, metrics = simulate(FIVE, fedmq.Policy(min_rows=5)).search(), ("loss", "accuracy", "f1", "auc")
    shared = {"holdout": 0.3, "validate": "accuracy", "server_optimizer": fedmq.optim.FedAvgM(1.0, 0.5), **options}
    plain, secure = (Experiment(Net(), cohort, secure=choice, **shared) for choice in (False, True))
    for experiment in (plain, secure):
        experiment.run(4, progress=False)
    close(secure.model(), plain.model())
    assert_allclose(secure.history[["loss", "accuracy"]], plain.history[["loss", "accuracy"]], rtol=1e-5)
    result = secure.evaluate(*metrics)
    assert result.overall == pytest.approx(plain.evaluate(*metrics).overall, abs=1e-3) and not result.by_node
    assert not any(report.node_losses for report in secure.rounds(4))
    assert not list(secure.directory.glob("rounds/*.variate.*"))
    pytest.raises(ConfigError, secure.gradients)


def test_regression_metrics_and_scikit_learn_plans(cohort):
    for plan, metrics in ((Linear(), ("mse", "mae", "r2")), (Logistic(), ("recall", "average_precision"))):
        plain, secure = (Experiment(plan, cohort, secure=choice) for choice in (False, True))
        results = [e.run(2, progress=False) or e.evaluate(*metrics, on=cohort).overall for e in (plain, secure)]
        assert results[1] == pytest.approx(results[0], rel=1e-6)


class Jump(Linear):
    """Each node's update is its own draw, at any scale."""

    scale: float = 1.0

    def model(self):
        return torch.nn.ParameterList([torch.zeros(40_000), torch.zeros(3, dtype=torch.float64)])

    def step(self, model, batch, optimizer):
        with torch.no_grad():
            for parameter in model:
                parameter += self.scale * torch.randn_like(parameter)
        return 0.0


@pytest.mark.parametrize("sizes", [[60_000] * 10, [600_000, 10, 10, 10, 11], [90_000, 10, 4000]])
def test_precision_at_any_scale_and_any_sizes(simulate, sizes):
    cohort = simulate({f"n{at}": table(rows, at) for at, rows in enumerate(sizes)}).search()
    for scale in (1e-30, 1.0, 1e30):
        plain, secure = (Experiment(Jump(scale=scale), cohort, steps=1, secure=choice) for choice in (False, True))
        for experiment in (plain, secure):
            experiment.run(1, progress=False)
        for ours, expected in zip(secure.model(), plain.model(), strict=True):
            assert_allclose(ours.detach(), expected.detach(), atol=1e-6 * scale, rtol=0)


def mean_step(w, nodes):
    steps = [w - 0.1 * gradient(FIVE[node], w) for node in nodes]
    return np.average(steps, axis=0, weights=[len(FIVE[node]) for node in nodes])


@pytest.fixture
def five(simulate):
    return simulate(FIVE, TRUSTING).search()


def tolerant(cohort, directory=None):
    return Experiment(Linear(), cohort, directory, batch_size=None, secure=Secure(3), schedule=Sync(timeout=60))


def test_a_round_survives_dropouts_at_any_two_stages(five):
    experiment = tolerant(five)
    w, network = flat(experiment.model()), Network(experiment)
    pairs = [(first, second) for at, first in enumerate(STAGES) for second in STAGES[at:]]
    for number, (first, second) in enumerate(pairs, 1):
        network.silent = {"e": first, "b": second}
        *_, report = experiment.rounds(number)
        lost = {node for node, since in network.silent.items() if STAGES.index(since) <= STAGES.index("train-mask-1")}
        assert set(report.missing) == lost
        assert_allclose(flat(experiment.model()), mean_step(w, report.nodes), atol=1e-8)
        w = flat(experiment.model())


@pytest.mark.parametrize("stage", STAGES)
def test_below_the_threshold_it_fails_and_goes_on_once_nodes_are_back(five, tmp_path, stage):
    w, network = flat(tolerant(five, tmp_path).model()), Network(experiment := tolerant(five, tmp_path))
    network.silent = {"a": "train-mask-1", "b": stage, "c": stage}
    pytest.raises(RoundError, experiment.run, 1)
    assert experiment.history.empty
    [report] = (resumed := Experiment.resume(tmp_path, five._federation)).rounds(1)
    assert_allclose(flat(resumed.model()), mean_step(w, report.nodes), atol=1e-8)


def test_a_node_that_is_really_offline_is_left_out_after_the_timeout(open_lab):
    lab = open_lab(nodes=("lyon", "nice", "oslo"), approval=False, min_secure_nodes=2, secure_colluders=0)
    cohort = lab.cohort()
    Experiment(Linear(), cohort).run(1)
    experiment = Experiment(Linear(), cohort, secure=Secure(2), schedule=Sync(timeout=3))
    lab.stop("oslo")
    assert [report.missing for report in experiment.rounds(1)] == [("oslo",)]
    lab.set_rules("lyon", min_secure_nodes=3)
    with pytest.raises(RoundError, match="min_secure_nodes, this secure sum needs 3"):
        experiment.run(2)
    lab.start("oslo")
    experiment.run(2)
    lab.stop("nice"), lab.stop("oslo")
    with pytest.raises(RoundError, match="1 of 3 nodes have answered and 2 are needed"):
        Experiment(Linear(), cohort, secure=Secure(2), schedule=Sync(timeout=2)).run(1)


def test_a_simulation_that_was_interrupted_in_a_round_can_be_run_again(simulate, tmp_path):
    Network(first := tolerant(simulate(FIVE, TRUSTING).search(), tmp_path), dict.fromkeys("abc", "train-unmask-1"))
    w = flat(first.model())
    pytest.raises(RoundError, first.run, 1)
    (second := tolerant(simulate(FIVE, TRUSTING).search(), tmp_path)).run(1)
    assert_allclose(flat(second.model()), mean_step(w, FIVE), atol=1e-8)


def is_uniform(vector):
    return stats.chisquare(np.bincount(vector.view(np.uint8), minlength=256)).pvalue > 1e-9


@pytest.mark.parametrize("threshold", [None, 4])
def test_a_masked_update_is_uniform_and_new_each_time(five, threshold):
    experiment = Experiment(Jump(scale=0.0), five, steps=1, secure=Secure(threshold))
    network, seen = Network(experiment), []
    for number in (1, 2):
        experiment.run(number, progress=False)
        seen += [tree["vector"]["weights/0"] for tree in network.trees["train-mask-1"].values()]
    assert all(map(is_uniform, (*seen, seen[0] - seen[5], sum(seen[:4]))))
    assert is_uniform(sum(seen[:5])) if threshold else not sum(seen[:5]).any()
    assert all("weights" not in tree for tree in network.trees["train"].values())


def test_a_round_of_all_its_nodes_takes_two_trips_and_gives_the_bits_of_one_that_may_lose_some(five):
    quick, tolerant = (Experiment(Net(), five, secure=choice) for choice in (True, Secure(4)))
    network, outlines = Network(quick), []
    for number in (1, 2):
        quick.run(number, progress=False)
        outlines += [tree["outline"] for tree in network.trees["train"].values()]
    tolerant.run(2, progress=False)
    assert list(network.asked) == ["train", "train-mask-1"]
    close(quick.model(), tolerant.model(), tolerance=0)
    assert all(map(is_uniform, (*outlines, outlines[0] - outlines[5], sum(outlines[:4]))))


def test_a_record_that_a_power_cut_has_torn_costs_no_second_try(five, tmp_path):
    (calm := Experiment(Net(), five, secure=True)).run(1)
    network = Network(experiment := Experiment(Net(), five, tmp_path, secure=True), {"e": "train-mask-1"})
    pytest.raises(RoundError, experiment.run, 1)
    (tmp_path / "rounds/1.secure-offers").write_bytes(b"")
    network.silent = {}
    experiment.run(1)
    close(experiment.model(), calm.model(), tolerance=0)
    assert not experiment._run.manifest.restarts


def test_a_total_that_is_known_counts_though_a_node_has_left_since(five, tmp_path):
    def opened(cohort):
        return Experiment(Linear(), cohort, tmp_path, batch_size=None, secure=True)

    (experiment := opened(five)).run(1)
    w = flat(experiment.model())
    network = Network(experiment)
    forward = network.forward

    def then_fail(call, wait):
        answers = forward(call, wait)
        if call.request.ticket.step == "train-mask-1":
            (tmp_path / "rounds/2.weights").mkdir()
        return answers

    network.forward = then_fail
    pytest.raises(ConfigError, experiment.run, 2)
    (tmp_path / "rounds/2.weights").rmdir()
    with pytest.warns(UserWarning, match="e leaves"):
        *_, report = (experiment := opened(five.without("e"))).rounds(2)
    assert report.nodes == tuple(FIVE)
    assert_allclose(flat(experiment.model()), mean_step(w, FIVE), atol=1e-8)


def test_a_round_that_waits_for_a_node_goes_on_once_it_is_given_a_quorum(five, tmp_path):
    def opened(**options):
        return Experiment(Linear(), five, tmp_path, batch_size=None, secure=True, **options)

    (experiment := opened()).run(1)
    for number, stage in enumerate(("train", "train-mask-1"), 2):
        w = flat((experiment := opened()).model())
        Network(experiment, {"e": stage})
        pytest.raises(RoundError, experiment.run, number)
        Network(experiment := opened(schedule=Sync(quorum=4, timeout=60)), {"e": stage})
        *_, report = experiment.rounds(number)
        assert report.missing == ("e",)
        assert_allclose(flat(experiment.model()), mean_step(w, "abcd"), atol=1e-8)


def test_a_researcher_cannot_have_a_round_unmasked_for_another_set(five):
    network = Network(experiment := tolerant(five))
    experiment.run(1, progress=False)
    mask, confirm, unmask = (network.asked[f"train-{verb}-1"].request.command for verb in ("mask", "confirm", "unmask"))
    assert network.again("train-unmask-1", "a") == network.trees["train-unmask-1"]["a"]
    for step, changes in (
        ("train-mask-1", {"statements": mask.statements[:4]}),
        ("train-mask-1", {"encoding": dataclasses.replace(mask.encoding, bits=64)}),
        ("train-confirm-1", {"statements": confirm.statements[:4]}),
        ("train-unmask-1", {"statements": unmask.statements[:3]}),
    ):
        with pytest.raises(ProtocolError, match="asked for before, with other content"):
            network.again(step, "a", **changes)
        with pytest.raises(ProtocolError, match="no offer"):
            network.again(step, "a", "train-again", **changes)
    with pytest.raises(ProtocolError, match="cannot be a secure sum"):
        network.again("train", "a", "train2")


def test_a_node_unmasks_only_for_a_set_that_a_majority_has_signed(five):
    network = Network(experiment := tolerant(five), dict.fromkeys("abcde", "train-confirm-1"))
    pytest.raises(RoundError, experiment.run, 1)
    receipts, sealed = (
        network.asked["train-confirm-1"].request.command.statements,
        network.asked["train-unmask-0"].request.command.shares,
    )
    # Two nodes are told that e is among the survivors, and two that it is not.
    told = {"a": receipts, "b": receipts, "c": receipts[:4], "d": receipts[:4]}
    signed = [Signed(*network.again("train-confirm-1", n, statements=s)["statement"]) for n, s in told.items()]
    earlier = network.asked["train-unmask-0"].request.command.statements
    for node, statements in (("a", signed[:2]), ("b", signed), ("c", signed[2:] + signed[2:]), ("d", earlier)):
        with pytest.raises(ProtocolError):
            network.again(
                "train-confirm-1", node, "train-unmask-1", verb="unmask", statements=tuple(statements), shares=sealed
            )


def test_a_policy_can_require_it(simulate):
    cohort = simulate(hospitals(), fedmq.Policy(require_secure=True)).search()
    plain = Experiment(Logistic(), cohort)
    for release in (
        lambda: plain.run(1),
        plain.gradients,
        lambda: plain.evaluate(on=cohort),
        lambda: cohort.describe(secure=False),
    ):
        with pytest.raises(PolicyError, match="Pass secure=True"):
            release()
    Experiment(Logistic(), cohort, secure=True).run(1)
    assert cohort.describe().loc["count", "a"] == 240


@pytest.mark.parametrize(
    "options",
    [
        *({"aggregator": one} for one in (fedmq.Median(), fedmq.Krum(0), fedmq.TrimmedMean())),
        *({"schedule": one} for one in (fedmq.Cyclic(), fedmq.Buffered(2), Sync(sample=1))),
        *({"secure": one} for one in (Secure(4), "yes")),
        {"compression": fedmq.TopK(0.1)},
    ],
)
def test_what_needs_single_updates_is_refused_up_front(cohort, options):
    with pytest.raises(ConfigError):
        Experiment(Linear(), cohort, **{"secure": True} | options)


def test_with_compression_the_sum_is_half_as_wide(five):
    wide, narrow = (Experiment(Jump(), five, steps=1, secure=True, compression=kind) for kind in (None, "bf16"))
    [first], [second] = wide.rounds(1), narrow.rounds(1)
    assert second.bytes_down < 0.6 * first.bytes_down
    close(narrow.model(), wide.model(), 2e-3)
