"""A researcher's own declearn plug-ins, against declearn's own loop in one process."""

import dataclasses
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import declearn.optimizer
import numpy as np
import pytest
import torch
from declearn.model.api import Vector
from declearn.model.sklearn import NumpyVector
from declearn.optimizer import modules, schedulers
from declearn.optimizer.modules import AuxVar, OptiModule
from declearn.optimizer.regularizers import Regularizer

import fedmq
from fedmq import ConfigError, Experiment, OptimizerError, Sync
from fedmq.optim import FedAdam, Optimizer
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import AuxVariable
from support import bits, hospitals
from support.plans import Linear, Net, flat, gradient

pytestmark = pytest.mark.slow
NODES = ("lyon", "nice", "oslo")


@dataclasses.dataclass
class Drift(AuxVar):
    total: Vector | float
    steps: int
    peak: float = 0.0

    aggregate_peak = staticmethod(max)

    def prepare_for_secagg(self):
        return {"total": self.total, "steps": self.steps}, {"peak": self.peak}


class Follower(OptiModule):
    """It has no `get_state`, and counts its steps over all rounds."""

    name, aux_name = "follower", "drift"

    def __init__(self):
        self.pull, self.total, self.steps = 0.0, 0.0, 0

    def run(self, gradients):
        self.total, self.steps = self.total + gradients, self.steps + 1
        return gradients + self.pull

    def collect_aux_var(self):
        return Drift(self.total, self.steps, peak=1 / self.steps)

    def process_aux_var(self, aux_var):
        assert isinstance(aux_var, Drift)
        self.pull = aux_var.total


class Leader(OptiModule):
    name, aux_name = "leader", "drift"

    def __init__(self, share=0.1):
        self.share, self.mean, self.peak, self.asked = share, 0.0, 0.0, 0

    def run(self, gradients):
        return gradients * (1 + self.peak)

    def collect_aux_var(self):
        self.asked += 1
        return Drift(self.mean * (self.share / self.asked), 0)

    def process_aux_var(self, aux_var):
        assert isinstance(aux_var, Drift) and type(aux_var.steps) is int
        self.mean, self.peak = aux_var.total / aux_var.steps, aux_var.peak


class Following(Linear):
    def optimizer(self, model):
        return Optimizer(self.lr, modules=[Follower()])


def in_declearn(start, rounds, share=0.1):
    """Two full-batch steps in a round, on the nodes that each of `rounds` names."""
    clients = {node: declearn.optimizer.Optimizer(0.1, modules=[Follower()]) for node in NODES}
    server, x = declearn.optimizer.Optimizer(1.0, modules=[Leader(share)]), start

    def update(optimizer, slope):
        return optimizer.compute_updates_from_gradients(None, NumpyVector({"w": slope})).coefs["w"]

    for nodes in rounds:
        down, ends = server.collect_aux_var(), dict.fromkeys(nodes, x)
        for node in nodes:
            clients[node].process_aux_var(down)
            clients[node].start_round()
            for _ in range(2):
                ends[node] = ends[node] + update(clients[node], gradient(hospitals()[node], ends[node]))
        server.process_aux_var({"drift": sum(clients[node].collect_aux_var()["drift"] for node in nodes)})
        mean = np.average(list(ends.values()), axis=0, weights=[len(hospitals()[node]) for node in nodes])
        x = x + update(server, x - mean)
    return x


def following(cohort, directory=None, share=0.1, **options):
    server = Optimizer(1.0, modules=[Leader(share)])
    return Experiment(Following(), cohort, directory, epochs=2, batch_size=None, server_optimizer=server, **options)


@pytest.mark.parametrize(
    "options", [{}, {"schedule": Sync(sample=2)}, {"secure": True}, {"secure": True, "compression": "int8"}]
)
def test_aux_variables_go_up_are_added_and_come_down(cohort, options):
    experiment = following(cohort, **options)
    start = flat(experiment.model())
    expected = in_declearn(start, [report.nodes for report in experiment.rounds(5)])
    np.testing.assert_allclose(flat(experiment.model()), expected, atol=1e-11)


@pytest.mark.parametrize("secure", [False, True])
def test_they_can_be_looked_at_and_go_on_in_a_fork(cohort, tmp_path, secure):
    experiment = following(cohort, secure=secure)
    start = flat(experiment.model())
    experiment.run(2)
    sent, kept = [own["drift"] for own in experiment.aux().values()], experiment.server_state()["leader"]
    assert list(experiment.aux()) == (["overall"] if secure else list(NODES))
    assert sum(one["steps"] for one in sent) == 12 and kept["asked"] == 2
    np.testing.assert_allclose(sum(one["total"]["weight"] for one in sent) / 12, kept["mean"]["weight"])
    (fork := experiment.fork(tmp_path / "fork")).run(4)
    np.testing.assert_allclose(flat(fork.model()), in_declearn(start, [NODES] * 4), atol=1e-11)


