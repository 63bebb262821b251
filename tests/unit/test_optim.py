"""The optimizer layer, on its own."""

import copy
import warnings

import declearn.optimizer
import numpy as np
import pytest
import torch
from declearn.model.sklearn import NumpyVector
from declearn.optimizer import modules, regularizers, schedulers
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, SGDClassifier, SGDRegressor

from fedmq import OptimizerError, deserialize, serialize
from fedmq.optim import (
    DeclearnOptimizer,
    FedAdagrad,
    FedAdam,
    FedAvgM,
    FedYogi,
    NativeSklearnOptimizer,
    NativeTorchOptimizer,
    Optimizer,
    SklearnModel,
    TorchModel,
    build_optimizer,
)
from fedmq.shared.optim import sklearn_losses

RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(24, 4)), np.arange(24) % 3
KINDS = ["torch", "classifier", "regressor"]


def fresh(kind, **parameters):
    if kind == "torch":
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.PReLU())
        model[1].weight = torch.nn.Parameter(torch.tensor(0.3))  # A scalar trips several of declearn's operations.
        return TorchModel(model)
    model = SklearnModel({"classifier": SGDClassifier, "regressor": SGDRegressor}[kind])
    model.set_params(**parameters)
    model.set_init_params({"n_features": 4, "n_classes": 3})
    model.set_weights({name: np.full_like(array, 0.1) for name, array in model.get_weights().items()})
    return model


def backward(model, rows=slice(None)):
    if isinstance(model, TorchModel):
        model.zero_grad()
        logits = model.model(torch.tensor(X[rows]).float())
        torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS[rows])).backward()
    else:
        model.train(X[rows], LABELS[rows])


def train(optimizer, steps, start=0):
    """Rounds of three steps."""
    for step in range(start, start + steps):
        if step % 3 == 0:
            optimizer.init_training()
        if isinstance(optimizer.model, TorchModel):
            backward(optimizer.model, slice(step % 4, None, 4))
            optimizer.step()
        else:
            with optimizer.optimizer_processing():
                backward(optimizer.model, slice(step % 4, None, 4))
                optimizer.step()


def vector(values):
    return np.concatenate([np.ravel(value) for _, value in sorted(values.items())])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [lambda: Optimizer(1), lambda: declearn.optimizer.Optimizer(1.0)])
