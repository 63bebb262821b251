"""Scaffold against Algorithm 1 of Karimireddy et al. 2020, with Option II."""

import numpy as np
import pandas as pd
import pytest
from declearn.optimizer.modules import ScaffoldClientModule, ScaffoldServerModule
from sklearn.linear_model import SGDRegressor

import fedmq
from fedmq import Experiment, OptimizerError, Sync
from fedmq.optim import Optimizer
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Frame, Header
from support import FEATURES, hospitals, until
from support.plans import Linear, Net, design, flat, gradient

pytestmark = pytest.mark.slow


class Paper:
    """Nodes take steps of `batch` rows in order, so those with more rows take more steps."""

    def __init__(self, x, weighted=True, batch=20, server_rate=1.0):
        self.x, self.batch, self.server_rate = x, batch, server_rate
        self.weights = {node: len(frame) if weighted else 1 for node, frame in hospitals().items()}
        self.variates = dict.fromkeys(self.weights, np.zeros(4))

    def mean(self, values):
        return np.average(list(values.values()), axis=0, weights=[self.weights[node] for node in values])

    def round(self, counted, members=("lyon", "nice", "oslo")):
        c, ends = self.mean({node: self.variates[node] for node in members}), {}
        for node in counted:
            frame, y = hospitals()[node], self.x
            starts = range(0, len(frame), self.batch)
            for start in starts:
                y = y - 0.1 * (gradient(frame[start : start + self.batch], y) - self.variates[node] + c)
            self.variates[node] = self.variates[node] - c + (self.x - y) / (len(starts) * 0.1)
            ends[node] = y
        self.x = self.x + self.server_rate * (self.mean(ends) - self.x)


class InOrder(Linear):
    def loader(self, dataset, batch_size, training):
        return super().loader(dataset, batch_size, training=False)


class WithModule(InOrder):
    def optimizer(self, model):
        return Optimizer(self.lr, modules=[ScaffoldClientModule()])


def server_module(rate=1.0):
    return {"server_optimizer": Optimizer(rate, modules=[ScaffoldServerModule()])}


@pytest.mark.parametrize(
    ("plan", "options", "paper"),
    [
        (InOrder(), {"scaffold": True}, {}),
        (InOrder(), {"scaffold": True, "aggregator": fedmq.Mean(weighted=False)}, {"weighted": False}),
        (InOrder(), {"scaffold": True, "schedule": Sync(sample=2)}, {}),
        (WithModule(), server_module(0.7), {"server_rate": 0.7}),
        (WithModule(), {"scaffold": True, "schedule": Sync(sample=1)}, {}),
    ],
)
def test_with_unequal_sizes_and_steps_and_sampled_rounds(cohort, plan, options, paper):
    experiment = Experiment(plan, cohort, batch_size=20, **options)
    oracle = Paper(flat(experiment.model()), **paper)
    for report in experiment.rounds(8):
        oracle.round(report.nodes)
    np.testing.assert_allclose(flat(experiment.model()), oracle.x, atol=1e-12)


@pytest.mark.filterwarnings("ignore:The cohort changes")
def test_with_nodes_that_join_leave_and_come_back(cohort, tmp_path):
    oracle = None
    for stage, members in enumerate(
        [("lyon", "nice"), ("lyon", "nice", "oslo"), ("lyon", "oslo"), ("nice", "oslo")], 1
    ):
        experiment = Experiment(InOrder(), cohort.only(*members), tmp_path, batch_size=20, scaffold=True)
        oracle = oracle or Paper(flat(experiment.model()))
        experiment.run(2 * stage)
        for _ in range(2):
            oracle.round(members, members)
    np.testing.assert_allclose(flat(experiment.model()), oracle.x, atol=1e-12)


@pytest.mark.parametrize("plan", [InOrder(), WithModule()], ids=["native", "declearn"])
def test_with_a_lost_reply_and_a_restarted_node(open_lab, tmp_path, plan):
    lab = open_lab(nodes=("lyon", "nice", "oslo"), approval=False)
    for name, frame in hospitals().items():  # A CSV file rounds the float32 column.
        frame.astype(float).to_csv(lab.folder / f"{name}.csv", index=False)
        lab.owner(name, "dataset", "update", "data")
    cohort = lab.cohort()

    def experiment(schedule):
        return Experiment(plan, cohort, tmp_path / "run", batch_size=20, scaffold=True, schedule=schedule)

    def without_nice(sender, post):
        lost = sender == "nice" and codec.decode(Header, codec.decode(Frame, post.body).body.header).mailbox != "main"
        return [] if lost else [post]

    oracle = Paper(flat(experiment(Sync()).model()))
    experiment(Sync()).run(2)
    lab.meddle = without_nice
    experiment(Sync(quorum=2)).run(3)
    until(lambda: len(lab.events("nice", "release")) == 3)  # It has trained, and moved its variate in vain.
    lab.meddle = lambda sender, post: [post]
    lab.stop("lyon")
    lab.start("lyon")
    final = experiment(Sync())
    for report in final.rounds(6):
        assert report.missing == (("nice",) if report.round == 3 else ())
        oracle.round(report.nodes)
    np.testing.assert_allclose(flat(final.model()), oracle.x, atol=1e-12)


class Regression(fedmq.SklearnPlan):
    def model(self):
        return SGDRegressor(learning_rate="constant", eta0=0.05, penalty=None)

    def data(self, source):
        return source.arrays("value", FEATURES)


def test_it_converges_to_the_pooled_optimum_where_fedavg_does_not(cohort):
    optimum = np.linalg.lstsq(*design(pd.concat(hospitals().values())))[0]

    def distance(scaffold):
        experiment = Experiment(Regression(), cohort, epochs=20, batch_size=None, scaffold=scaffold)
        experiment.run(50, progress=False)
        return np.abs(np.append(experiment.model().coef_, experiment.model().intercept_) - optimum).max()

    assert distance(True) < 1e-8 < 1e-2 < distance(False)


def test_the_wire_carries_one_variate_down_and_one_change_from_each_node(cohort):
    experiment = Experiment(Net(hidden=60_000, lr=1e-4), cohort, steps=1, scaffold=True)
    model = experiment.model()
    size = sum(tensor.nbytes for tensor in (*model.state_dict().values(), *model.parameters()))
    *_, report = experiment.rounds(2)
    assert size < report.bytes_up < 1.01 * size and 3 * size < report.bytes_down < 3.03 * size


class Misplaced(Linear):
    sides: tuple[bool, ...] = ()

    def optimizer(self, model):
        return Optimizer(
            0.1, modules=[(ScaffoldClientModule if side else ScaffoldServerModule)() for side in self.sides]
        )


class OwnStep(Linear):
    def step(self, model, batch, optimizer):
        return 0


@pytest.mark.parametrize(
    ("plan", "on_server", "scaffold"),
    [
        (Misplaced(sides=(True,)), [], False),
        (Linear(), [ScaffoldServerModule], False),
        (Misplaced(sides=(False,)), [ScaffoldClientModule], False),
        (Misplaced(sides=(True, False)), [ScaffoldServerModule], True),
        (Linear(), [ScaffoldClientModule, ScaffoldServerModule], True),
        (OwnStep(), [], True),
    ],
)
def test_misplaced_modules_are_refused_before_the_first_round(cohort, plan, on_server, scaffold):
    server = Optimizer(1, modules=[module() for module in on_server])
    with pytest.raises(OptimizerError, match="Scaffold"):
        Experiment(plan, cohort, server_optimizer=server, scaffold=scaffold)
