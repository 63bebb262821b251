"""Continuing a run from its directory, and what is refused before anything is sent."""

import json
import subprocess
import sys

import numpy as np
import pytest

import fedmq
from fedmq import ConfigError, Experiment, PlanError
from support import bits, hospitals, table, until
from support.plans import Linear, Logistic, Net

pytestmark = pytest.mark.slow


def stateful():
    server = fedmq.optim.FedAdam(0.01)
    return {
        "steps": 2,
        "batch_size": 16,
        "scaffold": True,
        "server_optimizer": server,
        "holdout": 0.2,
        "keep_best": "auc",
    }


@pytest.mark.parametrize("plan", [Net(), Logistic()], ids=["torch", "sklearn"])
def test_a_script_that_is_run_again_carries_on_with_the_same_bits(simulate, cohort, tmp_path, plan):
    undisturbed = Experiment(plan, cohort, **stateful())
    undisturbed.run(6)
    for rounds in (2, 2, 3):
        with simulate(hospitals()) as federation:
            Experiment(plan, federation.search(), tmp_path, **stateful()).run(rounds)
    with simulate(hospitals()) as federation:
        resumed = Experiment.resume(tmp_path, federation)
        resumed.run(6)
    assert bits(resumed.model()) == bits(undisturbed.model())
    assert bits(resumed.model("best")) == bits(undisturbed.model("best"))
    assert resumed.history["auc"].equals(undisturbed.history["auc"])


def test_rounds_that_are_done_are_replayed_so_a_rerun_breaks_at_the_same_place(cohort, tmp_path):
    def script():
        experiment = Experiment(Linear(), cohort, tmp_path, batch_size=None)
        for report in experiment.rounds(50):
            if report.loss < 2:
                break
        return report, len(experiment.history)

    report, done = script()
    assert 1 < report.round == done < 50
    assert script() == (report, done)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"plan": Linear(lr=0.2)}, "fields.lr was 0.1 and is now 0.2"),
        ({"plan": Net()}, "plan was"),
        ({"batch_size": 8}, "batch_size was 32 and is now 8"),
        ({"seed": 1}, "seed was 0"),
        ({"aggregator": fedmq.Median()}, "aggregator was"),
        ({"schedule": fedmq.Sync(sample=2)}, "schedule.sample was None"),
        ({"weights": Linear().model()}, "weights was None"),
    ],
)
def test_another_experiment_is_refused_by_name(cohort, tmp_path, change, named):
    Experiment(Linear(), cohort, tmp_path).run(1)
    with pytest.raises(ConfigError, match=f"holds another experiment: .*{named}"):
        Experiment(**{"plan": Linear(), "cohort": cohort, "directory": tmp_path} | change)
    assert len(Experiment(Linear(), cohort, tmp_path, schedule=fedmq.Sync(2, 60)).history) == 1


def test_an_own_aggregator_is_known_by_its_arguments(cohort, tmp_path):
    class Capped(fedmq.Aggregator):
        def __init__(self, cap):
            self.cap, self.calls = cap, 0

        def weigh(self, updates):
            self.calls += 1
            return [min(update.rows, self.cap) for update in updates]

    capped = Capped(10)
    for rounds in (1, 2):
        Experiment(Net(), cohort, tmp_path, aggregator=capped, seed=np.int64(1)).run(rounds)
    with pytest.raises(ConfigError, match="aggregator.cap was 10 and is now 99"):
        Experiment(Net(), cohort, tmp_path, aggregator=Capped(99), seed=1)
    with pytest.raises(ConfigError, match="not this run's aggregator"):
        Experiment.resume(tmp_path, cohort._federation, aggregator=fedmq.Median())


@pytest.mark.parametrize(("plan", "name"), [(Net, "model.pt"), (Net, "model.bin"), (Logistic, "model.joblib")])
def test_a_saved_model_starts_another_run(cohort, tmp_path, plan, name):
    (experiment := Experiment(plan(), cohort)).run(1)
    experiment.save(tmp_path / name)
    assert bits(Experiment(plan(), cohort, weights=tmp_path / name).model()) == bits(experiment.model())


def test_a_corrected_plan_may_take_a_directory_without_rounds(cohort, tmp_path):
    with pytest.raises(fedmq.DataError):
        Experiment(Logistic(target="wrong"), cohort, tmp_path).run(1)
    experiment = Experiment(Logistic(), cohort, tmp_path)
    experiment.run(1)
    assert len(experiment.history) == 1


def test_a_torn_last_line_is_a_round_that_never_happened(cohort, tmp_path):
    whole = Experiment(Linear(), cohort)
    whole.run(3)
    Experiment(Linear(), cohort, tmp_path).run(2)
    with (tmp_path / "history.jsonl").open("a") as history:
        history.write('{"round": 3, "lo')
    (tmp_path / "rounds" / "3.weights").write_bytes(b"half")
    resumed = Experiment(Linear(), cohort, tmp_path)
    resumed.run(3)
    assert bits(resumed.model()) == bits(whole.model())
    assert sorted(path.name for path in (tmp_path / "rounds").iterdir()) == ["3.weights"]


