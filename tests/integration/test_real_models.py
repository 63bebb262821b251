"""Models and data as people really have them."""

import os

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedmq
from fedmq import DataError, Experiment, PlanError, RoundError
from support import FEATURES, bits, hospitals, table
from support.plans import Linear, Logistic, Net, flat, gradient

pytestmark = pytest.mark.slow


def test_batchnorm_statistics_are_averaged_and_its_counter_stays_an_integer(cohort):
    class Normalised(Net):
        def model(self):
            return nn.Sequential(nn.BatchNorm1d(3, momentum=1.0), nn.Linear(3, 2))

    experiment = Experiment(Normalised(), cohort, batch_size=None, epochs=2)
    experiment.run(3)
    layer = experiment.model()[0]
    np.testing.assert_allclose(layer.running_mean, pd.concat(hospitals().values())[FEATURES].mean(), atol=1e-6)
    assert (layer.num_batches_tracked.dtype, layer.num_batches_tracked.item()) == (torch.int64, 6)


def test_batchnorm_survives_a_last_batch_of_one_row(simulate):
    experiment = Experiment(Net(), simulate({"lyon": table(33, 0)}).search())
    experiment.run(2)
    assert experiment.model()[1].num_batches_tracked == 2


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_keeps_its_dtype_and_is_summed_in_double(cohort, precision):
    class Half(Linear):
        precision: str = "float16"

        def model(self):
            return nn.Linear(3, 64).to(getattr(torch, self.precision))

        def loss(self, model, batch):
            return ((model(batch[0].to(model.weight.dtype)).float() - batch[1][:, None]) ** 2).mean()

    def trained(members):
        experiment = Experiment(Half(precision=precision, lr=3.0), members, batch_size=None)
        experiment.run(1)
        return experiment.model().weight.detach()

    mean = sum(trained(cohort.only(entry.node)).double() * entry.rows for entry in cohort) / 240
    together = trained(cohort)
    assert together.dtype == getattr(torch, precision)
    # As near as the dtype can come. Summing in it would be off by whole steps, and a tie may go either way.
    assert ((together - mean).abs() <= (mean.to(together.dtype) - mean).abs() + 1e-12).all()


class Backbone(Net):
    def model(self):
        body = nn.Sequential(nn.Linear(3, 300), nn.BatchNorm1d(300), nn.Linear(300, 1000), nn.Linear(1000, 4))
        return nn.Sequential(body.requires_grad_(False), nn.Linear(4, 2))


@pytest.mark.parametrize("server", [None, "FedYogi", "FedAvgM"])
def test_frozen_layers_stay_identical_and_travel_once(cohort, server):
    experiment = Experiment(Backbone(), cohort, server_optimizer=server and getattr(fedmq.optim, server)(0.1))
    start = experiment.model()
    first, second = experiment.rounds(2)
    assert bits(experiment.model()[0]) == bits(start[0])
    assert bits(experiment.model()[1]) != bits(start[1])
    assert first.bytes_up > 1_200_000
    assert max(second.bytes_up, first.bytes_down, second.bytes_down) < 10_000


def test_a_frozen_layer_that_a_plan_thaws_is_an_error(cohort):
    class Thaws(Backbone):
        def loss(self, model, batch):
            return super().loss(model.requires_grad_(True), batch)

    with pytest.raises(PlanError, match="was frozen"):
        Experiment(Thaws(), cohort).run(1)


def test_tied_weights_stay_tied_and_travel_once(cohort):
    class Tied(Net):
        def model(self):
            model = nn.Sequential(nn.Linear(3, 200), nn.Linear(200, 200), nn.Linear(200, 200), nn.Linear(200, 2))
            model[2].weight = model[1].weight
            return model

    experiment = Experiment(Tied(lr=0.01), cohort)
    start, [report] = experiment.model(), experiment.rounds(1)
    model = experiment.model()
    assert model[1].weight is model[2].weight and not torch.equal(model[1].weight, start[1].weight)
    assert report.bytes_up < 1.2 * 200 * 200 * 4


def test_odd_buffers_pass_through(cohort):
    class Buffers(Net):
        def model(self):
            model = super().model()
            model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
            model.register_buffer("flags", torch.tensor([True, False]))
            model.register_buffer("huge", torch.tensor([2**62 + 1]))
            model.register_buffer("third", torch.tensor([1 / 3, 0.1], dtype=torch.float64))
            model.register_buffer("phase", torch.tensor([1 + 2j]))
            model.register_buffer("nothing", torch.empty(0))
            return model

    for aggregator in (fedmq.Mean(), fedmq.Krum(0)):
        experiment = Experiment(Buffers(), cohort, aggregator=aggregator)
        start = dict(experiment.model().named_buffers(recurse=False))
        experiment.run(2)
        for name, buffer in experiment.model().named_buffers(recurse=False):
            assert torch.equal(buffer, start[name]), name


