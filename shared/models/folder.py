"""An exported model's folder.

MODEL_CARD.md        what it was trained on, and how well it did
model.json           its `Description`, and the hashes of the plan, the weights and the card
plan.py              the text that the owners approved. Boosted trees and estimators have none.
weights.safetensors  each tensor by its name in the model, or the JSON of one without a plan
assets/              the experiment's files
predict.py           what loads it, with runtime/ and requirements.txt
"""

import hashlib
from dataclasses import replace
from pathlib import Path

from fedmq.shared import files
from fedmq.shared.errors import ConfigError
from fedmq.shared.models.description import Description

FORMAT = 1
CARD, DESCRIPTION, PLAN, WEIGHTS, ASSETS = "MODEL_CARD.md", "model.json", "plan.py", "weights.safetensors", "assets"


def describe(folder: Path, description: Description) -> None:
    """Once the other files are written."""
    hashes = {name: _sha256(folder / name) for name in (PLAN, WEIGHTS, CARD) if (folder / name).exists()}
    files.write_versioned(folder / DESCRIPTION, FORMAT, description.stored() | {"sha256": hashes})


def changed_files(folder: Path) -> list[str]:
    """Those that are no longer as they were exported."""
    hashes = files.read_versioned(folder / DESCRIPTION, FORMAT).get("sha256", {})
    return [name for name, known in hashes.items() if (folder / name).exists() and _sha256(folder / name) != known]


def description_in(folder: Path, site: str | None = None) -> Description:
    stored = files.read_versioned(folder / DESCRIPTION, FORMAT) if (folder / DESCRIPTION).is_file() else {}
    has_plan = PLAN in stored.get("sha256", ())
    if not stored or not (folder / WEIGHTS).is_file() or (has_plan and not (folder / PLAN).is_file()):
        raise ConfigError(f"{folder} does not hold a whole exported model.")
    if changed := [name for name in changed_files(folder) if name != CARD]:
        raise ConfigError(f"{folder / changed[0]} has changed, so this is not the model that was measured.")
    description = Description.restored(stored, (folder / PLAN).read_bytes().decode() if has_plan else "")
    return replace(description, site=site) if site else description


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
