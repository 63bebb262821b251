"""Compressed updates, and the example that sends a large frozen model once."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fedmq
from fedmq import Experiment, TopK
from support import ROOT, bits, hospitals
from support.plans import Linear, Net

pytestmark = pytest.mark.slow


class Drift(Linear):
    """Every round moves the weights by the same amounts, which span four orders of magnitude."""

    def model(self):
        return torch.nn.ParameterList([torch.zeros(200_000)])

    def step(self, model, batch, optimizer):
        with torch.no_grad():
            model[0] += torch.logspace(-4, 0, 200_000)
        return 0.0


@pytest.mark.parametrize(
    ("kind", "ratio", "behind"), [("bf16", 1.98, 0.004), ("int8", 3.9, 0.005), (TopK(0.04), 22, 6)]
)
def test_the_upload_shrinks_and_what_is_lost_is_made_up_later(cohort, kind, ratio, behind):
    experiment = Experiment(Drift(), cohort.only("lyon"), steps=1, compression=kind)
    *_, last = experiment.rounds(30)
    assert 4 * 200_000 / last.bytes_down > ratio
    assert_allclose(experiment.model()[0].detach(), 30 * np.logspace(-4, 0, 200_000), atol=behind)


def test_the_residual_is_part_of_a_nodes_state(simulate, tmp_path):
    def trained(directory, rounds):
        experiment = Experiment(Net(), simulate(hospitals()).search(), directory, compression=TopK(0.1), scaffold=True)
        experiment.run(rounds)
        return experiment.model()

    trained(tmp_path, 2)
    assert bits(trained(tmp_path, 4)) == bits(whole := trained(None, 4)) and (whole[1].running_var > 0).all()
    pytest.raises(fedmq.ConfigError, Experiment, Net(), simulate(hospitals()).search(), compression="zip")


def test_the_lora_example_sends_its_base_once():
    done = subprocess.run([sys.executable, ROOT / "examples" / "lora.py"], capture_output=True, text=True)
    if done.returncode and "from_pretrained(BASE)" in done.stderr:
        pytest.skip("the pretrained model cannot be downloaded here")
    assert done.returncode == 0, done.stderr
    first, *later = map(float, done.stdout.split("[")[-1].split("]")[0].split(","))
    assert first > 90 and max(later) < 0.2 and float(done.stdout.split()[-1]) > 0.9
