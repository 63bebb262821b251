"""Writing a model's folder. None of the plan's code runs."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from fedmq.shared import files
from fedmq.shared.errors import ConfigError
from fedmq.shared.models import folder, runtime
from fedmq.shared.models.description import Description
from fedmq.shared.plans import assets as asset_files
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import Weights

_DRAFT = ".draft-"


def write(path: Path, description: Description, weights: Weights, assets: Mapping[str, Array], card: str) -> None:
    """Fill an empty folder with all that fedmq itself needs to load the model."""
    if description.setup.source:
        files.write(path / folder.PLAN, description.setup.source)
    files.write(path / folder.CARD, card)
    save_file({name: np.require(array, requirements="C") for name, array in weights.items()}, path / folder.WEIGHTS)
    asset_files.unpack(assets, description.setup.assets, path / folder.ASSETS)
    folder.describe(path, description)


def export(path: Path, description: Description, weights: Weights, assets: Mapping[str, Array], card: str) -> None:
    """Write a folder that loads without fedmq. An earlier export there is replaced, and other files stay."""
    _claim(path)
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=path) as name:
        write(draft := Path(name), description, weights, assets, card)
        runtime.write(draft, description, weights)
        # The description goes first: the folder is then an export, which does not load until the rest is there.
        for entry in sorted(draft.iterdir(), key=lambda entry: entry.name != folder.DESCRIPTION):
            if entry.is_dir():
                shutil.rmtree(path / entry.name, ignore_errors=True)
            entry.replace(path / entry.name)


def _claim(path: Path) -> None:
    for draft in path.glob(f"{_DRAFT}*"):
        shutil.rmtree(draft)
    if not all((path / name).is_file() for name in (folder.DESCRIPTION, runtime.LOADER)):
        files.claim_folder(path, "the model")
    elif folder.CARD in folder.changed_files(path):
        raise ConfigError(f"{path / folder.CARD} was edited, and an export would replace it. Choose another folder.")
