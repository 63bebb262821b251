"""Confined training on a GPU, against the same run on the CPU."""

from contextlib import closing

import pytest
import torch
from declearn.optimizer.modules import AdamModule
from declearn.optimizer.regularizers import FedProxRegularizer
from torch import nn

import fedmq
from fedmq import Experiment, Policy, doctor
from fedmq.node.site import Site
from support import FEATURES, hospitals
from support.plans import Linear, Net

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


class Convolution(fedmq.TorchPlan):
    """It needs cuDNN as well as cuBLAS, and has an optimizer's state to carry from round to round."""

    def model(self):
        return nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2))

    def data(self, source):
        return source.tensors("y", FEATURES)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


class Personal(Convolution):
    local_parameters = ["4.bias"]


class WithAdam(Convolution):
    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=0.01, fused=True)


class WithModules(Convolution):
    def optimizer(self, model):
        return fedmq.optim.Optimizer(lr=0.01, modules=[AdamModule()], regularizers=[FedProxRegularizer(0.01)])


class WithLoaders(Convolution):
    def loader(self, dataset, batch_size, training):
        return torch.utils.data.DataLoader(dataset, batch_size, num_workers=2, pin_memory=True)


class Confined(Convolution):
    def loss(self, model, batch):
        if batch[0].is_cuda:
            try:
                open("/etc/passwd").close()
            except PermissionError:
                return super().loss(model, batch)
        raise RuntimeError("This is not a confined worker on a GPU.")


class Greedy(Linear):
    def data(self, source):
        self.hoard = bytearray(6 << 30)
        return super().data(source)


def trained(simulate, plan, policy, **options):
    """The shared weights after three rounds, and that model's loss."""
    cohort = simulate(hospitals(), policy).search()
    experiment = Experiment(plan, cohort, **options)
    experiment.run(3)
    return experiment.shared_weights(), None if "dp" in options else experiment.evaluate("loss", on=cohort).overall[
        "loss"
    ]


@pytest.mark.parametrize(
    ("plan", "rules", "options", "tolerance"),
    [
        pytest.param(Convolution(), {}, {"holdout": 0.4, "keep_best": "loss"}, 1e-3, id="plain"),
        pytest.param(Convolution(), {"max_memory_mib": 4096}, {}, 1e-3, id="max_memory_mib"),
        pytest.param(Convolution(), {}, {"precision": "bf16"}, 2e-2, id="bf16"),
        pytest.param(Convolution(), {}, {"precision": "fp16"}, 2e-2, id="fp16"),
        pytest.param(Convolution(), {}, {"secure": True}, 1e-3, id="secure"),
        pytest.param(Convolution(), {}, {"accumulate": 2, "clip_norm": 0.1}, 1e-3, id="accumulated and clipped"),
        pytest.param(Convolution(), {}, {"compression": "int8"}, 1e-2, id="compressed"),
        pytest.param(Linear(), {}, {"scaffold": True}, 1e-9, id="scaffold"),
        pytest.param(WithAdam(), {}, {}, 1e-3, id="adam"),
        pytest.param(Personal(), {}, {}, 1e-3, id="local layers"),
        pytest.param(WithModules(), {}, {}, 1e-3, id="optimizer modules"),
        pytest.param(WithLoaders(), {}, {}, 1e-3, id="loader processes"),
    ],
)
def test_a_run_on_a_gpu_agrees_with_the_cpu(simulate, plan, rules, options, tolerance):
    gpu, cpu = (trained(simulate, plan, Policy(device=device, **rules), **options) for device in ("cuda", "cpu"))
    torch.testing.assert_close(gpu, cpu, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 3e-3), ("bf16", 1e-2)])
def test_private_training_on_a_gpu_agrees_with_the_cpu_up_to_its_noise(simulate, precision, tolerance):
    options = {"dp": fedmq.DP(noise=0.1, clip=0.5, delta=1e-5), "batch_size": None, "precision": precision}
    gpu, cpu = (trained(simulate, Convolution(), Policy(device=device), **options) for device in ("cuda", "cpu"))
    torch.testing.assert_close(gpu, cpu, atol=tolerance, rtol=0)
    untrained = Experiment(Convolution(), simulate(hospitals()).search()).shared_weights()
    assert (gpu[0]["4.weight"] - untrained["4.weight"]).abs().max() > 2 * tolerance


def test_dropout_and_batch_statistics_learn_on_a_gpu(simulate):
    _, loss = trained(simulate, Net(), Policy(device="cuda"), epochs=3)
    assert loss < 0.5


def test_a_remote_module_trains_on_a_gpu_as_plain_torch_does(simulate):
    node = simulate(hospitals(), Policy(device="cuda"))["lyon"]
    x, y, model = torch.randn(8, 3), torch.randint(2, (8,)), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))

    def train(model, x, y):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    with fedmq.scope(device="cuda"):
        remote, remote_x, remote_y = map(node.put, (model, x, y))
    train(remote, remote_x, remote_y)
    train(model, x, y)
    assert remote(remote_x).device.type == "cuda"
    torch.testing.assert_close(remote(remote_x).get(), model(x).detach(), atol=1e-4, rtol=0)


def test_a_gpus_worker_is_confined(simulate):
    _, loss = trained(simulate, Confined(), Policy(device="cuda"))
    assert loss < 1


def test_a_gpus_worker_is_held_to_max_memory(simulate):
    with pytest.raises(fedmq.FedmqError, match="max_memory_mib"):
        trained(simulate, Greedy(), Policy(device="cuda", max_memory_mib=4096))


def test_doctor_computes_a_gradient_on_the_gpu(open_lab):
    lab = open_lab(device='"cuda"')
    with closing(Site(lab.homes["lyon"])) as site:
        findings = {finding.check: finding for finding in doctor._node(site)}
    assert (findings["sandbox"].status, findings["gpu"].status) == ("ok", "ok"), findings
