"""Several runs in one table, and their curves in one plot."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from fedmq.researcher.training import best
from fedmq.researcher.training.lineage import may_be_best
from fedmq.researcher.training.reports import Report, validation_metrics
from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.researcher.training.settings import spelled
from fedmq.shared.algorithms import metrics
from fedmq.shared.errors import ConfigError
from fedmq.shared.plans.loading import summary
from fedmq.shared.text import inert, listed
from fedmq.shared.trust.home import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Curves = Mapping[str, Mapping[int, float]]  # by the name that `history` has for each


class Comparison(pd.DataFrame):  # type: ignore[misc]
    """A DataFrame with a row for each run, whose `plot` draws their curves."""

    _metadata: ClassVar[list[str]] = ["_curves"]
    _curves: Mapping[str, Curves]

    def plot(self, metric: str | None = None, ax: "Axes | None" = None) -> "Axes":
        """Each run's `metric` by round. The default is the first that they validate, or else the training loss."""
        from fedmq.researcher.display import plots

        known = list(dict.fromkeys(name for curves in self._curves.values() for name in curves))
        metric = metric or next((name for name in known if name != "loss"), "loss")
        if metric not in known:
            raise ConfigError(f"None of these runs has a curve of {metric!r}. They have: {listed(known)}.")
        return plots.rivals({run: one[metric] for run, one in self._curves.items() if metric in one}, metric, ax)


def compare(*directories: PathLike | Sequence[PathLike]) -> Comparison:
    """A DataFrame of runs: the settings in which they differ, their rounds, and each metric's best and last value.

    A directory that is no run stands for all the runs under it. They may be running. `plot()` draws their curves.

        sweep = fedmq.compare("runs/sweep")
        print(sweep.sort_values("best_auc"))
        sweep.plot("auc")
    """
    given: list[Any] = [one for entry in directories for one in (entry if isinstance(entry, list | tuple) else [entry])]
    if not given or not all(isinstance(one, str | os.PathLike) for one in given):
        raise ConfigError('compare takes the directories of runs, as in compare("runs") or compare(run.directory).')
    paths = dict.fromkeys(path for one in given for path in _runs_under(Path(one).expanduser()))
    runs = {inert(str(path)): RunDirectory(path) for path in paths}
    for run in runs.values():
        run.refresh()
    settings = {name: _settings(run) for name, run in runs.items()}
    keys = dict.fromkeys(key for one in settings.values() for key in one)
    differing = [key for key in keys if len({repr(one.get(key)) for one in settings.values()}) > 1]
    rows = [{key: settings[name].get(key) for key in differing} | _results(run) for name, run in runs.items()]
    comparison = Comparison(rows, pd.Index(list(runs), name="run"))
    comparison._curves = {name: _curves(one.report for one in run.records) for name, run in runs.items()}  # noqa: SLF001
    return comparison


def _runs_under(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders.sort()
        if "run.json" in names:
            found.append(Path(parent))
            folders.clear()
    if not found:
        raise ConfigError(f"{folder} holds no fedmq run.")
    return found


def _settings(run: RunDirectory) -> dict[str, object]:
    manifest = run.manifest()
    experiment, plan = manifest.experiment, run.path / "plan.py"
    name = summary(plan.read_bytes().decode(errors="replace") if plan.exists() else "").get("PLAN", "")
    parent = manifest.lineage[-1] if manifest.lineage else None
    settings: dict[str, Any] = {
        "plan": f"{name} {experiment.plan[:8]}",
        "nodes": [one.node for one in manifest.cohort],
        "data": sorted({one.described for one in manifest.cohort}),
        "weights": None if parent else experiment.weights,
        "forked_from": parent and f"{Path(parent.directory).name}, round {parent.round}",
        **experiment.settings,
    }
    fields = {f"plan.{key}" if key in (*settings, "rounds") else key: one for key, one in experiment.fields.items()}
    return {
        key: value if isinstance(value, int | float | None) else inert(spelled(value))
        for key, value in (fields | settings).items()
    }


def _results(run: RunDirectory) -> dict[str, object]:
    """The best value of a metric is its own, whichever round `keep_best` has chosen, among rounds that compare."""
    manifest = run.manifest()
    keep_best = manifest.experiment.settings["keep_best"]
    results: dict[str, object] = {"rounds": len(run.records)}
    if keep_best:
        results["best_round"] = best.round_of(run.records, keep_best, manifest.lineage)
    signs = {name: best.direction(name)[1] for name in metrics.BUILT_IN if name not in metrics.UNRANKED}
    signs |= {"validation_loss": -1, **dict([best.direction(keep_best)] if keep_best else [])}
    whole = [
        one for one in run.records if one.validated is not None and may_be_best(manifest.lineage, one.report.round)
    ]
    ranked = _curves(one.report for one in whole if one.validated == whole[-1].validated)
    for name, curve in _curves(one.report for one in run.records[-1:]).items():
        values = [value for value in ranked.get(name, {}).values() if not math.isnan(value)]
        if name in signs and name != "loss":
            results[inert(f"best_{name}")] = (max if signs[name] > 0 else min)(values, default=math.nan)
        results[inert(f"last_{name}")] = curve[len(run.records)]
    return results


def _curves(reports: Iterable[Report]) -> Curves:
    curves: dict[str, dict[int, float]] = {}
    for report in reports:
        for name, value in (validation_metrics(report) | {"loss": report.loss}).items():
            curves.setdefault(name, {})[report.round] = value
    return curves
