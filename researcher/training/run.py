"""A run: an experiment bound to its directory, from its creation or continuation to its starting weights."""

import dataclasses
import hashlib
import secrets
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedmq.researcher.client.client import Client
from fedmq.researcher.training import best, lineage, mending, revisions
from fedmq.researcher.training.lineage import Restart
from fedmq.researcher.training.manifest import Definition, Manifest
from fedmq.researcher.training.mending import damage_errors
from fedmq.researcher.training.reports import Record
from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.researcher.training.settings import Settings, as_json, differences, restored_preprocessor
from fedmq.shared import files
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.data.schema import EMPTY, NodeDataset, Schema, require_none_absent
from fedmq.shared.data.table import TEXT
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.layout import Layout
from fedmq.shared.plans import assets as asset_files
from fedmq.shared.plans import loading
from fedmq.shared.plans.plan import Plan, copied, set_context, variable_values
from fedmq.shared.plans.size import model_bytes
from fedmq.shared.serde import bundle, checksums
from fedmq.shared.serde.messages import BUILT_IN, Asset, Assignment, Labels, Setup, plan_hash
from fedmq.shared.serde.tensors import Array, raw_bytes
from fedmq.shared.text import listed
from fedmq.shared.versions import versions
from fedmq.shared.weights import Parts, Weights, wide

if TYPE_CHECKING:
    from fedmq.shared.algorithms.preprocessor import Preprocessor


