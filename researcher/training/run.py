"""A run: an experiment bound to its directory, from its creation or continuation to its starting weights."""

import copy
import dataclasses
import hashlib
import importlib
import math
import secrets
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedmq.researcher.cohort import EMPTY, Cohort, Entry, common_columns
from fedmq.researcher.training import settings as settings_module
from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.researcher.training.settings import Settings, as_json
from fedmq.shared import files
from fedmq.shared.data import spelling
from fedmq.shared.data.table import TEXT
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.plans import assets as asset_files
from fedmq.shared.plans.plan import Plan, set_context, variable_values
from fedmq.shared.serde import bundle, codec
from fedmq.shared.serde.messages import Asset, Column, Labels, Setup, plan_hash
from fedmq.shared.serde.tensors import Array, raw_bytes
from fedmq.shared.text import listed
from fedmq.shared.versions import versions
from fedmq.shared.weights import Weights, wide


class Run:
    """The plan is a private copy, with its assets in place. `entries` is the cohort as it now is."""

    def __init__(self, directory: RunDirectory, plan: Plan, source: str, settings: Settings) -> None:
        self.directory, self.plan, self.settings = directory, copy.copy(plan), settings
        self._source = source
        self.framework = importlib.import_module(f"fedmq.shared.plans.{plan.framework}_weights")
        self._start: Weights | None = None
        self._manifest: dict[str, Any] = {}

    @property
    def id(self) -> str:
        return self._manifest["id"]

    @property
    def entries(self) -> list[Entry]:
        return [Entry._restore(entry) for entry in self._manifest["cohort"]]

    @property
    def done(self) -> int:
        return len(self.directory.records)

    @property
    def trainable(self) -> list[str]:
        return self._manifest["trainable"]

    def require_same_split(self) -> None:
        """Before anything that uses the training rows or the held-out ones."""
        if self._manifest.get("other_split"):
            raise ConfigError(
                "This run was begun by a fedmq that held out other rows, so it cannot train or measure its holdout any "
                "more. Its history and models are whole. To go on, start a new run, in another directory, with "
                "`weights=experiment.model()`. Those weights have seen some of its held-out rows, so report "
                "metrics from another dataset, with `evaluate(on=...)`."
            )

    def open(self, cohort: Cohort, start: Any, assets: Mapping[str, Array]) -> None:
        """Begin the run, or continue the one in the directory if it is the same experiment."""
        self._start = None if start is None else self.framework.starting_weights(start)
        experiment = as_json(
            {
                "plan": plan_hash(self._source),
                "fields": variable_values(self.plan),
                "settings": self.settings.describe(),
                "weights": self._start and _digest(self._start),
                "assets": {asset.path: [asset.size, asset.sha256] for asset in asset_files.describe(assets)},
            }
        )
        self.directory.lock()
        self.directory.refresh()
        stored = self.directory.manifest() if self.directory.exists else {}
        changes = settings_module.differences(stored.get("experiment", {}), experiment) + _other_data(stored, cohort)
        if changes and self.done:
            raise ConfigError(
                f"{self.directory.path} holds another experiment: {'; '.join(changes)}. "
                "Choose another directory, or change that back."
            )
        # A directory in which no round was ever committed has nothing to lose, so a corrected plan may have it.
        if changes or not stored.get("complete") or (not self.done and not _same_sum(stored, experiment, cohort)):
            self._manifest = {"id": secrets.token_hex(8), "experiment": experiment, "cohort": []}
            self.directory.write_manifest(self._manifest)
            self.directory.clear()
            files.write(self.directory.path / "plan.py", self._source)
            bundle.save(self.directory.path / "assets", dict(assets))
            self._manifest |= {"complete": True, "columns": [[c.name, c.type] for c in common_columns(cohort)]}
        else:
            self._manifest = stored | {"experiment": experiment}
        self._manifest |= {"home": str(cohort._federation._home.path), "simulated": cohort._federation._simulated}
        self._manifest |= {"researcher": cohort._federation._home.name, "versions": versions()}
        self._manifest |= {"cohort": [entry._stored() for entry in self._continued(cohort)]}
        self.directory.write_manifest(self._manifest)
        self._load()

    def reopen(self, cohort: Cohort | None) -> None:
        self.directory.lock()
        self.directory.refresh()
        self._manifest = self.directory.manifest()
        if changes := cohort is not None and _other_data(self._manifest, cohort):
            raise ConfigError(f"This cohort does not fit the run: {'; '.join(changes)}.")
        if cohort is not None:
            self._manifest["cohort"] = [entry._stored() for entry in self._continued(cohort)]
            self.directory.write_manifest(self._manifest)
        self._load()
        if not self.setup.labels and self._manifest["experiment"]["weights"]:
            raise ConfigError("This run never started, so its starting weights are not stored. Run its script again.")

    def _continued(self, cohort: Cohort) -> list[Entry]:
        """A node that was merely silent during the search stays in the run. One that was left out leaves it."""
        before = {entry.node: entry for entry in self.entries}
        now = {entry.node: entry for entry in cohort} | {node: before[node] for node in cohort.absent if node in before}
        if not now:
            raise DataError(EMPTY)
        resized = [node for node in now if node in before and now[node].rows != before[node].rows]
        news = {"joins": now.keys() - before, "leaves": before.keys() - now, "has another number of rows": resized}
        if self.done and (told := [f"{listed(sorted(nodes))} {verb}" for verb, nodes in news.items() if nodes]):
            warnings.warn(f"The cohort changes after round {self.done}: {'; '.join(told)}.", stacklevel=4)
        return [now[node] for node in sorted(now)]

    def _load(self) -> None:
        self.directory.tidy()
        path, settings = self.directory.path, self.settings
        listed_assets = tuple(Asset(name, *rest) for name, rest in self._manifest["experiment"]["assets"].items())
        set_context(
            self.plan, assets=asset_files.unpack(bundle.load(path / "assets"), listed_assets, path / "assets.d")
        )
        self.setup = Setup(
            self._source,
            self.plan.framework,
            variable_values(self.plan),
            seed=settings.seed,
            batch_size=settings.batch_size and int(settings.batch_size),
            holdout=float(settings.holdout),
            group=settings.group,
            columns=tuple(Column(*column) for column in self._manifest["columns"]),
            assets=listed_assets,
            recipe=self.preprocess and vars(self.preprocess._recipe),
            private=bool(settings.dp),
        )
        self.refresh()

    def refresh(self) -> None:
        """Take the lock, and catch up with whatever another experiment object did to the directory."""
        self.directory.lock()
        if self.directory.manifest()["id"] != self.id:
            raise ConfigError(f"Another experiment has taken {self.directory.path}. Give each its own directory.")
        self.directory.refresh()
        if not self.setup.labels and (self.directory.path / "setup.bin").exists():
            self._manifest = self.directory.manifest()
            self.setup = codec.decode(Setup, (self.directory.path / "setup.bin").read_bytes())

    @property
    def needs_labels(self) -> bool:
        """Whether the nodes must be asked before the model's shape and the numbering of labels are known."""
        has_text = any(column.type == TEXT for column in self.setup.columns)
        return self.plan.framework == "sklearn" or has_text or bool(self.settings.preprocess and not self.preprocess)

    @property
    def preprocess(self) -> Any:
        """The fitted one, once there is one."""
        state = self._manifest.get("preprocess") or self._manifest["experiment"]["settings"]["preprocess"]
        return self.settings.preprocess._restore(state) if state and state["fitted"] else None

    def fit_preprocessor(self, pool: Any) -> None:
        fitted = copy.copy(self.settings.preprocess)._fit(pool)
        self._manifest["preprocess"] = as_json(fitted._state())
        self.directory.write_manifest(self._manifest)
        self.setup = dataclasses.replace(self.setup, recipe=vars(self.preprocess._recipe))

    def begin(self, labels: Labels) -> None:
        """Store round 0."""
        parts = self.framework.initial(self.plan, self.settings.seed, labels, self._start)
        bundle.save(self.directory.path / "fixed", parts.fixed)
        bundle.save(self.directory.file(0), parts.shared)
        self._manifest |= {"trainable": list(parts.trainable), "fixed": bool(parts.fixed)}
        self.directory.write_manifest(self._manifest)
        setup = dataclasses.replace(self.setup, labels=labels)
        files.write(self.directory.path / "setup.bin", codec.encode(setup))
        self.setup, self._start = setup, None

    @property
    def sent_once(self) -> list[str]:
        return ["fixed"] * bool(self._manifest.get("fixed")) + ["assets"] * bool(self.setup.assets)

    def weights(self, round: int) -> Weights:
        return bundle.load(self.directory.file(round))

    def zero_gradients(self) -> Weights:
        current = self.weights(self.done)
        return {name: np.zeros(current[name].shape, wide(current[name].dtype)) for name in self.trainable}

    def model(self, round: int) -> Any:
        arrays = self.weights(round) | bundle.load(self.directory.path / "fixed")
        return self.framework.assemble(self.plan, self.settings.seed, self.setup.labels, arrays)

    def best(self) -> int | None:
        """The earliest of the best rounds. One whose metric is undefined is never the best.

        Scores on different nodes do not compare. So a round that had all nodes beats any that lacked one, and the
        search begins anew when the cohort changes.
        """
        if not self.settings.best_by:
            return None
        name, sign = self.settings.best_by
        best = None
        for record in self.directory.records:
            if math.isnan(score := sign * record.report.metrics[name]):
                continue
            if best and record.validated == best.validated:
                best = record if score > sign * best.report.metrics[name] else best
            elif not best or record.validated is not None:
                best = record
        return best.report.round if best else None

    def resolve(self, round: int | str) -> int:
        best = self.best()
        if round == "best" and best is None:
            raise ConfigError("There is no best round: that needs `keep_best`, and a round in which it was defined.")
        if round not in ("last", "best", self.done, best or "last"):
            raise ConfigError(f'round must be "last" or "best", not {round!r}: only those weights are kept.')
        return best if best and round in ("best", best) else self.done


