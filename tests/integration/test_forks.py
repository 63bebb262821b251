"""Work goes on from where it stands: forks, changed data, assigned settings, and what the server keeps."""

import shutil
import stat

import numpy as np
import pytest
import torch

import fedmq
from fedmq import ConfigError, DataError
from fedmq.shared.serde.messages import Assignment
from support import bits, hospitals, table
from support.commands import cli, cli_json
from support.plans import Linear, Logistic, Net, flat, gradient
from support.ward import Mlp, preprocessor, wards


def trained(plan, cohort, rounds, directory=None, **settings):
    experiment = fedmq.Experiment(plan, cohort, directory, **settings)
    experiment.run(rounds, progress=False)
    return experiment


def ran(experiment, rounds):
    experiment.run(rounds, progress=False)
    return experiment


SETTINGS = {
    "plain": lambda: {"steps": 3, "batch_size": 16},
    "server": lambda: {"server_optimizer": fedmq.optim.FedAdam(0.05), "compression": fedmq.TopK(0.3)},
    "scaffold": lambda: {"scaffold": True, "schedule": fedmq.Sync(sample=2)},
    "secure scaffold": lambda: {"scaffold": True, "secure": True},
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_fork_of_any_kept_round_ends_with_the_bits_of_the_unbroken_run(open_lab, tmp_path, kind):
    cohort = open_lab(nodes=list(hospitals()), approval=False).cohort()
    parent = trained(Net(), cohort, 3, tmp_path / "parent", keep_every=2, **SETTINGS[kind]())
    early, late = parent.fork(tmp_path / "early", 2), parent.fork(tmp_path / "late")
    unbroken = ran(parent, 6)  # The nodes move on before either fork has asked them anything.
    grandchild = late.fork(tmp_path / "grandchild")
    shutil.rmtree(tmp_path / "late")
    for fork in (early, grandchild):
        assert bits(ran(fork, 6).model()) == bits(unbroken.model())
        assert list(fork.history.loss) == list(unbroken.history.loss)


def test_a_simulated_fork_goes_on_in_another_simulation_without_its_parent(simulate, tmp_path):
    parent = trained(Net(), simulate(hospitals()).search("data"), 2)
    parent.fork(tmp_path / "fork")
    expected = bits(ran(parent, 4).model())
    shutil.rmtree(parent.directory)
    assert bits(ran(fedmq.Experiment.resume(tmp_path / "fork", simulate(hospitals())), 4).model()) == expected


class Momentum(Linear):
    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=self.lr, momentum=0.5)


class Decaying(Linear):
    def optimizer(self, model):
        optimizer = torch.optim.SGD(model.parameters(), lr=self.lr, momentum=0.5)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


@pytest.mark.parametrize(("plan", "decay"), [(Momentum, 1.0), (Decaying, 0.5)])
def test_a_new_rate_holds_and_the_momentum_and_the_schedule_go_on(cohort, tmp_path, plan, decay):
    parent = fedmq.Experiment(plan(lr=0.1), cohort.only("lyon"), batch_size=None)
    w, velocity = flat(parent.model()), 0
    fork = ran(ran(parent, 2).fork(tmp_path / "fork", lr=0.4), 4)
    for round, rate in enumerate([0.1, 0.1, 0.4, 0.4]):
        velocity = 0.5 * velocity + gradient(hospitals()["lyon"], w)
        w = w - rate * decay**round * velocity
    np.testing.assert_allclose(flat(fork.model()), w, atol=1e-12)
    assert len(parent.history) == 2 and len(fork.history) == 4


def test_fine_tuning_on_one_site_keeps_the_preprocessor(simulate, tmp_path):
    sites = wards()
    sites["nice"]["age"] += 25
    cohort = simulate(sites, id="patient").search("data")
    parent = trained(Mlp(), cohort, 4, preprocess=preprocessor(), holdout=0.3)
    nice = cohort.only("nice")
    fork = parent.fork(tmp_path / "nice", cohort=nice, steps=2, validate="accuracy", keep_best="loss")
    assert fork.preprocess.__getstate__() == parent.preprocess.__getstate__()
    assert fork.evaluate(on=nice).overall == parent.evaluate(on=nice).overall
    history = ran(fork, 6).history
    assert list(history.nodes)[3:] == [("lyon", "nice"), ("nice",), ("nice",)]
    assert list(history.accuracy.isna()) == [True] * 4 + [False] * 2
    fork.export(tmp_path / "model", "best")
    assert "Up to round 4 it was the run" in (tmp_path / "model" / "MODEL_CARD.md").read_text()
    assert "Forked from" in cli("run", "show", tmp_path / "nice") and cli("run", "report", tmp_path / "nice")


