"""A plan's own loaders, workers, generators and variables give the same result whatever a node did before."""

import copy
import multiprocessing
import os
import random
import tempfile
import time
from multiprocessing.pool import ThreadPool
from typing import Literal

import monai
import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader

import fedmq
from fedmq import Experiment, PlanError
from support import bits, table, until
from support.plans import Linear, flat, gradient

pytestmark = pytest.mark.slow
FRAME = table(101, 0)
WAYS = Literal["lazy", "list", "threads", "workers", "listed workers", "wrapped", "reversed", "filtered", "by hand"]


def time_first(rows):
    x, y = torch.utils.data.default_collate(rows)
    return x.T, y


class Loading(Linear):
    way: WAYS = "lazy"
    drop_last: bool = False

    def loader(self, dataset, batch_size, training):
        options = {"batch_size": batch_size, "drop_last": self.drop_last}
        if self.way == "threads":
            from monai.data import ThreadDataLoader  # It takes seconds to load.

            return ThreadDataLoader(dataset, buffer_size=5, **options)
        if self.way == "by hand":
            parts = torch.arange(len(dataset)).split(batch_size)
            return [dataset[part] for part in parts if len(part) == batch_size or not self.drop_last]
        if self.way == "filtered":
            return (one for one in DataLoader(dataset, batch_size) if len(one[0]) == batch_size or not self.drop_last)
        if self.way in ("wrapped", "reversed"):
            batches = list(DataLoader(ConcatDataset([dataset]) if self.way == "wrapped" else dataset, **options))
            return batches[::-1] if self.way == "reversed" else batches
        loader = DataLoader(dataset, collate_fn=time_first, num_workers=2 * ("workers" in self.way), **options)
        return list(loader) if "list" in self.way else loader

    def loss(self, model, batch):
        is_time_first = self.way in ("lazy", "list", "workers", "listed workers")
        return super().loss(model, (batch[0].T, batch[1]) if is_time_first else batch)


@pytest.mark.parametrize("way", WAYS.__args__)
def test_a_loss_does_not_depend_on_how_a_loader_reads_ahead_or_drops_a_batch(simulate, way):
    cohort = simulate({"lyon": FRAME}).search()
    for drop_last in (False, True):
        experiment = Experiment(Loading(way=way, drop_last=drop_last, lr=0.0), cohort, batch_size=12)
        w = flat(experiment.model())
        losses = (FRAME[["a", "b", "c"]] @ w[:3] + w[3] - FRAME.value) ** 2 / 2
        experiment.run(1)
        assert experiment.history.loss[0] == pytest.approx(losses[: 96 if drop_last else 101].mean())
        assert experiment.evaluate("loss", on=cohort).overall["loss"] == pytest.approx(losses.mean())
        np.testing.assert_allclose(experiment.gradients()["lyon"]["bias"], gradient(FRAME, w)[3])


def test_a_loader_that_draws_its_evaluation_rows_at_random_is_refused(simulate):
    class Drawing(Linear):
        def loader(self, dataset, batch_size, training):
            return DataLoader(dataset, batch_size, sampler=torch.utils.data.RandomSampler(dataset, replacement=True))

    cohort = simulate({"lyon": FRAME}).search()
    with pytest.raises(PlanError, match="each row once"):
        Experiment(Drawing(), cohort).evaluate(on=cohort)


def test_the_rows_that_workers_have_read_ahead_do_not_count_for_an_update(simulate):
    experiment = Experiment(Loading(way="workers"), simulate({"lyon": FRAME}).search(), steps=1, batch_size=4)
    with pytest.raises(fedmq.PolicyError, match="min_update_rows"):
        experiment.run(1)


def test_a_loader_that_numpy_shuffles_carries_on_in_the_next_round(simulate):
    class Permuting(Linear):
        def loader(self, dataset, batch_size, training):
            dataset.tensors = (torch.eye(101), dataset.tensors[1])
            next(iter(loader := DataLoader(dataset, batch_size, sampler=np.random.permutation(101).tolist())))
            return loader

        def model(self):
            return nn.Linear(101, 1)

        def loss(self, model, batch):
            return -model(batch[0]).sum()

    cohort = simulate({"lyon": FRAME}).search()
    experiment = Experiment(Permuting(lr=1.0), cohort, steps=2, batch_size=17)
    start = experiment.model().weight
    experiment.run(3)
    torch.testing.assert_close(experiment.model().weight - start, torch.ones(1, 101))
    assert experiment.evaluate(on=cohort).rows == {"lyon": 101}


