"""Train a model with Adam through pointers, on two hospitals' rows in turn, and compare it with plain torch.

    python examples/pointers.py

The rows never leave their nodes. What was learned from them is private too, so each owner releases the weights and
Adam's state before they go on to the next hospital. Here the nodes are simulated. On real ones, call
`train(federation.search(...))`: it waits while each owner decides, in the console or with `fedmq node release`.
"""

import torch
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedmq

CLASSES = ["benign", "malignant"]
FEATURES = sorted(load_breast_cancer().feature_names)
EPOCHS, BATCH_SIZE, SEED = 2, 32, 0


def hospitals():
    """Two tables whose columns are in different orders, and some patients that neither has."""
    features, benign = load_breast_cancer(return_X_y=True, as_frame=True)
    table = ((features - features.mean()) / features.std()).assign(diagnosis=benign.map({0: "malignant", 1: "benign"}))
    table = table.sample(frac=1, random_state=0)
    return {"lyon": table[:200], "nice": table[200:400][table.columns[::-1]]}, table[400:]


def network():
    torch.manual_seed(SEED)
    return nn.Sequential(nn.Linear(len(FEATURES), 16), nn.ReLU(), nn.Linear(16, len(CLASSES)))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def step(model, optimizer, x, y):
    """The same lines serve tensors and pointers."""
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def train(cohort, owner=lambda node, number: print(f"Release {number} awaits the owner of {node.name}.")):
    loader = cohort.loader("diagnosis", FEATURES, CLASSES, batch_size=BATCH_SIZE, shuffle=True, seed=SEED)
    model = network()
    moments = adam(model).state_dict()
    for _ in range(EPOCHS):
        for batches in loader.loaders.values():
            node = batches.dataset.location
            remote = node.put(model)
            optimizer = adam(remote)
            optimizer.load_state_dict(moments)
            for x, y in batches:
                with node.batch():
                    step(remote, optimizer, x, y)
            asked = node.put([remote, optimizer.state_dict()]).request("to go on training at the next hospital")
            owner(node, asked)
            weights, moments = asked.get(timeout=86_400)
            model.load_state_dict(weights)
    return model


def tensors(table):
    labels = table["diagnosis"].map(CLASSES.index)
    return torch.tensor(table[FEATURES].to_numpy(), dtype=torch.float32), torch.tensor(labels.to_numpy())


def train_in_one_place(tables):
    loaders = [
        DataLoader(TensorDataset(*tensors(table)), BATCH_SIZE, True, generator=torch.Generator().manual_seed(SEED))
        for table in tables.values()
    ]
    model = network()
    optimizer = adam(model)
    for _ in range(EPOCHS):
        for batches in loaders:
            for x, y in batches:
                step(model, optimizer, x, y)
    return model


if __name__ == "__main__":
    tables, unseen = hospitals()
    with fedmq.simulate(tables) as federation:
        model = train(federation.search(), owner=lambda node, number: node.release(number))

    pairs = zip(model.parameters(), train_in_one_place(tables).parameters(), strict=True)
    print(f"Largest difference from plain torch: {max((ours - plain).abs().max() for ours, plain in pairs):.2g}")
    x, y = tensors(unseen)
    print(f"Accuracy on unseen patients: {(model(x).argmax(1) == y).float().mean():.3f}")