def test_the_best_round_before_a_fork_is_still_its_best(cohort, tmp_path):
    parent = trained(Linear(lr=1.2), cohort, 3, batch_size=None, holdout=0.3, keep_best="mse")
    fork, best = ran(parent.fork(tmp_path / "fork"), 4), int(parent.history.mse.idxmin()) + 1
    assert best < 3 and bits(fork.model("best")) == bits(parent.model(best))


def test_a_fork_with_other_fields_claims_none_of_its_parents_metrics(cohort, tmp_path):
    parent = trained(Linear(lr=1.2), cohort, 3, batch_size=None, holdout=0.3, keep_best="mse")
    fork = parent.fork(tmp_path / "fork", "best", lr=1.3)
    fork.export(tmp_path / "model")
    assert "has not been measured" in (tmp_path / "model" / "MODEL_CARD.md").read_text()
    assert bits(ran(fork, len(fork.history) + 1).model("best")) == bits(fork.model())


class Patient(Linear):
    note: int = 0
    amsgrad: bool = False

    def optimizer(self, model):
        optimizer = torch.optim.Adam(model.parameters(), lr=self.lr, amsgrad=self.amsgrad)
        return optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1)


def test_a_field_that_changes_nothing_leaves_a_rate_that_follows_the_loss_as_it_is(cohort, tmp_path):
    parent = trained(Patient(), cohort, 4)
    idle, other = parent.fork(tmp_path / "idle", note=1), parent.fork(tmp_path / "other", amsgrad=True)
    assert bits(ran(idle, 7).model()) == bits(ran(parent, 7).model()) != bits(ran(other, 7).model())


@pytest.mark.parametrize("change", [{"holdout": 0}, {"aggregator": fedmq.Mean(weighted=False)}], ids=str)
def test_secure_scaffold_reaches_the_optimum_of_a_forks_own_weights(cohort, tmp_path, change):
    settings = {
        "batch_size": None,
        "steps": 3,
        "scaffold": True,
        "secure": True,
        "holdout": 0.3 * ("holdout" in change),
    }
    with pytest.warns(UserWarning, match="secure total has other weights"):
        fork = trained(Linear(lr=0.2), cohort, 2, **settings).fork(tmp_path / "fork", **change)
    w, frames = flat(ran(fork, 24).model()), hospitals().values()
    weights = [len(frame) for frame in frames] if "holdout" in change else None
    assert np.abs(np.average([gradient(frame, w) for frame in frames], 0, weights)).max() < 1e-3


@pytest.mark.filterwarnings("ignore:The cohort changes")
def test_a_node_that_has_left_still_counts_as_trained_on(cohort, tmp_path):
    trained(Linear(), cohort, 1, tmp_path / "parent")
    parent = trained(Linear(), cohort.without("oslo"), 2, tmp_path / "parent")
    for change in ({"holdout": 0.3}, {"dp": fedmq.DP(noise=1.0, delta=1e-5)}):
        with pytest.raises(ConfigError, match="[Ss]tart a new experiment"):
            parent.fork(tmp_path / "fork", cohort=cohort.only("oslo"), **change)


def test_a_changed_client_cannot_carry_a_nodes_state_into_a_private_run_or_another_dataset(simulate, tmp_path):
    federation = simulate({"lyon": {"first": table(60, 1), "second": table(60, 2)}})
    parent = trained(Momentum(), federation.search("first"), 1, tmp_path / "parent")
    for cohort, dp in (
        (federation.search("second"), None),
        (federation.search("first"), fedmq.DP(noise=1, delta=1e-4)),
    ):
        thief = fedmq.Experiment(Momentum(), cohort, dp=dp)
        thief._run.assignment = lambda dataset, *_: Assignment(dataset.dataset, 1, base_run=parent._run.id)
        with pytest.raises(fedmq.ProtocolError, match="another dataset, or with another choice of `dp`"):
            thief.run(1)


