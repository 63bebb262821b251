"""Messages, hooks and scopes, none of which needs a federation."""

import asyncio
import doctest
import subprocess
import sys
import threading
import time

import pandas as pd
import pytest
import torch

import fedmq
from fedmq import ObjectMessage, ObjectRequestMessage, VirtualNode, current_scope, deserialize, scope, serialize
from fedmq.researcher.remote.functions import RemoteFunction
from fedmq.researcher.remote.node import Node
from fedmq.virtual import VirtualTransport

WITH_EXAMPLES = """
    AdditiveShares Autograd FixedPrecision LargePrecision Logged MultiPointer ObjectMessage ObjectRequestMessage
    Operation Pointer RemoteDataLoader RemoteDataset TensorKind VirtualNode current_scope deserialize hook scope
    set_default_device share
"""


@pytest.mark.parametrize(
    "documented",
    [*(getattr(fedmq, name) for name in WITH_EXAMPLES.split()), VirtualNode.batch, RemoteFunction],
    ids=lambda documented: documented.__name__,
)
def test_the_example_in_a_docstring_prints_what_it_says(documented):
    imported = {"fedmq": fedmq, "pd": pd, "torch": torch}
    example = doctest.DocTestParser().get_doctest(documented.__doc__, imported, documented.__name__, None, None)
    result = doctest.DocTestRunner(verbose=False).run(example)
    assert result.attempted and not result.failed


def test_a_node_answers_serialized_messages():
    bob, alice = VirtualNode("bob"), VirtualNode("alice")
    assert deserialize(bob.recv_msg(serialize(ObjectMessage(torch.ones(2), id=7, tags=("#a",))))) == 7
    answer = deserialize(bob.recv_msg(serialize(ObjectRequestMessage(7, "carol", "a test"))))
    assert (answer.id, answer.tags, answer.object.tolist()) == (7, ("#a",), [1, 1])
    assert bob.get_obj(alice.send_msg(ObjectMessage(torch.tensor(3)), bob)) == 3
    for id in (bob.set_obj(torch.ones(1), private=True), (mine := bob.put(torch.ones(1))).id_at_location):
        with pytest.raises(fedmq.GetNotPermittedError):
            alice.send_msg(ObjectRequestMessage(id, "me"), bob)
    assert mine.get() == 1
    pytest.raises(fedmq.ObjectNotFoundError, bob.recv_msg, serialize(ObjectRequestMessage(99)))
    for junk in (b"junk", serialize([1])):
        pytest.raises(fedmq.ProtocolError, bob.recv_msg, junk)


def test_decoded_at_its_location_a_pointer_is_its_object():
    bob, alice, value = VirtualNode("bob"), VirtualNode("alice"), torch.ones(2)
    pointer = fedmq.Pointer(bob, bob.set_obj(value), id=5, owner=alice, shape=[2], garbage_collect_data=False)
    assert deserialize(serialize(pointer), at=bob) is value
    elsewhere = deserialize(serialize(pointer), at=alice)
    assert (elsewhere.id, elsewhere.owner, elsewhere.shape, elsewhere.dtype) == (5, "alice", (2,), None)


def test_latency_quota_and_lease():
    started = time.monotonic()
    node = VirtualNode("bob", latency=0.05, policy=fedmq.Policy(max_objects_mib=1, object_seconds=1))
    kept = node.torch.zeros(200_000)
    assert time.monotonic() - started >= 0.05
    with pytest.raises(fedmq.PolicyError, match="max_objects_mib"):
        kept + 1
    del kept
    idle = node.torch.zeros(200_000)
    time.sleep(1.1)
    pytest.raises(fedmq.ObjectNotFoundError, idle.get)


def test_dropping_a_pointer_sends_nothing_by_itself():
    sent = []

    class Watched(VirtualTransport):
        def _exchange(self, remote, payload):
            sent.append(remote.freed)
            return super()._exchange(remote, payload)

    node = Node(Watched("bob", datasets={}, latency=0, policy=fedmq.Policy()))
    pointers = [node.torch.ones(1) for _ in range(5)]
    del pointers
    assert len(sent) == 5 and not node.search() and len(sent[-1]) == 5


def test_the_hook_comes_and_goes():
    bob, alice = VirtualNode("bob"), VirtualNode("alice")
    with fedmq.hook():
        with fedmq.hook():
            x = torch.tensor([1, 2]).tag("#fun", "#mnist").describe("two numbers")
        pointer = x.send(bob)
        assert pointer.id_at_location == x.id == pointer.get().id
        assert [found.description for found in bob.search("#fun")] == ["two numbers"]
        assert len(VirtualNode("carol", objects=[x, torch.ones(1)]).search("#mnist")) == 1
        assert [one.tolist() for one in (x.send(bob, alice) * 2).get()] == [[2, 4]] * 2
    assert not any(hasattr(x, name) for name in ("send", "tag", "describe", "id")) and not vars(x)