def test_with_rate_one_and_unit_gradients_every_weight_drops_by_one(kind, make):
    model = fresh(kind)
    before = model.get_weights()
    model.set_gradients({name: np.ones(tuple(value.shape), np.float32) for name, value in before.items()})
    DeclearnOptimizer(model, make()).step()
    np.testing.assert_allclose(vector(model.get_weights()), vector(before) - 1, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_native_and_declearn_sgd_agree_on_separate_copies(kind):
    ours, theirs = fresh(kind), fresh(kind, learning_rate="constant", eta0=0.1, penalty=None)
    native = torch.optim.SGD(theirs.model.parameters(), lr=0.1) if kind == "torch" else None
    train(build_optimizer(ours, Optimizer(0.1)), 7)
    train(build_optimizer(theirs, native), 7)
    np.testing.assert_allclose(vector(ours.get_weights()), vector(theirs.get_weights()), atol=1e-6)
    assert np.abs(vector(ours.get_weights()) - vector(fresh(kind).get_weights())).max() > 0.01


MODULES = [
    lambda: modules.MomentumModule(0.8, nesterov=True),
    lambda: modules.MomentumModule(round_reset=True),
    modules.EWMAModule,
    modules.AdaGradModule,
    lambda: modules.RMSPropModule(round_reset=True),
    lambda: modules.AdamModule(amsgrad=True, round_reset=True),
    modules.AdamModule,
    modules.YogiModule,
    lambda: modules.L2Clipping(0.5),
    lambda: modules.L2GlobalClipping(0.5),
    lambda: modules.GaussianNoiseModule(0.01, safe_mode=False, seed=3),
    modules.ScaffoldClientModule,
    modules.ScaffoldServerModule,
]
REGULARIZERS = [
    lambda: regularizers.FedProxRegularizer(0.5),
    regularizers.LassoRegularizer,
    regularizers.RidgeRegularizer,
]
RATES = [
    lambda: 0.05,
    lambda: schedulers.ExponentialDecay(0.1, 0.5),
    lambda: schedulers.InverseScaling(0.1, 1.0, step_level=False),
    lambda: schedulers.Warmup(schedulers.LinearDecay(0.1, 0.01), 4),
    lambda: schedulers.WarmupRounds(0.1, 2),
    lambda: schedulers.CosineAnnealingWarmRestarts(0.1, 4, 2),
    lambda: schedulers.CyclicTriangular(0.01, 0.1, 2),
]


@settings(max_examples=150)
@given(
    st.sampled_from(KINDS),
    st.lists(st.sampled_from(MODULES), max_size=4),
    st.lists(st.sampled_from(REGULARIZERS), max_size=2),
    st.sampled_from(RATES),
    st.integers(0, 8),
)
def test_training_continued_from_protobuf_equals_training_uninterrupted(kind, mods, regs, rate, stop):
    def start():
        optimizer = Optimizer(rate(), 0.01, [make() for make in mods], [make() for make in regs])
        return DeclearnOptimizer(fresh(kind), optimizer)

    whole, first = start(), start()
    train(whole, 9)
    train(first, stop)
    state = deserialize(serialize(first.save_state()))
    second = DeclearnOptimizer.load_state(copy.deepcopy(first.model), state)
    assert serialize(second.save_state()) == serialize(first.save_state())
    train(second, 9 - stop, start=stop)
    np.testing.assert_array_equal(vector(second.model.get_weights()), vector(whole.model.get_weights()))
    assert vector(second.model.get_weights()).dtype == vector(fresh(kind).get_weights()).dtype


@given(
    st.lists(st.sampled_from(MODULES[:5] + MODULES[6:]), max_size=3),
    st.lists(st.sampled_from(REGULARIZERS), max_size=2),
)
def test_the_pipeline_equals_declearns_own(mods, regs):
    class Weights:
        def get_weights(self, trainable):
            return NumpyVector({"w": w})

    ours = Optimizer(schedulers.ExponentialDecay(0.1, 0.5), 0.01, [make() for make in mods], [make() for make in regs])
    theirs = declearn.optimizer.Optimizer(
        schedulers.ExponentialDecay(0.1, 0.5), 0.01, [make() for make in regs], [make() for make in mods]
    )
    w = np.ones(4)
    for gradient in X[:4]:
        update = ours.step({"w": gradient}, {"w": w})["w"]
        np.testing.assert_allclose(
            update, theirs.compute_updates_from_gradients(Weights(), NumpyVector({"w": gradient})).coefs["w"]
        )
        w = w + update


def test_the_saved_configuration():
    optimizer = Optimizer(1, 0.5, [modules.MomentumModule(0.8)], [regularizers.RidgeRegularizer(0.2)])
    assert DeclearnOptimizer(fresh("torch"), optimizer).save_state()["config"] == {
        "lrate": 1.0,
        "w_decay": 0.5,
        "modules": [("momentum", {"beta": 0.8, "nesterov": False})],
        "regularizers": [("ridge", {"alpha": 0.2})],
    }


def test_fedprox_pulls_towards_the_start_of_each_round():
    model = fresh("torch")
    optimizer = DeclearnOptimizer(model, Optimizer(1, regularizers=[regularizers.FedProxRegularizer(0.5)]))
    ones = {name: torch.ones_like(value) for name, value in model.get_weights().items()}
    for _ in range(2):
        optimizer.init_training()
        start = vector(model.get_weights())
        for _ in range(2):
            model.set_gradients(ones)
            optimizer.step()
        np.testing.assert_allclose(vector(model.get_weights()), start - 1.5, atol=1e-6)


def test_a_rate_that_moves_by_rounds_is_not_late():
    optimizer, steps = Optimizer(schedulers.ExponentialDecay(1.0, 0.5, step_level=False)), []
    for _ in range(3):
        optimizer.start_round()
        steps += [-optimizer.step({"w": np.ones(1)})["w"][0] for _ in range(2)]
    assert steps == [1, 1, 0.5, 0.5, 0.25, 0.25]


def test_zero_grad_and_optimizer_processing_belong_to_one_framework_each():
    model, estimator = fresh("torch"), fresh("classifier", eta0=0.3, alpha=0.2)
    sgd = torch.optim.SGD(model.model.parameters(), lr=1)
    for optimizer in (DeclearnOptimizer(model, Optimizer(1)), NativeTorchOptimizer(model, sgd)):
        backward(model)
        assert vector(model.get_gradients()).any()
        optimizer.zero_grad()
        assert not vector(model.get_gradients()).any()
        with pytest.raises(OptimizerError, match="scikit-learn models only"):
            optimizer.optimizer_processing()
    before, optimizer = estimator.get_params(), DeclearnOptimizer(estimator, Optimizer(1))
    with pytest.raises(OptimizerError, match="for torch models"), optimizer.optimizer_processing():
        assert (estimator.model.eta0, estimator.model.learning_rate, estimator.model.penalty) == (1, "constant", None)
        optimizer.zero_grad()
    with NativeSklearnOptimizer(estimator).optimizer_processing():
        assert estimator.get_params() == before


def test_learning_rates_follow_a_scheduler():
    model = fresh("torch")
    sgd = torch.optim.SGD(
        [{"params": model.model[0].parameters()}, {"params": model.model[1].parameters(), "lr": 1}], lr=0.1
    )
    optimizer, scheduler = NativeTorchOptimizer(model, sgd), torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5)
    assert optimizer.get_learning_rate() == [0.1, 1]
    optimizer.step()
    scheduler.step()
    assert optimizer.get_learning_rate() == [0.05, 0.5]