class Run:
    """The plan is a private copy, with its assets in place. Files of rounds are deleted only under `lock`.

    It `is_own` unless another researcher has trained it, for whom alone the nodes keep their state.
    """

    def __init__(self, directory: RunDirectory, plan: Plan, source: str, settings: Settings) -> None:
        self.directory, self.plan, self.settings = directory, copied(plan), settings
        self.source, self.framework = source, _framework(plan)
        self.layout, self.lock = Layout(), threading.RLock()
        self._start: Weights | None = None
        self._pinned = Counter[int]()
        self.is_own, self.accepts_new_data = True, False

    @classmethod
    def stored_in(cls, directory: RunDirectory, settings: Callable[[Mapping[str, Any]], Settings]) -> Self:
        """Yet to be reopened. This runs the directory's plan.py. `settings` makes those from their stored form."""
        manifest, path = directory.manifest(), directory.path
        if not manifest.complete:
            raise ConfigError(f"The run in {path} was interrupted while it was created. Run its script again.")
        source, experiment = (path / "plan.py").read_bytes().decode(errors="replace"), manifest.experiment
        if plan_hash(source) != experiment.plan:
            raise ConfigError(
                f"{path / 'plan.py'} was changed or damaged, so it is no longer the plan of this run. Run the run's "
                "script again, or restore the file from a backup."
            )
        return cls(directory, loading.load(source, experiment.fields), source, settings(experiment.settings))

    @property
    def id(self) -> str:
        return self.manifest.id

    @property
    def name(self) -> str:
        """What the nodes know it by."""
        return self.manifest.names[-1]

    def restart(self) -> None:
        """Take a new name, under which the next round can be asked for anew."""
        restart = Restart(self.done + 1, secrets.token_hex(8), [one.node for one in self.datasets])
        self._store(restarts=(*self.manifest.restarts, restart))

    @property
    def datasets(self) -> Sequence[NodeDataset]:
        """The cohort as it now is."""
        return self.manifest.cohort

    @property
    def done(self) -> int:
        return len(self.directory.records)

    @property
    def trainable(self) -> Sequence[str]:
        return self.manifest.trainable

    @property
    def trained_on(self) -> set[tuple[str, str]]:
        """Each node and dataset of this run, and of those that it was forked from."""
        earlier = (pair for ancestor in self.manifest.lineage for pair in ancestor.datasets.items())
        return {*earlier, *self.manifest.datasets.items()}

    @cached_property
    def local(self) -> Sequence[str]:
        """The tensors that each node has its own of."""
        return self.framework.local_names(self.plan, self.settings.seed)

    def require_same_data(self, now: Mapping[str, int]) -> None:
        """Raises if a dataset's revision is new to the run, unless it `accepts_new_data`."""
        accepted = revisions.accepted(self.manifest, self.directory, now, self.accepts_new_data)
        if accepted != self.manifest.accepted:
            self._store(accepted=accepted)

    def require_same_split(self) -> None:
        """Before anything that uses the training rows or the held-out ones."""
        if self.manifest.other_split:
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
            plan=plan_hash(self.source),
            fields=as_json(variable_values(self.plan)),
            settings=self.settings.describe(),
            weights=digest(self._start) if self._start else None,
            assets={asset.path: [asset.size, asset.sha256] for asset in asset_files.describe(assets)},
        )
        self.directory.lock()
        self.directory.refresh()
        if stored := self._continuable(experiment, cohort, absent):
            self.manifest = dataclasses.replace(stored, experiment=experiment, versions=versions())
            if not checksums.is_whole(self.directory.path / "assets"):
                asset_files.pack(assets, self.directory.path / "assets")
        else:
            require_none_absent(absent)
            if not cohort:
                raise DataError(EMPTY)
            Schema(cohort).require_one_orientation()
            if self.directory.exists and (replaced := self.directory.manifest()).login and replaced.is_of(client):
                client.runs.remove(replaced.names, replaced.datasets.keys())
            self.manifest = Manifest(secrets.token_hex(8), experiment, versions=versions())
            self.directory.write_manifest(self.manifest)
            self.directory.clear()
            files.write(self.directory.path / "plan.py", self.source)
            asset_files.pack(assets, self.directory.path / "assets")
            self.manifest = dataclasses.replace(self.manifest, complete=True, columns=Schema(cohort).common_columns())
        self._take(client, cohort, absent)

    def reopen(self, client: Client | None, cohort: Sequence[NodeDataset] | None, absent: Sequence[str]) -> None:
        """Without a `client`, it only gives what it has stored."""
        self.directory.lock()
        self.directory.refresh()
        self.manifest = self.directory.manifest()
        if cohort is not None and (changes := _other_data(self.manifest, cohort)):
            raise ConfigError(f"This cohort does not fit the run: {'; '.join(changes)}.")
        self._take(client, cohort, absent)
        if not self.setup.labels and self.manifest.experiment.weights:
            raise ConfigError("This run never started, so its starting weights are not stored. Run its script again.")

    def _take(self, client: Client | None, cohort: Sequence[NodeDataset] | None, absent: Sequence[str]) -> None:
        self.is_own = not (client and self.done) or self.manifest.is_of(client)
        if cohort is not None:
            self.require_same_data({one.node: one.revision for one in cohort})
            now = self._continued(cohort, absent)
            staying = {one.node for one in now}
            left = {node: name for node, name in self.manifest.datasets.items() if node not in staying}
            self.manifest = dataclasses.replace(self.manifest, cohort=now, left=left)
        if client:
            self.manifest = self.manifest.owned_by(client) if self.is_own else self.manifest
            self.directory.write_manifest(self.manifest)
        with damage_errors(self.directory.path):
            self._load()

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
        same = not changes and stored.complete
        if not self.done:
            same = same and not self.directory.is_removed and _same_first_round(stored, experiment, cohort, absent)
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
            warnings.warn(f"The cohort changes after round {self.done}: {'; '.join(told)}.", stacklevel=5)
        return tuple(now[node] for node in sorted(now))

    def _store(self, **changes: Any) -> None:
        self.manifest = dataclasses.replace(self.manifest, **changes)
        self.directory.write_manifest(self.manifest)

    def _load(self) -> None:
        self.directory.tidy()
        path = self.directory.path
        assets = tuple(Asset(name, *rest) for name, rest in self.manifest.experiment.assets.items())
        mending.restore_plan(path / "plan.py", self.source)
        mending.drop_damaged_assets(path / "assets.d", assets)
        set_context(self.plan, assets=asset_files.unpack(bundle.load(path / "assets"), assets, path / "assets.d"))
        recipe = self._preprocessor_state and self._preprocessor_state["fitted"]
        columns = tuple(self.manifest.columns)
        self.setup = self.with_own_terms(dataclasses.replace(BUILT_IN, columns=columns, assets=assets, recipe=recipe))
        self.refresh()
        if self.setup.labels:
            self.directory.mend_setup()

    def with_own_terms(self, setup: Setup) -> Setup:
        """With this run's plan and settings, and the way in which `setup` reads the data."""
        settings = self.settings
        return dataclasses.replace(
            setup,
            source=self.source,
            framework=self.plan.framework,
            fields=variable_values(self.plan),
            seed=settings.seed,
            batch_size=settings.batch_rows,
            holdout=float(settings.holdout),
            group=settings.group,
            private=bool(settings.dp),
        )

    def refresh(self) -> None:
        """Take the directory's lock, and catch up with whatever another experiment object did there."""
        with self.lock:
            self.directory.lock()
            if self.directory.manifest().id != self.id:
                raise ConfigError(f"Another experiment has taken {self.directory.path}. Give each its own directory.")
            self.directory.refresh()
            self.manifest = dataclasses.replace(self.manifest, restarts=self.directory.manifest().restarts)
            if not self.setup.labels and (setup := self.directory.setup()):
                self.manifest = self.directory.manifest()
                mending.remake(self.directory.first_files(), lambda: self._first_trees(self._initial(setup.labels)))
                if (path := self.directory.path / "layout").exists():
                    self.layout = Layout(**bundle.load(path))
                self.setup = setup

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
        return self.manifest.preprocess or self.manifest.experiment.settings["preprocess"]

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

    def measure_model(self) -> None:
        """For a run that the owners are asked about before it can begin."""
        self.setup = dataclasses.replace(self.setup, model_bytes=model_bytes(self.plan))

    def begin(self, labels: Labels) -> None:
        """Store round 0."""
        parts = self._initial(labels)
        self.layout = Layout.of(parts.shared, set(parts.trainable))
        for path, tree in zip(self.directory.first_files(), self._first_trees(parts), strict=True):
            bundle.save(path, tree)
        self._store(trainable=list(parts.trainable), fixed=bool(parts.fixed))
        setup = dataclasses.replace(
            self.setup, labels=labels, model_bytes=sum(one.nbytes for one in parts.shared.values())
        )
        self.directory.write_setup(setup)
        self.setup, self._start = setup, None

    def _initial(self, labels: Labels | None) -> Parts:
        return self.framework.initial(self.plan, self.settings.seed, labels, self._start)

    @staticmethod
    def _first_trees(parts: Parts) -> list[object]:
        """What the directory's `first_files` hold."""
        layout = Layout.of(parts.shared, set(parts.trainable))
        return [parts.fixed, layout.stored(), dict(layout.packed(parts.shared))]

    @property
    def sent_once(self) -> dict[str, Path]:
        needed = {"layout": self.layout.buffers, "fixed": self.manifest.fixed, "assets": self.setup.assets}
        return {label: self.directory.path / label for label, is_needed in needed.items() if is_needed}

    def arrays(self, round: int) -> Weights:
        """The shared weights after `round`, as the layout has them."""
        return bundle.load(self.directory.file(round))

    def zero_gradients(self, round: int | None = None) -> Weights:
        current = self.layout.view(self.arrays(self.done if round is None else round))
        return {name: np.zeros(current[name].shape, wide(current[name].dtype)) for name in self.trainable}

    def weights(self, round: int) -> Weights:
        """All of them, by the model's names. The local ones are those that every node began with."""
        return self.layout.unpacked(self.arrays(round)) | bundle.load(self.directory.path / "fixed")

    def model(self, round: int) -> object:
        return self.framework.assemble(self.plan, self.settings.seed, self.setup.labels, self.weights(round))

    def last_with_state(self, node: str, until: int | None = None) -> Record | None:
        """The last round in which the node's update was accepted, unless it has started afresh since."""
        record = self.directory.last_counted(node, until)
        return record if record and not lineage.has_lapsed(self.manifest.lineage, node, record.report.round) else None

    def state_of(self, node: str, until: int | None = None) -> int:
        """The round that names the node's state."""
        record = self.last_with_state(node, until)
        return record.asked[node] if record else 0

    def assignment(self, dataset: NodeDataset, base: int, keep: Collection[int] = ()) -> Assignment:
        """A node's part, from its state `base`. It holds on to its states after the rounds in `keep`."""
        states = tuple(sorted({self.state_of(dataset.node, round) for round in keep} - {0}))
        trainer = lineage.trained_by(self.manifest.lineage, base) or self.manifest
        base_run = lineage.name_in(trainer.id, trainer.restarts, base) if base else self.name
        is_checked = self.manifest.datasets.get(dataset.node) == dataset.dataset and not self.accepts_new_data
        return Assignment(
            dataset.dataset,
            base=base,
            keep=states,
            preparation=dataset.preparation,
            base_run="" if base_run == self.name else base_run,
            revisions=revisions.known(self.manifest, self.directory, dataset.node) if is_checked else (),
        )

    def rounds_to_keep(self) -> set[int]:
        with self.lock:
            every = self.settings.keep_every
            regular = range(every, self.done, every) if every else ()
            return {self.done, self.best() or self.done, *regular, *self.directory.forked(), *+self._pinned}

    @contextmanager
    def pinned(self, round: int | str) -> Iterator[int]:
        """The number of a kept round. Its weights and its nodes' states stay, though another thread trains on."""
        with self.lock:
            self._pinned[number := self._resolve(round)] += 1
        try:
            with damage_errors(self.directory.path):
                yield number
        finally:
            with self.lock:
                self._pinned[number] -= 1

    def best(self) -> int | None:
        keep_best = self.settings.keep_best
        return best.round_of(self.directory.records, keep_best, self.manifest.lineage) if keep_best else None

    def _resolve(self, round: int | str) -> int:
        if round == "last":
            return self.done
        if round == "best":
            if number := self.best():
                return number
            raise ConfigError("There is no best round: that needs `keep_best`, and a round in which it was defined.")
        kept = sorted(one for one in self.rounds_to_keep() if one == self.done or self.directory.file(one).exists())
        if round not in kept:
            raise ConfigError(
                f'round must be "last", "best" or one whose weights are kept, not {round!r}. Those are {listed(kept)}, '
                "and an experiment with `keep_every` keeps more."
            )
        return int(round)


