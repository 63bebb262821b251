"""How far one patient moves a node's sum of clipped gradients, measured on generated plans and neighbouring tables.

The sum is taken as a worker takes it, from the table through the split and the plan's `data`, just before the noise.
"""

from typing import Literal

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus import GradSampleModule
from scipy import sparse
from sklearn.linear_model import SGDClassifier, SGDRegressor
from torch import nn
from torch.nn import functional

import fedmq
from fedmq.node.governance import registration
from fedmq.node.state.reading import Reading
from fedmq.node.training.patients import PrivateData
from fedmq.node.training.sklearn_trainer import SklearnTrainer
from fedmq.node.training.torch_trainer import TorchTrainer
from fedmq.shared.data.split import split
from fedmq.shared.privacy.dp import clipping
from fedmq.shared.serde.messages import Labels, Setup, WorkerConfig

pytestmark = pytest.mark.slow

FEATURES = ["a", "b", "c", "d"]
CLASS_WEIGHTS = torch.tensor([1.0, 50.0, 3.0])


class Sequential(nn.Module):
    """Reads the four features as a sequence, with a position embedding that is broadcast over the batch."""

    def __init__(self, body):
        super().__init__()
        self.position, self.body, self.head = nn.Parameter(torch.randn(1, 4, 4)), body, nn.Linear(4, 3)

    def forward(self, x):
        states = self.body(x[:, :, None] + self.position)
        return self.head((states[0] if isinstance(states, tuple) else states).mean(dim=1))


class Centring(nn.Module):
    def forward(self, x):
        return x - 0.5 * x.mean(dim=0)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(4))
        self.last, self.mean, self.history = 0, torch.zeros(4), []

    def forward(self, x):
        self.seen += x.detach().sum(dim=0)
        shifted, self.last = x + self.seen + self.last, x.detach().mean()
        self.history.append(x.detach().mean())
        return shifted + self.mean.lerp_(x.detach().mean(dim=0), 0.5) + self.history[0]


class Binned(nn.Module):
    def forward(self, x):
        return x.abs().clamp(max=4).long()


MODELS = {
    "linear": lambda: nn.Linear(4, 3),
    "mlp": lambda: nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.ReLU(inplace=True), nn.Linear(5, 3)),
    "cnn": lambda: nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 3, 4), nn.Flatten(), nn.Tanh()),
    "embedding": lambda: nn.Sequential(Binned(), nn.Embedding(5, 2, padding_idx=0), nn.Flatten(), nn.Linear(8, 3)),
    "lstm": lambda: Sequential(nn.LSTM(4, 4, batch_first=True)),
    "transformer": lambda: Sequential(nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)),
    "attending to the batch": lambda: Sequential(nn.TransformerEncoderLayer(4, 2, 8, dropout=0)),
    "centring": lambda: nn.Sequential(nn.Linear(4, 4), Centring(), nn.Linear(4, 3)),
    "remembering": lambda: nn.Sequential(Remembering(), nn.Linear(4, 3)),
}


def reseeding(scores, y):
    torch.manual_seed(0)
    return functional.cross_entropy(functional.dropout(scores), y)


def with_own_generator(scores, y):
    return functional.cross_entropy(scores + torch.randn(scores.shape, generator=torch.Generator().manual_seed(0)), y)


LOSSES = {
    "mean": functional.cross_entropy,
    "sum": lambda scores, y: functional.cross_entropy(scores, y, reduction="sum"),
    "class weights": nn.CrossEntropyLoss(CLASS_WEIGHTS),
    "weights from the batch": lambda scores, y: functional.cross_entropy(scores, y, 1 / (1 + y.bincount(minlength=3))),
    "root mean square": lambda scores, y: (scores[:, 0] - y).square().mean().sqrt(),
    "worst row": lambda scores, y: functional.cross_entropy(scores, y, reduction="none").max(),
    "pairs": lambda scores, y: (scores[:, None, 0] - 2 * scores[None, :, 1] - y).square().mean(),
    "branching": lambda scores, y: scores.sum() if y[0] == 2 else functional.cross_entropy(scores, y),
    "overflowing": lambda scores, y: (scores * 1e4).exp().mean(),
    "reseeding": reseeding,
    "own generator": with_own_generator,
}


class Generated(fedmq.TorchPlan):
    layers: str = "linear"
    objective: str = "mean"
    rows: Literal["as they are", "centred", "doubled", "some"] = "as they are"

    def model(self):
        return MODELS[self.layers]()

    def data(self, source):
        x, y = source.tensors("y", FEATURES).tensors
        if self.rows == "doubled":
            x, y = x.repeat(2, 1), y.repeat(2)
        kept = x[:, 0] > (0 if self.rows == "some" else -np.inf)
        return torch.utils.data.TensorDataset((x - x.mean() if self.rows == "centred" else x)[kept], y[kept])

    def loss(self, model, batch):
        return LOSSES[self.objective](model(batch[0]), batch[1])


