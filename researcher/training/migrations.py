"""Brings a run directory from an earlier format to today's.

It happens once, under the directory's lock. `run.json` is written last, and each step can be taken again, so a
migration that was interrupted is simply repeated.
"""

import dataclasses
import secrets
from pathlib import Path
from typing import Any

from fedmq.researcher.training import best
from fedmq.researcher.training.manifest import UNKNOWN_REVISION
from fedmq.shared import files
from fedmq.shared.data.expressions import writing
from fedmq.shared.serde import bundle, codec
from fedmq.shared.serde.messages import Preparation, Setup, Where

FORMAT = 2


def read_manifest(directory: Path) -> dict[str, Any]:
    """In today's form, also for whoever only looks at a run and does not hold its lock."""
    found, manifest = files.read_with_format(directory / "run.json", FORMAT)
    if found == 1:
        experiment = manifest["experiment"] | {"settings": _settings_from_1(manifest["experiment"]["settings"])}
        return manifest | {"experiment": experiment, "cohort": list(map(_dataset_from_1, manifest["cohort"]))}
    return manifest


def migrate(directory: Path) -> None:
    if files.read_with_format(directory / "run.json", FORMAT)[0] == 1:
        files.write_versioned(directory / "run.json", FORMAT, _from_1(directory, read_manifest(directory)))


def _settings_from_1(settings: dict[str, Any]) -> dict[str, Any]:
    """In format 1, more was better of any metric without a minus but these three."""
    metric = settings["keep_best"]
    if metric and not metric.startswith("-") and metric not in ("loss", "mse", "mae"):
        metric = best.spelled(f"+{metric}")
    return settings | {"keep_best": metric, "accumulate": 1}


def _dataset_from_1(stored: dict[str, Any]) -> dict[str, Any]:
    dataset = {key.lstrip("_"): value for key, value in stored.items()}
    criteria = [Where(writing.criterion(*one)) for one in dataset.pop("where")]
    return dataset | {"preparation": Preparation().with_changes(criteria).stored()}


def _from_1(directory: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    settings, setup = manifest["experiment"]["settings"], directory / "setup.bin"
    for stage in directory.glob("rounds/*.secure-*"):  # Nodes now sign other terms, so that round begins again.
        stage.unlink()
    bundle.add_checksums(directory)
    if settings["dp"] and setup.exists():
        files.write(setup, codec.encode(dataclasses.replace(codec.decode(Setup, setup.read_bytes()), private=True)))
    if manifest["simulated"]:  # Its datasets' revisions were hashes of another format.
        manifest = manifest | {"accepted": {dataset["node"]: UNKNOWN_REVISION for dataset in manifest["cohort"]}}
    if not settings["holdout"]:
        return manifest
    history = directory / "history.jsonl"
    if history.exists() and b"\n" in history.read_bytes():
        return manifest | {"other_split": True}
    return manifest | {"id": secrets.token_hex(8)}  # Nodes may hold a first round that was trained on other rows.
