"""What an experiment refuses before any node is asked."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedmq.researcher.training.options import checked_threshold
from fedmq.researcher.training.run import Run
from fedmq.researcher.training.schedules import Buffered
from fedmq.researcher.training.settings import Settings, check_metrics
from fedmq.shared.algorithms.metrics import PREDICTS
from fedmq.shared.data import literals
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.errors import NOT_WITH_DP, ConfigError, PlanError
from fedmq.shared.plans.analysis import Analysis
from fedmq.shared.plans.plan import Plan, overrides, own_loop
from fedmq.shared.text import listed

if TYPE_CHECKING:
    from fedmq.shared.algorithms.preprocessor import Preprocessor


def check_plan(plan: Plan) -> None:
    if isinstance(plan, Analysis):
        raise ConfigError("An Analysis has no rounds. Call its steps, as in `cohort.analyse(analysis).step()`.")
    if not isinstance(plan, Plan):
        hint = f" Call it: {plan.__name__}()." if isinstance(plan, type) else ""
        raise PlanError(f"The plan must be an instance of a TorchPlan or a SklearnPlan, not {plan!r}.{hint}")
    needed = ["model", "data"]
    if plan.framework == "torch" and not own_loop(plan):
        needed.append("loss")
    if lacking := [hook for hook in needed if not overrides(plan, hook)]:
        raise PlanError(f"{type(plan).__name__} must define {' and '.join(lacking)}.")
    if callable(getattr(plan, "optimiser", None)) and not overrides(plan, "optimizer"):
        raise PlanError(f"{type(plan).__name__}.optimiser would never be called. The hook is spelled `optimizer`.")
    if plan.framework == "torch" and getattr(plan, "predicts", None) not in (None, *PREDICTS):
        raise PlanError(f"{type(plan).__name__}.predicts must be one of {listed(map(repr, PREDICTS))}.")


def check_experiment(plan: Plan, source: str, settings: Settings) -> None:
    check_metrics(settings.validated, plan)
    if isinstance(settings.schedule, Buffered) and getattr(plan, "local_parameters", None):
        raise ConfigError(
            "Buffered cannot be combined with local_parameters. Use Sync(quorum=...), or share all the layers."
        )
    check_training(plan, settings)
    check_preprocessing(settings, source)


def check_training(plan: Plan, settings: Settings) -> None:
    """A stored run that fails these checks still opens, but cannot train."""
    chosen = {"accumulate": settings.accumulate != 1, "clip_norm": settings.clip_norm, "precision": settings.precision}
    option = next((name for name, is_chosen in chosen.items() if is_chosen), None)
    if option and (hook := own_loop(plan)):
        raise ConfigError(f"`{option}` is part of fedmq's own step, which the plan's `{hook}` replaces. Do it there.")
    if settings.dp and settings.precision == "fp16":
        raise ConfigError('With `dp`, the scale that fp16 needs would follow the rows. Use precision="bf16".')
    if plan.framework == "sklearn":
        from fedmq.shared.plans.sklearn_options import require_honoured

        if option:
            raise ConfigError(f"`{option}` is for a TorchPlan. Leave it out.")
        require_honoured(plan, settings.epochs)  # type: ignore[arg-type]


def check_cohort_size(settings: Settings, datasets: Sequence[NodeDataset]) -> None:
    asked = settings.schedule.asks([one.node for one in datasets], 1, 0)
    if settings.secure:
        checked_threshold(settings.secure, len(asked), settings.has_quorum)


def check_private(run: Run) -> None:
    """Nodes refuse these too, but perhaps only after a round has been charged."""
    settings = run.settings
    if any(one.preparation.stages for one in run.datasets):
        raise ConfigError(NOT_WITH_DP)
    if settings.validated and (budgeted := [one.node for one in run.datasets if one.budgeted]):
        raise ConfigError(
            f"The dataset of {listed(budgeted)} has a privacy budget, so it gives no metrics. Leave out `validate` "
            "and `keep_best`, and evaluate on another dataset, with `evaluate(on=...)`."
        )
    if settings.preprocess and run.needs_preprocessor and _needs_rows(settings.preprocess):
        raise ConfigError(
            "With `dp`, a Preprocessor cannot be fitted on the training rows: their exact means would be outside "
            "the run's epsilon. Fit it beforehand, with `fit(cohort)` on a simulation or other data that may be "
            "public, or scale by constants in the plan's `data`."
        )
    if run.plan.framework == "torch":
        from fedmq.shared.privacy.dp.layers import require_suitable

        require_suitable(run.plan, run.framework.build(run.plan, settings.seed))  # type: ignore[arg-type]


def check_preprocessing(settings: Settings, source: str) -> None:
    """`arrays` and `tensors` know their target, and never impute it. `frame` does not."""
    if settings.preprocess and settings.preprocess.impute == "mean" and "frame" in literals.attributes(source):
        raise ConfigError(
            'impute="mean" also fills an outcome that the plan takes from frame(). '
            'Name the features, as in impute={"age": "mean"}.'
        )


def require_whole_model(run: Run) -> None:
    if run.local and run.done:
        raise ConfigError(
            f"The trained {listed(run.local, 3)} stay on each node (local_parameters), so there is no whole model "
            "here. `experiment.shared_weights()` gives the shared layers alone, and `experiment.deliver(name)` "
            "gives each node the model with its own."
        )


def require_local_layers(run: Run, nodes: Sequence[str], round: int, remedy: str) -> None:
    if run.local and round and (untrained := [node for node in nodes if not run.state_of(node, round)]):
        raise ConfigError(
            f"{listed(untrained)} had not trained by round {round}, so its {listed(run.local, 3)} would be random "
            f"(local_parameters). {remedy}, or train there first, with `experiment.fork(directory, cohort=...)`. "
            "`experiment.shared_weights()` gives the shared layers alone."
        )


def require_own(run: Run) -> None:
    """That the nodes hold the run for this researcher."""
    if run.directory.is_removed:
        raise ConfigError(
            "This run was removed from its nodes. Go on from its model in a new run, with `experiment.fork(directory)`."
        )
    if not run.is_own:
        raise ConfigError(
            f"This run is {run.manifest.researcher}'s, and the nodes keep their state of it for that researcher "
            "and key alone. Go on in a run of your own, with `experiment.fork(directory)`."
        )


def _needs_rows(preprocessor: "Preprocessor") -> bool:
    means = preprocessor.impute == "mean" or "mean" in (preprocessor.impute or {}).values()
    return bool(preprocessor.standardize or preprocessor.one_hot or means)