class Noisy:
    """With a generator of every kind, none of which it has seeded."""

    def __init__(self, rows):
        self.rows, self.numpy, self.python = rows, np.random.default_rng(), random.Random()
        self.composed = monai.transforms.Compose([monai.transforms.RandGaussianNoise(prob=1.0)])
        self.bare = monai.transforms.RandShiftIntensity(0.1, prob=1.0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        draws = [self.numpy.random(), self.python.random(), np.random.default_rng().random(), torch.rand(()).item()]
        print("draws", *draws)
        return self.bare(self.composed(x)).double() + sum(draws), y


class Augmented(Linear):
    lr: float = 0.01
    workers: int = 0

    def data(self, source):
        with ThreadPool(2) as pool:
            return Noisy(pool.map(super().data(source).__getitem__, range(len(source))))

    def loader(self, dataset, batch_size, training):
        return DataLoader(
            dataset, batch_size, shuffle=training, num_workers=self.workers, persistent_workers=self.workers > 0
        )


def twice(simulate, tmp_path, plan, rounds=3, **options):
    """The same run in one worker, and in a new one for each round. Both measure between the rounds."""
    ends = []
    for name in ("one worker", "many workers"):
        cohort, figures = simulate({"lyon": FRAME}).search(), []
        for round in range(1, rounds + 1):
            cohort = simulate({"lyon": FRAME}).search() if name == "many workers" else cohort
            experiment = Experiment(plan, cohort, tmp_path / name, holdout=0.3, **options)
            experiment.run(round, progress=False)
            figures += [experiment.evaluate().overall, experiment.evaluate(on=cohort).overall]
        ends.append((bits(experiment.model()), figures))
    assert ends[0] == ends[1]
    return experiment


@pytest.mark.parametrize("workers", [0, 2])
def test_the_seed_reaches_every_generator_and_none_repeats_itself(simulate, tmp_path, capsys, workers):
    twice(simulate, tmp_path, Augmented(workers=workers), rounds=2, steps=3, batch_size=16)
    capsys.readouterr()
    for seed in (1, 2):
        Experiment(Augmented(workers=workers), simulate({"lyon": FRAME}).search(), epochs=2, seed=seed).run(2)
    draws = [word for word in capsys.readouterr().out.split() if word.startswith("0.") and len(word) > 12]
    assert len(draws) > 2000 and len(set(draws)) > len(draws) - 3


CALLS = 0


class Ticking(nn.Linear):
    def __init__(self):
        super().__init__(3, 1, dtype=torch.float64)
        self.calls = 0
        self.register_buffer("ticks", torch.zeros(()), persistent=False)

    def forward(self, x):
        vars(self)["calls"] += 1  # unseen in the plan's text, as in a library's layer
        self.ticks.add_(1)
        return super().forward(x) + 0.01 * (self.calls + self.ticks)


class Scaled:
    def __init__(self, rows, settings):
        self.rows, self.settings, self.shift, self.epoch = rows, settings, settings.get("shift"), 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index][0] * self.settings["scale"] + self.shift + self.epoch / 9, self.rows[index][1]


class Remembering(Linear):
    losses = []

    def model(self):
        return Ticking()

    def data(self, source):
        self.settings, self.centre = {"scale": 1.0, "shift": torch.zeros(())}, torch.zeros(())
        self.rows = Scaled(super().data(source), self.settings)
        return self.rows

    def optimizer(self, model):
        self.settings["scale"] *= 0.9
        self.settings["shift"].add_(0.1)
        self.rows.epoch += 1
        self.before_last, self.last = getattr(self, "last", None), copy.deepcopy(model)
        model.register_forward_hook(lambda layer, inputs, output: output * 0.9)
        return super().optimizer(model)

    def loss(self, model, batch):
        global CALLS
        CALLS += 1
        self.steps = getattr(self, "steps", 0) + 1
        loss = super().loss(model, batch)
        self.losses.append(loss.item())
        self.centre += 0.01
        if getattr(self, "before_last", None):
            loss = loss + (model.weight - self.before_last.weight.detach()).square().sum()
        return loss * (1 + self.centre + 0.01 * (CALLS + self.steps + np.mean(self.losses)))

    def metrics(self, model, batches):
        counts = {"steps": self.steps, "calls": CALLS, "losses": len(self.losses), "layer": model.calls}
        return {name: (count, 1) for name, count in counts.items()}


def test_a_plans_variables_last_always_and_a_layers_never(simulate, tmp_path):
    experiment = twice(simulate, tmp_path, Remembering(), steps=2)
    found = experiment.evaluate("steps", "calls", "losses", "layer").overall
    assert found == {"steps": 6, "calls": 6, "losses": 6, "layer": 0}


