"""Remote objects on a real node: who may have them, the owner's releases, limits, and restarts."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

import fedmq
from fedmq import GetNotPermittedError, ObjectNotFoundError, PolicyError
from fedmq.node.site import Site
from support import ROOT, hospitals, until
from support.commands import offer
from support.plans import Linear

pytestmark = pytest.mark.slow


@pytest.fixture
def lab(open_lab):
    made = open_lab(nodes=("lyon", "nice"), reminder_seconds=0.05)
    offer(made.homes["lyon"].path, made.folder / "lyon.csv", "open", allow="pointers")
    return made


def test_nothing_is_open_by_default(lab):
    ann = lab.connect()
    with pytest.raises(PolicyError, match="^nice: .*objects = true"):
        ann["nice"].put(torch.ones(1))
    with pytest.raises(PolicyError, match="does not allow 'pointers'"):
        ann["lyon"].dataset("data")
    pytest.raises(fedmq.ConfigError, ann.__getitem__, "paris")


def test_objects_belong_to_their_researcher(lab):
    ann, bob = lab.connect("ann"), lab.connect("bob")
    own, shared = ann["lyon"].put(torch.ones(1), "#x"), ann["lyon"].put(torch.ones(2), "#x", readers=["bob"])
    [found] = bob.search_objects("#x")["lyon"]
    assert found.id_at_location == shared.id_at_location and found.get().tolist() == [1, 1]
    guessed = fedmq.deserialize(fedmq.serialize(own), at=bob)
    pytest.raises(GetNotPermittedError, guessed.get, "curious")
    for use in (guessed.delete, lambda: guessed + 1):
        pytest.raises(ObjectNotFoundError, use)
    assert own.get() == 1
    assert [e["researcher"] for e in lab.events("lyon", "objects") if e.get("reason") == "curious"] == ["bob.1"]


def test_two_researchers_share_no_generator(lab):
    first, second = (lab.connect(name)["lyon"].torch.rand(4).get() for name in ("ann", "bob"))
    assert not torch.equal(first, second)


def test_the_owner_sees_the_value_and_its_making_and_decides(lab):
    column = lab.connect()["lyon"].dataset("open")["a"]
    mean, single = column.mean(), column[3]
    wanted, unwanted = mean.request("calibration \x1b[2J"), single.request("just one")
    with pytest.raises(GetNotPermittedError, match=f"Release {wanted} awaits the owner"):
        mean.get()
    shown = lab.owner("lyon", "release", "list")
    assert "dataset open, 'a'" in shown and "Tensor.mean" in shown and "\x1b" not in shown
    assert f"{hospitals()['lyon']['a'].mean():.4f}"[:-1] in shown
    lab.owner("lyon", "release", "approve", wanted)
    lab.owner("lyon", "release", "reject", unwanted, "--reason", "one patient")
    assert mean.get() == pytest.approx(hospitals()["lyon"]["a"].mean(), abs=1e-6)
    with pytest.raises(GetNotPermittedError, match="rejected .*one patient"):
        single.get()
    assert [row["value"] for row in lab.listing("lyon", "release", "list")] == ["", ""]
    with pytest.raises(GetNotPermittedError):
        fedmq.deserialize(fedmq.serialize(mean.allow("all")), at=lab.connect("bob")).get()


def test_a_shuffled_pass_has_every_row_once(lab):
    loader = lab.connect()["lyon"].dataset("open", target="y").loader(16, shuffle=True)
    first = torch.cat([x[:, 0] for x, _ in loader])
    lab.owner("lyon", "release", "approve", first.request("a test"))
    expected = hospitals()["lyon"]["a"].to_numpy(np.float32).tolist()
    assert first.get().tolist() != expected and sorted(first.get().tolist()) == sorted(expected)


def test_a_restart_or_an_update_of_the_data_leaves_stale_pointers_that_say_so(lab):
    lyon = lab.connect()["lyon"]
    for upset in (
        lambda: (lab.stop("lyon"), lab.start("lyon")),
        lambda: lab.owner("lyon", "dataset", "update", "open"),
    ):
        pointer = lyon.dataset("open")[0]
        upset()
        with pytest.raises(ObjectNotFoundError, match="restarted"):
            pointer + 1


def kept_values(lab):
    return list((lab.homes["lyon"].path / "releases").glob("*"))


def restart(lab):
    lab.stop("lyon")
    lab.start("lyon")


def test_an_approved_value_outlives_a_restart_until_it_is_fetched(lab):
    column = lab.connect()["lyon"].dataset("open")["a"]
    small, large, pending = (value.request("a test") for value in (column.max(), column.repeat(9000), column.min()))
    for asked in (small, large):
        lab.owner("lyon", "release", "approve", asked)
    restart(lab)
    pytest.raises(fedmq.ConfigError, lab.owner, "lyon", "release", "approve", pending).match("Its object is gone")
    pytest.raises(ObjectNotFoundError, pending.get).match("Release 3 has lapsed")
    stranger = fedmq.deserialize(fedmq.serialize(small.pointer), at=lab.connect("bob"))
    pytest.raises(ObjectNotFoundError, stranger.get)
    decoy = stranger.location.put(torch.tensor(-1.0), id=small.pointer.id_at_location, readers="all")
    values = torch.tensor(hospitals()["lyon"]["a"].to_numpy(np.float32))
    assert small.get() == values.max() and torch.equal(large.pointer.get(), values.repeat(9000))
    assert [event["release"] for event in lab.events("lyon", "objects") if "release" in event] == [1, 2]
    assert not kept_values(lab) and decoy.get() == -1
    pytest.raises(ObjectNotFoundError, small.get)


@pytest.mark.parametrize("ending", ["a write", "delete", "dataset update", "dataset remove", "an edit by hand"])
def test_a_value_is_not_given_once_its_object_or_its_data_has_changed(lab, ending):
    column = lab.connect()["lyon"].dataset("open")["a"]
    approved, pending = (value.request("a test") for value in (column.max(), column.min()))
    lab.owner("lyon", "release", "approve", approved)
    if ending.startswith("dataset"):
        lab.owner("lyon", *ending.split(), "open")
    elif ending == "an edit by hand":
        lab.set_rules("lyon", objects=True)
        (policy := lab.homes["lyon"].path / "policy.toml").write_text(policy.read_text().replace("pointers", "stats"))
    else:
        for asked in (approved, pending):
            asked.pointer.delete() if ending == "delete" else asked.pointer.view(1).add_(1)
        pytest.raises(fedmq.ConfigError, lab.owner, "lyon", "release", "approve", pending).match("changed or deleted")
    restart(lab)
    pytest.raises((ObjectNotFoundError, PolicyError), approved.get)
    until(lambda: not kept_values(lab))
    assert lab.listing("lyon", "release", "list")[1]["operations"] == []


def test_a_revoked_members_value_is_deleted(lab):
    lab.owner("lyon", "release", "approve", lab.connect()["lyon"].dataset("open")["a"].request("a test"))
    lab.stop("lyon")
    assert kept_values(lab)
    lab.authority.revoke("ann")
    lab.homes["lyon"].membership().adopt(lab.authority.signed_roster())
    lab.start("lyon")
    until(lambda: not kept_values(lab))


def test_an_owners_change_that_fails_takes_no_approved_value(lab):
    asked = lab.connect()["lyon"].dataset("open")["a"].max().request("a test")
    lab.owner("lyon", "release", "approve", asked)
    with closing(Site(lab.homes["lyon"])) as site, pytest.raises(OSError), site.change("dataset removed"):
        site.releases.lapse(lambda release: True, "ann", "It was removed.")
        raise OSError("No space left on device")
    restart(lab)
    assert asked.get() == np.float32(hospitals()["lyon"]["a"].max())


def test_a_get_with_a_timeout_waits_for_the_owner_and_for_the_node(open_lab):
    lab = open_lab(nodes=("lyon",), reminder_seconds=3600)  # So only the node's word can end the wait.
    offer(lab.homes["lyon"].path, lab.folder / "lyon.csv", "open", allow="pointers")
    lyon = lab.connect()["lyon"]
    wanted, unwanted = (lyon.dataset("open")[name].mean().request("a test") for name in "ab")
    pytest.raises(GetNotPermittedError, wanted.get, timeout=0.3).match("Release 1 awaits the owner.*0.3 s")
    with ThreadPoolExecutor(1) as pool:
        for asked, decision in ((unwanted, "reject"), (wanted, "approve")):
            waiting = pool.submit(asked.get, timeout=120)
            pytest.raises(TimeoutError, waiting.result, 0.3)
            lab.owner("lyon", "release", decision, asked)
            assert ("rejected" in str(waiting.exception())) == (decision == "reject")
    assert waiting.result() == pytest.approx(hospitals()["lyon"]["a"].mean(), abs=1e-6)
    assert sum("failure" in event for event in lab.events("lyon", "objects")) == 1
    lab.stop("lyon")
    pytest.raises(fedmq.RoundError, wanted.get, timeout=0.3).match("lyon .offline")


def test_limits_on_memory_and_time_hold(lab):
    lab.set_rules("lyon", max_objects_mib=20, max_memory_mib=400, max_seconds=5)
    lyon = lab.connect()["lyon"]
    with pytest.raises(PolicyError, match="max_objects_mib"):
        lyon.put(torch.zeros(10**7))
    with pytest.raises(fedmq.OperationError, match="allocate memory"):
        lyon.torch.ones(10**9)
    x = lyon.torch.rand(1500, 1500)
    with pytest.raises(PolicyError, match="max_seconds"), lyon.batch():
        for _ in range(900):
            torch.matmul(x, x, out=x)


def test_each_command_runs_once_over_a_link_that_drops_and_repeats(lab):
    lab.set_rules("nice", objects=True)
    federation, rng = lab.connect(), random.Random(0)
    x, big = federation["lyon"].torch.zeros(1), torch.randn(700_000)
    lab.meddle = lambda sender, post: [post] * rng.choice([0, 1, 1, 2])
    for _ in range(40):
        x += 1
    assert x.get() == 40
    assert torch.equal(federation["lyon"].put(big).move(federation["nice"]).get(), big)


def test_two_jobs_at_once_share_no_defaults(simulate):
    class Meddling(Linear):
        def data(self, source):
            torch.set_default_dtype(torch.float16)
            torch.manual_seed(1)
            return super().data(source)

    federation = simulate({"lyon": hospitals()["lyon"]})
    fedmq.Experiment(Meddling(), federation.search()).run(1)
    assert federation["lyon"].torch.zeros(1).dtype == torch.float32


@pytest.mark.parametrize(("example", "least"), [("pointers", 0.9), ("shares", 0.9)])
def test_the_examples_work(example, least):
    done = subprocess.run([sys.executable, ROOT / "examples" / f"{example}.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) > least


def test_a_search_for_objects_covers_every_node_or_those_named(lab):
    ann = lab.connect()
    kept = ann["lyon"].put(torch.ones(1), "#x")
    lab.stop("nice")
    pytest.raises(fedmq.DataError, ann.search_objects, "#x", timeout=0.5).match(r"nice is silent.*nodes=\['lyon'\]")
    [found] = ann.search_objects("#x", nodes=["lyon"])["lyon"]
    assert found.id_at_location == kept.id_at_location
