"""A new run that goes on from a round of another, in a directory that needs nothing of the other's.

The nodes keep their own state under the parent's name, and are told to hold on to that of each round that was forked.
"""

import dataclasses
import secrets
import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedmq.researcher.client.client import Client
from fedmq.researcher.training import pairing
from fedmq.researcher.training.checks import check_experiment
from fedmq.researcher.training.lineage import Ancestor
from fedmq.researcher.training.manifest import Definition, Manifest
from fedmq.researcher.training.reports import Record
from fedmq.researcher.training.run import Run, digest
from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.researcher.training.settings import Settings, as_json, differences
from fedmq.shared import files
from fedmq.shared.data.schema import NodeDataset, Schema
from fedmq.shared.errors import ConfigError, PlanError
from fedmq.shared.layout import Layout
from fedmq.shared.optim.aux_variables import MODULES, SCAFFOLD
from fedmq.shared.plans.plan import Plan, set_context, values_of, variable_values
from fedmq.shared.serde import bundle, checksums
from fedmq.shared.serde.messages import plan_hash
from fedmq.shared.text import listed, suggestion
from fedmq.shared.versions import versions
from fedmq.shared.weights import Parts

_SETTINGS = [field.name for field in dataclasses.fields(Settings)]
_PART_OF_THE_MODEL = ("weights", "preprocess", "assets")


def changed(parent: Run, directory: RunDirectory, plan: Plan | None, changes: Mapping[str, Any]) -> Run:
    """The fork as an experiment, before anything is stored. With a `plan`, the `changes` are settings alone."""
    known = {} if plan else values_of(parent.plan)
    for name in changes:
        if name in _PART_OF_THE_MODEL:
            raise ConfigError(f"A fork has its parent's {name}, which are part of the model. Start a new experiment.")
        if name in known and name in _SETTINGS:
            raise ConfigError(f"{name} is both a setting and a field of the plan. Give the plan's own with `plan=`.")
        if name not in (*known, *_SETTINGS):
            hint = suggestion(name, [*known, *_SETTINGS])
            raise ConfigError(f"{name} is neither a setting of an experiment nor a field of the plan.{hint}")
    fields = {name: value for name, value in changes.items() if name in known}
    source = plan.source() if plan else parent.source
    if plan is None:
        plan = type(parent.plan)(**known | fields)
        if _fixed_values(plan) != _fixed_values(parent.plan):
            source = plan.source()
    amount = {"epochs": None, "steps": None} if changes.keys() & {"epochs", "steps"} else {}
    own = {name: value for name, value in changes.items() if name not in fields}
    unmeasured = {"validate": (), "keep_best": None} if own.get("holdout") == 0 else {}
    settings = Settings.of(**vars(parent.settings) | amount | unmeasured | own)
    check_experiment(plan, source, settings)
    fork = Run(directory, plan, source, settings)
    set_context(fork.plan, assets=parent.plan.assets)
    return fork


