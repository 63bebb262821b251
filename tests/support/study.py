"""The study that the fault tests disturb. Any state that went missing, on either side, would show in its bits.

As a script: python -m support.study HOME DIRECTORY ROUNDS PLAN_FIELDS_AS_JSON
"""

import json
import sys
import time

import torch

import fedmq
from support import bits
from support.plans import Net


class Stateful(Net):
    """`ballast` weights make the model travel in chunks. Round `slow_round` takes `pause` seconds longer."""

    ballast: int = 400_000
    slow_round: int = -1
    pause: float = 0.0

    def model(self):
        model = super().model()
        model.ballast = torch.nn.Parameter(torch.randn(self.ballast))
        return model

    def loss(self, model, batch):
        return super().loss(model, batch) + model.ballast.square().mean() * batch[0].square().mean()

    def optimizer(self, model):
        def begin(*_):
            once.remove()
            print(f"training round {self.round}.")
            time.sleep(self.pause * (self.round == self.slow_round))

        once = model.register_forward_pre_hook(begin)  # The researcher builds an optimizer too, but never trains.
        return super().optimizer(model)


def experiment(cohort, directory, options=(), **fields):
    settings = {"steps": 2, "batch_size": 16, "scaffold": True, "server_optimizer": fedmq.optim.FedAvgM(1.0, 0.5)}
    return fedmq.Experiment(Stateful(**fields), cohort, directory, **settings | dict(options))


if __name__ == "__main__":
    home, directory, rounds, fields = sys.argv[1:]
    with fedmq.connect(home) as federation:
        study = experiment(federation.search("heart", nodes=["lyon", "nice"]), directory, **json.loads(fields))
        print("started", flush=True)
        study.run(int(rounds))
        print("bits", bits(study.model()))