def test_they_outlast_restarts_and_a_missed_round_and_the_owner_is_told(open_lab, tmp_path):
    lab = open_lab(nodes=NODES, approval=False)
    for name, frame in hospitals().items():  # A CSV file rounds the float32 column.
        frame.astype(float).to_csv(lab.folder / f"{name}.csv", index=False)
        lab.owner(name, "dataset", "update", "data")
    cohort = lab.cohort()
    start = flat(following(cohort, tmp_path / "run").model())
    following(cohort, tmp_path / "run").run(2)
    lab.stop("nice")
    following(cohort, tmp_path / "run", schedule=Sync(quorum=2)).run(3)
    lab.start("nice")
    following(cohort, tmp_path / "run").run(4)
    resumed = Experiment.resume(tmp_path / "run", lab.connect())
    rounds = [report.nodes for report in resumed.rounds(6)]
    assert [len(nodes) for nodes in rounds] == [3, 3, 2, 3, 3, 3]
    np.testing.assert_allclose(flat(resumed.model()), in_declearn(start, rounds), atol=1e-11)
    lab.set_rules("lyon", approval=True)
    cohort.only("lyon").submit(Following())
    assert "aux variables that the text's `collect_aux_var` returns" in lab.owner("lyon", "plan", "show", lab.pending())


def test_resume_asks_for_a_module_whose_settings_its_name_does_not_give(simulate, tmp_path):
    federation = simulate(hospitals())
    first = following(federation.search(), tmp_path, share=0.5)
    start = flat(first.model())
    first.run(2)
    with pytest.raises(ConfigError, match="0.5.*server_optimizer="):
        Experiment.resume(tmp_path, federation)
    with pytest.raises(ConfigError, match="another experiment"):
        following(federation.search(), tmp_path, share=0.2)
    resumed = Experiment.resume(tmp_path, federation, server_optimizer=Optimizer(1.0, modules=[Leader(0.5)]))
    resumed.run(4)
    np.testing.assert_allclose(flat(resumed.model()), in_declearn(start, [NODES] * 4, 0.5), atol=1e-11)


@dataclasses.dataclass
class Largest(AuxVar):
    value: float

    aggregate_value = staticmethod(max)


class Reporter(Follower, register=False):
    def collect_aux_var(self):
        return Largest(1.0)


def test_what_cannot_be_exchanged_is_refused(simulate):
    class Reporting(Linear):
        def optimizer(self, model):
            return Optimizer(self.lr, modules=[Reporter()])

    class Personal(Following):
        local_parameters = ["bias"]

    cohort, server = simulate(hospitals()).search(), Optimizer(1.0, modules=[Leader()])
    with pytest.raises(OptimizerError, match="sends the aux variables 'drift'. Give server_optimizer"):
        Experiment(Following(), cohort)
    with pytest.raises(OptimizerError, match="Give the plan's optimizer"):
        Experiment(Linear(), cohort, server_optimizer=server)
    with pytest.raises(OptimizerError, match="local_parameters"):
        Experiment(Personal(), cohort, server_optimizer=server)
    with pytest.raises(OptimizerError, match="can only add.*value"):
        Experiment(Reporting(), cohort, server_optimizer=server, secure=True).run(1)
    with pytest.raises(fedmq.PolicyError, match="in the clear.*require_secure"):
        following(simulate(hospitals(), fedmq.Policy(require_secure=True)).search(), secure=True).run(1)


def test_the_words_of_a_modules_error_stay_on_the_node(open_lab):
    class Telling(OptiModule, register=False):
        def run(self, gradients):
            raise ValueError(gradients.coefs)

    class Failing(Linear):
        def optimizer(self, model):
            return Optimizer(0.1, modules=[Telling()])

    with pytest.raises(fedmq.PlanError, match=r"ValueError at its line \d+, in run") as raised:
        Experiment(Failing(), open_lab(approval=False).cohort()).run(1)
    assert "tensor" not in str(raised.value)


def test_a_changed_client_cannot_ask_scaffold_for_local_layers(cohort):
    class Personal(Linear):
        local_parameters = ["bias"]

    experiment = Experiment(Personal(), cohort, scaffold=True)
    variate = {"weight": np.zeros((1, 3)), "bias": np.zeros(1)}
    bundle.save(experiment.directory / "rounds/1.aux", [AuxVariable("scaffold", "state", variate)])
    with pytest.raises(fedmq.ProtocolError, match="not of the shared parameters"):
        experiment.run(1)