def test_under_the_hook_a_tensor_is_found_by_its_id_however_it_came():
    with fedmq.hook():
        bob, alice, tensors = VirtualNode("bob"), VirtualNode("alice"), list(torch.arange(6.0).clone())
        bob.recv_msg(serialize(ObjectMessage(tensors[0].tag("#first"))))
        bob.set_obj(tensors[1])
        bob.set_obj(ObjectMessage(tensors[2]))
        alice.send_msg(ObjectMessage(tensors[3]), bob)
        pointer = bob.put(tensors[4])
        assert [bob.get_obj(z.id) for z in tensors[:5]] == [0, 1, 2, 3, 4]
        assert VirtualNode("q", [tensors[5]]).get_obj(tensors[5].id) is tensors[5]
        assert [found.get() for found in bob.search("#first")] == [0]
        second = bob.put(tensors[4]).add_(1)
        assert (pointer.get(), second.get()) == (4, 5)


def test_under_the_hook_a_module_is_sent_and_comes_back():
    bob, model, x = VirtualNode("bob"), torch.nn.Linear(2, 1), torch.ones(3, 2)
    expected = model.bias.detach() - 3
    with fedmq.hook():
        pytest.raises(fedmq.OperationError, model.get).match("no copy on a node")
        remote = model.send(bob)
        remote(x.send(bob)).sum().backward()
        torch.optim.SGD(remote.parameters(), lr=1).step()
        assert model.get() is model
    assert remote.get() is model and model.bias == expected and not hasattr(model, "send")


def test_a_get_waits_for_the_owner_and_for_a_slow_node_as_long_as_its_timeout():
    bob = VirtualNode("bob", datasets={"ward": pd.DataFrame({"age": [60.0, 70.0]})})
    asked = bob.dataset("ward")["age"].mean().request("a mean")
    pytest.raises(fedmq.GetNotPermittedError, asked.get, timeout=0.05)
    pytest.raises(fedmq.ConfigError, asked.get, timeout=0)
    threading.Timer(0.05, bob.release, [asked]).start()
    assert asked.get(timeout=60) == 65
    bob.latency = 1000
    pytest.raises(fedmq.RoundError, asked.get, timeout=0.05)


def test_importing_fedmq_patches_nothing():
    code = "from torch import Tensor as T; a = dict(vars(T)); import fedmq; fedmq.VirtualNode('b'); assert a == vars(T)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_scopes_nest_merge_and_restore():
    node = VirtualNode("bob")
    with scope(dtype=torch.float64, attrs={"a": "1", "b": "1"}, prefix="trial"):
        first = node.torch.zeros(1)
        with pytest.raises(KeyError), scope(device="meta", attrs={"b": "2"}, prefix="arm"):
            inner = node.torch.zeros(1)
            raise KeyError
        with scope(attrs={"c": "3"}):
            second = node.torch.zeros(1)
        kinds = [torch.ones(1), torch.tensor([1.5]), torch.tensor([1]), torch.zeros(1, dtype=torch.float16)]
    assert [p.name for p in (first, inner, second)] == ["trial/zeros_0", "trial/arm/zeros_0", "trial/zeros_1"]
    assert (inner.attrs, inner.dtype, inner.device.type) == ({"a": "1", "b": "2"}, torch.float64, "meta")
    assert [one.dtype for one in kinds] == [torch.float64, torch.float64, torch.int64, torch.float16]
    assert (current_scope().dtype, second.device.type, torch.ones(1).dtype) == (None, "cpu", torch.float32)
    for wrong in ({"dtype": "float64"}, {"device": "tpu9"}, {"attrs": {"a": 1}}):
        pytest.raises(fedmq.ConfigError, scope(**wrong).__enter__)


def test_a_thread_starts_from_the_defaults_and_sets_its_own_device():
    node, found = VirtualNode("bob"), []

    def work():
        found.append((current_scope().prefix, torch.ones(1).dtype))
        fedmq.set_default_device("meta")
        found.append((node.torch.ones(1).device.type, node.put(torch.ones(1)).device.type))

    with scope(prefix="main", dtype=torch.float64):
        (thread := threading.Thread(target=work)).start()
        thread.join()
        assert current_scope().device is None
    assert found == [("", torch.float32), ("meta", "meta")]


def test_interleaved_tasks_never_see_each_others_scope():
    async def work(name, dtype, pauses):
        with scope(prefix=name, dtype=dtype):
            for _ in range(pauses):
                await asyncio.sleep(0)
                assert (current_scope().prefix, torch.ones(1).dtype) == (name, dtype)
        return torch.ones(1).dtype

    async def both():
        return await asyncio.gather(work("a", torch.float64, 2), work("b", torch.float16, 5))

    assert asyncio.run(both()) == [torch.float32] * 2


def test_a_traced_function_keeps_its_meaning():
    def half_frozen(a):
        with torch.no_grad():
            square = a * a
        return (a * square).sum()

    node = VirtualNode("bob")
    node.put(half_frozen)(a := node.put(torch.tensor(2.0, requires_grad=True))).backward()
    assert a.grad.get() == 4
    total, long = node.put(lambda x, y: (x * y).sum()), torch.zeros(2000)
    assert [total(a, long.index_fill(0, torch.tensor(1000), value).numpy()).get() for value in (0, 5)] == [0, 10]
    lstm, x = torch.nn.LSTM(2, 2), torch.randn(3, 1, 2)
    torch.testing.assert_close(node.put(lstm)(x)[0].get(), lstm(x)[0])
