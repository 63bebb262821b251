"""Using an exported model, as its card says."""

import runpy
import subprocess
import sys

import pandas as pd

# What an install of an export's requirements alone would lack.
_WITHOUT_FEDMQ = """
import sys

ABSENT = {"fedmq", "declearn", "google", "pika", "pydantic", "cryptography", "duckdb"}

class Uninstalled:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ABSENT - NEEDS:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Uninstalled())
"""


def loaded(folder, **options):
    return runpy.run_path(str(folder / "predict.py"))["load"](**options)


def without_fedmq(code, rows, folder, needs=()):
    """The DataFrame `scores` that the code makes of `rows`, in a process that cannot import fedmq."""
    rows.to_csv(folder / "rows.csv", index=False)
    script = (
        f"NEEDS = {set(needs)}{_WITHOUT_FEDMQ}\nimport pandas as pd\n"
        f"rows = pd.read_csv('rows.csv')\n{code}\nscores.to_csv('scores.csv')"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return pd.read_csv(folder / "scores.csv", index_col=0)
