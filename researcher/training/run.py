"""A run: an experiment bound to its directory, from its creation or continuation to its starting weights."""

import dataclasses
import hashlib
import math
import secrets
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from fedmq.researcher.client.client import Client
from fedmq.researcher.training.manifest import Definition, Manifest
from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.researcher.training.settings import Settings, as_json, differences, restored_preprocessor
from fedmq.shared import files
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.data.schema import EMPTY, NodeDataset, Schema, require_none_absent
from fedmq.shared.data.table import TEXT
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.layout import Layout
from fedmq.shared.plans import assets as asset_files
from fedmq.shared.plans.plan import Plan, copied, set_context, variable_values
from fedmq.shared.serde import bundle, codec
from fedmq.shared.serde.messages import Asset, Labels, Setup, plan_hash
from fedmq.shared.serde.tensors import Array, raw_bytes
from fedmq.shared.text import listed
from fedmq.shared.versions import versions
from fedmq.shared.weights import Weights, wide

if TYPE_CHECKING:
    from fedmq.shared.algorithms.preprocessor import Preprocessor


class Run:
    """The plan is a private copy, with its assets in place. Files of rounds are deleted only under `lock`."""

    def __init__(self, directory: RunDirectory, plan: Plan, source: str, settings: Settings) -> None:
        self.directory, self.plan, self.settings = directory, copied(plan), settings
        self._source, self.framework = source, _framework(plan)
        self.layout, self.lock = Layout(), threading.RLock()
        self._start: Weights | None = None
        self._pinned = Counter[int]()

    @property
    def id(self) -> str:
        return self._manifest.id

    @property
    def datasets(self) -> Sequence[NodeDataset]:
        """The cohort as it now is."""
        return self._manifest.cohort

    @property
    def done(self) -> int:
        return len(self.directory.records)

    @property
    def trainable(self) -> Sequence[str]:
        return self._manifest.trainable

    def require_same_split(self) -> None:
        """Before anything that uses the training rows or the held-out ones."""
        if self._manifest.other_split:
            raise ConfigError(
                "This run was begun by a fedmq that held out other rows, so it cannot train or measure its holdout any "
                "more. Its history and models are whole. To go on, start a new run, in another directory, with "
                "`weights=experiment.model()`. Those weights have seen some of its held-out rows, so report "
                "metrics from another dataset, with `evaluate(on=...)`."
            )

    def open(
        self,
        client: Client,
        cohort: Sequence[NodeDataset],
        absent: Sequence[str],
        start: object,
        assets: Mapping[str, Array],
    ) -> None:
        """Begin the run, or continue the one in the directory if it is the same experiment."""
        self._start = None if start is None else self.framework.starting_weights(start)
        experiment = Definition(
            plan=plan_hash(self._source),
            fields=as_json(variable_values(self.plan)),
            settings=self.settings.describe(),
            weights=_digest(self._start) if self._start else None,
            assets={asset.path: [asset.size, asset.sha256] for asset in asset_files.describe(assets)},
        )
        self.directory.lock()
        self.directory.refresh()
        if stored := self._continuable(experiment, cohort, absent):
            self._manifest = dataclasses.replace(stored, experiment=experiment)
        else:
            require_none_absent(absent)
            if not cohort:
                raise DataError(EMPTY)
            Schema(cohort).require_one_orientation()
            self._manifest = Manifest(secrets.token_hex(8), experiment)
            self.directory.write_manifest(self._manifest)
            self.directory.clear()
            files.write(self.directory.path / "plan.py", self._source)
            asset_files.pack(assets, self.directory.path / "assets")
            self._manifest = dataclasses.replace(self._manifest, complete=True, columns=Schema(cohort).common_columns())
        self._store(
            home=str(client.home.path),
            researcher=client.home.name,
            simulated=client.owners.simulated,
            versions=versions(),
            cohort=self._continued(cohort, absent),
        )
        self._load()

    def reopen(self, cohort: Sequence[NodeDataset] | None, absent: Sequence[str]) -> None:
        self.directory.lock()
        self.directory.refresh()
        self._manifest = self.directory.manifest()
        if cohort is not None:
            if changes := _other_data(self._manifest, cohort):
                raise ConfigError(f"This cohort does not fit the run: {'; '.join(changes)}.")
            self._store(cohort=self._continued(cohort, absent))
        self._load()
        if not self.setup.labels and self._manifest.experiment.weights:
            raise ConfigError("This run never started, so its starting weights are not stored. Run its script again.")

    def _continuable(
        self, experiment: Definition, cohort: Sequence[NodeDataset], absent: Sequence[str]
    ) -> Manifest | None:
        """A directory in which no round was ever committed has nothing to lose, so a corrected plan may have it."""
        if not self.directory.exists:
            return None
        stored = self.directory.manifest()
        changes = differences(vars(stored.experiment), vars(experiment)) + _other_data(stored, cohort)
        if changes and self.done:
            raise ConfigError(
                f"{self.directory.path} holds another experiment: {'; '.join(changes)}. "
                "Choose another directory, or change that back."
            )
        same = not changes and stored.complete and (self.done or _same_first_round(stored, experiment, cohort, absent))
        return stored if same else None

    def _continued(self, cohort: Sequence[NodeDataset], absent: Sequence[str]) -> tuple[NodeDataset, ...]:
        """A node that was merely silent during the search stays in the run. One that was left out leaves it."""
        before = {one.node: one for one in self.datasets}
        now = {one.node: one for one in cohort} | {node: before[node] for node in absent if node in before}
        if not now:
            raise DataError(EMPTY)
        resized = [node for node in now if node in before and now[node].rows != before[node].rows]
        news = {"joins": now.keys() - before, "leaves": before.keys() - now, "has another number of rows": resized}
        if self.done and (told := [f"{listed(sorted(nodes))} {verb}" for verb, nodes in news.items() if nodes]):
            warnings.warn(f"The cohort changes after round {self.done}: {'; '.join(told)}.", stacklevel=4)
        return tuple(now[node] for node in sorted(now))

    def _store(self, **changes: Any) -> None:
        self._manifest = dataclasses.replace(self._manifest, **changes)
        self.directory.write_manifest(self._manifest)

    def _load(self) -> None:
        self.directory.tidy()
        path, settings = self.directory.path, self.settings
        assets = tuple(Asset(name, *rest) for name, rest in self._manifest.experiment.assets.items())
        set_context(self.plan, assets=asset_files.unpack(bundle.load(path / "assets"), assets, path / "assets.d"))
        self.setup = Setup(
            self._source,
            self.plan.framework,
            variable_values(self.plan),
            seed=settings.seed,
            batch_size=settings.batch_rows,
            holdout=float(settings.holdout),
            group=settings.group,
            columns=tuple(self._manifest.columns),
            assets=assets,
            recipe=self._preprocessor_state and self._preprocessor_state["fitted"],
            private=bool(settings.dp),
        )
        self.refresh()

    def refresh(self) -> None:
        """Take the directory's lock, and catch up with whatever another experiment object did there."""
        with self.lock:
            self.directory.lock()
            if self.directory.manifest().id != self.id:
                raise ConfigError(f"Another experiment has taken {self.directory.path}. Give each its own directory.")
            self.directory.refresh()
            if not self.setup.labels and (path := self.directory.path / "setup.bin").exists():
                self._manifest = self.directory.manifest()
                if path.with_name("layout").exists():
                    self.layout = Layout(**bundle.load(path.with_name("layout")))
                self.setup = codec.decode(Setup, path.read_bytes())

    @property
    def needs_labels(self) -> bool:
        """Whether the nodes must be asked before the model's shape and the numbering of labels are known."""
        has_text = any(column.type == TEXT for column in self.setup.columns)
        return self.plan.framework == "sklearn" or has_text or self.needs_preprocessor

    @property
    def needs_preprocessor(self) -> bool:
        return bool(self.settings.preprocess) and not self.setup.recipe

    @property
    def _preprocessor_state(self) -> Mapping[str, Any] | None:
        return self._manifest.preprocess or self._manifest.experiment.settings["preprocess"]

    @property
    def preprocess(self) -> "Preprocessor | None":
        """The fitted one, once there is one."""
        state = self._preprocessor_state
        return restored_preprocessor(state) if state and state["fitted"] else None

    def fit_preprocessor(self, nodes: Nodes) -> None:
        from fedmq.shared.algorithms.preprocessor import fitted_state

        assert self.settings.preprocess
        self._store(preprocess=(state := as_json(fitted_state(self.settings.preprocess, nodes))))
        self.setup = dataclasses.replace(self.setup, recipe=state["fitted"])

    def begin(self, labels: Labels) -> None:
        """Store round 0."""
        parts = self.framework.initial(self.plan, self.settings.seed, labels, self._start)
        self.layout = Layout.of(parts.shared, set(parts.trainable))
        bundle.save(self.directory.path / "fixed", parts.fixed)
        bundle.save(self.directory.path / "layout", self.layout.stored())
        bundle.save(self.directory.file(0), dict(self.layout.packed(parts.shared)))
        self._store(trainable=list(parts.trainable), fixed=bool(parts.fixed))
        setup = dataclasses.replace(self.setup, labels=labels)
        files.write(self.directory.path / "setup.bin", codec.encode(setup))
        self.setup, self._start = setup, None

    @property
    def sent_once(self) -> dict[str, Path]:
        needed = {"layout": self.layout.buffers, "fixed": self._manifest.fixed, "assets": self.setup.assets}
        return {label: self.directory.path / label for label, is_needed in needed.items() if is_needed}

    def arrays(self, round: int) -> Weights:
        """The shared weights after `round`, as the layout has them."""
        return bundle.load(self.directory.file(round))

    def zero_gradients(self, round: int | None = None) -> Weights:
        current = self.layout.view(self.arrays(self.done if round is None else round))
        return {name: np.zeros(current[name].shape, wide(current[name].dtype)) for name in self.trainable}

    def model(self, round: int) -> object:
        arrays = self.layout.unpacked(self.arrays(round)) | bundle.load(self.directory.path / "fixed")
        return self.framework.assemble(self.plan, self.settings.seed, self.setup.labels, arrays)

    def state_of(self, node: str, until: int | None = None) -> int:
        """The round that names the node's state: the last in which its update was accepted."""
        record = self.directory.last_counted(node, until)
        return record.asked[node] if record else 0

    def rounds_to_keep(self) -> set[int]:
        with self.lock:
            return {self.done, self.best() or self.done, *+self._pinned}

    def states_to_keep(self, node: str, rounds: set[int]) -> tuple[int, ...]:
        return tuple(sorted({self.state_of(node, round) for round in rounds} - {0}))

    @contextmanager
    def pinned(self, round: int | str) -> Iterator[int]:
        """The number of "last" or "best". Its weights and its nodes' states stay, though another thread trains on."""
        with self.lock:
            self._pinned[number := self._resolve(round)] += 1
        try:
            yield number
        finally:
            with self.lock:
                self._pinned[number] -= 1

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

    def _resolve(self, round: int | str) -> int:
        best = self.best()
        if round == "best" and best is None:
            raise ConfigError("There is no best round: that needs `keep_best`, and a round in which it was defined.")
        if round not in ("last", "best", self.done, best or "last"):
            raise ConfigError(f'round must be "last" or "best", not {round!r}: only those weights are kept.')
        return best if best and round in ("best", best) else self.done