@dataclasses.dataclass
class Tally:
    runs: int = 0


class Window(OptiModule):
    name = "window"

    def __init__(self):
        self.inner, self.last, self.late = {"mean": modules.EWMAModule(0.5)}, deque(maxlen=2), None
        self.rng, self.tally, self.shrink = np.random.default_rng(3), Tally(), lambda runs: 1 / runs

    def run(self, gradients):
        self.late, self.tally.runs = self.late or modules.MomentumModule(0.5), self.tally.runs + 1
        self.last.append(self.late.run(self.inner["mean"].run(gradients)))
        return sum(self.last) * float(self.rng.random()) * self.shrink(self.tally.runs)


class Fading(Regularizer):
    name = "fading"

    def run(self, gradients, weights):
        self.alpha *= 0.5
        return gradients + self.alpha * weights


class Tiring(schedulers.Scheduler):
    name = "tiring"

    def compute_value(self, step, round_):
        self.calls = getattr(self, "calls", 0) + 1
        return self.base / (self.calls + round_)


def stateful():
    return Optimizer(Tiring(0.2), modules=[Window()], regularizers=[Fading(0.5)])


class Stateful(Linear):
    def optimizer(self, model):
        return stateful()


@pytest.mark.parametrize("on_server", [False, True])
def test_own_plugins_keep_their_state_between_rounds_and_through_a_resume(simulate, tmp_path, on_server):
    frame = hospitals()["lyon"]
    federation = simulate({"lyon": frame})
    plan, server = (Linear(lr=1.0), stateful()) if on_server else (Stateful(), None)
    experiment = Experiment(plan, federation.search(), tmp_path, batch_size=None, server_optimizer=server)
    x, in_one_process = flat(experiment.model()), stateful()
    experiment.run(2)
    (resumed := Experiment.resume(tmp_path, federation)).run(5)
    for _ in range(5):
        in_one_process.start_round()
        x = x + in_one_process.step({"w": gradient(frame, x)}, {"w": x})["w"]
    np.testing.assert_allclose(flat(resumed.model()), x, atol=1e-12)


def test_settings_follow_the_round_while_the_state_lasts(simulate):
    class Changing(Linear):
        def optimizer(self, model):
            return Optimizer(
                0.1, modules=[modules.L2GlobalClipping(1 / self.round), modules.MomentumModule(0.1 * self.round)]
            )

    frame = hospitals()["lyon"]
    experiment = Experiment(Changing(), simulate({"lyon": frame}).search(), batch_size=None)
    x, velocity = flat(experiment.model()), 0
    experiment.run(4)
    for round in range(1, 5):
        slope = gradient(frame, x)
        velocity = 0.1 * round * velocity + slope * min(1, 1 / round / np.linalg.norm(slope))
        x = x - 0.1 * velocity
    np.testing.assert_allclose(flat(experiment.model()), x, atol=1e-12)


@pytest.mark.parametrize("native", [True, False])
def test_a_scheduler_follows_the_runs_rounds_on_a_node_that_sat_some_out(cohort, native):
    class Halving(Linear):
        native: bool = True

        def loss(self, model, batch):
            return -model.bias.sum()

        def optimizer(self, model):
            if not self.native:
                return Optimizer(schedulers.ExponentialDecay(1.0, 0.5, step_level=False))
            optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
            return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    experiment = Experiment(Halving(native=native), cohort, batch_size=None, schedule=fedmq.Cyclic())
    biases = [flat(experiment.model())[-1], *(flat(experiment.model())[-1] for _ in experiment.rounds(7))]
    np.testing.assert_allclose(np.diff(biases), 0.5 ** np.arange(7))


def test_runs_in_threads_that_are_given_the_same_objects_change_none_of_them(cohort):
    class Counting(fedmq.Aggregator):
        rounds = 0

        def weigh(self, updates):
            self.rounds += 1
            return [self.rounds + position for position in range(len(updates))]

    server, aggregator = FedAdam(0.01), Counting()
    before = fedmq.serialize(server.save_state())

    def trained(lr):
        experiment = Experiment(Net(lr=lr, hidden=300), cohort, server_optimizer=server, aggregator=aggregator)
        experiment.run(3, progress=False)
        return bits(experiment.model())

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(trained, (0.1, 0.2, 0.3))) == list(map(trained, (0.1, 0.2, 0.3)))
    assert (fedmq.serialize(server.save_state()), aggregator.rounds) == (before, 0)