def _framework(plan: Plan) -> ModuleType:
    """What turns this kind of model into named arrays, and back. Each loads its own library."""
    if plan.framework == "torch":
        from fedmq.shared.plans import torch_weights

        return torch_weights
    from fedmq.shared.plans import sklearn_weights

    return sklearn_weights


def digest(arrays: Weights) -> str:
    hashed = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        hashed.update(name.encode())
        hashed.update(raw_bytes(array).data)
    return hashed.hexdigest()[:16]


def _same_first_round(
    stored: Manifest, experiment: Definition, cohort: Sequence[NodeDataset], absent: Sequence[str]
) -> bool:
    """Whether round 1 would be asked of the same nodes with the same threshold. Nodes refuse it in other terms."""
    if stored.experiment.settings["secure"] != experiment.settings["secure"]:
        return False
    before = [one for one in stored.cohort if one.node not in absent]
    return before == list(cohort) and all(
        old.revision in (0, new.revision) for old, new in zip(before, cohort, strict=True)
    )


def _other_data(stored: Manifest, cohort: Sequence[NodeDataset]) -> list[str]:
    def data(one: NodeDataset) -> str:
        return f"{one.dataset!r} {one.preparation}".strip()

    before = {one.node: data(one) for one in stored.cohort}
    moved = [one for one in cohort if before.get(one.node, data(one)) != data(one)]
    return [f"the dataset of {one.node} was {before[one.node]} and is now {data(one)}" for one in moved]