class WarmingUp(nn.Linear):
    def __init__(self, kind):
        super().__init__(3, 1, dtype=torch.float64)
        self.kind, self.count, self.mean, self.unread, self.penalty = kind, 0, torch.zeros(()), 0, 0
        self.register_buffer("stored", torch.tensor(0.0))
        self.register_buffer("unstored", torch.tensor(0.0), persistent=False)
        self.total = torch.ones(())
        self.total *= 0.5

    def forward(self, x):
        self.total.zero_()
        self.total += 2
        self.unread += 1
        self.stored += 1
        self.penalty = 0
        self.penalty += 0.1
        if self.kind == "count":
            self.count += 1
        if self.kind == "mean":
            self.mean = (0.9 * self.mean + 0.1).detach()
        if self.kind == "unstored":
            self.unstored += 1
        return super().forward(x) + 0.01 * (self.count + self.mean + self.unstored + self.stored + self.penalty)


class Warming(Linear):
    kind: str = ""

    def model(self):
        return WarmingUp(self.kind)


@pytest.mark.parametrize("kind", ["count", "mean", "unstored"])
def test_a_layers_counter_that_would_begin_anew_is_refused(cohort, kind):
    run = Experiment(Warming(kind=kind), cohort, steps=2).run
    pytest.raises(PlanError, run, 1).match(f"WarmingUp.{kind} builds on its last value")


def test_a_counter_in_a_buffer_lasts_and_one_that_is_unread_or_reset_is_harmless(cohort):
    experiment = Experiment(Warming(), cohort, steps=2)
    experiment.run(3)
    assert experiment.model().stored == 6


class Lazy:
    """It opens a file and reads its rows on first use."""

    def __init__(self, rows):
        self.source, self.is_loaded, self.rows, self.file = rows, False, None, None

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        self.file = self.file or tempfile.TemporaryFile()  # noqa: SIM115
        if not self.is_loaded:
            self.is_loaded, self.rows = True, list(self.source)
        return self.rows[index]


def test_a_dataset_that_loads_on_first_use_outlasts_a_restart(simulate, tmp_path):
    class LoadingLate(Linear):
        def data(self, source):
            return Lazy(super().data(source))

    twice(simulate, tmp_path, LoadingLate(), rounds=2)


def test_with_dp_a_librarys_own_generator_does_not_follow_the_seed(simulate, capsys):
    class Private(Linear):
        def data(self, source):
            return source.tensors("value", ["a", "b", "c"])

        def model(self):
            self.shift = monai.transforms.RandShiftIntensity(1.0, prob=1.0)
            return nn.Linear(3, 1)

        def optimizer(self, model):
            print("draw", self.shift.R.random())
            return super().optimizer(model)

    cohort = simulate({"lyon": FRAME}).search()
    for _ in range(2):
        Experiment(Private(), cohort, steps=1, dp=fedmq.DP(noise=1, delta=1e-5)).run(1, progress=False)
    draws = [line for line in capsys.readouterr().out.splitlines() if line.startswith("[lyon] draw")]
    assert len(draws) >= 2 and len(set(draws)) == len(draws)


def test_a_variable_that_cannot_last_is_named(simulate):
    class Iterating(Linear):
        def loss(self, model, batch):
            self.numbers = (number for number in range(3))
            return super().loss(model, batch)

    with pytest.raises(PlanError, match="self.numbers must last"):
        Experiment(Iterating(), simulate({"lyon": FRAME}).search()).run(1)


def test_a_process_that_a_plan_leaves_behind_ends_with_the_job(simulate):
    class Leaving(Linear):
        def optimizer(self, model):
            child = multiprocessing.Process(target=time.sleep, args=[600])
            child.start()
            model.bias.data.fill_(child.pid)
            return super().optimizer(model)

    experiment = Experiment(Leaving(lr=0.0), simulate({"lyon": FRAME}).search())
    experiment.run(1)
    pid = int(experiment.model().bias.item())

    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert pid != os.getpid() and until(has_ended)


class Failing(Scaled):
    def __getitem__(self, index):
        return self.settings[f"patient {self.rows[index][1]}"]


def test_an_error_in_a_loaders_worker_has_its_type_the_plans_lines_and_no_data(open_lab):
    class Broken(Loading):
        def data(self, source):
            return Failing(Linear.data(self, source), {})

    with pytest.raises(PlanError, match=r"KeyError at its line \d+, in __getitem__:\n +return self.settings") as raised:
        Experiment(Broken(way="workers"), open_lab(approval=False).cohort()).run(1)
    assert "cohort.mock()" in str(raised.value) and "'patient " not in str(raised.value)
