"""What users' programs rely on: public names, their parameters, the commands' flags, and the hashes of plans."""

import dataclasses
import inspect
import json
import lzma
import subprocess
import sys

import numpy as np
import pandas as pd
import typer

import fedmq
from fedmq.cli import app
from support import ROOT

ARCHIVES = sorted((ROOT / "tests/fixtures/manual").glob("*.json.xz"))
_PRINT_HASHES = """
import fedmq, hashlib, json
kinds = (fedmq.TorchPlan, fedmq.SklearnPlan)
plans = {name: one for name, one in list(globals().items()) if isinstance(one, type) and issubclass(one, kinds)}
print(json.dumps({name: hashlib.sha256(plan().source().encode()).hexdigest() for name, plan in plans.items()}))
"""


def archived(archive):
    return json.loads(lzma.decompress(archive.read_bytes()))


def run(program, folder):
    """Run a program in `folder`. Returns what it has printed, and the hashes of the plans that it has defined."""
    _write_tables(folder)
    (folder / "program.py").write_text(f"{program}\n{_PRINT_HASHES}")
    done = subprocess.run([sys.executable, "program.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr, json.loads(done.stdout.splitlines()[-1])


def _write_tables(folder):
    """Those that the README of 0.1.0 reads."""
    for seed, name in enumerate(("lyon", "nice")):
        features = pd.DataFrame(np.random.default_rng(seed).normal(size=(150, 13))).add_prefix("x")
        features.assign(disease=(features["x0"] > 0).astype(int)).to_csv(folder / f"{name}.csv", index=False)


def names():
    """Each public name, with its parameters if it can be called."""
    found = {}
    for module in (fedmq, fedmq.optim):
        for name in dir(module):
            found[f"{module.__name__}.{name}"] = _parameters(value := getattr(module, name))
            own = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("fedmq")]
            for member in (member for base in own for member in vars(base) if not member.startswith("_")):
                found[f"{module.__name__}.{name}.{member}"] = _parameters(getattr(value, member))
    return found | {f"policy.toml {rule.name}": {} for rule in dataclasses.fields(fedmq.Policy)}


def flags(command=None, prefix="fedmq"):
    command = command or typer.main.get_command(app)
    found = {prefix: sorted(flag for parameter in command.params for flag in parameter.opts if flag.startswith("-"))}
    for name, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{prefix} {name}")
    return found


def _parameters(value):
    """For each: its position, or None if it is given only by keyword, and whether it must be given."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {
        one.name: [None if one.kind is one.KEYWORD_ONLY else position, one.default is one.empty]
        for position, one in enumerate(parameters)
        if not one.name.startswith("_")
    }
