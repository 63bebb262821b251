"""Local training against hand-written loops: fedmq's options, a plan's own steps, and other libraries' trainers."""

import lightning
import numpy as np
import pytest
import torch
import transformers
from torch import nn

import fedmq
from fedmq import ConfigError, Experiment, PlanError
from support import FEATURES, bits, hospitals, table
from support.plans import Linear, Logistic, flat

pytestmark = pytest.mark.slow
FRAME = table(100, 0)
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")),
]


@pytest.fixture
def alone(simulate):
    return simulate({"lyon": FRAME}).search()


class InOrder(fedmq.TorchPlan):
    def model(self):
        return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))

    def data(self, source):
        return source.tensors("y", FEATURES)

    def loader(self, dataset, batch_size, training):
        return torch.utils.data.DataLoader(dataset, batch_size)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)


def by_hand(model, epochs, size, accumulate=1, clip_norm=None, precision=None, device="cpu"):
    x, y = torch.tensor(FRAME[FEATURES].to_numpy(), device=device).float(), torch.tensor(FRAME.y, device=device)
    optimizer = InOrder().optimizer(model.to(device).train())
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    for _ in range(epochs):
        for rows in torch.arange(100).split(size * accumulate):
            for part in rows.split(size):
                with torch.autocast(device, dtype, enabled=bool(precision)):
                    loss = nn.functional.cross_entropy(model(x[part]), y[part])
                scaler.scale(loss * (len(part) / len(rows))).backward()
            scaler.unscale_(optimizer)
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return model.cpu()


def agree(first, second, atol=1e-6):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=atol, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 3},
        {"clip_norm": 0.1},
        {"precision": "bf16"},
        {"precision": "fp16"},
        {"accumulate": 4, "clip_norm": 0.2, "precision": "fp16"},
    ],
    ids=str,
)
def test_accumulation_clipping_and_precision_equal_a_hand_written_loop(simulate, device, options):
    cohort = simulate({"lyon": FRAME}, fedmq.Policy(device=device)).search()
    experiment = Experiment(InOrder(), cohort, epochs=2, batch_size=8, **options)
    expected, plain = by_hand(experiment.model(), 6, 8, **options, device=device), by_hand(experiment.model(), 6, 8)
    experiment.run(3)
    agree(experiment.model(), expected)
    assert bits(expected) != bits(plain)


@pytest.mark.parametrize("options", [{"epochs": 2}, {"steps": 3}, {"scaffold": True}], ids=str)
def test_accumulated_batches_equal_one_larger_batch(cohort, options):
    runs = [Experiment(Linear(), cohort, batch_size=24 // k, accumulate=k, clip_norm=1.0, **options) for k in (1, 4)]
    for experiment in runs:
        experiment.run(3)
    np.testing.assert_allclose(*(flat(experiment.model()) for experiment in runs), atol=1e-12)
    np.testing.assert_allclose(*(experiment.history.loss for experiment in runs))


def test_with_dp_accumulation_is_a_larger_batch_and_clipping_cuts_the_noised_gradient(alone):
    class Private(fedmq.TorchPlan):
        model, data, loss = InOrder.model, InOrder.data, InOrder.loss

    dp = fedmq.DP(noise=1.0, delta=1e-5)
    large = Experiment(Private(), alone, steps=1, batch_size=40, dp=dp)
    small = Experiment(
        Private(lr=1.0), alone, steps=1, batch_size=10, dp=dp, accumulate=4, clip_norm=1e-3, precision="bf16"
    )
    before = nn.utils.parameters_to_vector(small.model().parameters())
    large.run(1)
    small.run(1)
    assert small.privacy_spent() == large.privacy_spent()
    moved = nn.utils.parameters_to_vector(small.model().parameters()) - before
    assert moved.norm().item() == pytest.approx(1e-3, rel=1e-2)


class PlainLoop(InOrder):
    def train_round(self, model, loader, optimizer):
        total = 0.0
        for batch in loader:
            optimizer.zero_grad()
            loss = self.loss(model, batch)
            loss.backward()
            optimizer.step()
            total += loss.item()
        return total / len(loader)


class Lit(lightning.LightningModule):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model, self.given = model, optimizer

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return self.given


class WithLightning(InOrder):
    def train_round(self, model, loader, optimizer):
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu")
        trainer.fit(Lit(model, optimizer), loader)
        return trainer.callback_metrics["loss"]


class Scored(nn.Sequential):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return logits if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)}


def as_keywords(rows):
    return dict(zip(("x", "labels"), torch.utils.data.default_collate(rows), strict=True))