def test_a_second_process_is_refused(cohort, tmp_path):
    experiment = Experiment(Linear(), cohort, tmp_path)
    other = f"from fedmq.researcher.training.run_directory import RunDirectory; RunDirectory({str(tmp_path)!r}).lock()"
    assert (
        "Another process is using"
        in subprocess.run([sys.executable, "-c", other], capture_output=True, text=True).stderr
    )
    assert experiment.history.empty


def test_directories_that_cannot_be_used(cohort, tmp_path):
    (tmp_path / "mine" / "rounds").mkdir(parents=True)
    with pytest.raises(ConfigError, match="not a fedmq run"):
        Experiment(Linear(), cohort, tmp_path / "mine")
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="Cannot use the run directory"):
        Experiment(Linear(), cohort, tmp_path / "file")
    Experiment(Linear(), cohort, tmp_path / "run")
    manifest = tmp_path / "run" / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(ConfigError, match="Upgrade fedmq"):
        Experiment(Linear(), cohort, tmp_path / "run")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"epochs": 0}, "epochs must be a whole number"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"holdout": 20}, "holdout must be a share"),
        ({"validate": ["auc"]}, "need a holdout"),
        ({"aggregator": "median"}, "aggregator must be"),
        ({"schedule": fedmq.Sync(quorum=4)}, "more nodes"),
        ({"assets": {"words": "no/such/file"}}, "does not exist"),
        ({"assets": "file"}, "must map each name"),
        ({"validate": True}, "Metrics are given by name"),
        ({"weights": {"weight": 1}}, "must be a module"),
        ({"weights": Net().model()}, "do not fit"),
    ],
)
def test_bad_arguments_are_refused_at_once(cohort, arguments, problem):
    with pytest.raises(ConfigError, match=problem):
        Experiment(Linear(), cohort, **arguments)


def test_bad_plans_and_cohorts_are_refused_at_once(simulate):
    class Unfinished(fedmq.TorchPlan):
        def model(self):
            return None

    federation = simulate({"lyon": table(20, 0)})
    with pytest.raises(PlanError, match=r"Call it: Linear\(\)"):
        Experiment(Linear, federation.search())
    with pytest.raises(PlanError, match="must define data and loss"):
        Experiment(Unfinished(), federation.search())
    with pytest.raises(fedmq.DataError, match="cohort is empty"):
        Experiment(Linear(), federation.search("nothing"))
    experiment = Experiment(Linear(), federation.search())
    federation.close()
    with pytest.raises(ConfigError, match="closed"):
        experiment.run(1)


def test_search_and_cohorts(simulate, tmp_path):
    table(12, 0).to_csv(tmp_path / "heart.csv", index=False)
    federation = simulate(
        {"lyon": {"heart": tmp_path / "heart.csv", "lung": table(20, 1)}, "nice": {"heart": table(30, 2)}, "oslo": {}}
    )
    cohort = federation.search("heart")
    assert [(entry.node, entry.dataset, entry.rows) for entry in cohort] == [
        ("lyon", "heart", 12),
        ("nice", "heart", 30),
    ]
    assert cohort[0].columns == {"a": "float", "b": "float", "c": "float", "y": "integer", "value": "float"}
    assert repr(cohort.without("lyon")).splitlines() == ["node  dataset  rows  columns", "nice  heart      30        5"]
    assert (list(cohort.only("lyon")), cohort.absent) == ([cohort[0]], ())
    assert [node.online for node in federation.nodes()] == [True] * 3
    with pytest.raises(fedmq.DataError, match="lyon: The datasets heart, lung all bear"):
        federation.search()
    with pytest.raises(fedmq.DataError, match="oslo: No dataset"):
        federation.search("heart", nodes=["nice", "oslo"])
    with pytest.raises(ConfigError, match="rome is not in this cohort"):
        cohort.only("rome")


def test_two_experiments_cannot_share_a_fresh_directory(cohort, tmp_path):
    first, second = (Experiment(Net(lr=lr), cohort, tmp_path) for lr in (0.1, 0.01))
    with pytest.raises(ConfigError, match="Another experiment has taken"):
        first.run(1)
    second.run(1)


def test_a_long_search_keeps_few_mailboxes_open(cohort):
    experiments = [Experiment(Net(), cohort) for _ in range(5)]
    for experiment in experiments:
        experiment.run(1)
    until(lambda: sum(name.startswith("run-") for name in list(cohort.client.channels)) <= 2)
    experiments[0].run(2)