def test_kept_rounds_can_be_looked_at(cohort):
    experiment = fedmq.Experiment(Net(), cohort, keep_every=2, holdout=0.3, validate="loss")
    seen = {report.round: bits(experiment.model()) for report in experiment.rounds(5)}
    assert [bits(experiment.model(round)) for round in (2, 4, 5)] == [seen[2], seen[4], seen[5]]
    assert experiment.evaluate(round=2).overall["loss"] == pytest.approx(experiment.history.validation_loss[1])
    with pytest.raises(ConfigError, match="not 3. Those are 2, 4, 5"):
        experiment.model(3)


class Freezing(Net):
    frozen: bool = False

    def model(self):
        model = super().model()
        model[0].requires_grad_(not self.frozen)
        return model


def test_a_fork_may_freeze_layers_or_take_another_plan(cohort, tmp_path):
    parent = trained(Freezing(), cohort, 1, server_optimizer=fedmq.optim.FedAvgM())
    with pytest.warns(UserWarning, match="The plan is another one, so the own state of lyon, nice, oslo starts afresh"):
        frozen, other = parent.fork(tmp_path / "frozen", frozen=True), parent.fork(tmp_path / "other", plan=Net())
    assert bits(frozen.model()) == bits(other.model()) == bits(parent.model())
    before, after = parent.model(), ran(frozen, 2).model()
    assert torch.equal(before[0].weight, after[0].weight) and not torch.equal(before[4].weight, after[4].weight)
    assert bits(ran(other, 2).model()) != bits(before)


def test_what_a_fork_cannot_change_is_refused(cohort, tmp_path):
    parent = trained(Net(), cohort, 1, tmp_path / "parent")
    for changes, message in (
        ({"hidden": 3}, "needs the same model"),
        ({"epoch": 3}, "neither a setting.*Did you mean 'epochs'"),
        ({"holdout": 0.2}, "trained on would be held out"),
        ({"dp": fedmq.DP(noise=1.0, delta=1e-5)}, "cannot add or drop `dp`"),
        ({"preprocess": fedmq.Preprocessor(["a"])}, "part of the model"),
        ({"epochs": 0}, "epochs"),
    ):
        with pytest.raises(ConfigError, match=message):
            parent.fork(tmp_path / "fork", **changes)
    with pytest.raises(ConfigError, match="a directory of its own"):
        parent.fork(tmp_path / "parent")
    assert len(parent.history) == 1 and not (tmp_path / "fork" / "run.json").exists()


def test_a_fork_may_train_on_the_held_out_rows_too(cohort, tmp_path):
    fork = ran(trained(Net(), cohort, 1, holdout=0.3, keep_best="loss").fork(tmp_path / "all", holdout=0), 2)
    fork.export(tmp_path / "model")
    assert "| `nice` | `data` | 100 | 2 |" in (tmp_path / "model" / "MODEL_CARD.md").read_text()


def test_running_a_script_with_a_fork_again_continues_the_fork(cohort, tmp_path):
    parent = trained(Linear(), cohort, 2, tmp_path / "parent")
    first = ran(parent.fork(tmp_path / "fork", lr=0.01), 4)
    assert list(parent.fork(tmp_path / "fork", lr=0.01).history.seconds) == list(first.history.seconds)
    with pytest.raises(ConfigError, match=r"lr was 0.01 and is now 0.02"):
        parent.fork(tmp_path / "fork", lr=0.02)
    with pytest.raises(ConfigError, match="Pass round=2"):
        ran(parent, 3).fork(tmp_path / "fork", lr=0.01)
    assert len(parent.fork(tmp_path / "fork", 2, lr=0.01).history) == 4
    with pytest.raises(ConfigError, match="did not start afresh"):
        parent.fork(tmp_path / "fork", 2, lr=0.01, afresh=True)
    parent.fork(tmp_path / "waiting")
    with pytest.raises(ConfigError, match="holds another experiment"):
        trained(Linear(lr=0.3), cohort, 1).fork(tmp_path / "waiting")


def test_a_forks_epsilon_covers_its_parents_rounds(cohort, tmp_path):
    dp = fedmq.DP(noise=2.0, delta=1e-4)
    parent = trained(Logistic(), cohort, 2, dp=dp)
    same, louder = parent.fork(tmp_path / "same"), parent.fork(tmp_path / "louder", dp=fedmq.DP(noise=50.0, delta=1e-4))
    before = parent.privacy_spent()["lyon"]
    assert ran(same, 3).privacy_spent() == pytest.approx(ran(parent, 3).privacy_spent())
    assert before < ran(louder, 3).privacy_spent()["lyon"] < 1.01 * before