class WithTransformers(InOrder):
    def model(self):
        return Scored(*super().model())

    def train_round(self, model, loader, optimizer):
        arguments = transformers.TrainingArguments(
            num_train_epochs=2,
            per_device_train_batch_size=loader.batch_size,
            train_sampling_strategy="sequential",
            lr_scheduler_type="constant",
            max_grad_norm=0,
            remove_unused_columns=False,
            use_cpu=True,
        )
        trainer = transformers.Trainer(model, arguments, as_keywords, loader.dataset, optimizers=(optimizer, None))
        return trainer.train().training_loss


@pytest.mark.parametrize(("plan", "epochs"), [(PlainLoop, 2), (WithLightning, 2), (WithTransformers, 1)])
def test_a_pasted_loop_trains_as_by_hand_and_tells_its_steps(alone, plan, epochs):
    steps = []

    class Noting(fedmq.Aggregator):
        def weigh(self, updates):
            steps.extend(update.steps for update in updates)
            return super().weigh(updates)

    experiment = Experiment(plan(), alone, epochs=epochs, batch_size=10, aggregator=Noting())
    expected, builtin = by_hand(experiment.model(), 6, 10), Experiment(InOrder(), alone, epochs=2, batch_size=10)
    experiment.run(3)
    builtin.run(3)
    agree(experiment.model(), expected)
    np.testing.assert_allclose(experiment.history.loss, builtin.history.loss, rtol=1e-5)
    assert steps == [20] * 3


def test_rows_that_were_only_read_or_whose_step_overflowed_hide_nobody(alone):
    class Reading(PlainLoop):
        def train_round(self, model, loader, optimizer):
            print(sum(loader.dataset[row][1] for row in range(len(loader.dataset))), "are positive")
            return super().train_round(model, loader, optimizer)

    class Steep(InOrder):
        def loss(self, model, batch):  # Nine steps halve the scale far enough.
            return 300 * model(batch[0])[0, 0].float()

    for plan, options in ((Reading(), {"steps": 1}), (Steep(), {"steps": 14, "precision": "fp16"})):
        with pytest.raises(fedmq.PolicyError, match="min_update_rows"):
            Experiment(plan, alone, batch_size=1, **options).run(1)


def test_an_own_loop_is_held_to_the_policy(simulate):
    class Picky(InOrder):
        rows: int = 1

        def train_round(self, model, loader, optimizer):
            for row in range(self.rows):
                self.step(model, torch.utils.data.default_collate([loader.dataset[row]]), optimizer)
            return 0.5

    cohort = simulate({"lyon": FRAME}, fedmq.Policy(max_steps=30)).search()
    with pytest.raises(fedmq.PolicyError, match="min_update_rows"):
        Experiment(Picky(rows=2), cohort).run(1)
    with pytest.raises(fedmq.PolicyError, match="max_steps"):
        Experiment(Picky(rows=31), cohort).run(1)
    with pytest.raises(PlanError, match="has taken none from it"):
        Experiment(Picky(rows=30), cohort, epochs=3).run(1)
    Experiment(Picky(rows=30), cohort).run(1)