def test_build_optimizer_picks_by_kind_subclasses_included():
    class Mine(TorchModel):
        pass

    class MyAdam(torch.optim.Adam):
        pass

    model = Mine(torch.nn.Linear(1, 1))
    assert type(build_optimizer(model, MyAdam(model.model.parameters()))) is NativeTorchOptimizer
    assert type(build_optimizer(model, FedAdam(0.1))) is DeclearnOptimizer
    assert type(build_optimizer(fresh("regressor"), declearn.optimizer.Optimizer(0.1))) is DeclearnOptimizer
    assert type(build_optimizer(fresh("regressor"), None)) is NativeSklearnOptimizer


def sgd():
    return torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: DeclearnOptimizer(torch.nn.Linear(1, 1), Optimizer(1)),
        lambda: DeclearnOptimizer(SGDClassifier(), Optimizer(1)),
        lambda: DeclearnOptimizer(fresh("torch"), sgd()),
        lambda: NativeTorchOptimizer(fresh("torch"), Optimizer(1)),
        lambda: NativeTorchOptimizer(fresh("regressor"), sgd()),
        lambda: NativeSklearnOptimizer(fresh("torch")),
        lambda: build_optimizer(fresh("regressor"), sgd()),
        lambda: build_optimizer(fresh("torch"), None),
        lambda: build_optimizer(fresh("torch"), "adam"),
        lambda: build_optimizer(object(), Optimizer(1)),
        lambda: Optimizer("0.1"),
        lambda: Optimizer(-1),
        lambda: Optimizer(1, modules=[regularizers.RidgeRegularizer()]),
        lambda: Optimizer(1, modules=modules.AdamModule()),
        lambda: Optimizer(1, decay=0.1).step({"w": np.ones(1)}),
        lambda: Optimizer(1).set_aux({"scaffold": {"delta": 1.0}}),
        lambda: FedAdam(0.1, betas=(0.9, 1)),
        lambda: FedAdam(0.1, betas=0.9),
        lambda: FedAdam(0.1, tau=None),
        lambda: FedAvgM(momentum=2),
        lambda: NativeTorchOptimizer(fresh("torch"), sgd()).set_state({}),
        lambda: NativeSklearnOptimizer(fresh("regressor")).set_state({}),
        lambda: SklearnModel(SGDRegressor).set_params(alpha="x"),
        lambda: SklearnModel(SGDRegressor).set_init_params(None),
        lambda: SklearnModel(SGDClassifier(class_weight={1: 9})).set_init_params(
            {"n_features": 1, "classes": np.array(["no", "yes"])}
        ),
        lambda: fresh("regressor").train(X, ["x"] * len(X)),
        lambda: TorchModel(SGDClassifier()),
        lambda: SklearnModel(LogisticRegression),
        lambda: SklearnModel(SGDClassifier(average=True)),
        lambda: SklearnModel(SGDClassifier(class_weight="balanced")),
        lambda: SklearnModel(SGDRegressor(eta0=-1)),
        lambda: SklearnModel(SGDRegressor).set_params(no_such=1),
        lambda: SklearnModel(SGDClassifier).set_init_params({"n_features": 3}),
        lambda: SklearnModel(SGDClassifier).train(X, LABELS),
        lambda: fresh("classifier").train(X[:, :2], LABELS),
        lambda: fresh("classifier").train(X, LABELS + 1),
        lambda: fresh("classifier").get_gradients(),
        lambda: fresh("regressor").apply_updates({"coef_": np.ones((1, 4))}),
        lambda: fresh("torch").set_weights({"nothing": torch.ones(1)}),
        lambda: DeclearnOptimizer.load_state(fresh("torch"), {"nonsense": 1}),
        lambda: DeclearnOptimizer.load_state(
            fresh("torch"),
            {
                "config": Optimizer(1).save_state()["config"]
                | {"modules": [("torch-optim", {"optim_cls": "os.system"})]}
            },
        ),
    ],
)
def test_every_misuse_is_an_optimizer_error(misuse):
    with pytest.raises(OptimizerError):
        misuse()


