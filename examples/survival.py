"""A deep Cox model (DeepSurv, Katzman et al. 2018), measured with a C-index of the plan's own.

The patients are synthetic. Their risk is not linear in their features, and each site has another baseline hazard.
Patients are only ever compared with others of their own site, so this is a Cox model stratified by site.
"""

import numpy as np
import pandas as pd
import torch
from torch import nn

import fedmq


class DeepCox(fedmq.TorchPlan):
    def model(self):
        return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1, bias=False), nn.Flatten(0))

    def data(self, source):
        return source.tensors(target=["time", "event"])

    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=self.lr)

    def loss(self, model, batch):
        """The negative log partial likelihood within the batch, with Breslow's handling of ties."""
        risk, (time, event) = model(batch[0]), batch[1].T
        at_risk = risk.expand(len(risk), -1).masked_fill(time[None] < time[:, None], -torch.inf)
        return ((at_risk.logsumexp(1) - risk) * event).sum() / event.sum().clamp(min=1)

    def metrics(self, model, batches):
        """Harrell's C: of the pairs in which we know who had the event first, the share that the model orders so."""
        features, outcomes = map(torch.cat, zip(*batches, strict=True))
        risk, (time, event) = model(features), outcomes.T
        comparable = (time[:, None] < time[None]) & (event[:, None] == 1)
        agreement = ((risk[:, None] - risk[None]).sign() + 1) / 2
        return {"c_index": (agreement[comparable].sum(), comparable.sum())}


def patients(count, baseline, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 4))
    survival = rng.exponential(1 / (baseline * np.exp(x[:, 0] ** 2 - x[:, 1] * x[:, 2])))
    followed = rng.uniform(0, 4, count)
    table = pd.DataFrame(x, columns=["pressure", "dose", "marker", "noise"])
    return table.assign(time=np.minimum(survival, followed), event=(survival <= followed).astype(int))


sites = {"north": patients(600, 0.2, 1), "south": patients(400, 0.5, 2), "west": patients(250, 1.0, 3)}
with fedmq.simulate(sites) as federation:
    experiment = fedmq.Experiment(
        DeepCox(), federation.search("data"), batch_size=64, holdout=0.25, keep_best="c_index"
    )
    experiment.run(rounds=20)
    print(experiment.evaluate("c_index", round="best"))