def test_a_colleague_forks_a_copy_once_the_owners_approve(open_lab, tmp_path):
    lab = open_lab()
    training = lab.background(trained, Net(), lab.cohort("ann"), 2, tmp_path / "anns")
    lab.owner("lyon", "plan", "approve", lab.pending())
    anns = training.result()
    shutil.copytree(tmp_path / "anns", tmp_path / "copy")
    for copy in (
        fedmq.Experiment(Net(), lab.cohort("bob"), tmp_path / "copy"),
        fedmq.Experiment.resume(tmp_path / "copy", lab.connect("bob")),
    ):
        with pytest.raises(ConfigError, match=r"This run is ann's.*experiment\.fork"):
            copy.run(3)
    with pytest.warns(UserWarning, match="for ann alone, so the own state of lyon starts afresh"):
        bobs = copy.fork(tmp_path / "bobs")
    assert bits(bobs.model()) == bits(anns.model())
    training = lab.background(ran, bobs, 3)
    lab.owner("lyon", "plan", "approve", lab.pending())
    with pytest.warns(UserWarning, match="As you have asked"):
        afresh = anns.fork(tmp_path / "afresh", afresh=True)
    assert bits(training.result().model()) == bits(ran(afresh, 3).model()) != bits(ran(anns, 3).model())


@pytest.mark.filterwarnings("ignore:As you have asked")
def test_a_rerun_on_corrected_data_is_refused_until_it_is_told_to_go_on(simulate, tmp_path):
    trained(Linear(), simulate(hospitals()).search("data"), 2, tmp_path / "run")
    assert len(fedmq.Experiment(Linear(), simulate(hospitals()).search("data"), tmp_path / "run").history) == 2
    corrected = hospitals()
    corrected["nice"].loc[3, "a"] += 1
    federation = simulate(corrected)
    for go_on in (
        lambda: fedmq.Experiment(Linear(), federation.search("data"), tmp_path / "run"),
        lambda: fedmq.Experiment.resume(tmp_path / "run", federation).run(3),
        lambda: fedmq.Experiment.resume(tmp_path / "run", federation).fork(tmp_path / "fork").run(3),
        lambda: fedmq.Experiment.resume(tmp_path / "run", federation).fork(tmp_path / "anew", afresh=True).run(3),
        lambda: fedmq.Experiment.resume(tmp_path / "run", federation).evaluate(on=federation.search("data")),
    ):
        with pytest.raises(DataError, match=r"(of nice|nice: Its data) has changed.*accept_new_data=True"):
            go_on()
    trained(Linear(), federation.search("data"), 3, tmp_path / "run", accept_new_data=True).export(tmp_path / "model")
    assert len(trained(Linear(), federation.search("data"), 4, tmp_path / "run").history) == 4
    assert "From round 3 on, `nice` had other data" in (tmp_path / "model" / "MODEL_CARD.md").read_text()


def test_an_earlier_simulation_that_ends_leaves_the_states_of_a_later_one(simulate, tmp_path):
    trained(Net(), (earlier := simulate(hospitals())).search("data"), 1, tmp_path / "run")
    experiment = trained(Net(), cohort := simulate(hospitals()).search("data"), 2, tmp_path / "run")
    earlier.client.runs.close()
    earlier.nodes()  # They have read what came before.
    assert bits(ran(experiment, 3).model()) == bits(trained(Net(), cohort, 3).model())


def test_only_an_update_that_changes_the_data_stops_a_run(open_lab, tmp_path):
    lab = open_lab(approval=False)
    experiment = trained(Linear(), (federation := lab.connect()).search("data"), 1, tmp_path / "run")
    lab.owner("lyon", "dataset", "update", "data")
    ran(experiment, 2)
    for export in (hospitals()["lyon"] * 1000, table(60, 9)):  # The first is a mistake, which no round may have seen.
        export.to_csv(tmp_path / "lyon.csv", index=False)
        lab.owner("lyon", "dataset", "update", "data")
        with pytest.raises(DataError, match="lyon: Its data has changed"):
            ran(experiment, 3)
    resumed = fedmq.Experiment.resume(tmp_path / "run", federation, accept_new_data=True)
    assert len(lab.events("lyon", "release")) == 2 and ran(resumed, 3).history.loss[2] < 3


