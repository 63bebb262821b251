"""Runs that go on without a node which fails, refuses or is revoked, and the advice that a run's errors give."""

import shutil

import numpy as np
import pytest

import fedmq
from fedmq import ConfigError, DataError, Experiment, PolicyError, ProtocolError, RoundError, Secure, Sync
from support import hospitals, table
from support.commands import cli
from support.network import Network
from support.plans import Linear, Logistic, flat, gradient

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The cohort changes", "ignore:.*starts afresh")]

NODES = ("lyon", "nice", "oslo")


@pytest.fixture
def lab(open_lab):
    rules = {"approval": False, "min_secure_nodes": 2, "secure_colluders": 0}
    return open_lab(nodes=NODES, researchers=("ann",), reminder_seconds=0.2, **rules)


def revoke(lab, federation, node):
    lab.stop(node)
    lab.authority.revoke(node)
    federation.client.membership.adopt(lab.authority.signed_roster())


def stepped(w, *rounds):
    frames = hospitals()
    for nodes in rounds:
        w = w - 0.1 * np.average([gradient(frames[n], w) for n in nodes], 0, [len(frames[n]) for n in nodes])
    return w


def test_a_quorum_goes_on_without_a_site_that_refuses_or_is_revoked_until_it_cannot_be_met(lab, tmp_path):
    cohort = (federation := lab.connect()).search("data")
    experiment = Experiment(Linear(), cohort, tmp_path / "run", batch_size=None, schedule=Sync(2, timeout=600))
    start = flat(experiment.model())
    lab.set_rules("oslo", require_secure=True)
    [report] = experiment.rounds(1)
    assert report.missing == ("oslo",) and "only into a secure sum" in report.reasons["oslo"]
    assert "oslo: This node releases results only" in cli("run", "show", tmp_path / "run")

    buffered = Experiment(Linear(), cohort, schedule=fedmq.Buffered(2), holdout=0.3, validate="mse")
    reports = list(buffered.rounds(2))
    assert all(one.nodes == NODES[:2] and "secure sum" in one.reasons["oslo"] for one in reports)
    assert np.isfinite(buffered.history.mse).all()

    lab.set_rules("oslo", require_secure=False)
    experiment.run(2)
    revoke(lab, federation, "oslo")
    *_, report = experiment.rounds(3)
    assert "no longer a member" in report.reasons["oslo"]
    np.testing.assert_allclose(flat(experiment.model()), stepped(start, NODES[:2], NODES, NODES[:2]), atol=1e-12)

    lab.set_rules("nice", require_secure=True)
    with pytest.raises(RoundError, match=r"(?s)^oslo: It is no longer.*1 of 3 nodes, and 2 are needed.*nice: This"):
        experiment.run(4)
    lab.set_rules("nice", require_secure=False)
    with pytest.raises(RoundError, match="oslo: It is no longer a member.*cohort.without"):
        Experiment(Linear(), cohort, tmp_path / "run", batch_size=None).run(4)
    Experiment(Linear(), cohort.without("oslo"), tmp_path / "run", batch_size=None).run(5)


class Poisoned(Linear):
    """At the site with 80 rows, it reports a loss that is infinite."""

    def step(self, model, batch, optimizer):
        return float("inf") if len(batch[0]) == 80 else 1.0


def test_an_unsound_update_is_left_out_too(cohort):
    [report] = Experiment(Poisoned(), cohort, batch_size=None, schedule=Sync(2, timeout=600)).rounds(1)
    assert report.nodes == NODES[:2] and "infinite" in report.reasons["oslo"]