@pytest.mark.parametrize(
    "option",
    [
        {"accumulate": 2},
        {"clip_norm": 1},
        {"precision": "bf16"},
        {"scaffold": True},
        {"dp": fedmq.DP(noise=1, delta=1e-5)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_needs_fedmqs_own_step_is_refused_with_train_round(alone, option):
    with pytest.raises(fedmq.FedmqError, match=f"(?i){next(iter(option))}.*train_round"):
        Experiment(PlainLoop(), alone, **option)


@pytest.mark.parametrize(
    "option", [{"accumulate": 0}, {"clip_norm": -1}, {"precision": "fp8"}, {"accumulate": 2}], ids=str
)
def test_impossible_options_are_named(alone, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        Experiment(Logistic(), alone, **option)


class Climbing(Linear):
    """Each batch's gradient moves the bias by 1."""

    lr: float = 1.0
    way: str = "accumulating"

    def loss(self, model, batch):
        return -model.bias.sum()


class Counted(Climbing):
    def optimizer(self, model):
        return fedmq.optim.Optimizer(1.0) if self.way == "declearn" else super().optimizer(model)

    def step(self, model, batch, optimizer):
        self.seen = getattr(self, "seen", 0) + 1
        self.scaler = getattr(self, "scaler", None) or torch.amp.GradScaler("cpu", enabled=self.way == "scaled")
        if self.way in ("every batch", "without an optimizer"):
            optimizer.zero_grad()
        self.scaler.scale(loss := self.loss(model, batch)).backward()
        if self.way == "without an optimizer":
            model.bias.data -= model.bias.grad
        elif self.way == "every batch":
            optimizer.step()
        elif self.seen % 4 == 0:
            self.scaler.step(optimizer)
            self.scaler.update()
            optimizer.zero_grad()
        return loss


@pytest.mark.parametrize("way", ["accumulating", "declearn", "scaled", "every batch", "without an optimizer"])
def test_each_gradient_of_an_own_step_is_applied_once(alone, way):
    experiment = Experiment(Counted(way=way), alone, batch_size=34)
    start = experiment.model().bias.item()
    experiment.run(5)
    assert experiment.model().bias.item() - start == pytest.approx(15)


class TwoSpeeds(Climbing):
    """The weights' optimizer steps on every batch, and the bias's on every second."""

    def optimizer(self, model):
        return {name: torch.optim.SGD([parameter], lr=1.0) for name, parameter in model.named_parameters()}

    def step(self, model, batch, optimizer):
        self.seen = getattr(self, "seen", 0) + 1
        if self.way == "by-product":
            optimizer["bias"].zero_grad()
            self.loss(model, batch).backward()
            optimizer["bias"].step()
        (loss := self.loss(model, batch) - model.weight.sum()).backward()
        for name in ("weight", "bias") if self.way == "accumulating" and self.seen % 2 == 0 else ("weight",):
            optimizer[name].step()
            optimizer[name].zero_grad()
        return loss


class WithFisher(Counted):
    def train_round(self, model, loader, optimizer):
        for batch in loader:
            self.step(model, batch, optimizer)
        optimizer.zero_grad()
        self.loss(model, None).backward()
        return 0.0


@pytest.mark.parametrize("plan", [TwoSpeeds(), TwoSpeeds(way="by-product"), WithFisher(way="every batch")], ids=repr)
def test_only_gradients_that_wait_for_a_step_get_one(alone, plan):
    experiment = Experiment(plan, alone, batch_size=34)
    start = experiment.model().bias.item()
    experiment.run(3)
    assert experiment.model().bias.item() - start == pytest.approx(9)


def test_gradients_that_the_plan_would_have_clipped_are_not_applied_raw(alone):
    class Clipping(Linear):
        def train_round(self, model, loader, optimizer):
            for number, batch in enumerate(loader, 1):
                self.loss(model, batch).backward()
                if number % 3 == 0:
                    model.weight.grad.clamp_(-0.1, 0.1)
                    optimizer.step()
                    optimizer.zero_grad()
            return 0.0

    with pytest.raises(PlanError, match="ends with accumulated gradients"):
        Experiment(Clipping(), alone, batch_size=20).run(1)


class Decaying(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.inner, self.half = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), lambda rate: rate / 2
        super().__init__(optimizer)

    def get_lr(self):
        return [self.half(2 * 0.5**self.last_epoch)]


class Scheduled(Climbing):
    def optimizer(self, model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        if self.way == "under a trainer's":
            return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return (optimizer, Decaying(optimizer)) if self.way == "own class" else optimizer

    def train_round(self, model, loader, optimizer):
        if self.way == "on self" and not hasattr(self, "scheduler"):
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if self.way == "under a trainer's":
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
        self.loss(model, next(iter(loader))).backward()
        optimizer.step()
        if self.way == "on self":
            self.scheduler.step()
        if self.way == "by hand":
            optimizer.param_groups[0]["lr"] /= 2
        return 0.0


@pytest.mark.parametrize("way", ["on self", "by hand", "under a trainer's", "own class"])
def test_a_rate_decays_over_the_rounds_however_the_plan_schedules_it(alone, way):
    experiment = Experiment(Scheduled(way=way), alone)
    biases = [experiment.model().bias.item(), *(experiment.model().bias.item() for _ in experiment.rounds(4))]
    np.testing.assert_allclose(np.diff(biases), 0.5 ** np.arange(4))


def test_fednova_follows_its_paper_and_leaves_statistics_to_the_mean(cohort):
    class ByRows(Counted):
        def model(self):
            (model := nn.Linear(3, 1).double()).register_buffer("statistic", torch.zeros(1))
            return model

        def loss(self, model, batch):
            model.statistic.fill_(7)
            return -model.bias.sum() * len(batch[0])

    experiment = Experiment(ByRows(way="every batch"), cohort, batch_size=30, aggregator=fedmq.FedNova())
    start = experiment.model().bias.item()
    experiment.run(1)
    rows = np.array([len(frame) for frame in hospitals().values()])
    shares, steps = rows / rows.sum(), np.ceil(rows / 30)
    assert experiment.model().bias.item() - start == pytest.approx(shares @ steps * (shares @ (rows / steps)))
    assert experiment.model().statistic.item() == pytest.approx(7)
