"""The same program from a script, a terminal and a real Jupyter kernel, and from an installed wheel."""

import os
import pty
import re
import shutil
import subprocess
import sys
import zipfile

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

from support import ROOT, manual, shared, table

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(("lyon", "nice")):
        frame = table(150, seed)
        wide = frame.drop(columns=["y", "value"]).assign(**{f"x{i}": frame.a * i for i in range(10)})
        wide.assign(disease=frame.y).to_csv(tmp_path / f"{name}.csv", index=False)
    return tmp_path


def test_the_readmes_program_runs_on_a_terminal_and_again_without_one(tmp_path):
    (tmp_path / "first.py").write_text(manual.program(readme := ROOT / "README.md"))
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "NO_COLOR": "1"}
    with subprocess.Popen(
        [sys.executable, "first.py"], cwd=tmp_path, stdout=terminal, stderr=terminal, env=environment
    ) as run:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # That is how a terminal ends.
            while True:
                shown += os.read(screen, 4096)
    text = re.sub(r"\x1b\[[0-9;?]*\w", "", shown.decode())
    assert run.returncode == 0, text
    assert "round 10/10" in text and re.search(r"lyon +done +0\.\d{4}", text)
    again = subprocess.run([sys.executable, "first.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert again.stderr == "" and again.stdout.splitlines()[-1] in text
    assert manual.not_printed(readme.read_text(), again.stdout) == []


def test_a_notebook(folder):
    (folder / "helpers.py").write_text("from torch import nn\ndef layer(width): return nn.Linear(13, width)")
    cells = [
        "%load_ext autoreload\nimport fedmq, helpers\nfrom torch import nn\nWIDTH = 1",
        "def target(): return 'wrong'",
        "def target(): return 'disease'\nWIDTH = 2",
        "class Block(nn.Sequential): pass",
        "class Base(fedmq.TorchPlan):\n    def data(self, source): return source.tensors(target())\n"
        "    def model(self): return Block(helpers.layer(WIDTH))\n"
        "    def loss(self, model, batch): return nn.functional.cross_entropy(model(batch[0]), batch[1])",
        "class Plan(Base):\n    lr: float = 0.02",
        "print(Plan().source())",
        "cohort = fedmq.simulate({'lyon': 'lyon.csv', 'nice': 'nice.csv'}).search('data')\ncohort",
        "experiment = fedmq.Experiment(Plan(), cohort, 'run', holdout=0.2)\nexperiment.run(2)",
        "experiment = fedmq.Experiment(Plan(), cohort, 'run', holdout=0.2)\nexperiment.run(3)",
        "experiment.evaluate('auc')",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": folder}}).execute()
    source, cohort, _, progress, evaluation = (cell.outputs[-1] for cell in notebook.cells[-5:])
    assert "WIDTH = 2" in source.text and "'wrong'" not in source.text and "def layer" in source.text
    assert ">nice<" in cohort.data["text/html"] and ">overall<" in evaluation.data["text/html"]
    assert re.search(r"round 3/3.*>lyon<.*>done<.*>\d\.\d{4}<", progress.data["text/html"])


@pytest.mark.rabbitmq
def test_the_heart_example():
    command = [sys.executable, ROOT / "examples" / "heart.py", shared("data", "heart", "split")]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    [overall] = [line.split() for line in lines if line.startswith("overall")]
    assert overall[:2] == ["overall", "254"] and float(overall[2]) > 0.785 and float(overall[3]) > 0.87


@pytest.mark.rabbitmq
def test_each_hospitals_scores_of_the_heart_data_equal_the_exported_models(tmp_path):
    command = [sys.executable, ROOT / "examples" / "heart_in_use.py", shared("data", "heart", "split"), tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    gaps = re.findall(r"(\d+) scores, at most (\S+) from", printed)
    assert sum(int(rows) for rows, _ in gaps) == 254 and max(float(gap) for _, gap in gaps) < 1e-6
    [overall] = [line.split() for line in printed.splitlines() if line.startswith("overall")]
    right = 0
    for path in tmp_path.glob("*_scores.csv"):
        patients = pd.read_csv(shared("data", "heart", "split", path.name.replace("scores", "test")))
        right += (pd.read_csv(path).prediction == patients.disease).sum()
    assert right / 254 == pytest.approx(float(overall[2]), abs=1e-4) and right / 254 > 0.75


@pytest.mark.rabbitmq
def test_a_wheel_holds_every_module_and_runs_the_demo(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=ignored)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, tmp_path / "checkout"],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = {name for name in wheel.namelist() if ".dist-info" not in name}
    expected = {
        f"fedmq/{path.relative_to(ROOT)}".replace("fedmq/fedmq/", "fedmq/")
        for folder in ("fedmq", "broker", "node", "researcher", "shared")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".pyi", ".proto", ".typed", ".html", ".css", ".svg")
    }
    assert packed == expected
    modules = [
        name.removesuffix(".py").replace("/", ".") for name in packed if name.endswith(".py") and "__" not in name
    ]
    check = f"import {', '.join(modules)}; assert 'site' in fedmq.broker.amqp.__file__.split('/')"
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
    subprocess.run([sys.executable, "-c", check], check=True, **elsewhere)
    demo = subprocess.run([sys.executable, "-m", "fedmq", "demo"], capture_output=True, **elsewhere)
    scores = dict(re.findall(r"^([a-z ]+?) +\d+ +\d+% +(\S+)", demo.stdout, re.MULTILINE))
    assert len(scores) == 7, demo.stderr
    assert scores["federated exactly"] == scores["pooled in one place"] and "odds ratio" in demo.stdout
    assert float(scores["federated"]) >= max(float(score) for name, score in scores.items() if "alone" in name)


def test_what_each_process_imports():
    def loaded(statement):
        done = subprocess.run(
            [sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"], capture_output=True, check=True
        )
        return set(done.stdout.decode().split())

    assert not {"numpy", "pika", "google.protobuf"} & loaded("import fedmq, fedmq.cli, fedmq.optim")
    assert not {"numpy", "torch", "pandas", "duckdb"} & loaded("import fedmq.node.consumer, fedmq.broker.amqp")
