"""Rows from several nodes have one order of columns and one numbering of labels, or are refused."""

import runpy
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import fedmq
from fedmq import ConfigError, DataError, PolicyError, simulation
from support import ROOT

LYON = pd.DataFrame({"age": np.arange(12.0), "size": np.arange(12.0) + 100, "kind": ["benign", "malignant"] * 6})
NICE = pd.DataFrame({"kind": ["Malignant"] * 10, "Size": np.arange(10.0) + 200, "age": np.arange(10.0) + 50})


def released(pointer):
    asked = pointer.request("a test")
    pointer.location.release(asked)
    return asked.get()


def test_a_cohorts_loader_has_one_order_and_one_numbering(simulate):
    cohort = simulate(
        {"lyon": LYON, "nice": NICE, "oslo": NICE.assign(extra=1, kind=["benign"] * 9 + ["rare"])}
    ).search()
    loader = cohort.without("oslo").loader("kind", batch_size=8)
    assert (len(loader), loader.columns, [label.lower() for label in loader.classes]) == (
        4,
        ["age", "size"],
        ["benign", "malignant"],
    )
    batches = list(loader)
    assert [x.location.name for x, _ in batches] == ["lyon", "lyon", "nice", "nice"]
    x, y = (torch.cat([released(batch[at]) for batch in batches]) for at in (0, 1))
    assert x.tolist() == [*LYON[["age", "size"]].to_numpy().tolist(), *NICE[["age", "Size"]].to_numpy().tolist()]
    assert y.tolist() == [0, 1] * 6 + [1] * 10
    pytest.raises(DataError, cohort.loader, "kind").match("'extra' is a feature on only one.*features=")
    pytest.raises(PolicyError, cohort.loader, "kind", ["age"]).match("too rare.*classes=")
    pytest.raises(ConfigError, cohort.where("age > 3").loader).match("whole datasets")
    assert len(cohort.loader("kind", ["age"], ["rare", "benign", "malignant"])) == 32


def test_two_nodes_may_not_each_choose_their_own_numbers_or_order():
    lyon, nice = (fedmq.VirtualNode(name, datasets={"data": rows}) for name, rows in (("lyon", LYON), ("nice", NICE)))
    classes = ["benign", "malignant"]
    assert released(lyon.dataset("data", "kind")[1][1]) == 1
    pytest.raises(DataError, nice.dataset("data", "kind", ["age", "size"]).__getitem__, 0).match("same `classes=")
    pytest.raises(DataError, nice.dataset("data", "kind", classes=classes).__getitem__, 0).match("same `features=")
    x, y = nice.dataset("data", "kind", ["age", "size"], classes)[0]
    assert (released(x).tolist(), released(y)) == ([50, 200], 1)


@pytest.mark.parametrize(("target", "classes"), [("kind", ["benign", "other"]), ("age", range(11)), ("gappy", None)])
def test_only_the_owner_learns_of_a_label_that_has_no_number(target, classes):
    node = fedmq.VirtualNode("paris", datasets={"data": LYON.assign(gappy=["a"] * 11 + [None])})
    dataset = node.dataset("data", target, classes=classes)
    sound, unsound = (node.releases[dataset[rows][1].sum().request("a test")] for rows in ([0, 2], [0, 11]))
    assert not sound.poisoned and unsound.poisoned and "not among the `classes`" in unsound.value


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"target": "kinds"}, "no column 'kinds'"),
        ({"features": ["age", "weight"]}, "no column 'weight'"),
        ({"features": ["age", "kind"]}, "is text"),
        ({"target": "age", "features": ["age"]}, "is the target"),
        ({"features": ["age", "Age"]}, "only once"),
        ({"features": []}, "one column or more"),
        ({"features": {"age", "size"}}, "must be a list"),
        ({"classes": ["benign"]}, "labels of the `target`"),
        ({"target": "kind", "classes": [0, 1]}, "must be text"),
        ({"target": "kind", "classes": ["benign", "benign"]}, "only once"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_at_once(arguments, problem):
    with pytest.raises((ConfigError, DataError), match=problem):
        fedmq.VirtualNode("paris", datasets={"data": LYON}).dataset("data", **arguments)


def test_without_a_seed_a_shuffled_order_follows_torchs():
    loader = fedmq.VirtualNode("paris", datasets={"data": LYON}).dataset("data").loader(12, shuffle=True)
    pytest.raises(ConfigError, list, torch.utils.data.DataLoader(loader.dataset, 2)).match("dataset.loader")
    orders = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        with fedmq.scope(device="meta"):
            [batch] = loader
        orders.append(released(batch)[:, 0].tolist())
    assert orders[0] == orders[1] != orders[2] and sorted(orders[2]) == list(range(12))


@pytest.mark.rabbitmq
def test_the_example_equals_plain_torch_on_real_nodes(broker_url, tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "pointers.py"))
    tables, _ = example["hospitals"]()
    with simulation.over_rabbitmq(ExitStack(), *simulation.enrol(tmp_path, tables, None), broker_url, 0) as federation:
        model = example["train"](federation.search(), owner=lambda node, number: node.release(number))
    assert_close(model.state_dict(), example["train_in_one_place"](tables).state_dict())