@pytest.mark.parametrize("loss", sklearn_losses.ALL)
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "parameters",
    [
        {"alpha": 0.1},
        {"learning_rate": "constant", "eta0": 0.05, "penalty": "l1", "alpha": 0.3, "class_weight": {1: 2.0}},
        {"learning_rate": "invscaling", "eta0": 0.05, "penalty": "elasticnet", "alpha": 0.1, "fit_intercept": False},
    ],
    ids=["optimal", "constant", "invscaling"],
)
def test_single_rows_step_as_partial_fit_does(loss, classes, parameters):
    theirs, ours = SGDClassifier(loss, **parameters), SklearnModel(SGDClassifier(loss, **parameters))
    ours.set_init_params({"n_features": 4, "n_classes": classes})
    for row in range(12):
        batch = X[row : row + 1] / 2, LABELS[row : row + 1] % classes
        with warnings.catch_warnings(action="ignore"):
            theirs.partial_fit(*batch, classes=np.arange(classes))
        ours.train(*batch)
        NativeSklearnOptimizer(ours).step()
    np.testing.assert_allclose(vector(ours.get_weights()), np.append(theirs.coef_, theirs.intercept_), atol=1e-9)


def test_a_batchs_gradient_is_the_mean_of_its_rows_also_when_sparse():
    from scipy.sparse import csr_array

    model, rows = fresh("classifier", loss="modified_huber"), []
    for row in range(24):
        backward(model, slice(row, row + 1))
        rows.append(vector(model.get_gradients()))
    for data in (X, csr_array(X)):
        model.train(data, LABELS)
        np.testing.assert_allclose(vector(model.get_gradients()), np.mean(rows, axis=0), atol=1e-15)


