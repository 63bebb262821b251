"""Brings a run directory from an earlier format to today's.

It happens once, under the directory's lock. `run.json` is written last, and each step can be taken again, so a
migration that was interrupted is simply repeated.
"""

import dataclasses
import json
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedmq.researcher.client import stored
from fedmq.researcher.training import best
from fedmq.researcher.training.manifest import UNKNOWN_REVISION
from fedmq.shared import files
from fedmq.shared.data.expressions import writing
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde import bundle, checksums, codec
from fedmq.shared.serde.messages import Preparation, Setup, Where

FORMAT = 2
_SINCE_1: dict[str, Any] = {"update_norms": {}, "validated": [], "weights": {}, "intervals": {}, "reasons": {}}


def is_needed(directory: Path) -> bool:
    """Format 1 has no checksums, so a later run.json whose number is damaged does not pass for one."""
    try:
        manifest = json.loads((directory / "run.json").read_bytes())
        return bool(manifest["format"] == 1 and "checksum" not in manifest)
    except (ValueError, KeyError, TypeError):
        return False


def read_manifest(directory: Path) -> dict[str, Any]:
    """In today's form, also for whoever only looks at a run and does not hold its lock. So are the next two."""
    if not is_needed(directory):
        return stored.read_versioned(directory / "run.json", FORMAT)
    manifest = files.read_versioned(directory / "run.json", FORMAT)
    experiment = manifest["experiment"] | {"settings": _settings_from_1(manifest["experiment"]["settings"])}
    return manifest | {"experiment": experiment, "cohort": list(map(_dataset_from_1, manifest["cohort"]))}


def read_history(directory: Path) -> list[bytes]:
    """Of a run in format 1."""
    path, lines = directory / "history.jsonl", list[bytes]()
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        try:
            fields = _SINCE_1 | json.loads(line)
            fields.pop("checksum", None)
            if fields["round"] != len(lines) + 1:
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"Line {len(lines) + 1} of {path} is damaged. Restore it from a backup.") from None
        lines.append(stored.encode(fields))
    return lines


def read_evaluations(directory: Path) -> bytes:
    text = (directory / "evaluations.json").read_bytes()
    if text.startswith(b"[") and is_needed(directory):
        with suppress(ValueError):
            return stored.encode({"results": json.loads(text)})
    return text


def migrate(directory: Path) -> None:
    if is_needed(directory):
        stored.write_versioned(directory / "run.json", FORMAT, _from_1(directory, read_manifest(directory)))


def _settings_from_1(settings: dict[str, Any]) -> dict[str, Any]:
    """In format 1, more was better of any metric without a minus but these three."""
    metric = settings["keep_best"]
    if metric and not metric.startswith("-") and metric not in ("loss", "mse", "mae"):
        metric = best.spelled(f"+{metric}")
    return settings | {"keep_best": metric, "accumulate": 1}


def _dataset_from_1(old: dict[str, Any]) -> dict[str, Any]:
    dataset = {key.lstrip("_"): value for key, value in old.items()}
    criteria = [Where(writing.criterion(*one)) for one in dataset.pop("where")]
    return dataset | {"preparation": Preparation().with_changes(criteria).stored()}


def _from_1(directory: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    settings, setup = manifest["experiment"]["settings"], directory / "setup.bin"
    for stage in directory.glob("rounds/*.secure-*"):  # Nodes now sign other terms, so that round begins again.
        stage.unlink()
    bundle.add_checksums(directory)
    if setup.exists() and not checksums.is_whole(setup):
        terms = dataclasses.replace(codec.decode(Setup, setup.read_bytes()), private=bool(settings["dp"]))
        for path in (stored.spare(setup), setup):
            bundle.save(path, codec.encode(terms))
    if history := read_history(directory):
        stored.write_twice(directory / "history.jsonl", b"".join(history))
    if (directory / "evaluations.json").exists():
        files.write(directory / "evaluations.json", read_evaluations(directory))
    if manifest["simulated"]:  # Its datasets' revisions were hashes of another format.
        manifest = manifest | {"accepted": {dataset["node"]: UNKNOWN_REVISION for dataset in manifest["cohort"]}}
    if not settings["holdout"]:
        return manifest
    if history:
        return manifest | {"other_split": True}
    return manifest | {"id": secrets.token_hex(8)}  # Nodes may hold a first round that was trained on other rows.
