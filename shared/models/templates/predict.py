"""The model in this folder. It needs the packages in requirements.txt, and not fedmq.

    import pandas as pd
    from predict import load

    model = load()
    scores = model.predict(pd.read_csv("patients.csv"))

Loading runs plan.py, if there is one, which is the text that the hospitals approved.
"""

import importlib
import importlib.util
import secrets
import sys
from pathlib import Path
from typing import Any


def load(site: str | None = None) -> Any:
    """The model, with `predict(rows)`, `outputs(rows)`, and the module, estimator or trees as `model`.

    Give the `site` where the card shows a column that is derived by site.
    """
    folder = Path(__file__).parent
    name = f"model_runtime_{secrets.token_hex(4)}"  # Each export has its own, so several can be loaded together.
    spec = importlib.util.spec_from_file_location(name, folder / "runtime" / "__init__.py")
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return importlib.import_module(f"{name}.shared.models.loading").load(folder, site)
