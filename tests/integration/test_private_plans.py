"""The plans that train with `dp`, and those that are refused because they could not learn."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import fedmq
from fedmq import DP, Experiment, PlanError
from support import bits, table
from support.commands import offer
from support.plans import Linear, Logistic, Net, Regression, flat

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ordinary_layers_train_privately(cohort, dtype):
    class Words(Net):
        precision: str = "float32"

        def model(self):
            convolution = [nn.Conv1d(3, 4, 3), nn.GroupNorm(4, 4), nn.ReLU(inplace=True), nn.Flatten()]
            layers = [nn.Embedding(9, 6, padding_idx=0), *convolution, nn.Linear(16, 8), nn.ReLU(inplace=True)]
            return nn.Sequential(*layers, nn.LayerNorm(8), nn.Linear(8, 2)).to(getattr(torch, self.precision))

        def loss(self, model, batch):
            return nn.functional.cross_entropy(model(batch[0].abs().long()), batch[1])

    experiment = Experiment(Words(precision=dtype), cohort, dp=DP(noise=1, delta=1e-5))
    before = bits(experiment.model())
    experiment.run(3)
    assert bits(model := experiment.model()) != before
    assert all(parameter.isfinite().all() for parameter in model.parameters())


class Sequences(Net):
    """Stock layers, none of which has per-row gradients in Opacus."""

    lr: float = 0.3

    def model(self):
        attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        layers = {"lstm": nn.LSTM(1, 8, batch_first=True), "attention": attention, "head": nn.Linear(24, 2)}
        (model := nn.ModuleDict(layers)).position = nn.Parameter(torch.zeros(1, 3, 8))
        return model

    def predict(self, model, batch):
        states = model.lstm(batch[0][:, :, None])[0] + model.position
        return model.head(model.attention(states).flatten(1)), batch[1]

    def loss(self, model, batch):
        return nn.functional.cross_entropy(*self.predict(model, batch))


def test_lstms_transformers_and_position_embeddings_learn(simulate):
    cohort, dp = simulate({"a": table(3000, 0)}).search(), DP(noise=0.5, delta=1e-5)
    (experiment := Experiment(Sequences(), cohort, epochs=3, batch_size=200, holdout=0.2, dp=dp)).run(1)
    assert experiment.evaluate("auc").overall["auc"] > 0.85


def test_a_penalty_in_the_loss_and_a_frozen_batch_norm_train(simulate):
    class Penalised(Linear):
        def model(self):
            return nn.Sequential(nn.BatchNorm1d(3).requires_grad_(False), nn.Linear(3, 1)).double()

        def loss(self, model, batch):
            return 0 * super().loss(model, batch) + model[1].weight.square().sum() / 2

    cohort, dp = simulate({"a": table(2000, 0)}).search(), DP(noise=0.1, delta=1e-5)
    before = flat((experiment := Experiment(Penalised(), cohort, batch_size=None, dp=dp)).model()[1])
    experiment.run(1)
    assert_allclose(flat(experiment.model()[1]), before * [0.9, 0.9, 0.9, 1], atol=1e-4)
    assert not experiment.model()[0].running_mean.any()


def test_common_idioms_train_as_they_do_without_dp(open_lab):
    class Squeezing(Net):
        binary: bool = True

        def model(self):
            return nn.Linear(3, 1 if self.binary else 2)

        def predict(self, model, batch):
            return model(batch[0]), batch[1]

        def loss(self, model, batch):
            if self.binary:
                return nn.BCEWithLogitsLoss()(model(batch[0]).squeeze(), batch[1].float())
            return nn.functional.cross_entropy(model(batch[0]), batch[1][:, None].squeeze())

    class Proximal(Squeezing):
        def optimizer(self, model):
            self.anchor = model.weight.detach().clone()
            return super().optimizer(model)

        def loss(self, model, batch):
            return super().loss(model, batch) + 0.01 / self.round * (model.weight - self.anchor).square().sum()

    class Mapping(Logistic):
        def data(self, source):
            frame = source.frame()
            sex = frame["sex"].map({"F": 0, "M": 1}).astype(int)
            return np.column_stack([frame[["a", "b", "c"]], sex]), source.arrays("stage", "a")[1] > 0

    lab, frame = open_lab(approval=False), table(600, 0)
    frame.assign(sex=["F", "M"] * 300, stage=frame.y * np.tile([1, 2, 3], 200)).to_csv(
        lab.folder / "stages.csv", index=False
    )
    offer(lab.homes["lyon"].path, lab.folder / "stages.csv", "stages", "--categories", "stage=0,1,2,3")
    for plan in (Squeezing(), Squeezing(binary=False), Proximal(), Mapping()):
        options = {"epochs": 3, "holdout": 0.3, "dp": DP(noise=0.5, delta=1e-5)}
        (experiment := Experiment(plan, lab.connect().search("stages"), **options)).run(1)
        assert experiment.evaluate("auc").overall["auc"] > 0.85


def test_what_could_not_learn_one_patient_at_a_time_is_refused_with_its_remedy(cohort):
    class Standardising(Linear):
        def data(self, source):
            x, y = super().data(source).tensors
            return torch.utils.data.TensorDataset(x - x.mean(dim=0), y)

    class Scaling(Regression):
        def data(self, source):
            X, y = super().data(source)
            return X / X.std(axis=0), y

    class Balancing(Linear):
        def data(self, source):
            self.share = source.frame()["y"].mean()
            return super().data(source)

    class Jittered(Linear):
        def data(self, source):
            x, y = super().data(source).tensors
            return torch.utils.data.TensorDataset(x / x.std(dim=0) + torch.randn_like(x), y)

    class Unpacking(Linear):
        def loss(self, model, batch):
            return model(batch[0])[1].sum()

    class Cox(Linear):
        def loss(self, model, batch):
            risk = model(batch[0])[batch[1].argsort(descending=True), 0]
            return (risk.logcumsumexp(0) - risk).mean()

    class Remembering(Linear):
        def model(self):
            (model := super().model()).register_buffer("last", torch.zeros(3))
            return model

        def loss(self, model, batch):
            model.last.copy_(batch[0][0])
            return super().loss(model, batch)

    class Renormalising(Linear):
        def model(self):
            return nn.Embedding(5, 2, max_norm=1)

    class Nudging(Linear):
        def loss(self, model, batch):
            model.bias.data += batch[1].mean()
            return super().loss(model, batch)

    for plan, words in (
        (Renormalising(), "max_norm"),
        (Nudging(), "writes to bias"),
        (Remembering(), "writes to last"),
        (Net(), "BatchNorm1d.*GroupNorm"),
        (Standardising(), "needs the other rows"),
        (Scaling(), "needs the other rows"),
        (Balancing(), "self.share"),
        (Jittered(), "NaN or infinite"),
        (Unpacking(), "a batch of one row"),
        (Cox(), "only between rows"),
    ):
        with pytest.raises(PlanError, match=words):
            Experiment(plan, cohort, dp=DP(noise=1, delta=1e-5)).run(1)
    for wrong in ({"epsilon": 1}, {"noise": 1, "epsilon": 1, "rounds": 1}, {"noise": 0}, {"noise": 1, "clip": 1e-30}):
        pytest.raises(fedmq.ConfigError, DP, delta=1e-5, **wrong)