def test_the_scaffold_server_hands_each_node_its_difference_from_the_mean():
    server = DeclearnOptimizer(fresh("torch"), Optimizer(1, modules=[modules.ScaffoldServerModule()]))
    assert server.get_aux() == {}
    server.set_aux({"scaffold": {"a": {"state": 1}, "b": {"state": 2}, "c": {"state": 3}}})
    assert server.get_aux() == {"scaffold": {"a": {"delta": -1}, "b": {"delta": 0}, "c": {"delta": 1}}}
    server.set_aux({"scaffold": {"a": None, "c": {"state": 6, "weight": 3}}})
    assert server.get_aux() == {"scaffold": {"b": {"delta": -3}, "c": {"delta": 1}}}
    with pytest.raises(OptimizerError):
        server.set_aux({"scaffold": {"delta": 1.0}})


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(1, 500), st.integers(0, 23)), min_size=1))
def test_weighted_deltas_sum_to_zero_after_any_reports_and_a_reload(reports):
    server, weights = DeclearnOptimizer(fresh("regressor"), Optimizer(1, modules=[modules.ScaffoldServerModule()])), {}
    for node, weights[node], row in reports:
        server.set_aux({"scaffold": {node: {"state": NumpyVector({"coef_": X[row]}), "weight": weights[node]}}})
    deltas = DeclearnOptimizer.load_state(server.model, deserialize(serialize(server.save_state()))).get_aux()[
        "scaffold"
    ]
    np.testing.assert_allclose(sum(weights[node] * deltas[node]["delta"]["coef_"] for node in weights), 0, atol=1e-10)


@pytest.mark.parametrize("kind", KINDS)
def test_the_scaffold_client(kind):
    model = fresh(kind)
    client = DeclearnOptimizer(model, Optimizer(0.1, modules=[modules.ScaffoldClientModule()]))
    assert client.get_aux() == {"scaffold": {"state": 0}}
    with pytest.raises(OptimizerError, match="not one by node"):
        client.set_aux({"scaffold": {"lyon": {"delta": 1.0}}})
    before = model.get_weights()
    client.set_aux({"scaffold": {"delta": before}})
    backward(model)
    gradient = vector(model.get_gradients())
    client.step()
    for _ in range(2):  # Reading it does not change it.
        np.testing.assert_allclose(vector(client.get_aux()["scaffold"]["state"]), gradient)
    np.testing.assert_allclose(
        vector(model.get_weights()), vector(before) - 0.1 * (gradient - vector(before)), atol=1e-7
    )


def test_both_scaffold_modules_step_together_but_have_no_aux_variables():
    both = DeclearnOptimizer(fresh("torch"), Optimizer(0.1, modules=[MODULES[-1](), MODULES[-2]()]))
    train(both, 1)
    with pytest.raises(OptimizerError, match="several Scaffold modules"):
        both.get_aux()


@pytest.mark.parametrize("server", [FedAvgM, FedAdam, FedYogi, FedAdagrad])
def test_server_optimizers_follow_their_papers(server):
    optimizer, m, v = server(0.1) if server is FedAvgM else server(0.1, tau=0.01), 0, 0.01**2
    for delta in X * np.geomspace(1, 0.001, 24)[:, None]:  # the aggregate minus the global weights
        m = 0.9 * m + (1 if server is FedAvgM else 0.1) * delta
        v = {FedAdam: 0.999 * v + 0.001 * delta**2, FedYogi: v - 0.001 * delta**2 * np.sign(v - delta**2)}.get(
            server, v + delta**2
        )
        expected = 0.1 * m / (1 if server is FedAvgM else np.sqrt(v) + 0.01)
        np.testing.assert_allclose(optimizer.step({"w": -delta})["w"], expected, rtol=1e-9)