def _framework(plan: Plan) -> ModuleType:
    """What turns this kind of model into named arrays, and back. Each loads its own library."""
    if plan.framework == "torch":
        from fedmq.shared.plans import torch_weights

        return torch_weights
    from fedmq.shared.plans import sklearn_weights

    return sklearn_weights


def _digest(arrays: Weights) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(name.encode())
        digest.update(raw_bytes(array).data)
    return digest.hexdigest()[:16]


def _same_first_round(
    stored: Manifest, experiment: Definition, cohort: Sequence[NodeDataset], absent: Sequence[str]
) -> bool:
    """Whether round 1 would be asked of the same nodes with the same threshold. Nodes refuse it in other terms."""
    if stored.experiment.settings["secure"] != experiment.settings["secure"]:
        return False
    return [one for one in stored.cohort if one.node not in absent] == list(cohort)


def _other_data(stored: Manifest, cohort: Sequence[NodeDataset]) -> list[str]:
    def data(one: NodeDataset) -> str:
        return f"{one.dataset!r} {one.preparation}".strip()

    before = {one.node: data(one) for one in stored.cohort}
    moved = [one for one in cohort if before.get(one.node, data(one)) != data(one)]
    return [f"the dataset of {one.node} was {before[one.node]} and is now {data(one)}" for one in moved]