class Estimator(fedmq.SklearnPlan):
    objective: str = "log_loss"
    intercept: bool = True
    is_sparse: bool = False

    def model(self):
        if self.objective in ("squared_error", "huber"):
            return SGDRegressor(loss=self.objective, fit_intercept=self.intercept)
        return SGDClassifier(loss=self.objective, fit_intercept=self.intercept, class_weight={0: 1, 1: 50, 2: 3})

    def data(self, source):
        X, y = source.arrays("y", FEATURES)
        return sparse.csr_array(X - X.mean()) if self.is_sparse else X, y


def visits(patients, most, seed, scale=1.0):
    rng = np.random.default_rng(seed)
    who = np.repeat(patients, rng.integers(1, most + 1, len(patients)))
    frame = pd.DataFrame(scale * rng.normal(size=(len(who), 4)), columns=FEATURES)
    return frame.assign(y=rng.integers(3, size=len(who)), who=who)


def trainer_for(plan, setup):
    if plan.framework == "torch":
        return TorchTrainer(plan, setup, WorkerConfig("node", "", None, "cpu", 1, False, 0, 0))
    trainer = SklearnTrainer(plan, setup)
    shape = (3, 4) if trainer.has_classes else (4,)
    start = {"coef_": np.random.default_rng(0).normal(size=shape), "intercept_": np.zeros(shape[:-1] or 1)}
    trainer.load(setup.labels, start, {}, {})
    return trainer


def clipped_sum(plan, frame, clip, holdout=0.0, by_patient=True):
    reading = Reading("who" if by_patient else None, categories={"y": ["0", "1", "2"]})
    table, _ = registration.read(frame, reading)
    labels = Labels({}, (0, 1, 2), 4) if plan.framework == "sklearn" else Labels()
    setup = Setup("", plan.framework, {}, labels=labels, private=True)
    trainer = trainer_for(plan, setup)
    patients = PrivateData(table, setup, plan, trainer, budgeted=False).of(split(table, holdout, None).training)
    with trainer.training(trainer.optimizers()):
        every = np.arange(len(patients))
        sums = trainer.clipped_gradients(patients.dataset, every, patients.numbers, clip, patients.on_error)
    return np.concatenate([part.ravel() for part in sums.values()]).astype(np.float64)


@st.composite
def neighbours(draw):
    """A table, and the same with one more patient, whose rows stand anywhere in it and may be far from the others."""
    by_patient, seed = draw(st.booleans()), draw(st.integers(0, 1000))
    table = visits(np.arange(1, draw(st.integers(3, 9))) * 2, 3 if by_patient else 1, seed)
    newcomer = visits([draw(st.integers(0, 9)) * 2 + 1], 20 if by_patient else 1, seed + 1, draw(SCALES))
    return table, pd.concat([table, newcomer]).sample(frac=1, random_state=seed), by_patient


SCALES, CLIPS, HOLDOUTS = st.sampled_from([1, 30, 1e18]), st.sampled_from([1e-9, 0.1, 5]), st.sampled_from([0, 0.3])
TORCH_PLANS = st.builds(
    Generated,
    layers=st.sampled_from(list(MODELS)),
    objective=st.sampled_from(list(LOSSES)),
    rows=st.sampled_from(["as they are", "centred", "doubled", "some"]),
)
ESTIMATORS = st.builds(
    Estimator,
    objective=st.sampled_from(["log_loss", "hinge", "squared_hinge", "squared_error", "huber"]),
    intercept=st.booleans(),
    is_sparse=st.booleans(),
)


@pytest.mark.parametrize("plans", [TORCH_PLANS, ESTIMATORS], ids=["torch", "scikit-learn"])
@settings(max_examples=300)
@given(st.data(), neighbours(), CLIPS, HOLDOUTS)
def test_one_patient_moves_the_sum_by_at_most_the_clip(plans, data, tables, clip, holdout):
    plan, (*frames, by_patient) = data.draw(plans), tables
    without, with_one = (clipped_sum(plan, frame, clip, holdout, by_patient) for frame in frames)
    assert np.linalg.norm(with_one - without) <= clip * 1.001