def graded():
    frames = {
        name: frame.assign(grade=np.select([frame.value < -1, frame.value < 1], ["low", "mid"], "high"))
        for name, frame in hospitals().items()
    }
    return frames | {"lyon": frames["lyon"].query("grade != 'high'")}


def test_an_optimizers_settings_may_follow_the_round(simulate):
    class Late(Linear):
        def optimizer(self, model):
            return torch.optim.SGD(model.parameters(), self.lr / self.round, weight_decay=0.5 * (self.round > 1))

    experiment = Experiment(Late(), simulate({"a": (frame := table(40, 0))}).search(), batch_size=None)
    w = flat(experiment.model())
    for round in (1, 2, 3):
        w = w - 0.1 / round * (gradient(frame, w) + 0.5 * (round > 1) * w)
    experiment.run(3)
    np.testing.assert_allclose(flat(experiment.model()), w, atol=1e-12)


def test_an_optimizer_that_could_not_work_is_refused(cohort):
    class Elsewhere(Linear):
        def optimizer(self, model):
            return torch.optim.SGD(self.model().parameters(), self.lr)

    class Switching(Linear):
        def optimizer(self, model):
            return (torch.optim.Adam if self.round == 1 else torch.optim.SGD)(model.parameters(), self.lr)

    class Twice(Linear):
        def optimizer(self, model):
            optimizer = torch.optim.SGD(model.parameters(), self.lr / self.round)
            return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    for plan, words in ((Elsewhere(), "that it is given"), (Switching(), "stay the same"), (Twice(), "one of them")):
        with pytest.raises(fedmq.FedmqError, match=words):
            Experiment(plan, cohort).run(2)


def test_a_class_that_one_node_lacks(simulate):
    class Graded(Net):
        def model(self):
            return nn.Linear(3, 3)

        def data(self, source):
            return source.tensors("grade", FEATURES)

    cohort, extremes = simulate(graded()).search(), np.array([[3.0, -3, 0], [-3, 3, 0]])
    linear, network = Experiment(Logistic(target="grade"), cohort), Experiment(Graded(lr=0.3), cohort)
    linear.run(5)
    network.run(5)
    assert linear.model().classes_.tolist() == ["high", "low", "mid"]
    assert linear.model().predict(extremes).tolist() == ["high", "low"]
    assert network.model()(torch.tensor(extremes).float()).argmax(1).tolist() == [0, 1]
    assert network.evaluate("accuracy", on=cohort).by_node["lyon"]["accuracy"] > 0.55


def test_a_rare_label_is_not_named_by_the_node_that_has_it(simulate):
    frames = graded()
    frames["oslo"].loc[0, "grade"] = "a name"
    with pytest.raises(DataError, match=r"oslo: .*min_cell") as caught:
        Experiment(Logistic(target="grade"), simulate(frames).search()).run(1)
    assert "a name" not in str(caught.value)


class AllColumns(Net):
    def data(self, source):
        return source.tensors("y")


def without_value():
    return {name: frame.drop(columns="value") for name, frame in hospitals().items()}


@pytest.mark.parametrize("plan", [Net, Logistic])
def test_a_site_that_writes_its_classes_with_a_point_gives_the_same_result(simulate, tmp_path, plan):
    def trained(kind):
        table(40, 0).astype({"y": kind}).to_csv(tmp_path / f"{kind}.csv", index=False)
        cohort = simulate({"lyon": tmp_path / f"{kind}.csv", "nice": table(40, 1)}).search()
        experiment = Experiment(plan(), cohort)
        experiment.run(2)
        return bits(experiment.model()), experiment.evaluate("accuracy", on=cohort).overall

    assert trained("float") == trained("int")


def test_a_target_with_fractions_on_one_site_is_float_on_all(simulate):
    class Floats(Net):
        def loss(self, model, batch):
            return 0 * model(batch[0]).sum() + batch[1].is_floating_point()

    sites = {"lyon": table(40, 0).astype({"y": float}), "nice": table(40, 1), "metz": table(40, 2).assign(y=0.5)}
    [report] = Experiment(Floats(), simulate(sites).search()).rounds(1)
    assert report.loss == 1


def test_columns_in_another_order_give_the_same_result(simulate):
    def train(frames, holdout):
        experiment = Experiment(AllColumns(), simulate(frames).search(), holdout=holdout)
        experiment.run(2)
        return bits(experiment.model())

    shuffled = without_value()
    shuffled["oslo"] = shuffled["oslo"][["y", "c", "a", "b"]]
    assert train(shuffled, holdout=0.2) == train(without_value(), holdout=0.2)
    shuffled["oslo"] = shuffled["oslo"].assign(note="only here")
    assert train(shuffled, holdout=0) == train(without_value(), holdout=0)


