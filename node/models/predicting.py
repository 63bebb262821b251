"""An owner's scoring of a file, in a worker of its own that is confined as in training. No node need be running."""

import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedmq.node.datasets import pseudonyms, scan_files, snapshots
from fedmq.node.governance.authorizer import why_unconfined
from fedmq.node.models import patients, unpacking
from fedmq.node.sandbox.forking import ForkServer
from fedmq.node.sandbox.pool import Pool, WorkerDied, WorkerTerms
from fedmq.node.site import Site
from fedmq.node.state.catalog import files_of
from fedmq.node.state.models import Model
from fedmq.node.state.operator import operator
from fedmq.node.state.reading import Notes
from fedmq.shared import files
from fedmq.shared.data.table import IMAGES, Table
from fedmq.shared.errors import ConfigError, FedmqError, PlanError, PolicyError
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Failure, Finished, Folder, Score, WorkerConfig
from fedmq.shared.text import inert

_NOT_CSV = (".xlsx", ".xls", ".parquet", ".json")


@dataclass(frozen=True)
class Scored:
    rows: int
    columns: list[str]
    notes: Notes


def predict(site: Site, model: Model, path: Path, out: Path, flags: Mapping[str, Any], to: str = "") -> Scored:
    """Write the scores of the patients in `path` to `out`, whole or not at all.

    `flags` are fields of a `Reading`. `to` says where the scores go in the end, if that is not `out`.
    """
    path, out = path.expanduser().absolute(), out.expanduser().absolute()
    _check_out(path, out)
    about = {"model": model.name, "plan": model.setup.plan_hash, "file": str(path), "by": operator()}
    try:
        unpacking.require_approved(site, model)
        dataset = site.catalog.find(model.dataset or "")
        trained_on = snapshots.load(site.catalog.snapshot(dataset)) if dataset else None
        read = patients.read(path, unpacking.description(site, model), model.reading, trained_on, flags)
        scores = _scores(site, model, read.table, path if path.is_dir() else path.parent)
    except FedmqError as error:
        site.audit.record("prediction failed", **about, kind=type(error).__name__)  # Its words may quote a patient.
        raise
    names = read.names or {"row": np.arange(1, read.table.rows + 1)}
    frame = pd.concat([pd.DataFrame(names), scores], axis=1)
    with files.replacing(out) as file:
        _as_text(frame).to_csv(file, index=False, encoding="utf-8")
        site.audit.record("prediction", **about, rows=len(frame), to=to or str(out))
    return Scored(len(frame), list(frame), read.notes)


def _check_out(path: Path, out: Path) -> None:
    if out.exists() and path.exists() and out.samefile(path):
        raise ConfigError(f"{out} is the file of the patients. Give --out another.")
    if out.is_dir() or not out.parent.is_dir() or out.suffix.lower() in _NOT_CSV:
        raise ConfigError(f"--out takes a CSV file to write, in a folder that exists, and {out} is not one.")


def _scores(site: Site, model: Model, table: Table, origin: Path) -> pd.DataFrame:
    site.scratch.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=site.scratch) as name:
        folder, snapshot, result = (Path(name) / part for part in ("model", "patients", "scores"))
        folder.mkdir()
        unpacking.unpack(site, model, folder)
        if table.paths:
            table = scan_files.with_files(snapshot, table, origin, pseudonyms.PUBLIC, hiding=False, copy_image=None)
        snapshots.save(snapshot, table)
        try:
            _run(site, _terms(site, model, folder, snapshot), snapshot, result)
        except PlanError as error:
            if table.data_type == IMAGES:
                _advise_on_size(error, model, table)
            raise
        columns = bundle.load(result, allow_torch=False)
        if not isinstance(columns, dict) or {np.shape(one) for one in columns.values()} != {(table.rows,)}:
            raise PlanError("The model did not give one score for each row.")
        return pd.DataFrame(columns)


def _advise_on_size(error: PlanError, model: Model, images: Table) -> None:
    """Only once the plan has failed, since it may resize them."""
    for column in model.setup.columns:
        if column.name in images.paths and column.shape and tuple(images.shape[1:]) != column.shape[1:]:
            _, height, width = column.shape
            error.advise(f"\nThe model was trained on images of {width} × {height}, and not all of these are.")


def _terms(site: Site, model: Model, folder: Path, snapshot: Path) -> WorkerTerms:
    policy = site.policy.read()
    if policy.confine and (reason := why_unconfined(site)):
        raise PolicyError(
            f"This node cannot confine plans: {reason}. Run `fedmq doctor` for the remedy, or opt out with "
            "`confine = false` in policy.toml."
        )
    config = WorkerConfig(
        node=site.home.name,
        scratch="",
        path=str(folder),
        device="cpu",
        threads=policy.threads or 1,
        confine=policy.confine,
        max_memory=(policy.max_memory_mib or 0) << 20,
        max_file=policy.max_payload_mib << 20,
        folders=(Folder("", str(files_of(snapshot))),),
    )
    return WorkerTerms((model.researcher, model.name), model.setup.plan_hash, (), snapshot.name, config)


def _run(site: Site, terms: WorkerTerms, snapshot: Path, result: Path) -> None:
    most = site.policy.read().max_seconds
    deadline = time.monotonic() + most
    with closing(ForkServer()) as forks, snapshot.open("rb") as rows, result.open("wb") as scores:
        worker = Pool(forks, snapshot.parent, echo=True).start(terms)
        try:
            worker.start(Score(("dataset", "result")), [rows, scores])
            while not isinstance(message := worker.receive(min(60, deadline - time.monotonic())), Finished):
                if time.monotonic() >= deadline:
                    raise PolicyError(f"The model ran longer than this node's max_seconds, {most:,}.")
        except WorkerDied as death:
            raise PlanError(f"The model's worker {death}.") from None
        finally:
            worker.end()
    if isinstance(message.result, Failure):
        raise message.result.error(node=None)


def _as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """No spreadsheet takes an identifier or a researcher's label for a formula."""
    columns = [one.map(inert) if one.dtype.kind == "O" else one for _, one in frame.items()]
    return pd.concat(columns, axis=1).rename(columns=inert)