@dataclass(frozen=True)
class Forking:
    """Of `parent` after `round`, into `fork`. With `afresh`, no node takes its own state along."""

    parent: Run
    round: int
    fork: Run
    cohort: Sequence[NodeDataset]
    client: Client
    afresh: bool

    def store(self) -> None:
        """Unless the directory holds this fork already, and it has rounds of its own."""
        self.parent.require_same_split()
        self._require_comparable()
        Schema(self.cohort).require_one_orientation()
        directory = self.fork.directory
        if directory.path.resolve() == self.parent.directory.path.resolve():
            raise ConfigError("A fork needs a directory of its own.")
        directory.lock()
        directory.refresh()
        if not self._is_stored():
            self._write()

    @cached_property
    def _definition(self) -> Definition:
        return dataclasses.replace(
            self.parent.manifest.experiment,
            plan=plan_hash(self.fork.source),
            fields=as_json(variable_values(self.fork.plan)),
            settings=self.fork.settings.describe(),
            weights=digest(self.parent.arrays(self.round)),
        )

    def _require_comparable(self) -> None:
        """With every run of its lineage that has trained on one of its datasets."""
        new, own = self.fork.settings, {(one.node, one.dataset) for one in self.cohort}
        lineage = (*self.parent.manifest.lineage, self._ancestor)
        earlier = [ancestor.settings for ancestor in lineage if own & ancestor.datasets.items()]
        if new.holdout and any((old["holdout"], old["group"]) != (new.holdout, new.group) for old in earlier):
            raise ConfigError(
                "With another holdout or group, rows that the model was trained on would be held out. Keep both, give "
                "holdout=0 to train on every row, or start a new experiment."
            )
        if any(bool(old["dp"]) != bool(new.dp) for old in earlier):
            raise ConfigError(
                "On the same datasets, a fork cannot add or drop `dp`: its epsilon would not cover all of the model's "
                "rounds. Start a new experiment."
            )

    def _is_stored(self) -> bool:
        directory = self.fork.directory
        if not directory.exists or not (stored := directory.manifest()).complete:
            return False
        start = stored.lineage[-1].round if stored.lineage else 0
        has_same_start = stored.experiment.weights == self._definition.weights
        is_of_this_parent = bool(stored.lineage) and stored.lineage[-1].id == self.parent.id
        # Without rounds of its own it has nothing to lose, unless its start is kept nowhere else.
        if (
            len(directory.records) == start
            and not directory.forked()
            and (not start or has_same_start or is_of_this_parent)
        ):
            return stored.lineage[-1:] == (self._ancestor,) and not self._differences(stored)
        if is_of_this_parent and start != self.round:
            raise ConfigError(
                f"{directory.path} holds a fork from round {start}, and this is one from round {self.round}. "
                f"Pass round={start}, or choose another directory."
            )
        if changes := self._differences(stored):
            raise ConfigError(
                f"{directory.path} holds another experiment: {'; '.join(changes)}. "
                "Choose another directory, or change that back."
            )
        if self.afresh and stored.lineage and not {*self._with_state} <= {*stored.lineage[-1].afresh}:
            raise ConfigError(
                f"{directory.path} holds a fork that did not start afresh, and has rounds of its own. Leave `afresh` "
                "out here, and fork that one with it."
            )
        return True

    def _differences(self, stored: Manifest) -> list[str]:
        before, now = ({"cohort": {one.node: one.described for one in of}} for of in (stored.cohort, self.cohort))
        return differences(vars(stored.experiment) | before, vars(self._definition) | now)

    def _write(self) -> None:
        parent, directory, parts = self.parent, self.fork.directory, self._parts
        elders = (dataclasses.replace(one, round=min(one.round, self.round)) for one in parent.manifest.lineage)
        manifest = dataclasses.replace(
            parent.manifest,
            id=secrets.token_hex(8),
            experiment=self._definition,
            cohort=tuple(self.cohort),
            complete=False,
            lineage=(*elders, self._ancestor),
            left={},
            restarts=(),
            versions=versions(),
        ).owned_by(self.client)
        directory.write_manifest(manifest)
        directory.clear()
        directory.tidy()
        files.write(directory.path / "plan.py", self.fork.source)
        for name in ("assets", "layout", "fixed"):
            self._carry(parent.directory.path / name, optional=name == "layout")
        if parts:
            layout = Layout.of(parts.shared, set(parts.trainable))
            bundle.save(directory.path / "fixed", parts.fixed)
            bundle.save(directory.path / "layout", layout.stored())
            bundle.save(directory.file(self.round), dict(layout.packed(parts.shared)))
            manifest = dataclasses.replace(manifest, trainable=list(parts.trainable), fixed=bool(parts.fixed))
        if self._heirs:
            self.client.owners.host(parent.manifest.names, parent.directory.path)
        for round in {self.round, *self._ancestor.rivals}:
            self._carry_round(round)
        directory.begin_with(self._records())
        directory.write_setup(self.fork.with_own_terms(parent.setup))
        parent.directory.note_forked({self.round, *self._ancestor.rivals})
        directory.write_manifest(dataclasses.replace(manifest, complete=True))
        if told := [one.node for one in self.cohort if one.node in self._ancestor.afresh]:
            cause = self._why_all_start_afresh or "Its rows are others than before"
            warnings.warn(
                f"{cause}, so the own state of {listed(told)} starts afresh: its optimizer and any local layers.",
                stacklevel=4,
            )

    def _carry_round(self, round: int) -> None:
        parent, server = self.parent, self.fork.settings.server_optimizer
        if not self._parts:
            self._carry(parent.directory.file(round))
        if server and round and self._keeps_server_state:
            self._carry(parent.directory.file(round, "server"))
        elif server:
            bundle.save(self.fork.directory.file(round, "server"), server.save_state())
        if self._heirs:
            for path in pairing.paired(parent)[0].files(round):
                self._carry(path, optional=path.suffix == ".replied")
        for node in self._heirs:  # The nodes of a simulation keep their state in the run's directory.
            self._carry(parent.directory.path / "simulated" / node / str(parent.state_of(node, round)), optional=True)

    def _carry(self, path: Path, optional: bool = False) -> None:
        copy = self.fork.directory.path / path.relative_to(self.parent.directory.path)
        if not path.exists():
            if optional:
                return
            raise ConfigError(f"The run no longer has all of its state of round {self.round}. Pass afresh=True.")
        copy.parent.mkdir(0o700, parents=True, exist_ok=True)
        with self.parent.directory.whole(path).open("rb") as original, files.replacing(copy) as file:
            shutil.copyfileobj(original, file)

    def _records(self) -> list[Record]:
        """Work that was still open in a `Buffered` run belongs to the parent, so the fork has missed it."""
        records = self.parent.directory.records[: self.round]
        if records and (last := records[-1]).open:
            report = dataclasses.replace(last.report, missing=(*last.report.missing, *last.open))
            records[-1] = dataclasses.replace(last, report=report, open={})
        return records

    @cached_property
    def _parts(self) -> Parts | None:
        """The weights, if the fork's plan shares other tensors than the parent's. Otherwise its files serve."""
        parent, fork = self.parent, self.fork
        if (fork.source, values_of(fork.plan)) == (parent.source, values_of(parent.plan)):
            return None
        start = parent.framework.starting_weights(parent.model(self.round))
        try:
            parts = fork.framework.initial(fork.plan, fork.settings.seed, parent.setup.labels, start)
        except (ConfigError, PlanError) as error:
            raise ConfigError(f"A fork needs the same model as its parent. {error}") from None
        shared = parent.layout.view(parent.arrays(self.round))
        is_same = {name: one.dtype for name, one in parts.shared.items()} == {n: o.dtype for n, o in shared.items()}
        return None if is_same and list(parts.trainable) == list(parent.trainable) else parts

    @cached_property
    def _exchanged(self) -> tuple[set[str], set[str]]:
        return pairing.exchanged(self.parent), pairing.exchanged(self.fork)

    @cached_property
    def _with_state(self) -> list[str]:
        trained = {node for record in self.parent.directory.records[: self.round] for node in record.asked}
        return sorted(node for node in trained if self.parent.state_of(node, self.round))

    @cached_property
    def _on_same_rows(self) -> list[str]:
        def data(cohort: Sequence[NodeDataset]) -> set[tuple[str, str, str]]:
            return {(one.node, one.dataset, str(one.preparation)) for one in cohort}

        return sorted(node for node, *_ in data(self.parent.datasets) & data(self.cohort))

    @cached_property
    def _why_all_start_afresh(self) -> str | None:
        """A node's aux variables and the server's must start anew together, or training would be off for good."""
        parent, fork, (before, now) = self.parent, self.fork, self._exchanged
        old, new = parent.settings, fork.settings
        is_weighed_total = SCAFFOLD in now and new.secure
        in_total = {*self._with_state} & {one.node for one in parent.datasets}
        travels_otherwise = bool(now) and bool(new.secure) != bool(old.secure)
        if self.afresh:
            return "As you have asked"
        if parent.directory.is_removed:
            return "The run was removed from its nodes"
        if not parent.is_own:
            return f"The nodes keep their state for {parent.manifest.researcher} alone"
        if fork.source != parent.source or self._parts:
            return "The plan is another one"
        if before != now or travels_otherwise or (MODULES in now and not self._has_same_server):
            return "Other aux variables are exchanged"
        if (MODULES in now or is_weighed_total) and not in_total <= {*self._on_same_rows}:
            return "The aux variables are a total over other nodes"
        if is_weighed_total and (old.aggregator, old.holdout) != (new.aggregator, new.holdout):
            return "Scaffold's secure total has other weights"
        return None

    @cached_property
    def _heirs(self) -> list[str]:
        """The nodes that go on from their own state."""
        return [] if self._why_all_start_afresh else [node for node in self._with_state if node in self._on_same_rows]

    @property
    def _has_same_server(self) -> bool:
        """Whether it has the same plug-ins. Their settings, such as the rate, may differ."""

        def plugins(settings: Mapping[str, Any]) -> object:
            server = settings["server_optimizer"]
            rates = server and [isinstance(server[key], list) and server[key][0] for key in ("lrate", "w_decay")]
            return server and [*rates, *(name for name, _ in (*server["modules"], *server["regularizers"]))]

        return plugins(self.parent.settings.describe()) == plugins(self._definition.settings)

    @property
    def _keeps_server_state(self) -> bool:
        follows_nodes = MODULES in self._exchanged[1] and not self._heirs
        is_gone = self.afresh and not checksums.is_whole(self.parent.directory.file(self.round, "server"))
        return self._has_same_server and not (self._parts or follows_nodes or is_gone)

    @cached_property
    def _ancestor(self) -> Ancestor:
        parent, old, new = self.parent, self.parent.settings, self.fork.settings
        has_same_rows = len(self._on_same_rows) == len(self.cohort) == len(parent.datasets)
        rivals = []
        has_same_plan = values_of(self.fork.plan) == values_of(parent.plan)  # A field may change what the model gives.
        if (
            has_same_rows
            and has_same_plan
            and self._heirs
            and (old.positive, old.holdout) == (new.positive, new.holdout)
        ):
            best = parent.best() if old.keep_best == new.keep_best else None
            rivals = sorted({self.round, min(best or self.round, self.round)})
        return Ancestor(
            id=parent.id,
            directory=str(parent.directory.path),
            round=self.round,
            settings=parent.manifest.experiment.settings,
            datasets=parent.manifest.datasets,
            criteria=parent.datasets[0].preparation.described,
            afresh=[node for node in self._with_state if node not in self._heirs],
            rivals=rivals,
            restarts=tuple(one for one in parent.manifest.restarts if one.round <= self.round),
        )


def _fixed_values(plan: Plan) -> dict[str, object]:
    """The fields that are written into its text."""
    variable = variable_values(plan)
    return {name: value for name, value in values_of(plan).items() if name not in variable}