def oracle(plan, frame, clip, loss):
    """Plain autograd, patient by patient."""
    torch.manual_seed(0)
    model, total = trainer_for(plan, Setup("", "torch", {}))._model, 0
    for _, rows in frame.groupby("who"):
        x, y = torch.tensor(rows[FEATURES].to_numpy(), dtype=torch.float32), torch.tensor(rows["y"].to_numpy())
        gradient = torch.cat(
            [part.ravel() for part in torch.autograd.grad(loss(model(x), y), list(model.parameters()))]
        )
        total += gradient * min(1, clip / gradient.norm())
    return total.numpy()


@pytest.mark.parametrize("layers", ["mlp", "cnn", "embedding", "lstm", "transformer"])
def test_the_sum_is_that_of_plain_autograd_with_class_weights_in_force(layers):
    plan, frame = Generated(layers=layers, objective="class weights"), visits(np.arange(12), 6, 0)
    expected = oracle(plan, frame, 60, nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction="sum"))
    np.testing.assert_allclose(clipped_sum(plan, frame, 60), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_the_sum_is_that_of_opacus():
    plan, frame = Generated(layers="cnn"), visits(np.arange(40), 1, 0)
    model = GradSampleModule(trainer_for(plan, Setup("", "torch", {}))._model)
    x, y = torch.tensor(frame[FEATURES].to_numpy(), dtype=torch.float32), torch.tensor(frame["y"].to_numpy())
    functional.cross_entropy(model(x), y).backward()
    each = torch.cat([parameter.grad_sample.flatten(1) for parameter in model.parameters()], dim=1)
    expected = (each * (1 / each.norm(dim=1, keepdim=True)).clamp(max=1)).sum(dim=0)
    np.testing.assert_allclose(clipped_sum(plan, frame, 1), expected, atol=1e-5)


def test_a_linear_models_sum_is_that_of_its_formula():
    frame, w = visits(np.arange(12), 6, 0), np.append(np.random.default_rng(0).normal(size=4), 0)
    x = np.column_stack([frame[FEATURES], np.ones(len(frame))])
    each = pd.DataFrame(x * (x @ w - frame["y"].to_numpy())[:, None]).groupby(frame["who"].to_numpy()).sum().to_numpy()
    expected = (each * np.minimum(1, 5 / np.linalg.norm(each, axis=1, keepdims=True))).sum(axis=0)
    np.testing.assert_allclose(clipped_sum(Estimator(objective="squared_error"), frame, 5), expected)


@given(st.lists(st.integers(1, 9), max_size=8), st.integers(1, 30))
def test_a_patient_is_clipped_whole_however_little_memory_there_is(sizes, elements):
    patients = np.repeat(np.arange(len(sizes)), sizes).astype(int)
    rows = torch.from_numpy(np.random.default_rng(0).normal(size=(len(patients), 2)))
    each = [rows[patients == number].sum(dim=0) for number in range(len(sizes))]
    expected = sum((one / max(1, one.norm()) for one in each), torch.zeros(2).double())
    arguments = ({"w": expected}, lambda chosen: {"w": rows[chosen]}, np.arange(len(rows)), patients)
    torch.testing.assert_close(clipping.clipped_sum(*arguments, clip=1, most_elements=elements)["w"], expected)


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.generator = nn.Parameter(torch.zeros(40)), torch.Generator().manual_seed(0)

    def forward(self, x):
        return self.weight * torch.rand(len(x), 40, generator=self.generator)


class WithOwnGenerators(Generated):
    jitter = np.random.default_rng(0)
    in_data: bool = False

    def model(self):
        return Masking()

    def data(self, source):
        return torch.utils.data.TensorDataset(torch.from_numpy(self.jitter.random((len(source), 40))))

    def loss(self, model, batch):
        return (model.weight * batch[0] if self.in_data else model(batch[0])).sum()


@pytest.mark.parametrize("in_data", [False, True])
def test_a_generator_that_a_plan_keeps_does_not_follow_the_rows_positions(in_data, monkeypatch):
    frame, sums = visits(np.arange(50), 1, 0), []
    for _ in range(2):
        monkeypatch.setattr(WithOwnGenerators, "jitter", np.random.default_rng(0))
        sums.append(clipped_sum(WithOwnGenerators(in_data=in_data), frame, 100))
    assert not np.allclose(*sums)
    assert np.std(sums) < 4  # Had all 50 rows the same draws, it would be 14.


def test_a_secret_seed_fills_all_of_torchs_generator():
    trainer = trainer_for(Generated(), Setup("", "torch", {}))
    trainer.seed_secretly()
    secret, seed = torch.rand(700), torch.initial_seed()
    torch.manual_seed(seed)
    assert (secret != torch.rand(700)).all()
    assert abs(secret.mean() - 0.5) < 0.08
