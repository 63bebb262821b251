"""Plans that several test modules train, and the NumPy that they are compared with."""

import numpy as np
import torch
from sklearn.linear_model import SGDClassifier, SGDRegressor
from torch import nn

import fedmq
from support import FEATURES


class Linear(fedmq.TorchPlan):
    """Least squares in double precision, so that an oracle can be met to many digits."""

    lr: float = 0.1

    def model(self):
        return nn.Linear(3, 1).double()

    def data(self, source):
        x, y = source.arrays("value", FEATURES)
        return torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))

    def loss(self, model, batch):
        return ((model(batch[0])[:, 0] - batch[1]) ** 2).mean() / 2


def design(frame):
    return np.column_stack([frame[FEATURES], np.ones(len(frame))]), frame["value"].to_numpy(np.float64)


def gradient(frame, w):
    x, y = design(frame)
    return x.T @ (x @ w - y) / len(y)


def flat(model):
    return np.concatenate([model.weight.detach().numpy().ravel(), model.bias.detach().numpy()])


class Net(fedmq.TorchPlan):
    """With every kind of state that a restart could lose: statistics, momentum, a schedule, random draws."""

    lr: float = 0.05
    hidden: int = 8

    def model(self):
        layers = [nn.Linear(3, self.hidden), nn.BatchNorm1d(self.hidden), nn.ReLU(), nn.Dropout(0.2)]
        return nn.Sequential(*layers, nn.Linear(self.hidden, 2))

    def data(self, source):
        return source.tensors("y", FEATURES)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def optimizer(self, model):
        optimizer = torch.optim.SGD(model.parameters(), lr=self.lr, momentum=0.9)
        return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)


class Logistic(fedmq.SklearnPlan):
    target: str = "y"

    def model(self):
        return SGDClassifier(loss="log_loss", learning_rate="constant", eta0=0.5, penalty=None)

    def data(self, source):
        return source.arrays(self.target, FEATURES)


class Regression(fedmq.SklearnPlan):
    def model(self):
        return SGDRegressor(learning_rate="constant", eta0=0.1, penalty=None)

    def data(self, source):
        return source.arrays("value", ["a", "b", "c"])