def test_a_secure_run_goes_on_without_a_node_that_is_gone_within_every_owners_rules(lab, tmp_path):
    cohort = (federation := lab.connect()).search("data")

    def opened(cohort, **options):
        return Experiment(Linear(), cohort, tmp_path / "run", batch_size=None, secure=Secure(2), **options)

    start = flat((experiment := opened(cohort)).model())
    experiment.run(1)
    Network(experiment, {"oslo": "train-mask-1"})
    pytest.raises(RoundError, experiment.run, 2)
    revoke(lab, federation, "oslo")
    with pytest.raises(RoundError, match="oslo: It is no longer a member.*cohort.without"):
        opened(cohort).run(2)
    lab.set_rules("lyon", min_secure_nodes=3)
    with pytest.raises(PolicyError, match="lyon: A secure sum needs at least 3 nodes"):
        opened(cohort.without("oslo")).run(2)
    lab.set_rules("lyon", min_secure_nodes=2)
    opened(cohort.without("oslo")).run(2)
    (fork := Experiment.resume(tmp_path / "run", federation).fork(tmp_path / "fork")).run(3)
    np.testing.assert_allclose(flat(fork.model()), stepped(start, NODES, NODES[:2], NODES[:2]), atol=1e-7)
    assert len(opened(cohort.without("oslo"))._run.manifest.restarts) == 1


def test_with_a_quorum_a_secure_round_bears_a_refusal_a_lost_secret_and_a_revocation(lab, tmp_path):
    federation, dp = lab.connect(), fedmq.DP(noise=2.0, delta=1e-4)
    options = {"secure": Secure(2), "schedule": Sync(timeout=600), "scaffold": True, "dp": dp}
    experiment = Experiment(Linear(), cohort := federation.search("data"), tmp_path / "run", **options)
    lab.set_rules("nice", min_secure_nodes=4)
    [report] = experiment.rounds(1)
    assert report.missing == ("nice",) and "at least 4 nodes" in report.reasons["nice"]
    lab.set_rules("nice", min_secure_nodes=2)

    def lose_secrets():
        for path in lab.homes["lyon"].path.glob("runs/*/replies/*.secrets"):
            path.unlink()

    mishaps, ask = {2: lose_secrets, 3: lambda: revoke(lab, federation, "oslo")}, experiment._calls._ask

    def asking(call, wait, watcher):
        ticket = call.request.ticket
        if ticket.step == "train-mask-1" and ticket.round in mishaps:
            mishaps.pop(ticket.round)()
        return ask(call, wait, watcher)

    experiment._calls._ask = asking
    _, second, third, fourth = experiment.rounds(4)
    assert (second.nodes, third.nodes, fourth.nodes) == (NODES, NODES[:2], NODES[:2])
    assert "no longer a member" in third.reasons["oslo"]
    (calm := Experiment(Linear(), cohort.only("lyon"), dp=dp)).run(6)  # Both tries of a round count.
    assert experiment.privacy_spent()["lyon"] == pytest.approx(calm.privacy_spent()["lyon"])

    with pytest.raises(ConfigError, match="Scaffold cannot forget oslo.*fork the run with `cohort=`"):
        Experiment(Linear(), cohort.without("oslo"), tmp_path / "run", **options)
    Experiment(Linear(), cohort, tmp_path / "run", **options).run(5)
    experiment.fork(tmp_path / "fork", cohort=cohort.without("oslo")).run(6)


def test_the_advice_of_a_node_that_has_lost_a_state_or_has_seen_more_of_the_run(lab, tmp_path):
    cohort = (federation := lab.connect()).search("data").without("oslo")
    (experiment := Experiment(Linear(), cohort, tmp_path / "run")).run(1)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    experiment.run(3)
    copy = Experiment.resume(tmp_path / "copy", federation)
    with pytest.raises(RoundError, match=r"old copy, go on with `experiment.fork\(new_directory, afresh=True\)`"):
        copy.run(2)
    copy.fork(tmp_path / "from the copy", afresh=True).run(2)

    for state in lab.homes["nice"].path.glob(f"runs/*.{experiment._run.id}/state/*"):
        state.unlink()
    with pytest.raises(RoundError, match=r"nice: .*no longer has its state.*cohort.without.*afresh=True"):
        experiment.run(4)
    experiment.fork(tmp_path / "afresh", afresh=True).run(4)
    Experiment(Linear(), cohort.without("nice"), tmp_path / "run").run(4)


