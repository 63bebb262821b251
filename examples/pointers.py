"""Train a model through pointers on data that stays on its node, and get the weights by the owner's release.

    python examples/pointers.py

A VirtualNode stands in for the hospital. With a real one, `lyon` is `federation["lyon"]`, and its owner decides with
`fedmq node release list` and `fedmq node release approve ID`.
"""

import torch
from sklearn.datasets import load_breast_cancer
from torch import nn

import fedmq

features, benign = load_breast_cancer(return_X_y=True, as_frame=True)
table = ((features - features.mean()) / features.std()).assign(benign=benign).sample(frac=1, random_state=0)
lyon = fedmq.VirtualNode("lyon", datasets={"breast": table[:400]})

local = nn.Sequential(nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 2))
model = lyon.put(local)
for _ in range(3):
    for x, y in lyon.dataset("breast", target="benign").loader(batch_size=32, shuffle=True):
        with lyon.batch():
            model.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad

try:
    model.get()
except fedmq.GetNotPermittedError as refusal:
    print(refusal)

number = model.request("weights of the screening model, for the study's report")
print(f"The owner sees the weights and the {len(lyon.releases[number].operations)} operations behind them.")
lyon.release(number)
local.load_state_dict(model.get())

unseen = torch.tensor(table[400:].to_numpy(), dtype=torch.float32)
print(f"Accuracy on unseen patients: {(local(unseen[:, :-1]).argmax(1) == unseen[:, -1]).float().mean():.3f}")