@pytest.mark.parametrize("node", ["lyon", "oslo"])
def test_a_missing_column_names_node_and_column(simulate, node):
    frames = without_value()
    frames[node] = frames[node].drop(columns="b")
    with pytest.raises(DataError, match=f"^{node}: .*no column 'b'") as caught:
        Experiment(AllColumns(), simulate(frames).search()).run(1)
    assert caught.value.node == node


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda frame: frame[:0], "no rows"),
        (lambda frame: frame.assign(b=frame.b.mask(frame.index == 3)), "'b' has missing"),
        (lambda frame: frame.assign(b="high"), "'b' is text"),
        (lambda frame: frame.assign(y=frame.y.mask(frame.index == 3)), "'y' has missing"),
    ],
)
@pytest.mark.parametrize("plan", [Net(), Logistic()], ids=["torch", "sklearn"])
def test_bad_data_on_one_node_is_a_named_error(simulate, spoil, problem, plan):
    frames = hospitals()
    experiment = Experiment(plan, simulate(frames | {"nice": spoil(frames["nice"])}).search())
    with pytest.raises(DataError, match=f"^nice: .*{problem}"):
        experiment.run(1)
    assert experiment.history.empty


class Faulty(Linear):
    """Goes wrong on the node with 100 rows, in round 2."""

    fault: str = "raise"

    def step(self, model, batch, optimizer):
        loss = super().step(model, batch, optimizer)
        if len(batch[0]) == 100 and self.round == 2:
            if self.fault == "raise":
                raise ValueError("patient 17 is odd")
            if self.fault == "exit":
                raise SystemExit(3)
            if self.fault == "crash":
                print("crashing", flush=True)
                os.abort()
            if self.fault == "shape":
                model.bias.data = torch.zeros(2, dtype=torch.float64)
            if self.fault == "weights":
                model.weight.data[0, 1] = torch.nan
            if self.fault == "loss":
                return torch.inf
        return loss


@pytest.mark.parametrize(
    ("fault", "error", "problem"),
    [
        ("raise", PlanError, r'ValueError at its line \d+, in step:\n +raise ValueError\("patient 17 is odd"\)'),
        ("exit", PlanError, "SystemExit"),
        ("crash", PlanError, "tried 3 times, and each time its worker crashed"),
        ("shape", PlanError, r"bias has the shape \(2,\) instead of \(1,\)"),
        ("weights", RoundError, "weight NaN or infinite"),
        ("loss", RoundError, "loss became NaN"),
    ],
)
def test_a_failing_node_is_named_and_never_reaches_the_model(cohort, fault, error, problem, capsys):
    experiment = Experiment(Faulty(fault=fault), cohort, batch_size=None)
    experiment.run(1)
    sound = bits(experiment.model())
    with pytest.raises(error, match=f"^nice: .*{problem}") as caught:
        experiment.run(2)
    assert (caught.value.node, len(experiment.history), bits(experiment.model())) == ("nice", 1, sound)
    assert capsys.readouterr().out.count("crashing") == 3 * (fault == "crash")


def test_the_line_in_an_error_is_that_of_the_plans_text(cohort):
    plan = Faulty()
    line = 1 + plan.source().split("\n").index('                raise ValueError("patient 17 is odd")')
    with pytest.raises(PlanError, match=f"(?s)line {line}, .*ValueError: patient 17 is odd"):
        Experiment(plan, cohort, batch_size=None).run(2)


def test_a_model_that_differs_on_one_node(cohort):
    class Varies(Linear):
        def model(self):
            return nn.Linear(3, 2 if "scratch" in os.getcwd() else 1).double()  # noqa: PTH109

    with pytest.raises(PlanError, match="do not fit the model that the plan builds here"):
        Experiment(Varies(), cohort).run(1)


def test_a_gpu_that_is_allowed_but_absent_is_named(simulate):
    cohort = simulate({"lyon": table(20, 0)}, fedmq.Policy(device="cuda:7")).search()
    with pytest.raises(fedmq.PolicyError, match="lyon: .*'cuda:7'"):
        Experiment(Linear(), cohort).run(1)


def test_nested_batches_move_to_the_device():
    from collections import namedtuple

    from fedmq.node.training.torch_trainer import moved

    pair = namedtuple("Pair", "x name")
    batch = moved({"a": [pair(torch.ones(1), "text")], "b": (torch.ones(1), 3)}, torch.device("meta"))
    assert batch["a"][0].x.is_meta and batch["b"][0].is_meta and (batch["a"][0].name, batch["b"][1]) == ("text", 3)