def test_the_advice_for_a_round_that_was_asked_for_in_other_terms_or_has_timed_out(lab, tmp_path):
    cohort = lab.cohort().without("oslo")

    def opened(cohort, **options):
        return Experiment(Linear(), cohort, tmp_path / "run", scaffold=True, **options)

    opened(cohort).run(1)
    lab.owner("nice", "pause")
    with pytest.raises(RoundError, match="nice .paused.*run it again to go on waiting"):
        opened(cohort, schedule=Sync(timeout=1)).run(2)
    lab.owner("nice", "unpause")
    (tmp_path / "run" / "rounds" / "2.aux").unlink()  # Without nice, Scaffold's variate is another one.
    with pytest.raises(ProtocolError, match=r"Ask for it as it was, or go on in a new run, with `experiment.fork"):
        (alone := opened(cohort.only("lyon"))).run(2)
    alone.fork(tmp_path / "fork").run(2)
    (tmp_path / "run" / "rounds" / "2.aux").unlink()
    opened(cohort).run(2)


def test_the_advice_when_a_dataset_of_a_secure_scaffold_run_has_changed(lab, tmp_path):
    federation, options = lab.connect(), {"secure": True, "scaffold": True}
    (experiment := Experiment(Linear(), federation.search("data").without("oslo"), tmp_path / "run", **options)).run(1)
    table(70, 9).to_csv(tmp_path / "lyon.csv", index=False)
    lab.owner("lyon", "dataset", "update", "data")
    with pytest.raises(DataError, match="accept_new_data=True"):
        experiment.run(2)
    resumed = Experiment.resume(tmp_path / "run", federation, accept_new_data=True)
    with pytest.raises(RoundError, match=r"cannot weigh it anew.*experiment.fork\(new_directory, afresh=True\)"):
        resumed.run(2)
    (fork := resumed.fork(tmp_path / "fork", afresh=True)).run(2)
    assert len(fork.history) == 2


class Personal(Linear):
    local_parameters = ["bias"]


def test_the_advice_for_a_node_without_local_layers_and_for_a_run_that_was_never_whole(cohort, tmp_path):
    (experiment := Experiment(Personal(), cohort.only("lyon"))).run(1)
    with pytest.raises(ConfigError, match=r"train there first, with `experiment.fork\(directory, cohort=...\)`"):
        experiment.evaluate(on=cohort.only("nice"))
    (fork := experiment.fork(tmp_path / "fork", cohort=cohort.only("nice"))).run(2)
    assert fork.evaluate(on=cohort.only("nice")).rows == {"nice": 100}

    made = Experiment(Linear(), cohort, tmp_path / "run")._run
    made._store(complete=False)
    with pytest.raises(ConfigError, match="interrupted while it was created. Run its script again"):
        Experiment.resume(tmp_path / "run", cohort._federation)
    Experiment(Linear(), cohort, tmp_path / "run")
    assert Experiment.resume(tmp_path / "run", cohort._federation).history.empty

    options = {"weights": Logistic().model().fit([[0, 0, 0], [1, 1, 1]], [0, 1])}
    Experiment(Logistic(), cohort, tmp_path / "unstarted", **options)
    with pytest.raises(ConfigError, match="never started.*Run its script again"):
        Experiment.resume(tmp_path / "unstarted", cohort._federation)
    Experiment(Logistic(), cohort, tmp_path / "unstarted", **options).run(1)
    assert len(Experiment.resume(tmp_path / "unstarted", cohort._federation).history) == 1


def test_the_advice_for_a_fork_from_a_round_whose_server_state_is_gone(cohort, tmp_path):
    (experiment := Experiment(Linear(), cohort.only("lyon"), server_optimizer=fedmq.optim.FedAvgM())).run(1)
    (experiment.directory / "rounds" / "1.server").unlink()
    with pytest.raises(ConfigError, match="no longer has all of its state.*Pass afresh=True"):
        experiment.fork(tmp_path / "fork")
    (fork := experiment.fork(tmp_path / "fork", afresh=True)).run(2)
    assert len(fork.history) == 2