def merged_labels(reported: Mapping[str, Labels]) -> Labels:
    (first, sample), categories = next(iter(reported.items())), dict[str, list[Any]]()
    for node, labels in reported.items():
        if labels.features != sample.features:
            raise DataError(f"X has {labels.features} features here, and {sample.features} on {first}.", node=node)
        for name, values in labels.categories.items():
            categories.setdefault(name, []).append(values)
    classes = set(spelling.agreed(labels.classes for labels in reported.values()).values())
    texts = [node for node, labels in reported.items() if any(isinstance(label, str) for label in labels.classes)]
    if texts and not all(isinstance(label, str) for label in classes):
        raise DataError(f"The classes are text on {listed(texts)}, and numbers on other nodes.")
    return Labels(
        {name: tuple(sorted(set(spelling.agreed(sites).values()))) for name, sites in sorted(categories.items())},
        tuple(sorted(classes)),
        sample.features,
    )


def _digest(arrays: Weights) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(name.encode())
        digest.update(raw_bytes(array).data)
    return digest.hexdigest()[:16]


def _same_sum(stored: Mapping[str, Any], experiment: Mapping[str, Any], cohort: Cohort) -> bool:
    """Whether round 1 would be asked of the same nodes with the same threshold. Nodes refuse it in other terms."""
    if stored["experiment"]["settings"]["secure"] != experiment["settings"]["secure"]:
        return False
    present = [entry for entry in stored["cohort"] if entry["node"] not in cohort.absent]
    return present == [entry._stored() for entry in cohort]


def _other_data(stored: Mapping[str, Any], cohort: Sequence[Entry]) -> list[str]:
    def data(entry: Entry) -> str:
        return " where ".join([repr(entry.dataset), *map(str, entry.where)])

    before = {entry["node"]: data(Entry._restore(entry)) for entry in stored.get("cohort", ())}
    moved = [entry for entry in cohort if before.get(entry.node, data(entry)) != data(entry)]
    return [f"the dataset of {entry.node} was {before[entry.node]} and is now {data(entry)}" for entry in moved]