def test_a_run_on_real_nodes_always_has_a_lasting_and_private_directory(open_lab, capsys):
    lab = open_lab(approval=False)
    directory = trained(Linear(), lab.cohort(), 1).directory
    assert directory.parent == lab.homes["ann"].path / "runs" and str(directory) in capsys.readouterr().err
    assert len(fedmq.Experiment.resume(directory, lab.connect()).history) == 1
    assert not [path for path in (directory, *directory.rglob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o077]


def test_a_setting_that_is_assigned_between_rounds_is_refused(cohort):
    plan, server = Linear(), fedmq.optim.Optimizer(1.0)
    experiment = trained(plan, cohort, 1, server_optimizer=server)
    for name in ("epochs", "lr", "directory"):
        with pytest.raises(ConfigError, match=rf"experiment\.fork\(directory, {name}=\.\.\.\)"):
            setattr(experiment, name, 2)
    with pytest.raises(ConfigError, match=r"lr was 0.1 and is now 0.05.*fork"):
        for report in experiment.rounds(5):
            plan.lr = 0.05 if report.round == 2 else 0.1
    plan.lr, server.lr = 0.1, 0.5
    with pytest.raises(ConfigError, match=r"Of the server_optimizer, lrate was 1.0"):
        experiment.run(3)
    assert len(experiment.history) == 2


def test_a_sweep_may_change_one_plan_for_each_of_its_runs(cohort):
    plan, runs = Linear(), []
    for plan.lr in (0.1, 0.2):
        runs.append(fedmq.Experiment(plan, cohort))
    assert bits(ran(runs[0], 1).model()) == bits(trained(Linear(lr=0.1), cohort, 1).model())


def test_the_replies_the_servers_state_and_the_norms_are_those_of_the_formulas(cohort, tmp_path):
    server = fedmq.optim.FedAvgM(momentum=0.5)
    experiment = fedmq.Experiment(Linear(), cohort, batch_size=None, scaffold=True, server_optimizer=server)
    assert experiment.aux() == {}
    w, [report] = flat(experiment.model()), experiment.rounds(1)
    gradients = {node: gradient(frame, w) for node, frame in hospitals().items()}
    mean = np.average(list(gradients.values()), 0, [len(frame) for frame in hospitals().values()])

    def joined(arrays):
        return np.concatenate([arrays["weight"].ravel(), arrays["bias"]])

    for node, own in gradients.items():
        np.testing.assert_allclose(joined(experiment.aux()[node]["scaffold"]), own)
        assert report.update_norms[node] == pytest.approx(0.1 * np.linalg.norm(own))
    fork = experiment.fork(tmp_path / "fork", lr=0.01, server_optimizer=fedmq.optim.FedAvgM(0.5, momentum=0.5))
    for state in (experiment.server_state(), fork.server_state()):
        np.testing.assert_allclose(joined(state["scaffold"]), mean)
        np.testing.assert_allclose(joined(state["momentum"]["velocity"]), 0.1 * mean)
    secure = fedmq.Experiment(Linear(), cohort, batch_size=None, scaffold=True, secure=True)
    assert next(secure.rounds(1)).update_norms == {}
    np.testing.assert_allclose(joined(secure.aux()["overall"]["scaffold"]), mean, atol=1e-6)


def test_a_sweep_is_one_table_and_one_plot(cohort, tmp_path):
    runs = {
        lr: trained(Linear(lr=lr), cohort, 3, tmp_path / "sweep" / str(lr), holdout=0.3, keep_best="mse", validate="r2")
        for lr in (0.01, 0.3)
    }
    ran(runs[0.3].fork(tmp_path / "sweep" / "more", epochs=2), 4)
    sweep = fedmq.compare(tmp_path / "sweep")
    assert list(sweep)[:5] == ["lr", "forked_from", "epochs", "rounds", "best_round"]
    assert list(sweep.lr) == [0.01, 0.3, 0.3] and list(sweep.rounds) == [3, 3, 4]
    history, row = runs[0.3].history, sweep.loc[str(tmp_path / "sweep" / "0.3")]
    assert (row.best_mse, row.best_r2, row.last_mse) == (history.mse.min(), history.r2.max(), history.mse.iloc[-1])
    assert list(sweep.plot("mse").lines[1].get_ydata()) == list(history.mse)
    listed = cli_json("run", "list", tmp_path / "sweep", "--plot", tmp_path / "curves.png")
    assert [one["forked_from"] for one in listed] == [None, None, "0.3, round 3"] and (tmp_path / "curves.png").exists()
    with pytest.raises(ConfigError, match="holds no fedmq run"):
        fedmq.compare(tmp_path / "nowhere")
